"""Takes sparse rows of values or bins down a forest on the CPU. Making them dense would cost more than the trees do.

A row follows the path of a row without entries until one of its entries sends it another way. So its entries are looked
up among the splits on those paths, and each tree is walked only from where the row first leaves its path.
"""

import functools
from typing import Any, NamedTuple, Self

import numpy as np

from oocgbm.errors import InputError
from oocgbm_kernels.cpu.forest_kernels import walk_in_threads
from oocgbm_kernels.cpu.sides import side_by_category, side_by_value
from oocgbm_kernels.cpu.threads import compiled, inlined, run_ranges
from oocgbm_kernels.forest_records import CATEGORY_RULE, ForestTables, RowEntries

_NO_COLUMNS = np.empty(0, np.int64)


class SparseLayout:
    """How sparse tables supply the columns that a narrowed `forest` reads in `trees`.

    `slots` (int32) has the forest's column for each column of a table, or -1. `fill` has, for each of the forest's
    columns, the value of a cell without an entry. The forest's `dense_columns` have no entries, but come as a matrix.
    """

    def __init__(
        self,
        forest: ForestTables,
        slots: np.ndarray,
        fill: np.ndarray,
        dense_columns: np.ndarray = _NO_COLUMNS,
        trees: range | None = None,
    ) -> None:
        self.slots, self.fill, self.dense_columns = slots, fill, dense_columns
        self._forest, self._trees = forest, range(len(forest.roots)) if trees is None else trees

    @functools.cached_property
    def paths(self) -> tuple[np.ndarray, ...]:
        """The path of a row without entries through each tree, as far as a leaf or a split on a dense column.

        The four arrays hold: the nodes of all paths, end to end; the index there of each tree's last node; the (index,
        tree) of each split on a path, sorted by the column that it tests; and where each column starts in that array.
        """
        forest, is_dense = self._forest, np.zeros(len(self.fill), bool)
        is_dense[self.dense_columns] = True
        path, ends = np.empty(len(forest.splits) + len(forest.roots), np.int32), np.full(len(forest.roots), -1)
        first_tree, stop_tree = self._trees.start, self._trees.stop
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
    first_row: int = 0  # the number by which errors name its first row

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.starts) - 1, len(self.layout.fill)

    def rows(self, start: int, stop: int) -> Self:
        """Return some rows of a table that has no `dense` yet."""
        return self._replace(starts=self.starts[start : stop + 1], first_row=self.first_row + start)

    def walk(
        self, forest: ForestTables, trees: range, raw: np.ndarray, has_stopped: np.ndarray | None, threads: int
    ) -> None:
        """Do what `ForestKernels.walk` does for a matrix."""
        layout, dense = self.layout, np.empty((0, 0), self.values.dtype) if self.dense is None else self.dense
        paths, arrays = (
            layout.paths,
            (self.starts, self.columns, self.values, layout.slots, layout.dense_columns, dense),
        )

        def walk_rows(*arguments: Any) -> None:
            if (row := _walk_rows(forest, paths, arrays, layout.fill.astype(self.values.dtype), *arguments)) >= 0:
                raise self._damage(row)

        walk_in_threads(threads, walk_rows, trees, raw, has_stopped)

    def checked_entries(self) -> int:
        """Return the number of entries. Raise if a row's bounds are out of range."""
        starts, most = self.starts, min(len(self.columns), len(self.values))
        if (is_damaged := (starts[:-1] < 0) | (starts[:-1] > starts[1:]) | (starts[1:] > most)).any():
            raise self._damage(int(is_damaged.argmax()))
        return int(starts[-1] - starts[0])

    def copy_entries(self, target: RowEntries, threads: int) -> None:
        """Write the `checked_entries` to `target`, with the forest's columns."""
        first, slots = int(self.starts[0]), self.layout.slots
        target.starts[:] = self.starts - first

        def copy(start: int, stop: int) -> None:
            columns = self.columns[first + start : first + stop]
            if (is_damaged := (columns < 0) | (columns >= len(slots))).any():
                raise self._damage(int(target.starts.searchsorted(start + is_damaged.argmax(), "right")) - 1)
            slots.take(columns, out=target.columns[start:stop], mode="clip")
            target.values[start:stop] = self.values[first + start : first + stop]

        run_ranges(threads, len(target.columns), 1, copy)

    def _damage(self, row: int) -> InputError:
        return InputError(f"the sparse matrix is damaged: row {self.first_row + row} has an index out of range")


@compiled
def _trace(
    forest: ForestTables,
    fill: np.ndarray,
    is_dense: np.ndarray,
    first_tree: int,
    stop_tree: int,
    path: np.ndarray,
    ends: np.ndarray,
) -> int:
    """Write the first two arrays of `SparseLayout.paths`, and return the length of all the paths."""
    splits, roots, _, _, set_starts, set_words = forest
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
def _walk_rows(
    forest: ForestTables,
    paths: tuple[np.ndarray, ...],
    arrays: tuple[np.ndarray, ...],
    cells: np.ndarray,
    first_tree: int,
    stop_tree: int,
    scores: np.ndarray,
    leaves: np.ndarray,
    has_stopped: np.ndarray,
    start: int,
    stop: int,
) -> int:
    """Predict the rows [start, stop). Return the first row with a bad index, or -1.

    `cells` starts as a row without entries, and holds each row in turn.
    """
    splits, _, first_splits, leaf_values, set_starts, set_words = forest
    path, ends, by_column, column_starts = paths
    starts, columns, _, slots, _, _ = arrays
    fill, departures = cells.copy(), ends.copy()
    for row in range(start, stop):
        if len(has_stopped) and has_stopped[row]:
            continue
        if not _load_row(arrays, row, cells):
            return row
        first, last = starts[row], starts[row + 1]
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
                scores[tree % len(scores), row] += leaf_values[np.uint32(~node)]
        for entry in range(first, last):
            column = slots[columns[entry]]
            if column >= 0:
                cells[column] = fill[column]
    return -1
