import re
from pathlib import Path

import numpy as np
import pytest

from oocgbm.errors import ParameterError
from oocgbm.params import PARAMETERS, Params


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
        ("device_type", "GPU", "gpu"),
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
        ("metric", print),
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
