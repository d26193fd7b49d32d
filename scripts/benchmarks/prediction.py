"""Batch prediction beside LightGBM's, of the same model on the same threads."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import oocgbm
from benchmarks.harness import Bench, isolated
from oocgbm.params import Params
from oocgbm.runtime.resources import thread_count

_TRAINING_ROWS, _ROUNDS, _LEAVES, _REPEATS = 5000, 100, 63, 3


@dataclass(frozen=True)
class _Case:
    rows: int
    features: int = 50
    classes: int = 1
    dtype: type = np.float64
    form: str = "array"
    option: str = ""


_CASES = {
    "tall": _Case(1_000_000),
    "tall-float32": _Case(1_000_000, dtype=np.float32),
    "frame": _Case(1_000_000, form="frame"),
    "mixed-frame": _Case(1_000_000, form="mixed frame"),
    "sparse": _Case(500_000, 500, form="sparse"),
    "wide": _Case(10_000, 10_000, dtype=np.float32),
    "multiclass": _Case(200_000, classes=5),
    "leaves": _Case(500_000, option="pred_leaf"),
    "contributions": _Case(10_000, option="pred_contrib"),
    "wide-contributions": _Case(4000, 10_000, dtype=np.float32, option="pred_contrib"),
}


def against_lightgbm(bench: Bench, names: list[str]) -> None:
    cases = {name: _CASES[name] for name in names or _CASES}
    for name, figures in isolated(_measure_all, cases, bench.scale).items():
        bench.show(name, **figures)
        bench.check(figures["largest_difference"] < 1e-9, f"{name}: the results are LightGBM's")
        bench.check(figures["times_faster"] >= 1, f"{name}: no slower than LightGBM")


def _measure_all(cases: dict[str, _Case], scale: float) -> dict[str, dict[str, float]]:
    return {name: _measure(case, int(case.rows * scale), thread_count(Params())) for name, case in cases.items()}


def _measure(case: _Case, rows: int, threads: int) -> dict[str, float]:
    peer, data = _train_peer(case, threads), _table(case, rows, 1)
    booster = oocgbm.Booster(model_str=peer.model_to_string())
    options: dict[str, Any] = {"num_threads": threads} | ({case.option: True} if case.option else {})
    booster.predict(data[:10], device_type="cpu", **options)  # compiles
    ours, seconds, cpu_seconds = _best(lambda: booster.predict(data, device_type="cpu", **options))
    theirs, peer_seconds, peer_cpu_seconds = _best(lambda: peer.predict(data, **options))
    return {
        "threads": threads,
        "rows": rows,
        "seconds": seconds,
        "lightgbm_seconds": peer_seconds,
        "times_faster": peer_seconds / seconds,
        "times_less_cpu": peer_cpu_seconds / cpu_seconds,
        "largest_difference": float(np.abs(ours - theirs).max()),
    }


def _train_peer(case: _Case, threads: int) -> Any:
    import lightgbm

    data = _table(case, _TRAINING_ROWS, 0)
    params = {"num_leaves": _LEAVES, "min_data_in_leaf": 5, "max_bin": 15, "num_threads": threads, "verbosity": -1}
    params |= {"objective": "multiclass", "num_class": case.classes} if case.classes > 1 else {"objective": "binary"}
    # Random labels give full trees on many features.
    labels = np.random.default_rng(0).integers(max(case.classes, 2), size=_TRAINING_ROWS)
    params["feature_fraction"] = min(1, 50 / case.features)
    return lightgbm.train(params, lightgbm.Dataset(data, labels), _ROUNDS)


def _table(case: _Case, rows: int, seed: int) -> Any:
    import pandas as pd
    import scipy.sparse

    random = np.random.default_rng(seed)
    if case.form == "sparse":
        return scipy.sparse.random(rows, case.features, 0.05, "csr", random_state=random)
    values: np.ndarray = random.random((rows, case.features), np.float32).astype(case.dtype, copy=False)
    if case.form == "array":
        return values
    frame = pd.DataFrame(values).add_prefix("x")
    if case.form == "mixed frame":
        frame["x0"] = pd.Categorical.from_codes(random.integers(26, size=rows), list("abcdefghijklmnopqrstuvwxyz"))
        frame["x1"] = random.integers(100, size=rows)
    return frame


def _best(predict: Callable[[], np.ndarray]) -> tuple[np.ndarray, float, float]:
    """The result, and the least seconds on the clock and of all threads together."""
    times = []
    for _ in range(_REPEATS):
        started, cpu_started = time.perf_counter(), time.process_time()
        result = predict()
        times.append((time.perf_counter() - started, time.process_time() - cpu_started))
    seconds, cpu_seconds = np.min(times, axis=0).tolist()
    return result, seconds, cpu_seconds
