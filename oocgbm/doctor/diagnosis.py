"""Turns what was found of the NVIDIA cards, driver and CuPy into faults and advice, such as why no GPU is usable."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from oocgbm.doctor.installation import Installation
from oocgbm_kernels import DeviceMemoryError

# For each major version of CUDA that CuPy is built for, this is the oldest driver that runs it.
_LEAST_DRIVER = {13: 580, 12: 525}
_LEAST_CUPY = 14
# CUDA 13 dropped the cards before Turing.
_LEAST_CAPABILITY_FOR_CUDA_13 = 7.5
_INSTALL_DRIVER = (
    f"install NVIDIA's driver, version {_LEAST_DRIVER[12]} or later; start a container with `--gpus all`, "
    "and ask a scheduler for a GPU"
)
_OPENCL = 'for an Apple, AMD or Intel GPU, pip install "oocgbm[opencl]"'
_RESTART = "restart the machine; if that does not help, reinstall the driver, and look for 'Xid' in the kernel's log"


class Finding(NamedTuple):
    """One thing that the doctor tells the user, with what to do about it."""

    level: Literal["fault", "advice", "note"]
    """A fault is something broken, advice would make runs faster or safer, and a note only informs."""
    text: str
    remedy: str = ""


def diagnose(found: Installation) -> list[Finding]:
    """Return the faults, advice and notes on the cards, driver and CuPy that were `found`. There may be none."""
    if found.is_apple:
        return [Finding("note", "Apple machines have no CUDA, so the CPU is used. The models are the same.", _OPENCL)]
    findings = [*_driver_findings(found), *_card_findings(found)]
    if found.cuda_failure:
        remedy = _RESTART if found.driver_error or isinstance(found.cuda_failure, TimeoutError) else _pip_remedy(found)
        findings.append(Finding("fault", f"CUDA does not work: {found.cuda_failure}.", remedy))
    elif found.gpus:
        findings += _working_cuda_findings(found)
    elif found.cards:
        findings.append(_why_cards_are_unused(found))
    elif not findings:
        text = "No NVIDIA GPU was found, so the CPU is used. The models are the same."
        findings.append(Finding("note", text, _OPENCL))
    return findings


def _driver_findings(found: Installation) -> Iterator[Finding]:
    error = found.driver_error
    # A cluster's login node often has the program but no card.
    finds_nothing = re.search("couldn't communicate|No devices were found|couldn't find libnvidia", error)
    if "version mismatch" in error:
        text = f"The driver was updated, but the old one is still running. nvidia-smi says: {error}"
        yield Finding("fault", text, "restart the machine")
    elif error and not finds_nothing:
        yield Finding("advice" if found.gpus and not found.cards else "fault", f"nvidia-smi fails: {error}", _RESTART)
    elif found.has_card_on_bus and not found.cards and not found.gpus:
        text = "There is an NVIDIA card, but its driver is missing or hidden from this process, so the CPU is used."
        yield Finding("advice", text, _INSTALL_DRIVER)


def _card_findings(found: Installation) -> Iterator[Finding]:
    for index, card in enumerate(found.cards):
        name = f"Card {index} of nvidia-smi ({card['name']})"
        if errors := card.get("uncorrected_errors"):
            remedy = "restart the machine, and have the card replaced if the count rises again"
            yield Finding("fault", f"{name} has had {errors} uncorrected memory errors.", remedy)
        lanes, most = card.get("pcie_lanes"), card.get("most_pcie_lanes")
        if lanes and most and lanes < most:
            remedy = "if the PCIe rate is low too, move it to a full-width slot; some cards only narrow when idle"
            yield Finding("advice", f"{name} uses {lanes} of its {most} PCIe lanes.", remedy)


def _working_cuda_findings(found: Installation) -> Iterator[Finding]:
    if len(found.cupy) > 1:
        yield Finding("advice", _describe_duplicates(found), _pip_remedy(found))
    elif any(_major(version) < _LEAST_CUPY for version in found.cupy.values()):
        yield Finding("advice", f"This CuPy is older than {_LEAST_CUPY}, which oocgbm asks for.", _pip_remedy(found))
    if found.visible_devices is not None and len(found.gpus) < len(found.cards):
        yield Finding(
            "note",
            f"CUDA_VISIBLE_DEVICES={found.visible_devices!r} shows {len(found.gpus)} of {len(found.cards)} cards. "
            "gpu_device_id counts those that are shown, from 0.",
        )


def _why_cards_are_unused(found: Installation) -> Finding:
    driver_cuda, cupy_cuda = _driver_cuda(found), _cupy_cuda(found)
    if driver_cuda < min(_LEAST_DRIVER):
        remedy = f"update the driver to version {_LEAST_DRIVER[12]} or later"
        remedy += "" if found.cupy else ", and run this again to learn which CuPy to install"
        return Finding("fault" if found.cupy else "advice", f"Driver {found.driver} is too old for CUDA 12.", remedy)
    if not found.cupy and "No module named 'cupy'" in found.cuda_error:
        return Finding("advice", "There is a GPU, but CuPy is not installed, so the CPU is used.", _pip_remedy(found))
    if len(found.cupy) > 1:
        return Finding("fault", _describe_duplicates(found), _pip_remedy(found))
    if cupy_cuda > driver_cuda:
        text = f"This CuPy needs CUDA {cupy_cuda}, but driver {found.driver} runs CUDA {driver_cuda}."
        return Finding("fault", text, _pip_remedy(found))
    if found.visible_devices is not None and re.search("NoDevice|InvalidDevice", found.cuda_error):
        text = f"CUDA_VISIBLE_DEVICES={found.visible_devices!r} hides every card, so the CPU is used."
        return Finding("advice", text, "unset it, or list the cards' numbers in it; ask a scheduler for a GPU")
    remedy = _RESTART if "cudaError" in found.cuda_error else _pip_remedy(found)
    return Finding("fault", f"There is a GPU, but CuPy cannot use it: {found.cuda_error}", remedy)


def explain_failure(found: Installation, gpu_id: int, failure: Exception) -> Finding:
    """Return a message and remedy for a GPU that CuPy lists, but whose tests raised, crashed or hung with `failure`."""
    name = f"GPU {gpu_id} ({found.gpus[gpu_id]})"
    # CUDA's own errors arrive only as text.
    if isinstance(failure, DeviceMemoryError) or re.search("(?i)out of memory|busy or unavailable", str(failure)):
        remedy = "nvidia-smi lists the programs that use it; end one, or choose another gpu_device_id"
        return Finding("advice", f"{name} is too busy to be checked: {failure}", remedy)
    is_software = re.search("compile|nvrtc|\\.so\\b|\\.dll\\b|NO_BINARY|PTX", str(failure), re.IGNORECASE)
    return Finding("fault", f"{name} does not work: {failure}", _pip_remedy(found) if is_software else _RESTART)


def _describe_duplicates(found: Installation) -> str:
    return f"{' and '.join(sorted(found.cupy))} are installed together, and overwrite each other's files."


def _pip_remedy(found: Installation) -> str:
    """Return the pip commands that install the right CuPy for this driver and these cards."""
    capabilities = [float(card["capability"]) for card in found.cards if card.get("capability")]
    has_old_card = any(capability < _LEAST_CAPABILITY_FOR_CUDA_13 for capability in capabilities)
    cuda = 13 if _driver_cuda(found) >= 13 and not has_old_card else 12
    install = f'pip install "cupy-cuda{cuda}x[ctk]>={_LEAST_CUPY}"'
    return f"pip uninstall -y {' '.join(sorted(found.cupy))}; {install}" if found.cupy else install


def _driver_cuda(found: Installation) -> int:
    """Return the newest major version of CUDA that the driver runs, or 0 if it is too old or unknown.

    The version that CUDA reports comes first, since a compatibility package lets an old driver run a newer CUDA.
    Without one, the answer is derived from the driver's version number.
    """
    if found.driver_cuda:
        return found.driver_cuda // 1000
    return next((cuda for cuda, least in _LEAST_DRIVER.items() if _major(found.driver or "") >= least), 0)


def _cupy_cuda(found: Installation) -> int:
    """Return the major version of CUDA that the installed CuPy was built for, or 0 if that is unknown."""
    named = (int(match[1]) for name in found.cupy if (match := re.match(r"cupy-cuda(\d\d)", name)))
    return next(named, (found.cupy_cuda or 0) // 1000)


def _major(version: str) -> int:
    match = re.match(r"\d+", str(version))
    return int(match[0]) if match else 0
