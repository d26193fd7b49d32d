"""Training, resuming and cross-validating rankers."""

import lightgbm
import numpy as np
import pytest

import oocgbm
from ranking_samples import ranked_table
from training_samples import QUIET, first_difference, least_budgets, trees_of

TABLE = ranked_table(longest=700)
RANKING = QUIET | {"objective": "lambdarank", "metric": ["ndcg", "map"], "eval_at": [1, 10], "num_leaves": 6}
LIGHTGBM = {"enable_bundle": False, "num_threads": 1}


def whole(library):
    return library.Dataset(TABLE.X, TABLE.labels, group=TABLE.sizes, weight=TABLE.weights)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """With the queries of a column, the longest of which crosses several blocks."""
    path = tmp_path_factory.mktemp("ranking") / "store"
    query = np.repeat(np.arange(len(TABLE.sizes)), TABLE.sizes)
    table = np.column_stack([TABLE.X, TABLE.weights, query])
    options = {"weight_column": 40, "group_column": 41, "chunk_rows": 128, "chunk_features": 32}
    oocgbm.build_store((table, TABLE.labels), path, QUIET | options)
    return path


def outcome(booster):
    return trees_of(booster), booster.report["metrics"]


def test_trees_and_metrics_are_lightgbms(device_type):
    ours = oocgbm.train(RANKING | {"device_type": device_type, "is_training_metric": True}, whole(oocgbm), 5)
    data, history = whole(lightgbm), {}
    theirs = lightgbm.train(RANKING | LIGHTGBM, data, 5, [data], callbacks=[lightgbm.record_evaluation(history)])
    loaded = lightgbm.Booster(model_str=ours.model_to_string())
    assert first_difference(loaded, theirs) is None
    np.testing.assert_allclose(loaded.predict(TABLE.X), theirs.predict(TABLE.X), rtol=0, atol=1e-6)
    assert loaded.predict(TABLE.X).tolist() == ours.predict(TABLE.X).tolist()
    expected = {name: pytest.approx(values, rel=0, abs=1e-9) for name, values in history["training"].items()}
    assert ours.report["metrics"] == {"training": expected}


def test_cv_gives_lightgbms_results(device_type):
    ours = oocgbm.cv(RANKING | {"device_type": device_type}, whole(oocgbm), 3, nfold=3)
    theirs = lightgbm.cv(RANKING | LIGHTGBM, whole(lightgbm), 3, nfold=3)
    assert ours == {name: pytest.approx(values, rel=0, abs=1e-9) for name, values in theirs.items()}


def test_blocks_subsets_and_resuming_give_one_model(store, tmp_path, device_type):
    params = RANKING | {"rows": "70:1500", "valid_rows": "1500:", "bagging_fraction": 0.8, "bagging_freq": 1}
    unbroken = oocgbm.train(params | {"device_type": "cpu", "num_threads": 1}, whole(oocgbm), 4)
    params |= {"device_type": device_type, "checkpoint_dir": tmp_path}
    for rounds in (2, 4):
        resumed = oocgbm.train(params, oocgbm.Dataset(store), rounds)
    assert (resumed.report["resumed_from"], outcome(resumed)) == (2, outcome(unbroken))
    with pytest.raises(oocgbm.InputError, match="queries of the training data"):
        oocgbm.train(params, oocgbm.Dataset(store, group=TABLE.sizes[::-1]), 5)


@pytest.mark.parametrize("learner", ["data", "feature"])
def test_workers_give_one_model(client, store, learner):
    params = RANKING | {"device_type": "cpu", "rows": "70:1500", "valid_rows": "1500:", "is_training_metric": True}
    together = oocgbm.train(params | {"tree_learner": learner}, oocgbm.Dataset(store), 3, client=client)
    assert outcome(together) == outcome(oocgbm.train(params, oocgbm.Dataset(store), 3))
    assert len(together.report["workers"]) > 1
    params = RANKING | {"device_type": "cpu", "tree_learner": learner, "nfold": 2}
    assert oocgbm.cv(params, oocgbm.Dataset(store), 2, client=client) == oocgbm.cv(params, oocgbm.Dataset(store), 2)


def test_data_that_cannot_be_ranked_is_refused():
    with pytest.raises(oocgbm.InputError, match="objective=lambdarank"):
        oocgbm.train(RANKING, whole(oocgbm).set_group(None), 1)
    with pytest.raises(oocgbm.InputError, match="the label of row 0 "):
        oocgbm.train(RANKING, whole(oocgbm).set_label(TABLE.labels + 0.5), 1)


def test_ndcg_on_public_data_is_near_lightgbms(public_data, device_type):
    def ndcg(library, settings):
        train = library.Dataset(str(public_data / "lambdarank" / "rank.train"))
        valid = train.create_valid(str(public_data / "lambdarank" / "rank.test"))
        params = QUIET | {"objective": "lambdarank", "eval_at": [1, 3, 5], "min_data_in_leaf": 50, "num_leaves": 15}
        return dict(library.train(params | settings, train, 30, [valid]).best_score["valid_0"])

    assert ndcg(oocgbm, {"device_type": device_type}) == pytest.approx(ndcg(lightgbm, LIGHTGBM), abs=0.02)


@pytest.mark.parametrize("options", [{}, {"boosting": "rf", "feature_fraction": 0.7}])
def test_queries_that_are_long_thinned_or_cut_by_spans_give_one_model(options, paging_device):
    random = np.random.default_rng(0)
    sizes = np.array([*random.integers(1, 60, 1500), 5000, *random.integers(1, 60, 1500)])
    X = random.integers(0, 9, (sizes.sum(), 3)).astype(float)
    labels, query = (X[:, 0] + random.integers(0, 9, len(X))) // 4, np.repeat(np.arange(len(sizes)), sizes)
    # Some queries are left out whole, a few lose a row, and a stretch of them lose many.
    kept = (query % 7 > 0) & (random.random(len(X)) > np.where(query > 2700, 0.05, 0.00005))
    params = RANKING | options | {"min_data_in_bin": 1, "metric": "none", "chunk_rows": 8000}
    alone = oocgbm.Dataset(X[kept], labels[kept], group=np.unique(query[kept], return_counts=True)[1])
    expected = oocgbm.train(params | {"device_type": "cpu"}, alone, 3)
    data, params = oocgbm.Dataset(X, labels, group=sizes).subset(kept), params | {"device_type": paging_device}
    for budgets in ({}, least_budgets(params, data)):
        assert trees_of(oocgbm.train(params | budgets, data, 3)) == trees_of(expected)
