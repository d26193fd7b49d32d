import sys

import pytest

from oocgbm.doctor.diagnosis import diagnose, explain_failure
from oocgbm.doctor.installation import Installation, find_installation
from oocgbm_kernels import DeviceMemoryError

TOO_NEW = "raise RuntimeError('cudaErrorInsufficientDriver: CUDA driver version is insufficient')"
INSTALL_12, INSTALL_13 = (f'pip install "cupy-cuda{cuda}x[ctk]>=14"' for cuda in (12, 13))


def only_finding(timeout=60):
    (finding,) = diagnose(find_installation(timeout))
    return f"{finding.level}: {finding.text} -> {finding.remedy}"


@pytest.mark.parametrize(
    ("nvidia_smi", "install"),
    [
        ({"driver": "535.104.05", "newer": ""}, INSTALL_12),
        ({"driver": "580.65"}, INSTALL_13),
        ({"driver": "580.65", "newer": ", 6.1, 16, 16, [N/A]"}, INSTALL_12),
    ],
)
def test_a_gpu_without_cupy_gets_the_package_for_its_driver_and_card(machine, nvidia_smi, install):
    machine.nvidia_smi(**nvidia_smi)
    assert only_finding() == f"advice: There is a GPU, but CuPy is not installed, so the CPU is used. -> {install}"


def test_the_wrong_cupy_for_the_driver(machine):
    machine.nvidia_smi()
    machine.cupy("cupy-cuda13x", on_count=TOO_NEW)
    assert only_finding() == (
        "fault: This CuPy needs CUDA 13, but driver 570.86 runs CUDA 12. "
        f"-> pip uninstall -y cupy-cuda13x; {INSTALL_12}"
    )


@pytest.mark.parametrize(("on_import", "level"), [("", "advice"), ("raise AttributeError('_core')", "fault")])
def test_two_cupys(machine, on_import, level):
    machine.nvidia_smi()
    machine.cupy("cupy-cuda12x", "cupy-cuda13x", on_import=on_import)
    finding = only_finding()
    assert finding.startswith(f"{level}: cupy-cuda12x and cupy-cuda13x are installed together")
    assert finding.endswith(f"pip uninstall -y cupy-cuda12x cupy-cuda13x; {INSTALL_12}")


def test_a_cupy_that_lacks_a_library(machine):
    machine.nvidia_smi()
    machine.cupy("cupy-cuda12x", on_import="raise ImportError('\\n=====\\nlibnvrtc.so.12: cannot open\\n=====')")
    assert only_finding().startswith(
        "fault: There is a GPU, but CuPy cannot use it: libnvrtc.so.12: cannot open -> pip"
    )


def test_an_old_driver(machine):
    machine.nvidia_smi(driver="470.256", newer="")
    machine.cupy("cupy-cuda12x", on_count=TOO_NEW)
    assert (
        only_finding() == "fault: Driver 470.256 is too old for CUDA 12. -> update the driver to version 525 or later"
    )


@pytest.mark.parametrize(
    ("mask", "said"),
    [("", "advice: CUDA_VISIBLE_DEVICES='' hides every card"), ("1", "note: CUDA_VISIBLE_DEVICES='1' shows 1 of 2")],
)
def test_hidden_cards(machine, monkeypatch, mask, said):
    machine.nvidia_smi(cards="A B")
    machine.cupy("cupy-cuda12x")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    assert only_finding().startswith(said)


@pytest.mark.parametrize(
    ("has_card", "complaint", "said"),
    [
        (False, "NVIDIA-SMI has failed because it couldn't communicate with the driver", "note: No NVIDIA GPU"),
        (True, "NVIDIA-SMI has failed because it couldn't communicate with the driver", "advice: There is an NVIDIA"),
        (True, "Failed to initialize NVML: Driver/library version mismatch", "fault: The driver was updated"),
        (True, "Unable to determine the device handle for GPU0: Unknown Error", "fault: nvidia-smi fails: Unable"),
    ],
)
def test_a_driver_that_does_not_answer(machine, has_card, complaint, said):
    machine.nvidia_smi(script=f'echo "{complaint}"; exit 9')
    if has_card:
        machine.card_on_bus()
    assert only_finding().startswith(said)


def test_a_crashing_driver(machine):
    machine.nvidia_smi()
    machine.cupy("cupy-cuda12x", on_count="print('last words', flush=True); os.kill(os.getpid(), 9)")
    assert only_finding().startswith(
        "fault: CUDA does not work: it crashed while loading CuPy and the driver (SIGKILL): last words."
    )


def test_a_hanging_driver(machine):
    machine.nvidia_smi(script="exec /bin/sleep 600")
    machine.cupy("cupy-cuda12x", on_count="import time; time.sleep(600)")
    smi, cuda = diagnose(find_installation(timeout=0.5))
    assert (smi.level, smi.text) == ("fault", "nvidia-smi fails: it hung for more than 0.5 s")
    assert (cuda.level, cuda.remedy.split(";")[0]) == ("fault", "restart the machine")
    assert "it hung while" in cuda.text


def test_a_card_s_own_troubles(machine):
    machine.nvidia_smi(newer=", 8.6, 4, 16, 3")
    machine.cupy("cupy-cuda12x")
    assert [finding[:2] for finding in diagnose(find_installation(60))] == [
        ("fault", "Card 0 of nvidia-smi (Card A) has had 3 uncorrected memory errors."),
        ("advice", "Card 0 of nvidia-smi (Card A) uses 4 of its 16 PCIe lanes."),
    ]


def test_an_apple_machine(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert only_finding().startswith("note: Apple machines have no CUDA, so the CPU is used")


@pytest.mark.parametrize(
    ("failure", "level", "remedy"),
    [
        (DeviceMemoryError("GPU 0 is full"), "advice", "nvidia-smi lists"),
        (RuntimeError("cudaErrorMemoryAllocation: out of memory"), "advice", "nvidia-smi lists"),
        (RuntimeError("libnvrtc.so.12: cannot open shared object file"), "fault", "pip install"),
        (RuntimeError("cudaErrorIllegalAddress"), "fault", "restart"),
    ],
)
def test_a_busy_gpu_is_told_from_a_broken_one(failure, level, remedy):
    finding = explain_failure(Installation(driver="570", gpus=["Card A"]), 0, failure)
    assert (finding.level, finding.remedy[: len(remedy)]) == (level, remedy)
