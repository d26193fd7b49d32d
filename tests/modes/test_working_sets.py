"""Working sets of features and rows change the model, but in the same way on every device and budget."""

import lightgbm
import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import oocgbm
from training_samples import QUIET, least_budgets, mixed_table, objective_for, sparse_signal, trees_of

MODES = {
    "features": {"working_set_features": 60},
    "rows": {"working_set_rows": 0.3},
    "both": {"working_set_features": 0.2, "working_set_rows": 2500},
}


def recorded(booster):
    return {
        name: value
        for name, value in oocgbm.Booster(model_str=booster.model_to_string()).params.items()
        if "working" in name
    }


@pytest.fixture(scope="module", params=[1, 3])
def weighted_table(request):
    X, y = mixed_table(9000, 400, 3, request.param)
    weights = np.random.default_rng(4).uniform(0.5, 2, len(y))
    return X, y, weights, request.param


@pytest.fixture(scope="module", params=MODES)
def job(request, weighted_table):
    """The parameters, and their model on one thread with all the bins in memory."""
    X, y, weights, classes = weighted_table
    params = QUIET | objective_for(classes) | MODES[request.param]
    params |= {"num_leaves": 8, "max_bin": 300, "working_set_refresh": 3}
    params |= {"bagging_fraction": 0.8, "bagging_freq": 1, "feature_fraction": 0.9}
    data = oocgbm.Dataset(X, y, weight=weights)
    return params, oocgbm.train(params | {"device_type": "cpu", "num_threads": 1}, data, 8)


def test_the_model_is_the_same_in_every_tier_and_its_scores_are_its_predictions(paging_device, weighted_table, job):
    (X, y, weights, classes), (params, expected) = weighted_table, job
    data = oocgbm.Dataset(X, y, weight=weights, params={"max_bin": 300, "chunk_rows": 1000, "chunk_features": 40})
    valid = data.create_valid(X[:2000], y[:2000], weights[:2000])
    params = params | {"device_type": paging_device}
    least = least_budgets(params, data, [valid])
    only_on_the_gpu = [{"gpu_memory": least["gpu_memory"]}] if paging_device == "cuda" else []
    for budgets in ({}, least, *only_on_the_gpu):
        booster = oocgbm.train(params | budgets, data, 8, [data, valid] if budgets else [valid])
        assert trees_of(booster) == trees_of(expected)
        predictions = expected.predict(X)
        losses = (predictions - y) ** 2 if classes == 1 else -np.log(predictions[np.arange(len(y)), y.astype(int)])
        for name, scores in booster.best_score.items():
            rows = slice(None if name == "training" else 2000)
            assert list(scores.values()) == [pytest.approx(np.average(losses[rows], weights=weights[rows]), rel=1e-12)]


def test_sizes_are_recorded_as_counts_and_auto_can_be_repeated_from_them():
    X, y = sparse_signal(6000, 3000, seed=5)
    data = oocgbm.Dataset(X, y, params={"max_bin": 15, "chunk_rows": 1024})
    params = QUIET | {"objective": "binary", "num_leaves": 7, "device_type": "cpu"}
    fraction = oocgbm.train(params | {"working_set_features": 0.02, "working_set_rows": 0.5}, data, 2)
    assert recorded(fraction) == {"working_set_features": 60, "working_set_rows": 3000, "working_set_refresh": "auto"}
    assert lightgbm.Booster(model_str=fraction.model_to_string()).predict(X) == pytest.approx(
        fraction.predict(X), abs=1e-9
    )
    assert recorded(oocgbm.train(params, data, 1)) == {}

    for name, total in (("working_set_features", 3000), ("working_set_rows", 6000)):
        automatic = oocgbm.train(params | {name: "auto", "host_memory": "4MB"}, data, 6)
        assert total / 10 < recorded(automatic)[name] < total / 3
        assert trees_of(oocgbm.train(params | {name: recorded(automatic)[name]}, data, 6)) == trees_of(automatic)


def test_a_working_set_of_everything_is_exact_training():
    data, params = oocgbm.Dataset(*mixed_table(2000, 30, 6)), QUIET | {"num_leaves": 9}
    whole = oocgbm.train(params | {"working_set_features": 30, "working_set_rows": 5000}, data, 5)
    assert trees_of(whole) == trees_of(oocgbm.train(params, data, 5))


def test_between_refreshes_trees_keep_to_the_working_set():
    X, y = mixed_table(3000, 300, 7)
    params = QUIET | {"working_set_features": 10, "working_set_refresh": 12}
    booster = oocgbm.train(params, oocgbm.Dataset(X, y), 24)
    nodes = lightgbm.Booster(model_str=booster.model_to_string()).trees_to_dataframe().dropna(subset="split_feature")
    used = [set(nodes.split_feature[nodes.tree_index.between(first, last)]) for first, last in ((4, 11), (12, 23))]
    assert [len(features) for features in used] == [10, 10]
    assert used[0] != used[1]


def test_a_feature_that_matters_only_through_an_interaction_enters_the_working_set(device_type):
    random = np.random.default_rng(8)
    X = random.choice([-1.0, 1.0], (8000, 1500))
    # Each row has a twin with the hidden feature flipped, so that at the root its gain is exactly the least there is.
    X[4000:] = X[:4000]
    X[4000:, 1234] *= -1
    y = X[:, 7] + 0.5 * X[:, 7] * X[:, 1234]
    params = QUIET | {"working_set_features": 5, "num_leaves": 4, "learning_rate": 0.3, "device_type": device_type}
    booster = oocgbm.train(params, oocgbm.Dataset(X, y), 20)
    assert booster.feature_importance(iteration=1)[1234] == 0
    assert booster.feature_importance(iteration=2)[1234] > 0
    assert np.abs(booster.predict(X) - y).max() < 0.01


@pytest.fixture(scope="module")
def sparse_job():
    """The parameters and the data, a model's AUC on as many other rows, and that of exact training."""
    X, y = sparse_signal(32_000, 2_000, seed=9)
    data = oocgbm.Dataset(X[:16_000], y[:16_000], params={"max_bin": 15, "chunk_rows": 4096})
    params = QUIET | {"objective": "binary", "num_leaves": 8, "device_type": "cpu"}

    def auc_of(booster):
        return roc_auc_score(y[16_000:], booster.predict(X[16_000:]))

    return params, data, auc_of, auc_of(oocgbm.train(params, data, 60))


def test_a_working_set_of_features_reads_little_and_loses_little(paging_device, sparse_job):
    params, data, auc_of, exact_auc = sparse_job
    budget = {"device_type": paging_device, "gpu_memory" if paging_device == "cuda" else "host_memory": "4MB"}
    booster = oocgbm.train(params | budget | {"working_set_features": 0.05}, data, 60)
    assert booster.report["bytes_scanned"] / booster.report["store_bytes"] / 60 <= 0.15
    assert auc_of(booster) > exact_auc - 0.002


def test_sampled_rows_favour_large_gradients_and_their_weights_keep_the_sums_unbiased(device_type):
    random = np.random.default_rng(10)
    X = random.integers(0, 2, (200_000, 1)).astype(float)
    y = (random.random(200_000) < 0.005 + 0.01 * X[:, 0]).astype(float)
    params = QUIET | {"working_set_rows": 20_000, "num_leaves": 2, "learning_rate": 1, "device_type": device_type}
    booster = oocgbm.train(params, oocgbm.Dataset(X, y), 1)
    root = lightgbm.Booster(model_str=booster.model_to_string()).dump_model()["tree_info"][0]["tree_structure"]
    assert root["internal_weight"] == pytest.approx(200_000, rel=0.03)
    # Every positive row is certain to be drawn, and the 10,900 chances of the others are not capped.
    assert root["internal_count"] == pytest.approx(y.sum() + 10_900, rel=0.04)
    # A uniform sample of this size would be off by about 14% and 8%.
    assert booster.predict([[0.0], [1.0]]) == pytest.approx([y[X[:, 0] == x].mean() for x in (0, 1)], rel=0.04)


def test_the_tables_of_many_large_trees_keep_to_the_budget(paging_device):
    data = oocgbm.Dataset(*mixed_table(1500, 600, 11, 4), params={"max_bin": 31})
    params = QUIET | objective_for(4) | {"num_leaves": 63, "min_data_in_leaf": 2, "device_type": paging_device}
    params |= {"working_set_rows": 0.5, "working_set_refresh": 3}
    budgets = {name: least + 10**6 for name, least in least_budgets(params, data).items()}
    report = oocgbm.train(params | budgets, data, 4).report
    assert report["rounds"] == 4
    assert report["peak_gpu_bytes"] <= budgets.get("gpu_memory", 0)
