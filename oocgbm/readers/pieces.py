"""Joins pieces of input that are too small for a task, and runs the steps that cut files into pieces on workers."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Sequence
from typing import Any

from oocgbm.readers.source import Part, Piece
from oocgbm.runtime.calls import Advance, Call, Runner, ThreadRunner
from oocgbm.runtime.progress import task
from oocgbm_storage.journal import Journal


def join_small_pieces(pieces: Sequence[Piece], piece_bytes: int) -> list[Piece]:
    """Join consecutive small pieces up to `piece_bytes`, since a task costs more than reading a tiny file."""
    groups: list[list[Piece]] = []
    room = -1
    for piece in pieces:
        if piece.size > room or piece.needs is not None:
            groups.append([])
            room = piece_bytes if piece.needs is None else -1
        groups[-1].append(piece)
        room -= piece.size
    return [group[0] if len(group) == 1 else _join(group) for group in groups]


def _join(pieces: list[Piece]) -> Piece:
    rows = [piece.rows for piece in pieces if piece.rows is not None]
    total = sum(rows) if len(rows) == len(pieces) else None
    return Piece(functools.partial(_parts_of_all, pieces), total, sum(piece.size for piece in pieces))


def _parts_of_all(pieces: list[Piece], computed: None) -> Generator[Part, None, None]:
    def parts() -> Generator[Part, None, None]:
        for piece in pieces:
            yield from piece.parts(None)

    return join_parts(parts())


def join_parts(parts: Generator[Part, None, None]) -> Generator[Part, None, None]:
    """Yield `parts`, joining the neighbours that allow it, since every part costs some work for each column."""
    held: list[Part] = []
    with contextlib.closing(parts):
        for part in parts:
            if held and part.join_key != held[0].join_key:
                yield held[0].followed_by(held[1:])
                held = []
            if part.join_key is None:
                yield part
            else:
                held.append(part)
    if held:
        yield held[0].followed_by(held[1:])


class Spreader:
    """A `Spread` (a parallel map) that runs on threads or workers, for steps such as counting the rows of text files.

    Results are saved in the `journal`, if any, and a rerun that makes the same calls in the same order reuses them.
    """

    def __init__(self, find_runner: Callable[[], Runner], journal: Journal | None = None, prefix: str = "") -> None:
        self._find_runner, self._journal = find_runner, journal
        self._steps = (f"{prefix}-step-{number}" for number in itertools.count())

    def __call__(self, step: str, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        prefix = next(self._steps)
        names = [f"{prefix}-{number}" for number in range(len(items))]
        if self._journal is not None:
            for name in names:
                self._journal.recover(name)
        calls = (Call(_run_once, (name, function, item), 1) for name, item in zip(names, items, strict=True))
        runner = self._find_runner() if len(items) > 1 else ThreadRunner(1)
        with task(step[:1].upper() + step[1:], len(items), "pieces") as bar:
            return list(runner.run(self._journal, calls, bar))


def _run_once(journal: Journal | None, advance: Advance, name: str, function: Callable[[Any], Any], item: Any) -> Any:
    if journal is not None and journal.has(name):
        return journal.load(name)["result"]
    result = function(item)
    if journal is not None:
        journal.save(name, {"result": result})
    return result
