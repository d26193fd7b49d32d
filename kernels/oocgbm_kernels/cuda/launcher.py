"""Sizes the grids of CUDA kernels, and queues their launches."""

import functools
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from oocgbm_kernels.cuda.compiler import compile_together, load_kernel
from oocgbm_kernels.cuda.graphs import Replay
from oocgbm_kernels.protocol import Device, call_each

WARP, THREADS = 32, 256
PLAIN_SHARED_BYTES = 48 * 1024
"""A kernel must ask for any shared memory beyond this."""

_BLOCKS_PER_MULTIPROCESSOR = 16
_NULL = np.int64(0)
# Nearly every training needs all these files, so they are compiled side by side. The quickest comes first.
_CORE_FILES = (
    "word_sums.cu",
    "opening.cu",
    "checksum.cu",
    "packing.cu",
    "gradients.cu",
    "partition.cu",
    "histogram.cu",
    "split_search.cu",
    "leaves.cu",
)

_prepared: ContextVar[list[Callable[[], None]]] = ContextVar("prepared")
"""While it is set, launches are added to this list instead of being queued."""


def ceil_divide(count: int, size: int) -> int:
    return -(-count // size)


class Launcher:
    """Queues kernels on the current stream of `device`. `defines` has the macros of the files that need some."""

    def __init__(self, device: Device, multiprocessors: int, defines: dict[str, tuple[str, ...]] | None = None) -> None:
        self._device, self._multiprocessors, self._defines = device, multiprocessors, defines or {}
        self._kernel = functools.cache(self._load)
        self._has_core_files = False
        self._most_shared: dict[Any, int] = {}
        self._captured = weakref.WeakSet[Replay]()

    def _load(self, file_name: str, name: str, defines: tuple[str, ...]) -> Any:
        if file_name in _CORE_FILES and not self._has_core_files:
            compile_together({core: self._defines.get(core, ()) for core in _CORE_FILES})
            self._has_core_files = True
        return load_kernel(file_name, name, defines)

    def prepare(self, calls: Sequence[Callable[[], None]]) -> Callable[[], None]:
        token = _prepared.set(launches := list[Callable[[], None]]())
        try:
            call_each(calls)
        finally:
            _prepared.reset(token)
        return Replay(launches, self._captured)

    def _grid(self, items: int, lines: int = 1, per_block: int = THREADS) -> tuple[int, int]:
        """Returns a launch grid (thread blocks, `lines`): one block for `per_block` items, until the card is full."""
        filling = ceil_divide(_BLOCKS_PER_MULTIPROCESSOR * self._multiprocessors, lines)
        return max(1, min(ceil_divide(items, per_block), filling)), lines

    def _launch(
        self,
        file_name: str,
        name: str,
        grid: tuple[int, ...],
        *items: Any,
        threads: int = THREADS,
        shared: int = 0,
        defines: tuple[str, ...] = (),
    ) -> None:
        """Queues kernel `name` with the arguments `items` (None as null, int as int32) and `shared` memory bytes."""
        arguments = [_NULL if item is None else np.int32(item) if type(item) is int else item for item in items]
        kernel = self._kernel(file_name, name, defines or self._defines.get(file_name, ()))
        if shared > PLAIN_SHARED_BYTES and shared > self._most_shared.get(kernel, 0):
            kernel.max_dynamic_shared_size_bytes = self._most_shared[kernel] = shared
        if (launches := _prepared.get(None)) is None:
            kernel(grid, (threads,), tuple(arguments), shared_mem=shared)
        else:
            launches.append(functools.partial(kernel, grid, (threads,), tuple(arguments), shared_mem=shared))
