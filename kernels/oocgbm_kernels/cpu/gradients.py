"""The losses' gradients and hessians. Each floating-point step is the same as in `gradients.cu`.

Each `*_gradients` function returns the word sums of what it has written.
"""

import numpy as np

from oocgbm_kernels.cpu.portable_math import log_of_one_plus, portable_exp, signed_root
from oocgbm_kernels.cpu.threads import compiled, inlined
from oocgbm_kernels.cpu.word_sums import words_of_float
from oocgbm_kernels.records import EXPONENTS, Loss

_ROWS_AT_ONCE = 1024

Inputs = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]
"""The rows' scores, labels, weights and `selected` flags. The last two are empty if they are absent."""
Rules = tuple[int, float, np.ndarray, bool]
"""`LossRules` as a plain tuple."""


@inlined
def to_float(value: float) -> np.float32:
    """Rounds to float32, with tiny values as 0. GPUs flush subnormal floats to zero, so the CPU must too."""
    return np.float32(0.0 if abs(value) < 1e-37 else value)


@inlined
def score_of(scores: np.ndarray, k: int, row: int) -> float:
    return scores[k, row] if scores.shape[1] > 1 else scores[k, 0]


@inlined
def _weight(weights: np.ndarray, selected: np.ndarray, row: int) -> float:
    weight = weights[row] if len(weights) else 1.0
    return weight if len(selected) == 0 or selected[row] else 0.0


@inlined
def _weighted(value: float, weight: float) -> np.float32:
    """Returns `value * weight` as float32. Weight 0 always gives 0, since such a row's value may be NaN or infinite."""
    return to_float(value * weight if weight != 0.0 else 0.0)


@inlined
def _store(out: np.ndarray, k: int, row: int, gradient: float, hessian: float, weight: float) -> np.int64:
    """Writes a row's weighted gradient and hessian for class `k` to `out`, and returns their word sum."""
    first, second = _weighted(gradient, weight), _weighted(hessian, weight)
    out[k, row, 0], out[k, row, 1] = first, second
    return words_of_float(first) + words_of_float(second)


@inlined
def _regression_gradient(loss: int, shape: float, score: float, label: float) -> tuple[float, float]:
    error = score - label
    sign = 1.0 if error > 0.0 else -1.0 if error < 0.0 else 0.0
    if loss == Loss.SQUARED:
        return error, 1.0
    if loss == Loss.ABSOLUTE:
        return sign, 1.0
    if loss == Loss.HUBER:
        return error if abs(error) <= shape else sign * shape, 1.0
    if loss == Loss.FAIR:
        damping = shape / (abs(error) + shape)
        return error * damping, damping * damping
    if loss == Loss.QUANTILE:
        return 1.0 - shape if error >= 0.0 else -shape, 1.0
    if loss == Loss.RELATIVE:
        return sign / max(abs(label), 1.0), 1.0
    if loss == Loss.POISSON:
        return portable_exp(score) - label, portable_exp(score + shape)
    if loss == Loss.GAMMA:
        ratio = label * portable_exp(-score)
        return 1.0 - ratio, ratio
    if loss == Loss.TWEEDIE:
        observed, expected = label * portable_exp((1.0 - shape) * score), portable_exp((2.0 - shape) * score)
        return expected - observed, (2.0 - shape) * expected - (1.0 - shape) * observed
    rarer = 1.0 / (1.0 + portable_exp(abs(score)))
    return (1.0 - label) - rarer if score >= 0.0 else rarer - label, rarer * (1.0 - rarer)


@compiled
def regression_gradients(rules: Rules, inputs: Inputs, out: np.ndarray, start: int, stop: int) -> np.ndarray:
    (loss, shape, _, takes_root), (scores, labels, weights, selected) = rules, inputs
    written = np.int64(0)
    for row in range(np.uint64(start), np.uint64(stop)):
        label = signed_root(labels[row]) if takes_root else labels[row]
        gradient, hessian = _regression_gradient(loss, shape, score_of(scores, 0, row), label)
        written += _store(out, 0, row, gradient, hessian, _weight(weights, selected, row))
    return np.array([written])


@inlined
def _intensity_gradient(score: float, label: float, exposure: float) -> tuple[float, float]:
    """Returns the derivatives of the cross entropy of the chance 1 - exp(-exposure * softplus(score)).

    They are arranged so that nothing overflows, and nothing is divided by a chance that has been rounded to 0.
    """
    small = portable_exp(-abs(score))
    rarer = small / (1.0 + small)
    slope, rest = (1.0 - rarer, rarer) if score >= 0.0 else (rarer, 1.0 - rarer)
    rate = max(score, 0.0) + log_of_one_plus(small)
    events = exposure * rate
    miss = portable_exp(-events)
    per_hit = 1.0 + events * (0.5 + events / 12.0) if events < 1e-3 else events / (1.0 - miss)
    pull = slope / rate * per_hit
    hessian = exposure * slope * rest + label * pull * (miss * pull - rest)
    return exposure * slope - label * pull, max(hessian, 0.0)


@compiled
def intensity_gradients(rules: Rules, inputs: Inputs, out: np.ndarray, start: int, stop: int) -> np.ndarray:
    (scores, labels, weights, selected), written = inputs, np.int64(0)
    for row in range(np.uint64(start), np.uint64(stop)):
        exposure = _weight(weights, selected, row)
        gradient, hessian = _intensity_gradient(score_of(scores, 0, row), labels[row], exposure)
        written += _store(out, 0, row, gradient, hessian, 1.0 if exposure != 0.0 else 0.0)
    return np.array([written])


@compiled
def logistic_gradients(rules: Rules, inputs: Inputs, out: np.ndarray, start: int, stop: int) -> np.ndarray:
    (_, sigmoid, class_weights, _), (scores, labels, weights, selected) = rules, inputs
    responses, slopes = np.empty(_ROWS_AT_ONCE), np.empty(_ROWS_AT_ONCE)
    sums = np.empty(len(scores), np.int64)
    for k in range(len(scores)):
        written = np.int64(0)
        for first in range(start, stop, _ROWS_AT_ONCE):
            rows = min(_ROWS_AT_ONCE, stop - first)
            for index in range(rows):
                row = np.uint64(first + index)
                is_positive = labels[row] > 0.0 if len(scores) == 1 else labels[row] == k
                slopes[index], responses[index] = sigmoid if is_positive else -sigmoid, score_of(scores, k, row)
            # The exponential has a loop of its own, so that it is vectorised.
            for index in range(rows):
                responses[index] = -slopes[index] / (1.0 + portable_exp(slopes[index] * responses[index]))
            for index in range(rows):
                row, size = np.uint64(first + index), abs(responses[index])
                weight = _weight(weights, selected, row) * class_weights[k, np.uint64(slopes[index] > 0.0)]
                written += _store(out, k, row, responses[index], size * (sigmoid - size), weight)
        sums[k] = written
    return sums


@compiled
def softmax_gradients(rules: Rules, inputs: Inputs, out: np.ndarray, start: int, stop: int) -> np.ndarray:
    scores, labels, weights, selected = inputs
    classes = len(scores)
    factor = classes / (classes - 1.0)
    powers, sums = np.empty(classes), np.zeros(classes, np.int64)
    for row in range(np.uint64(start), np.uint64(stop)):
        weight = _weight(weights, selected, row)
        top, total = score_of(scores, 0, row), 0.0
        for k in range(1, classes):
            top = max(top, score_of(scores, k, row))
        for k in range(classes):
            powers[k] = portable_exp(score_of(scores, k, row) - top)
            total += powers[k]
        for k in range(classes):
            p = powers[k] / total
            sums[k] += _store(out, k, row, p - 1.0 if labels[row] == k else p, factor * p * (1.0 - p), weight)
    return sums


@compiled
def count_exponents(gradient_bits: np.ndarray, start: int, stop: int) -> np.ndarray:
    counts = np.zeros((len(gradient_bits), 2, EXPONENTS + 1), np.int64)
    for tree in range(len(gradient_bits)):
        largest_gradient = largest_hessian = 0
        for row in range(np.uint64(start), np.uint64(stop)):
            gradient, hessian = gradient_bits[tree, row, 0] & 0x7FFFFFFF, gradient_bits[tree, row, 1] & 0x7FFFFFFF
            counts[tree, 0, gradient >> 23] += 1
            counts[tree, 1, hessian >> 23] += 1
            largest_gradient, largest_hessian = max(largest_gradient, gradient), max(largest_hessian, hessian)
        counts[tree, 0, EXPONENTS], counts[tree, 1, EXPONENTS] = largest_gradient, largest_hessian
    return counts


@compiled
def merge_exponents(part: np.ndarray, counts: np.ndarray) -> None:
    for tree in range(len(counts)):
        for side in range(2):
            for exponent in range(EXPONENTS):
                counts[tree, side, exponent] += part[tree, side, exponent]
            counts[tree, side, EXPONENTS] = max(counts[tree, side, EXPONENTS], part[tree, side, EXPONENTS])
