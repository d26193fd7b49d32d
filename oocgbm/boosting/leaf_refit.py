"""Fits the leaf values of a finished tree to other rows. That reads only the tree's own features."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from oocgbm.model import Tree
from oocgbm.scan.finished_trees import trees_of_rounds
from oocgbm.scan.routing import Junctions
from oocgbm.scan.training_rows import TrainingRows
from oocgbm.trees.batch import TreeBatch
from oocgbm_kernels.cpu.gains import plain_output, smoothed_output
from oocgbm_kernels.rules import EPSILON, SplitRules
from oocgbm_storage import FeatureTable


def refit_round(rows: TrainingRows, batches: Sequence[TreeBatch], trees: Sequence[Tree], decay: float) -> list[Tree]:
    """Return a round's `trees` with leaf values fitted to the gradients of `rows`, and add them to the scores.

    Each leaf keeps the share `decay` of its value.
    """
    routes = [_routes(tree, rows.features) for tree in trees]
    node_values, refitted = np.zeros((len(trees), max(len(leaves) for _, leaves in routes))), []
    router = rows.router(rows.bins)
    for batch in batches:
        rows.start_trees(batch)
        scales = batch.scale_table("leaf")
        for line, own_scales in zip(batch.trees, scales, strict=True):
            tree, (junctions, node_leaves) = trees[line], routes[line]
            totals = rows.sum_leaves(
                router, junctions, range(line, line + 1), node_leaves[None], own_scales[None], True
            )
            outputs = _outputs(tree, totals[0], own_scales, batch.specs[line].settings.rules)
            values = decay * tree.leaf_value + (1 - decay) * outputs * tree.shrinkage
            node_values[line, : len(node_leaves)] = values[node_leaves]
            refitted.append(dataclasses.replace(tree, leaf_value=values))
    rows.advance(node_values)
    return refitted


def _routes(tree: Tree, features: FeatureTable) -> tuple[Junctions, np.ndarray]:
    """Return the tree's splits on bins, staged by their depth, and the leaf of each node (0 for an inner node)."""
    numbered = dataclasses.replace(tree, leaf_value=np.arange(tree.num_leaves, dtype=np.float64))
    [(junctions, _, node_leaves)] = trees_of_rounds([[numbered]], features)
    for node, _, depth in tree.depth_first():
        if node >= 0:
            junctions.table["stage"][node] = depth
    return junctions, node_leaves.astype(np.int32)


def _outputs(tree: Tree, totals: np.ndarray, scales: np.ndarray, rules: SplitRules) -> np.ndarray:
    """Return the best value of each leaf, given its `totals`: its gradients and hessians times `scales`, and rows."""
    # With the leaves reversed at the end, a negative node indexes its leaf.
    by_node = np.concatenate([np.column_stack([tree.sum_below_splits(part) for part in totals.T]), totals[::-1]])
    gradients, hessians = (by_node[:, :2] / scales.astype(np.float64) + [0, EPSILON]).T
    outputs = np.empty(len(by_node))
    for node, parent, _ in tree.depth_first():
        if parent is None:
            outputs[node] = plain_output(gradients[node], hessians[node], rules)
        else:
            outputs[node] = smoothed_output((gradients[node], hessians[node], by_node[node, 2]), outputs[parent], rules)
    return outputs[::-1][: tree.num_leaves]
