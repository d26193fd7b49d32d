"""Carries out one call of `fit`: makes its Datasets, finds its classes and calls `train`."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from oocgbm.booster import Booster
from oocgbm.callback import record_evaluation
from oocgbm.dask_cluster.connection import with_a_worker_for_each_gpu
from oocgbm.datasets.access import label_classes, open_dataset
from oocgbm.datasets.dataset import Dataset
from oocgbm.datasets.subset import Relabelled, Relabelling, labelled, rows_of_run
from oocgbm.errors import InputError
from oocgbm.files.locations import locate
from oocgbm.init_model import with_input_model
from oocgbm.model.text_reader import read_model
from oocgbm.params import Params
from oocgbm.params.kinds import as_list
from oocgbm.runs.opening import long_run
from oocgbm.sklearn._classes import ClassCounts, ClassWeight
from oocgbm.sklearn._inputs import FitData, is_out_of_core, validation_sets
from oocgbm.sklearn._settings import as_spelled, with_objective
from oocgbm.training import train


class Fitting:
    """Carries out one call of an estimator's `fit`. `run` trains, and sets `objective`, `classes` and `history`."""

    def __init__(
        self, arguments: dict[str, Any], settings: dict[str, Any], values: dict[str, Any], has_classes: bool
    ) -> None:
        """`arguments` are those of `fit`, `values` the estimator's parameters, and `settings` those for `train`."""
        self._arguments, self._settings, self._values, self._has_classes = arguments, settings, values, has_classes
        self._client = values.get("client")
        X, y, weight, init_score, group = map(arguments.get, ("X", "y", "sample_weight", "init_score", "group"))
        self.training = FitData(X, y, weight, init_score, group, values["class_weight"])
        self._validation = validation_sets(arguments)
        init_model = arguments["init_model"]
        self._init_model = init_model.booster_ if isinstance(init_model, BaseEstimator) else init_model
        self.classes: np.ndarray | None = None
        self.history: dict[str, dict[str, list[float]]] = {}
        # The data is opened without the objective, which its labels may decide. Only `train` may lock checkpoint_dir.
        self._params = Params.parse(self._settings | dict.fromkeys(("objective", "num_class", "checkpoint_dir")))

    def run(self, default_objective: str | None) -> Booster:
        """Make the Datasets, train and return the Booster. `default_objective` applies if the user set no objective."""
        eval_metric = self._arguments["eval_metric"]
        metrics = eval_metric if isinstance(eval_metric, list | tuple) else [eval_metric]
        functions = [_LabelsFirst(metric, "eval_metric") for metric in metrics if callable(metric)]
        names = [name for metric in metrics if metric is not None and not callable(metric) for name in as_list(metric)]
        with long_run(with_a_worker_for_each_gpu(self._params, self._client), self._client):
            reference, train_set = self._datasets(self.training, None)
            valid_sets = [
                train_set if given.repeats(self.training) else self._datasets(given, reference)[1]
                for given in self._validation
            ]
            settings = with_objective(self._settings, default_objective, self.classes, names)
            self.objective = settings["objective"]
            if callable(settings["objective"]):
                settings["objective"] = _LabelsFirst(settings["objective"], "objective")
            return train(
                as_spelled(settings, self._values),
                train_set,
                valid_sets=valid_sets,
                valid_names=self._arguments["eval_names"],
                feval=functions or None,
                init_model=self._init_model,
                callbacks=[*(self._arguments["callbacks"] or ()), record_evaluation(self.history)],
                client=self._client,
            )

    def _datasets(self, given: FitData, reference: Dataset | None) -> tuple[Dataset, Dataset]:
        """Return `given` as two Datasets: before and after `_by_class` applies any class indices and class weights.

        `reference` is None for the training data. For a validation set it is the training data's "before" Dataset.
        """
        if given.y is None and not (is_out_of_core(given.X) or self._params.label_column):
            subject = "fit requires y" if reference is None else "a validation set requires its y"
            raise InputError(f"{subject} to be passed, but the target y is None, and X has no labels of its own")
        if reference is None:
            features = self._arguments["feature_name"], self._arguments["categorical_feature"]
            data, names = given.dataset(self._has_classes, None, *features)
            self._params = Params.parse(data.params).updated(self._params.settings)
        else:
            data, names = given.dataset(self._has_classes, reference)
        if self._has_classes or given.class_weight is not None:
            return data, self._by_class(data, names, given.class_weight, reference)
        return data, data

    def _by_class(
        self, data: Dataset, names: np.ndarray | None, class_weight: ClassWeight, reference: Dataset | None
    ) -> Dataset:
        """Return `data` with its rows weighted by `class_weight`, and a classifier's labels turned into class indices.

        `names[label]` is a label's class. `reference` is the training Dataset; if None, `data` sets `self.classes`.
        """
        with with_input_model(self._params, self._init_model) as params:
            rows = rows_of_run(data, params)[0] if reference is None else labelled(data, params, reference)
            open_dataset(data, params, reference)
            continued = read_model(locate(params.input_model, params)).label_classes if params.input_model else []
        counts = ClassCounts.of(rows, names)
        if self._has_classes and reference is None:
            self.classes = np.sort(counts.names)
            _check_same_classes(self._arguments["init_model"], continued, self.classes)
        weights = counts.weights(class_weight)
        classes = self.classes
        numbers = None if classes is None else counts.numbers(classes)
        is_numbered = numbers is None or np.array_equal(numbers, counts.labels)
        if is_numbered and weights is None and not (params.valid_rows or label_classes(data)):
            return data

        def check_rows(chosen: Dataset) -> None:
            if classes is not None:
                ClassCounts.of(chosen, names).numbers(classes)

        return Relabelled(data, Relabelling(counts.labels, numbers, weights, classes, check_rows))


def _check_same_classes(init_model: Any, continued: list[str], classes: np.ndarray) -> None:
    """Raise unless `init_model` has the same `classes` in the same order, since its trees know only their indices.

    `continued` has the class names in `init_model`'s model file. It is empty unless that model's labels were text.
    """
    earlier = getattr(init_model, "classes_", classes)
    if earlier.tolist() != classes.tolist():
        raise InputError(f"init_model has the classes {earlier.tolist()}, but the data has {classes.tolist()}")
    if continued and classes.dtype.kind in "OU" and continued != [str(name).lower() for name in classes.tolist()]:
        raise InputError(
            f"init_model has the classes {continued}, but the classifier has {classes.tolist()}; continue it with train"
        )


class _LabelsFirst:
    """Adapts an objective or metric `function(y_true, y_pred[, weight[, group]])` to the form that `train` calls."""

    def __init__(self, function: Callable[..., Any], role: str) -> None:
        parameters = inspect.signature(function).parameters.values()
        self._function = function
        self._arguments = sum(each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD) for each in parameters)
        if not 2 <= self._arguments <= 4:
            raise TypeError(
                f"a function as {role} takes 2, 3 or 4 arguments (y_true, y_pred, weight, group), not {self._arguments}"
            )

    def __call__(self, predictions: np.ndarray, data: Dataset) -> Any:
        further = (data.get_weight, data.get_group)[: self._arguments - 2]
        return self._function(data.get_label(), predictions, *(read() for read in further))
