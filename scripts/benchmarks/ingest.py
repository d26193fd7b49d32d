"""Binning files, as whole processes: beside LightGBM, on ten times the input, and from one core to all."""

import contextlib
import dataclasses
import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from benchmarks.harness import GB, Bench
from benchmarks.ingest_files import line_bytes, write_csv, write_parquet
from oocgbm.params import Params
from oocgbm.runtime.resources import thread_count
from oocgbm_storage import Store

_WIDE, _TALL = (300, 100_000), (5_000_000, 28)
_BUDGET = "host_memory=500MB"
_LARGE_BYTES, _LARGE_FILES, _LARGE_FEATURES = 20.5e9, 64, 100
_LIGHTGBM = "import sys, lightgbm; lightgbm.Dataset(sys.argv[1], params={'verbosity': -1}).construct()"


@dataclasses.dataclass(frozen=True)
class _Process:
    seconds: float
    peak_gb: float  # the resident memory of all its processes together
    has_finished: bool
    fingerprint: str = ""


def binning(bench: Bench, names: list[str]) -> None:
    """`every-file` among the names has each number of cores bin all the large files, and not a share of them."""
    rates = functools.partial(_rates, bench, "every-file" in names)
    parts: dict[str, Callable[[], None]] = {
        "wide": functools.partial(_beside_lightgbm, bench, "wide", _WIDE, [_BUDGET], times_faster=3),
        "tall": functools.partial(_beside_lightgbm, bench, "tall", _TALL, [], times_faster=1),
        "tenfold": functools.partial(_tenfold, bench, "tall", (1_000_000, _TALL[1])),
        "csv": functools.partial(rates, "csv", write_csv, line_bytes(_LARGE_FEATURES)),
        "parquet": functools.partial(rates, "parquet", write_parquet, 4 * (_LARGE_FEATURES + 1)),
        "tenfold-wide": functools.partial(_tenfold, bench, "wide", _WIDE),
    }
    chosen = [name for name in names if name != "every-file"] or list(parts)
    if unknown := set(chosen) - set(parts):
        raise SystemExit(f"the ingest suite has no part {min(unknown)}; it has {', '.join(parts)}")
    _compile(bench)
    for name in chosen:
        parts[name]()


def _compile(bench: Bench) -> None:
    """numba compiles once for each installation, which is not part of the time."""
    started = time.perf_counter()
    with _folder(bench) as folder, ThreadPoolExecutor(2) as pool:
        write_csv([folder / "small.csv"], 1000, 3)
        write_parquet([folder / "small.parquet"], 1000, 3)
        patient = dataclasses.replace(bench, timeout=None)
        list(pool.map(lambda path: _bin(patient, [path]), list(folder.iterdir())))
    bench.show("ingest, warming up", seconds=time.perf_counter() - started, cores=thread_count(Params()))


def _beside_lightgbm(bench: Bench, name: str, shape: tuple[int, int], words: list[str], times_faster: float) -> None:
    with _csv_file(bench, shape) as (path, rows):
        ours = _bin(bench, [path], *words)
        bench.show(f"ingest, {name} CSV", rows=rows, features=shape[1], **_figures(ours, [path]))
        theirs = _run(bench, [sys.executable, "-c", _LIGHTGBM, str(path)])
        ratio = theirs.seconds / ours.seconds
        bench.show(f"ingest, {name} CSV, LightGBM", **_figures(theirs, [path]), times_as_long=ratio)
    bench.check(ours.has_finished and ratio >= times_faster, f"{name}: {times_faster} times LightGBM's speed")
    bench.check(_BUDGET not in words or ours.peak_gb < 1, f"{name}: the peak is under 1 GB")


def _tenfold(bench: Bench, name: str, shape: tuple[int, int]) -> None:
    runs: list[_Process] = []
    for times in (1, 10):
        with _csv_file(bench, (shape[0] * times, shape[1])) as (path, rows):
            runs.append(_bin(bench, [path], _BUDGET))
            ratio = runs[-1].seconds / runs[0].seconds
            bench.show(f"ingest, {name} CSV, {_BUDGET}", rows=rows, **_figures(runs[-1], [path]), times_as_long=ratio)
    bench.check(runs[1].has_finished and ratio <= 11, f"{name}: ten times the rows take at most 11 times as long")
    bench.check(runs[1].peak_gb < 1, f"{name}: ten times the rows stay under 1 GB")


def _rates(bench: Bench, every_file: bool, suffix: str, write: Callable[..., None], row_bytes: int) -> None:
    """All cores come first, in case time runs out. Fewer cores get fewer files, so that every run is as short."""
    most = thread_count(Params())
    with _folder(bench) as folder:
        started = time.perf_counter()
        paths = [folder / f"part-{number}.{suffix}" for number in range(_LARGE_FILES)]
        write(paths, int(_LARGE_BYTES * bench.scale / _LARGE_FILES / row_bytes), _LARGE_FEATURES)
        bench.show(f"ingest, making {suffix} files", seconds=time.perf_counter() - started)

        def measure(cores: int, parameter: str) -> _Process:
            some = paths if every_file else paths[: max(1, len(paths) * cores // most)]
            run = _bin(bench, some, f"{parameter}={cores}", cores=cores)
            bench.show(f"ingest, {suffix} files, {parameter}={cores}", **_figures(run, some))
            return run

        in_threads, in_workers = measure(most, "num_threads"), measure(most, "num_workers")
        bench.check(in_threads.fingerprint == in_workers.fingerprint != "", f"{suffix}: threads and workers agree")
        for power in range((most - 1).bit_length()):
            measure(2**power, "num_threads")


@contextlib.contextmanager
def _folder(bench: Bench) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=bench.folder) as folder:
        yield Path(folder)


@contextlib.contextmanager
def _csv_file(bench: Bench, shape: tuple[int, int]) -> Iterator[tuple[Path, int]]:
    rows = max(3, int(shape[0] * bench.scale))
    with _folder(bench) as folder:
        write_csv([folder / "table.csv"], rows, shape[1])
        yield folder / "table.csv", rows


def _figures(run: _Process, paths: Sequence[Path]) -> dict[str, Any]:
    size = sum(path.stat().st_size for path in paths) / GB
    outcome = {"GB_per_second": size / run.seconds} if run.has_finished else {"timed_out": True}
    return {"GB": size, "seconds": run.seconds, **outcome, "peak_GB": run.peak_gb}


def _bin(bench: Bench, paths: Sequence[Path], *words: str, cores: int | None = None) -> _Process:
    with _folder(bench) as folder:
        command = [sys.executable, "-m", "oocgbm", "bin", *map(str, paths), "-o", str(folder / "store"), *words]
        run = _run(bench, [*command, f"scratch_dir={folder}", "verbosity=0"], cores)
        return (
            dataclasses.replace(run, fingerprint=Store.open(folder / "store").fingerprint) if run.has_finished else run
        )


def _run(bench: Bench, command: list[str], cores: int | None = None) -> _Process:
    def confine() -> None:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])

    started, peak, looks = time.perf_counter(), 0, 0
    process = psutil.Popen(command, preexec_fn=confine if cores and hasattr(os, "sched_setaffinity") else None)
    family = [process]
    try:
        while process.poll() is None:
            if bench.timeout is not None and time.perf_counter() - started > bench.timeout:
                return _Process(time.perf_counter() - started, peak / GB, has_finished=False)
            with contextlib.suppress(psutil.Error):
                # Listing processes is slow enough to disturb the measurement.
                if (looks := looks + 1) % 20 == 0:
                    family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(0.02)
    finally:
        if process.poll() is None:
            for member in family:
                with contextlib.suppress(psutil.Error):
                    member.kill()
            process.wait()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command[:4])
    return _Process(time.perf_counter() - started, peak / GB, has_finished=True)
