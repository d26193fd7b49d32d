"""Decides which side of a finished tree's split a value takes. The twin of `forest.cuh`."""

from typing import Any

import numpy as np

from oocgbm_kernels.cpu.threads import inlined
from oocgbm_kernels.forest_records import MISSING, RIGHT, ZERO_BAND, ZERO_RULE


@inlined
def side_by_value(split: Any, value: float) -> np.uint8:
    """Returns the side that a value takes at a split with a threshold: LEFT, RIGHT or MISSING."""
    # NaN is above no threshold, but the NaN bin is above them all.
    side = max(np.uint8(value > split.threshold), np.uint8(MISSING * (not value <= split.largest)))
    if split.rule == ZERO_RULE and abs(value - split.zero) <= ZERO_BAND:
        side = np.uint8(MISSING)
    return side


@inlined
def side_by_category(split: Any, value: float, set_starts: np.ndarray, set_words: np.ndarray) -> np.uint8:
    """Returns the side that a value takes at a categorical split: LEFT or RIGHT.

    It is separate from `side_by_value`, since numba counts the references to every array that a function is given.
    """
    first_word, stop_word = set_starts[int(split.threshold)], set_starts[int(split.threshold) + 1]
    if not -1 < value < 32 * (stop_word - first_word):
        return np.uint8(RIGHT)
    code = int(value)
    return np.uint8(RIGHT - (set_words[first_word + (code >> 5)] >> (code & 31) & 1))
