"""What checkpoints, a resume and a stop cost, and whether memory stays flat over thousands of rounds."""

import copy
import os
import signal
import statistics
import tempfile
import threading
import time
import tracemalloc
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import oocgbm
from benchmarks.harness import Bench, build_on_gpu, isolated
from benchmarks.self_check import share_of_a_round
from benchmarks.workloads import BASE_PARAMS, TREE_SHAPES, Workload
from oocgbm.params import Params
from oocgbm.runtime.devices import choose_device

MB = 1e6
_ROUNDS, _PAGED_ROUNDS, _LONG_ROUNDS = 60, 4, 5000
_MOST_SHARE, _MOST_SECONDS_TO_STOP = 0.03, 5
# A tree is a dozen tiny arrays, which the heap pads and scatters. The allocators take memory in steps.
_HEAP_FACTOR, _HOST_STEP, _GPU_STEP = 2, 4 << 20, 2 << 20

_LONG_RUNS: dict[str, dict[str, Any]] = {
    "plain": {},
    "working-sets": {"working_set_features": 24, "working_set_rows": 0.5, "checkpoint_interval": 0.1},
}


def _store(workload: Workload, folder: Path) -> Path:
    return workload.store(folder, np) if choose_device(Params()).is_host else build_on_gpu([workload], folder)[0][0]


def _params(budget: int | None) -> dict[str, Any]:
    return BASE_PARAMS | TREE_SHAPES["depth 6"] | {"look_ahead": False, "gpu_memory": budget}


def checkpoints(bench: Bench, names: list[str]) -> None:
    """A name such as wide:2GB sets `gpu_memory`."""
    for name in names or ["tall", "mid", "wide", "wide:2GB"]:
        base, _, size = name.partition(":")
        workload, store = bench.workload(base), bench.folder / f"{base}.zarr"
        if not store.exists():
            isolated(_store, workload, bench.folder)
        size = size or workload.gpu_memory or ""
        budget = bench.budget(size) if size else None
        figures = isolated(_checkpoints, store, budget, bench.disk)
        figures |= isolated(share_of_a_round, store, _params(budget), 2 * _PAGED_ROUNDS if budget else _ROUNDS)
        bench.show(name, **figures)
        share = figures["checks_share_of_a_round"] + figures["share_of_interval"]
        bench.check(share <= _MOST_SHARE, f"{name}: the self-check and checkpoints cost under 3%")
        bench.check(max(figures["resume_reads"], figures["resume_scans"]) <= 1, f"{name}: a resume takes one scan")
        bench.check(figures["sigterm_seconds"] <= _MOST_SECONDS_TO_STOP, f"{name}: SIGTERM stops it within seconds")


def _checkpoints(store: Path, budget: int | None, disk: Path) -> dict[str, Any]:
    rounds, resumed, signalled = _PAGED_ROUNDS if budget else _ROUNDS, {}, []

    def terminate() -> None:
        signalled.append(time.perf_counter())
        os.kill(os.getpid(), signal.SIGTERM)

    def watch(env: Any) -> None:
        if env.iteration == rounds:
            resumed.update(env.model.report, seconds=time.perf_counter() - started)
        if env.iteration == rounds + 1:
            threading.Timer(round_seconds / 2, terminate).start()

    watch.before_iteration = True  # type: ignore[attr-defined]
    signal.signal(signal.SIGTERM, lambda *_: None)  # `train` passes it on to this handler, and then returns.
    with tempfile.TemporaryDirectory(dir=disk) as folder:
        params = _params(budget) | {"checkpoint_dir": folder, "checkpoint_interval": "1h"}
        first = oocgbm.train(params, oocgbm.Dataset(store), rounds).report
        round_seconds = statistics.median(first["round_seconds"])
        size = sum(path.stat().st_size for path in Path(folder).iterdir())
        data, started = oocgbm.Dataset(store), time.perf_counter()
        oocgbm.train(params | {"verbosity": -1}, data, 1000, callbacks=[watch])
        sigterm_seconds = time.perf_counter() - signalled[0]
    return {
        "device": first["device_name"],
        "round_seconds": round_seconds,
        "checkpoint_seconds": first["checkpoint_seconds"],
        "share_of_interval": first["checkpoint_seconds"] / Params().checkpoint_interval,
        "bytes_a_round": size // rounds,
        "resume_seconds": resumed["seconds"],
        "resume_reads": resumed["bytes_from_disk"] / first["store_bytes"],
        "resume_scans": resumed["bytes_scanned"] / first["store_bytes"],
        "sigterm_seconds": sigterm_seconds,
    }


def flat_memory(bench: Bench, names: list[str]) -> None:
    """Growth is counted from a tenth of the way."""
    rounds = int(_LONG_ROUNDS * bench.scale)
    for name in names or _LONG_RUNS:
        figures = isolated(_flat_memory, _LONG_RUNS[name], rounds)
        bench.show(f"{rounds} rounds, {name}", **figures)
        allowed = _HEAP_FACTOR * figures["trees_MB"] + _HOST_STEP / MB
        bench.check(figures["host_growth_MB"] <= allowed, f"{name}: host memory is flat but for the trees")
        bench.check(figures["gpu_growth_MB"] <= _GPU_STEP / MB, f"{name}: GPU memory is flat")


def _flat_memory(settings: dict[str, Any], rounds: int) -> dict[str, Any]:
    device, process, samples = choose_device(Params()), psutil.Process(), []

    def sample(env: Any) -> None:
        if (env.iteration + 1) % (rounds // 10) == 0:
            samples.append((process.memory_info().rss, 0 if device.is_host else -device.free_bytes()))

    X, y = next(Workload("small", 5000, 64, 63).batches(np))
    params = BASE_PARAMS | {"num_leaves": 8, "max_depth": 3, "learning_rate": 0.01, "num_threads": 1}
    params |= {"rows": "0:4000", "valid_rows": "4000:", "bagging_fraction": 0.8, "bagging_freq": 1}
    with tempfile.TemporaryDirectory() as folder:
        saving = {"checkpoint_dir": folder} if "checkpoint_interval" in settings else {}
        booster = oocgbm.train(params | settings | saving, oocgbm.Dataset(X, y), rounds, callbacks=[sample])
    host_growth, gpu_growth = ((np.max(samples, axis=0) - samples[0]) / MB).tolist()
    return {
        "device": device.name,
        "trees": booster.num_trees(),
        "seconds": sum(booster.report["round_seconds"]),
        "host_growth_MB": host_growth,
        "trees_MB": _bytes_of(booster._model.trees[rounds // 10 :]) / MB,
        "gpu_growth_MB": gpu_growth,
    }


def _bytes_of(objects: object) -> int:
    tracemalloc.start()
    _held = copy.deepcopy(objects)
    return tracemalloc.get_traced_memory()[0]
