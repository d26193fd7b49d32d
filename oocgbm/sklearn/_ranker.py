"""The scikit-learn estimator for ranking."""

from collections.abc import Sequence
from typing import Any, Self

from oocgbm.callback import Callback
from oocgbm.sklearn._model import OOCGBMModel


class OOCGBMRanker(OOCGBMModel):
    """A ranker with the interface of `lightgbm.LGBMRanker`. `OOCGBMModel` describes the arguments."""

    _class_in_lightgbm = "LGBMRanker"
    _default_objective = "lambdarank"

    def fit(  # type: ignore[override]
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        init_score: Any = None,
        group: Any = None,
        eval_set: Any = None,
        eval_names: Sequence[str] | None = None,
        eval_sample_weight: Any = None,
        eval_init_score: Any = None,
        eval_group: Any = None,
        eval_metric: Any = None,
        eval_at: Sequence[int] = (1, 2, 3, 4, 5),
        feature_name: Any = "auto",
        categorical_feature: Any = "auto",
        callbacks: Sequence[Callback] | None = None,
        init_model: Any = None,
        *,
        eval_X: Any = None,
        eval_y: Any = None,
    ) -> Self:
        """Train as `OOCGBMModel.fit` does. `group` lists each query's row count, and is optional if `X` has queries."""
        return self._fit(locals(), {"eval_at": eval_at})
