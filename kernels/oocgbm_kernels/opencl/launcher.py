"""Compiles the OpenCL kernels, sizes their grids and queues their launches."""

import functools
import threading
import warnings
from typing import Any

import numpy as np

from oocgbm_kernels.opencl.arenas import MOST_ARENAS, Arenas
from oocgbm_kernels.opencl.discovery import Limits, import_pyopencl
from oocgbm_kernels.opencl.sources import SCALAR_TYPES, read_program

_GROUPS_PER_COMPUTE_UNIT = 16


@functools.cache
def _build(context: Any, limits: Limits) -> tuple[Any, dict[str, list[str]]]:
    cl, source = import_pyopencl(), read_program(limits.has_float64)
    options = ["-cl-std=CL1.2", f"-DITEMS={limits.items}", f"-DHAS_INT64_ATOMICS={limits.has_int64_atomics:d}"]
    options += ["-cl-fp32-correctly-rounded-divide-sqrt"] * limits.divides_exactly
    with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
        return cl.Program(context, source.text).build(options), source.parameters


class Launcher:
    """Queues kernels on a device's only queue. Hold `lock` while any of its memory is mapped, or to use the queue."""

    def __init__(self, queue: Any, limits: Limits, arenas: Arenas) -> None:
        self.queue, self.limits, self.arenas, self.lock = queue, limits, arenas, threading.RLock()
        self.compute_units = queue.device.max_compute_units
        self._cl = import_pyopencl()
        self._kernel = functools.cache(self._load)

    def _load(self, name: str) -> tuple[Any, list[str]]:
        program, parameters = _build(self.queue.context, self.limits)
        kernel = self._cl.Kernel(program, name)
        several: dict[str, list[Any]] = {"Arenas": [None] * MOST_ARENAS, "global": [None, np.int64]}
        kernel.set_scalar_arg_dtypes(
            [dtype for kind in parameters[name] for dtype in several.get(kind, [SCALAR_TYPES.get(kind)])]
        )
        return kernel, parameters[name]

    def grid(self, count: int, lines: int = 1, per_item: int = 1) -> tuple[int, int]:
        """Returns a grid (work-groups, `lines`): one item for `per_item` of `count`, until the device is full."""
        filling = -(-_GROUPS_PER_COMPUTE_UNIT * self.compute_units // max(lines, 1))
        return max(1, min(-(-count // (per_item * self.limits.items)), filling)), lines

    def launch(self, name: str, grid: tuple[int, ...], *values: Any) -> None:
        """Queues a kernel on a `grid` of work-groups. Give no value for its arenas, and a size for local memory."""
        if 0 in grid:
            return
        with self.lock:
            kernel, kinds = self._kernel(name)
            arguments: list[Any] = []
            if kinds[0] == "Arenas":
                arguments, kinds = [arena and arena.memory for arena in self.arenas.by_number], kinds[1:]
            for kind, value in zip(kinds, values, strict=True):
                if kind == "global":
                    arguments += (None, 0) if value is None else (value.allocation.arena.memory, value.offset)
                else:
                    arguments.append(self._cl.LocalMemory(value) if kind == "local" else value)
            items = self.limits.items
            kernel(self.queue, (grid[0] * items, *grid[1:]), (items, 1, 1)[: len(grid)], *arguments)
