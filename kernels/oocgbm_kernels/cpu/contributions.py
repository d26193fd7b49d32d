"""Path-dependent TreeSHAP, in the form of an integral. The twin of `contributions.cu`.

On the way to a leaf, let z_j be the share of the training rows that pass the splits on feature j, and o_j be 1 if the
row at hand passes them and 0 if not. With f_j(t) = z_j (1 - t) + o_j t, the leaf gives feature i

    value * (o_i - z_i) * integral from 0 to 1 of the product of f_j(t) over the other features j.

That product is a polynomial, so Gauss-Legendre quadrature with a point for every two features is exact. At each point
one pass down the tree makes every leaf's whole product, and one pass up sums them below each branch. A branch is
credited with the change that it makes to (o_i - z_i) / f_i(t), which adds up along a path to the term that is needed.
All rows take the same steps, so the processor handles several at once.
"""

import numpy as np

from oocgbm_kernels.cpu.sides import side_by_category, side_by_value
from oocgbm_kernels.cpu.threads import compiled, inlined
from oocgbm_kernels.forest_records import CATEGORY_RULE, LEFT, ForestTables, ShapTables

# What a row does at a branch: it failed an earlier split on the feature, it fails here first, or it passes.
_FAILED, _FAILS, _PASSES = 0, 1, 2


@inlined
def _choose(state: int, failed: float, fails: float, passes: float) -> float:
    return passes if state == _PASSES else fails if state == _FAILS else failed


@compiled
def explain(
    forest: ForestTables,
    shap: ShapTables,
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
    """Adds to `lines` the SHAP values of rows [start, stop) of the flat table `cells`, using two scratch arrays."""
    steps, first_points, point_counts, rules = shap
    splits, _, first_splits, _, set_starts, set_words = forest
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
