"""Turns dense batches into packed columns, and has a thread write them while the next ones are made."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from oocgbm.binning.budget import Budget
from oocgbm.binning.edges.categories import CategoryLookup
from oocgbm.binning.passes.reading import FeatureBatch
from oocgbm.binning.passes.runs import cut_into_runs
from oocgbm.readers.source import is_on_gpu
from oocgbm_kernels.binning import PACKED_ROW_STEP, BinLayout, Binner, Packer
from oocgbm_storage import FeatureTable
from oocgbm_storage.bin_writer import BinWriter
from oocgbm_storage.feature_runs import run_heads
from oocgbm_storage.packing import bytes_of_rows, pack_columns

# Each run costs a reading of the part and some Python calls, so it has this many features at least.
_LEAST_RUN_FEATURES = 32
_LEAST_BUFFER_BYTES = 8 << 20


class _Section(NamedTuple):
    """Neighbouring columns of a packer's buffer that have one width, and are all dense or all sparse."""

    features: np.ndarray
    bits: int
    bits_before: int  # as in `BinLayout`
    category_columns: np.ndarray  # the places of the categorical ones among `features`
    category_lines: np.ndarray  # and among the run's categorical features


class _Packing(NamedTuple):
    """Where a run's features lie in a packer's buffer."""

    layout: BinLayout
    numerical: np.ndarray  # for each slot of the layout, its place among the run's features that are read
    category_lines: dict[int, int]  # numbers the run's categorical features, by their index in `ColumnRoles.features`
    sections: list[_Section]


@dataclasses.dataclass(frozen=True, eq=False)
class FeatureRun:
    """Consecutive `features` of a table, which are read and packed together. Those that are not read get bin 0."""

    table: FeatureTable
    features: range
    read: np.ndarray  # indices into `all_read`, in the order of the features
    all_read: np.ndarray  # `ColumnRoles.features`

    @functools.cached_property
    def packing(self) -> _Packing:
        table, own = self.table, slice(self.features.start, self.features.stop)
        kinds = 2 * table.bits[own] + table.is_sparse[own]
        order = np.argsort(kinds, kind="stable")
        bits, bits_before = table.bits[own][order].astype(np.int64), np.empty(len(order), np.int64)
        bits_before[order] = np.cumsum(bits) - bits

        read = self.all_read[self.read]
        numerical, categorical = (np.flatnonzero(table.categorical[read] == value) for value in (False, True))
        slots = read[numerical]
        edge_starts = table.edge_offsets[slots]
        layout = BinLayout(
            int(bits.sum()),
            bits_before[slots - own.start],
            table.bits[slots].astype(np.int32),
            table.nan_bins[slots],
            edge_starts,
            (table.edge_offsets[slots + 1] - edge_starts).astype(np.int32),
            table.edges,
        )
        sections = []
        for low, high in itertools.pairwise([*run_heads(kinds[order]).tolist(), len(order)]):
            features, first = own.start + order[low:high], order[low]
            lines = np.flatnonzero(kinds[read[categorical] - own.start] == kinds[first])
            columns = features.searchsorted(read[categorical[lines]])
            sections.append(_Section(features, int(bits[low]), int(bits_before[first]), columns, lines))
        return _Packing(layout, numerical, dict(zip(self.read[categorical].tolist(), itertools.count())), sections)


def plan_runs(
    table: FeatureTable, read: np.ndarray, is_packed: np.ndarray, most_columns: int | None
) -> list[FeatureRun]:
    """Divides all of a table's features into runs, each with about `most_columns` of those that are `read`."""
    runs = cut_into_runs(np.argsort(read), most_columns and max(most_columns, _LEAST_RUN_FEATURES), is_packed)
    bounds = itertools.pairwise([0, *(int(read[run[0]]) for run in runs[1:]), len(table)])
    return [FeatureRun(table, range(*ends), run, read) for run, ends in zip(runs, bounds, strict=True)]


class ColumnPacker:
    """Collects packed columns until they are long enough for an efficient write, then hands them to `background`.

    `lookups` bin the categorical features, by their index in `ColumnRoles.features`.
    """

    def __init__(
        self, budget: Budget, lookups: Mapping[int, CategoryLookup], writer: BinWriter, background: ThreadPoolExecutor
    ) -> None:
        self._budget, self._lookups, self._writer, self._background = budget, lookups, writer, background
        self._writing: Future[None] | None = None
        self._packer: Packer | None = None
        self._packing: tuple[FeatureRun, Binner] | None = None
        self._capacity = 0
        self._waiting = range(0)  # the rows in the buffer
        # The packer handles only numerical features. The bins of the others wait here, unpacked.
        self._category_bins = np.empty((0, 0), np.uint16)

    def add(self, run: FeatureRun, batch: FeatureBatch, expected_rows: int) -> None:
        """Packs a batch of the features `run`. The buffer holds at most `expected_rows`, the rows yet to come."""
        if self._packing != (run, batch.binner):
            self.finish()
            self._begin(run, batch, expected_rows)
        assert self._packer is not None
        lines, columns = run.packing.category_lines, batch.positions[run.packing.numerical]
        categories = {lines[found.feature]: self._lookups[found.feature].bins(found) for found in batch.categories()}
        start = 0
        while start < len(batch.values):
            at_row, last_row = self._waiting.stop - self._origin, self._row_to_flush_at
            count = min(len(batch.values) - start, last_row - self._waiting.stop)
            self._packer.pack(batch.values[start : start + count], columns, at_row)
            for line, bins in categories.items():
                self._category_bins[line, at_row : at_row + count] = bins[start : start + count]
            start, self._waiting = start + count, range(self._waiting.start, self._waiting.stop + count)
            if self._waiting.stop == last_row:
                self._flush()

    def finish(self) -> None:
        """Writes the rows that wait, and returns once the writer is idle."""
        if self._waiting:
            self._flush()
        self._wait()
        self._packer = self._packing = None

    @property
    def _origin(self) -> int:
        """The row at the start of the buffer's columns, which begins a byte in each of them."""
        return self._waiting.start - self._waiting.start % 8

    @property
    def _row_to_flush_at(self) -> int:
        """The buffer's end, or the last end of a block before that, since whole blocks go straight into tiles."""
        end = self._origin + self._capacity
        block_end = end - end % self._writer.files.block_rows
        return block_end if block_end > self._waiting.start and end < self._writer.files.rows else end

    def _begin(self, run: FeatureRun, batch: FeatureBatch, expected_rows: int) -> None:
        self._packing, self._waiting = (run, batch.binner), range(batch.first_row, batch.first_row)
        layout, categories = run.packing.layout, len(run.packing.category_lines)
        fitting = 8 * self._budget.staging(is_on_gpu(batch.values)) // (layout.row_bits + 16 * categories)
        # Each writing thread can take a block. More would only touch fresh pages, and delay the first write.
        block_rows = self._writer.files.block_rows
        useful = max(self._budget.threads * block_rows, 8 * _LEAST_BUFFER_BYTES // layout.row_bits)
        rows = min(fitting - fitting % (block_rows if fitting > block_rows else 1), useful)
        steps = min(max(rows // PACKED_ROW_STEP, 1), -(-(batch.first_row % 8 + expected_rows) // PACKED_ROW_STEP))
        self._capacity = steps * PACKED_ROW_STEP
        self._packer = batch.binner.packer(layout, self._capacity)
        self._category_bins = np.zeros((categories, self._capacity), np.uint16)

    def _flush(self) -> None:
        assert self._packer is not None
        assert self._packing is not None
        buffer, rows, origin = self._packer.fetch(), self._waiting, self._origin
        packed = []
        for section in self._packing[0].packing.sections:
            columns = buffer[section.bits_before * self._capacity // 8 :]
            columns = columns[: len(section.features) * section.bits * self._capacity // 8]
            columns = columns.reshape(len(section.features), -1)[:, bytes_of_rows(rows, section.bits, origin)]
            bins = self._category_bins[section.category_lines, rows.start - origin : rows.stop - origin]
            columns[section.category_columns] = pack_columns(bins, section.bits, rows.start)
            packed.append((section.features, columns))
        self._wait()
        self._writing = self._background.submit(self._write, rows, packed)
        self._waiting = range(rows.stop, rows.stop)

    def _write(self, rows: range, packed: list[tuple[np.ndarray, np.ndarray]]) -> None:
        for features, columns in packed:
            self._writer.write_packed(rows, features, columns)

    def _wait(self) -> None:
        if self._writing is not None:
            self._writing.result()
