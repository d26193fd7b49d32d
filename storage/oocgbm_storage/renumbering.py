"""Gives some features' stored bins new numbers, in the row segments where any of those bins occur.

Dense features get new arrays that supersede the older ones. Small arrays of earlier renumberings are taken into the new
ones, so that a segment never collects many. The kernels use every entry of a sparse array, so that is replaced whole.
"""

import dataclasses
import itertools
import os
from collections.abc import Iterator, Mapping

import numpy as np

from oocgbm_storage.copying import Batch, BinSink, BinSource, DenseBatch, Effort
from oocgbm_storage.features import FeatureTable
from oocgbm_storage.manifest import RowSegment
from oocgbm_storage.parts import BinEntry, DenseEntry, SparseEntry
from oocgbm_storage.segment_writer import SegmentWriter
from oocgbm_storage.store import Store
from oocgbm_storage.transaction import Transaction

# Maps a feature to the new number of each of its old bins. NO_BIN marks a bin that no row may be in.
BinNumbers = Mapping[int, np.ndarray]
NO_BIN = -1


class NoSuchBin(Exception):
    """A stored row is in an old bin that has no new number (`NO_BIN`). The argument is the feature's index."""


class Renumberer:
    """Turns the bins of `store` into those of the feature `table`. `numbers[feature]` maps old bins to new ones."""

    def __init__(self, store: Store, table: FeatureTable, numbers: BinNumbers) -> None:
        self._store, self.table = store, table
        self._changed = np.array(sorted(numbers), np.int64)
        maps = [numbers[feature] for feature in self._changed.tolist()]
        # All the maps lie in one array, after one that changes nothing.
        unchanged = np.arange(store.features.num_bins.max())
        self._maps = np.concatenate([unchanged, *maps]).astype(np.int32)
        self._map_starts = np.zeros(len(table), np.int64)
        self._map_starts[self._changed] = np.cumsum([len(unchanged), *map(len, maps)])[:-1]

    def copy(self, rows: range, features: np.ndarray, sink: BinSink, effort: Effort) -> None:
        """Write the new bins of the store's `rows` and ascending `features` to `sink`, from its first row on."""
        for batch in self._old_batches(rows, features, effort):
            self._renumbered(batch).write_to(sink)

    def renumbered(self, segment: RowSegment, start: int, transaction: Transaction, effort: Effort) -> RowSegment:
        """Return the store's row `segment`, which begins at the row `start`, with new arrays where its bins change."""
        rows = range(start, start + segment.rows)
        if not len(moving := self._moving_features(rows, effort.unreported)):
            effort.on_rows(segment.rows)
            return segment
        by_segment = np.split(moving, moving.searchsorted(self.table.segment_starts[1:-1]))
        staying, redone = zip(*map(self._choose_work, itertools.count(), segment.bins, by_segment), strict=True)
        features = np.concatenate(redone)
        with SegmentWriter(
            transaction, self.table, segment.rows, segment.block_rows, features=features, **effort.for_writer
        ) as writer:
            self.copy(rows, features, writer, effort)
            bins = [old + new for old, new in zip(staying, writer.finish(), strict=True)]
        return dataclasses.replace(segment, bins=bins)

    def _old_batches(self, rows: range, features: np.ndarray, effort: Effort) -> Iterator[Batch]:
        source = BinSource(self._store, features, features, rows)
        old, new = source.omitted_bins, self.table.omitted_bin[features]
        return source.batches((old >= 0) & (new >= 0) & (self._maps[self._map_starts[features] + old] == new), effort)

    def _moving_features(self, rows: range, effort: Effort) -> np.ndarray:
        """Return the features, ascending, of which a bin that is stored for the store's `rows` gets a new number.

        A dense feature that loses bits is always among them, since no array may be wider than the feature table says.
        """
        is_moving = ((self.table.bits < self._store.features.bits) & ~self.table.is_sparse)[self._changed]
        for batch in self._old_batches(rows, self._changed, effort):
            differs = self._renumbered(batch).bins != batch.bins
            if isinstance(batch, DenseBatch):
                moved = differs.any(axis=1)
            else:  # An entry must also go if its bin is now the omitted one.
                moved = batch.owners[differs | (batch.bins == self.table.omitted_bin[batch.features][batch.owners])]
            is_moving[self._changed.searchsorted(batch.features[moved])] = True
        return self._changed[is_moving]

    def _choose_work(self, index: int, arrays: list[BinEntry], moving: np.ndarray) -> tuple[list[BinEntry], np.ndarray]:
        """Return which `arrays` of the feature segment `index` stay, and the features to write: the `moving` ones, and
        those of the arrays that go. A dense array goes if its features at most triple the dense bins to be written."""
        table, going = self.table, set()
        first, stop = table.segment_starts[index : index + 2]
        dense, sparse = moving[~table.is_sparse[moving]], moving[table.is_sparse[moving]]
        if len(sparse):
            sparse = first + np.flatnonzero(table.is_sparse[first:stop])
            going = {array.path for array in arrays if isinstance(array, SparseEntry)}
        candidates = [array for array in arrays if isinstance(array, DenseEntry) and len(dense)]
        for array in sorted(candidates, key=lambda array: array.layout.features * array.layout.bits):
            others = np.setdiff1d(first + self._store.listed_features(index, array), dense, assume_unique=True)
            if table.bits[others].sum() <= 2 * table.bits[dense].sum():
                dense = np.union1d(dense, others)
                going.add(array.path)
        return [array for array in arrays if array.path not in going], np.union1d(dense, sparse)

    def _renumbered(self, batch: Batch) -> Batch:
        map_starts = self._map_starts[batch.features]
        if not map_starts.any() or not batch.bins.size:
            return batch
        if isinstance(batch, DenseBatch):
            bins = batch.bins.copy()
            for place in np.flatnonzero(map_starts).tolist():
                bins[place] = _checked(self._maps[map_starts[place] :][bins[place]], batch.features[place])
            return batch._replace(bins=bins)
        bins = self._maps[map_starts[batch.owners] + batch.bins]
        return batch._replace(bins=_checked(bins, batch.features[batch.owners]))


def _checked(bins: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Return `bins`, unless one is NO_BIN. `features` has the feature of each, or one feature for all."""
    if bins.min() == NO_BIN:
        raise NoSuchBin(int(np.broadcast_to(features, bins.shape)[bins.argmin()]))
    return bins


def stored_like(old: FeatureTable, table: FeatureTable, numbers: BinNumbers) -> FeatureTable:
    """Return `table` with the feature segments and sparse features of `old`. `numbers` maps the bins of `old`."""
    omitted = old.omitted_bin.copy()
    for feature, bins in numbers.items():
        if omitted[feature] >= 0 and bins[omitted[feature]] != NO_BIN:
            omitted[feature] = bins[omitted[feature]]
    return dataclasses.replace(table, omitted_bin=omitted, density=old.density, segment_starts=old.segment_starts)


def segments_with_starts(store: Store) -> Iterator[tuple[RowSegment, int]]:
    """Yield each row segment of `store`, with the number of its first row."""
    segments = store.manifest.row_segments
    return zip(segments, itertools.accumulate((segment.rows for segment in segments), initial=0), strict=False)


def write_renumbered(
    store: Store, table: FeatureTable, numbers: BinNumbers, path: str | os.PathLike[str], effort: Effort
) -> Store:
    """Write a copy of `store` at `path`, with the bins of the feature `table`. Unchanged files are hard-linked.

    `numbers[feature]` maps old bins to new ones.
    """
    renumberer = Renumberer(store, stored_like(store.features, table, numbers), numbers)
    with Transaction(path, overwrite=False) as transaction:
        segments = [renumberer.renumbered(*placed, transaction, effort) for placed in segments_with_starts(store)]
        files = transaction.write_features(renumberer.table)
        manifest = dataclasses.replace(store.manifest, feature_segments=files, row_segments=segments)
        return transaction.commit(transaction.adopt(manifest, store))
