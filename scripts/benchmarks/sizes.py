"""Stores larger than the disk. Their chunk files are hard links to those of a small store, so their rows repeat.

With squared loss, labels of 1 and -1, no initial score, and the leaf minimums multiplied too, the first tree of a
repeated store must be the small store's, with multiplied counts.
"""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import oocgbm
from benchmarks.harness import (
    GB,
    Bench,
    build_on_gpu,
    cuda_context_gb,
    gpu_name,
    isolated,
    measured_run,
    planned_seconds,
)
from benchmarks.kernel_timer import timed_kernels
from oocgbm_storage import Store
from oocgbm_storage.repeat import repeat_rows

# The small store, how often it repeats, host_memory, and the depth of the trees.
_PROOFS = {
    "350GB": ("wide-10GB", 35, "32GB", 2),
    "800GB": ("wide-10GB", 80, "32GB", 2),
    "rows": ("narrow", 100, "90GB", 2),
    "350GB-working-set": ("wide-10GB", 35, "32GB", 6),
}
_EXACT = {"objective": "l2", "boost_from_average": False, "look_ahead": False}
_WORKING_SET = {"working_set_features": 0.01, "working_set_refresh": 100}
_LONGEST_LAUNCH_SECONDS, _PLAN_TOLERANCE, _HOST_ALLOWANCE_GB = 0.1, 0.3, 1


def proofs(bench: Bench, names: list[str]) -> None:
    for name in names or _PROOFS:
        base, times, host_memory, depth = _PROOFS[name]
        workload, small = replace(bench.workload(base), signed_labels=True), bench.folder / f"{base}.zarr"
        if not small.exists():
            isolated(build_on_gpu, [workload], bench.folder)
        large = repeat_rows(Store.open(small), bench.folder / f"{name}.zarr", times, overwrite=True)
        budgets = {"gpu_memory": bench.budget("6GB"), "host_memory": bench.budget(host_memory)}
        machine = {"device_type": "cuda", "direct_io": False, **budgets}
        shape = {"max_depth": depth, "num_leaves": 2**depth}
        if name.endswith("working-set"):
            figures = isolated(_working_set, large.path, machine | shape)
        else:
            figures = isolated(_one_tree, small, large.path, times, machine, shape, bench.folder / f"{name}.txt")
            bench.check(figures["same_tree"], f"{name}: the tree is the small store's")
            bench.check(figures["longest_launch_ms"] < 1000 * _LONGEST_LAUNCH_SECONDS, f"{name}: launches are short")
            bench.check(
                abs(figures["planned_seconds"] / figures["seconds"] - 1) <= _PLAN_TOLERANCE,
                f"{name}: the plan is right",
            )
        bench.show(
            name, card=gpu_name(), rows=large.rows, features=len(large.features), GB=large.nbytes / GB, **figures
        )
        bench.check(
            figures["peak_gpu_GB"] <= budgets["gpu_memory"] / GB + figures["context_GB"], f"{name}: gpu_memory holds"
        )
        bench.check(
            figures["peak_host_GB"] <= budgets["host_memory"] / GB + _HOST_ALLOWANCE_GB, f"{name}: host_memory holds"
        )
        shutil.rmtree(large.path)


def _one_tree(
    small: Path, large: Path, times: int, machine: dict[str, Any], shape: dict[str, int], model: Path
) -> dict[str, Any]:
    import lightgbm

    context = cuda_context_gb()
    expected = measured_run(oocgbm.Dataset(small), _EXACT | shape | {"device_type": "cuda"}, 1).booster._model.trees[0]
    params = _EXACT | shape | machine | {"min_data_in_leaf": 20 * times, "min_sum_hessian_in_leaf": 1e-3 * times}
    planned = planned_seconds(large, params, 1)
    with timed_kernels() as timer:
        run = measured_run(oocgbm.Dataset(large), params, 1)
        longest = max(max(seconds) for seconds in timer.take_seconds().values())
    run.booster.save_model(model)
    tree, rows = run.booster._model.trees[0], np.random.default_rng(0).normal(size=(50, run.booster.num_feature()))
    same_splits = all(
        np.array_equal(getattr(tree, name), getattr(expected, name))
        for name in ("split_feature", "threshold", "left_child")
    )
    return {
        "seconds": run.seconds[0],
        "planned_seconds": planned,
        "setup_seconds": run.setup_seconds,
        "scans": run.scans(),
        "same_tree": bool(
            same_splits
            and np.array_equal(tree.leaf_count, times * expected.leaf_count)
            and np.allclose(tree.leaf_value, expected.leaf_value, rtol=1e-12, atol=0)
            and np.allclose(
                lightgbm.Booster(model_file=model).predict(rows), run.booster.predict(rows), rtol=0, atol=1e-9
            )
        ),
        "longest_launch_ms": 1000 * longest,
        **run.peaks,
        "context_GB": context,
    }


def _working_set(store: Path, machine: dict[str, Any]) -> dict[str, Any]:
    context, params = cuda_context_gb(), machine | _WORKING_SET
    planned = planned_seconds(store, params, 100)
    run = measured_run(oocgbm.Dataset(store), params, 100)
    return {
        "trees": run.booster.num_trees(),
        "total_seconds": sum(run.seconds),
        "planned_total_seconds": 100 * planned,
        "setup_seconds": run.setup_seconds,
        "scans": run.scans(),
        **run.peaks,
        "context_GB": context,
    }
