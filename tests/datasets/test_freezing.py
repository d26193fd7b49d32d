"""A run may repeat the `missing_values` of a store, but not add one that its bins may hold."""

import pandas as pd
import pytest

from command_line import call, error_of, succeeded
from oocgbm import build_store

SENTINELS = pd.DataFrame({"y": 5, "x": [0, 1, 1] * 20, "z": [0.0, 8.0, -9.0] * 20, "w": [1.0, 1.0, -9.0] * 20})
KEEPING = {"label": "y", "keep_columns": "z,w", "min_data_in_bin": 1, "verbosity": -1}


@pytest.mark.parametrize(
    ("command", "value", "holder"),
    [("train", "5.0", "its label holds"), ("cv", "1", "the feature 'x' may hold"), ("plan", "Tbd", "'town' holds")],
)
def test_missing_values_that_need_binning_again_are_refused(tmp_path, command, value, holder):
    build_store(SENTINELS.assign(town=["Oslo", "TBD"] * 30), tmp_path / "store", KEEPING)
    output = ["-o", tmp_path / "model"] * (command == "train")
    error = error_of(call(command, tmp_path / "store", *output, f"missing_values={value}"))
    assert f"missing_values={value.lower()} was given" in error
    assert f"{holder} it: bin the data again" in error


def test_the_missing_values_of_a_store_may_be_given_again(tmp_path):
    SENTINELS.to_csv(tmp_path / "data", index=False)
    succeeded(call("bin", tmp_path / "data", "-o", tmp_path / "store", "label=x", "missing_values=0.5"))
    succeeded(call("train", tmp_path / "store", "-o", tmp_path / "model", "missing_values=0.50", "num_trees=1"))
