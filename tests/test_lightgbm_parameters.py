"""Walks LightGBM's own list of parameters: each is supported, harmless, or refused by name."""

import lightgbm
import numpy as np
import pytest

from oocgbm.errors import ParameterError
from oocgbm.params import PARAMETERS, Params, canonical_names
from oocgbm.params.unimplemented import DORMANT, INTERNAL, NEUTRAL_VALUES

# From LGBM_DumpParamAliases. Each name is the first of its own spellings.
SPELLINGS = lightgbm.basic._ConfigAliases._get_all_param_aliases()
HARMLESS = [entry.split()[0] for entry in (*INTERNAL, *DORMANT)]

# Far from the default of each. force_col_wise excludes force_row_wise, so those two take turns.
CHANGED = {
    "convert_model": "model.cpp",
    "deterministic": True,
    "drop_rate": 0.9,
    "drop_seed": 77,
    "enable_bundle": False,
    "force_col_wise": True,
    "force_row_wise": True,
    "gpu_platform_id": 1,
    "gpu_use_dp": True,
    "histogram_pool_size": 64,
    "is_enable_sparse": False,
    "lambdarank_position_bias_regularization": 5,
    "linear_lambda": 5,
    "local_listen_port": 12500,
    "machine_list_filename": "machines.txt",
    "max_drop": 1,
    "num_grad_quant_bins": 2,
    "objective_seed": 77,
    "pre_partition": True,
    "precise_float_parser": True,
    "pred_early_stop_freq": 1,
    "pred_early_stop_margin": 0.001,
    "quant_train_renew_leaf": True,
    "refit_decay_rate": 0.1,
    "skip_drop": 0,
    "stochastic_rounding": False,
    "time_out": 1,
    "top_k": 1,
    "two_round": True,
    "uniform_drop": True,
    "xgboost_dart_mode": True,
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


def rows():
    """Whole numbers, of which the last column serves as categories, and one has zeros and NaN. Labels are 0 to 2."""
    generator = np.random.default_rng(0)
    features = generator.integers(12, size=(600, 5)).astype(float)
    score = features[:, 0] - features[:, 1] + features[:, 2] + 4 * (features[:, 4] % 3) + generator.normal(0, 3, 600)
    features[::7, 1] = np.nan
    return features, np.digitize(score, [8, 14])


def predictions(library, settings):
    features, label = rows()
    settings = {"verbosity": -1, "num_threads": 1, "num_leaves": 6, "learning_rate": 0.5, "device": "cpu"} | settings
    data = library.Dataset(features, label, group=[20] * 30, categorical_feature=[4])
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
    neutral = {name: values[0] for name, values in NEUTRAL_VALUES.items() if values} | {"feature_contri": [1] * 5}
    plain = predictions(lightgbm, mode)
    for left_out in ("force_col_wise", "force_row_wise"):
        np.testing.assert_allclose(predictions(lightgbm, mode | neutral | CHANGED | {left_out: False}), plain, 1e-9)


@pytest.mark.parametrize("mode", [{"boosting": "dart"}, {"linear_tree": True}, {"use_quantized_grad": True}], ids=str)
def test_the_same_values_do_act_in_the_modes_that_are_refused(mode):
    changed = predictions(lightgbm, mode | CHANGED | {"force_col_wise": False})
    assert not np.allclose(changed, predictions(lightgbm, mode))
    with pytest.raises(ParameterError, match="is not implemented"):
        Params.parse(mode)
