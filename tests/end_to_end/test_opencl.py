"""Whole runs on an OpenCL device give the CPU's trees and metrics."""

import numpy as np
import pytest
import scipy.sparse

import oocgbm
from oocgbm.params import Params
from oocgbm.runtime import devices
from oocgbm.streaming.tile_cache import TileCache
from oocgbm_kernels.opencl.discovery import LIMITS_VARIABLE
from training_samples import QUIET, least_budgets, mixed_table, trees_of

pytestmark = pytest.mark.opencl

ROWS, ROUNDS = 3000, 4
COMMON = QUIET | {"objective": "binary", "num_leaves": 9, "metric": ["auc", "l2"]}
OPENCL = {"device_type": "opencl"}
CASES = {
    "plain": {"look_ahead": False, "bagging_fraction": 0.7, "bagging_freq": 1, "feature_fraction": 0.6},
    "look-ahead": {"look_ahead": True},
    "working features": {"working_set_features": 12},
    "working rows": {"working_set_rows": 0.3},
    "sparse": {},
    "sparse working sets": {"working_set_features": 12, "working_set_rows": 0.5},
    "categories, 16-bit bins": {"categorical_feature": [0, 3], "max_bin": 1023},
    "quantised": {"use_quantized_grad": True},
    "dart": {"boosting": "dart", "drop_rate": 0.6, "skip_drop": 0},
    "quantiles, goss": {"objective": "l1", "data_sample_strategy": "goss", "learning_rate": 0.6},
    "multiclass": {"objective": "multiclass", "num_class": 3, "metric": "multi_logloss"},
    "ranking": {"objective": "lambdarank", "metric": "ndcg"},
}


@pytest.fixture(params=["apple", "card"])
def device(request, monkeypatch):
    """The device with Apple's limits and the machine's RAM, or with all that it has and memory of its own."""
    monkeypatch.setenv(LIMITS_VARIABLE, "apple" if request.param == "apple" else "")
    device = devices.choose_device(Params.parse(OPENCL))
    monkeypatch.setattr(device, "is_integrated", request.param == "apple")
    TileCache.empty_idle()
    return device


def table_for(name):
    X, y = mixed_table(ROWS, 45, seed=1, classes=3 if name == "multiclass" else 2)
    if name.startswith("categories"):
        X[:, [0, 3]] = np.column_stack([np.arange(ROWS) % 7 + 3 * y, np.arange(ROWS) % 3])
    if name.startswith("sparse"):
        X[:, 10:] *= np.random.default_rng(0).random((ROWS, 35)) < 0.02 + 0.02 * y[:, None]
        return scipy.sparse.csr_array(np.nan_to_num(X)), y
    return X, y


def outcome(name, settings):
    X, y = table_for(name)
    data, history = oocgbm.Dataset(X, y, group=[30] * (ROWS // 30) if name == "ranking" else None), {}
    valid = oocgbm.Dataset(X[:600], y[:600], reference=data, group=[30] * 20 if name == "ranking" else None)
    params = COMMON | CASES[name] | settings
    booster = oocgbm.train(params, data, ROUNDS, [valid], callbacks=[oocgbm.record_evaluation(history)])
    assert (booster.report["device"], booster.report["healed"]) == (settings["device_type"], [])
    return trees_of(booster), history, booster.predict(X[:50], **settings).tolist()


@pytest.mark.parametrize("name", CASES)
def test_every_mode_gives_the_cpus_trees_metrics_and_predictions(device, name):
    assert outcome(name, OPENCL) == outcome(name, {"device_type": "cpu"})


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A store of 12 MB, and the CPU's trees."""
    random, path = np.random.default_rng(0), tmp_path_factory.mktemp("opencl") / "store.zarr"
    X = random.integers(0, 30, (24_000, 512), np.uint8)
    y = X[:, ::100].sum(axis=1) + 10 * random.normal(size=len(X)) > 87
    shape = {"chunk_rows": 4096, "chunk_features": 64, "bin_construct_sample_cnt": 2000}
    oocgbm.build_store((X, y), path, QUIET | shape)
    return path, trees_of(train(path, device_type="cpu"))


def train(path, **settings):
    return oocgbm.train(COMMON | {"num_leaves": 4, "look_ahead": False} | settings, oocgbm.Dataset(path), 2)


@pytest.mark.parametrize("device", ["card"], indirect=True)
def test_a_store_is_paged_within_the_least_gpu_memory(device, large):
    path, trees = large
    budgets = least_budgets(COMMON | OPENCL | {"num_leaves": 4, "look_ahead": False}, oocgbm.Dataset(path))
    booster = train(path, **OPENCL, **budgets)
    assert trees_of(booster) == trees
    assert booster.report["bytes_to_device"] > 2 * booster.report["store_bytes"]
    assert 0 < device.peak_bytes <= budgets["gpu_memory"]


@pytest.mark.parametrize("device", ["card"], indirect=True)
def test_every_budget_holds_whatever_the_last_run_left_on_the_device(device, large):
    data, params = oocgbm.Dataset(large[0]), COMMON | OPENCL | {"num_leaves": 4, "look_ahead": False}
    for megabytes in (9, 20, 5):
        booster = oocgbm.train(params | {"gpu_memory": f"{megabytes}MB"}, data, 2)
        assert (trees_of(booster), booster.report["healed"]) == (large[1], [])
        assert booster.report["peak_gpu_bytes"] <= megabytes * 1e6


@pytest.mark.parametrize("device", ["apple"], indirect=True)
def test_bins_that_fit_unified_memory_are_held_once(device, large):
    path, trees = large
    booster = train(path, **OPENCL)
    assert trees_of(booster) == trees
    assert booster.report["bytes_to_device"] < 1.1 * booster.report["store_bytes"]


@pytest.mark.parametrize("device", ["card"], indirect=True)
def test_a_run_goes_on_when_the_driver_has_less_room_than_planned(device, large, monkeypatch):
    path, trees = large
    arenas, create = device.arenas, device.arenas._create
    monkeypatch.setattr(arenas, "_create", lambda size: create(size) if arenas.held_bytes + size < 14e6 else None)
    booster = train(path, **OPENCL, gpu_memory="24MB")
    assert trees_of(booster) == trees
    assert "has run out of memory" in booster.report["healed"][0]


@pytest.mark.parametrize("device", ["card"], indirect=True)
@pytest.mark.parametrize("mode", [{}, {"working_set_features": 400}])
def test_the_plan_keeps_to_the_largest_buffer(device, large, monkeypatch, mode):
    path, _ = large
    monkeypatch.setattr(device.arenas, "largest", 5 << 20)
    booster = train(path, **OPENCL, **mode, gpu_memory="50MB")
    assert (trees_of(booster), booster.report["healed"]) == (trees_of(train(path, device_type="cpu", **mode)), [])


@pytest.mark.parametrize("learner", ["feature", "data"])
def test_workers_give_the_cpus_trees(client, large, learner):
    params = COMMON | OPENCL | {"num_leaves": 4, "look_ahead": False, "tree_learner": learner}
    client.wait_for_workers(3)
    booster = oocgbm.train(params | {"worker_keep_time": 0}, oocgbm.Dataset(large[0]), 2, client=client)
    assert (trees_of(booster), booster.report["device"], booster.report["healed"]) == (large[1], "opencl", [])


def test_the_self_check_finds_and_heals_a_flipped_bit(device, monkeypatch):
    build = device.kernels.build_histograms

    def flip_a_bit_once(*arguments):
        build(*arguments)
        cell = arguments[-1][0, 0]
        device.upload(cell, device.get(cell) ^ 1 << 20)
        monkeypatch.setattr(device.kernels, "build_histograms", build)

    monkeypatch.setattr(device.kernels, "build_histograms", flip_a_bit_once)
    data = oocgbm.Dataset(*table_for("plain"))
    booster = oocgbm.train(COMMON | OPENCL, data, 2)
    assert "the self-check failed" in booster.report["healed"][0]
    assert trees_of(booster) == trees_of(oocgbm.train(COMMON | {"device_type": "cpu"}, data, 2))
