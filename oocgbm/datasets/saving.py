"""Writes Datasets as a new store, without binning them again."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from oocgbm.binning.rows.input_rows import InputRows
from oocgbm.columns.names import first_in_store
from oocgbm.datasets.access import origins_of_datasets
from oocgbm.datasets.base import DatasetBase
from oocgbm.datasets.store_columns import LEFT_OUT, ColumnChoice
from oocgbm.errors import InputError
from oocgbm.files.locations import locate, open_store
from oocgbm.files.origins import stand_in
from oocgbm.files.output import store_output
from oocgbm.model.column_record import join_records
from oocgbm.params import Params
from oocgbm.params.recorded import COLUMN_NAMES, lists_record, recorded_binning, recorded_lists, side_by_side
from oocgbm.readers.source import has_own_names
from oocgbm.runtime.progress import log, task
from oocgbm.runtime.resources import scratch_folder
from oocgbm.runtime.user_text import quote
from oocgbm_storage import FeatureTable, Names, Store, StoreWriter
from oocgbm_storage.locations import Location
from oocgbm_storage.scratch_stores import Lease, scratch_lease
from oocgbm_storage.store import is_finished_store
from oocgbm_storage.writer import copy_bins

# The keys of a store's `binning` that say where each row column came from.
_ORIGINS = {
    "label": ("label_column", "label_name"),
    "weight": ("weight_column",),
    "init_score": ("init_score_column",),
    "query_sizes": ("group_column",),
}


def save(data: DatasetBase, path: Any) -> None:
    """Write `data` as a store at `path`. Without `overwrite`, a store already there is left if equal, else refused."""
    store, params = data._constructed(), data._own_params()
    path = locate(path, params)
    if params.overwrite or not is_finished_store(path):
        origins = origins_of_datasets([data])
        # A Dataset may be saved over the store that it opened, but not over a file that it was binned from.
        with store_output(path, origins if data._scratch else origins.replaceable(), params.updated({"append": None})):
            _write([data], store.features.names, path, params)
    elif _is_saved_in(data, open_store(path, params)):
        log.info("%s holds this Dataset already", path)
    else:
        raise InputError(
            f"save_binary cannot write {path}, which holds a store of other data or other settings: remove it, "
            "or give the Dataset the parameter overwrite=true"
        )


def _is_saved_in(data: DatasetBase, saved: Store) -> bool:
    """Return whether `saved` holds what saving `data` would write, so that a script can be run a second time."""
    store, rows, saved_rows = data._constructed(), data._input_rows(), InputRows.of(saved)
    if rows.stored != saved_rows.stored or not store.features.same_bins(saved.features):
        return False
    # The fingerprint does not cover the record of skipped rows.
    if rows.is_known and saved_rows.is_known and not rows.has_same_gaps(saved_rows):
        return False
    is_unchanged = all(map(data._is_as_stored, _ORIGINS)) and not len(_left_out(data))
    if is_unchanged and store.fingerprint == saved.fingerprint:
        return True
    copy, lease = copy_to_scratch([data], store.features.names)
    lease.end()
    return copy.fingerprint == saved.fingerprint


def copy_to_scratch(parts: Sequence[DatasetBase], names: Sequence[str]) -> tuple[Store, Lease]:
    """Copy the features of the Datasets `parts`, as `names`, to a temporary store with the first one's row columns."""
    params = parts[0]._own_params()
    lease = scratch_lease(scratch_folder(params))
    stand_in(lease, origins_of_datasets(parts))
    try:
        return _write(parts, names, lease.path, params), lease
    except BaseException:
        lease.end()
        raise


def joined_names(store: Store, other: Store) -> Names:
    """Return the feature names for two stores side by side. Default names in `other` get their new column numbers."""
    old, new = store.features.names, other.features.names
    if not has_own_names(new):
        new = Names.defaults(len(new), first=len(old))
    if (name := first_in_store(store, new)) is not None:
        raise InputError(f"both Datasets have a column {quote(name)}; rename one with set_feature_name")
    return Names.join([old, new])


def _write(parts: Sequence[DatasetBase], names: Sequence[str], path: Location, params: Params) -> Store:
    stores, input_rows = [part._constructed() for part in parts], parts[0]._input_rows()
    rows = input_rows.stored
    features = dataclasses.replace(FeatureTable.join([store.features for store in stores]), names=Names.of(names))
    # A copy lists the store's input files in its `origin` only if it has all the store's rows.
    origin = {key: value for key, value in stores[0].origin.items() if rows == stores[0].rows or key == "has_reference"}
    with (
        StoreWriter(
            path,
            features,
            rows,
            chunk_rows=params.chunk_rows,
            chunk_features=params.chunk_features,
            binning=_binning_record(parts, names),
            column_record=join_records(stores),
            origin=origin,
            overwrite=params.overwrite,
            records_skips=input_rows.is_known,
        ) as writer,
        task("Copying", rows * len(parts), "rows") as bar,
    ):
        _copy_row_columns(parts[0], writer)
        for start, stop in input_rows.staying.row_ranges() if input_rows.has_gaps else ():
            writer.write_skipped(input_rows.count, ~input_rows.staying.mask(start, stop))
        first_group = 0
        for part, store in zip(parts, stores, strict=True):
            copy_bins(store, part._rows_in_store().mask, writer, first_group, bar.advance)
            first_group += len(store.features)
        return writer.commit()


def _copy_row_columns(data: DatasetBase, writer: StoreWriter) -> None:
    store, rows, written = data._constructed(), data._rows_in_store(), 0
    readers = {name: data._column_reader(name) for name in ("label", "weight", "init_score") if data._has_column(name)}
    for start, stop in rows.row_ranges():
        if (mask := rows.mask(start, stop)).any():
            for name, read in readers.items():
                writer.write_column(name, written, read(start, stop)[mask])
            for name in store.kept_names:
                for chunk in store.read_kept(name, start, stop).filter(mask).chunks:
                    writer.write_kept(name, chunk)
            written += int(mask.sum())
    if (sizes := data._whole_column("query_sizes")) is not None:
        writer.write_column("query_sizes", 0, sizes)


def _left_out(data: DatasetBase) -> np.ndarray:
    """Return the features excluded by `ignore_column` in the Dataset's `params` or saved store, but not in a run's."""
    return ColumnChoice.of(data._constructed(), data._own_params(), None).ignored


def _binning_record(parts: Sequence[DatasetBase], names: Sequence[str]) -> dict[str, Any]:
    """Return the `binning` metadata for a store that joins the Datasets `parts`, with the feature names `names`."""
    data, stores = parts[0], [part._constructed() for part in parts]
    stale = [key for name, keys in _ORIGINS.items() if not data._is_as_stored(name) for key in keys]
    binning = {key: value for key, value in stores[0].binning.items() if key not in (*stale, "label_classes")}
    if classes := data._label_classes() if data._has_column("label") else None:
        binning["label_classes"] = classes
    firsts = list(itertools.accumulate((len(store.features) for store in stores), initial=0))
    ignored = [first + _left_out(part) for first, part in zip(firsts, parts, strict=False)]
    if left_out := np.concatenate(ignored).tolist():
        binning[LEFT_OUT] = left_out
    if len(parts) > 1:
        binning.pop("categorical_feature", None)
        binning |= side_by_side([(recorded_binning(store), len(store.features)) for store in stores])
        binning.pop(COLUMN_NAMES, None)
        lists = zip(firsts, map(recorded_lists, stores), strict=False)
        binning |= lists_record({first + feature: some[feature] for first, some in lists for feature in some})
    elif (old_names := stores[0].features.names) != names and has_own_names(old_names):
        binning.setdefault(COLUMN_NAMES, list(old_names))
    return binning
