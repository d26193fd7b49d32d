"""Computes leaf values as a quantile of each leaf's residuals, for `regression_l1`, `quantile` and `mape`."""

import numpy as np

from oocgbm.objectives.quantiles import find_quantiles
from oocgbm.scan.training_rows import TrainingRows
from oocgbm.trees.nodes import GrownTrees
from oocgbm_kernels.records import Buffer, Weighing


def leaf_quantiles(rows: TrainingRows, grown: GrownTrees, tree: int, quantile: float) -> np.ndarray:
    """Return the given quantile of the residuals in each leaf of one of the `grown` trees, or NaN without weight.

    The rows must have been routed to the tree's leaves, and their scores must not include the tree yet.
    """
    model = rows.model_of_tree[grown.nodes.batch.trees[tree]]
    device, line = rows.device, rows.trees_of(model)
    node_leaves = device.put(grown.node_leaves[tree])

    def count(weighing: Weighing, ranges: Buffer, table: Buffer) -> None:
        for span in rows.spans:
            nodes, inputs = rows.state["nodes"].load(span, line)[0], rows.inputs(span, model)
            device.kernels.count_residuals(nodes, node_leaves, inputs, rows.numbers(span), weighing, ranges, table)

    baseline, is_sample = rows.losses[model].baseline, "row numbers" in rows.state
    weights = (baseline.weighing, baseline.has_weights or is_sample)
    return find_quantiles(device, count, len(grown.leaves[tree]), quantile, *weights, rows.share.with_other_rows)
