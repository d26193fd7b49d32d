"""Copies Datasets into a new store without binning them again, for `save_binary`, `add_features_from` and `rewrite`."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from oocgbm.binning.appending.grown_features import unread_features
from oocgbm.binning.rows.row_table import NUMBER_COLUMNS
from oocgbm.datasets.base import DatasetBase
from oocgbm.datasets.fewer_features import Description, with_only
from oocgbm.datasets.store_columns import LEFT_OUT, ColumnChoice
from oocgbm.model.column_record import ColumnRecord, join_records
from oocgbm.params import Params
from oocgbm.params.recorded import COLUMN_NAMES, lists_record, recorded_binning, recorded_lists, side_by_side
from oocgbm.readers.source import has_own_names
from oocgbm.runtime.copy_budget import copying_step
from oocgbm.runtime.progress import beat
from oocgbm_storage import FeatureTable, Names, Store, StoreWriter
from oocgbm_storage.copying import BinSource, copy_bins
from oocgbm_storage.earlier_rows import origin_after_merging
from oocgbm_storage.layout import split_range
from oocgbm_storage.locations import Location
from oocgbm_storage.recounting import with_real_sparsity
from oocgbm_storage.transaction import Transaction

# The keys of a store's `binning` that say where each row column came from.
_ORIGINS = {
    "label": ("label_column", "label_name"),
    "weight": ("weight_column",),
    "init_score": ("init_score_column",),
    "position": (),
    "query_sizes": ("group_column",),
}


def is_as_stored(data: DatasetBase) -> bool:
    """Return whether `data` has its store's labels, weights and so on, and leaves out none of its features."""
    return all(map(data._is_as_stored, _ORIGINS)) and not len(_left_out(data))


def write_copy(
    parts: Sequence[DatasetBase],
    names: Sequence[str],
    destination: Location | Transaction,
    params: Params,
    used: np.ndarray | None = None,
) -> Store:
    """Write a store with the features of the Datasets `parts`, side by side and called `names`, and with the first
    one's row columns. `used` limits a copy of one Dataset to those ascending features."""
    stores, input_rows = [part._constructed() for part in parts], parts[0]._input_rows()
    rows, first = input_rows.stored, stores[0]
    described = _describe(parts, names)
    if used is None:
        features = [np.arange(len(store.features)) for store in stores]
        targets = np.split(np.arange(len(names)), np.cumsum(list(map(len, features)))[:-1])
    else:
        described, numbers = with_only(described, used)
        features, targets = [used], [numbers]
    sources = list(map(_bins_of, parts, features, targets))
    tables = [described.table, *(store.features for store in stores)]
    with copying_step("Counting bins", rows * len(parts), tables, params) as effort:
        table = with_real_sparsity(described.table, sources, rows, effort)

    # Only a copy with all the store's rows has had its input files. One that lacks features may get them appended.
    has_all_rows = rows == first.rows
    origin = origin_after_merging(first)
    origin = {key: value for key, value in origin.items() if has_all_rows or key == "has_reference"}
    with (
        copying_step("Copying", rows * len(parts), tables, params) as effort,
        StoreWriter(
            destination,
            table,
            rows,
            chunk_rows=params.chunk_rows,
            chunk_features=params.chunk_features,
            binning=described.binning,
            column_record=described.record.to_json(),
            origin=origin,
            appended=first.manifest.appended if has_all_rows and used is None else (),
            overwrite=params.overwrite,
            records_skips=input_rows.is_known,
            **effort.for_writer,
        ) as writer,
    ):
        _copy_row_columns(parts[0], writer)
        for start, stop in input_rows.staying.row_ranges() if input_rows.has_gaps else ():
            writer.write_skipped(input_rows.count, ~input_rows.staying.mask(start, stop))
        for source in sources:
            copy_bins(source, table, writer, effort)
        if used is not None and len(unused := np.delete(np.arange(len(table)), targets[0])):
            for _, start, stop in split_range(0, rows, writer.bins.files.block_rows):
                writer.write_entries(range(start, stop), *np.empty((3, 0), np.int64), features=unused)
        return writer.commit()


def _bins_of(data: DatasetBase, features: np.ndarray, targets: np.ndarray) -> BinSource:
    rows = data._rows_in_store()
    return BinSource(data._constructed(), features, targets, range(rows.start, rows.stop), rows.mask)


def _describe(parts: Sequence[DatasetBase], names: Sequence[str]) -> Description:
    """Describe one feature segment with all the features of the Datasets `parts`, under `names`."""
    stores = [part._constructed() for part in parts]
    table = FeatureTable.join([store.features for store in stores])
    table = dataclasses.replace(table, names=Names.of(names), segment_starts=np.array([0, len(table)]))
    firsts = itertools.accumulate((len(store.features) for store in stores), initial=0)
    # For a store that does not record its unread features, they are guessed from segments that the copy merges.
    unread = np.concatenate([first + unread_features(store) for first, store in zip(firsts, stores, strict=False)])
    record = dataclasses.replace(ColumnRecord.parse(join_records(stores), len(table)), unread=unread)
    return Description(table, _binning_record(parts, names), record)


def _copy_row_columns(data: DatasetBase, writer: StoreWriter) -> None:
    store, rows, written = data._constructed(), data._rows_in_store(), 0
    readers = {name: data._column_reader(name) for name in NUMBER_COLUMNS if data._has_column(name)}
    for start, stop in rows.row_ranges():
        beat()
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
