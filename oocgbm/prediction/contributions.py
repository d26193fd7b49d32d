"""Prepares the tables from which the kernels compute SHAP values. `oocgbm_kernels.cpu.contributions` has the method."""

import functools
from typing import NamedTuple, Self

import numpy as np

from oocgbm.errors import InputError
from oocgbm.model.ensemble import Model
from oocgbm.model.forest import Forest
from oocgbm_kernels.cpu.threads import compiled
from oocgbm_kernels.forest_records import SHAP_STEP, ShapTables


class Explainer(NamedTuple):
    """The SHAP values of a row. For each class it has one for each feature that is used, and the expected score."""

    columns: np.ndarray  # for each line, its column among LightGBM's classes * (features + 1); ascending
    expected: np.ndarray  # for each line: the expected score, or 0 for a feature
    tables: ShapTables

    @classmethod
    def from_model(cls, model: Model, forest: Forest) -> Self:
        """Return the explainer for `model` and its `forest`. A copy of `forest` for bins or fewer columns works too."""
        width = len(model.feature_names) + 1
        classes = np.repeat(np.arange(len(forest.roots)) % model.trees_per_round, np.diff(forest.first_splits))
        of_splits = classes * width + forest.splits["column"]
        of_expected = np.arange(1, model.trees_per_round + 1) * width - 1
        columns = np.union1d(of_splits, of_expected)
        expected = np.zeros(len(columns))
        expected[columns.searchsorted(of_expected)] = _expected_scores(model)

        # With the leaves reversed at the end, a negative child indexes its leaf.
        counts = np.append(model.join_trees("internal_count", float), model.join_trees("leaf_count", float)[::-1])
        values = np.append(np.ones(len(of_splits)), forest.leaf_values[::-1])
        children = forest.splits["children"][:, :2].astype(np.int64)
        rows = counts[: len(children), None]
        steps = np.zeros(len(children), SHAP_STEP)
        steps["split"], steps["line"] = np.arange(len(steps)), columns.searchsorted(of_splits)
        steps["share"] = np.divide(counts[children], rows, out=np.full(children.shape, 0.5), where=rows > 0)
        steps["value"] = values[children]
        ordered, point_counts = np.empty_like(steps), np.zeros(len(forest.roots), np.int64)
        _order_steps(steps, children, forest.first_splits, ordered, point_counts)

        sizes, rule_of_tree = np.unique(point_counts, return_inverse=True)
        rules = np.concatenate([np.empty((0, 2)), *(_rule(size) for size in sizes.tolist() if size)])
        first_points = (np.cumsum(sizes) - sizes)[rule_of_tree]
        return cls(columns, expected, ShapTables(ordered, first_points, point_counts, rules))


def _expected_scores(model: Model) -> np.ndarray:
    expected = np.zeros(model.trees_per_round)
    for index, tree in enumerate(model.trees):
        shares = np.ones(1)
        if tree.num_leaves > 1:
            counts = np.append(tree.internal_count, tree.leaf_count)
            if counts[0] <= 0 or counts.min() < 0 or not tree.leaf_count.any():
                raise InputError(f"contributions need row counts, and those of tree {index} are absent or negative")
            shares = tree.leaf_count / counts[0]
        expected[index % model.trees_per_round] += (shares * tree.leaf_value).sum()
    return expected


@functools.cache
def _rule(points: int) -> np.ndarray:
    places, weights = np.polynomial.legendre.leggauss(points)
    return np.column_stack([(places + 1) / 2, weights / 2])


@compiled
def _order_steps(
    by_split: np.ndarray, children: np.ndarray, first_splits: np.ndarray, ordered: np.ndarray, point_counts: np.ndarray
) -> None:
    """Copy each tree's SHAP_STEP records from `by_split` to `ordered`, breadth first, linked to their ancestors.

    `point_counts` receives the number of Gauss-Legendre points that each tree's SHAP integral needs.
    """
    features_on_path = np.empty(len(by_split), np.int64)
    for tree in range(len(point_counts)):
        first, stop = first_splits[tree], first_splits[tree + 1]
        if first == stop:
            continue
        ordered[first] = by_split[first]
        ordered[first].above = -1
        filled = first + 1
        for place in range(first, stop):
            step = ordered[place]
            earlier = step.above
            while earlier >= 0 and ordered[first + earlier // 2].line != step.line:
                earlier = ordered[first + earlier // 2].above
            step.earlier, step.passed = earlier, 1.0
            features_on_path[place] = features_on_path[first + step.above // 2] if step.above >= 0 else 0
            if earlier >= 0:
                step.passed = ordered[first + earlier // 2].passed * ordered[first + earlier // 2].share[earlier % 2]
            else:
                features_on_path[place] += 1
            point_counts[tree] = max(point_counts[tree], (features_on_path[place] + 1) // 2)
            for side in range(2):
                if children[step.split, side] >= 0:
                    ordered[filled] = by_split[children[step.split, side]]
                    ordered[filled].above = 2 * (place - first) + side
                    filled += 1
