"""The gradients of rank_xendcg. Every floating-point step repeats `xendcg.cu`, and sums are taken in its order.

The loss is the cross entropy between a query's *shares*, the softmax of its scores, and its rows' *merits*, which are
2 ** label less a random draw, scaled to a total of 1. The gradient has three terms of a series for the Newton step.
"""

import numpy as np

from oocgbm_kernels.cpu.gradients import Inputs, score_of, to_float
from oocgbm_kernels.cpu.memory import float_from_bits
from oocgbm_kernels.cpu.portable_math import portable_exp
from oocgbm_kernels.cpu.threads import compiled
from oocgbm_kernels.records import LANES
from oocgbm_kernels.rules import EPSILON

_MULTIPLIER, _INCREMENT = 214013, 2531011
# A share may be rounded to 1, where LightGBM divides by 0.
_LEAST_REST = 2.0**-53


@compiled
def xendcg_gradients(
    states: np.ndarray, inputs: Inputs, starts: np.ndarray, longest: int, out: np.ndarray, first: int, stop: int
) -> None:
    """Writes the gradients and hessians of queries [first, stop) to `out`. No query has over `longest` rows."""
    scores, labels, weights, selected = inputs
    shares, terms, lanes = np.empty(longest), np.empty(longest), np.empty(LANES)
    for query in range(first, stop):
        start, rows = starts[query], starts[query + 1] - starts[query]
        if rows < 2 or (len(selected) and not selected[start]):
            continue
        top, state = score_of(scores, 0, start), np.int64(states[query])
        for row in range(rows):
            shares[row] = score_of(scores, 0, start + row)
            top = max(top, shares[row])
            state = (_MULTIPLIER * state + _INCREMENT) & 0xFFFFFFFF
            gain = float_from_bits(min(int(labels[start + row]), 1000) + 1023 << 52)
            terms[row] = gain - (state >> 16 & 32767) / 32768.0
        for row in range(rows):
            shares[row] = portable_exp(shares[row] - top)
        powers, unit = _sum_as_a_warp(shares, rows, lanes), 1.0 / max(_sum_as_a_warp(terms, rows, lanes), EPSILON)
        for row in range(rows):
            shares[row] /= powers
            terms[row] = shares[row] - terms[row] * unit
            out[0, start + row, 0] = to_float(terms[row])
        for _ in range(2):
            for row in range(rows):
                terms[row] /= max(1.0 - shares[row], _LEAST_REST)
            total = _sum_as_a_warp(terms, rows, lanes)
            for row in range(rows):
                terms[row] = shares[row] * (total - terms[row])
                out[0, start + row, 0] = to_float(np.float64(out[0, start + row, 0]) + np.float64(to_float(terms[row])))
        for row in range(rows):
            weight = weights[start + row] if len(weights) else 1.0
            out[0, start + row, 0] = to_float(out[0, start + row, 0] * weight)
            out[0, start + row, 1] = to_float(to_float(shares[row] * (1.0 - shares[row])) * weight)


@compiled
def _sum_as_a_warp(values: np.ndarray, count: int, lanes: np.ndarray) -> float:
    """Returns the sum of the first `count` values. Each lane adds up every 32nd, and then the lanes add up in pairs."""
    for lane in range(LANES):
        lanes[lane] = 0.0
    for index in range(count):
        lanes[index % LANES] += values[index]
    distance = LANES // 2
    while distance:
        for lane in range(distance):
            lanes[lane] += lanes[lane + distance]
        distance //= 2
    return lanes[0]
