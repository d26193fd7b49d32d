"""The rule that makes a feature sparse or dense."""

import dataclasses

import numpy as np
from numpy.typing import ArrayLike

from oocgbm_storage.features import FeatureTable

_ENTRY_BITS = 32
# A kernel spends longer on an entry than on a dense bin, so a fuller feature is dense even if it is 16 bits wide.
MOST_DENSITY = 1 / 4
# For a smaller saving, a second kind of histogram is not worth its time.
_LEAST_SAVING = 1 / 3


def most_density(bits: np.ndarray) -> np.ndarray:
    """Return the share of the rows outside its commonest bin from which a feature of this many `bits` is dense."""
    return np.minimum(bits / _ENTRY_BITS, MOST_DENSITY)


def choose_sparse(table: FeatureTable, commonest_bins: ArrayLike, density: ArrayLike) -> FeatureTable:
    """Return a copy of `table` in which the features that are smaller as entries than as packed columns are sparse.

    `density` is the share of the rows that lie outside each feature's `commonest_bins`, which a sparse feature omits.
    """
    density = np.asarray(density, np.float32)
    saved_bits = table.bits - _ENTRY_BITS * density
    is_sparse = density < most_density(table.bits)
    if saved_bits.sum(where=is_sparse, dtype=np.float64) < _LEAST_SAVING * table.bits.sum():
        is_sparse[:] = False
    omitted_bin = np.where(is_sparse, commonest_bins, -1).astype(np.int32)
    return dataclasses.replace(table, omitted_bin=omitted_bin, density=np.where(is_sparse, density, np.float32(1)))
