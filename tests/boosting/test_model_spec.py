"""Models that differ in labels, weights, rows, objective and tree settings share scans, and equal their solo runs."""

import numpy as np
import pytest

import oocgbm
from oocgbm.params import Params
from oocgbm.runs.setup import make_spec
from option_samples import table_for
from tiny_engine import started_trainer

ROUNDS = [3, 4, 2, 5]
MODELS = [
    {"num_leaves": 5, "lambda_l2": 30, "learning_rate": 0.3},
    {"objective": "multiclass", "num_class": 3, "num_leaves": 9, "bagging_freq": 1, "bagging_fraction": 0.6},
    {"objective": "binary", "max_depth": 2, "data_sample_strategy": "goss", "learning_rate": 0.5},
    {"objective": "l1", "boosting": "rf", "feature_fraction": 0.5, "extra_trees": True, "num_leaves": 7},
]


def grow(spec, params, lasting):
    """Returns each round's trees, and the number of scans. Model i stops after `lasting[i]` rounds."""
    with started_trainer(spec, params) as trainer:
        rounds = []
        for index in range(max(lasting)):
            settings = [
                model.settings if index < own else None for model, own in zip(spec.models, lasting, strict=True)
            ]
            rounds.append(trainer.boost(settings).trees)
        trainer.verify()
    return rounds, trainer.report()["passes"]


@pytest.mark.parametrize("look_ahead", [False, True])
def test_unlike_models_grow_side_by_side_as_they_do_alone(device_type, look_ahead):
    common = {"verbosity": -1, "device_type": device_type, "look_ahead": look_ahead}
    whole = oocgbm.Dataset(table_for({}, 3000)[0], np.zeros(3000)).construct()
    solo_specs = []
    for index, own in enumerate(MODELS):
        _, labels, weights = table_for(own, 3000)
        rows = np.arange(100 * index, 3000)
        data = whole.subset(rows).set_label(labels[rows]).set_weight(weights[rows] if index % 2 else None)
        solo_specs.append(make_spec(Params.parse(common | own), [data]))
    joined = solo_specs[0].with_models([spec.models[0] for spec in solo_specs])

    together, shared_scans = grow(joined, Params.parse(common), ROUNDS)

    solo_scans = 0
    for spec, model, rounds in zip(solo_specs, joined.models, ROUNDS, strict=True):
        alone, scans = grow(spec, Params.parse(common), [rounds])
        assert not any(trees[index] for trees in together[rounds:] for index in model.trees)
        solo_scans += scans
        for trees, expected in zip(together[:rounds], alone, strict=True):
            assert all(tree.num_leaves > 2 for tree in expected)
            np.testing.assert_equal([vars(trees[index]) for index in model.trees], list(map(vars, expected)))
    assert shared_scans < solo_scans / 2
