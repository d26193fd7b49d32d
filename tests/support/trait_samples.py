"""A table with several labels, some of them missing, and the models of a run that are compared with their own runs."""

import numpy as np
import pandas as pd

import oocgbm

KEPT = ["height", "ill", "kind", "share", "time", "died", "weight", "huge"]
COMMON = {"verbosity": -1, "num_threads": 1, "num_leaves": 6, "missing_label": "skip", "valid_rows": "2400:"}

# They end in another order than this, so that the engine closes gaps at its front, in its middle and at its end.
MODELS = [
    {"label": "height", "num_iterations": 3, "lambda_l2": 20},
    {"label": "kind", "objective": "multiclass", "num_class": 3, "bagging_freq": 1, "bagging_fraction": 0.7},
    {"label": "ill", "objective": "binary", "metric": "auc", "learning_rate": 3, "early_stopping_round": 1},
    {"label": "share", "objective": "cross_entropy_lambda", "rows": "300:2000", "num_iterations": 6},
    {"label": "height", "objective": "l1", "weight": "weight", "min_data_in_leaf": 200, "feature_fraction": 0.5},
    {"label": "ill", "objective": "binary", "data_sample_strategy": "goss", "learning_rate": 0.5, "num_iterations": 5},
]
ROUNDS = 8


def trait_table(rows=3000, features=70, seed=0):
    """The last feature is so rare that `feature_pre_filter` drops it for large leaves."""
    random = np.random.default_rng(seed)
    X = random.integers(0, 12, (rows, features)).astype(float)
    X[:, -1] = random.random(rows) < 0.03
    table = pd.DataFrame(X, columns=[f"x{number}" for number in range(features)])

    def signal(first):
        return X[:, first] - X[:, first + 9] + X[:, first + 20] / 2 + 9 * X[:, -1] + random.normal(0, 3, rows)

    table["height"] = np.where(random.random(rows) < 0.2, np.nan, signal(0).round(2))
    table["ill"] = np.where(random.random(rows) < 0.3, None, np.where(signal(1) > 3, "yes", "no"))
    table["kind"] = np.searchsorted([0, 5], signal(2))
    table["share"] = (1 / (1 + np.exp(-signal(3) / 5))).round(3)
    table["time"], table["died"] = np.exp(signal(4) / 9).round(1), random.integers(0, 2, rows)
    table["weight"], table["huge"] = random.uniform(0.5, 2, rows).round(2), 60.0 * (X[:, 0] > 9)
    return table


def trait_store(path):
    params = {"label_column": "none", "keep_columns": KEPT, "chunk_rows": 512, "verbosity": -1}
    oocgbm.build_store(trait_table(), path, params)
    return path


def alone(params, store, **arguments):
    return oocgbm.train(params, oocgbm.Dataset(store), ROUNDS, **arguments)


def essence(booster):
    """All that a run decides about a model."""
    return booster.model_to_string(), booster.best_iteration, dict(booster.best_score), booster.report["metrics"]
