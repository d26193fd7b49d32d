import json
import re

import lightgbm
import numpy as np
import pandas as pd
import pytest

from lightgbm_models import KINDS, chain_text, model_text
from oocgbm import Booster, InputError


def pair(kind):
    return Booster(model_str=model_text(kind)), lightgbm.Booster(model_str=model_text(kind))


def as_json(dump):
    """So that the order of the keys and the types of the numbers count too.

    The file has six digits of these fields, and LightGBM's parser for them can miss the nearest float by one bit.
    """
    rough = r'("(?:internal_value|internal_weight|shrinkage)": )([^,]*)'
    return re.sub(rough, lambda found: f"{found[1]}{float(found[2]):.12g}", json.dumps(dump))


@pytest.mark.parametrize("kind", KINDS)
def test_the_dump_and_the_frame_are_lightgbms(kind):
    ours, theirs = pair(kind)
    for arguments in [(), (2, 0, "gain"), (None, 0, "split", lambda fields: {"size": len(fields), **fields})]:
        assert as_json(ours.dump_model(*arguments)) == as_json(theirs.dump_model(*arguments))
    assert as_json(ours.dump_model(2, 1)["tree_info"]) == as_json(theirs.dump_model(2, 1)["tree_info"])
    pd.testing.assert_frame_equal(ours.trees_to_dataframe(), theirs.trees_to_dataframe(), rtol=1e-15, atol=0)


def test_a_tree_may_be_deeper_than_the_recursion_limit():
    booster = Booster(model_str=chain_text(3000))
    node = booster.dump_model()["tree_info"][0]["tree_structure"]
    for _ in range(3000):
        node = node["right_child"]
    assert node["leaf_value"] == 3000
    assert booster.trees_to_dataframe().iloc[-1][["node_depth", "parent_index"]].tolist() == [3001, "0-S2999"]
    assert booster.get_split_value_histogram("x", 3)[0].tolist() == [1000] * 3


@pytest.mark.parametrize("feature", [0, "Column_1", 5])
def test_histograms_of_thresholds_are_lightgbms(feature):
    ours, theirs = pair("multiclass with categories")
    for bins in (None, 3, 1000, "sqrt"):
        np.testing.assert_equal(*(booster.get_split_value_histogram(feature, bins) for booster in (ours, theirs)))
        tables = (booster.get_split_value_histogram(feature, bins, True) for booster in (ours, theirs))
        pd.testing.assert_frame_equal(*tables)


@pytest.mark.parametrize(("feature", "message"), [(4, "is categorical"), (6, "no feature 6"), ("y", "no feature 'y'")])
def test_a_histogram_needs_a_numerical_feature(feature, message):
    with pytest.raises(InputError, match=message):
        pair("multiclass with categories")[0].get_split_value_histogram(feature)
