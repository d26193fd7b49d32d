"""Counts values by interval to find quantiles, and samples the rows of a round. The twin of `selection.cu`."""

from typing import Any

import numpy as np

from oocgbm_kernels.cpu.gradients import score_of, to_float
from oocgbm_kernels.cpu.partition import hash_row
from oocgbm_kernels.cpu.portable_math import signed_root
from oocgbm_kernels.cpu.threads import compiled, inlined
from oocgbm_kernels.records import LAST_ORDERED_ROW, Thinning, Weighing

u64 = np.uint64


@inlined
def _key_of(value: float) -> np.int64:
    """Returns an integer that sorts as the value does. Adding 0 turns -0 into 0."""
    bits = np.float64(value + 0.0).view(np.int64)
    return bits ^ (bits >> 63 & 0x7FFFFFFFFFFFFFFF)


@inlined
def _bucket_for(key: int, limits: Any, table: np.ndarray, group: int) -> Any:
    """Finds `key`'s entry in `table[group]`, which divides the range `limits`. Updates its extremes, and returns it."""
    bucket = table[group, (u64(key) - u64(limits.low)) >> u64(limits.shift)]
    bucket.lowest, bucket.highest = min(bucket.lowest, key), max(bucket.highest, key)
    return bucket


@compiled
def count_residuals(
    nodes: np.ndarray,
    node_leaves: np.ndarray,
    inputs: tuple[np.ndarray, np.ndarray, np.ndarray],
    first_row: int,
    row_numbers: np.ndarray,
    weighing: Weighing,
    ranges: np.ndarray,
    table: np.ndarray,
    start: int,
    stop: int,
) -> None:
    (scores, labels, weights), (is_relative, scale, takes_root) = inputs, weighing
    for row in range(u64(start), u64(stop)):
        leaf, label = u64(node_leaves[u64(nodes[row] >> 1)]), signed_root(labels[row]) if takes_root else labels[row]
        key, limits = _key_of(label - score_of(scores, 0, row)), ranges[leaf]
        if (nodes[row] & 1 == 0) & (key >= limits.low) & (key <= limits.high):
            bucket, row_weight = _bucket_for(key, limits, table, leaf), weights[row] if len(weights) else 1.0
            weight = to_float(row_weight / max(abs(label), 1.0) if is_relative else row_weight)
            bucket.weight += np.int64(np.rint(np.float64(weight) * scale))
            number = min(row_numbers[row] if len(row_numbers) else first_row + np.int64(row), LAST_ORDERED_ROW)
            order = (number - (LAST_ORDERED_ROW + 1) // 2) * (1 << 31) + np.float32(weight).view(np.int32)
            bucket.first = min(bucket.first, order)


@inlined
def _gradient_size(gradients: np.ndarray, row: int) -> float:
    """Returns a row's |gradient * hessian|, summed over its classes. GOSS keeps the rows where this is largest."""
    size = 0.0
    for k in range(len(gradients)):
        size += abs(np.float64(gradients[k, row, 0]) * np.float64(gradients[k, row, 1]))
    return size


@compiled
def count_sizes(
    gradients: np.ndarray, selected: np.ndarray, ranges: np.ndarray, table: np.ndarray, start: int, stop: int
) -> None:
    limits = ranges[0]
    for row in range(u64(start), u64(stop)):
        key = _key_of(_gradient_size(gradients, row))
        if (key >= limits.low) & (key <= limits.high) and (len(selected) == 0 or selected[row]):
            _bucket_for(key, limits, table, 0).weight += 1


@compiled
def thin_rows(
    gradients: np.ndarray,
    labels: np.ndarray,
    first_row: int,
    row_numbers: np.ndarray,
    key: u64,
    rule: Thinning,
    start: int,
    stop: int,
) -> None:
    for row in range(u64(start), u64(stop)):
        if _gradient_size(gradients, row) >= rule.kept_size:
            continue
        draw = hash_row(key, row_numbers[row] if len(row_numbers) else first_row + np.int64(row)) >> u64(32)
        is_drawn = np.int64(draw) < (rule.positive_threshold if labels[row] > 0.0 else rule.negative_threshold)
        for k in range(len(gradients)):
            gradients[k, row, 0] = to_float(gradients[k, row, 0] * rule.boost) if is_drawn else 0.0
            gradients[k, row, 1] = to_float(gradients[k, row, 1] * rule.boost) if is_drawn else -0.0


@compiled
def thin_queries(
    gradients: np.ndarray, first_row: int, starts: np.ndarray, start: int, stop: int, key: u64, threshold: u64
) -> None:
    for query, first in enumerate(starts):
        if hash_row(key, first) >> u64(32) < threshold:
            continue
        end = starts[query + 1] if query + 1 < len(starts) else stop
        for k in range(len(gradients)):
            for row in range(max(first, start) - first_row, end - first_row):
                gradients[k, row, 0], gradients[k, row, 1] = 0.0, -0.0
