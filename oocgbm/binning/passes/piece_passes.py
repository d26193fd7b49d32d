"""Runs the two passes of binning as tasks over the pieces of a source.

Each task saves its result in the *journal*, the unfinished store's record of work done. If the result is there already,
from an earlier run or from a worker that died before it could report, the task does nothing.
"""

import dataclasses
import secrets
from collections.abc import Iterator, Sequence
from contextlib import closing

import xxhash

from oocgbm.binning.budget import PlanBudget
from oocgbm.binning.passes.feature_values import FeatureValues
from oocgbm.binning.passes.first_pass import FirstPassWork, count_piece, read_piece
from oocgbm.binning.passes.reading import PassResult, PassSettings, changed_input
from oocgbm.binning.passes.second_pass import SecondPass, pack_piece
from oocgbm.binning.passes.tiling import Tiling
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
# The pieces of a sparse matrix write twice its size to the journal, which may take longer than binning it.
_LEAST_PIECES_OF_ENTRIES = 256
# The journal has a record of this name once a task has needed all the memory of its process.
_ALONE = "alone"


class StartOver(Exception):
    """Raised when parallel tasks ran out of memory. The caller must rerun the first pass with empty `FeatureValues`."""


def is_worth_cutting(source: Source, input_bytes: int | None) -> bool:
    pieces = _LEAST_PIECES_OF_ENTRIES if source.is_sparse and source.text_bytes is None else 2
    return input_bytes is not None and input_bytes >= pieces * LEAST_PIECE_BYTES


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
            work = dataclasses.replace(work, sampling=(values.sample.picker.copy(), values.wanted))

        summary, logs = ColumnSummary.of_no_rows(len(settings.roles.features)), []
        left = self._work_left(range(len(known)), "rows", *([] if values is None else ["values"]))
        calls = self._first_pass_calls(known, left, values)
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
                    values.add_record(record, self._journal.path_of(record["file"]))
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
        Tiling(rows, writer).run(calls, runner, SecondPass(settings, writer.bins.files, writer.feature_files, features))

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

    def _first_pass_calls(
        self, known: Sequence[int | None], left: dict[int, int], values: FeatureValues | None
    ) -> Iterator[Call]:
        row = 0
        for number, weight in left.items():
            # If tasks run one at a time, the previous piece is finished, so its rows are known without a count.
            row = self._starts[number] if number < len(self._starts) else row + (known[number - 1] or 0)
            names = (self._name("rows", number), self._name("values", number))
            piece, sample_rows = self._pieces[number], 0 if values is None else values.sample.picker.size
            yield Call(read_piece, (*names, piece, row, sample_rows), weight, piece.needs)
