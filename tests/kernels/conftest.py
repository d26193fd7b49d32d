"""Every kernel is tested on every device, against plain NumPy or hand-worked values."""

import pytest

from oocgbm_kernels.cpu.device import CpuDevice
from oocgbm_kernels.cuda.device import SHARED_MEMORY_VARIABLE, CudaDevice


@pytest.fixture(params=["cpu-1", "cpu-3", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "cuda-48"))])
def device(request, monkeypatch):
    kind, _, number = request.param.partition("-")
    if kind == "cuda":
        monkeypatch.setenv(SHARED_MEMORY_VARIABLE, number)
    device = CpuDevice(int(number)) if kind == "cpu" else CudaDevice()
    if request.param == "cuda-48":
        assert device.histogram_columns == 16
    with device.activate():
        yield device
