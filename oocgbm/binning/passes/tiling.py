"""Steers the second pass over pieces: each is packed, and a row block that several share is then joined."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any

from oocgbm.binning.passes.piece_tasks import SecondPass, join_tiles, pack_piece
from oocgbm.readers.source import Piece
from oocgbm.runtime.calls import Call, Runner
from oocgbm.runtime.progress import Task, task
from oocgbm_storage import StoreWriter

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
