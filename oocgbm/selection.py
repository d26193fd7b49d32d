"""Sets of rows of a store. A store may have billions, so each kind of set answers for one stretch at a time."""

import abc
import functools
import itertools
from collections.abc import Callable, Iterator

import numpy as np

RANGE_ROWS = 1 << 18
_MOST_BITMAP_BYTES = 16 << 20


class RowSelection(abc.ABC):
    """An immutable set of row numbers, safe to share between threads. `a & b` and `a - b` are as for sets.

    Attributes:
        start, stop: Every selected row lies in [start, stop).
    """

    start: int
    stop: int

    @abc.abstractmethod
    def mask(self, start: int, stop: int) -> np.ndarray:
        """bool [stop - start], a new array: which of the rows [start, stop) are selected."""

    @property
    def count(self) -> int:
        return self.count_before(self.stop)

    def count_before(self, row: int) -> int:
        """How many selected rows come before `row`, which is its position among them if it is one."""
        row = min(max(int(row), self.start), self.stop)
        if row == self.stop:
            return int(self._running_counts[-1])
        piece, rest = divmod(row - self.start, RANGE_ROWS)
        return int(self._running_counts[piece]) + (int(np.count_nonzero(self.mask(row - rest, row))) if rest else 0)

    def row_at(self, position: int) -> int:
        """The selected row at this position, counted from 0: the reverse of `count_before`."""
        piece = int(self._running_counts.searchsorted(position, "right")) - 1
        start = self.start + piece * RANGE_ROWS
        rows = np.flatnonzero(self.mask(start, min(start + RANGE_ROWS, self.stop)))
        return start + int(rows[position - self._running_counts[piece]])

    def first_rows(self, most: int) -> list[int]:
        """The first few selected rows. It looks no further than it must."""
        found = (
            start + int(row) for start, stop in self.row_ranges() for row in np.flatnonzero(self.mask(start, stop))
        )
        return list(itertools.islice(found, most))

    def live_blocks(self, block_starts: np.ndarray) -> np.ndarray:
        """bool [blocks]: which of the row blocks [block_starts[i], block_starts[i + 1]) hold a selected row."""
        live = np.zeros(len(block_starts) - 1, bool)
        for piece in np.flatnonzero(np.diff(self._running_counts)).tolist():
            start = self.start + piece * RANGE_ROWS
            stop = min(start + RANGE_ROWS, self.stop)
            first, last = np.searchsorted(block_starts, [start, stop - 1], "right") - 1
            if first == last:
                live[first] = True
            else:
                cuts = np.maximum(block_starts[first : last + 1] - start, 0)
                live[first : last + 1] |= np.logical_or.reduceat(self.mask(start, stop), cuts)
        return live

    def compact(self) -> "RowSelection":
        """The same rows in the form that is quickest to ask."""
        return self

    def row_ranges(self) -> Iterator[tuple[int, int]]:
        """Stretches of bounded length that cover the selection."""
        return ((start, min(start + RANGE_ROWS, self.stop)) for start in range(self.start, self.stop, RANGE_ROWS))

    def gather(self, read: Callable[[int, int], np.ndarray]) -> np.ndarray:
        """The selected values of a column whose rows [start, stop) `read` gives."""
        masks = ((start, stop, self.mask(start, stop)) for start, stop in self.row_ranges())
        return np.concatenate([read(start, stop)[mask] for start, stop, mask in masks if mask.any()])

    def spread(self, read: Callable[[int, int], np.ndarray], start: int, stop: int, fill: float = 0) -> np.ndarray:
        """The reverse of `gather`, for rows [start, stop): `read` takes positions among the selected rows."""
        mask, position = self.mask(start, stop), self.count_before(start)
        values = read(position, position + int(np.count_nonzero(mask)))
        column = np.full((len(mask), *values.shape[1:]), fill, values.dtype)
        column[mask] = values
        return column

    def take(self, positions: "RowSelection") -> "RowSelection":
        """The selected rows at these positions, counted from 0 among the selected rows."""
        return RowRule(functools.partial(self.spread, positions.mask), self.start, self.stop).compact()

    def count_in_runs(self, sizes: np.ndarray) -> np.ndarray:
        """What is left of runs of rows, such as queries, that have these sizes. Runs with no row left are dropped."""
        ends, counts = np.cumsum(sizes), np.zeros(len(sizes), np.int64)
        for start, stop in self.row_ranges():
            np.add.at(counts, ends.searchsorted(start + np.flatnonzero(self.mask(start, stop)), "right"), 1)
        return counts[counts > 0]

    def positions_of(self, other: "RowSelection") -> "RowSelection":
        """The reverse of `take`: the positions, among the selected rows, of those that `other` selects too."""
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
            [0, *(int(np.count_nonzero(self.mask(*piece))) for piece in self.row_ranges())], dtype=np.int64
        )


class _Counted(RowSelection):
    """A selection whose `count_before` needs no pass over the rows."""

    def live_blocks(self, block_starts: np.ndarray) -> np.ndarray:
        return np.diff([self.count_before(row) for row in block_starts.tolist()]) > 0


class RowRange(_Counted):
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
    def __init__(self, rows: np.ndarray) -> None:
        """`rows` is int64, ascending without repeats, and not empty."""
        self.rows = rows
        self.start, self.stop = int(rows[0]), int(rows[-1]) + 1

    def mask(self, start: int, stop: int) -> np.ndarray:
        mask = np.zeros(stop - start, bool)
        mask[self.rows[self.count_before(start) : self.count_before(stop)] - start] = True
        return mask

    def count_before(self, row: int) -> int:
        return int(self.rows.searchsorted(row))


class RowRule(RowSelection):
    """The rows of [start, stop) that `rule` accepts. It gives a new mask for a stretch, and the same one each time."""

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
        """The same rows as a bitmap, which is quicker to ask, if that is small."""
        if not 0 < self.stop - self.start <= 8 * _MOST_BITMAP_BYTES:
            return self
        bits = np.concatenate([np.packbits(self.mask(*piece), bitorder="little") for piece in self.row_ranges()])
        return RowBitmap(bits, self.start, self.stop)


class RowBitmap(RowRule):
    """Bit i of `bits`, counted from the low bit of the first byte, selects row `start + i`."""

    def __init__(self, bits: np.ndarray, start: int, stop: int) -> None:
        def unpack(low: int, high: int) -> np.ndarray:
            byte, skipped = divmod(low - start, 8)
            count = skipped + high - low
            return np.unpackbits(bits[byte:], count=count, bitorder="little")[skipped:].view(bool)

        super().__init__(unpack, start, stop)


def runs_of_true(flags: np.ndarray) -> list[range]:
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).tolist()
    return list(map(range, edges[::2], edges[1::2]))
