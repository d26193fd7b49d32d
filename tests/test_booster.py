import copy
import inspect
import io
import pickle
import subprocess
import sys

import joblib
import lightgbm
import numpy as np
import pandas as pd
import pytest

from lightgbm_models import awkward_table, model_text, train_lightgbm
from oocgbm import Booster, CVBooster, InputError, ParameterError
from oocgbm.booster import booster_of, state_of
from oocgbm.model.text_reader import parse_model
from oocgbm.params import Params
from oocgbm.runs.model_state import ModelState

TABLE, SIGNAL = awkward_table()


@pytest.fixture(scope="module")
def text():
    return train_lightgbm(TABLE, np.digitize(SIGNAL, [1, 2]), objective="multiclass", num_class=3).model_to_string()


@pytest.fixture(params=[-1, 3], ids=["all rounds", "stopped early"])
def pair(request, text):
    ours, theirs = Booster(model_str=text), lightgbm.Booster(model_str=text)
    ours.best_iteration = theirs.best_iteration = request.param
    return ours, theirs


def test_describes_itself_as_lightgbm_does(pair):
    ours, theirs = pair
    for method in ("feature_name", "num_feature", "num_trees", "current_iteration", "num_model_per_iteration"):
        assert getattr(ours, method)() == getattr(theirs, method)()
    for name in ("objective", "num_class", "learning_rate"):
        assert ours.params[name] == theirs.params[name]
    for arguments in [(), ("gain",), ("split", 2), ("gain", 0), ("split", 99)]:
        expected = theirs.feature_importance(*arguments)
        np.testing.assert_allclose(ours.feature_importance(*arguments), expected, 1e-6, strict=True)


@pytest.mark.parametrize("start", [-1, 0, 2, 99])
@pytest.mark.parametrize("count", [None, 0, 2, 99])
def test_chooses_rounds_as_lightgbm_does(pair, start, count, tmp_path):
    ours, theirs = pair
    np.testing.assert_array_equal(ours.predict(TABLE, start, count, True), theirs.predict(TABLE, start, count, True))
    assert ours.save_model(tmp_path / "model.txt", count, start, "gain") is ours
    # LightGBM's importances count from round 0, whatever the start; ours are those of the saved trees.
    expected = theirs.model_to_string(count, start, "gain").partition("end of trees" if start > 0 else "parameters")[0]
    assert (tmp_path / "model.txt").read_text().startswith(expected)


def test_batches_follow_the_prediction_parameters(pair):
    ours, theirs = pair
    settings = {"predict_raw_score": True, "start_iteration_predict": 1, "num_iteration_predict": 4}
    params = Params.parse(settings | {"host_memory": "200kB"})
    batches = [rows.values for rows in ours._predictor_for(params).batches(TABLE, params)]
    assert len(batches) > 1
    np.testing.assert_array_equal(np.concatenate(batches), theirs.predict(TABLE, 1, 4, True))
    np.testing.assert_array_equal(ours.predict(TABLE, **settings), theirs.predict(TABLE, 1, 4, True))


def test_sees_the_trees_that_training_appends(text):
    whole = parse_model(text)
    growing = whole.select_rounds(0, 1)
    booster, theirs = booster_of(ModelState(growing, Params.parse())), lightgbm.Booster(model_str=text)
    for rounds in (1, 2):
        np.testing.assert_allclose(booster.predict(TABLE), theirs.predict(TABLE, num_iteration=rounds), 1e-12)
        growing.trees += whole.select_rounds(rounds, 1).trees


def test_reset_parameter_checks_before_it_changes(text):
    booster = Booster({"eta": 0.5, "num_leaves": 7}, model_str=text).reset_parameter({"shrinkage_rate": 0.25})
    with pytest.raises(ParameterError, match="learning_rate"):
        booster.reset_parameter({"learning_rate": -1})
    assert (state_of(booster).params.learning_rate, state_of(booster).params.num_leaves) == (0.25, 7)
    assert booster.params["learning_rate"] == 0.25


def test_what_is_not_implemented_is_refused_by_name(text):
    booster = Booster(model_str=text)
    with pytest.raises(ParameterError, match=r"set_network is not implemented.*num_workers"):
        booster.set_network("a:1,b:1", num_machines=2)


def test_bad_calls_write_nothing(text, tmp_path, tmp_path_factory):
    with pytest.raises(TypeError, match="model_file or model_str"):
        Booster()
    with pytest.raises(ParameterError, match="importance_type"):
        Booster(model_str=text).save_model(tmp_path / "model.txt", importance_type="cover")
    with pytest.raises(InputError, match="no folder"):
        Booster({"scratch_dir": tmp_path_factory.mktemp("kept")}, model_str=text).save_model(
            tmp_path / "absent" / "model.txt"
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform == "win32", reason="limits the file size through the resource module")
def test_a_failed_save_keeps_the_old_file(text, tmp_path):
    path = tmp_path / "model.txt"
    path.write_text(text)
    program = (
        "import oocgbm, resource, sys; booster = oocgbm.Booster(model_file=sys.argv[1]);"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000)); booster.save_model(sys.argv[1], 2)"
    )
    result = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True, check=False)
    assert "File too large" in result.stderr
    assert path.read_text() == text
    assert list(tmp_path.iterdir()) == [path]


def test_edits_as_lightgbm_does(pair):
    ours, theirs = pair
    before = ours.predict(TABLE)
    for booster in pair:
        assert booster.set_leaf_output(4, 2, -7.5).shuffle_models(1, 7).shuffle_models() is booster
        assert booster.set_train_data_name("rows").free_dataset().free_network() is booster
    for method, *arguments in [("lower_bound",), ("upper_bound",), ("get_leaf_output", 5, 3)]:
        assert getattr(ours, method)(*arguments) == getattr(theirs, method)(*arguments)
    np.testing.assert_array_equal(ours.predict(TABLE, raw_score=True), theirs.predict(TABLE, raw_score=True))
    assert not np.array_equal(ours.predict(TABLE), before)
    for arguments, message in [((24, 0, 1), "no tree 24"), ((0, -1, 1), "no leaf -1"), ((0, 0, np.nan), "finite")]:
        with pytest.raises(ParameterError, match=message):
            ours.set_leaf_output(*arguments)
    assert ours.model_from_string(model_text("forest")).num_trees() == 4
    assert ours.predict(TABLE).shape == (len(TABLE),)


def test_takes_lightgbms_arguments():
    methods = [
        (ours, theirs, name)
        for ours, theirs in [(Booster, lightgbm.Booster), (CVBooster, lightgbm.CVBooster)]
        for name in vars(theirs)
        if (name == "__init__" or not name.startswith("_")) and name != "set_network"
    ]
    assert len(methods) > 20
    for ours, theirs, name in methods:
        assert inspect.getfullargspec(getattr(ours, name)).args == inspect.getfullargspec(getattr(theirs, name)).args


def through_joblib(booster):
    joblib.dump(booster, file := io.BytesIO())
    return joblib.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it)), through_joblib])
def test_a_copy_is_whole_and_independent(text, clone):
    booster = Booster({"num_leaves": 7}, model_str=text)
    booster.best_iteration, booster.best_score["valid"]["l2"] = 3, 0.5
    expected, folds = booster.predict(TABLE), CVBooster()
    folds.boosters = [booster]
    np.testing.assert_array_equal(clone(folds).predict(TABLE), [expected])
    other = clone(booster)
    assert (other.params, other.best_score) == (booster.params, booster.best_score)
    assert other.model_to_string(0) == booster.model_to_string(0)
    np.testing.assert_array_equal(other.predict(TABLE), expected)
    other.set_leaf_output(0, 0, 9).reset_parameter({"num_leaves": 3})
    np.testing.assert_array_equal(booster.predict(TABLE), expected)
    assert booster.params["num_leaves"] == 7


@pytest.mark.parametrize("kind", ["monotone", "multiclass with categories"])
def test_params_are_typed_as_lightgbms(kind):
    assert Booster(model_str=model_text(kind)).params == lightgbm.Booster(model_str=model_text(kind)).params


def test_saved_feature_importance_type_chooses_what_is_saved(text):
    by_gain = Booster({"saved_feature_importance_type": 1}, model_str=text)
    assert by_gain.model_to_string() == Booster(model_str=text).model_to_string(importance_type="gain")
    assert by_gain.model_to_string(importance_type="split") == Booster(model_str=text).model_to_string()
    assert by_gain.model_to_string() != Booster(model_str=text).model_to_string()


def test_pandas_categorical_can_be_read_and_set():
    frame = pd.DataFrame({"colour": pd.Categorical(["blue", "red"] * 200)})
    theirs = train_lightgbm(frame, frame.colour == "red")
    ours = Booster(model_str=theirs.model_to_string())
    assert ours.pandas_categorical == theirs.pandas_categorical == [["blue", "red"]]
    before = ours.predict(frame)
    ours.pandas_categorical = [["red", "blue"]]
    np.testing.assert_array_equal(ours.predict(frame), before[::-1])
