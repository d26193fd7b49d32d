"""The scikit-learn estimator for regression."""

from collections.abc import Sequence
from typing import Any, Self

from sklearn.base import RegressorMixin

from oocgbm.callback import Callback
from oocgbm.sklearn._model import OOCGBMModel


class OOCGBMRegressor(RegressorMixin, OOCGBMModel):
    """A regressor with the interface of `lightgbm.LGBMRegressor`. `OOCGBMModel` describes the arguments."""

    _class_in_lightgbm = "LGBMRegressor"
    _default_objective = "regression"

    def fit(  # type: ignore[override]
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        init_score: Any = None,
        eval_set: Any = None,
        eval_names: Sequence[str] | None = None,
        eval_sample_weight: Any = None,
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
        return self._fit(locals())

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return R squared. Without `y`, the labels are read from the store or the file."""
        return super().score(*self._data_and_labels(X, y), sample_weight)
