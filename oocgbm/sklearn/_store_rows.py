"""`StoreRows`, which lets scikit-learn's splitters take the length of a store and choose rows of it."""

import copy
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from oocgbm.datasets.access import exact_labels, label_classes
from oocgbm.datasets.dataset import Dataset
from oocgbm.datasets.subset import PassingSubset
from oocgbm.errors import InputError


class StoreRows:
    """Wraps a store, a file or a Dataset as the `X` of `GridSearchCV`, `cross_val_score` or `train_test_split`.

    Indexing returns a `StoreRows` of some rows, in any order but each at most once. It shares the original's store and
    cached bins. `params` are those of `Dataset`. Data that is not yet a store is binned at once.
    """

    ndim = 2

    def __init__(self, data: Any, params: Mapping[str, Any] | None = None) -> None:
        if isinstance(data, Dataset) and params:
            raise InputError("a Dataset has its own params; give them to it, and not to StoreRows")
        self._whole = (data if isinstance(data, Dataset) else Dataset(data, params=params)).construct()
        self._numbers: range | np.ndarray = range(self._whole.num_data())

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self._whole.num_feature()

    @property
    def labels(self) -> np.ndarray:
        """The labels of these rows, in memory: the `y` that a scorer or a stratified splitter needs."""
        return in_chosen_order(self, whole_labels(as_dataset(self)))

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, key: Any) -> "StoreRows":
        if isinstance(key, tuple):
            key, *columns = key
            if not all(part is Ellipsis or (isinstance(part, slice) and part == slice(None)) for part in columns):
                raise InputError("StoreRows chooses rows only; the parameter ignore_column leaves out features")
        chosen, numbers = copy.copy(self), self._numbers
        if isinstance(key, slice):
            chosen._numbers = numbers[key]
        elif np.ndim(key) == 1:
            every = np.arange(numbers.start, numbers.stop, numbers.step) if isinstance(numbers, range) else numbers
            chosen._numbers = every[np.asarray(key)]
        else:
            raise TypeError("StoreRows takes a slice, a mask or a list of row numbers; a single row has only its bins")
        return chosen

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise TypeError("StoreRows has bins and no values, so only oocgbm's estimators can read it")

    def __repr__(self) -> str:
        return "StoreRows({:,} rows, {:,} features)".format(*self.shape)


def as_dataset(rows: StoreRows) -> Dataset:
    """Return `rows` as a Dataset. It has them in the store's order, whatever order they were indexed in."""
    whole = rows._whole
    is_whole = isinstance(rows._numbers, range) and len(rows) == whole.num_data()
    return PassingSubset(whole if is_whole else whole.subset(rows._numbers, {"row_numbers": "stored"}), keeper=whole)


def store_order(rows: StoreRows) -> np.ndarray | None:
    """Return the indices that sort `rows` into the store's order, or None if they are in that order already."""
    numbers = rows._numbers
    if isinstance(numbers, range):
        return None if numbers.step > 0 else np.arange(len(numbers))[::-1]
    return None if (numbers[1:] > numbers[:-1]).all() else np.argsort(numbers)


def in_chosen_order(rows: StoreRows, values: Any) -> Any:
    """Reorder `values`, one for each of `rows`, from the store's row order to the order in which `rows` was indexed."""
    order = store_order(rows)
    return values if order is None else values[np.argsort(order)]


def whole_labels(data: Dataset) -> np.ndarray:
    """Return the label of every row of `data`, as the original text if the labels were read from text."""
    labels = exact_labels(data)
    if labels is None:
        raise InputError("the data has no labels: give y")
    texts = label_classes(data)
    return np.array(texts)[labels.astype(np.intp)] if texts else labels.copy()
