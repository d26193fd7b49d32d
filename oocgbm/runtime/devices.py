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
"""For planning a run on a GPU that this machine lacks."""

_open_cpu = functools.cache(CpuDevice)


class _NoSuchGpu(DeviceError, ParameterError):
    """Scripts catch `LightGBMError` to fall back to the CPU."""


@functools.cache
def _open_gpu(gpu_id: int, shared_memory_limit: str | None) -> CudaDevice:
    """One object for each GPU, so that cached tiles are recognised as its own."""
    return CudaDevice(gpu_id)


def check_device(params: Params | Resources) -> Device | str:
    """The device to train on, or why `auto` finds no GPU. Raises if one that was asked for is not there."""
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
    device = check_device(params)
    if isinstance(device, str):
        log.info("Using the CPU, because %s", device)
        return _open_cpu(thread_count(params))
    return device


def open_gpu_binner(device_id: int, threads: int) -> Binner:
    """A binner for CuPy arrays that lie on this GPU."""
    from oocgbm_kernels.cuda.binning import CudaBinner

    return CudaBinner(device_id, threads)


def gpu_addresses() -> list[str]:
    """A name for each visible GPU, by id, that is the same in every process. Empty if there is no usable GPU."""
    try:
        return list_gpu_addresses()
    except DeviceError:
        return []
