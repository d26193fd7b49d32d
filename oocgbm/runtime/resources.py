"""The memory, cores and scratch space that this process may use. A container's limits count, not its host's."""

from __future__ import annotations

import functools
import logging
import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

import psutil

from oocgbm.errors import ParameterError

if TYPE_CHECKING:
    from oocgbm.params import Params
    from oocgbm_storage import FeatureTable

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
_NUMA_NODES = Path("/sys/devices/system/node")
_NVIDIA_DRIVER = Path("/proc/driver/nvidia")
SHARE_OF_FREE_MEMORY = 0.75
INTEGRATED_SHARE = 0.75
"""Without `gpu_memory`, a GPU whose memory is RAM gets this share of `host_memory`."""
# What one feature takes in a run's lists, look-up tables and temporary arrays, and more for each model's scores.
_BYTES_PER_USED_FEATURE, _BYTES_PER_MODEL_FEATURE = 64, 16
# Up to this much memory for features counts as the interpreter's own, and not against `host_memory`.
UNCOUNTED_FEATURE_BYTES = 64 << 20


@dataclass(frozen=True)
class Resources:
    """The devices, memory and threads that training may use. All fields but the last two copy a parameter."""

    device_type: str
    gpu_platform_id: int
    gpu_device_id: tuple[int, ...]
    gpu_memory: int | None
    host_memory: int | None
    num_threads: int
    scratch_dir: str | None
    direct_io: bool | None
    read_rate: float | None
    pcie_rate: float | None
    kernel_rate: float | None
    num_workers: int
    worker_timeout: float
    worker_keep_time: float
    watchdog_timeout: float
    verbosity: int
    has_chosen_gpus: bool
    """Whether the user gave `gpu_device_id`. If not, the workers of a cluster spread over all the GPUs."""
    runs: int
    """The number of runs that start together and divide a cluster's default budgets among them."""

    @classmethod
    def from_params(cls, params: Params) -> Self:
        return params.narrowed(cls, has_chosen_gpus="gpu_device_id" in params.given, runs=1)


def format_bytes(count: float) -> str:
    """Return a size such as "1.25 GB": three significant digits, in powers of 1000."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} PB"


def total_memory() -> int:
    total = psutil.virtual_memory().total - _memory_in_gpus("MemTotal")
    return min([total, *(limit for limit, _ in _container_memory())])


def host_budget(params: Params | Resources) -> int:
    """Return the bytes of RAM for a run: `host_memory`, or most of what is free if that is unset or too large."""
    if params.host_memory is not None and params.host_memory <= total_memory():
        return params.host_memory
    if params.host_memory is not None and params.verbosity >= 0:
        _warn_of_excess(params.host_memory, total_memory())
    available = psutil.virtual_memory().available - _memory_in_gpus("MemFree", "Active(file)", "Inactive(file)")
    free = min([available, *(limit - used for limit, used in _container_memory())])
    return int(max(free, 0) * SHARE_OF_FREE_MEMORY)


@functools.cache
def _warn_of_excess(budget: int, total: int) -> None:
    """Warn that `host_memory` (`budget`) exceeds the RAM (`total`). It is cached so that a process warns only once."""
    logging.getLogger("oocgbm").warning(
        "host_memory=%s is more than the %s that this machine has, so the budget is most of what is free",
        format_bytes(budget),
        format_bytes(total),
    )


def memory_of_features(tables: Sequence[FeatureTable], models: int) -> int:
    """Estimate the bytes of RAM that the features' names, statistics and edges take, beyond an uncounted 64 MiB.

    `tables` are those of the run's stores, with the training store's first, and `models` is the number of models.
    """
    # Stores with equal feature tables share one.
    stored = sum(table.nbytes for table in set(tables))
    used = len(tables[0]) * (_BYTES_PER_USED_FEATURE + models * _BYTES_PER_MODEL_FEATURE)
    return max(stored + used - UNCOUNTED_FEATURE_BYTES, 0)


def thread_count(params: Params | Resources) -> int:
    if params.num_threads > 0:
        return params.num_threads
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *_container_cores()])


def scratch_folder(params: Params | Resources) -> Path:
    """Return `scratch_dir`, which is created if need be, or the system's temporary folder."""
    if params.scratch_dir is None:
        return Path(tempfile.gettempdir())
    folder = Path(params.scratch_dir).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ParameterError(f"scratch_dir={params.scratch_dir} cannot be written: {why_unwritable(error)}") from None
    return folder


def why_unwritable(error: OSError) -> str | None:
    """Return the reason to show for `error`, from writing in a folder. "File exists" becomes "it is not a folder"."""
    return "it is not a folder" if isinstance(error, FileExistsError) else error.strerror


def _memory_in_gpus(*figures: str) -> int:
    """Return the bytes of GPU memory that Linux counts as RAM (as on a GH200) in the meminfo lines named `figures`."""
    lines = (line.split() for node in _gpu_nodes() for line in _text(node / "meminfo").splitlines())
    # A line reads "Node 1 MemFree: 1024 kB".
    return sum(int(words[3]) * 1024 for words in lines if len(words) == 5 and words[2].rstrip(":") in figures)


@functools.cache
def _gpu_nodes() -> tuple[Path, ...]:
    """Return the NUMA nodes that have no cores, which is how NVIDIA's driver presents GPU memory."""
    lists = _NUMA_NODES.glob("node*/cpulist") if os.path.exists(_NVIDIA_DRIVER) else ()
    return tuple(cores.parent for cores in lists if _text(cores).isspace())


def _container_memory() -> Iterator[tuple[int, int]]:
    """Yield the limit and the used bytes of each control group that has a limit. The page cache counts as free."""
    for folder in _control_groups("memory"):
        for limit_file, use_file, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            limit, use = _numbers(folder / limit_file), _numbers(folder / use_file)
            if limit:
                words = _text(folder / "memory.stat").split()
                statistics = dict(zip(words[::2], words[1::2], strict=False))
                cached = sum(int(statistics.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
                yield limit[0], max(sum(use) - cached, 0)


@functools.cache
def _container_cores() -> tuple[int, ...]:
    """Return each control group's CPU quota in cores. It is cached, as reading it is slower than a small prediction."""
    quotas = []
    for folder in _control_groups("cpu"):
        quota_and_period = _numbers(folder / "cpu.max") or [
            *_numbers(folder / "cpu.cfs_quota_us"),
            *_numbers(folder / "cpu.cfs_period_us"),
        ]
        # An unlimited quota is written "max" or "-1", so that the period is the only number found.
        if len(quota_and_period) == 2:
            quotas.append(max(math.ceil(quota_and_period[0] / quota_and_period[1]), 1))
    return tuple(quotas)


def _control_groups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's control group and its ancestors, under cgroup v2 or v1."""
    for line in _text(_CGROUP_MEMBERSHIP).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = _CGROUP_ROOT / controller if controllers else _CGROUP_ROOT
            relative = Path(group.lstrip("/"))
            yield from (mount / ancestor for ancestor in (relative, *relative.parents))


def _text(path: Path) -> str:
    try:
        return path.read_text("utf-8", "replace")
    except OSError:
        return ""


def _numbers(path: Path) -> list[int]:
    return [int(word) for word in _text(path).split() if word.isdigit()]
