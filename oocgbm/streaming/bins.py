"""What the engine needs of a table's bins, wherever they are kept."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import numpy as np

from oocgbm_kernels.records import Page


class PageRequest(NamedTuple):
    span: int
    groups: np.ndarray
    """int32, ascending, at most `page_groups` of them."""


class Places(NamedTuple):
    """Where the features lie in a packed row."""

    first_bits: np.ndarray
    """int64 [features]; a group takes 256 of them, whatever its width."""
    group_widths: np.ndarray


GROUP_BITS = 256


class Bins(Protocol):
    places: Places
    page_groups: int

    def pages(self, requests: Sequence[PageRequest]) -> AbstractContextManager[Iterator[Page]]:
        """The pages of `requests`. Each stays valid for the kernels queued before the next one is taken."""
