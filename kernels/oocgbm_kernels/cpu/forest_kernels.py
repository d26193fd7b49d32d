"""The CPU's `ForestKernels`. `forest_protocol.py` describes each."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from oocgbm_kernels.cpu import contributions, unpacking, walk
from oocgbm_kernels.cpu.threads import run_ranges
from oocgbm_kernels.forest_records import ForestTables, RowEntries, ShapTables

STEPS_PER_TREE, STEPS_PER_EXPLAINED_SPLIT = 8, 8
"""About how many simple steps a row takes in a tree, and for the SHAP values of a split."""

_TILE_ROWS, _MOST_TILE_CELLS = 128, 1 << 17
_NO_SCORES, _NO_LEAVES, _NONE_STOPPED = np.empty((0, 0)), np.empty((0, 0), np.int32), np.empty(0)


class CpuForestKernels:
    """The `ForestKernels` of the CPU. Each method shares its work among up to `threads` threads."""

    def __init__(self, threads: int) -> None:
        self._threads = threads

    def check(self) -> None:
        pass

    def load(self, forest: ForestTables, shap: ShapTables | None = None) -> tuple[ForestTables, ShapTables | None]:
        return forest, shap

    def walk(
        self, forest: Any, cells: np.ndarray, trees: range, raw: np.ndarray, has_stopped: np.ndarray | None = None
    ) -> None:
        walk_in_threads(self._threads, partial(walk.walk, forest[0], *_flat(cells)), trees, raw, has_stopped)

    def mark_stopped(self, scores: np.ndarray, margin: float, has_stopped: np.ndarray) -> None:
        work = partial(walk.mark_stopped, np.ascontiguousarray(scores), margin, has_stopped)
        run_ranges(self._threads, len(has_stopped), len(scores), work)

    def explain(self, forest: Any, cells: np.ndarray, trees: range, lines: np.ndarray, scratch: None) -> None:
        first_splits, whole = forest[0].first_splits[trees.start : trees.stop + 1], np.ascontiguousarray(lines)
        branches = 2 * int(np.diff(first_splits).max(initial=0)) + 1
        tile_rows, flat = min(max(_MOST_TILE_CELLS // branches, 1), _TILE_ROWS), _flat(cells)

        def explain(start: int, stop: int) -> None:
            shape = (branches, min(tile_rows, stop - start) or 1)
            states, products = np.empty(shape, np.uint8), np.empty(shape)
            contributions.explain(*forest, *flat, trees.start, trees.stop, start, stop, states, products, whole)

        steps = int(first_splits[-1] - first_splits[0]) * STEPS_PER_EXPLAINED_SPLIT
        run_ranges(self._threads, len(cells), steps, explain)
        if whole is not lines:
            lines[:] = whole

    def unpack_columns(
        self, chunks: np.ndarray, columns: np.ndarray, block_rows: int, first_row: int, bins: np.ndarray
    ) -> None:
        work = partial(unpacking.unpack_columns, chunks, columns, block_rows, first_row, bins)
        run_ranges(self._threads, len(bins), bins.shape[1] // 8, work)

    def spread_entries(self, entries: RowEntries, fill: np.ndarray, values: np.ndarray) -> None:
        work = partial(unpacking.spread_entries, entries, fill, values)
        run_ranges(self._threads, values.shape[1], len(fill), work)


def walk_in_threads(
    threads: int, walk_rows: Callable[..., None], trees: range, raw: np.ndarray, has_stopped: np.ndarray | None
) -> None:
    """Does `ForestKernels.walk` by calls of `walk_rows`, which takes the arguments of `walk.walk` after the table's."""
    # The loops are compiled for contiguous arrays, and a few rows of several lines are not.
    wants_leaves = raw.dtype == np.int32
    target = raw.T if wants_leaves else raw
    whole = np.ascontiguousarray(target)
    results = (_NO_SCORES, whole) if wants_leaves else (whole, _NO_LEAVES)
    work = partial(walk_rows, trees.start, trees.stop, *results, _NONE_STOPPED if has_stopped is None else has_stopped)
    run_ranges(threads, raw.shape[1], len(trees) * STEPS_PER_TREE, work)
    if whole is not target:
        target[:] = whole


def _flat(cells: np.ndarray) -> tuple[np.ndarray, int, int]:
    """Returns a flat view of a matrix, and the strides, in elements, between its rows and between its columns.

    With a flat, read-only view, numba compiles the caller once for each dtype, whatever the matrix's layout.
    """
    row_step, column_step = (stride // cells.itemsize for stride in cells.strides)
    if cells.flags.forc:
        flat = cells.ravel("K")
    else:
        length = (len(cells) - 1) * row_step + (cells.shape[1] - 1) * column_step + 1
        flat = as_strided(cells, (length,), (cells.itemsize,))
    flat.flags.writeable = False
    return flat, row_step, column_step
