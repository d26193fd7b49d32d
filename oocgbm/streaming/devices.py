"""Chooses the device that a run computes on, and finds its budgets."""

import functools
import os
from collections.abc import Sequence

from oocgbm.errors import ParameterError
from oocgbm.params import Params
from oocgbm.progress import log
from oocgbm.resources import format_bytes, host_budget, thread_count
from oocgbm.streaming.plan import Budgets, Tier
from oocgbm.streaming.tile_cache import TileCache
from oocgbm_kernels import Device, DeviceError
from oocgbm_kernels.cpu.device import CpuDevice
from oocgbm_kernels.cuda.device import SHARED_MEMORY_VARIABLE, CudaDevice, list_gpus

_SHARE_OF_FREE_GPU_MEMORY = 0.9
# An integrated GPU's memory is the RAM, so by default it gets this share of `host_memory`.
_INTEGRATED_SHARE = 0.75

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


def find_budgets(params: Params, device: Device, caches: Sequence[TileCache]) -> Budgets:
    """What `caches` hold counts as free, since the run will keep or drop it."""
    on_device, on_host = (sum(cache.held_bytes(tier) for cache in caches) for tier in (Tier.DEVICE, Tier.HOST))
    host_bytes = host_budget(params)
    if host_bytes != params.host_memory:
        host_bytes += on_host + (on_device if device.is_host or device.is_integrated else 0)
    gpu_bytes = None
    if device.is_integrated:
        limit = f"this GPU's memory is RAM, and comes out of the {format_bytes(host_bytes)} of host_memory"
        gpu_bytes = _gpu_budget(params, int(host_bytes * _INTEGRATED_SHARE), host_bytes - 1, limit)
        host_bytes -= gpu_bytes
    elif not device.is_host:
        free = device.free_bytes() + on_device
        limit = f"the GPU has only {format_bytes(free)} free"
        gpu_bytes = _gpu_budget(params, int(free * _SHARE_OF_FREE_GPU_MEMORY), free, limit)
    return Budgets(gpu_bytes, host_bytes, thread_count(params), device.kernels.row_list_bytes, device.is_integrated)


def _gpu_budget(params: Params, default: int, most: int, limit: str) -> int:
    """`limit` says why `gpu_memory` cannot be more than `most`."""
    if params.gpu_memory is None:
        return default
    if params.gpu_memory <= most:
        return params.gpu_memory
    log.warning("gpu_memory is %s, but %s; using %s", format_bytes(params.gpu_memory), limit, format_bytes(default))
    return default
