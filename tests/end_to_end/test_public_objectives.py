"""Each objective's test loss on real data, beside LightGBM's. `pytest -rP` shows the figures."""

import lightgbm
import numpy as np
import pandas as pd
import pytest

import oocgbm
from training_samples import QUIET, trees_of

PARAMS = QUIET | {"num_leaves": 15, "learning_rate": 0.2, "num_iterations": 30, "num_threads": 1}
LABELS_OF_DELAYS = {
    **dict.fromkeys(("l1", "huber", "quantile"), lambda delay: delay),
    "fair": lambda delay: delay / 60,  # in minutes, far beyond fair_c, its steps diverge under either library
    **dict.fromkeys(("poisson", "tweedie"), lambda delay: np.maximum(delay, 0)),
    **dict.fromkeys(("mape", "gamma"), lambda delay: delay + 100),
    "cross_entropy": lambda delay: np.clip(delay / 60, 0, 1),
}


@pytest.fixture(scope="module")
def flights(public_data):
    table = pd.read_parquet(public_data / "nycflights13" / "nycflights13.parquet").select_dtypes("number")
    table = table.sample(30_000, random_state=0)
    return table.drop(columns="arr_delay").to_numpy(), table["arr_delay"].to_numpy()


def compare(params, X, y, training_rows, device_type):
    def train(library, **own):
        data = library.Dataset(X[:training_rows], y[:training_rows])
        return library.train(params | own, data, valid_sets=[data.create_valid(X[training_rows:], y[training_rows:])])

    ours, theirs = train(oocgbm, device_type=device_type), train(lightgbm)
    print(dict(ours.best_score["valid_0"]), "LightGBM:", dict(theirs.best_score["valid_0"]))
    assert ours.best_score["valid_0"] == pytest.approx(theirs.best_score["valid_0"], rel=1e-8)
    if device_type != "cpu":
        assert trees_of(ours) == trees_of(train(oocgbm, device_type="cpu"))


@pytest.mark.parametrize("objective", LABELS_OF_DELAYS)
def test_flight_delays(flights, objective, device_type):
    X, delays = flights
    compare(PARAMS | {"objective": objective}, X, LABELS_OF_DELAYS[objective](delays), 20_000, device_type)


@pytest.mark.parametrize("weighing", [{"is_unbalance": True}, {"scale_pos_weight": 3}])
def test_late_flights(flights, weighing, device_type):
    X, delays = flights
    compare(PARAMS | {"objective": "binary"} | weighing, X, delays > 30, 20_000, device_type)


def test_each_class_against_the_rest(public_data, device_type):
    folder = public_data / "multiclass_classification"
    table = np.vstack([np.loadtxt(folder / f"multiclass.{part}") for part in ("train", "test")])
    params = PARAMS | {"objective": "multiclassova", "num_class": 5, "num_iterations": 10}
    compare(params, table[:, 1:], table[:, 0], 7000, device_type)
