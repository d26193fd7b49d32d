"""Finds the rows that a condition such as `split!=test` selects."""

import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from oocgbm.binning.rows.row_columns import is_listed
from oocgbm.datasets.base import DatasetBase
from oocgbm.datasets.kept_columns import kept_missing_values, kept_reader
from oocgbm.errors import InputError
from oocgbm.model.column_record import ColumnRecord
from oocgbm.readers.values.arrow_columns import as_names, as_numbers
from oocgbm.runtime.user_text import quote
from oocgbm.selection import RowRange, RowRule, RowSelection
from oocgbm.training_data.targets import ColumnReader
from oocgbm_storage import Store

_CONDITION = re.compile(r"(.*?)(==|!=)(.*)", re.DOTALL)
_MOST_VALUES_SHOWN = 10
_EXACT_INTEGERS = 2.0**53


class _Column(NamedTuple):
    matcher: Callable[[str], ColumnReader]  # given a value, returns a reader of which rows hold it
    distinct: Callable[[int, int], list[str]]  # the values in a row range, for an error message


def matching_rows(data: DatasetBase, text: str, subject: str, missing_values: Sequence[str]) -> RowSelection | None:
    """Return the rows of `data` that meet `text`, `column==value` or `column!=value`. A file or other text gives None.

    `value` may be a comma-separated list. One that no stored row has, and that does not mean missing, is refused, since
    `!=` with a misspelt value would select every row. `subject` is what error messages call the condition.
    """
    if (match := _CONDITION.fullmatch(text)) is None or os.path.exists(text):
        return None
    name, operator, wanted = map(str.strip, match.groups())
    store = data._constructed()
    column, everything = _find_column(data, name, subject, missing_values), RowRange(0, store.rows)
    missing = {*missing_values, *ColumnRecord.of_store(store).missing_values}

    def occurs(value: str) -> bool:
        return (
            value in missing
            or _spells_missing(value)
            or bool(RowRule(column.matcher(value), 0, store.rows).first_rows(1))
        )

    values = [wanted]
    if not occurs(wanted):
        listed = [value.strip() for value in wanted.split(",") if value.strip()]
        values = listed if "," in wanted and listed else values
        for value in (value for value in values if not occurs(value)):
            raise InputError(
                f"{subject}: {quote(value)} selects no rows, since {quote(name)} never has that value; "
                f"{_describe_values(column, everything)}"
            )
    matchers = [column.matcher(value) for value in values]

    def selects(start: int, stop: int) -> np.ndarray:
        return np.logical_or.reduce([matches(start, stop) for matches in matchers]) != (operator == "!=")

    rows = RowRule(selects, 0, store.rows).compact()
    return rows if data._rows_in_store().count == store.rows else rows & data._rows_in_store()


def _describe_values(column: _Column, rows: RowSelection) -> str:
    found: dict[str, None] = {}
    for start, stop in rows.row_ranges():
        found |= dict.fromkeys(column.distinct(start, stop))
        if len(found) > _MOST_VALUES_SHOWN:
            break
    shown = ", ".join(map(quote, list(found)[:_MOST_VALUES_SHOWN])) + ", ..." * (len(found) > _MOST_VALUES_SHOWN)
    return f"its values are {shown}" if found else "all its values are missing"


def _find_column(data: DatasetBase, name: str, subject: str, missing_values: Sequence[str]) -> _Column:
    store = data._constructed()
    if name in store.kept_names:
        return _Column(
            partial(_kept_matcher, store, name, missing_values),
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
        return _number_column(partial(store.read_column, "label"), store.binning.get("label_classes", []))
    if name == "label" and (kept := data._kept_label()):  # Its missing labels must read as NaN.
        return _number_column(kept.read, kept.classes)
    return _number_column(data._column_reader(name), data._label_classes() if name == "label" else [])


def _number_column(read: ColumnReader, classes: list[str]) -> _Column:
    """Return a `_Column` to match values in the labels or weights that `read` gives. `classes` names text labels."""

    def matcher(value: str) -> ColumnReader:
        if _spells_missing(value):
            return lambda start, stop: np.isnan(read(start, stop))
        number = classes.index(value.lower()) if value.lower() in classes else _number(value)
        return lambda start, stop: read(start, stop) == number

    def distinct(start: int, stop: int) -> list[str]:
        return classes or [f"{number:g}" for number in np.unique(read(start, stop))[: _MOST_VALUES_SHOWN + 1]]

    return _Column(matcher, distinct)


def _kept_matcher(store: Store, name: str, missing_values: Sequence[str], value: str) -> ColumnReader:
    """Return a function from a row range to a mask of where the kept column `name` is `value`, as text or number.

    A `value` that means missing, by the store or by the run's `missing_values`, matches the rows that lack a value.
    """
    read, number = kept_reader(store, name, missing_values), _number(value)
    is_missing = is_listed(pa.array([value]), kept_missing_values(store, name, missing_values))[0]
    wanted = [] if is_missing else as_names(pa.array([value]))[1].to_pylist()

    def matches(start: int, stop: int) -> np.ndarray:
        codes, texts = as_names(read(start, stop))
        by_code = np.array([text in wanted for text in texts.to_pylist()], bool)
        if abs(number) < _EXACT_INTEGERS:  # Longer ids that differ can round to the same double.
            by_code |= as_numbers(texts)[0] == number
        return np.append(by_code, not wanted)[np.nan_to_num(codes, nan=-1).astype(np.int64)]

    return matches


def _spells_missing(value: str) -> bool:
    return not len(as_names(pa.array([value]))[1])


def _number(text: str) -> float:
    return float(as_numbers(pa.array([text]))[0][0])
