import json

import lightgbm
import numpy as np
import pytest
from sklearn.model_selection import GroupKFold, KFold

import oocgbm
from oocgbm import InputError, ParameterError
from training_samples import QUIET, least_budgets, mixed_table, objective_for, sparse_signal, trees_of

# LightGBM hands every splitter a column of groups.
pytestmark = pytest.mark.filterwarnings("ignore:The groups parameter is ignored")

SAMPLING = {"bagging_fraction": 0.7, "bagging_freq": 2, "feature_fraction": 0.8}


def integer_job(classes, rows=900):
    """Every value is common enough to have a bin of its own, here and in LightGBM."""
    random = np.random.default_rng(classes)
    X = random.integers(0, 12, (rows, 6)).astype(float)
    y = np.sin(X) @ random.normal(size=6) + random.normal(size=rows)
    if classes > 1:
        y = np.searchsorted(np.quantile(y, np.arange(1, classes) / classes), y)
    return X, y.astype(np.float32), QUIET | objective_for(classes) | {"num_leaves": 6, "num_threads": 1}


def assert_same_results(ours, theirs):
    assert list(ours) == list(theirs)
    for name, values in theirs.items():
        np.testing.assert_allclose(ours[name], values, atol=2e-6, err_msg=name)


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize(
    ("classes", "mode"),
    [
        (1, SAMPLING),
        (3, SAMPLING),
        (2, {"look_ahead": True}),
        (2, {"working_set_features": 20, "working_set_refresh": 3}),
        (3, {"working_set_rows": 0.3, "working_set_refresh": 3}),
        (1, SAMPLING | {"working_set_features": 0.2, "working_set_rows": 500, "working_set_refresh": 2}),
    ],
    ids=["sampled", "multiclass", "look-ahead", "working features", "working rows", "both working sets"],
)
def test_each_fold_is_the_model_of_its_subset_alone(classes, mode, paged, device_type, tmp_path):
    X, y = mixed_table(3000, 120, 0, classes)
    weights = np.random.default_rng(0).uniform(0.5, 2, len(y))
    oocgbm.build_store((X, y, weights), tmp_path / "store", QUIET | {"chunk_rows": 256, "chunk_features": 40})
    data = oocgbm.Dataset(tmp_path / "store")
    params = QUIET | objective_for(classes) | mode | {"num_leaves": 7, "device_type": device_type}
    # Shuffled; whole row blocks left out; and rows that are neither trained on nor held out.
    folds = [next(KFold(3, shuffle=True, random_state=0).split(y)), (range(1000, 3000), range(1000))]
    folds.append((np.arange(0, 2000, 2), np.arange(2500, 2600)))
    budgets = least_budgets(params, data, run=lambda tight: oocgbm.cv(tight, data, 1, folds)) if paged else {}
    results = oocgbm.cv(params | budgets, data, 5, folds, return_cvbooster=True)

    scores = []
    for booster, (train, test) in zip(results["cvbooster"].boosters, folds, strict=True):
        alone = oocgbm.train(params, data.subset(train), 5, [data.subset(test)])
        assert trees_of(booster) == trees_of(alone)
        ((metric, history),) = alone.report["metrics"]["valid_0"].items()
        scores.append(history)
    assert results[f"valid {metric}-mean"] == np.mean(scores, axis=0).tolist()
    assert results[f"valid {metric}-stdv"] == np.std(scores, axis=0).tolist()


def test_five_folds_share_their_scans(tmp_path, device_type):
    oocgbm.build_store(sparse_signal(8000, 2000, 0), tmp_path / "store", QUIET | {"bin_construct_sample_cnt": 500})
    params = QUIET | {"objective": "binary", "num_leaves": 8, "max_depth": 3, "device_type": device_type}
    params |= {"look_ahead": False, "host_memory" if device_type == "cpu" else "gpu_memory": "8MB"}
    one = oocgbm.train(params, oocgbm.Dataset(tmp_path / "store"), 3).report
    five = oocgbm.cv(params, oocgbm.Dataset(tmp_path / "store"), 3, return_cvbooster=True)["cvbooster"].report
    assert 3 * one["store_bytes"] < five["bytes_scanned"] <= 1.5 * one["bytes_scanned"]


@pytest.mark.parametrize(
    ("classes", "options"),
    [
        (1, {"nfold": 4, "stratified": False, "shuffle": False, "metrics": ["l1", "rmse"]}),
        (2, {"folds": KFold(3, shuffle=True, random_state=1), "metrics": "auc", "eval_train_metric": True}),
        (3, {"folds": [(range(600), range(600, 900)), (range(300, 900), range(400))]}),
    ],
)
def test_results_are_lightgbms(classes, options, device_type):
    X, y, params = integer_job(classes)
    if "metrics" in options:
        params["metric_types"] = "l2"
    theirs = lightgbm.cv(params, lightgbm.Dataset(X, y), 8, **options)
    assert_same_results(oocgbm.cv(params | {"device_type": device_type}, oocgbm.Dataset(X, y), 8, **options), theirs)


@pytest.mark.parametrize("callbacks_from", [oocgbm, lightgbm, None], ids=["ours", "LightGBM's", "parameter"])
def test_callbacks_and_early_stopping_follow_lightgbm(callbacks_from):
    X, y, params = integer_job(2)
    params["metric"] = ["binary_logloss", "auc"]
    params |= {} if callbacks_from else {"early_stopping_round": 3, "eta": 0.9}

    def run(library, source):
        history = {}
        callbacks = [(source or library).record_evaluation(history)]
        if source:
            callbacks += [source.early_stopping(3, verbose=False), source.reset_parameter(eta=lambda at: 0.5 + at / 50)]
        options = {"callbacks": callbacks, "eval_train_metric": True, "return_cvbooster": True}
        results = library.cv(params, library.Dataset(X, y), 60, KFold(3), **options)
        return results.pop("cvbooster"), results, history

    ours, theirs = run(oocgbm, callbacks_from), run(lightgbm, callbacks_from and lightgbm)
    assert 1 < ours[0].best_iteration == theirs[0].best_iteration < 50
    np.testing.assert_allclose(ours[0].predict(X), theirs[0].predict(X), atol=1e-5)
    assert_same_results(ours[1], theirs[1])
    for name in ("train", "valid"):
        assert_same_results(ours[2][name], theirs[2][name])


def test_lightgbms_own_exception_stops_the_rounds():
    def stop(env):
        if env.iteration == 3:
            raise lightgbm.EarlyStopException(1, env.evaluation_result_list)

    X, y, params = integer_job(1)
    assert len(oocgbm.cv(params, oocgbm.Dataset(X, y), 10, callbacks=[stop])["valid l2-mean"]) == 2


def test_folds_depend_on_the_seed_and_not_on_the_chunks():
    X, y, params = integer_job(3)
    results = oocgbm.cv(params, oocgbm.Dataset(X, y), 2)
    assert results == oocgbm.cv(params | {"chunk_rows": 128, "nfold": 5}, oocgbm.Dataset(X, y), 2, nfold=3)
    assert results != oocgbm.cv(params, oocgbm.Dataset(X, y), 2, seed=1)


def test_rows_and_subsets_are_cross_validated_as_data_of_their_own():
    X, y, params = integer_job(2)
    data, groups = oocgbm.Dataset(X, y), np.arange(len(y)) // 7
    for options in ({}, {"groups": groups}, {"groups": groups, "folds": GroupKFold(3)}):
        cut = options | ({"groups": groups[200:800]} if options else {})
        expected = oocgbm.cv(params, oocgbm.Dataset(X[200:800], y[200:800]), 3, **cut)
        assert oocgbm.cv(params, data.subset(range(200, 800)), 3, **cut) == expected
        assert oocgbm.cv(params | {"rows": "200:800"}, data, 3, **options) == expected


def test_groups_show_the_loss_that_repeated_rows_hide():
    random = np.random.default_rng(0)
    groups = np.arange(100).repeat(10)
    data = oocgbm.Dataset(random.normal(size=(100, 5))[groups], random.normal(size=100)[groups])
    params = QUIET | {"learning_rate": 0.5, "min_data_in_leaf": 2}
    leaky, grouped = (oocgbm.cv(params, data, 10, groups=ids)["valid l2-mean"][-1] for ids in (None, groups))
    assert leaky < 0.1 < 0.8 < grouped


def test_a_fold_that_cannot_split_does_not_stop_the_others():
    X, y, params = integer_job(1)
    data, folds = oocgbm.Dataset(X, y), [(range(30), range(30, 90)), (range(600), range(600, 900))]
    results = oocgbm.cv(params, data, 4, folds, return_cvbooster=True)
    assert results.pop("cvbooster").current_iteration() == [1, 4]
    assert_same_results(results, lightgbm.cv(params, lightgbm.Dataset(X, y), 4, folds))


def test_saved_folds_load_here_and_in_lightgbm(tmp_path):
    X, y, params = integer_job(3)
    model = oocgbm.cv(params, oocgbm.Dataset(X, y), 3, nfold=2, return_cvbooster=True)["cvbooster"]
    model.save_model(tmp_path / "folds.json")
    theirs = lightgbm.CVBooster(tmp_path / "folds.json")
    reloaded = oocgbm.CVBooster(tmp_path / "folds.json"), oocgbm.CVBooster().model_from_string(theirs.model_to_string())
    for loaded in (theirs, *reloaded):
        np.testing.assert_allclose(loaded.predict(X), model.predict(X), rtol=1e-12)
    assert not hasattr(model, "best_score")
    for text in (model.boosters[0].model_to_string(), json.dumps({"boosters": [1], "best_iteration": 1})):
        with pytest.raises(InputError, match="not a saved CVBooster"):
            oocgbm.CVBooster().model_from_string(text)


@pytest.mark.parametrize(
    ("params", "options", "message"),
    [
        ({}, {"nfold": 1}, "nfold=1"),
        ({"valid_rows": "0:5"}, {}, "valid_rows=0:5 does not apply to cv"),
        ({"early_stopping_round": 2}, {"metrics": "None"}, "needs a metric"),
    ],
)
def test_what_cv_cannot_do_is_refused_before_binning(params, options, message):
    with pytest.raises(ParameterError, match=message):
        oocgbm.cv(params, oocgbm.Dataset(lambda: pytest.fail("the data was read")), **options)


@pytest.mark.parametrize("label", [7, -1, 0.5])
def test_a_bad_label_is_named(label):
    X, y, params = integer_job(3)
    y[123] = label
    with pytest.raises(InputError, match="row 123"):
        oocgbm.cv(params, oocgbm.Dataset(X, y), 1)


def test_resetting_the_parameters_of_one_fold_alone_is_refused():
    def reset_second_fold(env):
        env.model.boosters[1].reset_parameter({"learning_rate": 0.5})

    data = oocgbm.Dataset(np.arange(200.0)[:, None], np.arange(200.0))
    with pytest.raises(oocgbm.ParameterError, match="call reset_parameter on the whole CVBooster"):
        oocgbm.cv({"verbosity": -1}, data, 2, nfold=2, callbacks=[reset_second_fold])
