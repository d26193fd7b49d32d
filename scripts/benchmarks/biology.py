"""The `biology` suite: binning PLINK's genotypes and AnnData's single cells from their own files."""

import functools
import shutil
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

import oocgbm
from benchmarks.harness import GB, Bench, folder_bytes, isolated, peak_resident_bytes
from oocgbm.params import Params
from oocgbm.readers.packed_genotypes import pack_values
from oocgbm.runtime.resources import thread_count

_LEAST_RATE, _CORES_OF_THE_RATE = 1.0, 16
_TIMED_RUNS = 3
_MOST_STORE_SHARE = 1.1
_BUDGET = 10**9
_MOST_SLOWDOWN = 1.5
# A cohort's variants repeat after this many, which makes it quick to write and no quicker to bin.
_DISTINCT_VARIANTS = 128
_CELL_ROWS = 2000


def _write_cohort(prefix: Path, samples: int, variants: int) -> Path:
    """Writes a PLINK 1 set of common variants, of which half a percent are missing. The first ten decide the label."""
    random = np.random.default_rng(0)
    shape, frequencies = (_DISTINCT_VARIANTS, samples), random.uniform(0.05, 0.5, (_DISTINCT_VARIANTS, 1))
    values = np.sum([random.random(shape, np.float32) < frequencies for _ in range(2)], axis=0, dtype=np.float32)
    labels = values[:10].sum(axis=0) + random.normal(size=samples)
    values[random.random(shape, np.float32) < 0.005] = np.nan
    codes = pack_values(values)
    with prefix.with_suffix(".bed").open("wb") as file:
        file.write(b"\x6c\x1b\x01")
        file.writelines(codes[: variants - first] for first in range(0, variants, len(codes)))
    with prefix.with_suffix(".bim").open("w") as file:
        file.writelines(f"1\trs{number}\t0\t{number}\tA\tG\n" for number in range(variants))
    with prefix.with_suffix(".fam").open("w") as file:
        file.writelines(f"f{row} s{row} 0 0 1 {label:.3f}\n" for row, label in enumerate(labels))
    return prefix.with_suffix(".bed")


def _measured(step: str, data: Any, store: Path, params: dict[str, Any], small: Any) -> dict[str, float]:
    """Bins `data` or trains on `store`, after doing both with the `small` data, so that all the code is loaded."""
    params = params | {"verbosity": -1}
    warm_up = oocgbm.Dataset(*small) if isinstance(small, tuple) else oocgbm.Dataset(small)
    oocgbm.train(params | ({"device_type": "cpu"} if step == "binning" else {}), warm_up, 1)
    data = data() if callable(data) else data
    own, started, cpu = peak_resident_bytes(), time.perf_counter(), time.process_time()
    if step == "binning":
        oocgbm.build_store(data, store, params | {"overwrite": True})
    else:
        oocgbm.train(params, oocgbm.Dataset(store), 2)
    seconds, cpu = time.perf_counter() - started, time.process_time() - cpu
    return {"seconds": seconds, "cpu_seconds": cpu, "added_GB": (peak_resident_bytes() - own) / GB}


def _bed(bench: Bench) -> None:
    """Bins one file again and again. The first time loads all the code, which a smaller file would not."""
    samples, variants, cores = 200_000, int(40_000 * bench.scale), thread_count(Params.parse({}))
    with tempfile.TemporaryDirectory(dir=bench.folder) as folder:
        bed, store = _write_cohort(Path(folder, "a"), samples, variants), Path(folder, "store.zarr")
        title = f"bed, {samples:,} x {variants:,}"

        def rate(name: str, threads: int) -> float:
            started, cpu = time.perf_counter(), time.process_time()
            oocgbm.build_store(bed, store, {"verbosity": -1, "num_threads": threads})
            seconds, cpu = time.perf_counter() - started, time.process_time() - cpu
            shutil.rmtree(store)
            figure = bed.stat().st_size / GB / seconds
            bench.show(f"{title}, {name}", threads=threads, GB_per_second=figure, seconds=seconds, cpu_seconds=cpu)
            return figure

        rate("warm-up", cores)
        median = statistics.median(rate("all cores", cores) for _ in range(_TIMED_RUNS))
        if cores >= _CORES_OF_THE_RATE:
            bench.target(f"{title}, median GB/s", median, least=_LEAST_RATE)
            rate("a quarter of the cores", cores // 4)


def _wide(bench: Bench) -> None:
    samples, variants = 10_000, int(800_000 * bench.scale)
    params = {"host_memory": _BUDGET, "device_type": bench.device}
    with tempfile.TemporaryDirectory(dir=bench.folder) as folder:
        bed, store = isolated(_write_cohort, Path(folder, "a"), samples, variants), Path(folder, "store.zarr")
        title, small = f"wide, {samples:,} x {variants:,}", _write_cohort(Path(folder, "small"), 9000, 300)
        for step in ("binning", "training"):
            bench.show(f"{title}, {step}", **(figures := isolated(_measured, step, bed, store, params, small)))
            bench.target(f"{title}, {step}, GB beyond the interpreter's", figures["added_GB"], most=_BUDGET / GB)
        bench.target(
            f"{title}, the store over the .bed", folder_bytes(store) / bed.stat().st_size, most=_MOST_STORE_SHARE
        )


def _counts(cells: int, genes: int) -> tuple[scipy.sparse.csr_matrix, np.ndarray]:
    """Returns counts of which 5% are not zero, and a label for each cell. The cells repeat after `_CELL_ROWS`."""
    random = np.random.default_rng(0)
    block = scipy.sparse.csr_matrix(random.random((min(cells, _CELL_ROWS), genes), np.float32) < 0.05, dtype=np.float32)
    block.data[:] = random.geometric(0.5, block.nnz)
    matrix = scipy.sparse.vstack([block] * -(-cells // _CELL_ROWS), "csr")[:cells]
    return matrix, random.integers(0, 2, cells)


def _write_cells(path: Path, cells: int, genes: int, layout: str = "csr") -> Path:
    import anndata
    import pandas as pd

    matrix, labels = _counts(cells, genes)
    with pd.option_context("future.infer_string", False):
        anndata.AnnData(matrix.asformat(layout), {"y": labels}).write_h5ad(path)
    return path


def _cells(bench: Bench) -> None:
    cells, genes = int(100_000 * bench.scale), 30_000
    with tempfile.TemporaryDirectory(dir=bench.folder) as folder:
        store, title = Path(folder, "store.zarr"), f"cells, {cells:,} x {genes:,}"
        in_memory = isolated(
            _measured, "binning", functools.partial(_counts, cells, genes), store, {}, _counts(500, 300)
        )
        bench.show(f"{title}, from SciPy's csr", **in_memory)
        for layout in ("csr", "csc"):
            file = isolated(_write_cells, Path(folder, "a.h5ad"), cells, genes, layout)
            small = isolated(_write_cells, Path(folder, "small.h5ad"), 500, 300, layout)
            from_file = isolated(_measured, "binning", file, store, {"label": "y"}, small)
            bench.show(name := f"{title}, from .h5ad's {layout}", **from_file)
            bench.target(f"{name}, times as long", from_file["seconds"] / in_memory["seconds"], most=_MOST_SLOWDOWN)


_JOBS = {"bed": _bed, "wide": _wide, "cells": _cells}


def own_files(bench: Bench, names: list[str]) -> None:
    bench.run_jobs(_JOBS, names or _JOBS)
