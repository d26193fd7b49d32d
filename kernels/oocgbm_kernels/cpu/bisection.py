"""A binary search for compiled code. NumPy's `searchsorted` takes seconds to compile."""

import numpy as np

from oocgbm_kernels.cpu.threads import compiled


@compiled
def place_of(value: int, ascending: np.ndarray) -> int:
    """Returns the index of a `value` that is among the `ascending` ones."""
    low, high = 0, len(ascending) - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if ascending[middle] < value else (low, middle)
    return low
