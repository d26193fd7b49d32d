"""Which of two numbers is the positive class, and which labels a binary objective or metric refuses."""

import lightgbm
import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import oocgbm
from command_line import call, error_of, succeeded
from oocgbm import Booster, Dataset, InputError
from training_samples import sparse_signal, trees_of

X, Y = sparse_signal(400, 4, 0, useful=3)
BINARY = {"objective": "binary", "num_leaves": 4, "verbosity": -1, "device_type": "cpu"}


def coded(low, high):
    return np.where(Y == 1, high, low)


@pytest.mark.parametrize(
    ("low", "high", "classes"),
    [(1, 2, ["1", "2"]), (2, 4, ["2", "4"]), (-1, 0, ["-1", "0"]), (-1, 1, []), (0, 255, [])],
)
def test_the_lower_label_is_class_0(low, high, classes):
    params = BINARY | {"is_unbalance": True}
    booster = oocgbm.train(params, Dataset(X, coded(low, high)), 3)
    theirs = lightgbm.train(params, lightgbm.Dataset(X, Y), 3)
    np.testing.assert_allclose(booster.predict(X), theirs.predict(X), 1e-6)
    assert Booster(model_str=booster.model_to_string()).label_classes() == classes


@pytest.mark.parametrize(
    "amounts", [Y * (1 + np.arange(400) % 2), Y * np.arange(1, 401), (Y - 0.5) * np.arange(1, 401)]
)
def test_amounts_above_0_are_class_1(amounts):
    booster = oocgbm.train(BINARY, Dataset(X, amounts), 2, [Dataset(X[Y == 1], amounts[Y == 1])])
    assert trees_of(booster) == trees_of(oocgbm.train(BINARY, Dataset(X, Y), 2))


def test_metrics_and_user_functions_see_the_classes():
    def accuracy(predictions, data):
        return "accuracy", np.mean((predictions > 0.5) == data.get_label()), True

    train_set, labels = Dataset(X, coded(1, 2)), coded(1, 2)
    valid = [train_set, *(Dataset(X[labels == label], labels[labels == label]) for label in (1, 2))]
    params = BINARY | {"metric": ["auc", "binary_logloss"]}
    booster = oocgbm.train(params, train_set, 3, valid, ["all", "controls", "cases"], accuracy)
    scores, predictions = booster.best_score, booster.predict(X)
    assert scores["all"]["auc"] == pytest.approx(roc_auc_score(Y, predictions))
    assert scores["all"]["accuracy"] == np.mean((predictions > 0.5) == Y)
    for name, rows in (("controls", Y == 0), ("cases", Y == 1)):
        assert scores[name]["binary_logloss"] == pytest.approx(log_loss(Y[rows], predictions[rows], labels=[0, 1]))
    np.testing.assert_array_equal(train_set.get_label(), labels)


def test_folds_are_stratified_by_the_two_classes():
    assert oocgbm.cv(BINARY, Dataset(X, coded(1, 2)), 2, nfold=3) == oocgbm.cv(BINARY, Dataset(X, Y), 2, nfold=3)


def test_a_continued_model_keeps_its_classes():
    def continued(labels, rows):
        first = oocgbm.train(BINARY, data := Dataset(X, labels), 2)
        return oocgbm.train(BINARY, data.subset(rows), 2, init_model=first)

    for rows in (Y >= 0, Y == 0):
        booster = continued(coded(1, 2), rows)
        assert (trees_of(booster), booster.label_classes()) == (trees_of(continued(Y, rows)), ["1", "2"])
    with pytest.raises(InputError, match="has '2' and '3', but the classes are '1' and '2'"):
        oocgbm.train(BINARY, Dataset(X, coded(2, 3)), 1, init_model=booster)
    with pytest.raises(InputError, match="input_model has objective=binary, but this run has the default, regression"):
        oocgbm.train({"verbosity": -1}, Dataset(X, Y), 1, init_model=booster)


@pytest.mark.parametrize(
    ("labels", "valid", "message"),
    [
        (
            np.r_[0, coded(1, 2)[1:]],
            None,
            "needs two classes, but the labels include '0', '1' and '2'.*objective=multiclass",
        ),
        (np.r_[-9, Y[1:]], None, "include '-9', '0' and '1'.*rows=label!=CODE"),
        (1 + np.arange(400) % 3, None, "include '1', '2' and '3'"),
        (np.r_[0.5, Y[1:]], None, "include '0', '0.5' and '1'"),
        (coded(0.1, 0.9), None, "include '0.1' and '0.9'.*objective=cross_entropy"),
        (coded(2, 2), None, "cannot tell which label is the positive one: the data has '2'"),
        (Y, coded(1, 2), "the data has '0' and '1', but the validation data has '1' and '2'"),
    ],
)
def test_labels_that_are_not_two_classes_are_refused(labels, valid, message):
    with pytest.raises(InputError, match=message):
        oocgbm.train(BINARY, Dataset(X, labels), 1, None if valid is None else [Dataset(X, valid)])


def test_plinks_codes_for_missing_can_be_left_out(tmp_path):
    data, model = tmp_path / "d.csv", tmp_path / "model"
    data.write_text("y,x\n" + "1,0\n2,1\n0,0\n-9,1\n" * 20)
    words = ["train", data, "-o", model, "objective=binary", "min_data_in_leaf=1", "num_trees=30"]
    assert "'-9', '0' and '1'" in error_of(call(*words))
    succeeded(call(*words, "missing_values=-9", "missing_label=skip", "rows=label!=0"))
    np.testing.assert_allclose(Booster(model_file=model).predict([[0], [1]]), [0, 1], atol=0.03)


@pytest.mark.parametrize("metric", ["auc", "binary_error"])
def test_a_binary_metric_needs_both_signs_under_any_other_objective(metric):
    params = BINARY | {"objective": "regression", "metric": metric}
    with pytest.raises(InputError, match=f"metric={metric} takes the labels above 0 as positive, but all are"):
        oocgbm.train(params, Dataset(X, coded(1, 2)), 1)
    counts = Dataset(X, Y * (1 + np.arange(400) % 3))
    assert oocgbm.train(params, counts, 1, [counts]).best_score["training"][metric] < 1
    assert oocgbm.train(params, Dataset(X, np.exp(X[:, 0])), 1).num_trees() == 1


def test_early_stopping_refuses_a_metric_that_cannot_change():
    params = BINARY | {"metric": ["binary_logloss", "auc"], "early_stopping_round": 2}
    train_set, controls = Dataset(X, Y), Dataset(X[Y == 0], Y[Y == 0])
    with pytest.raises(InputError, match="validation data has only one class to validate on, so auc is always 1"):
        oocgbm.train(params, train_set, 5, [controls])
    assert oocgbm.train(params | {"first_metric_only": True}, train_set, 5, [controls]).best_iteration == 5
    del params["early_stopping_round"]
    with pytest.raises(InputError, match="auc is always 1"):
        oocgbm.train(params, train_set, 5, [controls], callbacks=[oocgbm.early_stopping(2)])
    first_only = oocgbm.early_stopping(2, first_metric_only=True)
    assert oocgbm.train(params, train_set, 5, [controls], callbacks=[first_only]).best_iteration == 5
