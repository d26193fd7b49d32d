"""The part of a store that stays in memory: packed pages on the device, and chunks there or in the RAM beside it.

A scan is cyclic, so a cache that evicts would never hit. The plan fixes how much stays in each tier, and that is loaded
once. A cache outlives its run, so that the next run on the same Dataset starts warm.
"""

import contextlib
import functools
import weakref
from collections import deque
from collections.abc import Generator, Iterator

import numpy as np

from oocgbm.runtime import progress
from oocgbm.runtime.faults import DamagedCache
from oocgbm.streaming.bins import Bins, PageRequest
from oocgbm.streaming.chunk_shelves import ChunkShelf, ChunkShelves
from oocgbm.streaming.chunks import Chunks, chunks_by_block, cut_by_size
from oocgbm.streaming.loads import Load
from oocgbm.streaming.page_shelves import PageShelves
from oocgbm.streaming.pager import Pager
from oocgbm.streaming.plan import TablePlan, Tier, allocated_bytes
from oocgbm.streaming.reader import Read, abandon
from oocgbm.streaming.traffic import Traffic
from oocgbm_kernels import Device, host_memory
from oocgbm_storage import Store

_SHELVES_IN_FLIGHT = 16
# A tier has about this many shelves of chunks or more, so that it can be filled closely and spread over a scan.
_LEAST_SHELVES, _MOST_SHELF_BYTES = 32, 64 << 20
_MEMORY_TIERS = (Tier.DEVICE, Tier.HOST)

_living: "weakref.WeakSet[TileCache]" = weakref.WeakSet()


class TileCache:
    """The bins of one store that are in memory, on one device and in the RAM beside it."""

    def __init__(self, store: Store, device: Device) -> None:
        self.store = store
        self.device = device
        self.in_use = False
        self.pages, self.chunks = PageShelves(store, device), ChunkShelves(device)
        _living.add(self)

    @staticmethod
    def empty_idle() -> None:
        """Frees every cache that no run is using. Budgets are per process, so other Datasets' caches must make way."""
        for cache in list(_living):
            if not cache.in_use:
                cache.pages.clear()
                cache.chunks.replace([])

    @staticmethod
    def bytes_on(device: Device) -> int:
        """Returns how much of the device's memory all the caches hold."""
        return sum(cache.held_bytes(Tier.DEVICE) for cache in list(_living) if cache.device is device)

    def read_from(self, store: Store) -> None:
        """Switches to another `Store` with the same fingerprint, which may have another path or other credentials."""
        self.store = self.pages.store = store

    def held_bytes(self, tier: Tier) -> int:
        pages = self.pages.buffers.values() if tier == Tier.DEVICE else ()
        return sum(page.nbytes for page in pages) + sum(own.buffer.nbytes for own in self.chunks if own.tier == tier)

    def adopt(self, plan: TablePlan) -> None:
        """Switches to `plan`, keeping the bins in memory that it wants. `load` reads the rest.

        A run with other parameters has other working buffers, and so its shelves have other shapes and sizes.
        """
        self.plan = plan
        # Other caches may have yet to give up what this one gains.
        others = sum(cache.held_bytes(Tier.DEVICE) for cache in list(_living) if cache is not self)
        growth = max(plan.bin_bytes(Tier.DEVICE) - self.held_bytes(Tier.DEVICE) - others, 0)
        self.pages.adopt(plan, growth + plan.spare_bytes)

        self._room, self._kept = dict(plan.chunk_room), set()
        for shelf in self.chunks:
            size = self._size_in(shelf.tier, shelf.buffer.nbytes)
            if size <= self._room[shelf.tier] and self._is_wanted(shelf):
                self._room[shelf.tier] -= size
                self._kept.add(shelf)
        # The other chunks stay for now if there is room, so that missing pages can be packed from them.
        unwanted = sum(own.buffer.nbytes for own in self.chunks if own.tier == Tier.DEVICE and own not in self._kept)
        if unwanted > plan.spare_bytes:
            self.chunks.replace(shelf for shelf in self.chunks if shelf in self._kept or shelf.tier == Tier.HOST)

    def load(self, bins: Bins, pager: Pager, traffic: Traffic) -> None:
        """Loads what the plan wants in memory and is not there yet. `bins` serves this store through `pager`."""
        kept, self._kept = self._kept, set()
        wanted = list(self._choose_chunks(kept))
        pages = sum(self.pages.size_of(shelf) for _, shelf in self.pages.missing())
        with progress.task("Loading bins", pages + sum(chunks.nbytes for chunks, _ in wanted), "bytes") as bar:
            # Pages are packed after the chunks that mirror them are loaded, or before those they replace are dropped.
            steps = [self._pack_pages(bins), self._load_chunks(kept, wanted, pager, traffic)]
            for step in steps[::-1] if self.plan.mirrors_pages else steps:
                with contextlib.closing(step):
                    for size in step:
                        bar.advance(size)

    def verify(self) -> None:
        """Checksums the bins on the device again. Raises `DamagedCache`, having dropped those that have changed.

        Chunks in RAM beside a GPU need no such check, since the pager checks each copy of them.
        """
        damage: list[str] = []
        with progress.task("Checking cached bins", self.held_bytes(Tier.DEVICE), "bytes") as bar:
            for page_shelf in list(self.pages.buffers):
                damage += filter(None, [self.pages.drop_if_damaged(page_shelf)])
                bar.advance(self.pages.size_of(page_shelf))
            for shelf in [shelf for shelf in self.chunks if shelf.tier == Tier.DEVICE]:
                damage += self.chunks.drop_damaged([shelf])
                bar.advance(shelf.buffer.nbytes)
        if damage:
            raise DamagedCache(damage[0] + (f", and so have {len(damage) - 1} more" if len(damage) > 1 else ""))

    def _size_in(self, tier: Tier, size: int) -> int:
        return int(allocated_bytes(size)) if tier == Tier.DEVICE and not self.device.is_host else size

    def _unpacked_features(self, span: int) -> np.ndarray:
        """Returns the dense features of a span that the plan does not keep only as pages."""
        places, has_pages = self.plan.shape.places, self.plan.has_pages[span] & (not self.plan.mirrors_pages)
        return places.features[~has_pages[places.groups_of(places.features) // self.plan.shelf_groups]]

    def _wanted_chunks(self) -> Iterator[Iterator[Chunks]]:
        """Yields the chunks that are not kept as pages, a block at a time: the sparse ones, then the dense."""
        plan, places = self.plan, self.plan.shape.places
        if len(places.sparse):
            yield chunks_by_block(self.store, np.flatnonzero(plan.shape.live_blocks).tolist(), places.sparse)
        yield (
            chunks
            for span in np.flatnonzero(~plan.has_pages.all(axis=1) | plan.mirrors_pages).tolist()
            for chunks in chunks_by_block(self.store, plan.span_blocks[span], self._unpacked_features(span))
        )

    def _is_wanted(self, shelf: ChunkShelf) -> bool:
        """Returns whether the plan has a use for at least half of the chunks in `shelf`'s first block."""
        block, numbers, _ = next(shelf.chunks.by_block())
        spans = [span for span, blocks in enumerate(self.plan.span_blocks) if block in blocks]
        if not spans:
            return False
        features = np.concatenate([self._unpacked_features(spans[0]), self.plan.shape.places.sparse])
        return np.isin(numbers, self.store.find_chunks(block, features).chunks).mean() >= 0.5

    def _choose_chunks(self, kept: set[ChunkShelf]) -> Iterator[tuple[Chunks, Tier]]:
        """Yields the chunks and the tier of each new shelf. Tiers alternate, so that all have work during a scan."""
        room, planned = self._room, self.plan.chunk_bytes
        if not any(room.values()):
            return
        present = ChunkShelves(self.device)
        present.replace(kept)
        least_room = min(size for size in self.plan.chunk_room.values() if size)
        shelf_bytes = min(1 << (least_room // _LEAST_SHELVES).bit_length(), _MOST_SHELF_BYTES)
        missing = {tier: planned[tier] - sum(own.buffer.nbytes for own in kept if own.tier == tier) for tier in Tier}
        due = dict.fromkeys(_MEMORY_TIERS, 0.0)
        for blocks in self._wanted_chunks():
            absent = (chunks.take(present.find(chunks)[0] == Tier.DISK) for chunks in blocks)
            for chunks in _joined(absent, shelf_bytes):
                for tier in _MEMORY_TIERS:
                    slower = sum(max(missing[other], 0) for other in Tier if other > tier)
                    due[tier] += chunks.nbytes * (
                        max(missing[tier], 0) / (max(missing[tier], 0) + slower) if slower else 1
                    )
                    size = self._size_in(tier, chunks.nbytes)
                    if size <= room[tier] and 2 * due[tier] >= chunks.nbytes:
                        room[tier], due[tier] = room[tier] - size, due[tier] - chunks.nbytes
                        yield chunks, tier
                        break

    def _pack_pages(self, bins: Bins) -> Generator[int]:
        """Packs the missing shelves of pages, and yields the size of each."""
        missing, requests = self.pages.missing(), []
        buffers = {shelf: self.device.empty(self.pages.size_of(shelf), np.uint8) for _, shelf in missing}
        for span, shelf in missing:
            groups = np.array(shelf.groups, np.int32)
            requests.append(
                PageRequest(span, groups, into=functools.partial(self.pages.page, shelf, buffers[shelf], groups))
            )
        with bins.pages(requests) as pages:
            for (_, shelf), _ in zip(missing, pages, strict=True):
                yield self.pages.size_of(shelf)
        for shelf, buffer in buffers.items():
            progress.beat()
            self.pages.add(shelf, buffer)
        self.pages.locate_all()

    def _load_chunks(
        self, kept: set[ChunkShelf], wanted: list[tuple[Chunks, Tier]], pager: Pager, traffic: Traffic
    ) -> Generator[int]:
        """Drops the shelves of chunks that are not `kept`. Loads the `wanted` ones, and yields the size of each."""
        self.chunks.replace(shelves := [shelf for shelf in self.chunks if shelf in kept])
        in_gpu = [chunks for chunks, tier in wanted if tier == Tier.DEVICE and not self.device.is_host]
        in_ram = [(chunks, tier) for chunks, tier in wanted if tier == Tier.HOST or self.device.is_host]
        for loading in (self._load_into_gpu(in_gpu, pager), self._load_into_ram(in_ram, pager, traffic)):
            with contextlib.closing(loading):
                for shelf in loading:
                    shelves.append(shelf)
                    yield shelf.buffer.nbytes
        self.chunks.replace(shelves)

    def _load_into_ram(
        self, wanted: list[tuple[Chunks, Tier]], pager: Pager, traffic: Traffic
    ) -> Generator[ChunkShelf]:
        waiting, reading = deque(wanted), deque[tuple[ChunkShelf, list[Read]]]()
        try:
            while waiting or reading:
                while waiting and len(reading) < _SHELVES_IN_FLIGHT:
                    chunks, tier = waiting.popleft()
                    reading.append((ChunkShelf(chunks, tier, host_memory.allocate(chunks.nbytes)), []))
                    pager.reader.start(self.store, pager.reader.jobs(chunks), reading[-1][0].buffer, reading[-1][1])
                pager.reader.finish(reading[0][1])
                shelf, _ = reading.popleft()
                self.device.pin(shelf.buffer)
                traffic.count_fetch(shelf.buffer.nbytes if shelf.tier == Tier.DEVICE else 0, self.device)
                yield shelf
        finally:
            abandon(read for _, reads in reading for read in reads)

    def _load_into_gpu(self, wanted: list[Chunks], pager: Pager) -> Generator[ChunkShelf]:
        cuts = [list(cut_by_size(chunks.sizes, pager.load_bytes, pager.load_chunks)) for chunks in wanted]
        loads = (Load(chunks.take(run), self.chunks) for chunks, runs in zip(wanted, cuts, strict=True) for run in runs)
        with pager.fetching(loads) as arrived:
            for chunks, runs in zip(wanted, cuts, strict=True):
                buffer, filled = self.device.empty(chunks.nbytes, np.uint8), 0
                for _, (load, source, *_) in zip(runs, arrived, strict=False):
                    buffer[filled : filled + load.absent_bytes] = source[: load.absent_bytes]
                    filled += load.absent_bytes
                yield ChunkShelf(chunks, Tier.DEVICE, buffer)


def _joined(lists: Iterator[Chunks], most_bytes: int) -> Iterator[Chunks]:
    """Yields the chunks of `lists` again, cut into lists of nearly `most_bytes`."""
    rest = None
    for chunks in lists:
        rest = chunks if rest is None else rest.followed_by(chunks)
        if runs := list(cut_by_size(rest.sizes, most_bytes, len(rest.sizes))):
            yield from map(rest.take, runs[:-1])
            rest = rest.take(runs[-1])
    if rest is not None and len(rest.ids):
        yield rest
