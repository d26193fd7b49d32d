"""Adds floats to the limbs of an exact sum. The twin of `exact_sums.cuh`."""

import numpy as np

from oocgbm_kernels.cpu.threads import compiled
from oocgbm_kernels.metric_records import INFINITIES, LIMB_BITS, NANS, UNIT_BITS

_FRACTION_BITS, _NOT_FINITE, _SMALLEST_POWER = 52, 2047, 1074
_LIMB_MASK = (1 << LIMB_BITS) - 1


@compiled
def add_exactly(values: np.ndarray, limbs: np.ndarray) -> None:
    """Adds float64 `values` to `limbs`, which can take 2 ** 31 of them in all."""
    for bits in values.view(np.int64):
        sign, exponent, fraction = bits >> 63, bits >> _FRACTION_BITS & _NOT_FINITE, bits & (1 << _FRACTION_BITS) - 1
        if exponent == _NOT_FINITE:
            limbs[NANS if fraction else INFINITIES - sign] += 1
            continue
        mantissa, place = (
            fraction | int(exponent > 0) << _FRACTION_BITS,
            max(exponent - 1, 0) + UNIT_BITS - _SMALLEST_POWER,
        )
        limb, shift = np.uint64(place) // np.uint64(LIMB_BITS), place & LIMB_BITS - 1
        above = mantissa >> LIMB_BITS - shift
        for part, digit in enumerate((mantissa << shift & _LIMB_MASK, above & _LIMB_MASK, above >> LIMB_BITS)):
            limbs[limb + np.uint64(part)] += (digit ^ sign) - sign
