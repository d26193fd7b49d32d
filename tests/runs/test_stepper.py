"""`Booster.update` and `eval`, against `train` and against the same calls on LightGBM's Booster."""

import copy
import gc

import lightgbm
import numpy as np
import pytest

import oocgbm
from option_samples import table_for
from training_samples import QUIET, trees_of

PARAMS = QUIET | {"objective": "binary", "num_leaves": 6, "metric": "auc,binary_logloss", "num_threads": 1}
X, Y, _ = table_for(PARAMS, 1500)


def logistic(scores, data):
    p = 1 / (1 + np.exp(-scores))
    return p - data.get_label(), p * (1 - p)


def mean(predictions, data):
    return "mean", predictions.mean(), False


def with_rollback(booster, data):
    booster.add_valid(data.create_valid(X[1000:1200], Y[1000:1200]), "first")
    results = [booster.update(), booster.update(), *booster.eval_valid(mean)]
    booster.rollback_one_iter().reset_parameter({"learning_rate": 0.4, "num_leaves": 4})
    booster.update()
    return [*results, *booster.eval_train(), *booster.eval(data.create_valid(X[1200:], Y[1200:]), "late", mean)]


def with_a_function(booster, data):
    return [booster.update(fobj=logistic) for _ in range(3)] + booster.set_train_data_name("own").eval(data, "own")[:1]


def without_a_split(booster, data):
    return [booster.update(), booster.reset_parameter({"min_gain_to_split": 1e9}).update()]


@pytest.mark.parametrize("script", [with_rollback, with_a_function, without_a_split])
def test_a_script_gives_what_it_gives_under_lightgbm(script, device_type):
    outcomes = []
    for library, own in ((oocgbm, {"device_type": device_type}), (lightgbm, {"enable_bundle": False})):
        data = library.Dataset(X[:1000], Y[:1000])
        booster = library.Booster(PARAMS | own, data)
        results = [result if isinstance(result, bool) else tuple(result)[:4] for result in script(booster, data)]
        outcomes.append((results, booster.current_iteration(), booster.predict(X)))
    (results, rounds, predictions), expected = outcomes
    assert (results, rounds) == ([pytest.approx(result) for result in expected[0]], expected[1])
    np.testing.assert_allclose(predictions, expected[2], atol=1e-6)


@pytest.mark.parametrize("on_cluster", [False, True])
def test_a_kept_booster_goes_on_to_the_trees_of_one_run(on_cluster, request, tmp_path):
    params, data = PARAMS | {"bagging_freq": 2, "bagging_fraction": 0.6}, oocgbm.Dataset(X, Y)
    client = request.getfixturevalue("client") if on_cluster else None
    options = {"keep_training_booster": True, "client": client}
    booster = oocgbm.train(params | {"checkpoint_dir": tmp_path}, data, 3, [data.subset(range(500))], **options)
    assert not any(booster.update() for _ in range(2))
    assert ("workers" in booster.report) == on_cluster
    whole = oocgbm.train(params, data, 5, [data.subset(range(500))])
    assert trees_of(booster) == trees_of(whole)
    assert {metric: value for _, metric, value, _ in booster.eval_valid()} == whole.best_score["valid_0"]
    for without_data in (copy.deepcopy(booster), booster.free_dataset(), whole):
        with pytest.raises(oocgbm.InputError, match="no training data"):
            without_data.update()


def test_the_bins_are_loaded_once_and_let_go_with_the_booster():
    data = oocgbm.Dataset(X, Y)
    booster = oocgbm.Booster(PARAMS, data)
    for _ in range(4):
        booster.update()
    assert booster.report["store_bytes"] <= booster.report["bytes_from_disk"] < 2 * booster.report["store_bytes"]
    assert data._cache.in_use
    del booster
    gc.collect()
    assert not data._cache.in_use


def test_what_only_a_whole_run_can_do_is_refused(tmp_path):
    with pytest.raises(oocgbm.ParameterError, match=r"checkpoint_dir=.* does not apply to Booster"):
        oocgbm.Booster(PARAMS | {"checkpoint_dir": tmp_path}, oocgbm.Dataset(X, Y))


def test_new_labels_are_followed_by_update_and_refused_by_train():
    predictions = []
    for library in (oocgbm, lightgbm):
        data = library.Dataset(X, Y, params=QUIET)
        booster = library.Booster(PARAMS | {"objective": "l2", "metric": "l2"}, data)
        booster.update()
        data.set_label(Y + 10 * (X[:, 0] > 5))
        booster.update()
        predictions.append(booster.predict(X))
    np.testing.assert_allclose(*predictions, atol=1e-6)
    data = oocgbm.Dataset(X, Y)
    with pytest.raises(oocgbm.InputError, match="set during training"):
        oocgbm.train(PARAMS, data.subset(range(900)), 3, callbacks=[lambda env: data.set_weight(Y + 1)])


def test_other_training_data_may_have_other_categories(tmp_path):
    effects, files = {"a": 1, "b": 9, "c": 4, "d": -7}, []
    for names in ("aabc", "ddcb"):
        files.append(tmp_path / f"{names}.csv")
        files[-1].write_text("y,kind\n" + "".join(f"{effects[name]},{name}\n" for name in names) * 30)
    params = QUIET | {"learning_rate": 1, "max_cat_to_onehot": 9}
    booster = oocgbm.Booster(params, oocgbm.Dataset(files[0]))
    booster.update()
    booster.update(oocgbm.Dataset(files[1]))
    np.testing.assert_allclose(booster.predict(files[1])[:4], [-7, -7, 4, 9], atol=1e-5)


def test_a_refused_call_leaves_the_booster_as_it_was():
    data = oocgbm.Dataset(X, Y)
    booster = oocgbm.train(PARAMS, data, 1, keep_training_booster=True)
    with pytest.raises(ZeroDivisionError):
        booster.update(fobj=lambda scores, data: 1 / 0)
    booster.reset_parameter({"sigmoid": 3})
    for _ in range(2):
        with pytest.raises(oocgbm.ParameterError, match="sigmoid cannot be reset"):
            booster.update()
    booster.reset_parameter({"sigmoid": 1}).update()
    np.testing.assert_array_equal(booster.predict(X), oocgbm.train(PARAMS, data, 2).predict(X))


def test_a_failed_update_on_other_data_still_protects_the_file_of_the_first(tmp_path):
    first = tmp_path / "first.csv"
    first.write_text("label,x\n0,1\n1,2\n")
    booster = oocgbm.Booster({"verbosity": -1, "scratch_dir": tmp_path}, oocgbm.Dataset(first))
    with pytest.raises(ZeroDivisionError):
        booster.update(oocgbm.Dataset(np.array([[1.0], [2.0]]), [0, 1]), fobj=lambda scores, data: 1 / 0)
    with pytest.raises(oocgbm.InputError, match="would overwrite or alter the input"):
        booster.save_model(first)
