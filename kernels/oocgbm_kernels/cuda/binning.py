"""Launchers for `binning.cu`.

Work runs on the caller's current stream, after whatever made the matrix, and has ended when a call returns.
"""

import contextlib
import functools
import mmap
from collections.abc import Iterator
from typing import Any

import cupy
import numpy as np

from oocgbm_kernels import host_memory
from oocgbm_kernels.binning import PACKED_ROW_STEP, BinLayout, ColumnSummary, element_strides
from oocgbm_kernels.cpu.threads import run_ranges
from oocgbm_kernels.cuda.compiler import load_kernel
from oocgbm_kernels.cuda.device import using_gpu
from oocgbm_kernels.cuda.pinning import Pins
from oocgbm_kernels.protocol import DeviceError

_BLOCK_THREADS = 256
_WARP_THREADS = 32
# This many threads fill the largest card.
_SUMMARY_THREADS = 1 << 18


def _launch(name: str, threads: int, values: Any, *arguments: Any) -> None:
    """Launches kernel `name` of `binning.cu` on the matrix `values`, its strides and `arguments` (ints as int64)."""
    if threads == 0:
        return
    kernel = load_kernel("binning.cu", name, ("VALUE=float" if values.dtype == np.float32 else "VALUE=double",))
    rest = [
        item if isinstance(item, cupy.ndarray) else np.int64(item) for item in (*element_strides(values), *arguments)
    ]
    kernel((-(-threads // _BLOCK_THREADS),), (_BLOCK_THREADS,), (values, *rest))


class CudaBinner:
    """The `binning.Binner` for CuPy arrays.

    It allocates from a memory pool of its own, which neither fragments the user's pool nor outlives the binner.
    """

    def __init__(self, device_id: int, threads: int) -> None:
        self._device_id = device_id
        self._threads = threads
        self._staging = np.empty(0, np.uint8)
        self._pool = cupy.cuda.MemoryPool()
        self._pins = Pins(cupy.cuda.runtime, functools.partial(using_gpu, device_id))

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Selects the binner's GPU and memory pool, and on exit waits for the work queued meanwhile."""
        cuda = cupy.cuda
        try:
            with using_gpu(self._device_id), cuda.using_allocator(self._pool.malloc):
                yield
                cuda.get_current_stream().synchronize()
        except cuda.memory.OutOfMemoryError as error:
            advice = "give smaller batches, or set gpu_memory to what they leave free"
            raise DeviceError(f"GPU {self._device_id} has no memory left for binning; {advice}") from error

    def pinned_bytes(self, size: int) -> np.ndarray:
        """Allocates RAM, pinned if the system allows. Threads touch its pages first, as the driver would alone."""
        memory = host_memory.allocate(size)
        run_ranges(self._threads, size, 1, lambda low, high: memory[low : high : mmap.PAGESIZE].fill(0))
        self._pins.pin(memory, is_staging=True)
        return memory[:size]

    def summarize(self, values: Any, columns: np.ndarray, first_row: int) -> ColumnSummary:
        if len(columns) == 0:
            return ColumnSummary.of_no_rows(0)
        lanes = max(1, min(len(values), _SUMMARY_THREADS // len(columns)))
        with self.working():
            parts = [cupy.empty((lanes, len(columns)), dtype) for dtype in (np.float64, np.float64, bool, np.uint64)]
            picked = cupy.asarray(columns)
            threads = lanes * len(columns)
            _launch("summarize_columns", threads, values, picked, len(columns), len(values), first_row, lanes, *parts)
            minimum, maximum, has_nan, checksum = parts
            return ColumnSummary(
                minimum.min(axis=0).get(),
                maximum.max(axis=0).get(),
                has_nan.any(axis=0).get(),
                checksum.sum(axis=0).get(),
            )

    def gather(self, values: Any, columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
        with self.working():
            # The sizes differ from call to call, so cached blocks would pile up.
            self._pool.free_all_blocks()
            out = cupy.empty((len(columns), len(rows)), values.dtype)
            picked_columns, picked_rows = cupy.asarray(columns), cupy.asarray(rows)
            _launch("gather_cells", out.size, values, picked_columns, len(columns), picked_rows, len(rows), out)
            if len(self._staging) < out.nbytes:
                self._staging = self.pinned_bytes(out.nbytes)
            staged = self._staging[: out.nbytes].view(out.dtype).reshape(out.shape)
            out.get(out=staged)
        # Touching new memory is slower than the download, so threads share it.
        kept = np.empty_like(staged)
        run_ranges(self._threads, len(kept), len(rows), lambda low, high: np.copyto(kept[low:high], staged[low:high]))
        return kept

    def packer(self, layout: BinLayout, capacity: int) -> "CudaPacker":
        with self.working():
            self._pool.free_all_blocks()
            self._staging = np.empty(0, np.uint8)
            return CudaPacker(self, layout, capacity)


class CudaPacker:
    """The `binning.Packer` for CuPy arrays."""

    def __init__(self, binner: CudaBinner, layout: BinLayout, capacity: int) -> None:
        self._binner, self._capacity = binner, capacity
        self._layout = [cupy.asarray(array) for array in layout.arrays()]
        self._packed = cupy.zeros(layout.row_bits * capacity // 8, np.uint8)
        self._staging = [binner.pinned_bytes(self._packed.size) for _ in range(2)]

    def pack(self, values: Any, columns: np.ndarray, at_row: int) -> None:
        patches = -(-(at_row % PACKED_ROW_STEP + len(values)) // PACKED_ROW_STEP)
        threads = -(-len(columns) // _WARP_THREADS) * patches * _WARP_THREADS
        with self._binner.working():
            picked = cupy.asarray(columns)
            destination = (self._packed, self._capacity, at_row, patches)
            _launch("pack_bins", threads, values, picked, len(columns), len(values), *self._layout, *destination)

    def fetch(self) -> np.ndarray:
        self._staging.reverse()
        with self._binner.working():
            self._packed.get(out=self._staging[0])
        return self._staging[0]
