"""Finds a Dataset's classes, and shows it with their numbers as labels and their weights. Both work in pieces."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from oocgbm.datasets.dataset import Dataset
from oocgbm.errors import InputError, ParameterError
from oocgbm.params import Params
from oocgbm.runtime import progress
from oocgbm.selection import RowSelection
from oocgbm.sklearn._view import View

ClassWeight = Mapping[Any, float] | str | None
_Reader = Callable[[int, int], np.ndarray]

# It bounds the count's memory where the label is an id or an amount. Each class takes a tree in every round.
_MOST_CLASSES = 100_000


class Census(NamedTuple):
    labels: np.ndarray
    """The distinct labels as the Dataset has them, ascending."""
    names: np.ndarray
    """What the user calls each."""
    counts: np.ndarray

    @classmethod
    def of(cls, data: Dataset, names: np.ndarray | None = None) -> "Census":
        """`names` are for labels that are places in it. Otherwise the data's own texts serve, or the numbers."""
        if not data._has_column("label"):
            raise InputError("the data has no labels: give y, or name a column with label=")
        read, rows = data._column_reader("label"), data._rows_in_store()
        labels: np.ndarray = np.empty(0)
        counts: np.ndarray = np.empty(0)
        for start, stop in rows.pieces():
            progress.beat()
            found, found_counts = np.unique(read(start, stop)[rows.mask(start, stop)], return_counts=True)
            for label in found[(found != np.floor(found)) | (np.abs(found) > 2**53)][:1]:
                raise InputError(f"Unknown label type: continuous. The label {label:g} is not the number of a class")
            labels, places = np.unique(np.concatenate([labels, found]), return_inverse=True)
            counts = np.bincount(places, np.concatenate([counts, found_counts]))
            if len(labels) > _MOST_CLASSES:
                raise InputError(f"the labels have over {_MOST_CLASSES:,} values, which are too many to be classes")
        if names is None and data._label_classes():
            names = np.array(data._label_classes())
        numbers = labels.astype(np.int64)
        return cls(labels, numbers if names is None else names[numbers], counts)

    def numbers(self, classes: np.ndarray) -> np.ndarray:
        """The place of each label in `classes`."""
        places = {name: place for place, name in enumerate(classes.tolist())}
        for name in (name for name in self.names.tolist() if name not in places):
            raise InputError(
                f"the validation data has the label {name!r}, but the classes of the training data are {_list(classes)}"
            )
        return np.array([places[name] for name in self.names.tolist()], np.float64)

    def weights(self, class_weight: ClassWeight) -> np.ndarray | None:
        if class_weight is None:
            return None
        if isinstance(class_weight, str) and class_weight == "balanced":
            return self.counts.sum() / (len(self.counts) * self.counts)
        if not isinstance(class_weight, Mapping):
            raise ParameterError(f"class_weight={class_weight!r}: expected 'balanced' or a dictionary by class")
        names = self.names.tolist()
        # As in scikit-learn, a fold may lack a class, so a key is taken for a mistake only if a class lacks a weight.
        if (strangers := class_weight.keys() - names) and set(names) - class_weight.keys():
            stranger = min(strangers, key=str)
            raise ParameterError(f"class_weight names {stranger!r}, but the classes are {_list(self.names)}")
        weights = np.array([class_weight.get(name, 1.0) for name in names], np.float64)
        if not (np.isfinite(weights) & (weights >= 0)).all():
            raise ParameterError(f"class_weight={class_weight!r}: expected numbers >= 0")
        return weights


class ByClass(View):
    """With `classes`, a label is its place among them. With `weights`, by the labels of `census`, rows weigh more."""

    def __init__(
        self,
        parent: Dataset,
        census: Census,
        classes: np.ndarray | None,
        weights: np.ndarray | None,
        names: np.ndarray | None,
    ) -> None:
        super().__init__(parent)
        self._census, self._classes, self._weights, self._names = census, classes, weights, names
        self._tables = {"label": None if classes is None else census.numbers(classes), "weight": weights}

    def _has_column(self, name: str) -> bool:
        return self._tables.get(name) is not None or super()._has_column(name)

    def _is_as_stored(self, name: str) -> bool:
        return self._tables.get(name) is None and super()._is_as_stored(name)

    def _column_reader(self, name: str, rows: RowSelection | None = None) -> _Reader:
        table = self._tables.get(name)
        if table is None:
            return super()._column_reader(name, rows)
        factor = super()._column_reader(name, rows) if name == "weight" and super()._has_column(name) else None
        return partial(_look_up, super()._column_reader("label", rows), self._census.labels, table, factor)

    def _label_classes(self) -> list[str]:
        if self._classes is None:
            return super()._label_classes()
        return self._classes.tolist() if super()._label_classes() and len(self._classes) > 1 else []

    def _restricted(self, text: str, params: Params) -> Dataset:
        """`label==` means the parent's labels, and the rows for validation may hold a class that training lacks."""
        rows = self._parent._restricted(text, params)
        if self._classes is not None:
            Census.of(rows, self._names).numbers(self._classes)
        return ByClass(rows, self._census, self._classes, self._weights, self._names)


def _look_up(
    read: _Reader, labels: np.ndarray, table: np.ndarray, factor: _Reader | None, start: int, stop: int
) -> np.ndarray:
    # Rows that are not selected are read too, and may have any label.
    values = table.take(labels.searchsorted(read(start, stop)), mode="clip")
    return values if factor is None else values * factor(start, stop)


def _list(classes: np.ndarray) -> str:
    return ", ".join(map(repr, classes[:10].tolist())) + ", ..." * (len(classes) > 10)
