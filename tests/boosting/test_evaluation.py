"""Metrics on row state that is paged through a small GPU."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import oocgbm
from oocgbm.boosting.evaluation import ProbedRows


@pytest.mark.parametrize("paging_device", ["simulated"], indirect=True)
def test_the_auc_of_training_rows_that_fill_the_gpu_takes_few_sweeps(paging_device, monkeypatch):
    random, sweeps, on_device = np.random.default_rng(0), [], ProbedRows._on_device
    monkeypatch.setattr(ProbedRows, "_on_device", lambda rows: sweeps.append(1) or on_device(rows))
    X, y, start = random.normal(size=(400_000, 1)), random.integers(2, size=400_000), random.normal(size=400_000)
    params = {"objective": "binary", "metric": "auc", "num_leaves": 2, "verbosity": -1, "chunk_rows": 2048}
    params |= {"device_type": paging_device, "gpu_memory": "12MB"}
    data = oocgbm.Dataset(X, y, init_score=start, params=params)
    booster = oocgbm.train(params, data, 1, valid_sets=[data])
    expected = roc_auc_score(y, start + booster.predict(X, raw_score=True))
    assert booster.best_score["training"]["auc"] == pytest.approx(expected, rel=1e-12)
    assert booster.report["peak_gpu_bytes"] <= 12e6
    assert len(sweeps) <= 16
