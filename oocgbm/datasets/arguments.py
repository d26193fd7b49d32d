"""Checks the arrays and the lists of columns that a Dataset is given."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from oocgbm.binning.rows.input_rows import InputRows
from oocgbm.binning.rows.row_columns import checked_row_column
from oocgbm.columns.finder import is_pattern_or_file
from oocgbm.columns.labels import LabelTally, class_numbers, encode_text_label, read_text_labels
from oocgbm.errors import InputError, ParameterError, ParameterTypeError, UnknownChoiceError
from oocgbm.readers.objects.tables import as_vector
from oocgbm.readers.source import is_on_gpu
from oocgbm.runtime.user_text import quote

_PLACE = "row {:,} (counting from 0)".format
_FIELDS = {
    "label": "label",
    "weight": "weight",
    "init_score": "init_score",
    "group": "query_sizes",
    "position": "position",
}


def field_column(field_name: str) -> str:
    """Return the store's column for a `field_name` of `Dataset.get_field`, such as "query_sizes" for "group"."""
    if field_name not in _FIELDS:
        raise UnknownChoiceError(f"a Dataset has no field {quote(str(field_name))}; it has {', '.join(_FIELDS)}")
    return _FIELDS[field_name]


def as_in_lightgbm(name: str, values: np.ndarray) -> np.ndarray:
    """Return a copy of the row column `name` in the shape and dtype of LightGBM's getters, or wider if it needs."""
    if name == "init_score":
        return (values[:, 0] if values.shape[1:] == (1,) else values).copy()
    if name == "query_sizes":
        return values.astype(np.int32 if values.sum() < 2**31 else np.int64)
    if name == "position":
        return values.astype(np.int32 if np.abs(values).max(initial=0) < 2**31 else np.int64)
    with np.errstate(over="ignore"):
        narrow = values.astype(np.float32)
    # Training uses every digit, so a user's objective or metric must get them too.
    return narrow if (narrow == values).all() else values.astype(np.float64)


def read_names(feature_name: Iterable[str] | None) -> list[str] | None:
    """Return a Dataset's argument `feature_name` as a list of strings, or None if it is "auto" or None."""
    if isinstance(feature_name, str) and feature_name != "auto":
        raise InputError(f"feature_name must be a list of names or 'auto', not {feature_name!r}")
    return None if feature_name is None or isinstance(feature_name, str) else [str(name) for name in feature_name]


def column_names(data: Any) -> list[str]:
    """Return the column names of a frame or an Arrow table, or an empty list for other data."""
    return [
        str(name) for name in (data.column_names if hasattr(data, "column_names") else getattr(data, "columns", ()))
    ]


def read_text_label(values: Any, known: list[str] | None) -> tuple[Any, list[str]]:
    """Return text labels as class numbers, with the classes' names. Other labels come back unchanged, with no names.

    If `values` are a validation set's labels, `known` holds the class names of the training data.
    """
    if np.ndim(values) != 1 or (encoded := encode_text_label(values)) is None:
        return values, []
    labels, found = read_text_labels(encoded[1], encoded[0], _PLACE)
    tally = LabelTally()
    tally.add(found.places)
    classes = tally.classes(known)
    return class_numbers(found.places, found.codes, classes) if classes else labels, classes


def read_array(name: str, values: Any) -> np.ndarray:
    """Return `values` as a new NumPy array. `name` is a row column, such as "label" or "query_sizes".

    Only query sizes are checked here. `fitted_array` or binning checks the rest, as binning may skip unlabelled rows.
    """
    if name == "query_sizes":
        return _checked_query_sizes(values)
    if name == "init_score":
        scores = np.asarray(values.get() if is_on_gpu(values) else values)
        if scores.ndim == 2 and scores.shape[1]:
            return np.column_stack([read_array(name, column) for column in scores.T])
    return _on_host(name, values)


def scores_by_row(scores: np.ndarray, rows: int) -> np.ndarray:
    """Return initial scores as [rows, classes]. As in LightGBM, a flat array holds one class after another."""
    return scores if scores.ndim == 2 else scores.reshape(-1, rows).T


def declared_columns(columns: Sequence[str | int], feature_names: list[str] | None, data: Any) -> Any:
    """Convert `columns`, a Dataset's `categorical_feature`, to that parameter's value. In a list, "3" is a name."""
    if isinstance(columns, str) or not any(isinstance(column, str) for column in columns):
        return columns if isinstance(columns, str) else list(columns)
    if feature_names is not None:
        unknown = [column for column in columns if isinstance(column, str) and column not in feature_names]
        for name in itertools.filterfalse(is_pattern_or_file, unknown):
            raise ParameterTypeError(f"categorical_feature names {quote(name)}, which is not in feature_name")
        if not unknown:
            return [feature_names.index(column) if isinstance(column, str) else column for column in columns]
    names = feature_names or column_names(data)
    if not all(isinstance(column, str) or column in range(len(names)) for column in columns):
        raise ParameterError(f"categorical_feature={list(columns)} must be all names or all numbers")
    return "name:" + ",".join(column if isinstance(column, str) else names[column] for column in columns)


def fitted_array(name: str, values: np.ndarray, rows: InputRows) -> np.ndarray:
    """Check `values` as the row column `name`, such as "label", and return them without the rows that binning skipped.

    `rows` says which input rows were stored. `values` may cover all input rows or only those: their length tells which.
    """
    if name == "query_sizes":
        sizes = rows.staying.count_in_runs(values) if rows.has_gaps and values.sum() == rows.count else values
        if sizes.sum() != rows.stored:
            raise InputError(f"the sizes in group add up to {sizes.sum():,}, but the data has {rows.stored:,} rows")
        return sizes
    is_flat_by_class = name == "init_score" and values.ndim == 1 and len(values) not in (0, rows.count, rows.stored)
    if is_flat_by_class and rows.has_gaps and len(values) % rows.count == 0:
        if len(values) % rows.stored == 0:
            raise InputError(f"{rows.describe()}, so a flat init_score is ambiguous: give it as [rows, classes]")
        values = scores_by_row(values, rows.count)
    values = rows.without_skipped(values)
    if len(values) != rows.stored and not (is_flat_by_class and len(values) % rows.stored == 0):
        raise InputError(f"{name} has {len(values):,} values, but the data has {rows.stored:,} rows")
    checked_row_column(name, scores_by_row(values, rows.stored) if name == "init_score" else values, _PLACE)
    return values


def _on_host(name: str, values: Any) -> np.ndarray:
    vector = as_vector(values, name, None)
    return np.array(vector.get() if is_on_gpu(vector) else vector, np.float64)


def _checked_query_sizes(values: Any) -> np.ndarray:
    sizes = _on_host("group", values)
    for query in np.flatnonzero(~((sizes >= 1) & (sizes < 2**53) & (sizes == np.floor(sizes))))[:1]:
        raise InputError(f"group holds the sizes of the queries, but query {query:,} has {sizes[query]:g} rows")
    return sizes.astype(np.int64)
