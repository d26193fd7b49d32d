"""Tables of queries that the tests of ranking share."""

from typing import NamedTuple

import numpy as np


class Ranked(NamedTuple):
    X: np.ndarray
    labels: np.ndarray
    sizes: np.ndarray
    weights: np.ndarray


def ranked_table(seed=0, queries=60, longest=300):
    """Integer features, on which our bins are LightGBM's. Some queries have one row, one label or nothing relevant."""
    random = np.random.default_rng(seed)
    sizes = random.permutation(np.r_[1, 1, 2, longest, random.integers(3, 40, queries - 4)])
    query = np.repeat(np.arange(queries), sizes)
    X = random.integers(0, 12, (len(query), 40)).astype(float)
    labels = np.clip(np.round((X[:, 0] + X[:, 35] - X[:, 2]) / 6 + random.normal(size=len(X)) / 2), 0, 4)
    labels[query % 11 == 3], labels[query % 17 == 5] = 0, 2
    return Ranked(X, labels, sizes, random.uniform(0.2, 3, len(X)).astype(np.float32).astype(float))
