"""Brings pages of bins to the kernels, in order, through a ring of buffers on the device.

While the kernels work on one page, the next ones are read from disk and copied from pinned RAM. Strips that are
resident on the device are used where they lie.
"""

import contextlib
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from oocgbm import progress
from oocgbm.streaming import host_memory
from oocgbm.streaming.plan import Plan, Tier, strip_bytes
from oocgbm.streaming.reader import Read, StripReader, abandon, finish, runs_of
from oocgbm.streaming.tile_cache import TileCache
from oocgbm.streaming.traffic import Traffic
from oocgbm_kernels import Device
from oocgbm_kernels.protocol import Marker
from oocgbm_kernels.records import Buffer, Page

# A shorter scan is over before its bar could be read.
_LEAST_SHOWN_BYTES = 1 << 30


class PageRequest(NamedTuple):
    span: int
    groups: np.ndarray
    """int32, ascending, at most the plan's `page_groups`."""


@dataclass
class _Slot:
    buffer: Buffer
    released: Marker | None = None
    """When the kernels will have finished with the page that it held last."""


@dataclass
class _Fetch:
    request: PageRequest
    addresses: np.ndarray
    slot: _Slot | None = None
    reads: list[Read] = field(default_factory=list)
    copied: Marker | None = None


class Pager:
    def __init__(self, device: Device, plan: Plan, reader: StripReader, traffic: Traffic) -> None:
        self._device = device
        self._reader = reader
        self._traffic = traffic
        self._copies = device.new_copy_queue()
        self._slots = deque(
            _Slot(host_memory.allocate(plan.page_bytes) if device.is_host else device.empty(plan.page_bytes, np.uint8))
            for _ in range(plan.ring_slots)
        )

    @contextlib.contextmanager
    def pages(self, cache: TileCache, requests: Sequence[PageRequest]) -> Iterator[Iterator[Page]]:
        """The pages of `requests`. Each stays valid for the kernels queued before the next one is taken."""
        with contextlib.ExitStack() as stack:
            bar = progress.Task("Scanning", None, "bytes")
            if self._slots and cache.store.nbytes >= _LEAST_SHOWN_BYTES:
                total = sum(_request_bytes(cache, *request) for request in requests)
                bar = stack.enter_context(progress.task("Scanning", total, "bytes"))
            yield stack.enter_context(contextlib.closing(self._stream(cache, requests, bar)))

    def _stream(self, cache: TileCache, requests: Sequence[PageRequest], bar: progress.Task) -> Generator[Page]:
        waiting, fetching = deque(requests), deque[_Fetch]()
        free = deque(self._slots)
        try:
            while waiting or fetching:
                while waiting and (free or not fetching):
                    request = waiting.popleft()
                    fetching.append(_Fetch(request, cache.offsets[request.span, request.groups]))
                    self._start(cache, fetching[-1], free)
                fetch = fetching[0]
                span, groups = fetch.request
                page = Page(self._device.put(fetch.addresses), self._device.put(groups), cache.plan.span_rows[span])
                finish(fetch.reads)
                if fetch.copied:
                    fetch.copied.synchronize()
                try:
                    yield page
                finally:
                    if fetch.slot:
                        fetch.slot.released = self._device.mark()
                        free.append(fetch.slot)
                fetching.popleft()
                if bar.total:
                    bar.advance(_request_bytes(cache, span, groups))
        finally:
            abandon(read for fetch in fetching for read in fetch.reads)
            for fetch in fetching:
                if fetch.copied:
                    fetch.copied.synchronize()

    def _start(self, cache: TileCache, fetch: _Fetch, free: deque[_Slot]) -> None:
        """Starts to fetch the strips that are not on the device, if there are any, into the next free slot."""
        plan, (span, groups) = cache.plan, fetch.request
        shelves = groups // plan.shelf_groups
        tiers = plan.shelf_tiers[span, shelves]
        absent = np.flatnonzero(tiers != Tier.DEVICE)
        if len(absent) == 0:
            return
        fetch.slot = slot = free.popleft()
        if slot.released:
            slot.released.synchronize()
        groups, shelves, tiers, sources = groups[absent], shelves[absent], tiers[absent], fetch.addresses[absent]
        sizes = strip_bytes(plan.span_rows[span], plan.shape.group_widths[groups])
        offsets = np.cumsum(sizes) - sizes
        base = self._device.address(slot.buffer)
        fetch.addresses[absent] = base + offsets
        for run in runs_of(groups, shelves):
            first, group = run.start, int(groups[run.start])
            if tiers[first] == Tier.HOST:
                source = cache.host_shelf(span, group)[sources[first] :][: sizes[run].sum()]
                self._copies.copy(base + int(offsets[first]), source)
            else:
                blocks = range(plan.span_blocks[span], plan.span_blocks[span + 1])
                fetch.reads += self._reader.start(cache.store, blocks, group, slot.buffer, offsets[run])
        if (tiers == Tier.HOST).any():
            fetch.copied = self._copies.mark()
        fetched = _request_bytes(cache, span, groups)
        self._traffic.bytes_scanned += fetched
        self._traffic.bytes_to_device += 0 if self._device.is_host else fetched


def _request_bytes(cache: TileCache, span: int, groups: np.ndarray) -> int:
    return cache.plan.span_rows[span] * int(cache.plan.shape.group_widths[groups].sum())
