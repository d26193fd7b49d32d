"""Walks LightGBM's own list of parameters: each is supported, harmless, or refused by name."""

from pathlib import Path

import lightgbm
import numpy as np
import pytest

import oocgbm
from oocgbm.errors import ParameterError
from oocgbm.params import PARAMETERS, Params, Role, canonical_names
from oocgbm.params.unimplemented import DORMANT, INTERNAL, NEUTRAL_VALUES

# From LGBM_DumpParamAliases. Each name is the first of its own spellings.
SPELLINGS = lightgbm.basic._ConfigAliases._get_all_param_aliases()
HARMLESS = [entry.split()[0] for entry in (*INTERNAL, *DORMANT)]

# Far from the default of each. force_col_wise excludes force_row_wise, so those two take turns.
CHANGED = {
    "convert_model": "model.cpp",
    "deterministic": True,
    "enable_bundle": False,
    "force_col_wise": True,
    "force_row_wise": True,
    "gpu_use_dp": True,
    "histogram_pool_size": 64,
    "is_enable_sparse": False,
    "linear_lambda": 5,
    "local_listen_port": 12500,
    "machine_list_filename": "machines.txt",
    "pre_partition": True,
    "precise_float_parser": True,
    "time_out": 1,
    "top_k": 1,
    "two_round": True,
}
BAGGING = {"bagging_fraction": 0.5, "bagging_freq": 1}
MODES = [
    *({"objective": name} for name in ("l2", "l1", "huber", "fair", "quantile", "mape", "poisson", "tweedie")),
    {"objective": "multiclass", "num_class": 3},
    {"objective": "multiclassova", "num_class": 3},
    # Bundling reorders LightGBM's features, and with them these draws, which here are our own.
    {"extra_trees": True, "feature_fraction_bynode": 0.5, "enable_bundle": False},
    {"objective": "lambdarank", **BAGGING},
    {"objective": "binary", "boosting": "rf", **BAGGING},
    {"objective": "binary", "boosting": "goss", "tree_learner": "voting"},
]

BINARY = {"objective": "binary"}
GOSS = {"data_sample_strategy": "goss"}
RANKING = {"objective": "lambdarank"}
DART = {"boosting": "dart", "drop_rate": 0.6, "skip_drop": 0, "num_iterations": 8}
MANY_CATEGORIES = {"min_data_per_group": 10}
# For each supported parameter that shapes the model: a value, and the settings under which it acts.
ACTING = {
    "use_quantized_grad": (True, {}),
    "num_grad_quant_bins": (2, {"use_quantized_grad": True}),
    "stochastic_rounding": (False, {"use_quantized_grad": True}),
    "quant_train_renew_leaf": (True, {"use_quantized_grad": True}),
    "objective": ("poisson", {}),
    "num_class": (4, {"objective": "multiclass", "num_class": 3}),
    "boost_from_average": (False, {}),
    "sigmoid": (0.3, BINARY | {"lambda_l2": 5}),
    "is_unbalance": (True, BINARY),
    "scale_pos_weight": (3, BINARY),
    "alpha": (0.3, {"objective": "huber"}),
    "fair_c": (3, {"objective": "fair"}),
    "poisson_max_delta_step": (0.1, {"objective": "poisson"}),
    "tweedie_variance_power": (1.1, {"objective": "tweedie"}),
    "lambdarank_truncation_level": (2, RANKING),
    "lambdarank_norm": (False, RANKING),
    "label_gain": ([0, 5, 6], RANKING),
    "drop_rate": (0.01, DART),
    "max_drop": (1, DART | {"drop_rate": 1}),
    "skip_drop": (1, DART),
    "uniform_drop": (True, DART | {"max_drop": 1}),
    "xgboost_dart_mode": (True, DART),
    "drop_seed": (9000, DART),
    "feature_contri": ([0.01, 1, 1, 1, 1], {}),
    "forcedsplits_filename": (str(Path(__file__).with_name("forced_splits.json")), {}),
    "reg_sqrt": (True, {}),
    "objective_seed": (9, {"objective": "rank_xendcg"}),
    "lambdarank_position_bias_regularization": (5, RANKING),
    "bagging_by_query": (True, RANKING | BAGGING),
    "boosting": ("rf", BAGGING),
    "num_iterations": (2, {}),
    "learning_rate": (0.2, {}),
    "num_leaves": (3, {}),
    "max_depth": (1, {}),
    "min_data_in_leaf": (150, {}),
    "min_sum_hessian_in_leaf": (150, {}),
    "lambda_l1": (5, {}),
    "lambda_l2": (5, {}),
    "min_gain_to_split": (10, {}),
    "max_delta_step": (0.1, {}),
    "path_smooth": (50, {}),
    "max_cat_to_onehot": (20, MANY_CATEGORIES),
    "max_cat_threshold": (1, MANY_CATEGORIES),
    "min_data_per_group": (10, {}),
    "cat_smooth": (100, MANY_CATEGORIES),
    "cat_l2": (100, MANY_CATEGORIES),
    "monotone_constraints": ([-1, 0, 0, 0, 0], {}),
    "monotone_penalty": (3, {"monotone_constraints": [1, 0, 0, 0, 0]}),
    "interaction_constraints": ([[0], [1], [2, 3, 4]], {}),
    "data_sample_strategy": ("goss", {}),
    "bagging_fraction": (0.8, BAGGING),
    "pos_bagging_fraction": (0.5, BINARY | {"bagging_freq": 1}),
    "neg_bagging_fraction": (0.5, BINARY | {"bagging_freq": 1}),
    "bagging_freq": (2, BAGGING),
    "top_rate": (0.5, GOSS),
    "other_rate": (0.5, GOSS),
    "feature_fraction": (0.4, {}),
    "feature_fraction_bynode": (0.4, {}),
    "extra_trees": (True, {}),
    "seed": (9, BAGGING),
    "bagging_seed": (9, BAGGING),
    "feature_fraction_seed": (9, {"feature_fraction": 0.4}),
    "extra_seed": (9, {"extra_trees": True}),
    "feature_pre_filter": (False, {"feature_fraction": 0.4, "min_data_in_leaf": 70}),
    "max_bin": (4, {}),
    "max_bin_by_feature": ([3, 3, 3, 3, 20], {}),
    "forcedbins_filename": (str(Path(__file__).with_name("forced_bins.json")), {"max_bin": 4}),
    "min_data_in_bin": (100, {}),
    "bin_construct_sample_cnt": (60, {}),
    "use_missing": (False, {}),
    "zero_as_missing": (True, {}),
    "data_random_seed": (9, {"bin_construct_sample_cnt": 60}),
}


def rows():
    """Whole numbers, of which the last column serves as categories, and one has zeros and NaN. Labels are 0 to 2."""
    generator = np.random.default_rng(0)
    features = generator.integers(12, size=(600, 5)).astype(float)
    score = features[:, 0] - features[:, 1] + features[:, 2] + 4 * (features[:, 4] % 3) + generator.normal(0, 3, 600)
    features[::7, 1] = np.nan
    features[:, 3] = features[:, 3] == 0  # too rare for a large min_data_in_leaf
    return features, np.digitize(score, [8, 14])


def predictions(library, settings):
    features, label = rows()
    settings = {"verbosity": -1, "num_threads": 1, "num_leaves": 6, "learning_rate": 0.5, "device": "cpu"} | settings
    data = library.Dataset(features, label, group=[20] * 30, categorical_feature=[4], position=np.arange(600) % 5)
    return library.train(settings, data, 4).predict(features)


def test_every_name_and_alias_is_known():
    assert len(SPELLINGS) > 130
    for name, spellings in SPELLINGS.items():
        for spelling in spellings:
            assert canonical_names({spelling: "value"}, strict=True) == {name: "value"}


def test_every_parameter_is_supported_harmless_or_refused_under_each_alias():
    listed = [*PARAMETERS, *HARMLESS, *NEUTRAL_VALUES]
    assert len(listed) == len(set(listed))
    for name in SPELLINGS.keys() - PARAMETERS.keys():
        for spelling in SPELLINGS[name]:
            if name in HARMLESS:
                assert Params.parse({spelling: CHANGED[name]}, strict=True) == Params.parse()
            else:
                with pytest.raises(ParameterError, match=f"{name}=7 is not implemented"):
                    Params.parse({spelling: "7"})


@pytest.mark.parametrize("mode", MODES, ids=lambda mode: "-".join(map(str, mode.values())))
def test_what_is_accepted_without_effect_has_none_in_lightgbm(mode):
    assert sorted(CHANGED) == sorted(HARMLESS)
    neutral = {name: values[0] for name, values in NEUTRAL_VALUES.items() if values}
    plain = predictions(lightgbm, mode)
    for left_out in ("force_col_wise", "force_row_wise"):
        np.testing.assert_allclose(predictions(lightgbm, mode | neutral | CHANGED | {left_out: False}), plain, 1e-9)


@pytest.mark.parametrize("mode", [{"linear_tree": True}], ids=str)
def test_the_same_values_do_act_in_the_modes_that_are_refused(mode):
    changed = predictions(lightgbm, mode | CHANGED | {"force_col_wise": False})
    assert not np.allclose(changed, predictions(lightgbm, mode))
    with pytest.raises(ParameterError, match="is not implemented"):
        Params.parse(mode)


def test_no_supported_parameter_that_changes_lightgbms_model_leaves_ours_alone():
    roles = (Role.OBJECTIVE, Role.BOOSTING, Role.SAMPLING, Role.BINNING)
    shaping = {name for name in SPELLINGS if name in PARAMETERS and PARAMETERS[name].role in roles}
    assert shaping - ACTING.keys() == {"monotone_constraints_method"}  # refused wherever it would act
    for library in (lightgbm, oocgbm):
        plain, ignored = {}, []
        for name, (value, mode) in ACTING.items():
            if str(mode) not in plain:
                plain[str(mode)] = predictions(library, mode)
            before, after = plain[str(mode)], predictions(library, mode | {name: value})
            ignored += [name] if before.shape == after.shape and np.allclose(before, after) else []
        assert ignored == [], library.__name__
