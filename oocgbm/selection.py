"""Sets of rows of a store. A store may have billions of rows, so a set gives its mask one row range at a time."""

import abc
import functools
import itertools
from collections.abc import Callable, Iterator

import numpy as np

RANGE_ROWS = 1 << 18
_MOST_BITMAP_BYTES = 16 << 20


class RowSelection(abc.ABC):
    """An immutable set of row numbers, safe to share between threads. `a & b` and `a - b` are as for sets.

    Every selected row lies in [`start`, `stop`).
    """

    start: int
    stop: int

    @abc.abstractmethod
    def mask(self, start: int, stop: int) -> np.ndarray:
        """Return a new bool array that says which of the rows [start, stop) are selected."""

    @property
    def count(self) -> int:
        return self.count_before(self.stop)

    def count_before(self, row: int) -> int:
        """Return how many selected rows come before `row`. For a selected row, that is its position among them."""
        row = min(max(int(row), self.start), self.stop)
        if row == self.stop:
            return int(self._running_counts[-1])
        index, rest = divmod(row - self.start, RANGE_ROWS)
        return int(self._running_counts[index]) + (int(np.count_nonzero(self.mask(row - rest, row))) if rest else 0)

    def row_at(self, position: int) -> int:
        """Return the selected row at this position, counted from 0. This is the inverse of `count_before`."""
        index = int(self._running_counts.searchsorted(position, "right")) - 1
        start = self.start + index * RANGE_ROWS
        rows = np.flatnonzero(self.mask(start, min(start + RANGE_ROWS, self.stop)))
        return start + int(rows[position - self._running_counts[index]])

    def first_rows(self, most: int) -> list[int]:
        """Return the numbers of the first `most` selected rows, or of all if there are fewer."""
        return [int(row) for row in itertools.islice(itertools.chain.from_iterable(self.values(np.arange)), most)]

    def live_blocks(self, block_starts: np.ndarray) -> np.ndarray:
        """Return, for each block [block_starts[i], block_starts[i + 1]), whether it holds a selected row."""
        live = np.zeros(len(block_starts) - 1, bool)
        for index in np.flatnonzero(np.diff(self._running_counts)).tolist():
            start = self.start + index * RANGE_ROWS
            stop = min(start + RANGE_ROWS, self.stop)
            first, last = np.searchsorted(block_starts, [start, stop - 1], "right") - 1
            if first == last:
                live[first] = True
            else:
                cuts = np.maximum(block_starts[first : last + 1] - start, 0)
                live[first : last + 1] |= np.logical_or.reduceat(self.mask(start, stop), cuts)
        return live

    def compact(self) -> "RowSelection":
        """Return the same rows as a bitmap if that makes `mask` quicker and is small enough, or else this selection."""
        return self

    def row_ranges(self) -> Iterator[tuple[int, int]]:
        """Yield the start and stop of row ranges, of at most `RANGE_ROWS` rows, that cover the selection."""
        return ((start, min(start + RANGE_ROWS, self.stop)) for start in range(self.start, self.stop, RANGE_ROWS))

    def values(self, read: Callable[[int, int], np.ndarray]) -> Iterator[np.ndarray]:
        """Yield a column's values in the selected rows, by row range. `read(start, stop)` reads that range in full."""
        masks = ((start, stop, self.mask(start, stop)) for start, stop in self.row_ranges())
        return (read(start, stop)[mask] for start, stop, mask in masks if mask.any())

    def gather(self, read: Callable[[int, int], np.ndarray]) -> np.ndarray:
        """Return a column's values in the selected rows, as one array. `read(start, stop)` reads a whole row range."""
        return np.concatenate(list(self.values(read)))

    def spread(self, read: Callable[[int, int], np.ndarray], start: int, stop: int, fill: float = 0) -> np.ndarray:
        """Spread values that exist only for the selected rows over the rows [start, stop), with `fill` in the others.

        `read(i, j)` gives the values of the i-th up to the j-th selected row. This is the inverse of `gather`.
        """
        mask, position = self.mask(start, stop), self.count_before(start)
        values = read(position, position + int(np.count_nonzero(mask)))
        column = np.full((len(mask), *values.shape[1:]), fill, values.dtype)
        column[mask] = values
        return column

    def take(self, positions: "RowSelection") -> "RowSelection":
        """Return the selected rows at these positions, counted from 0 among the selected rows."""
        return RowRule(functools.partial(self.spread, positions.mask), self.start, self.stop).compact()

    def count_in_runs(self, sizes: np.ndarray) -> np.ndarray:
        """Cut the rows, from row 0, into runs of `sizes` rows (queries). Return each run's selected count, if not 0."""
        ends, counts = np.cumsum(sizes), np.zeros(len(sizes), np.int64)
        for start, stop in self.row_ranges():
            np.add.at(counts, ends.searchsorted(start + np.flatnonzero(self.mask(start, stop)), "right"), 1)
        return counts[counts > 0]

    def positions_of(self, other: "RowSelection") -> "RowSelection":
        """Return the positions in this selection, from 0, of the rows that `other` has too. This undoes `take`."""
        start, stop = self.count_before(other.start), self.count_before(other.stop)
        if start == stop or (isinstance(other, RowRange) and other.step == 1):
            return RowRange(start, stop)
        return RowRule(functools.partial(self._at_positions, other), start, stop).compact()

    def _at_positions(self, other: "RowSelection", start: int, stop: int) -> np.ndarray:
        return (self & RowRange(self.row_at(start), self.row_at(stop - 1) + 1)).gather(other.mask)

    def __sub__(self, other: "RowSelection") -> "RowSelection":
        if isinstance(self, RowRange) and isinstance(other, RowRange) and self.step == other.step == 1:
            if other.start <= self.start:
                return RowRange(max(self.start, other.stop), self.stop)
            if other.stop >= self.stop:
                return RowRange(self.start, min(self.stop, other.start))
        return RowRule(lambda low, high: self.mask(low, high) & ~other.mask(low, high), self.start, self.stop)

    def __and__(self, other: "RowSelection") -> "RowSelection":
        start, stop = max(self.start, other.start), min(self.stop, other.stop)
        if isinstance(self, RowRange) and isinstance(other, RowRange) and self.step == other.step == 1:
            return RowRange(start, stop)
        return RowRule(lambda low, high: self.mask(low, high) & other.mask(low, high), start, stop)

    @functools.cached_property
    def _running_counts(self) -> np.ndarray:
        return np.cumsum(
            [0, *(int(np.count_nonzero(self.mask(*bounds))) for bounds in self.row_ranges())], dtype=np.int64
        )


class _Counted(RowSelection):
    """A selection that computes `count_before` directly, without building a mask of the rows."""

    def live_blocks(self, block_starts: np.ndarray) -> np.ndarray:
        return np.diff([self.count_before(row) for row in block_starts.tolist()]) > 0


class RowRange(_Counted):
    """The rows of `range(start, stop, step)`."""

    def __init__(self, start: int, stop: int, step: int = 1) -> None:
        self.start, self.stop, self.step = int(start), int(max(start, stop)), int(step)

    def mask(self, start: int, stop: int) -> np.ndarray:
        mask = np.zeros(stop - start, bool)
        first = self.start + self.count_before(start) * self.step
        if first < self.stop:
            mask[first - start : self.stop - start : self.step] = True
        return mask

    def count_before(self, row: int) -> int:
        return len(range(self.start, min(row, self.stop), self.step))

    def take(self, positions: RowSelection) -> RowSelection:
        if isinstance(positions, RowRange):
            rows = range(self.start, self.stop, self.step)[positions.start : positions.stop : positions.step]
            return RowRange(rows.start, min(rows.stop, self.stop), rows.step)
        if isinstance(positions, RowList):
            return RowList(self.start + positions.rows * self.step)
        return positions if (self.start, self.step) == (0, 1) else super().take(positions)


class RowList(_Counted):
    """The rows in an int64 array, which must be ascending, without repeats, and not empty."""

    def __init__(self, rows: np.ndarray) -> None:
        self.rows = rows
        self.start, self.stop = int(rows[0]), int(rows[-1]) + 1

    def mask(self, start: int, stop: int) -> np.ndarray:
        mask = np.zeros(stop - start, bool)
        mask[self.rows[self.count_before(start) : self.count_before(stop)] - start] = True
        return mask

    def count_before(self, row: int) -> int:
        return int(self.rows.searchsorted(row))


class RowRule(RowSelection):
    """The rows of [start, stop) that a function selects. `rule(low, high)` gives a new, repeatable mask of a range."""

    def __init__(self, rule: Callable[[int, int], np.ndarray], start: int, stop: int) -> None:
        self._rule, self.start, self.stop = rule, int(start), int(max(start, stop))

    def mask(self, start: int, stop: int) -> np.ndarray:
        low, high = max(start, self.start), min(stop, self.stop)
        if start == low < high == stop:
            return self._rule(start, stop)
        mask = np.zeros(stop - start, bool)
        if low < high:
            mask[low - start : high - start] = self._rule(low, high)
        return mask

    def compact(self) -> RowSelection:
        """Return the same rows as a bitmap, whose `mask` is quicker, unless the bitmap would be over 16 MiB."""
        if not 0 < self.stop - self.start <= 8 * _MOST_BITMAP_BYTES:
            return self
        bits = np.concatenate([np.packbits(self.mask(*bounds), bitorder="little") for bounds in self.row_ranges()])
        return RowBitmap(bits, self.start, self.stop)


class RowBitmap(RowRule):
    """The rows that a bitmap selects. Bit i, counted from the low bit of the first byte, is for row `start + i`."""

    def __init__(self, bits: np.ndarray, start: int, stop: int) -> None:
        super().__init__(functools.partial(self._unpack, bits, start), start, stop)

    @staticmethod
    def _unpack(bits: np.ndarray, first_row: int, start: int, stop: int) -> np.ndarray:
        byte, skipped = divmod(start - first_row, 8)
        return np.unpackbits(bits[byte:], count=skipped + stop - start, bitorder="little")[skipped:].view(bool)


def runs_of_true(flags: np.ndarray) -> list[range]:
    """Return the index range of each run of consecutive true values."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).tolist()
    return list(map(range, edges[::2], edges[1::2]))
