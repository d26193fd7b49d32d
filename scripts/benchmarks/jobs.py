"""The jobs around plain training, beside XGBoost: validation, deep trees, small tables, many bins, categories, and use.

Each figure is XGBoost's time over oocgbm's, on the same rows and in the same process.
"""

import tempfile
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import oocgbm
from benchmarks.harness import AUC_TOLERANCE, Bench, array_library, gpu_name, isolated, measured_run, seconds_of
from benchmarks.workloads import TREE_SHAPES, Workload
from benchmarks.xgboost_peer import timed_xgboost

_ROUNDS, _MODEL_ROUNDS = 20, 300
_XGBOOST_METRICS = {"auc": "auc", "binary_logloss": "logloss"}
_CLICK_NUMBERS, _CLICK_CATEGORIES = 13, np.geomspace(4, 20_000, 26).astype(int).tolist()


@dataclass(frozen=True)
class _Job:
    """Training on `table`. `targets` has the least speed-up with each metric on the test rows, or with none."""

    table: Workload
    targets: dict[str | None, float]
    shape: str = "depth 6"
    categories: list[int] = field(default_factory=list)
    """The number of values in each of the table's last columns, which are then categorical."""


_PLAIN = Workload("plain", 20_000_000, 100, 255)
_TRAINING_JOBS = {
    "validated": _Job(_PLAIN, {None: 2, "auc": 2, "binary_logloss": 2}),
    "deep": _Job(_PLAIN, {None: 1.5}, "depth 12"),
    "small": _Job(Workload("small", 200_000, 50, 255), {None: 1}),
    "many-bins": _Job(Workload("many-bins", 10_000_000, 100, 1023), {None: 1}),
    "click-log": _Job(Workload("click-log", 5_000_000, _CLICK_NUMBERS, 255), {None: 3}, categories=_CLICK_CATEGORIES),
}


def against_xgboost(bench: Bench, names: list[str]) -> None:
    jobs = {name: partial(_training, name) for name in _TRAINING_JOBS} | {"predict": _predicting}
    bench.run_jobs(jobs, names or jobs)


def _rows(table: Workload, categories: list[int], xp: Any) -> tuple[Any, Any]:
    """Categories are drawn log-uniformly, and each has a random effect that overrules the label of some rows."""
    X, y = map(xp.concatenate, zip(*table.batches(xp), strict=True))
    if not categories:
        return X, y
    random, effects = xp.random.RandomState(table.seed), np.random.default_rng(0)
    codes = [((count + 1) ** random.random_sample(len(y)) - 1).astype(np.int32) for count in categories]
    shift = sum(xp.asarray(effects.normal(0, 0.3, count))[own] for count, own in zip(categories, codes, strict=True))
    y = (2 * y - 1 + shift + random.logistic(size=len(y)) > 0).astype(np.float32)
    return xp.column_stack([X, *(own.astype(np.float32) for own in codes)]), y


def _on_host(array: Any) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.get()


def _train_both(job: _Job, device: str, folder: Path) -> dict[str | None, dict[str, float]]:
    import xgboost
    from sklearn.metrics import roc_auc_score

    xp, table = array_library(device), job.table
    test_table = replace(table, rows=table.rows // 2, seed=1) if len(job.targets) > 1 else table.test_set()
    rows, test_rows = (_rows(own, job.categories, xp) for own in (table, test_table))
    kinds = ["q"] * table.features + ["c"] * len(job.categories)
    binning = {"max_bin": table.max_bin, "categorical_feature": list(range(table.features, len(kinds))), "verbosity": 0}
    oocgbm.build_store(rows, store := folder / "training.zarr", binning)
    oocgbm.build_store(test_rows, test_store := folder / "test.zarr", {"reference": str(store), "verbosity": 0})
    matrix = partial(xgboost.QuantileDMatrix, max_bin=table.max_bin, feature_types=kinds, enable_categorical=True)
    peer_rows = matrix(*rows)
    peer_test_rows, data, results = matrix(*test_rows, ref=peer_rows), oocgbm.Dataset(store), {}
    checked = slice(200_000)
    X, y = (_on_host(part[checked]) for part in test_rows)
    for metric in job.targets:
        params = TREE_SHAPES[job.shape] | {"device_type": device, "metric": metric or "None"}
        run = measured_run(data, params, _ROUNDS, [oocgbm.Dataset(test_store, reference=data)] if metric else [])
        validation = (peer_test_rows, _XGBOOST_METRICS[metric]) if metric else None
        peer, peer_seconds = timed_xgboost(peer_rows, job.shape, table.max_bin, _ROUNDS, device, validation)
        results[metric] = {
            "seconds": run.median_seconds,
            "peer_seconds": peer_seconds,
            "auc": float(roc_auc_score(y, run.booster.predict(X))),
            "peer_auc": float(roc_auc_score(y, _on_host(peer.inplace_predict(test_rows[0][checked])))),
        }
    return results


def _show(bench: Bench, title: str, figures: dict[str, float], least: float) -> None:
    bench.show(title, **({"card": gpu_name()} if bench.device == "cuda" else {}), **figures)
    bench.target(f"{title}, times faster than XGBoost", figures["peer_seconds"] / figures["seconds"], least=least)


def _training(name: str, bench: Bench) -> None:
    job = _TRAINING_JOBS[name]
    job = replace(job, table=replace(job.table, rows=int(job.table.rows * bench.scale)))
    with tempfile.TemporaryDirectory(dir=bench.folder) as folder:
        results = isolated(_train_both, job, bench.device, Path(folder))
    for metric, figures in results.items():
        title = f"{name}, {metric or 'without a metric'}" if len(results) > 1 else name
        _show(bench, title, figures, job.targets[metric])
        bench.target(f"{title}, test AUC", figures["auc"], least=figures["peer_auc"] - AUC_TOLERANCE)


def _predict_both(table: Workload, device: str, folder: Path) -> dict[str, dict[str, float]]:
    """Each time is the better of two. XGBoost's cache of predictions is cleared by slicing the model."""
    import xgboost

    rows = _rows(table, [], array_library(device))
    oocgbm.build_store(rows, store := folder / "store.zarr", {"verbosity": 0})
    ours = measured_run(oocgbm.Dataset(store), TREE_SHAPES["depth 6"] | {"device_type": device}, _MODEL_ROUNDS).booster
    binned = xgboost.QuantileDMatrix(*rows, max_bin=table.max_bin)
    peer, _ = timed_xgboost(binned, "depth 6", table.max_bin, _MODEL_ROUNDS, device)
    X, explained = _on_host(rows[0][: table.rows // 2]), _on_host(rows[0][: table.rows // 100])
    predict = partial(ours.predict, device_type=device, verbosity=0)
    on_cpu = predict(explained, device_type="cpu"), predict(explained[:2000], pred_contrib=True, device_type="cpu")
    are_equal = (
        np.array_equal(predict(explained), on_cpu[0]),
        np.array_equal(predict(store)[: len(explained)], on_cpu[0]),
        np.array_equal(predict(explained[:2000], pred_contrib=True), on_cpu[1]),
    )
    calls = {
        "predict, from host memory": (partial(predict, X), partial(peer.inplace_predict, X)),
        "predict, from bins": (partial(predict, store), lambda: peer[:].predict(binned)),
        "explain": (
            partial(predict, explained, pred_contrib=True),
            lambda: peer.predict(xgboost.DMatrix(explained), pred_contribs=True),
        ),
    }
    return {
        title: {
            "seconds": min(map(seconds_of, [own] * 2)),
            "peer_seconds": min(map(seconds_of, [peers] * 2)),
            "same_bits": is_equal,
        }
        for (title, (own, peers)), is_equal in zip(calls.items(), are_equal, strict=True)
    }


def _predicting(bench: Bench) -> None:
    with tempfile.TemporaryDirectory(dir=bench.folder) as folder:
        table = replace(_PLAIN, rows=int(10_000_000 * bench.scale))
        results = isolated(_predict_both, table, bench.device, Path(folder))
    for (title, figures), least in zip(results.items(), (2, 1, 1), strict=True):
        _show(bench, title, figures, least)
        bench.check(bool(figures["same_bits"]), f"{title}: the results are the CPU's")
