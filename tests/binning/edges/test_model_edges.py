import lightgbm
import numpy as np
import pandas as pd
import pytest

import oocgbm
from oocgbm.errors import InputError

SMALL = {"num_leaves": 8, "min_data_in_leaf": 3, "min_data_per_group": 3, "cat_smooth": 1, "verbosity": -1}


def draw(rows, seed):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(size=(rows, 3)) * (random.random((rows, 3)) < 0.8), columns=list("abc"))
    frame["code"], frame["town"] = random.integers(0, 30, rows), pd.Categorical(random.choice(list("pqrstuvw"), rows))
    labels = frame["a"] + (frame["b"] == 0) + frame["code"] % 3 + frame["town"].cat.codes % 2
    absent = random.random(rows) < 0.2
    frame.loc[absent, "c"] = np.nan
    return frame, labels + 3 * absent


@pytest.mark.parametrize("trainer", [lightgbm, oocgbm])
@pytest.mark.parametrize("binning", [{}, {"max_bin": 4, "use_missing": False}])
def test_a_model_predicts_the_same_from_the_store_as_from_the_values(binned, tmp_path, trainer, binning):
    model = trainer.train(SMALL, trainer.Dataset(*draw(600, 0), categorical_feature=["code", "town"]), 20)
    model.save_model(tmp_path / "model.txt")
    frame = draw(40, 1)[0]
    store, booster = (
        binned(frame, input_model=tmp_path / "model.txt", **binning),
        oocgbm.Booster(model_file=tmp_path / "model.txt"),
    )
    np.testing.assert_allclose(booster.predict(store.path), model.predict(frame), 1e-12)
    with pytest.raises(InputError, match="input_model="):
        booster.predict(binned(frame, **binning).path)


def test_zero_as_missing_and_edges_that_stay_within_max_bin(binned, tmp_path):
    frame, labels = draw(2000, 0)
    values = frame[["a", "b", "c"]].to_numpy()
    model = lightgbm.train(SMALL | {"zero_as_missing": True}, lightgbm.Dataset(values[:500], labels[:500]), 10)
    model.save_model(tmp_path / "model.txt")
    store = binned(values, input_model=tmp_path / "model.txt")
    assert store.features.num_bins.tolist() == [255] * 3
    predictions = oocgbm.Booster(model_file=tmp_path / "model.txt").predict(store.path)
    np.testing.assert_allclose(predictions, model.predict(values), 1e-12)


def test_a_model_without_splits_needs_nothing(binned, tmp_path):
    values = np.arange(8.0).reshape(4, 2)
    oocgbm.train({"verbosity": -1}, oocgbm.Dataset(values, [1, 1, 1, 1]), 1).save_model(tmp_path / "model.txt")
    assert binned(values, input_model=tmp_path / "model.txt").features.same_bins(binned(values).features)


def test_the_training_data_keeps_its_own_bins(binned, tmp_path):
    frame, labels = draw(600, 0)
    store = binned((frame, labels), categorical_feature="code")
    oocgbm.train(SMALL, oocgbm.Dataset(store.path), 5).save_model(tmp_path / "model.txt")
    assert binned(frame, input_model=tmp_path / "model.txt").features.same_bins(store.features)


@pytest.mark.parametrize(
    ("change", "params", "message"),
    [
        ({}, {"ignore_column": "a"}, "uses the column 'a', which is ignored"),
        ({"a": "text"}, {}, "has text in the column 'a'"),
    ],
)
def test_data_that_the_model_cannot_take_is_refused(binned, tmp_path, change, params, message):
    frame, labels = draw(100, 0)
    frame = frame[["a", "b"]]
    lightgbm.train(SMALL, lightgbm.Dataset(frame, labels), 2).save_model(tmp_path / "model.txt")
    with pytest.raises(InputError, match=message):
        binned(frame.assign(**change), input_model=tmp_path / "model.txt", **params)
