"""Measures the bytes a second of reading a store, of PCIe and of the histogram kernel, in about a second each."""

import contextlib
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import psutil

from oocgbm.streaming.bins import BinPage
from oocgbm.streaming.chunk_shelves import ChunkShelves
from oocgbm.streaming.chunks import Chunks, cut_by_size
from oocgbm.streaming.loads import Load
from oocgbm.streaming.pager import Pager
from oocgbm.streaming.plan import Plan
from oocgbm.streaming.reader import ChunkReader
from oocgbm.streaming.traffic import Traffic
from oocgbm_kernels import Device, host_memory
from oocgbm_kernels.histogram_layout import HistogramLayout
from oocgbm_kernels.records import BUCKET, LANES, BucketedRows
from oocgbm_storage import Store

_SECONDS = 1.0
_MOST_READS, _MOST_BLOCKS = 4096, 256
_COPY_BYTES = 128 << 20
_KERNEL_GROUPS = 32
_GPU_KERNEL_BYTES, _CPU_KERNEL_BYTES = 512 << 20, 64 << 20


class Rates(NamedTuple):
    """A machine's speed at each stage of a scan, in bytes of bins a second."""

    read: float  # from the store's files to the device
    pcie: float  # from pinned RAM to the GPU; infinite on the CPU
    kernel: float  # through the histogram kernel, on all rows


def _best_rate(device: Device, size: int, action: Callable[[], None]) -> float:
    seconds = []
    for _ in range(4):
        started = time.perf_counter()
        action()
        device.synchronize()
        seconds.append(time.perf_counter() - started)
    return size / min(seconds)


def measure_pcie(device: Device, most_bytes: int) -> float:
    if device.is_host:
        return float("inf")
    size = min(_COPY_BYTES, most_bytes)
    source, target = host_memory.allocate_pinned(device, size, is_staging=True), device.empty(size, np.uint8)
    return _best_rate(device, size, lambda: device.upload(target, source))


def measure_kernel(device: Device, most_bytes: int) -> float:
    size = min(_CPU_KERNEL_BYTES if device.is_host else _GPU_KERNEL_BYTES, most_bytes // 2)
    features, kernels = _KERNEL_GROUPS * LANES, device.kernels
    rows, random = max(size // features, 1), np.random.default_rng(0)
    widths, numbers = np.full(_KERNEL_GROUPS, LANES), np.arange(features)
    layout = HistogramLayout.create(widths, 8 * numbers, np.full(features, 8), np.full(features, 256))
    panel, tables = layout.panel(range(_KERNEL_GROUPS)), layout.placed(device.put)
    strip = random.integers(0, 256, rows * LANES, np.uint8)
    strips = device.empty((_KERNEL_GROUPS, rows * LANES), np.uint8)
    for line in strips:
        device.upload(line, strip)
    groups = np.arange(_KERNEL_GROUPS, dtype=np.int32)
    page = BinPage(device, device.locate(strips, rows * LANES * groups.astype(np.int64)), groups, rows)
    lists, buckets = kernels.new_row_lists(rows, 1), device.put(np.array([(0, 2.0**24, 2.0**24, 0)], BUCKET))
    gradients = device.put(random.random((1, rows, 2), np.float32) - np.array([0.5, 0], np.float32))
    all_in_one = BucketedRows(device.zeros((1, rows), np.int32), gradients, device.zeros((1, 1), np.int32), buckets)
    kernels.list_rows(all_in_one, lists, device.zeros(1, np.int64))
    sums = device.zeros((1, len(panel.cells), 2), np.int64)
    return _best_rate(device, rows * features, lambda: page.build_histograms(tables, all_in_one, lists, panel, sums))


def measure_read(device: Device, store: Store, plan: Plan, direct: bool) -> float:
    """Return the bytes a second at which the pager reads random parts of `store`; with `direct`, by direct I/O."""
    random, parts, nothing_cached = np.random.default_rng(0), [], ChunkShelves(device)
    with contextlib.closing(ChunkReader(device, plan, direct, Traffic())) as reader:
        pager, blocks = Pager(device, plan, reader, Traffic()), np.flatnonzero(plan.tables[0].shape.live_blocks)
        for block in random.permutation(blocks)[:_MOST_BLOCKS].tolist():
            sizes = store.chunk_sizes(block)
            parts += [
                (block, run) for run in cut_by_size(sizes, pager.load_bytes, pager.load_chunks) if sizes[run].any()
            ]
        parts = [parts[index] for index in random.permutation(len(parts))[:_MOST_READS]]

        def read(wanted: list[tuple[int, slice]]) -> tuple[int, float]:
            """Read for up to a second. Return how many of the `wanted` parts arrived, and their bytes a second."""
            chunks = (Chunks.of(store, [(range(block, block + 1), np.r_[run])]) for block, run in wanted)
            started, count, size = time.perf_counter(), 0, 0
            with pager.fetching(Load(some, nothing_cached) for some in chunks) as arrivals:
                for load, *_ in arrivals:
                    count, size, seconds = count + 1, size + load.absent_bytes, time.perf_counter() - started
                    if seconds > _SECONDS:
                        break
            return count, size / seconds if count else math.inf

        # The first reads also pin the buffers.
        parts = parts[min(read(parts[: 2 * plan.read_ring.slots])[0], len(parts) - 1) :]
        if not direct and store.nbytes < psutil.virtual_memory().available:
            parts = parts[: read(parts)[0]]  # The page cache will hold the store, so time a second read.
        return read(parts)[1]
