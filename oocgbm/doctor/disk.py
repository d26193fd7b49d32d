"""Finds a disk's file system and free space, and measures how fast training reads a store from it."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from oocgbm.doctor.child import Facts, run_probe
from oocgbm.doctor.diagnosis import Finding
from oocgbm.runtime.progress import format_seconds
from oocgbm.runtime.resources import format_bytes

_TRIAL_BYTES = 512 << 20
_TRIAL_FEATURES, _TRIAL_BLOCK_ROWS = 512, 1 << 16
# This is in GB/s, and a little under what a SATA SSD gives.
_SLOW_READ_RATE = 0.4
_LEAST_TIMED_BYTES = 64 << 20
_IN_RAM = ("tmpfs", "ramfs")


def examine_disk(path: Path, settings: dict[str, Any], timeout: float | None) -> tuple[Facts, list[Finding]]:
    """Probe the disk that holds `path`, and return its facts and findings. Nothing is left on the disk."""
    # The name is chosen here, so that what a killed probe wrote can be removed.
    trial = path / f"oocgbm-doctor-{os.getpid()}"
    try:
        arguments = [str(path), str(trial), _TRIAL_BYTES, settings]
        outcome = run_probe("Measuring the disk", f"{__name__}:probe_disk", arguments, timeout)
    finally:
        shutil.rmtree(trial, ignore_errors=True)
    facts: Facts = {"path": str(path), **outcome.facts}
    findings = []
    if outcome.failure:
        remedy = "`oocgbm verify` checks a store; see the kernel's log for the disk's errors"
        findings.append(Finding("fault", f"The disk of {path} could not be measured: {outcome.failure}", remedy))
    if reason := facts.pop("unmeasured", None):
        findings.append(Finding("note", f"{path} was not measured: {reason}. Name another folder on that disk."))
    if facts.get("file_system") in _IN_RAM:
        text = f"{path} is in RAM, so what is written there takes memory from the run."
        findings.append(Finding("advice", text, "keep stores and scratch_dir on a disk"))
    elif facts.get("read_rate", _SLOW_READ_RATE) < _SLOW_READ_RATE:
        size = facts.get("store_bytes", 100e9)
        text = f"A scan of {format_bytes(size)} from {path} takes {format_seconds(size / facts['read_rate'] / 1e9)}."
        remedy = "put a store that outgrows RAM on a local NVMe disk; `oocgbm plan` shows the ways to scan less"
        findings.append(Finding("advice", text, remedy))
    return facts, findings


def probe_disk(path: str, trial: str, trial_bytes: int, settings: dict[str, Any]) -> Iterator[Facts]:
    """Time the reading of the store at `path`. If `path` is a folder, write a store at `trial` and read that."""
    from oocgbm.datasets.dataset import Dataset
    from oocgbm.params import Params
    from oocgbm.runs.advice import assess
    from oocgbm_storage import Store, is_store

    yield {"step": "looking at the file system"}
    free = shutil.disk_usage(path).free
    yield {"file_system": _file_system(path), "free_bytes": free}
    if is_store(path):
        store = Store.open(path)
        yield {"store_bytes": store.nbytes}
        if store.nbytes < min(_LEAST_TIMED_BYTES, trial_bytes):
            yield {"unmeasured": "the store is too small to time"}
            return
    else:
        if free < 2 * trial_bytes:
            yield {"unmeasured": f"it has only {format_bytes(free)} free"}
            return
        try:
            tempfile.TemporaryFile(dir=path).close()
        except OSError as error:
            yield {"unmeasured": f"it cannot be written ({error.strerror})"}
            return
        yield {"step": "writing a store"}
        yield {"write_rate": _write_trial_store(trial, trial_bytes) / 1e9}
        path = trial
    yield {"step": "reading the store"}
    # With the kernel's rate given, only the disk's is measured.
    params = Params.parse(settings | {"device_type": "cpu", "direct_io": True, "kernel_rate": 1})
    yield {"read_rate": assess(Dataset(path), params).rates.read / 1e9, "past_page_cache": hasattr(os, "O_DIRECT")}


def _file_system(path: str) -> str | None:
    location = Path(path).resolve()
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    return next((mounts[folder] for folder in (location, *location.parents) if folder in mounts), None)


def _write_trial_store(path: str, size: int) -> float:
    """Write a store of `size` random bytes, and return the bytes a second at which they reached the disk."""
    import numpy as np

    from oocgbm_storage import GROUP_BYTES, MISSING_NONE, FeatureTable, StoreWriter

    count, rows = _TRIAL_FEATURES, size // _TRIAL_FEATURES
    features = FeatureTable.create(
        [f"f{feature}" for feature in range(count)],
        edges=np.tile([*range(255), np.inf], count),
        edge_offsets=256 * np.arange(count + 1),
        missing=np.full(count, MISSING_NONE),
        minimum=np.zeros(count),
        maximum=np.full(count, 255.0),
        most_frequent_bin=np.zeros(count),
        split_support=np.full(count, 0.5),
    )
    # The bins are random, because some file systems compress.
    bins = np.random.default_rng(0).integers(0, 256, (count // GROUP_BYTES, _TRIAL_BLOCK_ROWS, GROUP_BYTES), np.uint8)
    with StoreWriter(path, features, rows, chunk_rows=_TRIAL_BLOCK_ROWS, binning={}) as writer:
        started = time.perf_counter()
        for row in range(0, rows, _TRIAL_BLOCK_ROWS):
            writer.write_bins(row, 0, bins[:, : rows - row])
        return writer.commit().nbytes / (time.perf_counter() - started)
