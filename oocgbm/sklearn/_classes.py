"""Counts the classes among a Dataset's labels, and maps each class to its index and to its `class_weight`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from oocgbm.datasets.access import label_classes, label_ranges
from oocgbm.datasets.dataset import Dataset
from oocgbm.errors import InputError, ParameterError
from oocgbm.runtime import progress

ClassWeight = Mapping[Any, float] | str | None

# This bounds the memory for counting when the label is really an id or an amount. Each class takes a tree a round.
_MOST_CLASSES = 100_000


class ClassCounts(NamedTuple):
    """The classes that a Dataset's labels hold, with the number of rows in each."""

    labels: np.ndarray
    """The distinct labels as the Dataset has them, in ascending order."""
    names: np.ndarray
    """The class that each of `labels` stands for, as `classes_` shows it: an integer, a text or a value of `y`."""
    counts: np.ndarray

    @classmethod
    def of(cls, data: Dataset, names: np.ndarray | None = None) -> "ClassCounts":
        """Count the rows with each label in `data`, without holding all the labels in memory.

        `names[label]` is the class that a label stands for. Without `names`, the classes are the texts that the labels
        were read from, or else the labels themselves.
        """
        if (ranges := label_ranges(data)) is None:
            raise InputError("the data has no labels: give y, or name a column with label=")
        labels: np.ndarray = np.empty(0)
        counts: np.ndarray = np.empty(0)
        for some_labels in ranges:
            progress.beat()
            found, found_counts = np.unique(some_labels, return_counts=True)
            for label in found[(found != np.floor(found)) | (np.abs(found) > 2**53)][:1]:
                raise InputError(f"Unknown label type: continuous. The label {label:g} is not the number of a class")
            labels, indices = np.unique(np.concatenate([labels, found]), return_inverse=True)
            counts = np.bincount(indices, np.concatenate([counts, found_counts]))
            if len(labels) > _MOST_CLASSES:
                raise InputError(f"the labels have over {_MOST_CLASSES:,} values, which are too many to be classes")
        if names is None and label_classes(data):
            names = np.array(label_classes(data))
        numbers = labels.astype(np.int64)
        return cls(labels, numbers if names is None else names[numbers], counts)

    def numbers(self, classes: np.ndarray) -> np.ndarray:
        """Return the index of each of `self.names` in the training data's `classes`. Raise if one is not there."""
        indices = {name: index for index, name in enumerate(classes.tolist())}
        for name in (name for name in self.names.tolist() if name not in indices):
            raise InputError(
                f"the validation data has the label {name!r}, but the classes of the training data are {_list(classes)}"
            )
        return np.array([indices[name] for name in self.names.tolist()], np.float64)

    def weights(self, class_weight: ClassWeight) -> np.ndarray | None:
        """Return each class's weight under `class_weight` ("balanced" or `{class: weight}`), or None without one."""
        if class_weight is None:
            return None
        if isinstance(class_weight, str) and class_weight == "balanced":
            return self.counts.sum() / (len(self.counts) * self.counts)
        if not isinstance(class_weight, Mapping):
            raise ParameterError(f"class_weight={class_weight!r}: expected 'balanced' or a dictionary by class")
        names = self.names.tolist()
        # As in scikit-learn, a fold may lack a class, so a key is taken for a mistake only if a class lacks a weight.
        if (unknown_keys := class_weight.keys() - names) and set(names) - class_weight.keys():
            unknown = min(unknown_keys, key=str)
            raise ParameterError(f"class_weight names {unknown!r}, but the classes are {_list(self.names)}")
        weights = np.array([class_weight.get(name, 1.0) for name in names], np.float64)
        if not (np.isfinite(weights) & (weights >= 0)).all():
            raise ParameterError(f"class_weight={class_weight!r}: expected numbers >= 0")
        return weights


def _list(classes: np.ndarray) -> str:
    return ", ".join(map(repr, classes[:10].tolist())) + ", ..." * (len(classes) > 10)
