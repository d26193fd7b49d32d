"""Narrows a scan to the features that `feature_fraction` draws for its trees, so that no others are read."""

import numpy as np

from oocgbm.streaming.bins import Bins
from oocgbm.streaming.copied_bins import CopiedBins
from oocgbm.streaming.places import Places
from oocgbm.streaming.repacking import Repacked
from oocgbm.streaming.stored_bins import StoredBins
from oocgbm.trees.batch import TreeBatch
from oocgbm_kernels.histogram_layout import HistogramLayout
from oocgbm_storage import FeatureTable


def side_by_side(
    store: StoredBins, layout: HistogramLayout, table: FeatureTable, is_wanted: np.ndarray
) -> tuple[Repacked, HistogramLayout] | None:
    """Return the bins and the histogram of only the wanted features of `layout`, or None if it has none of them."""
    if not len(wanted := np.flatnonzero(is_wanted & (layout.feature_lanes >= 0))):
        return None
    places = Places.of(table, wanted)
    dense = places.features
    blank = HistogramLayout.create(places.group_widths, places.first_bits, table.bits[dense], table.num_bins[dense])
    own_layout = blank.with_features(layout.lanes_of(dense), layout.lanes_of(places.sparse), len(table))
    return store.repacked(places), own_layout


class TreeFeatures:
    """Packs a batch's features side by side: once into `copied` if they fit there, or else in each scan."""

    def __init__(
        self, store: StoredBins, layout: HistogramLayout, features: FeatureTable, copied: CopiedBins | None
    ) -> None:
        self._store, self._layout, self._features, self._copied = store, layout, features, copied

    def of(self, batch: TreeBatch) -> tuple[Bins, HistogramLayout]:
        """Return the bins to scan for `batch`, and their histogram. They are valid until the next call."""
        is_drawn = np.zeros(len(self._features), bool)
        for spec in batch.own_specs:
            is_drawn[spec.features] = True
        if not (narrowed := side_by_side(self._store, self._layout, self._features, is_drawn)):
            return self._store, self._layout
        repacked, own_layout = narrowed
        if self._copied is None or not self._copied.has_room_for(repacked.places):
            return repacked, own_layout
        self._copied.fill(repacked)
        return self._copied, own_layout

    def verify(self) -> None:
        if self._copied:
            self._copied.verify()
