"""Public files with text columns, and in LibSVM's format, train as they are. `pytest -rP` shows the losses."""

import lightgbm
import numpy as np
import pandas as pd
from sklearn.datasets import load_svmlight_file
from sklearn.metrics import log_loss, mean_squared_error

from command_line import call, succeeded

# Otherwise the defaults. These were fixed before any result was seen.
SETTINGS = {"num_iterations": 30, "learning_rate": 0.2, "verbosity": -1}
TOLERANCE = 1.02


def our_predictions(train, test, folder, **params):
    words = [f"{name}={value}" for name, value in (SETTINGS | params).items()]
    succeeded(call("train", train, "-o", folder / "model.txt", *words))
    succeeded(call("predict", folder / "model.txt", test, "-o", folder / "predictions.txt"))
    return np.loadtxt(folder / "predictions.txt")


def assert_as_good(name, ours, theirs):
    figures = f"{name} {ours:.6g}; LightGBM's {theirs:.6g}"
    print(figures)
    assert ours <= TOLERANCE * theirs, figures


def test_flights_with_text_columns_and_missing_values(public_data, device_type, tmp_path):
    flights = pd.read_parquet(public_data / "nycflights13" / "nycflights13.parquet")
    is_test = np.random.default_rng(0).random(len(flights)) < 0.2
    train, test = tmp_path / "train.parquet", tmp_path / "test.csv"
    flights[~is_test].to_parquet(train, index=False)
    flights[is_test].to_csv(test, index=False)
    ours = our_predictions(train, test, tmp_path, label="arr_delay", device_type=device_type)

    labels = flights.pop("arr_delay")
    flights = flights.astype(dict.fromkeys(flights.select_dtypes(exclude="number"), "category"))
    theirs = lightgbm.train(SETTINGS | {"num_threads": 1}, lightgbm.Dataset(flights[~is_test], labels[~is_test]))
    losses = (mean_squared_error(labels[is_test], values) for values in (ours, theirs.predict(flights[is_test])))
    assert_as_good(f"nycflights13 on {device_type}: squared error", *losses)
    served = lightgbm.Booster(model_file=tmp_path / "model.txt")
    np.testing.assert_array_equal(served.predict(flights[is_test]), ours)


def test_mushrooms_in_libsvm_format(public_data, device_type, tmp_path):
    train, test = (public_data / "agaricus" / f"agaricus.txt.{part}" for part in ("train", "test"))
    ours = our_predictions(train, test, tmp_path, objective="binary", device_type=device_type)
    theirs = lightgbm.train(SETTINGS | {"objective": "binary", "num_threads": 1}, lightgbm.Dataset(train))
    labels = load_svmlight_file(test)[1]
    losses = (log_loss(labels, values) for values in (ours, theirs.predict(test)))
    assert_as_good(f"agaricus on {device_type}: log loss", *losses)
