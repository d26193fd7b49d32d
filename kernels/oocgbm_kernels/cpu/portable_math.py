"""An exp and a log2 that give the same bits everywhere, which those of the maths libraries do not.

They use only +, * and /, in the same order as `portable_math.cuh`.
"""

import math

import numpy as np

from oocgbm_kernels.cpu.memory import float_from_bits
from oocgbm_kernels.cpu.threads import compiled, inlined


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


@compiled
def portable_log2(x: float) -> float:
    fraction, exponent = math.frexp(x)
    if fraction < 0.7071067811865476:
        fraction, exponent = 2.0 * fraction, exponent - 1
    ratio, series = (fraction - 1.0) / (fraction + 1.0), 0.0
    for odd in range(23, 0, -2):
        series = series * (ratio * ratio) + 1.0 / odd
    return exponent + 2.8853900817779268 * ratio * series
