"""Turns a grown tree, and the gradient and hessian sums of its leaves, into the `Tree` that a model saves."""

import math

import numpy as np

from oocgbm.model import Tree
from oocgbm.model.ensemble import category_codes
from oocgbm.model.tree import CATEGORICAL, DEFAULT_LEFT, MISSING_SHIFT, join_sets
from oocgbm.runtime.faults import Mismatch
from oocgbm.trees.fixed_point import TreeScales
from oocgbm.trees.nodes import GrownTrees, is_on_many_categories
from oocgbm_kernels.cpu.gains import clipped, plain_output, smoothed_output
from oocgbm_kernels.cpu.threads import compiled, inlined
from oocgbm_kernels.records import NO_FEATURE
from oocgbm_kernels.rules import EPSILON
from oocgbm_storage import FeatureTable


def export_tree(
    grown: GrownTrees,
    line: int,
    leaf_totals: np.ndarray,
    features: FeatureTable,
    learning_rate: float,
    renewed: np.ndarray | None = None,
    unquantised: tuple[np.ndarray, TreeScales] | None = None,
) -> Tree:
    """Convert tree `line` of `grown` into a model's `Tree`, with its leaves' values and real thresholds for its bins.

    `leaf_totals` is int64 [leaves, 3]: each leaf's gradient and hessian times `Scale.leaf`, and its number of rows.
    `renewed` has leaf values that the objective refitted, such as quantiles, or NaN to keep a leaf's usual value.
    `unquantised` has other totals, with their scales, from which the values are then computed.
    """
    nodes, inner, count = grown.nodes, grown.inner[line], len(grown.inner[line])
    tables, scales = (nodes.links, nodes.searches, nodes.splits, inner), nodes.batch.own_specs[line].scales
    # These two have the inner nodes, and then the leaves.
    totals, outputs = np.empty((2 * count + 1, 3), np.int64), np.zeros(2 * count + 1)
    totals[count:], children = leaf_totals[: count + 1], np.empty((2, count), np.int32)
    finer_bits = (int(math.log2(scale.leaf / scale.histogram)) for scale in scales)
    if (wrong := _sum_inner_nodes(*tables, totals, children, *finer_bits)) != NO_FEATURE:
        raise Mismatch("the rows of a node's children do not add up to the node", wrong)
    if unquantised:
        totals[count:], scales = unquantised[0][: count + 1], unquantised[1]
        _sum_inner_nodes(*tables, totals, children, 0, 0)
    gradient_scale, hessian_scale = (scale.leaf / scale.unit for scale in scales)
    _find_outputs(*tables, totals, nodes.batch.rule_table[line], gradient_scale, hessian_scale, outputs)
    if renewed is not None:
        outputs[count:] = np.where(np.isnan(renewed), outputs[count:], renewed)
    outputs *= learning_rate
    weights, rows = totals[:, 1] / hessian_scale, totals[:, 2].copy()

    feature, bins, missing_left, gains = (
        nodes.splits[name][inner] for name in ("feature", "threshold", "missing_left", "gain")
    )
    by_category = features.categorical[feature]
    threshold = by_category.cumsum() - 1.0
    threshold[~by_category] = features.edges[(features.edge_offsets[feature] + bins)[~by_category]]
    sets = [
        category_codes(features, own)[nodes.categories_of(node) - 1]
        for node, own in zip(inner[by_category].tolist(), feature[by_category].tolist(), strict=True)
    ]
    cat_boundaries, cat_threshold = join_sets(sets) if sets else (None, None)
    flags = by_category.view(np.uint8) * CATEGORICAL | missing_left.astype(np.uint8) * DEFAULT_LEFT
    return Tree(
        split_feature=feature,
        split_gain=gains,
        threshold=threshold,
        decision_type=flags | features.missing[feature] << MISSING_SHIFT,
        left_child=children[0],
        right_child=children[1],
        leaf_value=outputs[count:],
        leaf_weight=weights[count:],
        leaf_count=rows[count:],
        internal_value=outputs[:count],
        internal_weight=weights[:count],
        internal_count=rows[:count],
        shrinkage=learning_rate,
        cat_boundaries=cat_boundaries,
        cat_threshold=cat_threshold,
    )


@inlined
def _index_of(place: int, inner: np.ndarray) -> int:
    """Return where the node with this `LINK.place` is in an array of the inner nodes followed by the leaves."""
    return place if place >= 0 else len(inner) + ~place


@compiled
def _sum_inner_nodes(
    links: np.ndarray,
    searches: np.ndarray,
    splits: np.ndarray,
    inner: np.ndarray,
    totals: np.ndarray,
    children: np.ndarray,
    gradient_bits: int,
    hessian_bits: int,
) -> int:
    """Fill in the `totals` and `children` of the inner nodes.

    `gradient_bits` and `hessian_bits` say how many more bits the totals have than the histograms.

    Returns the feature of a split whose children's totals differ from the histograms' by more than rounding, or else
    NO_FEATURE.
    """
    wrong = NO_FEATURE
    for index in range(len(inner) - 1, -1, -1):
        node, is_sound = inner[index], True
        totals[index, 0] = totals[index, 1] = totals[index, 2] = 0
        for side in range(2):
            child = links[node].left + side
            children[side, index], own = links[child].place, totals[_index_of(links[child].place, inner)]
            for part in range(3):
                totals[index, part] += own[part]
            is_sound &= -own[2] <= (own[0] >> gradient_bits) - searches[child].gradient <= own[2]
            is_sound &= -own[2] <= (own[1] >> hessian_bits) - searches[child].hessian <= own[2]
        if not is_sound or totals[index, 2] != splits[node].rows:
            wrong = splits[node].feature
    return wrong


@compiled
def _find_outputs(
    links: np.ndarray,
    searches: np.ndarray,
    splits: np.ndarray,
    inner: np.ndarray,
    totals: np.ndarray,
    rules: np.ndarray,
    gradient_scale: float,
    hessian_scale: float,
    outputs: np.ndarray,
) -> None:
    """Write each node's value into `outputs`, from its `totals`. `rules` is the tree's line of `rule_table`."""
    if len(inner):
        outputs[0] = plain_output(totals[0, 0] / gradient_scale, totals[0, 1] / hessian_scale + EPSILON, rules[0])
    for index, node in enumerate(inner):
        split = splits[node]
        for side in range(2):
            child, rows = links[node].left + side, split.rows - split.left_rows if side else split.left_rows
            own = _index_of(links[child].place, inner)
            sums = (totals[own, 0] / gradient_scale, totals[own, 1] / hessian_scale + EPSILON, rows)
            output = smoothed_output(sums, outputs[index], rules[is_on_many_categories(split.kind)])
            outputs[own] = clipped(output, searches[child])
