"""Whole columns of a sparse table, as binning takes them from a matrix that is stored by column."""

import dataclasses
from typing import Self

import numpy as np


@dataclasses.dataclass(frozen=True, eq=False)
class SparseColumns:
    """Columns in CSC form, of `length` rows. A column lists a row at most once, in any order, and its others are 0.

    The arrays may be views of the user's matrix, so nothing changes them.
    """

    starts: np.ndarray  # int64 [columns + 1], from 0: where each column's entries begin
    rows: np.ndarray  # int32
    values: np.ndarray  # float32 or float64
    length: int

    def __len__(self) -> int:
        return self.length

    @property
    def width(self) -> int:
        return len(self.starts) - 1

    def chosen(self, numbers: np.ndarray, length: int) -> Self:
        """Return only `length` of the rows. `numbers` is from `renumbering`."""
        if length == self.length:
            return self
        rows = numbers[self.rows]
        kept = np.flatnonzero(rows >= 0)
        return type(self)(kept.searchsorted(self.starts), rows[kept], self.values[kept], length)


def renumbering(chosen: np.ndarray, rows: int) -> np.ndarray:
    """Return for each of so many `rows` its place among those `chosen`, or -1."""
    numbers = np.full(rows, -1, np.int32)
    numbers[chosen] = np.arange(len(chosen))
    return numbers
