"""Computes leaf values as a quantile of each leaf's residuals, for `regression_l1`, `quantile` and `mape`."""

import numpy as np

from oocgbm.objectives.quantiles import find_quantiles
from oocgbm.scan.row_tables import TrainingRows
from oocgbm.trees.nodes import GrownTree
from oocgbm_kernels.records import Buffer, Weighing


def leaf_quantiles(rows: TrainingRows, tree: GrownTree, quantile: float) -> np.ndarray:
    """Return the given quantile of the residuals in each leaf of `tree`, or NaN for a leaf with no weight.

    The rows must have been routed to the tree's leaves, and their scores must not include the tree yet.
    """
    model = rows.model_of_tree[tree.nodes[0].tree]
    device, line = rows.device, rows.trees_of(model)
    node_leaves = device.put(np.array(tree.leaf_of_each_node, np.int32))

    def count(weighing: Weighing, ranges: Buffer, table: Buffer) -> None:
        for span in rows.spans:
            nodes, inputs = rows.state["nodes"].load(span, line)[0], rows.inputs(span, model)
            device.kernels.count_residuals(nodes, node_leaves, inputs, rows.numbers(span), weighing, ranges, table)

    baseline, is_sample = rows.losses[model].baseline, "row numbers" in rows.state
    weights = (baseline.weighing, baseline.has_weights or is_sample)
    return find_quantiles(device, count, len(tree.leaves), quantile, *weights, rows.share.with_other_rows)
