"""Binning files: formats, shards and the roles of columns."""

import decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from binning_reference import assert_same_store, mixed_table, stored_bins, stored_column
from oocgbm.binning.build import bin_source
from oocgbm.errors import InputError
from oocgbm.params import Params


def labelled_frame(rows, columns):
    values, labels = mixed_table(rows, columns)
    frame = pd.DataFrame(values.astype(np.float64)).add_prefix("x")
    frame.insert(2, "y", labels)
    return frame


def test_formats_and_shards_give_one_store(binned, tmp_path):
    frame, params = labelled_frame(900, 9), {"label": "y", "bin_construct_sample_cnt": 200}
    frame.to_csv(tmp_path / "all.csv", index=False)
    frame.to_csv(tmp_path / "all.tsv", index=False, sep="\t", na_rep="NA")
    frame.set_axis(np.arange(900) ** 2).to_parquet(tmp_path / "all.parquet", row_group_size=250)
    (parts := tmp_path / "parts").mkdir()
    frame[:100].to_parquet(parts / "part-1.parquet")
    frame[:0].to_parquet(parts / "part-2.parquet")
    frame[:0].to_csv(parts / "part-3.csv", index=False)
    frame[100:500].iloc[:, ::-1].to_csv(parts / "part-9.csv", index=False)
    frame[500:].iloc[:, ::-1].to_parquet(parts / "part-10.parquet")
    (parts / "part-11.csv").touch()
    (parts / "_SUCCESS").write_text("done")

    expected = binned(frame, **params)
    listed = [parts / "part-1.parquet", str(parts / "part-[2-9].*"), parts / "part-10.parquet"]
    for source in [*tmp_path.glob("all.*"), parts, f"{parts}/*", f"{parts}/**", listed]:
        store = binned(source, **params)
        assert_same_store(store, expected)
        assert store.features.names == [f"x{index}" for index in range(9)]
        assert store.binning["label_index"] == 2


def test_wide_parquet_is_read_in_runs_of_columns(binned, tmp_path):
    frame, params = labelled_frame(500, 700), {"label": "y", "bin_construct_sample_cnt": 120}
    frame.to_parquet(tmp_path / "wide.parquet", row_group_size=300)
    # This budget has room for about 50 open columns.
    assert_same_store(binned(tmp_path / "wide.parquet", host_memory="12MB", **params), binned(frame, **params))


def test_parquet_types(binned, tmp_path):
    table = {
        "y": pa.array([True, False, True]),
        "big": pa.array([16777216, 16777217, None], pa.uint64()),
        "price": pa.array([decimal.Decimal("0.10"), decimal.Decimal("1234567.89"), None]),
        "nothing": pa.nulls(3),
        "tags": pa.array([["a"], [], None]),
        "point": pa.array([{"x": 1}] * 3),
        "point.x": pa.array([5, 6, 7], pa.int8()),
    }
    pq.write_table(pa.table(table), tmp_path / "types.parquet")
    nan = np.nan
    values = np.array([[16777216, 0.1, nan, 0, 0, 5], [16777217, 1234567.89, nan, 0, 0, 6], [nan, nan, nan, 0, 0, 7]])
    store = binned(tmp_path / "types.parquet", ignore_column="tags,point", min_data_in_bin=1)
    assert_same_store(store, binned((values, [1, 0, 1]), min_data_in_bin=1))
    with pytest.raises(InputError, match=r"types\.parquet: column 'tags' holds neither"):
        binned(tmp_path / "types.parquet")


@pytest.fixture
def small_csv(tmp_path):
    (tmp_path / "small.csv").write_text("a,y,ts,w,b\n" + "1,10,10:30:00,2,5\n3,20,11:00:00,0,6\n")
    return tmp_path / "small.csv"


@pytest.mark.parametrize(
    "params",
    [
        {"label": "y", "weight": "w", "ignore_column": "name:ts"},
        {"label_column": 1, "weight_column": 2, "ignore_column": 1},  # the last two do not count the label
    ],
)
def test_weight_and_ignored_columns_keep_their_places(binned, small_csv, params):
    store = binned(small_csv, min_data_in_bin=1, **params)
    assert store.features.names == ["a", "ts", "w", "b"]
    assert store.features.num_bins.tolist() == [3, 1, 1, 3]
    assert stored_bins(store).tolist() == [[1, 0, 0, 1], [2, 0, 0, 2]]
    assert stored_column(store, "label").tolist() == [10, 20]
    assert stored_column(store, "weight").tolist() == [2, 0]


def test_label_none_keeps_every_column(binned, small_csv):
    store = binned(small_csv, label="none", ignore_column=2)
    assert store.features.names == ["a", "y", "ts", "w", "b"]
    assert not store.columns


def test_arrays_replace_a_files_label_and_weight(tmp_path, small_csv):
    params = Params.parse({"ignore_column": "ts", "label": 0})
    store = bin_source(small_csv, tmp_path / "store", params, label=[7, 8], weight=[1, 2], feature_names=list("pqrs"))
    assert store.features.names == list("pqrs")
    assert [stored_column(store, name).tolist() for name in ("label", "weight")] == [[7, 8], [1, 2]]
    for label, count in [([7], "2"), ([7, 8, 9], "2")]:
        with pytest.raises(InputError, match=f"label has {len(label)} values, but the data has {count} rows"):
            bin_source(small_csv, tmp_path / "other", params, label=label)


def test_a_reference_finds_its_columns_and_the_label(binned, tmp_path, small_csv):
    reference = binned(small_csv, label="y", weight="w", ignore_column="ts", min_data_in_bin=1).path
    path = tmp_path / "valid.csv"
    for content, labels in [("b,y,a\n6,30,1\n", [30]), ("1,30,,1,6\n", [30]), ("b,a\n6,1\n", None)]:
        path.write_text(content)
        store = binned(path, reference=reference)
        assert stored_bins(store).tolist() == [[1, 0, 0, 2]]
        assert (stored_column(store, "label").tolist() if store.columns else None) == labels
    for content, message in [("y,a\n1,1\n", "no column 'b', which the reference uses"), ("z,a,b\n1,1,1\n", "label=")]:
        path.write_text(content)
        with pytest.raises(InputError, match=message):
            binned(path, reference=reference)


@pytest.mark.parametrize(
    ("files", "params", "message"),
    [
        (["y,x\n1,2\n", "y,x\n4,1\n\n,1\n"], {}, r"1\.csv, line 4: the label is missing"),
        (["y,w,x\n1,-1,2\n"], {"weight": "w"}, r"0\.csv, line 2: the weight is -1"),
        (["y,x\n1,2\n", "y,z\n1,2\n"], {}, r"1\.csv has no column 'x'"),
        (["y,x\n1,2\n", "y,x,z\n1,2,3\n"], {}, r"1\.csv has a column 'z'"),
        (["y,x\n1,2\n", "1,2\n"], {}, r"0\.csv has column names, but .*1\.csv has none"),
        (["1,2\n", "1,2,3\n"], {}, r"1\.csv has 3 columns"),
        (["Price,PRICE\n1,2\n"], {"label": "price"}, "no column 'price'; did you mean 'Price' or 'PRICE'"),
        (["1,2\n"], {"label": "y", "header": False}, "has no column names"),
        (["1,2\n"], {"label": 2}, "label_column=2 counts from 0"),
        (["1,2,3\n"], {"ignore_column": 2}, "only 2 columns beside the label"),
        (["none,x\n1,2\n"], {"label": "none"}, "ambiguous"),
        (["y\n1\n"], {}, "no column that is left"),
        (["y,x\n"], {}, "no rows"),
        ([], {}, "has no files"),
    ],
)
def test_files_that_do_not_fit_are_named(binned, tmp_path, files, params, message):
    (folder := tmp_path / "parts").mkdir()
    for number, content in enumerate(files):
        (folder / f"{number}.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        binned(folder, **params)


def test_bad_paths_and_parquet_files_are_named(binned, tmp_path):
    (tmp_path / "nested" / "2020").mkdir(parents=True)
    pq.write_table(pa.table({"y": [1, 2, None], "x": [1, 2, 3]}), tmp_path / "null.parquet", row_group_size=2)
    (tmp_path / "cut.parquet").write_bytes((tmp_path / "null.parquet").read_bytes()[:-9])
    problems = {
        "absent.csv": "does not exist",
        "*.tsv": "no file matches",
        "nested": "has a folder in it",
        "cut.parquet": r"cannot read .*cut\.parquet as Parquet",
        "null.parquet": r"null\.parquet, row 2 \(counting from 0\): the label is missing",
        binned(np.ones((1, 1))).path: "is a store",
    }
    for name, message in problems.items():
        with pytest.raises(InputError, match=message):
            binned(tmp_path / name)
