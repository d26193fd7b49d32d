"""On integer features the bins agree with LightGBM's, and so must the trees."""

import lightgbm
import numpy as np
import pytest

import oocgbm
from training_samples import QUIET, objective_for, same_trees_unless_tied

TABLES = 80


def random_job(seed):
    random = np.random.default_rng(seed)

    def pick(*options):
        return options[random.integers(len(options))]

    rows, features, classes = pick(200, 1000, 4000), pick(1, 4, 15, 60), pick(1, 1, 2, 2, 3)
    levels = random.choice([2, 3, 7, 30, 200], features)
    X = (random.integers(0, levels, (rows, features)) - random.integers(0, 2, features) * (levels // 2)).astype(float)
    y = np.sin(3 * X / levels) @ random.normal(size=features) + random.normal(size=rows)
    missing = (random.random((rows, features)) < 0.15) & (random.random(features) < pick(0, 0.5, 1))
    X[missing] = np.nan
    y += missing @ random.normal(size=features)
    if classes > 1:
        y = np.searchsorted(np.quantile(y, np.sort(random.uniform(0.2, 0.8, classes - 1))), y)
    weights = pick(None, random.uniform(0.2, 3, rows).astype(np.float32))
    params = QUIET | objective_for(classes) | {
        "num_leaves": pick(2, 7, 15, 31),
        "max_depth": pick(-1, -1, 3, 5),
        "min_data_in_leaf": pick(5, 20, 50),
        "min_sum_hessian_in_leaf": pick(1e-3, 1e-3, 3.3),
        "lambda_l1": pick(0, 0, 0.5),
        "lambda_l2": pick(0, 1, 10),
        "min_gain_to_split": pick(0, 0, 0.5),
        "max_delta_step": pick(0, 0, 0, 2.5),
        "path_smooth": pick(0, 0, 0, 4),
        "boost_from_average": pick(True, True, False),
        "use_missing": pick(True, True, True, False),
    }  # fmt: skip
    return X, y.astype(np.float32), weights, params


def both_models(X, y, weights, params, rounds, device_type="cpu"):
    ours = oocgbm.train(params | {"device_type": device_type}, oocgbm.Dataset(X, y, weight=weights), rounds)
    params = params | {"enable_bundle": False, "num_threads": 1}
    theirs = lightgbm.train(params, lightgbm.Dataset(X, y, weight=weights), rounds)
    return ours, theirs


def test_the_first_trees_are_lightgbms_or_differ_by_a_near_tie():
    equal = 0
    for seed in range(TABLES):
        X, y, weights, params = random_job(seed)
        ours, theirs = both_models(X, y, weights, params, 1)
        equal += same_trees_unless_tied(ours, theirs, X, seed)
    assert equal >= 0.95 * TABLES


@pytest.mark.parametrize(("classes", "feature_fraction"), [(1, 1), (2, 1), (3, 1), (1, 0.8), (2, 0.3), (3, 0.6)])
def test_later_rounds_and_every_field_of_the_model_follow_lightgbm(classes, feature_fraction, device_type):
    random = np.random.default_rng(classes)
    X = random.integers(-5, 9, (5000, 8)).astype(float)
    y = (X[:, 0] * X[:, 1] / 10 + X[:, 2] / 3 + random.normal(size=5000)).astype(np.float32)
    y = y if classes == 1 else np.searchsorted([0.5, 2][: classes - 1], y)
    params = QUIET | objective_for(classes) | {"num_leaves": 8, "min_data_in_leaf": 100, "lambda_l2": 1}
    params |= {"feature_fraction": feature_fraction, "seed": classes}
    ours, theirs = both_models(X, y, None, params, 10, device_type)
    our_nodes = lightgbm.Booster(model_str=ours.model_to_string()).trees_to_dataframe()
    for name, expected in theirs.trees_to_dataframe().items():
        if expected.dtype == float:
            np.testing.assert_allclose(our_nodes[name], expected, rtol=2e-5, atol=1e-6, err_msg=name)
        else:
            assert our_nodes[name].equals(expected), name
