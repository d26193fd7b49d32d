"""A store of format 1 and its rewrite give the same trees, also where the rewrite holds features sparse."""

import functools
from itertools import product
from pathlib import Path

import numpy as np
import pytest

import oocgbm
from command_line import call, succeeded
from oocgbm_storage import Store
from training_samples import QUIET, on_devices_in_turn, tightest_budgets, trees_of

RELEASES = Path(__file__).parents[1] / "releases"
OLD_STORES = {
    "dense": RELEASES / "format_1" / "store.zarr",
    "appended": RELEASES / "0.1.0" / "store.zarr",
    "sparse": RELEASES / "format_1" / "mostly-zeros.zarr",
}
PARAMS = QUIET | {"num_leaves": 8, "min_data_in_leaf": 5, "min_data_per_group": 5, "training_metric": True}
MODES = {
    "look-ahead": {"look_ahead": True},
    "sampled": {"feature_fraction": 0.4, "bagging_fraction": 0.8, "bagging_freq": 1},
    "working sets": {"working_set_features": 0.5, "working_set_rows": 0.7, "working_set_refresh": 2},
}


@pytest.fixture(scope="module")
def rewritten(tmp_path_factory):
    @functools.cache
    def rewrite(name):
        path = tmp_path_factory.mktemp("rewritten") / "store.zarr"
        succeeded(call("rewrite", OLD_STORES[name], "-o", path))
        assert Store.open(path).features.is_sparse.any() == (name == "sparse")
        return path

    return rewrite


@pytest.mark.parametrize(
    ("name", "mode", "paging_device"), on_devices_in_turn(product(OLD_STORES, MODES)), indirect=["paging_device"]
)
def test_the_trees_metrics_and_predictions_are_the_same(rewritten, name, mode, paging_device):
    stores, params = (OLD_STORES[name], rewritten(name)), PARAMS | MODES[mode]
    expected = oocgbm.train(params | {"device_type": "cpu"}, oocgbm.Dataset(stores[0]), 4)
    assert expected.feature_importance().sum() > 12
    params |= {"device_type": paging_device}
    for store in stores:
        for budgets in ({}, tightest_budgets(params, oocgbm.Dataset(store))):
            booster = oocgbm.train(params | budgets, oocgbm.Dataset(store), 4)
            assert (trees_of(booster), booster.report["metrics"]) == (trees_of(expected), expected.report["metrics"])
    np.testing.assert_array_equal(*map(expected.predict, stores))


def test_either_validates_the_other(rewritten, paging_device):
    old, new = OLD_STORES["sparse"], rewritten("sparse")
    for train, valid in ((old, new), (new, old)):
        booster = oocgbm.train(
            PARAMS | {"device_type": paging_device}, oocgbm.Dataset(train), 3, [oocgbm.Dataset(valid)]
        )
        assert booster.report["metrics"]["valid_0"] == booster.report["metrics"]["training"]
