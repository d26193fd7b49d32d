"""The generated tables that the benchmarks train on."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

import oocgbm

_BATCH_CELLS = 1 << 29
_TEST_CELLS, _MOST_TEST_ROWS = 10**10, 1_000_000

TREE_SHAPES: dict[str, dict[str, int]] = {
    "depth 6": {"max_depth": 6, "num_leaves": 64},
    "depth 12": {"max_depth": 12, "num_leaves": 4096},
    "63 leaves": {"num_leaves": 63},
    "31 leaves": {"num_leaves": 31},
}
BASE_PARAMS = {"objective": "binary", "learning_rate": 0.1, "verbosity": 0}


@dataclass(frozen=True)
class Workload:
    """Standard normal features. `useful` of them, with an interaction and a sine, decide a noisy binary label.

    With `levels`, the features are uniform integers below that number instead.
    """

    name: str
    rows: int
    features: int
    max_bin: int
    gpu_memory: str | None = None
    useful: int = 200
    signed_labels: bool = False
    seed: int = 0
    levels: int | None = None

    def test_set(self) -> "Workload":
        return replace(
            self, name=f"{self.name}-test", rows=min(_TEST_CELLS // self.features, _MOST_TEST_ROWS, self.rows), seed=1
        )

    def batches(self, xp: Any) -> Iterator[tuple[Any, Any]]:
        """`xp` is NumPy or CuPy. Every call gives the same rows."""
        choices = np.random.default_rng(self.features)
        useful = min(self.useful, self.features // 2)
        columns = xp.asarray(choices.choice(self.features, useful, replace=False))
        weights = xp.asarray(choices.choice([-1, 1], useful) / np.sqrt(1 + np.arange(useful)), xp.float32)
        step = _BATCH_CELLS // self.features
        for index, start in enumerate(range(0, self.rows, step)):
            random = xp.random.RandomState(1_000_003 * self.seed + index)
            shape = (min(step, self.rows - start), self.features)
            X = self._features(xp, random, shape)
            z = X[:, columns]
            if self.levels:
                z = (z - (self.levels - 1) / 2) * (12 / (self.levels**2 - 1)) ** 0.5
            signal = (z * weights).sum(axis=1) + z[:, 0] * z[:, 1] + xp.sin(2 * z[:, 2])
            y = (signal + random.logistic(size=len(X)) > 0).astype(xp.float32)
            yield X, 2 * y - 1 if self.signed_labels else y

    def _features(self, xp: Any, random: Any, shape: tuple[int, int]) -> Any:
        if xp is np and self.levels:
            return random.randint(0, self.levels, shape, np.uint8)
        if self.levels:
            return xp.ceil(random.random_sample(shape, "f") * self.levels).clip(1) - 1
        return random.standard_normal(shape).astype(np.float32) if xp is np else random.standard_normal(shape, "f")

    def store(self, folder: Path, xp: Any, reference: Path | None = None) -> Path:
        """Bins the table into `folder`, unless it is there already."""
        path = folder / f"{self.name}.zarr"
        if not path.exists():
            params = {"reference": str(reference)} if reference else {"max_bin": self.max_bin}
            oocgbm.build_store(lambda: self.batches(xp), path, params | {"verbosity": 0})
        return path


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("tall", 40_000_000, 100, 255),
        Workload("mid", 1_360_000, 6_766, 63),
        Workload("wide", 100_000, 100_000, 15),
        Workload("tall-20GB", 200_000_000, 100, 255, "8GB"),
        Workload("wide-20GB", 400_000, 100_000, 15, "8GB"),
        Workload("wide-10GB", 200_000, 100_000, 15),
        Workload("narrow", 22_000_000, 8, 255),
        Workload("columns", 200_000, 10_000, 255, levels=255),
        Workload("tournament", 5_000_000, 2_376, 255, "1GB", levels=5),
        Workload("cluster-wide", 100_000, 40_960, 15),
        Workload("cluster-tall", 20_000_000, 100, 255),
        Workload("cpu-1.6GB", 80_000, 20_000, 255),
        Workload("cpu-paged", 80_000, 10_000, 255, useful=36),
        Workload("cpu-tall", 1_000_000, 28, 255),
        Workload("cpu-wide", 20_000, 10_000, 15),
    )
}
