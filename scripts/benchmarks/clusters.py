"""Training on dask: the speed-up from more workers, what dask adds to a scan, and a large store through a kill."""

import contextlib
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import oocgbm
from benchmarks.harness import GB, Bench, build_on_gpu, gpu_name, isolated
from benchmarks.workloads import BASE_PARAMS, Workload
from oocgbm.dask_cluster.connection import connected
from oocgbm.params import Params
from oocgbm.runtime.devices import check_device
from oocgbm_storage import Store
from oocgbm_storage.repeat import repeat_rows

_WORKERS, _LEAST_EFFICIENCY, _MOST_SECONDS_A_SCAN = 8, 0.75, 0.02
_ONE_THREAD = BASE_PARAMS | {"device_type": "cpu", "num_threads": 1, "look_ahead": False}
# So few rows that a round is nearly all messages, with the histograms of the tall workload.
_TINY = {"feature": Workload("cluster-tiny-wide", 8192, 512, 15), "data": Workload("cluster-tiny-tall", 8192, 100, 255)}
_ROUNDS, _REPEATS = 3, 35


def on_clusters(bench: Bench, names: list[str]) -> None:
    parts = {"cores": _cores, "350GB": _through_a_kill}
    for name in names or parts:
        parts[name](bench)


def _cores(bench: Bench) -> None:
    workloads = [bench.workload(name) for name in ("cluster-wide", "cluster-tall")]
    has_gpu = isolated(_has_gpu)
    stores = [
        isolated(build_on_gpu, [own], bench.folder)[0][0] if has_gpu else own.store(bench.folder, np)
        for own in workloads
    ]
    with connected(Params.parse({"num_workers": _WORKERS})) as client:
        for learner, workload in _TINY.items():
            _overhead(bench, client, learner, workload)
        many = [_timed_rounds(store, client) for store in stores]
        client.retire_workers(list(client.nthreads())[1:])
        for workload, store, (together, seconds, busy) in zip(workloads, stores, many, strict=True):
            alone, one_worker_seconds, _ = _timed_rounds(store, client)
            efficiency = one_worker_seconds / seconds / _WORKERS
            bench.show(
                workload.name,
                share=together.report["workers"][0]["share"],
                one_worker_seconds=one_worker_seconds,
                eight_workers_seconds=seconds,
                efficiency=efficiency,
                seconds_not_waiting=" ".join(f"{own:.2f}" for own in sorted(busy)),
                MB_between_workers_a_round=together.report["bytes_between_workers"] / _ROUNDS / 1e6,
            )
            bench.check(alone.model_to_string() == together.model_to_string(), f"{workload.name}: the same trees")
            bench.check(efficiency >= _LEAST_EFFICIENCY, f"{workload.name}: 75% of linear speed-up")


def _timed_rounds(store: Path, client: Any) -> tuple[oocgbm.Booster, float, list[float]]:
    """The seconds of a round after the first, and how many of them each worker did not wait for the others."""
    waited = []

    def note(env: Any) -> None:
        waited.append(np.array([worker["waiting_seconds"] for worker in env.model.report["workers"]]))

    booster = oocgbm.train(_ONE_THREAD, oocgbm.Dataset(store), _ROUNDS, callbacks=[note], client=client)
    seconds = statistics.mean(booster.report["round_seconds"][1:])
    return booster, seconds, (seconds - (waited[-1] - waited[0]) / (_ROUNDS - 1)).tolist()


def _has_gpu() -> bool:
    return not isinstance(check_device(Params.parse()), str)


def _overhead(bench: Bench, client: Any, learner: str, workload: Workload) -> None:
    """All of a round's time counts as dask's, though the workers compute a little too."""
    X, y = next(workload.batches(np))
    data = oocgbm.Dataset(X, y, params={"max_bin": workload.max_bin, "chunk_rows": len(X) // _WORKERS, "verbosity": 0})
    report = oocgbm.train(_ONE_THREAD | {"tree_learner": learner}, data, 20, client=client).report
    seconds = statistics.median(report["round_seconds"][1:]) / (report["passes"] / 20)
    bench.show(f"a scan of next to nothing, tree_learner={learner}", workers=len(report["workers"]), ms=1000 * seconds)
    bench.check(seconds < _MOST_SECONDS_A_SCAN, f"tree_learner={learner}: dask adds under 20 ms to a scan")


def _through_a_kill(bench: Bench) -> None:
    """Two workers on one GPU. All processes are killed after the first round, and the same command runs again."""
    workload, folder = replace(bench.workload("wide-10GB"), signed_labels=True), bench.folder / "through-a-kill"
    (small,), _ = isolated(build_on_gpu, [workload], bench.folder)
    folder.mkdir()
    large = repeat_rows(Store.open(small), folder / "store.zarr", _REPEATS)
    shared = {
        "objective": "l2",
        "boost_from_average": False,
        "num_leaves": 2,
        "num_iterations": 2,
        "device_type": "cuda",
    }
    settings = shared | {"min_data_in_leaf": 20 * _REPEATS, "gpu_device_id": "0,0", "direct_io": False}
    settings |= {"gpu_memory": bench.budget("6GB"), "host_memory": bench.budget("4GB"), "checkpoint_interval": 0}
    settings |= {"checkpoint_dir": folder / "saved", "report": folder / "report.json"}

    def command(store: Path, model: str, params: dict[str, Any]) -> list[str]:
        words = ["train", str(store), "-o", str(folder / model), *(f"{name}={value}" for name, value in params.items())]
        return [sys.executable, "-m", "oocgbm", *words]

    started = time.perf_counter()
    with subprocess.Popen(command(large.path, "large.txt", settings), start_new_session=True) as first:
        while first.poll() is None and not list(folder.glob("saved/checkpoint-*")):
            time.sleep(0.1)
        time.sleep(1)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(first.pid, signal.SIGKILL)
    subprocess.run(command(large.path, "large.txt", settings), check=True)
    seconds = time.perf_counter() - started
    subprocess.run(command(small, "small.txt", shared | {"verbosity": 0}), check=True)
    report = json.loads((folder / "report.json").read_text())
    pairs = zip(
        *(oocgbm.Booster(model_file=folder / name)._model.trees for name in ("large.txt", "small.txt")), strict=True
    )
    same = all(
        (one.split_feature, one.threshold) == (other.split_feature, other.threshold)
        and np.array_equal(one.leaf_count, _REPEATS * other.leaf_count)
        and np.allclose(one.leaf_value, other.leaf_value, rtol=1e-9, atol=0)
        for one, other in pairs
    )
    figures = {name: report[name] for name in ("resumed_from", "round_seconds", "bytes_between_workers")}
    bench.show(
        "350GB on two workers", card=gpu_name(), GB=large.nbytes / GB, seconds=seconds, same_trees=same, **figures
    )
    bench.check(same and report["resumed_from"] == 1, "350GB: the resumed run has the small store's trees")
    shutil.rmtree(folder)
