"""Sums of risks by rank, and Cox's gradients. Each floating-point step is the same as in `risk_sets.cu`."""

import numpy as np

from oocgbm_kernels.cpu.auc import Columns
from oocgbm_kernels.cpu.gradients import to_float
from oocgbm_kernels.cpu.memory import float_from_bits
from oocgbm_kernels.cpu.portable_math import portable_exp
from oocgbm_kernels.cpu.threads import compiled, inlined
from oocgbm_kernels.survival_records import EXPONENT_OF_HALF, LARGEST_SCORE, LARGEST_TERM


@inlined
def outcome_of(label: float, outcomes: int) -> int:
    """A label that has been damaged in memory must not point beyond a table."""
    return int(label) if label >= 0.0 and label < outcomes else 0


@inlined
def _weight(columns: Columns, row: int) -> float:
    _, _, weights, selected, _ = columns
    return 0.0 if len(selected) and not selected[row] else weights[row] if len(weights) else 1.0


@inlined
def _weighted_risk(columns: Columns, row: int, weight: float) -> float:
    scores, divisor = columns[0], columns[4]
    score = scores[row] if divisor == 1.0 else scores[row] / divisor
    score = LARGEST_SCORE if score > LARGEST_SCORE else score if score > -LARGEST_SCORE else -LARGEST_SCORE
    return weight * portable_exp(score)


@inlined
def _term(columns: Columns, row: int, outcome: int, of_events: bool) -> float:
    weight = _weight(columns, row)
    if weight <= 0.0 or outcome < 2 or (of_events and outcome & 1):
        return 0.0
    return min(weight if of_events else _weighted_risk(columns, row, weight), LARGEST_TERM)


@compiled
def raise_exponents(columns: Columns, of_events: bool, exponents: np.ndarray, start: int, stop: int) -> None:
    for row in range(start, stop):
        outcome = outcome_of(columns[1][row], 2 * len(exponents))
        exponent = np.float64(_term(columns, row, outcome, of_events)).view(np.int64) >> 52
        exponents[outcome >> 1] = max(exponents[outcome >> 1], exponent)


@compiled
def add_terms(
    columns: Columns, of_events: bool, exponents: np.ndarray, bits: int, sums: np.ndarray, start: int, stop: int
) -> None:
    for row in range(start, stop):
        outcome = outcome_of(columns[1][row], 2 * len(exponents))
        scale = float_from_bits(np.int64(1023 + bits + EXPONENT_OF_HALF - exponents[outcome >> 1]) << 52)
        sums[outcome >> 1] += np.int64(_term(columns, row, outcome, of_events) * scale + 0.5)


@compiled
def cox_gradients(columns: Columns, hazards: np.ndarray, out: np.ndarray, start: int, stop: int) -> None:
    for row in range(start, stop):
        weight, gradient, hessian = _weight(columns, row), 0.0, 0.0
        if weight > 0.0:
            outcome, risk = outcome_of(columns[1][row], 2 * len(hazards)), _weighted_risk(columns, row, weight)
            expected = risk * hazards[outcome >> 1, 0]
            gradient = expected if outcome & 1 else expected - weight
            hessian = expected - risk * (risk * hazards[outcome >> 1, 1])
        out[0, row, 0], out[0, row, 1] = to_float(gradient), to_float(0.0 if hessian < 0.0 else hessian)
