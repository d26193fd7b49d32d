"""Probes that test a device's memory, compare a GPU's results with the CPU's, and measure its speed."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import xxhash

from oocgbm.datasets.dataset import Dataset
from oocgbm.doctor.child import Facts
from oocgbm.params import Params
from oocgbm.planning.rates import measure_kernel, measure_pcie
from oocgbm.runtime.devices import choose_device
from oocgbm.runtime.resources import host_budget
from oocgbm.training import train
from oocgbm_kernels import Device
from oocgbm_kernels.records import LEAST_CHECKSUM_BYTES

_TESTED_BYTES = 2 << 30
_PATTERN_BYTES = 32 << 20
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
    """Yield the rate of the CPU's histogram kernel, which also shows that numba can compile it."""
    yield {"step": "compiling and timing the histogram kernel"}
    params = Params.parse(settings | {"device_type": "cpu"})
    yield {"kernel_rate": measure_kernel(choose_device(params), host_budget(params)) / 1e9}


def probe_gpu(settings: dict[str, Any]) -> Iterator[Facts]:
    """Check one GPU, and measure its rates. The fact "checks" says whether each check so far has passed."""
    yield {"step": "opening the GPU"}
    params = Params.parse(settings | {"device_type": "cuda"})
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

    All the buffers are written before any is read, so that two addresses for the same memory show too.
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
    sizes = np.array([LEAST_CHECKSUM_BYTES, 1028, 131_076, len(content)])
    checksums = device.kernels.checksum_strips(device.put(content.copy()), np.zeros_like(sizes), sizes)
    return checksums.tolist() == [xxhash.xxh3_64_intdigest(content[:size].data) for size in sizes]


def models_agree(params: Params, model: dict[str, Any]) -> bool:
    """Return whether the GPU trains the CPU's trees byte for byte, with no wrong sum that had to be healed."""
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
