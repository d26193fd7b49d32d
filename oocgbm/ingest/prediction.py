"""Reads the columns that a model uses."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from oocgbm.ingest.budget import Budget
from oocgbm.ingest.columns import expect_header, find_model_columns
from oocgbm.ingest.inputs import open_source
from oocgbm.ingest.source import Part, ReadLimits, host_columns
from oocgbm.params import Params

_MOST_BATCH_BYTES = 64 << 20


def read_features(
    source: Any, params: Params, feature_names: Sequence[str], used: np.ndarray, *, label_index: int = 0
) -> Iterator[np.ndarray]:
    """Host matrices `[rows, len(used)]`, float32 or float64, in row order and within `host_memory`.

    `used` indexes `feature_names`. Columns are found by name where both sides have names. Otherwise they count by
    position, and a file with one column too many has its label at `label_index`.
    """
    table = open_source(source, params, header=expect_header(params))
    columns = find_model_columns(table, params, feature_names, np.asarray(used, np.int64), label_index)
    limits = Budget.plan(table, params).reading
    with closing(table.parts()) as parts:
        for part in parts:
            most = part.most_columns(limits)
            if most is None or most >= len(columns):
                yield from _read_rows(part, columns, limits)
            else:
                yield from _join_runs(part, columns, most, limits)


def _read_rows(part: Part, columns: np.ndarray, limits: ReadLimits) -> Iterator[np.ndarray]:
    step = max(1, min(limits.memory // 2, limits.gpu_memory, _MOST_BATCH_BYTES) // (8 * len(columns) + 8))
    for block in part.blocks(columns, limits):
        for start in range(0, block.rows, step):
            yield np.ascontiguousarray(host_columns(block.values[start : start + step], block.positions))


def _join_runs(part: Part, columns: np.ndarray, most: int, limits: ReadLimits) -> Iterator[np.ndarray]:
    """For a part that cannot have all the columns open at once: fills windows of rows, a run of columns at a time."""
    assert part.rows is not None
    window_rows = max(1, limits.memory // 2 // (8 * len(columns)))
    for window_start in range(0, part.rows, window_rows):
        window = np.empty((min(window_rows, part.rows - window_start), len(columns)))
        for first in range(0, len(columns), most):
            row = -window_start
            for block in part.blocks(columns[first : first + most], limits):
                start, stop = max(row, 0), min(row + block.rows, len(window))
                if start < stop:
                    window[start:stop, first : first + most] = block.values[start - row : stop - row, block.positions]
                row += block.rows
                if row >= len(window):
                    break
        yield window
