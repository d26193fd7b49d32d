"""The powers of two that turn float32 gradients into integers, whose sums do not depend on their order.

They follow from how many of a round's values have each exponent, and so from the data alone.
"""

from typing import NamedTuple

import numpy as np

# In histograms the largest value gets at least 24 bits. If it is an outlier it gets more, until the median has 16.
_LARGEST_BITS = 24
_MEDIAN_BITS = 16
_SUM_BITS = 62
_LARGEST_FLOAT32_SHIFT = 126
# A float32 with exponent field e is below 2 ** (e - _EXPONENT_BIAS).
_EXPONENT_BIAS = 126


class Scale(NamedTuple):
    """The factors by which one tree's gradients, or its hessians, are multiplied before they are rounded."""

    histogram: float
    """The factor for finding splits, which is small enough for the kernels' 32-bit fast path."""
    leaf: float
    """The factor for leaf values, which is as large as an int64 sum over all rows allows."""
    unit: float = 1.0
    """What a value of 1 stands for. It differs from 1 only if the values are quantised."""


class TreeScales(NamedTuple):
    gradient: Scale
    hessian: Scale


def choose_scales(exponent_counts: np.ndarray) -> list[TreeScales]:
    """Call `choose_scale` for each tree's gradients and hessians. `exponent_counts` is int64 [trees, 2, 256]."""
    return [TreeScales(*map(choose_scale, counts)) for counts in exponent_counts]


def choose_scale(exponent_counts: np.ndarray) -> Scale:
    """Choose the powers of two that make finite float32s integers. `exponent_counts[e]` of them have exponent e."""
    exponents = exponent_counts[1:].nonzero()[0] + 1
    if len(exponents) == 0:
        return Scale(1.0, 1.0)
    counts = exponent_counts[exponents]
    bound = sum(count << exponent for count, exponent in zip(counts.tolist(), exponents.tolist(), strict=True))
    finest = min(_SUM_BITS + _EXPONENT_BIAS - bound.bit_length(), _LARGEST_FLOAT32_SHIFT)
    below = counts.cumsum()
    median = int(exponents[below.searchsorted((below[-1] + 1) // 2)])
    wanted = _EXPONENT_BIAS + max(_LARGEST_BITS - int(exponents[-1]), _MEDIAN_BITS - median)
    return Scale(2.0 ** min(wanted, finest), 2.0**finest)
