"""Scores and labels for each objective, and the metrics of oocgbm and of LightGBM on them."""

import lightgbm
import numpy as np
import pytest

from oocgbm.metrics.evaluate import ScoreSource, evaluate_metrics
from oocgbm.metrics.row_sums import Workplace
from oocgbm.metrics.settings import MetricSettings
from oocgbm.params import Params
from oocgbm.runtime.team import ALONE
from oocgbm_kernels.metric_records import ScoreBatch

OF_TWO_CLASSES = "auc,average_precision,binary_logloss,binary_error"
OF_ANY_LABELS = f"l2,rmse,l1,r2,huber,fair,quantile,mape,poisson,tweedie,{OF_TWO_CLASSES}"
OF_PROBABILITIES = f"{OF_ANY_LABELS},cross_entropy,kullback_leibler"
OF_POSITIVE_LABELS = "gamma,gamma_deviance,poisson,tweedie,mape,r2"
OF_CLASSES = {"num_class": 4, "metric": "multi_logloss,auc_mu,multi_error"}
COSTS = [9, 1, 2, 0.25, 1, 0, 5, 1, 0.75, 2, 0, -1, 4, 1, 3, 0]
SHAPES = {"alpha": 0.3, "fair_c": 2.5, "tweedie_variance_power": 1.2, "sigmoid": 0.7}
# The parameters, and the kind of labels.
PROBLEMS = {
    **{
        objective: ({"objective": objective, "metric": OF_ANY_LABELS}, "real")
        for objective in ("regression", "regression_l1", "huber", "fair", "quantile", "mape", "custom")
    },
    **{
        objective: ({"objective": objective, "metric": OF_POSITIVE_LABELS, **SHAPES}, "positive")
        for objective in ("poisson", "gamma", "tweedie")
    },
    "binary": ({"objective": "binary", "metric": OF_PROBABILITIES, **SHAPES}, "binary"),
    "lambdarank": ({"objective": "lambdarank", "metric": OF_PROBABILITIES, **SHAPES}, "binary"),
    "cross_entropy": ({"objective": "cross_entropy", "metric": OF_PROBABILITIES, **SHAPES}, "probability"),
    "multiclass": ({"objective": "multiclass", **OF_CLASSES}, "class"),
    "multiclassova": ({"objective": "multiclassova", **OF_CLASSES, **SHAPES, "auc_mu_weights": COSTS}, "class"),
    "custom classes": ({"objective": "custom", **OF_CLASSES, "multi_error_top_k": 2}, "class"),
}
LABELS = {
    "real": lambda noisy: noisy[0],
    "positive": lambda noisy: np.exp(noisy[0]),
    "binary": lambda noisy: noisy[0] > 0,
    "probability": lambda noisy: np.clip(noisy[0] / 3, 0, 1),
    "class": lambda noisy: noisy.argmax(axis=0),
}


class Rows:
    """Gives its batches in buffers that it then spoils, as a pager reuses them."""

    def __init__(self, scores, labels, weights=None, batch_rows=(10**9,)):
        self.columns = np.atleast_2d(scores).astype(float), np.array(labels, float), weights
        self.batch_rows = batch_rows
        self.passes = 0

    def __call__(self):
        self.passes += 1
        start, number = 0, self.passes
        while start < len(self.columns[1]):
            stop = start + self.batch_rows[number % len(self.batch_rows)]
            batch = [None if column is None else np.array(column[..., start:stop]) for column in self.columns]
            yield ScoreBatch(*batch)
            batch[0][:] = batch[1][:] = -7
            start, number = stop, number + 1


def settings_of(params):
    return MetricSettings.from_params(Params.parse(params))


def evaluate(params, rows, memory=1 << 28, threads=1, team=ALONE, queries=None):
    source = ScoreSource(rows, rows, queries, {})
    return evaluate_metrics(settings_of(params), source, Workplace.on_cpu(memory, threads, team))


def make_problem(name, rows, weighted):
    random = np.random.default_rng(1)
    params, kind = PROBLEMS[name]
    classes = params.get("num_class", 1)
    scores = random.normal(size=(classes, rows))
    scores[:, ::3] = scores[:, ::3].round()
    labels = LABELS[kind](scores + random.normal(size=scores.shape))
    if kind != "positive":  # where such rows would drown the others
        scores[:, :20] = random.choice([-300.0, 300.0], (classes, 20))
    # LightGBM's average_precision is NaN if the top rows weigh nothing.
    weights = random.lognormal(0, 3, rows) * ((random.random(rows) < 0.9) | (scores[0] == scores[0].max()))
    return scores, labels.astype(np.float32), weights.astype(np.float32).astype(float) if weighted else None


def lightgbm_results(params, scores, labels, weights=None):
    scores, labels = np.atleast_2d(scores).astype(float), np.array(labels, float)
    data = lightgbm.Dataset(
        scores.T, labels, weight=weights, init_score=scores.ravel(), group=[len(labels)], params={"verbose": -1}
    )
    results = [tuple(result)[1:4] for result in lightgbm.Booster(params | {"verbose": -1}, data).eval_train()]
    # LightGBM's library maximises r2, but its Python package goes by a list of names that lacks it.
    return [
        (name, pytest.approx(value, rel=1e-11, nan_ok=True), higher or name == "r2") for name, value, higher in results
    ]
