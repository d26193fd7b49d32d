"""Runs the two passes of binning as tasks over the pieces of a source.

Each task saves its result in the *journal*, the unfinished store's record of work done. If the result is there already,
from an earlier run or from a worker that died before it could report, the task does nothing.
"""

import collections
import dataclasses
import functools
import itertools
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing

import xxhash

from oocgbm.binning.budget import PlanBudget
from oocgbm.binning.passes.first_pass import FeatureValues, FirstPassWork, count_piece, read_piece
from oocgbm.binning.passes.reading import PassResult, PassSettings, changed_input
from oocgbm.binning.passes.second_pass import SecondPass, join_tiles, pack_piece
from oocgbm.binning.workers import Workers
from oocgbm.errors import InputError
from oocgbm.readers.pieces import Spreader, join_small_pieces
from oocgbm.readers.source import Source, TooLittleMemory
from oocgbm.runtime.calls import Call, Runner
from oocgbm.runtime.progress import Task, task
from oocgbm_kernels.binning import ColumnSummary
from oocgbm_storage import FeatureTable, StoreWriter
from oocgbm_storage.journal import Journal
from oocgbm_storage.locations import Location

# Small pieces cost a few files each and a summary of every column. Large ones lose more work when a run is killed.
LEAST_PIECE_BYTES = 16 << 20
_LEAST_PIECE_BYTES_PER_COLUMN = 640
_USUAL_PIECE_BYTES = 256 << 20
_PIECES_PER_SLOT = 4
# The journal has a record of this name once a task has needed all the memory of its process.
_ALONE = "alone"
# How many bytes of a block one task joins. A rerun must use the same number, since it decides the records' names.
_JOINED_BYTES = 64 << 20

# A call, and what to do once it has finished.
_Step = tuple[Call, Callable[[], None]]


class StartOver(Exception):
    """Raised when parallel tasks ran out of memory. The caller must rerun the first pass with empty `FeatureValues`."""


def is_worth_cutting(input_bytes: int | None) -> bool:
    return input_bytes is not None and input_bytes >= 2 * LEAST_PIECE_BYTES


class PiecePasses:
    """Runs binning's two passes as a resumable task for each piece of a source. It has `WholePasses`'s methods."""

    def __init__(self, source: Source, bytes_per_slot: int | None, journal: Journal, workers: Workers) -> None:
        assert source.pieces is not None
        self._journal, self._workers = journal, workers
        # A rerun must cut the same pieces, whatever workers it has.
        if (cut := journal.recover("cut")) is None:
            share = _USUAL_PIECE_BYTES if bytes_per_slot is None else bytes_per_slot // _PIECES_PER_SLOT
            least = max(LEAST_PIECE_BYTES, source.schema.width * _LEAST_PIECE_BYTES_PER_COLUMN)
            cut = {"bytes": max(min(share, _USUAL_PIECE_BYTES), least), "name": secrets.token_hex(4)}
            journal.save("cut", cut)
        workers.check_shared([journal.path_of(journal.name)])
        workers.check_input(source.paths)
        self._cut = self._prefix = cut["name"]
        spread = Spreader(workers.for_light_tasks, journal, self._cut)
        self._pieces = join_small_pieces(source.pieces(cut["bytes"], spread), cut["bytes"])
        rows = [piece.rows for piece in self._pieces if piece.rows is not None]
        self.rows = sum(rows) if len(rows) == len(self._pieces) else None
        self._weights = [piece.size for piece in self._pieces] if self.rows is None else rows
        self._most_tasks = 1 if journal.recover(_ALONE) is not None else max(len(self._pieces), 1)
        self._starts = [0]  # the first row of each piece that the first pass has read, and of the next

    def first_pass(
        self, settings: PassSettings, plan: PlanBudget, values: FeatureValues | None
    ) -> tuple[PassResult, list[Location]]:
        runner, settings = self._choose_runner(settings, plan)
        try:
            return self._read_pieces(runner, FirstPassWork(settings, self._journal, self.rows is None), values)
        except TooLittleMemory as error:
            # Long lines or many categories may not fit a share of the memory, although they fit the whole.
            if self._most_tasks == 1:
                raise
            self._most_tasks = 1
            self._journal.save(_ALONE, {})
            raise StartOver from error

    def _read_pieces(
        self, runner: Runner, work: FirstPassWork, values: FeatureValues | None
    ) -> tuple[PassResult, list[Location]]:
        settings = work.settings
        # What a record holds depends on which columns are read as text.
        self._prefix = f"{self._cut}-{xxhash.xxh3_64_hexdigest(repr(sorted(settings.roles.as_text)).encode())}"
        self._starts = [0]
        # The number of rows that stay in each piece, or None where only reading tells.
        known = [None if settings.may_skip else piece.rows for piece in self._pieces]
        failure = self._count(runner, work, known) if runner.slots > 1 else None
        if values is not None:
            values.sample.picker.extend(sum(rows or 0 for rows in known))
            work = dataclasses.replace(work, picker=values.sample.picker)

        summary, logs = ColumnSummary.of_no_rows(len(settings.roles.features)), []
        left = self._work_left(range(len(known)), "rows", *([] if values is None else ["values"]))
        calls = self._first_pass_calls(known, left)
        with self._bar("Reading", left) as bar, closing(runner.run(work, calls, bar)) as finished:
            for number, _ in enumerate(finished):
                record = self._journal.load(self._name("rows", number))
                result = PassResult.from_record(record)
                if known[number] not in (None, result.rows):
                    raise changed_input(f"{known[number]:,} rows in one part of it, then {result.rows:,}")
                self._starts.append(self._starts[-1] + result.rows)
                summary.add(result.summary)
                logs.append(self._journal.path_of(record["log"]))
                if values is not None:
                    record = self._journal.load(self._name("values", number))
                    values.sample.add_record(record["sample"], self._journal.path_of(record["file"]))
                    values.counts.add_record(record["counts"])
        if failure is not None:
            raise failure
        return PassResult(self._starts[-1], summary, {}), logs

    def second_pass(
        self, settings: PassSettings, plan: PlanBudget, features: FeatureTable, writer: StoreWriter
    ) -> None:
        runner, settings = self._choose_runner(settings, plan)
        rows, calls = {}, {}
        for number, piece in enumerate(self._pieces):
            self._journal.forget(self._name("values", number))
            name = self._name("bins", number)
            rows[name] = range(self._starts[number], self._starts[number + 1])
            arguments = (name, self._name("rows", number), piece, rows[name])
            calls[name] = Call(pack_piece, arguments, len(rows[name]), piece.needs)
        _Tiling(rows, writer).run(calls, runner, SecondPass(settings, writer.bin_files, features))

    def _name(self, kind: str, number: int) -> str:
        return f"{self._prefix}-{kind}-{number}"

    def _choose_runner(self, settings: PassSettings, plan: PlanBudget) -> tuple[Runner, PassSettings]:
        runner, budget = self._workers.for_tasks(plan, self._most_tasks, is_serial=self.rows is None)
        return runner, dataclasses.replace(settings, budget=budget)

    def _work_left(self, numbers: Sequence[int], *kinds: str) -> dict[int, int]:
        """Maps the pieces `numbers` to their sizes for the progress bar, or to 0 if all `kinds` of result are saved."""
        left = {}
        with task("Checking earlier work", len(numbers), "pieces") as bar:
            for number in numbers:
                lost = [kind for kind in kinds if self._journal.recover(self._name(kind, number)) is None]
                left[number] = self._weights[number] if lost else 0
                bar.advance()
        return left

    def _bar(self, step: str, left: dict[int, int]) -> Task:
        return task(step, sum(left.values()), "bytes" if self.rows is None else "rows")

    def _count(self, runner: Runner, work: FirstPassWork, known: list[int | None]) -> InputError | None:
        """Fills in `known`, each piece's row count, by counting the pieces that have None there, except the last.

        Sampling needs each piece's first row number. If a piece is bad, `known` is cut after it and the error is
        returned, not raised, since the first pass may yet find an error in an earlier row.
        """
        numbers = [number for number, rows in enumerate(known[:-1]) if rows is None]
        if not numbers:
            return None
        left = self._work_left(numbers, "count")
        calls = (
            Call(count_piece, (self._name("count", n), self._pieces[n]), left[n], self._pieces[n].needs)
            for n in numbers
        )
        with self._bar("Counting rows", left) as bar, closing(runner.run(work, calls, bar)) as finished:
            for number in numbers:
                try:
                    next(finished)
                except InputError as error:
                    del known[number + 1 :]
                    return error
                known[number] = self._journal.load(self._name("count", number))["rows"]
        return None

    def _first_pass_calls(self, known: Sequence[int | None], left: dict[int, int]) -> Iterator[Call]:
        row = 0
        for number, weight in left.items():
            # If tasks run one at a time, the previous piece is finished, so its rows are known without a count.
            row = self._starts[number] if number < len(self._starts) else row + (known[number - 1] or 0)
            names = (self._name("rows", number), self._name("values", number))
            yield Call(read_piece, (*names, self._pieces[number], row), weight, self._pieces[number].needs)


class _Tiling:
    """Runs the second pass's tasks: bins each piece, and joins the tiles of blocks whose rows lie in several pieces."""

    def __init__(self, rows: dict[str, range], writer: StoreWriter) -> None:
        self._writer, self._files, self._journal = writer, writer.bin_files, writer.bin_files.journal
        self._rows = rows  # of each piece in the store, by the name of its record
        self._group_runs = list(self._files.runs_of_groups(_JOINED_BYTES))
        # For each block that several pieces share: the rows of each fragment, and the name of its piece's record.
        self._fragments: dict[range, list[tuple[range, str]]] = {}
        for name, piece_rows in rows.items():
            for section in filter(self._files.is_fragment, self._files.sections(piece_rows)):
                self._fragments.setdefault(self._files.block_of(section.start), []).append((section, name))
        self._is_joined: dict[range, bool] = {}
        self._ready: collections.deque[tuple[range, range]] = collections.deque()  # the blocks and groups to join

    def run(self, calls: dict[str, Call], runner: Runner, work: SecondPass) -> None:
        """Runs `calls`, which bin a piece each, and joins blocks that pieces share. The bar omits work done earlier."""
        with task("Checking earlier work", len(calls), "pieces") as bar:
            for name, call in calls.items():
                if self._recover(name):
                    calls[name] = dataclasses.replace(call, weight=0)
                bar.advance()
        with task("Binning", sum(call.weight for call in calls.values()), "rows") as bar:
            _run_steps(self._packs_and_joins(calls), runner, work, bar)
        if self._ready:
            with task("Joining tiles", len(self._ready), "pieces") as bar:
                _run_steps(self._take_joins(weight=1), runner, work, bar)

    def _packs_and_joins(self, calls: dict[str, Call]) -> Iterator[_Step]:
        """Yields `calls`, and between them the calls that join blocks from finished pieces, so parts do not pile up."""
        for name, call in calls.items():
            yield from self._take_joins(weight=0)
            yield call, functools.partial(self._accept_piece, name)

    def _recover(self, name: str) -> bool:
        """Returns whether an earlier run wrote all bins of the piece `name`. If not, drops it from the journal."""
        files = self._files
        # Every block is looked at, so that the records of its joins are checked even if this piece has none.
        joined = {section: self._recover_block(section) for section in files.sections(self._rows[name])}
        is_whole = self._journal.recover(name) is not None and all(
            is_joined or files.has_files(section, files.groups) for section, is_joined in joined.items()
        )
        if not is_whole:
            self._journal.forget(name)
        return is_whole

    def _accept_piece(self, name: str) -> None:
        record = self._journal.load(name)
        for section in self._files.sections(self._rows[name]):
            block = self._files.block_of(section.start)
            if not self._files.is_fragment(section):
                self._writer.accept_tiles(section, self._files.groups, record[str(section.start)])
            elif section.stop == block.stop:
                self._ready.extend((block, groups) for groups in self._group_runs)

    def _take_joins(self, weight: int) -> Iterator[_Step]:
        while self._ready:
            block, groups = self._ready.popleft()
            call = Call(join_tiles, (_join_name(block, groups), self._fragments[block], groups), weight)
            yield call, functools.partial(self._accept_join, block, groups)

    def _accept_join(self, block: range, groups: range) -> None:
        self._writer.accept_tiles(block, groups, self._journal.load(_join_name(block, groups))["checksums"])
        if groups == self._group_runs[-1]:
            for rows, _ in self._fragments[block]:
                self._files.discard_fragment(rows)

    def _recover_block(self, section: range) -> bool:
        """Returns whether an earlier run joined the block that has the rows `section`. Forgets incomplete joins."""
        if not self._files.is_fragment(section):
            return False
        block = self._files.block_of(section.start)
        if block not in self._is_joined:
            self._is_joined[block] = True
            for groups in self._group_runs:
                if self._journal.recover(_join_name(block, groups)) is None or not self._files.has_files(block, groups):
                    self._journal.forget(_join_name(block, groups))
                    self._is_joined[block] = False
        return self._is_joined[block]


def _join_name(block: range, groups: range) -> str:
    return f"joined-{block.start}-{groups.start}"


def _run_steps(steps: Iterable[_Step], runner: Runner, work: SecondPass, bar: Task) -> None:
    to_start, to_end = itertools.tee(steps)
    with closing(runner.run(work, (call for call, _ in to_start), bar)) as finished:
        for _, (_, end) in zip(finished, to_end, strict=False):
            end()
