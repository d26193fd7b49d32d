"""One call of `fit`: its Datasets, its classes and its call of `train`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from oocgbm.booster import Booster
from oocgbm.callback import Callback, record_evaluation
from oocgbm.dask_cluster.connection import with_a_worker_for_each_gpu
from oocgbm.datasets.access import label_classes, open_dataset
from oocgbm.datasets.dataset import Dataset
from oocgbm.datasets.subset import Relabelled, Relabelling, labelled, rows_of_run
from oocgbm.errors import InputError
from oocgbm.files.locations import locate
from oocgbm.model.text_reader import read_model
from oocgbm.params import Params
from oocgbm.params.kinds import as_list
from oocgbm.runs.input_model import InputModel, with_input_model
from oocgbm.runs.opening import long_run
from oocgbm.sklearn._callables import LabelsFirst
from oocgbm.sklearn._classes import Census, ClassWeight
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
        # For reading the labels, on which the objective may depend. Only `train` may hold the checkpoints' folder.
        self._params = Params.parse(self.settings | dict.fromkeys(("objective", "num_class", "checkpoint_dir")))

    def run(self, task: Task) -> Booster:
        metrics = self.eval_metric if isinstance(self.eval_metric, list | tuple) else [self.eval_metric]
        functions = [LabelsFirst(metric, "eval_metric") for metric in metrics if callable(metric)]
        names = [name for metric in metrics if metric is not None and not callable(metric) for name in as_list(metric)]
        with long_run(with_a_worker_for_each_gpu(self._params, self.client), self.client):
            reference, train_set = self._datasets(self.training, None)
            valid_sets = [
                train_set if sample.repeats(self.training) else self._datasets(sample, reference)[1]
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

    def _datasets(self, sample: Sample, reference: Dataset | None) -> tuple[Dataset, Dataset]:
        """With the labels that it came with, and as `train` is to see it. The training data has no `reference`."""
        if sample.y is None and not (is_out_of_core(sample.X) or self._params.label_column):
            subject = "fit requires y" if reference is None else "a validation set requires its y"
            raise InputError(f"{subject} to be passed, but the target y is None, and only stores and files have theirs")
        if reference is None:
            data, names = sample.dataset(self.has_classes, None, self.feature_name, self.categorical_feature)
            self._params = Params.parse(data.params).updated(self._params.settings)
        else:
            data, names = sample.dataset(self.has_classes, reference)
        if self.has_classes or sample.class_weight is not None:
            return data, self._by_class(data, names, sample.class_weight, reference)
        return data, data

    def _by_class(
        self, data: Dataset, names: np.ndarray | None, class_weight: ClassWeight, reference: Dataset | None
    ) -> Dataset:
        with with_input_model(self._params, self.init_model) as params:
            rows = rows_of_run(data, params).training if reference is None else labelled(data, params, reference)
            open_dataset(data, params, reference)
            continued = read_model(locate(params.input_model, params)).label_classes if params.input_model else []
        census = Census.of(rows, names)
        if self.has_classes and reference is None:
            self.classes = np.sort(census.names)
            _check_text_classes(continued, self.classes)
        weights = census.weights(class_weight)
        classes = self.classes
        numbers = None if classes is None else census.numbers(classes)
        is_numbered = numbers is None or np.array_equal(numbers, census.labels)
        if is_numbered and weights is None and not (params.valid_rows or label_classes(data)):
            return data

        def check_rows(chosen: Dataset) -> None:
            if classes is not None:
                Census.of(chosen, names).numbers(classes)

        return Relabelled(data, Relabelling(census.labels, numbers, weights, classes, check_rows))


def _check_text_classes(continued: list[str], classes: np.ndarray) -> None:
    """The classifier knows a class by its place, so the model that it continues must have them in the same order."""
    if continued and classes.dtype.kind in "OU" and continued != [str(name).lower() for name in classes.tolist()]:
        raise InputError(
            f"init_model has the classes {continued}, but the classifier has {classes.tolist()}; continue it with train"
        )
