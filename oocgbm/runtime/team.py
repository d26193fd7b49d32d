"""The workers that train together. Each grows the same trees on its share of the store, and they exchange sums.

Whatever decides a tree is an integer sum or a comparison, so the way that the store is shared out changes no bit.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

Value = TypeVar("Value")

# A larger array is cut into a part for each worker to sum, which takes two exchanges but moves less.
_MOST_BYTES_SENT_WHOLE = 1 << 16


class Team:
    """The workers of a run, as one of them sees them. All workers must make the same calls in the same order.

    This base class is a team of one worker. A cluster's team overrides `rank`, `size` and `exchange`.
    """

    rank, size = 0, 1

    def exchange(self, parts: Sequence[Value]) -> list[Value]:
        """Send `parts[i]` to worker i, and return a list whose item i is what worker i sent to this one."""
        return list(parts)

    def gather(self, value: Value) -> list[Value]:
        """Send `value` to every worker, and return a list whose item i is worker i's value."""
        return self.exchange([value] * self.size)

    def add(self, array: np.ndarray) -> np.ndarray:
        """Return the sum, element by element, of every worker's array of integers."""
        if self.size <= 2 or array.nbytes <= _MOST_BYTES_SENT_WHOLE:
            return functools.reduce(np.add, self.gather(array))
        part = functools.reduce(np.add, self.exchange(np.array_split(array.reshape(-1), self.size)))
        return np.concatenate(self.gather(part)).reshape(array.shape)


ALONE = Team()


class Share(NamedTuple):
    """The part of a run's data that one worker has: some of the features, or some of the rows."""

    team: Team = ALONE
    features: range | None = None
    """The worker's range of feature numbers in the training store, for all rows. None if it has all the features."""
    rows: Sequence[range] | None = None
    """The worker's range of whole blocks in the training data and in each validation set; later workers have later
    rows. Only this worker evaluates those rows. If `features` is None, it also trains on just its own range."""

    @property
    def with_other_rows(self) -> Team:
        """The team that divides the training rows, this worker included. It is this worker alone if it has all rows."""
        return self.team if self.features is None else ALONE

    @property
    def with_other_features(self) -> Team:
        """The team that divides the features, this worker included. It is this worker alone if it has all features."""
        return ALONE if self.features is None else self.team
