"""Turns the values that a sparse batch lists into bins, and writes them."""

from collections.abc import Mapping

import numpy as np

from oocgbm.binning.edges.categories import CategoryLookup
from oocgbm.binning.edges.commonest_bins import bins_of_zero
from oocgbm.binning.passes.reading import FeatureBatch
from oocgbm.binning.passes.sparse_features import have_same_fill
from oocgbm.readers.sparse_columns import SparseColumns
from oocgbm_kernels.binning import ZERO_THRESHOLD
from oocgbm_kernels.cpu.threads import compiled, run_ranges
from oocgbm_storage import FeatureTable
from oocgbm_storage.bin_writer import BinWriter

_LEAST_ZERO = -ZERO_THRESHOLD
_JUST_ABOVE_LEAST_ZERO = float(np.nextafter(_LEAST_ZERO, 0))
_STEPS_PER_ENTRY = 8
_PATCH = 128


class SparseBinner:
    """Bins sparse batches of the `features` that are read. `lookups` has the categorical ones, by their index there."""

    def __init__(
        self, table: FeatureTable, features: np.ndarray, lookups: Mapping[int, CategoryLookup], threads: int
    ) -> None:
        self._table, self._features, self._lookups, self._threads = table, features, lookups, threads
        self._unlisted: tuple[np.ndarray | None, np.ndarray] | None = None

    def write(self, batch: FeatureBatch, writer: BinWriter) -> None:
        rows = range(batch.first_row, batch.first_row + len(batch.values))
        if isinstance(columns := batch.values, SparseColumns):
            # The store's features that are not read go with their neighbours.
            own, after = self._features[batch.features], self._features[batch.features[-1] + 1 :]
            written = np.arange(own[0] if batch.features[0] else 0, after[0] if len(after) else len(self._table))
            features = own.astype(np.int32).repeat(np.diff(columns.starts))
            bins = find_bins(self._table, features, columns.values, self._threads)
            writer.write_entries(
                rows, features, columns.rows, bins, features=written, unlisted=self._unlisted_bins(None)
            )
        else:
            writer.write_entries(rows, *self._entries(batch), unlisted=self._unlisted_bins(batch.values.nan_fill))

    def _entries(self, batch: FeatureBatch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the store's feature number, the row in the batch and the bin of each value that the batch lists."""
        rows, table = batch.values, self._table
        features = rows.columns if len(self._features) == len(table) else self._features[rows.columns].astype(np.int32)
        bins = find_bins(table, features, rows.values, self._threads)
        for column in batch.categories():
            bins[column.entries] = self._lookups[column.feature].bins(column)
        return features, rows.entry_rows(), bins

    def _unlisted_bins(self, nan_fill: np.ndarray | None) -> np.ndarray:
        """Returns the bin of the cells that a batch leaves out, for each of the store's features.

        Batches that leave out the same values get the same array.
        """
        if self._unlisted is None or not have_same_fill(nan_fill, self._unlisted[0]):
            bins = np.zeros(len(self._table), np.int32)
            bins[self._features] = bins_of_zero(self._table)[self._features]
            if nan_fill is not None:
                bins[self._features[nan_fill]] = self._table.nan_bins[self._features[nan_fill]]
            self._unlisted = nan_fill, bins
        return self._unlisted[1]


def find_bins(table: FeatureTable, features: np.ndarray, values: np.ndarray, threads: int = 1) -> np.ndarray:
    """Returns the bin of each `values[i]` in the numerical feature `features[i]`, as uint16."""
    features = features.astype(np.int32, copy=False)
    bins, edges = np.empty(len(features), np.uint16), (table.edges, table.edge_offsets, table.nan_bins)
    run_ranges(
        threads,
        len(bins),
        _STEPS_PER_ENTRY,
        lambda start, stop: _find_bins(features[start:stop], values[start:stop], edges, bins[start:stop]),
    )
    return bins


@compiled
def _find_bins(features: np.ndarray, values: np.ndarray, table: tuple, bins: np.ndarray) -> None:
    """Writes each value's bin: the number of its feature's edges below it, as in `BinLayout`."""
    edges, offsets, nan_bins = table
    targets, probes = np.empty(_PATCH), np.empty(_PATCH)
    places, candidates = np.empty(_PATCH, np.int64), np.empty(_PATCH, np.int64)
    for start in range(0, len(bins), _PATCH):
        count, most = min(_PATCH, len(bins) - start), 0
        for index in range(count):
            feature, value = np.uint32(features[start + index]), np.float64(values[start + index])
            targets[index] = _JUST_ABOVE_LEAST_ZERO if value == _LEAST_ZERO else value
            places[index], candidates[index] = offsets[feature], offsets[feature + 1] - offsets[feature]
            most = max(most, candidates[index])
        # All entries take each step of the search together, so that no load waits for another, and nothing branches.
        while most > 1:
            for index in range(count):
                probes[index] = edges[np.uint64(max(places[index] + (candidates[index] >> 1) - 1, 0))]
            for index in range(count):
                half = candidates[index] >> 1
                places[index] += half * (probes[index] < targets[index])
                candidates[index] -= half
            most -= most >> 1
        for index in range(count):
            feature, is_nan = np.uint32(features[start + index]), targets[index] != targets[index]
            bins[start + index] = nan_bins[feature] if is_nan else places[index] - offsets[feature]
