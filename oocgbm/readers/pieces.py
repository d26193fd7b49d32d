"""Makes one piece of many small files, each of which would cost more as a task than it takes to read."""

import copy
import itertools
from collections.abc import Callable, Generator, Sequence
from typing import Any

from oocgbm.readers.source import Part, Piece
from oocgbm.runtime.calls import Advance, Call, Runner, ThreadRunner
from oocgbm.runtime.progress import task
from oocgbm_storage.journal import Journal


def join_small_pieces(pieces: Sequence[Piece], piece_bytes: int) -> list[Piece]:
    runs: list[list[Piece]] = []
    room = -1
    for piece in pieces:
        if piece.size > room or piece.needs is not None:
            runs.append([])
            room = piece_bytes if piece.needs is None else -1
        runs[-1].append(piece)
        room -= piece.size
    return [run[0] if len(run) == 1 else _Joined(run) for run in runs]


class _Joined:
    needs = None

    def __init__(self, pieces: Sequence[Piece]) -> None:
        rows = [piece.rows for piece in pieces if piece.rows is not None]
        self.rows = sum(rows) if len(rows) == len(pieces) else None
        self.size = sum(piece.size for piece in pieces)
        self._pieces = pieces

    def __copy__(self) -> "_Joined":
        return _Joined(list(map(copy.copy, self._pieces)))

    def parts(self, computed: Any) -> Generator[Part, None, None]:
        for piece in self._pieces:
            yield from piece.parts(None)


class Spreader:
    """A `Spread`. With a journal, a rerun that asks for the same steps in the same order gets the recorded results."""

    def __init__(self, find_runner: Callable[[], Runner], journal: Journal | None = None, prefix: str = "") -> None:
        self._find_runner, self._journal = find_runner, journal
        self._steps = (f"{prefix}-step-{number}" for number in itertools.count())

    def __call__(self, step: str, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        prefix = next(self._steps)
        names = [f"{prefix}-{number}" for number in range(len(items))]
        if self._journal is not None:
            for name in names:
                self._journal.recover(name)
        calls = (Call(_prepare, (name, function, item), 1) for name, item in zip(names, items, strict=True))
        runner = self._find_runner() if len(items) > 1 else ThreadRunner(1)
        with task(step[:1].upper() + step[1:], len(items), "pieces") as bar:
            return list(runner.run(self._journal, calls, bar))


def _prepare(journal: Journal | None, advance: Advance, name: str, function: Callable[[Any], Any], item: Any) -> Any:
    if journal is not None and journal.has(name):
        return journal.load(name)["result"]
    result = function(item)
    if journal is not None:
        journal.save(name, {"result": result})
    return result
