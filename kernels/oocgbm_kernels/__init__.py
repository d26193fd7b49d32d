"""Arithmetic on buffers, for each kind of device. It is internal to oocgbm, with no promise of stability.

Start with `protocol.py`, and the tables that it names in `records.py`. `cpu/`, `cuda/` and `opencl/` are the back ends,
and give bit-identical results. To add a back end:

1. In a folder beside them, implement `protocol.Device`, which owns memory and copies, and its `Kernels`, and
   the kernels of `metric_protocol.py`, `survival_protocol.py` and `forest_protocol.py`.
2. Add its name to the values of `device_type` in `oocgbm/params/table.py`, and its library and a test marker
   to `pyproject.toml`. Run `scripts/write_parameter_reference.py`.
3. Teach `oocgbm/runtime/devices.py` to open it, to try it under `auto`, and to list its cards for clusters.
   `tests/conftest.py` patches `list_gpus` and `_open_gpu` there, to simulate a GPU.
4. Add it to the `device` fixture of `tests/kernels/conftest.py`, which checks every kernel, and to the fixtures
   in `tests/conftest.py`, under a marker of its own: `gpu` means CUDA. `tests/test_architecture.py` says which modules
   may import a back end.

Training then works. These still assume CUDA: prediction on a GPU; `oocgbm plan` for an absent GPU; workers
with cards of two kinds (`oocgbm/dask_cluster/machines.py`); and the binning of arrays that are already on the device,
which takes a `binning.Binner` and a case in `oocgbm/readers/source.py`.
"""

from oocgbm_kernels.protocol import Device, DeviceError, DeviceMemoryError

__all__ = ["Device", "DeviceError", "DeviceMemoryError"]
