"""Labels of text with any number of classes give the model of the same labels as numbers, however they come."""

import json

import lightgbm
import numpy as np
import pandas as pd
import pytest

import oocgbm
from command_line import call, error_of, succeeded
from oocgbm import Booster, Dataset, InputError, LGBMClassifier, build_store
from oocgbm_storage import Store
from training_samples import mixed_table, trees_of

CLASSES = ["setosa", "versicolor", "virginica"]
X, Y = mixed_table(300, 3, 0, classes=3)
FRAME = pd.DataFrame(X, columns=list("abc"))
NAMES = np.array(["Setosa", "versicolor", "virginica"])[Y.astype(int)]
TABLE = pd.concat([pd.Series(NAMES, name="species"), FRAME], axis=1)
QUIET = {"num_leaves": 4, "verbosity": -1, "device_type": "cpu"}
MULTICLASS = QUIET | {"objective": "multiclass", "num_class": 3}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classes")
    TABLE.to_csv(folder / "all.csv", index=False)
    TABLE.to_parquet(folder / "all.parquet", row_group_size=7)
    TABLE[Y > 0].to_csv(folder / "some.csv", index=False)
    TABLE.replace("Setosa", "rose").to_csv(folder / "other.csv", index=False)
    build_store(folder / "all.csv", folder / "store", {"verbosity": -1})
    build_store(folder / "all.csv", folder / "kept", {"label": "none", "keep_columns": "species", "verbosity": -1})
    return folder


def training_set(folder, form):
    if form == "array":
        return Dataset(FRAME, NAMES)
    data = TABLE.astype({"species": "category"}) if form == "frame" else folder / form
    return Dataset(data, params={"label": "species"})


@pytest.mark.parametrize("form", ["all.csv", "all.parquet", "frame", "array", "store", "kept"])
def test_classes_are_sorted_and_kept_in_the_model(folder, form):
    some = [Dataset(folder / "some.csv"), Dataset(FRAME[Y > 0], NAMES[Y > 0])][form == "array"]
    booster = oocgbm.train(MULTICLASS, training_set(folder, form), 2, [some])
    theirs = lightgbm.train(MULTICLASS, lightgbm.Dataset(FRAME, Y), 2)
    predictions = lightgbm.Booster(model_str=booster.model_to_string()).predict(FRAME)
    np.testing.assert_allclose(predictions, theirs.predict(FRAME), 1e-6)
    assert Booster(model_str=booster.model_to_string()).label_classes() == CLASSES
    losses = -np.log(predictions[np.arange(300), Y.astype(int)])
    assert booster.best_score["valid_0"]["multi_logloss"] == pytest.approx(losses[Y > 0].mean())


@pytest.mark.parametrize("form", ["store", "array", "kept"])
def test_validation_data_with_a_new_class_is_refused(folder, form):
    other = [Dataset(folder / "other.csv"), Dataset(FRAME, np.where(Y == 0, "rose", NAMES))][form == "array"]
    with pytest.raises(InputError, match=r"'rose'.* are 'setosa', 'versicolor' and 'virginica'"):
        oocgbm.train(MULTICLASS, training_set(folder, form), 1, [other])


def test_appended_rows_may_hold_some_of_the_classes(folder, tmp_path):
    succeeded(call("bin", folder / "all.csv", "-o", tmp_path / "store"))
    assert "the label is 'rose'" in error_of(call("bin", folder / "other.csv", "-o", tmp_path / "store", "append=true"))
    succeeded(call("bin", folder / "some.csv", "-o", tmp_path / "store", "append=true"))
    np.testing.assert_array_equal(Store.open(tmp_path / "store").read_column("label"), np.r_[Y, Y[Y > 0]])


def test_a_continued_model_numbers_the_classes(folder):
    first = oocgbm.train(MULTICLASS, Dataset(folder / "store"), 1)
    booster = oocgbm.train(MULTICLASS, Dataset(folder / "some.csv"), 1, init_model=first)
    expected = oocgbm.train(MULTICLASS, Dataset(FRAME[Y > 0], Y[Y > 0]), 1, init_model=first)
    assert (trees_of(booster), booster.label_classes()) == (trees_of(expected), CLASSES)
    with pytest.raises(InputError, match="those of input_model are 'setosa', 'versicolor' and 'virginica'"):
        oocgbm.train(MULTICLASS, Dataset(folder / "other.csv"), 1, init_model=first)


def test_rows_may_leave_two_classes(folder):
    params, rows = QUIET | {"objective": "binary"}, {"rows": "species!=setosa"}
    numbers = Dataset(folder / "store", Y == 2).subset(Y > 0)
    booster = oocgbm.train(params | rows, Dataset(folder / "store"), 2)
    assert (trees_of(booster), booster.label_classes()) == (trees_of(oocgbm.train(params, numbers, 2)), CLASSES[1:])
    assert oocgbm.cv(params | rows, Dataset(folder / "store"), 1, nfold=2) == oocgbm.cv(params, numbers, 1, nfold=2)


def test_a_resumed_run_and_info_have_the_classes(folder, tmp_path):
    words = ["train", folder / "store", "-o", tmp_path / "model", "objective=multiclass", "num_class=3"]
    for rounds in (1, 2):
        succeeded(call(*words, f"num_trees={rounds}", f"checkpoint_dir={tmp_path / 'checkpoints'}"))
    assert json.loads(call("info", tmp_path / "model", "--json").stdout)["label_classes"] == CLASSES
    for command, path in (("info", folder / "store"), ("info", tmp_path / "model"), ("inspect", tmp_path / "model")):
        assert "0 is setosa, 1 is versicolor, 2 is virginica" in call(command, path).stdout


@pytest.mark.parametrize("words", [[], ["objective=binary"], ["objective=multiclass", "num_class=4"]])
def test_an_objective_must_have_as_many_classes(folder, tmp_path, words):
    error = error_of(call("train", folder / "store", "-o", tmp_path / "model", *words))
    assert "3 classes 'setosa', 'versicolor' and 'virginica'" in error
    assert "give objective=multiclass num_class=3" in error


def test_the_classifier_names_the_classes_of_a_store(folder):
    model = LGBMClassifier(n_estimators=2, **QUIET).fit(folder / "store", eval_X=folder / "some.csv")
    expected = LGBMClassifier(n_estimators=2, **QUIET).fit(FRAME, np.char.lower(NAMES))
    assert model.classes_.tolist() == model.booster_.label_classes() == CLASSES
    np.testing.assert_array_equal(model.predict(FRAME), expected.predict(FRAME))
    assert model.score(folder / "some.csv") == expected.score(FRAME[Y > 0], NAMES[Y > 0])


@pytest.mark.parametrize("labels", [np.where(Y == 0, "unpaid", "paid"), np.where(Y == 0, "Unpaid", "Paid")])
def test_the_classifier_refuses_a_model_with_its_classes_in_another_order(labels):
    first = oocgbm.train(QUIET | {"objective": "binary"}, Dataset(FRAME, labels), 1)
    with pytest.raises(InputError, match=r"init_model has the classes \['unpaid', 'paid'\]"):
        LGBMClassifier(n_estimators=1, **QUIET).fit(FRAME, labels, init_model=first)


def test_classes_are_limited_to_a_thousand(tmp_path):
    names, batches = np.array([f"text {number:04}" for number in range(5000)]), []

    def in_batches(labels):
        for batch in labels.reshape(-1, 100):
            batches.append(batch)
            yield np.arange(100.0)[:, None], batch

    with pytest.raises(InputError, match="with 'text 1000' the labels have over 1,000 different texts"):
        build_store(lambda: in_batches(names), tmp_path / "store")
    assert len(batches) < 15
    build_store(lambda: in_batches(names[999::-1]), tmp_path / "store")
    np.testing.assert_array_equal(Store.open(tmp_path / "store").read_column("label"), np.arange(1000)[::-1])
