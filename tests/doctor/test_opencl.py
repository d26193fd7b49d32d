"""The doctor's checks of OpenCL devices."""

import functools
import json

import pytest

from command_line import call, succeeded
from oocgbm.cli.doctor import summarize
from oocgbm.doctor.opencl import examine_opencl, probe_opencl
from oocgbm.params import Params
from oocgbm_kernels.opencl import launcher
from oocgbm_kernels.opencl.kernels import OpenClKernels
from oocgbm_kernels.opencl.sources import Source, read_program

pytestmark = pytest.mark.opencl


def test_the_chosen_device_gets_all_the_checks_of_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr("oocgbm.doctor.examination._TRIAL_STORE_BYTES", 1 << 20)
    result = call("doctor", tmp_path, "--json", "device_type=opencl", "gpu_memory=32MB", "host_memory=96MB")
    facts = json.loads(succeeded(result).stdout)
    device, summary = facts["opencl"][0], summarize(facts)
    assert len(device["checks"]) >= 7
    assert all(device["checks"].values())
    for line in (f"OpenCL  {device['id']} {device['name']}", "ok    self-test", "Training uses OpenCL device"):
        assert line in summary
    assert "the CPU is used" not in summary


def test_a_device_that_fails_the_self_test_is_listed_and_not_chosen(monkeypatch):
    monkeypatch.setattr(OpenClKernels, "build_histograms", lambda *_: None)
    device = list(probe_opencl(True, -1, 0))[-1]["devices"][0]
    assert device["failure"].endswith("with wrong histograms")
    assert "is_chosen" not in device


def test_a_driver_that_ends_the_sweep_over_bins_early_fails_the_self_test(monkeypatch):
    text, parameters = read_program(has_float64=True)
    broken = Source(text.replace("steps = high - low;", "steps = (high - low) / 2;"), parameters)
    monkeypatch.setattr(launcher, "read_program", lambda _: broken)
    monkeypatch.setattr(launcher, "_build", functools.cache(launcher._build.__wrapped__))
    device = list(probe_opencl(True, -1, 0))[-1]["devices"][0]
    assert device["failure"].endswith("with wrong splits")


def test_a_device_that_was_asked_for_and_is_absent_is_a_fault():
    _, (finding,) = examine_opencl(Params.parse({"device_type": "opencl", "gpu_platform_id": 99}))
    assert finding.level == "fault"
    assert "gpu_platform_id=99 gpu_device_id=0 does not exist" in finding.text
