"""Finds the NVIDIA hardware and software from independent sources: the PCI bus, nvidia-smi, pip and CuPy."""

import contextlib
import csv
import importlib.metadata
import os
import re
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from oocgbm.doctor.child import Facts, Probe, Program, describe_error
from oocgbm.runtime import progress

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"
_CUPY_NAME = re.compile(r"cupy(-(cuda|rocm).*)?")
_BASIC_FIELDS = {"name": "name", "driver": "driver_version", "memory_mib": "memory.total", "free_mib": "memory.free"}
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
    """A dict (name, memory, ...) for each card that nvidia-smi lists, even one that CUDA_VISIBLE_DEVICES hides."""
    visible_devices: str | None = None
    """The environment variable CUDA_VISIBLE_DEVICES, if it is set."""
    cupy: dict[str, str] = field(default_factory=dict)
    """The version of each installed CuPy package, by the package's name."""
    driver_cuda: int | None = None
    """The newest CUDA that the driver runs, such as 12040 for 12.4."""
    cupy_cuda: int | None = None
    gpus: list[str] = field(default_factory=list)
    """The names of the GPUs that CuPy can use. A GPU's index here is its `gpu_device_id`."""
    cuda_error: str = ""
    """The text of the error that CuPy raised on import or when asked for its GPUs. It is empty if none was."""
    cuda_failure: Exception | None = None
    """The error from `Probe.finish` if the child process that looked for GPUs crashed or hung, or else None."""


def find_installation(timeout: float | None) -> Installation:
    found = Installation(is_apple=sys.platform == "darwin", visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES"))
    if found.is_apple:
        return found
    found.has_card_on_bus = _has_card_on_bus()
    if program := shutil.which("nvidia-smi"):
        with progress.task("Asking nvidia-smi"):
            found.cards, found.driver_error = _ask_nvidia_smi(program, _BASIC_FIELDS | _NEWER_FIELDS, timeout)
        found.driver = next((card["driver"] for card in found.cards), None)
    for package in importlib.metadata.distributions():
        name = (package.metadata["Name"] or "").lower().replace("_", "-")
        if _CUPY_NAME.fullmatch(name):
            found.cupy.setdefault(name, package.version)
    facts, failure = Probe(f"{__name__}:probe_cuda", []).finish("Looking for GPUs", timeout)
    return replace(found, cuda_failure=failure, **facts)


def probe_cuda() -> Iterator[Facts]:
    """Look for GPUs through CuPy, as training does. Yield the results as dicts keyed by fields of `Installation`."""
    yield {"step": "loading CuPy and the driver"}
    from oocgbm_kernels.cuda.device import DeviceError, list_gpus

    try:
        yield {"gpus": list_gpus()}
    except DeviceError as error:
        yield {"cuda_error": describe_error(error.__cause__ or error)}
    yield {"step": "asking the driver for its version"}
    if runtime := getattr(getattr(sys.modules.get("cupy"), "cuda", None), "runtime", None):
        for name, ask in (("driver_cuda", runtime.driverGetVersion), ("cupy_cuda", runtime.runtimeGetVersion)):
            with contextlib.suppress(RuntimeError):
                yield {name: ask() or None}


def _has_card_on_bus() -> bool:
    try:
        return any(
            (device / "vendor").read_text("ascii").strip() == _NVIDIA_VENDOR
            and (device / "class").read_text("ascii").startswith(_DISPLAY_CLASS)
            for device in _PCI_DEVICES.iterdir()
        )
    except OSError:
        return False


def _ask_nvidia_smi(program: str, fields: dict[str, str], timeout: float | None) -> tuple[list[Facts], str]:
    """Run nvidia-smi. Return a dict for each card, and the error or "". `fields` is `{dict key: --query-gpu name}`."""
    query = [program, f"--query-gpu={','.join(fields.values())}", "--format=csv,noheader,nounits"]
    printed: list[str] = []
    try:
        with Program(query) as child:
            status = child.follow(timeout, printed.append)
    except OSError as error:
        return [], f"it cannot be run: {error.strerror}"
    if status and fields != _BASIC_FIELDS:  # An older nvidia-smi refuses a whole query for one unknown field.
        return _ask_nvidia_smi(program, _BASIC_FIELDS, timeout)
    rows = [row for row in csv.reader(printed, skipinitialspace=True) if len(row) == len(fields)]
    cards = [dict(zip(fields, map(_read_value, row), strict=True)) for row in rows]
    if not status:
        return cards, f"it hung for more than {timeout:g} s" if status is None else ""
    complaints = " ".join(line for line in printed if line.count(",") != len(fields) - 1)
    return cards, " ".join(complaints.split())[:300] or f"it ended with status {status}"


def _read_value(text: str) -> int | str | None:
    """Parse one value in nvidia-smi's output. "[N/A]" and the like, printed for what a card lacks, give None."""
    return int(text) if text.isdecimal() else None if text.startswith("[") or text == "N/A" else text
