"""Chooses the device that a run computes on. Only this module and the doctor name a GPU back end."""

import functools
import os

from oocgbm.errors import ParameterError
from oocgbm.params import Params
from oocgbm.runtime.progress import log
from oocgbm.runtime.resources import Resources, thread_count
from oocgbm_kernels import Device, DeviceError
from oocgbm_kernels.binning import Binner
from oocgbm_kernels.cpu.device import CpuDevice
from oocgbm_kernels.cuda.device import SHARED_MEMORY_VARIABLE, CudaDevice, list_gpu_addresses, list_gpus
from oocgbm_kernels.cuda.kernels import CudaKernels

GPU_ROW_LIST_BYTES = CudaKernels.row_list_bytes
"""The bytes a row takes when a GPU lists each node's rows, for planning a run on a GPU that this machine lacks."""

_open_cpu = functools.cache(CpuDevice)


class _NoSuchGpu(DeviceError, ParameterError):
    """The GPU that was asked for is absent. This is a `LightGBMError` too, which scripts catch to use the CPU."""


@functools.cache
def _open_gpu(gpu_id: int, shared_memory_limit: str | None) -> CudaDevice:
    """Open a GPU, reusing the object so that a later run finds the tiles that an earlier one cached on it.
    `shared_memory_limit`, the value of OOCGBM_SHARED_MEMORY_KB, only keys the cache."""
    return CudaDevice(gpu_id)


def check_device(params: Params | Resources) -> Device | str:
    """Return the device to train on, or why `device_type=auto` finds no GPU. Raise if a requested GPU is absent."""
    if params.device_type == "cpu":
        return _open_cpu(thread_count(params))
    try:
        list_gpus()
    except DeviceError as reason:
        if params.device_type == "cuda":
            raise _NoSuchGpu(f"device_type=cuda needs a GPU, but {reason}") from None
        if params.gpu_device_id[0] > 0:
            raise _NoSuchGpu(f"gpu_device_id={params.gpu_device_id[0]} does not exist: {reason}") from None
        return str(reason)
    return _open_gpu(params.gpu_device_id[0], os.environ.get(SHARED_MEMORY_VARIABLE))


def choose_device(params: Params | Resources) -> Device:
    """Return the device to train on. If `device_type=auto` finds no GPU, log why and return the CPU."""
    device = check_device(params)
    if isinstance(device, str):
        log.info("Using the CPU, because %s", device)
        return _open_cpu(thread_count(params))
    return device


def open_gpu_binner(device_id: int, threads: int) -> Binner:
    """Return a binner for CuPy arrays that lie on the GPU `device_id`."""
    from oocgbm_kernels.cuda.binning import CudaBinner

    return CudaBinner(device_id, threads)


def gpu_addresses() -> list[str]:
    """Return a name for each usable GPU, in order of id. A GPU has the same name in every process."""
    try:
        return list_gpu_addresses()
    except DeviceError:
        return []
