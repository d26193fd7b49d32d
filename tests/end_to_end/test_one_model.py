"""The same data and parameters give byte-identical trees on any device, budget, chunk shape and thread count."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import oocgbm
from oocgbm_kernels.cuda.device import SHARED_MEMORY_VARIABLE
from training_samples import QUIET, least_budgets, mixed_table, objective_for, trees_of

SAMPLING = {"bagging_fraction": 0.7, "bagging_freq": 2, "feature_fraction": 0.8}


def store_of(folder, name, X, y, weights=None, **params):
    path = Path(folder) / name
    oocgbm.build_store(lambda: iter([(X, y) if weights is None else (X, y, weights)]), path, QUIET | params)
    return path


@settings(max_examples=12)
@given(
    rows=st.sampled_from([1, 2, 127, 129, 700, 3001]),
    features=st.sampled_from([1, 5, 33, 150, 420]),
    classes=st.integers(1, 3),
    max_bin=st.sampled_from([3, 15, 255, 700]),
    leaves=st.sampled_from([2, 7, 20]),
    chunk_rows=st.sampled_from([1, 256, 1000]),
    chunk_features=st.sampled_from([1, 100]),
    spare=st.sampled_from([0, 300_000, 3_000_000]),
    threads=st.integers(1, 4),
    seed=st.integers(0, 1000),
)
@example(1, 1, 1, 255, 2, 1, 1, 0, 1, 0)
@example(3001, 420, 3, 255, 12, 256, 100, 0, 3, 1)
def test_awkward_shapes(rows, features, classes, max_bin, leaves, chunk_rows, chunk_features, spare, threads, seed):
    X, y = mixed_table(rows, features, seed, classes)
    params = QUIET | SAMPLING | objective_for(classes) | {"num_leaves": leaves, "min_data_in_leaf": 3, "seed": seed}
    params |= {"device_type": "cpu", "max_bin": max_bin}
    expected = oocgbm.train(params | {"num_threads": 1}, oocgbm.Dataset(X, y), 3)
    with tempfile.TemporaryDirectory() as folder:
        chunks = {"chunk_rows": chunk_rows, "chunk_features": chunk_features}
        data = oocgbm.Dataset(store_of(folder, "store", X, y, max_bin=max_bin, seed=seed, **chunks))
        budget = least_budgets(params, data)["host_memory"] + spare
        paged = oocgbm.train(params | {"host_memory": budget, "num_threads": threads}, data, 3)
    assert trees_of(paged) == trees_of(expected)


SHAPES = {"tall": (150_000, 40, 255, 1), "wide": (2_000, 5_000, 15, 2), "classes": (40_000, 120, 400, 3)}


@pytest.fixture(scope="module", params=SHAPES)
def job(request, tmp_path_factory):
    rows, features, max_bin, classes = SHAPES[request.param]
    X, y = mixed_table(rows * 5 // 4, features, 11, classes)
    weights, folder = np.random.default_rng(12).uniform(0.5, 2, len(y)), tmp_path_factory.mktemp("stores")
    train, valid = ((X[part], y[part], weights[part]) for part in (slice(rows), slice(rows, None)))
    params = QUIET | SAMPLING | objective_for(classes) | {"num_leaves": 12, "max_bin": max_bin}
    params |= {
        "is_provide_training_metric": True,
        "metric": {1: "l2", 2: "auc,binary_logloss", 3: "multi_logloss"}[classes],
    }
    expected = oocgbm.train(
        params | {"device_type": "cpu"},
        oocgbm.Dataset(*train[:2], weight=train[2]),
        4,
        [oocgbm.Dataset(*valid[:2], weight=valid[2])],
    )
    chunks = {"chunk_rows": rows // 12, "chunk_features": 64, "max_bin": max_bin}
    stores = [store_of(folder, "train", *train, **chunks)]
    stores.append(store_of(folder, "valid", *valid, reference=str(stores[0]), **chunks))
    return params, stores, expected


ROOMS = ["least", "least on the device", "some", "some on the device", "plenty"]
# A GPU takes every shape through every room. Without one, only the tall table is quick enough for that.
WITHOUT_A_GPU = {
    "tall": [("cpu", "least"), ("cpu", "some"), ("cpu", "plenty"), *(("simulated", room) for room in ROOMS)],
    "wide": [("cpu", "least"), ("simulated", "some on the device")],
    "classes": [("cpu", "some"), ("simulated", "least")],
}


def tier_cases():
    for shape in SHAPES:
        yield from ((shape, device, room) for device, room in WITHOUT_A_GPU[shape])
        yield from (pytest.param(shape, "cuda", room, marks=pytest.mark.gpu) for room in ROOMS)


@pytest.mark.parametrize(("job", "paging_device", "room"), list(tier_cases()), indirect=["job", "paging_device"])
def test_every_tier_gives_the_trees_and_metrics_of_the_cpu_in_memory(job, paging_device, room):
    params, stores, expected = job
    params = params | {"device_type": paging_device, "direct_io": room == "some", "num_threads": 3}
    train, valid = map(oocgbm.Dataset, stores)
    budgets = {} if room == "plenty" else least_budgets(params, train, [valid])
    if room.startswith("some"):
        budgets = {name: least + expected.report["store_bytes"] // 2 for name, least in budgets.items()}
    if room.endswith("device"):
        del budgets["host_memory"]
    booster = oocgbm.train(params | budgets, train, 4, [valid])

    assert trees_of(booster) == trees_of(expected)
    report = booster.report
    assert report["metrics"] == expected.report["metrics"]
    assert report["device"] == paging_device
    assert (report["bytes_scanned"] > 3 * report["store_bytes"]) == (room != "plenty")
    assert report["peak_gpu_bytes"] <= budgets.get("gpu_memory", np.inf)


@pytest.mark.gpu
def test_the_kernels_for_48_kb_of_shared_memory_give_the_same_trees(job, monkeypatch):
    params, stores, expected = job
    monkeypatch.setenv(SHARED_MEMORY_VARIABLE, "48")
    data = oocgbm.Dataset(stores[0])
    assert trees_of(oocgbm.train(params | {"device_type": "cuda"}, data, 4)) == trees_of(expected)
    assert data._cache.device.histogram_columns == 16
