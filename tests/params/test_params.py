import re
import runpy
from pathlib import Path

import lightgbm
import numpy as np
import pytest

from oocgbm.errors import ParameterError
from oocgbm.params import PARAMETERS, Params, canonical_names
from oocgbm.params.table import help_texts

REPOSITORY = Path(__file__).parents[2]


def lightgbm_model(params):
    generator = np.random.default_rng(0)
    features = generator.normal(size=(300, 4))
    label = (features[:, 0] + generator.normal(size=300) > 0).astype(float)
    return lightgbm.train({"verbosity": -1, "num_threads": 1, **params}, lightgbm.Dataset(features, label), 3)


def lightgbm_settings(params):
    """The values that LightGBM itself settles on."""
    return dict(re.findall(r"^\[(\w+): (.*)\]$", lightgbm_model(params).model_to_string(), re.MULTILINE))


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


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("num_leaves", "63", 63),
        ("num_leaves", np.float32(63), 63),
        ("num_leaves", None, 31),
        ("bin_construct_sample_cnt", "1e6", 1_000_000),
        ("use_missing", "FALSE", False),
        ("use_missing", np.False_, False),
        ("header", "+", True),
        ("header", "auto", None),
        ("device_type", "GPU", "cuda"),
        ("gpu_device_id", -1, (0,)),
        ("gpu_device_id", [2], (2,)),
        ("gpu_memory", "6GB", 6_000_000_000),
        ("host_memory", 2e9, 2_000_000_000),
        ("host_memory", "512MiB", 2**29),
        ("host_memory", "8.2 gb", 8_200_000_000),
        ("host_memory", "4.35GB", 4_350_000_000),
        ("host_memory", "2G", 2_000_000_000),
        ("host_memory", "1e3B", 1000),
        ("host_memory", "7", 7),
        ("num_threads", -1, 0),
        ("metric", "None", ()),
        ("metric", [], ("l2",)),
        ("label_column", "price", "name:price"),
        ("label_column", "name:7", "name:7"),
        ("label_column", 0, "0"),
        ("ignore_column", [1, 3], "1,3"),
        ("ignore_column", "a, b", "name:a,b"),
        ("valid", "a.csv,b.zarr", ("a.csv", "b.zarr")),
        ("valid", Path("a,b.csv"), ("a,b.csv",)),
        ("report", Path("run.json"), "run.json"),
        ("working_set_features", "0", None),
        ("working_set_features", "1", 1),
        ("working_set_features", "0.02", 0.02),
        ("working_set_rows", "1e6", 1_000_000),
        ("working_set_rows", "AUTO", "auto"),
        ("look_ahead", "auto", None),
        ("rows", range(5, 9), "5:9"),
        ("valid_rows", slice(9, None), "9:"),
    ],
)
def test_values_are_normalised(name, value, expected):
    assert getattr(Params.parse({name: value}), name) == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num_leaves", 1),
        ("num_leaves", 2.5),
        ("num_leaves", "many"),
        ("num_iterations", True),
        ("num_iterations", 10**400),
        ("max_bin", 65536),
        ("learning_rate", 0),
        ("bagging_fraction", 1.5),
        ("lambda_l2", -1),
        ("use_missing", "maybe"),
        ("objective", "binray"),
        ("objective", "rank_xendcg"),
        ("metric", print),
        ("metric", "auc,xentlambda"),
        ("device_type", "tpu"),
        ("gpu_device_id", "0,x"),
        ("gpu_device_id", -2),
        ("gpu_memory", "lots"),
        ("gpu_memory", 0),
        *(("host_memory", text) for text in ("-1GB", "", "GB", "6 GBs", "1,5GB", "1e999999")),
        ("label_column", "0,1"),
        ("label_column", -1),
        ("ignore_column", [0.5]),
        ("scratch_dir", 3),
        ("num_class", 3),
        ("checkpoint_interval", "soon"),
        ("working_set_features", 1.5),
        ("working_set_features", 1.0),
        ("working_set_rows", -1),
        ("working_set_refresh", 0),
        ("rows", [1, 2]),
        ("rows", range(0, 9, 2)),
        ("nfold", 1),
        ("num_workers", -2),
        ("append", "sideways"),
        ("categorical_feature", [0.5]),
        ("monotone_constraints", [0, 2]),
    ],
)
def test_a_bad_value_is_an_error_that_names_it(name, value):
    with pytest.raises(ParameterError, match=re.escape(f"{name}={value}")):
        Params.parse({name: value})


def test_no_parameter_takes_nan_or_infinity():
    for name in PARAMETERS:
        for value in (float("nan"), float("inf")):
            with pytest.raises(ParameterError, match=name):
                Params.parse({name: value})


BAGGING = {"bagging_fraction": 0.5, "bagging_freq": 1}
RISING = {"monotone_constraints": [1, 0, 0, 0]}


@pytest.mark.parametrize(
    ("settings", "message", "mend"),
    [
        ({"objective": "multiclass"}, "needs num_class", {"num_class": 2}),
        ({"boosting": "rf"}, "boosting=rf needs", BAGGING),
        ({"boosting": "rf", "bagging_fraction": 0.5}, "boosting=rf needs", {"feature_fraction": 0.5}),
        ({"boosting": "rf", "bagging_freq": 1}, "boosting=rf needs", {"data_sample_strategy": "goss"}),
        ({"boosting": "rf", "objective": "custom", **BAGGING}, "rf cannot .* custom", {"objective": "l2"}),
        ({"boosting": "goss", "top_rate": 0.95}, "top_rate=0.95 and other_rate=0.1", {"other_rate": 0.05}),
        ({"data_sample_strategy": "goss", "other_rate": 0}, "other_rate=0:", {"data_sample_strategy": "bagging"}),
        ({"boosting": "goss", **BAGGING}, "bagging_fraction=0.5 .* goss", {"bagging_freq": 0}),
        ({"objective": "regression_l1", **RISING}, "monotone_constraints .*l1", {"objective": "huber"}),
        ({"objective": "quantile", **RISING}, "monotone_constraints .*quantile", {"monotone_constraints": []}),
        ({"objective": "mape", **RISING}, "monotone_constraints .*mape", {"objective": "fair"}),
        ({"objective": "quantile", "alpha": 1}, "alpha=1", {"objective": "huber"}),
        ({"objective": "binary", "is_unbalance": True, "scale_pos_weight": 2}, "weight=2", {"objective": "l2"}),
        ({"objective": "multiclass", "num_class": 2, "auc_mu_weights": [1]}, "needs 4", {"auc_mu_weights": "0,1,2,0"}),
    ],
)
def test_what_lightgbm_refuses_to_combine_is_refused_by_name(settings, message, mend):
    with pytest.raises(lightgbm.basic.LightGBMError):
        lightgbm_model(settings)
    with pytest.raises(ParameterError, match=message):
        Params.parse(settings).check_complete()
    lightgbm_model(settings | mend)
    Params.parse(settings | mend).check_complete()


@pytest.mark.parametrize(
    ("settings", "name", "harmless"),
    [
        ({"monotone_constraints_method": "advanced", **RISING}, "monotone_constraints_method", {"mc": [0, 0]}),
        ({"working_set_rows": 0.1, "objective": "lambdarank"}, "working_set_rows", {"objective": "binary"}),
        ({"working_set_rows": "auto", "objective": print}, "working_set_rows", {"working_set_rows": "off"}),
    ],
)
def test_combinations_that_are_not_implemented_are_refused_by_name(settings, name, harmless):
    with pytest.raises(ParameterError, match=f"^{name}="):
        Params.parse(settings)
    Params.parse(settings | canonical_names(harmless))


def test_part_of_a_runs_settings_may_lack_the_rest():
    assert Params.parse({"boosting": "rf", "auc_mu_weights": [0, 1, 1, 0]}).boosting == "rf"
    custom = Params.parse({"objective": print, "num_class": 3, "early_stopping_round": 5})
    custom.check_complete()
    assert (custom.objective, custom.metric) == ("custom", ())


def test_refused_parameters_pass_where_they_do_nothing():
    settings = {"linear_trees": False, "cegb_tradeoff": 1.0, "feature_contri": [1, 1], "forced_splits": ""}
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
    assert recorded == plain | {"working_set_features": "40", "working_set_refresh": "25"}


def test_every_parameter_has_help_that_ends_its_sentence():
    assert list(help_texts()) == list(PARAMETERS)
    assert [name for name, text in help_texts().items() if not text.endswith(".")] == []


def test_the_generated_pages_are_current():
    script = REPOSITORY / "scripts" / "write_parameter_reference.py"
    for name, text in runpy.run_path(str(script))["pages"]().items():
        assert (REPOSITORY / "docs" / name).read_text("utf-8") == text, f"run {script}"


@pytest.mark.parametrize(("given", "kept"), [("f1", ()), (["f1", "AUC"], ("auc",)), ("mae, f1", ("l1",))])
def test_an_unknown_metric_is_passed_over_as_in_lightgbm_but_with_one_warning(given, kept):
    with pytest.warns(UserWarning, match="unknown metric 'f1'") as caught:
        assert Params.parse({"metric": given}).updated({"seed": 1}).metric == kept
    assert len(caught) == 1
    with pytest.raises(ParameterError, match="expected any of l2"):
        Params.parse({"metric": given}, strict=True)
