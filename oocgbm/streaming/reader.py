"""The threads that read strips from a store into RAM or, through pinned staging buffers, into a GPU."""

import queue
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

import numpy as np

from oocgbm.streaming import host_memory
from oocgbm.streaming.plan import Plan, strip_bytes
from oocgbm.streaming.traffic import Traffic
from oocgbm_kernels import Device
from oocgbm_kernels.protocol import CopyQueue, Marker
from oocgbm_kernels.records import Buffer
from oocgbm_storage import Store

Read = Future[Marker | None]


@dataclass
class _Staging:
    buffer: np.ndarray
    copies: CopyQueue
    emptied: Marker | None = None


def runs_of(groups: np.ndarray, *labels: np.ndarray) -> Iterator[slice]:
    """Slices of `groups` that count up by one, and along which every one of `labels` stays the same."""
    breaks = np.diff(groups) != 1
    for label in labels:
        breaks |= np.diff(label) != 0
    edges = [0, *(np.flatnonzero(breaks) + 1).tolist(), len(groups)]
    return map(slice, edges[:-1], edges[1:])


def finish(reads: Iterable[Read]) -> None:
    """Waits until the bytes have arrived, and raises what went wrong."""
    for read in reads:
        if marker := read.result():
            marker.synchronize()


def abandon(reads: Iterable[Read]) -> None:
    """Returns once none of `reads` can write to its buffer any more."""
    started = [read for read in reads if not read.cancel()]
    wait(started)
    finish(read for read in started if read.exception() is None)


class StripReader:
    def __init__(self, device: Device, plan: Plan, direct: bool, traffic: Traffic) -> None:
        self._device = device
        self._read_bytes = plan.read_bytes
        self._direct = direct
        self._traffic = traffic
        self._threads = ThreadPoolExecutor(plan.readers, thread_name_prefix="oocgbm-read")
        # Two for each reader, so that it fills one while the other is copied. They are pinned on first use.
        self._stagings: queue.SimpleQueue[_Staging | None] = queue.SimpleQueue()
        for _ in range(2 * plan.readers):
            self._stagings.put(None)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def start(self, store: Store, blocks: range, first_group: int, target: Buffer, offsets: np.ndarray) -> list[Read]:
        """Starts to read consecutive groups of a span. Group `first_group + i` goes to `target[offsets[i]:]`."""
        widths = store.features.group_widths[first_group : first_group + len(offsets)].astype(np.int64)
        read = self._read_in_place if isinstance(target, np.ndarray) else self._read_through_staging
        starts = store.block_starts[blocks.start : blocks.stop + 1]
        starts = (starts - starts[0]).tolist()
        self._traffic.bytes_from_disk += starts[-1] * int(widths.sum())
        reads = []
        for block, start, stop in zip(blocks, starts, starts[1:], strict=False):
            places, sizes = (offsets + start * widths).tolist(), ((stop - start) * widths).tolist()
            pitch = int(strip_bytes(stop - start, widths).max())
            step = self._read_bytes // pitch
            for first in range(0, len(offsets), step):
                strips = list(zip(places[first : first + step], sizes[first : first + step], strict=True))
                reads.append(self._threads.submit(read, store, block, first_group + first, target, strips, pitch))
        return reads

    def _read_in_place(
        self, store: Store, block: int, first_group: int, target: Buffer, strips: list[tuple[int, int]], pitch: int
    ) -> Marker | None:
        outs = [target[place : place + size] for place, size in strips]
        store.read_strips(block, first_group, outs, direct=self._direct)
        return None

    def _read_through_staging(
        self, store: Store, block: int, first_group: int, target: Buffer, strips: list[tuple[int, int]], pitch: int
    ) -> Marker | None:
        staging = self._stagings.get()
        try:
            if staging is None:
                staging = _Staging(
                    host_memory.allocate_pinned(self._device, self._read_bytes), self._device.new_copy_queue()
                )
            elif staging.emptied:
                staging.emptied.synchronize()
            outs = [staging.buffer[index * pitch :][:size] for index, (_, size) in enumerate(strips)]
            store.read_strips(block, first_group, outs, direct=self._direct)
            address = self._device.address(target)
            for (place, _), out in zip(strips, outs, strict=True):
                staging.copies.copy(address + place, out)
            staging.emptied = staging.copies.mark()
            return staging.emptied
        finally:
            self._stagings.put(staging)
