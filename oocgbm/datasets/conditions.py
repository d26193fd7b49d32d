"""Finds the rows that a condition such as `split!=test` or `age>=40 and site in (a,b)` selects."""

import contextlib
import functools
import os

import numpy as np
import pyarrow as pa

from oocgbm.datasets.condition_text import (
    Comparison,
    Condition,
    as_whole_test,
    comparisons_in,
    equality,
    is_condition,
    parse_condition,
)
from oocgbm.datasets.tested_columns import TestedColumn, TestedTable, spells_missing
from oocgbm.errors import InputError
from oocgbm.readers.source import ColumnKind
from oocgbm.readers.values.arrow_columns import as_numbers, kind_of
from oocgbm.runtime.user_text import quote
from oocgbm.selection import RowRange, RowRule, RowSelection
from oocgbm.training_data.targets import ColumnReader

_MOST_VALUES_SHOWN = 10
_OPERATIONS = {
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "and": np.logical_and,
    "or": np.logical_or,
}


def names_condition(text: str) -> bool:
    """Return whether the text of `rows` is a condition, and not a range or a file."""
    return is_condition(text) and not os.path.exists(text)


def columns_named_by(text: str) -> list[str]:
    """Return the names of the columns that the condition `text` may test, however it comes to be read."""
    names = list((as_whole_test(text) or ())[:1])
    with contextlib.suppress(InputError):
        names += [comparison.column for comparison in comparisons_in(parse_condition(text, ""))]
    return list(dict.fromkeys(names))


def matching_rows(table: TestedTable, text: str, subject: str) -> RowSelection:
    """Return the rows of `table` that meet the condition `text`. `subject` is what error messages call it.

    A value that no row has, and that does not mean missing, is refused, since `!=` with a misspelt value would select
    every row.
    """
    if (condition := _whole_test(table, text, subject)) is None:
        condition = parse_condition(text, subject)
        for name, operator, values in comparisons_in(condition):
            column = table.column(name, subject)
            for value in (value for value in values if operator == "==" and not _occurs(table, column, value)):
                raise InputError(
                    f"{subject}: {quote(value)} selects no rows, since {quote(name)} never has that value; "
                    f"{_describe_values(column, table.rows)}"
                )
    return RowRule(_reader(table, condition, subject), 0, table.rows).compact()


def _whole_test(table: TestedTable, text: str, subject: str) -> Condition | None:
    """Read `text` as one `==` or `!=`, if a column has that very name and value, or all the values between commas."""
    name, operator, wanted = as_whole_test(text) or (None, "", "")
    if name is None or name not in table.columns:
        return None
    column, listed = table.column(name, subject), tuple(filter(None, map(str.strip, wanted.split(","))))
    for values in dict.fromkeys([(wanted,), listed]):
        if values and all(_occurs(table, column, value) for value in values):
            return equality(name, values, operator == "!=")
    return None


def _occurs(table: TestedTable, column: TestedColumn, value: str) -> bool:
    is_missing = value in table.missing or spells_missing(value)
    return is_missing or bool(RowRule(column.matcher([value]), 0, table.rows).first_rows(1))


def _describe_values(column: TestedColumn, rows: int) -> str:
    found: dict[str, None] = {}
    for start, stop in RowRange(0, rows).row_ranges():
        found |= dict.fromkeys(column.distinct(start, stop, _MOST_VALUES_SHOWN + 1))
        if len(found) > _MOST_VALUES_SHOWN:
            break
    shown = ", ".join(map(quote, list(found)[:_MOST_VALUES_SHOWN])) + ", ..." * (len(found) > _MOST_VALUES_SHOWN)
    return f"its values are {shown}" if found else "all its values are missing"


def _reader(table: TestedTable, condition: Condition, subject: str) -> ColumnReader:
    """Return a function from a row range to the mask of its rows that meet `condition`."""
    if isinstance(condition, Comparison):
        column = table.column(condition.column, subject)
        if condition.operator == "==":
            return column.matcher(condition.values)
        return _ordered(column, condition, table.date_order, subject)
    parts = [_reader(table, part, subject) for part in condition.parts]
    if condition.operator == "not":
        return lambda start, stop: ~parts[0](start, stop)
    return lambda start, stop: functools.reduce(_OPERATIONS[condition.operator], (part(start, stop) for part in parts))


def _ordered(column: TestedColumn, comparison: Comparison, date_order: str | None, subject: str) -> ColumnReader:
    """Compare numbers with a number, or dates with a date. A missing value is in no order."""
    name, operator, (value,) = comparison
    (bound,), is_no_number = as_numbers(pa.array([value]), expected=ColumnKind.NUMBER, date_order=date_order)
    if np.isnan(bound):
        raise InputError(f"{subject}: {operator} needs a number, or a date such as 2020-12-31, and not {quote(value)}")
    kind, noun = (ColumnKind.DATE, "date") if is_no_number else (ColumnKind.NUMBER, "number")

    def selects(start: int, stop: int) -> np.ndarray:
        cells = column.read(start, stop)
        numbers, is_bad = as_numbers(cells, expected=kind, date_order=date_order)
        if is_bad is None:
            is_bad = ~np.isnan(numbers) & ((kind_of(cells.type) == ColumnKind.DATE) != (kind == ColumnKind.DATE))
        for row in np.flatnonzero(is_bad)[:1].tolist():
            raise InputError(
                f"{subject}: {quote(value)} is a {noun}, but {quote(name)} has {quote(str(cells[row]))} in row "
                f"{start + row:,} (counting from 0); missing_values names words for missing"
                + ", and date_order says how to read 01/02/2020"
                * (kind == ColumnKind.DATE)
            )
        # NumPy rounds a Python float to the type of a float32 column, in which 0.1 then equals 0.1.
        with np.errstate(over="ignore"):
            return _OPERATIONS[operator](numbers, float(bound))

    return selects
