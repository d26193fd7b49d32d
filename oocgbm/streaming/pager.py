"""Brings chunks of a store to the device, in order.

While the kernels work on one *load* of chunks, later ones are read from disk into RAM, and the next ones are copied
from there into a ring of buffers on the GPU. Chunks that are resident on the device are used where they lie. Every
other chunk is compared with the store's checksum when it arrives.
"""

import contextlib
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from oocgbm.runtime.faults import Mismatch
from oocgbm.streaming.chunk_shelves import ChunkShelves
from oocgbm.streaming.chunks import Chunks, runs_where
from oocgbm.streaming.plan import Plan, Tier, chunks_in_load
from oocgbm.streaming.reader import ChunkReader, Read, Staging, abandon
from oocgbm.streaming.traffic import Traffic
from oocgbm_kernels import Device
from oocgbm_kernels.protocol import Marker
from oocgbm_kernels.records import Buffer

# Starting a copy to the GPU takes as long as copying this much. Smaller runs of chunks in RAM are gathered first.
_LEAST_COPY_BYTES, _FEW_COPIES = 1 << 18, 8
# Planning a load takes a while, so the queue of reads is filled a few at a time, while the first ones move.
_LOADS_STARTED_AT_ONCE = 3
_CHECKS_AT_ONCE = 1024


@dataclass
class _Slot:
    """One of the GPU buffers that loads are copied into, in turn."""

    buffer: Buffer
    released: Marker | None = None
    """The marker that the GPU reaches once its kernels have finished with the load that this buffer held last."""


class Load:
    """Chunks that are on the device together. Those not resident there must fit one buffer of the ring."""

    def __init__(self, chunks: Chunks, shelves: ChunkShelves) -> None:
        self.chunks, self.shelves = chunks, shelves
        tiers, self.shelf_numbers, self.locations = shelves.find(chunks)
        """Where each chunk lies on the device, once the load has arrived. Until then, one in RAM has its address."""
        self.on_disk, self.in_ram = np.flatnonzero(tiers == Tier.DISK), np.flatnonzero(tiers == Tier.HOST)
        self.absent_bytes = int(chunks.sizes[tiers != Tier.DEVICE].sum())
        self.buffer: Buffer = None
        """The chunks that were not resident, back to back: those from disk, and then those from RAM."""


class _Fetch:
    """The state of one load while its chunks are brought from their tiers to the device."""

    def __init__(self, load: Load) -> None:
        self.load, self.from_disk, self.from_ram = load, load.chunks.take(load.on_disk), load.chunks.take(load.in_ram)
        self.addresses, numbers = load.locations[load.in_ram], load.shelf_numbers[load.in_ram]
        adjoins = (self.addresses[1:] == (self.addresses + self.from_ram.sizes)[:-1]) & (numbers[1:] == numbers[:-1])
        self.gathers = np.count_nonzero(~adjoins) > max(self.from_ram.nbytes // _LEAST_COPY_BYTES, _FEW_COPIES)
        self.copies = [] if self.gathers else runs_where(adjoins, len(numbers))
        """The runs of `from_ram` that go straight from their shelves to the GPU."""
        self.staged_bytes = load.absent_bytes if self.gathers else self.from_disk.nbytes
        self.staging: Staging | None = None
        self.reads: list[Read] = []
        self.slot: _Slot | None = None
        self.copied: Marker | None = None


class Pager:
    """Brings chunks from RAM or disk to the kernels, ahead of use. A run's stores share its ring of GPU buffers."""

    def __init__(self, device: Device, plan: Plan, reader: ChunkReader, traffic: Traffic) -> None:
        self.device, self.reader, self._traffic = device, reader, traffic
        self.load_bytes, self.load_chunks = plan.read_ring.slot_bytes, chunks_in_load(plan.read_ring.slot_bytes)
        self._copies = device.new_copy_queue()
        self._free = deque(_Slot(device.empty(plan.gpu_ring.slot_bytes, np.uint8)) for _ in range(plan.gpu_ring.slots))
        self._sums = device.zeros(_CHECKS_AT_ONCE, np.int64)
        self._unchecked: list[tuple[ChunkShelves, list[int], int]] = []
        """For each recent load from RAM: its shelves, their numbers, and the right word sum of its checksums."""

    @contextlib.contextmanager
    def fetching(self, loads: Iterable[Load]) -> Iterator[Iterator[Load]]:
        """Gives each of `loads` once it has arrived. It is valid until the next is taken."""
        try:
            with contextlib.closing(self._fetch(map(_Fetch, loads))) as arrived:
                yield arrived
        except Mismatch:
            self._check_copies_from_ram()  # Damage found there may be the cause, and must not stay in the cache.
            raise
        self._check_copies_from_ram()

    def _fetch(self, waiting: Iterator[_Fetch]) -> Generator[Load]:
        reading, copying, upcoming = deque[_Fetch](), deque[_Fetch](), next(waiting, None)
        try:
            while upcoming or reading or copying:
                for _ in range(_LOADS_STARTED_AT_ONCE):
                    if not upcoming or len(reading) > self.reader.ring.slots:
                        break
                    if upcoming.staged_bytes:
                        upcoming.staging = self.reader.borrow(must_wait=not (reading or copying))
                        if not upcoming.staging:
                            break
                    reading.append(upcoming)
                    self._start_reading(upcoming)
                    upcoming = next(waiting, None)
                while reading and (not copying or (self._free and all(read.done() for read in reading[0].reads))):
                    copying.append(reading.popleft())
                    self._start_copying(copying[-1])
                self._await(copying[0])
                yield copying[0].load
                self._release(copying.popleft())
        finally:
            abandon(read for fetch in (*reading, *copying) for read in fetch.reads)
            for fetch in (*reading, *copying):
                self._release(fetch)

    def _start_reading(self, fetch: _Fetch) -> None:
        if not fetch.staging:
            return
        target = fetch.staging.buffer
        self.reader.start(fetch.from_disk, target, fetch.reads, check=self.device.is_host)
        if fetch.gathers:
            after_disk = target[fetch.from_disk.nbytes :]
            self.reader.start_gathering(fetch.addresses, fetch.from_ram.sizes, after_disk, fetch.reads)

    def _start_copying(self, fetch: _Fetch) -> None:
        """Waits for the reads of `fetch`, starts to copy its chunks to the device, and sets their locations."""
        load, staging = fetch.load, fetch.staging
        if not load.absent_bytes:
            return
        self.reader.finish(fetch.reads)
        self._traffic.count_fetch(load.absent_bytes, self.device)
        if self.device.is_host and staging:
            load.buffer = staging.buffer
        else:
            load.buffer = self._copy_to_gpu(fetch)
        load.locations[load.on_disk] = self.device.locate(load.buffer, fetch.from_disk.offsets)
        load.locations[load.in_ram] = self.device.locate(load.buffer, fetch.from_disk.nbytes + fetch.from_ram.offsets)

    def _copy_to_gpu(self, fetch: _Fetch) -> Buffer:
        slot = fetch.slot = self._free.popleft()
        if slot.released:
            slot.released.synchronize()
        load, sizes, filled = fetch.load, fetch.from_ram.sizes, fetch.staged_bytes
        try:
            if fetch.staging:
                self._copies.copy(slot.buffer, 0, fetch.staging.buffer[:filled])
            for run in fetch.copies:
                number, size = load.shelf_numbers[load.in_ram[run.start]], int(sizes[run].sum())
                self._copies.copy(slot.buffer, filled, load.shelves.in_ram(number, fetch.addresses[run.start], size))
                filled += size
        finally:
            fetch.copied = self._copies.mark()
            if fetch.staging:
                fetch.staging.emptied = fetch.copied
                self.reader.give_back(fetch.staging)
                fetch.staging = None
        return slot.buffer

    def _await(self, fetch: _Fetch) -> None:
        """Waits until the chunks of `fetch` are on the GPU, and checks them."""
        if not fetch.copied:
            return
        fetch.copied.synchronize()
        if len(fetch.load.in_ram):
            self._note_copy_from_ram(fetch)
        if len(fetch.load.on_disk):
            self._check_copy_from_disk(fetch.from_disk, fetch.load.buffer)

    def _check_copy_from_disk(self, chunks: Chunks, buffer: Buffer) -> None:
        found = self.device.kernels.checksum_ranges(buffer, chunks.offsets, chunks.sizes)
        for index in np.flatnonzero(chunks.checksums() != self.device.get(found))[:1].tolist():
            # If the file itself is damaged, reading it again with a check raises an error that names it.
            ((block, numbers, _),) = chunks.take(slice(index, index + 1)).by_block()
            chunks.store.read_chunks(block, numbers, np.empty(chunks.sizes[index], np.uint8))
            raise Mismatch(f"{chunks.describe(index)} is sound on disk, but reached the GPU damaged")

    def _note_copy_from_ram(self, fetch: _Fetch) -> None:
        """Adds up the checksums of the chunks that came from RAM. Waiting for them would slow a scan by a quarter."""
        load, chunks, kernels = fetch.load, fetch.from_ram, self.device.kernels
        found = kernels.checksum_ranges(load.buffer, fetch.from_disk.nbytes + chunks.offsets, chunks.sizes)
        kernels.add_word_sums(found.view(np.uint32).reshape(1, -1), 1, None, self._sums[len(self._unchecked) :][:1])
        numbers, expected = set(load.shelf_numbers[load.in_ram].tolist()), chunks.checksums().view(np.uint32).sum()
        self._unchecked.append((load.shelves, sorted(numbers), int(expected)))
        if len(self._unchecked) == _CHECKS_AT_ONCE:
            self._check_copies_from_ram()

    def _check_copies_from_ram(self) -> None:
        if not self._unchecked:
            return
        unchecked, self._unchecked = self._unchecked, []
        sums = self.device.get(self._sums).tolist()
        self.device.clear(self._sums)
        for (shelves, numbers, expected), found in zip(unchecked, sums, strict=False):
            if found != expected:
                self._copies.mark().synchronize()  # Later loads may be coming from a shelf that is about to be dropped.
                raise Mismatch(shelves.diagnose(numbers))

    def _release(self, fetch: _Fetch) -> None:
        if fetch.copied:
            fetch.copied.synchronize()
        if fetch.staging:
            self.reader.give_back(fetch.staging)
        if fetch.slot:
            fetch.slot.released = self.device.mark()
            self._free.append(fetch.slot)
