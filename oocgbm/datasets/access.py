"""What code outside this folder may ask of a Dataset, beyond its public methods. Training uses `freezing.py`."""

from collections.abc import Iterable, Iterator

import numpy as np

from oocgbm.binning.rows.input_rows import InputRows
from oocgbm.datasets.arguments import column_names
from oocgbm.datasets.base import DatasetBase
from oocgbm.files.origins import NO_ORIGINS, Origins, origins_of_data, origins_of_store
from oocgbm.params import Params
from oocgbm.selection import RowSelection
from oocgbm_storage import Store


def open_dataset(data: DatasetBase, params: Params, training: DatasetBase | None = None) -> Store:
    """Open the store of `data`, or bin `data` into one. If `data` is a validation set, give `training` too."""
    return data._open(params, None if training is None else training._constructed())


def open_to_predict(data: DatasetBase, params: Params) -> tuple[Store, InputRows, RowSelection]:
    """Open or bin `data`. Return its store, its map of input rows to stored rows, and the stored rows that it uses."""
    return data._open_to_predict(params), data._input_rows(), data._rows_in_store()


def is_binned_on_the_way(data: DatasetBase) -> bool:
    """Return whether an opened Dataset made its store by binning, as opposed to opening a store that the user named."""
    return data._scratch is not None


def label_classes(data: DatasetBase) -> list[str]:
    """Return the texts that were read as the labels 0, 1, ..., or an empty list if the labels are numbers."""
    return data._label_classes()


def exact_labels(data: DatasetBase) -> np.ndarray | None:
    """Return all the labels as a float64 array, even before binning. They are no copy, so do not edit them."""
    return data._whole_column("label")


def has_array_instead(data: DatasetBase, column: str, name: str) -> bool:
    """Return whether the row `column`, such as "label", came as an array beside a table that has no column `name`.

    Files are not opened, and count as having it.
    """
    has_array = column in data._overrides or column in data._binned_arrays
    while isinstance(data.data, DatasetBase):
        data = data.data
        has_array |= column in data._overrides or column in data._binned_arrays
    is_table = data.data is None or hasattr(data.data, "shape")
    return has_array and is_table and name not in (column_names(data.data) or ())


def check_bins(data: DatasetBase, params: Params, training: DatasetBase) -> None:
    """Raise if the validation set `data` is binned already, with other edges than `training`, and must stay so."""
    if data._store is not None and data.data is None:
        open_dataset(data, params, training)


def label_ranges(data: DatasetBase) -> Iterator[np.ndarray] | None:
    """Return an iterator over the labels, one row range at a time, or None if the data has no labels."""
    return data._rows_in_store().values(data._column_reader("label")) if data._has_column("label") else None


def origins_of_datasets(datasets: Iterable[DatasetBase]) -> Origins:
    """Return the files that these Datasets come from, whether or not they have been binned yet."""
    origins = NO_ORIGINS
    for data in datasets:
        if isinstance(data.data, DatasetBase):
            origins |= origins_of_datasets([data.data])
        elif data._store is not None:
            origins |= origins_of_store(data._store)
        else:
            origins |= origins_of_data(data.data) | origins_of_datasets(filter(None, [data.reference]))
    return origins
