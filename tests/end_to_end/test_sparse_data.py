"""Sparse input and sparse stores give the trees of the same data held dense, in every way of training."""

import functools
from typing import NamedTuple

import lightgbm
import numpy as np
import pytest
import scipy.sparse
from sklearn.datasets import dump_svmlight_file

import mostly_zeros
import oocgbm
from mostly_zeros import sparse_table, store_as_dense
from oocgbm_storage import Store
from training_samples import (
    QUIET,
    objective_for,
    on_devices_in_turn,
    same_trees_unless_tied,
    tightest_budgets,
    tree_field,
    trees_of,
)

ROWS, FEATURES, ROUNDS = 2300, 90, 4
PARAMS = QUIET | {"num_leaves": 14, "learning_rate": 0.3, "min_data_in_leaf": 5, "min_data_per_group": 5}
TILES = {"chunk_rows": 1024, "chunk_features": 32}
BINNINGS = {
    "usual": {},
    "zeros missing": {"zero_as_missing": True},
    "nothing missing": {"use_missing": False},
    "16 bits": {"max_bin": 600, "min_data_in_bin": 1},
}
SAMPLED = {"bagging_fraction": 0.7, "bagging_freq": 2, "feature_fraction": 0.6}
OPTIONS = {
    "plain": {},
    "sampled": SAMPLED | {"feature_fraction_bynode": 0.8},
    "classes": objective_for(3) | {"num_leaves": 5, "feature_fraction": 0.5},
    "monotone": {"monotone_constraints": [0] * 4 + [1, -1] * (FEATURES // 2 - 2)},
    "goss of medians": {"data_sample_strategy": "goss", "learning_rate": 0.6, "objective": "l1"},
    "extra trees": {"extra_trees": True, "num_leaves": 6},
    "look-ahead": {"look_ahead": True, "num_leaves": 5},
    "working features": {"working_set_features": 20, "working_set_refresh": 2},
    "working rows": {"working_set_rows": 0.5, "working_set_refresh": 2},
    "both working sets": SAMPLED | {"working_set_features": 30, "working_set_rows": 0.6, "working_set_refresh": 2},
}
CASES = [
    *(("usual", option) for option in OPTIONS),
    *((binning, "plain") for binning in list(BINNINGS)[1:]),
    ("16 bits", "both working sets"),
    ("zeros missing", "look-ahead"),
]
X, SIGNAL = sparse_table(ROWS, FEATURES, seed=0)
VALID_X, VALID_SIGNAL = sparse_table(1100, FEATURES, seed=1)


def labels_for(params, signal):
    return np.digitize(signal, [1, 3]) if "num_class" in params else signal


def binning_params(binning):
    return QUIET | BINNINGS[binning] | {"categorical_feature": mostly_zeros.CATEGORICAL}


class Stores(NamedTuple):
    train: object
    valid: object

    def datasets(self, params):
        return [
            oocgbm.Dataset(path, labels_for(params, signal))
            for path, signal in zip(self, (SIGNAL, VALID_SIGNAL), strict=True)
        ]

    def train_on(self, params, rounds=ROUNDS, **options):
        train, valid = self.datasets(params)
        return oocgbm.train(params, train, rounds, [valid], **options)


class Job(NamedTuple):
    params: dict
    sparse: Stores
    expected: oocgbm.Booster
    """From the CPU, and stores in which every feature is dense."""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    @functools.cache
    def stores(binning):
        folder, params = tmp_path_factory.mktemp("sparse"), binning_params(binning)
        sparse, dense = (Stores(folder / f"{kind}-train", folder / f"{kind}-valid") for kind in ("sparse", "dense"))
        oocgbm.build_store((scipy.sparse.csr_matrix(X), SIGNAL), sparse.train, params | TILES)
        valid = scipy.sparse.csr_matrix(VALID_X), VALID_SIGNAL
        oocgbm.build_store(valid, sparse.valid, QUIET | TILES | {"reference": str(sparse.train)})
        names = store_as_dense(X, SIGNAL, dense.train, params)
        store_as_dense(VALID_X, VALID_SIGNAL, dense.valid, {"reference": str(dense.train)})
        return sparse, dense, names

    @functools.cache
    def of_case(binning, option):
        (sparse, dense, names), params = stores(binning), PARAMS | OPTIONS[option] | {"device_type": "cpu"}
        on_dense = {"use_columns": names}
        if option == "monotone":
            on_dense["monotone_constraints"] = params["monotone_constraints"] + [0] * 2 * FEATURES
        return Job(params, sparse, dense.train_on(params | on_dense))

    return of_case


def assert_same(booster, expected):
    assert trees_of(booster) == trees_of(expected)
    assert booster.report["metrics"] == expected.report["metrics"]


@pytest.mark.parametrize("binning", ["usual", "16 bits"])
def test_the_trees_split_every_kind_of_feature(job, binning):
    """Without this, the tests below could pass on stores that are all dense, or on trees that ignore the sparse."""
    _, sparse, expected = job(binning, "plain")
    named, used = (
        range(mostly_zeros.SPARSE_CATEGORIES, mostly_zeros.EMPTY),
        np.concatenate(tree_field(expected, "split_feature")),
    )
    assert {mostly_zeros.DENSE, mostly_zeros.DENSE_CATEGORIES, *named} <= set(used.tolist())
    for features in (Store.open(path).features for path in sparse):
        assert features.is_sparse[: mostly_zeros.EMPTY].tolist() == [False] * 3 + [True] * len(named)
        assert features.bits[mostly_zeros.MANY_VALUES] == (16 if binning == "16 bits" else 8)


@pytest.mark.parametrize(("binning", "option", "paging_device"), on_devices_in_turn(CASES), indirect=["paging_device"])
def test_a_sparse_store_gives_the_trees_of_a_dense_one_in_memory_and_paged(job, binning, option, paging_device):
    params, sparse, expected = job(binning, option)
    params = params | {"device_type": paging_device}
    assert_same(sparse.train_on(params), expected)
    train, valid = sparse.datasets(params)
    params |= {"num_threads": 3}
    paged = sparse.train_on(params | tightest_budgets(params, train, [valid]))
    assert_same(paged, expected)
    assert paged.report["bytes_scanned"] > 2 * paged.report["store_bytes"]


@pytest.mark.parametrize("binning", BINNINGS)
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_matrix, scipy.sparse.csc_array, scipy.sparse.coo_matrix])
def test_every_form_of_input_gives_the_same_trees_and_predictions(job, binning, form, device_type):
    params, sparse, expected = job(binning, "plain")
    train = oocgbm.Dataset(form(X), SIGNAL, categorical_feature=mostly_zeros.CATEGORICAL)
    params = params | BINNINGS[binning] | {"device_type": device_type}
    booster = oocgbm.train(params, train, ROUNDS, [train.create_valid(form(VALID_X), VALID_SIGNAL)])
    assert_same(booster, expected)
    predictions = lightgbm.Booster(model_str=booster.model_to_string()).predict(VALID_X)
    for data in (form(VALID_X), sparse.valid):
        np.testing.assert_allclose(booster.predict(data), predictions, rtol=0, atol=1e-12)
    assert booster.best_score["valid_0"]["l2"] == pytest.approx(np.mean((predictions - VALID_SIGNAL) ** 2), rel=1e-6)


def test_a_libsvm_file_gives_the_trees_of_its_array(tmp_path, device_type):
    table, label = np.nan_to_num(X).round(3), SIGNAL.round(3)
    dump_svmlight_file(table, label, str(tmp_path / "table.svm"))
    params = PARAMS | {"device_type": device_type}
    boosters = [
        oocgbm.train(params, data, ROUNDS)
        for data in (oocgbm.Dataset(tmp_path / "table.svm"), oocgbm.Dataset(table, label))
    ]
    assert trees_of(boosters[0]) == trees_of(boosters[1])


@pytest.mark.parametrize("binning", BINNINGS)
def test_the_trees_are_lightgbms(binning, device_type):
    params, matrix = PARAMS | BINNINGS[binning] | {"enable_bundle": False}, scipy.sparse.csr_matrix(X)
    theirs = lightgbm.train(params, lightgbm.Dataset(matrix, SIGNAL, params=params), ROUNDS)
    ours = oocgbm.train(params | {"device_type": device_type}, oocgbm.Dataset(matrix, SIGNAL), ROUNDS)
    same_trees_unless_tied(ours, theirs, X, binning)


def test_entries_in_the_first_and_last_rows_of_full_blocks(tmp_path, paging_device):
    table, label = sparse_table(66_000, 24, seed=2)
    ends = [0, 65_535, 65_536, 65_999]
    table[ends, mostly_zeros.EMPTY], label[ends] = [1, 2, 3, 4], [500, -500, 1000, -1000]
    params, sparse = PARAMS | {"min_data_in_leaf": 1, "min_data_in_bin": 1}, scipy.sparse.csr_matrix(table)
    names = store_as_dense(table, label, tmp_path / "dense", {"min_data_in_bin": 1})
    oocgbm.build_store((sparse, label), tmp_path / "sparse", params)
    assert Store.open(tmp_path / "sparse").features.is_sparse[mostly_zeros.EMPTY]
    expected = oocgbm.train(
        params | {"device_type": "cpu", "use_columns": names}, oocgbm.Dataset(tmp_path / "dense"), 2
    )
    params |= {"device_type": paging_device}
    for budgets in ({}, tightest_budgets(params, oocgbm.Dataset(tmp_path / "sparse"))):
        booster = oocgbm.train(params | budgets, oocgbm.Dataset(tmp_path / "sparse"), 2)
        assert trees_of(booster) == trees_of(expected)
    predictions = oocgbm.Booster(model_str=booster.model_to_string()).predict(tmp_path / "sparse")
    assert np.sign(predictions[ends]).tolist() == [1, -1, 1, -1]


@pytest.mark.parametrize("option", ["classes", "both working sets"])
def test_a_resumed_run(job, option, paging_device, tmp_path):
    params, sparse, expected = job("usual", option)
    sparse.train_on(params | {"checkpoint_dir": tmp_path}, 3)
    booster = sparse.train_on(params | {"checkpoint_dir": tmp_path, "device_type": paging_device})
    assert booster.report["resumed_from"] == 3
    assert_same(booster, expected)


@pytest.mark.parametrize("binning", ["usual", "zeros missing"])
def test_a_run_that_continues_a_model(job, binning, paging_device, tmp_path):
    params, sparse, expected = job(binning, "plain")
    sparse.train_on(params, 2).save_model(tmp_path / "model.txt")
    booster = sparse.train_on(params | {"input_model": tmp_path / "model.txt", "device_type": paging_device}, 2)
    assert trees_of(booster) == trees_of(expected)
    assert booster.best_score == expected.best_score


@pytest.mark.parametrize("option", ["sampled", "working features"])
def test_folds_are_those_of_a_dense_store(job, option, paging_device, tmp_path):
    params, sparse, _ = job("usual", option)
    names = store_as_dense(X, SIGNAL, tmp_path / "dense", binning_params("usual"))
    results = [
        oocgbm.cv(params | own, oocgbm.Dataset(store), 3, nfold=3, stratified=False, return_cvbooster=True)
        for store, own in ((sparse.train, {"device_type": paging_device}), (tmp_path / "dense", {"use_columns": names}))
    ]
    on_sparse, on_dense = ([trees_of(fold) for fold in result.pop("cvbooster").boosters] for result in results)
    assert (on_sparse, results[0]) == (on_dense, results[1])


@pytest.fixture(scope="module")
def wider_store(tmp_path_factory):
    """Four tables side by side, since a worker owns at least 32 bytes of a row."""
    tables, signals = zip(*(sparse_table(3000, FEATURES, seed) for seed in range(4)), strict=True)
    path, matrix = tmp_path_factory.mktemp("wider") / "store", scipy.sparse.csr_matrix(np.hstack(tables))
    oocgbm.build_store((matrix, np.mean(signals, axis=0)), path, binning_params("usual") | TILES)
    assert Store.open(path).features.is_sparse.mean() > 0.5
    return path


@pytest.mark.parametrize(
    ("learner", "option"),
    [
        *(("feature", option) for option in ("sampled", "look-ahead", "working features")),
        *(("data", option) for option in ("sampled", "look-ahead", "both working sets")),
    ],
)
def test_workers_that_own_features_or_rows(wider_store, client, learner, option, device_type):
    params = PARAMS | OPTIONS[option] | {"rows": "0:2500", "valid_rows": "2500:", "num_leaves": 8}
    alone = oocgbm.train(params | {"device_type": "cpu"}, oocgbm.Dataset(wider_store), 3)
    params |= {"tree_learner": learner, "device_type": device_type}
    together = oocgbm.train(params, oocgbm.Dataset(wider_store), 3, client=client)
    assert_same(together, alone)
    shares = [worker["share"] for worker in together.report["workers"]]
    assert sum(("features" if learner == "feature" else "rows") in share for share in shares) >= 2, shares
