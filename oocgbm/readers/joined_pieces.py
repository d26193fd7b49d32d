"""Makes one piece of many small files, each of which would cost more as a task than it takes to read."""

import copy
from collections.abc import Generator, Sequence
from typing import Any

from oocgbm.readers.source import Part, Piece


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
