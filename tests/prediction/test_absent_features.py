"""Under `absent_columns=missing`, a feature that a table lacks is missing, or else has its commonest value."""

import lightgbm
import numpy as np
import pandas as pd
import pytest

import oocgbm
from oocgbm.errors import InputError

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "given": RNG.integers(0, 2, 900) * 1.0,
        "middle": RNG.choice([-1.0, 0, 3, 5, 9], 900, p=[0.15, 0.15, 0.1, 0.4, 0.2]),
        "lowest": RNG.choice([-7.0, 0, 1], 900, p=[0.4, 0.3, 0.3]),
        "gaps": RNG.choice([np.nan, 1, 2], 900, p=[0.1, 0.1, 0.8]),
        "kind": RNG.choice([0, 1, 2], 900, p=[0.2, 0.3, 0.5]),
    }
)
LABEL = 9 * TABLE.given + TABLE.middle + TABLE.lowest + 3 * TABLE.gaps.fillna(-3) + 4 * (TABLE.kind == 2)
STAND_INS = {"middle": 5.0, "lowest": -7.0, "gaps": np.nan, "kind": 2}


@pytest.fixture(scope="module", params=[oocgbm, lightgbm], ids=["own", "LightGBM's"])
def booster(request):
    data = request.param.Dataset(TABLE, LABEL, categorical_feature=["kind"])
    return oocgbm.Booster(model_str=request.param.train({"verbosity": -1}, data, 10).model_to_string())


@pytest.mark.parametrize("kind", [{}, {"pred_contrib": True}], ids=str)
@pytest.mark.parametrize("dtype", [float, pd.SparseDtype(float, 0)], ids=["dense", "sparse"])
def test_the_predictions_are_those_of_the_filled_table(booster, kind, dtype):
    assert booster.feature_importance().all()
    found = booster.predict(TABLE[["given"]].astype(dtype), absent_columns="missing", **kind)
    np.testing.assert_array_equal(found, booster.predict(TABLE.assign(**STAND_INS), **kind))


def test_a_table_with_none_of_the_features_is_still_refused(booster):
    with pytest.raises(InputError, match="has no column 'given'"):
        booster.predict(TABLE.add_prefix("other_"), absent_columns="missing")
    with pytest.raises(InputError, match="has 2 columns, but the model has 5"):
        booster.predict(np.ones((3, 2)), absent_columns="missing")
