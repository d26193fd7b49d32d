"""Small tables, and LightGBM's models of them."""

import lightgbm
import numpy as np


def awkward_table(rows=1500, seed=0):
    """Columns: continuous; the same with NaN; mostly zero, with NaN; codes of 70 and of 3 categories; constant."""
    random = np.random.default_rng(seed)
    table = random.normal(size=(rows, 6))
    table[:, 2] *= random.random(rows) < 0.5
    table[:, 3], table[:, 4], table[:, 5] = random.integers(70, size=rows), random.integers(3, size=rows), 1
    table[:, 1:4][random.random((rows, 3)) < 0.1] = np.nan
    known = np.nan_to_num(table, nan=2)
    signal = known[:, 0] + known[:, 1] + np.abs(known[:, 2]) + (known[:, 3] % 3 == 1) + (known[:, 4] == 1)
    return table, signal + random.normal(size=rows) / 3


def train_lightgbm(table, labels, rounds=8, dataset=None, **params):
    params = {"verbose": -1, "num_threads": 1, "num_leaves": 15, "min_data_in_leaf": 5, **params}
    return lightgbm.train(params, lightgbm.Dataset(table, labels, **dataset or {}), rounds)
