"""Arithmetic on buffers, as CUDA kernels and their CPU twins. Internal to oocgbm, with no promise of stability."""

from oocgbm_kernels.protocol import Device, DeviceError, DeviceMemoryError

__all__ = ["Device", "DeviceError", "DeviceMemoryError"]
