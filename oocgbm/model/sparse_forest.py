"""A walker for SciPy's CSR matrices. Making their rows dense would cost more than the trees do."""

import functools
from typing import Any

import numpy as np

from oocgbm.errors import InputError
from oocgbm.model.forest import CATEGORY_RULE, STEPS_PER_TREE, Forest, side_by_category, side_by_value
from oocgbm_kernels.cpu.threads import compiled, run_ranges


class SparseForest(Forest):
    """Its tables are CSR matrices of float32 or float64, with the model's features as columns."""

    @functools.cached_property
    def _zero_steps(self) -> np.ndarray:
        """By split: its column, and the child that zero goes to."""
        steps = np.column_stack([self.splits["column"], self.splits["column"]]).astype(np.int32)
        _find_zero_children(self.splits, self.set_starts, self.set_words, steps)
        return steps

    def _walk(
        self, table: Any, first_row: int, rows: int, scores: np.ndarray, leaves: np.ndarray, threads: int, trees: slice
    ) -> None:
        first_tree, stop_tree, _ = trees.indices(len(self.roots))
        entries = (table.indptr[first_row:], table.indices, table.data, table.shape[1])
        by_tree = (first_tree, stop_tree, self.roots, self.score_rows, self.first_splits)
        arrays = (self.splits, self._zero_steps, self.leaf_values, self.set_starts, self.set_words, scores, leaves)

        def walk(start: int, stop: int) -> None:
            if (row := _walk_rows(*entries, start, stop, *by_tree, *arrays)) < stop:
                raise InputError(f"the sparse matrix is damaged: row {first_row + row} has an index out of range")

        run_ranges(threads, rows, (stop_tree - first_tree) * STEPS_PER_TREE, walk)


@compiled
def _find_zero_children(splits: np.ndarray, set_starts: np.ndarray, set_words: np.ndarray, steps: np.ndarray) -> None:
    for index in range(len(splits)):
        split = splits[index]
        if split.rule == CATEGORY_RULE:
            steps[index, 1] = split.children[side_by_category(split, 0.0, set_starts, set_words)]
        else:
            steps[index, 1] = split.children[side_by_value(split, 0.0)]


@compiled
def _walk_rows(
    row_starts: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    width: int,
    start: int,
    stop: int,
    first_tree: int,
    stop_tree: int,
    roots: np.ndarray,
    score_rows: np.ndarray,
    first_splits: np.ndarray,
    splits: np.ndarray,
    zero_steps: np.ndarray,
    leaf_values: np.ndarray,
    set_starts: np.ndarray,
    set_words: np.ndarray,
    scores: np.ndarray,
    leaves: np.ndarray,
) -> int:
    """One row at a time, since the processor guesses well that a value is zero. Returns the first row not done."""
    cells = np.zeros(width, values.dtype)
    for row in range(start, stop):
        first, last = row_starts[row], row_starts[row + 1]
        if not 0 <= first <= last <= min(len(columns), len(values)):
            return row
        for entry in range(first, last):
            if not 0 <= columns[entry] < width:
                return row
            cells[columns[entry]] += values[entry]
        for tree in range(first_tree, stop_tree):
            node = roots[tree]
            while node >= 0:
                value = np.float64(cells[np.uint32(zero_steps[np.uint32(node), 0])])
                if value == 0:
                    node = zero_steps[np.uint32(node), 1]
                    continue
                split = splits[np.uint32(node)]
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
    return stop
