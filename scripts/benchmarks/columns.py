"""How much of a store a job reads when it needs only some of the columns, and what many appends cost.

A read is as many bytes as the store's folder holds. `reads` counts every byte that the process took from any file,
after an untimed run has done the importing and compiling. `reported_reads` is what the run's own report says.
"""

import logging
import logging.handlers
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import oocgbm
from benchmarks.harness import Bench, Run, array_library, bytes_read, folder_bytes, isolated, measured_run, seconds_of
from benchmarks.workloads import TREE_SHAPES, Workload

_TENTH = {"feature_fraction": 0.1}
# The trees of a tenth of the features, and those of every feature.
_FRACTION_ROUNDS, _TOURNAMENT_ROUNDS = (6, 5), (20, 8)
_TREES_BEFORE_GUESSING = 3
_MOST_READS_OF_A_TENTH, _MOST_READS_OF_A_HUNDREDTH = 0.13, 0.03
# The size of each budget, as a share of the store.
_BUDGET_SHARES = {"the tenth fits": 0.25, "the tenth does not fit": 0.03}
_APPENDS, _APPENDED_ROWS, _APPENDED_FEATURES, _MOST_SLOWDOWN = 350, 500, 50, 1.5


def reads(bench: Bench, names: list[str]) -> None:
    jobs = {
        "fraction": _fraction,
        "subset": _subset,
        "predict": _predict,
        "tournament": _tournament,
        "appends": _appends,
    }
    bench.run_jobs(jobs, names or jobs)


def _store(bench: Bench, name: str) -> Path:
    path = bench.folder / f"{name}.zarr"
    if not path.exists():
        seconds = isolated(_build, bench.workload(name), bench.folder, bench.device)
        bench.show(f"{name}, generating and binning", seconds=seconds, GB=folder_bytes(path) / 1e9)
    return path


def _build(workload: Workload, folder: Path, device: str) -> float:
    return seconds_of(workload.store, folder, array_library(device))


def _counted_run(store: Path, params: dict[str, Any], rounds: int) -> tuple[Run, dict[str, float]]:
    """Counts from the opening of the store. A budget that is refused is raised to the least that would do."""
    params = dict(params)
    while True:
        try:
            measured_run(oocgbm.Dataset(store), params, 1)
            break
        except oocgbm.ParameterError as refusal:
            least = re.search(r"(gpu_memory|host_memory)=(\d+)MB", str(refusal))
            if least is None or params.get(least[1], np.inf) >= int(least[2]) * 10**6:
                raise
            params[least[1]] = int(least[2]) * 10**6
    size, before = folder_bytes(store), bytes_read()
    run = measured_run(oocgbm.Dataset(store), params, rounds)
    total = bytes_read() - before
    return run, {
        "reads": total / size,
        "reported_reads": run.booster.report["bytes_from_disk"] / size,
        "reads_to_the_first_tree": (total - sum(run.read[1:])) / size,
        "scans": sum(run.passes),
        "setup_seconds": run.setup_seconds,
        "seconds": statistics.mean(run.seconds[_TREES_BEFORE_GUESSING:]),
        "fastest_seconds": min(run.seconds),
        **{f"{name}_share": params[name] / size for name in ("gpu_memory", "host_memory") if name in params},
    }


def _with_and_without_sampling(store: Path, params: dict[str, Any], rounds: tuple[int, int]) -> list[dict[str, float]]:
    return [_counted_run(store, params | _TENTH, rounds[0])[1], _counted_run(store, params, rounds[1])[1]]


def _compare_with_every_feature(
    bench: Bench, title: str, store: Path, params: dict[str, Any], rounds: tuple[int, int]
) -> dict[str, float]:
    """The mean tree of a tenth must beat the fastest tree of every feature, which look-ahead has usually guessed."""
    tenth, every = isolated(_with_and_without_sampling, store, params | {"device_type": bench.device}, rounds)
    bench.show(f"{title}, {rounds[0]} trees of a tenth of the features", **tenth)
    bench.show(f"{title}, {rounds[1]} trees of every feature", **every)
    bench.target(f"{title}, times faster than with every feature", every["fastest_seconds"] / tenth["seconds"], least=1)
    return tenth


def _fraction(bench: Bench) -> None:
    store = _store(bench, "columns")
    names = ["gpu_memory", "host_memory"] if bench.device == "cuda" else ["host_memory"]
    for (case, share), unit in zip(_BUDGET_SHARES.items(), ("tree", "scan"), strict=True):
        params = TREE_SHAPES["depth 6"] | dict.fromkeys(names, int(share * folder_bytes(store)))
        tenth = _compare_with_every_feature(bench, f"fraction, {case}", store, params, _FRACTION_ROUNDS)
        count = _FRACTION_ROUNDS[0] if unit == "tree" else tenth["scans"]
        bench.target(f"fraction, {case}, reads a {unit}", tenth["reads"] / count, most=_MOST_READS_OF_A_TENTH)


def _tournament(bench: Bench) -> None:
    budget = bench.budget(bench.workload("tournament").gpu_memory)
    params = {"max_depth": 5, "num_leaves": 32, "gpu_memory" if bench.device == "cuda" else "host_memory": budget}
    _compare_with_every_feature(bench, "tournament, paged", _store(bench, "tournament"), params, _TOURNAMENT_ROUNDS)


def _train_on_a_hundredth(store: Path, device: str) -> dict[str, float]:
    names = oocgbm.Dataset(store).construct().get_feature_name()
    chosen = np.random.default_rng(0).choice(names, len(names) // 100, replace=False).tolist()
    return _counted_run(store, TREE_SHAPES["depth 6"] | {"device_type": device, "use_columns": chosen}, 20)[1]


def _subset(bench: Bench) -> None:
    figures = isolated(_train_on_a_hundredth, _store(bench, "columns"), bench.device)
    bench.show("subset, 20 trees of 1% of the columns, drawn at random", **figures)
    bench.target("subset, reads in all", figures["reads"], most=_MOST_READS_OF_A_HUNDREDTH)


def _predict_a_store(store: Path, device: str) -> dict[str, float]:
    params = TREE_SHAPES["31 leaves"] | _TENTH | {"device_type": device}
    text = measured_run(oocgbm.Dataset(store), params, 10).booster.model_to_string()
    oocgbm.Booster(model_str=text).predict(store)
    model, before = oocgbm.Booster(model_str=text), bytes_read()
    seconds = seconds_of(model.predict, store)
    count = (bytes_read() - before) / folder_bytes(store)
    return {"reads": count, "share_of_columns": float(np.mean(model.feature_importance() > 0)), "seconds": seconds}


def _predict(bench: Bench) -> None:
    figures = isolated(_predict_a_store, _store(bench, "columns"), bench.device)
    bench.show("predict, 10 trees", **figures)
    bench.target("predict, reads", figures["reads"], most=2 * figures["share_of_columns"] + 0.01)


def _rounds_after_appends(folder: Path, rows: int, device: str) -> dict[str, Any]:
    """The rounds of the three stores take turns, so that all meet the same noise."""
    table = Workload("appends", rows * (_APPENDS + 1), _APPENDED_FEATURES, 255)
    X, y = next(table.batches(np))
    stores = {name: folder / f"{name}.zarr" for name in ("at_once", "appended", "rewritten")}
    warnings = logging.handlers.BufferingHandler(sys.maxsize)
    logging.getLogger("oocgbm").addHandler(warnings)
    seconds = []
    for start in range(0, len(y), rows):
        part, params = slice(start, start + rows), {"append": start > 0, "verbosity": 0}
        seconds.append(seconds_of(oocgbm.build_store, (X[part], y[part]), stores["appended"], params))
    oocgbm.build_store((X, y), stores["at_once"], {"verbosity": 0})
    rewrite = [sys.executable, "-m", "oocgbm", "rewrite", stores["appended"], "-o", stores["rewritten"], "verbosity=0"]
    subprocess.run(rewrite, check=True)
    params = TREE_SHAPES["31 leaves"] | {"device_type": device}
    turns = [[measured_run(oocgbm.Dataset(store), params, 10) for store in stores.values()] for _ in range(3)]
    best = np.min([[run.median_seconds for run in turn] for turn in turns], axis=0).tolist()
    return {
        **{f"{name}_seconds": round_seconds for name, round_seconds in zip(stores, best, strict=True)},
        "first_appends_seconds": statistics.median(seconds[1:11]),
        "last_appends_seconds": statistics.median(seconds[-10:]),
        "rewrite_advised": any("oocgbm rewrite" in record.getMessage() for record in warnings.buffer),
        "same_trees": turns[0][1].trees() == turns[0][2].trees(),
    }


def _appends(bench: Bench) -> None:
    with tempfile.TemporaryDirectory(dir=bench.folder) as folder:
        figures = isolated(_rounds_after_appends, Path(folder), int(_APPENDED_ROWS * bench.scale), bench.device)
    bench.show(f"appends, a round after {_APPENDS} appends", **figures)
    bench.check(figures["same_trees"], "appends: the rewritten store gives the same trees")
    store = "rewritten" if figures["rewrite_advised"] else "appended"
    slowdown = figures[f"{store}_seconds"] / figures["at_once_seconds"]
    bench.target(f"appends, times as long on the {store} store as on one binned at once", slowdown, most=_MOST_SLOWDOWN)
