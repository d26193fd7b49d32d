"""Finishes a tree by summing each leaf's rows and updating the scores. The twin of `leaves.cu`."""

import numpy as np

from oocgbm_kernels.cpu.partition import to_fixed_point
from oocgbm_kernels.cpu.threads import compiled
from oocgbm_kernels.cpu.word_sums import words_of_double, words_of_float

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
    """Returns each leaf's (gradient, hessian, rows) by tree, and at [tree, leaves, 0] the word sum of `gradients`."""
    totals = np.zeros((len(nodes), leaves + 1, 3), np.int64)
    for tree in range(len(nodes)):
        spent = np.int64(0)
        for row in range(u64(start), u64(stop)):
            word, gradient, hessian = nodes[tree, row], gradients[tree, row, 0], gradients[tree, row, 1]
            in_bag = 1 - (word & 1)
            leaf = u64(node_leaves[tree, u64(word >> 1)])
            totals[tree, leaf, 0] += in_bag * to_fixed_point(gradient, scales[tree, 0])
            totals[tree, leaf, 1] += in_bag * to_fixed_point(hessian, scales[tree, 1])
            totals[tree, leaf, 2] += in_bag
            spent += words_of_float(gradient) + words_of_float(hessian)
        totals[tree, leaves, 0] = spent
    return totals


@compiled
def add_leaf_values(
    nodes: np.ndarray, node_values: np.ndarray, scores: np.ndarray, start: int, stop: int
) -> np.ndarray:
    """Adds `node_values` to `scores`. Returns each tree's word sum of `nodes`, then its change in that of `scores`."""
    sums = np.empty((2, len(nodes)), np.int64)
    for tree in range(len(nodes)):
        spent = change = np.int64(0)
        for row in range(u64(start), u64(stop)):
            word, before = nodes[tree, row], scores[tree, row]
            scores[tree, row] = after = before + node_values[tree, u64(word >> 1)]
            spent += word
            change += words_of_double(after) - words_of_double(before)
        sums[0, tree], sums[1, tree] = spent, change
    return sums
