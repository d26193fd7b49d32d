"""Picks the rows that bin edges are made from.

Every row has a key, a hash of the seed and its number. The sample is the rows with the smallest keys, so it does not
depend on how the table is cut into shards and batches, and it can be drawn before the number of rows is known.
"""

import copy
from typing import Self

import numpy as np

from oocgbm_kernels.cpu.threads import compiled

_ROWS_HASHED_AT_ONCE = 1 << 18
_LARGEST_KEY = np.uint64(2**64 - 1)


@compiled
def _find_keys(seed: np.uint64, first_row: int, limit: np.uint64, rows: np.ndarray, keys: np.ndarray) -> int:
    """Hashes `len(rows)` row numbers from `first_row` on into keys, by SplitMix64, and keeps those up to `limit`.

    Writes the kept rows' offsets into `rows` and their keys into `keys`, and returns how many there are.
    """
    found = 0
    for row in range(len(rows)):
        key = seed + np.uint64(first_row + row + 1) * np.uint64(0x9E3779B97F4A7C15)
        key = (key ^ (key >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        key = (key ^ (key >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        key ^= key >> np.uint64(31)
        if key <= limit:
            rows[found], keys[found] = row, key
            found += 1
    return found


class RowPicker:
    """Picks candidates for a sample of the `size` rows with the smallest hashes (keys): those with a key <= `limit`."""

    def __init__(self, size: int, seed: int) -> None:
        self.size = size
        self.limit = _LARGEST_KEY
        self._seed = np.uint64(seed % 2**64)
        self._rows_known = 0
        self._keys: list[np.ndarray] = []
        self._key_count = 0

    def extend(self, rows: int) -> None:
        """Notes that the table has at least `rows` rows. That lowers `limit`, so fewer rows are picked in vain."""
        if rows <= self._rows_known:  # Nothing changes then, so threads whose rows are known can share a picker.
            return
        for start in range(self._rows_known, rows, _ROWS_HASHED_AT_ONCE):
            self._keys.append(self.pick(start, min(_ROWS_HASHED_AT_ONCE, rows - start))[1])
            self._key_count += len(self._keys[-1])
            if self._key_count > self.size + self.size // 8:
                self.settle()
        self._rows_known = rows

    def shrink(self, size: int) -> None:
        """Makes the sample smaller, if it has more than `size` rows. What was picked before includes the new sample."""
        if size < self.size:
            self.size = size
            self.settle()

    def copy(self) -> Self:
        """Returns a picker that can shrink and extend without changing this one."""
        other = copy.copy(self)
        other._keys = list(self._keys)
        return other

    def settle(self) -> None:
        """Lowers `limit` to the largest key in the sample of the rows known so far, so that just `size` rows pass."""
        if self._key_count > self.size:
            smallest = np.partition(np.concatenate(self._keys), self.size - 1)[: self.size].copy()
            self._keys, self._key_count, self.limit = [smallest], self.size, smallest[-1]

    def pick(self, first_row: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Of `count` rows from `first_row` on, returns the offsets of those that may be sampled, and their keys."""
        rows, keys = np.empty(count, np.int64), np.empty(count, np.uint64)
        found = _find_keys(self._seed, first_row, self.limit, rows, keys)
        return rows[:found].copy(), keys[:found].copy()
