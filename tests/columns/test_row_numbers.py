"""Row numbers are neither a feature nor the label, and a later table's columns keep their roles."""

import numpy as np
import pandas as pd
import pytest

import oocgbm
from command_line import call, error_of, succeeded
from oocgbm.errors import InputError
from oocgbm_storage import Store
from training_samples import trees_of
from two_leaves import ONE_TREE, WORDS, fit, predicted, valid_loss, write_rows

# Sorted by label, so that the row number would be a better feature than x.
FRAME = pd.DataFrame({"y": [0] * 20 + [8] * 20, "x": [0] * 19 + [1] * 21})


def with_first(name, start=0):
    return pd.concat([pd.DataFrame({name: np.arange(start, start + 40)}), FRAME], axis=1)


WRITERS = {
    "pandas": FRAME.to_csv,
    "R": lambda path: with_first("", 1).astype({"": str}).to_csv(path, index=False, quoting=2),
    "row names": FRAME.set_axis([f"car {row}" for row in range(40)]).to_csv,
    "two levels": FRAME.set_axis(pd.MultiIndex.from_product([range(2), range(20)])).to_csv,
    "round trip": with_first("Unnamed: 0").to_csv,
    "readr": lambda path: with_first("...1", 1).to_csv(path, index=False),
    "read.csv": with_first("X", 1).to_csv,
    "reset_index": lambda path: FRAME.reset_index().to_parquet(path),
    "Arrow": lambda path: FRAME.assign(__index_level_0__=range(40)).to_csv(path, index=False),
}


@pytest.fixture(scope="module")
def unnumbered(tmp_path_factory):
    """The frame's file without row numbers, its store, its model and that model's loss."""
    folder = tmp_path_factory.mktemp("unnumbered")
    FRAME.to_csv(clean := folder / "clean.csv", index=False)
    oocgbm.build_store(clean, folder / "s", ONE_TREE)
    return clean, folder / "s", fit(clean), valid_loss(clean, clean)


@pytest.mark.parametrize("writer", WRITERS)
def test_row_numbers_are_no_feature(tmp_path, unnumbered, writer):
    clean, store, expected, loss = unnumbered
    WRITERS[writer](numbered := tmp_path / "numbered")
    model, predictions = fit(numbered, label_column="y"), predicted(expected, clean)
    assert (model.feature_name(), trees_of(model)) == (["x"], trees_of(expected))
    assert predicted(expected, numbered) == predictions
    for data in (numbered, clean, FRAME[["x"]].to_numpy()):
        assert predicted(model, data) == predictions
    assert valid_loss(store, numbered) == valid_loss(numbered, clean, label="y") == loss


def test_a_frame_keeps_its_shape_but_its_row_numbers_are_not_used():
    model = fit(with_first("Unnamed: 0").drop(columns="y"), FRAME["y"])
    assert model.feature_importance().tolist() == [0, 1]


@pytest.mark.parametrize("frame", [with_first("X")[["X", "y"]], with_first("index").assign(index=FRAME["y"])])
def test_a_feature_may_have_the_name_of_row_numbers(tmp_path, frame):
    frame.to_csv(tmp_path / "a.csv", index=False)
    assert predicted(fit(tmp_path / "a.csv", label_column="y"), frame) == FRAME["y"].tolist()


@pytest.mark.parametrize("values", [(0.5, 1), (-1, 1), (np.nan, 1)])
def test_a_measurement_without_a_name_is_a_feature(tmp_path, values):
    frame = pd.DataFrame({"": np.repeat(values, 20), "y": FRAME["y"], "x": 0})
    frame.to_csv(path := tmp_path / "a.csv", index=False)
    assert predicted(fit(path, label_column="y"), path) == FRAME["y"].tolist()
    assert valid_loss(path, path, label="y") == 0
    read = pd.read_csv(path).drop(columns="y")
    for data in (read, lambda: iter([read[:30], read[30:]])):
        assert predicted(fit(data, FRAME["y"]), read) == FRAME["y"].tolist()


def test_row_numbers_that_a_parameter_or_a_model_names_keep_their_place(tmp_path):
    FRAME.to_csv(data := tmp_path / "a.csv")
    assert fit(data, label_column="y", ignore_column=0).feature_name() == ["Column_0", "x"]
    model = fit(with_first("Column_0").drop(columns="y"), FRAME["y"])
    assert predicted(model, data) == FRAME["y"].tolist()
    model.save_model(tmp_path / "model.txt")
    oocgbm.build_store(data, tmp_path / "s", {"label": "y", "input_model": tmp_path / "model.txt"})
    assert predicted(model, tmp_path / "s") == FRAME["y"].tolist()


def test_columns_after_row_numbers_keep_their_roles_by_position(tmp_path):
    frame = FRAME.assign(w=2, z=[1, 2] * 20)
    frame.to_csv(tmp_path / "a.csv")
    oocgbm.build_store(tmp_path / "a.csv", tmp_path / "s", ONE_TREE | {"label": "y", "weight": "w"})
    model = fit(tmp_path / "s", ignore_column=3)
    assert model.dump_model()["feature_infos"].keys() == {"x"}
    for index in (True, False):
        frame.to_csv(later := tmp_path / f"{index}.csv", header=False, index=index)
        assert predicted(model, later) == predicted(model, frame)
        assert valid_loss(tmp_path / "s", later) == valid_loss(tmp_path / "s", tmp_path / "a.csv")


DOUBTFUL = {
    "running numbers": lambda path: FRAME.to_csv(path, header=False),
    "running numbers,": lambda path: FRAME.sample(frac=1, random_state=0).to_csv(path, header=False),
    "running numbers, like": lambda path: with_first("n", 1001).rename(columns={"y": "z"}).to_parquet(path),
    "named like an id": lambda path: with_first("id", 1001).rename(columns={"y": "target"}).to_csv(path, index=False),
    "no name": FRAME.to_csv,
    "dates": lambda path: write_rows(path, "day,x,sales", "2020-01-01,0,0", "2020-01-02,1,8"),
    "label=y": lambda path: write_rows(path, "a,b,y", "1,0,0", "2,1,8"),
    "label=target": lambda path: write_rows(path, "a,b,target", "1,0,0", "2,1,8"),
}


@pytest.mark.parametrize("doubt", DOUBTFUL)
def test_a_doubtful_default_label_is_refused(tmp_path, doubt):
    DOUBTFUL[doubt](tmp_path / "data")
    words = ["train", tmp_path / "data", "-o", tmp_path / "model.txt", *WORDS]
    said = error_of(call(*words))
    assert (doubt in said, "label=0" in said) == (True, True)
    succeeded(call(*words, "label=0"))


@pytest.mark.parametrize("header", [None, "price,x,y", "a,y,b", "class_id,a,b", "survived,class,age", "y,id,target"])
def test_an_ordinary_first_column_is_the_label(tmp_path, header):
    path = write_rows(tmp_path / "a.csv", header, "0,0,5", "8,1,5")
    assert predicted(fit(path), path)[:2] == [0, 8]


def test_distinct_prices_are_a_label(tmp_path):
    prices = np.random.default_rng(0).choice(500_000, 300, replace=False)
    np.savetxt(tmp_path / "a.csv", np.c_[prices, prices % 7], "%d", ",")
    assert oocgbm.Dataset(tmp_path / "a.csv").get_label().tolist() == prices.tolist()


def test_an_id_is_not_read_as_a_feature(tmp_path):
    train = write_rows(tmp_path / "a.csv", None, "0,0,7", "8,1,0")
    model, unlabelled = fit(train, id_column=1), write_rows(tmp_path / "b.csv", None, "0,7", "1,0", times=1)
    with pytest.raises(InputError, match="id_column="):
        model.predict(unlabelled)
    assert predicted(model, unlabelled, id_column=1) == predicted(model, unlabelled, label="none") == [0, 8]
    assert predicted(model, train)[:2] == predicted(model, np.array([[0, 7], [1, 0]])) == [0, 8]
    assert predicted(model, write_rows(tmp_path / "c.csv", None, "5,0", "0,1", times=1), label=0) == [0, 8]


def test_a_spare_column_needs_no_name_where_the_id_and_the_label_are_neighbours(tmp_path):
    model = fit(write_rows(tmp_path / "a.csv", None, "7,0,0", "0,8,1"), label_column=1, id_column=0)
    assert predicted(model, write_rows(tmp_path / "b.csv", None, "7,0", "0,1", times=1)) == [0, 8]


def test_a_categorical_feature_that_counts_the_label_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"categorical_feature=1 counts from 0.*beside the label"):
        fit(write_rows(tmp_path / "a.csv", "y,code", "0,0", "8,1"), categorical_feature=1)


@pytest.mark.parametrize("role", ["weight_column", "init_score_column"])
def test_validation_data_needs_the_stores_weights_and_initial_scores(tmp_path, role):
    train = write_rows(tmp_path / "a.csv", "y,x,w", "0,0,1", "8,1,3")
    valid, store = write_rows(tmp_path / "b.csv", "y,x", "0,0", "8,1"), tmp_path / "s"
    succeeded(call("bin", train, "-o", store, f"{role}=w", "min_data_in_bin=1"))
    succeeded(call("bin", valid, "-o", tmp_path / "lacking", f"reference={store}"))
    succeeded(call("bin", valid, "-o", tmp_path / "none", f"reference={store}", f"{role}=none"))
    words = ["train", store, "-o", tmp_path / "model.txt", *WORDS]
    for data in (valid, tmp_path / "lacking"):
        said = error_of(call(*words, f"valid={data}"))
        assert (f"{role}=name:w" in said, f"{role}=none" in said) == (True, True)
    succeeded(call(*words, f"valid={tmp_path / 'none'}"))
    without = oocgbm.Dataset(valid, params={role: "none"})
    assert valid_loss(store, without) == (0 if role == "weight_column" else 5)


def test_weights_in_an_array_need_none_in_validation_but_initial_scores_do():
    x, y = FRAME[["y"]].to_numpy(), FRAME["y"]
    assert valid_loss(oocgbm.Dataset(x, y, weight=y + 1), oocgbm.Dataset(x, y)) == 0
    with pytest.raises(InputError, match="no initial scores"):
        valid_loss(oocgbm.Dataset(x, y, init_score=np.ones(40)), oocgbm.Dataset(x, y))
    assert valid_loss(oocgbm.Dataset(x, y, init_score=np.ones(40)), oocgbm.Dataset(x, y).set_init_score(None)) == 1


def test_a_weight_that_is_also_kept_reaches_the_validation_data(tmp_path):
    train = write_rows(tmp_path / "a.csv", "y,x,w", "0,0,1", "8,1,3")
    oocgbm.build_store(train, tmp_path / "s", {"weight": "w", "keep_columns": "w"})
    oocgbm.build_store(train, tmp_path / "v", {"reference": tmp_path / "s"})
    assert Store.open(tmp_path / "v").read_column("weight", 0, 2).tolist() == [1, 3]
