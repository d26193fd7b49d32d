"""Bin once: what a run can choose on a store gives the model of a store that was binned for it."""

import copy

import numpy as np
import pandas as pd
import pytest

import oocgbm
from oocgbm import Booster, Dataset, InputError, ParameterError, build_store
from oocgbm.datasets.subset import restricted

ROWS = 400
KEPT = ["id", "y", "y2", "answer", "w", "part", "gappy"]
QUIET = {"device_type": "cpu", "verbosity": -1, "num_leaves": 5, "min_data_in_leaf": 5}


def make_frame(seed):
    random = np.random.default_rng(seed)
    a, b, c = random.normal(size=(3, ROWS)).round(2)
    part = np.array(["train", "train", "test"])[np.arange(ROWS) % 3]
    return pd.DataFrame(
        {
            "y": a + b,
            "id": 2**53 + np.arange(ROWS),
            "a": a,
            "y2": b * c,
            "b": b,
            "answer": np.where(c + a > 0, "Yes", "no"),
            "w": random.integers(1, 5, ROWS),
            "colour": np.where(a + b > 0, "red", "blue"),
            "c": c,
            "part": part,
            "gappy": np.where(part == "train", c, np.nan),
        }
    )


FRAME, VALID = make_frame(0), make_frame(1)


def keeping(label):
    return {"label": label, "keep_columns": [name for name in KEPT if name != label], "verbosity": -1}


@pytest.fixture(scope="module", params=["csv", "parquet"])
def folder(request, tmp_path_factory):
    """Kept columns are text from one format, and typed from the other."""
    folder = tmp_path_factory.mktemp(request.param)
    for name, frame in (("train", FRAME), ("valid", VALID)):
        getattr(frame, f"to_{request.param}")(folder / name, index=False)
    build_store(folder / "train", folder / "store", keeping("y"))
    build_store(folder / "valid", folder / "valid_store", {"reference": folder / "store", "verbosity": -1})
    return folder


# For tests that read no kept values, or to which their type makes no difference.
one_format = pytest.mark.parametrize("folder", ["csv"], indirect=True)


def text_of(data, **params):
    return oocgbm.train(QUIET | params, Dataset(data), 3).model_to_string()


@pytest.mark.parametrize(("label", "objective"), [("y2", "regression"), ("answer", "binary")])
def test_a_kept_label_gives_the_model_of_a_fresh_store(folder, label, objective):
    fresh = text_of(folder / "train", objective=objective, **keeping(label))
    assert text_of(folder / "store", objective=objective, label=label) == fresh
    assert text_of(folder / "store", objective=objective, label=FRAME.columns.get_loc(label)) == fresh
    assert Booster(model_str=fresh).label_classes() == (["no", "yes"] if label == "answer" else [])


def test_a_kept_weight_gives_the_model_of_the_same_weights_as_an_array(folder):
    weighted = oocgbm.train(QUIET, Dataset(folder / "store", weight=FRAME["w"]), 3).model_to_string()
    assert text_of(folder / "store", weight="w") == weighted != text_of(folder / "store")


@one_format
def test_each_run_makes_its_own_choice(folder):
    data = Dataset(folder / "store")
    for settings in ({"label": "y2"}, {"ignore_column": "a"}, {}):
        assert oocgbm.train(QUIET | settings, data, 3).model_to_string() == text_of(folder / "store", **settings)
    chosen = Dataset(folder / "store", params={"label": "y2"}).construct()
    np.testing.assert_array_equal(copy.deepcopy(chosen).subset([3, 5]).get_label(), FRAME["y2"][[3, 5]])


@pytest.mark.parametrize("valid", ["valid", "valid_store"])
def test_validation_data_follows_the_choice(folder, valid):
    settings = QUIET | {"objective": "binary", "label": "answer", "weight": "w", "metric": "l2"}
    booster = oocgbm.train(settings, Dataset(folder / "store"), 3, [Dataset(folder / valid)])
    expected = np.average((booster.predict(VALID) - (VALID["answer"] == "Yes")) ** 2, weights=VALID["w"])
    assert booster.best_score["valid_0"]["l2"] == pytest.approx(expected)


def test_validation_data_with_one_class_takes_the_classes_of_the_training_data(folder):
    train_set = Dataset(folder / "store", params={"label": "answer"})
    assert train_set.create_valid(VALID[VALID["answer"] == "Yes"]).get_label().all()
    with pytest.raises(InputError, match=r"row 0 .* the label is 'maybe', but the classes .* are 'no' and 'yes'"):
        train_set.create_valid(VALID.assign(answer="maybe")).get_label()
    with pytest.raises(ParameterError, match="label_column=name:answer was given, but the validation data lacks it"):
        train_set.create_valid(VALID.drop(columns="answer")).construct()


@one_format
@pytest.mark.parametrize(
    ("ignored", "settings"),
    [("a", {"feature_fraction": 0.6}), ("colour,c", {"working_set_features": 2}), ("1,6", {"feature_fraction": 0.6})],
)
def test_ignore_column_gives_the_model_of_a_fresh_store(folder, ignored, settings):
    fresh = text_of(folder / "train", ignore_column=ignored, **settings, **keeping("y"))
    assert (
        text_of(folder / "store", ignore_column=ignored, **settings) == fresh != text_of(folder / "store", **settings)
    )


@one_format
def test_ignore_column_holds_beside_valid_rows(folder):
    booster = Booster(model_str=text_of(folder / "store", ignore_column="a", rows="0:300", valid_rows="300:"))
    assert booster.feature_importance()[booster.feature_name().index("a")] == 0


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("part==test", FRAME["part"] == "test"),
        ("part != test", FRAME["part"] != "test"),
        ("w==2.0", FRAME["w"] == 2),
        ("gappy==NA", FRAME["gappy"].isna()),
        (f"id=={2**53 + 1}", FRAME.index == 1),
    ],
)
def test_rows_are_chosen_by_a_kept_column(folder, condition, expected):
    params = oocgbm.params.Params.parse({"rows": condition})
    np.testing.assert_array_equal(
        restricted(Dataset(folder / "store"), condition, params).get_label(), FRAME["y"][expected]
    )


def test_only_the_rows_in_use_need_a_label(folder):
    with pytest.raises(InputError, match=r"column 'gappy', row 2 \(counting from 0\): the label is missing"):
        text_of(folder / "store", label="gappy")
    filled = oocgbm.train(QUIET | {"rows": "part==train"}, Dataset(folder / "store", FRAME["c"]), 3)
    gappy = Booster(model_str=text_of(folder / "store", label="gappy", rows="gappy!=NA"))
    np.testing.assert_array_equal(gappy.predict(FRAME), filled.predict(FRAME))
    assert oocgbm.cv(QUIET | {"label": "gappy", "rows": "gappy!=NA"}, Dataset(folder / "store"), 1, nfold=2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weight": "y2"}, r"column 'y2', row \d+ .*: the weight is -"),
        ({"weight": "part"}, "column 'part', row 0 .*: the weight 'train' is not a number"),
        ({"label": "a"}, "label_column=name:a was given, .* keeps only 'id', 'y2'"),
        ({"rows": "a==1"}, "'a' is a feature, which is binned; rows can be chosen by label, y, id"),
        ({"rows": "part==other"}, "selects no rows"),
    ],
)
def test_a_bad_choice_is_named(folder, settings, message):
    with pytest.raises(InputError, match=message):
        text_of(folder / "store", **settings)


@one_format
def test_a_store_without_a_label_predicts_and_can_be_given_one(folder, tmp_path):
    build_store(folder / "train", tmp_path / "store", keeping("none"))
    with pytest.raises(InputError, match="has no labels"):
        text_of(tmp_path / "store")
    assert text_of(tmp_path / "store", label="y") == text_of(folder / "store")
    booster = oocgbm.train(QUIET | {"label": "y2"}, Dataset(folder / "store"), 3)
    bare = {"reference": folder / "store", "label": "none", "verbosity": -1}
    build_store(VALID[["a", "b", "c", "colour"]], tmp_path / "bare", bare)
    np.testing.assert_array_equal(booster.predict(Dataset(tmp_path / "bare")), booster.predict(VALID))
