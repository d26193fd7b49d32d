"""The threads that read a store's strips into RAM, ahead of their use.

The threads do nothing but make large reads. Each return from a system call competes for Python's lock, and a few tens
of thousands of those a second would cost more than the reading.
"""

import time
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

import numpy as np

from oocgbm.runtime.faults import Mismatch
from oocgbm.runtime.resources import total_memory
from oocgbm.streaming import host_memory
from oocgbm.streaming.plan import Plan
from oocgbm.streaming.strips import Strips, runs_of
from oocgbm.streaming.traffic import Traffic
from oocgbm_kernels import Device
from oocgbm_kernels.protocol import Marker
from oocgbm_kernels.records import LEAST_CHECKSUM_BYTES, Buffer
from oocgbm_storage import Store
from oocgbm_storage.remote.connection import MOST_REQUESTS

_MOST_READ_BYTES = 32 << 20
# Handing a read this small to a thread takes longer than the read, unless it has to wait for the disk.
_SMALL_READ_BYTES, _QUICK_READ_SECONDS, _MOST_SLOW_READS = 1 << 18, 0.0005, 16


@dataclass
class Staging:
    """A buffer in RAM that files are read into, on their way to the device."""

    buffer: np.ndarray
    emptied: Marker | None = None
    """The marker that is reached once the buffer has been copied to the GPU. Whoever starts the copy sets it."""


def finish(reads: Iterable[Future[None]]) -> None:
    for read in reads:
        read.result()


def abandon(reads: Iterable[Future[None]]) -> None:
    """Cancels `reads`, and waits for those that have started, so that none can write to its buffer any more."""
    wait([read for read in reads if not read.cancel()])


class StripReader:
    """Reads strips from stores in threads: into a given buffer, or ahead of their use into a ring of buffers."""

    def __init__(self, device: Device, plan: Plan, direct: bool, traffic: Traffic) -> None:
        self._device, self._direct, self._traffic = device, direct, traffic
        self.ring = plan.read_ring
        ahead = self.ring.slots * self.ring.slot_bytes
        self._read_bytes = min(
            max(ahead // plan.readers, _SMALL_READ_BYTES) if ahead else _MOST_READ_BYTES, _MOST_READ_BYTES
        )
        self._slow_reads = 0
        """Rises with each slow small read, and falls with each quick one. At `_MOST_SLOW_READS`, threads take over."""
        self._threads = ThreadPoolExecutor(plan.readers, thread_name_prefix="oocgbm-read")
        # These threads wait on the network nearly all the time, so there can be more of them than cores.
        self._remote_threads = ThreadPoolExecutor(MOST_REQUESTS, thread_name_prefix="oocgbm-read")
        self._idle: deque[Staging] = deque()
        self._unallocated = self.ring.slots

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._remote_threads.shutdown(cancel_futures=True)

    def start(self, strips: Strips, target: np.ndarray, check: bool = True) -> list[Future[None]]:
        """Reads `strips` into `target`, verifying checksums if `check`. Returns futures of the reads not yet done."""
        store, widths, offsets = strips.store, strips.widths, strips.bounds[:-1]
        starts = strips.row_starts.tolist()
        self._traffic.bytes_from_disk += strips.nbytes
        reads = []
        threads = self._remote_threads if store.is_remote else self._threads
        read_bytes = _MOST_READ_BYTES if store.is_remote else self._read_bytes
        is_small = strips.nbytes <= _SMALL_READ_BYTES and not (store.is_remote or self._direct)
        for block, start, stop in zip(strips.blocks, starts, starts[1:], strict=False):
            places = zip((offsets + start * widths).tolist(), (offsets + stop * widths).tolist(), strict=True)
            outs = [target[begin:end] for begin, end in places]
            step = max(1, read_bytes // len(outs[0]))
            for run in runs_of(strips.groups, strips.groups // store.tile_groups):
                for first in range(run.start, run.stop, step):
                    request = (block, int(strips.groups[first]), outs[first : min(first + step, run.stop)])
                    if is_small and self._slow_reads < _MOST_SLOW_READS:
                        started = time.perf_counter()
                        store.read_strips(*request, check=check)
                        is_slow = time.perf_counter() - started > _QUICK_READ_SECONDS
                        self._slow_reads = self._slow_reads + 1 if is_slow else max(self._slow_reads - 1, 0)
                    else:
                        reads.append(threads.submit(store.read_strips, *request, direct=self._direct, check=check))
        return reads

    def read_ahead(self, wanted: Iterable[Strips]) -> Generator[Staging]:
        """Reads each of `wanted` into a buffer of the ring, and yields the buffer, valid until the next is taken.

        Strips that go to a GPU may not have been verified yet: pass their copy there to `check`.
        """
        waiting, reading = iter(wanted), deque[tuple[Staging, list[Future[None]]]]()
        strips = next(waiting, None)
        try:
            while strips or reading:
                while strips and (staging := self._free_staging(must_wait=not reading)):
                    reading.append((staging, reads := []))
                    reads += self.start(strips, staging.buffer, check=not self._checks_on_gpu(strips))
                    strips = next(waiting, None)
                finish(reading[0][1])
                yield reading[0][0]
                self._idle.append(reading.popleft()[0])
        finally:
            abandon(read for _, reads in reading for read in reads)
            self._idle.extend(staging for staging, _ in reading)

    def check(self, strips: Strips, buffer: Buffer, starts: np.ndarray) -> None:
        """Raises if `strips`, copied to offsets `starts` of a GPU's `buffer`, differ from the store's checksums."""
        device = self._device
        places, sizes = strips.byte_ranges(starts)
        # A read that held a range too short for the GPU's kernel was checked on the host.
        long_enough = sizes >= LEAST_CHECKSUM_BYTES
        if not long_enough.any():
            return
        found = device.kernels.checksum_strips(buffer, places[long_enough], sizes[long_enough])
        for index, position in np.argwhere(long_enough)[found != strips.checksums()[long_enough]].tolist():
            # If the file itself is damaged, reading it again with a check raises an error that names it.
            block, group = strips.blocks[index], int(strips.groups[position])
            strips.store.read_strips(block, group, [np.empty(sizes[index, position], np.uint8)])
            raise Mismatch(f"{strips.describe(index, position)} is sound on disk, but reached the GPU damaged")

    def _checks_on_gpu(self, strips: Strips) -> bool:
        smallest = np.diff(strips.row_starts).min() * strips.widths.min()
        return not self._device.is_host and smallest >= LEAST_CHECKSUM_BYTES

    def _free_staging(self, must_wait: bool) -> Staging | None:
        """Returns a buffer of the ring to read into. If none is free, it waits if `must_wait`, or else returns None."""
        if self._idle and (self._idle[0].emptied is None or self._idle[0].emptied.done):
            return self._idle.popleft()
        if self._unallocated:
            self._unallocated -= 1
            return Staging(host_memory.allocate_pinned(self._device, self.ring.slot_bytes, is_staging=True))
        if must_wait and self._idle[0].emptied:
            self._idle[0].emptied.synchronize()
        return self._idle.popleft() if must_wait else None


def reads_directly(direct_io: bool | None, stored_bytes: int) -> bool:
    """Returns whether to bypass the OS's page cache: `direct_io` if it is set, or else if the store exceeds RAM."""
    return stored_bytes > total_memory() if direct_io is None else direct_io


def stored_size(store: Store, blocks: np.ndarray, groups: range) -> int:
    """Returns the bytes that `groups` take in the store's files, counting only blocks whose flag in `blocks` is set."""
    widths = store.features.group_widths[groups.start : groups.stop]
    return int(np.diff(store.block_starts)[blocks].sum()) * int(widths.sum())
