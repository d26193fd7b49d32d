"""`Bins`: all that training knows of a table's bins, whether they come from a store or from a copy of some features.

A row's bins are packed into *groups* of 32 bytes. Only this folder does arithmetic on that packing, and only `BinPage`
launches the kernels that read it.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, Self

import numpy as np

from oocgbm_kernels import Device
from oocgbm_kernels.histogram_layout import LayoutTables
from oocgbm_kernels.records import Buffer, Moves, Panel, Routes, RowLists, TreeTables
from oocgbm_storage import GROUP_BYTES, FeatureTable

GROUP_BITS = 8 * GROUP_BYTES

# A *walk* takes one row down one tree. This many keep a launch well under 100 ms on a small card.
_MOST_WALKS_PER_LAUNCH = 1 << 27


class PageRequest(NamedTuple):
    """A request to `Bins.pages` for one page: the bins in `groups`, for all the rows of `span`."""

    span: int
    groups: np.ndarray
    """The group numbers as ascending int32. There are at most `Bins.page_groups` of them."""


class Places(NamedTuple):
    """Where the features lie in a packed row."""

    first_bits: np.ndarray
    """The bit at which each feature starts, as int64, with group g starting at bit 256 * g. -1 means absent."""
    group_widths: np.ndarray
    """The bytes that each group takes in a row. In a store, only the last has fewer than 32."""

    @classmethod
    def of_store(cls, features: FeatureTable, groups: range | None = None) -> Self:
        """Returns where a store's features lie, in a row of only `groups` (a worker's share) if that is given."""
        groups = groups or range(len(features.group_widths))
        first_bits = 8 * features.byte_offset + features.bit_shift - GROUP_BITS * groups.start
        is_present = (first_bits >= 0) & (first_bits < GROUP_BITS * len(groups))
        return cls(np.where(is_present, first_bits, -1), features.group_widths[groups.start : groups.stop])

    def present_features(self) -> np.ndarray:
        return np.flatnonzero(self.first_bits >= 0)

    def groups_of(self, features: np.ndarray | list[int]) -> np.ndarray:
        """Returns the group that holds each of these features, or -1 for one that is absent."""
        return self.first_bits[features] // GROUP_BITS

    def in_page(self, groups: np.ndarray, features: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns by feature: its group's index in `groups`, that group's width in bytes, and its first bit there."""
        group, bit_offset = np.divmod(self.first_bits[features], GROUP_BITS)
        return groups.searchsorted(np.asarray(group)), self.group_widths[group], bit_offset


class BinPage:
    """A page of bins on the device. Its methods run the `protocol.Kernels` of the same names on it."""

    def __init__(self, device: Device, locations: np.ndarray, groups: np.ndarray, rows: int) -> None:
        """`locations[i]`, from `Device.locate`, is where the strip of `groups[i]` starts. It has `rows` rows."""
        self._device, self.locations, self.groups, self.rows = device, locations, groups, rows
        self.for_kernels = device.page(locations, groups, rows)

    def part(self, groups: np.ndarray) -> "BinPage":
        """Returns a page of some of this page's groups, which shares its memory."""
        if len(groups) == len(self.groups):
            return self
        return BinPage(self._device, self.locations[np.searchsorted(self.groups, groups)], groups, self.rows)

    def route_rows(self, routes: Routes, nodes: Buffer, node_sums: Buffer) -> None:
        self._device.kernels.route_rows(self.for_kernels, routes, nodes, node_sums)

    def add_trees(self, trees: TreeTables, scores: Buffer, first_row: int, score_sums: Buffer) -> None:
        rounds = max(1, _MOST_WALKS_PER_LAUNCH // (self.rows * len(scores)))
        for first in range(0, len(trees.roots), rounds):
            some_trees = trees._replace(roots=trees.roots[first : first + rounds])
            self._device.kernels.add_trees(self.for_kernels, some_trees, scores, first_row, score_sums)

    def build_histograms(
        self, layout: LayoutTables, lists: RowLists, buckets: Buffer, panel: Panel, histograms: Buffer
    ) -> None:
        self._device.kernels.build_histograms(self.for_kernels, layout, lists, buckets, panel, histograms)

    def copy_bits(self, rows: Buffer | int, moves: Moves, target: "BinPage", first_target_row: int) -> None:
        self._device.kernels.copy_bits(self.for_kernels, rows, moves, target.for_kernels, first_target_row)


class Bins(Protocol):
    """A table's bins, served a page at a time. `StoredBins` and `CopiedBins` are the main kinds."""

    @property
    def places(self) -> Places: ...

    @property
    def page_groups(self) -> int:
        """The most groups that one page can hold."""

    def pages(self, requests: Sequence[PageRequest]) -> AbstractContextManager[Iterator[BinPage]]:
        """Gives the requested pages in order. Queue a page's kernels before taking the next, which may evict it."""
