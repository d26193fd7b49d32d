"""Runs a kernel's CPU twin on an OpenCL device's buffers. All that the device does not compute itself goes this way.

The buffers are mapped into the host's memory. That copies nothing where memory is unified, and otherwise copies them
there and back.
"""

import bisect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from oocgbm_kernels.opencl.arenas import OFFSET_BITS
from oocgbm_kernels.opencl.buffers import OpenClBuffer
from oocgbm_kernels.opencl.discovery import import_pyopencl
from oocgbm_kernels.opencl.launcher import Launcher
from oocgbm_kernels.records import LANES, Page

_OFFSET_MASK = (1 << OFFSET_BITS) - 1


class Strips(OpenClBuffer):
    """The int64 locations of a page's strips, on the device. The host keeps them too, to map the strips."""

    __slots__ = ("locations",)
    locations: np.ndarray


def _ranges(value: Any) -> Iterator[tuple[int, int]]:
    """Yields the (first location, end) of all the device's memory that an argument names."""
    if isinstance(value, Page):
        yield from ((start, start + value.rows * LANES) for start in value.strips.locations.tolist())
    if isinstance(value, OpenClBuffer) and value.size:
        yield value.location, value.location + value.spanned_bytes
    elif isinstance(value, tuple):
        for part in value:
            yield from _ranges(part)


class _Mapping:
    """Some ranges of the device's memory, as arrays on the host. Those that overlap are joined, as OpenCL demands."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._starts: list[int] = []
        self._arrays: list[np.ndarray] = []

    def map(self, ranges: Iterator[tuple[int, int]]) -> None:
        joined: list[list[int]] = []
        for start, stop in sorted(ranges):
            if joined and start <= joined[-1][1]:
                joined[-1][1] = max(joined[-1][1], stop)
            else:
                joined.append([start, stop])
        cl, queue = import_pyopencl(), self._launcher.queue
        for start, stop in joined:
            arena, offset = self._launcher.arenas.by_number[start >> OFFSET_BITS], start & _OFFSET_MASK
            assert arena is not None
            # A strip may be narrower than LANES, so its range may pass the end of the arena.
            size, flags = min(stop - start, arena.size - offset), cl.map_flags.READ | cl.map_flags.WRITE
            array, _ = cl.enqueue_map_buffer(queue, arena.memory, flags, offset, size, np.uint8, is_blocking=False)
            self._starts.append(start)
            self._arrays.append(array)
        queue.finish()

    def unmap(self) -> None:
        for array in self._arrays:
            array.base.release(self._launcher.queue)  # type: ignore[union-attr]

    def on_host(self, value: Any) -> Any:
        """Returns an argument with arrays in the place of its buffers."""
        if isinstance(value, Page):
            addresses = [self._from(location).ctypes.data for location in value.strips.locations.tolist()]
            return Page(np.array(addresses, np.int64), self.on_host(value.groups), value.rows)
        if isinstance(value, OpenClBuffer):
            if not value.size:
                return np.empty(value.shape, value.dtype)
            strides = None if value.is_contiguous() else value.strides
            return np.ndarray(value.shape, value.dtype, self._from(value.location), strides=strides)
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(map(self.on_host, value))
        return value

    def _from(self, location: int) -> np.ndarray:
        index = bisect.bisect(self._starts, location) - 1
        return self._arrays[index][location - self._starts[index] :]


class OnHost:
    """Has the methods of one of the CPU's sets of kernels, but they take the device's buffers.

    `twin` returns that set. A method may follow the locations of a `Page`, but no others.
    """

    def __init__(self, launcher: Launcher, twin: Callable[[], Any]) -> None:
        self._launcher, self._twin = launcher, twin

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = getattr(self._twin(), name)

        def run(*arguments: Any, **named: Any) -> Any:
            mapping = _Mapping(self._launcher)
            with self._launcher.lock:
                try:
                    mapping.map(_ranges((*arguments, *named.values())))
                    return method(*mapping.on_host(arguments), **{key: mapping.on_host(named[key]) for key in named})
                finally:
                    mapping.unmap()

        return run
