"""Categorical models: ours and LightGBM's, from names and from codes, from raw data and from stores."""

import json

import dask.dataframe
import lightgbm
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import oocgbm
from command_line import call, succeeded
from lightgbm_models import awkward_table, train_lightgbm
from oocgbm import Booster, Dataset, InputError, build_store
from oocgbm.columns.store_forest import trees_for_store
from oocgbm.model import Model
from oocgbm.model.text_writer import model_text
from oocgbm_storage import Store

NAMES = ["red", "a=b=c", "two\nlines", 'say "hi"', "[bold]x[/]", "\x1b[2J", "Tree=0", "end of trees", "é\u2028中", "\\"]
PARAMS = {"device_type": "cpu", "verbosity": -1, "num_leaves": 8, "min_data_per_group": 5, "learning_rate": 0.5}


def make_frame(rows=1200, seed=0):
    random = np.random.default_rng(seed)
    name, size, code = (random.integers(count, size=rows) for count in (len(NAMES), 3, 40))
    frame = pd.DataFrame(
        {
            "x": random.normal(size=rows).round(2),
            "name": np.where(random.random(rows) < 0.1, None, np.array(NAMES, object)[name]),
            "size": pd.Categorical(np.array([30, 10, 20])[size]),
            "code": 3 * code,
        }
    )
    return frame, frame["x"] + 2 * (name % 3 == 1) + (size == 2) + (code % 2) + random.normal(size=rows) / 9


FRAME, SIGNAL = make_frame()
UNSEEN = make_frame(300, 1)[0]
UNSEEN.loc[::7, "name"], UNSEEN.loc[::5, "code"] = "never seen", 1


def as_categories(frame):
    return frame.astype({"name": "category"})


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    """The model as it is loaded from its file, and its training store."""
    folder = tmp_path_factory.mktemp("ours")
    build_store((FRAME, SIGNAL), folder / "store", {"categorical_feature": "code", "verbosity": -1})
    oocgbm.train(PARAMS, Dataset(folder / "store"), 10).save_model(folder / "model.txt")
    booster = Booster(model_file=folder / "model.txt")
    assert booster.feature_importance().all()
    return booster, folder


def test_names_come_back_from_the_file_whatever_they_hold(ours):
    codes = ours[0].category_codes()
    assert {name: sorted(values) for name, values in codes.items()} == {
        "name": sorted(NAMES),
        "size": ["10", "20", "30"],
    }
    assert json.loads(succeeded(call("info", ours[1] / "model.txt", "--json")).stdout)["category_codes"] == codes
    assert "\x1b" not in succeeded(call("info", ours[1] / "model.txt")).stdout


def test_lightgbm_predicts_the_same_from_codes_and_from_category_columns(ours):
    booster, folder = ours
    theirs, codes, expected = (
        lightgbm.Booster(model_file=folder / "model.txt"),
        booster.category_codes(),
        booster.predict(UNSEEN),
    )
    coded = UNSEEN.assign(**{name: UNSEEN[name].astype(str).map(codes[name]) for name in codes}).to_numpy(float)
    np.testing.assert_array_equal(theirs.predict(coded), expected)
    np.testing.assert_array_equal(theirs.predict(as_categories(UNSEEN)), expected)
    for matrix in (coded, coded.tolist()):
        with pytest.warns(UserWarning, match=r"own codes.*'name'.*cat\.codes"):
            np.testing.assert_array_equal(booster.predict(matrix), expected)
    # LightGBM drops our header lines when it saves, but keeps pandas_categorical.
    np.testing.assert_array_equal(Booster(model_str=theirs.model_to_string()).predict(as_categories(UNSEEN)), expected)


def test_every_form_of_the_rows_predicts_the_same(ours, tmp_path):
    booster, folder = ours
    reordered = UNSEEN[["code", "size", "name", "x"]]
    reordered.to_csv(tmp_path / "rows.csv", index=False)
    UNSEEN.to_csv(tmp_path / "bare.csv", index=False, header=False)
    as_categories(reordered).to_parquet(tmp_path / "rows.parquet", row_group_size=64)
    build_store(tmp_path / "rows.csv", tmp_path / "store", {"reference": folder / "store", "label": "none"})
    expected = booster.predict(UNSEEN)
    for data in (*(tmp_path / name for name in ("rows.csv", "rows.parquet", "store")), pa.table(reordered)):
        np.testing.assert_array_equal(booster.predict(data), expected)
    np.testing.assert_array_equal(booster.predict(tmp_path / "bare.csv", header=False), expected)
    np.testing.assert_array_equal(booster.predict(folder / "store"), booster.predict(FRAME))


def test_an_unseen_category_goes_where_missing_ones_go(ours):
    rows = FRAME.iloc[:50]
    missing = ours[0].predict(rows.assign(name=None))
    np.testing.assert_array_equal(ours[0].predict(rows.assign(name="never seen")), missing)
    assert any((ours[0].predict(rows.assign(name=name)) != missing).any() for name in NAMES)


def test_codes_in_place_of_names_get_a_warning(ours, caplog):
    ours[0].predict(FRAME)
    assert not caplog.text
    ours[0].predict(FRAME.assign(name=1))
    assert "column 'name' has none of the model's categories" in caplog.text


def test_feature_infos_are_lightgbms(tmp_path):
    table, signal = awkward_table()
    build_store((table, signal), tmp_path / "store", {"categorical_feature": [3, 4], "verbosity": -1})
    text = train_lightgbm(table, signal, 1, dataset={"categorical_feature": [3, 4]}).model_to_string()
    model = Model.for_features(Store.open(tmp_path / "store").features, objective="")
    assert f" {' '.join(model.feature_infos[3:5])} none\n" in text


@pytest.fixture(scope="module")
def theirs():
    return train_lightgbm(as_categories(FRAME), SIGNAL, min_data_per_group=5)


def test_lightgbms_pandas_models_predict_from_frames_files_and_stores(theirs, tmp_path):
    booster = Booster(model_str=theirs.model_to_string())
    UNSEEN.to_csv(tmp_path / "rows.csv", index=False)
    for data in (as_categories(UNSEEN), UNSEEN, UNSEEN[UNSEEN.columns[::-1]], pa.table(UNSEEN), tmp_path / "rows.csv"):
        np.testing.assert_array_equal(booster.predict(data), theirs.predict(as_categories(UNSEEN)))
    build_store((FRAME, SIGNAL), tmp_path / "store", {"verbosity": -1})
    np.testing.assert_array_equal(booster.predict(tmp_path / "store"), theirs.predict(as_categories(FRAME)))
    assert booster.category_codes()["size"] == {10: 0, 20: 1, 30: 2}
    with pytest.raises(InputError, match="2 category columns, but the data has 3"):
        booster.predict(UNSEEN.astype({"code": "category"}))
    with pytest.raises(InputError, match="'name' holds numbers, but the model's categories are text"):
        booster.predict(UNSEEN.assign(name=1))


@pytest.mark.parametrize("ordered", [False, True])
def test_a_pandas_category_that_spells_missing_is_not_misread(ordered):
    frame = pd.DataFrame({"country": pd.Categorical(["NA", "DE", None, "FR"] * 100, ordered=ordered)})
    theirs = train_lightgbm(frame, np.tile([9, 1, 3, 5], 100), min_data_per_group=5)
    booster = Booster(model_str=theirs.model_to_string())
    for data in (frame, dask.dataframe.from_pandas(frame, 2)):
        np.testing.assert_array_equal(booster.predict(data), theirs.predict(frame))
    with pytest.raises(InputError, match=r"'country' cannot be told .* from missing values"):
        booster.predict(pa.table(frame))


def test_lightgbms_coded_categories_fit_a_store_unless_one_has_no_bin(tmp_path):
    table, signal = awkward_table()
    theirs = train_lightgbm(table, signal, dataset={"categorical_feature": [3, 4]}, min_data_per_group=5, cat_smooth=1)
    booster, binning = Booster(model_str=theirs.model_to_string()), {"categorical_feature": [3, 4], "verbosity": -1}
    build_store((table, signal), tmp_path / "same", binning)
    np.testing.assert_array_equal(booster.predict(tmp_path / "same"), theirs.predict(table))
    table[:, 3] += 70
    build_store((table, signal), tmp_path / "other", binning)
    with pytest.raises(InputError, match=r"'Column_3', its category '\d+' has no bin of its own.*bin input_model="):
        booster.predict(tmp_path / "other")
    theirs.save_model(tmp_path / "model.txt")
    build_store((table, signal), tmp_path / "fitted", {"input_model": tmp_path / "model.txt"})
    np.testing.assert_array_equal(booster.predict(tmp_path / "fitted"), theirs.predict(table))


def test_trees_are_recoded_for_a_store_with_other_codes_and_another_order(theirs, tmp_path):
    build_store((FRAME[FRAME.columns[::-1]], SIGNAL), tmp_path / "store", {"verbosity": -1})
    features = Store.open(tmp_path / "store").features
    model = Model.for_features(features, objective="regression")
    model.trees = trees_for_store(Booster(model_str=theirs.model_to_string())._model, features, "the store", {})
    assert model.categories[2] != sorted(NAMES)
    recoded = Booster(model_str=model_text(model))
    np.testing.assert_array_equal(recoded.predict(UNSEEN), theirs.predict(as_categories(UNSEEN)))


@pytest.mark.parametrize(
    "line",
    [
        'category_names={"9":["a"]}',
        'category_names={"1":["a","a"]}',
        'category_names={"1":[1]}',
        'category_names={"1":["\\ud800"]}',
        "category_names=[1]",
        "category_names=" + "[" * 100_000,
        'label_classes=["a"]',
        "label_classes={",
        'column_names=["a"]',
        "pandas_features=9",
        "text_options=[1]",
        "column_record={",
        'column_record={"dates":"9"}',
    ],
    ids=range(13),
)
def test_damaged_names_are_refused(theirs, line):
    with pytest.raises(InputError, match=f"header: {line.partition('=')[0]} is not"):
        Booster(model_str=theirs.model_to_string().replace("feature_infos=", f"{line}\nfeature_infos="))


def test_a_continued_model_keeps_the_names_of_a_feature_that_is_now_ignored(ours):
    booster, folder = ours
    settings = PARAMS | {"input_model": folder / "model.txt", "ignore_column": "name"}
    continued = oocgbm.train(settings, Dataset(folder / "store"), 1)
    np.testing.assert_array_equal(continued.predict(UNSEEN, num_iteration=10), booster.predict(UNSEEN))
