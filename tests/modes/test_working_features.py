"""`working_set_refresh=auto`, with its shortlist and its slices of the rows, and `working_set_keep`."""

import json
import re

import numpy as np
import pytest
import scipy.sparse

import oocgbm
from long_runs import before_round
from training_samples import QUIET, least_budgets, sparse_signal, trees_of

ROWS, FEATURES, ROUNDS = 1_050_000, 96, 27
STRONG, LATE, OF_THE_RARE_CLASS = 5, 50, 90
PARAMS = QUIET | {"objective": "binary", "num_leaves": 4, "working_set_features": 3, "device_type": "cpu"}


@pytest.fixture(scope="module")
def table():
    """It is sorted by label, and all the positive rows lie in the last range. One feature is 0 in the first half."""
    random = np.random.default_rng(0)
    X, y = random.integers(0, 2, (ROWS, FEATURES), np.uint8), np.arange(ROWS) >= ROWS - 1400
    X[:, 60:80] *= random.integers(0, 50, (ROWS, 20), np.uint8) == 0
    X[:, LATE] *= np.arange(ROWS) >= ROWS // 2
    X[y, STRONG], X[y, OF_THE_RARE_CLASS] = random.random((2, 1400)) < [[0.9], [0.7]]
    return X, y


@pytest.fixture(scope="module")
def stores(table, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sliced")
    oocgbm.build_store(table, folder / "plain", QUIET | {"chunk_rows": 65_536})
    oocgbm.build_store(table, folder / "odd blocks", QUIET | {"chunk_rows": 50_176})
    return folder / "plain", folder / "odd blocks"


@pytest.fixture(scope="module")
def expected(stores):
    return oocgbm.train(PARAMS, oocgbm.Dataset(stores[0]), ROUNDS)


def state_of_features(folder):
    return json.loads(max(folder.glob("*.oocgbm")).read_text().partition("\n")[2])["position"]["growth"]["features"]


def first_trees(booster):
    return trees_of(oocgbm.Booster(model_str=booster.model_to_string(5)))


def test_slices_find_the_features_of_a_sorted_table(expected):
    """By the refresh of round 25, the trees have used up the late feature, and noise may take its place."""
    assert set(np.flatnonzero(expected.feature_importance(iteration=25))) == {STRONG, LATE, OF_THE_RARE_CLASS}


def test_any_layout_and_budget_give_the_same_trees(stores, expected, paging_device):
    params, data = PARAMS | {"device_type": paging_device}, oocgbm.Dataset(stores[1])
    budgets = {name: least + 3 * 10**6 for name, least in least_budgets(params, data).items()}
    assert trees_of(oocgbm.train(params | budgets, data, 5)) == first_trees(expected)


def test_the_log_and_the_report_say_what_the_reads_were_for(stores, caplog, monkeypatch):
    monkeypatch.setattr("oocgbm.planning.design._is_worth_caching", lambda *_: False)
    reads = oocgbm.train(PARAMS | {"verbosity": 1}, oocgbm.Dataset(stores[0]), 2).report["reads"]
    # Two looks take about a quarter of the rows each, and two refreshes half of the rows of 21 features.
    assert 0.3 < reads["looks"] < 0.6
    assert 0.15 < reads["shortlists"] < 0.3
    assert 0.02 < reads["working_set"] < 0.08
    assert reads["cache"] == reads["other"] == 0
    assert f"{reads['looks']:.2g} on looks at every feature" in caplog.text


def test_models_share_the_slices_and_the_features_that_they_fetch(stores, expected, device_type, monkeypatch):
    """The second model lacks a tenth of the rows, and so has larger slices. The third wants the first's features."""
    monkeypatch.setattr("oocgbm.planning.design._is_worth_caching", lambda *_: False)
    params = PARAMS | {"device_type": device_type}
    listed = [params, params | {"rows": "100000:"}, params]
    alone = oocgbm.train(listed[1], oocgbm.Dataset(stores[0]), 5)
    boosters = oocgbm.train_many(listed, oocgbm.Dataset(stores[0]), 5)
    assert list(map(trees_of, boosters)) == [first_trees(expected), trees_of(alone), first_trees(expected)]
    for purpose, most in (("looks", 1.2), ("working_set", 1.7)):
        assert boosters[0].report["reads"][purpose] < most * alone.report["reads"][purpose]


def test_a_stopped_run_resumes_with_its_shortlist(stores, expected, tmp_path):
    def stop():
        raise KeyError

    params = PARAMS | {"checkpoint_dir": tmp_path, "checkpoint_interval": 0}
    with pytest.raises(KeyError):
        oocgbm.train(params, oocgbm.Dataset(stores[0]), ROUNDS, callbacks=[before_round(7, stop)])
    state = state_of_features(tmp_path)
    assert [len(features) for features in (*state["chosen"], *state["shortlists"])] == [3, 18]
    resumed = oocgbm.train(params, oocgbm.Dataset(stores[0]), ROUNDS)
    assert (resumed.report["resumed_from"], trees_of(resumed)) == (6, trees_of(expected))


@pytest.mark.parametrize("tree_learner", ["data", "feature"])
def test_workers_give_the_same_trees(stores, expected, tree_learner):
    booster = oocgbm.train(PARAMS | {"num_workers": 2, "tree_learner": tree_learner}, oocgbm.Dataset(stores[1]), 5)
    assert trees_of(booster) == first_trees(expected)


def test_a_run_that_began_with_an_interval_of_25_keeps_it(tmp_path):
    noise = np.random.default_rng(1).normal(size=(500, 900))
    data, params = oocgbm.Dataset(noise[:, 1:], noise[:, 0] > 0), PARAMS | {"working_set_features": 10}
    fixed = oocgbm.train(params | {"working_set_refresh": 25}, data, 60)
    oocgbm.train(params | {"working_set_refresh": 25, "checkpoint_dir": tmp_path}, data, 10)
    resumed = oocgbm.train(params | {"checkpoint_dir": tmp_path}, data, 60)
    assert resumed.model_to_string() == fixed.model_to_string()
    assert trees_of(resumed) != trees_of(oocgbm.train(params, data, 60))


def test_a_look_that_finds_much_brings_the_next_one_forward(monkeypatch):
    """Each pair's second feature shows only below a split on its first, and the pairs emerge one after another."""
    monkeypatch.setattr("oocgbm.planning.design._is_worth_caching", lambda *_: False)
    random = np.random.default_rng(2)
    X = 2.0 * random.integers(0, 2, (4000, 600)) - 1
    y = (X[:, :8] * (1 + X[:, 8:16])) @ 0.6 ** np.arange(8)
    params = PARAMS | {"objective": "l2", "working_set_features": 16, "num_leaves": 8}
    signal, noise = (oocgbm.train(params, oocgbm.Dataset(X, own), 201) for own in (y, random.normal(size=4000)))
    assert (signal.feature_importance()[:16] > 0).all()
    assert signal.report["reads"]["looks"] > noise.report["reads"]["looks"] == 6  # Rounds 0, 1, 4, 50, 100 and 200.


def test_true_features_keep_their_places_once_their_gain_is_used_up(tmp_path):
    random = np.random.default_rng(5)
    X = random.integers(0, 2, (2000, 1500))
    data = oocgbm.Dataset(X, X[:, :6].sum(axis=1) + random.normal(size=2000))
    params = PARAMS | {"objective": "l2", "working_set_features": 12, "learning_rate": 0.3, "num_leaves": 8}

    def members(refresh):
        for rounds in (30, 110):  # The second run resumes.
            oocgbm.train(params | {"working_set_refresh": refresh, "checkpoint_dir": tmp_path / refresh}, data, rounds)
        return set(state_of_features(tmp_path / refresh)["chosen"][0])

    assert members("auto") >= set(range(6))
    assert len(members("25") & set(range(6))) <= 3


@pytest.mark.parametrize("refresh", ["auto", 3])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_kept_features_stay_in_the_set_beside_the_chosen_ones(refresh, is_sparse):
    """The one feature that is chosen cannot make up for age and sex, which matter together."""
    random = np.random.default_rng(3)
    X = np.tile(random.random((1000, 200)) < (0.1 if is_sparse else 0.5), (4, 1)).astype(float)
    X[:, :2] = np.repeat([[0, 0], [0, 1], [1, 0], [1, 1]], 1000, axis=0)
    y, names = 3 * X[:, 9] + (X[:, 0] != X[:, 1]) + 0.3 * X[:, 0], ["age", "sex", *(f"v{n}" for n in range(198))]
    data = oocgbm.Dataset(scipy.sparse.csr_array(X) if is_sparse else X, y, feature_name=names)
    params = QUIET | {"working_set_features": 1, "working_set_refresh": refresh, "learning_rate": 0.5}
    by_name, by_number = (oocgbm.train(params | {"working_set_keep": own}, data, 12) for own in ("age,s*", [0, 1]))
    assert by_name.model_to_string() == by_number.model_to_string()
    assert np.abs(by_name.predict(X) - y).max() < 0.05
    assert np.abs(oocgbm.train(params, data, 12).predict(X) - y).mean() > 0.4


@pytest.mark.parametrize(("kept", "message"), [("agee", "has no column 'agee'"), (40, "features are 0 to 39")])
def test_a_kept_feature_must_exist(kept, message):
    with pytest.raises(oocgbm.ParameterError, match=f"working_set_keep.*{message}"):
        oocgbm.train(PARAMS | {"working_set_keep": kept}, oocgbm.Dataset(*sparse_signal(100, 40, seed=0)))


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"read_rate": 1e-5}, ["With working_set_features=200"]),
        ({"read_rate": 1e-5, "working_set_features": 2999}, ["More gpu_memory or"]),
        ({"read_rate": 100}, []),
    ],
)
def test_a_run_that_would_read_for_hours_says_at_its_start_what_would_cut_that(settings, advice, caplog):
    def stop():
        raise KeyError

    data = oocgbm.Dataset(*sparse_signal(4000, 3000, seed=4), params={"max_bin": 15}).construct()
    params = {"device_type": "cpu", "host_memory": "5MB", "kernel_rate": 1, "num_leaves": 4} | settings
    with pytest.raises(KeyError):
        oocgbm.train(params, data, 100_000, callbacks=[before_round(1, stop)])
    assert "for 100,000 rounds" in caplog.text
    assert re.findall(r"spent fetching bins\. (With \S+|More gpu_memory or)", caplog.text) == advice
