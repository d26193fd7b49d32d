"""Runs all of the doctor's checks. Rates are in GB/s, as `oocgbm plan` takes them."""

import contextlib
import importlib.metadata
import importlib.util
import os
import platform
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

from oocgbm.doctor.child import Facts, Probe
from oocgbm.doctor.diagnosis import Finding, diagnose, explain_failure
from oocgbm.doctor.installation import Installation, find_installation
from oocgbm.doctor.opencl import DRIVER_REMEDY, examine_opencl
from oocgbm.errors import ParameterError
from oocgbm.params import Params
from oocgbm.runtime.progress import format_seconds, log
from oocgbm.runtime.resources import format_bytes, host_budget, scratch_folder, thread_count, total_memory
from oocgbm.version import __version__
from oocgbm_kernels import DeviceError
from oocgbm_kernels.cuda.device import check_gpu_id
from oocgbm_storage.scratch_stores import scratch_lease

# A driver answers within seconds, even when it first has to wake eight cards.
_MOST_SECONDS_FOR_DRIVER = 60.0
# In GB/s, these are half of what 16 lanes of PCIe 3 carry, and a little under what a SATA SSD gives.
_SLOW_PCIE_RATE, _SLOW_READ_RATE = 6.0, 0.4
_TRIAL_STORE_BYTES = 512 << 20


def examine(path: Path, params: Params) -> Facts:
    """Check the GPUs, the CPU and the disk of `path`. Return the measurements and "findings" as a dict for JSON.

    `path` is a store or a folder. A step of a check counts as hung after `watchdog_timeout`.
    """
    log.info("Checking the machine. The first time, that includes compiling the kernels")
    with contextlib.ExitStack() as stack:
        if params.device_type != "cpu" and importlib.util.find_spec("cupy"):
            # This compiles what a GPU's checks need on the host, while CUDA starts.
            with contextlib.suppress(OSError, ParameterError):  # The checks report a folder that cannot be written.
                store = stack.enter_context(scratch_lease(scratch_folder(params))).path
                stack.enter_context(_start("rehearse_binning", params, str(store)))
        cpu_probe = stack.enter_context(_start("probe_cpu", params))
        finish_disk = stack.enter_context(timing_disk(path, params))
        gpus, gpu_findings = examine_gpus(params)
        disk, disk_findings = finish_disk()
        system, system_findings = _examine_system(cpu_probe, params)
    findings = [finding._asdict() for finding in (*gpu_findings, *system_findings, *disk_findings)]
    return {"system": system, **gpus, "disk": disk, "findings": findings}


def examine_gpus(params: Params) -> tuple[Facts, list[Finding]]:
    """Return facts and findings on the GPUs. Unless `device_type=cpu`, test `gpu_device_id` or every GPU."""
    found = find_installation(min(params.watchdog_timeout or _MOST_SECONDS_FOR_DRIVER, _MOST_SECONDS_FOR_DRIVER))
    findings = diagnose(found)
    gpus: list[Facts] = [{"id": gpu_id, "name": name} for gpu_id, name in enumerate(found.gpus)]
    chosen = params.gpu_device_id[0]
    opencl, opencl_findings = examine_opencl(params)
    stand_in = next((device for device in opencl if device.get("is_chosen")), None)
    if stand_in and (params.device_type == "opencl" or not (gpus or params.device_type == "cuda")):
        findings = [finding for finding in findings if "the CPU is used" not in finding.text]
        findings.append(Finding("note", f"Training uses OpenCL device {stand_in['id']}. The models are the same."))
        findings += _check_gpu(stand_in, found, params)
    elif params.device_type not in ("cpu", "opencl"):
        if chosen or params.device_type != "auto":
            try:
                check_gpu_id(chosen, found.gpus)
            except DeviceError as error:
                findings.append(Finding("fault", f"{error}."))
        for gpu in gpus[chosen : chosen + 1] if "gpu_device_id" in params.given else gpus:
            findings += _check_gpu(gpu, found, params)
    shown = ("driver", "driver_cuda", "cards", "visible_devices", "cupy", "cupy_cuda")
    return {name: getattr(found, name) for name in shown} | {"gpus": gpus, "opencl": opencl}, findings + opencl_findings


def _check_gpu(gpu: Facts, found: Installation, params: Params) -> list[Finding]:
    """Test and time the GPU `gpu["id"]` in a child process, add the results to `gpu`, and return any problems."""
    name, gpu_id, settings = f"GPU {gpu['id']}", gpu["id"], {}
    if "is_chosen" in gpu:
        platform_id, gpu_id = map(int, gpu["id"].split(":"))
        name, settings = f"OpenCL device {gpu['id']}", {"device_type": "opencl", "gpu_platform_id": platform_id}
    probe = _start("probe_gpu", params, gpu_id, **settings)
    facts, failure = probe.finish(f"Checking {name}", params.watchdog_timeout or None)
    gpu |= facts
    findings = []
    if failure and settings:
        findings.append(Finding("fault", f"{name} ({gpu['name']}) does not work: {failure}", DRIVER_REMEDY))
    elif failure:
        findings.append(explain_failure(found, gpu_id, failure))
    if failed := [check for check, passed in gpu.get("checks", {}).items() if not passed]:
        remedy = "do not train on it; undo any overclocking, check its cooling and power, or try another driver or card"
        findings.append(Finding("fault", f"{name} ({gpu['name']}) gives wrong results: {'; '.join(failed)}.", remedy))
    if gpu.get("pcie_rate", _SLOW_PCIE_RATE) < _SLOW_PCIE_RATE and not settings:
        text = f"{name} receives only {gpu['pcie_rate']:.2g} GB/s, which limits stores larger than its memory."
        findings.append(Finding("advice", text, "put it in a slot with 16 lanes, without a riser"))
    return findings


def _examine_system(cpu_probe: Probe, params: Params) -> tuple[Facts, list[Finding]]:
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
    rates, failure = cpu_probe.finish("Checking the CPU", params.watchdog_timeout or None)
    if failure:
        remedy = "pip install --force-reinstall numba; if it has nowhere to cache, set NUMBA_CACHE_DIR"
        findings.append(Finding("fault", f"The CPU's kernels do not work: {failure}", remedy))
    return facts | rates, findings


@contextlib.contextmanager
def timing_disk(path: Path, params: Params) -> Iterator[Callable[[], tuple[Facts, list[Finding]]]]:
    """Start to time the disk that holds `path`, and give the function that returns the measurements and any problems.

    No file is left on the disk.
    """
    # The parent process names the trial store, so that it can remove the store even if the probe is killed.
    trial = path / f"oocgbm-doctor-{os.getpid()}"
    try:
        with _start("probe_disk", params, str(path), str(trial), _TRIAL_STORE_BYTES) as probe:
            yield lambda: _judge_disk(path, *probe.finish("Measuring the disk", params.watchdog_timeout or None))
    finally:
        shutil.rmtree(trial, ignore_errors=True)


def _judge_disk(path: Path, facts: Facts, failure: Exception | None) -> tuple[Facts, list[Finding]]:
    findings = []
    if failure:
        remedy = "`oocgbm verify` checks a store; see the kernel's log for the disk's errors"
        findings.append(Finding("fault", f"The disk of {path} could not be measured: {failure}", remedy))
    if reason := facts.pop("unmeasured", None):
        findings.append(Finding("note", f"{path} was not measured: {reason}. Name another folder on that disk."))
    if facts.get("file_system") in ("tmpfs", "ramfs"):
        text = f"{path} is in RAM, so what is written there takes memory from the run."
        findings.append(Finding("advice", text, "keep stores and scratch_dir on a disk"))
    elif facts.get("read_rate", _SLOW_READ_RATE) < _SLOW_READ_RATE:
        size = facts.get("store_bytes", 100e9)
        text = f"A scan of {format_bytes(size)} from {path} takes {format_seconds(size / facts['read_rate'] / 1e9)}."
        remedy = "put a store that outgrows RAM on a local NVMe disk; `oocgbm plan` shows the ways to scan less"
        findings.append(Finding("advice", text, remedy))
    return {"path": str(path), **facts}, findings


def _start(name: str, params: Params, *arguments: Any, **more: Any) -> Probe:
    """Start `name(settings, *arguments)` of `probes.py`. `settings` has the user's resource limits, and `more`."""
    limits = params.given & {"gpu_memory", "host_memory", "num_threads", "scratch_dir"}
    settings = {limit: getattr(params, limit) for limit in limits} | {"verbosity": -1} | more
    return Probe(f"oocgbm.doctor.probes:{name}", [settings, *arguments])
