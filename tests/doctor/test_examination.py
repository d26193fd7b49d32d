import json
import os

import numpy as np
import pytest

from command_line import call, error_of, succeeded
from oocgbm.cli.doctor import summarize
from oocgbm.doctor.examination import examine_gpus, timing_disk
from oocgbm.doctor.known_models import MODELS, grow, models_agree
from oocgbm.doctor.probes import checksums_agree, memory_holds_patterns
from oocgbm.params import Params
from oocgbm.runtime.devices import choose_device
from simulated_gpu import SimulatedGpu
from store_samples import Sample

REGRESSION = MODELS["8-bit bins, regression"]
# GPU 0 has a bit stuck in its memory, and then takes its process down. GPU 1 is sound.
TWO_GPUS = """
if devices := sys.modules.get("oocgbm.runtime.devices"):
    from simulated_gpu import SimulatedGpu
    gpus = [SimulatedGpu(), SimulatedGpu()]
    gpus[0].download = lambda target, source: gpus[0].upload(target, source | 4)
    gpus[0].kernels.checksum_ranges = lambda *_: os.kill(os.getpid(), 9)
    devices._open_gpu = lambda gpu_id, *_: gpus[gpu_id]
"""


@pytest.fixture(autouse=True)
def small_trial_store(monkeypatch):
    monkeypatch.setattr("oocgbm.doctor.examination._TRIAL_STORE_BYTES", 1 << 20)


def test_each_gpu_is_checked_whatever_the_others_do(machine, tmp_path):
    machine.nvidia_smi(cards="A B")
    machine.cupy("cupy-cuda12x", names=("Card A", "Card B"), on_import=TWO_GPUS)
    result = call("doctor", tmp_path, "--json", "gpu_memory=64MB", "host_memory=64MB")
    assert error_of(result).splitlines() == [
        "error: GPU 0 (Card A) does not work: it crashed while checking checksums (SIGKILL)",
        "error: GPU 0 (Card A) gives wrong results: memory.",
    ]
    facts = json.loads(result.stdout)
    faulty, sound = facts["gpus"]
    assert faulty["checks"] == {"memory": False}
    assert len(sound["checks"]) >= 7
    assert all(sound["checks"].values())
    assert min(sound["pcie_rate"], facts["system"]["kernel_rate"], facts["disk"]["write_rate"]) > 0
    assert facts["disk"]["read_rate"] > 0
    assert os.listdir(tmp_path) == ["machine"]
    summary = summarize(facts)
    for line in ("Driver  570.86", "Card 1  Card B; 8.59 GB; compute capability 8.6", "WRONG memory (64 MB)", "To do:"):
        assert line in summary
    assert "No fault" not in summary


def test_a_machine_without_a_gpu_has_no_fault(machine, tmp_path):
    Sample.random().write(tmp_path / "store")
    summary = succeeded(call("doctor", tmp_path / "store", "host_memory=64MB")).stdout
    for words in ("not installed", "No NVIDIA GPU was found, so the CPU is used", "too small", "No fault was found"):
        assert words in summary


def test_a_wrong_gpu_id_lists_those_that_exist(machine):
    machine.cupy("cupy-cuda12x", names=("Card A", "Card B"))
    _, (finding,) = examine_gpus(Params.parse({"gpu_device_id": 2}))
    assert finding[:2] == ("fault", "gpu_device_id=2 does not exist; the visible GPUs are: 0 (Card A), 1 (Card B).")


def test_a_path_that_is_no_folder_is_refused(tmp_path):
    assert "absent is neither a store nor a folder" in error_of(call("doctor", tmp_path / "absent"))


def test_a_damaged_store_is_a_fault(tmp_path):
    Sample.random(rows=20_000).write(tmp_path / "store")
    for chunk in (tmp_path / "store").glob("bins-*/c/0/0"):
        chunk.unlink()
    with timing_disk(tmp_path / "store", Params()) as finish:
        _, findings = finish()
    assert (findings[0].level, "c/0/0 is missing" in findings[0].text.replace(os.sep, "/")) == ("fault", True)


def test_aliased_memory_and_wrong_checksums_are_caught(monkeypatch):
    device = SimulatedGpu()
    one_buffer = device.empty(512, np.uint64)
    monkeypatch.setattr(device.kernels, "checksum_ranges", lambda extents: extents["size"])
    assert not checksums_agree(device)
    monkeypatch.setattr("oocgbm.doctor.probes._PATTERN_BYTES", 4096)
    monkeypatch.setattr(device, "empty", lambda *_: one_buffer)
    assert not memory_holds_patterns(device, 8192)


@pytest.mark.parametrize("paging_device", ["simulated"], indirect=True)
def test_a_kernel_that_is_slightly_wrong_is_caught(paging_device, monkeypatch):
    kernels = choose_device(Params.parse({"device_type": paging_device})).kernels
    add = kernels.add_leaf_values
    monkeypatch.setattr(kernels, "add_leaf_values", lambda nodes, values, *rest: add(nodes, values * 1.000001, *rest))
    assert not models_agree(Params.parse({"verbosity": -1}), REGRESSION)


@pytest.mark.parametrize("paging_device", ["simulated"], indirect=True)
def test_a_fault_that_training_heals_is_still_a_fault(paging_device, monkeypatch):
    kernels = choose_device(Params.parse({"device_type": paging_device})).kernels
    build = kernels.build_histograms

    def flip_a_bit_once(*arguments):
        build(*arguments)
        arguments[-1][0, 0, 0] ^= 1 << 20
        kernels.build_histograms = build

    monkeypatch.setattr(kernels, "build_histograms", flip_a_bit_once)
    assert not models_agree(Params.parse({"verbosity": -1}), REGRESSION)


def test_the_known_checksums_are_those_of_the_cpus_trees():
    params = Params.parse({"verbosity": -1, "device_type": "cpu"})
    found = {name: grow(params, model.settings) for name, model in MODELS.items()}
    assert found == {name: (model.checksum, []) for name, model in MODELS.items()}


@pytest.mark.parametrize("paging_device", ["simulated"], indirect=True)
def test_the_cpu_trains_only_if_the_checksum_differs(paging_device, monkeypatch):
    params, devices = Params.parse({"verbosity": -1, "device_type": paging_device}), []
    monkeypatch.setattr(
        "oocgbm.doctor.known_models.grow", lambda own, model: devices.append(own.device_type) or grow(own, model)
    )
    assert models_agree(params, REGRESSION)
    assert models_agree(params, REGRESSION._replace(checksum="another"))
    assert devices == ["cuda", "cuda", "cpu"]


@pytest.mark.gpu
def test_a_real_gpu_passes(tmp_path):
    facts = json.loads(succeeded(call("doctor", tmp_path, "--json")).stdout)
    assert facts["driver_cuda"] >= 12000
    assert facts["gpus"]
    for gpu in facts["gpus"]:
        assert len(gpu["checks"]) >= 7
        assert all(gpu["checks"].values())
        assert gpu["pcie_rate"] > 0


@pytest.mark.gpu
def test_a_real_gpu_that_is_hidden_is_no_fault(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    facts, findings = examine_gpus(Params.parse({}))
    assert facts["gpus"] == []
    assert all(finding.level != "fault" for finding in findings)
    assert not facts["cards"] or "hides every card" in findings[-1].text
