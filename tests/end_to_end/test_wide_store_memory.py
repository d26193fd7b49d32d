"""The features of a wide store count against `host_memory`."""

import re

import numpy as np
import pytest

import oocgbm
from oocgbm.errors import ParameterError
from training_samples import ONE_SPLIT

FEATURES = 200_000


def least_of(refusal):
    return int(re.search(r"the least that would do is host_memory=(\d+)MB", str(refusal.value))[1])


def test_prediction_asks_for_the_memory_of_the_features(tmp_path, monkeypatch):
    monkeypatch.setattr("oocgbm.runtime.resources.UNCOUNTED_FEATURE_BYTES", 0)
    table = np.zeros((2, FEATURES), np.float32)
    table[1, -1] = 1
    path = tmp_path / "store"
    oocgbm.build_store((table, np.array([0, 8])), path, {"min_data_in_bin": 1})
    model = oocgbm.train(ONE_SPLIT | {"device_type": "cpu"}, oocgbm.Dataset(path), 1)
    with pytest.raises(ParameterError) as refusal:
        model.predict(path, host_memory="20MB")
    assert model.predict(path, host_memory=f"{least_of(refusal)}MB") == pytest.approx([0, 8], abs=1e-6)
