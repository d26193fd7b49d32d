"""Takes sparse rows of values or bins down a forest. Making the rows dense would cost more than the trees do.

A row follows the path of a row without entries until one of its entries sends it another way. So its entries are looked
up among the splits on those paths, and each tree is walked only from where the row first leaves its path.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from oocgbm.errors import InputError
from oocgbm.model.forest import CATEGORY_RULE, Forest, side_by_category, side_by_value
from oocgbm_kernels.cpu.threads import compiled, inlined

_NO_COLUMNS = np.empty(0, np.int64)


class SparseLayout:
    """How sparse tables supply the columns that a narrowed `forest` reads in `trees`.

    `slots` (int32) has the forest's column for each column of a table, or -1. `fill` has, for each of the forest's
    columns, the value of a cell without an entry. The forest's `dense_columns` have no entries, but come as a matrix.
    """

    def __init__(
        self,
        forest: Forest,
        slots: np.ndarray,
        fill: np.ndarray,
        dense_columns: np.ndarray = _NO_COLUMNS,
        trees: slice = slice(None),
    ) -> None:
        self.slots, self.fill, self.dense_columns = slots, fill, dense_columns
        self._forest, self._trees = forest, trees

    @functools.cached_property
    def paths(self) -> tuple[np.ndarray, ...]:
        """The path of a row without entries through each tree, as far as a leaf or a split on a dense column.

        The four arrays hold: the nodes of all paths, end to end; the index there of each tree's last node; the (index,
        tree) of each split on a path, sorted by the column that it tests; and where each column starts in that array.
        """
        forest, is_dense = self._forest, np.zeros(len(self.fill), bool)
        is_dense[self.dense_columns] = True
        path, ends = np.empty(len(forest.splits) + len(forest.roots), np.int32), np.full(len(forest.roots), -1)
        first_tree, stop_tree, _ = self._trees.indices(len(ends))
        length = _trace(forest, self.fill.astype(np.float64), is_dense, first_tree, stop_tree, path, ends)
        places = np.flatnonzero(path[:length] >= 0)
        columns = forest.splits["column"][path[places]]
        places = places[np.argsort(columns, kind="stable")]
        column_starts = np.append(0, np.cumsum(np.bincount(columns, minlength=len(is_dense))))
        return path, ends, np.column_stack([places, ends[:stop_tree].searchsorted(places)]), column_starts


class SparseTable(NamedTuple):
    """Rows in CSR form, which a forest takes in place of a matrix. As in SciPy, repeated entries add up."""

    layout: SparseLayout
    starts: np.ndarray  # [rows + 1]
    columns: np.ndarray
    values: np.ndarray  # float32, float64 or uint16
    dense: np.ndarray | None = None  # [the layout's dense columns, rows], in the type of `values`

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.starts) - 1, len(self.layout.fill)

    def walker(self, forest: Forest, first_row: int) -> Callable[..., None]:
        """Return the function that `Forest.walk` calls to predict row ranges, counted from `first_row`."""
        paths, arrays = self.layout.paths, self._arrays()

        def walk_rows(*arguments: Any) -> None:
            cells = self.layout.fill.astype(self.values.dtype)
            _refuse_damage(_walk_rows(forest, paths, arrays, cells, first_row, *arguments))

        return walk_rows

    def as_matrix(self, first_row: int, rows: int) -> np.ndarray:
        """Return some rows as a matrix of the forest's columns."""
        matrix = np.empty((rows, len(self.layout.fill)), self.values.dtype)
        matrix[:] = self.layout.fill
        _refuse_damage(_fill_matrix(self._arrays(), first_row, matrix))
        return matrix

    def _arrays(self) -> tuple[np.ndarray, ...]:
        dense = np.empty((0, 0), self.values.dtype) if self.dense is None else self.dense
        return self.starts, self.columns, self.values, self.layout.slots, self.layout.dense_columns, dense


def _refuse_damage(row: int) -> None:
    if row >= 0:
        raise InputError(f"the sparse matrix is damaged: row {row} has an index out of range")


@compiled
def _trace(
    forest: Forest,
    fill: np.ndarray,
    is_dense: np.ndarray,
    first_tree: int,
    stop_tree: int,
    path: np.ndarray,
    ends: np.ndarray,
) -> int:
    """Write the first two arrays of `SparseLayout.paths`, and return the length of all the paths."""
    splits, roots, _, _, _, set_starts, set_words = forest
    place = 0
    for tree in range(first_tree, stop_tree):
        path[place] = roots[tree]
        while path[place] >= 0 and not is_dense[splits[path[place]].column]:
            split = splits[path[place]]
            place += 1
            if split.rule == CATEGORY_RULE:
                path[place] = split.children[side_by_category(split, fill[split.column], set_starts, set_words)]
            else:
                path[place] = split.children[side_by_value(split, fill[split.column])]
        ends[tree] = place
        place += 1
    return place


@inlined
def _load_row(arrays: tuple[np.ndarray, ...], row: int, cells: np.ndarray) -> bool:
    """Write a row's entries and dense values into `cells`. Return False if the row has an index out of range."""
    starts, columns, values, slots, dense_columns, dense = arrays
    first, last = starts[row], starts[row + 1]
    if not 0 <= first <= last <= min(len(columns), len(values)):
        return False
    for entry in range(first, last):
        if not 0 <= columns[entry] < len(slots):
            return False
        if slots[columns[entry]] >= 0:
            cells[slots[columns[entry]]] = 0
    for entry in range(first, last):
        if slots[columns[entry]] >= 0:
            cells[slots[columns[entry]]] += values[entry]
    for line in range(len(dense_columns)):
        cells[dense_columns[line]] = dense[line, row]
    return True


@compiled
def _fill_matrix(arrays: tuple[np.ndarray, ...], first_row: int, matrix: np.ndarray) -> int:
    """Load rows from `first_row` on into `matrix`. Return the first row with a bad index, or -1."""
    for row in range(len(matrix)):
        if not _load_row(arrays, first_row + row, matrix[row]):
            return first_row + row
    return -1


@compiled
def _walk_rows(
    forest: Forest,
    paths: tuple[np.ndarray, ...],
    arrays: tuple[np.ndarray, ...],
    cells: np.ndarray,
    first_row: int,
    first_tree: int,
    stop_tree: int,
    scores: np.ndarray,
    leaves: np.ndarray,
    start: int,
    stop: int,
) -> int:
    """Predict the rows [start, stop), counted from `first_row`. Return the first row with a bad index, or -1.

    `cells` starts as a row without entries, and holds each row in turn.
    """
    splits, _, score_rows, first_splits, leaf_values, set_starts, set_words = forest
    path, ends, by_column, column_starts = paths
    starts, columns, _, slots, _, _ = arrays
    fill, departures = cells.copy(), ends.copy()
    for row in range(start, stop):
        if not _load_row(arrays, first_row + row, cells):
            return first_row + row
        first, last = starts[first_row + row], starts[first_row + row + 1]
        for tree in range(first_tree, stop_tree):
            departures[tree] = ends[tree]
        for entry in range(first, last):
            column = slots[columns[entry]]
            if column >= 0:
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
            column = slots[columns[entry]]
            if column >= 0:
                cells[column] = fill[column]
    return -1
