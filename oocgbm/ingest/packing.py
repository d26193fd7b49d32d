"""The second pass of binning: turn values into packed bins, and write them while the next ones are made."""

import dataclasses
import functools
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from oocgbm.ingest.bin_rule import ZERO_THRESHOLD
from oocgbm.ingest.budget import Budget
from oocgbm.ingest.scan import Cells, Reading, Scanner, changed_input, check_same_rows
from oocgbm.ingest.source import is_on_gpu
from oocgbm.progress import task
from oocgbm_kernels.binning import GROUP_WORDS, WORD_BYTES, BinLayout, Binner, Packer
from oocgbm_storage import GROUP_BYTES, MISSING_NAN, FeatureTable, StoreWriter

_BYTES_PER_JOB = 4096


@dataclasses.dataclass(frozen=True, eq=False)
class GroupRun:
    """Consecutive groups that are packed together."""

    first_group: int
    layout: BinLayout
    members: np.ndarray  # by slot: an index into the features that are read


def _search_edges(table: FeatureTable) -> np.ndarray:
    """The edges that values are compared with.

    The last negative bin ends at -ZERO_THRESHOLD, as LightGBM's does. But prediction reads that very value as zero, so
    it must fall in the bin of zero.
    """
    return np.where(table.edges == -ZERO_THRESHOLD, np.nextafter(-ZERO_THRESHOLD, -np.inf), table.edges)


def plan_runs(table: FeatureTable, edges: np.ndarray, features: np.ndarray, most_columns: int | None) -> list[GroupRun]:
    """Cuts the groups into runs that hold at most `most_columns` of `features`, or are a single group."""
    first_bits = table.byte_offset[features] * 8 + table.bit_shift[features]
    members = np.argsort(first_bits)
    features, first_bits = features[members], first_bits[members]
    groups = len(table.group_widths)
    word_starts = np.searchsorted(first_bits, np.arange(groups * GROUP_WORDS + 1) * WORD_BYTES * 8)
    edge_starts = table.edge_offsets[features]
    by_slot = (
        (first_bits % (WORD_BYTES * 8)).astype(np.int32),
        _nan_bins(table, features),
        edge_starts,
        (table.edge_offsets[features + 1] - edge_starts).astype(np.int32),
    )

    group_starts = word_starts[::GROUP_WORDS]
    runs, first = [], 0
    while first < groups:
        most_slots = len(features) if most_columns is None else most_columns
        stop = max(first + 1, int(np.searchsorted(group_starts, group_starts[first] + most_slots, "right")) - 1)
        slots = slice(group_starts[first], group_starts[stop])
        words = word_starts[first * GROUP_WORDS : stop * GROUP_WORDS + 1] - slots.start
        shifts, nan_bins, starts, counts = (array[slots] for array in by_slot)
        runs.append(GroupRun(first, BinLayout(words, shifts, nan_bins, starts, counts, edges), members[slots]))
        first = stop
    return runs


def _nan_bins(table: FeatureTable, features: np.ndarray) -> np.ndarray:
    """The last bin, or that of zero for a feature without a NaN bin: the number of its negative edges."""
    negative_edges = np.zeros(len(features), np.int32)
    starts, stops = table.edge_offsets[features], table.edge_offsets[features + 1] - 1
    step = 1 << int(table.num_bins.max()).bit_length()
    while step := step // 2:
        negative_edges += step * (table.edges[np.minimum(starts + negative_edges + step - 1, stops)] < 0)
    return np.where(table.missing[features] == MISSING_NAN, table.num_bins[features] - 1, negative_edges)


class _RowWriter:
    """Collects packed rows until a write is worth its while, then hands them to a thread."""

    def __init__(self, writer: StoreWriter, background: ThreadPoolExecutor, budget: Budget) -> None:
        self._writer = writer
        self._background = background
        self._budget = budget
        self._writing: list[Future[None]] = []
        self._column_bytes = 0
        self._packer: Packer | None = None
        self._packing: tuple[GroupRun, Binner] | None = None
        self._first_row = self._held_rows = self._capacity = 0

    def add_column(self, name: str, first_row: int, values: np.ndarray) -> None:
        if self._column_bytes > self._budget.staging(on_gpu=False) // 2:
            self._wait()
        # A copy, because the user may fill the same array for the next batch.
        self._writing.append(self._background.submit(self._writer.write_column, name, first_row, values.copy()))
        self._column_bytes += values.nbytes + _BYTES_PER_JOB

    def add_bins(self, run: GroupRun, cells: Cells, expected_rows: int) -> None:
        """`expected_rows` is how many rows of this run will come in one go."""
        if self._packing != (run, cells.binner):
            self.finish()
            self._packing, self._first_row = (run, cells.binner), cells.first_row
            most_rows = self._budget.staging(is_on_gpu(cells.values)) // (run.layout.groups * GROUP_BYTES)
            self._capacity = max(1, min(most_rows, expected_rows))
            self._packer = cells.binner.packer(run.layout, self._capacity)
        assert self._packer is not None
        start = 0
        while start < len(cells.values):
            stop = min(len(cells.values), start + self._capacity - self._held_rows)
            self._packer.pack(cells.values[start:stop], cells.positions, self._held_rows)
            self._held_rows += stop - start
            start = stop
            if self._held_rows == self._capacity:
                self._flush()

    def finish(self) -> None:
        if self._held_rows:
            self._flush()
        self._wait()
        self._packer = self._packing = None

    def _flush(self) -> None:
        assert self._packer is not None
        assert self._packing is not None
        packed = self._packer.fetch(self._held_rows)
        self._wait()
        first_group = self._packing[0].first_group
        self._writing.append(self._background.submit(self._writer.write_bins, self._first_row, first_group, packed))
        self._first_row, self._held_rows = self._first_row + self._held_rows, 0

    def _wait(self) -> None:
        for job in self._writing:
            job.result()
        self._writing, self._column_bytes = [], 0


def write_rows(scanner: Scanner, table: FeatureTable, first_pass: Reading, writer: StoreWriter, budget: Budget) -> None:
    plan = functools.lru_cache(1)(functools.partial(plan_runs, table, _search_edges(table), scanner.roles.features))
    runs: list[GroupRun] = []

    def cut_runs(most_columns: int | None) -> list[np.ndarray]:
        takes_all = most_columns is None or most_columns >= len(scanner.roles.features)
        runs[:] = plan(None if takes_all else most_columns)
        return [run.members for run in runs]

    with ThreadPoolExecutor(1, "oocgbm-write") as background, task("Binning", first_pass.rows, "rows") as bar:
        rows = _RowWriter(writer, background, budget)

        def take(cells: Cells) -> None:
            if cells.first_row + len(cells.values) > first_pass.rows:
                raise changed_input(f"{first_pass.rows:,} rows, then more")
            for name, values in cells.row_columns.items():
                rows.add_column(name, cells.first_row, values)
            in_one_go = cells.part_rows if len(runs) > 1 else None
            rows.add_bins(runs[cells.run], cells, in_one_go or first_pass.rows - cells.first_row)

        second_pass = scanner.scan(cut_runs, take, bar, summarize=scanner.source.may_change)
        rows.finish()
    if scanner.source.may_change:
        check_same_rows(first_pass, second_pass, scanner.roles)
