"""The threads that read a store's chunks into RAM, ahead of their use.

The threads do nothing but make large reads. Each return from a system call competes for Python's lock, and a few tens
of thousands of those a second would cost more than the reading.
"""

import time
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from oocgbm.runtime.resources import total_memory
from oocgbm.streaming.chunks import Chunks, cut_by_size
from oocgbm.streaming.plan import Plan
from oocgbm.streaming.traffic import Traffic
from oocgbm_kernels import Device, host_memory
from oocgbm_kernels.cpu.memory import array_at
from oocgbm_kernels.cpu.threads import compiled
from oocgbm_kernels.protocol import Marker
from oocgbm_storage import Store
from oocgbm_storage.remote.connection import MOST_REQUESTS

_MOST_READ_BYTES = 32 << 20
_COPIED_BYTES = 4 << 20
# A thread makes at most this many separate requests for one job, on a disk and at a URL, so that others help.
_MOST_LOCAL_REQUESTS, _MOST_REMOTE_REQUESTS = 128, 4
# Handing a read this small to a thread takes longer than the read, unless it has to wait for the disk.
_SMALL_READ_BYTES, _QUICK_READ_SECONDS, _MOST_SLOW_READS = 1 << 18, 0.0005, 16

Read = Future[int]
"""A read in a thread, whose result is the bytes that it took from files."""


class ReadJob(NamedTuple):
    """Some chunks of one block, for one thread to read into a `place` in a buffer."""

    block: int
    numbers: np.ndarray
    place: slice


@dataclass
class Staging:
    """A buffer in RAM that files are read into, on their way to the device."""

    buffer: np.ndarray
    emptied: Marker | None = None
    """The marker that is reached once the buffer has been copied to the GPU. Whoever starts the copy sets it."""


def abandon(reads: Iterable[Read]) -> None:
    """Cancels `reads`, and waits for those that have started, so that none can write to its buffer any more."""
    wait([read for read in reads if not read.cancel()])


@compiled
def _copy_ranges(addresses: np.ndarray, sizes: np.ndarray, target: np.ndarray) -> int:
    filled = 0
    for index in range(len(sizes)):
        source, place = array_at(addresses[index], sizes[index], np.uint8), target[filled:]
        for byte in range(len(source)):
            place[byte] = source[byte]
        filled += len(source)
    return 0


class ChunkReader:
    """Reads chunks from stores in threads, and lends out the ring of buffers that pages are read into."""

    def __init__(self, device: Device, plan: Plan, direct: bool, traffic: Traffic) -> None:
        self._device, self._direct, self._traffic = device, direct, traffic
        self.ring = plan.read_ring
        ahead = self.ring.slots * self.ring.slot_bytes
        self._read_bytes = min(max(ahead // plan.readers, _SMALL_READ_BYTES), _MOST_READ_BYTES)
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

    def jobs(self, chunks: Chunks) -> list[ReadJob]:
        """Cuts the reading of `chunks`, back to back into one buffer, into jobs for the threads."""
        most_bytes, most_requests, jobs, filled = self._read_bytes, _MOST_LOCAL_REQUESTS, [], 0
        if chunks.store.is_remote:
            most_bytes, most_requests = _MOST_READ_BYTES, _MOST_REMOTE_REQUESTS
        for block, numbers, within in chunks.by_block():
            sizes = chunks.sizes[within]
            # A gap between chunks starts a new request, which weighs as much as its share of a job's bytes.
            weights = sizes + (np.diff(numbers, prepend=numbers[0]) > 1) * (most_bytes // most_requests)
            for run in cut_by_size(weights, most_bytes, len(sizes)):
                jobs.append(ReadJob(block, numbers[run], slice(filled, filled := filled + int(sizes[run].sum()))))
        return jobs

    def start(
        self, store: Store, jobs: list[ReadJob], target: np.ndarray, reads: list[Read], check: bool = True
    ) -> None:
        """Reads `jobs` into `target`, and adds the reads not yet done to `reads`.

        Without `check`, the caller must compare dense chunks with their checksums.
        """
        threads = self._remote_threads if store.is_remote else self._threads
        is_small = jobs and jobs[-1].place.stop <= _SMALL_READ_BYTES and not (store.is_remote or self._direct)
        for block, numbers, place in jobs:
            job = block, numbers, target[place]
            if is_small and self._slow_reads < _MOST_SLOW_READS:
                started = time.perf_counter()
                self._traffic.bytes_from_disk += store.read_chunks(*job, check=check)
                is_slow = time.perf_counter() - started > _QUICK_READ_SECONDS
                self._slow_reads = self._slow_reads + 1 if is_slow else max(self._slow_reads - 1, 0)
            else:
                reads.append(threads.submit(store.read_chunks, *job, direct=self._direct, check=check))

    def start_gathering(self, addresses: np.ndarray, sizes: np.ndarray, target: np.ndarray, reads: list[Read]) -> None:
        """Like `start`, for chunks that lie at `addresses` in RAM."""
        offsets = np.cumsum(sizes) - sizes
        for run in cut_by_size(sizes, _COPIED_BYTES, len(sizes)):
            reads.append(self._threads.submit(_copy_ranges, addresses[run], sizes[run], target[offsets[run.start] :]))

    def finish(self, reads: list[Read]) -> None:
        self._traffic.bytes_from_disk += sum(read.result() for read in reads)
        reads.clear()

    def borrow(self, must_wait: bool) -> Staging | None:
        """Returns a buffer of the ring to read into. If none is free, it waits if `must_wait`, or else returns None."""
        if self._idle and (self._idle[0].emptied is None or self._idle[0].emptied.done):
            return self._idle.popleft()
        if self._unallocated:
            self._unallocated -= 1
            return Staging(host_memory.allocate_pinned(self._device, self.ring.slot_bytes, is_staging=True))
        if must_wait and self._idle[0].emptied:
            self._idle[0].emptied.synchronize()
        return self._idle.popleft() if must_wait else None

    def give_back(self, staging: Staging) -> None:
        self._idle.append(staging)


def reads_directly(direct_io: bool | None, stored_bytes: int) -> bool:
    """Returns whether to bypass the OS's page cache: `direct_io` if it is set, or else if the store exceeds RAM."""
    return stored_bytes > total_memory() if direct_io is None else direct_io
