"""Runs the second pass's tasks: bins each piece, and joins the tiles of blocks whose rows lie in several pieces."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing

from oocgbm.binning.passes.second_pass import SecondPass, join_tiles
from oocgbm.runtime.calls import Call, Runner
from oocgbm.runtime.progress import Task, task
from oocgbm_storage import StoreWriter
from oocgbm_storage.fragments import Fragment

# How many bytes of a block one task joins. A rerun must use the same number, since it decides the records' names.
_JOINED_BYTES = 64 << 20

# A call, and what to do once it has finished.
_Step = tuple[Call, Callable[[], None]]


class Tiling:
    """Has `writer`'s tiles written by tasks. `rows` are those of each piece in the store, by its record's name."""

    def __init__(self, rows: dict[str, range], writer: StoreWriter) -> None:
        self._writer, self._files, self._journal = writer, writer.bins.files, writer.bins.files.journal
        self._rows = rows
        self._owners: dict[range, list[str]] = {}  # the pieces of each block that several share
        for name, piece_rows in rows.items():
            for block in self._files.shared_blocks(piece_rows):
                self._owners.setdefault(block, []).append(name)
        self._is_joined: dict[range, bool] = {}
        self._ready: collections.deque[tuple[range, slice]] = collections.deque()  # the blocks and tiles to join
        self._joins_left: dict[range, int] = {}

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
        # Every block is looked at, so that the records of its joins are checked even if this piece has none.
        unjoined = [block for block in self._files.shared_blocks(self._rows[name]) if not self._recover_block(block)]
        record = self._journal.recover(name)
        is_whole = (
            record is not None
            and self._files.has_tiles(record["tiles"])
            and all(self._fragment(name, block).is_present() for block in unjoined)
        )
        if not is_whole:
            for fragment in record["fragments"].values() if record else ():
                Fragment.from_record(self._journal, fragment).discard()
            self._journal.forget(name)
        return is_whole

    def _recover_block(self, block: range) -> bool:
        """Returns whether an earlier run joined a block that several pieces share. Forgets incomplete joins."""
        if block not in self._is_joined:
            self._is_joined[block] = True
            for run in self._files.runs_of_tiles(block, _JOINED_BYTES):
                record = self._journal.recover(_join_name(block, run))
                if record is None or not self._files.has_tiles(record["tiles"]):
                    self._journal.forget(_join_name(block, run))
                    self._is_joined[block] = False
        return self._is_joined[block]

    def _accept_piece(self, name: str) -> None:
        self._writer.accept_tiles(self._journal.load(name)["tiles"])
        for block in self._files.shared_blocks(self._rows[name]):
            if name == self._owners[block][-1]:
                joins = [(block, run) for run in self._files.runs_of_tiles(block, _JOINED_BYTES)]
                self._ready.extend(joins)
                self._joins_left[block] = len(joins)

    def _take_joins(self, weight: int) -> Iterator[_Step]:
        while self._ready:
            block, run = self._ready.popleft()
            call = Call(join_tiles, (_join_name(block, run), self._owners[block], block, run), weight)
            yield call, functools.partial(self._accept_join, block, run)

    def _accept_join(self, block: range, run: slice) -> None:
        self._writer.accept_tiles(self._journal.load(_join_name(block, run))["tiles"])
        self._joins_left[block] -= 1
        if self._joins_left[block] == 0:
            for name in self._owners[block]:
                self._fragment(name, block).discard()

    def _fragment(self, name: str, block: range) -> Fragment:
        return Fragment.from_record(self._journal, self._journal.load(name)["fragments"][str(block.start)])


def _join_name(block: range, run: slice) -> str:
    return f"joined-{block.start}-{run.start}"


def _run_steps(steps: Iterable[_Step], runner: Runner, work: SecondPass, bar: Task) -> None:
    to_start, to_end = itertools.tee(steps)
    with closing(runner.run(work, (call for call, _ in to_start), bar)) as finished:
        for _, (_, end) in zip(finished, to_end, strict=False):
            end()
