"""The estimators' base class, with their parameters, `fit`, `predict` and the fitted attributes."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from oocgbm.booster import Booster, state_of
from oocgbm.callback import Callback
from oocgbm.datasets.access import is_binned_on_the_way, open_dataset
from oocgbm.datasets.dataset import Dataset
from oocgbm.errors import InputError, ParameterError
from oocgbm.params import TEXT_OPTIONS, Params
from oocgbm.params.table import KEEPING_PARAMETERS
from oocgbm.readers.source import has_own_names, is_on_gpu
from oocgbm.sklearn._classes import ClassWeight
from oocgbm.sklearn._fitting import Fitting
from oocgbm.sklearn._inputs import ARRAY_RULES, count_columns, is_out_of_core, is_plain_array
from oocgbm.sklearn._settings import prediction_settings, training_settings, with_defaults_shown
from oocgbm.sklearn._store_rows import StoreRows, as_dataset, in_chosen_order, whole_labels
from oocgbm.sklearn._to_lightgbm import lightgbm_estimator
from oocgbm_storage.names import default_name
from oocgbm_storage.remote.credentials import StorageOptions

# To read the labels of a store or a file, `score` reuses these parameters from training, and the `TEXT_OPTIONS`.
_READING_LABELS = ("label_column", "storage_options", "cache_dir", "scratch_dir", "host_memory", "verbosity")


def fitted(read: Callable[[Any], Any], doc: str) -> Any:
    """Return a property that calls `read` on the estimator, and raises NotFittedError before `fit`."""

    def get(estimator: "OOCGBMModel") -> Any:
        check_is_fitted(estimator)
        return read(estimator)

    return property(get, doc=doc)


class _SetByFit:
    """An attribute that `fit` puts in the estimator's own dictionary. Until then, it raises NotFittedError."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, estimator: Any, owner: type) -> Any:
        if estimator is None:
            return self
        check_is_fitted(estimator)
        raise AttributeError(f"{owner.__name__} has no {self._name}, since its training data had no column names")


class OOCGBMModel(BaseEstimator):
    """Gradient-boosted trees for any `objective`, with the arguments of `lightgbm.LGBMModel`.

    Any other parameter of `train`, such as `gpu_memory` or `checkpoint_dir`, is a keyword argument, and so is a dask
    `client`. `objective` may be a function `(y_true, y_pred[, weight[, group]]) -> (gradients, hessians)`.
    """

    _has_classes = False
    _default_objective: str | None = None
    _class_in_lightgbm = "LGBMModel"
    _keywords: tuple[str, ...] = ()  # the names of the parameters that were given through **kwargs
    _columns_in: int | None = None  # the number of columns in `fit`'s X, if that was a table in memory

    def __init__(
        self,
        *,
        boosting_type: str = "gbdt",
        num_leaves: int = 31,
        max_depth: int = -1,
        learning_rate: float = 0.1,
        n_estimators: int = 100,
        subsample_for_bin: int = 200000,
        objective: str | Callable[..., Any] | None = None,
        class_weight: ClassWeight = None,
        min_split_gain: float = 0.0,
        min_child_weight: float = 1e-3,
        min_child_samples: int = 20,
        subsample: float = 1.0,
        subsample_freq: int = 0,
        colsample_bytree: float = 1.0,
        reg_alpha: float = 0.0,
        reg_lambda: float = 0.0,
        random_state: int | np.random.RandomState | np.random.Generator | None = None,
        n_jobs: int | None = None,
        importance_type: str = "split",
        **kwargs: Any,
    ) -> None:
        arguments = locals()
        for name in _DEFAULTS:
            setattr(self, name, arguments[name])
        self.set_params(**kwargs)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        # A subclass may take the arguments above through its own **kwargs.
        return {name: getattr(self, name) for name in (*_DEFAULTS, *self._keywords)} | super().get_params(deep)

    def set_params(self, **params: Any) -> Self:
        """Set parameters. Any name is accepted here, and `fit` checks them."""
        for name, value in params.items():
            is_secret = name == "storage_options" and isinstance(value, dict)
            setattr(self, name, StorageOptions(value) if is_secret else value)
            if name not in _DEFAULTS and name not in self._keywords:
                self._keywords += (name,)
        return self

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        init_score: Any = None,
        group: Any = None,
        eval_set: Any = None,
        eval_names: Sequence[str] | None = None,
        eval_sample_weight: Any = None,
        eval_class_weight: Any = None,
        eval_init_score: Any = None,
        eval_group: Any = None,
        eval_metric: Any = None,
        feature_name: Any = "auto",
        categorical_feature: Any = "auto",
        callbacks: Sequence[Callback] | None = None,
        init_model: Any = None,
        *,
        eval_X: Any = None,
        eval_y: Any = None,
    ) -> Self:
        """Train on `X`: a table in memory, a store, a file, a `Dataset` or `StoreRows`. The last four need no `y`.

        Validation sets are `eval_X` and `eval_y`, or tuples of them, or `eval_set`, a list of `(X, y)`. `eval_metric`
        adds metrics: names, or functions `(y_true, y_pred[, weight[, group]]) -> (name, value, is_higher_better)`.
        """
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
        """Predict as `Booster.predict` does. Named columns are matched by name. `kwargs` apply to this call alone."""
        booster, data = self.booster_, as_dataset(X) if isinstance(X, StoreRows) else X
        roles = self._column_roles(X)
        kwargs = roles | kwargs
        if is_plain_array(X):
            data = check_array(X, **ARRAY_RULES) if roles else validate_data(self, X, reset=False, **ARRAY_RULES)
        elif is_out_of_core(X):
            kwargs.setdefault("client", getattr(self, "client", None))
        predictions = booster.predict(
            data,
            start_iteration=start_iteration,
            num_iteration=num_iteration,
            raw_score=raw_score,
            pred_leaf=pred_leaf,
            pred_contrib=pred_contrib,
            validate_features=validate_features,
            **prediction_settings(self.get_params(deep=False), kwargs),
        )
        if is_on_gpu(predictions):  # scikit-learn's metrics, and classes that are text, need the host.
            return predictions.get()
        return in_chosen_order(X, predictions) if isinstance(X, StoreRows) else predictions

    def to_lightgbm(self) -> Any:
        """Return a copy as LightGBM's own fitted estimator, for tools that check the type, such as SHAP."""
        return lightgbm_estimator(self, self._class_in_lightgbm)

    booster_: Booster = fitted(lambda self: self._Booster, "The trained model.")
    objective_ = fitted(lambda self: self._objective, "The objective that was used.")
    evals_result_ = fitted(lambda self: self._history, "The metrics, as `{validation set: {metric: [values]}}`.")
    best_iteration_ = fitted(lambda self: self._Booster.best_iteration, "The best round (from 1), or 0 if unset.")
    best_score_ = fitted(lambda self: self._Booster.best_score, "The metrics of the best round, or else the last.")
    n_estimators_ = fitted(lambda self: self._rounds, "The number of rounds in the model.")
    n_iter_ = n_estimators_
    n_features_ = fitted(lambda self: self._Booster.num_feature(), "The number of features.")
    n_features_in_: Any = _SetByFit()
    feature_names_in_: Any = _SetByFit()
    feature_name_ = fitted(lambda self: self._Booster.feature_name(), "The features' names, given or generated.")
    feature_importances_ = fitted(
        lambda self: self._Booster.feature_importance(self.importance_type), "Each feature's splits, or its gain."
    )

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_Booster")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.target_tags.required = True
        return tags

    def __sklearn_clone__(self) -> Self:
        """Return an unfitted copy. A dask client cannot be copied, so the clone shares it."""
        if getattr(self, "client", None) is None:
            return super().__sklearn_clone__()
        without = object.__new__(type(self))
        without.__dict__ = self.__dict__ | {"client": None}
        return without.__sklearn_clone__().set_params(client=self.client)

    def __getstate__(self) -> dict[str, Any]:
        """Return the state to pickle, without the dask client. Once fitted, omit the secret `storage_options` too."""
        left_out = ("client", "storage_options") if self.__sklearn_is_fitted__() else ("client",)
        return super().__getstate__() | {name: None for name in left_out if name in self._keywords}

    def _fit(self, arguments: dict[str, Any], settings: dict[str, Any] | None = None, client: Any = None) -> Self:
        """Train and set the fitted attributes. `arguments` is `fit`'s `locals()`. `settings` are default parameters.

        A `client` replaces the estimator's own.
        """
        values = self.get_params(deep=False) | ({} if client is None else {"client": client})
        settings = (settings or {}) | training_settings(values, _DEFAULTS)
        if settings.get("objective", self._default_objective) is None:
            raise ParameterError(f"{type(self).__name__} needs an objective")
        fitting = Fitting(arguments, settings, values, self._has_classes)
        self._Booster = booster = fitting.run(self._default_objective)
        booster.params = with_defaults_shown(booster.params, values)
        self._objective, self._history = fitting.objective, fitting.history
        if self._has_classes:
            self._classes = fitting.classes
        self._columns_in = count_columns(fitting.training.X)
        self._rounds = booster.best_iteration or booster.current_iteration()
        self.fitted_, self.n_features_in_, names = True, booster.num_feature(), state_of(booster).model.feature_names
        if has_own_names(names) and not all(name in (default_name(at), str(at)) for at, name in enumerate(names)):
            self.feature_names_in_ = np.array(list(names), object)
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
        return self

    def _column_roles(self, X: Any) -> dict[str, Any]:
        """Return the parameters that make `predict` skip the columns of `X` that were not features in `fit`.

        They are those of `label_column` and the kept columns that `fit` had as column numbers. The result is empty
        unless `X` has as many columns as the `X` of `fit` had.
        """
        if self._columns_in in (None, self.n_features_in_) or count_columns(X) != self._columns_in:
            return {}
        params = state_of(self.booster_).params
        roles = {
            name: getattr(params, name) for name in ("label_column", "id_column", "keep_columns", *KEEPING_PARAMETERS)
        }
        return {name: text for name, text in roles.items() if text[:1].isdecimal()}

    def _data_and_labels(self, X: Any, y: Any) -> tuple[Any, Any]:
        """Return the `X` and `y` for `score`. Without `y`, the labels come from the store or the file.

        A store is returned as a Dataset, which leaves out the rows that binning skipped, since those have no labels.
        """
        if y is not None or isinstance(X, StoreRows):
            return X, X.labels if y is None else y
        if not is_out_of_core(X):
            raise InputError("score needs y, since only stores and files have their own labels")
        settings = state_of(self.booster_).params.settings
        reading = {name: settings[name] for name in settings.keys() & {*_READING_LABELS, *TEXT_OPTIONS}}
        data = X if isinstance(X, Dataset) else Dataset(X)
        open_dataset(data, Params.parse(reading))
        return X if is_binned_on_the_way(data) else data, whole_labels(data)


_DEFAULTS = {
    name: argument.default
    for name, argument in inspect.signature(OOCGBMModel).parameters.items()
    if argument.kind == argument.KEYWORD_ONLY
}
