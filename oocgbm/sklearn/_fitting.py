"""One call of `fit`: its Datasets, its classes and its call of `train`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from oocgbm.booster import Booster
from oocgbm.callbacks import Callback, record_evaluation
from oocgbm.dataset import Dataset
from oocgbm.distributed.cluster import one_cluster, with_a_worker_for_each_gpu
from oocgbm.errors import InputError
from oocgbm.input_model import InputModel, with_input_model
from oocgbm.params import Params
from oocgbm.params.kinds import as_list
from oocgbm.sklearn._callables import LabelsFirst
from oocgbm.sklearn._classes import ByClass, Census
from oocgbm.sklearn._inputs import Sample, is_out_of_core
from oocgbm.training import train

Task = Callable[[dict[str, Any], list[str], np.ndarray | None], tuple[dict[str, Any], list[str]]]
"""Completes the settings, and the names in `eval_metric`, once the classes are known."""


@dataclasses.dataclass
class Fitting:
    settings: dict[str, Any]
    client: Any
    has_classes: bool
    training: Sample
    validation: Sequence[Sample]
    eval_names: Sequence[str] | None
    eval_metric: Any
    feature_name: Any
    categorical_feature: Any
    callbacks: Sequence[Callback] | None
    init_model: InputModel | None

    def __post_init__(self) -> None:
        self.classes: np.ndarray | None = None
        self.history: dict[str, dict[str, list[float]]] = {}
        # The objective may depend on the classes, and nothing here depends on it.
        self._params = Params.parse(self.settings | {"objective": None, "num_class": None})

    def run(self, task: Task) -> Booster:
        metrics = self.eval_metric if isinstance(self.eval_metric, list | tuple) else [self.eval_metric]
        functions = [LabelsFirst(metric, "eval_metric") for metric in metrics if callable(metric)]
        names = [name for metric in metrics if metric is not None and not callable(metric) for name in as_list(metric)]
        with one_cluster(with_a_worker_for_each_gpu(self._params, self.client), self.client):
            train_set = self._dataset(self.training, None)
            valid_sets = [
                train_set if sample.repeats(self.training) else self._dataset(sample, train_set)
                for sample in self.validation
            ]
            self.settings, names = task(self.settings, names, self.classes)
            settings = self.settings | {"metric": [*names, *as_list(self.settings["metric"])]}
            if callable(settings["objective"]):
                settings["objective"] = LabelsFirst(settings["objective"], "objective")
            return train(
                settings,
                train_set,
                valid_sets=valid_sets,
                valid_names=self.eval_names,
                feval=functions or None,
                init_model=self.init_model,
                callbacks=[*(self.callbacks or ()), record_evaluation(self.history)],
                client=self.client,
            )

    def _dataset(self, sample: Sample, train_set: Dataset | None) -> Dataset:
        """`train_set` is None for the training data itself."""
        if sample.y is None and not (is_out_of_core(sample.X) or self._params.label_column):
            subject = "fit requires y" if train_set is None else "a validation set requires its y"
            raise InputError(f"{subject} to be passed, but the target y is None, and only stores and files have theirs")
        features = (self.feature_name, self.categorical_feature) if train_set is None else ()
        data, names = sample.dataset(self.has_classes, *features)
        if not self.has_classes and sample.class_weight is None:
            return data
        with with_input_model(self._params, self.init_model) as params:
            data._open(params, None if train_set is None else train_set._constructed())
        census = Census.of(data._restricted(params.rows, params) if params.rows and train_set is None else data, names)
        if self.has_classes and train_set is None:
            self.classes = np.sort(census.names)
        weights = census.weights(sample.class_weight)
        is_numbered = self.classes is None or np.array_equal(census.numbers(self.classes), census.labels)
        if is_numbered and weights is None and not (params.valid_rows or data._label_classes()):
            return data
        return ByClass(data, census, self.classes, weights, names)
