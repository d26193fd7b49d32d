"""`objective=cox` grows the trees of a plain reference's gradients, from any input and on any machine."""

import lightgbm
import numpy as np
import pandas as pd
import pytest

import oocgbm
from command_line import call, succeeded
from oocgbm import Dataset, InputError, ParameterError
from oocgbm.params import Params
from oocgbm.runs.advice import assess
from survival_samples import cox_derivatives, cox_loss, harrells_c, random_cohort, signed
from training_samples import tightest_budgets, trees_of

PARAMS = {"objective": "cox", "num_leaves": 7, "verbosity": -1, "device_type": "cpu"}
BOTH = {"metric": ["cox_nll", "concordance"]}
COLUMNS = {"label": "name:days", "event_column": "name:died"}
X, TIMES, EVENTS = random_cohort(600)
WEIGHTS = np.arange(600) % 4 / 2
TABLE = pd.DataFrame(X, columns=list("abcd")).assign(died=EVENTS.astype(int), days=TIMES)


def from_arrays(rows=slice(None)):
    return Dataset(X[rows], signed(TIMES, EVENTS)[rows])


def train(params, data, *valid_sets, rounds=4):
    """Returns the booster, and the metrics of each round."""
    history = {}
    return oocgbm.train(
        PARAMS | params, data, rounds, valid_sets, callbacks=[oocgbm.record_evaluation(history)]
    ), history


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
def test_lightgbm_grows_the_same_trees_from_the_reference_gradients(weights):
    rest = TIMES, EVENTS, np.ones(600) if weights is None else weights
    data = Dataset(TABLE, weight=weights, params=COLUMNS)
    booster, history = train(BOTH, data, data)
    reference = {"objective": lambda scores, _: cox_derivatives(scores.astype(float), *rest), "num_threads": 1}
    scores = lightgbm.train(PARAMS | reference, lightgbm.Dataset(X, TIMES), 4).predict(X)
    np.testing.assert_allclose(booster.predict(X), scores, atol=1e-6)
    assert history["training"]["cox_nll"][-1] == pytest.approx(cox_loss(scores, *rest) / (rest[2] @ EVENTS))
    assert history["training"]["concordance"][-1] == pytest.approx(harrells_c(booster.predict(X), *rest))


def test_the_model_loads_in_lightgbm_and_is_continued_as_cox():
    half, whole = (train({}, from_arrays(), rounds=rounds)[0] for rounds in (2, 4))
    text = half.model_to_string()
    assert "\nobjective=regression\ntrained_objective=cox\n" in text
    assert lightgbm.Booster(model_str=text).predict(X).tolist() == half.predict(X).tolist()
    loaded = oocgbm.Booster(model_str=text)
    assert loaded.model_to_string() == text
    assert trees_of(oocgbm.train(PARAMS, from_arrays(), 2, init_model=loaded)) == trees_of(whole)
    with pytest.raises(InputError, match="input_model has objective=cox"):
        oocgbm.train({}, from_arrays(), 1, init_model=loaded)


def test_the_events_may_be_named_at_any_step(tmp_path, binned):
    booster, history = train({}, data := from_arrays(slice(400)), from_arrays(slice(400, None)).set_reference(data))
    TABLE[:400].to_csv(first := tmp_path / "first.csv", index=False)
    TABLE[400:].assign(died=EVENTS[400:]).to_csv(second := tmp_path / "second.csv", index=False)
    for params, training in [
        (COLUMNS, first),
        ({"label": 5, "event_column": 4}, first),
        ({}, binned(first, **COLUMNS).path),
        (COLUMNS, binned(first, label="none", keep_columns="died,days").path),
    ]:
        other, measured = train(params, Dataset(training), Dataset(second))
        assert (trees_of(other), measured) == (trees_of(booster), history)
    model, scores = tmp_path / "model.txt", tmp_path / "scores.txt"
    words = ["objective=cox", "label=days", "event_column=died", "num_leaves=7", "num_iterations=4", "device_type=cpu"]
    succeeded(call("train", first, "-o", model, *words))
    succeeded(call("predict", model, second, "-o", scores))
    assert np.loadtxt(scores).tolist() == booster.predict(X[400:]).tolist()


def test_rows_without_a_time_or_an_event_can_be_skipped():
    table = TABLE.assign(died=TABLE.died.mask(TABLE.index < 20), days=TABLE.days.mask(TABLE.index >= 590))
    data = Dataset(table, params=COLUMNS | {"missing_label": "skip"})
    booster, _ = train({}, data)
    assert trees_of(booster) == trees_of(train({"rows": "20:590"}, Dataset(TABLE[:590], params=COLUMNS))[0])


def test_each_fold_is_the_model_of_its_rows():
    data, folds = from_arrays(), [(np.arange(400), np.arange(400, 600)), (np.arange(200, 600), np.arange(200))]
    results = oocgbm.cv(PARAMS | BOTH, data, 3, folds, return_cvbooster=True)
    alone = [train(BOTH, *map(data.subset, fold), rounds=3) for fold in folds]
    assert list(map(trees_of, results["cvbooster"].boosters)) == [trees_of(booster) for booster, _ in alone]
    for metric in BOTH["metric"]:
        mean = np.mean([history["valid_0"][metric] for _, history in alone], axis=0)
        assert results[f"valid {metric}-mean"] == pytest.approx(mean, rel=1e-14)


def test_a_random_forest_takes_every_gradient_at_zero():
    forest = {"boosting": "rf", "feature_fraction": 0.99}
    one, three = (train(forest, from_arrays(), rounds=rounds)[0].predict(X) for rounds in (1, 3))
    np.testing.assert_allclose(three, one)
    np.testing.assert_allclose(one, train({"learning_rate": 1}, from_arrays(), rounds=1)[0].predict(X))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A store of many blocks, a run's parameters, and its trees and metrics on the CPU with ample memory."""
    features, times, events = random_cohort(40_000, features=40)
    table = pd.DataFrame(features).add_prefix("x").assign(days=times, died=events, w=np.arange(40_000) % 5)
    store = tmp_path_factory.mktemp("survival") / "store.zarr"
    oocgbm.build_store(table, store, COLUMNS | {"weight_column": "name:w", "chunk_rows": 4096, "max_bin": 15})
    params = BOTH | {"valid_rows": "25000:", "bagging_fraction": 0.7, "bagging_freq": 1}
    booster, history = train(params, Dataset(store))
    return store, params, (trees_of(booster), history)


def test_paged_scores_change_nothing(large, paging_device):
    store, params, expected = large
    params = params | {"device_type": paging_device}
    for budgets in ({}, tightest_budgets(PARAMS | params, Dataset(store))):
        booster, history = train(params | budgets, Dataset(store))
        assert (trees_of(booster), history) == expected
    assert booster.report["peak_gpu_bytes"] <= budgets.get("gpu_memory", 0)


@pytest.mark.parametrize("tree_learner", ["data", "feature"])
def test_a_cluster_changes_nothing(large, client, tree_learner):
    store, params, expected = large
    cluster = {"scheduler": client.scheduler.address, "tree_learner": tree_learner}
    booster, history = train(params | cluster, Dataset(store))
    assert (len(booster.report["workers"]), trees_of(booster), history) == (3, *expected)


def test_a_run_resumes_but_not_with_other_events(large, tmp_path):
    store, params, expected = large
    train(params := params | {"checkpoint_dir": tmp_path}, Dataset(store), rounds=2)
    booster, history = train(params, Dataset(store))
    assert (booster.report["resumed_from"], trees_of(booster), history) == (2, *expected)
    with pytest.raises(InputError, match="labels"):
        train(params | {"event_column": "none"}, Dataset(store), rounds=5)


@pytest.mark.parametrize(
    ("change", "params", "error", "message"),
    [
        ({}, {"event_column": ""}, ParameterError, "survival needs event_column=NAME"),
        ({"died": EVENTS + 1}, {}, InputError, r"'died', row \d+ .*the event is 2; expected 1, or 0"),
        ({"died": np.where(EVENTS, "dead", "alive")}, {}, InputError, "the event '.*' is not a number"),
        ({"died": np.where(EVENTS, 1, np.nan)}, {}, InputError, "the event is missing; missing_label=skip"),
        ({"died": 0}, {}, InputError, "the training rows have no event"),
        ({}, {"valid_rows": "died==0"}, InputError, "the validation rows have no event"),
        ({"days": TIMES - 1}, {}, InputError, r"the label of row \d+ .* is negative, but must be a time"),
        ({"days": np.where(EVENTS, "soon", "late")}, {}, InputError, "the label must be a time, but is text"),
        ({}, {"metric": "auc"}, ParameterError, "metric=auc cannot take censored times"),
        ({}, {"objective": "l2", "metric": "concordance"}, ParameterError, "metric=concordance needs objective=cox"),
        ({}, {"working_set_rows": 0.5}, ParameterError, "working_set_rows=0.5 cannot be combined with objective=cox"),
    ],
)
def test_what_would_give_a_wrong_model_is_refused(change, params, error, message):
    with pytest.raises(error, match=message):
        train(COLUMNS | params, Dataset(TABLE.assign(**change)))


def test_events_that_are_a_feature_or_absent_are_refused(binned):
    with pytest.raises(InputError, match=r"event_column=.*died.* keeps no columns"):
        train(COLUMNS, Dataset(binned(TABLE, label="days").path))
    with pytest.raises(InputError, match="the validation data lacks the training data's event_column, 'died'"):
        train({}, Dataset(binned(TABLE, **COLUMNS).path), Dataset(TABLE.drop(columns="died")))


def test_too_many_times_for_the_memory_are_refused():
    data = Dataset(np.zeros((200_000, 1)), np.arange(200_000.0), params={"event_column": "none"}).construct()
    with pytest.raises(ParameterError, match=r"events at 200,000 or more distinct times.*round the times"):
        train({"host_memory": "10MB"}, data)


def test_a_plan_counts_the_memory_of_each_distinct_time(binned):
    store = binned(TABLE.assign(days=np.arange(600)), **COLUMNS).path
    rates = {"valid_rows": "400:", "kernel_rate": 1, "read_rate": 1}
    cox, plain = (
        assess(Dataset(store), Params.parse(PARAMS | rates | {"objective": objective})).given.design.plan.job
        for objective in ("cox", "l2")
    )
    # Each of the two sets has a rank for the rows before its first event, too.
    ranks = EVENTS.sum() + 2
    assert (cox.feature_bytes - plain.feature_bytes, cox.layout_bytes - plain.layout_bytes) == (88 * ranks, 16 * ranks)


def test_events_without_cox_get_a_warning(caplog):
    train(COLUMNS | {"objective": "l2", "verbosity": 0}, Dataset(TABLE), rounds=1)
    assert "event_column has no effect without objective=cox" in caplog.text
