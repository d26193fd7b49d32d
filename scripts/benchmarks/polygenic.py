"""Tables of genotypes in which many columns each add a little to a binary label."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

import oocgbm

_BATCH_CELLS = 1 << 28
# A random byte is genotype 1 from the first of these on, and 2 from the second: shares of 46%, 44% and 10%.
_HETEROZYGOUS, _HOMOZYGOUS = 118, 230
_MEAN, _DEVIATION = 0.6406, 0.6583


@dataclass(frozen=True)
class Polygenic:
    """The label is above 0 for the standardised sum of the `useful` columns, with normal weights, plus normal noise."""

    name: str
    rows: int
    features: int
    useful: int
    is_sorted: bool = False
    """Whether the negative rows come first."""
    has_late_feature: bool = False
    """Whether the strongest feature is constant in the first half of the rows."""
    seed: int = 0

    def effects(self, trait: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """The useful columns of a trait, and their weights. Trait 0 is the label."""
        columns = np.random.default_rng(self.features + trait).choice(self.features, self.useful, replace=False)
        weights = np.random.default_rng(self.useful + trait).normal(size=self.useful).astype(np.float32)
        return columns, weights / np.linalg.norm(weights) / _DEVIATION

    def test_set(self) -> "Polygenic":
        name, rows = f"{self.name}-test", self.rows // 10
        return replace(self, name=name, rows=rows, is_sorted=False, has_late_feature=False, seed=1)

    def batches(self, xp: Any) -> Iterator[tuple[Any, Any]]:
        """`xp` is NumPy or CuPy. Every call gives the same rows."""
        columns, weights = map(xp.asarray, self.effects())
        strongest, step = int(abs(weights).argmax()), _BATCH_CELLS // self.features
        for label in (False, True) if self.is_sorted else (None,):
            for start in range(0, self.rows, step):
                random = xp.random.default_rng(2 * start + self.seed)
                useful = _genotypes(random, min(step, self.rows - start), self.useful, xp)
                if self.has_late_feature:
                    useful[: max(self.rows // 2 - start, 0), strongest] = 0
                y = (useful - xp.float32(_MEAN)) @ weights + random.standard_normal(len(useful)) > 0
                useful, y = (useful, y) if label is None else (useful[y == label], y[y == label])
                random = xp.random.default_rng(2 * start + self.seed + (1 + bool(label)) * 2**40)
                X = _genotypes(random, len(y), self.features, xp)
                X[:, columns] = useful
                yield X, y.astype(xp.float32)

    def traits(self, count: int, xp: Any) -> np.ndarray:
        """Returns [count, rows] labels that are made like the table's own, but each from other columns."""
        weights = np.zeros((count, self.features), np.float32)
        for trait, line in enumerate(weights):
            np.put(line, *self.effects(trait))
        sums = xp.concatenate([(X - xp.float32(_MEAN)) @ xp.asarray(weights.T) for X, _ in self.batches(xp)])
        noise = np.random.default_rng(self.seed).standard_normal((count, self.rows), np.float32)
        return (sums if xp is np else sums.get()).T + noise > 0

    def store(self, folder: Path, xp: Any, reference: Path | None = None) -> Path:
        """Bins the table into `folder`, unless it is there already."""
        path = folder / f"{self.name}-{self.rows}x{self.features}.zarr"
        if not path.exists():
            params = {"reference": str(reference)} if reference else {}
            oocgbm.build_store(lambda: self.batches(xp), path, params | {"verbosity": 0})
        return path


def _genotypes(random: Any, rows: int, columns: int, xp: Any) -> Any:
    words = random.integers(0, 2**32, -(-rows * columns // 4), xp.uint32)
    drawn = words.view(xp.uint8)[: rows * columns].reshape(rows, columns)
    return (drawn >= _HETEROZYGOUS).view(xp.uint8) + (drawn >= _HOMOZYGOUS).view(xp.uint8)
