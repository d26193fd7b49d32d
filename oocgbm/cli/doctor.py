"""`oocgbm doctor`: prints what `oocgbm.doctor` finds out about the machine."""

import json
from collections.abc import Iterator
from pathlib import Path

from oocgbm.cli.arguments import Arguments
from oocgbm.doctor.child import Facts
from oocgbm.doctor.examination import examine
from oocgbm.errors import InputError
from oocgbm.runtime.progress import printable
from oocgbm.runtime.resources import format_bytes, scratch_folder
from oocgbm_kernels import DeviceError

_RATES = {"pcie_rate": "PCIe", "kernel_rate": "histograms", "write_rate": "writes", "read_rate": "reads"}


def run(arguments: Arguments) -> None:
    path = Path(arguments.inputs[0]) if arguments.inputs else scratch_folder(arguments.params)
    if not path.is_dir():
        raise InputError(f"{path} is neither a store nor a folder")
    facts = examine(path, arguments.params)
    print(json.dumps(facts, indent=2) if "json" in arguments.switches else summarize(facts), flush=True)
    if faults := [finding["text"] for finding in facts["findings"] if finding["level"] == "fault"]:
        raise ExceptionGroup("the machine has faults", list(map(DeviceError, faults)))


def summarize(facts: Facts) -> str:
    """Format `facts`, the result of `examine`, for the terminal: the machine's details, then findings and remedies."""
    lines = [f"{label:<8}{text}" for label, text in _entries(facts)]
    for finding in facts["findings"]:
        lines += ["", f"{finding['level'].capitalize() + ':':<8}{finding['text']}"]
        lines += [f"To do:  {finding['remedy']}"] if finding["remedy"] else []
    if all(finding["level"] != "fault" for finding in facts["findings"]):
        lines += ["", "No fault was found."]
    return printable("\n".join(lines))


def _entries(facts: Facts) -> Iterator[tuple[str, str]]:
    """Yield a (label, text) for each line about the machine, such as ("CPU", "8 threads on 8 cores")."""
    system, disk = facts["system"], facts["disk"]
    versions = {"oocgbm": system["oocgbm"], "Python": system["python"], **system["libraries"]}
    yield "System", f"{system['platform']}; {_list_versions(versions)}"
    yield "CPU", "; ".join([f"{system['threads']} threads on {system['cores']} cores", *_measures(system)])
    sizes = [format_bytes(system[name]) for name in ("machine_memory", "host_memory")]
    yield "Memory", f"{sizes[0]}; host_memory would be {sizes[1]}"
    yield "Driver", (facts["driver"] or "none found") + _describe_cuda(facts["driver_cuda"])
    for index, card in enumerate(facts["cards"]):
        memory = [format_bytes(card["memory_mib"] << 20)] if card["memory_mib"] else []
        capability = [f"compute capability {card['capability']}"] if card.get("capability") else []
        yield f"Card {index}", "; ".join([str(card["name"]), *memory, *capability])
    yield "CuPy", (_list_versions(facts["cupy"]) or "not installed") + _describe_cuda(facts["cupy_cuda"])
    for gpu in facts["gpus"]:
        yield f"GPU {gpu['id']}", "; ".join([gpu["name"], *_measures(gpu)])
        yield from _checks(gpu)
    for device in facts["opencl"]:
        lacks = ["not a GPU"] * (not device["is_gpu"]) + ["no float64"] * (device.get("has_float64") is False)
        yield "OpenCL", "; ".join([f"{device['id']} {device['name']}", *lacks, *_measures(device)])
        if "failure" in device:
            yield "", f"{'WRONG' if device['failure'] else 'ok':<6}self-test"
        yield from _checks(device)
    cached = ["perhaps from the page cache"] if disk.get("past_page_cache") is False else []
    parts = [disk["path"], disk.get("file_system"), *_measures(disk), *cached]
    yield "Disk", "; ".join(filter(None, parts))


def _checks(gpu: Facts) -> Iterator[tuple[str, str]]:
    for check, passed in gpu.get("checks", {}).items():
        extent = f" ({format_bytes(gpu['tested_bytes'])})" if check == "memory" else ""
        yield "", f"{'ok' if passed else 'WRONG':<6}{check}{extent}"


def _list_versions(versions: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def _describe_cuda(version: int | None) -> str:
    return f", for CUDA {version // 1000}.{version % 1000 // 10}" if version else ""


def _measures(facts: Facts) -> list[str]:
    """Return phrases such as "2 GB free" and "reads 3 GB/s" from `facts`, the results for one CPU, GPU or disk."""
    free = [f"{format_bytes(facts['free_bytes'])} free"] if "free_bytes" in facts else []
    return free + [f"{name} {format_bytes(facts[key] * 1e9)}/s" for key, name in _RATES.items() if key in facts]
