"""`oocgbm predict`: every format, ids, and rows that cannot be read."""

from pathlib import Path

import dask.array
import dask.dataframe
import lightgbm
import numpy as np
import pandas as pd
import polars
import pyarrow.parquet as pq
import pytest
import scipy.sparse
import zarr
from sklearn.datasets import dump_svmlight_file

from command_line import call, error_of, succeeded, write_table
from lightgbm_models import train_lightgbm
from oocgbm import Booster

TABLE = np.random.default_rng(0).integers(4, size=(300, 5)).astype(float)
IDS = ["007", "tab\there", "two\nlines", "back\\slash", "sep\u2028", *map("row {}".format, range(5, 300))]
FRAME = pd.DataFrame(TABLE, columns=list("abcde")).assign(key=IDS)
THEIRS = train_lightgbm(TABLE, TABLE @ [1, 2, 0, 3, 1], dataset={"feature_name": list("abcde")})
EXPECTED = THEIRS.predict(TABLE)


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    THEIRS.save_model("model.txt")


def run(line):
    return succeeded(call(*line.split()))


def test_every_format_gives_lightgbms_predictions():
    reordered = FRAME[FRAME.columns[::-1]]
    reordered.to_csv("rows.csv.gz", index=False, sep=";", decimal=",")
    reordered.to_feather("rows.arrow")
    np.save("rows.npy", TABLE)
    zarr.save_array("rows.zarr", TABLE)
    dump_svmlight_file(np.column_stack([TABLE, TABLE]), TABLE[:, 0], "wider.svm")
    for name in ("rows.csv.gz", "rows.arrow", "rows.npy", "rows.zarr", "wider.svm"):
        run(f"predict model.txt {name} -o out.txt")
        np.testing.assert_array_equal(np.loadtxt("out.txt"), EXPECTED, name)
    Path("narrower.svm").write_text("0 1:2\n")
    booster = Booster(model_file="model.txt")
    np.testing.assert_array_equal(booster.predict("narrower.svm"), THEIRS.predict([[0, 2, 0, 0, 0]]))
    for data in (
        scipy.sparse.csc_matrix(TABLE),
        polars.from_pandas(reordered),
        dask.array.from_array(TABLE, (70, 2)),
        dask.dataframe.from_pandas(reordered, 3),
    ):
        np.testing.assert_array_equal(booster.predict(data), EXPECTED)


@pytest.mark.parametrize("data", ["rows.csv id_column=key", "rows.parquet id_column=key", "store"])
def test_ids_are_written_beside_the_predictions(data):
    FRAME.to_csv("rows.csv", index=False)
    FRAME.astype({"key": "category"}).to_parquet("rows.parquet", row_group_size=70)
    if data == "store":
        run("bin rows.csv -o store label=none id_column=key chunk_rows=128")
    run(f"predict model.txt {data} -o out.txt")
    ids, predictions = zip(*(line.split("\t") for line in Path("out.txt").read_text().splitlines()), strict=True)
    assert list(ids) == ["007", r"tab\there", r"two\nlines", r"back\\slash", r"sep\u2028", *IDS[5:]]
    assert list(map(float, predictions)) == EXPECTED.tolist()
    run(f"predict model.txt {data} -o out.parquet")
    assert pq.read_table("out.parquet").to_pydict() == {"key": IDS, "prediction": EXPECTED.tolist()}


def test_an_id_that_the_data_lacks_is_an_error():
    FRAME.assign(prediction=np.arange(300)).to_parquet("rows.parquet")
    run("bin rows.parquet -o store label=none keep_columns=key,prediction")
    for data in ("store", "rows.parquet"):
        assert "name" in error_of(call("predict", "model.txt", data, "-o", "out.parquet", "id_column=name"))
        assert not Path("out.parquet").exists()
        run(f"predict model.txt {data} -o ids.parquet id_column=prediction")
        assert pq.read_table("ids.parquet").to_pydict() == {"id": list(range(300)), "prediction": EXPECTED.tolist()}


@pytest.mark.parametrize("name", ["rows.csv", "rows.parquet"])
def test_bad_rows_keep_their_places(name):
    bad, frame = [0, 140, 141, 299], FRAME.astype({"a": str})
    frame.loc[bad, "a"] = "12x"
    getattr(frame, f"to_{name[5:]}")(name, index=False)
    assert "12x" in error_of(call("predict", "model.txt", name, "-o", "out.txt"))

    is_bad = np.isin(np.arange(300), bad)
    assert "4 rows could not be read" in run(f"predict model.txt {name} -o out.txt bad_rows=skip").stderr
    np.testing.assert_array_equal(np.loadtxt("out.txt"), np.where(is_bad, np.nan, EXPECTED))
    run(f"predict model.txt {name} -o out.parquet bad_rows=skip id_column=key")
    assert pq.read_table("out.parquet")["key"].to_pylist() == np.where(is_bad, None, IDS).tolist()

    assert "4 had fields read as missing" in run(f"predict model.txt {name} -o out.txt bad_rows=missing").stderr
    mended = np.where(is_bad[:, None] & (np.arange(5) == 0), np.nan, TABLE)
    np.testing.assert_array_equal(np.loadtxt("out.txt"), THEIRS.predict(mended))


def test_a_store_that_skipped_rows_says_so():
    FRAME.assign(y=[np.nan, *range(299)]).to_parquet("rows.parquet")
    run("bin rows.parquet -o store label=y keep_columns=key missing_label=skip")
    assert "lacks 1 row(s) of its input" in run("predict model.txt store -o out.txt").stderr
    assert np.isnan(np.loadtxt("out.txt")).tolist() == [True] + [False] * 299


def test_awkward_column_names_stay_distinct_from_the_file_to_the_predictions():
    names = ["price[usd]", "a b", "a_b"]
    frame = pd.DataFrame(TABLE[:, :3], columns=names)
    frame.assign(y=TABLE[:, :3] @ [1, 2, 4]).to_csv("train.csv", index=False)
    frame[names[::-1]].to_csv("reordered.csv", index=False)
    frame[names[:2]].to_csv("lacking.csv", index=False)
    run("train train.csv -o ours.txt label=y num_iterations=3 device_type=cpu")
    assert Booster(model_file="ours.txt").feature_name() == names
    run("predict ours.txt reordered.csv -o out.txt")
    np.testing.assert_array_equal(np.loadtxt("out.txt"), lightgbm.Booster(model_file="ours.txt").predict(TABLE[:, :3]))
    assert "no column 'a_b'" in error_of(call("predict", "ours.txt", "lacking.csv", "-o", "out.txt"))


@pytest.mark.parametrize(
    ("parameter", "option", "column"),
    [("predict_leaf_index", "pred_leaf", "leaves"), ("predict_contrib", "pred_contrib", "contributions")],
)
def test_leaves_and_contributions(parameter, option, column):
    expected = THEIRS.predict(TABLE, **{option: True})
    FRAME.to_parquet("rows.parquet")
    run(f"predict model.txt rows.parquet -o out.txt {parameter}=true")
    np.testing.assert_allclose(np.loadtxt("out.txt", expected.dtype, delimiter="\t"), expected, atol=1e-12)
    run(f"predict model.txt rows.parquet -o out.parquet {parameter}=true id_column=key")
    written = pd.read_parquet("out.parquet")
    assert (list(written), list(written.key)) == (["key", column], IDS)
    np.testing.assert_array_equal(np.stack(written[column]), np.loadtxt("out.txt", expected.dtype), strict=True)


@pytest.mark.parametrize("objective", [{"objective": "regression"}, {"objective": "multiclass", "num_class": 3}])
def test_predictions_are_written_as_lightgbm_writes_them(objective):
    features, label = write_table("table.csv", classes=3)
    np.savetxt("plain.csv", np.column_stack([label, features]), "%g", ",")
    model = lightgbm.train({**objective, "verbosity": -1, "num_threads": 1}, lightgbm.Dataset(features, label), 6)
    model.save_model("model.txt")
    run("predict model.txt plain.csv -o out.txt raw_score=true start_iteration_predict=1 num_iteration_predict=4")
    expected = model.predict(features, raw_score=True, start_iteration=1, num_iteration=4).reshape(len(label), -1)
    assert Path("out.txt").read_text().splitlines() == ["\t".join(f"{value:.17g}" for value in row) for row in expected]
