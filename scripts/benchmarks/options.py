"""What each objective and tree option adds to a round, with the bins on the GPU."""

from pathlib import Path
from typing import Any

import numpy as np

import oocgbm
from benchmarks.harness import Bench, build_on_gpu, gpu_name, isolated, measured_run
from benchmarks.workloads import TREE_SHAPES

_ROUNDS, _QUERY_ROWS = 8, 100


def _squared_loss(scores: np.ndarray, data: oocgbm.Dataset) -> tuple[np.ndarray, np.ndarray]:
    return scores - data.get_label(), np.ones(len(scores))


def _options(features: int) -> dict[str, dict[str, Any]]:
    return {
        "binary": {},
        "tweedie": {"objective": "tweedie"},
        "l1": {"objective": "l1"},
        "lambdarank": {"objective": "lambdarank"},
        "function": {"objective": _squared_loss},
        "goss": {"data_sample_strategy": "goss", "learning_rate": 0.6},
        "monotone": {"monotone_constraints": [1, 0, -1, 0] * (features // 4)},
        "interactions": {"interaction_constraints": [list(range(first, features, 4)) for first in range(4)]},
        "by node": {"feature_fraction_bynode": 0.5},
        "extra trees": {"extra_trees": True},
    }


def _seconds_by_option(path: Path) -> dict[str, float]:
    data = oocgbm.Dataset(path)
    classes, seconds = data.get_label(), {}
    data.set_group(np.diff([*range(0, len(classes), _QUERY_ROWS), len(classes)]))
    for name, options in _options(data.num_feature()).items():
        # Among labels that are all 0 or 1, a median is found at once.
        data.set_label(classes + np.random.default_rng(0).normal(size=len(classes)) if name == "l1" else classes)
        params = TREE_SHAPES["63 leaves"] | {"device_type": "cuda"} | options
        seconds[name] = measured_run(data, params, _ROUNDS).median_seconds
    return seconds


def round_costs(bench: Bench, names: list[str]) -> None:
    for name in names or ("tall", "wide"):
        (path,), _ = isolated(build_on_gpu, [bench.workload(name)], bench.folder)
        for option, seconds in isolated(_seconds_by_option, path).items():
            bench.show(f"{name}, {option}", gpu=gpu_name(), seconds=seconds)
