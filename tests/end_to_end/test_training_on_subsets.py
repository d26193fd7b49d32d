"""Training, validating and predicting on part of a store."""

import numpy as np
import pytest

import oocgbm
from oocgbm import ParameterError, StoreError
from training_samples import QUIET, least_budgets, mixed_table, objective_for, trees_of

BLOCK_ROWS = 256


def build(folder, X, y, *weights):
    oocgbm.build_store((X, y, *weights), folder / "store", QUIET | {"chunk_rows": BLOCK_ROWS, "chunk_features": 40})
    return folder / "store"


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("classes", [1, 2, 3])
def test_a_subset_trains_as_a_store_of_its_rows_does(classes, paged, device_type, tmp_path):
    X, y = mixed_table(2000, 90, 1, classes)
    random = np.random.default_rng(classes)
    weights = random.uniform(0.5, 2, len(y))
    train = np.flatnonzero((random.random(len(y)) < 0.6) & (np.arange(len(y)) // 600 != 1))
    test = np.setdiff1d(np.arange(900, 1700), train)
    # Rows that are left out may hold anything.
    unused = np.setdiff1d(np.arange(len(y)), np.r_[train, test])
    y[unused], weights[unused] = 1e12, 1e9
    data = oocgbm.Dataset(build(tmp_path, X, y, weights))
    params = QUIET | objective_for(classes) | {"num_leaves": 9, "feature_fraction": 0.8, "feature_pre_filter": False}
    params["device_type"] = device_type

    copies = [oocgbm.Dataset(X[rows], y[rows], data, weights[rows]) for rows in (train, test)]
    expected = oocgbm.train(params, copies[0], 4, copies)
    subsets = [data.subset(train), data.subset(test)]
    found = oocgbm.train(params | (least_budgets(params, subsets[0], subsets) if paged else {}), subsets[0], 4, subsets)
    assert trees_of(found) == trees_of(expected)
    assert found.report["metrics"] == expected.report["metrics"]
    np.testing.assert_array_equal(found.predict(subsets[1]), found.predict(X[test]))


@pytest.mark.parametrize(
    "mode", [{}, {"look_ahead": True}, {"working_set_features": 10}, {"working_set_rows": 200}], ids=str
)
@pytest.mark.parametrize("paged", [False, True])
def test_row_blocks_with_no_selected_row_are_not_read(mode, paged, device_type, tmp_path):
    X, y = mixed_table(8 * BLOCK_ROWS, 90, 2)
    path = build(tmp_path, X, y)
    train, test = np.r_[300:700, 1300:1500], range(1800, 1900)
    params = QUIET | mode | {"num_leaves": 5, "device_type": device_type}

    def run():
        data = oocgbm.Dataset(path)
        sets = data.subset(train), [data.subset(test)]
        booster = oocgbm.train(params | (least_budgets(params, *sets) if paged else {}), sets[0], 6, sets[1])
        predictions = booster.predict(sets[0]).tolist()
        return trees_of(booster), booster.report["metrics"], predictions, oocgbm.cv(params, sets[0], 2, nfold=2)

    expected = run()
    for block in (0, 3, 4, 6):
        tiles = list(path.glob(f"*/c/*/{block}"))
        assert tiles
        for tile in tiles:
            tile.unlink()
    assert run() == expected
    with pytest.raises(StoreError):
        oocgbm.train(params, oocgbm.Dataset(path), 1)


def test_rows_and_valid_rows_are_subsets_and_the_next_run_starts_warm(device_type, tmp_path):
    data = oocgbm.Dataset(build(tmp_path, *mixed_table(1000, 20, 3)))
    params = QUIET | {"learning_rate": 0.9, "early_stopping_round": 2, "device_type": device_type}
    expected = oocgbm.train(params, data.subset(range(800)), 50, [data.subset(range(800, 1000))], ["valid_rows"])
    cold, warm = (oocgbm.train(params | {"rows": ":800", "valid_rows": "800:"}, data, 50) for _ in range(2))
    for booster in (cold, warm):
        assert (trees_of(booster), booster.best_score) == (trees_of(expected), expected.best_score)
    assert warm.report["bytes_from_disk"] < cold.report["bytes_from_disk"] / 2
    other = oocgbm.train(QUIET | {"rows": "500:", "device_type": device_type}, data, 2)
    assert trees_of(other) == trees_of(oocgbm.train(QUIET, data.subset(range(500, 1000)), 2))
    assert len(cold.predict(data)) == 1000


def test_a_subset_trains_on_its_own_labels():
    X, y = mixed_table(600, 8, 4)
    data, rows = oocgbm.Dataset(X), np.arange(1, 600, 2)
    found = oocgbm.train(QUIET, data.subset(rows).set_label(y[rows]), 3)
    assert trees_of(found) == trees_of(oocgbm.train(QUIET, oocgbm.Dataset(X, y).subset(rows), 3))


def test_rows_is_refused_where_every_row_would_be_used(tmp_path):
    X, y = mixed_table(100, 3, 5)
    with pytest.raises(ParameterError, match="rows=0:5 does not apply to build_store"):
        oocgbm.build_store((X, y), tmp_path / "store", {"rows": "0:5"})
    with pytest.raises(ParameterError, match="valid_rows does not apply to predict"):
        oocgbm.train(QUIET, oocgbm.Dataset(X, y), 1).predict(X, valid_rows="0:5")
