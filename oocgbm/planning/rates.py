"""Measures the bytes a second of reading a store, of PCIe and of the histogram kernel, in about a second each."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import psutil

from oocgbm.streaming import host_memory
from oocgbm.streaming.bins import BinPage
from oocgbm.streaming.plan import Plan, Ring, strip_bytes
from oocgbm.streaming.reader import StripReader
from oocgbm.streaming.strips import Strips
from oocgbm.streaming.traffic import Traffic
from oocgbm_kernels import Device
from oocgbm_kernels.histogram_layout import HistogramLayout
from oocgbm_kernels.records import BUCKET, LANES
from oocgbm_storage import Store

_SECONDS = 1.0
_MOST_READS = 4096
_READ_SLOTS, _READ_SLOT_BYTES = 3, 32 << 20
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
    layout = HistogramLayout.create(
        group_widths=np.full(_KERNEL_GROUPS, LANES),
        byte_offset=np.arange(features),
        bit_shift=np.zeros(features, int),
        bits=np.full(features, 8),
        num_bins=np.full(features, 256),
    )
    panel, tables = layout.panel(range(_KERNEL_GROUPS)), layout.placed(device.put)
    strip = random.integers(0, 256, rows * LANES, np.uint8)
    strips = device.empty((_KERNEL_GROUPS, rows * LANES), np.uint8)
    for line in strips:
        device.upload(line, strip)
    groups = np.arange(_KERNEL_GROUPS, dtype=np.int32)
    page = BinPage(device, device.locate(strips, rows * LANES * groups.astype(np.int64)), groups, rows)
    lists, buckets = kernels.new_row_lists(rows, 1), device.put(np.array([(0, 2.0**24, 2.0**24)], BUCKET))
    gradients = device.put(random.random((1, rows, 2), np.float32) - np.array([0.5, 0], np.float32))
    all_in_one = device.zeros((1, rows), np.int32), gradients, device.zeros((1, 1), np.int32)
    kernels.list_rows(*all_in_one, buckets, lists, device.zeros(1, np.int64))
    sums = device.zeros((1, len(panel.cells), 2), np.int64)
    return _best_rate(device, rows * features, lambda: page.build_histograms(tables, lists, buckets, panel, sums))


def measure_read(device: Device, store: Store, plan: Plan, direct: bool) -> float:
    """Return the bytes a second at which the pager reads random tiles of `store`; with `direct`, by direct I/O."""
    if not plan.read_ring.slots:
        plan = replace(plan, read_ring=Ring(_READ_SLOTS, max(_READ_SLOT_BYTES, plan.job.tables[0].block_strip_bytes)))
    widths, rows = store.features.group_widths, int(np.diff(store.block_starts).max())
    step = min(plan.read_ring.slot_bytes // int(strip_bytes(rows, widths).max()), 4 * store.tile_groups)
    firsts, blocks = range(0, len(widths), step), len(store.block_starts) - 1
    chosen = np.random.default_rng(0).permutation(blocks * len(firsts))[:_MOST_READS]
    tiles = [
        Strips(store, range(block, block + 1), np.arange(firsts[index], min(firsts[index] + step, len(widths))))
        for block, index in zip(*np.divmod(chosen, len(firsts)), strict=True)
    ]
    target, copies = device.empty(plan.read_ring.slot_bytes, np.uint8), device.new_copy_queue()
    with contextlib.closing(StripReader(device, plan, direct, Traffic())) as reader:

        def read(wanted: list[Strips]) -> list[float]:
            """Read for up to a second, and return the time at the start and at each tile's arrival."""
            times = [time.perf_counter()]
            with contextlib.closing(reader.read_ahead(wanted)) as staged:
                for tile, staging in zip(wanted, staged, strict=True):
                    if not device.is_host:
                        copies.copy(target, 0, staging.buffer[: tile.bounds[-1]])
                        staging.emptied = copies.mark()
                    times.append(time.perf_counter())
                    if times[-1] > times[0] + _SECONDS:
                        break
            copies.mark().synchronize()
            return times

        # The first reads also pin the buffers.
        warmed = min(len(read(tiles[: 2 * plan.read_ring.slots])) - 1, len(tiles) - 1)
        tiles = tiles[warmed:]
        if not direct and store.nbytes < psutil.virtual_memory().available:
            tiles = tiles[: len(read(tiles)) - 1]  # The page cache will hold the store, so time a second read.
        times = read(tiles)
    return sum(tile.nbytes for tile in tiles[: len(times) - 1]) / (times[-1] - times[0])
