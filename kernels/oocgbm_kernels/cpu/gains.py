"""What the searches for thresholds and for categories share. Every floating-point step repeats `gains.cuh`."""

import math
from typing import Any, NamedTuple

import numpy as np

from oocgbm_kernels.cpu.partition import hash_row
from oocgbm_kernels.cpu.threads import compiled, inlined
from oocgbm_kernels.records import LANES
from oocgbm_kernels.rules import EPSILON, SplitRules

Side = tuple[float, float, int]
"""The sum of gradients, the sum of hessians and the row count of a node or of one side of a split, unscaled."""


class NodeSums(NamedTuple):
    """The totals and the value of the node that is being searched, as real numbers instead of scaled integers."""

    gradient: float
    hessian: float
    rows_per_hessian: float
    output: float
    rows: int


@compiled
def node_sums(search: Any, bucket_rows: np.ndarray, rules: SplitRules) -> NodeSums:
    rows = search.parent_rows - bucket_rows[search.bucket] if search.sibling_slot >= 0 else bucket_rows[search.bucket]
    gradient, hessian = search.gradient * search.gradient_unit, search.hessian * search.hessian_unit + 2.0 * EPSILON
    output = plain_output(gradient, hessian, rules) if search.is_root else search.output
    return NodeSums(gradient, hessian, rows / hessian * search.hessian_unit, output, rows)


@compiled
def step_of(lane: Any) -> int:
    """Returns how many cells apart the bins of the feature `lane` lie in a histogram."""
    return LANES if lane.omitted_bin < 0 else 1


@compiled
def _shrink(gradient: float, rules: SplitRules) -> float:
    return math.copysign(max(abs(gradient) - rules.lambda_l1, 0.0), gradient)


@compiled
def gain_at(gradient: float, hessian: float, output: float, rules: SplitRules) -> float:
    """Returns how much a leaf lowers the loss, given its sums of gradients and hessians and its value, `output`."""
    return -(2.0 * _shrink(gradient, rules) * output + (hessian + rules.lambda_l2) * output * output)


@compiled
def plain_output(gradient: float, hessian: float, rules: SplitRules) -> float:
    """Returns the value of a leaf from its sums of gradients and hessians, without smoothing (as for a root)."""
    output = -_shrink(gradient, rules) / (hessian + rules.lambda_l2)
    if rules.max_delta_step > 0.0 and abs(output) > rules.max_delta_step:
        return math.copysign(rules.max_delta_step, output)
    return output


@compiled
def smoothed_output(side: Side, parent_output: float, rules: SplitRules) -> float:
    """Returns the value of a leaf. With `path_smooth`, the fewer its rows, the nearer it is to its parent's value."""
    output = plain_output(side[0], side[1], rules)
    if rules.path_smooth <= 0.0:
        return output
    trust = side[2] / rules.path_smooth
    return output * trust / (trust + 1.0) + parent_output / (trust + 1.0)


@inlined
def clipped(output: float, search: Any) -> float:
    """Returns `output` within the bounds that monotone constraints set in the NODE_SEARCH `search`."""
    raised = search.lower if search.lower > output else output
    return search.upper if search.upper < raised else raised


@inlined
def leaf_gain(side: Side, parent_output: float, rules: SplitRules) -> float:
    """Returns how much a leaf with the sums `side` lowers the loss. Path smoothing pulls it towards `parent_output`."""
    gradient, hessian, _ = side
    if rules.max_delta_step <= 0.0 and rules.path_smooth <= 0.0:
        shrunk = _shrink(gradient, rules)
        return shrunk * shrunk / (hessian + rules.lambda_l2)
    return gain_at(gradient, hessian, smoothed_output(side, parent_output, rules), rules)


@inlined
def split_gain(one: Side, other: Side, direction: int, parent_output: float, search: Any, rules: SplitRules) -> float:
    """Returns the sum of the leaf gains of a split's two sides, or -inf if it breaks a monotone constraint.

    With `direction` 1 the value of `other` must not be below that of `one`, and with -1 not above it.
    """
    if not rules.is_monotone:
        return leaf_gain(one, parent_output, rules) + leaf_gain(other, parent_output, rules)
    one_output = clipped(smoothed_output(one, parent_output, rules), search)
    other_output = clipped(smoothed_output(other, parent_output, rules), search)
    if direction * (one_output - other_output) > 0.0:
        return -math.inf
    return gain_at(one[0], one[1], one_output, rules) + gain_at(other[0], other[1], other_output, rules)


@inlined
def scaled_gain(gain: float, factor: float, rules: SplitRules) -> float:
    """Returns `gain` with its part above `min_gain` multiplied by `factor`."""
    return gain if factor == 1.0 else (gain - rules.min_gain) * factor + rules.min_gain


@compiled
def only_split(search: Any, feature: int, count: int) -> int:
    """Under `extra_trees`, returns the random one of a feature's `count` splits to try. Otherwise -1, to try all."""
    if search.threshold_key == 0:
        return -1
    return int(np.int64(hash_row(search.threshold_key, feature) >> np.uint64(32)) * max(count, 1) >> 32)


@compiled
def may_win(search: Any, feature: int, allowed: np.ndarray, band: int, place: int) -> bool:
    """Returns whether a node may split on `feature`, under interaction constraints and its random draw of features.

    `allowed` holds the constraints' masks, in which the feature is bit `place` of word `band`.
    """
    if search.allowed_mask >= 0 and not allowed[search.allowed_mask, band] >> place & 1:
        return False
    return hash_row(search.feature_key, feature) <= search.feature_limit


@compiled
def estimate_rows(hessian: int, rows_per_hessian: float) -> int:
    """Estimates how many rows a sum of hessians stands for, as LightGBM does. Histograms do not count rows."""
    return int(hessian * rows_per_hessian + 0.5)


@compiled
def raise_gain(feature_gains: np.ndarray, line: int, place: int, gain: float) -> None:
    if len(feature_gains):
        feature_gains[line, place] = max(feature_gains[line, place], np.float32(max(gain, 1e-37)))


@compiled
def beats(one: Any, other: Any) -> bool:
    """Returns whether SPLIT `one` is better than `other`: the higher gain wins, and then the lower feature.

    Of two records that hold no split, the one that carries the node's totals wins.
    """
    if one.gain != other.gain:
        return one.gain > other.gain
    if one.feature != other.feature:
        return bool(np.uint32(one.feature) < np.uint32(other.feature))
    return one.rows > other.rows
