"""A Dataset that is trained on more than once."""

import pickle

import lightgbm
import numpy as np
import pytest

import oocgbm
from oocgbm import Dataset, InputError
from small_csv import QUIET, X, Y, trees, write_table

CHOICES = [{"ignore_column": "a"}, {"weight": "a"}, {"init_score_column": "a"}, {"categorical_feature": "a"}]


@pytest.fixture
def table(tmp_path):
    return write_table(tmp_path)


@pytest.mark.parametrize("choice", CHOICES)
def test_the_choice_of_one_run_does_not_pass_to_the_next(table, choice):
    kept, freed = Dataset(table, free_raw_data=False), Dataset(table)
    plain = trees(Dataset(table))
    assert trees(kept, choice) == trees(freed, choice) == trees(freed, choice) != plain
    assert trees(kept) == plain
    for run in (trees, lambda data: oocgbm.cv(QUIET, data), lambda data: trees(data.subset(range(50)))):
        with pytest.raises(
            InputError, match=r"an earlier run binned this Dataset with \w+=name:a.*free_raw_data=False"
        ):
            run(freed)


def test_a_later_run_may_ignore_more_columns_but_not_others(table):
    trees(data := Dataset(table), {"ignore_column": "a"})
    assert trees(data, {"ignore_column": "name:b,a"}) == trees(Dataset(table), {"ignore_column": "a,b"})
    with pytest.raises(InputError, match="ignore_column=name:a"):
        trees(data, {"ignore_column": "b"})


def test_a_datasets_own_choice_holds_for_every_run(table):
    data = Dataset(table, params={"ignore_column": "a"})
    assert trees(data, {"ignore_column": "a"}) == trees(data) == trees(Dataset(table), {"ignore_column": "a"})


def test_bins_stay_as_the_first_run_made_them_as_in_lightgbm():
    counts = []
    for library in (oocgbm, lightgbm):
        data = library.Dataset(X, Y, free_raw_data=False)
        for settings in ({"max_bin": 4}, {}):
            library.train(QUIET | settings, data)
        counts.append(data.feature_num_bin(0))
    assert counts == [4, 4]


def test_a_pickled_subset_of_a_trained_dataset_leaves_the_tiles_behind_and_trains_alike():
    matrix = np.random.default_rng(0).normal(size=(200, 2))
    data, params = Dataset(matrix, matrix[:, 0]), {"device_type": "cpu", "verbosity": -1}
    for rows in (matrix[:, 1] > 0, np.arange(0, 200, 2)):
        subset = data.subset(rows)
        expected = oocgbm.train(params, subset, 2).model_to_string()
        pickled = pickle.dumps(subset)
        assert b"oocgbm.streaming" not in pickled
        assert oocgbm.train(params, pickle.loads(pickled), 2).model_to_string() == expected


def test_queries_of_over_two_billion_rows_do_not_wrap():
    data = oocgbm.Dataset("absent.zarr", group=[2**30] * 3)
    assert data.get_field("group").tolist() == [0, 2**30, 2**31, 3 * 2**30]


@pytest.mark.parametrize(
    ("values", "dtype"),
    [([0, 1], np.float32), ([0.5, 2**24], np.float32), ([1, 2**24 + 1], float), ([0.1, 1], float), ([1, 1e-50], float)],
)
def test_the_getters_give_float32_only_where_it_rounds_nothing(values, dtype):
    data = oocgbm.Dataset(np.eye(2), values, weight=values, params={"verbosity": -1}).construct()
    for found in (data.get_label(), data.weight, data.get_field("label"), data.subset([0, 1]).get_label()):
        assert (found.tolist(), found.dtype) == (values, dtype)
        found[:] = 7
    assert data.set_label(data.get_label()).get_label().tolist() == values


def test_a_users_metric_gets_the_digits_that_training_uses():
    X = np.random.default_rng(0).normal(size=(200, 2))
    seconds = 1.7e9 + 10 * X[:, 0]

    def own(labels, predictions):
        return "own", np.abs(labels - predictions).mean(), False

    model = oocgbm.LGBMRegressor(n_estimators=5, metric="l1", verbosity=-1)
    scores = model.fit(X, seconds, eval_X=X[:50], eval_y=seconds[:50], eval_metric=own).best_score_["valid_0"]
    assert scores["own"] == pytest.approx(scores["l1"])
