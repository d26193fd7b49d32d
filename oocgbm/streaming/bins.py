"""`Bins`: all that training knows of a table's bins, whether they come from a store or from a copy of some features.

Only `BinPage` launches the kernels that read or write bins.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from oocgbm.streaming.places import PageContents, Places
from oocgbm_kernels import Device
from oocgbm_kernels.histogram_layout import LayoutTables
from oocgbm_kernels.records import BucketedRows, Buffer, Moves, Packing, Panel, Routes, RowLists, TreeTables

# A *walk* takes one row down one tree. This many keep a launch well under 100 ms on a small card.
_MOST_WALKS_PER_LAUNCH = 1 << 27

NO_GROUPS = np.empty(0, np.int32)


class PageRequest(NamedTuple):
    """A request to `Bins.pages` for one page: some features' bins, for all the rows of `span`."""

    span: int
    groups: np.ndarray
    """The group numbers as ascending int32. There are at most `Bins.page_groups` of them."""
    places: Places | None = None
    """The places that the request refers to, if they are those of a `Bins.narrowed` view."""
    sparse: range = range(0)
    """A page without groups has the entries of the sparse features whose numbers are in this range."""
    into: "Callable[[], BinPage] | None" = None
    """If given, returns the page that the groups are packed into. Only a store's bins take this."""
    blocks: np.ndarray | None = None
    """If given, whether each block of the store is wanted. The page may hold anything in the other rows."""


class Entries(NamedTuple):
    """Some chunks of entries on the device. Their table of SPARSE_CHUNK is given both on the host and there."""

    table: np.ndarray
    on_device: Buffer


class PackTarget:
    """What one launch of the packing kernel writes: `contents` in `row_ranges`, [ranges, 2]. See `Packing.adds`."""

    def __init__(self, device: Device, contents: PageContents, row_ranges: np.ndarray, adds: bool) -> None:
        # One upload takes three tables. The ranges come first, since a GPU loads them in aligned pairs.
        self._joined = np.concatenate([row_ranges.ravel(), contents.widths, contents.word_starts()], dtype=np.int32)
        self._device, self._ends, self.adds = device, (row_ranges.size, row_ranges.size + len(contents.widths)), adds
        self.most_rows = int((row_ranges[:, 1] - row_ranges[:, 0]).max())

    @cached_property
    def tables(self) -> tuple[Buffer, Buffer, Buffer]:
        """The word starts, the widths and the row ranges, on the device."""
        joined, (ranges, widths) = self._device.put(self._joined), self._ends
        return joined[widths:], joined[ranges:widths], joined[:ranges].reshape(-1, 2)


class BinPage:
    """A page of bins on the device. Its methods run the `protocol.Kernels` of the same names on it."""

    def __init__(
        self, device: Device, locations: np.ndarray, groups: np.ndarray, rows: int, entries: Iterable[Entries] = ()
    ) -> None:
        """`locations[i]`, from `Device.locate`, is where the strip of `groups[i]` starts. It has `rows` rows.

        `entries` need not fit the device together, so each is valid only until the next is taken.
        """
        self._device, self.locations, self.groups, self.rows, self.entries = device, locations, groups, rows, entries
        self.for_kernels = device.page(locations, groups, rows)

    def part(self, groups: np.ndarray) -> "BinPage":
        """Returns a page of some of this page's groups, which shares its memory."""
        if len(groups) == len(self.groups):
            return self
        return BinPage(self._device, self.locations[np.searchsorted(self.groups, groups)], groups, self.rows)

    def renumbered(self, groups: np.ndarray) -> "BinPage":
        """Returns the same page, as one of other `groups`."""
        if np.array_equal(groups, self.groups):
            return self
        return BinPage(self._device, self.locations, groups, self.rows, self.entries)

    def pack_columns(self, target: PackTarget, columns: Buffer) -> None:
        """Writes `target` into this page. `columns`, COLUMN [ranges, features] on the device, says from where."""
        self._device.kernels.pack_columns(
            Packing(columns, *target.tables, target.most_rows, target.adds), self.for_kernels
        )

    def route_rows(self, routes: Routes, nodes: Buffer, node_sums: Buffer) -> None:
        self._device.kernels.route_rows(self.for_kernels, routes, nodes, node_sums)

    def add_trees(self, trees: TreeTables, scores: Buffer, first_row: int, score_sums: Buffer) -> None:
        rounds = max(1, _MOST_WALKS_PER_LAUNCH // (self.rows * len(scores)))
        for first in range(0, len(trees.roots), rounds):
            some_trees = trees._replace(roots=trees.roots[first : first + rounds])
            self._device.kernels.add_trees(self.for_kernels, some_trees, scores, first_row, score_sums)

    def build_histograms(
        self, layout: LayoutTables, bucketed: BucketedRows, lists: RowLists, panel: Panel, histograms: Buffer
    ) -> None:
        """Adds the page to `histograms`. Only its groups need the rows in `lists`."""
        kernels = self._device.kernels
        if len(self.groups):
            kernels.build_histograms(self.for_kernels, layout, lists, bucketed.buckets, panel, histograms)
        for entries in self.entries:
            kernels.add_entries(entries.on_device, layout, bucketed, panel, histograms)

    def copy_bits(self, rows: Buffer | int, moves: Moves, target: "BinPage", first_target_row: int) -> None:
        self._device.kernels.copy_bits(self.for_kernels, rows, moves, target.for_kernels, first_target_row)


class Pages(Protocol):
    """Some features of a table, served a page at a time."""

    @property
    def places(self) -> Places: ...

    @property
    def page_groups(self) -> int:
        """The most groups that one page can hold."""

    def pages(self, requests: Sequence[PageRequest]) -> AbstractContextManager[Iterator[BinPage]]:
        """Gives the requested pages in order. Queue a page's kernels before taking the next, which may evict it.

        Damage may be reported only on leaving the context, so trust no result before that.
        """


class Bins(Pages, Protocol):
    """A table's bins. `StoredBins` and `CopiedBins` are the main kinds."""

    def narrowed(self, features: np.ndarray) -> Pages:
        """Returns pages with the ascending `features` in groups, sparse ones too. They read no other features.

        A request with their `places` may also be given to this object's `pages`, among others.
        """

    def resident_page(self, request: PageRequest) -> BinPage | None:
        """Returns the requested page if it lies ready on the device, where it then stays. Otherwise returns None."""
