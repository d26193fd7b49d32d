"""A run trains on the rows that were meant, and never on those that it validates on."""

import json

import numpy as np
import pytest

import oocgbm
from command_line import call, succeeded
from oocgbm import Dataset, InputError

ONE_TREE = {"learning_rate": 1, "min_data_in_leaf": 1, "min_data_in_bin": 1, "num_iterations": 1, "verbosity": -1}
POINTS = np.array([[0.0], [1.0]])


@pytest.fixture
def ends(tmp_path):
    """The last 20 rows have other labels than the first 40."""
    (tmp_path / "d.csv").write_text("y,x\n" + "0,0\n4,1\n" * 20 + "100,1\n" * 20)
    return tmp_path / "d.csv"


def predictions(path, settings):
    return oocgbm.train(settings, Dataset(path)).predict(POINTS).round(5).tolist()


def test_valid_rows_are_left_out_of_training(ends, client):
    assert predictions(ends, ONE_TREE | {"valid_rows": "40:"}) == [0, 4]
    booster = oocgbm.train(ONE_TREE | {"valid_rows": "y==100"}, Dataset(ends), client=client)
    assert booster.predict(POINTS).round(5).tolist() == [0, 4]
    assert booster.best_score["valid_rows"]["l2"] == pytest.approx(96**2)


def test_validating_on_part_of_a_store_leaves_ignore_column_in_force():
    matrix = np.random.default_rng(0).normal(size=(60, 2))
    data, settings = Dataset(matrix, matrix[:, 0], params=ONE_TREE).construct(), ONE_TREE | {"ignore_column": "0"}
    for others, valid_sets in (({"valid_rows": "40:"}, []), ({}, [data.subset(range(9))])):
        assert oocgbm.train(settings | others, data, valid_sets=valid_sets).feature_importance()[0] == 0
        assert data._column_choice().ignored.tolist() == [0]


def test_valid_rows_stay_out_of_later_updates(ends):
    booster = oocgbm.train(ONE_TREE | {"valid_rows": "40:"}, Dataset(ends), keep_training_booster=True)
    booster.update()
    assert booster.predict(POINTS).round(5).tolist() == [0, 4]


def test_a_plan_counts_the_rows_that_valid_rows_leaves(ends):
    succeeded(call("bin", ends, "-o", store := ends.with_name("store")))
    rates = ("read_rate=1", "kernel_rate=1", "host_memory=1GB", "device_type=cpu", "--json")
    plans = [call("plan", store, *rates, "valid_rows=40:", rows) for rows in ("seed=0", "rows=:40", "allow_overlap=1")]
    others, named, every = (json.loads(succeeded(plan).stdout) for plan in plans)
    assert others == named != every


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rows": ":45", "valid_rows": "40:"}, r"share 5 row\(s\).*allow_overlap=true"),
        ({"rows": "40:", "valid_rows": "40:"}, r"share 20 row\(s\)"),
        ({"valid_rows": "0:"}, "valid_rows=0: leaves no row to train on"),
    ],
)
def test_validating_on_trained_rows_is_refused(ends, settings, message):
    with pytest.raises(InputError, match=message):
        predictions(ends, ONE_TREE | settings)


def test_a_checkpoint_that_trained_on_its_valid_rows_names_what_resumes_it(ends):
    settings = ONE_TREE | {"valid_rows": "40:", "checkpoint_dir": ends.with_name("run")}
    assert predictions(ends, settings | {"allow_overlap": True}) == [0, 52]
    with pytest.raises(InputError, match="needs allow_overlap=true"):
        predictions(ends, settings)


def test_folds_that_cut_the_queries_of_a_ranker_are_refused():
    ranked = Dataset(np.eye(8), [0, 1] * 4, group=[4, 4])
    settings, folds = ONE_TREE | {"objective": "lambdarank", "eval_at": 2}, [(range(6), range(6, 8))]
    with pytest.raises(InputError, match=r"tested on 1 of the queries.*allow_overlap=true"):
        oocgbm.cv(settings, ranked, folds=folds)
    assert list(oocgbm.cv(settings | {"allow_overlap": True}, ranked, folds=folds)) == [
        "valid ndcg@2-mean",
        "valid ndcg@2-stdv",
    ]
