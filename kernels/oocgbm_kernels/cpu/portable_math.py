"""Exponentials and logarithms that give the same bits everywhere, which those of the maths libraries do not.

They use only +, *, / and the square root, in the same order as `portable_math.cuh`.
"""

import math

import numpy as np

from oocgbm_kernels.cpu.memory import float_from_bits
from oocgbm_kernels.cpu.threads import inlined


@inlined
def portable_exp(x: float) -> float:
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
def portable_log2(x: float) -> float:
    """`x` must be positive and finite. Its exponent is taken from its bits, since `frexp` is not vectorised."""
    is_subnormal = x < 2.0**-1022
    bits = np.float64(x * 2.0**54 if is_subnormal else x).view(np.int64)
    fraction = float_from_bits(bits & (1 << 52) - 1 | 1022 << 52)
    exponent = float(np.int32(bits >> 52)) - (1076.0 if is_subnormal else 1022.0)
    if fraction < 0.7071067811865476:
        fraction, exponent = 2.0 * fraction, exponent - 1.0
    ratio, series = (fraction - 1.0) / (fraction + 1.0), 0.0
    for odd in range(23, 0, -2):
        series = series * (ratio * ratio) + 1.0 / odd
    return exponent + 2.8853900817779268 * ratio * series


@inlined
def whole_exp(x: float) -> float:
    """Returns exp(x) for any x. It is infinite above 700, and 0 below -700."""
    power = portable_exp(x)
    return math.inf if x > 700.0 else 0.0 if x < -700.0 else power if x == x else x


@inlined
def whole_log(x: float) -> float:
    """Returns the natural logarithm of any x that is not negative."""
    logarithm = 0.6931471805599453 * portable_log2(x)
    return -math.inf if x == 0.0 else logarithm if x < math.inf else x


@inlined
def signed_root(x: float) -> float:
    return math.sqrt(x) if x >= 0.0 else -math.sqrt(-x)


@inlined
def log_of_one_plus(x: float) -> float:
    """The factor makes up for the rounding of 1 + x."""
    total = 1.0 + x
    return x if total == 1.0 else whole_log(x) if x > 1e16 else whole_log(total) * (x / (total - 1.0))
