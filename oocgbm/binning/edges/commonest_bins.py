"""Measures which bin holds most of each feature's rows, since that decides whether the feature is stored sparse."""

from typing import NamedTuple, Self

import numpy as np

from oocgbm.binning.edges.sorted_sample import SortedSample, rows_of_value, unlisted_zeros
from oocgbm_kernels.binning import ZERO_THRESHOLD
from oocgbm_kernels.cpu.threads import compiled
from oocgbm_storage import FeatureTable


class CommonestBins(NamedTuple):
    """Each feature's fullest bin, and the share of the sample outside it."""

    bins: np.ndarray  # int32
    density: np.ndarray  # float32

    @classmethod
    def of_constants(cls, features: int) -> Self:
        return cls(np.zeros(features, np.int32), np.zeros(features, np.float32))


def bins_of_zero(table: FeatureTable) -> np.ndarray:
    """Returns the bin of the value 0 in each feature (int32). In a categorical one, that is the bin of the code 0."""
    bins = np.where(table.categorical, np.int32(0), table.zero_bins)
    for feature, values in table.categories.items():
        bins[feature] = values.index(0) + 1 if 0 in values else 0  # type: ignore[arg-type]
    return bins


def moved_bins(bins: np.ndarray, old: FeatureTable, new: FeatureTable) -> np.ndarray:
    """Returns the bins of `new` that take the place of the commonest `bins` of `old`, once a model has added edges."""
    others = np.where(bins == old.nan_bins, new.nan_bins, new.most_frequent_bin)
    return np.where(bins == bins_of_zero(old), bins_of_zero(new), others)


class KnownBins:
    """Measures new rows against the bins of a reference `table`, for the `features` that are read.

    Only three bins of a feature are counted: those of 0 and of NaN, and the one that is the reference's most frequent.
    """

    def __init__(self, table: FeatureTable, features: np.ndarray, is_text: np.ndarray) -> None:
        self.found = CommonestBins.of_constants(len(table))
        self._table, self._features, self._is_text = table, features, is_text
        self._zero_bins = bins_of_zero(table)

    def measure(self, some: slice, sample: SortedSample) -> None:
        """Fills in `found` for `features[some]`, from their `sample`, which need not be sorted."""
        table, features, is_text = self._table, self._features[some], self._is_text[some]
        frequent = table.most_frequent_bin[features]
        low, high = np.full(len(features), np.inf), np.full(len(features), np.inf)
        places = table.edge_offsets[features] + frequent
        has_edge = np.flatnonzero(places < table.edge_offsets[features + 1])
        high[has_edge] = table.edges[places[has_edge]]
        low[has_edge] = np.where(frequent[has_edge] > 0, table.edges[places[has_edge] - 1], -np.inf)
        for index in np.flatnonzero(table.categorical[features] & ~is_text & (frequent > 0)).tolist():
            if isinstance(code := table.categories[features[index]][frequent[index] - 1], int):
                low[index], high[index] = np.nextafter(code, -np.inf), code

        counts = np.empty((3, len(features)), np.int64)
        _count_kinds(sample, low, high, counts)
        # The sampled cells of a text feature index dictionaries that are gone, so its zeros say nothing.
        counts[0, is_text] = 0
        bins = np.array([self._zero_bins[features], table.nan_bins[features], frequent])
        rows = np.array([(counts * (bins == each)).sum(axis=0) for each in bins])
        self.found.bins[features] = bins[rows.argmax(axis=0), np.arange(len(features))]
        self.found.density[features] = 1 - rows.max(axis=0) / sample.rows


@compiled
def _count_kinds(sample: SortedSample, low: np.ndarray, high: np.ndarray, counts: np.ndarray) -> None:
    """Writes into `counts` each feature's zeros, its NaNs, and its other values above `low` and up to `high`."""
    for feature in range(len(low)):
        zeros = nans = inside = 0
        for place in range(sample.starts[feature], sample.stops[feature]):
            value, rows = sample.values[place], rows_of_value(sample, place)
            is_zero = abs(value) <= ZERO_THRESHOLD
            zeros, nans = zeros + rows * is_zero, nans + rows * (value != value)
            inside += rows * ((not is_zero) & (low[feature] < value) & (value <= high[feature]))
        counts[0, feature] = zeros + unlisted_zeros(sample, feature)
        counts[1, feature], counts[2, feature] = nans + sample.nans[feature], inside
