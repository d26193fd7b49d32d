"""Stores, files and Datasets as X. The reference is the same estimator on the same rows in memory."""

import pickle

import cloudpickle
import dask.array
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, ShuffleSplit, cross_val_score
from sklearn.preprocessing import StandardScaler

import oocgbm
from oocgbm.sklearn import StoreRows
from training_samples import trees_of

SMALL = {"n_estimators": 3, "num_leaves": 4, "verbosity": -1}
_random = np.random.default_rng(0)
# Every part of these rows has all the values, and so the bin edges of the whole.
X = _random.integers(0, 5, (600, 4)).astype(float)
SIGNAL = X[:, 0] - X[:, 1] * X[:, 2] / 3 + _random.normal(size=600)
Y = np.array([7, -2, 30])[np.digitize(SIGNAL, [0, 2.5])]
WEIGHT = 1.0 + np.arange(600) % 2


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("estimators") / "rows.zarr"
    oocgbm.build_store((X, Y), path, {"verbosity": -1, "bin_construct_sample_cnt": 1000})
    return path


def classifier(**options):
    return oocgbm.OOCGBMClassifier(**SMALL | options)


def test_classes_and_their_weights_come_from_the_store_in_pieces(store, monkeypatch):
    wanted = classifier(class_weight="balanced").fit(X, Y, WEIGHT, eval_X=X[:], eval_y=Y)
    monkeypatch.setattr("oocgbm.selection.RANGE_ROWS", 64)
    monkeypatch.setattr(oocgbm.Dataset, "_whole_column", None)
    monkeypatch.setattr("oocgbm.datasets.base.bin_on_the_way", None)
    model = classifier(class_weight="balanced").fit(store, sample_weight=WEIGHT, eval_X=str(store))
    assert model.classes_.tolist() == [-2, 7, 30]
    assert trees_of(model.booster_) == trees_of(wanted.booster_)
    assert model.evals_result_ == wanted.evals_result_
    np.testing.assert_array_equal(model.predict(store), wanted.predict(X))


def test_a_dataset_keeps_its_labels_and_its_tiles(store):
    data = oocgbm.Dataset(store)
    first, second = classifier().fit(data), oocgbm.OOCGBMRegressor(**SMALL).fit(data, SIGNAL)
    assert first.booster_.report["bytes_from_disk"] > 0 == second.booster_.report["bytes_from_disk"]
    np.testing.assert_array_equal(data.get_label(), Y)
    np.testing.assert_array_equal(second.predict(data), oocgbm.OOCGBMRegressor(**SMALL).fit(X, SIGNAL).predict(X))
    assert first.score(data) == np.mean(first.predict(X) == Y)


def test_a_file_with_text_labels(tmp_path):
    frame = pd.DataFrame(X, columns=list("abcd"))
    labels = np.where(SIGNAL > 1, "fraud", "normal")
    frame.assign(kind=labels).to_csv(path := tmp_path / "rows.csv", index=False)
    model = classifier(label="kind").fit(path, eval_set=[(path, None)])
    assert model.classes_.tolist() == model.booster_.label_classes() == ["fraud", "normal"]
    assert model.feature_names_in_.tolist() == list("abcd")
    np.testing.assert_array_equal(model.predict_proba(path), classifier().fit(frame, labels).predict_proba(frame))
    assert model.score(path) == np.mean(model.predict(frame) == labels)


def test_rows_decide_the_classes(store):
    model = classifier(rows="label!=30", class_weight="balanced").fit(store)
    wanted = classifier(class_weight="balanced").fit(X[Y != 30], Y[Y != 30])
    assert model.classes_.tolist() == [-2, 7]
    assert trees_of(model.booster_) == trees_of(wanted.booster_)
    with pytest.raises(oocgbm.InputError, match="has the label 30, but the classes of the training data are -2, 7"):
        classifier(rows="label!=30", valid_rows="label==30").fit(store)


def test_labels_that_are_not_classes_are_refused(monkeypatch):
    with pytest.raises(oocgbm.InputError, match="continuous"):
        classifier().fit(oocgbm.Dataset(X, SIGNAL))
    monkeypatch.setattr("oocgbm.sklearn._classes._MOST_CLASSES", 100)
    with pytest.raises(oocgbm.InputError, match="over 100 values"):
        classifier().fit(oocgbm.Dataset(X, np.arange(600)))


def test_a_grid_search_loads_the_store_once(store):
    rows, loaded = StoreRows(store), []

    def scorer(model, X, y):
        loaded.append(model.booster_.report["bytes_from_disk"])
        return -log_loss(y, model.predict_proba(X))

    options = {"param_grid": {"num_leaves": [2, 5]}, "cv": 2, "error_score": "raise"}
    search = GridSearchCV(classifier(), scoring=scorer, **options).fit(rows, rows.labels)
    assert loaded[0] > 0
    assert [*loaded[1:], search.best_estimator_.booster_.report["bytes_from_disk"]] == [0] * 4
    wanted = GridSearchCV(classifier(), scoring="neg_log_loss", **options).fit(X, Y)
    np.testing.assert_array_equal(search.cv_results_["mean_test_score"], wanted.cv_results_["mean_test_score"])


def test_shuffled_rows_stay_with_their_labels_and_weights(store):
    options = {"cv": ShuffleSplit(1, test_size=0.4, random_state=0), "params": {"sample_weight": WEIGHT}}
    wanted = cross_val_score(classifier(), X, Y, **options)
    assert cross_val_score(classifier(), StoreRows(store), Y, **options) == wanted
    assert cross_val_score(classifier(), StoreRows(store), **options) == wanted


def test_store_rows_index_like_an_array_and_go_to_other_processes():
    rows = StoreRows(oocgbm.Dataset(X, Y).subset(range(100, 600)))
    model = classifier().fit(rows)
    order = np.random.default_rng(1).permutation(200)
    chosen = pickle.loads(cloudpickle.dumps(rows[::-2][np.arange(250) >= 50][order, ...]))
    assert chosen.shape == (200, 4)
    np.testing.assert_array_equal(chosen.labels, Y[100:][::-2][50:][order])
    np.testing.assert_array_equal(model.predict_proba(chosen), model.predict_proba(X[100:][::-2][50:][order]))
    with pytest.raises(oocgbm.InputError, match="more than once"):
        model.predict(rows[[1, 1]])
    with pytest.raises(TypeError, match="bins and no values"):
        StandardScaler().fit(rows)


def test_a_client_is_shared_by_clones_and_left_out_of_pickles(store, client):
    model = clone(classifier(client=client, class_weight={7: 2}, rows="label!=30")).fit(store)
    wanted = classifier(class_weight={7: 2}).fit(X[Y != 30], Y[Y != 30])
    assert model.client is client
    assert len(model.booster_.report["workers"]) > 0
    assert trees_of(model.booster_) == trees_of(wanted.booster_)
    lazy = pickle.loads(pickle.dumps(model)).predict(dask.array.from_array(X, (250, 4)))
    np.testing.assert_array_equal(lazy.compute(scheduler="synchronous"), wanted.predict(X))


def test_balanced_class_weights_count_only_the_rows_that_are_trained_on():
    labels = np.r_[np.arange(40) % 4 == 0, np.ones(20, bool)]
    model = classifier(n_estimators=1, class_weight="balanced", valid_rows="40:")
    assert model.fit(np.ones((60, 1)), labels).predict_proba([[1]])[0] == pytest.approx([0.5, 0.5])
