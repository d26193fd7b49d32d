"""The parameters that a Booster shows keep their spellings, and neither a stale value nor a secret."""

import pickle

import numpy as np

import oocgbm
from oocgbm.params.spellings import completed_by, overridden


def test_a_parameter_is_the_same_under_any_alias():
    assert overridden({"eta": 1, "seed": 2, "new": 3}, {"shrinkage_rate": 4, "seed": None, "newer": 5}) == {
        "seed": 2,
        "new": 3,
        "shrinkage_rate": 4,
        "newer": 5,
    }
    assert completed_by({"eta": 1, "seed": None}, {"learning_rate": 2, "seed": 3}) == {"eta": 1, "seed": 3}


def test_a_booster_shows_no_stale_alias_and_saves_no_secret():
    secrets = {"storage_options": {"key": "SECRET"}, "test_data": "https://me:SECRET@127.0.0.1/a.csv"}
    booster = oocgbm.Booster({"eta": 0.5, "verbose": -1} | secrets, oocgbm.Dataset(np.eye(3), [1, 2, 3]))
    assert booster.reset_parameter({"learning_rate": 0.2}).params["eta"] == 0.2
    assert "test_data" in booster.params
    assert "SECRET" not in repr(booster.params)
    assert b"SECRET" not in pickle.dumps(booster)
