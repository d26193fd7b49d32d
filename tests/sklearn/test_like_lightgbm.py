"""The same calls on LightGBM's estimators and on ours."""

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import oocgbm
from training_samples import mixed_table

pytestmark = pytest.mark.filterwarnings("ignore:The argument 'eval_set' is deprecated")
SMALL = {"n_estimators": 4, "n_jobs": 1, "num_leaves": 4, "verbosity": -1}
NAMES = np.array(["pear", "Apple", "fig", "apple"])


def both(kind, options, *data, **arguments):
    return [getattr(side, f"LGBM{kind}")(**SMALL | options).fit(*data, **arguments) for side in (oocgbm, lightgbm)]


def assert_alike(ours, theirs, X):
    np.testing.assert_allclose(ours.predict(X, raw_score=True), theirs.predict(X, raw_score=True), atol=1e-6)
    for name in ("best_iteration_", "n_estimators_", "n_iter_", "n_features_", "n_features_in_", "feature_name_"):
        assert getattr(ours, name) == getattr(theirs, name), name
    np.testing.assert_allclose(ours.feature_importances_, theirs.feature_importances_, 1e-4)
    assert list(ours.evals_result_) == list(theirs.evals_result_)
    for name, history in theirs.evals_result_.items():
        assert list(ours.evals_result_[name]) == list(history)
        np.testing.assert_allclose(list(ours.evals_result_[name].values()), list(history.values()), 1e-5)
        assert ours.best_score_[name] == pytest.approx(dict(theirs.best_score_[name]), 1e-5)


@pytest.mark.parametrize(("classes", "class_weight"), [(2, None), (2, {"pear": 3}), (4, "balanced")])
def test_classifier_with_text_labels_weights_and_validation(classes, class_weight):
    X, y = mixed_table(600, 4, seed=3, classes=classes)
    y, weight = NAMES[y.astype(int)], 1 + np.arange(600) % 3 / 2
    train, valid = (X[:400], y[:400]), (X[400:], y[400:])
    ours, theirs = both(
        "Classifier",
        {"class_weight": class_weight, "importance_type": "gain"},
        *train,
        sample_weight=weight[:400],
        eval_set=[train, valid],
        eval_sample_weight={1: weight[400:]},
        eval_class_weight=[None, class_weight],
        eval_metric=["error"],
    )
    assert_alike(ours, theirs, X)
    assert (ours.classes_.tolist(), ours.objective_) == (theirs.classes_.tolist(), theirs.objective_)
    np.testing.assert_array_equal(ours.predict(X), theirs.predict(X))
    np.testing.assert_allclose(ours.predict_proba(X, num_iteration=2), theirs.predict_proba(X, num_iteration=2), 1e-5)
    assert not hasattr(ours, "feature_names_in_")


def test_regressor_on_a_frame_stops_early():
    X, y = mixed_table(500, 4, seed=4)
    X = pd.DataFrame(X, columns=list("abcd")).assign(e=pd.Categorical(np.where(y > np.median(y), "x", "y")))
    options = {"n_estimators": 30, "learning_rate": 0.9, "min_data_in_leaf": 5, "n_jobs": -2}
    arguments = {"eval_names": ["held"], "eval_metric": "l1", "callbacks": [lightgbm.early_stopping(1, verbose=False)]}
    ours, theirs = both("Regressor", options, X[:300], y[:300], eval_set=[(X[300:], y[300:])], **arguments)
    assert 0 < ours.best_iteration_ < 29
    assert_alike(ours, theirs, X)
    assert ours.feature_names_in_.tolist() == list("abcde")


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_frame_under_other_feature_names(frame):
    X, y = mixed_table(200, 3, seed=11)
    X, held = (frame(dict(zip("abc", np.nan_to_num(rows.T), strict=True))) for rows in (X, X[:50]))
    assert_alike(*both("Regressor", {}, X, y, feature_name=list("xyz"), eval_X=held, eval_y=y[:50]), X)


@pytest.mark.parametrize("generator", [np.random.RandomState, np.random.default_rng])
def test_a_generator_gives_lightgbms_seed(generator):
    X, y = mixed_table(300, 4, seed=5)
    models = (
        side.LGBMRegressor(**SMALL, colsample_bytree=0.5, random_state=generator(1)) for side in (oocgbm, lightgbm)
    )
    assert_alike(*(model.fit(X, y) for model in models), X)


def test_continuing_an_estimator():
    X, y = mixed_table(300, 4, seed=6, classes=2)
    first = oocgbm.LGBMClassifier(**SMALL).fit(X, y)
    continued = oocgbm.LGBMClassifier(**SMALL).fit(X, y, init_model=first)
    whole = lightgbm.LGBMClassifier(**SMALL | {"n_estimators": 8}).fit(X, y)
    np.testing.assert_allclose(continued.predict_proba(X), whole.predict_proba(X), 1e-5)
    with pytest.raises(oocgbm.InputError, match=r"init_model has the classes \[0.0, 1.0\]"):
        oocgbm.LGBMClassifier(**SMALL).fit(X, y + 1, init_model=first)


@pytest.mark.parametrize(
    "objective",
    [
        lambda y, scores: (scores - y, np.ones(len(y))),
        lambda y, scores, weight: ((scores - y) * weight, weight),
        lambda y, scores, weight, group: (scores - y, np.repeat(group / 100, group)),
    ],
)
def test_functions_as_objective_and_metric(objective):
    X, y = mixed_table(300, 4, seed=7)
    weight, group = 1.0 + np.arange(300) % 2, [100, 200]
    metrics = [lambda y, scores, weight: ("worst", np.abs((y - scores) * weight).max(), False), "l1"]
    arguments = {"sample_weight": weight, "group": group, "eval_set": [(X, y)], "eval_metric": metrics}
    ours, theirs = both("Model", {"objective": objective}, X, y, **arguments)
    assert_alike(ours, theirs, X)
    assert ours.objective_ is objective


def test_a_classifier_with_a_function_as_objective_gives_raw_scores():
    X, y = mixed_table(300, 4, seed=8, classes=3)

    def squared(y, scores):
        return scores - np.eye(3)[y.astype(int)], np.ones(scores.shape)

    ours, theirs = both("Classifier", {"objective": squared}, X, y * 5, eval_set=[(X[:99], y[:99] * 5)])
    assert_alike(ours, theirs, X)
    with pytest.warns(UserWarning, match="raw scores"):
        np.testing.assert_allclose(ours.predict(X), theirs.predict(X), atol=1e-6)


def test_ranker():
    X, y = mixed_table(600, 4, seed=9, classes=4)
    arguments = {"group": [20] * 20, "eval_set": [(X[400:], y[400:])], "eval_group": [[25] * 8], "eval_at": [2, 7]}
    ours, theirs = both("Ranker", {"n_estimators": 2}, X[:400], y[:400], **arguments)
    assert list(ours.evals_result_["valid_0"]) == ["ndcg@2", "ndcg@7"]
    assert_alike(ours, theirs, X)


def test_leaves_and_contributions():
    X, y = mixed_table(300, 4, seed=10, classes=3)
    ours, theirs = both("Classifier", {}, X, y)
    for option in ({"pred_leaf": True}, {"pred_contrib": True}):
        np.testing.assert_allclose(ours.predict(X, **option), theirs.predict(X, **option), atol=1e-6)


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({}, {"eval_X": np.ones((2, 1)), "eval_y": [0, 7]}, "has the label 7, but the classes .* are 0, 1"),
        ({}, {"eval_X": np.ones((2, 1))}, "a validation set requires its y"),
        ({}, {"eval_y": [0, 1]}, "eval_y needs eval_X"),
        ({}, {"eval_set": [], "eval_X": np.ones((2, 1))}, "not both"),
        ({}, {"eval_sample_weight": [[1, 2]]}, "eval_sample_weight has an entry 0, but there are 0"),
        ({}, {"eval_metric": lambda y: 0}, "takes 2, 3 or 4 arguments"),
        ({"class_weight": {"1": 2}}, {}, "class_weight names '1', but the classes are 0, 1"),
        ({"class_weight": {1: -2}}, {}, "expected numbers >= 0"),
        ({"importance_type": "cover"}, {}, "expected split or gain"),
        ({"linear_tree": True}, {}, "linear_tree=True is not implemented"),
    ],
)
def test_mistakes_are_named(options, arguments, message):
    with pytest.raises((oocgbm.InputError, TypeError), match=message):
        oocgbm.LGBMClassifier(**SMALL | options).fit(np.arange(8.0)[:, None], np.arange(8) % 2, **arguments)
