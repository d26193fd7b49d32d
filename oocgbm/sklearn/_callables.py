"""Objectives and metrics in the estimators' form, `function(y_true, y_pred[, weight[, group]])`, in that of `train`."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from oocgbm.datasets.dataset import Dataset


class LabelsFirst:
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
