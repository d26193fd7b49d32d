"""Picks the features out of sparse batches and summarises them, at a cost that follows the entries."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from oocgbm.readers.sparse_columns import SparseColumns
from oocgbm.readers.sparse_rows import SparseRows
from oocgbm_kernels.binning import ColumnSummary
from oocgbm_kernels.cpu.threads import compiled

# A feature's statistics lie together, so that an entry costs one cache miss.
_STATISTICS = np.dtype([("minimum", "f8"), ("maximum", "f8"), ("checksum", "u8"), ("entries", "i8")])


class FeaturePicker:
    """Renumbers the columns of sparse batches, so that column `positions[i]` becomes i, and leaves out the others."""

    def __init__(self, positions: np.ndarray, width: int) -> None:
        self._old_positions, self.positions = positions, np.arange(len(positions))
        self._numbers = np.full(width, -1, np.int32)
        self._numbers[positions] = self.positions
        self._keeps_first = np.array_equal(positions, self.positions)

    def pick(self, rows: SparseRows) -> SparseRows:
        if self._keeps_first and rows.width == len(self.positions):
            return rows
        if self._keeps_first and rows.nan_fill is None and rows.columns.max(initial=-1) < len(self.positions):
            return dataclasses.replace(rows, width=len(self.positions))
        starts, columns, values = np.zeros_like(rows.starts), np.empty_like(rows.columns), np.empty_like(rows.values)
        _renumber((rows.starts, rows.columns, rows.values), self._numbers, (starts, columns, values))
        nan_fill = None if rows.nan_fill is None else rows.nan_fill[self._old_positions]
        return SparseRows(starts, columns[: starts[-1]], values[: starts[-1]], len(self.positions), nan_fill)


@compiled
def _renumber(rows: tuple, numbers: np.ndarray, out: tuple) -> None:
    (starts, columns, values), (new_starts, new_columns, new_values), used = rows, out, 0
    for row in range(len(starts) - 1):
        for entry in range(starts[row], starts[row + 1]):
            new_columns[used], new_values[used] = numbers[columns[entry]], values[entry]
            used += numbers[columns[entry]] >= 0
        new_starts[row + 1] = used


def entries_by_column(rows: SparseRows, columns: np.ndarray, is_wanted: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the places of the entries of each of the ascending `columns`, which `is_wanted` marks, in row order."""
    if len(columns):
        places = np.flatnonzero(is_wanted[rows.columns])
        places = places[np.argsort(rows.columns[places], kind="stable")]
        yield from np.split(places, rows.columns[places].searchsorted(columns[1:]))


def have_same_fill(one: np.ndarray | None, other: np.ndarray | None) -> bool:
    """Returns whether two values of `SparseRows.nan_fill` agree."""
    return one is other or (one is not None and other is not None and np.array_equal(one, other))


@dataclasses.dataclass
class SparseSummary:
    """Adds sparse batches to a `summary`, as `Binner.summarize` would their dense twins. Call `settle` at the end."""

    summary: ColumnSummary
    _statistics: np.ndarray | None = None  # of the entries since the last `settle`
    _nan_fill: np.ndarray | None = None
    _rows: int = 0
    _row_weights: int = 0  # the checksum of a column that is NaN in all those rows

    def add(self, rows: SparseRows, first_row: int, unchecked: list[int]) -> None:
        """Adds a batch whose columns are the features. It adds nothing to the checksums of `unchecked`."""
        if not have_same_fill(rows.nan_fill, self._nan_fill):
            self.settle()
        if self._statistics is None:
            self._statistics = np.zeros(rows.width, _STATISTICS)
            self._statistics["minimum"], self._statistics["maximum"] = np.inf, -np.inf
        self._nan_fill, before = rows.nan_fill, self._statistics["checksum"][unchecked]
        nan_fill = np.empty(0, bool) if rows.nan_fill is None else rows.nan_fill
        _summarize(rows.starts, rows.columns, rows.values, nan_fill, first_row, self._statistics, self.summary.has_nan)
        self._statistics["checksum"][unchecked] = before
        self._rows += len(rows)
        self._row_weights += (first_row + len(rows)) ** 2 - first_row**2

    def settle(self) -> None:
        """Brings `summary` up to date, with the cells that the batches left out."""
        if (statistics := self._statistics) is None:
            return
        summary, is_absent = self.summary, statistics["entries"] < self._rows
        np.minimum(summary.minimum, statistics["minimum"], out=summary.minimum)
        np.maximum(summary.maximum, statistics["maximum"], out=summary.maximum)
        np.add(summary.checksum, statistics["checksum"], out=summary.checksum)
        if self._nan_fill is not None:
            summary.has_nan[is_absent & self._nan_fill] = True
            summary.checksum[self._nan_fill] += np.uint64(self._row_weights % 2**64)
            is_absent &= ~self._nan_fill
        np.minimum(summary.minimum, 0, out=summary.minimum, where=is_absent)
        np.maximum(summary.maximum, 0, out=summary.maximum, where=is_absent)
        self._statistics, self._rows, self._row_weights = None, 0, 0


@compiled
def _summarize(
    starts: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    nan_fill: np.ndarray,
    first_row: int,
    statistics: np.ndarray,
    has_nan: np.ndarray,
) -> None:
    for row in range(len(starts) - 1):
        weight = np.uint64(2 * (first_row + row) + 1)
        for entry in range(starts[row], starts[row + 1]):
            column, value = np.uint32(columns[entry]), np.float64(values[entry])
            found, bits = statistics[column], np.float64(value).view(np.uint64)
            if value != value:
                has_nan[column], bits = True, np.uint64(1)
            found.minimum = value if value < found.minimum else found.minimum
            found.maximum = value if value > found.maximum else found.maximum
            found.checksum += (bits ^ (bits >> np.uint64(32))) * weight
            found.entries += 1
            if len(nan_fill) and nan_fill[column]:
                found.checksum -= weight  # `settle` counts the cell as NaN too.


def summary_of_columns(columns: SparseColumns, first_row: int) -> ColumnSummary:
    """Returns the summary that the same cells would have as rows."""
    summary = ColumnSummary.of_no_rows(columns.width)
    arrays = summary.minimum, summary.maximum, summary.has_nan, summary.checksum
    _summarize_columns(columns.starts, columns.rows, columns.values, len(columns), first_row, *arrays)
    return summary


@compiled
def _summarize_columns(
    starts: np.ndarray,
    rows: np.ndarray,
    values: np.ndarray,
    length: int,
    first_row: int,
    minima: np.ndarray,
    maxima: np.ndarray,
    has_nan: np.ndarray,
    checksums: np.ndarray,
) -> None:
    for column in range(len(minima)):
        has_zeros, checksum = starts[column + 1] - starts[column] < length, np.uint64(0)
        least, most = (0.0, 0.0) if has_zeros else (np.inf, -np.inf)
        for entry in range(starts[column], starts[column + 1]):
            value = np.float64(values[entry])
            bits = np.float64(value).view(np.uint64)
            if value != value:
                has_nan[column], bits = True, np.uint64(1)
            least, most = value if value < least else least, value if value > most else most
            checksum += (bits ^ (bits >> np.uint64(32))) * np.uint64(2 * (first_row + rows[entry]) + 1)
        minima[column], maxima[column], checksums[column] = least, most, checksum
