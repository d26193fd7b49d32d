"""Every kernel is tested on every device, against plain NumPy or hand-worked values."""

import pytest

from oocgbm_kernels.cpu.device import CpuDevice
from oocgbm_kernels.cuda.device import SHARED_MEMORY_VARIABLE, CudaDevice
from oocgbm_kernels.opencl.device import OpenClDevice
from oocgbm_kernels.opencl.discovery import LIMITS_VARIABLE, list_devices


@pytest.fixture(
    params=[
        *("cpu-1", "cpu-3"),
        *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "cuda-48")),
        *(pytest.param(name, marks=pytest.mark.opencl) for name in ("opencl", "opencl-apple")),
    ]
)
def device(request, monkeypatch):
    kind, _, setting = request.param.partition("-")
    if kind == "cuda":
        monkeypatch.setenv(SHARED_MEMORY_VARIABLE, setting)
        device = CudaDevice()
    elif kind == "opencl":
        monkeypatch.setenv(LIMITS_VARIABLE, setting)
        device = OpenClDevice(list_devices()[0])
    else:
        device = CpuDevice(int(setting))
    if request.param == "cuda-48":
        assert device.histogram_columns == 16
    with device.activate():
        yield device
