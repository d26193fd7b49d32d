"""The tools that users put around LightGBM take `to_lightgbm()`, and give oocgbm's own predictions."""

import functools
import pickle
import sys

import lightgbm
import numpy as np
import optuna
import pandas as pd
import pytest
import shap
import treelite
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import oocgbm
from both_libraries import BINARY, FOLDS, FRAME, GROUP, KINDS, TOWNS, YES, E, P, X, Y, difference

ESTIMATORS = {
    "regressor": (oocgbm.OOCGBMRegressor, Y, {}),
    "two classes": (oocgbm.LGBMClassifier, np.array(["no", "yes"])[YES], {}),
    "three classes": (oocgbm.LGBMClassifier, 10 * KINDS, {}),
    "ranker": (oocgbm.LGBMRanker, KINDS, {"group": GROUP, "eval_group": [GROUP]}),
}
KINDS_OF_MODEL = ["booster", *ESTIMATORS]


@functools.cache
def fitted(kind):
    if kind == "booster":
        return oocgbm.train(BINARY, oocgbm.Dataset(FRAME, YES), 3)
    estimator, labels, more = ESTIMATORS[kind]
    return estimator(**E).fit(FRAME, labels, eval_set=[(FRAME, labels)], **more)


def numbers_of(model):
    return getattr(model, "predict_proba", model.predict)(FRAME)


@pytest.mark.filterwarnings("ignore:The argument 'eval_set'")
@pytest.mark.parametrize("kind", ESTIMATORS)
def test_an_estimator_becomes_the_one_that_lightgbm_would_have_fitted(kind):
    (estimator, labels, more), ours = ESTIMATORS[kind], fitted(kind)
    theirs = getattr(lightgbm, estimator.__name__.replace("OOCGBM", "LGBM"))(**E)
    theirs.fit(FRAME, labels, eval_set=[(FRAME, labels)], **more)
    pickled = pickle.dumps(ours.to_lightgbm())
    assert b"oocgbm" not in pickled
    handed = pickle.loads(pickled)
    assert type(handed) is type(theirs)
    for name in (name for name in dir(theirs) if name.endswith("_") and not name.startswith("_")):
        assert difference(getattr(handed, name), getattr(theirs, name), name) is None
    np.testing.assert_allclose(numbers_of(handed), numbers_of(ours), rtol=1e-12)
    assert difference(handed.predict(FRAME), theirs.predict(FRAME)) is None
    refitted = clone(handed).fit(FRAME, labels, eval_set=[(FRAME, labels)], **more)
    assert difference(numbers_of(refitted), numbers_of(ours)) is None


def test_only_the_parameters_that_lightgbm_reads_are_handed_over():
    own = {"device_type": "auto", "host_memory": "1GB", "storage_options": {"key": "SECRET"}, "num_workers": 0}
    ours = oocgbm.LGBMClassifier(**E | own, is_unbalance=1, interaction_constraints=[["a"], ["b", "c"]], max_bins=9)
    with pytest.raises(NotFittedError):
        ours.to_lightgbm()
    handed = ours.fit(FRAME, YES).to_lightgbm()
    params = handed.get_params()
    assert not params.keys() & own.keys()
    assert [params[name] for name in ("is_unbalance", "interaction_constraints", "max_bins")] == [
        True,
        [[0], [1, 2]],
        9,
    ]
    np.testing.assert_allclose(handed.predict_proba(FRAME), ours.predict_proba(FRAME), rtol=1e-12)


def test_a_booster_keeps_its_best_round_and_its_categories():
    data = oocgbm.Dataset(TOWNS, Y)
    params = P | {"learning_rate": 1.5, "early_stopping_round": 1, "min_data_per_group": 5}
    ours = oocgbm.train(params, data, 30, [data.create_valid(TOWNS, Y[::-1])], keep_training_booster=True)
    handed = ours.to_lightgbm()
    assert (type(handed), handed.best_score) == (lightgbm.Booster, ours.best_score)
    assert 0 < handed.best_iteration == ours.best_iteration < handed.current_iteration()
    recoded = TOWNS.assign(c=TOWNS["c"].cat.reorder_categories(list("zyxw")))
    np.testing.assert_allclose(handed.predict(recoded), ours.predict(TOWNS), rtol=1e-12)


@pytest.mark.parametrize(
    ("table", "params", "warning"),
    [
        (FRAME, {"missing_values": "11"}, "missing_values: give it NaN"),
        (FRAME.assign(a=pd.to_datetime(FRAME["a"], unit="D")), {}, "seconds since 1970 for 'a'"),
        (TOWNS.astype({"c": str}), {}, "give it 'c' and the other text features"),
    ],
)
def test_values_that_lightgbm_would_misread_get_a_warning(table, params, warning):
    with pytest.warns(UserWarning, match=warning):
        oocgbm.train(P | params, oocgbm.Dataset(table, Y), 1).to_lightgbm()


def test_an_absent_lightgbm_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "lightgbm", None)
    with pytest.raises(ImportError, match="pip install lightgbm"):
        fitted("booster").to_lightgbm()


@pytest.mark.filterwarnings("ignore:LightGBM binary classifier")
@pytest.mark.parametrize("kind", KINDS_OF_MODEL)
def test_shap_explains_the_model(kind):
    model = fitted(kind)
    contributions = model.predict(FRAME, pred_contrib=True).reshape(len(X), -1, 5).transpose(0, 2, 1)
    explanation = shap.TreeExplainer(model.to_lightgbm())(FRAME)
    np.testing.assert_allclose(explanation.values, contributions[:, :-1].squeeze(), atol=1e-12)
    # With background rows, SHAP walks the trees itself.
    own_walk = shap.TreeExplainer(model.to_lightgbm(), X[:20])(X)
    total = own_walk.values.sum(axis=1) + own_walk.base_values
    np.testing.assert_allclose(total, model.predict(FRAME, raw_score=True), atol=1e-6)


def test_treelite_serves_the_model():
    served = treelite.frontend.from_lightgbm(fitted("booster").to_lightgbm())
    np.testing.assert_allclose(treelite.gtil.predict(served, X, nthread=1).ravel(), numbers_of(fitted("booster")), 3e-7)


@pytest.mark.parametrize("kind", KINDS_OF_MODEL)
def test_onnx_predicts_the_same(kind):
    from onnx.reference import ReferenceEvaluator
    from onnxmltools import convert_lightgbm
    from onnxmltools.convert.common.data_types import FloatTensorType

    model = fitted(kind)
    graph = convert_lightgbm(model.to_lightgbm(), initial_types=[("X", FloatTensorType([None, 4]))], zipmap=False)
    *labels, numbers = ReferenceEvaluator(graph).run(None, {"X": X.astype(np.float32)})
    np.testing.assert_allclose(numbers[:, 1] if kind == "booster" else numbers.squeeze(), numbers_of(model), atol=1e-5)
    if hasattr(model, "classes_"):
        assert labels[0].tolist() == model.predict(FRAME).tolist()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["booster", "two classes"])
def test_mlflow_logs_and_serves_the_model(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    for variable in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"):
        monkeypatch.setenv(variable, (tmp_path / "runs").as_uri())
    import mlflow

    with mlflow.start_run():
        # Without a list of requirements, MLflow would start a process to find them.
        logged = mlflow.lightgbm.log_model(fitted(kind).to_lightgbm(), name="model", pip_requirements=["lightgbm"])
    served = mlflow.pyfunc.load_model(logged.model_uri)
    assert difference(fitted(kind).predict(FRAME), served.predict(FRAME)) is None


def with_train(rate, callback):
    data = oocgbm.Dataset(X, YES)
    oocgbm.train(BINARY | {"eta": rate}, data, 3, [data.create_valid(X, YES)], callbacks=[callback])


def with_cv(rate, callback):
    oocgbm.cv(BINARY | {"eta": rate}, oocgbm.Dataset(X, YES), 3, FOLDS, callbacks=[callback])


def with_an_estimator(rate, callback):
    oocgbm.LGBMClassifier(learning_rate=rate, **E).fit(X, YES, eval_X=X[:99], eval_y=YES[:99], callbacks=[callback])


@pytest.mark.parametrize("run", [with_train, with_cv, with_an_estimator])
def test_optunas_callback_prunes_the_slow_learner(run):
    from optuna_integration import LightGBMPruningCallback

    def objective(trial):
        run([0.2, 0.001, 0.3][trial.number], LightGBMPruningCallback(trial, "binary_logloss"))
        return 0

    study = optuna.create_study(pruner=optuna.pruners.MedianPruner(n_startup_trials=1))
    study.optimize(objective, n_trials=3)
    steps = [(trial.state.name, len(trial.intermediate_values)) for trial in study.trials]
    assert steps == [("COMPLETE", 3), ("PRUNED", 1), ("COMPLETE", 3)]
