"""Names for GPUs that every process on a machine agrees on, however it numbers them."""

import ctypes
import sys
from typing import Any

from oocgbm_kernels.protocol import DeviceError

_UUID_BYTES = 16


def _load_driver() -> Any:
    """CuPy does not wrap `cuDeviceGetUuid_v2`."""
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def read_uuid(gpu_id: int) -> str:
    """CUDA must have started. A MIG instance has a UUID of its own, but its card's place on the bus."""
    driver, device, uuid = _load_driver(), ctypes.c_int(), ctypes.create_string_buffer(_UUID_BYTES)
    if status := driver.cuDeviceGet(ctypes.pointer(device), gpu_id) or driver.cuDeviceGetUuid_v2(uuid, device):
        raise DeviceError(f"the driver does not give the UUID of GPU {gpu_id} (CUDA error {status})")
    return uuid.raw.hex()
