"""The getters and setters of a Dataset's labels, weights, initial scores, queries and positions."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from oocgbm.datasets.arguments import (
    as_in_lightgbm,
    field_column,
)
from oocgbm.datasets.base import DatasetBase


def _column_attribute(name: str) -> Any:
    """Make a property such as `Dataset.label`. It never starts binning, and until then is the user's array or None."""

    def get(data: DatasetBase) -> Any:
        return data._shown_column(name) if data._store is not None or name in data._overrides else None

    return property(get, lambda data, values: data._set_or_drop(name, values))


class DatasetFields(DatasetBase):
    """The methods and attributes of `Dataset` that read and replace its row columns."""

    label = _column_attribute("label")
    weight = _column_attribute("weight")
    group = _column_attribute("query_sizes")
    init_score = _column_attribute("init_score")
    position = _column_attribute("position")

    def get_field(self, field_name: str) -> np.ndarray | None:
        """Return a field that `set_field` takes, or None. "group" is 0 and then the end of each query."""
        name = field_column(field_name)
        if (values := self._whole_column(name)) is None:
            return None
        values = as_in_lightgbm(name, values)
        return np.insert(np.cumsum(values, dtype=values.dtype), 0, 0) if name == "query_sizes" else values

    def set_field(self, field_name: str, data: Any) -> Self:
        """Set the field "label", "weight", "init_score", "position" or "group", which takes the queries' sizes."""
        return self._set_or_drop(field_column(field_name), data)

    def get_label(self) -> Any:
        """Return all the labels, or None. They are float32 if that holds them exactly, and otherwise float64.

        Before binning, this and the other getters return the object that was given.
        """
        return self._shown_column("label")

    def get_weight(self) -> Any:
        """Return all the weights, as `get_label` does the labels, or None if the rows are not weighted."""
        return self._shown_column("weight")

    def get_init_score(self) -> Any:
        """Return the scores that training starts from, as [rows] or [rows, classes], or None if there are none."""
        return self._shown_column("init_score")

    def get_group(self) -> Any:
        """Return the number of rows in each query, or None if there are no queries."""
        return self._shown_column("query_sizes")

    def set_label(self, label: ArrayLike | None) -> Self:
        """Use these labels from now on, or no labels if `label` is None. The store is not changed."""
        return self._set_or_drop("label", label)

    def set_weight(self, weight: ArrayLike | None) -> Self:
        """Use these row weights from now on, or no weights if `weight` is None. The store is not changed."""
        return self._set_or_drop("weight", weight)

    def set_init_score(self, init_score: ArrayLike | None) -> Self:
        """Set or drop the initial scores, given as [rows], [rows, classes], or flat with one class after another."""
        return self._set_or_drop("init_score", init_score)

    def set_group(self, group: ArrayLike | None) -> Self:
        """Set the number of rows in each ranking query, in row order. None drops the queries."""
        return self._set_or_drop("query_sizes", group)

    def get_position(self) -> Any:
        """Return the position at which each row was shown, or None if there are none."""
        return self._shown_column("position")

    def set_position(self, position: ArrayLike | None) -> Self:
        """Set or drop the rows' positions, which are whole numbers. lambdarank corrects for their bias."""
        return self._set_or_drop("position", position)
