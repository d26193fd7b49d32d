"""Our model files load in LightGBM, SHAP and Treelite, and predict the same there."""

import lightgbm
import numpy as np
import pandas as pd
import pytest
import shap
import treelite

import oocgbm
from lightgbm_models import KINDS, awkward_table, model_text

TABLE, SIGNAL = awkward_table(400)
NAMES = ["price [usd]", "b", "c", "town", "size", "constant"]
FRAME = pd.DataFrame(TABLE, columns=NAMES).assign(size=pd.Categorical.from_codes(TABLE[:, 4].astype(int), list("SML")))
AMOUNT, CLASSES = np.exp(SIGNAL / 2), np.digitize(SIGNAL, [1, 2])
BASE = {"num_leaves": 8, "min_data_in_leaf": 5, "min_data_per_group": 5, "device_type": "cpu", "verbosity": -1}
AMOUNTS = ["regression", "l1", "huber", "fair", "quantile", "mape", "poisson", "gamma", "tweedie"]
CASES = {
    **{objective: ({"objective": objective}, AMOUNT) for objective in AMOUNTS},
    "binary": ({"objective": "binary", "sigmoid": 0.7, "is_unbalance": True}, CLASSES > 1),
    "cross_entropy": ({"objective": "cross_entropy"}, CLASSES / 2),
    "multiclass": ({"objective": "multiclass", "num_class": 3, "auc_mu_weights": [0, 1, 2, 1, 0, 1, 2, 1, 0]}, CLASSES),
    "multiclassova": ({"objective": "multiclassova", "num_class": 3, "sigmoid": 2}, CLASSES),
    "lambdarank": ({"objective": "lambdarank", "eval_at": [1, 3], "label_gain": [0, 1, 2.5]}, CLASSES),
    "rf": ({"objective": "binary", "boosting": "rf", "bagging_freq": 1, "bagging_fraction": 0.7}, CLASSES > 1),
    "constraints": (
        {
            "monotone_constraints": [1, -1, 0, 0, 0, 0],
            "interaction_constraints": [[0, 1], [2, 3, 4]],
            "max_bin_by_feature": [7, 9, 11, 70, 5, 3],
        },
        AMOUNT,
    ),
    "zero_as_missing": ({"zero_as_missing": True}, AMOUNT),
}


def train(params, labels):
    group = [20] * 20 if params.get("objective") == "lambdarank" else None
    return oocgbm.train(params, oocgbm.Dataset(FRAME, labels, group=group, categorical_feature=["town", "size"]), 3)


def trees_of(booster):
    return booster.model_to_string().partition("end of trees")[0]


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, np.reshape(theirs, ours.shape), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("case", CASES)
def test_other_tools_predict_the_same(case, tmp_path):
    params, labels = CASES[case]
    ours = train(BASE | params, labels).save_model(path := str(tmp_path / "model.txt"))
    codes = FRAME.assign(size=FRAME["size"].map(ours.category_codes()["size"])).to_numpy(float)
    predictions, contributions = ours.predict(FRAME), ours.predict(FRAME, pred_contrib=True)
    assert len(np.unique(predictions)) > 4

    theirs = lightgbm.Booster(model_file=path)
    assert_close(predictions, theirs.predict(FRAME))
    assert_close(contributions, theirs.predict(codes, pred_contrib=True))
    # With LightGBM's own files too, Treelite ignores zero_as_missing, and its sigmoid and softmax round to float32.
    rows = np.nan_to_num(TABLE[:, :3]).all(axis=1) if case == "zero_as_missing" else slice(None)
    served = treelite.gtil.predict(treelite.frontend.load_lightgbm_model(path), codes, nthread=1)
    np.testing.assert_allclose(predictions[rows], served.reshape(predictions.shape)[rows], rtol=3e-7)
    by_class = contributions.reshape(len(FRAME), -1, len(NAMES) + 1)
    assert_close(by_class[:, :, :-1].transpose(0, 2, 1), shap.TreeExplainer(ours.to_lightgbm())(codes).values)

    loaded = oocgbm.Booster(model_file=path)
    assert {name: loaded.params[name] for name in theirs.params} == theirs.params
    assert all(theirs.params[name] == value for name, value in params.items() if name != "objective")
    assert trees_of(train(loaded.params | {"device_type": "cpu"}, labels)) == trees_of(ours)


@pytest.mark.parametrize("kind", KINDS)
def test_the_params_of_lightgbms_model_can_be_trained_with(kind):
    params = oocgbm.Booster(model_str=model_text(kind)).params
    labels = CLASSES if params["num_class"] > 1 else CLASSES > 1
    trained = oocgbm.train(params, oocgbm.Dataset(TABLE, labels))
    assert trained.current_iteration() == oocgbm.Booster(model_str=model_text(kind)).current_iteration()
