"""Flattens a model's trees into the tables that the prediction kernels take."""

from typing import Self

import numpy as np

from oocgbm.model.ensemble import Model
from oocgbm.model.tree import CATEGORICAL, DEFAULT_LEFT, MISSING_SHIFT
from oocgbm_kernels.forest_records import CATEGORY_RULE, SPLIT, THRESHOLD_RULE, ZERO_BAND, ZERO_RULE, ForestTables
from oocgbm_storage import MISSING_NONE, MISSING_ZERO


class Forest(ForestTables):
    """A model's trees in flat arrays, which read either raw values or bins."""

    __slots__ = ()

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
        leaf_values = model.join_trees("leaf_value", np.float64)
        return cls(splits, roots, first_splits, leaf_values, set_starts, set_words)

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
