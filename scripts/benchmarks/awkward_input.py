"""Input of awkward shapes: thousands of tiny shards, and a million features in little memory."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import oocgbm
from benchmarks.harness import Bench, isolated

MB = 10**6
_MOST_TIMES_PANDAS, _MOST_GROWTH, _REPEATS = 3, 12, 3
_FEATURES, _ROWS, _SMALL_BUDGET = 1_000_000, 24, 200 * MB
_FORMATS = ["csv", "svm", "npy", "zarr", "arrow", "parquet"]
_TREES = ["num_iterations=2", "min_data_in_leaf=1", "device_type=cpu"]


def small_shards(bench: Bench, kinds: list[str]) -> None:
    """The processor's time to bin CSV shards of two rows, beside that for pandas to read and join them."""
    for kind in kinds or ["numbers", "text"]:
        seconds = []
        for count in (500, 5000):
            ours, pandas = isolated(_time_shards, bench.folder / f"{kind}-{count}", int(count * bench.scale), kind)
            title = f"{count:,} shards of {kind}"
            bench.show(title, seconds=ours, pandas_seconds=pandas, times_pandas=ours / pandas)
            bench.check(ours <= _MOST_TIMES_PANDAS * pandas, f"{title}: at most {_MOST_TIMES_PANDAS} times pandas")
            seconds.append(ours)
        bench.check(seconds[1] <= _MOST_GROWTH * seconds[0], f"{kind}: the time grows no faster than the shards")


def _time_shards(folder: Path, count: int, kind: str) -> list[float]:
    import pandas as pd

    folder.mkdir(exist_ok=True)
    rng, paths = np.random.default_rng(0), [folder / f"part-{number}.csv" for number in range(count)]
    lasts = ["red", "green", "blue"] if kind == "text" else ["1", "2", "3"]
    for path in paths:
        rows = (f"{rng.integers(2)},{rng.normal():.4f},{rng.normal():.4f},{rng.choice(lasts)}\n" for _ in range(2))
        path.write_text("y,a,b,c\n" + "".join(rows), encoding="utf-8")
    readers = (
        lambda: oocgbm.build_store(folder, folder.with_suffix(".store"), {"overwrite": True, "verbosity": -1}),
        lambda: pd.concat(map(pd.read_csv, paths)),
    )
    seconds = np.zeros((_REPEATS, len(readers)))
    for repeat, number in np.ndindex(seconds.shape):
        started = time.process_time()
        readers[number]()
        seconds[repeat, number] = time.process_time() - started
    return seconds.min(axis=0).tolist()


class _Outcome(NamedTuple):
    peak: int
    seconds: float
    least: int | None  # what a refusal asks for


def wide_tables(bench: Bench, formats: list[str]) -> None:
    """Each command gets a small `host_memory`, and if it refuses, the least that it asks for.

    The interpreter's own memory is the peak of the same command on a table of ten features.
    """
    for number, suffix in enumerate(formats or _FORMATS):
        narrow, wide = (_commands(bench.folder, suffix, count) for count in (10, int(_FEATURES * bench.scale)))
        for name, command in wide.items():
            if "store" in name and number > 0:
                continue
            # The first run may compile.
            own = min(_run(narrow[name], _SMALL_BUDGET).peak for _ in range(2))
            title, budget = f"{name}, {suffix}", int(_SMALL_BUDGET * bench.scale)
            first = outcome = _run(command, budget)
            refusals = 0
            # A file whose metadata does not fit must be opened before its need is known.
            while outcome.least is not None and refusals < (3 if suffix in ("arrow", "parquet") else 1):
                budget, refusals = outcome.least, refusals + 1
                outcome = _run(command, budget)
            figures = {"refusals": refusals, "first_seconds": first.seconds, "first_MB": (first.peak - own) // MB}
            used = outcome.peak - own
            bench.show(title, **figures, budget_MB=budget // MB, used_MB=used // MB, interpreter_MB=own // MB)
            bench.check(outcome.least is None and used <= budget, f"{title}: the budget holds")


def _commands(folder: Path, suffix: str, features: int) -> dict[str, list[str | Path]]:
    data, store, model, output = (folder / f"{features}.{end}" for end in (suffix, "store", "model", "txt"))
    isolated(_write_table, data, features)
    return {
        "bin": ["bin", data, "-o", store, "overwrite=true"],
        "train": ["train", data, "-o", model, *_TREES],
        "train on a store": ["train", store, "-o", model, *_TREES],
        "predict": ["predict", model, data, "-o", output],
        "predict a store": ["predict", model, store, "-o", output],
    }


def _write_table(path: Path, features: int) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq
    import zarr

    table = np.random.default_rng(0).integers(0, 100, (_ROWS, features + 1))
    names = ["y", *(f"rs{feature}" for feature in range(features))]
    if path.suffix == ".csv":
        np.savetxt(path, table, "%d", ",", header=",".join(names), comments="")
    elif path.suffix == ".svm":
        np.savetxt(path, table, " ".join(["%d", *(f"{feature}:%d" for feature in range(features))]))
    elif path.suffix == ".npy":
        np.save(path, table.astype(np.float32))
    elif path.suffix == ".zarr":
        zarr.save_array(path, table.astype(np.float32), overwrite=True)
    else:
        columns = pa.table(list(np.ascontiguousarray(table.T, np.float32)), names)
        if path.suffix == ".parquet":
            pq.write_table(columns, path, use_dictionary=False, write_statistics=False, store_schema=False)
        else:
            with pa.ipc.new_file(path, columns.schema) as writer:
                writer.write_table(columns)


def _run(words: list[str | Path], budget: int) -> _Outcome:
    command, started = [sys.executable, "-m", "oocgbm", *words, f"host_memory={budget}"], time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr is not None
        messages = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    least = re.search(r"^error: .* host_memory=(\d+)MB", messages, re.MULTILINE)
    if status and least is None:
        raise RuntimeError(messages)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return _Outcome(peak, time.perf_counter() - started, int(least[1]) * MB if least else None)
