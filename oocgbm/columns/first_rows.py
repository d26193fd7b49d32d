"""Reads the first rows of a table, to judge its columns before binning has planned its budget."""

import contextlib

import numpy as np

from oocgbm.params import Params
from oocgbm.readers.source import LOOKING_LIMITS, ColumnKind, ReadLimits, ReadRules, Source, host_columns
from oocgbm.runtime.resources import host_budget

FIRST_ROWS = 10_000
_MOST_TEXT_BYTES = 32 << 20


def limits_for_first_rows(params: Params, source: Source) -> ReadLimits:
    """Returns the memory limits for reading the first rows. Files get half of `host_memory`, as a line may be long."""
    return ReadLimits(host_budget(params) // 2, threads=1) if source.is_files else LOOKING_LIMITS


def first_numbers(source: Source, columns: np.ndarray, params: Params) -> np.ndarray:
    """Returns up to FIRST_ROWS rows of the numerical `columns`, from the first batch, in a `[rows, columns]` array."""
    limits, rules = limits_for_first_rows(params, source), ReadRules(bad_rows="skip", is_a_look=True)
    with contextlib.closing(source.parts()) as parts:
        for batch in (batch for part in parts for batch in part.batches(columns, limits, rules) if batch.rows):
            return host_columns(batch.values[:FIRST_ROWS], batch.positions)
    return np.empty((0, len(columns)))


def first_whole_numbers(source: Source, column: int, params: Params) -> np.ndarray:
    """Returns a column's first values if they are distinct whole numbers, and otherwise an empty array."""
    values, text_bytes = np.empty(0), 0
    if source.schema.all_kinds()[column] != ColumnKind.NUMBER:
        return values
    limits, rules, paths = limits_for_first_rows(params, source), ReadRules(bad_rows="skip", is_a_look=True), set()
    with contextlib.closing(source.parts()) as parts:
        for batch in (batch for part in parts for batch in part.batches(np.array([column]), limits, rules)):
            # Each shard may count from the start again.
            paths.add(batch.path)
            if len(paths) > 1 and len(values) > 1:
                break
            values = np.append(values, host_columns(batch.values[: FIRST_ROWS - len(values)], batch.positions))
            if not (np.isfinite(values) & (values == np.floor(values))).all() or len(np.unique(values)) < len(values):
                return values[:0]
            text_bytes += batch.text_bytes
            if len(values) == FIRST_ROWS or text_bytes > _MOST_TEXT_BYTES:
                break
    return values
