"""Pages that are packed when they are asked for, with any choice of a table's features."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property

import numpy as np

from oocgbm.streaming.bins import BinPage, Bins, PageRequest, Pages
from oocgbm.streaming.places import Places
from oocgbm.streaming.plan import strip_bytes
from oocgbm_kernels import Device
from oocgbm_kernels.records import Buffer


class PackBuffer:
    """The buffer on the device that pages are packed into, one at a time. All the tables of a run share it."""

    def __init__(self, device: Device, size: int) -> None:
        self._device, self._size = device, size

    def page_groups(self, rows: int, places: Places) -> int:
        """Returns how many groups of `places` fit the buffer, for `rows` rows."""
        strips = strip_bytes(rows, places.group_widths).tolist()
        return max(len(strips), 1) if sum(strips) <= self._size else self._size // max(strips)

    def page(self, rows: int, places: Places, groups: np.ndarray) -> BinPage:
        """Returns a page of `groups` in the buffer, whose strips are yet to be written."""
        sizes = strip_bytes(rows, places.group_widths[groups])
        return BinPage(self._device, self._device.locate(self._buffer, sizes.cumsum() - sizes), groups, rows)

    @cached_property
    def _buffer(self) -> Buffer:
        return self._device.empty(self._size, np.uint8)


class Repacked:
    """The `Bins` of `source`, in other `places`, and perhaps only in some `blocks` (see `PageRequest`)."""

    def __init__(self, source: Bins, places: Places, page_groups: int, blocks: np.ndarray | None = None) -> None:
        self._source, self.places, self.page_groups, self._blocks = source, places, page_groups, blocks

    def within(self, blocks: np.ndarray) -> "Repacked":
        return Repacked(self._source, self.places, self.page_groups, blocks)

    def pages(self, requests: Sequence[PageRequest]) -> AbstractContextManager[Iterator[BinPage]]:
        own = [
            request._replace(places=self.places, blocks=self._blocks) if request.places is None else request
            for request in requests
        ]
        return self._source.pages(own)

    def narrowed(self, features: np.ndarray) -> Pages:
        return self._source.narrowed(features)

    def resident_page(self, request: PageRequest) -> None:
        return None
