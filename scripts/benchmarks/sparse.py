"""Sparse tables: their stores, their speed beside LightGBM and XGBoost, millions of features, and real text."""

import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import oocgbm
from benchmarks.harness import (
    AUC_TOLERANCE,
    GB,
    Bench,
    folder_bytes,
    gpu_name,
    isolated,
    measured_run,
    peak_resident_bytes,
    seconds_of,
)
from benchmarks.sparse_tables import SparseWorkload, Table, count_words, load_batch
from benchmarks.workloads import BASE_PARAMS, TREE_SHAPES
from benchmarks.xgboost_peer import timed_xgboost

_TWO_THREADS = {"num_threads": 2, "verbosity": -1}
_DEPTH_6, _ROUNDS = TREE_SHAPES["depth 6"], 20
_ENTRY_BYTES, _FEATURE_BYTES = 6, 150
_MILLIONS_BUDGET, _MILLIONS_ROUNDS, _MOST_GROWTH = 2 * 10**9, 5, 11
_TEXT_ROUNDS, _TEXT_FOLDS = 100, 3
_WARM_UP = SparseWorkload(3000, 5000, "floats")


def against_peers(bench: Bench, names: list[str]) -> None:
    jobs = {"building": _building, "cpu": _on_the_cpu, "gpu": _on_the_gpu, "millions": _millions, "text": _text}
    can_run = {"gpu": bench.device == "cuda", "text": bench.corpus is not None}
    bench.run_jobs(jobs, names or [name for name in jobs if can_run.get(name, True)])


def _workloads(bench: Bench) -> list[SparseWorkload]:
    return [SparseWorkload(int(200_000 * bench.scale), 100_000, values) for values in ("counts", "floats")]


def _auc(labels: np.ndarray, scores: np.ndarray) -> float:
    from sklearn.metrics import roc_auc_score

    return float(roc_auc_score(labels, scores))


def _test_table(workload: SparseWorkload) -> Table:
    return replace(workload, rows=workload.rows // 4, seed=1).table()


def _build_both(table: Table, folder: Path) -> dict[str, float]:
    """Each time is the better of two, of which oocgbm's first may include compiling."""
    import lightgbm

    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        store, times = Path(temporary) / "store.zarr", []
        for _ in range(2):
            ours = seconds_of(oocgbm.build_store, table, store, _TWO_THREADS | {"overwrite": True})
            times.append((ours, seconds_of(lightgbm.Dataset(*table, params=_TWO_THREADS).construct)))
        seconds, lightgbm_seconds = np.min(times, axis=0).tolist()
        sizes = {"entries": table[0].nnz, "features": table[0].shape[1], "store_bytes": folder_bytes(store)}
    return sizes | {"seconds": seconds, "lightgbm_seconds": lightgbm_seconds}


def _build_generated(workload: SparseWorkload, folder: Path) -> dict[str, float]:
    return _build_both(workload.table(), folder)


def _show_size(bench: Bench, title: str, figures: dict[str, float]) -> None:
    allowed = _ENTRY_BYTES * figures["entries"] + _FEATURE_BYTES * figures["features"]
    bench.target(f"{title}, MB of the store", figures["store_bytes"] / 1e6, most=allowed / 1e6)


def _show_building(bench: Bench, title: str, figures: dict[str, float]) -> None:
    bench.show(f"{title}, building", **figures)
    _show_size(bench, title, figures)
    bench.target(f"{title}, building, times LightGBM's time", figures["seconds"] / figures["lightgbm_seconds"], most=2)


def _building(bench: Bench) -> None:
    for workload in _workloads(bench):
        _show_building(bench, workload.values, isolated(_build_generated, workload, bench.folder))


def _beside_lightgbm(table: Table, test: Table, shape: dict[str, int], rounds: int) -> dict[str, float]:
    import lightgbm

    params = BASE_PARAMS | shape | _TWO_THREADS | {"device_type": "cpu"}
    run = measured_run(oocgbm.Dataset(*table), params, rounds)
    peer_data, started = lightgbm.Dataset(*table, params=params).construct(), time.perf_counter()
    peer = lightgbm.Booster(params, peer_data)  # This takes minutes, since it visits every cell of the table.
    peer_setup_seconds = time.perf_counter() - started
    peer_seconds = statistics.median([seconds_of(peer.update) for _ in range(rounds)][1:])
    return {
        "seconds": run.median_seconds,
        "peer_seconds": peer_seconds,
        "setup_seconds": run.setup_seconds,
        "peer_setup_seconds": peer_setup_seconds,
        "auc": _auc(test[1], run.booster.predict(test[0])),
        "peer_auc": _auc(test[1], peer.predict(test[0])),
    }


def _generated_beside_lightgbm(workload: SparseWorkload) -> dict[str, float]:
    return _beside_lightgbm(workload.table(), _test_table(workload), _DEPTH_6, _ROUNDS)


def _beside_xgboost(workload: SparseWorkload) -> dict[str, Any]:
    import xgboost

    table, (test_X, test_y) = workload.table(), _test_table(workload)
    run = measured_run(oocgbm.Dataset(*table), _DEPTH_6 | {"device_type": "cuda"}, _ROUNDS)
    peer, peer_seconds = timed_xgboost(xgboost.QuantileDMatrix(*table, max_bin=255), "depth 6", 255, _ROUNDS)
    peer.set_param({"device": "cpu"})
    return {
        "card": gpu_name(),
        "setup_seconds": run.setup_seconds,
        "seconds": run.median_seconds,
        "peer_seconds": peer_seconds,
        "auc": _auc(test_y, run.booster.predict(test_X)),
        "peer_auc": _auc(test_y, peer.inplace_predict(test_X)),
    }


def _show_training(bench: Bench, title: str, peer: str, figures: dict[str, Any], least: float) -> None:
    bench.show(f"{title}, a round beside {peer}", **figures)
    bench.target(f"{title}, times faster than {peer}", figures["peer_seconds"] / figures["seconds"], least=least)
    bench.target(f"{title}, test AUC", figures["auc"], least=figures["peer_auc"] - AUC_TOLERANCE)


def _on_the_cpu(bench: Bench) -> None:
    for workload in _workloads(bench):
        _show_training(bench, workload.values, "LightGBM", isolated(_generated_beside_lightgbm, workload), least=1)


def _on_the_gpu(bench: Bench) -> None:
    for workload in _workloads(bench):
        _show_training(bench, workload.values, "XGBoost", isolated(_beside_xgboost, workload), least=2)


def _within_budget(step: str, batches: list[Path], store: Path, device: str) -> dict[str, float]:
    """The interpreter's own memory is the peak after a run on a small table, which also does the compiling."""
    params = {"host_memory": _MILLIONS_BUDGET, "verbosity": 0}
    training = BASE_PARAMS | _DEPTH_6 | params | {"device_type": device}
    oocgbm.train(
        training | {"device_type": device if step == "training" else "cpu"}, oocgbm.Dataset(*_WARM_UP.table()), 1
    )
    own, started = peak_resident_bytes(), time.perf_counter()
    if step == "binning":
        oocgbm.build_store(lambda: map(load_batch, batches), store, params)
    else:
        oocgbm.train(training, oocgbm.Dataset(store), _MILLIONS_ROUNDS)
    seconds, peak = time.perf_counter() - started, peak_resident_bytes()
    return {"seconds": seconds, "peak_resident_GB": peak / GB, "interpreter_GB": own / GB}


def _millions(bench: Bench) -> None:
    large, seconds = SparseWorkload(int(2_000_000 * bench.scale), 3_000_000, "distinct"), []
    for workload in (replace(large, rows=large.rows // 10), large):
        title = f"millions, {workload.rows:,} rows"
        with tempfile.TemporaryDirectory(dir=bench.folder) as folder:
            batches, store = isolated(workload.save_batches, Path(folder)), Path(folder) / "store.zarr"
            seconds.append(0.0)
            for step in ("binning", "training"):
                figures = isolated(_within_budget, step, batches, store, bench.device)
                bench.show(f"{title}, {step}", **figures)
                used = figures["peak_resident_GB"] - figures["interpreter_GB"]
                bench.target(f"{title}, {step}, GB beyond the interpreter's", used, most=_MILLIONS_BUDGET / GB)
                seconds[-1] += figures["seconds"]
            sizes = {"entries": 100 * workload.rows, "features": workload.features, "store_bytes": folder_bytes(store)}
            _show_size(bench, title, sizes)
    bench.target("millions, times as long with ten times the rows", seconds[1] / seconds[0], most=_MOST_GROWTH)


def _on_text(corpus: Path, folder: Path) -> tuple[dict[str, float], dict[str, float]]:
    """Returns the figures of building, and the means over the folds of those of training."""
    X, y = count_words(corpus)
    held_out = [np.arange(len(y)) % _TEXT_FOLDS == fold for fold in range(_TEXT_FOLDS)]
    folds = [
        _beside_lightgbm((X[~rows], y[~rows]), (X[rows], y[rows]), TREE_SHAPES["31 leaves"], _TEXT_ROUNDS)
        for rows in held_out
    ]
    return _build_both((X, y), folder), {name: statistics.mean(fold[name] for fold in folds) for name in folds[0]}


def _text(bench: Bench) -> None:
    if bench.corpus is None:
        raise SystemExit("the job text needs --corpus")
    building, training = isolated(_on_text, bench.corpus, bench.folder)
    _show_building(bench, "text", building)
    bench.show("text, a round beside LightGBM", **training)
    bench.target("text, test AUC", training["auc"], least=training["peer_auc"] - AUC_TOLERANCE)
