"""The second pass over some rows: turn values into packed bins, and write them while the next ones are made."""

import dataclasses
import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from oocgbm.binning.budget import Budget
from oocgbm.binning.edges.category_rule import CategoryLookup
from oocgbm.binning.passes.reading import Cells, Reading, Scanner, Stretch, changed_input, check_same_rows
from oocgbm.readers.source import is_on_gpu
from oocgbm_kernels.binning import GROUP_WORDS, WORD_BYTES, BinLayout, Binner, Packer
from oocgbm_storage import GROUP_BYTES, FeatureTable

# As `BinWriter.write_bins`.
WriteBins = Callable[[int, int, np.ndarray], None]


@dataclasses.dataclass(frozen=True, eq=False)
class GroupRun:
    """Consecutive groups that are packed together."""

    first_group: int
    layout: BinLayout
    members: np.ndarray  # by slot: an index into the features that are read


def plan_runs(table: FeatureTable, features: np.ndarray, most_columns: int | None) -> list[GroupRun]:
    """Cuts the groups into runs that hold at most `most_columns` of `features`, or are a single group."""
    first_bits = table.byte_offset[features] * 8 + table.bit_shift[features]
    members = np.argsort(first_bits)
    features, first_bits = features[members], first_bits[members]
    groups = len(table.group_widths)
    word_starts = np.searchsorted(first_bits, np.arange(groups * GROUP_WORDS + 1) * WORD_BYTES * 8)
    # The binner sees a categorical feature as one bin, and so leaves its bits 0.
    is_numerical = ~table.categorical[features]
    edge_starts = table.edge_offsets[features]
    by_slot = (
        (first_bits % (WORD_BYTES * 8)).astype(np.int32),
        table.nan_bins[features],
        np.where(is_numerical, edge_starts, 0),
        np.where(is_numerical, table.edge_offsets[features + 1] - edge_starts, 1).astype(np.int32),
    )

    group_starts = word_starts[::GROUP_WORDS]
    runs, first = [], 0
    while first < groups:
        most_slots = len(features) if most_columns is None else most_columns
        stop = max(first + 1, int(np.searchsorted(group_starts, group_starts[first] + most_slots, "right")) - 1)
        slots = slice(group_starts[first], group_starts[stop])
        words = word_starts[first * GROUP_WORDS : stop * GROUP_WORDS + 1] - slots.start
        shifts, nans, starts, counts = (array[slots] for array in by_slot)
        runs.append(GroupRun(first, BinLayout(words, shifts, nans, starts, counts, table.edges), members[slots]))
        first = stop
    return runs


class _CategoryPacker:
    """Holds the bins of categorical features until the binner has packed the numerical ones of the same rows."""

    def __init__(self, table: FeatureTable, lookups: dict[int, tuple[int, CategoryLookup]]) -> None:
        self._table, self._lookups = table, lookups
        self.bytes_per_row = 2 * len(lookups)
        self._held: list[tuple[int, int, np.ndarray]] = []

    def look_up(self, cells: Cells) -> dict[int, np.ndarray]:
        """The bins, by feature of the table."""
        found = {}
        for column in cells.categories():
            feature, lookup = self._lookups[column.feature]
            found[feature] = lookup.bins(column.codes, column.dictionary)
        return found

    def hold(self, bins: dict[int, np.ndarray], rows: slice, at_row: int) -> None:
        self._held += [(feature, at_row, values[rows]) for feature, values in bins.items()]

    def add_to(self, packed: np.ndarray, first_group: int) -> None:
        table = self._table
        for feature, at_row, bins in self._held:
            group, byte = divmod(int(table.byte_offset[feature]), GROUP_BYTES)
            rows = packed[group - first_group, at_row : at_row + len(bins)]
            if table.bits[feature] == 16:
                rows.view("<u2")[:, byte // 2] = bins
            else:
                rows[:, byte] |= bins.astype(np.uint8) << table.bit_shift[feature]
        self._held = []


class _RowWriter:
    """Collects packed rows until a write is worth its while, then hands them to a thread."""

    def __init__(
        self, write: WriteBins, categories: _CategoryPacker, background: ThreadPoolExecutor, budget: Budget
    ) -> None:
        self._categories = categories
        self._write = write
        self._background = background
        self._budget = budget
        self._writing: Future[None] | None = None
        self._packer: Packer | None = None
        self._packing: tuple[GroupRun, Binner] | None = None
        self._first_row = self._held_rows = self._capacity = 0

    def add_bins(self, run: GroupRun, cells: Cells, expected_rows: int) -> None:
        """`expected_rows` is how many rows of this run will come in one go."""
        if self._packing != (run, cells.binner):
            self.finish()
            self._packing, self._first_row = (run, cells.binner), cells.first_row
            most_rows = self._budget.staging(is_on_gpu(cells.values)) // (
                run.layout.groups * GROUP_BYTES + self._categories.bytes_per_row
            )
            self._capacity = max(1, min(most_rows, expected_rows))
            self._packer = cells.binner.packer(run.layout, self._capacity)
        assert self._packer is not None
        start, category_bins = 0, self._categories.look_up(cells)
        while start < len(cells.values):
            stop = min(len(cells.values), start + self._capacity - self._held_rows)
            self._packer.pack(cells.values[start:stop], cells.positions, self._held_rows)
            self._categories.hold(category_bins, slice(start, stop), self._held_rows)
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
        self._categories.add_to(packed, first_group)
        self._writing = self._background.submit(self._write, self._first_row, first_group, packed)
        self._first_row, self._held_rows = self._first_row + self._held_rows, 0

    def _wait(self) -> None:
        if self._writing is not None:
            self._writing.result()


class Packing:
    """What every stretch of rows is packed with. Any number of threads may share it."""

    def __init__(self, scanner: Scanner, table: FeatureTable) -> None:
        self.scanner, self._table = scanner, table
        features = scanner.roles.features
        self._plan = functools.lru_cache(1)(functools.partial(plan_runs, table, features))
        self._lookups = {
            index: (features[index], CategoryLookup(table.categories[features[index]]))
            for index in np.flatnonzero(table.categorical[features]).tolist()
        }

    def pack(self, stretch: Stretch, first_pass: Reading, write: WriteBins) -> None:
        scanner, stop = self.scanner, stretch.first_row + first_pass.rows
        runs: list[GroupRun] = []

        def cut_runs(most_columns: int | None) -> list[np.ndarray]:
            takes_all = most_columns is None or most_columns >= len(scanner.roles.features)
            runs[:] = self._plan(None if takes_all else most_columns)
            return [run.members for run in runs]

        with ThreadPoolExecutor(1, "oocgbm-write") as background:
            rows = _RowWriter(write, _CategoryPacker(self._table, self._lookups), background, scanner.budget)

            def take(cells: Cells) -> None:
                if cells.first_row + len(cells.values) > stop:
                    raise changed_input(f"{first_pass.rows:,} rows, then more")
                in_one_go = cells.part_rows if len(runs) > 1 else None
                rows.add_bins(runs[cells.run], cells, in_one_go or stop - cells.first_row)

            second_pass = scanner.scan(stretch, cut_runs, take, summarize=scanner.may_change)
            rows.finish()
        if scanner.may_change or second_pass.rows != first_pass.rows:
            check_same_rows(first_pass, second_pass, scanner.roles)
