"""Small inputs on which users report that other trainers go wrong: awkward numbers, and stores used a second time."""

import lightgbm
import numpy as np
import pytest

import oocgbm
from command_line import contents, write_table
from training_samples import ONE_SPLIT, QUIET, mixed_table, trees_of


def column(values):
    return np.asarray(values)[:, None]


@pytest.fixture
def one_split(device_type):
    def train(x, y, copies, weights=None, **params):
        data = oocgbm.Dataset(column(np.repeat(x, copies)), np.repeat(y, copies), weight=weights)
        return oocgbm.train(ONE_SPLIT | {"device_type": device_type} | params, data, 1)

    return train


def test_one_very_heavy_row(one_split):
    booster = one_split([0, 1], [0, 10], 100, weights=[1e7] + [1] * 199, min_data_in_leaf=0)
    assert booster.predict(column([0, 1])) == pytest.approx([0, 10], abs=1e-6)


def test_rows_without_weight_count_for_nothing(one_split):
    booster = one_split([0, 1, 2], [0, 10, 99], 20, weights=np.repeat([1, 1, 0], 20))
    assert booster.predict(column([0, 1, 2])) == pytest.approx([0, 10, 10], abs=1e-6)


@pytest.mark.parametrize(("low", "step"), [(1e9, 1), (0, 1e-12), (0, 1e12)])
def test_labels_of_any_offset_and_scale(one_split, low, step):
    predictions = one_split([0, 1], [low, low + step], 100).predict(column([0, 1]))
    assert (predictions - low) / step == pytest.approx([0, 1], abs=1e-6)


def test_one_outlier_does_not_flatten_the_other_rows(device_type):
    random = np.random.default_rng(0)
    X = random.normal(size=(20_000, 6))
    y = X[:, 0] + np.sin(2 * X[:, 1]) + X[:, 2] * X[:, 3] + 0.1 * random.normal(size=len(X))
    X[:, -1] = 0
    X[0, -1], y[0] = 1, 1e7
    params = ONE_SPLIT | {"boost_from_average": False, "num_leaves": 31, "learning_rate": 0.1}
    ours = oocgbm.train(params | {"device_type": device_type}, oocgbm.Dataset(X, y), 30)
    theirs = lightgbm.train(params | {"num_threads": 1}, lightgbm.Dataset(X, y), 30)
    our_error, their_error = (np.sqrt(np.mean((model.predict(X) - y)[1:] ** 2)) for model in (ours, theirs))
    assert their_error < 0.7 * y[1:].std()
    assert our_error == pytest.approx(their_error, rel=0.02)


def test_integers_that_float32_cannot_tell_apart(one_split):
    x = np.array([16_777_216, 16_777_217], np.int64)
    assert one_split(x, [0, 1], 100).predict(column(x)) == pytest.approx([0, 1], abs=1e-6)


@pytest.mark.parametrize("copies", [1, 20])
def test_missing_values_part_from_infinity(one_split, copies):
    x, y = [-2, 0, 5, np.inf, np.nan], [0, 0, 0, 0, 8]
    ours = one_split(x, y, copies)
    for booster in (ours, lightgbm.Booster(model_str=ours.model_to_string())):
        assert booster.predict(column(x)) == pytest.approx(y, abs=1e-6)


@pytest.mark.parametrize("from_file", [False, True])
@pytest.mark.parametrize(
    ("labels", "weights", "params", "cause"),
    [
        ([4, 4, 4, np.nan], [1, 1, 1, 1], {}, "label"),
        ([4, 4, 4, 4], [1, 1, 1, -1], {}, "weight"),
        ([0, 1, 2, 7], [1, 1, 1, 1], {"objective": "multiclass", "num_class": 3}, "label.* 7.*num_class=3"),
    ],
)
def test_a_bad_label_or_weight_names_its_row(labels, weights, params, cause, from_file, device_type, tmp_path):
    params = ONE_SPLIT | params | {"device_type": device_type}
    data = {"data": column(range(4)), "label": labels, "weight": weights}
    if from_file:
        np.savetxt(tmp_path / "rows.csv", np.column_stack([labels, weights, range(4)]), "%g", ",")
        data = {"data": tmp_path / "rows.csv", "params": {"weight_column": 0}}
    with pytest.raises(oocgbm.InputError, match=cause) as refusal:
        oocgbm.train(params, oocgbm.Dataset(**data), 1)
    refusal.match(r"row 3 \(counting from 0\)|line 4\b")


@pytest.fixture
def params(device_type):
    return QUIET | {"device_type": device_type, "num_leaves": 7}


def test_a_store_remembers_its_max_bin(params, tmp_path):
    X, y = mixed_table(1000, 8, seed=0)
    oocgbm.build_store((X, y), tmp_path / "store", QUIET | {"max_bin": 15})
    expected = oocgbm.train(params | {"max_bin": 15}, oocgbm.Dataset(X, y), 3)
    assert oocgbm.train(params, oocgbm.Dataset(tmp_path / "store"), 3).model_to_string() == expected.model_to_string()
    with pytest.raises(oocgbm.ParameterError, match=r"max_bin=255.*max_bin=15"):
        oocgbm.train(params | {"max_bin": 255}, oocgbm.Dataset(tmp_path / "store"), 3)


def test_new_labels_on_a_store_give_the_model_of_a_fresh_one(params, tmp_path):
    X, y = mixed_table(1000, 8, seed=0)
    labels, weights = np.sin(5 * y), np.random.default_rng(1).uniform(0.5, 2, len(y))
    oocgbm.build_store((X, y), tmp_path / "old", QUIET)
    oocgbm.build_store((X, labels, weights), tmp_path / "fresh", QUIET)
    expected = trees_of(oocgbm.train(params, oocgbm.Dataset(tmp_path / "fresh"), 3))
    files = contents(tmp_path)
    params |= {"scratch_dir": str(tmp_path)}

    relabelled = oocgbm.Dataset(tmp_path / "old", labels, weight=weights)
    assert trees_of(oocgbm.train(params, relabelled, 3)) == expected
    used = oocgbm.Dataset(tmp_path / "old")
    assert trees_of(oocgbm.train(params, used, 3)) != expected
    assert trees_of(oocgbm.train(params, used.set_label(labels).set_weight(weights), 3)) == expected
    assert contents(tmp_path) == files


def test_a_validation_store_needs_the_training_edges(params, tmp_path):
    X, y = mixed_table(1500, 8, seed=0)
    oocgbm.build_store((X[:1000], y[:1000]), tmp_path / "train", QUIET)
    oocgbm.build_store((X[1000:], y[1000:]), tmp_path / "own", QUIET)
    oocgbm.build_store((X[1000:], y[1000:]), tmp_path / "shared", QUIET | {"reference": str(tmp_path / "train")})
    train, own, shared = (oocgbm.Dataset(tmp_path / name) for name in ("train", "own", "shared"))
    with pytest.raises(oocgbm.InputError, match=r"own .*reference=.*train"):
        oocgbm.train(params, train, 3, [own])
    booster = oocgbm.train(params, train, 3, [shared])
    assert booster.best_score["valid_0"]["l2"] == pytest.approx(np.mean((booster.predict(X) - y)[1000:] ** 2))


def test_a_store_and_its_file_predict_the_same_in_row_order(params, tmp_path):
    X, _ = write_table(tmp_path / "rows.csv", rows=3000, classes=3)
    oocgbm.build_store(tmp_path / "rows.csv", tmp_path / "store", QUIET | {"label": "y", "chunk_rows": 256})
    booster = oocgbm.train(params | {"objective": "multiclass", "num_class": 3}, oocgbm.Dataset(tmp_path / "store"), 5)
    expected = booster.predict(X)
    assert len(np.unique(expected)) > 100
    for data in ("store", "rows.csv"):
        np.testing.assert_array_equal(booster.predict(tmp_path / data), expected)
