"""Sums of floats that do not depend on the order of their terms."""

import math

import numpy as np

from oocgbm_kernels.cpu.exact_sums import add_exactly
from oocgbm_kernels.metric_records import LIMB_BITS, LIMBS, NANS, UNIT_BITS

# The limbs cannot overflow with this many terms.
_MOST_TERMS_AT_ONCE = 1 << 30


class ExactSum:
    """A sum of floats that is not rounded until it is read. Give each thread its own, and merge them."""

    def __init__(self) -> None:
        self._units = 0
        self._not_finite = 0.0

    def add(self, values: np.ndarray) -> None:
        values = np.ascontiguousarray(values, np.float64).reshape(-1)
        values.flags.writeable = False  # of this view only; one compilation then serves every input
        for first in range(0, len(values), _MOST_TERMS_AT_ONCE):
            add_exactly(values[first : first + _MOST_TERMS_AT_ONCE], limbs := np.zeros(LIMBS, np.int64))
            self.add_limbs(limbs)

    def add_limbs(self, limbs: np.ndarray) -> None:
        """Add an exact sum in the kernels' form; see `metric_records`."""
        for index in limbs.nonzero()[0].tolist():
            if index < NANS:
                self._units += int(limbs[index]) << LIMB_BITS * index
            else:
                self._not_finite += (math.nan, math.inf, -math.inf)[index - NANS]

    def merge(self, other: "ExactSum") -> None:
        self._units += other._units
        self._not_finite += other._not_finite

    def value(self) -> float:
        """Return the float nearest to the true sum."""
        if not math.isfinite(self._not_finite):
            return math.nan if math.isnan(self._not_finite) else self._not_finite
        try:
            return self._units / (1 << UNIT_BITS)
        except OverflowError:
            return math.inf if self._units > 0 else -math.inf
