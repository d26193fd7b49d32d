"""Conditions such as `rows=split!=test` select the rows that were meant."""

import numpy as np
import pytest

import oocgbm
from command_line import call, error_of
from oocgbm import Dataset, InputError

ONE_TREE = {"learning_rate": 1, "min_data_in_leaf": 1, "min_data_in_bin": 1, "num_iterations": 1, "verbosity": -1}
SPLITS = ONE_TREE | {"keep_columns": "split"}
POINTS = np.array([[0.0], [1.0]])


@pytest.fixture
def splits(tmp_path):
    (tmp_path / "d.csv").write_text("y,x,split\n" + "0,0,train\n4,1,train\n100,1,test\n50,0,val\n" * 20)
    return tmp_path / "d.csv"


def words(settings):
    return [f"{name}={value}" for name, value in settings.items()]


def predictions(path, settings):
    return oocgbm.train(settings, Dataset(path)).predict(POINTS).round(5).tolist()


@pytest.mark.parametrize(
    "choice", ["rows=split!=Test", "rows=split==Test", "valid_rows=split!=Test", "rows=split!=val,Test"]
)
def test_a_value_that_no_row_has_is_refused_with_those_that_exist(splits, choice):
    error = error_of(call("train", splits, "-o", splits.with_name("model.txt"), *words(SPLITS), choice))
    assert "'Test' selects no rows, since 'split' never has that value; its values are 'train', 'test', 'val'" in error


def test_a_label_that_no_row_has_is_refused(splits):
    with pytest.raises(InputError, match=r"'5' selects no rows.*'0', '4', '50', '100'"):
        predictions(splits, SPLITS | {"rows": "y!=5"})
    with pytest.raises(InputError, match=r"'maybe' selects no rows.*'no', 'yes'"):
        oocgbm.train({"rows": "label!=maybe"}, Dataset(np.eye(4), ["no", "yes"] * 2))


@pytest.mark.parametrize("rows", ["split!=test,val", "split!=test, val", "y==0,4", "split==train,NA"])
def test_a_condition_may_list_values(splits, rows):
    assert predictions(splits, SPLITS | {"rows": rows}) == [0, 4]


def test_a_value_with_a_comma_is_one_value(tmp_path):
    (tmp_path / "d.csv").write_text("y,x,split\n" + '0,0,a\n4,1,b\n100,1,"a,b"\n' * 20)
    assert predictions(tmp_path / "d.csv", SPLITS | {"rows": "split!=a,b"}) == [0, 4]


@pytest.mark.parametrize("rows", ["split!=NA", "label!=NA", "split!=", "split!=-9"])
def test_any_column_may_be_asked_for_its_rows_with_a_value(splits, rows):
    booster = oocgbm.train(SPLITS | {"rows": rows, "missing_values": "-9"}, Dataset(splits))
    assert booster.predict(splits)[:2].round(5).tolist() == [25, 52]


def test_a_subset_need_not_have_the_value(splits):
    part = Dataset(splits).subset(np.arange(80) % 4 < 2)
    assert oocgbm.train(SPLITS | {"rows": "split!=test"}, part).predict(POINTS).round(5).tolist() == [0, 4]
