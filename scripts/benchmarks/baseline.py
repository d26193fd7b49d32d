"""This checkout beside another version, on the dense workloads. Each version has a process, and the two take turns.

Run as a module, this is such a process. It calls the functions that arrive on its input, with whichever oocgbm is first
on its path.
"""

import contextlib
import functools
import os
import pickle
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import oocgbm
from benchmarks import limits
from benchmarks.harness import Bench, array_library, measured_run, seconds_of
from benchmarks.workloads import TREE_SHAPES, Workload

_CHECKOUT = Path(__file__).resolve().parents[2]
_MOST_SLOWDOWN, _TURNS = 1.05, 2
_PLAIN = TREE_SHAPES["depth 6"] | {"look_ahead": False}

Version = Callable[..., Any]
"""Calls a function, with the given arguments, in that version's process."""


def against_other_version(bench: Bench, names: list[str]) -> None:
    if bench.baseline is None or not (bench.baseline / "oocgbm").is_dir():
        raise SystemExit("this suite needs --baseline, a checkout of the version to compare with")
    with _version(bench.baseline.resolve()) as old, _version(_CHECKOUT) as new:
        for name in names or (["tall", "mid", "wide"] if bench.device == "cuda" else ["cpu-tall", "cpu-wide"]):
            with tempfile.TemporaryDirectory(dir=bench.folder) as folder:
                _compare(bench, bench.workload(name), {old: Path(folder) / "old", new: Path(folder) / "new"})


@contextlib.contextmanager
def _version(checkout: Path) -> Iterator[Version]:
    folders = [checkout, checkout / "kernels", checkout / "storage", _CHECKOUT / "scripts"]
    path = os.pathsep.join([*map(str, folders), os.environ.get("PYTHONPATH", "")])
    command, pipes = [sys.executable, "-P", "-m", __name__], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path}, **pipes) as process:

        def call(function: Callable[..., Any], *arguments: Any) -> Any:
            pickle.dump((function, arguments), process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)

        if not (imported := call(_imported_package)).is_relative_to(checkout):
            raise SystemExit(f"the process for {checkout} imported {imported}")
        yield call


def _serve() -> None:
    answers, sys.stdout = sys.stdout.buffer, sys.stderr
    while sys.stdin.buffer.peek(1):
        function, arguments = pickle.load(sys.stdin.buffer)
        pickle.dump(function(*arguments), answers)
        answers.flush()


def _imported_package() -> Path:
    return Path(oocgbm.__file__)


def _bin(workload: Workload, store: Path, device: str) -> dict[str, Any]:
    """On the CPU, generating the table takes longer than binning it, and so is left out of the time."""
    library = array_library(device)
    batches = functools.partial(workload.batches, library)
    source = batches if device == "cuda" else list(batches()).__iter__
    shutil.rmtree(store, ignore_errors=True)
    seconds = seconds_of(oocgbm.build_store, lambda: source(), store, {"max_bin": workload.max_bin, "verbosity": 0})
    if device == "cuda":
        library.get_default_memory_pool().free_all_blocks()
    return {"seconds": seconds}


@functools.lru_cache(1)
def _dataset(store: Path) -> oocgbm.Dataset:
    return oocgbm.Dataset(store)


def _train(params: dict[str, Any], rounds: int, first_timed: int, store: Path) -> dict[str, Any]:
    run = measured_run(_dataset(store), params, rounds)
    return {
        "seconds": statistics.mean(run.seconds[first_timed:]),
        "setup_seconds": run.setup_seconds,
        "trees": run.trees(),
    }


def _training_jobs(bench: Bench, workload: Workload) -> dict[str, tuple[dict[str, Any], int, int]]:
    """Returns each job's parameters, its rounds, and the first round that is timed, counted from 0."""
    if bench.device == "cpu":
        return {"31 leaves": (TREE_SHAPES["31 leaves"] | {"num_threads": 2}, 10, 1)}
    paged = {"gpu_memory": bench.budget("2GB")}
    jobs = {shape: (TREE_SHAPES[shape], 20, 1) for shape in ("depth 6", "63 leaves")}
    if workload.name != "mid":
        jobs["paged from RAM"] = (_PLAIN | paged, 3, 1)
    if workload.name == "wide":
        jobs["paged, look-ahead"] = (TREE_SHAPES["depth 6"] | paged, 10, 5)
        working_set = {"working_set_features": 0.02, "working_set_refresh": 25}
        jobs["paged, working set"] = (TREE_SHAPES["depth 6"] | paged | working_set, 26, 1)
    return jobs


def _compare(bench: Bench, workload: Workload, stores: dict[Version, Path]) -> None:
    def take_turns(job: str, measure: Callable[[Version, Path], dict[str, Any]]) -> None:
        turns = [[measure(version, store) for version, store in stores.items()] for _ in range(_TURNS)]
        old, new = (min(results, key=lambda result: result["seconds"]) for results in zip(*turns, strict=True))
        title, figures = f"{workload.name}, {job}", {}
        if "trees" in new:
            figures = {"old_setup": turns[0][0]["setup_seconds"], "new_setup": turns[0][1]["setup_seconds"]}
            bench.check(old["trees"] == new["trees"], f"{title}: both versions grow the same trees")
        bench.show(title, old_seconds=old["seconds"], new_seconds=new["seconds"], **figures)
        bench.target(f"{title}, times as long", new["seconds"] / old["seconds"], most=_MOST_SLOWDOWN)

    for version, store in stores.items():
        version(_bin, replace(workload, rows=min(workload.rows, 2000)), store, bench.device)  # compiles
    take_turns("binning", lambda version, store: version(_bin, workload, store, bench.device))
    for job, (params, *rounds) in _training_jobs(bench, workload).items():
        train = functools.partial(_train, params | {"device_type": bench.device}, *rounds)
        take_turns(job, lambda version, store, train=train: version(train, store))
    if workload.name == "wide" and bench.device == "cuda":
        _compare_links(bench, stores)


def _compare_links(bench: Bench, stores: dict[Version, Path]) -> None:
    rates = []
    for version, store in stores.items():
        with tempfile.TemporaryDirectory(dir=bench.disk) as folder:
            limits.copy_folder(store, copy := Path(folder) / store.name)
            rates.append(version(limits.scan_rates, copy, bench.budget("1GB"), bench.budget("1.5GB")))
    for link, new in rates[1].items():
        bench.show(f"wide, a scan from {link}, old", **rates[0][link])
        bench.show(f"wide, a scan from {link}, new", **new)
        bench.target(f"wide, a scan from {link}, share of the link", new["share"], least=limits.LEAST_LINK_SHARE)


if __name__ == "__main__":
    _serve()
