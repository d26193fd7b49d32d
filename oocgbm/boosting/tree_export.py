"""Turns a grown tree and its leaves' exact totals into a model's tree."""

import numpy as np

from oocgbm.boosting.fixed_point import TreeScales
from oocgbm.boosting.nodes import GrownTree
from oocgbm.model import Tree
from oocgbm.model.tree import DEFAULT_LEFT, MISSING_SHIFT
from oocgbm_kernels.rules import EPSILON, SplitRules, plain_output, smoothed_output
from oocgbm_storage import FeatureTable


def export_tree(
    grown: GrownTree,
    leaf_totals: np.ndarray,
    scales: TreeScales,
    rules: SplitRules,
    features: FeatureTable,
    learning_rate: float,
) -> Tree:
    """`leaf_totals` is int64 [leaves, 3]: gradients and hessians in the leaf scale, and rows."""
    splits, leaves = grown.splits, grown.leaves
    totals = dict(zip(leaves, leaf_totals.tolist(), strict=False))
    for node in reversed(splits):
        totals[node] = [left + right for left, right in zip(*(totals[child] for child in node.children), strict=True)]
    weights = {node: hessian / scales.hessian.leaf for node, (_, hessian, _) in totals.items()}
    outputs = {
        node: plain_output(gradient / scales.gradient.leaf, weights[node] + EPSILON, rules) if splits else 0.0
        for node, (gradient, _, _) in totals.items()
    }
    for node in splits:
        estimates = (node.split.left_rows, node.split.rows - node.split.left_rows)
        for child, rows in zip(node.children, estimates, strict=True):
            outputs[child] = smoothed_output(outputs[child], rows, outputs[node], rules)

    numbers = {node: index for index, node in enumerate(splits)} | {leaf: ~index for index, leaf in enumerate(leaves)}
    feature = np.array([node.split.feature for node in splits], np.int32)
    bins = np.array([node.split.threshold for node in splits], np.int64)
    missing_left = np.array([node.split.missing_left for node in splits], np.uint8)
    return Tree(
        split_feature=feature,
        split_gain=np.array([node.split.gain for node in splits]),
        threshold=features.edges[features.edge_offsets[feature] + bins],
        decision_type=missing_left * DEFAULT_LEFT | features.missing[feature] << MISSING_SHIFT,
        left_child=np.array([numbers[node.children[0]] for node in splits], np.int32),
        right_child=np.array([numbers[node.children[1]] for node in splits], np.int32),
        leaf_value=np.array([outputs[leaf] for leaf in leaves]) * learning_rate,
        leaf_weight=np.array([weights[leaf] for leaf in leaves]),
        leaf_count=np.array([totals[leaf][2] for leaf in leaves], np.int64),
        internal_value=np.array([outputs[node] for node in splits]) * learning_rate,
        internal_weight=np.array([weights[node] for node in splits]),
        internal_count=np.array([totals[node][2] for node in splits], np.int64),
        shrinkage=learning_rate,
    )


def add_bias(tree: Tree, bias: float) -> None:
    """A model has no initial score of its own: its first trees carry it."""
    if bias != 0:
        tree.leaf_value += bias
        tree.internal_value += bias
        tree.shrinkage = 1.0
