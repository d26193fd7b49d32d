"""Brings pages of a store's bins to the kernels, in order.

While the kernels work on one page, later ones are read from disk into RAM, and the next ones are copied from there into
a ring of buffers on the GPU. Strips that are resident on the device are used where they lie. Every other strip is
checked for damage when it arrives.
"""

import contextlib
import itertools
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from oocgbm.runtime import progress
from oocgbm.streaming.arrivals import Arrivals
from oocgbm.streaming.bins import BinPage, PageRequest, Places
from oocgbm.streaming.plan import Plan, TablePlan, Tier, strip_bytes
from oocgbm.streaming.reader import Staging, StripReader
from oocgbm.streaming.strips import Strips, runs_of
from oocgbm.streaming.tile_cache import TileCache
from oocgbm.streaming.traffic import Traffic
from oocgbm_kernels import Device
from oocgbm_kernels.protocol import Marker
from oocgbm_kernels.records import Buffer


@dataclass
class _Slot:
    """One of the GPU buffers that pages are copied into, in turn."""

    buffer: Buffer
    released: Marker | None = None
    """The marker that the GPU reaches once its kernels have finished with the page that this buffer held last."""


class _Fetch:
    """The state of one page while its strips are brought from their tiers to the device."""

    def __init__(self, cache: TileCache, request: PageRequest) -> None:
        self.span, self.groups = request
        self.locations = cache.strip_starts[self.span, self.groups]
        tiers = cache.plan.shelf_tiers[self.span, self.groups // cache.plan.shelf_groups]
        self.in_ram, self.on_disk = np.flatnonzero(tiers == Tier.HOST), np.flatnonzero(tiers == Tier.DISK)
        in_store = cache.plan.shape.first_group + self.groups[self.on_disk]
        self.read = Strips(cache.store, cache.plan.span_blocks[self.span], in_store)
        absent_widths = cache.plan.shape.group_widths[self.groups[tiers != Tier.DEVICE]]
        self.absent_bytes = cache.plan.span_rows[self.span] * int(absent_widths.sum())
        self.slot: _Slot | None = None
        self.read_starts = np.empty(0, np.int64)
        """The offset in `slot.buffer` to which each strip from disk is copied."""
        self.copied: Marker | None = None
        self.from_ram: Buffer | None = None
        """The part of `slot.buffer` that the page's strips in RAM are copied to."""


def _page_sizes(plan: TablePlan, requests: Sequence[PageRequest]) -> list[int]:
    return [plan.span_rows[span] * int(plan.shape.group_widths[groups].sum()) for span, groups in requests]


class Pager:
    """Brings pages from RAM or disk to the kernels, ahead of use. A run's stores share its ring of GPU buffers."""

    def __init__(self, device: Device, plan: Plan, reader: StripReader, traffic: Traffic) -> None:
        self._device, self._reader, self._traffic = device, reader, traffic
        self._copies = device.new_copy_queue()
        self._free = deque(_Slot(device.empty(plan.gpu_ring.slot_bytes, np.uint8)) for _ in range(plan.gpu_ring.slots))

    def stream(self, cache: TileCache, requests: Sequence[PageRequest]) -> Generator[BinPage]:
        return self._in_place(cache, requests) if cache.is_on_device else self._fetched(cache, requests)

    def _in_place(self, cache: TileCache, requests: Sequence[PageRequest]) -> Generator[BinPage]:
        """Yields the pages of a store that is all on the device. It does little, as the GPU idles while it runs."""
        sizes = _page_sizes(cache.plan, requests)
        with progress.task("Scanning", sum(sizes), "bytes") as bar:
            for (span, groups), size in zip(requests, sizes, strict=True):
                yield BinPage(self._device, cache.strip_starts[span, groups], groups, cache.plan.span_rows[span])
                bar.advance(size)

    def _fetched(self, cache: TileCache, requests: Sequence[PageRequest]) -> Generator[BinPage]:
        """Yields the pages of a store that is not all on the device, fetching one ahead for each free GPU buffer."""
        waiting, further_ahead = itertools.tee(_Fetch(cache, request) for request in requests)
        fetching, arrivals = deque[_Fetch](), Arrivals(cache, self._copies, len(requests))
        sizes = _page_sizes(cache.plan, requests)
        with contextlib.ExitStack() as stack:
            bar = stack.enter_context(progress.task("Scanning", sum(sizes), "bytes"))
            reads = (fetch.read for fetch in further_ahead if len(fetch.on_disk))
            staged = stack.enter_context(contextlib.closing(self._reader.read_ahead(reads)))
            stack.callback(self._release, fetching)
            for index in range(len(requests)):
                while (self._free or not fetching) and (upcoming := next(waiting, None)):
                    fetching.append(upcoming)
                    self._start(cache, upcoming, staged)
                fetch = fetching[0]
                page = BinPage(self._device, fetch.locations, fetch.groups, cache.plan.span_rows[fetch.span])
                if fetch.copied:
                    fetch.copied.synchronize()
                    fetch.copied = None
                if fetch.from_ram is not None:
                    arrivals.note(fetch.span, fetch.groups[fetch.in_ram], fetch.from_ram)
                if len(fetch.on_disk) and fetch.slot:
                    self._reader.check(fetch.read, fetch.slot.buffer, fetch.read_starts)
                if index == len(requests) - 1:  # The caller does not come back after its last page.
                    arrivals.check()
                yield page
                self._release([fetching.popleft()])
                bar.advance(sizes[index])

    def _release(self, fetches: Sequence[_Fetch]) -> None:
        for fetch in fetches:
            if fetch.copied:
                fetch.copied.synchronize()
            if fetch.slot:
                fetch.slot.released = self._device.mark()
                self._free.append(fetch.slot)

    def _start(self, cache: TileCache, fetch: _Fetch, staged: Iterator[Staging]) -> None:
        """Starts to bring `fetch`'s strips to the device, and sets their locations. `staged` yields those from disk."""
        if not fetch.absent_bytes:
            return
        self._traffic.count_fetch(fetch.absent_bytes, self._device)
        if self._device.is_host:
            fetch.locations[fetch.on_disk] = self._device.locate(next(staged).buffer, fetch.read.bounds[:-1])
            return
        fetch.slot = self._free.popleft()
        if fetch.slot.released:
            fetch.slot.released.synchronize()
        target, filled = fetch.slot.buffer, 0
        try:
            if len(fetch.in_ram):
                filled = self._copy_from_shelves(cache, fetch, target)
                fetch.from_ram = target[:filled]
            if len(fetch.on_disk):
                staging, bounds = next(staged), fetch.read.bounds
                self._copies.copy(target, filled, staging.buffer[: bounds[-1]])
                staging.emptied = fetch.copied = self._copies.mark()
                fetch.read_starts = filled + bounds[:-1]
                fetch.locations[fetch.on_disk] = self._device.locate(target, fetch.read_starts)
        finally:
            fetch.copied = fetch.copied or self._copies.mark()

    def _copy_from_shelves(self, cache: TileCache, fetch: _Fetch, target: Buffer) -> int:
        """Starts to copy the page's strips that are in RAM to the start of `target`. Returns the bytes they take."""
        groups, sources = fetch.groups[fetch.in_ram], fetch.locations[fetch.in_ram]
        sizes = strip_bytes(cache.plan.span_rows[fetch.span], cache.plan.shape.group_widths[groups])
        offsets = np.cumsum(sizes) - sizes
        fetch.locations[fetch.in_ram] = self._device.locate(target, offsets)
        for run in runs_of(groups, groups // cache.plan.shelf_groups):
            shelf = cache.host_shelf(fetch.span, int(groups[run.start]))
            self._copies.copy(target, int(offsets[run.start]), shelf[sources[run.start] :][: sizes[run].sum()])
        return int(sizes.sum())


class StoredBins:
    """The `Bins` of a store, served from its cache where they are resident and through the pager where they are not."""

    def __init__(self, cache: TileCache, pager: Pager) -> None:
        self._cache, self._pager = cache, pager
        self.places = Places.of_store(cache.store.features, cache.plan.shape.groups)
        self.page_groups = cache.plan.page_groups

    def pages(self, requests: Sequence[PageRequest]) -> contextlib.closing[Generator[BinPage]]:
        return contextlib.closing(self._pager.stream(self._cache, requests))
