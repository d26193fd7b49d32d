"""Decides where each feature lies in `CopiedBins`, as look-ahead or a working set swaps features in and out."""

import numpy as np

from oocgbm.streaming.bins import Places
from oocgbm.streaming.copied_bins import BitRanges
from oocgbm_kernels.histogram_layout import HistogramLayout
from oocgbm_kernels.records import NO_FEATURE
from oocgbm_storage import FeatureTable
from oocgbm_storage.features import group_widths_of, place_features


class FeatureSlots:
    """Assigns features to *feature slots*: the places in a row of `CopiedBins`, each with room for one feature's bin.

    Any `count` features fit: there are `count` slots of each bit width, or fewer if fewer features have that width.
    """

    def __init__(self, features: FeatureTable, layout: HistogramLayout, count: int) -> None:
        self.count = count
        self._features, self._store_layout = features, layout
        self.is_own = layout.feature_lanes >= 0
        """Whether this worker owns each feature. Only those that it owns are given slots."""
        widths, available = np.unique(features.bits[self.is_own], return_counts=True)
        most_bins = [features.num_bins[features.bits == width].max() for width in widths]
        self._bits, num_bins = (np.repeat(values, np.minimum(available, count)) for values in (widths, most_bins))
        byte_offset, bit_shift = place_features(self._bits)
        self._first_bits = 8 * byte_offset + bit_shift
        self._holders = np.full(len(self._bits), NO_FEATURE)
        self.is_held = np.zeros(len(features), bool)
        self.places = Places(np.full(len(features), -1), group_widths_of(byte_offset, self._bits))
        """Where the features that have a slot lie in a copied row. `admit` and `clear` change it in place."""
        self._geometry = HistogramLayout.create(
            group_widths=self.places.group_widths,
            byte_offset=byte_offset,
            bit_shift=bit_shift,
            bits=self._bits,
            num_bins=num_bins,
        )

    def layout(self) -> HistogramLayout:
        return self._geometry.with_features(self._holders, self._store_layout)

    def clear(self) -> None:
        self._holders[:], self.is_held[:], self.places.first_bits[:] = NO_FEATURE, False, -1

    def admit(self, wanted: np.ndarray, worth: np.ndarray) -> np.ndarray:
        """Give slots to the `wanted` features (at most `count`) that this worker owns. Return those newly placed.

        To make room it evicts features that are not wanted, starting with the lowest `worth[feature]`.
        """
        wanted = np.unique(wanted)
        new = wanted[self.is_own[wanted] & ~self.is_held[wanted]]
        for width in np.unique(self._features.bits[new]):
            arriving = new[self._features.bits[new] == width]
            slots = np.flatnonzero((self._bits == width) & ~np.isin(self._holders, wanted))
            holders = self._holders[slots]
            cheapest = np.argsort(np.where(holders == NO_FEATURE, -np.inf, worth[holders]), kind="stable")
            slots = np.sort(slots[cheapest[: len(arriving)]])
            self.is_held[self._holders[slots][self._holders[slots] != NO_FEATURE]] = False
            self._holders[slots], self.is_held[arriving] = arriving, True
            self.places.first_bits[arriving] = self._first_bits[slots]
        return new

    def bit_ranges(self, features: np.ndarray, source: Places) -> BitRanges:
        return BitRanges.of_features(features, self._features.bits, source, self.places)


def best_of(scores: np.ndarray, candidates: np.ndarray, count: int) -> np.ndarray:
    """Return the `count` highest of sorted `candidates` by `scores[candidate]`, best first. Ties go to the lower."""
    if count < len(candidates):
        candidates = candidates[scores[candidates] >= np.partition(scores[candidates], -count)[-count]]
    return candidates[np.argsort(-scores[candidates], kind="stable")[:count]]
