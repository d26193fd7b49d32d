"""Turns a `GrownTree`, and the gradient and hessian sums of its leaves, into the `Tree` that a model saves."""

import numpy as np

from oocgbm.model import Tree
from oocgbm.model.ensemble import category_codes
from oocgbm.model.tree import CATEGORICAL, DEFAULT_LEFT, MISSING_SHIFT, join_sets
from oocgbm.runtime.faults import Mismatch
from oocgbm.trees.fixed_point import TreeScales
from oocgbm.trees.nodes import GrownTree, Node
from oocgbm_kernels.rules import EPSILON, SplitRules, plain_output, smoothed_output
from oocgbm_storage import FeatureTable


def export_tree(
    grown: GrownTree,
    leaf_totals: np.ndarray,
    scales: TreeScales,
    rules: SplitRules,
    features: FeatureTable,
    learning_rate: float,
    renewed: np.ndarray | None = None,
) -> Tree:
    """Convert `grown` into a model's `Tree`, with its leaves' values and with real thresholds in place of bins.

    `leaf_totals` is int64 [leaves, 3]: each leaf's gradient and hessian times `Scale.leaf`, and its number of rows.
    `renewed` has leaf values that the objective refitted, such as quantiles, or NaN to keep a leaf's usual value.
    """
    splits, leaves, root = grown.splits, grown.leaves, grown.nodes[0]
    totals = dict(zip(leaves, leaf_totals.tolist(), strict=False))
    for node in reversed(splits):
        left, right = totals[node.children[0]], totals[node.children[1]]
        totals[node] = [left[0] + right[0], left[1] + right[1], left[2] + right[2]]
    _check_totals(grown, totals, scales)
    gradient_scale, hessian_scale = scales.gradient.leaf, scales.hessian.leaf
    weights = {node: hessian / hessian_scale for node, (_, hessian, _) in totals.items()}

    outputs = {root: plain_output(totals[root][0] / gradient_scale, weights[root] + EPSILON, rules) if splits else 0.0}
    for node in splits:
        split, own_rules = node.split, node.split.rules_for_children(rules)
        for child, rows in ((node.children[0], split.left_rows), (node.children[1], split.rows - split.left_rows)):
            output = plain_output(totals[child][0] / gradient_scale, weights[child] + EPSILON, own_rules)
            if rules.path_smooth:
                output = smoothed_output(output, rows, outputs[node], rules)
            outputs[child] = child.limits.clip(output) if rules.is_monotone else output
    leaf_values = np.array([outputs[leaf] for leaf in leaves])
    if renewed is not None:
        leaf_values = np.where(np.isnan(renewed), leaf_values, renewed)

    numbers = {node: index for index, node in enumerate(splits)} | {leaf: ~index for index, leaf in enumerate(leaves)}
    feature = np.array([node.split.feature for node in splits], np.int32)
    bins = np.array([node.split.threshold for node in splits], np.int64)
    missing_left = np.array([node.split.missing_left for node in splits], np.uint8)
    by_category = features.categorical[feature]
    threshold = by_category.cumsum() - 1.0
    threshold[~by_category] = features.edges[(features.edge_offsets[feature] + bins)[~by_category]]
    sets = [
        category_codes(features, node.split.feature)[np.array(node.split.categories) - 1]
        for node in splits
        if node.split.categories
    ]
    cat_boundaries, cat_threshold = join_sets(sets) if sets else (None, None)
    flags = by_category.view(np.uint8) * CATEGORICAL | missing_left * DEFAULT_LEFT
    return Tree(
        split_feature=feature,
        split_gain=np.array([node.split.gain for node in splits]),
        threshold=threshold,
        decision_type=flags | features.missing[feature] << MISSING_SHIFT,
        left_child=np.array([numbers[node.children[0]] for node in splits], np.int32),
        right_child=np.array([numbers[node.children[1]] for node in splits], np.int32),
        leaf_value=leaf_values * learning_rate,
        leaf_weight=np.array([weights[leaf] for leaf in leaves]),
        leaf_count=np.array([totals[leaf][2] for leaf in leaves], np.int64),
        internal_value=np.array([outputs[node] for node in splits]) * learning_rate,
        internal_weight=np.array([weights[node] for node in splits]),
        internal_count=np.array([totals[node][2] for node in splits], np.int64),
        shrinkage=learning_rate,
        cat_boundaries=cat_boundaries,
        cat_threshold=cat_threshold,
    )


def _check_totals(grown: GrownTree, totals: dict[Node, list[int]], scales: TreeScales) -> None:
    """Raise `Mismatch` if a node's `totals` (sums over its rows) differ from its histogram's by more than rounding."""
    gradient_ratio, hessian_ratio = (int(scale.leaf / scale.histogram) for scale in scales)
    for parent in grown.splits:
        is_sound = totals[parent][2] == parent.split.rows
        for child in parent.children:
            (gradient, hessian, rows), (coarse_gradient, coarse_hessian) = totals[child], child.totals
            is_sound &= abs(gradient - coarse_gradient * gradient_ratio) <= rows * gradient_ratio
            is_sound &= abs(hessian - coarse_hessian * hessian_ratio) <= rows * hessian_ratio
        if not is_sound:
            raise Mismatch("the rows of a node's children do not add up to the node", parent.split.feature)
