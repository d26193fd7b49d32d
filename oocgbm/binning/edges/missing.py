"""Which values of a numerical feature count as missing: NaN, NaN and zero alike, or none."""

import dataclasses

import numpy as np

from oocgbm.params import Params
from oocgbm_kernels.binning import ZERO_THRESHOLD, ColumnSummary
from oocgbm_storage import MISSING_ZERO, FeatureTable


def parts_nan_from_zero(params: Params) -> bool:
    return params.use_missing and not params.zero_as_missing


def takes_zero_for_missing(params: Params) -> bool:
    return params.use_missing and params.zero_as_missing


def with_missing_zeros(table: FeatureTable, params: Params) -> FeatureTable:
    """As in LightGBM, a feature of two bins has one cut, and so nothing to gain from a side for missing values."""
    if not takes_zero_for_missing(params):
        return table
    is_marked = ~table.categorical & (table.num_bins > 2)
    return dataclasses.replace(table, missing=np.where(is_marked, np.uint8(MISSING_ZERO), table.missing))


def with_strays_in_range(table: FeatureTable, features: np.ndarray, summary: ColumnSummary) -> FeatureTable:
    """A reference's table for other rows, in which `summary` describes `features`.

    Where the reference had no values of one sign, the bin of zero takes them in. A model that reads zero as missing
    must not be applied to such bins, and it is by the feature's range that it knows.
    """
    places = np.flatnonzero(table.missing[features] == MISSING_ZERO)
    if not len(places):
        return table
    marked, low, high = features[places], summary.minimum[places], summary.maximum[places]
    below, above = table.bounds_of_zero(marked)
    minimum, maximum = table.minimum.copy(), table.maximum.copy()
    minimum[marked] = np.where(np.fmax(below, low) < -ZERO_THRESHOLD, np.fmin(low, minimum[marked]), minimum[marked])
    maximum[marked] = np.where(np.fmin(above, high) > ZERO_THRESHOLD, np.fmax(high, maximum[marked]), maximum[marked])
    return dataclasses.replace(table, minimum=minimum, maximum=maximum)
