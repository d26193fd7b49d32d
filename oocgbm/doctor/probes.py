"""The doctor's tests of the CPU, a GPU and a disk. A `child.Probe` runs each generator in a child process."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import xxhash

from oocgbm.binning.build import build_store
from oocgbm.datasets.dataset import Dataset
from oocgbm.doctor.child import Facts, wait_for_turn
from oocgbm.doctor.known_models import CATEGORIES, MODELS, generated_table, models_agree
from oocgbm.doctor.random_store import random_features, write_random_store
from oocgbm.doctor.rehearsal import rehearse_training
from oocgbm.files.mounts import file_system_of
from oocgbm.params import Params
from oocgbm.planning.rates import measure_kernel, measure_pcie
from oocgbm.runs.advice import assess
from oocgbm.runtime.devices import choose_device
from oocgbm.runtime.resources import format_bytes, host_budget, thread_count
from oocgbm_kernels import Device
from oocgbm_kernels.host_memory import allocate_pinned
from oocgbm_kernels.protocol import checksums_of
from oocgbm_storage import Store, is_store
from oocgbm_storage.files import can_bypass_cache

_TESTED_BYTES = 2 << 30
_PATTERN_BYTES = 32 << 20
_TRIAL_FEATURES = 512
_LEAST_TIMED_BYTES, _REHEARSED_BYTES = 64 << 20, 1 << 20
# With fewer cores, the other probes would slow the disk's.
_CORES_TO_SHARE = 8


def rehearse_binning(settings: dict[str, Any], path: str) -> Iterator[Facts]:
    """Bin a table like those of `probe_gpu` into a store at `path`, which leaves the compiled code in the cache."""
    yield {"step": "compiling"}
    build_store(generated_table()[:2], path, settings | CATEGORIES)


def probe_cpu(settings: dict[str, Any]) -> Iterator[Facts]:
    """Compile and time the CPU's histogram kernel under the parameters `settings`. Yield "kernel_rate" in GB/s."""
    yield {"step": "compiling and timing the histogram kernel"}
    params = Params.parse(settings | {"device_type": "cpu"})
    measure_kernel(device := choose_device(params), _REHEARSED_BYTES)
    wait_for_turn()
    yield {"kernel_rate": measure_kernel(device, host_budget(params)) / 1e9}


def probe_gpu(settings: dict[str, Any], gpu_id: int) -> Iterator[Facts]:
    """Test a GPU's memory, checksums and trees, yielding "checks" as {test: passed}. Then yield its rates in GB/s."""
    yield {"step": "opening the GPU"}
    params = Params.parse({"device_type": "cuda", "gpu_device_id": gpu_id} | settings)
    device, passed = choose_device(params), {}
    with device.activate():
        free = device.free_bytes()
        room = min(params.gpu_memory or _TESTED_BYTES, int(0.9 * free))
        yield {"free_bytes": free, "tested_bytes": room}
        checks: dict[str, Callable[[], bool]] = {
            "memory": partial(memory_holds_patterns, device, room),
            "checksums": partial(checksums_agree, device),
            **{name: partial(models_agree, params, model) for name, model in MODELS.items()},
        }
        for name, check in checks.items():
            if name == next(iter(MODELS)):
                yield {"step": "compiling the kernels"}
                rehearse_training(params)
            yield {"step": f"checking {name}"}
            passed[name] = check()
            yield {"checks": passed}
        yield {"step": "measuring PCIe and the histogram kernel"}
        yield {"pcie_rate": measure_pcie(device, room) / 1e9, "kernel_rate": measure_kernel(device, room) / 1e9}


def memory_holds_patterns(device: Device, size: int) -> bool:
    """Return whether every bit in `size` bytes of the device's memory can hold both a 0 and a 1.

    All the test buffers are written before any is read back, which also catches two addresses that share memory.
    """
    words = min(size, _PATTERN_BYTES) // 8
    buffers = [device.empty(words, np.uint64) for _ in range(size // (8 * words))]
    noise, found = (allocate_pinned(device, 8 * length).view(np.uint64) for length in (words + len(buffers), words))
    noise[:] = np.random.default_rng(0).integers(0, 2**64, len(noise), np.uint64)
    for _ in range(2):
        # Each buffer gets the noise from another word on.
        for index, buffer in enumerate(buffers):
            device.upload(buffer, noise[index : index + words])
        for index, buffer in enumerate(buffers):
            device.download(found, buffer)
            device.synchronize()
            if not np.array_equal(found, noise[index : index + words]):
                return False
        np.invert(noise, out=noise)
    return True


def checksums_agree(device: Device) -> bool:
    """Return whether the device's checksum kernel gives the same values as the xxhash library."""
    content = np.random.default_rng(0).integers(0, 256, 4 << 20, np.uint8)
    sizes = np.array([3, 8, 16, 100, 240, 1027, 131_076, len(content)])
    checksums = checksums_of(device, device.put(content.copy()), np.zeros_like(sizes), sizes)
    return checksums.tolist() == [xxhash.xxh3_64_intdigest(content[:size].data) for size in sizes]


def probe_disk(settings: dict[str, Any], path: str, trial: str, trial_bytes: int) -> Iterator[Facts]:
    """Yield the file system, free space and read rate (GB/s) of `path`, or under "unmeasured" why it was not timed.

    If `path` is not a store, write a store of `trial_bytes` at the path `trial`, and time writing and reading that.
    """
    if thread_count(Params()) < _CORES_TO_SHARE:
        wait_for_turn()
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
        features = random_features(_TRIAL_FEATURES, 256)
        yield {"write_rate": write_random_store(trial, features, trial_bytes // _TRIAL_FEATURES) / 1e9}
        path = trial
    yield {"step": "reading the store"}
    # `assess` measures each rate that is not given, so a dummy `kernel_rate` leaves only the disk to be timed.
    params = Params.parse(settings | {"device_type": "cpu", "direct_io": True, "kernel_rate": 1})
    yield {"read_rate": assess(Dataset(path), params).rates.read / 1e9, "past_page_cache": can_bypass_cache()}
