"""scikit-learn's own checks, and what it expects of parameters, clones and pickles."""

import inspect
import io
import pickle
import subprocess
import sys

import lightgbm
import numpy as np
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import oocgbm
from training_samples import mixed_table

SMALL = {"n_estimators": 2, "n_jobs": 1, "learning_rate": 0.8, "num_leaves": 5, "min_child_samples": 2}
_ROWS_COUNT = "bin edges and min_child_samples count rows and not their weights, as in LightGBM"
EXCEPTIONS = {
    "check_sample_weight_equivalence_on_dense_data": _ROWS_COUNT,
    "check_sample_weight_equivalence_on_sparse_data": _ROWS_COUNT,
}


class OneQueryRanker(oocgbm.OOCGBMRanker):
    """The checks give no `group`, and labels that are not relevances."""

    def fit(self, X, y):
        if y is None:
            return super().fit(X, y)
        y = np.asarray(y).real.astype(float)
        return super().fit(X, np.floor(np.abs(y)) % 4, group=[len(y)])


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
@pytest.mark.parametrize("kind", [oocgbm.OOCGBMClassifier, oocgbm.OOCGBMRegressor, OneQueryRanker])
def test_check_estimator(kind):
    results = check_estimator(kind(**SMALL), expected_failed_checks=EXCEPTIONS, on_skip=None)
    failed = {result["check_name"] for result in results if result["status"] == "xfail"}
    assert failed == (set() if kind is OneQueryRanker else set(EXCEPTIONS))
    assert sum(result["status"] == "passed" for result in results) > 30


@pytest.mark.parametrize("kind", ["Model", "Classifier", "Regressor", "Ranker"])
def test_signatures_are_lightgbms(kind):
    ours, theirs = getattr(oocgbm, f"LGBM{kind}"), getattr(lightgbm, f"LGBM{kind}")
    assert issubclass(ours, getattr(oocgbm, f"OOCGBM{kind}"))
    assert {name for name in dir(theirs) if not name.startswith("_")} - set(dir(ours)) <= {
        "feature_names_in_",  # set by fit
        "n_features_in_",
    }
    for method in {"__init__", "fit", "predict", "predict_proba", "decision_function"} & set(dir(theirs)):
        own, wanted = (
            [(each.name, each.kind, None if each.name == "y" else each.default) for each in parameters.values()]
            for parameters in (inspect.signature(getattr(side, method)).parameters for side in (ours, theirs))
        )
        assert own[: len(wanted)] == wanted


def test_a_grid_search_over_a_pipeline_chooses_as_lightgbm_does():
    X, y = mixed_table(300, 4, seed=2, classes=3)
    ours, theirs = (
        GridSearchCV(
            make_pipeline(StandardScaler(), kind(n_estimators=3, n_jobs=1, verbosity=-1)),
            {f"{kind.__name__.lower()}__num_leaves": [2, 4], f"{kind.__name__.lower()}__lambda_l2": [30]},
            cv=2,
            scoring="neg_log_loss",
        ).fit(X, y)
        for kind in (oocgbm.LGBMClassifier, lightgbm.LGBMClassifier)
    )
    np.testing.assert_allclose(ours.cv_results_["mean_test_score"], theirs.cv_results_["mean_test_score"], 1e-6)
    np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), 1e-5)


def test_keywords_survive_cloning_also_in_a_subclass():
    class Shallow(oocgbm.OOCGBMRegressor):
        def __init__(self, *, max_depth=2, **kwargs):
            super().__init__(max_depth=max_depth, **kwargs)

    twin = clone(Shallow(num_leaves=3, host_memory="1GB").set_params(max_bin=7))
    wanted = oocgbm.OOCGBMRegressor().get_params() | {"max_depth": 2, "num_leaves": 3}
    assert twin.get_params() == wanted | {"host_memory": "1GB", "max_bin": 7}


def test_credentials_are_not_shown_nor_pickled_with_a_model():
    X, y = mixed_table(60, 3, seed=2)
    model = clone(oocgbm.OOCGBMRegressor(**SMALL, storage_options={"secret": "hunter2"}))
    assert pickle.loads(pickle.dumps(model)).storage_options["secret"] == "hunter2"
    pickled = pickle.dumps(model.fit(X, y))
    assert "hunter2" not in repr(model) + model._repr_html_()
    assert b"hunter2" not in pickled
    np.testing.assert_array_equal(pickle.loads(pickled).predict(X), model.predict(X))


def test_a_pickled_model_names_only_classes_that_keep_their_place(tmp_path):
    class Recording(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(f"{module}.{name}")
            return super().find_class(module, name)

    X, y = mixed_table(60, 3, seed=2)
    options = SMALL | {"checkpoint_dir": tmp_path, "host_memory": "1GB"}
    models = [oocgbm.OOCGBMClassifier(**options).fit(X, y > np.median(y), eval_set=[(X, y > 0)])]
    models += [oocgbm.OOCGBMRegressor(**SMALL).fit(X, y), oocgbm.LGBMRegressor(**SMALL).fit(X, y)]
    models += [oocgbm.OOCGBMRanker(**SMALL).fit(X, y > np.median(y), group=[30, 30])]
    models += [oocgbm.cv({}, oocgbm.Dataset(X, y), 2, nfold=2, stratified=False, return_cvbooster=True)["cvbooster"]]
    named = set()
    for loaded, model in zip(Recording(io.BytesIO(pickle.dumps(models))).load(), models, strict=True):
        np.testing.assert_array_equal(loaded.predict(X), model.predict(X))
    # Users keep such pickles, so to move one of these classes is to break their models.
    assert {name for name in named if name.startswith("oocgbm")} == {
        "oocgbm.booster.Booster",
        "oocgbm.cv_booster.CVBooster",
        "oocgbm.sklearn.LGBMRegressor",
        "oocgbm.sklearn._classifier.OOCGBMClassifier",
        "oocgbm.sklearn._ranker.OOCGBMRanker",
        "oocgbm.sklearn._regressor.OOCGBMRegressor",
    }


def test_without_scikit_learn_the_error_names_the_extra():
    script = "import sys; sys.modules['sklearn'] = None; import oocgbm; oocgbm.LGBMRegressor"
    error = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert error.splitlines()[-1].startswith("ImportError: ")
    assert "pip install 'oocgbm[sklearn]'" in error


@pytest.mark.parametrize("name", ["LGBMClassifier", "LGBMRanker", "LGBMRegressor"])
def test_a_pipelines_step_has_the_name_that_lightgbm_gives_it(name):
    pipeline = make_pipeline(getattr(oocgbm, name)()).set_params(**{f"{name.lower()}__max_bin": 7})
    copy = pickle.loads(pickle.dumps(clone(pipeline)))[0]
    assert (repr(copy), isinstance(copy, oocgbm.LGBMModel)) == (f"{name}(max_bin=7)", True)
