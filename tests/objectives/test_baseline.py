"""Initial scores and class weights, against figures worked by hand."""

import math

import numpy as np
import pytest

from oocgbm import InputError
from oocgbm.objectives.baseline import find_baseline
from oocgbm.objectives.objective import Objective
from oocgbm.params import Params
from oocgbm.selection import RowRange
from oocgbm.training_data.targets import Targets


def baseline_of(params, labels, weights=None):
    def reader(values):
        return values and (lambda start, stop: np.array(values[start:stop], float))

    targets = Targets("the data", np.array([0, len(labels)]), reader(labels), reader(weights))
    return find_baseline(Objective.from_params(Params.parse(params)), targets, RowRange(0, len(labels)), threads=1)


@pytest.mark.parametrize(
    ("params", "labels", "weights", "scores"),
    [
        ({}, [1, 2, 6], None, [3]),
        ({}, [1, 2, 6], [2, 2, 0], [1.5]),
        ({"objective": "l1"}, [1, 2, 6], None, [2]),
        ({"objective": "poisson"}, [1, 2, 6], None, [math.log(3)]),
        ({"objective": "binary", "sigmoid": 2}, [1, 0, 1, 1], None, [math.log(3) / 2]),
        ({"objective": "multiclass", "num_class": 2}, [0, 1], [1, 3], [math.log(0.25), math.log(0.75)]),
        ({"objective": "lambdarank"}, [1, 2], None, [0]),
    ],
)
def test_initial_scores(params, labels, weights, scores):
    assert baseline_of(params, labels, weights).averages == pytest.approx(scores, rel=1e-15)


def test_is_unbalance_weighs_the_rarer_class_up():
    baseline = baseline_of({"objective": "binary", "is_unbalance": True}, [0, 0, 0, 1])
    assert baseline.class_weights.tolist() == [[1, 3]]


@pytest.mark.parametrize(("weights", "message"), [(None, "every label is 0"), ([0, 0], "every weight is 0")])
def test_labels_with_nothing_to_learn_from_are_refused(weights, message):
    with pytest.raises(InputError, match=message):
        baseline_of({"objective": "tweedie"}, [0, 0], weights)
