"""Each objective's line in a model file, and the labels that it refuses."""

import numpy as np
import pytest

from oocgbm import InputError
from oocgbm.objectives.objective import Objective
from oocgbm.params import Params
from oocgbm.selection import RowList, RowRange
from oocgbm.training_data.targets import Targets


@pytest.mark.parametrize(
    ("params", "text"),
    [
        ({"objective": "huber", "alpha": 2}, "huber"),
        ({"objective": "binary", "sigmoid": 0.5}, "binary sigmoid:0.5"),
        ({"objective": "ova", "num_class": 3}, "multiclassova num_class:3 sigmoid:1"),
        ({"objective": "custom", "num_class": 3}, ""),
    ],
)
def test_the_line_in_a_model_file(params, text):
    assert Objective.from_params(Params.parse(params)).text == text


@pytest.mark.parametrize(
    ("params", "label", "ending"),
    [
        ({"objective": "gamma"}, -1, "with objective=gamma it must not be negative$"),
        ({"objective": "cross_entropy"}, 1.5, "from 0 to 1$"),
        ({"objective": "multiclass", "num_class": 3}, 0.5, "from 0 to 2$"),
        ({"objective": "multiclass", "num_class": 3}, 3, "count from 1, give num_class=4$"),
        ({"objective": "lambdarank"}, -1, "0 to 30$"),
        ({"objective": "lambdarank"}, 1.5, "0 to 30$"),
        ({"objective": "lambdarank"}, 31, "label_gain"),
        ({"objective": "lambdarank", "label_gain": [0, 1, 2]}, 3, "0 to 2; for"),
    ],
)
def test_a_label_is_refused_by_its_row_unless_that_is_not_selected(params, label, ending):
    objective, labels = Objective.from_params(Params.parse(params)), np.array([0, 1, label, 1.0])
    targets = Targets("the data", np.array([0, 4]), lambda start, stop: labels[start:stop], None)
    with pytest.raises(InputError, match=f"the data: the label of row 2 .* is {label};.*{ending}"):
        objective.check_labels(targets, RowRange(0, 4))
    objective.check_labels(targets, RowList(np.array([0, 1, 3])))
