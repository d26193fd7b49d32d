"""The second pass over a piece: turns values into packed bins, and writes them while the next ones are made."""

import dataclasses
import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from oocgbm.binning.budget import Budget
from oocgbm.binning.edges.categories import CategoryLookup
from oocgbm.binning.passes.reading import FeatureBatch, PassResult, PieceReader, changed_input
from oocgbm.columns.roles import ColumnRoles
from oocgbm.readers.source import is_on_gpu
from oocgbm_kernels.binning import GROUP_WORDS, WORD_BYTES, BinLayout, Binner, Packer
from oocgbm_storage import GROUP_BYTES, FeatureTable

# Takes the first row, the first group and the packed bins, as `BinWriter.write_bins` does.
WriteBins = Callable[[int, int, np.ndarray], None]


@dataclasses.dataclass(frozen=True, eq=False)
class _GroupRun:
    """Consecutive 32-byte groups of the packed row, whose features are read and packed together."""

    first_group: int
    layout: BinLayout
    features: np.ndarray  # for each slot of the layout, an index into the features that are read


def _plan_runs(table: FeatureTable, features: np.ndarray, most_columns: int | None) -> list[_GroupRun]:
    """Cuts the groups into runs that hold at most `most_columns` of `features`, or are a single group."""
    first_bits = table.byte_offset[features] * 8 + table.bit_shift[features]
    order = np.argsort(first_bits)
    features, first_bits = features[order], first_bits[order]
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
    most_slots = len(features) if most_columns is None else most_columns
    runs, first = [], 0
    while first < groups:
        stop = max(first + 1, int(np.searchsorted(group_starts, group_starts[first] + most_slots, "right")) - 1)
        slots = slice(group_starts[first], group_starts[stop])
        words = word_starts[first * GROUP_WORDS : stop * GROUP_WORDS + 1] - slots.start
        shifts, nans, starts, counts = (array[slots] for array in by_slot)
        runs.append(_GroupRun(first, BinLayout(words, shifts, nans, starts, counts, table.edges), order[slots]))
        first = stop
    return runs


class _CategoryPacker:
    """Holds the bins of categorical features until the binner has packed the numerical ones of the same rows."""

    def __init__(self, table: FeatureTable, lookups: dict[int, tuple[int, CategoryLookup]]) -> None:
        self._table, self._lookups = table, lookups
        self.bytes_per_row = 2 * len(lookups)
        self._waiting: list[tuple[int, int, np.ndarray]] = []

    def look_up(self, batch: FeatureBatch) -> dict[int, np.ndarray]:
        """Returns the bins of the batch's categorical features, by their numbers in the feature table."""
        found = {}
        for column in batch.categories():
            feature, lookup = self._lookups[column.feature]
            found[feature] = lookup.bins(column.codes, column.dictionary)
        return found

    def hold(self, bins: dict[int, np.ndarray], rows: slice, at_row: int) -> None:
        self._waiting += [(feature, at_row, values[rows]) for feature, values in bins.items()]

    def add_to(self, packed: np.ndarray, first_group: int) -> None:
        """Writes the waiting bins into `packed`, whose numerical features the binner has filled in."""
        table = self._table
        for feature, at_row, bins in self._waiting:
            group, byte = divmod(int(table.byte_offset[feature]), GROUP_BYTES)
            rows = packed[group - first_group, at_row : at_row + len(bins)]
            if table.bits[feature] == 16:
                rows.view("<u2")[:, byte // 2] = bins
            else:
                rows[:, byte] |= bins.astype(np.uint8) << table.bit_shift[feature]
        self._waiting = []


class _RowWriter:
    """Collects packed rows until there are enough for an efficient write, then hands them to a thread."""

    def __init__(
        self, write: WriteBins, categories: _CategoryPacker, background: ThreadPoolExecutor, budget: Budget
    ) -> None:
        self._write, self._categories, self._background, self._budget = write, categories, background, budget
        self._writing: Future[None] | None = None
        self._packer: Packer | None = None
        self._packing: tuple[_GroupRun, Binner] | None = None
        self._first_row = self._waiting_rows = self._capacity = 0

    def add_bins(self, run: _GroupRun, batch: FeatureBatch, expected_rows: int) -> None:
        """Packs a batch. `expected_rows` is how many rows will come before the run changes, and sizes the buffer."""
        if self._packing != (run, batch.binner):
            self.finish()
            self._packing, self._first_row = (run, batch.binner), batch.first_row
            most_rows = self._budget.staging(is_on_gpu(batch.values)) // (
                run.layout.groups * GROUP_BYTES + self._categories.bytes_per_row
            )
            self._capacity = max(1, min(most_rows, expected_rows))
            self._packer = batch.binner.packer(run.layout, self._capacity)
        assert self._packer is not None
        start, category_bins = 0, self._categories.look_up(batch)
        while start < len(batch.values):
            stop = min(len(batch.values), start + self._capacity - self._waiting_rows)
            self._packer.pack(batch.values[start:stop], batch.positions, self._waiting_rows)
            self._categories.hold(category_bins, slice(start, stop), self._waiting_rows)
            self._waiting_rows += stop - start
            start = stop
            if self._waiting_rows == self._capacity:
                self._flush()

    def finish(self) -> None:
        if self._waiting_rows:
            self._flush()
        self._wait()
        self._packer = self._packing = None

    def _flush(self) -> None:
        assert self._packer is not None
        assert self._packing is not None
        packed = self._packer.fetch(self._waiting_rows)
        self._wait()
        first_group = self._packing[0].first_group
        self._categories.add_to(packed, first_group)
        self._writing = self._background.submit(self._write, self._first_row, first_group, packed)
        self._first_row, self._waiting_rows = self._first_row + self._waiting_rows, 0

    def _wait(self) -> None:
        if self._writing is not None:
            self._writing.result()


class SecondPass:
    """Packs the values of pieces into the bins of a feature table. Any number of threads may share it."""

    def __init__(self, roles: ColumnRoles, table: FeatureTable) -> None:
        self._table, features = table, roles.features
        self._plan = functools.lru_cache(1)(functools.partial(_plan_runs, table, features))
        self._lookups = {
            index: (features[index], CategoryLookup(table.categories[features[index]]))
            for index in np.flatnonzero(table.categorical[features]).tolist()
        }

    def run(self, reader: PieceReader, first_pass: PassResult, write: WriteBins) -> None:
        """Packs and writes one piece, and checks that it has the rows that its first pass saw."""
        settings, stop = reader.settings, reader.first_row + first_pass.rows
        runs: list[_GroupRun] = []

        def cut_runs(most_columns: int | None) -> list[np.ndarray]:
            takes_all = most_columns is None or most_columns >= len(settings.roles.features)
            runs[:] = self._plan(None if takes_all else most_columns)
            return [run.features for run in runs]

        with ThreadPoolExecutor(1, "oocgbm-write") as background:
            rows = _RowWriter(write, _CategoryPacker(self._table, self._lookups), background, settings.budget)

            def take(batch: FeatureBatch) -> None:
                if batch.first_row + len(batch.values) > stop:
                    raise changed_input(f"{first_pass.rows:,} rows, then more")
                in_one_go = batch.part_rows if len(runs) > 1 else None
                rows.add_bins(runs[batch.run_number], batch, in_one_go or stop - batch.first_row)

            second_pass = reader.read(cut_runs, take, summarize=settings.may_change)
            rows.finish()
        if settings.may_change or second_pass.rows != first_pass.rows:
            _check_same_rows(first_pass, second_pass, settings.roles)


def _check_same_rows(first: PassResult, second: PassResult, roles: ColumnRoles) -> None:
    if first.rows != second.rows:
        raise changed_input(f"{first.rows:,} rows, then {second.rows:,}")
    for feature in np.flatnonzero(first.summary.checksum != second.summary.checksum)[:1]:
        raise changed_input(f"other values in {roles.name_of(feature)!r}")
    if first.digests != second.digests:
        raise changed_input("other labels or weights")
