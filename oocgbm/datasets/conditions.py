"""The rows that a condition such as `split!=test` selects."""

import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from oocgbm.datasets.base import DatasetBase
from oocgbm.datasets.kept_columns import equals, kept_equals
from oocgbm.errors import InputError
from oocgbm.model.column_record import ColumnRecord
from oocgbm.readers.values.arrow_columns import as_names
from oocgbm.runtime.user_text import quote
from oocgbm.selection import RowRange, RowRule, RowSelection

_CONDITION = re.compile(r"(.*?)(==|!=)(.*)", re.DOTALL)
_MOST_VALUES_SHOWN = 10

_Matcher = Callable[[int, int], np.ndarray]


class Condition(NamedTuple):
    column: str
    value: str
    is_negated: bool


class _Column(NamedTuple):
    matcher: Callable[[str], _Matcher]  # for the rows that hold a value
    distinct: Callable[[int, int], list[str]]  # the values of some rows, to be shown


def parse_condition(text: str) -> Condition | None:
    """If `text` is `column==value` or `column!=value`."""
    match = _CONDITION.fullmatch(text)
    if match is None or os.path.exists(text):
        return None
    return Condition(match[1].strip(), match[3].strip(), match[2] == "!=")


def matching_rows(data: DatasetBase, condition: Condition, subject: str, missing_values: Sequence[str]) -> RowSelection:
    """A value that no row of the store has is refused, since `!=` with a misspelt value would select every row."""
    store = data._constructed()
    column, everything = _find_column(data, condition.column, subject, missing_values), RowRange(0, store.rows)
    missing = {*missing_values, *ColumnRecord.of_store(store).missing_values}

    def occurs(value: str) -> bool:
        means_missing = value in missing or not len(as_names(pa.array([value]))[1])
        return means_missing or bool(RowRule(column.matcher(value), 0, store.rows).first_rows(1))

    values = [condition.value]
    if not occurs(condition.value):
        listed = [value.strip() for value in condition.value.split(",") if value.strip()]
        values = listed if "," in condition.value and listed else values
        for value in (value for value in values if not occurs(value)):
            raise InputError(
                f"{subject}: {quote(value)} selects no rows, since {quote(condition.column)} never has that value; "
                f"{_describe_values(column, everything)}"
            )
    matchers = [column.matcher(value) for value in values]

    def selects(start: int, stop: int) -> np.ndarray:
        return np.logical_or.reduce([matches(start, stop) for matches in matchers]) != condition.is_negated

    rows = RowRule(selects, 0, store.rows).compact()
    return rows if (own := data._selection()) is None else rows & own


def _describe_values(column: _Column, rows: RowSelection) -> str:
    found: dict[str, None] = {}
    for piece in rows.row_ranges():
        found |= dict.fromkeys(column.distinct(*piece))
        if len(found) > _MOST_VALUES_SHOWN:
            break
    shown = ", ".join(map(quote, list(found)[:_MOST_VALUES_SHOWN])) + ", ..." * (len(found) > _MOST_VALUES_SHOWN)
    return f"its values are {shown}" if found else "all its values are missing"


def _find_column(data: DatasetBase, name: str, subject: str, missing_values: Sequence[str]) -> _Column:
    store = data._constructed()
    if name in store.kept_names:
        return _Column(
            partial(kept_equals, store, name, missing_values=missing_values),
            lambda start, stop: as_names(store.read_kept(name, start, stop))[1][: _MOST_VALUES_SHOWN + 1].to_pylist(),
        )
    roles = {role: role for role in ("label", "weight") if data._has_column(role)}
    if "label" in store.columns and "label_name" in store.binning:
        roles.setdefault(store.binning["label_name"], "stored")
    if name not in roles:
        found = "is a feature, which is binned" if name in store.features.names else "is not a column of the data"
        choices = ", ".join([*roles, *store.kept_names][:20]) or "number only"
        raise InputError(f"{subject}: {quote(name)} {found}; rows can be chosen by {choices} (see keep_columns)")
    if roles[name] == "stored":
        return _of_numbers(partial(store.read_column, "label"), store.binning.get("label_classes", []))
    if name == "label" and (kept := data._kept_label()):  # which may have gaps
        return _of_numbers(kept.read, kept.classes)
    return _of_numbers(data._column_reader(name), data._label_classes() if name == "label" else [])


def _of_numbers(read: Callable[[int, int], np.ndarray], classes: list[str]) -> _Column:
    def distinct(start: int, stop: int) -> list[str]:
        return classes or [f"{number:g}" for number in np.unique(read(start, stop))[: _MOST_VALUES_SHOWN + 1]]

    return _Column(lambda value: equals(read, value, classes), distinct)
