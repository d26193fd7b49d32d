"""The part of a store that stays in memory.

A scan is cyclic, so a cache that evicts would never hit. The plan fixes which shelves stay in each tier, and they
are loaded once. A cache outlives its run, so that the next run on the same Dataset starts warm.
"""

import contextlib
import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from oocgbm.runtime import progress
from oocgbm.runtime.faults import DamagedCache
from oocgbm.streaming import host_memory
from oocgbm.streaming.plan import TablePlan, Tier, strip_bytes
from oocgbm.streaming.reader import StripReader, abandon, finish
from oocgbm.streaming.strips import Strips, checksums_of
from oocgbm.streaming.traffic import Traffic
from oocgbm_kernels import Device
from oocgbm_kernels.records import Buffer
from oocgbm_storage import Store

_SHELVES_IN_FLIGHT = 16
_SHELVES_CHECKED_AT_ONCE = 16
# The driver rounds an allocation up by less than this.
_GPU_MARGIN = 4 << 20

_living: "weakref.WeakSet[TileCache]" = weakref.WeakSet()


class Shelf(NamedTuple):
    """A run of a store's groups in consecutive blocks, which is kept in one buffer in one tier."""

    blocks: range
    groups: range
    tier: Tier

    def strips(self, store: Store) -> Strips:
        return Strips(store, self.blocks, np.arange(self.groups.start, self.groups.stop))

    def is_in_gpu(self, device: Device) -> bool:
        return self.tier == Tier.DEVICE and not device.is_host


class TileCache:
    """The shelves of one store that are in memory, on one device and in the RAM beside it."""

    def __init__(self, store: Store, device: Device) -> None:
        self.store = store
        self.device = device
        self.in_use = False
        self._buffers: dict[Shelf, Buffer] = {}
        self._moved_to_gpu = 0
        _living.add(self)

    @staticmethod
    def empty_idle() -> None:
        """Frees every cache that no run is using. Budgets are per process, so other Datasets' caches must make way."""
        for cache in list(_living):
            if not cache.in_use:
                cache._buffers.clear()  # noqa: SLF001 (another instance of this class)

    def held_bytes(self, tier: Tier) -> int:
        return sum(buffer.nbytes for shelf, buffer in self._buffers.items() if shelf.tier == tier)

    def adopt(self, plan: TablePlan) -> None:
        """Switches to the shelves of `plan`, copying bins from the old shelves where it can. `load` reads the rest."""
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
        for shelf, buffer in _reshelve(self.store, self.device, old, missing, spare):
            self._buffers[shelf] = buffer
            self._moved_to_gpu += self._strips(shelf).nbytes if shelf.is_in_gpu(self.device) else 0

    def load(self, reader: StripReader, traffic: Traffic) -> None:
        """Reads the plan's shelves that are not yet in memory, and records where every resident strip lies."""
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
        """Where each [span, group] strip starts: a `Device.locate` value on the device, or an offset in a RAM shelf."""
        self.word_sums = np.full(self.strip_starts.shape, -1, np.int64)
        """The word sum of each [span, group] strip in RAM, padding included, or -1 until it reaches the GPU intact."""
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
        """Checksums the shelves that hold `groups` of `span`. Drops each damaged one, and returns a message for it."""
        indices = np.unique(groups // self.plan.shelf_groups).tolist()
        return self._drop_damaged([self._shelves[span, index] for index in indices], 1)

    def _drop_damaged(self, shelves: Sequence[Shelf], threads: int) -> list[str]:
        buffers, damage = [(self._strips(shelf), self._buffers[shelf]) for shelf in shelves], []
        checksums = checksums_of(self.device, buffers, threads)
        for shelf, (strips, _), found in zip(shelves, buffers, checksums, strict=True):
            if place := strips.first_difference(found):
                memory = "GPU memory" if shelf.is_in_gpu(self.device) else "RAM"
                damage.append(f"{strips.describe(*place)} has changed in {memory}")
                del self._buffers[shelf]
        return damage

    def host_shelf(self, span: int, group: int) -> np.ndarray:
        return self._buffers[self._shelves[span, group // self.plan.shelf_groups]]

    def _strips(self, shelf: Shelf) -> Strips:
        return shelf.strips(self.store)

    def _spare_bytes(self, tier: Tier) -> int:
        """Returns the bytes by which `tier` may grow during `adopt`, which borrows the room of buffers made later."""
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
        """Yields each shelf with its new GPU buffer. It is read a block at a time, as it may exceed a read buffer."""
        device, reads = self.device, [list(self._cut_into_reads(shelf, reader.ring.slot_bytes)) for shelf in shelves]
        with contextlib.closing(reader.read_ahead(read for shelf_reads in reads for read in shelf_reads)) as staged:
            for shelf, shelf_reads in zip(shelves, reads, strict=True):
                whole = self._strips(shelf)
                bounds, row_starts = whole.bounds, whole.row_starts
                buffer = device.empty(int(bounds[-1]), np.uint8)
                for read in shelf_reads:
                    staging, widths = next(staged), read.widths
                    first_row = row_starts[read.blocks.start - shelf.blocks.start]
                    places = (bounds[read.groups - shelf.groups.start] + first_row * widths).tolist()
                    sources, sizes = read.bounds.tolist(), (read.row_starts[-1] * widths).tolist()
                    if len(shelf.blocks) == 1:
                        places, sizes = places[:1], sources[-1:]
                    for place, source, size in zip(places, sources, sizes, strict=False):
                        device.upload(buffer[place : place + size], staging.buffer[source : source + size])
                    staging.emptied = device.mark()
                reader.check(whole, buffer, bounds[:-1])
                yield shelf, buffer

    def _cut_into_reads(self, shelf: Shelf, most_bytes: int) -> Iterator[Strips]:
        whole = self._strips(shelf)
        step = most_bytes // int(strip_bytes(int(np.diff(whole.row_starts).max()), whole.widths).max())
        for block in shelf.blocks:
            for first in range(0, len(whole.groups), step):
                yield Strips(self.store, range(block, block + 1), whole.groups[first : first + step])


def _reshelve(
    store: Store, device: Device, old: dict[Shelf, Buffer], wanted: Sequence[Shelf], spare: Mapping[Tier, int]
) -> Iterator[tuple[Shelf, Buffer]]:
    """Yields each `wanted` shelf that can be built from the buffers in `old`, with its new buffer. It empties `old`.

    A run with other parameters has other working buffers, and so its shelves have other shapes or tiers. No tier grows
    by more than its `spare` bytes at any moment. A shelf for which that leaves no room is skipped.
    """
    room, shelves = dict(spare), list(old)
    sources = _sources(shelves, wanted)
    last_use = {source: shelf for shelf, overlapping in sources.items() for source in overlapping}
    for source in old.keys() - last_use.keys():
        room[source.tier] += old.pop(source).nbytes
    for shelf, overlapping in sources.items():
        progress.beat()
        size = int(shelf.strips(store).bounds[-1])
        if size <= room[shelf.tier] and not (shelf.is_in_gpu(device) and size + _GPU_MARGIN > device.free_bytes()):
            room[shelf.tier] -= size
            yield shelf, _assemble(store, device, shelf, {source: old[source] for source in overlapping})
        for source in overlapping:
            if last_use[source] == shelf:
                room[source.tier] += old.pop(source).nbytes


def _sources(old: Sequence[Shelf], wanted: Sequence[Shelf]) -> dict[Shelf, list[Shelf]]:
    """Maps each `wanted` shelf to the `old` shelves that overlap it. One that they do not fully cover is left out."""
    if not old:
        return {}
    starts = np.array([(shelf.blocks.start, shelf.groups.start) for shelf in old])
    stops = np.array([(shelf.blocks.stop, shelf.groups.stop) for shelf in old])
    sources = {}
    for shelf in wanted:
        blocks, groups, _ = shelf
        sides = np.minimum(stops, (blocks.stop, groups.stop)) - np.maximum(starts, (blocks.start, groups.start))
        areas = np.maximum(sides, 0).prod(axis=1)
        if areas.sum() == len(blocks) * len(groups):
            sources[shelf] = [old[index] for index in np.flatnonzero(areas).tolist()]
    return sources


def _assemble(store: Store, device: Device, shelf: Shelf, sources: Mapping[Shelf, Buffer]) -> Buffer:
    size, to_gpu = int(shelf.strips(store).bounds[-1]), shelf.is_in_gpu(device)
    target = device.empty(size, np.uint8) if to_gpu else host_memory.allocate_pinned(device, size)
    try:
        for source, buffer in sources.items():
            for place, origin, count in _shared_bytes(store, shelf, source):
                into, part = target[place : place + count], buffer[origin : origin + count]
                if to_gpu == source.is_in_gpu(device):
                    into[...] = part
                else:
                    (device.upload if to_gpu else device.download)(into, part)
    finally:
        device.synchronize()  # The copies must end before either side can be dropped.
    return target


def _shared_bytes(store: Store, *pair: Shelf) -> list[list[int]]:
    """Returns [offset in the first, offset in the second, size] for each run of bytes that both shelves hold."""
    blocks, groups = (
        range(max(side.start for side in sides), min(side.stop for side in sides))
        for sides in zip(*(shelf[:2] for shelf in pair), strict=True)
    )
    shared = Shelf(blocks, groups, Tier.HOST).strips(store)
    starts = []
    for shelf in pair:
        strips = shelf.strips(store)
        first_row = strips.row_starts[blocks.start - shelf.blocks.start]
        starts.append(strips.bounds[shared.groups - shelf.groups.start] + first_row * shared.widths)
    if pair[0].blocks == pair[1].blocks:
        return [[int(starts[0][0]), int(starts[1][0]), int(shared.bounds[-1])]]
    return np.column_stack([*starts, shared.row_starts[-1] * shared.widths]).tolist()
