"""Each leaf's totals and the score update, for rows [start, stop). The twin of `leaves.cu`."""

import numpy as np

from oocgbm_kernels.cpu.partition import to_fixed_point
from oocgbm_kernels.cpu.threads import compiled

u64 = np.uint64


@compiled
def sum_leaves(
    nodes: np.ndarray,
    gradients: np.ndarray,
    node_leaves: np.ndarray,
    scales: np.ndarray,
    leaves: int,
    start: int,
    stop: int,
) -> np.ndarray:
    totals = np.zeros((len(nodes), leaves, 3), np.int64)
    for tree in range(len(nodes)):
        for row in range(u64(start), u64(stop)):
            word = nodes[tree, row]
            in_bag = 1 - (word & 1)
            leaf = u64(node_leaves[tree, u64(word >> 1)])
            totals[tree, leaf, 0] += in_bag * to_fixed_point(gradients[tree, row, 0], scales[tree, 0])
            totals[tree, leaf, 1] += in_bag * to_fixed_point(gradients[tree, row, 1], scales[tree, 1])
            totals[tree, leaf, 2] += in_bag
    return totals


@compiled
def add_leaf_values(nodes: np.ndarray, node_values: np.ndarray, scores: np.ndarray, start: int, stop: int) -> None:
    for tree in range(len(nodes)):
        for row in range(u64(start), u64(stop)):
            scores[tree, row] += node_values[tree, u64(nodes[tree, row] >> 1)]
