"""oocgbm beside XGBoost on a GPU: exact growth, and on the paged workloads the ways to scan less."""

import statistics
from pathlib import Path
from typing import Any

import oocgbm
from benchmarks import ceilings
from benchmarks.harness import (
    AUC_TOLERANCE,
    GB,
    Bench,
    build_on_gpu,
    gpu_name,
    isolated,
    measured_run,
    planned_seconds,
    test_auc,
)
from benchmarks.kernel_timer import timed_kernels
from benchmarks.workloads import TREE_SHAPES
from benchmarks.xgboost_peer import run_xgboost
from oocgbm.streaming.plan import Tier
from oocgbm.streaming.tile_cache import TileCache

_SHAPES = ("depth 6", "63 leaves")
_RESIDENT_ROUNDS, _PAGED_ROUNDS, _LOOK_AHEAD_ROUNDS, _LONG_ROUNDS = 20, 3, 50, 200

Figures = dict[str, dict[str, Any]]


def against_xgboost(bench: Bench, names: list[str]) -> None:
    for name in names or ["tall", "mid", "wide", "tall-20GB", "wide-20GB"]:
        workload = bench.workload(name)
        budget = bench.budget(workload.gpu_memory) if workload.gpu_memory else None
        rounds = _PAGED_ROUNDS if budget else _RESIDENT_ROUNDS
        is_new = not (bench.folder / f"{name}.zarr").exists()
        (store, test), build_seconds = isolated(build_on_gpu, [workload, workload.test_set()], bench.folder)
        ours = isolated(_exact_runs, store, test, budget, rounds)
        if budget:
            ours |= isolated(_fewer_scans, store, test, budget, workload.features > workload.rows // 100)
        for mode, figures in ours.items():
            bench.show(f"{name}, {mode}, oocgbm", **figures)
        peer = isolated(run_xgboost, workload, rounds)
        if is_new:
            bench.show(
                f"{name}, building", card=gpu_name(), seconds=build_seconds, xgboost_seconds=peer["build_seconds"]
            )
        for shape in _SHAPES:
            bench.show(f"{name}, {shape}, XGBoost", **peer[shape])
            bench.check(
                abs(ours[shape]["auc"] - peer[shape]["auc"]) <= AUC_TOLERANCE, f"{name}, {shape}: the AUCs agree"
            )
            for mode, figures in ours.items():
                if mode.startswith(shape) and "seconds" in figures:
                    bench.show(f"{name}, {mode}, ratio", times_faster=peer[shape]["seconds"] / figures["seconds"])
        for mode, figures in ours.items():
            bench.check_against_exact(f"{name}, {mode}", figures)


def _exact_runs(store: Path, test: Path, budget: int | None, rounds: int) -> Figures:
    link, data, results = ceilings.pinned_to_gpu(), oocgbm.Dataset(store), {}
    settings = {
        shape: TREE_SHAPES[shape] | {"device_type": "cuda", "gpu_memory": budget, "look_ahead": False}
        for shape in _SHAPES
    }
    planned = {shape: planned_seconds(store, params, rounds) for shape, params in settings.items()}
    for shape, params in settings.items():
        run = measured_run(data, params, rounds)
        results[shape] = {
            "seconds": run.median_seconds,
            "planned_seconds": planned[shape],
            "setup_seconds": run.setup_seconds,
            "scans": run.scans(),
            "passes": statistics.mean(run.passes),
            "auc": test_auc(run.booster, test),
            **run.peaks,
        }
        if budget:
            moved = run.booster.report["bytes_to_device"] - (run.booster.report["bytes_scanned"] - sum(run.scanned))
            results[shape] |= {"pcie_GB/s": link, "share_of_pcie": moved / sum(run.seconds) / GB / link}
        else:
            with timed_kernels() as timer:
                measured_run(data, params, rounds)
                seconds = {name: sum(times) / rounds for name, times in timer.take_seconds().items()}
            results[shape] |= {
                "share_in_kernels": sum(seconds.values()) / run.median_seconds,
                "share_in_histograms": seconds["build_histograms"] / run.median_seconds,
            }
    return results


def _fewer_scans(store: Path, test: Path, budget: int, is_wide: bool) -> Figures:
    data, results = oocgbm.Dataset(store), {}
    resident = {shape: TREE_SHAPES[shape] | {"device_type": "cuda"} for shape in _SHAPES}
    exact = {shape: measured_run(data, params, _LONG_ROUNDS) for shape, params in resident.items()}
    for shape, params in resident.items() if is_wide else ():
        # How often it must scan does not depend on where the bins are, so late trees are counted with them resident.
        run = measured_run(data, params | {"look_ahead": True}, _LONG_ROUNDS)
        results[f"{shape}, look-ahead, trees 150 to 200, resident"] = {
            "passes": statistics.mean(run.passes[149:]),
            "plain_passes": statistics.mean(exact[shape].passes[149:]),
            "same_trees": run.trees() == exact[shape].trees(),
        }
    runs = [(shape, "look-ahead", budget, _LOOK_AHEAD_ROUNDS) for shape in _SHAPES]
    runs.append((_SHAPES[0], "look-ahead, small GPU", budget // 8, _LOOK_AHEAD_ROUNDS // 4))
    for shape, mode, gpu_memory, rounds in runs if is_wide else ():
        run = measured_run(data, resident[shape] | {"gpu_memory": gpu_memory}, rounds)
        results[f"{shape}, {mode}, trees 6 to {rounds}"] = {
            "seconds": statistics.mean(run.seconds[5:]),
            "scans": run.scans(slice(5, None)),
            "passes": statistics.mean(run.passes[5:]),
            "share_resident": data._cache.plan.bin_bytes(Tier.DEVICE) / run.booster.report["store_bytes"],
            "same_trees": run.trees() == exact[shape].trees(rounds),
        }
    working_set = {"working_set_features": 0.02} if is_wide else {"working_set_rows": 0.05}
    for shape, params in resident.items():
        TileCache.empty_idle()  # or what the run before left there would count as this one's peak
        run = measured_run(data, params | working_set | {"gpu_memory": budget}, _LONG_ROUNDS)
        results[f"{shape}, working set"] = {
            "seconds": statistics.mean(run.seconds),
            "setup_seconds": run.setup_seconds,
            "scans": run.booster.report["bytes_scanned"] / run.booster.report["store_bytes"] / _LONG_ROUNDS,
            "auc": test_auc(run.booster, test),
            "exact_auc": test_auc(exact[shape].booster, test),
            **run.peaks,
        }
    return results
