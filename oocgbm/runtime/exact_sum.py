"""Sums of floats that do not depend on the order of their terms."""

import math

import numpy as np

from oocgbm_kernels.cpu.threads import compiled

_EXPONENTS = 2048
_LOW_BITS = 26
# A half of a mantissa has at most 27 bits, so an int64 holds the sum of this many.
_MOST_PENDING = 1 << 35
_UNITS_IN_ONE = 1 << 1074


class ExactSum:
    """A sum of floats that is not rounded until it is read. Give each thread its own, and merge them."""

    def __init__(self) -> None:
        self._units = 0  # the sum so far, in multiples of the smallest positive float
        self._not_finite = 0.0
        self._halves = np.zeros((_EXPONENTS, 2), np.int64)  # by exponent: the low and high halves of the mantissas
        self._pending = 0

    def add(self, values: np.ndarray) -> None:
        values = np.ascontiguousarray(values, np.float64).reshape(-1)
        values.flags.writeable = False  # of this view only; one compilation then serves every input
        if self._pending + len(values) > _MOST_PENDING:
            self._fold()
        self._pending += len(values)
        self._not_finite += _add_by_exponent(values, values.view(np.int64), self._halves)

    def merge(self, other: "ExactSum") -> None:
        other._fold()
        self._units += other._units
        self._not_finite += other._not_finite

    def __reduce__(self) -> tuple[type["ExactSum"], tuple[()], dict[str, float]]:
        self._fold()
        return ExactSum, (), {"_units": self._units, "_not_finite": self._not_finite}

    def value(self) -> float:
        """Return the float nearest to the true sum."""
        self._fold()
        if not math.isfinite(self._not_finite):
            return math.nan if math.isnan(self._not_finite) else self._not_finite
        try:
            return self._units / _UNITS_IN_ONE
        except OverflowError:
            return math.inf if self._units > 0 else -math.inf

    def _fold(self) -> None:
        exponents = np.flatnonzero(self._halves[:, 0] | self._halves[:, 1])
        for exponent, (low, high) in zip(exponents.tolist(), self._halves[exponents].tolist(), strict=True):
            self._units += ((high << _LOW_BITS) + low) << max(exponent - 1, 0)
        self._halves[exponents] = 0
        self._pending = 0


@compiled
def _add_by_exponent(values: np.ndarray, bits: np.ndarray, halves: np.ndarray) -> float:
    """Add the low and high bits of each finite value's signed mantissa to `halves[its exponent]`, an int64 pair. `bits`
    is `values` viewed as int64. Return the sum of the infinities and NaNs, which are left out of `halves`."""
    not_finite = 0.0
    for index in range(len(bits)):
        exponent = (bits[index] >> 52) & (_EXPONENTS - 1)
        if exponent == _EXPONENTS - 1:
            not_finite += values[index]
            continue
        sign = bits[index] >> 63
        mantissa = (bits[index] & ((1 << 52) - 1)) | (int(exponent > 0) << 52)
        mantissa = (mantissa ^ sign) - sign
        halves[exponent, 0] += mantissa & ((1 << _LOW_BITS) - 1)
        halves[exponent, 1] += mantissa >> _LOW_BITS
    return not_finite
