"""A set's labels, weights and initial scores, read a row range at a time."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from oocgbm.runtime import progress
from oocgbm.selection import RowSelection, runs_of_true

ColumnReader = Callable[[int, int], np.ndarray]
"""A function that returns a column's values for the store's rows [start, stop)."""

RangeValues = Iterator[tuple[range, np.ndarray]]
"""Yields (row range, array [lines, rows, ...]), where a line is usually a class. The next item may overwrite it."""

RANGE_ROWS = 1 << 19


def cut_rows(rows: range, step: int = RANGE_ROWS) -> Iterator[range]:
    for start in range(0, len(rows), step):
        progress.beat()
        yield rows[start : start + step]


class HeldColumn:
    """A `ColumnReader` that reads a short column of `rows` values only once. A run asks for its labels many times."""

    def __init__(self, read: ColumnReader, rows: int) -> None:
        self._read, self._rows = read, rows
        self._values: np.ndarray | None = None

    def __reduce__(self) -> tuple[type, tuple[ColumnReader, int]]:
        return HeldColumn, (self._read, self._rows)

    def __call__(self, start: int, stop: int) -> np.ndarray:
        if self._values is None:
            self._values = self._read(0, self._rows)
        return self._values[start:stop].copy()


class Positions(NamedTuple):
    """The positions at which a ranker's rows were shown. `read` gives them as numbers from 0 to `distinct` - 1."""

    read: ColumnReader
    distinct: int


class Targets(NamedTuple):
    """The readers of one data set's labels, weights, initial scores and positions."""

    name: str
    """The data set's name in error messages."""
    block_starts: np.ndarray
    labels: ColumnReader
    weights: ColumnReader | None
    init_scores: ColumnReader | None = None
    """A reader of the initial scores, as [rows, classes]."""
    ranks: int = 0
    """If the labels are the outcomes of survival, their number of ranks; see `outcomes`."""
    positions: Positions | None = None
    """The positions, if the objective corrects for their bias."""

    def row_ranges(self, selection: RowSelection) -> Iterator[tuple[range, np.ndarray]]:
        """Yield (row range, mask of its rows in `selection`) over the store, skipping blocks with no selected row."""
        for blocks in runs_of_true(selection.live_blocks(self.block_starts)):
            for rows in cut_rows(range(self.block_starts[blocks.start], self.block_starts[blocks.stop])):
                yield rows, selection.mask(rows.start, rows.stop)

    def read(self, rows: range, selected: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        chosen = slice(None) if selected.all() else selected
        weights = self.weights(rows.start, rows.stop)[chosen] if self.weights else None
        return self.labels(rows.start, rows.stop)[chosen], weights


class Renumbering(NamedTuple):
    """Maps the label `old[i]` to `new[i]`. Any other label, which only unused rows have, maps to an arbitrary one."""

    old: np.ndarray
    new: np.ndarray

    def __call__(self, labels: np.ndarray) -> np.ndarray:
        return self.new.take(self.old.searchsorted(labels), mode="clip")

    def reader(self, read: ColumnReader) -> ColumnReader:
        return partial(_read_renumbered, self, read)


def _read_renumbered(renumbering: Renumbering, read: ColumnReader, start: int, stop: int) -> np.ndarray:
    return renumbering(read(start, stop))
