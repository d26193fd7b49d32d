"""The `many` suite: what several labels or settings cost in one run, beside one model."""

import functools
import os
import shutil
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import oocgbm
from benchmarks.harness import GB, Bench, array_library, isolated
from benchmarks.workloads import BASE_PARAMS, TREE_SHAPES, Workload

_USEFUL = 20
_MOST_BYTES, _MOST_TIME = 1.5, 0.2
_PAGED_ROUNDS, _WIDE_ROUNDS = 2, 3
_SETTINGS = [
    {"num_leaves": leaves, "learning_rate": rate, "min_data_in_leaf": least}
    for leaves in (31, 15)
    for rate in (0.1, 0.3)
    for least in (20, 100)
]


def with_traits(store: Path, labels: np.ndarray, path: Path) -> None:
    """Makes `path` a copy of `store` with the kept columns `trait_0`, ..., one for each line of `labels`."""
    table = pa.table({f"trait_{number}": own.astype(np.int8) for number, own in enumerate(labels)})
    # An append changes no file in place, so the copy can share the bins of the store that other jobs use.
    unfinished = shutil.copytree(store, path.with_suffix(".part"), copy_function=os.link)
    oocgbm.build_store(table, unfinished, {"append": "columns", "keep_columns": "trait_*", "verbosity": 0})
    unfinished.rename(path)


def _with_labels(workload: Workload, count: int, folder: Path, device: str) -> Path:
    """Returns the workload's store with the kept columns `trait_0`, ..., each decided by features of its own."""
    xp, path = array_library(device), folder / f"{workload.name}-{count}-labels.zarr"
    if not path.exists():
        random = np.random.default_rng(0)
        columns = xp.asarray(random.choice(workload.features, (count, _USEFUL)))
        weights = xp.asarray(random.choice([-1, 1], (count, _USEFUL)) / np.sqrt(1 + np.arange(_USEFUL)))
        signals = xp.concatenate([(X[:, columns] * weights).sum(axis=2) for X, _ in workload.batches(xp)])
        labels = (signals if xp is np else signals.get()) + random.logistic(size=signals.shape) > 0
        with_traits(workload.store(folder, xp), labels.T, path)
    return path


def _measure(path: Path, listed: list[dict[str, Any]], rounds: int) -> dict[str, Any]:
    """Trains the first of `listed` alone, and then all together. Each run opens the store anew, and loads its cache."""
    figures: dict[str, Any] = {}
    oocgbm.train(listed[0] | {"rows": ":2000"}, oocgbm.Dataset(path), 1)  # Compiling is not part of the time.
    for name, some in (("one", listed[:1]), ("all", listed)):
        started = time.perf_counter()
        first, *_ = oocgbm.train_many(some, oocgbm.Dataset(path), rounds)
        figures[name] = first.report | {"total": time.perf_counter() - started, "text": first.model_to_string()}
    return figures


def _compare(bench: Bench, title: str, path: Path, listed: list[dict[str, Any]], rounds: int) -> dict[str, Any]:
    figures = isolated(_measure, path, listed, rounds)
    for name, own in figures.items():
        bench.show(
            f"{title}, {name}",
            seconds=own["total"],
            seconds_a_round=float(np.mean(own["round_seconds"])),
            passes=own["passes"],
            scanned_GB=own["bytes_scanned"] / GB,
            from_disk_GB=own["bytes_from_disk"] / GB,
            turns=own["turns"],
        )
    bench.check(figures["one"]["text"] == figures["all"]["text"], f"{title}: the first model is that of its own run")
    return figures


def _paged(max_bin: int, bench: Bench) -> None:
    """Eight labels, and eight settings, on a store that is larger than `host_memory`."""
    workload = Workload(f"paged-{max_bin}", int(60_000 * bench.scale), 2_000, max_bin)
    path = isolated(_with_labels, workload, 8, bench.folder, "cpu")
    params = BASE_PARAMS | {"device_type": "cpu", "host_memory": bench.budget("64MB"), "look_ahead": False}
    labels = [{"label": f"trait_{number}"} for number in range(8)]
    shallow = [own | {"max_depth": 6} for own in labels]
    for title, varied in (("8 labels, max_depth=6", shallow), ("8 labels", labels), ("8 settings", _SETTINGS)):
        title = f"{max_bin} bins, {title}"
        figures = _compare(bench, title, path, [params | own for own in varied], _PAGED_ROUNDS)
        ratio = figures["all"]["bytes_from_disk"] / figures["one"]["bytes_from_disk"]
        bench.target(f"{title}, bytes from disk over one model's", ratio, most=_MOST_BYTES)


def _wide(bench: Bench) -> None:
    """Forty labels on a GPU. The time of forty runs is that of one, times forty."""
    path = isolated(_with_labels, bench.workload("wide-20GB"), 40, bench.folder, bench.device)
    params = BASE_PARAMS | TREE_SHAPES["depth 6"] | {"device_type": bench.device, "look_ahead": False}
    listed = [params | {"gpu_memory": bench.budget("8GB"), "label": f"trait_{n}"} for n in range(40)]
    figures = _compare(bench, "40 labels", path, listed, _WIDE_ROUNDS)
    # In so short a run, loading the cache once in place of forty times would flatter the comparison.
    ratio = sum(figures["all"]["round_seconds"]) / (len(listed) * sum(figures["one"]["round_seconds"]))
    bench.check(figures["all"]["turns"] == 1, "40 labels: the first model's rounds are those of all")
    bench.target("40 labels, time of the rounds over 40 times that of one model's", ratio, most=_MOST_TIME)


_PAGED_JOBS = {f"paged-{bins}": functools.partial(_paged, bins) for bins in (63, 255)}
_JOBS = {**_PAGED_JOBS, "wide": _wide}


def shared_scans(bench: Bench, names: list[str]) -> None:
    bench.run_jobs(_JOBS, names or (_JOBS if bench.device == "cuda" else _PAGED_JOBS))
