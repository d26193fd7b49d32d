"""Chooses the device that a run computes on. Only this module and the doctor name a GPU back end."""

import contextlib
import functools
import importlib.util
import os
import sys
import weakref
from collections.abc import Iterator

from oocgbm.errors import ParameterError
from oocgbm.params import Params
from oocgbm.runtime.progress import log
from oocgbm.runtime.resources import Resources, thread_count
from oocgbm_kernels import Device, DeviceError
from oocgbm_kernels.binning import Binner
from oocgbm_kernels.cpu.device import CpuDevice
from oocgbm_kernels.cuda.device import SHARED_MEMORY_VARIABLE, CudaDevice, list_gpu_addresses, list_gpus
from oocgbm_kernels.cuda.kernels import CudaKernels
from oocgbm_kernels.opencl.device import OpenClDevice
from oocgbm_kernels.opencl.discovery import LIMITS_VARIABLE, FoundDevice, list_devices, may_have_gpu, pick_device
from oocgbm_kernels.opencl.self_test import self_test

GPU_ROW_LIST_BYTES = CudaKernels.row_list_bytes
"""The bytes per row of a GPU's lists of each node's rows. The planner needs it even on a machine with no GPU."""

# The ends of an OpenCL device's arenas stay unused. A plan's own slack covers those in the first part of a budget.
_PART_FOR_ARENAS, _BUDGET_WITHIN_SLACK = 12, 1 << 29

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
    reasons = []
    if params.device_type != "opencl":
        try:
            list_gpus()
        except DeviceError as reason:
            reasons.append(str(reason))
        else:
            device = _open_gpu(params.gpu_device_id[0], os.environ.get(SHARED_MEMORY_VARIABLE))
            _opened_gpus.add(device)
            return device
    if params.device_type in ("gpu", "opencl") or (params.device_type == "auto" and _may_have_opencl_gpu()):
        try:
            return _use_opencl(params)
        except DeviceError as reason:
            reasons.append(str(reason))
    why = "; and ".join(reasons)
    if params.device_type != "auto":
        needed = "a device" if params.device_type == "opencl" else "a GPU"
        raise _NoSuchGpu(f"device_type={params.device_type} needs {needed}, but {why}")
    if params.gpu_device_id[0] > 0:
        raise _NoSuchGpu(f"gpu_device_id={params.gpu_device_id[0]} does not exist: {why}")
    return why


def _may_have_opencl_gpu() -> bool:
    return importlib.util.find_spec("pyopencl") is not None and may_have_gpu()


def _use_opencl(params: Params | Resources) -> Device:
    """Return the OpenCL device that `params` pick. Only `device_type=opencl` may pick one that is not a GPU."""
    usable = [device for device in list_devices() if device.is_gpu or params.device_type == "opencl"]
    if not usable:
        raise DeviceError("OpenCL finds no GPU")
    found = pick_device(usable, params.gpu_platform_id, params.gpu_device_id[0])
    device = _open_opencl(found, os.environ.get(LIMITS_VARIABLE))
    if isinstance(device, str):
        raise DeviceError(device)
    device.use_threads(thread_count(params))
    return device


@functools.cache
def _open_opencl(found: FoundDevice, limits: str | None) -> OpenClDevice | str:
    """Open and test a device once per process, as `_open_gpu` does. Return it, or why it cannot be used."""
    try:
        self_test(device := OpenClDevice(found))
    except DeviceError as failure:
        return str(failure)
    return device


def largest_buffer(device: Device) -> int:
    """Return the most bytes in one of the device's buffers. Only OpenCL has a limit below the size of its memory."""
    return device.arenas.largest if isinstance(device, OpenClDevice) else sys.maxsize


def plannable_bytes(device: Device, budget: int) -> int:
    """Return how much of a `budget` of the device's memory a plan may fill."""
    return budget - isinstance(device, OpenClDevice) * max(budget - _BUDGET_WITHIN_SLACK, 0) // _PART_FOR_ARENAS


@contextlib.contextmanager
def keeping_to(device: Device, planned: int, budget: int) -> Iterator[int]:
    """Hold a run to its `budget` on a device whose memory comes in arenas. Yield the bytes that those may still gain.

    Other devices take no more than the `planned` bytes anyway.
    """
    if not isinstance(device, OpenClDevice):
        yield sys.maxsize
        return
    with device.arenas.keeping_to(planned, budget):
        device.reset_peak()
        yield device.arenas.limit - device.arenas.held_bytes


def demands_cuda(params: Params) -> bool:
    """Return whether `device_type` insists on a GPU, and gets it through CUDA. Raise if a requested GPU is absent."""
    return params.device_type not in ("auto", "cpu") and choose_device(params).kind == "cuda"


def choose_device(params: Params | Resources, is_quiet: bool = False) -> Device:
    """Return the device to train on. If `device_type=auto` finds no GPU, return the CPU, and log why unless quiet."""
    device = check_device(params)
    if isinstance(device, str):
        if not is_quiet:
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
