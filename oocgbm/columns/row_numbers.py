"""Recognises the columns that only number or name the rows, as pandas and R write them."""

import itertools
import re

import numpy as np

from oocgbm.columns.first_rows import first_numbers, first_whole_numbers
from oocgbm.params import Params
from oocgbm.readers.source import ColumnKind, Schema, Source

# What pandas and readr call a column without a name when they read it, and what pandas and dask call an index.
_GIVEN_NAME = re.compile(r"Unnamed: \d+(\.\d+)*|\.\.\.\d+")
_GIVEN_NAMES = {"Unnamed: 0", "__null_dask_index__", *(f"__index_level_{level}__" for level in range(8))}
# What R, `reset_index`, Spark and DuckDB call it. A true feature may have such a name too.
_POSSIBLE_NAME = re.compile(r"X(\.\d+)?|index|level_0|_c0|column0+")
_LEAST_COUNTED_ROWS = 10
# Values count as ids if they have no repeat where random values of their range would have this many.
_EXPECTED_REPEATS = 15


def unnamed_columns(schema: Schema) -> list[int]:
    """Returns the columns that were a frame's index or row names, judging by their names alone."""
    if schema.names is None or schema.own_roles is not None:
        return []
    names = schema.names
    leading = itertools.takewhile(
        lambda c: c < schema.blank_names or _GIVEN_NAME.fullmatch(names[c]), range(len(names))
    )
    found = sorted({*leading, *map(names.index, _GIVEN_NAMES.intersection(names))})
    return found if len(found) < schema.width else []


def possible_row_numbers(schema: Schema) -> list[int]:
    """Returns the leading columns with a name that other tools give to row numbers, such as `index` or `X`."""
    unnamed, names = unnamed_columns(schema), schema.names or []
    named = (column for column in range(len(names)) if column not in unnamed)
    return list(itertools.takewhile(lambda column: _POSSIBLE_NAME.fullmatch(names[column]), named))


def find_row_numbers(source: Source, params: Params) -> list[int]:
    """Returns the columns that number the rows: a frame's unnamed index, or one like `index` that counts up."""
    found = unnamed_columns(source.schema)
    if len(numeric := np.array([c for c in found if source.schema.all_kinds()[c] == ColumnKind.NUMBER], np.int64)):
        # A fraction, a negative number or a gap shows a measurement whose heading was left blank.
        values = first_numbers(source, numeric, params)
        found = np.setdiff1d(found, numeric[(values != np.floor(np.abs(values))).any(axis=0)]).tolist()
    for column in possible_row_numbers(source.schema) if source.is_files else ():
        values = first_whole_numbers(source, column, params)
        if _runs_up(values) and values[0] in (0, 1):
            found.append(column)
    return sorted(found)


def identifies_rows(source: Source, column: int, params: Params) -> bool:
    """Returns whether a column's first values look like row numbers: 1, 2, 3, ..., even if shuffled or with gaps."""
    values = first_whole_numbers(source, column, params)
    return _runs_up(values) or (len(values) > 1 and len(values) ** 2 / 2 / _EXPECTED_REPEATS > np.ptp(values))


def _runs_up(values: np.ndarray) -> bool:
    return len(values) >= _LEAST_COUNTED_ROWS and bool((np.diff(values) == 1).all())
