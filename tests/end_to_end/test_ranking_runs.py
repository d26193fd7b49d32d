"""Training, resuming and cross-validating rankers."""

import lightgbm
import numpy as np
import pytest

import oocgbm
from ranking_samples import ranked_table
from training_samples import QUIET, first_difference, least_budgets, tree_field, trees_of

TABLE = ranked_table(longest=700)
RANKING = QUIET | {"objective": "lambdarank", "metric": ["ndcg", "map"], "eval_at": [1, 10], "num_leaves": 6}
LIGHTGBM = {"enable_bundle": False, "num_threads": 1}
# Relevant rows tend to have been shown first.
POSITIONS = 10 * np.clip(np.random.default_rng(0).integers(0, 9, len(TABLE.X)) - TABLE.labels, 0, 6).astype(np.int32)
XENDCG = {"objective": "rank_xendcg", "seed": 7}
BY_QUERY = {"bagging_by_query": True, "bagging_fraction": 0.5, "bagging_freq": 2}
# Each has its parameters, and the rows' positions.
VARIANTS = {
    "lambdarank": ({}, None),
    "xendcg": (XENDCG, None),
    "positions": ({"lambdarank_position_bias_regularization": 0.01, "learning_rate": 0.3}, POSITIONS),
    "by query": (BY_QUERY, None),
}
FORESTS = {"boosting": "rf", "feature_fraction": 0.7}


def whole(library, position=None):
    return library.Dataset(TABLE.X, TABLE.labels, group=TABLE.sizes, weight=TABLE.weights, position=position)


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


@pytest.mark.parametrize(
    ("options", "positions"),
    [*list(VARIANTS.values())[:3], (XENDCG, POSITIONS), (XENDCG | FORESTS, None), (FORESTS, POSITIONS)],
)
def test_trees_and_metrics_are_lightgbms(options, positions, device_type):
    params = RANKING | options
    ours = oocgbm.train(params | {"device_type": device_type, "is_training_metric": True}, whole(oocgbm, positions), 5)
    data, history = whole(lightgbm, positions), {}
    theirs = lightgbm.train(params | LIGHTGBM, data, 5, [data], callbacks=[lightgbm.record_evaluation(history)])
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


@pytest.mark.parametrize("name", VARIANTS)
def test_blocks_subsets_and_resuming_give_one_model(name, store, tmp_path, device_type):
    options, positions = VARIANTS[name]
    params = RANKING | {"rows": "70:1500", "valid_rows": "1500:", "bagging_fraction": 0.8, "bagging_freq": 1} | options
    unbroken = oocgbm.train(params | {"device_type": "cpu", "num_threads": 1}, whole(oocgbm, positions), 4)
    params |= {"device_type": device_type, "checkpoint_dir": tmp_path}
    for rounds in (2, 4):
        resumed = oocgbm.train(params, oocgbm.Dataset(store, position=positions), rounds)
    assert (resumed.report["resumed_from"], outcome(resumed)) == (2, outcome(unbroken))
    with pytest.raises(oocgbm.InputError, match="queries of the training data"):
        oocgbm.train(params, oocgbm.Dataset(store, group=TABLE.sizes[::-1]), 5)


def test_a_resumed_run_needs_the_same_positions_but_no_seed_that_it_does_not_use(tmp_path):
    params = RANKING | {"checkpoint_dir": tmp_path}
    oocgbm.train(params, whole(oocgbm, POSITIONS), 1)
    assert oocgbm.train(params | {"objective_seed": 9}, whole(oocgbm, POSITIONS), 2).report["resumed_from"] == 1
    with pytest.raises(oocgbm.InputError, match="positions of the training data"):
        oocgbm.train(params, whole(oocgbm, POSITIONS[::-1]), 3)


@pytest.mark.parametrize("learner", ["data", "feature"])
@pytest.mark.parametrize(("options", "positions"), [({}, POSITIONS), (XENDCG | BY_QUERY, None)])
def test_workers_give_one_model(client, store, learner, options, positions):
    data, common = oocgbm.Dataset(store, position=positions), RANKING | options | {"device_type": "cpu"}
    params = common | {"rows": "70:1500", "valid_rows": "1500:", "is_training_metric": True}
    together = oocgbm.train(params | {"tree_learner": learner}, data, 3, client=client)
    assert outcome(together) == outcome(oocgbm.train(params, data, 3))
    assert len(together.report["workers"]) > 1
    params = common | {"tree_learner": learner, "nfold": 2}
    assert oocgbm.cv(params, data, 2, client=client) == oocgbm.cv(params, data, 2)


@pytest.mark.parametrize("name", list(VARIANTS)[1:])
def test_a_fold_in_little_memory_is_the_model_of_its_rows(name, store, paging_device):
    (options, positions), query = VARIANTS[name], np.repeat(np.arange(len(TABLE.sizes)), TABLE.sizes)
    data, params = oocgbm.Dataset(store, position=positions), RANKING | options
    folds = [(np.flatnonzero(query % 3 != fold), np.flatnonzero(query % 3 == fold)) for fold in range(2)]
    together = oocgbm.cv(params, data, 3, folds=folds, return_cvbooster=True)["cvbooster"]
    data, params = data.subset(folds[1][0]), params | {"device_type": paging_device}
    assert trees_of(oocgbm.train(params | least_budgets(params, data), data, 3)) == trees_of(together.boosters[1])


def test_bagging_by_query_draws_whole_queries_and_ranks_as_well_as_lightgbm():
    X = np.random.default_rng(0).integers(0, 9, (400 * 17, 3)).astype(float)
    booster = oocgbm.train(RANKING | BY_QUERY, oocgbm.Dataset(X, X[:, 0] // 3, group=[17] * 400), 3)
    first, second, third = (counts.sum() / 17 for counts in tree_field(booster, "leaf_count"))
    assert first == second != third
    assert first.is_integer()
    assert third.is_integer()
    assert first == pytest.approx(200, abs=30)

    def ndcg(library, own):
        train, valid = (library.Dataset(t.X, t.labels, group=t.sizes) for t in map(ranked_table, (1, 2), (300, 300)))
        return library.train(RANKING | BY_QUERY | own, train, 20, [valid]).best_score["valid_0"]["ndcg@10"]

    assert ndcg(oocgbm, {}) == pytest.approx(ndcg(lightgbm, LIGHTGBM), abs=0.01)


def test_data_that_cannot_be_ranked_is_refused():
    with pytest.raises(oocgbm.InputError, match="objective=lambdarank"):
        oocgbm.train(RANKING, whole(oocgbm).set_group(None), 1)
    with pytest.raises(oocgbm.InputError, match="bagging_by_query needs queries"):
        oocgbm.train(QUIET | BY_QUERY, whole(oocgbm).set_group(None), 1)
    rows = np.arange(70_000)
    with pytest.raises(oocgbm.InputError, match="over 65,536 different positions"):
        oocgbm.train(RANKING, oocgbm.Dataset(rows[:, None], rows % 2, group=[10] * 7000, position=rows), 1)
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
