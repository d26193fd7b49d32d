"""The two passes of binning as tasks over the pieces of a source. What the journal has recorded is not done again."""

import collections
import copy
import dataclasses
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any

import xxhash

from oocgbm.binning.budget import Budget
from oocgbm.binning.passes.first_pass import Values
from oocgbm.binning.passes.piece_tasks import FirstPass, SecondPass, count_piece, join_tiles, pack_piece, survey_piece
from oocgbm.binning.passes.reading import Reading, Scanner, changed_input
from oocgbm.binning.passes.whole_passes import Plan, StartOver, Surveyed
from oocgbm.binning.workers import Workers
from oocgbm.errors import InputError
from oocgbm.readers.pieces import Spreader, join_small_pieces
from oocgbm.readers.source import Piece, Source
from oocgbm.runtime.calls import Call, Runner
from oocgbm.runtime.progress import Task, task
from oocgbm_kernels.binning import ColumnSummary
from oocgbm_storage import FeatureTable, StoreWriter
from oocgbm_storage.journal import Journal

# A task costs a few files, and a summary of each column. A kill loses the pieces that are under way.
LEAST_PIECE_BYTES = 16 << 20
_LEAST_PIECE_BYTES_PER_COLUMN = 640
_USUAL_PIECE_BYTES = 256 << 20
_PIECES_PER_SLOT = 4
# The record that a task needs all the memory of its process.
_ALONE = "alone"


def is_worth_cutting(input_bytes: int | None) -> bool:
    return input_bytes is not None and input_bytes >= 2 * LEAST_PIECE_BYTES


class PiecePasses:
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
        self._needs = [piece.needs for piece in self._pieces]
        self._most_tasks = 1 if journal.recover(_ALONE) is not None else max(len(self._pieces), 1)
        self._starts = [0]  # the first row of each piece that has been surveyed, and of the next

    def survey(self, scanner: Scanner, plan: Plan, values: Values | None) -> Surveyed:
        runner, budget = self._staff(plan)
        work = FirstPass(dataclasses.replace(scanner, budget=budget), self._journal, self.rows is None)
        try:
            return self._survey(runner, work, values)
        except InputError as error:
            # Long lines or many categories may not fit a share of the memory, although they fit the whole.
            if "host_memory" not in str(error) or self._most_tasks == 1:
                raise
            self._most_tasks = 1
            self._journal.save(_ALONE, {})
            raise StartOver from error

    def _survey(self, runner: Runner, work: FirstPass, values: Values | None) -> Surveyed:
        scanner = work.scanner
        # What a record holds depends on which columns are read as text.
        self._prefix = f"{self._cut}-{xxhash.xxh3_64_hexdigest(repr(sorted(scanner.roles.as_text)).encode())}"
        self._starts = [0]
        # The rows that stay in each piece, where that is known.
        known = [None if scanner.may_skip else piece.rows for piece in self._pieces]
        failure = self._count(runner, work, known) if runner.slots > 1 else None
        if values is not None:
            values.sample.picker.extend(sum(rows or 0 for rows in known))
            work = dataclasses.replace(work, picker=values.sample.picker)

        summary, logs = ColumnSummary.of_no_rows(len(scanner.roles.features)), []
        left = self._work_left(range(len(known)), "rows", *([] if values is None else ["values"]))
        with self._bar("Reading", left) as bar, closing(runner.run(work, self._surveys(known, left), bar)) as finished:
            for number, _ in enumerate(finished):
                record = self._journal.load(self._name("rows", number))
                reading = Reading.from_record(record)
                if known[number] not in (None, reading.rows):
                    raise changed_input(f"{known[number]:,} rows in one part of it, then {reading.rows:,}")
                self._starts.append(self._starts[-1] + reading.rows)
                summary.add(reading.summary)
                logs.append(self._journal.path_of(record["log"]))
                if values is not None:
                    record = self._journal.load(self._name("values", number))
                    values.sample.add_record(record["sample"], self._journal.path_of(record["file"]))
                    values.counts.add_record(record["counts"])
        if failure is not None:
            raise failure
        return Surveyed(Reading(self._starts[-1], summary, {}), logs)

    def pack(self, scanner: Scanner, plan: Plan, features: FeatureTable, writer: StoreWriter) -> None:
        runner, budget = self._staff(plan)
        pieces = []
        for number, piece in enumerate(self._pieces):
            self._journal.forget(self._name("values", number))
            rows = range(self._starts[number], self._starts[number + 1])
            pieces.append(
                PieceRows(piece, self._needs[number], rows, self._name("bins", number), self._name("rows", number))
            )
        work = SecondPass(dataclasses.replace(scanner, budget=budget), writer.bin_files, features)
        write_tiles(pieces, runner, work, writer)

    def _name(self, kind: str, number: int) -> str:
        return f"{self._prefix}-{kind}-{number}"

    def _staff(self, plan: Plan) -> tuple[Runner, Budget]:
        runner, budget = self._workers.for_tasks(plan, self._most_tasks, is_serial=self.rows is None)
        if runner.slots > 1:
            # A copy, like a pickle, leaves behind the open file that the pieces share, which only one thread can read.
            self._pieces = list(map(copy.copy, self._pieces))
        return runner, budget

    def _work_left(self, numbers: Sequence[int], *kinds: str) -> dict[int, int]:
        """The weight of each piece, or 0 where these records of it are whole. Those that are not are forgotten."""
        left = {}
        with task("Checking earlier work", len(numbers), "pieces") as bar:
            for number in numbers:
                lost = [kind for kind in kinds if self._journal.recover(self._name(kind, number)) is None]
                left[number] = self._weights[number] if lost else 0
                bar.advance()
        return left

    def _bar(self, step: str, left: dict[int, int]) -> Task:
        return task(step, sum(left.values()), "bytes" if self.rows is None else "rows")

    def _count(self, runner: Runner, work: FirstPass, known: list[int | None]) -> InputError | None:
        """Fills in `known`, since a piece's sample depends on the number of its first row.

        An error is returned and ends the list at its piece, for the survey may find an earlier one.
        """
        numbers = [number for number, rows in enumerate(known[:-1]) if rows is None]
        if not numbers:
            return None
        left = self._work_left(numbers, "count")
        calls = (
            Call(count_piece, (self._name("count", number), self._pieces[number]), weight, self._needs[number])
            for number, weight in left.items()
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

    def _surveys(self, known: Sequence[int | None], left: dict[int, int]) -> Iterator[Call]:
        row = 0
        for number, weight in left.items():
            # A runner with one slot has finished the piece before, which therefore needed no count.
            row = self._starts[number] if number < len(self._starts) else row + (known[number - 1] or 0)
            names = (self._name("rows", number), self._name("values", number))
            yield Call(survey_piece, (*names, self._pieces[number], row), weight, self._needs[number])


# What one task joins of a block. A rerun must use the same.
_JOINED_BYTES = 64 << 20

# A call, and what to do once it has finished.
_Step = tuple[Call, Callable[[], None]]


@dataclasses.dataclass(frozen=True)
class PieceRows:
    piece: Piece
    needs: Any
    rows: range
    name: str  # of its record in this pass
    survey_name: str  # and in the first


def write_tiles(pieces: Sequence[PieceRows], runner: Runner, work: SecondPass, writer: StoreWriter) -> None:
    tiling = _Tiling(pieces, writer)
    with task("Checking earlier work", len(pieces), "pieces") as bar:
        left = [0 if tiling.recover(piece, bar) else len(piece.rows) for piece in pieces]

    def run(steps: Iterable[_Step], bar: Task) -> None:
        endings: collections.deque[Callable[[], None]] = collections.deque()

        def calls() -> Iterator[Call]:
            for call, ending in steps:
                endings.append(ending)
                yield call

        with closing(runner.run(work, calls(), bar)) as finished:
            for _ in finished:
                endings.popleft()()

    def packs_and_joins() -> Iterator[_Step]:
        """Joining as soon as possible keeps the fragments from taking as much room as the store."""
        for piece, weight in zip(pieces, left, strict=True):
            yield from tiling.take_joins(weight=0)
            yield tiling.pack(piece, weight)

    with task("Binning", sum(left), "rows") as bar:
        run(packs_and_joins(), bar)
    if tiling.ready:
        with task("Joining tiles", len(tiling.ready), "pieces") as bar:
            run(tiling.take_joins(weight=1), bar)


class _Tiling:
    def __init__(self, pieces: Sequence[PieceRows], writer: StoreWriter) -> None:
        self._writer, self._files, self._journal = writer, writer.bin_files, writer.bin_files.journal
        self._runs = list(self._files.runs_of_groups(_JOINED_BYTES))
        # By block that several pieces share: the rows of each fragment, and the name of its piece.
        self._fragments: dict[range, list[tuple[range, str]]] = {}
        for piece in pieces:
            for section in filter(self._files.is_fragment, self._files.sections(piece.rows)):
                self._fragments.setdefault(self._files.block_of(section.start), []).append((section, piece.name))
        self._is_joined: dict[range, bool] = {}
        self.ready: collections.deque[tuple[range, range]] = collections.deque()  # blocks and runs of groups

    def recover(self, piece: PieceRows, bar: Task) -> bool:
        """Whether an earlier run's work on the piece is all there. If not, it is forgotten."""
        files = self._files
        # Every block is looked at, so that the records of its joins are checked even if this piece has none.
        joined = {section: self._recover_block(section) for section in files.sections(piece.rows)}
        is_whole = self._journal.recover(piece.name) is not None and all(
            is_joined or files.has_files(section, files.groups) for section, is_joined in joined.items()
        )
        if not is_whole:
            self._journal.forget(piece.name)
        bar.advance()
        return is_whole

    def pack(self, piece: PieceRows, weight: int) -> _Step:
        def end() -> None:
            record = self._journal.load(piece.name)
            for section in self._files.sections(piece.rows):
                block = self._files.block_of(section.start)
                if not self._files.is_fragment(section):
                    self._writer.accept_tiles(section, self._files.groups, record[str(section.start)])
                elif section.stop == block.stop:
                    self.ready.extend((block, groups) for groups in self._runs)

        arguments = (piece.name, piece.survey_name, piece.piece, piece.rows)
        return Call(pack_piece, arguments, weight, piece.needs), end

    def take_joins(self, weight: int) -> Iterator[_Step]:
        while self.ready:
            yield self._join(*self.ready.popleft(), weight)

    def _join(self, block: range, groups: range, weight: int) -> _Step:
        name, fragments = _join_name(block, groups), self._fragments[block]

        def end() -> None:
            self._writer.accept_tiles(block, groups, self._journal.load(name)["checksums"])
            if groups == self._runs[-1]:
                for rows, _ in fragments:
                    self._files.discard_fragment(rows)

        return Call(join_tiles, (name, fragments, groups), weight), end

    def _recover_block(self, section: range) -> bool:
        """Whether the section is a fragment that is no longer needed."""
        if not self._files.is_fragment(section):
            return False
        block = self._files.block_of(section.start)
        if block not in self._is_joined:
            self._is_joined[block] = True
            for groups in self._runs:
                if self._journal.recover(_join_name(block, groups)) is None or not self._files.has_files(block, groups):
                    self._journal.forget(_join_name(block, groups))
                    self._is_joined[block] = False
        return self._is_joined[block]


def _join_name(block: range, groups: range) -> str:
    return f"joined-{block.start}-{groups.start}"
