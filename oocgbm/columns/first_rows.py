"""A look at the first rows of a table, before there is a budget."""

import contextlib

import numpy as np

from oocgbm.params import Params
from oocgbm.readers.source import LOOKING_LIMITS, ColumnKind, ReadLimits, ReadRules, Source, host_columns
from oocgbm.runtime.resources import host_budget

FIRST_ROWS = 10_000
_MOST_TEXT_BYTES = 32 << 20


def limits_of_a_look(params: Params, source: Source) -> ReadLimits:
    """Text gets the room of any reading, since one line may be long."""
    return ReadLimits(host_budget(params) // 2, threads=1) if source.is_files else LOOKING_LIMITS


def first_numbers(source: Source, columns: np.ndarray, params: Params) -> np.ndarray:
    """The first block of these columns of numbers, as `[rows, columns]`."""
    limits, rules = limits_of_a_look(params, source), ReadRules(bad_rows="skip", is_a_look=True)
    with contextlib.closing(source.parts()) as parts:
        for block in (block for part in parts for block in part.batches(columns, limits, rules) if block.rows):
            return host_columns(block.values[:FIRST_ROWS], block.positions)
    return np.empty((0, len(columns)))


def first_whole_numbers(source: Source, column: int, params: Params) -> np.ndarray:
    """The first values of a column of the first file, or none unless they are distinct whole numbers."""
    values, text_bytes = np.empty(0), 0
    if source.schema.all_kinds()[column] != ColumnKind.NUMBER:
        return values
    limits, rules, paths = limits_of_a_look(params, source), ReadRules(bad_rows="skip", is_a_look=True), set()
    with contextlib.closing(source.parts()) as parts:
        for block in (block for part in parts for block in part.batches(np.array([column]), limits, rules)):
            # Each shard may count from the start again.
            paths.add(block.path)
            if len(paths) > 1 and len(values) > 1:
                break
            values = np.append(values, host_columns(block.values[: FIRST_ROWS - len(values)], block.positions))
            if not (np.isfinite(values) & (values == np.floor(values))).all() or len(np.unique(values)) < len(values):
                return values[:0]
            text_bytes += block.text_bytes
            if len(values) == FIRST_ROWS or text_bytes > _MOST_TEXT_BYTES:
                break
    return values
