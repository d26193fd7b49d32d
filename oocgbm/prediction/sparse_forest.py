"""Predicts SciPy's CSR matrices directly. Making their rows dense would cost more than the trees do.

A row follows the path of a row of zeros until one of its entries sends it another way. So its entries are looked up
among the splits on those paths, and each tree is walked only from where the row first leaves its path.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from oocgbm.errors import InputError
from oocgbm.model.forest import CATEGORY_RULE, Forest, side_by_category, side_by_value
from oocgbm_kernels.cpu.threads import compiled


class SparseForest(Forest):
    """A forest that reads CSR matrices of float32 or float64, with the model's features as columns."""

    @functools.cached_property
    def _zero_paths(self) -> tuple[np.ndarray, ...]:
        """The path of a row of zeros through each tree, as four arrays.

        They hold: the nodes of all paths, end to end; the index there of each tree's leaf; the (index, tree) of each
        split on a path, sorted by the column that it tests; and where each column starts in that third array.
        """
        path, ends = np.empty(len(self.splits) + len(self.roots), np.int32), np.empty(len(self.roots), np.int64)
        _trace_zeros(self, path, ends)
        places = np.flatnonzero(path[: ends.max(initial=0)] >= 0)
        columns = self.splits["column"][path[places]]
        places = places[np.argsort(columns, kind="stable")]
        column_starts = np.append(0, np.cumsum(np.bincount(columns)))
        return path, ends, np.column_stack([places, ends.searchsorted(places)]), column_starts

    def walker(self, table: Any, first_row: int) -> Callable[..., None]:
        paths, entries = self._zero_paths, (table.indptr[first_row:], table.indices, table.data)

        def walk_rows(*arguments: Any) -> None:
            if (row := _walk_rows(self, paths, entries, table.shape[1], *arguments)) >= 0:
                raise InputError(f"the sparse matrix is damaged: row {first_row + row} has an index out of range")

        return walk_rows


@compiled
def _trace_zeros(forest: Forest, path: np.ndarray, ends: np.ndarray) -> None:
    splits, roots, _, _, _, set_starts, set_words = forest
    place = 0
    for tree in range(len(roots)):
        path[place] = roots[tree]
        while path[place] >= 0:
            split = splits[path[place]]
            place += 1
            if split.rule == CATEGORY_RULE:
                path[place] = split.children[side_by_category(split, 0.0, set_starts, set_words)]
            else:
                path[place] = split.children[side_by_value(split, 0.0)]
        ends[tree] = place
        place += 1


@compiled
def _walk_rows(
    forest: Forest,
    zero_paths: tuple[np.ndarray, ...],
    entries: tuple[np.ndarray, ...],
    width: int,
    first_tree: int,
    stop_tree: int,
    scores: np.ndarray,
    leaves: np.ndarray,
    start: int,
    stop: int,
) -> int:
    """Predict the rows [start, stop) of the CSR arrays `entries`. Return the first row with a bad index, or -1."""
    splits, _, score_rows, first_splits, leaf_values, set_starts, set_words = forest
    path, ends, by_column, column_starts = zero_paths
    row_starts, columns, values = entries
    cells, departures = np.zeros(width, values.dtype), np.empty_like(ends)
    for row in range(start, stop):
        first, last = row_starts[row], row_starts[row + 1]
        if not 0 <= first <= last <= min(len(columns), len(values)):
            return row
        for entry in range(first, last):
            if not 0 <= columns[entry] < width:
                return row
            cells[columns[entry]] += values[entry]
        for tree in range(len(ends)):
            departures[tree] = ends[tree]
        for entry in range(first, last):
            column = columns[entry]
            if column < len(column_starts) - 1:
                value = np.float64(cells[column])
                for index in range(column_starts[column], column_starts[column + 1]):
                    place, tree = by_column[index, 0], by_column[index, 1]
                    split = splits[path[place]]
                    may_leave = split.children[side_by_value(split, value)] != path[place + 1]
                    may_leave |= split.rule == CATEGORY_RULE
                    departures[tree] = min(departures[tree], place if may_leave else ends[tree])
        for tree in range(first_tree, stop_tree):
            node = path[departures[tree]]
            while node >= 0:
                split = splits[np.uint32(node)]
                value = np.float64(cells[split.column])
                if split.rule == CATEGORY_RULE:
                    node = split.children[side_by_category(split, value, set_starts, set_words)]
                else:
                    node = split.children[side_by_value(split, value)]
            if len(leaves):
                leaves[row, tree] = ~node - first_splits[tree] - tree
            else:
                scores[score_rows[tree], row] += leaf_values[np.uint32(~node)]
        for entry in range(first, last):
            cells[columns[entry]] = 0
    return -1
