"""What the searches for thresholds and for categories share. Every floating-point step repeats `gains.cuh`."""

import math
from typing import Any, NamedTuple

import numpy as np

from oocgbm_kernels.cpu.threads import compiled
from oocgbm_kernels.rules import EPSILON, SplitRules, plain_output, smoothed_output

_plain_output, _smoothed_output = compiled(plain_output), compiled(smoothed_output)


class NodeSums(NamedTuple):
    """What a search needs to know of its node, in real units."""

    gradient: float
    hessian: float
    rows_per_hessian: float
    output: float
    rows: int


@compiled
def node_sums(query: Any, bucket_rows: np.ndarray, rules: SplitRules) -> NodeSums:
    rows = query.parent_rows - bucket_rows[query.bucket] if query.sibling_slot >= 0 else bucket_rows[query.bucket]
    gradient, hessian = query.gradient * query.gradient_unit, query.hessian * query.hessian_unit + 2.0 * EPSILON
    output = _plain_output(gradient, hessian, rules) if query.is_root else query.output
    return NodeSums(gradient, hessian, rows / hessian * query.hessian_unit, output, rows)


@compiled
def _shrink(gradient: float, rules: SplitRules) -> float:
    return math.copysign(max(abs(gradient) - rules.lambda_l1, 0.0), gradient)


@compiled
def gain_at(gradient: float, hessian: float, output: float, rules: SplitRules) -> float:
    """How much a leaf with these sums and this value lowers the loss."""
    return -(2.0 * _shrink(gradient, rules) * output + (hessian + rules.lambda_l2) * output * output)


@compiled
def leaf_gain(gradient: float, hessian: float, rows: int, parent_output: float, rules: SplitRules) -> float:
    """The same at the value that the rules give it."""
    if rules.max_delta_step <= 0.0 and rules.path_smooth <= 0.0:
        shrunk = _shrink(gradient, rules)
        return shrunk * shrunk / (hessian + rules.lambda_l2)
    output = _smoothed_output(_plain_output(gradient, hessian, rules), rows, parent_output, rules)
    return gain_at(gradient, hessian, output, rules)


@compiled
def estimate_rows(hessian: int, rows_per_hessian: float) -> int:
    return int(hessian * rows_per_hessian + 0.5)


@compiled
def raise_gain(feature_gains: np.ndarray, line: int, place: int, gain: float) -> None:
    if len(feature_gains):
        feature_gains[line, place] = max(feature_gains[line, place], np.float32(max(gain, 1e-37)))


@compiled
def beats(one: Any, other: Any) -> bool:
    """The higher gain wins, then the lower feature. Among non-splits, one that carries the node's totals wins."""
    if one.gain != other.gain:
        return one.gain > other.gain
    if one.feature != other.feature:
        return bool(np.uint32(one.feature) < np.uint32(other.feature))
    return one.rows > other.rows
