"""The second pass over a piece: turns values into packed bins, and writes them while the next ones are made."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from oocgbm.binning.edges.categories import CategoryLookup
from oocgbm.binning.passes.reading import FeatureBatch, PassResult, PassSettings, PieceReader, changed_input
from oocgbm.readers.source import Piece, is_on_gpu
from oocgbm.runtime.calls import Advance
from oocgbm_kernels.binning import GROUP_WORDS, WORD_BYTES, BinLayout, Binner, Packer
from oocgbm_storage import GROUP_BYTES, FeatureTable
from oocgbm_storage.bin_writer import BinFiles, BinWriter, join_fragments

# Takes the first row, the first group and the packed bins, as `BinWriter.write_bins` does.
WriteBins = Callable[[int, int, np.ndarray], None]


@dataclasses.dataclass(frozen=True, eq=False)
class _GroupRun:
    """Consecutive 32-byte groups of the packed row, whose features are read and packed together."""

    first_group: int
    layout: BinLayout
    features: np.ndarray  # for each slot of the layout, an index into the features that are read


class SecondPass:
    """Bins and packs pieces of the input, for the store's `files`. All tasks of the second pass share one instance."""

    def __init__(self, settings: PassSettings, files: BinFiles, table: FeatureTable | None = None) -> None:
        self.settings, self.files = settings, files
        self.table = table = files.read_features() if table is None else table
        features = settings.roles.features
        self._plan = functools.lru_cache(1)(functools.partial(_plan_runs, table, features))
        self.lookups = {
            index: CategoryLookup(table.categories[features[index]])
            for index in np.flatnonzero(table.categorical[features]).tolist()
        }

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles without the feature table, which can be hundreds of megabytes. Workers read it from the store."""
        return SecondPass, (self.settings, self.files)

    def run(self, reader: PieceReader, first: PassResult, write: WriteBins) -> None:
        """Bins one piece and gives the packed rows to `write`. Fails if they differ from what the `first` pass saw."""
        settings, stop = self.settings, reader.first_row + first.rows
        runs: list[_GroupRun] = []

        def cut_runs(most_columns: int | None) -> list[np.ndarray]:
            takes_all = most_columns is None or most_columns >= len(settings.roles.features)
            runs[:] = self._plan(None if takes_all else most_columns)
            return [run.features for run in runs]

        with ThreadPoolExecutor(1, "oocgbm-write") as background:
            rows = _RowWriter(self, write, background)

            def take(batch: FeatureBatch) -> None:
                if batch.first_row + len(batch.values) > stop:
                    raise changed_input(f"{first.rows:,} rows, then more")
                in_one_go = batch.part_rows if len(runs) > 1 else None
                rows.add(runs[batch.run_number], batch, in_one_go or stop - batch.first_row)

            second = reader.read(cut_runs, take, summarize=settings.may_change)
            rows.finish()
        if second.rows != first.rows:
            raise changed_input(f"{first.rows:,} rows, then {second.rows:,}")
        if settings.may_change:
            for feature in np.flatnonzero(first.summary.checksum != second.summary.checksum)[:1]:
                raise changed_input(f"other values in {settings.roles.name_of(feature)!r}")
            if first.digests != second.digests:
                raise changed_input("other labels or weights")


def pack_piece(
    work: SecondPass, advance: Advance, name: str, rows_name: str, piece: Piece, rows: range, computed: Any = None
) -> None:
    """A task that bins a piece into the store's `rows`, and saves the tiles' checksums in the journal as `name`.

    `rows_name` is the journal's record of the first pass over the piece, which this pass must agree with.
    """
    journal = work.files.journal
    if not journal.has(name):
        first = PassResult.from_record(journal.load(rows_name))
        with BinWriter(work.files, rows, work.settings.budget.threads) as writer:
            reader = PieceReader(work.settings, piece.parts(computed), rows.start, advance)
            work.run(reader, first, writer.write_bins)
            sections = zip(work.files.sections(rows), writer.finish(), strict=True)
            journal.save(name, {str(section.start): checksums for section, checksums in sections})


def join_tiles(
    work: SecondPass, advance: Advance, name: str, fragments: Sequence[tuple[range, str]], groups: range
) -> None:
    """A task that joins the tiles of some `groups` of a block that spans several pieces, and saves their checksums.

    `fragments` has, for each piece, its rows in the block and the name of the journal record that `pack_piece` saved.
    """
    journal = work.files.journal
    if not journal.has(name):
        checked = [(rows, journal.load(owner)[str(rows.start)][0, groups]) for rows, owner in fragments]
        memory = work.settings.budget.staging(on_gpu=False)
        journal.save(name, {"checksums": join_fragments(work.files, checked, groups, memory)})


def _plan_runs(table: FeatureTable, features: np.ndarray, most_columns: int | None) -> list[_GroupRun]:
    """Divides a row's groups into runs to read together, each with at most `most_columns` `features`, or one group."""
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


class _RowWriter:
    """Collects packed rows until there are enough for an efficient write, then hands them to a thread."""

    def __init__(self, work: SecondPass, write: WriteBins, background: ThreadPoolExecutor) -> None:
        self._work, self._write, self._background = work, write, background
        self._writing: Future[None] | None = None
        self._packer: Packer | None = None
        self._packing: tuple[_GroupRun, Binner] | None = None
        self._first_row = self._first_group = self._waiting_rows = self._capacity = 0
        # The packer handles only numerical features. The bins of the others wait here, with their feature and row.
        self._category_bins: list[tuple[int, int, np.ndarray]] = []

    def add(self, run: _GroupRun, batch: FeatureBatch, expected_rows: int) -> None:
        """Packs a batch into the groups `run`. The buffer holds at most `expected_rows`, the rows yet to come."""
        settings, lookups = self._work.settings, self._work.lookups
        if self._packing != (run, batch.binner):
            self.finish()
            self._packing, self._first_row, self._first_group = (run, batch.binner), batch.first_row, run.first_group
            row_bytes = run.layout.groups * GROUP_BYTES + 2 * len(lookups)
            self._capacity = max(1, min(settings.budget.staging(is_on_gpu(batch.values)) // row_bytes, expected_rows))
            self._packer = batch.binner.packer(run.layout, self._capacity)
        assert self._packer is not None
        start, categories = 0, {column.feature: lookups[column.feature].bins(column) for column in batch.categories()}
        while start < len(batch.values):
            stop = min(len(batch.values), start + self._capacity - self._waiting_rows)
            self._packer.pack(batch.values[start:stop], batch.positions, self._waiting_rows)
            for index, bins in categories.items():
                self._category_bins.append((settings.roles.features[index], self._waiting_rows, bins[start:stop]))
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
        packed, table = self._packer.fetch(self._waiting_rows), self._work.table
        self._wait()
        for feature, at_row, bins in self._category_bins:
            group, byte = divmod(int(table.byte_offset[feature]), GROUP_BYTES)
            rows = packed[group - self._first_group, at_row : at_row + len(bins)]
            if table.bits[feature] == 16:
                rows.view("<u2")[:, byte // 2] = bins
            else:
                rows[:, byte] |= bins.astype(np.uint8) << table.bit_shift[feature]
        self._writing = self._background.submit(self._write, self._first_row, self._first_group, packed)
        self._first_row, self._waiting_rows, self._category_bins = self._first_row + self._waiting_rows, 0, []

    def _wait(self) -> None:
        if self._writing is not None:
            self._writing.result()
