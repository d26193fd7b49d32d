"""Finds the NVIDIA hardware and software from independent sources: the PCI bus, nvidia-smi, pip and CuPy."""

import csv
import importlib.metadata
import os
import re
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from oocgbm.doctor.child import Facts, describe_error, run_probe, run_program

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"
_CUPY_NAME = re.compile(r"cupy(-(cuda|rocm).*)?")
_BASIC_FIELDS = {"name": "name", "driver": "driver_version", "memory_mib": "memory.total", "free_mib": "memory.free"}
# An older nvidia-smi refuses a whole query for one field that it does not know.
_NEWER_FIELDS = {
    "capability": "compute_cap",
    "pcie_lanes": "pcie.link.width.current",
    "most_pcie_lanes": "pcie.link.width.max",
    "uncorrected_errors": "ecc.errors.uncorrected.volatile.total",
}


@dataclass
class Installation:
    """What is known of this machine's NVIDIA cards, their driver and CuPy."""

    is_apple: bool = False
    has_card_on_bus: bool = False
    driver: str | None = None
    driver_error: str = ""
    """What nvidia-smi printed when it failed, or else empty."""
    cards: list[Facts] = field(default_factory=list)
    """The cards that nvidia-smi lists, including any that `visible_devices` hides from CUDA."""
    visible_devices: str | None = None
    """The environment variable CUDA_VISIBLE_DEVICES, if it is set."""
    cupy: dict[str, str] = field(default_factory=dict)
    """The version of each installed CuPy package, by the package's name."""
    driver_cuda: int | None = None
    """The newest CUDA that the driver runs, such as 12040 for 12.4."""
    cupy_cuda: int | None = None
    gpus: list[str] = field(default_factory=list)
    """The names of the GPUs that CuPy can use, in the order of `gpu_device_id`."""
    cuda_error: str = ""
    """The error with which CuPy found no GPU, or else empty."""
    cuda_failure: str = ""
    """How CuPy crashed or hung while it looked for GPUs, or else empty."""


def find_installation(timeout: float | None) -> Installation:
    found = Installation(is_apple=sys.platform == "darwin", visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES"))
    if found.is_apple:
        return found
    found.has_card_on_bus = _has_card_on_bus()
    _ask_nvidia_smi(found, timeout)
    for package in importlib.metadata.distributions():
        name = (package.metadata["Name"] or "").lower().replace("_", "-")
        if _CUPY_NAME.fullmatch(name):
            found.cupy.setdefault(name, package.version)
    outcome = run_probe("Looking for GPUs", f"{__name__}:probe_cuda", [], timeout)
    found.cuda_failure = outcome.failure
    for name, value in outcome.facts.items():
        setattr(found, name, value)
    return found


def probe_cuda() -> Iterator[Facts]:
    """Look for GPUs as training does, and yield facts that are named after the fields of `Installation`."""
    yield {"step": "loading CuPy and the driver"}
    from oocgbm_kernels.cuda.device import DeviceError, list_gpus

    try:
        yield {"gpus": list_gpus()}
    except DeviceError as error:
        yield {"cuda_error": describe_error(error.__cause__ or error)}
    yield {"step": "asking the driver for its version"}
    if runtime := getattr(getattr(sys.modules.get("cupy"), "cuda", None), "runtime", None):
        for name, ask in (("driver_cuda", runtime.driverGetVersion), ("cupy_cuda", runtime.runtimeGetVersion)):
            try:
                yield {name: ask() or None}
            except RuntimeError:
                continue


def _has_card_on_bus() -> bool:
    try:
        return any(
            (device / "vendor").read_text("ascii").strip() == _NVIDIA_VENDOR
            and (device / "class").read_text("ascii").startswith(_DISPLAY_CLASS)
            for device in _PCI_DEVICES.iterdir()
        )
    except OSError:
        return False


def _ask_nvidia_smi(found: Installation, timeout: float | None) -> None:
    program = shutil.which("nvidia-smi")
    for fields in (_BASIC_FIELDS | _NEWER_FIELDS, _BASIC_FIELDS) if program else ():
        query = [str(program), f"--query-gpu={','.join(fields.values())}", "--format=csv,noheader,nounits"]
        try:
            status, printed = run_program(query, timeout)
        except OSError as error:
            status, printed = 1, f"it cannot be run: {error.strerror}"
        rows = [row for row in csv.reader(printed.splitlines(), skipinitialspace=True) if len(row) == len(fields)]
        found.cards = [dict(zip(fields, map(_read_value, row), strict=True)) for row in rows]
        found.driver = next((card["driver"] for card in found.cards), None)
        if status is None:
            found.driver_error = f"it hung for more than {timeout:g} s"
        elif status:
            complaints = [line for line in printed.splitlines() if line.count(",") != len(fields) - 1]
            found.driver_error = " ".join(" ".join(complaints).split())[:300] or f"it ended with status {status}"
        else:
            found.driver_error = ""
        if not status:
            return


def _read_value(text: str) -> int | str | None:
    """Read one field of nvidia-smi's output. It prints "[N/A]" or the like for what a card lacks, which is None."""
    return int(text) if text.isdecimal() else None if text.startswith("[") or text == "N/A" else text
