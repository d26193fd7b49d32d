"""Chooses the device that a run computes on, and finds its budgets."""

import functools
import os

from oocgbm.errors import ParameterError
from oocgbm.params import Params
from oocgbm.runtime.progress import log
from oocgbm.runtime.resources import thread_count
from oocgbm_kernels import Device, DeviceError
from oocgbm_kernels.cpu.device import CpuDevice
from oocgbm_kernels.cuda.device import SHARED_MEMORY_VARIABLE, CudaDevice, list_gpus

_open_cpu = functools.cache(CpuDevice)


class _NoSuchGpu(DeviceError, ParameterError):
    """Scripts catch `LightGBMError` to fall back to the CPU."""


@functools.cache
def _open_gpu(gpu_id: int, shared_memory_limit: str | None) -> CudaDevice:
    """One object for each GPU, so that cached tiles are recognised as its own."""
    return CudaDevice(gpu_id)


def check_device(params: Params) -> Device | str:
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


def choose_device(params: Params) -> Device:
    device = check_device(params)
    if isinstance(device, str):
        log.info("Using the CPU, because %s", device)
        return _open_cpu(thread_count(params))
    return device
