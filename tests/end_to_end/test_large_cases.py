"""Shapes on which users report that GPU trainers crash or go wrong: at full size on a GPU, and smaller on the CPU."""

import importlib
import shutil
import subprocess
import sys

import lightgbm
import numpy as np
import pytest

import oocgbm
from training_samples import ONE_SPLIT, QUIET, least_budgets, mixed_table, tree_field, trees_of

ON_THE_CPU = {"device_type": "cpu"}


def array_module(device_type):
    return importlib.import_module("cupy") if device_type == "cuda" else np


def rows_in_leaves(booster, X, tree):
    """As LightGBM routes the raw values."""
    loaded = lightgbm.Booster(model_str=booster.model_to_string(num_iteration=1, start_iteration=tree))
    return np.bincount(loaded.predict(X, pred_leaf=True, num_threads=1).ravel())


@pytest.mark.parametrize(("rows", "features", "max_bin"), [(1000, 100_000, 15), (84, 123_434, 255), (27, 136_200, 255)])
def test_the_last_of_very_many_columns_is_found(rows, features, max_bin, device_type):
    if device_type == "cpu":
        rows = min(rows, 60)
    X = np.random.default_rng(0).random((rows, features))
    y = X[:, -1].copy()
    xp = array_module(device_type)
    params = ONE_SPLIT | {"max_bin": max_bin, "num_leaves": 4}

    def batches():
        return ((xp.asarray(X[start : start + 250]), y[start : start + 250]) for start in range(0, rows, 250))

    booster = oocgbm.train(params | {"device_type": device_type}, oocgbm.Dataset(batches), 1)
    assert tree_field(booster, "split_feature")[0][0] == features - 1
    if device_type == "cuda":
        assert trees_of(booster) == trees_of(oocgbm.train(params | ON_THE_CPU, oocgbm.Dataset(X, y), 1))


def test_no_leaf_is_empty_on_two_moons(device_type):
    datasets = pytest.importorskip("sklearn.datasets")
    X, y = datasets.make_moons(300_000 if device_type == "cuda" else 30_000, noise=0.3, random_state=0)
    booster = oocgbm.train(QUIET | {"objective": "binary", "device_type": device_type}, oocgbm.Dataset(X, y))
    counts = tree_field(booster, "leaf_count")
    assert len(counts) == 100
    assert all(len(tree) == 31 and tree.min() > 0 and tree.sum() == len(X) for tree in counts)
    for tree in range(0, 100, 9):
        np.testing.assert_array_equal(counts[tree], rows_in_leaves(booster, X, tree))
    assert np.mean((booster.predict(X) > 0.5) == y) > 0.9


def test_counts_add_up_through_a_long_bagged_run(device_type):
    rows, rounds = (476_169, 700) if device_type == "cuda" else (20_011, 12)
    random = np.random.default_rng(0)
    X = random.standard_normal((rows, 57), np.float32)
    signal = X[:, :10].sum(axis=1) / 3 + X[:, 10] * X[:, 56] + random.logistic(size=rows)
    data = oocgbm.Dataset(X, signal > np.quantile(signal, 0.96))
    params = QUIET | {"objective": "binary", "device_type": device_type}
    params |= {"feature_fraction": 0.9, "bagging_fraction": 0.8, "bagging_freq": 1}
    booster, again = (oocgbm.train(params, data, rounds) for _ in range(2))

    assert booster.num_trees() == rounds
    assert trees_of(booster) == trees_of(again)
    fields = [tree_field(booster, name) for name in ("internal_count", "leaf_count", "left_child", "right_child")]
    for inner, leaves, left, right in zip(*fields, strict=True):
        by_child = np.concatenate([inner, leaves[::-1]])
        np.testing.assert_array_equal(by_child[left] + by_child[right], inner)
        assert leaves.min() > 0
        assert inner[0] == pytest.approx(0.8 * rows, abs=6 * np.sqrt(0.8 * 0.2 * rows))
    for tree in (0, rounds // 2, rounds - 1):
        assert np.all(fields[1][tree] <= rows_in_leaves(booster, X, tree))
    if device_type == "cuda":
        first_rounds = oocgbm.Booster(model_str=booster.model_to_string(num_iteration=10))
        on_the_cpu = oocgbm.train(params | ON_THE_CPU, data, 10)
        np.testing.assert_array_equal(tree_field(first_rounds, "leaf_count"), tree_field(on_the_cpu, "leaf_count"))


def test_a_square_table_of_more_than_four_billion_cells(device_type, tmp_path, request):
    size, batch_rows, levels = 65_537 if device_type == "cuda" else 2_049, 1024, 20
    xp, random = array_module(device_type), np.random.default_rng(0)
    noise = xp.asarray(random.integers(0, levels, (batch_rows, size), np.uint8))
    signal = random.integers(0, levels, size).astype(np.float32)
    y = 10.0 * (signal >= 13)

    def batches():
        for index, start in enumerate(range(0, size, batch_rows)):
            rows = slice(start, min(start + batch_rows, size))
            X = ((noise[: rows.stop - start] + index) % levels).astype(np.float32)
            X[:, -1] = xp.asarray(signal[rows])
            yield X, y[rows]

    path = tmp_path / "store"
    request.addfinalizer(lambda: shutil.rmtree(path, ignore_errors=True))
    oocgbm.build_store(batches, path, ONE_SPLIT | {"max_bin": 31, "bin_construct_sample_cnt": 1000})
    data, params = oocgbm.Dataset(path), ONE_SPLIT | {"device_type": device_type}
    resident = oocgbm.train(params, data, 1)
    assert resident.report["store_bytes"] >= size * size
    assert tree_field(resident, "split_feature")[0].tolist() == [size - 1]
    assert tree_field(resident, "leaf_count")[0].tolist() == [np.sum(y == 0), np.sum(y > 0)]
    np.testing.assert_allclose(resident.predict(path), y, rtol=0, atol=1e-6)

    budgets = {name: least + size * size // 8 for name, least in least_budgets(params, data).items()}
    paged = oocgbm.train(params | budgets, data, 1)
    assert paged.report["bytes_from_disk"] > size * size // 2
    assert trees_of(paged) == trees_of(resident)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_255_leaves_on_a_wide_table_stay_in_the_host_budget():
    """All the leaves' histograms would take 3 GB. test_gpu_memory.py has this case on a GPU."""
    script = f"""
import numpy as np, oocgbm
random = np.random.default_rng(0)
data = oocgbm.Dataset(random.normal(size=(200, 5000)), random.normal(size=200))
params = {ONE_SPLIT | ON_THE_CPU | {"num_leaves": 255, "host_memory": "50MB"}}
print(oocgbm.train(params, data, 1).feature_importance().sum())
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    splits, peak_kib = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    assert splits > 150
    assert peak_kib * 1024 < 50e6 + 500e6


def test_1023_bins(device_type):
    random = np.random.default_rng(0)
    X = random.integers(0, 1000, (50_000, 20)).astype(np.float32)
    y = (np.sin(X[:, 0] / 40) + 2 * (X[:, -1] > 776) + 0.1 * random.normal(size=len(X))).astype(np.float32)
    params, data = QUIET | {"max_bin": 1023, "num_leaves": 15}, oocgbm.Dataset(X, y)
    booster = oocgbm.train(params | {"device_type": device_type}, data, 3)
    assert booster.report["store_bytes"] >= 2 * X.size
    theirs = lightgbm.train(params | {"num_threads": 1}, lightgbm.Dataset(X, y), 3)
    np.testing.assert_allclose(booster.predict(X), theirs.predict(X), rtol=0, atol=1e-6)
    if device_type == "cuda":
        assert trees_of(booster) == trees_of(oocgbm.train(params | ON_THE_CPU, data, 3))


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("chunks", [{}, {"chunk_rows": 512, "chunk_features": 1}, {"chunk_features": 100}], ids=str)
def test_the_lower_of_equal_columns_wins(chunks, paged, device_type, tmp_path):
    """Each column has one copy beside it, and two far away in other groups."""
    X, y = mixed_table(2000, 150, seed=0)
    oocgbm.build_store((np.tile(X.repeat(2, axis=1), 2), y), tmp_path / "store", QUIET | chunks)
    data, params = oocgbm.Dataset(tmp_path / "store"), QUIET | {"num_leaves": 12, "device_type": device_type}
    booster = oocgbm.train(params | (least_budgets(params, data) if paged else {}), data, 2)
    without_copies = oocgbm.train(params | ON_THE_CPU, oocgbm.Dataset(X, y), 2)
    np.testing.assert_array_equal(
        tree_field(booster, "split_feature"), 2 * np.array(tree_field(without_copies, "split_feature"))
    )
