"""Which objectives, labels and weights each metric can take."""

import math
from collections.abc import Iterator

import numpy as np

from oocgbm.errors import InputError, ParameterError
from oocgbm.metrics.settings import MetricSettings
from oocgbm.selection import RowSelection
from oocgbm.training_data.targets import Targets

_OF_CLASSES = ("multi_logloss", "multi_error", "auc_mu")
_OF_POSITIVE_LABELS = ("gamma", "gamma_deviance")
_OF_PROBABILITIES = ("cross_entropy", "kullback_leibler")


def check_metrics(settings: MetricSettings) -> None:
    objective = settings.objective
    for metric in settings.names:
        if (metric in _OF_CLASSES) != (objective.classes > 1):
            needs = (
                "objective=multiclass or multiclassova, or a function with num_class above 1"
                if metric in _OF_CLASSES
                else "an objective with one output"
            )
            raise ParameterError(
                f"metric={metric} needs {needs}, not objective={objective.name} with num_class={objective.classes}"
            )


def check_metric_labels(settings: MetricSettings, targets: Targets, selection: RowSelection) -> None:
    """For before the first round, where the set's name and the store's row numbers are known."""
    if set(settings.names).isdisjoint((*_OF_CLASSES, *_OF_POSITIVE_LABELS, *_OF_PROBABILITIES)):
        return
    for rows, selected in targets.pieces(selection):
        check_labels(settings, targets.labels(rows.start, rows.stop), rows.start, selected, f"{targets.name}: ")


def check_labels(
    settings: MetricSettings, labels: np.ndarray, first_row: int, selected: np.ndarray | bool = True, prefix: str = ""
) -> None:
    for metric, allowed, needs in _allowed_labels(settings, labels):
        if (wrong := ~allowed & selected).any():
            row = int(wrong.argmax())
            raise InputError(
                f"{prefix}the label of row {first_row + row} (counting from 0) is {labels[row]:.10g}; "
                f"metric={metric} needs {needs}"
            )


def check_weights(weights: np.ndarray, first_row: int) -> None:
    if not (weights.min() >= 0 and weights.max() < math.inf):
        row = int(np.argmin((weights >= 0) & (weights < math.inf)))
        raise InputError(f"weight {weights[row]:g} in row {first_row + row} is negative or not finite")


def _allowed_labels(settings: MetricSettings, labels: np.ndarray) -> Iterator[tuple[str, np.ndarray, str]]:
    for metric in settings.names:
        if metric in _OF_POSITIVE_LABELS:
            yield metric, labels > 0, "labels above 0"
        elif metric in _OF_PROBABILITIES:
            yield metric, (labels >= 0) & (labels <= 1), "labels from 0 to 1"
        elif metric in _OF_CLASSES:
            is_class = (labels >= 0) & (labels < settings.objective.classes) & (labels == np.floor(labels))
            yield metric, is_class, f"whole numbers from 0 to {settings.objective.classes - 1}"
