"""`Sequence`, the base class for rows that the user's own code fetches."""

import abc
from typing import Any


class Sequence(abc.ABC):
    """LightGBM's base class for rows that the user's own code fetches. A `Dataset` takes one, or a list of them.

    The rows need not fit in memory. Binning reads them twice, in order, as slices of `batch_size` rows.
    """

    batch_size = 4096

    @abc.abstractmethod
    def __getitem__(self, idx: Any) -> Any:
        """Return the rows of a slice, as an array [rows, features]."""

    @abc.abstractmethod
    def __len__(self) -> int:
        """Return the number of rows."""
