"""Moves rows from nodes to their children. It builds the kernels' tables of splits, and picks the pages to read."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import NamedTuple

import numpy as np

from oocgbm.scan.uploads import put_together
from oocgbm.streaming.bins import BinPage, Bins, PageRequest
from oocgbm.streaming.places import Places
from oocgbm.trees.nodes import NO_SETS, Nodes
from oocgbm_kernels import Device
from oocgbm_kernels.cpu.threads import compiled
from oocgbm_kernels.records import ROUTE, Buffer, Routes, record
from oocgbm_storage import MISSING_NONE, FeatureTable

# A JUNCTION is one split, in the terms that decide which way a row goes.
JUNCTION = record(
    line="i4",  # The split is of the node with this number in this tree.
    number="i4",
    left_child="i4",  # The right child has the next number.
    stage="i4",  # The splits of a lower stage must be applied first.
    feature="i4",
    threshold="i4",
    missing_left="i4",
    left_set="i4",  # Unless this is 0, only the bins at this index of `Junctions.sets` go left.
)


class Junctions(NamedTuple):
    """Some trees' splits, as JUNCTION records, with their `sets` of bins in the form of `Routes.sets`."""

    table: np.ndarray
    sets: np.ndarray

    @classmethod
    def of(cls, nodes: Nodes, parents: np.ndarray) -> "Junctions":
        table = np.empty(len(parents), JUNCTION)
        _list_junctions(nodes.links, nodes.splits, parents, table)
        return cls(table, nodes.sets)

    def __bool__(self) -> bool:
        return len(self.table) > 0

    @property
    def features(self) -> np.ndarray:
        return self.table["feature"].astype(np.int64)

    def take(self, chosen: np.ndarray) -> "Junctions":
        return Junctions(self.table.take(chosen), self.sets)


class RouteStep(NamedTuple):
    """Splits that can be applied to rows from one page of bins. `placed` uploads them as a table for the kernel."""

    junctions: Junctions
    shape: tuple[int, int]
    """The (trees, nodes) of the table that `placed` makes anew, since keeping all could outgrow the budget."""
    features: FeatureTable
    places: Places
    groups: np.ndarray
    """The groups of `places` that the step's page must hold."""

    def request(self, span: int) -> PageRequest:
        return PageRequest(span, self.groups, self.places)

    def routes(self) -> Routes:
        """Return the splits as the kernel takes them, on the host."""
        (junctions, sets), features, table = self.junctions, self.features, np.zeros(self.shape, ROUTE)
        places = self.places.in_page(self.groups, self.junctions.features)
        _fill_routes(junctions, places, features.bits, features.nan_bins, features.missing, table)
        return Routes(table, sets)

    def placed(self, device: Device) -> Routes:
        return Routes(*put_together(device, *self.routes()))


@compiled
def _list_junctions(links: np.ndarray, splits: np.ndarray, parents: np.ndarray, table: np.ndarray) -> None:
    is_nested = False
    for node in parents:
        is_nested |= links[links[node].left].left + links[links[node].left + 1].left > 0
    for index, node in enumerate(parents):
        junction, link, split = table[index], links[node], splits[node]
        junction.line, junction.number, junction.left_child = link.line, link.number, links[link.left].number
        junction.stage, junction.feature, junction.threshold = is_nested * link.depth, split.feature, split.threshold
        junction.missing_left, junction.left_set = split.missing_left, link.left_set


@compiled
def _fill_routes(
    junctions: np.ndarray,
    places: np.ndarray,
    bits: np.ndarray,
    nan_bins: np.ndarray,
    missing: np.ndarray,
    table: np.ndarray,
) -> None:
    """Write `junctions` into `table`. `places` is from `Places.in_page`, and the other arrays go by feature."""
    for index, junction in enumerate(junctions):
        route, feature = table[junction.line, junction.number], junction.feature
        route.left_child, route.threshold, route.left_set = junction.left_child, junction.threshold, junction.left_set
        route.strip, route.width, route.bit_offset = places[index, 0], places[index, 1], places[index, 2]
        is_flipped = (nan_bins[feature] <= junction.threshold) != (junction.missing_left != 0)
        route.flipped_bin = nan_bins[feature] if is_flipped and missing[feature] != MISSING_NONE else -1
        route.bits = bits[feature]


class Router:
    """Moves the rows of one table from nodes to their children."""

    def __init__(self, device: Device, features: FeatureTable, bins: Bins, spans: int) -> None:
        self._device, self._features, self.bins = device, features, bins
        groups = np.arange(len(bins.places.group_widths), dtype=np.int32)
        is_simple = spans == 1 and not len(bins.places.sparse)
        self.resident_page = bins.resident_page(PageRequest(0, groups)) if is_simple else None
        """The page of all the rows and features, if they are on the device. It then serves every split."""
        self._placed: tuple[RouteStep, Routes] | None = None

    def steps(self, junctions: Junctions | None, shape: tuple[int, int]) -> list[RouteStep]:
        """Pack `junctions` into few steps of one page each, parents first. Only their features are read.

        `shape` is the number of trees, and the most nodes in one.
        """
        if not junctions:
            return []
        if self.resident_page:
            return [RouteStep(junctions, shape, self._features, self.bins.places, self.resident_page.groups)]
        features = junctions.features
        narrowed = self.bins.narrowed(_distinct(features))
        places, groups = narrowed.places, narrowed.places.groups_of(features).astype(np.int32)
        if len(needed := _distinct(groups)) <= narrowed.page_groups:
            return [RouteStep(junctions, shape, self._features, places, needed)]
        order = np.lexsort((groups, junctions.table["stage"]))
        starts, held = [], set[int]()
        for start in np.flatnonzero(np.diff(groups[order], prepend=-1)).tolist():
            if len(held | (group := {int(groups[order[start]])})) > narrowed.page_groups:
                starts.append(start)
                held = set()
            held |= group
        return [
            RouteStep(junctions.take(own), shape, self._features, places, _distinct(groups[own]))
            for own in np.split(order, starts)
        ]

    @cached_property
    def feature_routes(self) -> list[Buffer]:
        """`Opening.features` and `.feature_routes` for the `resident_page`, on the device."""
        assert self.resident_page is not None
        features = self.bins.places.features.astype(np.int64)
        # No bin is below this threshold, so sending missing values left flips theirs.
        table = np.zeros(len(features), JUNCTION)
        table["number"], table["feature"] = np.arange(len(features)), features
        table["threshold"], table["missing_left"] = -1, 1
        (step,) = self.steps(Junctions(table, NO_SETS), (1, len(features)))
        return put_together(self._device, features, step.routes().table[0])

    def pages(self, steps: Sequence[RouteStep], spans: Sequence[int]) -> AbstractContextManager[Iterator[BinPage]]:
        """Return the pages that `apply` takes for `steps`, for each of `spans` in turn."""
        if self.resident_page:
            return contextlib.nullcontext(itertools.repeat(self.resident_page))
        return self.bins.pages([step.request(span) for span in spans for step in steps])

    def apply(self, steps: Sequence[RouteStep], pages: Iterator[BinPage], nodes: Buffer, sums: Buffer) -> None:
        """Apply each step with the next of `pages`, updating `nodes` (each row's node) and its word sums, `sums`."""
        for step in steps:
            next(pages).route_rows(self._table(step), nodes, sums)

    def _table(self, step: RouteStep) -> Routes:
        if self._placed is None or self._placed[0] is not step:
            self._placed = None  # The old table is freed first, to make room.
            self._placed = step, step.placed(self._device)
        return self._placed[1]


def _distinct(numbers: np.ndarray) -> np.ndarray:
    """Return `np.unique(numbers)`, several times as fast for a few."""
    return np.array(sorted(set(numbers.tolist())), numbers.dtype)
