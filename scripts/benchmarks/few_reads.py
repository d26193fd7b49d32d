"""Long runs on a working set of features, with `working_set_refresh=auto`: what they read, and what they lose."""

import os
import shutil
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import oocgbm
from benchmarks.harness import (
    AUC_TOLERANCE,
    Bench,
    array_library,
    build_on_gpu,
    bytes_read,
    folder_bytes,
    gpu_name,
    isolated,
    measured_run,
    planned_seconds,
    test_auc,
)
from benchmarks.many_models import with_traits
from benchmarks.polygenic import Polygenic
from benchmarks.sparse_tables import count_words
from benchmarks.workloads import BASE_PARAMS, TREE_SHAPES
from oocgbm_storage import Store
from oocgbm_storage.repeat import repeat_rows

_ROUNDS = 1000
_PARAMS = TREE_SHAPES["31 leaves"] | {"working_set_features": 0.01}
_PLAIN = Polygenic("polygenic", 4_000_000, 50_000, 2_000)
# Each table, with the most reads that it may take.
_TABLES = {
    "polygenic": (_PLAIN, 1),
    "sorted": (replace(_PLAIN, name="sorted", is_sorted=True), 1.5),
    "late-feature": (replace(_PLAIN, name="late-feature", has_late_feature=True), 1.5),
}
_PAIRS, _TABLES_OF_PAIRS, _INTERACTION_ROUNDS = 12, 8, 300
_REPEATS = 80
_TRAITS, _MOST_READS_OF_TRAITS = 40, 6
_WAYS = {"auto": {}, "fixed": {"working_set_refresh": 25}, "exact": {"working_set_features": 0}}
_FOLDS, _SHUFFLES, _REAL_ROUNDS = 5, 4, 200


def long_runs(bench: Bench, names: list[str]) -> None:
    jobs = {name: partial(_polygenic, name) for name in _TABLES} | {"interactions": _interactions, "real": _real_tables}
    bench.run_jobs(jobs | {"800GB": _repeated, "traits": _traits}, names or jobs)


def _narrowed(table: Polygenic, scale: float) -> Polygenic:
    """`--scale` shrinks the features, since the slices depend on the rows."""
    return replace(table, features=int(table.features * scale), useful=int(table.useful * scale))


def _polygenic(name: str, bench: Bench) -> None:
    table, most_reads = _narrowed(_TABLES[name][0], bench.scale), _TABLES[name][1]
    figures = isolated(_train_polygenic, table, bench.device, bench.folder)
    bench.show(name, **({"card": gpu_name()} if bench.device == "cuda" else {}), features=table.features, **figures)
    bench.target(f"{name}, reads", figures["reads"], most=most_reads)
    bench.target(f"{name}, test AUC", figures["auc"], least=figures["true_features_auc"] - AUC_TOLERANCE)


def _reads_since(before: int, store: Path, booster: oocgbm.Booster) -> dict[str, float]:
    purposes = {f"reads_for_{purpose}": share for purpose, share in booster.report["reads"].items()}
    return {"reads": (bytes_read() - before) / folder_bytes(store)} | purposes


def _counted_run(store: Path, params: dict[str, Any]) -> tuple[oocgbm.Booster, dict[str, Any]]:
    planned, before = planned_seconds(store, params, _ROUNDS), bytes_read()
    run = measured_run(oocgbm.Dataset(store), params, _ROUNDS)
    return run.booster, {
        "trees": run.booster.num_trees(),
        **_reads_since(before, store, run.booster),
        "seconds": run.setup_seconds + sum(run.seconds),
        "planned_seconds": planned * _ROUNDS,
    }


def _train_polygenic(table: Polygenic, device: str, folder: Path) -> dict[str, Any]:
    store = table.store(folder, array_library(device))
    test, params = table.test_set().store(folder, array_library(device), store), _PARAMS | {"device_type": device}
    booster, figures = _counted_run(store, params)
    true_features = measured_run(oocgbm.Dataset(store), params | _told_the_truth(table, 0), _ROUNDS).booster
    return figures | {"auc": test_auc(booster, test), "true_features_auc": test_auc(true_features, test)}


def _told_the_truth(table: Polygenic, trait: int) -> dict[str, Any]:
    return {"working_set_features": 0, "use_columns": [f"Column_{column}" for column in table.effects(trait)[0]]}


def _traits(bench: Bench) -> None:
    """Forty labels of the polygenic table in one run. Every fifth is compared with one told its true features."""
    table, machine = _narrowed(_PLAIN, bench.scale), {"device_type": bench.device, "host_memory": bench.budget("32GB")}
    figures = isolated(_train_traits, table, machine, bench.folder)
    bench.show("traits", **({"card": gpu_name()} if bench.device == "cuda" else {}), features=table.features, **figures)
    bench.target("traits, reads", figures["reads"], most=_MOST_READS_OF_TRAITS)
    bench.target("traits, the greatest loss of test AUC", figures["greatest_auc_loss"], most=AUC_TOLERANCE)


def _train_traits(table: Polygenic, machine: dict[str, Any], folder: Path) -> dict[str, Any]:
    from sklearn.metrics import roc_auc_score

    xp = array_library(machine["device_type"])
    plain, params = table.store(folder, xp), BASE_PARAMS | _PARAMS | machine
    if not (store := plain.with_suffix(".traits.zarr")).exists():
        with_traits(plain, table.traits(_TRAITS, xp), store)
    before, started = bytes_read(), time.perf_counter()
    boosters = oocgbm.train_many(params | {"labels": "trait_*"}, oocgbm.Dataset(store), _ROUNDS)
    figures = _reads_since(before, store, boosters[0]) | {"seconds": time.perf_counter() - started}

    test, losses = table.test_set().store(folder, xp, plain), []
    for trait, labels in list(enumerate(table.test_set().traits(_TRAITS, xp)))[::5]:
        told = params | _told_the_truth(table, trait) | {"label": f"trait_{trait}"}
        pair = oocgbm.train(told, oocgbm.Dataset(store), _ROUNDS), boosters[trait]
        losses.append(np.subtract(*(roc_auc_score(labels, booster.predict(test)) for booster in pair)))
    return figures | {"mean_auc_loss": float(np.mean(losses)), "greatest_auc_loss": float(max(losses))}


def _repeated(bench: Bench) -> None:
    """The store's files are hard links, so its rows repeat. `--timeout` ends the run with a part of the trees."""
    workload = bench.workload("wide-10GB")
    (small, test), _ = isolated(build_on_gpu, [workload, workload.test_set()], bench.folder)
    large = repeat_rows(Store.open(small), bench.folder / "800GB.zarr", _REPEATS, overwrite=True)
    machine = {"gpu_memory": bench.budget("6GB"), "host_memory": bench.budget("32GB"), "time_limit": bench.timeout}
    figures = isolated(_train_repeated, small, large.path, test, machine)
    shutil.rmtree(large.path)
    bench.show("800GB", card=gpu_name(), **figures)
    bench.target("800GB, trees", figures["trees"], least=_ROUNDS)
    bench.target("800GB, reads", figures["reads"], most=1)
    bench.target("800GB, test AUC", figures["auc"], least=figures["unrepeated_auc"] - AUC_TOLERANCE)


def _train_repeated(small: Path, large: Path, test: Path, machine: dict[str, Any]) -> dict[str, Any]:
    params = _PARAMS | {"device_type": "cuda"}
    least = {"min_data_in_leaf": 20 * _REPEATS, "min_sum_hessian_in_leaf": 1e-3 * _REPEATS}
    booster, figures = _counted_run(large, params | least | machine | {"direct_io": False})
    unrepeated = measured_run(oocgbm.Dataset(small), params, booster.num_trees()).booster
    return figures | {"auc": test_auc(booster, test), "unrepeated_auc": test_auc(unrepeated, test)}


def _interactions(bench: Bench) -> None:
    """Whether a weak pair is found is a matter of luck, so each figure is the mean of several tables."""
    runs = [
        isolated(_train_interactions, int(40_000 * bench.scale), bench.device, seed) for seed in range(_TABLES_OF_PAIRS)
    ]
    figures = {way: float(np.mean([run[way] for run in runs])) for way in _WAYS}
    bench.show("interactions", **figures)
    for rival in ("fixed", "exact"):
        bench.target(f"interactions, test AUC beside {rival}", figures["auto"], least=figures[rival] - AUC_TOLERANCE)


def _train_interactions(rows: int, device: str, seed: int) -> dict[str, float]:
    """Each pair's second feature has no effect alone. The pairs weaken, so that their first features emerge in turn."""
    from sklearn.metrics import roc_auc_score

    random = np.random.default_rng(seed)
    X = 2 * random.integers(0, 2, (2 * rows, 5_000), np.int8) - 1
    firsts, seconds = random.choice(X.shape[1], (2, _PAIRS), replace=False)
    y = (X[:, firsts] * (0.5 + X[:, seconds])) @ 0.8 ** np.arange(_PAIRS) + random.logistic(size=len(X)) > 0
    data, params = oocgbm.Dataset(X[:rows], y[:rows]), _PARAMS | {"device_type": device}
    boosters = {name: measured_run(data, params | own, _INTERACTION_ROUNDS).booster for name, own in _WAYS.items()}
    return {name: float(roc_auc_score(y[rows:], booster.predict(X[rows:]))) for name, booster in boosters.items()}


def _least_loss(params: dict[str, Any], data: oocgbm.Dataset, seed: int) -> tuple[float, float]:
    """Returns the loss of a cross-validation at its best round, and the standard error of that."""
    means, deviations = oocgbm.cv(params, data, _REAL_ROUNDS, seed=seed).values()
    return min(means), deviations[np.argmin(means)] / (_FOLDS - 1) ** 0.5


def _real_tables(bench: Bench) -> None:
    """`auto` may lose by the standard error of one cross-validation. Each figure is the mean of several."""
    if bench.corpus is None or "OOCGBM_TEST_DATA" not in os.environ:
        raise SystemExit("the job real needs --corpus, and the tests' public data sets in OOCGBM_TEST_DATA")
    tables = {"text": (count_words(bench.corpus), "binary")}
    for name, objective in (("arcene", "binary"), ("mice_snp", "l2")):
        with np.load(Path(os.environ["OOCGBM_TEST_DATA"], name, f"{name}.npz")) as arrays:
            tables[name] = (arrays["X"], arrays["y"].astype(np.float64)), objective
    for name, (table, objective) in tables.items():
        params = _PARAMS | {"objective": objective, "num_leaves": 8, "learning_rate": 0.05, "verbosity": -1}
        data, losses = oocgbm.Dataset(*table), {}
        for way, own in _WAYS.items():
            runs = [_least_loss(params | own | {"device_type": bench.device}, data, seed) for seed in range(_SHUFFLES)]
            losses[way], losses["error"] = np.mean(runs, axis=0).tolist()
        bench.show(f"{name}, the least loss of cv", **losses)
        for rival in ("fixed", "exact"):
            bench.target(f"{name}, loss beside {rival}", losses["auto"], most=losses[rival] + losses["error"])
