"""The part of a store that stays in memory.

A scan is cyclic, so a cache that evicts would never hit. The plan fixes which shelves stay in each tier, and they
are loaded once. A cache outlives its run, so that the next run on the same Dataset starts warm.
"""

import weakref
from collections import deque
from typing import ClassVar, NamedTuple

import numpy as np

from oocgbm import progress
from oocgbm.streaming import host_memory
from oocgbm.streaming.plan import TablePlan, Tier, strip_bytes
from oocgbm.streaming.reader import Read, StripReader, abandon, finish
from oocgbm.streaming.traffic import Traffic
from oocgbm_kernels import Device
from oocgbm_kernels.records import Buffer
from oocgbm_storage import Store

_READS_IN_FLIGHT = 256


class _Shelf(NamedTuple):
    blocks: range
    groups: range
    tier: Tier


class TileCache:
    _living: "ClassVar[weakref.WeakSet[TileCache]]" = weakref.WeakSet()

    def __init__(self, store: Store, device: Device) -> None:
        self.store = store
        self.device = device
        self.in_use = False
        self._buffers: dict[_Shelf, Buffer] = {}
        self._living.add(self)

    @classmethod
    def empty_idle(cls) -> None:
        """Budgets are per process, so what earlier runs left on other Datasets must make way."""
        for cache in list(cls._living):
            if not cache.in_use:
                cache._buffers.clear()

    def held_bytes(self, tier: Tier) -> int:
        return sum(buffer.nbytes for shelf, buffer in self._buffers.items() if shelf.tier == tier)

    def adopt(self, plan: TablePlan) -> None:
        """Drops the shelves that `plan` has no place for. `load` then fetches those that are missing."""
        self.plan = plan
        groups, span_blocks = len(plan.shape.group_widths), plan.span_blocks.tolist()
        self._shelves = {
            (span, index): _Shelf(
                range(span_blocks[span], span_blocks[span + 1]),
                range(index * plan.shelf_groups, min((index + 1) * plan.shelf_groups, groups)),
                Tier(plan.shelf_tiers[span, index]),
            )
            for span, index in np.argwhere(plan.shelf_tiers != Tier.DISK).tolist()
        }
        self._buffers = {shelf: self._buffers[shelf] for shelf in self._shelves.values() if shelf in self._buffers}

    def load(self, reader: StripReader, traffic: Traffic) -> None:
        plan, widths = self.plan, self.plan.shape.group_widths
        self.offsets = np.zeros((len(plan.span_rows), len(widths)), np.int64)
        """Of each strip: its address if it is on the device, or its place in its shelf if it is on the host."""
        missing = [(span, shelf) for (span, _), shelf in self._shelves.items() if shelf not in self._buffers]
        sizes = [plan.span_rows[span] * int(widths[shelf.groups].sum()) for span, shelf in missing]
        loading: deque[tuple[_Shelf, Buffer, list[Read], int]] = deque()
        with progress.task("Loading bins", sum(sizes), "bytes") as bar:
            try:
                for (span, shelf), size in zip(missing, sizes, strict=True):
                    bounds = self._strip_bounds(span, shelf)
                    in_ram = shelf.tier == Tier.HOST or self.device.is_host
                    room = int(bounds[-1])
                    buffer = host_memory.allocate(room) if in_ram else self.device.empty(room, np.uint8)
                    reads = reader.start(self.store, shelf.blocks, shelf.groups.start, buffer, bounds[:-1])
                    loading.append((shelf, buffer, reads, size))
                    while sum(len(reads) for _, _, reads, _ in loading) > _READS_IN_FLIGHT:
                        bar.advance(self._shelve_oldest(loading, traffic))
                while loading:
                    bar.advance(self._shelve_oldest(loading, traffic))
            finally:
                abandon(read for _, _, reads, _ in loading for read in reads)
        for (span, _), shelf in self._shelves.items():
            base = self.device.address(self._buffers[shelf]) if shelf.tier == Tier.DEVICE else 0
            self.offsets[span, shelf.groups.start : shelf.groups.stop] = base + self._strip_bounds(span, shelf)[:-1]

    def host_shelf(self, span: int, group: int) -> np.ndarray:
        return self._buffers[self._shelves[span, group // self.plan.shelf_groups]]

    def _strip_bounds(self, span: int, shelf: _Shelf) -> np.ndarray:
        widths = self.plan.shape.group_widths[shelf.groups.start : shelf.groups.stop]
        return np.concatenate([[0], np.cumsum(strip_bytes(self.plan.span_rows[span], widths))])

    def _shelve_oldest(self, loading: deque[tuple[_Shelf, Buffer, list[Read], int]], traffic: Traffic) -> int:
        shelf, buffer, reads, size = loading[0]
        finish(reads)
        loading.popleft()
        if shelf.tier == Tier.HOST:
            self.device.pin(buffer)
        else:
            traffic.bytes_scanned += size
            traffic.bytes_to_device += 0 if self.device.is_host else size
        self._buffers[shelf] = buffer
        return size
