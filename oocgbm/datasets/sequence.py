"""LightGBM's base class for rows that the user's own code fetches."""

import abc
from typing import Any


class Sequence(abc.ABC):
    """Rows that need not fit in memory. A `Dataset` takes one, or a list of them.

    Binning reads them twice, in order, as slices of `batch_size` rows.
    """

    batch_size = 4096

    @abc.abstractmethod
    def __getitem__(self, idx: Any) -> Any:
        """For a slice, an array [rows, features]."""

    @abc.abstractmethod
    def __len__(self) -> int:
        """The number of rows."""
