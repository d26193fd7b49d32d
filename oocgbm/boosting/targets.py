"""A set's labels and weights, read in pieces."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

ColumnReader = Callable[[int, int], np.ndarray]
"""Gives float64 values for rows [start, stop)."""

PIECE_ROWS = 1 << 19


class Targets(NamedTuple):
    name: str
    """What an error calls the set."""
    rows: int
    labels: ColumnReader
    weights: ColumnReader | None

    def pieces(self) -> Iterator[tuple[int, np.ndarray, np.ndarray | None]]:
        """The first row, labels and weights of each piece."""
        for start in range(0, self.rows, PIECE_ROWS):
            stop = min(start + PIECE_ROWS, self.rows)
            yield start, self.labels(start, stop), self.weights(start, stop) if self.weights else None
