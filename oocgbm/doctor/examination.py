"""Runs all of the doctor's checks. Rates are in GB/s, as `oocgbm plan` takes them."""

import dataclasses
import importlib.metadata
import os
import platform
from pathlib import Path
from typing import Any

import psutil

from oocgbm.doctor.child import Facts, run_probe
from oocgbm.doctor.diagnosis import Finding, diagnose, explain_failure
from oocgbm.doctor.disk import examine_disk
from oocgbm.doctor.installation import Installation, find_installation
from oocgbm.params import Params
from oocgbm.runtime.resources import format_bytes, host_budget, thread_count, total_memory
from oocgbm.version import __version__
from oocgbm_kernels import DeviceError
from oocgbm_kernels.cuda.device import check_gpu_id

# A driver answers within seconds, even when it first has to wake eight cards.
_MOST_SECONDS_FOR_DRIVER = 60.0
# This is in GB/s, and half of what 16 lanes of PCIe 3 carry.
_SLOW_PCIE_RATE = 6.0
_DEVICE_CHECKS = "oocgbm.doctor.device_checks"


def examine(path: Path, params: Params) -> Facts:
    """Return the facts and findings about this machine and the disk of `path`, as a dict that JSON can hold.

    `path` is a store or a folder. Each step of a probe may take up to `watchdog_timeout`.
    """
    system, findings = _examine_system(params)
    gpus, gpu_findings = examine_gpus(params)
    cpu = run_probe("Checking the CPU", f"{_DEVICE_CHECKS}:probe_cpu", [_probe_settings(params)], _timeout(params))
    if cpu.failure:
        remedy = "pip install --force-reinstall numba; if it has nowhere to cache, set NUMBA_CACHE_DIR"
        findings.append(Finding("fault", f"The CPU's kernels do not work: {cpu.failure}", remedy))
    disk, disk_findings = examine_disk(path, _probe_settings(params), _timeout(params))
    return {
        "system": system | cpu.facts,
        **gpus,
        "disk": disk,
        "findings": [finding._asdict() for finding in (*gpu_findings, *findings, *disk_findings)],
    }


def examine_gpus(params: Params) -> tuple[Facts, list[Finding]]:
    """Check every GPU, or only the one that `gpu_device_id` names. With `device_type=cpu`, only list them."""
    found = find_installation(min(_timeout(params) or _MOST_SECONDS_FOR_DRIVER, _MOST_SECONDS_FOR_DRIVER))
    findings = diagnose(found)
    gpus: list[Facts] = [{"id": gpu_id, "name": name} for gpu_id, name in enumerate(found.gpus)]
    chosen = params.gpu_device_id[0]
    if params.device_type != "cpu":
        if chosen or params.device_type == "cuda":
            try:
                check_gpu_id(chosen, found.gpus)
            except DeviceError as error:
                findings.append(Finding("fault", f"{error}."))
        for gpu in gpus[chosen : chosen + 1] if "gpu_device_id" in params.given else gpus:
            findings += _check_gpu(gpu, found, params)
    installation = dataclasses.asdict(found)
    shown = ("driver", "driver_cuda", "cards", "visible_devices", "cupy", "cupy_cuda")
    return {name: installation[name] for name in shown} | {"gpus": gpus}, findings


def _check_gpu(gpu: Facts, found: Installation, params: Params) -> list[Finding]:
    """Probe one GPU, add what the probe found to the dict `gpu`, and return the findings."""
    name, settings = f"GPU {gpu['id']}", _probe_settings(params) | {"gpu_device_id": gpu["id"]}
    outcome = run_probe(f"Checking {name}", f"{_DEVICE_CHECKS}:probe_gpu", [settings], _timeout(params))
    gpu |= outcome.facts
    findings = [explain_failure(found, gpu["id"], outcome.failure)] if outcome.failure else []
    if failed := [check for check, passed in gpu.get("checks", {}).items() if not passed]:
        remedy = "do not train on it; undo any overclocking, check its cooling and power, or try another driver or card"
        findings.append(Finding("fault", f"{name} ({gpu['name']}) gives wrong results: {'; '.join(failed)}.", remedy))
    if gpu.get("pcie_rate", _SLOW_PCIE_RATE) < _SLOW_PCIE_RATE:
        text = f"{name} receives only {gpu['pcie_rate']:.2g} GB/s, which limits stores larger than its memory."
        findings.append(Finding("advice", text, "put it in a slot with 16 lanes, without a riser"))
    return findings


def _examine_system(params: Params) -> tuple[Facts, list[Finding]]:
    facts = {
        "oocgbm": __version__,
        "platform": platform.platform(),
        "python": platform.python_version(),
        "libraries": {name: importlib.metadata.version(name) for name in ("numpy", "numba", "pyarrow")},
        "cores": os.cpu_count(),
        "threads": thread_count(params),
        "machine_memory": psutil.virtual_memory().total,
        "memory_limit": total_memory(),
        "host_memory": host_budget(params),
    }
    findings = []
    if total_memory() < psutil.virtual_memory().total:
        text = f"A container or scheduler allows this process {format_bytes(total_memory())}, and oocgbm keeps to it."
        findings.append(Finding("note", text))
    return facts, findings


def _probe_settings(params: Params) -> dict[str, Any]:
    limits = ("gpu_memory", "host_memory", "num_threads", "scratch_dir")
    return {name: getattr(params, name) for name in limits if name in params.given} | {"verbosity": -1}


def _timeout(params: Params) -> float | None:
    return params.watchdog_timeout or None
