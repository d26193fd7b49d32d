"""Makes a fitted estimator of LightGBM's out of one of oocgbm's."""

import copy
from typing import Any

import numpy as np
from sklearn.preprocessing import LabelEncoder

from oocgbm.booster import state_of
from oocgbm.params import canonical_name
from oocgbm.sklearn._settings import FOR_PREDICT
from oocgbm.to_lightgbm import import_lightgbm


def lightgbm_estimator(ours: Any, class_name: str) -> Any:
    """Return the fitted estimator `ours` as an instance of LightGBM's class of this name."""
    booster = ours.booster_.to_lightgbm()
    theirs = getattr(import_lightgbm(), class_name)()
    theirs.set_params(**_parameters(ours, theirs, booster))
    # LightGBM has no public way to give an estimator its Booster. These are the attributes that its `fit` sets.
    fitted = {
        "fitted_": True,
        "_Booster": booster,
        "_objective": ours.objective_,
        "_evals_result": copy.deepcopy(ours.evals_result_),
        "_best_iteration": booster.best_iteration,
        "_best_score": booster.best_score,
        "_n_features": ours.n_features_,
        "_n_features_in": ours.n_features_,
        "_fitted_with_feature_names": hasattr(ours, "feature_names_in_"),
    }
    if hasattr(ours, "classes_"):
        encoder = LabelEncoder().fit(ours.classes_)
        numbers = dict(zip(encoder.classes_, np.arange(ours.n_classes_), strict=True))
        fitted |= {"_le": encoder, "_classes": encoder.classes_, "_n_classes": ours.n_classes_, "_class_map": numbers}
    vars(theirs).update(fitted)
    return theirs


def _parameters(ours: Any, theirs: Any, booster: Any) -> dict[str, Any]:
    """Return the parameters of `ours` that LightGBM knows, in forms that it reads, since it parses them to predict."""
    trained = state_of(ours.booster_).params
    known = booster.params | {name: getattr(trained, name) for name in (*FOR_PREDICT, "num_threads", "verbosity")}
    named, values = theirs.get_params(), ours.get_params(deep=False)
    keywords = {name: canonical_name(name) for name in values if name not in named and values[name] is not None}
    return {name: values[name] for name in named} | {
        name: known[main] for name, main in keywords.items() if main in known and main != "objective"
    }
