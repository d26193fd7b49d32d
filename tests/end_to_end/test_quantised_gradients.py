"""Training with `use_quantized_grad`, beside LightGBM's own quantised mode. `pytest -rP` shows the figures."""

import lightgbm
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, root_mean_squared_error

import oocgbm
from option_samples import QUANTISED, table_for
from training_samples import QUIET, trees_of

PARAMS = QUIET | QUANTISED | {"num_leaves": 8, "num_threads": 1}
SEEDS = range(6)


@pytest.mark.parametrize("renews", [False, True])
@pytest.mark.parametrize(("objective", "bins"), [("l2", 4), ("l2", 31), ("binary", 16)])
def test_without_random_rounding_the_model_is_lightgbms(objective, bins, renews, device_type):
    params = PARAMS | {"objective": objective, "num_grad_quant_bins": bins, "quant_train_renew_leaf": renews}
    params |= {"stochastic_rounding": False}
    X, y, _ = table_for(params, 3000)
    ours = oocgbm.train(params | {"device_type": device_type}, oocgbm.Dataset(X, y), 3)
    theirs = lightgbm.train(params, lightgbm.Dataset(X, y), 3)
    np.testing.assert_allclose(ours.predict(X, raw_score=True), theirs.predict(X, raw_score=True), atol=1e-6)


def test_renewed_leaves_keep_monotone_constraints():
    X, y, _ = table_for({}, 2000)
    params = PARAMS | {"quant_train_renew_leaf": True, "monotone_constraints": [-1] * 40, "num_leaves": 31}
    booster, rows = oocgbm.train(params, oocgbm.Dataset(X, y), 10), np.nan_to_num(X[:200])
    assert all((booster.predict(rows + step) <= booster.predict(rows)).all() for step in np.eye(40))


@pytest.mark.parametrize("mode", [{"working_set_features": 0.5}, {"working_set_rows": 0.5}], ids=str)
def test_working_sets_learn_as_well_and_alike_on_every_device(mode, paging_device):
    (X, y, _), (test_rows, test_labels, _) = table_for({}, 4000), table_for({}, 4000, seed=1)
    # The weights of a working set of rows spread the hessians, which four bins would round too coarsely.
    params = PARAMS | mode | {"working_set_refresh": 5, "num_grad_quant_bins": 64, "device_type": "cpu"}
    on_device, on_cpu, unquantised = (
        oocgbm.train(params | own, oocgbm.Dataset(X, y), 20)
        for own in ({"device_type": paging_device}, {}, {"use_quantized_grad": False})
    )
    assert trees_of(on_device) == trees_of(on_cpu) != trees_of(unquantised)
    losses = [root_mean_squared_error(test_labels, model.predict(test_rows)) for model in (on_cpu, unquantised)]
    assert losses[0] < 1.02 * losses[1]


def test_it_cannot_be_switched_during_training():
    switch = oocgbm.reset_parameter(use_quantized_grad=[True, False])
    with pytest.raises(oocgbm.ParameterError, match="use_quantized_grad cannot be reset"):
        oocgbm.train(PARAMS, oocgbm.Dataset(*table_for({}, 200)[:2]), 2, callbacks=[switch])


def public_table(folder):
    if folder.name == "nycflights13":
        table = pd.read_parquet(folder / "nycflights13.parquet").select_dtypes("number").sample(12_000, random_state=0)
        return table.drop(columns="arr_delay").to_numpy(), table["arr_delay"].to_numpy()
    table = np.vstack([np.loadtxt(path) for path in (*folder.glob("*.train"), *folder.glob("*.test"))])
    return table[:, 1:], table[:, 0]


@pytest.mark.parametrize(
    ("name", "objective"),
    [
        ("nycflights13", {"objective": "l2"}),
        ("binary_classification", {"objective": "binary"}),
        ("multiclass_classification", {"objective": "multiclass", "num_class": 5}),
    ],
)
def test_the_loss_on_public_tables_is_within_the_spread_of_lightgbms(public_data, name, objective):
    X, y = public_table(public_data / name)
    half, loss = len(y) // 2, root_mean_squared_error if objective["objective"] == "l2" else log_loss

    def losses(library):
        data = library.Dataset(X[:half], y[:half], params=QUIET)
        models = (library.train(PARAMS | objective | {"seed": seed}, data, 30) for seed in SEEDS)
        return np.array([loss(y[half:], model.predict(X[half:])) for model in models])

    ours, theirs = losses(oocgbm), losses(lightgbm)
    print(f"{ours.mean():.4f}, and LightGBM's {theirs.mean():.4f} ± {theirs.std():.4f}")
    assert ours.mean() <= theirs.mean() + 2 * theirs.std()
