"""Which OpenCL device `device_type`, `gpu_platform_id` and `gpu_device_id` pick."""

import functools
import sys

import pytest

import oocgbm
from oocgbm.params import Params
from oocgbm.runtime import devices
from oocgbm_kernels.opencl.discovery import LIMITS_VARIABLE, FoundDevice, list_devices, pick_device
from oocgbm_kernels.opencl.kernels import OpenClKernels


def choose(**settings):
    return devices.choose_device(Params.parse(settings))


@pytest.fixture
def machine(monkeypatch):
    """Returns a function that leaves no CUDA, and one OpenCL device that is, or is not, a GPU."""
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(devices, "may_have_gpu", lambda: True)
    monkeypatch.setattr(devices, "_open_opencl", functools.cache(devices._open_opencl.__wrapped__))
    return lambda is_gpu: monkeypatch.setattr(
        devices, "list_devices", lambda: [list_devices()[0]._replace(is_gpu=is_gpu)]
    )


@pytest.mark.opencl
def test_only_opencl_takes_a_device_that_is_no_gpu(machine):
    machine(is_gpu=False)
    assert (choose().kind, choose(device_type="opencl").kind) == ("cpu", "opencl")
    with pytest.raises(oocgbm.ParameterError, match=r"device_type=gpu needs a GPU, but .*; and OpenCL finds no GPU"):
        choose(device="gpu")


@pytest.mark.opencl
def test_auto_and_gpu_take_an_opencl_gpu_and_cuda_does_not(machine):
    machine(is_gpu=True)
    assert choose().kind == "opencl"
    assert choose(device="gpu") is choose()
    assert not devices.demands_cuda(Params.parse({"device": "gpu"}))
    with pytest.raises(oocgbm.ParameterError, match="device_type=cuda needs a GPU"):
        choose(device="cuda")


@pytest.mark.opencl
def test_a_gpu_that_fails_its_self_test_is_not_used(machine, monkeypatch, caplog):
    machine(is_gpu=True)
    monkeypatch.setattr(OpenClKernels, "build_histograms", lambda *_: None)
    assert choose().kind == "cpu"
    assert caplog.messages[0].endswith("(OpenCL) fails its self-test, with wrong histograms")
    with pytest.raises(oocgbm.ParameterError, match="fails its self-test"):
        choose(device="opencl")


@pytest.mark.opencl
def test_apples_limits_can_be_imposed(machine, monkeypatch):
    monkeypatch.setenv(LIMITS_VARIABLE, "apple")
    limits = choose(device="opencl").launcher.limits
    assert (limits.local_bytes, limits.has_float64, limits.has_int64_atomics) == (32768, False, False)
    monkeypatch.setenv(LIMITS_VARIABLE, "pear")
    with pytest.raises(oocgbm.DeviceError, match=f"{LIMITS_VARIABLE} must be apple or empty, not 'pear'"):
        choose(device="opencl")


def test_without_pyopencl_only_a_request_for_it_says_so(machine, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "pyopencl", None)
    assert choose().kind == "cpu"
    assert "OpenCL" not in caplog.text
    with pytest.raises(oocgbm.ParameterError, match=r"PyOpenCL is not installed; run pip install \"oocgbm\[opencl\]"):
        choose(device="opencl")


def test_devices_are_numbered_within_a_platform_or_else_through_all():
    found = [FoundDevice(*ids, name, True, False, None) for *ids, name in [(1, 0, "A"), (1, 1, "B"), (0, 0, "C")]]
    assert [pick_device(found, *ids).name for ids in [(-1, 0), (-1, 2), (0, 0), (1, 1)]] == list("ACCB")
    with pytest.raises(oocgbm.DeviceError) as raised:
        pick_device(found, 0, 1)
    assert str(raised.value) == (
        "gpu_platform_id=0 gpu_device_id=1 does not exist; the OpenCL devices, as platform:device, are: "
        "1:0 (A), 1:1 (B), 0:0 (C)"
    )
