"""Decides where each feature lies in `CopiedBins`, as look-ahead or a working set swaps features in and out."""

import numpy as np

from oocgbm.streaming.places import Places, place_features
from oocgbm_kernels.histogram_layout import HistogramLayout
from oocgbm_kernels.records import NO_FEATURE
from oocgbm_storage import FeatureTable


class FeatureSlots:
    """Assigns features to *feature slots*: the places in a row of `CopiedBins`, each with room for one feature's bin.

    Any `count` features fit: there are `count` slots of each bit width, or fewer if fewer features have that width.
    With `keeps_sparse`, sparse features take no slot, and are held as entries.
    """

    def __init__(self, features: FeatureTable, layout: HistogramLayout, count: int, keeps_sparse: bool) -> None:
        self.count = count
        self._features, self._store_layout = features, layout
        self.is_own = layout.feature_lanes >= 0
        """Whether this worker scans each feature. It holds no others."""
        self.is_sparse = self.is_own & features.is_sparse & keeps_sparse
        bits, bins = features.bits[self.is_own & ~self.is_sparse], features.num_bins[self.is_own & ~self.is_sparse]
        widths, available = np.unique(bits, return_counts=True)
        most_bins = np.array([bins[bits == width].max() for width in widths], np.int64)
        self._bits, num_bins = (np.repeat(values, np.minimum(available, count)) for values in (widths, most_bins))
        self._first_bits, self.group_widths = place_features(self._bits)
        self._geometry = HistogramLayout.create(self.group_widths, self._first_bits, self._bits, num_bins)
        self.clear()

    def clear(self) -> None:
        self._holders, self._sparse = np.full(len(self._bits), NO_FEATURE), np.empty(0, np.int64)
        self.is_held = np.zeros(len(self._features), bool)

    def places(self) -> Places:
        """Return where the features that are held lie in a copied row."""
        filled = np.argsort(self._holders)[np.count_nonzero(self._holders == NO_FEATURE) :]
        return Places(self._holders[filled], self._first_bits[filled], self.group_widths, self._sparse)

    def layout(self, sparse: np.ndarray | None = None) -> HistogramLayout:
        """Return the histogram of the features that are held, or with these `sparse` ones in place of those held."""
        lanes = map(self._store_layout.lanes_of, (self._holders, self._sparse if sparse is None else sparse))
        return self._geometry.with_features(next(lanes), next(lanes), len(self._features))

    def admit(self, wanted: np.ndarray, worth: np.ndarray) -> np.ndarray:
        """Hold the `wanted` features (at most `count`) that this worker scans. Return those newly given a slot.

        To make room it evicts features that are not wanted, starting with the lowest `worth[feature]`. The bins of the
        new features, and all the entries, are then still to be copied, to the new `places`.
        """
        wanted = np.unique(wanted)
        self._sparse = wanted[self.is_sparse[wanted]]
        new = wanted[self.is_own[wanted] & ~self.is_held[wanted] & ~self.is_sparse[wanted]]
        for width in np.unique(self._features.bits[new]):
            arriving = new[self._features.bits[new] == width]
            slots = np.flatnonzero((self._bits == width) & ~np.isin(self._holders, wanted))
            holders = self._holders[slots]
            cheapest = np.argsort(np.where(holders == NO_FEATURE, -np.inf, worth[holders]), kind="stable")
            slots = np.sort(slots[cheapest[: len(arriving)]])
            self.is_held[self._holders[slots][self._holders[slots] != NO_FEATURE]] = False
            self._holders[slots], self.is_held[arriving] = arriving, True
        return new


def best_of(scores: np.ndarray, candidates: np.ndarray, count: int) -> np.ndarray:
    """Return the `count` highest of sorted `candidates` by `scores[candidate]`, best first. Ties go to the lower."""
    if count < len(candidates):
        candidates = candidates[scores[candidates] >= np.partition(scores[candidates], -count)[-count]]
    return candidates[np.argsort(-scores[candidates], kind="stable")[:count]]
