"""Objectives and metrics written in Python, against the same functions under LightGBM."""

import pickle

import lightgbm
import numpy as np
import pytest

import oocgbm
from option_samples import table_for
from training_samples import QUIET

PARAMS = QUIET | {"num_leaves": 6, "num_threads": 1, "enable_bundle": False}
MULTICLASS = {"objective": "multiclass", "num_class": 3}


def log_cosh(scores, data):
    return np.tanh(scores - data.get_label()), np.ones(len(scores))


def softmax(scores, data):
    p = np.exp(scores) / np.exp(scores).sum(axis=1, keepdims=True)
    return p - np.eye(3)[data.get_label().astype(int)], 2 * p * (1 - p)


def spread(predictions, data):
    return [("spread", predictions.std(), True), ("rows", len(data.get_label()) + predictions.ndim, False)]


def last(predictions, data):
    return "last", predictions.ravel()[-2] * data.get_label()[-3], False


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        ({}, {"objective": log_cosh}),
        (MULTICLASS, {"objective": softmax, "num_class": 3}),
        (MULTICLASS, MULTICLASS),
        ({"objective": "binary"}, {"objective": "binary", "boosting": "rf", "feature_fraction": 0.5}),
    ],
)
def test_training_gives_lightgbms_predictions_and_results(labels, options, device_type):
    X, y, _ = table_for(labels, 1500)
    models, histories = [], [{}, {}]
    for library, history, own in zip((oocgbm, lightgbm), histories, ({"device_type": device_type}, {}), strict=True):
        data, record = library.Dataset(X[:1000], y[:1000]), [library.record_evaluation(history)]
        sets = [data, data.create_valid(X[1000:], y[1000:])]
        models.append(library.train(PARAMS | options | own, data, 4, sets, None, [spread, last], callbacks=record))
    np.testing.assert_allclose(pickle.loads(pickle.dumps(models[0])).predict(X), models[1].predict(X), atol=1e-6)
    loaded = lightgbm.Booster(model_str=models[0].model_to_string())
    np.testing.assert_allclose(loaded.predict(X), models[1].predict(X), atol=1e-6)
    for name, expected in histories[1].items():
        assert list(histories[0][name]) == list(expected)
        np.testing.assert_allclose(list(histories[0][name].values()), list(expected.values()), atol=1e-6)


def test_cv_calls_them_with_each_folds_rows_and_can_stop_on_feval():
    X, y, _ = table_for({}, 900)
    folds = [(np.arange(300, 900), np.arange(300)), (np.arange(500), np.arange(500, 900))]
    params = PARAMS | {"objective": log_cosh, "early_stopping_round": 3}
    ours, theirs = (
        library.cv(params, library.Dataset(X, y), 9, folds, feval=spread, eval_train_metric=True)
        for library in (oocgbm, lightgbm)
    )
    assert ours["valid rows-mean"] == [351]
    assert list(ours) == list(theirs)
    np.testing.assert_allclose(list(ours.values()), list(theirs.values()), atol=1e-6)


@pytest.mark.parametrize(
    ("objective", "feval", "message"),
    [
        (lambda scores, data: None, None, "must return .gradients, hessians., not NoneType"),
        (lambda scores, data: (scores[1:], scores), None, r"gradients of shape \(99,\); expected \(100,\)"),
        (lambda scores, data: (scores, np.where(np.arange(100) == 7, np.nan, 1)), None, "row 7 the hessian nan"),
        ("l2", lambda predictions, data: 0.5, "feval must return .* not 0.5"),
    ],
)
def test_a_wrong_result_is_named(objective, feval, message):
    data = oocgbm.Dataset(*table_for({}, 100)[:2])
    with pytest.raises(oocgbm.InputError, match=message):
        oocgbm.train(PARAMS | {"objective": objective}, data, 1, [data], feval=feval)
