"""Every objective and tree option gives one model: paged, guessed ahead, on a cluster, resumed and as a fold."""

import functools

import numpy as np
import pytest

import oocgbm
from option_samples import DART, OPTIONS, table_for
from training_samples import QUIET, least_budgets, trees_of

ROWS, ROUNDS = 3000, 4
PARAMS = QUIET | {"num_leaves": 6, "device_type": "cpu", "is_provide_training_metric": True}


def squared_loss(scores, data):
    return (scores - data.get_label()) * data.get_weight(), data.get_weight()


FUNCTION = {"objective": squared_loss, "metric": "l2"}
EVERY_OPTION = OPTIONS | {"function": FUNCTION, "dart of a function": DART | FUNCTION}
# The others differ from these only in a formula of the gradient kernel.
WITH_OWN_STEPS = [
    *("mape", "bagged quantile", "unbalanced classes", "goss of classes", "balanced bagging", "forest of medians"),
    *("monotone, smoothed", "by node, interactions", "extra trees", "function", "mape of roots"),
    *("gain factors", "dart of classes", "dart of a function", "quantised goss, renewed", "quantised classes"),
]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The parameters, a maker of Datasets in small tiles, and the model from memory."""

    @functools.cache
    def store(categorical):
        X, y, _ = table_for({}, ROWS)
        path, chunks = tmp_path_factory.mktemp("options") / "store", {"chunk_rows": 1000, "chunk_features": 1}
        oocgbm.build_store(lambda: iter([(np.tile(X, 2), y)]), path, QUIET | chunks | dict(categorical))
        return path

    @functools.cache
    def of_option(name):
        params = PARAMS | EVERY_OPTION[name]
        X, y, weights = table_for(params, ROWS)
        path = store(tuple(item for item in params.items() if item[0] == "categorical_feature"))
        for by_feature in params.keys() & {"monotone_constraints", "feature_contri"}:
            params[by_feature] = params[by_feature] * 2
        expected = oocgbm.train(params, oocgbm.Dataset(np.tile(X, 2), y, weight=weights), ROUNDS)
        return params, lambda: oocgbm.Dataset(path, y, weight=weights), expected

    return of_option


def assert_same(booster, expected):
    assert trees_of(booster) == trees_of(expected)
    assert booster.report["metrics"] == expected.report["metrics"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", EVERY_OPTION)
def test_a_gpu_gives_the_cpus_trees(job, name):
    params, data, expected = job(name)
    assert_same(oocgbm.train(params | {"device_type": "cuda"}, data(), ROUNDS), expected)


@pytest.mark.parametrize("name", WITH_OWN_STEPS)
def test_the_least_budgets_with_look_ahead(job, name, device_type):
    params, data, expected = job(name)
    params = params | {"device_type": device_type, "look_ahead": True, "num_threads": 3}
    assert_same(oocgbm.train(params | least_budgets(params, data()), data(), ROUNDS), expected)


SPILLED = {
    "mape": "cpu",
    "goss of classes": "simulated",
    "forest of medians": "simulated",
    "function": "cpu",
    "dart": "simulated",
}


@pytest.mark.parametrize(
    ("name", "paging_device"),
    [*SPILLED.items(), *(pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in SPILLED)],
    indirect=["paging_device"],
)
def test_row_state_that_is_spilled_to_disk(name, paging_device):
    params = PARAMS | EVERY_OPTION[name] | {"chunk_rows": 10_000}
    X, y, weights = table_for(params, 120_000)
    data = oocgbm.Dataset(X[:, :8], y, weight=weights)
    expected, params = oocgbm.train(params, data, 3), params | {"device_type": paging_device}
    paged = oocgbm.train(params | least_budgets(params, data), data, 3)
    assert_same(paged, expected)
    assert paged.report["bytes_from_disk"] > paged.report["bytes_scanned"] + 8 * len(y)


@pytest.mark.parametrize("name", WITH_OWN_STEPS)
def test_a_run_that_moves_between_clusters_and_one_process(job, name, client, tmp_path):
    params, data, expected = job(name)
    params = params | {"checkpoint_dir": tmp_path}
    oocgbm.train(params, data(), 1)
    oocgbm.train(params | {"tree_learner": "feature"}, data(), 3, client=client)
    booster = oocgbm.train(params | {"tree_learner": "data"}, data(), ROUNDS, client=client)
    assert (booster.report["resumed_from"], len(booster.report["workers"])) == (3, 3)
    assert_same(booster, expected)


@pytest.mark.parametrize("name", WITH_OWN_STEPS)
def test_a_fold_is_the_model_of_its_rows(job, name, device_type):
    params, data, _ = job(name)
    rows, params = np.arange(ROWS), params | {"device_type": device_type}
    folds = [(rows[rows % 3 != fold], rows[rows % 3 == fold]) for fold in range(2)]
    together = oocgbm.cv(params, data(), 3, folds=folds, return_cvbooster=True)["cvbooster"]
    assert trees_of(together.boosters[1]) == trees_of(oocgbm.train(params, data().subset(folds[1][0]), 3))


@pytest.mark.parametrize("name", ["mape", "goss", "forest of medians", "monotone, smoothed", "by node, interactions"])
def test_working_sets_are_resumed_to_the_same_trees(job, name, device_type, tmp_path):
    params, data, plain = job(name)
    params = params | {"working_set_features": 30, "working_set_rows": 0.6, "working_set_refresh": 2}
    expected = oocgbm.train(params, data(), ROUNDS)
    params |= {"checkpoint_dir": tmp_path, "device_type": device_type}
    oocgbm.train(params, data(), 3)
    assert_same(oocgbm.train(params, data(), ROUNDS), expected)
    assert expected.best_score["training"] == pytest.approx(plain.best_score["training"], rel=0.1)
