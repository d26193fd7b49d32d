"""The part of a store that stays in memory.

A scan is cyclic, so a cache that evicts would never hit. The plan fixes which shelves stay in each tier, and they
are loaded once. A cache outlives its run, so that the next run on the same Dataset starts warm.
"""

import contextlib
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future

import numpy as np

from oocgbm.runtime import progress
from oocgbm.runtime.faults import DamagedCache
from oocgbm.streaming import host_memory
from oocgbm.streaming.integrity import checksums_of
from oocgbm.streaming.plan import TablePlan, Tier, strip_bytes
from oocgbm.streaming.reader import StripReader, Strips, abandon, finish
from oocgbm.streaming.shelves import Shelf, reshelve
from oocgbm.streaming.traffic import Traffic
from oocgbm_kernels import Device
from oocgbm_kernels.records import Buffer
from oocgbm_storage import Store

_SHELVES_IN_FLIGHT = 16
_SHELVES_CHECKED_AT_ONCE = 16

_living: "weakref.WeakSet[TileCache]" = weakref.WeakSet()


class TileCache:
    def __init__(self, store: Store, device: Device) -> None:
        self.store = store
        self.device = device
        self.in_use = False
        self._buffers: dict[Shelf, Buffer] = {}
        self._moved_to_gpu = 0
        _living.add(self)

    @staticmethod
    def empty_idle() -> None:
        """Budgets are per process, so what earlier runs left on other Datasets must make way."""
        for cache in list(_living):
            if not cache.in_use:
                cache._buffers.clear()

    def held_bytes(self, tier: Tier) -> int:
        return sum(buffer.nbytes for shelf, buffer in self._buffers.items() if shelf.tier == tier)

    def adopt(self, plan: TablePlan) -> None:
        """Turns the shelves into those of `plan`, as far as they are in memory. `load` then fetches the rest."""
        self.plan, self.is_on_device = plan, bool((plan.shelf_tiers == Tier.DEVICE).all())
        groups, step = plan.shape.groups, plan.shelf_groups
        self._shelves = {
            (span, index): Shelf(
                plan.span_blocks[span],
                groups[index * step : (index + 1) * step],
                Tier(plan.shelf_tiers[span, index]),
            )
            for span, index in np.argwhere(plan.shelf_tiers != Tier.DISK).tolist()
        }
        wanted = self._shelves.values()
        if self._buffers.keys() <= set(wanted):
            return
        spare, old = {tier: self._spare_bytes(tier) for tier in (Tier.DEVICE, Tier.HOST)}, self._buffers
        self._buffers = {shelf: old.pop(shelf) for shelf in wanted if shelf in old}
        missing = [shelf for shelf in wanted if shelf not in self._buffers]
        for shelf, buffer in reshelve(self.store, self.device, old, missing, spare):
            self._buffers[shelf] = buffer
            self._moved_to_gpu += self._strips(shelf).nbytes if shelf.is_in_gpu(self.device) else 0

    def load(self, reader: StripReader, traffic: Traffic) -> None:
        missing = [shelf for shelf in self._shelves.values() if shelf not in self._buffers]
        for_gpu = [shelf for shelf in missing if shelf.is_in_gpu(self.device)]
        for_ram = [shelf for shelf in missing if not shelf.is_in_gpu(self.device)]
        traffic.count_fetch(self._moved_to_gpu, self.device)
        self._moved_to_gpu = 0
        with progress.task("Loading bins", sum(self._strips(shelf).nbytes for shelf in missing), "bytes") as bar:
            for shelves in (self._load_into_gpu(for_gpu, reader), self._load_into_ram(for_ram, reader)):
                for shelf, buffer in shelves:
                    self._buffers[shelf], size = buffer, self._strips(shelf).nbytes
                    traffic.count_fetch(size if shelf.tier == Tier.DEVICE else 0, self.device)
                    bar.advance(size)
        self.strip_starts = np.zeros((len(self.plan.spans), len(self.plan.shape.group_widths)), np.int64)
        """Each strip's location if it is on the device, or its offset in its shelf if it is in RAM beside a GPU."""
        self.word_sums = np.full(self.strip_starts.shape, -1, np.int64)
        """Of each strip in RAM, with its padding, once it has reached the GPU sound in this run."""
        for (span, index), shelf in self._shelves.items():
            starts = self._strips(shelf).bounds[:-1]
            if shelf.tier == Tier.DEVICE:
                starts = self.device.locate(self._buffers[shelf], starts)
            self.strip_starts[span, index * self.plan.shelf_groups :][: len(starts)] = starts

    def verify(self, threads: int) -> None:
        """Checksums the shelves on the device again. Raises `DamagedCache`, having dropped those that have changed.

        Shelves in RAM beside a GPU need no such check, since `Arrivals` checks each copy of them.
        """
        shelves, damage = [shelf for shelf in self._buffers if shelf.tier == Tier.DEVICE], []
        with progress.task("Checking cached bins", self.held_bytes(Tier.DEVICE), "bytes") as bar:
            for first in range(0, len(shelves), _SHELVES_CHECKED_AT_ONCE):
                some = shelves[first : first + _SHELVES_CHECKED_AT_ONCE]
                size = sum(self._buffers[shelf].nbytes for shelf in some)
                damage += self._drop_damaged(some, threads)
                bar.advance(size)
        if damage:
            raise DamagedCache(damage[0] + (f", and so have {len(damage) - 1} more" if len(damage) > 1 else ""))

    def drop_damaged(self, span: int, groups: np.ndarray) -> list[str]:
        """Checksums the shelves of these strips. Drops those that have changed, and describes them."""
        indices = np.unique(groups // self.plan.shelf_groups).tolist()
        return self._drop_damaged([self._shelves[span, index] for index in indices], 1)

    def _drop_damaged(self, shelves: Sequence[Shelf], threads: int) -> list[str]:
        strips, damage = [self._strips(shelf) for shelf in shelves], []
        extents = [
            own.extents(self._buffers[shelf], own.bounds[:-1]) for shelf, own in zip(shelves, strips, strict=True)
        ]
        for shelf, own, found in zip(shelves, strips, checksums_of(self.device, extents, threads), strict=True):
            if place := own.first_difference(found):
                memory = "GPU memory" if shelf.is_in_gpu(self.device) else "RAM"
                damage.append(f"{own.describe(*place)} has changed in {memory}")
                del self._buffers[shelf]
        return damage

    def host_shelf(self, span: int, group: int) -> np.ndarray:
        return self._buffers[self._shelves[span, group // self.plan.shelf_groups]]

    def _strips(self, shelf: Shelf) -> Strips:
        return shelf.strips(self.store)

    def _spare_bytes(self, tier: Tier) -> int:
        """What the new plan lets a tier grow by before its row state and its two or more pages are allocated."""
        plan, held = self.plan, self.held_bytes(tier)
        # Other caches may have yet to give up what this one gains.
        others = sum(cache.held_bytes(tier) for cache in list(_living) if cache is not self)
        sizes = [] if self.is_on_device else [self._strips(shelf).bounds[-1] for shelf in self._shelves.values()]
        unused = plan.array_bytes(tier, plan.shape.arrays) + 2 * int(max(sizes, default=0))
        return max(plan.bin_bytes(tier) - held - others, 0) + unused

    def _load_into_ram(self, shelves: list[Shelf], reader: StripReader) -> Iterator[tuple[Shelf, Buffer]]:
        waiting, reading = deque(shelves), deque[tuple[Shelf, np.ndarray, list[Future[None]]]]()
        try:
            while waiting or reading:
                while waiting and len(reading) < _SHELVES_IN_FLIGHT:
                    strips = self._strips(waiting[0])
                    buffer = host_memory.allocate(int(strips.bounds[-1]))
                    reading.append((waiting.popleft(), buffer, reader.start(strips, buffer)))
                shelf, buffer, reads = reading[0]
                finish(reads)
                reading.popleft()
                self.device.pin(buffer)
                yield shelf, buffer
        finally:
            abandon(read for _, _, reads in reading for read in reads)

    def _load_into_gpu(self, shelves: list[Shelf], reader: StripReader) -> Iterator[tuple[Shelf, Buffer]]:
        """A shelf may be larger than the read buffers, so it comes in pieces of one row block."""
        device, pieces = self.device, [list(self._pieces(shelf, reader.ring.slot_bytes)) for shelf in shelves]
        with contextlib.closing(reader.read_ahead(piece for parts in pieces for piece in parts)) as staged:
            for shelf, parts in zip(shelves, pieces, strict=True):
                whole = self._strips(shelf)
                bounds, row_starts = whole.bounds, whole.row_starts
                buffer = device.empty(int(bounds[-1]), np.uint8)
                for piece in parts:
                    staging, widths = next(staged), piece.widths
                    first_row = row_starts[piece.blocks.start - shelf.blocks.start]
                    places = (bounds[piece.groups - shelf.groups.start] + first_row * widths).tolist()
                    sources, sizes = piece.bounds.tolist(), (piece.row_starts[-1] * widths).tolist()
                    if len(shelf.blocks) == 1:
                        places, sizes = places[:1], sources[-1:]
                    for place, source, size in zip(places, sources, sizes, strict=False):
                        device.upload(buffer[place : place + size], staging.buffer[source : source + size])
                    staging.emptied = device.mark()
                reader.check(whole, buffer, bounds[:-1])
                yield shelf, buffer

    def _pieces(self, shelf: Shelf, most_bytes: int) -> Iterator[Strips]:
        whole = self._strips(shelf)
        step = most_bytes // int(strip_bytes(int(np.diff(whole.row_starts).max()), whole.widths).max())
        for block in shelf.blocks:
            for first in range(0, len(whole.groups), step):
                yield Strips(self.store, range(block, block + 1), whole.groups[first : first + step])
