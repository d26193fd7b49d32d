"""Chooses the device that a run computes on. Only this module and the doctor name a GPU back end."""

import functools
import os
import weakref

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
"""The bytes per row of a GPU's lists of each node's rows. The planner needs it even on a machine with no GPU."""

open_cpu = functools.cache(CpuDevice)
"""Returns the CPU as a device with this many threads."""
_opened_gpus = weakref.WeakSet[Device]()


class _NoSuchGpu(DeviceError, ParameterError):
    """The GPU that was asked for is absent. This is a `LightGBMError` too, which scripts catch to use the CPU."""


@functools.cache
def _open_gpu(gpu_id: int, shared_memory_limit: str | None) -> CudaDevice:
    """Open the GPU `gpu_id`, once per process, so that a later run finds the tiles that an earlier one left on it.
    `shared_memory_limit` is OOCGBM_SHARED_MEMORY_KB, passed only so that a new value opens the GPU afresh."""
    return CudaDevice(gpu_id)


def has_opened_a_gpu() -> bool:
    """Return whether this process has paid for starting CUDA."""
    return bool(_opened_gpus)


def check_device(params: Params | Resources) -> Device | str:
    """Return the device to train on, or a text saying why `auto` found no GPU. Raise if a requested GPU is absent."""
    if params.device_type == "cpu":
        return open_cpu(thread_count(params))
    try:
        list_gpus()
    except DeviceError as reason:
        if params.device_type == "cuda":
            raise _NoSuchGpu(f"device_type=cuda needs a GPU, but {reason}") from None
        if params.gpu_device_id[0] > 0:
            raise _NoSuchGpu(f"gpu_device_id={params.gpu_device_id[0]} does not exist: {reason}") from None
        return str(reason)
    device = _open_gpu(params.gpu_device_id[0], os.environ.get(SHARED_MEMORY_VARIABLE))
    _opened_gpus.add(device)
    return device


def choose_device(params: Params | Resources) -> Device:
    """Return the device to train on. If `device_type=auto` finds no GPU, log why and return the CPU."""
    device = check_device(params)
    if isinstance(device, str):
        log.info("Using the CPU, because %s", device)
        return open_cpu(thread_count(params))
    return device


def open_gpu_binner(device_id: int, threads: int) -> Binner:
    """Return an object that turns the values of CuPy arrays on the GPU `device_id` into bins."""
    from oocgbm_kernels.cuda.binning import CudaBinner

    return CudaBinner(device_id, threads)


def gpu_addresses() -> list[str]:
    """Return the PCI address and UUID of each visible GPU, in order of id. Unlike ids, all processes agree on them."""
    try:
        return list_gpu_addresses()
    except DeviceError:
        return []
