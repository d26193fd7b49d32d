"""`boosting=dart`: LightGBM's trees, one model however a run is broken up, and few reads."""

import signal
import subprocess
import sys

import lightgbm
import numpy as np
import pytest

import oocgbm
from oocgbm.boosting import dropped_trees
from option_samples import table_for
from training_samples import QUIET, first_difference, inner_nodes, least_budgets, trees_of

DART = QUIET | {"boosting": "dart", "num_leaves": 5, "drop_rate": 0.3, "skip_drop": 0.2, "learning_rate": 0.3}
LIGHTGBM = {"enable_bundle": False, "num_threads": 1, "force_row_wise": True}
X, Y, _ = table_for({}, 1500)


def run(library, params, rounds, **options):
    data = library.Dataset(X[:1000], Y[:1000], free_raw_data=False)
    sets, history = [data, data.create_valid(X[1000:], Y[1000:])], {}
    options["callbacks"] = [*options.get("callbacks", ()), library.record_evaluation(history)]
    params = DART | params | (LIGHTGBM if library is lightgbm else {})
    return library.train(params, data, rounds, sets, **options), history


def assert_lightgbms(ours, theirs):
    assert first_difference(lightgbm.Booster(model_str=ours.model_to_string()), theirs) is None
    np.testing.assert_allclose(ours.predict(X), theirs.predict(X), rtol=0, atol=1e-6)
    mine, expected = ([tree["shrinkage"] for tree in model.dump_model()["tree_info"]] for model in (ours, theirs))
    assert mine == pytest.approx(expected, rel=1e-5)


def squared_loss(scores, data):
    return scores - data.get_label(), np.ones_like(scores)


@pytest.mark.parametrize(
    "options",
    [
        {"drop_rate": 0.1, "skip_drop": 0.5, "seed": 3},
        {"uniform_drop": True, "max_drop": 3, "drop_seed": -8},
        {"xgboost_dart_mode": True, "max_drop": -1},
        {"max_drop": 2, "feature_fraction": 0.7},
        {"max_drop": 0, "boost_from_average": False},
    ],
    ids=lambda options: "-".join(options),
)
def test_trees_and_validation_metrics_are_lightgbms(options, device_type):
    (ours, mine), (theirs, expected) = (
        run(oocgbm, options | {"device_type": device_type}, 25),
        run(lightgbm, options, 25),
    )
    assert_lightgbms(ours, theirs)
    assert mine["valid_1"]["l2"] == pytest.approx(expected["valid_1"]["l2"], rel=1e-6)
    assert mine["training"]["l2"][-1] == pytest.approx(np.mean((ours.predict(X[:1000]) - Y[:1000]) ** 2), rel=1e-9)


def test_a_users_objective_gets_the_scores_without_the_dropped_trees():
    # LightGBM cannot be the reference, since whether it draws in the first round depends on uninitialised memory.
    own = run(oocgbm, {"objective": squared_loss, "metric": "l2"}, 10)
    built_in = run(oocgbm, {"boost_from_average": False}, 10)
    assert (own[0].predict(X).tolist(), own[1]) == (built_in[0].predict(X).tolist(), built_in[1])


def test_a_continued_model_keeps_its_trees_as_in_lightgbm():
    first = run(oocgbm, {}, 4)[0]
    ours = run(oocgbm, {"uniform_drop": True}, 8, init_model=first)[0]
    assert trees_of(ours).startswith(trees_of(first).rstrip())
    assert_lightgbms(ours, run(lightgbm, {"uniform_drop": True}, 8, init_model=run(lightgbm, {}, 4)[0])[0])


def test_update_gives_the_trees_of_train():
    booster = oocgbm.Booster(DART, oocgbm.Dataset(X[:1000], Y[:1000]))
    for _ in range(10):
        booster.update()
        [(_, _, loss, _)] = booster.eval_train()
        assert loss == pytest.approx(np.mean((booster.predict(X[:1000]) - Y[:1000]) ** 2), rel=1e-9)
    assert trees_of(booster) == trees_of(run(oocgbm, {}, 10)[0])


def test_early_stopping_is_off_and_the_draws_cannot_be_reset(caplog):
    booster = run(oocgbm, {"early_stopping_round": 1, "learning_rate": 1.5, "verbosity": 0}, 12)[0]
    assert (booster.current_iteration(), booster.best_iteration) == (12, 0)
    assert "early stopping is off under boosting=dart" in caplog.text
    with pytest.raises(oocgbm.ParameterError, match="drop_rate cannot be reset"):
        run(oocgbm, {}, 2, callbacks=[oocgbm.reset_parameter(drop_rate=[0.3, 0.9])])
    with pytest.raises(oocgbm.ParameterError, match=r"working_set_rows=0\.5 cannot be combined with boosting=dart"):
        run(oocgbm, {"working_set_rows": 0.5}, 2)


@pytest.mark.parametrize("options", [{}, {"bagging_fraction": 0.9, "bagging_freq": 1}])
def test_rounds_without_a_split_give_the_dropped_trees_back(options):
    params = options | {"min_gain_to_split": 30, "drop_rate": 0.02, "skip_drop": 0, "xgboost_dart_mode": True}
    booster, history = run(oocgbm, params | {"uniform_drop": True}, 40)
    assert sum(map(bool, inner_nodes(booster))) < 30
    for name, rows in (("training", slice(1000)), ("valid_1", slice(1000, None))):
        assert history[name]["l2"][-1] == pytest.approx(np.mean((booster.predict(X[rows]) - Y[rows]) ** 2), rel=1e-9)


@pytest.mark.parametrize(
    "options", [{"xgboost_dart_mode": True}, {"working_set_features": 8, "working_set_refresh": 3}], ids=str
)
def test_a_resumed_run_with_a_schedule_has_the_same_trees_and_metrics(options, tmp_path, monkeypatch, device_type):
    schedule = [oocgbm.reset_parameter(learning_rate=lambda index: 0.5 * 0.9**index)]
    expected, history = run(oocgbm, options, 14, callbacks=schedule)
    monkeypatch.setattr(dropped_trees, "_MOST_LEAVES_OWED", 20)
    for rounds in (1, 9, 14):
        params = options | {"checkpoint_dir": tmp_path, "device_type": device_type}
        resumed, results = run(oocgbm, params, rounds, callbacks=schedule)
    assert (resumed.report["resumed_from"], trees_of(resumed), results) == (9, trees_of(expected), history)


KILLED = """
import os, signal, sys, oocgbm
def kill(env):
    if env.iteration == 11:
        os.kill(os.getpid(), signal.SIGKILL)
oocgbm.train({params}, oocgbm.Dataset(sys.argv[1]), 20, callbacks=[kill])
"""


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
def test_a_killed_run_resumes_to_the_unbroken_runs_model(tmp_path):
    oocgbm.build_store((X, Y), store := tmp_path / "store", QUIET)
    params = DART | {"checkpoint_dir": str(tmp_path / "saved"), "checkpoint_interval": 0, "device_type": "cpu"}
    killed = subprocess.run([sys.executable, "-c", KILLED.format(params=params), store], timeout=120)
    resumed = oocgbm.train(params, oocgbm.Dataset(store), 20)
    assert (killed.returncode, resumed.report["resumed_from"]) == (-signal.SIGKILL, 11)
    assert trees_of(resumed) == trees_of(oocgbm.train(DART, oocgbm.Dataset(store), 20))


@pytest.mark.parametrize("learner", ["data", "feature"])
def test_workers_continue_a_model_to_the_same_trees_and_metrics(client, learner):
    params, first = {"chunk_rows": 200, "chunk_features": 1, "device_type": "cpu"}, run(oocgbm, {}, 2)[0]
    expected, history = run(oocgbm, params, 8, init_model=first)
    booster, results = run(oocgbm, params | {"tree_learner": learner}, 8, init_model=first, client=client)
    assert (trees_of(booster), results) == (trees_of(expected), history)
    assert len(booster.report["workers"]) > 1


def test_dropping_trees_reads_only_their_columns(tmp_path):
    rows, features, rounds = 20_000, 400, 6
    table = np.random.default_rng(0).integers(0, 200, (rows, features), np.uint8)
    oocgbm.build_store((table, table[:, 399] + 0.5 * table[:, 300]), tmp_path / "store", QUIET)
    params = DART | {"num_leaves": 2, "drop_rate": 1, "uniform_drop": True, "look_ahead": False, "device_type": "cpu"}
    # The row state fits, but few of the bins do.
    params["host_memory"] = least_budgets(params, oocgbm.Dataset(tmp_path / "store"))["host_memory"] + 2 * 10**6
    none, every = (
        oocgbm.train(params | {"skip_drop": skip}, oocgbm.Dataset(tmp_path / "store"), rounds).report["bytes_from_disk"]
        for skip in (1, 0)
    )
    assert none > rounds * rows * features / 2
    assert 0 < every - none <= 1.1 * rounds * 2 * rows
