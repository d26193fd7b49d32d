"""Path-dependent TreeSHAP, in the form of an integral.

On the way to a leaf, let z_j be the share of the training rows that pass the splits on feature j, and o_j be 1 if the
row at hand passes them and 0 if not. With f_j(t) = z_j (1 - t) + o_j t, the leaf gives feature i

    value * (o_i - z_i) * integral from 0 to 1 of the product of f_j(t) over the other features j.

That product is a polynomial, so Gauss-Legendre quadrature with a point for every two features is exact. At each point
one pass down the tree makes every leaf's whole product, and one pass up sums them below each branch. A branch is
credited with the change that it makes to (o_i - z_i) / f_i(t), which adds up along a path to the term that is needed.
All rows take the same steps, so the processor handles several at once.
"""

import functools
from typing import NamedTuple, Self

import numpy as np

from oocgbm.errors import InputError
from oocgbm.model.ensemble import Model
from oocgbm.model.forest import CATEGORY_RULE, LEFT, Forest, flat_cells, side_by_category, side_by_value
from oocgbm_kernels.cpu.threads import compiled, inlined, run_ranges

# A tree's splits, parents first. The branches of its split k are 2k and 2k + 1, and -1 is the one into its root.
_STEP = np.dtype(
    [
        ("split", np.int64),  # its number in the forest
        ("line", np.int64),  # the line of the result for its class and feature
        ("above", np.int64),  # the branch that leads here
        ("earlier", np.int64),  # the nearest branch above that is on the same feature, or else -1
        ("passed", np.float64),  # the feature's z above this split
        ("share", np.float64, (2,)),  # each branch's share of the split's training rows
        ("value", np.float64, (2,)),  # for each branch, the value of its leaf, or 1 if it has none
    ]
)

# What a row does at a branch: it failed an earlier split on the feature, it fails here first, or it passes.
_FAILED, _FAILS, _PASSES = 0, 1, 2
_TILE_ROWS = 128
_MOST_TILE_CELLS = 1 << 17
_STEPS_PER_SPLIT = 8


class Explainer(NamedTuple):
    """Computes SHAP values. For each class, a row gets one for each feature that is used, and the expected score."""

    columns: np.ndarray  # for each line, its column among LightGBM's classes * (features + 1); ascending
    expected: np.ndarray  # for each line: the expected score, or 0 for a feature
    steps: np.ndarray  # records of the dtype _STEP
    first_points: np.ndarray  # for each tree: where its quadrature rule starts in `rules`
    point_counts: np.ndarray  # for each tree: how many points its rule has
    rules: np.ndarray  # [points, 2]: t and its weight

    @classmethod
    def from_model(cls, model: Model, forest: Forest) -> Self:
        """Return the explainer for `model` and its `forest`. A copy of `forest` for bins or fewer columns works too."""
        width = len(model.feature_names) + 1
        classes = np.repeat(forest.score_rows.astype(np.int64), np.diff(forest.first_splits))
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
        steps = np.zeros(len(children), _STEP)
        steps["split"], steps["line"] = np.arange(len(steps)), columns.searchsorted(of_splits)
        steps["share"] = np.divide(counts[children], rows, out=np.full(children.shape, 0.5), where=rows > 0)
        steps["value"] = values[children]
        ordered, point_counts = np.empty_like(steps), np.zeros(len(forest.roots), np.int64)
        _order_steps(steps, children, forest.first_splits, ordered, point_counts)

        sizes, rule_of_tree = np.unique(point_counts, return_inverse=True)
        rules = np.concatenate([np.empty((0, 2)), *(_rule(size) for size in sizes.tolist() if size)])
        return cls(columns, expected, ordered, (np.cumsum(sizes) - sizes)[rule_of_tree], point_counts, rules)

    def add(
        self, forest: Forest, table: np.ndarray, first_row: int, lines: np.ndarray, threads: int, trees: slice
    ) -> None:
        """Add the SHAP values of `trees` to the array `lines`, whose column i is for row `first_row + i` of `table`."""
        first_tree, stop_tree, _ = trees.indices(len(forest.roots))
        first_splits = forest.first_splits[first_tree : stop_tree + 1]
        cells = flat_cells(table, first_row)
        branches = 2 * int(np.diff(first_splits).max(initial=0)) + 1
        tile_rows = min(max(_MOST_TILE_CELLS // branches, 1), _TILE_ROWS)

        def explain(start: int, stop: int) -> None:
            shape = (branches, min(tile_rows, stop - start) or 1)
            states, products = np.empty(shape, np.uint8), np.empty(shape)
            _explain(self, forest, *cells, first_tree, stop_tree, start, stop, states, products, lines)

        run_ranges(threads, lines.shape[1], int(first_splits[-1] - first_splits[0]) * _STEPS_PER_SPLIT, explain)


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
    """Copy each tree's split records (`_STEP`) from `by_split` to `ordered`, breadth first, linked to their ancestors.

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


@inlined
def _choose(state: int, failed: float, fails: float, passes: float) -> float:
    return passes if state == _PASSES else fails if state == _FAILS else failed


@compiled
def _explain(
    explainer: Explainer,
    forest: Forest,
    cells: np.ndarray,
    row_step: int,
    column_step: int,
    first_tree: int,
    stop_tree: int,
    start: int,
    stop: int,
    states: np.ndarray,
    products: np.ndarray,
    lines: np.ndarray,
) -> None:
    """Add to `lines` the SHAP values of rows [start, stop) of the flat table `cells`, using two scratch arrays."""
    _, _, steps, first_points, point_counts, rules = explainer
    splits, _, _, first_splits, _, set_starts, set_words = forest
    for first in range(start, stop, states.shape[1]):
        rows = min(states.shape[1], stop - first)
        for row in range(rows):
            states[-1, row] = _PASSES
        for tree in range(first_tree, stop_tree):
            first_step, count = first_splits[tree], first_splits[tree + 1] - first_splits[tree]
            for k in range(count):
                step = steps[first_step + k]
                split, earlier = splits[step.split], step.earlier
                for row in range(rows):
                    value = np.float64(cells[np.uint64((first + row) * row_step + split.column * column_step)])
                    if split.rule == CATEGORY_RULE:
                        side = side_by_category(split, value, set_starts, set_words)
                    else:
                        side = side_by_value(split, value)
                    goes_left = split.children[side] == split.children[LEFT]
                    has_passed = states[earlier, row] == _PASSES
                    states[2 * k, row] = has_passed * (_FAILS + goes_left)
                    states[2 * k + 1, row] = has_passed * (_PASSES - goes_left)

            for point in range(first_points[tree], first_points[tree] + point_counts[tree]):
                t, weight = rules[point, 0], rules[point, 1]
                for row in range(rows):
                    products[-1, row] = weight
                for branch in range(2 * count):
                    step = steps[first_step + branch // 2]
                    above, share, value = step.above, step.share[branch % 2], step.value[branch % 2]
                    scale, others = value / (step.passed * (1 - t) + t), step.passed * share * (1 - t)
                    failed, fails, passes = share * value, others * scale, (others + t) * scale
                    for row in range(rows):
                        factor = _choose(states[branch, row], failed, fails, passes)
                        products[branch, row] = products[above, row] * factor
                for k in range(count - 1, -1, -1):
                    step = steps[first_step + k]
                    above, line = step.above, step.line
                    z, z_left, z_right = step.passed, step.passed * step.share[0], step.passed * step.share[1]
                    before = (1 - z) / (z * (1 - t) + t)
                    fails = -1 / (1 - t) - before
                    left_passes = (1 - z_left) / (z_left * (1 - t) + t) - before
                    right_passes = (1 - z_right) / (z_right * (1 - t) + t) - before
                    for row in range(rows):
                        left, right = products[2 * k, row], products[2 * k + 1, row]
                        credit = left * _choose(states[2 * k, row], 0.0, fails, left_passes)
                        credit += right * _choose(states[2 * k + 1, row], 0.0, fails, right_passes)
                        lines[line, np.uint64(first + row)] += credit
                    for row in range(rows):
                        products[above, row] = products[2 * k, row] + products[2 * k + 1, row]
