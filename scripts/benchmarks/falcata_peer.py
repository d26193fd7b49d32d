"""Beside Falcata, the fastest trainer for tables that fit the GPU, without and with quantised gradients.

Both train on the same rows, in the same process. The features are uniform integers.
"""

import statistics
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import oocgbm
from benchmarks.harness import AUC_TOLERANCE, Bench, gpu_name, isolated, measured_run
from benchmarks.workloads import BASE_PARAMS, TREE_SHAPES, Workload

_ROUNDS, _TEST_ROWS = 20, 100_000
_SHAPES = {"depth 6": TREE_SHAPES["depth 6"], "depth 10": {"max_depth": 10, "num_leaves": 1024}}
_TABLES = {
    "narrow": Workload("narrow", 10_000_000, 28, 255, levels=255),
    "tall": Workload("tall", 40_000_000, 100, 255, levels=255),
    "wide": Workload("wide", 400_000, 2_000, 255, levels=255),
    "tournament": Workload("tournament", 5_000_000, 3_555, 255, levels=5),
}


def against_falcata(bench: Bench, names: list[str]) -> None:
    bench.run_jobs({name: partial(_compare, name) for name in _TABLES}, names or _TABLES)


def _compare(name: str, bench: Bench) -> None:
    table = replace(_TABLES[name], rows=int(_TABLES[name].rows * bench.scale))
    with tempfile.TemporaryDirectory(dir=bench.folder) as folder:
        results = isolated(_train_both, table, Path(folder))
    for job, figures in results.items():
        title = f"{name}, {job}"
        bench.show(title, card=gpu_name(), **figures)
        bench.target(f"{title}, times faster than Falcata", figures["peer_seconds"] / figures["seconds"], least=1)
        bench.target(f"{title}, test AUC", figures["auc"], least=figures["peer_auc"] - AUC_TOLERANCE)


def _params(table: Workload, shape: str) -> dict[str, Any]:
    params = BASE_PARAMS | _SHAPES[shape] | {"device_type": "cuda"}
    if table.name == "tournament":
        params |= {"objective": "l2", "feature_fraction": 0.1}
        params |= {"min_data_in_leaf": table.rows // 500} if shape == "depth 10" else {}
    return params


def _train_both(table: Workload, folder: Path) -> dict[str, dict[str, float]]:
    import cupy
    import falcata
    from sklearn.metrics import roc_auc_score

    data, results = oocgbm.Dataset(table.store(folder, cupy)), {}
    batches = [(X.astype(np.uint8), y.get()) for X, y in table.batches(cupy)]
    rows, labels = cupy.concatenate([X for X, _ in batches]), np.concatenate([y for _, y in batches])
    binning = {"device_type": "cuda", "feature_pre_filter": False, "verbosity": -1}
    peer_data = falcata.Dataset(rows, labels, params=binning).construct()
    X, y = (part.get() for part in next(replace(table, rows=_TEST_ROWS, seed=1).batches(cupy)))
    del batches, rows
    cupy.get_default_memory_pool().free_all_blocks()
    for shape in _SHAPES:
        for is_quantised in (False, True):
            params, times = _params(table, shape), list[float]()
            run = measured_run(data, params | {"use_quantized_grad": is_quantised}, _ROUNDS)
            params |= binning | {"quant_mode": "stochastic" if is_quantised else "none"}
            peer = falcata.train(params, peer_data, _ROUNDS, callbacks=[partial(_note_time, times)])
            results[shape + ", quantised" * is_quantised] = {
                "seconds": run.median_seconds,
                "peer_seconds": statistics.median(np.diff(times).tolist()),
                "auc": float(roc_auc_score(y, run.booster.predict(X))),
                "peer_auc": float(roc_auc_score(y, peer.predict(X))),
            }
    return results


def _note_time(times: list[float], _: Any) -> None:
    import cupy

    cupy.cuda.Device().synchronize()
    times.append(time.perf_counter())
