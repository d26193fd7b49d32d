"""dask frames that come from a shuffle."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import oocgbm
from oocgbm.errors import InputError

PARAMS = {"learning_rate": 1, "min_data_in_leaf": 1, "min_data_in_bin": 1, "verbosity": -1, "device_type": "cpu"}
KEYS = np.random.default_rng(0).permutation(60)
FRAME = pd.DataFrame({"key": KEYS, "x": KEYS % 2, "y": 8.0 * (KEYS % 2)})


def merged(**options):
    left, right = (dd.from_pandas(FRAME[["key", name]], npartitions=3) for name in "xy")
    return left.merge(right, on="key", **options)


def assert_trains_and_predicts(frame):
    booster = oocgbm.train(PARAMS, oocgbm.Dataset(frame[["x"]], frame["y"]), 1)
    np.testing.assert_allclose(booster.predict(frame[["x"]]).compute(), frame["y"].compute(), atol=1e-6)


@pytest.mark.parametrize("method", [None, "p2p"])
def test_a_merge_is_refused_wherever_its_order_counts(method):
    frame, steady = merged(shuffle_method=method), dd.from_pandas(FRAME, npartitions=3)
    booster = oocgbm.train(PARAMS, oocgbm.Dataset(FRAME[["x"]], FRAME["y"]), 1)
    for subject, use in [
        ("data", lambda: oocgbm.Dataset(frame, params={"label": "y"}).construct()),
        ("data", lambda: oocgbm.Dataset(frame[["x"]].values, FRAME["y"]).construct()),
        ("data", lambda: oocgbm.Dataset(lambda: [frame], params={"label": "y"}).construct()),
        ("label", lambda: oocgbm.Dataset(steady[["x"]], frame["y"]).construct()),
        ("label", lambda: oocgbm.Dataset((steady[["x"]], frame["y"])).construct()),
        ("y", lambda: oocgbm.LGBMRegressor(**PARAMS).fit(FRAME[["x"]], frame["y"])),
        ("data", lambda: booster.predict(frame[["x"]])),
    ]:
        with pytest.raises(InputError, match=rf"{subject} comes from a shuffle.*persist\(\)"):
            use()


def test_a_merge_that_is_persisted_or_keeps_its_order_is_read():
    assert_trains_and_predicts(merged().persist())
    with dask.config.set({"dataframe.shuffle.method": "tasks"}):
        assert_trains_and_predicts(merged())
    assert_trains_and_predicts(dd.from_pandas(FRAME[["key", "x"]], npartitions=3).merge(FRAME[["key", "y"]]))


@pytest.mark.parametrize("sort", ["sort_values", "set_index"])
def test_a_sort_settles_the_order_unless_it_has_ties(sort):
    frame = dd.from_pandas(FRAME.assign(tied=KEYS // 3), npartitions=2)
    assert_trains_and_predicts(getattr(frame, sort)("key"))
    with pytest.raises(InputError, match="persist"):
        assert_trains_and_predicts(getattr(frame, sort)("tied"))
