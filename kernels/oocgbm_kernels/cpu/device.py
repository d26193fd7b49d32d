"""The CPU as a device: buffers are NumPy arrays, and every call is done when it returns."""

import contextlib
import math
from contextlib import AbstractContextManager

import numpy as np
from numpy.typing import DTypeLike

from oocgbm_kernels.cpu.forest_kernels import CpuForestKernels
from oocgbm_kernels.cpu.kernels import CpuKernels
from oocgbm_kernels.cpu.metric_kernels import CpuMetricKernels
from oocgbm_kernels.cpu.survival_kernels import CpuSurvivalKernels
from oocgbm_kernels.forest_protocol import ForestKernels
from oocgbm_kernels.metric_protocol import MetricKernels
from oocgbm_kernels.protocol import CopyQueue, Kernels, Marker
from oocgbm_kernels.records import Page
from oocgbm_kernels.survival_protocol import SurvivalKernels

_CACHE_LINE_BYTES = 64


class CpuDevice:
    """The `Device` for the CPU. It is also its own `CopyQueue` and `Marker`, since no work is ever pending."""

    kind = "cpu"
    is_host = True
    is_integrated = False
    peak_bytes = 0
    done = True

    def __init__(self, threads: int = 1) -> None:
        self.name = f"CPU, {threads} thread{'s' if threads > 1 else ''}"
        self.kernels: Kernels = CpuKernels(threads)
        self.metric_kernels: MetricKernels = CpuMetricKernels(threads)
        self.survival_kernels: SurvivalKernels = CpuSurvivalKernels(threads)
        self.forest_kernels: ForestKernels = CpuForestKernels(threads)

    def activate(self) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def reselecting(self) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def free_bytes(self) -> int:
        return 0

    def reset_peak(self) -> None:
        pass

    def empty(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        size = math.prod(shape if isinstance(shape, tuple) else (shape,)) * np.dtype(dtype).itemsize
        padded = np.empty(size + _CACHE_LINE_BYTES, np.uint8)
        start = -padded.ctypes.data % _CACHE_LINE_BYTES
        return padded[start : start + size].view(dtype).reshape(shape)

    def zeros(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        return np.zeros(shape, dtype)

    def clear(self, buffer: np.ndarray) -> None:
        buffer.fill(0)

    def put(self, array: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(array)

    def get(self, buffer: np.ndarray) -> np.ndarray:
        return buffer

    def view(self, buffer: np.ndarray, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        return np.ndarray(shape, dtype, buffer)

    def locate(self, buffer: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        return buffer.ctypes.data + offsets

    def page(self, locations: np.ndarray, groups: np.ndarray, rows: int) -> Page:
        return Page(locations, groups, rows)

    def pin(self, array: np.ndarray, is_staging: bool = False) -> None:
        pass

    def upload(self, target: np.ndarray, source: np.ndarray) -> None:
        self.copy(target, 0, source)

    def download(self, target: np.ndarray, source: np.ndarray) -> None:
        self.upload(target, source)

    def new_copy_queue(self) -> CopyQueue:
        return self

    def copy(self, target: np.ndarray, offset: int, source: np.ndarray) -> None:
        np.frombuffer(target, np.uint8, source.nbytes, offset)[:] = np.frombuffer(source, np.uint8)

    def mark(self) -> Marker:
        return self

    def synchronize(self) -> None:
        pass
