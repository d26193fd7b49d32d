"""The workers that train together. Each runs the same grower on its share of the store, and they meet here.

Whatever decides a tree is an integer sum or a comparison, so the way that the store is shared out changes no bit.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

Value = TypeVar("Value")

# Larger arrays are summed a slice on each worker, which takes two exchanges but moves less.
_MOST_BYTES_SENT_WHOLE = 1 << 16


class Team:
    """This one has a single member. All members must make the same calls in the same order."""

    rank, size = 0, 1

    def exchange(self, parts: Sequence[Value]) -> list[Value]:
        """Sends part i to member i. Returns what each member sent to this one."""
        return list(parts)

    def gather(self, value: Value) -> list[Value]:
        return self.exchange([value] * self.size)

    def add(self, array: np.ndarray) -> np.ndarray:
        """The sum of every member's integers."""
        if self.size == 1:
            return array
        if self.size == 2 or array.nbytes <= _MOST_BYTES_SENT_WHOLE:
            return _total(self.gather(array))
        own = _total(self.exchange(np.array_split(array.reshape(-1), self.size)))
        return np.concatenate(self.gather(own)).reshape(array.shape)


def _total(arrays: list[np.ndarray]) -> np.ndarray:
    total = arrays[0] + arrays[1]
    for array in arrays[2:]:
        total += array
    return total


ALONE = Team()


class Share(NamedTuple):
    """One member's part of a run."""

    team: Team = ALONE
    groups: range | None = None
    """Its groups of the training store, of which it then has all the rows. None if it has all the groups."""
    rows: Sequence[range] | None = None
    """For the training data and each validation set, whole blocks of rows: those that it alone evaluates, and
    unless it has `groups`, trains on. A higher rank has later rows."""

    @property
    def with_other_rows(self) -> Team:
        return self.team if self.groups is None else ALONE

    @property
    def with_other_features(self) -> Team:
        return ALONE if self.groups is None else self.team
