"""Brings chunks of a store to the device, in order.

While the kernels work on one *load* of chunks, later ones are read from disk into RAM, and the next ones are copied
from there into a ring of buffers on the GPU. Chunks that are resident on the device are used where they lie. Every
other chunk is compared with the store's checksum when it arrives.
"""

import contextlib
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from oocgbm.runtime.faults import Mismatch
from oocgbm.streaming.chunk_shelves import ChunkShelves
from oocgbm.streaming.loads import Arrival, Load
from oocgbm.streaming.plan import LOAD_TABLE_BYTES, Plan, chunks_in_load
from oocgbm.streaming.reader import ChunkReader, Read, Staging, abandon
from oocgbm.streaming.traffic import Traffic
from oocgbm_kernels import Device, host_memory
from oocgbm_kernels.protocol import Marker
from oocgbm_kernels.records import Buffer

# Planning a load takes a while, so the queue of reads is filled a few at a time, while the first ones move.
_LOADS_STARTED_AT_ONCE = 3
_CHECKS_AT_ONCE = 256
_START = np.zeros(1, np.int64)


class _Slot:
    """One of the GPU buffers that loads are copied into, in turn.

    A load's tables are copied with it, from pinned RAM. A separate upload would wait behind the next loads' copies.
    """

    def __init__(self, device: Device, size: int, table_bytes: int) -> None:
        self.buffer, self.tables = device.empty(size, np.uint8), device.empty(table_bytes, np.uint8)
        self.host_tables = host_memory.allocate_pinned(device, table_bytes, is_staging=True)
        self.location = int(device.locate(self.buffer, _START)[0])
        self.released: Marker | None = None
        """The marker that the GPU reaches once its kernels have finished with the load that this slot held last."""


@dataclass
class _Fetch:
    """The state of one load while its chunks are brought from their tiers to the device."""

    load: Load
    staging: Staging | None = None
    reads: list[Read] = field(default_factory=list)
    slot: _Slot | None = None
    copied: Marker | None = None
    arrival: Arrival | None = None
    extents: Buffer = None


class Pager:
    """Brings chunks from RAM or disk to the kernels, ahead of use. A run's stores share its ring of GPU buffers."""

    def __init__(self, device: Device, plan: Plan, reader: ChunkReader, traffic: Traffic) -> None:
        self.device, self.reader, self._traffic = device, reader, traffic
        self.load_bytes, self.load_chunks = plan.read_ring.slot_bytes, chunks_in_load(plan.read_ring.slot_bytes)
        self._room_to_remember = np.array([plan.remembered_bytes, plan.remembered_table_bytes])
        self._copies, (slots, slot_bytes) = device.new_copy_queue(), plan.gpu_ring
        self._free = deque(_Slot(device, slot_bytes, LOAD_TABLE_BYTES * self.load_chunks) for _ in range(slots))
        self._sums = device.zeros((_CHECKS_AT_ONCE, 1), np.uint64)
        self._unchecked: list[tuple[ChunkShelves, list[int], int]] = []
        """For each recent load from RAM: its shelves, their numbers, and the right value of its line of `_sums`."""

    def may_remember(self, host_bytes: int, device_bytes: int) -> bool:
        """Takes room for keeping a page's loads and tables from one scan to the next. Returns whether there was any."""
        if fits := bool((self._room_to_remember >= (host_bytes, device_bytes)).all()):
            self._room_to_remember -= (host_bytes, device_bytes)
        return fits

    @contextlib.contextmanager
    def fetching(self, loads: Iterable[Load]) -> Iterator[Iterator[Arrival]]:
        """Gives each of `loads` once it has arrived."""
        try:
            with contextlib.closing(self._fetch(map(_Fetch, loads))) as arrivals:
                yield arrivals
        except Mismatch:
            self._check_copies_from_ram()  # Damage found there may be the cause, and must not stay in the cache.
            raise
        self._check_copies_from_ram()

    def _fetch(self, waiting: Iterator[_Fetch]) -> Generator[Arrival]:
        reading, copying, upcoming = deque[_Fetch](), deque[_Fetch](), next(waiting, None)
        try:
            while upcoming or reading or copying:
                for _ in range(_LOADS_STARTED_AT_ONCE):
                    if not upcoming or len(reading) > self.reader.ring.slots:
                        break
                    if upcoming.load.staged_bytes:
                        upcoming.staging = self.reader.borrow(must_wait=not (reading or copying))
                        if not upcoming.staging:
                            break
                    reading.append(upcoming)
                    self._start_reading(upcoming)
                    upcoming = next(waiting, None)
                while reading and (not copying or (self._free and all(read.done() for read in reading[0].reads))):
                    copying.append(reading.popleft())
                    self._start_copying(copying[-1])
                yield self._await(copying[0])
                self._release(copying.popleft())
        finally:
            abandon(read for fetch in (*reading, *copying) for read in fetch.reads)
            for fetch in (*reading, *copying):
                self._release(fetch)

    def _start_reading(self, fetch: _Fetch) -> None:
        if not fetch.staging:
            return
        load, target = fetch.load, fetch.staging.buffer
        load.read_jobs = load.read_jobs or self.reader.jobs(load.from_disk)
        self.reader.start(load.from_disk.store, load.read_jobs, target, fetch.reads, check=self.device.is_host)
        if load.staged_bytes > load.disk_bytes:
            self.reader.start_gathering(load.addresses, load.from_ram.sizes, target[load.disk_bytes :], fetch.reads)

    def _start_copying(self, fetch: _Fetch) -> None:
        """Waits for the reads of `fetch`, and starts to copy its chunks and tables to a GPU."""
        load, device = fetch.load, self.device
        self.reader.finish(fetch.reads)
        self._traffic.count_fetch(load.absent_bytes, device)
        if device.is_host or not load.absent_bytes:
            return
        slot = fetch.slot = self._free.popleft()
        table = load.write_table(slot.location, slot.host_tables)
        extents = load.write_extents(slot.location, slot.host_tables[table.nbytes :])
        fetch.arrival = Arrival(load, slot.buffer, table, device.view(slot.tables, table.shape, table.dtype))
        fetch.extents, filled = (
            device.view(slot.tables[table.nbytes :], extents.shape, extents.dtype),
            load.staged_bytes,
        )
        if slot.released:
            slot.released.synchronize()
        try:
            self._copies.copy(slot.tables, 0, slot.host_tables[: table.nbytes + extents.nbytes])
            if fetch.staging:
                self._copies.copy(slot.buffer, 0, fetch.staging.buffer[:filled])
            for shelf, address, size in load.copies or ():
                self._copies.copy(slot.buffer, filled, load.shelves.in_ram(shelf, address, size))
                filled += size
        finally:
            fetch.copied = self._copies.mark()
            if fetch.staging:
                fetch.staging.emptied = fetch.copied
                self.reader.give_back(fetch.staging)
                fetch.staging = None

    def _await(self, fetch: _Fetch) -> Arrival:
        """Waits until the chunks of `fetch` are on the device, and checks those that were copied there."""
        load, device = fetch.load, self.device
        if not (fetch.copied and fetch.arrival):
            buffer = fetch.staging.buffer if fetch.staging else None
            location = 0 if buffer is None else int(device.locate(buffer, _START)[0])
            table = load.write_table(location, np.empty(load.table.nbytes, np.uint8))
            return Arrival(load, buffer, table, device.put(table))
        fetch.copied.synchronize()
        from_disk = len(load.from_disk.ids)
        if len(load.addresses):
            self._note_copy_from_ram(load, fetch.extents[from_disk:])
        if from_disk:
            self._check_copy_from_disk(load, fetch.extents[:from_disk])
        return fetch.arrival

    def _check_copy_from_disk(self, load: Load, extents: Buffer) -> None:
        chunks, found = load.from_disk, self.device.kernels.checksum_ranges(extents)
        for index in np.flatnonzero(load.disk_checksums != self.device.get(found))[:1].tolist():
            # If the file itself is damaged, reading it again with a check raises an error that names it.
            ((block, numbers, _),) = chunks.take(slice(index, index + 1)).by_block()
            chunks.store.read_chunks(block, numbers, np.empty(chunks.sizes[index], np.uint8))
            raise Mismatch(f"{chunks.describe(index)} is sound on disk, but reached the GPU damaged")

    def _note_copy_from_ram(self, load: Load, extents: Buffer) -> None:
        """Adds up the checksums of the chunks that came from RAM. Waiting for them would slow a scan by a quarter."""
        self.device.kernels.checksum_ranges(extents, self._sums[len(self._unchecked)])
        self._unchecked.append((load.shelves, load.shelf_numbers, load.ram_checksum_total))
        if len(self._unchecked) == _CHECKS_AT_ONCE:
            self._check_copies_from_ram()

    def _check_copies_from_ram(self) -> None:
        if not self._unchecked:
            return
        unchecked, self._unchecked = self._unchecked, []
        sums = self.device.get(self._sums)[:, 0].tolist()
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
