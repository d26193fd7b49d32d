"""How much GPU memory and RAM a run may use."""

from collections.abc import Sequence

from oocgbm.runtime.progress import log
from oocgbm.runtime.resources import Resources, format_bytes, host_budget, thread_count
from oocgbm.streaming.plan import Budgets, Tier
from oocgbm.streaming.tile_cache import TileCache
from oocgbm_kernels import Device

_SHARE_OF_FREE_GPU_MEMORY = 0.9
# An integrated GPU's memory is the RAM, so by default it gets this share of `host_memory`.
_INTEGRATED_SHARE = 0.75


def find_budgets(resources: Resources, device: Device, caches: Sequence[TileCache]) -> Budgets:
    """What `caches` hold counts as free, since the run will keep or drop it."""
    on_device, on_host = (sum(cache.held_bytes(tier) for cache in caches) for tier in (Tier.DEVICE, Tier.HOST))
    host_bytes = host_budget(resources)
    if host_bytes != resources.host_memory:
        host_bytes += on_host + (on_device if device.is_host or device.is_integrated else 0)
    gpu_bytes = None
    if device.is_integrated:
        limit = f"this GPU's memory is RAM, and comes out of the {format_bytes(host_bytes)} of host_memory"
        gpu_bytes = _gpu_budget(resources, int(host_bytes * _INTEGRATED_SHARE), host_bytes - 1, limit)
        host_bytes -= gpu_bytes
    elif not device.is_host:
        free = device.free_bytes() + on_device
        limit = f"the GPU has only {format_bytes(free)} free"
        gpu_bytes = _gpu_budget(resources, int(free * _SHARE_OF_FREE_GPU_MEMORY), free, limit)
    return Budgets(gpu_bytes, host_bytes, thread_count(resources), device.kernels.row_list_bytes, device.is_integrated)


def _gpu_budget(resources: Resources, default: int, most: int, limit: str) -> int:
    """`limit` says why `gpu_memory` cannot be more than `most`."""
    if resources.gpu_memory is None:
        return default
    if resources.gpu_memory <= most:
        return resources.gpu_memory
    log.warning("gpu_memory is %s, but %s; using %s", format_bytes(resources.gpu_memory), limit, format_bytes(default))
    return default
