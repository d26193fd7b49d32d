"""Lists the OpenCL devices and what they can do, and picks one by `gpu_platform_id` and `gpu_device_id`."""

import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

from oocgbm_kernels.protocol import DeviceError

LIMITS_VARIABLE = "OOCGBM_OPENCL_LIMITS"
"""Set this environment variable to `apple` to use no more of any device than Apple's GPUs have."""

LOCAL_BYTES = 32 * 1024
"""The local memory that the kernels need, which is what OpenCL 1.2 promises."""

_MOST_ITEMS, _LEAST_ITEMS = 256, 32
_GPU_FILES = ("dri/render*", "kfd", "nvidia*", "dxg", "mali*", "kgsl*")


class Limits(NamedTuple):
    """What the kernels may use of a device."""

    items: int
    """The items in a work-group, which is a power of two."""
    local_bytes: int
    has_float64: bool
    has_int64_atomics: bool
    divides_exactly: bool
    """Whether the device can round a float32 quotient correctly."""


class FoundDevice(NamedTuple):
    """One OpenCL device, with its numbers as `gpu_platform_id` and `gpu_device_id`."""

    platform_id: int
    device_id: int
    name: str
    is_gpu: bool
    is_integrated: bool
    handle: Any

    def __str__(self) -> str:
        return f"OpenCL device {self.platform_id}:{self.device_id} ({self.name})"


def may_have_gpu() -> bool:
    """Returns False if this is Linux and no GPU's driver is running. That is far quicker to learn than from OpenCL."""
    return sys.platform != "linux" or any(any(Path("/dev").glob(pattern)) for pattern in _GPU_FILES)


def import_pyopencl() -> Any:
    try:
        import pyopencl
    except Exception as error:  # A broken installation fails in many ways.
        if isinstance(error, ModuleNotFoundError) and error.name == "pyopencl":
            raise DeviceError('PyOpenCL is not installed; run pip install "oocgbm[opencl]"') from error
        raise DeviceError(f"PyOpenCL does not load: {error}") from error
    return pyopencl


def list_devices() -> list[FoundDevice]:
    """Returns all the devices: cards, then integrated GPUs, then the rest. Raises `DeviceError` if there are none."""
    cl, found, failure = import_pyopencl(), [], ""
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        raise DeviceError("no OpenCL driver is installed") from None
    for platform_id, platform in enumerate(platforms):
        try:
            for device_id, device in enumerate(platform.get_devices()):
                kinds = bool(device.type & cl.device_type.GPU), bool(device.host_unified_memory)
                found.append(FoundDevice(platform_id, device_id, device.name.strip(), *kinds, device))
        except cl.Error as error:  # One maker's driver may be installed without its card.
            failure = f" ({error})"
    if not found:
        raise DeviceError(f"OpenCL finds no device{failure}")
    return sorted(found, key=lambda device: (not device.is_gpu, device.is_integrated))


def pick_device(devices: list[FoundDevice], platform_id: int, device_id: int) -> FoundDevice:
    """Returns a device by its numbers. If `platform_id` is negative, `device_id` counts through all the `devices`."""
    for index, device in enumerate(devices):
        if (platform_id, device_id) in ((-1, index), device[:2]):
            return device
    asked = f"gpu_platform_id={platform_id} " * (platform_id >= 0) + f"gpu_device_id={device_id}"
    listed = ", ".join(f"{device.platform_id}:{device.device_id} ({device.name})" for device in devices)
    raise DeviceError(f"{asked} does not exist; the OpenCL devices, as platform:device, are: {listed}")


def find_limits(found: FoundDevice) -> Limits:
    """Asks a device for its limits, and applies LIMITS_VARIABLE. Raises `DeviceError` if they are too low."""
    device, config = found.handle, import_pyopencl().device_fp_config
    imposed = os.environ.get(LIMITS_VARIABLE, "").strip().lower()
    if imposed not in ("", "apple"):
        raise DeviceError(f"{LIMITS_VARIABLE} must be apple or empty, not {imposed!r}")
    items = min(device.max_work_group_size, device.max_work_item_sizes[0], _MOST_ITEMS)
    needs = {
        "OpenCL C 1.2": not device.opencl_c_version.startswith(("OpenCL C 1.0", "OpenCL C 1.1")),
        "the full profile": device.profile == "FULL_PROFILE",
        "little-endian memory": device.endian_little,
        "32 KB of local memory": device.local_mem_size >= LOCAL_BYTES,
        f"work-groups of {_LEAST_ITEMS} items": items >= _LEAST_ITEMS,
    }
    if lacks := [need for need, is_met in needs.items() if not is_met]:
        raise DeviceError(f"{found} lacks {' and '.join(lacks)}")
    extensions = [] if imposed else device.extensions.split()
    return Limits(
        1 << items.bit_length() - 1,
        LOCAL_BYTES if imposed else device.local_mem_size,
        "cl_khr_fp64" in extensions,
        "cl_khr_int64_base_atomics" in extensions,
        bool(device.single_fp_config & config.CORRECTLY_ROUNDED_DIVIDE_SQRT),
    )
