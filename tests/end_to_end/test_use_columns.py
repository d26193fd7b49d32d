"""`use_columns`, and lists of columns with patterns and files, in whole runs."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import oocgbm
from command_line import call, error_of, succeeded
from oocgbm.errors import InputError, ParameterError
from oocgbm_storage import Store

PARAMS = {"objective": "binary", "num_leaves": 7, "feature_fraction": 0.7, "verbosity": -1, "device_type": "cpu"}
NAMES = [f"chr{chromosome}_{place}" for place in range(4) for chromosome in (1, 2, 10)]
USED = [name for name in NAMES if name.startswith("chr1_")]
REST = [name for name in NAMES if name not in USED]


@pytest.fixture(autouse=True)
def frame(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.integers(20, size=(600, len(NAMES))).astype(float), columns=NAMES)
    frame.insert(0, "y", (frame.sum(axis=1) > 114).astype(int))
    frame.to_csv("data.csv", index=False)
    Path("used.txt").write_text("\n".join(USED))
    return frame


def train(data, rounds=4, **settings):
    return oocgbm.train(PARAMS | settings, data if isinstance(data, oocgbm.Dataset) else oocgbm.Dataset(data), rounds)


def features_of(booster):
    return {name for name, splits in zip(booster.feature_name(), booster.feature_importance(), strict=True) if splits}


def test_it_equals_ignoring_the_rest_and_the_model_predicts_from_all_the_columns(frame):
    oocgbm.build_store("data.csv", "full.zarr")
    oocgbm.build_store("data.csv", "part.zarr", {"use_columns": "file:used.txt"})
    expected = train("data.csv", ignore_column=REST)
    assert features_of(expected) == set(USED)
    boosters = [
        train("data.csv", use_columns="chr1_*"),
        train("full.zarr", use_columns="file:used.txt"),
        train("full.zarr", use_columns=[0, 3, 6, 9]),
        train("full.zarr", use_columns="chr1*", ignore_column="chr10_*"),
        train("part.zarr"),
        train("part.zarr", use_columns="chr1_*"),
    ]
    assert [booster.model_to_string() for booster in boosters] == [expected.model_to_string()] * len(boosters)
    predictions = expected.predict(frame[NAMES].to_numpy())
    for data in ("full.zarr", "part.zarr", "data.csv", frame[USED]):
        np.testing.assert_array_equal(boosters[4].predict(data), predictions)


def test_the_other_columns_are_not_read(frame):
    frame.assign(chr2_0=["1"] * 599 + ["broken"], chr2_1=[f"note {row}" for row in range(600)]).to_csv(
        "dirty.csv", index=False
    )
    oocgbm.build_store("dirty.csv", "part.zarr", {"use_columns": USED})
    assert [
        name for name, bins in zip(NAMES, Store.open("part.zarr").features.num_bins, strict=True) if bins > 1
    ] == USED


@pytest.mark.skipif(not psutil.LINUX, reason="needs Linux's count of the bytes that a process reads")
def test_the_bins_and_edges_of_other_columns_are_not_read(client):
    table = np.random.default_rng(0).random((2048, 1000), np.float32) - 0.3
    table[table > 0.6] = np.nan
    oocgbm.build_store((table, ~(table[:, 7] + table[:, 907] < 0.4)), "wide.zarr", {"bin_construct_sample_cnt": 1000})
    settings = {"use_columns": "Column_7,Column_?07", "valid_rows": "0:1000"}
    whole = oocgbm.Dataset("wide.zarr")
    assert whole.feature_num_bin(7) > 200  # This reads all the edges.
    expected, before = train(whole, **settings).model_to_string(), psutil.Process().io_counters().read_chars
    data = oocgbm.Dataset("wide.zarr")
    assert train(data, **settings).model_to_string() == expected
    # The bins take 2 MB, and so do the edges.
    assert 20_000 < psutil.Process().io_counters().read_chars - before < 500_000
    assert train(data, use_columns=[1, 2]).model_to_string() == train(whole, use_columns=[1, 2]).model_to_string()
    on_workers = oocgbm.train(PARAMS | settings, oocgbm.Dataset(Path("wide.zarr").absolute()), 4, client=client)
    assert on_workers.model_to_string() == expected


def test_cv_and_the_estimators_take_it(frame):
    X, y = frame[NAMES], frame["y"]
    results = [
        oocgbm.cv(PARAMS | choice, oocgbm.Dataset(X, y), 3, nfold=2)
        for choice in ({"use_columns": "chr1_*"}, {"ignore_column": REST})
    ]
    assert results[0] == results[1]
    fitted = oocgbm.OOCGBMClassifier(n_estimators=4, use_columns=USED, verbosity=-1).fit(X, y)
    assert features_of(fitted.booster_) == set(USED)
    assert fitted.predict(X).shape == (600,)


@pytest.mark.parametrize("value", ["file:numbers.txt", "Column_[03]"])
def test_tables_without_names_take_numbers_or_the_default_names(frame, value):
    Path("numbers.txt").write_text("0\n3\n")
    X, y = frame[NAMES].to_numpy(), frame["y"]
    lines = (
        f"{label} " + " ".join(f"{at}:{cell}" for at, cell in enumerate(row)) for label, row in zip(y, X, strict=True)
    )
    Path("data.svm").write_text("\n".join(lines))
    oocgbm.build_store((X, y), "full.zarr")
    frame.to_csv("bare.csv", index=False, header=False)
    for data in (oocgbm.Dataset(X, y), "full.zarr", "data.svm", "bare.csv"):
        booster = train(data, use_columns=value)
        assert features_of(booster) == {"Column_0", "Column_3"}
        np.testing.assert_array_equal(booster.predict("bare.csv"), booster.predict(X))


def test_the_commands_take_it(frame):
    settings = ["objective=binary", "num_iterations=3", "device=cpu", "use_columns=file:used.txt"]
    succeeded(call("bin", "data.csv", "-o", "part.zarr", "use_columns=chr1*"))
    succeeded(call("train", "part.zarr", "-o", "model.txt", "valid=data.csv", *settings))
    assert features_of(oocgbm.Booster(model_file="model.txt")) == set(USED)
    results = [succeeded(call("cv", data, "nfold=2", *settings)).stdout for data in ("part.zarr", "data.csv")]
    assert "binary_logloss" in results[0] == results[1]
    assert "no column that matches 'chr3_*'" in error_of(call("plan", "part.zarr", "use_columns=chr3_*"))
    assert "used.txt" in error_of(call("train", "part.zarr", "-o", "used.txt", *settings))
    assert Path("used.txt").read_text().split() == USED


def test_a_feature_that_binning_left_out_cannot_be_asked_for():
    oocgbm.build_store("data.csv", "part.zarr", {"use_columns": "file:used.txt"})
    Path("used.txt").write_text("chr1_0\nchr2_0\n")
    with pytest.raises(ParameterError, match=r"binned without the values of 'chr2_0' \(used.txt, line 2\)"):
        train("part.zarr", use_columns="file:used.txt")
    Path("used.txt").write_text("chr1_0\n")
    assert features_of(train("part.zarr", use_columns="file:used.txt")) == {"chr1_0"}
    assert "used.txt" not in Path("part.zarr/zarr.json").read_text()
    with pytest.raises(ParameterError, match="leaves no feature to train on"):
        train("part.zarr", use_columns="chr1_0", ignore_column="chr1_*")


@pytest.mark.parametrize("parameter", ["use_columns", "ignore_column"])
def test_a_changed_file_bins_a_dataset_or_a_cached_store_again(frame, parameter):
    data = oocgbm.Dataset(frame[NAMES], frame["y"], free_raw_data=False)
    for listed in (NAMES[:10], NAMES[2:]):
        Path("list.txt").write_text("\n".join(listed))
        expected = train("data.csv", **{parameter: listed}).predict(frame)
        for booster in (
            train(data, **{parameter: "file:list.txt"}),
            train("data.csv", cache_dir="cache", **{parameter: "file:list.txt"}),
        ):
            np.testing.assert_array_equal(booster.predict(frame), expected)


def test_a_checkpoint_refuses_a_changed_file():
    oocgbm.build_store("data.csv", "full.zarr")
    settings = {"use_columns": "file:used.txt", "checkpoint_dir": "checkpoints"}
    train("full.zarr", 2, **settings)
    Path("used.txt").write_text("\n".join(USED[::-1]))
    assert train("full.zarr", 4, **settings).model_to_string() == train("full.zarr", use_columns=USED).model_to_string()
    Path("used.txt").write_text("\n".join(USED[1:]))
    with pytest.raises(InputError, match="change in ignore_column or use_columns"):
        train("full.zarr", 6, **settings)


def test_a_model_never_reads_the_files_again(frame):
    Path("kept.txt").write_text("chr2_*\n")
    lists = {"use_columns": "file:used.txt", "keep_columns": "file:kept.txt", "categorical_feature": "file:used.txt"}
    booster = train("data.csv", interaction_constraints="[file:used.txt]", min_data_per_group=5, **lists)
    expected = booster.predict("data.csv")
    Path("used.txt").unlink()
    Path("kept.txt").unlink()
    assert "used.txt" not in booster.model_to_string()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(booster)).predict("data.csv"), expected)


def test_a_datasets_own_lists(frame):
    X, y = frame[NAMES], frame["y"]
    for declared in (Path("used.txt"), ["chr1_*"], "file:used.txt"):
        data = oocgbm.Dataset(X, y, categorical_feature=declared)
        assert np.flatnonzero(data.construct()._store.features.categorical).tolist() == [0, 3, 6, 9]
    data = oocgbm.Dataset(X, y, params={"use_columns": "chr1_*"}).construct()
    data.add_features_from(oocgbm.Dataset(pd.DataFrame({"sum": X.sum(axis=1) + X.chr1_0})).construct())
    assert {"sum"} <= features_of(train(data)) <= {"sum", *USED}


def test_constraints_take_names_and_patterns():
    named = train("data.csv", interaction_constraints="[chr1_*],[chr2_0,chr10_0],[4,5]")
    numbered = train("data.csv", interaction_constraints=[[0, 3, 6, 9], [1, 2], [4, 5]])
    assert named.model_to_string() == numbered.model_to_string()
    with pytest.raises(ParameterError, match="interaction_constraints: the data has no column that matches 'chr3_"):
        train("data.csv", interaction_constraints=[["chr3_*"]])


def test_a_pattern_leaves_ragged_lists_whole(frame):
    table = pa.Table.from_pandas(frame).append_column("tags_a", pa.array([[1] * (row % 3 + 1) for row in range(600)]))
    pq.write_table(table, "lists.parquet")
    oocgbm.build_store("lists.parquet", "lists.zarr", {"keep_columns": "tags_*"})
    assert list(Store.open("lists.zarr").kept_names) == ["tags_a"]


def test_appends_take_only_the_listed_columns(frame):
    oocgbm.build_store("data.csv", "part.zarr", {"use_columns": "chr1_*"})
    frame.assign(extra=1).to_csv("more.csv", index=False)
    oocgbm.build_store("more.csv", "part.zarr", {"use_columns": "chr1_*", "append": "rows"})
    pd.concat([frame, frame]).assign(new=lambda both: both.chr2_0 + both.chr2_1).to_csv("wider.csv", index=False)
    oocgbm.build_store("wider.csv", "part.zarr", {"use_columns": "new", "append": "columns"})
    assert features_of(train("part.zarr")) == {*USED, "new"}
    assert features_of(train("part.zarr", use_columns="chr1_*")) == set(USED)
