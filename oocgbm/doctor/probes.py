"""The doctor's tests of the CPU, a GPU and a disk. `child.run_probe` runs each `probe_` function in a child process."""

import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import xxhash

from oocgbm.datasets.dataset import Dataset
from oocgbm.doctor.child import Facts
from oocgbm.files.mounts import file_system_of
from oocgbm.params import Params
from oocgbm.planning.rates import measure_kernel, measure_pcie
from oocgbm.runs.advice import assess
from oocgbm.runtime.devices import choose_device
from oocgbm.runtime.resources import format_bytes, host_budget
from oocgbm.training import train
from oocgbm_kernels import Device
from oocgbm_kernels.protocol import checksums_of
from oocgbm_storage import MISSING_NONE, FeatureTable, Store, StoreWriter, is_store

_TESTED_BYTES = 2 << 30
_PATTERN_BYTES = 32 << 20
_TRIAL_FEATURES, _TRIAL_BLOCK_ROWS = 512, 1 << 16
_LEAST_TIMED_BYTES = 64 << 20
_ROWS, _FEATURES, _ROUNDS = 10_000, 70, 3
# Together, these models launch every kernel of training.
_MODELS: dict[str, dict[str, Any]] = {
    "8-bit bins, regression": {"objective": "regression"},
    "packed bins, binary, bagging": {
        "objective": "binary",
        "max_bin": 15,
        "bagging_fraction": 0.6,
        "bagging_freq": 1,
        "feature_fraction": 0.8,
    },
    "16-bit bins, multiclass": {"objective": "multiclass", "num_class": 3, "max_bin": 1023},
    "categorical splits": {"objective": "binary", "categorical_feature": [1, 2, 3, 7, 8]},
    "look-ahead": {"objective": "binary", "look_ahead": True},
    "working sets": {"objective": "binary", "working_set_features": 20, "working_set_rows": 0.5},
}


def probe_cpu(settings: dict[str, Any]) -> Iterator[Facts]:
    """Compile and time the CPU's histogram kernel under the parameters `settings`. Yield "kernel_rate" in GB/s."""
    yield {"step": "compiling and timing the histogram kernel"}
    params = Params.parse(settings | {"device_type": "cpu"})
    yield {"kernel_rate": measure_kernel(choose_device(params), host_budget(params)) / 1e9}


def probe_gpu(settings: dict[str, Any], gpu_id: int) -> Iterator[Facts]:
    """Test a GPU's memory, checksums and trees, yielding "checks" as {test: passed}. Then yield its rates in GB/s."""
    yield {"step": "opening the GPU"}
    params = Params.parse(settings | {"device_type": "cuda", "gpu_device_id": gpu_id})
    device, passed = choose_device(params), {}
    with device.activate():
        free = device.free_bytes()
        room = min(params.gpu_memory or _TESTED_BYTES, int(0.9 * free))
        yield {"free_bytes": free, "tested_bytes": room}
        checks: dict[str, Callable[[], bool]] = {
            "memory": partial(memory_holds_patterns, device, room),
            "checksums": partial(checksums_agree, device),
            **{name: partial(models_agree, params, model) for name, model in _MODELS.items()},
        }
        for name, check in checks.items():
            yield {"step": f"checking {name}"}
            passed[name] = check()
            yield {"checks": passed}
        yield {"step": "measuring PCIe and the histogram kernel"}
        yield {"pcie_rate": measure_pcie(device, room) / 1e9, "kernel_rate": measure_kernel(device, room) / 1e9}


def memory_holds_patterns(device: Device, size: int) -> bool:
    """Return whether every bit in `size` bytes of the device's memory can hold both a 0 and a 1.

    All the test buffers are written before any is read back, which also catches two addresses that share memory.
    """
    noise = np.random.default_rng(0).integers(0, 2**64, min(size, _PATTERN_BYTES) // 8, np.uint64)
    buffers = [device.empty(len(noise), np.uint64) for _ in range(size // noise.nbytes)]
    for pattern in (noise, ~noise):
        for index, buffer in enumerate(buffers):
            written = pattern ^ np.uint64(index)
            device.upload(buffer, written)
            device.synchronize()
        for index, buffer in enumerate(buffers):
            if not np.array_equal(device.get(buffer), pattern ^ np.uint64(index)):
                return False
    return True


def checksums_agree(device: Device) -> bool:
    """Return whether the device's checksum kernel gives the same values as the xxhash library."""
    content = np.random.default_rng(0).integers(0, 256, 4 << 20, np.uint8)
    sizes = np.array([3, 8, 16, 100, 240, 1027, 131_076, len(content)])
    checksums = checksums_of(device, device.put(content.copy()), np.zeros_like(sizes), sizes)
    return checksums.tolist() == [xxhash.xxh3_64_intdigest(content[:size].data) for size in sizes]


def models_agree(params: Params, model: dict[str, Any]) -> bool:
    """Train on generated data on the CPU and on the GPU, with the settings `model` on top of `params`.

    Return whether the two give identical trees, and the same self-check failures, which should be none.
    """
    random = np.random.default_rng(0)
    levels = np.resize([2, 4, 12, 200, 100_000], _FEATURES)
    features = random.integers(0, levels, (_ROWS, _FEATURES)).astype(np.float64)
    label = (features / levels - 0.5) @ random.normal(size=_FEATURES) + random.normal(size=_ROWS)
    if model["objective"] != "regression":
        label = np.digitize(label, np.arange(model.get("num_class", 2) - 1))
    features[:, 3::4][random.random(_ROWS) < 0.1] = np.nan
    data = Dataset(features, label, weight=random.uniform(0.5, 2, _ROWS))

    def outcome(device_type: str) -> tuple[str, list[str]]:
        booster = train(params.updated(model | {"device_type": device_type}), data, _ROUNDS)
        wrong_sums = [finding for finding in booster.report["healed"] if "self-check" in finding]
        return booster.model_to_string().partition("end of trees")[0], wrong_sums

    return outcome("cpu") == outcome("cuda")


def probe_disk(settings: dict[str, Any], path: str, trial: str, trial_bytes: int) -> Iterator[Facts]:
    """Yield the file system, free space and read rate (GB/s) of `path`, or under "unmeasured" why it was not timed.

    If `path` is not a store, write a store of `trial_bytes` at the path `trial`, and time writing and reading that.
    """
    yield {"step": "looking at the file system"}
    free = shutil.disk_usage(path).free
    yield {"file_system": file_system_of(path), "free_bytes": free}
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
    # `assess` measures each rate that is not given, so a dummy `kernel_rate` leaves only the disk to be timed.
    params = Params.parse(settings | {"device_type": "cpu", "direct_io": True, "kernel_rate": 1})
    yield {"read_rate": assess(Dataset(path), params).rates.read / 1e9, "past_page_cache": hasattr(os, "O_DIRECT")}


def _write_trial_store(path: str, size: int) -> float:
    """Write a store of `size` random bytes, and return the bytes a second at which they reached the disk."""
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
    bins = np.random.default_rng(0).integers(0, 256, (count, _TRIAL_BLOCK_ROWS), np.uint8)
    with StoreWriter(path, features, rows, chunk_rows=_TRIAL_BLOCK_ROWS, binning={}) as writer:
        started = time.perf_counter()
        for row in range(0, rows, _TRIAL_BLOCK_ROWS):
            writer.write_bins(row, np.arange(count), bins[:, : rows - row])
        return writer.commit().nbytes / (time.perf_counter() - started)
