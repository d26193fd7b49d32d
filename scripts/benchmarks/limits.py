"""How close runs come to the machine's limits, and whether they keep to their budgets."""

import os
import shutil
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import oocgbm
from benchmarks import ceilings
from benchmarks.harness import GB, Bench, build_on_gpu, cuda_context_gb, gpu_name, isolated, measured_run
from benchmarks.kernel_timer import timed_kernels
from benchmarks.workloads import TREE_SHAPES

_EXACT = {"device_type": "cuda", "look_ahead": False}
_LEAST_KERNEL_RATE, _MOST_GROWTH = 1000, 11
LEAST_LINK_SHARE = 0.8


def _store(bench: Bench, name: str) -> Path:
    path = bench.folder / f"{name}.zarr"
    return path if path.exists() else isolated(build_on_gpu, [bench.workload(name)], bench.folder)[0][0]


def budget_and_kernel(bench: Bench, names: list[str]) -> None:
    budget = bench.budget("2GB")
    for name in names or ["tall-20GB", "wide-20GB"]:
        figures = isolated(_budget_and_kernel, _store(bench, name), budget)
        bench.show(f"{name}, gpu_memory={budget / GB:g}GB", card=gpu_name(), **figures)
        bench.check(figures["peak_gpu_GB"] <= budget / GB + figures["context_GB"], f"{name}: the budget holds")
        bench.check(figures["same_trees"], f"{name}: the trees are those of a resident run")
        bench.check(figures["histogram_GB/s"] >= _LEAST_KERNEL_RATE, f"{name}: the histogram kernel is fast")


def _budget_and_kernel(store: Path, budget: int) -> dict[str, Any]:
    context, data, params = cuda_context_gb(), oocgbm.Dataset(store), TREE_SHAPES["depth 6"] | {"device_type": "cuda"}
    paged = measured_run(data, params | {"gpu_memory": budget}, 2)
    resident = measured_run(data, params, 2)
    with timed_kernels() as timer:
        measured_run(data, _EXACT | {"num_leaves": 2}, 10)
        root_seconds = sum(timer.take_seconds()["build_histograms"]) / 10
    return {
        "first_tree_seconds": paged.seconds[0],
        **paged.peaks,
        "context_GB": context,
        "same_trees": paged.trees() == resident.trees(),
        "histogram_GB/s": paged.booster.report["store_bytes"] / root_seconds / GB,
    }


def links(bench: Bench, names: list[str]) -> None:
    """A scan's rate is all the bytes that reach the GPU over the whole time of rounds with one split."""
    for name in names or ["wide-20GB"]:
        source = _store(bench, name)
        with tempfile.TemporaryDirectory(dir=bench.disk) as folder:
            store = Path(folder) / source.name
            copy_folder(source, store)
            for link, figures in isolated(scan_rates, store, bench.budget("4GB"), bench.budget("3GB")).items():
                bench.show(f"{name}, from {link}", card=gpu_name(), **figures)
                bench.check(figures["share"] >= LEAST_LINK_SHARE, f"{name}: a scan from {link} keeps the link busy")


def copy_folder(source: Path, target: Path) -> None:
    files: list[tuple[str, str]] = []
    shutil.copytree(source, target, copy_function=lambda *pair: files.append(pair))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(shutil.copyfile, *zip(*files, strict=True)))
    os.sync()


def scan_rates(store: Path, gpu_memory: int, small_host_memory: int) -> dict[str, dict[str, float]]:
    paths = {
        "pinned RAM": ({}, 4, ceilings.pinned_to_gpu),
        "the page cache": (
            {"host_memory": small_host_memory, "direct_io": False},
            4,
            lambda: ceilings.files_to_gpu(store, False, 3),
        ),
        "disk": (
            {"host_memory": small_host_memory, "direct_io": True},
            2,
            lambda: ceilings.files_to_gpu(store, True, 1),
        ),
    }
    results = {}
    for link, (settings, rounds, measure_bare) in paths.items():
        data = oocgbm.Dataset(store)
        run = measured_run(data, _EXACT | {"num_leaves": 2, "gpu_memory": gpu_memory} | settings, rounds)
        # What was cached in RAM did not come over the link in question.
        moved = run.read if settings else run.scanned
        rate = statistics.mean(moved[1:]) / statistics.mean(run.seconds[1:]) / GB
        del data
        bare = measure_bare()
        results[link] = {"scan_GB/s": rate, "bare_GB/s": bare, "share": rate / bare}
    return results


def scaling(bench: Bench, names: list[str]) -> None:
    for name in names or ["tall", "wide"]:
        large = bench.workload(name)
        tenth = {"rows": large.rows // 10} if large.rows > large.features else {"features": large.features // 10}
        small = isolated(build_on_gpu, [replace(large, name=f"{name}-tenth", **tenth)], bench.folder)[0][0]
        for tier, figures in isolated(_scaling, small, _store(bench, name)).items():
            bench.show(f"{name}, ten times the {next(iter(tenth))}, {tier}", card=gpu_name(), **figures)
            bench.check(
                figures["times_longer"] <= _MOST_GROWTH, f"{name}, {tier}: the time grows no faster than the data"
            )
            bench.check(figures["share_of_budget"] <= 1, f"{name}, {tier}: the budget holds")


def _scaling(small: Path, large: Path) -> dict[str, dict[str, float]]:
    """Budgets are the same share of each store, so that the same share of it is in each tier."""
    results = {}
    for tier, shares in {"GPU": (3, None), "RAM": (0.25, None), "page cache": (0.25, 0.4)}.items():
        seconds, used = [], []
        for data in map(oocgbm.Dataset, (small, large)):
            size = data.construct()._store.nbytes
            gpu_memory, host_memory = (share and int(share * size) for share in shares)
            run = measured_run(
                data, _EXACT | TREE_SHAPES["depth 6"] | {"gpu_memory": gpu_memory, "host_memory": host_memory}, 3
            )
            seconds.append(run.median_seconds)
            used.append(run.booster.report["peak_gpu_bytes"] / gpu_memory)
        results[tier] = {
            "small_seconds": seconds[0],
            "large_seconds": seconds[1],
            "times_longer": seconds[1] / seconds[0],
            "share_of_budget": max(used),
        }
    return results
