"""Gradients and hessians of the losses, for rows [start, stop). Every step repeats `gradients.cu`."""

import numpy as np

from oocgbm_kernels.cpu.memory import float_from_bits
from oocgbm_kernels.cpu.threads import compiled, inlined
from oocgbm_kernels.records import EXPONENTS

_BATCH_ROWS = 1024

Inputs = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]
"""Scores, labels, weights and selected rows. The last two may be empty."""


@inlined
def portable_exp(x: float) -> float:
    """The libraries' exp differs between CPU and GPU in the last bit. This one uses only + and *."""
    x = 700.0 if x > 700.0 else x if x > -700.0 else -700.0
    doublings = np.floor(x * 1.4426950408889634 + 0.5)
    rest = (x - doublings * 0.693145751953125) - doublings * 1.4286068203094173e-06
    series = 1.0 / 479001600.0 * rest + 1.0 / 39916800.0
    series = ((series * rest + 1.0 / 3628800.0) * rest + 1.0 / 362880.0) * rest + 1.0 / 40320.0
    series = ((series * rest + 1.0 / 5040.0) * rest + 1.0 / 720.0) * rest + 1.0 / 120.0
    series = ((series * rest + 1.0 / 24.0) * rest + 1.0 / 6.0) * rest + 0.5
    series = (series * rest + 1.0) * rest + 1.0
    return series * float_from_bits((np.int64(np.int32(doublings)) + 1023) << 52)


@inlined
def _to_float(value: float) -> np.float32:
    """GPUs flush subnormal floats to zero and CPUs do not, so both drop them here."""
    return np.float32(0.0 if abs(value) < 1e-37 else value)


@inlined
def _weight(weights: np.ndarray, selected: np.ndarray, row: int) -> float:
    weight = weights[row] if len(weights) else 1.0
    return weight if len(selected) == 0 or selected[row] else 0.0


@compiled
def squared_gradients(sigmoid: float, inputs: Inputs, out: np.ndarray, start: int, stop: int) -> None:
    scores, labels, weights, selected = inputs
    for row in range(np.uint64(start), np.uint64(stop)):
        weight = _weight(weights, selected, row)
        out[0, row, 0] = _to_float((scores[0, row] - labels[row]) * weight)
        out[0, row, 1] = _to_float(weight)


@compiled
def logistic_gradients(sigmoid: float, inputs: Inputs, out: np.ndarray, start: int, stop: int) -> None:
    scores, labels, weights, selected = inputs
    responses = np.empty(_BATCH_ROWS)
    for first in range(start, stop, _BATCH_ROWS):
        last = min(first + _BATCH_ROWS, stop)
        some_scores, some_labels = scores[0, first:last], labels[first:last]
        # In a loop of its own, this vectorises.
        for index in range(last - first):
            slope = sigmoid if some_labels[index] > 0.0 else -sigmoid
            responses[index] = -slope / (1.0 + portable_exp(slope * some_scores[index]))
        for index in range(last - first):
            row = np.uint64(first + index)
            weight, size = _weight(weights, selected, row), abs(responses[index])
            out[0, row, 0] = _to_float(responses[index] * weight)
            out[0, row, 1] = _to_float(size * (sigmoid - size) * weight)


@compiled
def softmax_gradients(sigmoid: float, inputs: Inputs, out: np.ndarray, start: int, stop: int) -> None:
    scores, labels, weights, selected = inputs
    classes = len(scores)
    factor = classes / (classes - 1.0)
    powers = np.empty(classes)
    for row in range(np.uint64(start), np.uint64(stop)):
        weight = _weight(weights, selected, row)
        top, total = scores[0, row], 0.0
        for k in range(1, classes):
            top = max(top, scores[k, row])
        for k in range(classes):
            powers[k] = portable_exp(scores[k, row] - top)
            total += powers[k]
        for k in range(classes):
            p = powers[k] / total
            out[k, row, 0] = _to_float((p - 1.0 if labels[row] == k else p) * weight)
            out[k, row, 1] = _to_float(factor * p * (1.0 - p) * weight)


@compiled
def count_exponents(gradient_bits: np.ndarray, start: int, stop: int) -> np.ndarray:
    counts = np.zeros((len(gradient_bits), 2, EXPONENTS), np.int64)
    for tree in range(len(gradient_bits)):
        for row in range(np.uint64(start), np.uint64(stop)):
            counts[tree, 0, gradient_bits[tree, row, 0] >> 23 & 255] += 1
            counts[tree, 1, gradient_bits[tree, row, 1] >> 23 & 255] += 1
    return counts
