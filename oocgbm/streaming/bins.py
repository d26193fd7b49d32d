"""What the engine needs of a table's bins, wherever they are kept."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import numpy as np

from oocgbm_kernels import Device
from oocgbm_kernels.records import Page


class PageRequest(NamedTuple):
    span: int
    groups: np.ndarray
    """int32, ascending, at most `page_groups` of them."""


class Places(NamedTuple):
    """Where the features lie in a packed row."""

    first_bits: np.ndarray
    """int64 [features]; a group takes 256 of them, whatever its width. Another worker's feature has -1."""
    group_widths: np.ndarray


GROUP_BITS = 256


def page_of(device: Device, addresses: np.ndarray, groups: np.ndarray, rows: int) -> Page:
    """Its two tables go in one upload, since a scan's thread has little time for each page."""
    tables = device.put(np.concatenate([addresses.view(np.int32), groups]))
    return Page(tables[: 2 * len(groups)].view(np.int64), tables[2 * len(groups) :], rows)


class Bins(Protocol):
    @property
    def places(self) -> Places: ...

    @property
    def page_groups(self) -> int: ...

    def pages(self, requests: Sequence[PageRequest]) -> AbstractContextManager[Iterator[Page]]:
        """The pages of `requests`. Each stays valid for the kernels queued before the next one is taken."""
