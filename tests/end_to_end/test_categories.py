"""Categorical splits, against LightGBM's on the same codes."""

import lightgbm
import numpy as np
import pytest

import oocgbm
from training_samples import QUIET, least_budgets, objective_for, same_trees_unless_tied, trees_of


def categorical_table(counts, rows, seed, classes=1):
    """A column for each count of categories, some of them rare or missing, and then one of numbers."""
    random = np.random.default_rng(seed)
    codes = (random.random((rows, len(counts))) ** random.choice([1, 2], len(counts)) * counts).astype(int)
    effects = [random.normal(size=count)[column] for count, column in zip(counts, codes.T, strict=True)]
    X = np.column_stack([codes, random.integers(0, 9, rows)]).astype(float)
    y = np.sum(effects, axis=0) + X[:, -1] / 4 + random.normal(size=rows)
    X[(random.random(X.shape) < 0.05) & (random.random(X.shape[1]) < 0.5)] = np.nan
    y = y if classes == 1 else np.argsort(np.argsort(y)) * classes // rows
    return X, y.astype(np.float32)


def test_the_first_trees_are_lightgbms_or_differ_by_a_near_tie():
    equal, tables = 0, 32
    for seed in range(tables):
        random = np.random.default_rng(seed)

        def pick(*options, random=random):
            return options[random.integers(len(options))]

        counts, classes = random.choice([2, 3, 4, 9, 40, 300], pick(1, 3, 6)), pick(1, 1, 2, 3)
        X, y = categorical_table(counts, pick(1500, 5000), seed, classes)
        weights = random.uniform(0.5, 2, len(y)).astype(np.float32)
        params = QUIET | objective_for(classes) | {
            "num_leaves": pick(2, 7, 15),
            "min_data_in_leaf": pick(5, 20, 150),
            "lambda_l1": pick(0, 0.5),
            "lambda_l2": pick(0, 3),
            "path_smooth": pick(0, 0, 4),
            "max_delta_step": pick(0, 0, 0, 2.5),
            "cat_l2": pick(10, 0.5),
            "cat_smooth": pick(10, 1.5),
            "max_cat_threshold": pick(32, 3, 100),
            "max_cat_to_onehot": pick(4, 1, 12),
            "min_data_per_group": pick(100, 10),
        }  # fmt: skip
        data = {"weight": weights, "categorical_feature": list(range(len(counts)))}
        ours = oocgbm.train(params | {"device_type": "cpu"}, oocgbm.Dataset(X, y, **data), 1)
        theirs = lightgbm.train(params | {"enable_bundle": False, "num_threads": 1}, lightgbm.Dataset(X, y, **data), 1)
        equal += same_trees_unless_tied(ours, theirs, X, seed)
    # Taking half of the categories from either end is often one partition, and rounding says which side is left.
    assert equal >= 0.75 * tables


@pytest.mark.parametrize(
    ("paging_device", "max_bin"),
    [("cpu", 1023), ("simulated", 255), *(pytest.param("cuda", size, marks=pytest.mark.gpu) for size in (255, 1023))],
    indirect=["paging_device"],
)
def test_thousands_of_categories_train_alike_everywhere(paging_device, max_bin):
    counts, random = [256, 257, 5000, 16_855], np.random.default_rng(0)
    X = np.column_stack([*(random.permutation(70_000) % count for count in counts), random.normal(size=70_000)])
    y = sum(random.normal(size=count)[X[:, column].astype(int)] for column, count in enumerate(counts)) + X[:, -1] / 9
    params = QUIET | {"max_bin": max_bin, "num_leaves": 6, "cat_smooth": 1, "cat_l2": 0, "min_data_per_group": 5}
    params |= {"max_cat_threshold": 200, "feature_fraction": 0.2}
    data = oocgbm.Dataset(X, y, categorical_feature=[0, 1, 2, 3], params={"chunk_rows": 20_000})
    expected = oocgbm.train(params | {"device_type": "cpu", "num_threads": 1}, data, 10)
    assert (data._store.features.num_bins[:4] > 0.98 * np.array(counts)).all()
    assert expected.feature_importance()[:4].all()
    params["device_type"] = paging_device
    assert trees_of(oocgbm.train(params, data, 10)) == trees_of(expected)
    assert trees_of(oocgbm.train(params | least_budgets(params, data), data, 10)) == trees_of(expected)
    loaded = lightgbm.Booster(model_str=expected.model_to_string())
    np.testing.assert_allclose(loaded.predict(X), expected.predict(X), rtol=0, atol=1e-9)


@pytest.mark.parametrize("mode", [{"look_ahead": True}, {"working_set_features": 20}, {"working_set_rows": 0.5}])
def test_validation_scores_follow_the_model_in_every_way_of_growing(paging_device, mode):
    X, y = categorical_table([3, 30, 300, 9] * 15, 3000, seed=1)
    params = QUIET | {"num_leaves": 6, "working_set_refresh": 3, "min_data_per_group": 10}
    data = oocgbm.Dataset(X[:2500], y[:2500], categorical_feature=list(range(60)))
    booster = oocgbm.train(
        params | mode | {"device_type": paging_device}, data, 7, data.create_valid(X[2500:], y[2500:])
    )
    assert booster.best_score["valid_0"]["l2"] == pytest.approx(np.mean((booster.predict(X[2500:]) - y[2500:]) ** 2))
    plain = {} if "look_ahead" in mode else mode
    assert trees_of(booster) == trees_of(oocgbm.train(params | plain | {"device_type": "cpu"}, data, 7))
