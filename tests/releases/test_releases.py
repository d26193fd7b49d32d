"""The files of each release open, resume and predict as they did. Those in 0.1.0 were written by commit df9c947."""

import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import oocgbm
from oocgbm_storage import Store
from training_samples import trees_of

RELEASES = sorted(facts.parent for facts in Path(__file__).parent.glob("*/facts.json"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def facts(request, tmp_path, monkeypatch):
    """The test runs in a copy of the release's folder."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "release"))
    return json.loads(Path("facts.json").read_text())


def test_the_first_release_is_there():
    assert RELEASES[0].name == "0.1.0"


def test_the_store_opens_whole(facts):
    store = Store.open("store.zarr")
    rows = pd.concat(pd.read_csv(name, dtype=str) for name in ("first.csv", "more.csv"))
    assert store.verify(threads=1) == []
    assert store.read_kept("customer", 0, store.rows).to_pylist() == rows["customer"].tolist()
    assert store.read_column("label").tolist() == (rows["churn"] == "yes").tolist()
    assert store.read_column("weight").tolist() == rows["w"].astype(float).tolist()


@pytest.mark.parametrize("form", ["text", "pickle"])
def test_the_model_predicts_as_it_did(facts, form):
    if form == "pickle":
        model = pickle.loads(Path("booster.pickle").read_bytes())
        assert model.report["metrics"]["valid_rows"]["auc"] == facts["auc"]
    else:
        model = oocgbm.Booster(model_file="store-model.txt")
    assert model.label_classes() == ["no", "yes"]
    for data in ("store.zarr", ["first.csv", "more.csv"]):
        np.testing.assert_array_equal(model.predict(data), facts["predictions"])
    frame = pd.read_csv("first.csv", parse_dates=["joined"], na_values="-9")
    np.testing.assert_array_equal(model.predict(frame), facts["predictions"][: len(frame)])


@pytest.mark.skipif(os.name != "posix", reason="the pickle holds a PosixPath, which Python cannot make on Windows")
def test_the_pickled_datasets_train_as_they_did(facts):
    datasets = pickle.loads(Path("datasets.pickle").read_bytes())
    known = oocgbm.Booster(model_file="store-model.txt")
    assert list(datasets) == ["unopened", "trained", "subset", "remote", "frame"]
    for name, data in datasets.items():
        assert trees_of(oocgbm.train(facts["training"], data, known.current_iteration())) == trees_of(known), name


@pytest.mark.parametrize("name", ["store", "file"])
def test_the_checkpoint_resumes_to_the_trees_of_an_unbroken_run(facts, name, device_type):
    data, binning = ("store.zarr", {}) if name == "store" else ("first.csv", facts["binning"])
    params = binning | facts["training"] | {"device_type": device_type, "checkpoint_dir": f"{name}-checkpoints"}
    unbroken = oocgbm.Booster(model_file=f"{name}-model.txt")
    resumed = oocgbm.train(params, oocgbm.Dataset(data), unbroken.current_iteration())
    assert (resumed.report["resumed_from"], trees_of(resumed)) == (facts["saved_rounds"], trees_of(unbroken))


def test_the_checkpoint_of_a_file_is_refused_once_a_feature_has_changed(facts):
    table = pd.read_csv("first.csv", dtype=str, keep_default_na=False)
    table.assign(shop=np.roll(table["shop"], 1)).to_csv("first.csv", index=False)
    params = facts["binning"] | facts["training"] | {"checkpoint_dir": "file-checkpoints"}
    with pytest.raises(oocgbm.InputError, match=r"a change in the store of the training data.*bin it with 0\.1\.0"):
        oocgbm.train(params, oocgbm.Dataset("first.csv"), facts["saved_rounds"] + 1)


def test_the_model_is_continued_and_the_store_takes_more_rows(facts):
    Path("later.csv").write_text(Path("more.csv").read_text("utf-8").replace("\n0", "\n1"), "utf-8")
    oocgbm.build_store("later.csv", "store.zarr", {"append": True, "verbosity": -1})
    model = oocgbm.train(facts["training"], oocgbm.Dataset("store.zarr"), 1, init_model="store-model.txt")
    before = model.predict("store.zarr", num_iteration=model.current_iteration() - 1)
    np.testing.assert_array_equal(before, facts["predictions"] + facts["predictions"][-60:])
