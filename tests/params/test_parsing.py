import re

import pytest

from lightgbm_models import tiny_model
from oocgbm.errors import ParameterError
from oocgbm.params import Params


def lightgbm_settings(params):
    """The values that LightGBM itself settles on."""
    return dict(re.findall(r"^\[(\w+): (.*)\]$", tiny_model(params).model_to_string(), re.MULTILINE))


def test_defaults_are_lightgbms():
    defaults = lightgbm_settings({})
    for chosen_by_the_test in ("num_iterations", "num_threads", "verbosity"):
        del defaults[chosen_by_the_test]
    for automatic_here in ("device_type", "header", "seed"):
        del defaults[automatic_here]
    assert Params.parse(defaults, strict=True) == Params.parse()


@pytest.mark.parametrize(
    "settings",
    [
        {"seed": 0},
        {"random_state": 42, "bagging_seed": 9},
        {"seed": -5},
        {"seed": 2**31 - 1},
        {"objective": "rmse"},
        {"objective": "softmax", "num_classes": 2},
        {"application": "binary", "metrics": ["auc", "binary", "mae", "auc"]},
        {"metric": "mse,l2_root,regression_l1"},
        {"path_smooth": 0.5, "min_data": 1},
        {"min_data_in_leaf": 0, "min_child_weight": 0},
        {"max_leaves": 5, "num_leaves": 6},
        {"max_leaves": 5, "num_leaf": 7, "max_leaf": 8},
    ],
)
@pytest.mark.filterwarnings("ignore:.*is ignored, because")
def test_derived_values_are_lightgbms(settings):
    theirs, ours = lightgbm_settings(settings), Params.parse(settings).for_model()
    del ours["num_iterations"]
    theirs["eval_at"] = theirs["eval_at"] or "1,2,3,4,5"  # its metrics fill that default in
    assert ours == {name: theirs[name] for name in ours}


def test_a_losing_alias_is_reported():
    with pytest.warns(UserWarning, match="eta=0.3 is ignored, because learning_rate=0.2"):
        assert Params.parse({"eta": 0.3, "learning_rate": 0.2}).learning_rate == 0.2


def test_a_misspelt_name_gets_a_suggestion():
    message = "unknown parameter 'learnig_rate'; did you mean 'learning_rate'"
    with pytest.raises(ParameterError, match=message):
        Params.parse({"learnig_rate": 1}, strict=True)
    with pytest.warns(UserWarning, match=message):
        Params.parse({"learnig_rate": 1, "verbosity": -1})


@pytest.mark.parametrize("name", ["silent", "eval_metric", "n_classes", "num_gpus", "cat_features", "Task"])
def test_a_name_of_another_tool_is_a_warning_as_in_lightgbm(name):
    with pytest.warns(UserWarning, match=f"unknown parameter '{name}'"):
        assert Params.parse({name: 1, "verbosity": -1}).given == {"verbosity"}
    with pytest.raises(ParameterError, match=f"unknown parameter '{name}'"):
        Params.parse({name: 1}, strict=True)


def test_refused_parameters_pass_where_they_do_nothing():
    settings = {"linear_trees": False, "cegb_tradeoff": 1.0, "forced_splits": ""}
    assert Params.parse(settings, strict=True) == Params.parse()


def test_updating_derives_defaults_again():
    params = Params.parse({"seed": 1, "min_data": 1, "path_smooth": 1, "max_leaves": 4})
    updated = params.updated({"objective": "binary", "random_state": 2, "path_smooth": 0})
    assert updated == Params.parse({"objective": "binary", "seed": 2, "min_data_in_leaf": 1, "num_leaves": 4})
    assert updated.given == {"objective", "seed", "min_data_in_leaf", "path_smooth", "num_leaves"}


def test_the_model_records_nothing_about_the_machine():
    machine = {"device": "cpu", "host_memory": "1GB", "n_jobs": 3, "chunk_rows": 64, "scratch_dir": "s", "valid": "v"}
    assert Params.parse(machine).for_model() == Params.parse().for_model()


def test_the_model_records_a_working_set_only_when_there_is_one():
    plain = Params.parse().for_model()
    assert Params.parse({"working_set_rows": 0, "working_set_refresh": 5, "look_ahead": True}).for_model() == plain
    recorded = Params.parse({"working_set_features": 40}).for_model()
    assert recorded == plain | {"working_set_features": "40", "working_set_refresh": "auto"}


@pytest.mark.parametrize(("given", "kept"), [("f1", ()), (["f1", "AUC"], ("auc",)), ("mae, f1", ("l1",))])
def test_an_unknown_metric_is_passed_over_as_in_lightgbm_but_with_one_warning(given, kept):
    with pytest.warns(UserWarning, match="unknown metric 'f1'") as caught:
        assert Params.parse({"metric": given}).updated({"seed": 1}).metric == kept
    assert len(caught) == 1
    with pytest.raises(ParameterError, match="expected any of l2"):
        Params.parse({"metric": given}, strict=True)
