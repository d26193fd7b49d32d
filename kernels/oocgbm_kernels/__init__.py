"""Arithmetic on buffers, for each kind of device. It is internal to oocgbm, with no promise of stability.

Start with `protocol.py`, and the tables that it names in `records.py`. `cpu/` and `cuda/` are the back ends, and give
bit-identical results. A new back end is a folder beside them, and consists of:

1. a `protocol.Device`, which owns memory and copies, and its `protocol.Kernels`;
2. optionally a `binning.Binner`, to bin arrays that are already on that device;
3. one branch in `oocgbm/runtime/devices.py`, which opens it;
4. an entry in the `device` fixture of `tests/kernels/test_conformance.py`, which checks the kernels.
"""

from oocgbm_kernels.protocol import Device, DeviceError, DeviceMemoryError

__all__ = ["Device", "DeviceError", "DeviceMemoryError"]
