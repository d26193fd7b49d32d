"""Conditions such as `rows=split!=test` select the rows that were meant."""

import numpy as np
import pandas as pd
import pytest

import oocgbm
from command_line import call, error_of
from oocgbm import Dataset, InputError
from oocgbm.datasets.subset import rows_of_run
from oocgbm.params import Params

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


ROWS = np.arange(60)
FRAME = pd.DataFrame(
    {
        "y": ROWS * 1.0,
        "x": ROWS % 7,
        "age": np.where(ROWS % 10 == 9, np.nan, 20 + ROWS),
        "dose": (ROWS % 3 / 10).astype(np.float32),
        "state": np.array(["OR", "IN", "New York", "a<b and c", "it's"])[ROWS % 5],
        "visit day": pd.Timestamp("2020-01-01") + pd.to_timedelta(ROWS, "D"),
    }
)
KEPT = {"label": "y", "keep_columns": "age,dose,state,visit day"}
CONDITIONS = {
    "age>=40": FRAME.age >= 40,
    " Age > 40 AND age<=5e1 ": (FRAME.age > 40) & (FRAME.age <= 50),
    "not age<40": ~(FRAME.age < 40),
    "age!=NA and not age<40": FRAME.age >= 40,
    "dose<=0.1": ROWS % 3 < 2,
    "y<-1 or label>57": ROWS > 57,
    "state in (OR, IN)": ROWS % 5 < 2,
    "state not in(New York,'a<b and c',it's)": ROWS % 5 < 2,
    "state==OR or state==New York and y>30": (ROWS % 5 == 0) | ((ROWS % 5 == 2) & (ROWS > 30)),
    "(state==OR or state==New York) and y>30": np.isin(ROWS % 5, [0, 2]) & (ROWS > 30),
    "not state==OR,IN and not (y<9 or y>20)": (ROWS % 5 > 1) & (ROWS >= 9) & (ROWS <= 20),
    "state==a<b and c": ROWS % 5 == 3,
    "age in (20.0, 21, NA)": (ROWS < 2) | FRAME.age.isna(),
    'visit day>=2020-02-01 and `visit day`<"2020-02-03 12:00"': np.isin(ROWS, [31, 32, 33]),
}


@pytest.fixture(scope="module", params=["csv", "parquet"])
def table(request, tmp_path_factory):
    """A file, its store, and a model whose prediction tells the rows apart."""
    path = tmp_path_factory.mktemp("conditions") / f"table.{request.param}"
    getattr(FRAME.assign(row=ROWS), f"to_{request.param}")(path, index=False)
    oocgbm.build_store(path, store := path.with_name("store.zarr"), KEPT | {"min_data_in_bin": 1})
    return path, store, oocgbm.train(ONE_TREE | {"num_leaves": 60, "rows": "0:"}, Dataset(store))


@pytest.mark.parametrize("text", CONDITIONS)
def test_a_condition_selects_the_rows_that_pandas_does(table, text):
    (path, store, booster), expected = table, ROWS[CONDITIONS[text]].tolist()
    assert rows_of_run(Dataset(store), Params.parse({"rows": text}))[0].get_label().tolist() == expected
    assert booster.predict(store, rows=text).round(3).tolist() == expected
    assert booster.predict(path, rows=text.replace("label", "y")).round(3).tolist() == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("age>", "expected a value at the end"),
        ("20<age<40", "expected `and`, `or` or the end at '<40'"),
        ("age>20 & y<4", "expected `and`, `or` or the end at '& y<4'"),
        ("age>20 and y=4", "expected ==, !=, <, <=, >, >= or `in` at '=4'"),
        ("(age>20", r"expected `\)` at the end"),
        ("state in ()", r"expected a value at '\)'"),
        ("state in (OR,WA)", "'WA' selects no rows, since 'state' never has that value"),
        ("age>20 and x>1", "'x' is a feature, which is binned; rows can be chosen by label, y, age"),
        ("age>y", "> needs a number, or a date such as 2020-12-31, and not 'y'"),
        ("age<NA", "< needs a number"),
        ("state>1", "'1' is a number, but 'state' has 'OR' in row 0"),
        ("visit day>2020", "'2020' is a number, but 'visit day' has '2020-01-01"),
        ("age>2020-01-01", "'2020-01-01' is a date, but 'age' has '20"),
        ("age>100", "selects no rows"),
        ("(" * 200 + "y>1" + ")" * 200, "nested more than 100 deep"),
        ("__import__('os').getpid()>0", "expected ==, !="),
    ],
    ids=range(16),
)
def test_a_faulty_condition_is_refused_with_its_place(table, text, message):
    with pytest.raises(InputError, match=message):
        oocgbm.train({"rows": text}, Dataset(table[1]))


def test_dates_that_could_be_either_need_their_order(written, binned):
    path = written("d.csv", "y,x,day\n1,1,01/02/2020\n2,2,02/01/2020\n")

    def chosen(store, **params):
        return (
            rows_of_run(Dataset(store.path), Params.parse(params | {"rows": "day>2020-01-15"}))[0].get_label().tolist()
        )

    with pytest.raises(InputError, match="date_order says how to read 01/02/2020"):
        chosen(store := binned(path, keep_columns="day"))
    assert (chosen(store, date_order="mdy"), chosen(binned(path, keep_columns="day", date_order="dmy"))) == ([2], [1])
