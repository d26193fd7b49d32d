"""Which objectives, labels and parameters each metric takes."""

import lightgbm
import numpy as np
import pytest

import oocgbm
from metric_samples import OF_CLASSES, lightgbm_results, settings_of
from oocgbm.errors import InputError, ParameterError
from oocgbm.selection import RowRange
from oocgbm.training_data.targets import Targets


@pytest.mark.parametrize(
    ("metric", "label"),
    [
        ("multi_logloss", 7),
        ("multi_error", -1),
        ("auc_mu", 1.5),
        ("gamma", 0),
        ("gamma_deviance", -2),
        ("cross_entropy", 1.5),
        ("kullback_leibler", -0.5),
    ],
)
def test_a_bad_label_is_named(metric, label):
    classes, labels = 4 if metric in OF_CLASSES["metric"] else 1, np.array([1.0, 1.0, label])
    settings = settings_of({"objective": "custom", "num_class": classes, "metric": metric})
    message = rf"the label of row 2 \(counting from 0\) is {label}; metric={metric} needs"
    targets = Targets("valid", np.array([0, 1, 3]), lambda start, stop: labels[start:stop], None)
    settings.check_labels(targets, RowRange(0, 2))
    with pytest.raises(InputError, match=f"valid: {message}"):
        settings.check_labels(targets, RowRange(2, 3))


def test_every_set_is_checked_before_its_first_metric():
    """The metrics rely on this, and check neither labels nor weights."""
    X, good, bad = np.arange(6.0)[:, None], np.ones(6), np.array([1, 1, 1, 1, -1.0, 1])
    params, message = {"metric": "gamma", "verbosity": -1}, r"row 4 .* is -1; metric=gamma needs"
    with pytest.raises(InputError, match=message):
        oocgbm.train(params, oocgbm.Dataset(X, good), 1, valid_sets=[oocgbm.Dataset(X, bad)])
    with pytest.raises(InputError, match=message):
        oocgbm.cv(params, oocgbm.Dataset(X, bad), 1, folds=[([0, 1], [2, 4]), ([2, 3], [0, 1])])
    booster, valid = oocgbm.Booster(params, oocgbm.Dataset(X, good)), oocgbm.Dataset(X, good)
    booster.eval(valid, "valid")
    with pytest.raises(InputError, match=r"row 4 .* the weight is -1"):
        valid.set_weight(bad)
    with pytest.raises(InputError, match=message):
        booster.eval(valid.set_label(bad), "valid")


def test_a_ranking_metric_of_the_training_data_needs_its_queries():
    data = oocgbm.Dataset(np.arange(6.0)[:, None], np.ones(6))
    with pytest.raises(InputError, match="metric=map needs queries, and the data has none"):
        oocgbm.train({"metric": "map", "verbosity": -1}, data, 1, valid_sets=[data])


def test_ndcg_needs_relevances_under_any_objective():
    targets = Targets("valid", np.array([0, 1]), lambda start, stop: np.array([1.5]), None)
    settings_of({"metric": "map"}).check_labels(targets, RowRange(0, 1))
    with pytest.raises(InputError, match=r"is 1\.5; a relevance must be a whole number"):
        settings_of({"metric": "ndcg"}).check_labels(targets, RowRange(0, 1))


@pytest.mark.parametrize("metric", ["l2", "auc", "average_precision", "ndcg", "multi_error", "auc_mu"])
@pytest.mark.parametrize(
    ("objective", "classes"), [("binary", 1), ("custom", 1), ("custom", 2), ("multiclass", 2), ("multiclassova", 2)]
)
def test_a_metric_suits_the_objectives_that_it_does_in_lightgbm(objective, classes, metric):
    params = {"objective": objective, "num_class": classes, "metric": metric}
    try:
        lightgbm_results(params, np.zeros((classes, 2)), [0, 1])
    except lightgbm.basic.LightGBMError:
        with pytest.raises(ParameterError, match=f"metric={metric} needs"):
            settings_of(params).check_objective()
    else:
        settings_of(params).check_objective()


@pytest.mark.parametrize(
    ("costs", "message"), [([0, 1, 1], "has 3 numbers, and num_class=2 needs 4"), ([0, 1, 0, 0], "row 1, column 0")]
)
def test_auc_mu_weights_are_checked(costs, message):
    with pytest.raises(ParameterError, match=message):
        settings_of({"objective": "multiclass", "num_class": 2, "auc_mu_weights": costs})
