"""The scikit-learn estimator for classification."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin

from oocgbm.callback import Callback
from oocgbm.errors import InputError
from oocgbm.readers.objects.batched import is_dask
from oocgbm.sklearn._model import OOCGBMModel, fitted


class OOCGBMClassifier(ClassifierMixin, OOCGBMModel):
    """A classifier with the interface of `lightgbm.LGBMClassifier`. `OOCGBMModel` describes the arguments.

    `classes_` has the sorted labels of `y`, or else of the store or file. The Booster is trained on indices into it.
    """

    _class_in_lightgbm = "LGBMClassifier"
    _has_classes = True
    _default_objective = "binary"  # or "multiclass", if the data has more than two classes

    classes_ = fitted(lambda self: self._classes, "The distinct labels, sorted.")
    n_classes_ = fitted(lambda self: len(self._classes), "The number of classes.")

    def fit(  # type: ignore[override]
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        init_score: Any = None,
        eval_set: Any = None,
        eval_names: Sequence[str] | None = None,
        eval_sample_weight: Any = None,
        eval_class_weight: Any = None,
        eval_init_score: Any = None,
        eval_metric: Any = None,
        feature_name: Any = "auto",
        categorical_feature: Any = "auto",
        callbacks: Sequence[Callback] | None = None,
        init_model: Any = None,
        *,
        eval_X: Any = None,
        eval_y: Any = None,
    ) -> Self:
        """Train as `OOCGBMModel.fit` does. "logloss" and "error" in `eval_metric` work for any number of classes."""
        return self._fit(locals())

    def predict(
        self,
        X: Any,
        raw_score: bool = False,
        start_iteration: int = 0,
        num_iteration: int | None = None,
        pred_leaf: bool = False,
        pred_contrib: bool = False,
        validate_features: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Return each row's likeliest class, or the raw scores, leaves or SHAP values if those are asked for.

        If `objective` is a function, warn and return raw scores in place of classes.
        """
        result = self.predict_proba(
            X, raw_score, start_iteration, num_iteration, pred_leaf, pred_contrib, validate_features, **kwargs
        )
        if raw_score or pred_leaf or pred_contrib or callable(self.objective_):
            return result
        if is_dask(result):
            return result.map_blocks(partial(_likeliest, self.classes_), drop_axis=1, meta=self.classes_[:0])
        return _likeliest(self.classes_, result)

    def predict_proba(
        self,
        X: Any,
        raw_score: bool = False,
        start_iteration: int = 0,
        num_iteration: int | None = None,
        pred_leaf: bool = False,
        pred_contrib: bool = False,
        validate_features: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Return probabilities, as [rows, classes]. If `objective` is a function, warn and return raw scores."""
        result = super().predict(
            X, raw_score, start_iteration, num_iteration, pred_leaf, pred_contrib, validate_features, **kwargs
        )
        if raw_score or pred_leaf or pred_contrib:
            return result
        if callable(self.objective_):
            warnings.warn("these are raw scores, since the objective is a function", stacklevel=2)
        elif result.ndim == 1 and is_dask(result):
            chunks, empty = (result.chunks[0], (2,)), np.empty((0, 0), result.dtype)
            return result.map_blocks(_with_complement, new_axis=1, chunks=chunks, meta=empty)
        elif result.ndim == 1:
            return _with_complement(result)
        return result

    def decision_function(
        self,
        X: Any,
        *,
        start_iteration: int = 0,
        num_iteration: int | None = None,
        validate_features: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Return the raw scores, as an array of shape [rows] for two classes, and otherwise [rows, classes]."""
        return super().predict(X, True, start_iteration, num_iteration, validate_features=validate_features, **kwargs)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the accuracy. Without `y`, the labels are read from the store or the file."""
        return super().score(*self._data_and_labels(X, y), sample_weight)


def _with_complement(positive: np.ndarray) -> np.ndarray:
    return np.column_stack([1 - positive, positive])


def _likeliest(classes: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    if np.isnan(probabilities[:, 0]).any():
        raise InputError(
            "bad_rows=skip or missing_label=skip dropped some rows, and these have no class: predict_proba gives them "
            "nan, and for a store row_numbers='stored' leaves them out"
        )
    # Training data with one class still gives two columns.
    return classes[probabilities[:, : len(classes)].argmax(axis=1)]
