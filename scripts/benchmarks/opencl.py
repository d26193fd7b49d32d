"""The OpenCL back end: its speed beside the CUDA back end and LightGBM's OpenCL trainer, and awkward shapes of table.

With `--device cuda` the tables are made on the GPU, and the CUDA back end runs too.
"""

import itertools
import statistics
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import oocgbm
from benchmarks.harness import Bench, array_library, isolated, measured_run
from benchmarks.workloads import BASE_PARAMS, TREE_SHAPES, Workload

_ROUNDS = 20
_PARAMS = TREE_SHAPES["63 leaves"] | {"look_ahead": False}
_LEAST_SHARE_OF_CUDA, _LEAST_TIMES_LIGHTGBM = 0.4, 5
# Tables of these shapes, and the moons, made LightGBM's OpenCL trainer crash or grow empty leaves.
_SHAPES = ((1000, 100_000), (84, 123_434), (27, 136_200))
_MOON_ROWS = 300_000


def jobs(bench: Bench, names: list[str]) -> None:
    known = {name: partial(_against_cuda, name) for name in ("tall", "mid", "wide")}
    known |= {"lightgbm": _against_lightgbm, "shapes": _shapes}
    bench.run_jobs(known, names or known)


def _build(workload: Workload, folder: Path, device: str) -> Path:
    return workload.store(folder, array_library(device))


def _train(store: Path, device: str) -> tuple[dict[str, Any], str]:
    run = measured_run(oocgbm.Dataset(store), _PARAMS | {"device_type": device}, _ROUNDS)
    report = run.booster.report
    return {"device": report["device_name"], "seconds": run.median_seconds, "healed": report["healed"]}, run.trees()


def _against_cuda(name: str, bench: Bench) -> None:
    store = isolated(_build, bench.workload(name), bench.folder, bench.device)
    (ours, trees), (other, other_trees) = (isolated(_train, store, device) for device in ("opencl", bench.device))
    bench.show(name, **ours, **{f"{bench.device}_seconds": other["seconds"]}, same_trees=trees == other_trees)
    bench.check(trees == other_trees and not ours["healed"], f"{name}: the trees are the same, with no fault")
    if bench.device == "cuda":
        bench.target(f"{name}, share of CUDA's speed", other["seconds"] / ours["seconds"], least=_LEAST_SHARE_OF_CUDA)


def _lightgbm_seconds(workload: Workload, device: str) -> float:
    import lightgbm

    xp, marks = array_library(device), []
    X, y = (
        np.concatenate([getattr(xp, "asnumpy", np.asarray)(part) for part in parts])
        for parts in zip(*workload.batches(xp), strict=True)
    )
    params = BASE_PARAMS | TREE_SHAPES["63 leaves"] | {"device_type": "gpu", "max_bin": workload.max_bin}
    lightgbm.train(params, lightgbm.Dataset(X, y), _ROUNDS, callbacks=[lambda _: marks.append(time.perf_counter())])
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(marks))


def _against_lightgbm(bench: Bench) -> None:
    workload = replace(bench.workload("tall"), name="tall-10M", rows=int(10_000_000 * bench.scale))
    ours, _ = isolated(_train, isolated(_build, workload, bench.folder, bench.device), "opencl")
    theirs = isolated(_lightgbm_seconds, workload, bench.device)
    bench.show(workload.name, **ours, lightgbm_seconds=theirs)
    bench.target("times faster than LightGBM's OpenCL trainer", theirs / ours["seconds"], least=_LEAST_TIMES_LIGHTGBM)


def _shapes(bench: Bench) -> None:
    from sklearn.datasets import make_moons

    def check(title: str, X: np.ndarray, y: np.ndarray, **settings: int) -> None:
        ours, cpus = (
            oocgbm.LGBMClassifier(device=device, verbosity=-1, **settings).fit(X, y).booster_
            for device in ("opencl", "cpu")
        )
        trees, expected = (booster.dump_model()["tree_info"] for booster in (ours, cpus))
        leaves, reached = [tree["num_leaves"] for tree in trees], ours.predict(X, pred_leaf=True).T
        is_sound = trees == expected and min(leaves) > 1 and [len(np.unique(line)) for line in reached] == leaves
        bench.show(title, device=ours.report["device_name"], leaves=sum(leaves), sound=is_sound)
        bench.check(is_sound and not ours.report["healed"], f"{title}: the trees are the CPU's, with no empty leaf")

    random = np.random.default_rng(0)
    for rows, features in _SHAPES:
        X, y = random.random((rows, int(features * bench.scale)), np.float32), random.integers(0, 2, rows)
        check(f"{rows} x {X.shape[1]}", X, y, n_estimators=2, num_leaves=7, min_child_samples=3)
    check("moons", *make_moons(int(_MOON_ROWS * bench.scale), noise=0.3, random_state=0), n_estimators=20)
