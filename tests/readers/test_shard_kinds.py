"""Shards whose types differ."""

import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from oocgbm.columns.roles import assign_roles
from oocgbm.errors import InputError
from oocgbm.params import Params
from oocgbm.readers import files
from table_reading import kinds, opened, read

DAY = datetime.date(1970, 1, 2)


def write_shards(folder, columns):
    for number, column in enumerate(columns):
        pq.write_table(pa.table({"y": np.ones(len(column)), "x": column}), folder / f"{number}.parquet")
    return opened(folder)


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize(
    ("columns", "kind", "values"),
    [
        ([pa.array([1], pa.int8()), [2.5]], "NUMBER", [1, 2.5]),
        ([[True], [2]], "NUMBER", [1, 2]),
        ([["1.5"], [2]], "NUMBER", [1.5, 2]),
        ([["NA"], [2]], "NUMBER", [None, 2]),
        ([[None], [True]], "BOOLEAN", [None, 1]),
        ([[np.nan], ["red"]], "TEXT", [None, "red"]),
        ([[np.nan], ["7"]], "TEXT", [None, "7"]),
        ([[np.nan], [DAY]], "DATE", [None, 86400]),
        ([["1970-01-01"], [DAY]], "DATE", [0, 86400]),
        ([pa.array([], pa.string()), [2]], "NUMBER", [2]),
        ([pa.array(["red"]).dictionary_encode(), ["blue"]], "TEXT", ["red", "blue"]),
    ],
)
def test_types_that_go_together_in_either_order(tmp_path, columns, kind, values, step):
    source = write_shards(tmp_path, columns[::step])
    assert (kinds(source)["x"], read(source)["x"], source.conflicts) == (kind, values[::step], {})


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize(("other", "described"), [("red", "text 'red'"), (DAY, "date '1970-01-02'")])
def test_a_conflict_names_both_places_and_what_settles_it(tmp_path, other, described, step):
    source = write_shards(tmp_path, [[None, None, other], [None, 12.0]][::step])
    places = [r"0\.parquet", r"1\.parquet"][::step]
    message = (
        rf"{places[0]}, row 2 .*column 'x': the {described} does not go with the number '12' in .*{places[1]}, row 1 "
    )
    with pytest.raises(InputError, match=message + ".*categorical_feature"):
        assign_roles(source, Params.parse(), None)
    assert assign_roles(source, Params.parse({"categorical_feature": "x"}), None).as_text == {1}
    assert set(read(source)["x"]) == {None, "12", str(other)}
    assert assign_roles(source, Params.parse({"label": "none", "ignore_column": "x"}), None).columns.tolist() == [0]


def test_every_conflict_is_listed_although_only_the_first_have_places(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_MOST_CONFLICTS", 1)
    for number, value in enumerate([1, "red"]):
        pq.write_table(pa.table({"a": [value], "b": [value]}), tmp_path / f"{number}.parquet")
    assert [".parquet, row 0" in conflict for conflict in opened(tmp_path).conflicts.values()] == [True, False]
