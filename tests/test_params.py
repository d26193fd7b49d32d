import re
import subprocess
import sys
from pathlib import Path

import lightgbm
import numpy as np
import pytest

from oocgbm.errors import ParameterError
from oocgbm.params import PARAMETERS, Params, canonical_names
from oocgbm.params.unimplemented import DORMANT, INTERNAL, NEUTRAL_VALUES

REPOSITORY = Path(__file__).parent.parent
LIGHTGBM_ALIASES = lightgbm.basic._ConfigAliases._get_all_param_aliases()


def lightgbm_model(params):
    generator = np.random.default_rng(0)
    features = generator.normal(size=(300, 4))
    label = (features[:, 0] + generator.normal(size=300) > 0).astype(float)
    return lightgbm.train({"verbosity": -1, "num_threads": 1, **params}, lightgbm.Dataset(features, label), 3)


def lightgbm_settings(params):
    """The values that LightGBM itself settles on."""
    return dict(re.findall(r"^\[(\w+): (.*)\]$", lightgbm_model(params).model_to_string(), re.MULTILINE))


def test_every_lightgbm_name_and_alias_is_known():
    for name, spellings in LIGHTGBM_ALIASES.items():
        for spelling in spellings:
            assert canonical_names({spelling: "value"}, strict=True) == {name: "value"}


def test_every_lightgbm_parameter_is_implemented_harmless_or_refused_by_name():
    harmless = [entry.split()[0] for entry in (*INTERNAL, *DORMANT)]
    listed = [*PARAMETERS, *harmless, *NEUTRAL_VALUES]
    assert len(listed) == len(set(listed))
    for name in LIGHTGBM_ALIASES.keys() - PARAMETERS.keys():
        if name in harmless:
            assert Params.parse({name: "7"}, strict=True) == Params.parse()
        else:
            with pytest.raises(ParameterError, match=f"{name}=7 is not implemented"):
                Params.parse({LIGHTGBM_ALIASES[name][-1]: "7"})


def test_dormant_parameters_leave_lightgbm_unchanged_too():
    defaults = lightgbm_settings({})
    plain = lightgbm_model({}).dump_model()["tree_info"]
    switches = {"quant_train_renew_leaf", "stochastic_rounding", "uniform_drop", "xgboost_dart_mode"}
    changed = {}
    for name in (entry.split()[0] for entry in DORMANT):
        default = defaults.get(name, "")
        if name in switches:
            changed[name] = default == "0"
        elif re.fullmatch(r"[\d.]+", default):
            changed[name] = int(default) + 1 if default.isdigit() else float(default) * 0.9
    assert len(changed) > 10
    assert lightgbm_model(changed).dump_model()["tree_info"] == plain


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
        ("host_memory", "-1GB"),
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


def test_multiclass_needs_its_classes():
    with pytest.raises(ParameterError, match="needs num_class"):
        Params.parse({"objective": "multiclass"})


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


def test_the_reference_page_is_current(tmp_path):
    script = REPOSITORY / "scripts" / "write_parameter_reference.py"
    subprocess.run([sys.executable, script, tmp_path / "page.md"], check=True)
    assert (REPOSITORY / "docs" / "parameters.md").read_text() == (tmp_path / "page.md").read_text(), f"run {script}"
