"""One NVIDIA GPU, through CuPy: its memory, copies and streams. `protocol.Device` is the contract."""

import atexit
import contextlib
import ctypes
import functools
import math
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import DTypeLike

from oocgbm_kernels.cuda.forest_kernels import CudaForestKernels
from oocgbm_kernels.cuda.kernels import CudaKernels, histogram_shared_bytes
from oocgbm_kernels.cuda.metric_kernels import CudaMetricKernels
from oocgbm_kernels.cuda.pinning import Pins
from oocgbm_kernels.cuda.survival_kernels import CudaSurvivalKernels
from oocgbm_kernels.forest_protocol import ForestKernels
from oocgbm_kernels.metric_protocol import MetricKernels
from oocgbm_kernels.protocol import (
    CopyQueue,
    DeviceError,
    DeviceMemoryError,
    Kernels,
    Marker,
)
from oocgbm_kernels.records import LANES, Buffer, Page
from oocgbm_kernels.survival_protocol import SurvivalKernels

SHARED_MEMORY_VARIABLE = "OOCGBM_SHARED_MEMORY_KB"
"""Set this environment variable to 48 to run the kernels of the GTX 10 series on any card."""

# Buffers up to this size come from a pool, since most last one scan. Larger ones go back to the driver when dropped.
_POOLED_BYTES = 256 * 1024
_RECENT_PAGES = 16

# The runtime's cudaErrorMemoryAllocation and the driver's CUDA_ERROR_OUT_OF_MEMORY are the same status.
_OUT_OF_MEMORY = 2

_UUID_BYTES = 16

_INSTALL_HINT = "`oocgbm doctor` says what to install or change"


@functools.cache
def _ensure_kernel_cache() -> None:
    """Gives CuPy a temporary folder for compiled kernels if its usual one is not writable, since CuPy would fail.

    CuPy runs whatever it finds in that folder, so only this user may write to it.
    """
    folder = Path(os.environ.get("CUPY_CACHE_DIR", os.path.expanduser("~/.cupy/kernel_cache")))
    nearest = next(filter(os.path.exists, (folder, *folder.parents)), folder)
    is_homeless = folder.parts[:1] == ("~",)
    if is_homeless or not (os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)):
        with contextlib.suppress(OSError):
            os.environ["CUPY_CACHE_DIR"] = private = tempfile.mkdtemp(prefix="oocgbm-kernels-")
            atexit.register(shutil.rmtree, private, ignore_errors=True)


def _import_cupy() -> Any:
    _ensure_kernel_cache()
    try:
        import cupy
    except Exception as error:  # A broken installation fails in many ways.
        if sys.platform == "darwin":
            raise DeviceError("macOS has no CUDA") from error
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == "cupy"
        raise DeviceError(f"CuPy {'is not installed' if is_absent else 'does not load'}; {_INSTALL_HINT}") from error
    return cupy


def list_gpus() -> list[str]:
    """Returns the names of the visible GPUs, by id. Raises `DeviceError`, with the reason, if there are none."""
    cupy = _import_cupy()
    try:
        runtime = cupy.cuda.runtime
        return [runtime.getDeviceProperties(gpu)["name"].decode() for gpu in range(runtime.getDeviceCount())]
    except (RuntimeError, OSError, ImportError, AttributeError) as error:
        raise DeviceError(f"CUDA finds no usable GPU{_describe_mask()} ({error}); {_INSTALL_HINT}") from error


def _describe_mask() -> str:
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    return "" if mask is None else f" under CUDA_VISIBLE_DEVICES={mask!r}"


def check_gpu_id(gpu_id: int, names: list[str]) -> None:
    if not 0 <= gpu_id < len(names):
        visible = ", ".join(f"{index} ({name})" for index, name in enumerate(names)) or "none"
        raise DeviceError(f"gpu_device_id={gpu_id} does not exist; the visible GPUs{_describe_mask()} are: {visible}")


@contextlib.contextmanager
def using_gpu(gpu_id: int) -> Iterator[None]:
    """Selects a GPU for this thread, and on exit the one that the thread used before, if it used any.

    CuPy's own `with Device` always ends by selecting GPU 0. That creates a context there, which takes 500 MB from
    somebody else's card, and fails if that card is full or exclusive.
    """
    cuda = _import_cupy().cuda
    previous = cuda.runtime.getDevice() if cuda.driver.ctxGetCurrent() else gpu_id
    cuda.runtime.setDevice(gpu_id)
    try:
        yield
    finally:
        if previous != gpu_id:
            cuda.runtime.setDevice(previous)


def _load_driver() -> Any:
    """Loads the driver's library, because CuPy does not wrap `cuDeviceGetUuid_v2`."""
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _read_uuid(gpu_id: int) -> str:
    """Returns a GPU's UUID, which tells apart the MIG instances of one card. CUDA must have started."""
    driver, device, uuid = _load_driver(), ctypes.c_int(), ctypes.create_string_buffer(_UUID_BYTES)
    if status := driver.cuDeviceGet(ctypes.pointer(device), gpu_id) or driver.cuDeviceGetUuid_v2(uuid, device):
        raise DeviceError(f"the driver does not give the UUID of GPU {gpu_id} (CUDA error {status})")
    return uuid.raw.hex()


def list_gpu_addresses() -> list[str]:
    """Returns "<PCI address> <UUID>" for each visible GPU, in order of id. Raises `DeviceError` if there is none."""
    runtime = _import_cupy().cuda.runtime
    return [f"{runtime.deviceGetPCIBusId(gpu).lower()} {_read_uuid(gpu)}" for gpu in range(len(list_gpus()))]


class _StreamQueue:
    """The `CopyQueue` of a GPU, which is a CUDA stream of its own."""

    def __init__(self, cuda: Any) -> None:
        self._cuda = cuda
        self._stream = cuda.Stream(non_blocking=True)

    def copy(self, target: Buffer, offset: int, source: np.ndarray) -> None:
        runtime, address = self._cuda.runtime, target.data.ptr + offset
        runtime.memcpyAsync(address, source.ctypes.data, source.nbytes, runtime.memcpyHostToDevice, self._stream.ptr)

    def mark(self) -> Marker:
        return self._stream.record(self._cuda.Event(disable_timing=True))


class CudaDevice:
    """The `Device` for one NVIDIA GPU."""

    kind = "cuda"
    is_host = False

    def __init__(self, gpu_id: int = 0) -> None:
        names = list_gpus()
        check_gpu_id(gpu_id, names)
        self.gpu_id = gpu_id
        self.name = names[gpu_id]
        self.peak_bytes = 0
        self._cupy = _import_cupy()
        self._runtime = self._cupy.cuda.runtime
        self._pool = self._cupy.cuda.MemoryPool()
        self._unpooled_bytes = 0
        # Each level of a tree scans the same pages, and the GPU would idle while their tables were uploaded again.
        self._recent_page = functools.lru_cache(_RECENT_PAGES)(self._upload_page)
        self._pins = Pins(self._runtime, functools.partial(using_gpu, gpu_id))
        properties = self._runtime.getDeviceProperties(gpu_id)
        self.is_integrated = bool(properties["integrated"])
        shared_bytes = max(properties["sharedMemPerBlock"], properties["sharedMemPerBlockOptin"])
        if limit := os.environ.get(SHARED_MEMORY_VARIABLE):
            shared_bytes = min(shared_bytes, int(limit) * 1024)
        self.histogram_columns = LANES if shared_bytes >= histogram_shared_bytes(LANES) else LANES // 2
        self.kernels: Kernels = CudaKernels(self, properties["multiProcessorCount"], self.histogram_columns)
        self.metric_kernels: MetricKernels = CudaMetricKernels(self, properties["multiProcessorCount"])
        self.survival_kernels: SurvivalKernels = CudaSurvivalKernels(self, properties["multiProcessorCount"])
        self.forest_kernels: ForestKernels = CudaForestKernels(self, properties["multiProcessorCount"], shared_bytes)

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        cuda = self._cupy.cuda
        place = f"GPU {self.gpu_id} ({self.name})"
        try:
            with using_gpu(self.gpu_id):
                try:
                    yield
                finally:
                    self._free_small_buffers()
        except cuda.compiler.CompileException as error:
            raise DeviceError(f"the kernels do not compile for {place}; {_INSTALL_HINT}\n{error}") from error
        except (cuda.memory.OutOfMemoryError, cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError) as error:
            if isinstance(error, cuda.memory.OutOfMemoryError) or error.status == _OUT_OF_MEMORY:
                raise DeviceMemoryError(f"{place} has run out of memory") from error
            raise DeviceError(f"{place} failed: {error}") from error

    @contextlib.contextmanager
    def reselecting(self) -> Iterator[None]:
        stream = self._cupy.cuda.get_current_stream()
        try:
            yield
        finally:
            self._runtime.setDevice(self.gpu_id)
            stream.use()

    def free_bytes(self) -> int:
        # For an integrated GPU, CUDA counts the page cache as used memory, although the system would free it.
        return int(psutil.virtual_memory().available if self.is_integrated else self._runtime.memGetInfo()[0])

    def reset_peak(self) -> None:
        self._free_small_buffers()
        self.peak_bytes = 0

    def empty(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Buffer:
        dtype, shape = np.dtype(dtype), shape if isinstance(shape, tuple) else (shape,)
        size = math.prod(shape) * dtype.itemsize
        if dtype.names:
            dtype, shape = np.dtype(np.uint8), (*shape, dtype.itemsize)
        if size <= _POOLED_BYTES:
            buffer = self._cupy.ndarray(shape, dtype, self._pool.malloc(size))
        else:
            buffer = self._cupy.ndarray(shape, dtype, self._cupy.cuda.MemoryPointer(self._cupy.cuda.Memory(size), 0))
            self._unpooled_bytes += size
            weakref.finalize(buffer, self._count_release, size)
        self.peak_bytes = max(self.peak_bytes, self._unpooled_bytes + self._pool.total_bytes())
        return buffer

    def _free_small_buffers(self) -> None:
        self._recent_page.cache_clear()
        self._pool.free_all_blocks()

    def _count_release(self, size: int) -> None:
        self._unpooled_bytes -= size

    def zeros(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Buffer:
        buffer = self.empty(shape, dtype)
        self.clear(buffer)
        return buffer

    def clear(self, buffer: Buffer) -> None:
        buffer.data.memset_async(0, buffer.nbytes)

    def put(self, array: np.ndarray) -> Buffer:
        buffer = self.empty(array.shape, array.dtype)
        self.upload(buffer, np.ascontiguousarray(array))
        return buffer

    def get(self, buffer: Buffer) -> np.ndarray:
        array = np.empty(buffer.shape, buffer.dtype)
        self.download(array, buffer)
        self.synchronize()
        return array

    def view(self, buffer: Buffer, shape: tuple[int, ...], dtype: np.dtype) -> Buffer:
        shape, dtype = ((*shape, dtype.itemsize), np.dtype(np.uint8)) if dtype.names else (shape, dtype)
        return self._cupy.ndarray(shape, dtype, buffer.data)

    def locate(self, buffer: Buffer, offsets: np.ndarray) -> np.ndarray:
        return buffer.data.ptr + offsets

    def page(self, locations: np.ndarray, groups: np.ndarray, rows: int) -> Page:
        return self._recent_page(locations.tobytes(), groups.tobytes(), rows)

    def _upload_page(self, addresses: bytes, groups: bytes, rows: int) -> Page:
        """Uploads a page's strip addresses (int64) and group numbers (int32), in a single copy."""
        tables, split = self.put(np.frombuffer(addresses + groups, np.int32)), len(addresses) // 4
        return Page(tables[:split].view(np.int64), tables[split:], rows)

    def pin(self, array: np.ndarray, is_staging: bool = False) -> None:
        self._pins.pin(array, is_staging)

    def upload(self, target: Buffer, source: np.ndarray) -> None:
        target.data.copy_from_host_async(source.ctypes.data, source.nbytes)

    def download(self, target: np.ndarray, source: Buffer) -> None:
        source.data.copy_to_host_async(target.ctypes.data, target.nbytes)

    def new_copy_queue(self) -> CopyQueue:
        return _StreamQueue(self._cupy.cuda)

    def mark(self) -> Marker:
        return self._cupy.cuda.get_current_stream().record(self._cupy.cuda.Event(disable_timing=True))

    def synchronize(self) -> None:
        self._cupy.cuda.get_current_stream().synchronize()
