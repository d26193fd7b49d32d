import numpy as np
import pandas as pd
import pytest

from binning_reference import in_batches, mixed_table
from oocgbm.binning.budget import Budget
from oocgbm.columns.model_input import ModelInput, ModelReader
from oocgbm.errors import InputError
from oocgbm.params import Params
from oocgbm.readers.precedent import Precedent

NAMES = ["a", "b_c", "d"]
UNNAMED = ["Column_0", "Column_1", "Column_2"]


def rows_of(table, params, used, categories, **options):
    limits = Budget.plan(table.source, params).reading
    return list(ModelReader(table, used, categories, limits, **options).read(table.source.parts()))


def read_batches(source, names, used, label_index=0, **params):
    params = Params.parse(params)
    table = ModelInput(source, params, Precedent(names), label_index)
    return [rows.values for rows in rows_of(table, params, np.array(used), {})]


def read(*arguments, **options):
    return np.concatenate(read_batches(*arguments, **options))


@pytest.mark.parametrize(
    ("content", "names", "options"),
    [
        ("d,note,b_c\n3,text,2\n", NAMES, {}),
        ("d,b c\n3,2\n", NAMES, {}),
        ("1,2,3\n", NAMES, {}),
        ("9,1,2,3\n", NAMES, {}),
        ("1,2,9,3\n", NAMES, {"label_index": 2}),
        ("1,2,3,9\n", NAMES, {"label": 3}),
        ("y,p,q,r\n,1,2,3\n", UNNAMED, {}),
    ],
)
def test_columns_are_found_by_name_or_position(tmp_path, content, names, options):
    (tmp_path / "data.csv").write_text(content)
    assert read(tmp_path / "data.csv", names, [2, 1], **options).tolist() == [[3, 2]]


def test_a_model_without_splits_still_gets_every_row(tmp_path):
    frame = pd.DataFrame({"other": ["x", "x", "x"]})
    frame.to_csv(tmp_path / "data.csv", index=False)
    frame.to_parquet(tmp_path / "data.parquet")
    for source in (tmp_path / "data.csv", tmp_path / "data.parquet", frame, np.zeros((3, 3))):
        assert read(source, NAMES, []).shape == (3, 0)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (pd.DataFrame({"a": [1], "b_c": [2]}), "no column 'd', which the model uses"),
        (np.zeros((1, 2)), "has 2 columns, but the model has 3 features, and uses 'd'"),
        (np.zeros((1, 4)), "has 4 columns, but the model has 3 features"),
    ],
)
def test_an_absent_column_is_named(source, message):
    with pytest.raises(InputError, match=message):
        read(source, NAMES, [0, 2])


def test_batches_are_bounded_and_in_order(tmp_path):
    values, labels = mixed_table(4000, 300)
    frame = pd.DataFrame(values).add_prefix("x")
    frame.to_parquet(tmp_path / "data.parquet", row_group_size=3000)
    used = np.arange(299, 20, -1)
    for source in (values, frame, tmp_path / "data.parquet", in_batches(3000, values, labels)):
        batches = read_batches(source, list(frame.columns), used, host_memory="10MB")
        assert max(batch.nbytes for batch in batches) < 2.5e6
        np.testing.assert_array_equal(np.concatenate(batches), values[:, used])


@pytest.mark.gpu
def test_cupy_rows_come_to_the_host():
    import cupy

    values, _ = mixed_table(100, 3)
    np.testing.assert_array_equal(read(cupy.asarray(values), NAMES, [2, 0]), values[:, [2, 0]])


def test_names_and_ids_follow_a_wide_file_that_is_read_some_columns_at_a_time(tmp_path):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.integers(3, size=(4000, 300))).add_prefix("x")
    frame = frame.assign(x290=np.array(["c", "a", "b"])[frame["x290"]], key=np.arange(4000))
    frame.to_parquet(tmp_path / "wide.parquet")
    params = Params.parse({"host_memory": "10MB", "id_column": "key"})
    table = ModelInput(tmp_path / "wide.parquet", params, Precedent(list(frame)[:-1]))
    batches = rows_of(table, params, np.arange(300), {290: ["a", "b"]}, with_ids=True)
    expected = frame.assign(x290=frame["x290"].map({"a": 0, "b": 1})).to_numpy(float)
    np.testing.assert_array_equal(np.vstack([np.c_[rows.values, rows.ids["key"]] for rows in batches]), expected)
