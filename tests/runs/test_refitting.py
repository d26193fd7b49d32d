"""`Booster.refit` and `task=refit`: LightGBM's leaf values, from any kind of data, in little memory."""

import re

import lightgbm
import numpy as np
import pandas as pd
import pytest

import oocgbm
from command_line import call, succeeded
from oocgbm.runs.session import Session
from oocgbm.runtime.stopping import TIME_LIMIT, OutOfTime
from option_samples import MULTICLASS, table_for
from training_samples import QUIET, least_budgets, trees_of

PARAMS = QUIET | {"num_leaves": 9, "min_data_per_group": 20, "num_threads": 1}
QUERIES = [20] * 40
CASES = {
    "penalties": {"lambda_l1": 2, "lambda_l2": 30, "max_delta_step": 0.6},
    "binary": {"objective": "binary", "sigmoid": 0.7, "is_unbalance": True},
    "classes": {"objective": "multiclass", "num_class": 3},
    "quantile of roots": {"objective": "quantile", "alpha": 0.3, "reg_sqrt": True},
    "dart": {"objective": "poisson", "boosting": "dart", "drop_rate": 0.5, "bagging_freq": 1, "bagging_fraction": 0.5},
    "lambdarank": {"objective": "lambdarank"},
    "xendcg": {"objective": "rank_xendcg", "seed": 4},
    "forest": {"objective": "binary", "boosting": "rf", "feature_fraction": 0.5},
    "no splits": {"min_gain_to_split": 1e9},
}


def table(params, seed):
    """The second table has values that the first lacks, and lacks a category."""
    X, y, weights = table_for(MULTICLASS if "rank" in params.get("objective", "") else params, 800, seed)
    X[:, 0] += seed * np.random.default_rng(seed).random(800)
    X[:, 2] = np.where((X[:, 2] == 3) & (seed > 0), 9, X[:, 2])
    return X, y, weights


def leaves(booster):
    return np.array(" ".join(re.findall(r"^leaf_value=(.*)$", trees_of(booster), re.MULTILINE)).split(), float)


@pytest.mark.parametrize("name", CASES)
def test_a_model_of_lightgbms_gets_lightgbms_leaf_values(name, device_type):
    params = PARAMS | CASES[name]
    (X, y, _), (new, labels, weights) = table(params, 0), table(params, 1)
    trained = lightgbm.train(params, lightgbm.Dataset(X, y, group=QUERIES, categorical_feature=[2]), 6)
    scores = np.random.default_rng(0).normal(0, 0.2, 800) if name == "binary" else None
    options = {"decay_rate": 0.6, "weight": weights, "group": QUERIES, "init_score": scores}
    theirs, loaded = trained.refit(new, labels, **options), oocgbm.Booster(model_str=trained.model_to_string())
    ours = loaded.refit(new, labels, **options, device_type=device_type, verbosity=-1)
    np.testing.assert_allclose(leaves(ours), leaves(theirs), rtol=0, atol=1e-6)
    np.testing.assert_allclose(ours.predict(new), theirs.predict(new), rtol=0, atol=1e-6)
    assert loaded.predict(new).tolist() == pytest.approx(trained.predict(new), rel=1e-12)


def test_the_training_data_gives_a_smoothed_model_back():
    X, y, _ = table_for({}, 800)
    booster = oocgbm.train(PARAMS | {"path_smooth": 30, "boost_from_average": False}, oocgbm.Dataset(X, y + 5), 4)
    np.testing.assert_allclose(leaves(booster.refit(X, y + 5, 0)), leaves(booster), rtol=1e-6)


def test_a_frame_is_matched_by_name_and_the_booster_can_go_on():
    X, y, _ = table_for({"objective": "binary"}, 800)
    frame = pd.DataFrame({"a": X[:, 0], "town": np.array(list("tuvwxyz"))[X[:, 2].astype(int)], "b": X[:, 3]})
    booster = oocgbm.train(PARAMS | {"objective": "binary"}, oocgbm.Dataset(frame, np.where(y, "yes", "no")), 4)
    expected = booster.refit(frame[300:], np.where(y, "yes", "no")[300:])
    refitted = booster.refit(frame[300:][["b", "town", "a"]].assign(more=1.0), np.where(y, "yes", "no")[300:])
    assert refitted.model_to_string() == expected.model_to_string() != booster.model_to_string()
    assert (refitted.feature_name(), refitted.label_classes()) == (["a", "town", "b"], ["no", "yes"])
    expected.update()
    assert (expected.current_iteration(), booster.current_iteration()) == (5, 4)


def test_the_new_data_need_not_be_binned_as_the_training_data_was(tmp_path):
    (X, y, _), (new, labels, _) = table({}, 0), table({}, 1)
    (edges := tmp_path / "edges.json").write_text('[{"feature": 0, "bin_upper_bound": [4.25]}]')
    params = PARAMS | {"max_bin": 7, "forcedbins_filename": str(edges)}
    ours, theirs = (library.train(params, library.Dataset(X, y), 3) for library in (oocgbm, lightgbm))
    expected = leaves(theirs.refit(new, labels))
    edges.unlink()
    ours.save_model(tmp_path / "model.txt")
    oocgbm.build_store((new, labels), tmp_path / "store", QUIET | {"input_model": tmp_path / "model.txt"})
    for refitted in (ours.refit(new, labels), ours.refit(tmp_path / "store")):
        np.testing.assert_allclose(leaves(refitted), expected, rtol=0, atol=1e-6)


def test_arrays_and_a_datasets_own_parameters_replace_the_columns_that_training_named(tmp_path):
    X, y, weights = table_for({}, 800)
    features = pd.DataFrame(X[:, :4], columns=list("abcd"))
    features.assign(y=y, w=weights).to_csv(tmp_path / "old.csv", index=False)
    features.assign(y=y, w=weights, z=1 - y.astype(float)).to_parquet(tmp_path / "new.parquet")
    booster = oocgbm.train(PARAMS | {"label": "name:y", "weight": "name:w"}, oocgbm.Dataset(tmp_path / "old.csv"), 3)
    labels = 1 - y.astype(float)
    expected = oocgbm.Booster(QUIET, model_str=booster.model_to_string()).refit(features, labels, weight=weights)
    for refitted in (
        booster.refit(features, labels, weight=weights),
        booster.refit(features.assign(w=weights), labels),
        booster.refit(oocgbm.Dataset(features, labels, weight=weights).subset(range(800))),
        booster.refit(oocgbm.Dataset(tmp_path / "new.parquet", params={"label": "name:z"})),
    ):
        assert trees_of(refitted) == trees_of(expected) != trees_of(booster.refit(tmp_path / "new.parquet"))
    # A column of labels that is still in the table must not become a feature of later rounds.
    (refitted := booster.refit(features.assign(y=y), labels, weight=weights)).update()
    assert "y" not in refitted.feature_name()
    with pytest.raises(oocgbm.InputError, match=r"has no column '.' \(nor 1 more\), which the model uses"):
        booster.refit(features[["b", "d"]], labels, weight=weights)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A model of a store's first rows, the store, and the model's refit to the other rows in memory."""
    path, (X, y, _) = tmp_path_factory.mktemp("refit") / "store", table_for(MULTICLASS, 6000)
    X = np.tile(X, 8)
    oocgbm.build_store((X, y), path, QUIET | {"chunk_rows": 1000, "chunk_features": 1})
    booster = oocgbm.train(PARAMS | MULTICLASS | {"rows": ":2500", "device_type": "cpu"}, oocgbm.Dataset(path), 3)
    return booster, path, trees_of(booster.refit(X[2500:], y[2500:]))


def test_a_store_is_refitted_in_the_least_memory(job, paging_device):
    (booster, store, expected), params = job, {"device_type": paging_device, "rows": "2500:"}
    budgets = least_budgets(params, oocgbm.Dataset(store), run=lambda tight: booster.refit(store, **tight))
    assert trees_of(booster.refit(store, **params, **budgets)) == expected


def test_only_the_columns_that_the_trees_use_are_read(job):
    booster, store, _ = job
    used = np.count_nonzero(booster.feature_importance())
    assert 0 < booster.refit(store).report["bytes_from_disk"] <= 6000 * used < 6000 * booster.num_feature() / 8


@pytest.mark.parametrize("learner", ["data", "feature"])
def test_workers_give_the_same_leaves(job, client, learner):
    booster, store, expected = job
    refitted = booster.refit(oocgbm.Dataset(store).subset(range(2500, 6000)), tree_learner=learner, client=client)
    assert (trees_of(refitted), len(refitted.report["workers"]) > 1) == (expected, True)


def test_a_refit_that_runs_out_of_time_gives_no_model_and_resumes(job, tmp_path, monkeypatch):
    (booster, store, expected), params = job, {"rows": "2500:", "checkpoint_dir": tmp_path}
    boost = Session.boost

    def boost_and_stop(session):
        results = boost(session)
        session.scope.request = TIME_LIMIT
        return results

    with monkeypatch.context() as patch, pytest.raises(OutOfTime):  # noqa: PT012
        patch.setattr(Session, "boost", boost_and_stop)
        booster.refit(store, **params)
    with pytest.raises(oocgbm.InputError, match="refit_decay_rate"):
        booster.refit(store, decay_rate=0.5, **params)
    resumed = booster.refit(store, **params)
    assert (resumed.report["resumed_from"], trees_of(resumed)) == (1, expected)


def test_the_task_refits_a_file_with_the_models_objective(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    params = PARAMS | {"objective": "binary", "sigmoid": 0.7}
    (X, y, _), (new, labels, _) = table(params, 0), table(params, 1)
    trained = lightgbm.train(params, lightgbm.Dataset(X, y, categorical_feature=[2]), 5).save_model("old.txt")
    np.savetxt("new.csv", np.column_stack([labels, new]), delimiter=",")
    (tmp_path / "my.conf").write_text("task=train\nvalid=absent.csv\nnum_trees=99\nearly_stopping=3\nlambda_l2=4")
    words = "config=my.conf task=refit data=new.csv input_model=old.txt output_model=new.txt refit_decay_rate=0.3"
    succeeded(call(*words.split()))
    expected = trained.refit(new, labels, 0.3, dataset_params={"lambda_l2": 4})
    np.testing.assert_allclose(leaves(lightgbm.Booster(model_file="new.txt")), leaves(expected), rtol=0, atol=1e-6)


def test_what_cannot_be_refitted_is_refused(job, tmp_path):
    (booster, store, _), (X, y, _) = job, table_for({}, 800)
    own = oocgbm.train(PARAMS | {"objective": lambda scores, _: (scores - y, y * 0 + 1)}, oocgbm.Dataset(X, y), 1)
    oocgbm.build_store((np.tile(X, 8), y > 0), tmp_path / "coarse", QUIET | {"max_bin": 2})
    for refit, message in [
        (lambda: own.refit(X, y), "needs a built-in objective"),
        (lambda: oocgbm.Booster(PARAMS, oocgbm.Dataset(X, y)).refit(X, y), "no trees"),
        (lambda: booster.refit(store, decay_rate=1.5), r"refit_decay_rate=1\.5"),
        (lambda: booster.refit(tmp_path / "coarse"), "input_model"),
        (lambda: oocgbm.train({"task": "refit"}, oocgbm.Dataset(store)), r"Booster\.refit"),
    ]:
        with pytest.raises((oocgbm.InputError, oocgbm.ParameterError), match=message):
            refit()
    with pytest.raises(TypeError, match="set them there"):
        booster.refit(oocgbm.Dataset(store), y)
    assert not np.allclose(leaves(own.refit(X, -y, objective="l2")), leaves(own))
