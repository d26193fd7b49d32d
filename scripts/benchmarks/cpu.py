"""The CPU: beside LightGBM in memory, and out of core."""

import statistics
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import oocgbm
from benchmarks.harness import (
    AUC_TOLERANCE,
    GB,
    Bench,
    isolated,
    measured_run,
    peak_resident_bytes,
    seconds_of,
    test_auc,
)
from benchmarks.workloads import BASE_PARAMS, TREE_SHAPES, Workload

_SHAPES = {"cpu-tall": "63 leaves", "cpu-wide": "31 leaves"}
_CPU = {"device_type": "cpu", "num_threads": 2}
_ROUNDS, _LONG_ROUNDS, _TINY_ROUNDS = 30, 60, 100


def against_lightgbm(bench: Bench, names: list[str]) -> None:
    jobs = {name: partial(_rounds, name) for name in _SHAPES} | {"cpu-tiny": _tiny}
    bench.run_jobs(jobs, names or jobs)


def _rounds(name: str, bench: Bench) -> None:
    figures = isolated(_both, bench.workload(name), _CPU | TREE_SHAPES[_SHAPES[name]])
    bench.show(f"{name}, {_SHAPES[name]}", **figures)
    bench.target(f"{name}, times faster than LightGBM", figures["times_faster"], least=1)
    bench.check(abs(figures["auc"] - figures["lightgbm_auc"]) <= AUC_TOLERANCE, f"{name}: the AUCs agree")


def _tiny(bench: Bench) -> None:
    figures = isolated(_whole_calls)
    bench.show(f"cpu-tiny, binning and {_TINY_ROUNDS} trees", **figures)
    bench.target("cpu-tiny, times faster than LightGBM", figures["lightgbm_seconds"] / figures["seconds"], least=0.5)


def _whole_calls() -> dict[str, float]:
    """Each time is the best of several turns, so it is that of a process that has compiled all that it needs."""
    import lightgbm

    (rows,), params = Workload("cpu-tiny", 1000, 20, 255).batches(np), BASE_PARAMS | _CPU | {"verbosity": -1}
    turns = [
        [seconds_of(library.train, params, library.Dataset(*rows), _TINY_ROUNDS) for library in (oocgbm, lightgbm)]
        for _ in range(6)
    ]
    return dict(zip(("seconds", "lightgbm_seconds"), np.min(turns, axis=0).tolist(), strict=True))


def _both(workload: Workload, params: dict[str, Any]) -> dict[str, float]:
    import lightgbm
    from sklearn.metrics import roc_auc_score

    (X, y), (test_X, test_y) = (next(table.batches(np)) for table in (workload, replace(workload, seed=1)))
    params = params | {"max_bin": workload.max_bin}
    run = measured_run(oocgbm.Dataset(X, y), params, _ROUNDS)
    params = BASE_PARAMS | params | {"verbosity": -1}
    peer = lightgbm.Booster(params, lightgbm.Dataset(X, y, params=params))
    peer_seconds = statistics.median([seconds_of(peer.update) for _ in range(_ROUNDS)][1:])
    return {
        "seconds": run.median_seconds,
        "lightgbm_seconds": peer_seconds,
        "times_faster": peer_seconds / run.median_seconds,
        "auc": float(roc_auc_score(test_y, run.booster.predict(test_X))),
        "lightgbm_auc": float(roc_auc_score(test_y, peer.predict(test_X))),
    }


def out_of_core(bench: Bench, names: list[str]) -> None:
    if not names or "memory" in names:
        store = isolated(_build, [bench.workload("cpu-1.6GB")], bench.folder)[0]
        figures = isolated(_small_budget, store)
        bench.show("cpu-1.6GB, host_memory=200MB", **figures)
        bench.check(figures["peak_host_GB"] < 0.7, "the budget holds")
    for name, measure in {"modes": _modes, "noise": _noise, "folds": _folds}.items():
        if not names or name in names:
            workload = bench.workload("cpu-paged")
            stores = isolated(_build, [workload, replace(workload, name="cpu-paged-test", seed=1)], bench.folder)
            for title, figures in isolated(measure, *stores).items():
                bench.show(f"cpu-paged, {title}", **figures)
                bench.check_against_exact(title, figures)


def _build(workloads: list[Workload], folder: Path) -> list[Path]:
    first = workloads[0].store(folder, np)
    return [first, *(workload.store(folder, np, first) for workload in workloads[1:])]


def _small_budget(store: Path) -> dict[str, float]:
    run = measured_run(oocgbm.Dataset(store), _CPU | {"host_memory": "200MB"}, 4)
    return {
        "seconds": run.median_seconds,
        "scans": run.scans(),
        "peak_host_GB": peak_resident_bytes() / GB,
    }


def _paged(data: oocgbm.Dataset) -> dict[str, Any]:
    """A quarter of the store."""
    return _CPU | {"num_leaves": 15, "host_memory": data.construct()._store.nbytes // 4}


def _modes(store: Path, test: Path) -> dict[str, dict[str, Any]]:
    data = oocgbm.Dataset(store)
    exact = measured_run(data, _paged(data) | {"host_memory": None}, _LONG_ROUNDS)
    ahead, working = (
        measured_run(data, _paged(data) | mode, _LONG_ROUNDS) for mode in ({}, {"working_set_features": 0.05})
    )
    report = working.booster.report
    return {
        "plain": {"seconds": ahead.seconds[1], "scans": ahead.scans(slice(2))},
        "look-ahead": {
            "seconds": statistics.mean(ahead.seconds[5:]),
            "scans": ahead.scans(slice(5, None)),
            "same_trees": ahead.trees() == exact.trees(),
        },
        "working set of 5%": {
            "seconds": statistics.mean(working.seconds),
            "scans": report["bytes_scanned"] / report["store_bytes"] / _LONG_ROUNDS,
            "auc": test_auc(working.booster, test),
            "exact_auc": test_auc(exact.booster, test),
        },
    }


def _noise(store: Path, test: Path) -> dict[str, dict[str, Any]]:
    data = oocgbm.Dataset(store)
    data.set_label(np.random.default_rng(0).integers(0, 2, data.num_data()))
    measured_run(data, _paged(data) | {"look_ahead": True}, 2)  # compiles
    plain, ahead = (measured_run(data, _paged(data) | {"look_ahead": choice}, 12) for choice in (False, "auto"))
    slowdown, more_bytes = sum(ahead.seconds) / sum(plain.seconds), ahead.scans() / plain.scans()
    return {
        "look-ahead on noise": {
            "times_longer": slowdown,
            "times_the_bytes": more_bytes,
            "same_trees": ahead.trees() == plain.trees(),
        }
    }


def _folds(store: Path, test: Path) -> dict[str, dict[str, Any]]:
    data, results = oocgbm.Dataset(store), {}
    for look_ahead, rounds in ((False, 4), ("auto", 20)):
        params = BASE_PARAMS | _paged(data) | {"look_ahead": look_ahead}
        one = oocgbm.train(params, oocgbm.Dataset(store), rounds).report
        five = oocgbm.cv(params, oocgbm.Dataset(store), rounds, return_cvbooster=True)["cvbooster"].report
        results[f"five folds, look_ahead={look_ahead}"] = {
            "times_the_bytes": five["bytes_scanned"] / one["bytes_scanned"]
        }
    return results
