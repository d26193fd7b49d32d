"""Steers the scan of a level from the best splits of the level above. It is the twin of `opening.cu`."""

import numpy as np

from oocgbm_kernels.cpu.bisection import place_of
from oocgbm_kernels.cpu.threads import compiled
from oocgbm_kernels.records import BY_THRESHOLD, NO_FEATURE


@compiled
def open_level(
    searches: np.ndarray,
    splits: np.ndarray,
    buckets: np.ndarray,
    node_buckets: np.ndarray,
    routes: np.ndarray,
    features: np.ndarray,
    feature_routes: np.ndarray,
    depth: int,
    first_mask: int,
) -> None:
    trees, each = len(routes), 1 << depth - 1
    parents = trees * each
    for index in range(parents):
        line, number = index // each, each - 1 + index % each
        left_child, parent, slot = 2 * number + 1, parents - trees + index, parents + index
        split = splits[parent]
        is_split = split.feature != NO_FEATURE and split.kind == BY_THRESHOLD
        smaller = int(2 * split.left_rows > split.rows)

        buckets[slot] = buckets[line]
        buckets[slot].slot, node_buckets[line, number] = slot, -1
        if is_split:
            node_buckets[line, left_child + smaller] = index
            routes[line, number] = feature_routes[place_of(split.feature, features)]
            route = routes[line, number]
            route.left_child, route.threshold = left_child, split.threshold
            if (route.flipped_bin <= split.threshold) == (split.missing_left != 0):
                route.flipped_bin = -1
        for side in range(2):
            place = 2 * parents - trees + 2 * index + side
            searches[place] = searches[parent]
            child = searches[place]
            child.parent_mask, child.mask = child.mask, first_mask + 2 * index + side
            child.is_root, child.bucket, child.sibling_slot = 0, index, -1
            if is_split:
                child.gradient = split.gradient - split.left_gradient if side else split.left_gradient
                child.hessian = split.hessian - split.left_hessian if side else split.left_hessian
                if side == smaller:
                    child.slot = slot
                else:
                    child.sibling_slot, child.parent_rows = slot, split.rows
