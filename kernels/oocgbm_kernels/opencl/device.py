"""One OpenCL device, through PyOpenCL: its memory, copies and queue. `protocol.Device` is the contract.

Kernels and copies share one queue, because OpenCL does not define what happens when two queues use one arena.
"""

import contextlib
import functools
import math
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, cast

import numpy as np
import psutil
from numpy.typing import DTypeLike

from oocgbm_kernels.cpu.device import CpuDevice
from oocgbm_kernels.forest_protocol import ForestKernels
from oocgbm_kernels.metric_protocol import MetricKernels
from oocgbm_kernels.opencl.arenas import OUT_OF_MEMORY, Arenas
from oocgbm_kernels.opencl.buffers import OpenClBuffer
from oocgbm_kernels.opencl.discovery import FoundDevice, find_limits, import_pyopencl
from oocgbm_kernels.opencl.kernels import OpenClKernels
from oocgbm_kernels.opencl.launcher import Launcher
from oocgbm_kernels.opencl.on_host import OnHost, Strips
from oocgbm_kernels.protocol import (
    CopyQueue,
    DeviceError,
    DeviceMemoryError,
    Kernels,
    Marker,
)
from oocgbm_kernels.records import Buffer, Page
from oocgbm_kernels.survival_protocol import SurvivalKernels

_RECENT_PAGES = 16
# An upload up to this size sends a copy of its source, and so need not wait for the kernels before it.
_COPIED_UPLOAD_BYTES = 1 << 20
_MOST_PENDING_COPIES = 64


@functools.cache
def _context_of(handle: Any) -> Any:
    return import_pyopencl().Context([handle])


class _Event:
    """The `Marker` of an OpenCL event."""

    def __init__(self, event: Any) -> None:
        self._event = event

    @property
    def done(self) -> bool:
        # A complete event has the status 0, and a failed one has a negative status.
        return bool(self._event.command_execution_status <= 0)

    def synchronize(self) -> None:
        self._event.wait()


class OpenClDevice:
    """The `Device` for one OpenCL device. It is also its own `CopyQueue`."""

    kind = "opencl"
    is_host = False

    def __init__(self, found: FoundDevice) -> None:
        self._cl, self._place, self._twin = import_pyopencl(), str(found), CpuDevice()
        self.name, self.is_integrated = f"{found.name} (OpenCL)", found.is_integrated
        self._pending = deque[Any]()
        """The events of the copies that may still be reading the host's memory. Dropping one waits for it."""
        # Each level of a tree scans the same pages.
        self._recent_page = functools.lru_cache(_RECENT_PAGES)(self._upload_page)
        with self._explaining():
            self._queue = self._cl.CommandQueue(_context_of(found.handle))
            self.arenas = Arenas(self._queue, found)
            self.launcher = Launcher(self._queue, find_limits(found), self.arenas)
        self.kernels = cast(Kernels, OpenClKernels(self, self.launcher, self._on_host("kernels")))
        self.metric_kernels = cast(MetricKernels, self._on_host("metric_kernels"))
        self.survival_kernels = cast(SurvivalKernels, self._on_host("survival_kernels"))
        self.forest_kernels = cast(ForestKernels, self._on_host("forest_kernels"))
        self.peak_bytes = 0

    def _on_host(self, kernels: str) -> OnHost:
        return OnHost(self.launcher, lambda: getattr(self._twin, kernels))

    def use_threads(self, threads: int) -> None:
        """Sets the threads of the kernels that run on the host."""
        self._twin = CpuDevice(threads)

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        try:
            with self._explaining():
                yield
        finally:
            self._free_small_buffers()

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except self._cl.Error as error:
            if error.routine == "clBuildProgram":
                raise DeviceError(f"the kernels do not compile for {self._place}\n{error}") from error
            if error.code in OUT_OF_MEMORY:
                raise DeviceMemoryError(f"{self._place} has run out of memory") from error
            raise DeviceError(f"{self._place} failed: {error}") from error

    def reselecting(self) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def free_bytes(self) -> int:
        # OpenCL does not say what other programs hold.
        free = self.arenas.capacity - self.arenas.trim()
        return min(free, psutil.virtual_memory().available) if self.is_integrated else free

    def reset_peak(self) -> None:
        self._free_small_buffers()
        self.peak_bytes = 0

    def _free_small_buffers(self) -> None:
        self._recent_page.cache_clear()
        self.arenas.trim()

    def empty(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Buffer:
        dtype, shape = np.dtype(dtype), tuple(map(int, shape if isinstance(shape, tuple) else (shape,)))
        allocation = self.arenas.allocate(math.prod(shape) * dtype.itemsize)
        self.peak_bytes = max(self.peak_bytes, self.arenas.held_bytes)
        return OpenClBuffer(allocation, allocation.start, shape, dtype)

    def zeros(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Buffer:
        self.clear(buffer := self.empty(shape, dtype))
        return buffer

    def clear(self, buffer: Buffer) -> None:
        if size := buffer.nbytes:
            zero, memory = np.zeros(math.gcd(buffer.offset, size, 4), np.uint8), buffer.allocation.arena.memory
            with self.launcher.lock:
                self._cl.enqueue_fill_buffer(self._queue, memory, zero, buffer.offset, size)

    def put(self, array: np.ndarray) -> Buffer:
        self.upload(buffer := self.empty(array.shape, array.dtype), np.ascontiguousarray(array))
        return buffer

    def get(self, buffer: Buffer) -> np.ndarray:
        self.download(spanned := np.empty(buffer.spanned_bytes, np.uint8), buffer)
        return np.ndarray(
            buffer.shape, buffer.dtype, spanned, strides=None if buffer.is_contiguous() else buffer.strides
        )

    def view(self, buffer: Buffer, shape: tuple[int, ...], dtype: np.dtype) -> Buffer:
        return OpenClBuffer(buffer.allocation, buffer.offset, tuple(map(int, shape)), np.dtype(dtype))

    def locate(self, buffer: Buffer, offsets: np.ndarray) -> np.ndarray:
        return np.int64(buffer.location) + offsets

    def page(self, locations: np.ndarray, groups: np.ndarray, rows: int) -> Page:
        return self._recent_page(locations.tobytes(), groups.tobytes(), rows)

    def _upload_page(self, locations: bytes, groups: bytes, rows: int) -> Page:
        tables, on_host = self.put(np.frombuffer(locations + groups, np.int32)), np.frombuffer(locations, np.int64)
        strips = Strips(tables.allocation, tables.offset, on_host.shape, on_host.dtype)
        strips.locations = on_host
        return Page(strips, tables[2 * len(strips) :], rows)

    def pin(self, array: np.ndarray, is_staging: bool = False) -> None:
        """Does nothing, since OpenCL cannot pin memory that it has not allocated."""

    def upload(self, target: Buffer, source: np.ndarray) -> None:
        if source.nbytes <= _COPIED_UPLOAD_BYTES:
            self.copy(target, 0, np.frombuffer(source.tobytes(), np.uint8))
        else:
            self.copy(target, 0, source)
            self.synchronize()

    def download(self, target: np.ndarray, source: Buffer) -> None:
        # This waits, because `upload` may read `target` before the queue comes to it.
        if target.nbytes:
            memory, flat = source.allocation.arena.memory, np.frombuffer(target, np.uint8)
            with self.launcher.lock:
                self._cl.enqueue_copy(self._queue, flat, memory, src_offset=source.offset)

    def new_copy_queue(self) -> CopyQueue:
        return self

    def copy(self, target: Buffer, offset: int, source: np.ndarray) -> None:
        if not source.nbytes:
            return
        memory, flat, start = target.allocation.arena.memory, np.frombuffer(source, np.uint8), target.offset + offset
        with self.launcher.lock:
            self._pending.append(self._cl.enqueue_copy(self._queue, memory, flat, dst_offset=start, is_blocking=False))
            while self._pending and (len(self._pending) > _MOST_PENDING_COPIES or _Event(self._pending[0]).done):
                self._pending.popleft().wait()

    def mark(self) -> Marker:
        event = self._cl.enqueue_marker(self._queue)
        self._queue.flush()
        return _Event(event)

    def synchronize(self) -> None:
        with self.launcher.lock:
            self._queue.finish()
            self._pending.clear()
