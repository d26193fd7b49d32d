"""Trees flattened for prediction, and the compiled loop that takes rows down them, by raw values or by bins."""

import functools
from typing import Any, NamedTuple, Self

import numpy as np

from oocgbm.model.ensemble import Model
from oocgbm.model.tree import CATEGORICAL, DEFAULT_LEFT, MISSING_SHIFT
from oocgbm_kernels.cpu.threads import compiled, inlined, run_ranges
from oocgbm_storage import MISSING_NONE, MISSING_ZERO

# LightGBM takes any value of this size or less for zero.
ZERO_BAND = float(np.float32(1e-35))

LEFT, RIGHT, MISSING = 0, 1, 2
# A split's `rule` compares with the threshold, does so with zero counted as missing, or looks the value up in a set.
THRESHOLD_RULE, ZERO_RULE, CATEGORY_RULE = 0, 1, 2

SPLIT = np.dtype(
    [
        ("threshold", np.float64),  # under CATEGORY_RULE, the index of the set
        ("largest", np.float32),  # a value that is not <= this one is missing: NaN, or the NaN bin
        ("column", np.uint32),
        ("children", np.int32, (3,)),  # by LEFT, RIGHT and MISSING: a split, or ~leaf
        ("rule", np.uint16),
        ("zero", np.uint16),  # the value that means zero: 0, or the bin of zero
    ],
    align=True,
)

# This many rows go down a tree together. Their steps are independent, so the processor overlaps them.
_TILE_ROWS = 128
_STEPS_PER_TREE = 8
_NO_SCORES, _NO_LEAVES = np.empty((0, 0)), np.empty((0, 0), np.int32)


class Forest(NamedTuple):
    """All the trees of a model in flat arrays. Splits and leaves are numbered across the model, not within a tree."""

    splits: np.ndarray  # records of the dtype SPLIT
    roots: np.ndarray  # int32, for each tree: its first split, or ~leaf
    score_rows: np.ndarray  # int32, for each tree: the class that it adds to
    first_splits: np.ndarray  # int64 [trees + 1]: where each tree's splits start
    leaf_values: np.ndarray
    set_starts: np.ndarray  # int64 [sets + 1]: where each set of categories starts in `set_words`
    set_words: np.ndarray  # uint32: the sets' bits

    @classmethod
    def from_model(cls, model: Model) -> Self:
        """Flatten the trees of `model`, to predict an unbinned table whose columns are the model's features."""
        leaf_counts = np.array([tree.num_leaves for tree in model.trees], np.int64)
        first_leaves, first_splits = _starts(leaf_counts), _starts(leaf_counts - 1)
        tree_of_split = np.repeat(np.arange(len(model.trees)), leaf_counts - 1)

        def renumber(field: str) -> np.ndarray:
            child = model.join_trees(field, np.int64)
            return np.where(child >= 0, child + first_splits[tree_of_split], child - first_leaves[tree_of_split])

        decision = model.join_trees("decision_type", np.uint8)
        threshold = model.join_trees("threshold", np.float64)
        categorical, missing = decision & CATEGORICAL != 0, decision >> MISSING_SHIFT
        missing_goes_left = np.where(missing == MISSING_NONE, threshold >= 0, decision & DEFAULT_LEFT != 0)
        left, right = renumber("left_child"), renumber("right_child")
        first_sets, set_starts, set_words = _join_category_sets(model)

        splits = np.zeros(len(decision), SPLIT)
        splits["threshold"] = np.where(categorical, threshold + first_sets[tree_of_split], _clear_of_zero(threshold))
        splits["largest"] = np.inf
        splits["column"] = model.join_trees("split_feature", np.uint32)
        splits["children"] = np.column_stack([left, right, np.where(missing_goes_left & ~categorical, left, right)])
        splits["rule"] = np.select([categorical, missing == MISSING_ZERO], [CATEGORY_RULE, ZERO_RULE], THRESHOLD_RULE)
        roots = np.where(leaf_counts > 1, first_splits[:-1], ~first_leaves[:-1]).astype(np.int32)
        score_rows = np.arange(len(roots), dtype=np.int32) % model.trees_per_round
        leaf_values = model.join_trees("leaf_value", np.float64)
        return cls(splits, roots, score_rows, first_splits, leaf_values, set_starts, set_words)

    def columns_of(self, first_tree: int, stop_tree: int) -> np.ndarray:
        """Return a writable view of the table column that each split tests, for the trees [first_tree, stop_tree)."""
        return self.splits["column"][self.first_splits[first_tree] : self.first_splits[stop_tree]]

    def narrowed(self, tree_starts: list[int]) -> tuple[Self, list[np.ndarray]]:
        """Return a copy that reads tables of only the columns in use, and the original column numbers of each table.

        The trees are cut into consecutive runs, which begin at `tree_starts`, and each run reads a table of its own.
        """
        forest = self._replace(splits=self.splits.copy())
        used_by_run = []
        for first, stop in zip(tree_starts, [*tree_starts[1:], len(self.roots)], strict=True):
            columns = forest.columns_of(first, stop)
            used, columns[:] = np.unique(columns, return_inverse=True)
            used_by_run.append(used.astype(np.int64))
        return forest, used_by_run

    def walk(self, table: Any, first_row: int, raw: np.ndarray, threads: int, trees: slice) -> None:
        """Take n rows of `table`, from `first_row`, down `trees`, and put the results in `raw`.

        If `raw` is float64 [classes, n], the trees' outputs are added to it in order. If it is int32 [all trees, n], it
        gets the number, within each tree, of the leaf that each row reaches. `table` is a matrix or a `SparseTable`.
        """
        first_tree, stop_tree, _ = trees.indices(len(self.roots))
        scores, leaves = (_NO_SCORES, raw.T) if raw.dtype == np.int32 else (raw, _NO_LEAVES)
        if isinstance(table, np.ndarray):
            walker = functools.partial(_walk, self, *flat_cells(table, first_row))
        else:
            walker = table.walker(self, first_row)
        walk_rows = functools.partial(walker, first_tree, stop_tree, scores, leaves)
        run_ranges(threads, raw.shape[1], (stop_tree - first_tree) * _STEPS_PER_TREE, walk_rows)


def flat_cells(table: np.ndarray, first_row: int) -> tuple[np.ndarray, int, int]:
    """Return a flat view of `table` from `first_row`, and the strides, in elements, between rows and between columns.

    With a flat, read-only view, numba compiles the caller once for each dtype, whatever the table's layout.
    """
    if not table.flags.forc:
        table = table.copy()
    row_step, column_step = (table.shape[1], 1) if table.flags.c_contiguous else (1, table.shape[0])
    cells = table.ravel("K")[first_row * row_step :]
    cells.flags.writeable = False
    return cells, row_step, column_step


def _clear_of_zero(thresholds: np.ndarray) -> np.ndarray:
    """Move thresholds within `ZERO_BAND` of 0 to that band's ends, so that tiny values go the way that 0 does."""
    inside = (thresholds >= -ZERO_BAND) & (thresholds < ZERO_BAND)
    return np.where(inside, np.where(thresholds >= 0, ZERO_BAND, np.nextafter(-ZERO_BAND, -1)), thresholds)


def _starts(sizes: np.ndarray | list[int]) -> np.ndarray:
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(sizes, dtype=np.int64)])


def _join_category_sets(model: Model) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Join all trees' category bitsets, and return three arrays: each tree's first set, `set_starts`, `set_words`."""
    no_sets = np.empty(0, np.uint32)
    sizes = [no_sets if tree.cat_boundaries is None else np.diff(tree.cat_boundaries) for tree in model.trees]
    words = [tree.cat_threshold.astype(np.uint32) for tree in model.trees if tree.cat_threshold is not None]
    first_sets = _starts([len(tree_sizes) for tree_sizes in sizes])
    return first_sets, _starts(np.concatenate([no_sets, *sizes])), np.concatenate([no_sets, *words])


@inlined
def side_by_value(split: Any, value: float) -> np.uint8:
    """Return the side that a value takes at a split with a threshold: LEFT, RIGHT or MISSING."""
    # NaN is above no threshold, but the NaN bin is above them all.
    side = max(np.uint8(value > split.threshold), np.uint8(MISSING * (not value <= split.largest)))
    if split.rule == ZERO_RULE and abs(value - split.zero) <= ZERO_BAND:
        side = np.uint8(MISSING)
    return side


@inlined
def side_by_category(split: Any, value: float, set_starts: np.ndarray, set_words: np.ndarray) -> np.uint8:
    """Return the side that a value takes at a categorical split: LEFT or RIGHT.

    It is separate from `side_by_value`, since numba counts the references to every array that a function is given.
    """
    first_word, stop_word = set_starts[int(split.threshold)], set_starts[int(split.threshold) + 1]
    if not -1 < value < 32 * (stop_word - first_word):
        return np.uint8(RIGHT)
    code = int(value)
    return np.uint8(RIGHT - (set_words[first_word + (code >> 5)] >> (code & 31) & 1))


@compiled
def _walk(
    forest: Forest,
    cells: np.ndarray,
    row_step: int,
    column_step: int,
    first_tree: int,
    stop_tree: int,
    scores: np.ndarray,
    leaves: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Predict the rows [start, stop) of the flat table `cells`, into `scores` or `leaves`, whichever is not empty."""
    splits, roots, score_rows, first_splits, leaf_values, set_starts, set_words = forest
    # Indices are unsigned, which spares the test for a negative one.
    walking = np.empty(_TILE_ROWS, np.uint32)
    reached = np.empty(_TILE_ROWS, np.int32)
    for first in range(start, stop, _TILE_ROWS):
        rows = min(_TILE_ROWS, stop - first)
        for tree in range(first_tree, stop_tree):
            root = roots[tree]
            for row in range(rows):
                walking[row] = row
                reached[row] = root
            count = rows if root >= 0 else 0
            while count:
                for place in range(count):
                    walker = walking[place]
                    split = splits[np.uint32(reached[walker])]
                    value = np.float64(cells[np.uint64((first + walker) * row_step + split.column * column_step)])
                    if split.rule == CATEGORY_RULE:
                        side = side_by_category(split, value, set_starts, set_words)
                    else:
                        side = side_by_value(split, value)
                    reached[walker] = split.children[side]
                kept = np.uint64(0)
                for place in range(count):
                    walker = walking[place]
                    walking[kept] = walker
                    kept += np.uint64(reached[walker] >= 0)
                count = int(np.int64(kept))
            if len(leaves):
                first_leaf = first_splits[tree] + tree
                for row in range(rows):
                    leaves[first + row, tree] = ~reached[row] - first_leaf
            else:
                tile_scores = scores[score_rows[tree], first : first + rows]
                for row in range(rows):
                    tile_scores[row] += leaf_values[np.uint32(~reached[row])]
