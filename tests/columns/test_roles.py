import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import oocgbm
from binning_reference import stored_bins
from command_line import call, succeeded
from oocgbm.errors import InputError, ParameterError
from oocgbm.readers.name_matching import ABSENT, match_names

HEADER = "id,y,w,q,s,a,note,b\n"
ROWS = "007,1,2,x,0.5,1, first ,5\n08,0,3,x,-1,3,,6\n9,1,4,z,2,3,NA,5\n"
BY_NAME = {"label": "y", "weight": "w", "group": "q", "init_score_column": "s", "id_column": "id"}
BY_NUMBER = {"label": 1, "weight": 1, "group": 2, "init_score_column": 3, "id_column": 0, "keep_columns": 5}


def assert_has_every_role(store):
    assert store.read_column("label").tolist() == [1, 0, 1]
    assert store.read_column("weight").tolist() == [2, 3, 4]
    assert store.read_column("init_score").tolist() == [[0.5], [-1], [2]]
    assert store.read_query_sizes().tolist() == [2, 1]
    assert store.read_kept(store.binning["id_column"]).to_pylist() == ["007", "08", "9"]
    assert store.read_kept(store.kept_names[1]).to_pylist()[2] == "NA"
    assert stored_bins(store).tolist() == [[0, 0, 0, 1, 1], [0, 0, 0, 2, 2], [0, 0, 0, 2, 1]]


@pytest.mark.parametrize(
    ("header", "params", "kept"),
    [
        (HEADER, BY_NAME | {"keep_columns": "note"}, ("id", "note")),
        ("", BY_NUMBER | {"header": False}, ("id", "kept_5")),
    ],
)
def test_every_role_and_a_reference_that_passes_them_on(binned, written, header, params, kept):
    path = written("train.csv", header + ROWS)
    store = binned(path, min_data_in_bin=1, **params)
    assert store.kept_names == kept
    assert_has_every_role(store)
    assert_has_every_role(binned(path, reference=store.path, header=bool(header)))


def test_data_for_a_reference_may_lack_all_but_the_features(binned, written):
    store = binned(written("train.csv", HEADER + ROWS), min_data_in_bin=1, keep_columns="note", **BY_NAME)
    valid = binned(written("valid.csv", " B ,A\n6,1\n"), reference=store.path)
    assert (valid.columns, valid.kept_names, stored_bins(valid).tolist()) == ((), (), [[0, 0, 0, 1, 2]])


def test_one_spare_column_may_be_the_label_or_the_id(binned, written):
    store = binned(written("train.csv", "1,7,5\n0,8,6\n"), id_column=0)
    path = written("valid.csv", "9,5\n")
    with pytest.raises(InputError, match="label=0 or label=none"):
        binned(path, reference=store.path)
    assert binned(path, reference=store.path, label=0).read_column("label").tolist() == [9]
    assert binned(path, reference=store.path, label="none").read_kept("id").to_pylist() == ["9"]


def test_an_id_does_not_upset_a_model_that_counts_columns(written, tmp_path):
    rows = [(row % 2 * 8, 100 + row, row % 2) for row in range(40)]
    path = written("train.csv", "".join(f"{y},{name},{x}\n" for y, name, x in rows))
    oocgbm.build_store(path, tmp_path / "store", {"id_column": 0})
    booster = oocgbm.train({"learning_rate": 1}, oocgbm.Dataset(tmp_path / "store"), 1)
    booster.save_model(tmp_path / "model.txt")
    for data in (path, written("bare.csv", "".join(f"{name},{x}\n" for _, name, x in rows))):
        succeeded(call("predict", tmp_path / "model.txt", data, "-o", tmp_path / "out.txt", "id_column=0"))
        assert np.loadtxt(tmp_path / "out.txt").round(6).tolist() == [[name, y] for y, name, _ in rows]


def test_a_libsvm_label_comes_first_wherever_the_training_data_had_its_own(binned, written):
    store = binned(written("train.csv", "0,5,0\n1,5,8\n" * 20), label=2)
    path = written("valid.svm", "8 0:1 1:5\n0 1:5\n")
    assert binned(path, reference=store.path).read_column("label").tolist() == [8, 0]
    booster = oocgbm.train({"learning_rate": 1}, oocgbm.Dataset(store.path), 1)
    assert booster.predict(path).round(6).tolist() == [8, 0]
    for params in ({}, {"reference": store.path}):
        unlabelled = binned(path, label="none", **params)
        assert (len(unlabelled.features), unlabelled.columns) == (2, ())
    with pytest.raises(ParameterError, match="label comes first"):
        binned(path, label=1)


def test_a_categorical_number_past_the_last_column_is_only_a_warning(binned, written, caplog):
    store = binned(written("train.csv", "1,2,3\n0,4,5\n"), categorical_feature="1,7")
    assert store.features.categorical.tolist() == [False, True]
    assert "categorical_feature=7 counts from 0" in caplog.text


@pytest.mark.parametrize("name", ["train.csv", "part=1/train.csv"])
def test_a_word_among_numbers_needs_the_column_to_be_declared(binned, written, tmp_path, name):
    (tmp_path / "table/part=1").mkdir(parents=True)
    written(f"table/{name}", "y,zip\n" + "1,12\n0,13\n" * 50 + "1,12x\n" * 3)
    with pytest.raises(InputError, match=r"line 102, column 'zip': '12x' .* categorical_feature"):
        binned(tmp_path / "table")
    store = binned(tmp_path / "table", categorical_feature="zip", min_data_in_bin=1)
    assert store.features.categories[0] == ["12", "13", "12x"]


def test_categorical_features_can_be_named_by_feature_name():
    values = np.arange(40).reshape(20, 2) % 3
    data = oocgbm.Dataset(values, np.arange(20), feature_name=["p", "q"], params={"categorical_feature": "q"})
    assert data._constructed().features.categorical.tolist() == [False, True]


def test_an_unreadable_column_must_be_ignored_or_kept(binned):
    table = pa.table({"x": [1, 2], "point": [{"a": 1}, {"a": 2}]})
    with pytest.raises(InputError, match=r"'point' holds neither .* ignore_column or keep_columns"):
        binned(table)
    assert binned(table, keep_columns="point").read_kept("point").to_pylist() == [{"a": 1}, {"a": 2}]


@pytest.mark.parametrize("role", ["id_column", "weight", "ignore_column"])
def test_the_first_column_is_not_silently_also_the_label(binned, written, role):
    with pytest.raises(ParameterError, match=r"'id' .* label=NAME"):
        binned(written("train.csv", "id,y,x\n1,2,3\n"), **{role: "id"})


def test_the_label_may_also_be_kept(binned):
    store = binned(pd.DataFrame({"y": [1, 0], "z": [3, 4], "x": [5, 6]}), label="y", keep_columns="y,z")
    assert (store.features.names, store.read_kept("y").to_pylist()) == (["x"], [1, 0])


def test_shards_may_differ_in_case_spaces_and_the_type_of_a_kept_column(binned, written, tmp_path):
    pq.write_table(pa.table({"Y": [1], "my x": [2], "ID": [12]}), tmp_path / "0.parquet")
    store = binned([tmp_path / "0.parquet", written("1.csv", "id,y,My  X\n007,0,3\n")], id_column="id")
    assert (store.read_column("label").tolist(), store.read_kept("ID").to_pylist()) == ([1, 0], ["12", "007"])


@pytest.mark.parametrize(
    ("wanted", "names", "found"),
    [
        (["a b", "a_b"], ["a_b", "a b"], [1, 0]),
        (["a b", "a_b"], ["a_b"], [ABSENT, 0]),
        (["a_b", "C"], [" c ", "A b"], [1, 0]),
        (["ab"], ["AB", "Ab"], [ABSENT]),
        (["AB", "Ab"], ["ab"], [ABSENT, ABSENT]),
    ],
)
def test_names_match_loosely_only_where_that_is_unambiguous(wanted, names, found):
    assert match_names(wanted, names).tolist() == found


def test_a_saved_index_is_not_the_label(binned, written):
    path = written("frame.csv", pd.DataFrame({"y": [0, 8], "x": [1, 2]}).to_csv())
    with pytest.raises(InputError, match=r"row index.*label=NAME"):
        binned(path)
    assert binned(path, label="y", ignore_column=0).read_column("label", 0, 2).tolist() == [0, 8]
