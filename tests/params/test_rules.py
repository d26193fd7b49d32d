import lightgbm
import pytest

from lightgbm_models import tiny_model
from oocgbm.errors import ParameterError
from oocgbm.params import Params, canonical_names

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
        tiny_model(settings)
    with pytest.raises(ParameterError, match=message):
        Params.parse(settings).check_complete()
    tiny_model(settings | mend)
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
