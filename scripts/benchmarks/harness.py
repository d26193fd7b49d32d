"""What every suite needs: processes of their own, stores, measured training runs, and a record of the results."""

import contextlib
import importlib
import multiprocessing
import statistics
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import psutil

import oocgbm
from benchmarks.workloads import BASE_PARAMS, WORKLOADS, Workload
from oocgbm.params import Params
from oocgbm.params.kinds import SIZE
from oocgbm.runs.advice import assess

Result = TypeVar("Result")
GB = 1e9
AUC_TOLERANCE = 0.002


def isolated(function: Callable[..., Result], *arguments: Any) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


@dataclass
class Bench:
    folder: Path
    disk: Path
    scale: float
    record: Callable[[dict[str, Any]], None]
    timeout: float | None = None
    device: str = "cpu"
    corpus: Path | None = None
    baseline: Path | None = None
    failures: list[str] = field(default_factory=list)

    def workload(self, name: str) -> Workload:
        return replace(WORKLOADS[name], rows=int(WORKLOADS[name].rows * self.scale))

    def budget(self, size: str) -> int:
        return int(SIZE.read(size) * self.scale)

    def show(self, title: str, **figures: Any) -> None:
        words = (
            f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}" for name, value in figures.items()
        )
        print(f"{title}: {' '.join(words)}", flush=True)
        self.record({"title": title, **figures})

    def check(self, holds: bool, claim: str) -> None:
        if not holds:
            self.failures.append(claim)

    def target(self, title: str, figure: float, *, most: float | None = None, least: float | None = None) -> None:
        """Prints a figure beside its target, and counts a miss as a failure."""
        is_met = (most is None or figure <= most) and (least is None or figure >= least)
        bound = f"at least {least:.4g}" if most is None else f"at most {most:.4g}"
        print(f"{title}: {figure:.4g}, for a target of {bound}: {'met' if is_met else 'MISSED'}", flush=True)
        self.record({"title": title, "figure": figure, "most": most, "least": least})
        self.check(is_met, f"{title} is {figure:.4g}, and should be {bound}")

    def run_jobs(self, jobs: dict[str, Callable[["Bench"], None]], names: Iterable[str]) -> None:
        if unknown := [name for name in names if name not in jobs]:
            raise SystemExit(f"this suite has no job {unknown[0]}; it has {', '.join(jobs)}")
        for name in names:
            jobs[name](self)

    def check_against_exact(self, title: str, figures: dict[str, Any]) -> None:
        """For a way to scan less, whose figures have `same_trees`, or `auc` and `exact_auc`."""
        self.check(figures.get("same_trees", True), f"{title}: the trees are the exact ones")
        self.check(figures.get("exact_auc", 0) - figures.get("auc", 1) <= AUC_TOLERANCE, f"{title}: the AUC holds")


def seconds_of(function: Callable[..., Any], *arguments: Any) -> float:
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def peak_resident_bytes() -> int:
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)


def bytes_read() -> int:
    """All that this process has read from any file, as Linux counts it. Bytes from the page cache count too."""
    return psutil.Process().io_counters().read_chars if psutil.LINUX else 0


def folder_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def array_library(device: str) -> Any:
    """The library in which to generate tables for that `device_type`."""
    return importlib.import_module("cupy" if device == "cuda" else "numpy")


def gpu_name() -> str:
    return _nvidia_smi("name").communicate()[0].strip()


def _nvidia_smi(query: str, *options: str) -> subprocess.Popen[str]:
    command = ["nvidia-smi", "--id=0", f"--query-gpu={query}", "--format=csv,noheader,nounits", *options]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def build_on_gpu(workloads: list[Workload], folder: Path) -> tuple[list[Path], float]:
    """Later workloads take the edges of the first. Returns their stores, and the seconds that the first took."""
    import cupy

    # Compiling is not part of the time.
    replace(workloads[0], name=f"{workloads[0].name}-warm-up", rows=2000).store(folder, cupy)
    started = time.perf_counter()
    first = workloads[0].store(folder, cupy)
    seconds = time.perf_counter() - started
    return [first, *(workload.store(folder, cupy, first) for workload in workloads[1:])], seconds


@contextlib.contextmanager
def peak_memory(on_gpu: bool) -> Iterator[dict[str, float]]:
    """Fills in the peaks, in GB: of this process's resident memory, and of the GPU's as the driver reports it."""
    peaks, stop, process = {"peak_host_GB": 0.0}, threading.Event(), psutil.Process()
    watcher = _nvidia_smi("memory.used", "--loop-ms=50") if on_gpu else None

    def watch_host() -> None:
        while not stop.wait(0.05):
            peaks["peak_host_GB"] = max(peaks["peak_host_GB"], process.memory_info().rss / GB)

    def watch_gpu() -> None:
        for line in watcher.stdout if watcher and watcher.stdout else ():
            peaks["peak_gpu_GB"] = max(peaks.get("peak_gpu_GB", 0.0), int(line) * 2**20 / GB)

    threads = [threading.Thread(target=target) for target in (watch_host, watch_gpu)]
    for thread in threads:
        thread.start()
    try:
        yield peaks
    finally:
        stop.set()
        if watcher:
            watcher.terminate()
        for thread in threads:
            thread.join()


def cuda_context_gb() -> float:
    """What the driver reports once a process has started CUDA and holds nothing."""
    import cupy

    cupy.cuda.Device().synchronize()
    cupy.cuda.runtime.memGetInfo()
    return int(_nvidia_smi("memory.used").communicate()[0]) * 2**20 / GB


@dataclass
class Run:
    booster: oocgbm.Booster
    setup_seconds: float
    peaks: dict[str, float]
    scanned: list[int]
    passes: list[int]
    """Like `scanned`, for each round."""
    read: list[int]
    """What `bytes_read` grew by in each round."""

    @property
    def seconds(self) -> list[float]:
        return self.booster.report["round_seconds"]

    @property
    def median_seconds(self) -> float:
        """Of the rounds after the first."""
        return statistics.median(self.seconds[1:] or self.seconds)

    def scans(self, rounds: slice = slice(None)) -> float:
        return statistics.mean(self.scanned[rounds]) / self.booster.report["store_bytes"]

    def trees(self, rounds: int = 0) -> str:
        text = self.booster.model_to_string(rounds)
        return text[text.index("Tree=0") : text.index("end of trees")]


def measured_run(
    data: oocgbm.Dataset, params: dict[str, Any], rounds: int, valid_sets: Sequence[oocgbm.Dataset] = ()
) -> Run:
    """Loading the cache counts as set-up, not as part of the first round."""
    marks = []

    def note(env: Any) -> None:
        marks.append((env.model.report["bytes_scanned"], env.model.report["passes"], bytes_read()))

    note.before_iteration = True  # type: ignore[attr-defined]
    with peak_memory(params["device_type"] == "cuda") as peaks:
        started = time.perf_counter()
        booster = oocgbm.train(BASE_PARAMS | params, data, rounds, list(valid_sets), callbacks=[note])
        setup_seconds = time.perf_counter() - started - sum(booster.report["round_seconds"])
        marks.append((booster.report["bytes_scanned"], booster.report["passes"], bytes_read()))
    return Run(booster, setup_seconds, peaks, *np.diff(marks, axis=0).T.tolist())


def planned_seconds(path: Path, params: dict[str, Any], rounds: int) -> float:
    """What `oocgbm plan` predicts for a round."""
    return assess(
        oocgbm.Dataset(path), Params.parse(BASE_PARAMS | params | {"num_iterations": rounds})
    ).given.cost.seconds


def test_auc(booster: oocgbm.Booster, path: Path) -> float:
    from sklearn.metrics import roc_auc_score

    return float(roc_auc_score(oocgbm.Dataset(path).get_label(), booster.predict(path)))
