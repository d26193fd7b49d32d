"""A tree is the same whether the device or the host steers its first levels."""

import numpy as np
import pytest

import oocgbm
from oocgbm.scan.scan_tables import ScanTables
from oocgbm.streaming.plan import Plan

CASES = {
    "the leaves limit it": {},
    "the depth limits it": {"max_depth": 4, "num_leaves": 16},
    "a power of two and one": {"num_leaves": 17},
    "branches end early": {"min_data_in_leaf": 150, "num_leaves": 200},
    "trees dwindle": {"min_gain_to_split": 30, "learning_rate": 0.7},
    "leaves may be empty": {"min_data_in_leaf": 0, "min_sum_hessian_in_leaf": 0, "min_gain_to_split": 20},
    "zero is missing": {"zero_as_missing": True},
    "classes": {"objective": "multiclass", "num_class": 3, "num_leaves": 12},
    "drawn rows and features": {"bagging_fraction": 0.6, "bagging_freq": 1, "feature_fraction": 0.4},
    "medians": {"objective": "l1"},
    "quantised": {"use_quantized_grad": True},
    "wide bins": {"max_bin": 600},
    "a working set": {"working_set_features": 6, "working_set_refresh": 2},
    "look-ahead": {"look_ahead": True, "num_leaves": 5},
}


def train(params):
    random = np.random.default_rng(0)
    X = random.normal(size=(1500, 40)).round(2)
    X[:, ::3] = X[:, ::3].round()
    y = X[:, 0] + X[:, 1] * X[:, 2] + np.abs(X[:, 4]) + random.normal(size=len(X))
    X[:, :3][random.random((len(X), 3)) < 0.2] = np.nan
    labels = np.digitize(y, [0, 1.5]) if "num_class" in params else y
    return oocgbm.train(params | {"verbosity": -1}, oocgbm.Dataset(X, labels), 6)


@pytest.fixture
def waits(monkeypatch):
    """The tables of each scan that the host has waited for."""
    fetch, fetched = ScanTables.fetch, []
    monkeypatch.setattr(ScanTables, "fetch", lambda *arguments: fetched.append(arguments[0]) or fetch(*arguments))
    return fetched


@pytest.mark.parametrize("case", CASES)
def test_the_opening_saves_waits_and_changes_no_tree(device_type, case, waits, monkeypatch):
    params = CASES[case] | {"device_type": device_type}
    opened, fewer_waits = train(params), len(waits)
    monkeypatch.setattr(Plan, "most_opened_features", 0)
    steered = train(params)
    assert fewer_waits < len(waits) - fewer_waits
    assert opened.model_to_string() == steered.model_to_string()
    assert opened.report["passes"] == steered.report["passes"]


def test_a_tree_that_its_depth_limits_takes_one_wait(device_type, waits):
    train({"device_type": device_type, "max_depth": 4, "num_leaves": 16})
    assert len(waits) == 4 + 5  # The first tree shows that the levels are worth it.
