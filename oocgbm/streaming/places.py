"""`Places`: where some features lie in the kernels' pages. Only this folder does arithmetic on that packing."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from oocgbm_kernels.cpu.bisection import place_of
from oocgbm_kernels.cpu.threads import compiled
from oocgbm_kernels.records import COLUMN, GROUP_WORDS, LANES
from oocgbm_storage import FeatureTable

GROUP_BYTES = LANES
GROUP_BITS = 8 * GROUP_BYTES
WORD_BYTES = 4


def place_features(bits: np.ndarray, width: int = GROUP_BYTES) -> tuple[np.ndarray, np.ndarray]:
    """Packs features of `bits` bits into groups of `width` bytes. Returns `Places.first_bits` and `.group_widths`.

    The widest come first, so that none straddles two words. A byte holds features of one width only.
    """
    first_bits, used_bytes = np.empty(len(bits), np.int64), 0
    for size, count in reversed(list(enumerate(np.bincount(bits).tolist()))):
        if count:
            first_bits[bits == size] = np.arange(8 * used_bytes, 8 * used_bytes + size * count, size)
            used_bytes += (size * count + 7) // 8
    full_groups, rest = divmod(used_bytes + -used_bytes % WORD_BYTES, width)
    first_bits += first_bits // (8 * width) * (GROUP_BITS - 8 * width)
    return first_bits, np.array([width] * full_groups + ([rest] if rest else []), np.int32)


@compiled
def _find_in_page(
    placed: np.ndarray, first_bits: np.ndarray, widths: np.ndarray, groups: np.ndarray, features: np.ndarray
) -> np.ndarray:
    found = np.empty((len(features), 3), np.int64)
    for index in range(len(features)):
        first_bit = first_bits[place_of(features[index], placed)]
        found[index, 0], found[index, 1] = place_of(first_bit // GROUP_BITS, groups), widths[first_bit // GROUP_BITS]
        found[index, 2] = first_bit % GROUP_BITS
    return found


class PageContents(NamedTuple):
    """Some features of a page, in the order of their places in it."""

    features: np.ndarray
    first_bits: np.ndarray
    """The bit at which each feature starts, with the page's strip i starting at bit 256 * i."""
    widths: np.ndarray
    """The bytes of a row in each strip of the page."""

    def take(self, chosen: np.ndarray | slice) -> "PageContents":
        return PageContents(self.features[chosen], self.first_bits[chosen], self.widths)

    def blank_columns(self, row_ranges: int) -> np.ndarray:
        """Returns COLUMN [row ranges, features] for the packing kernel, with only the features' targets filled in."""
        columns = np.zeros((row_ranges, len(self.features)), COLUMN)
        columns["target_bit"] = self.first_bits % GROUP_BITS
        return columns

    def in_strips(
        self, locations: np.ndarray, widths: np.ndarray, first_bits: np.ndarray, bits: np.ndarray
    ) -> np.ndarray:
        """Returns `blank_columns(1)`, for features that lie in strips at `locations`, of `widths` bytes a row."""
        columns = self.blank_columns(1)
        columns["location"], columns["stride"], columns["first"], columns["bits"] = (
            locations,
            8 * widths,
            first_bits,
            bits,
        )
        return columns

    def word_starts(self) -> np.ndarray:
        """Returns the index of the first feature in each 32-bit word of the page's row, and then their count."""
        return self.first_bits.searchsorted(np.arange(0, 32 * GROUP_WORDS * len(self.widths) + 1, 32))


@dataclass(frozen=True, eq=False)
class Places:
    """Some features of a table. They are packed into *groups* of up to 32 bytes of a row, or else stay sparse."""

    features: np.ndarray
    """The features that lie in groups, in ascending order."""
    first_bits: np.ndarray
    """The bit at which each of `features` starts, with group g starting at bit 256 * g."""
    group_widths: np.ndarray
    """The bytes that each group takes in a row."""
    sparse: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    """The features that pages hold as entries, in ascending order."""

    @classmethod
    def of(cls, table: FeatureTable, features: np.ndarray) -> Self:
        """Returns the places of ascending `features` for building histograms, in which sparse ones stay sparse."""
        is_sparse = table.is_sparse[features]
        return replace(cls.in_groups(table, features[~is_sparse]), sparse=features[is_sparse])

    @classmethod
    def in_groups(cls, table: FeatureTable, features: np.ndarray, width: int = GROUP_BYTES) -> Self:
        """Returns places in groups of `width` bytes for all the ascending `features`, sparse ones too."""
        return cls(features, *place_features(table.bits[features], width))

    def __len__(self) -> int:
        return len(self.features) + len(self.sparse)

    def first_bits_of(self, features: np.ndarray) -> np.ndarray:
        """Returns the bit at which each of these features starts, or -1 for one that is in no group."""
        if not len(self.features):
            return np.full(len(features), -1)
        indices = self.features[:-1].searchsorted(features)
        return np.where(self.features[indices] == features, self.first_bits[indices], -1)

    def groups_of(self, features: np.ndarray) -> np.ndarray:
        """Returns the group that holds each of these features, or -1 for one that is in no group."""
        return self.first_bits_of(features) // GROUP_BITS

    def holds(self, features: np.ndarray) -> np.ndarray:
        """Returns whether each of these features is here, in a group or as entries."""
        is_sparse = self.sparse.searchsorted(features) < self.sparse.searchsorted(features, "right")
        return is_sparse | (self.first_bits_of(features) >= 0)

    def sparse_within(self, features: range) -> np.ndarray:
        return self.sparse[slice(*self.sparse.searchsorted((features.start, features.stop)))]

    def in_page(self, groups: np.ndarray, features: np.ndarray) -> np.ndarray:
        """Returns a line for each feature: its group's index in `groups`, that group's bytes, and its first bit there.

        Each of `features` must be in one of `groups`.
        """
        return _find_in_page(self.features, self.first_bits, self.group_widths, groups, features)

    def contents(self, groups: np.ndarray) -> PageContents:
        """Returns what a page of these ascending `groups` holds."""
        features, first_bits = self._in_order
        if len(groups) == len(self.group_widths):
            return PageContents(features, first_bits, self.group_widths)
        within = slice(*first_bits.searchsorted((GROUP_BITS * int(groups[0]), GROUP_BITS * (int(groups[-1]) + 1))))
        group, bit = np.divmod(first_bits[within], GROUP_BITS)
        strips = groups.searchsorted(group)
        contents = PageContents(features[within], GROUP_BITS * strips + bit, self.group_widths[groups])
        return contents if groups[-1] - groups[0] < len(groups) else contents.take(groups[strips] == group)

    @cached_property
    def _in_order(self) -> tuple[np.ndarray, np.ndarray]:
        order = self.first_bits.argsort()
        return self.features[order], self.first_bits[order]
