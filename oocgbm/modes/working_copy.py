"""The copy that holds the models' working sets of features.

The models of `train_many` may want different features. Each has a *region* of the copy to itself, so that its trees
scan no other model's. The folds of one `cv`, and models with a working set of rows, share one region and its scans.
"""

import copy
import functools
from collections.abc import Callable, Sequence

import numpy as np

from oocgbm.modes.feature_slots import FeatureSlots
from oocgbm.scan.remaining import Remaining
from oocgbm.scan.scanner import Scanner
from oocgbm.streaming.bins import Bins, Pages
from oocgbm.streaming.copied_bins import BitRanges, CopiedBins
from oocgbm.streaming.copied_region import CopiedRegion, joined_places
from oocgbm.streaming.places import Places
from oocgbm_kernels.histogram_layout import HistogramLayout


class WorkingCopy:
    """Puts the chosen features into the slots of each model's region, and keeps a scanner for each region."""

    def __init__(
        self,
        copied: CopiedBins,
        slots: FeatureSlots,
        regions: Sequence[int],
        new_scanner: Callable[[Bins, HistogramLayout], Scanner],
    ) -> None:
        """`regions` has each model's region, and each region is laid out as the empty `slots`."""
        self._copied, self._regions, self._slots = copied, list(regions), [copy.copy(slots) for _ in set(regions)]
        for own in self._slots:
            own.clear()
        self._parts = [CopiedRegion(copied, slots.places(), number) for number in range(len(self._slots))]
        self._scanners = [new_scanner(part, slots.layout()) for part in self._parts]
        self._bits = self._scanners[0].rows.features.bits

    @property
    def is_shared(self) -> bool:
        return len(self._slots) == 1

    def scanner_of(self, model: int) -> Scanner:
        return self._scanners[self._regions[model]]

    def keep_models(self, remaining: Remaining) -> None:
        self._regions = remaining.of(self._regions)

    def admit(self, chosen: Sequence[np.ndarray]) -> dict[int, np.ndarray]:
        """Give each model's `chosen` features a slot. Return, by region, those whose bins are still to be copied."""
        new, no_worth = {}, np.zeros(len(self._bits))
        for region, wanted in self._wanted(chosen).items():
            slots, part = self._slots[region], self._parts[region]
            new[region], part.places = slots.admit(wanted, no_worth), slots.places()
        self._copied.places = joined_places(self._parts, new.keys())
        for region in new:
            self._scanners[region].use(self._parts[region], self._slots[region].layout())
        return new

    def fetch(self, store: Bins, new: dict[int, np.ndarray]) -> None:
        """Copy the bins of the features that `admit` returned.

        If the copy is all on the device, a feature that one region has goes from there to the others, and is not read
        from the `store` again. Otherwise that would page in every region for a few of its features.
        """
        copied, sources = self._copied, np.full(len(self._bits), -1)

        def offer(region: int, features: np.ndarray) -> None:
            if copied.is_resident:
                sources[features] = self._parts[region].first_bits_of(features)

        for region, own in new.items():
            offer(region, np.setdiff1d(self._parts[region].places.features, own, assume_unique=True))
        for region, own in new.items():
            absent, present = own[sources[own] < 0], own[sources[own] >= 0]
            copied.copy(*self.reading(store, region, absent))
            copied.copy(
                copied, BitRanges(sources[present], self._parts[region].first_bits_of(present), self._bits[present])
            )
            offer(region, absent)
        copied.entries.fill(store, copied.places)

    def held(self, chosen: Sequence[np.ndarray]) -> dict[int, np.ndarray]:
        """Return, by region, those of the models' `chosen` features that have a slot."""
        return {region: wanted[self._slots[region].is_held[wanted]] for region, wanted in self._wanted(chosen).items()}

    def ranges(self, features: dict[int, np.ndarray], source: Places) -> BitRanges:
        """Return the bits that copy these `features` of each region from `source`."""
        parts = [
            (source.first_bits_of(own), self._parts[region].first_bits_of(own), self._bits[own])
            for region, own in features.items()
        ]
        return BitRanges(*map(np.concatenate, zip(*parts, strict=True)))

    def reading(self, store: Bins, region: int, features: np.ndarray) -> tuple[Pages, BitRanges]:
        """Like `CopiedBins.reading`, for some `features` of one region."""
        narrowed = store.narrowed(features)
        return narrowed, self.ranges({region: features}, narrowed.places)

    def _wanted(self, chosen: Sequence[np.ndarray]) -> dict[int, np.ndarray]:
        by_region: dict[int, list[np.ndarray]] = {}
        for region, features in zip(self._regions, chosen, strict=True):
            by_region.setdefault(region, []).append(features)
        return {region: functools.reduce(np.union1d, sets) for region, sets in by_region.items()}
