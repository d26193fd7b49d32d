"""Moves rows from nodes to their children. It builds the kernels' tables of splits, and picks the pages to read."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from oocgbm.streaming.bins import BinPage, Bins, PageRequest
from oocgbm.streaming.places import Places
from oocgbm.trees.nodes import Node, Split
from oocgbm_kernels import Device
from oocgbm_kernels.records import ROUTE, Buffer, Routes
from oocgbm_storage import MISSING_NONE, FeatureTable

# NumPy copies a record field by field, and plain bytes at once.
_ROUTE_BYTES = np.dtype((np.void, ROUTE.itemsize))


class Junctions(NamedTuple):
    """Some trees' splits, as arrays with an entry for each split. A right child's number is its sibling's plus 1."""

    parents: np.ndarray
    """For each split, the index of the node that it splits, counting through the nodes of all the trees."""
    left_children: np.ndarray
    features: np.ndarray
    thresholds: np.ndarray
    missing_left: np.ndarray
    left_sets: dict[int, Sequence[int]]
    """Maps the index of each split that is not a plain threshold, as on categories, to the sorted bins that go left."""

    @classmethod
    def of(cls, parents: Sequence[int], left_children: Sequence[int], splits: Sequence[Split]) -> "Junctions":
        features, thresholds = [split.feature for split in splits], [split.threshold for split in splits]
        missing_left = [split.missing_left for split in splits]
        left_sets: dict[int, Sequence[int]] = {
            index: split.categories for index, split in enumerate(splits) if split.categories
        }
        table = np.array([parents, left_children, features, thresholds, missing_left], np.int64)
        return cls(table[0], table[1], table[2], table[3], table[4], left_sets)


class RouteStep(NamedTuple):
    """Splits that can be applied to rows from one page of bins. `placed` uploads them as a table for the kernel."""

    places: Places
    groups: np.ndarray
    """The groups of `places` that the step's page must hold."""
    shape: tuple[int, ...]
    """The shape of the table, with an entry a node, that `placed` makes anew: keeping all could outgrow the budget."""
    entries: np.ndarray
    """The flat index of each of `routes` in the table that `placed` makes."""
    routes: np.ndarray
    sets: np.ndarray

    @classmethod
    def of(
        cls, junctions: Junctions, shape: tuple[int, ...], features: FeatureTable, places: Places, groups: np.ndarray
    ) -> "RouteStep":
        feature = junctions.features
        missing_bins = features.nan_bins[feature]
        is_flipped = (missing_bins <= junctions.thresholds) != (junctions.missing_left != 0)
        is_flipped &= features.missing[feature] != MISSING_NONE
        left_set, sets = np.zeros(len(feature), np.int64), [0]
        for index, bins in junctions.left_sets.items():
            left_set[index] = len(sets)
            sets += [len(bins), *bins]
        place = (*places.in_page(groups, feature), features.bits[feature])
        sides = (junctions.thresholds, np.where(is_flipped, missing_bins, -1), left_set)
        fields = np.array([junctions.left_children, *place, *sides], np.int32).T.copy()
        return cls(places, groups, shape, junctions.parents, fields.view(ROUTE)[:, 0], np.array(sets, np.int32))

    def request(self, span: int) -> PageRequest:
        return PageRequest(span, self.groups, self.places)

    def placed(self, device: Device) -> Routes:
        table = np.zeros(self.shape, _ROUTE_BYTES)
        table.put(self.entries, self.routes.view(_ROUTE_BYTES))
        on_device = device.put(table.view(ROUTE))
        # Without sets any array will do, which saves an upload.
        return Routes(on_device, device.put(self.sets) if len(self.sets) > 1 else device.empty(1, np.int32))


def split_features(parents: Sequence[Node]) -> np.ndarray:
    return np.array([node.split.feature for node in parents], np.int64)


def is_nested(parents: Sequence[Node]) -> bool:
    """Return whether one of these nodes is the child of another, so that their splits must be applied in order."""
    members = set(parents)
    return any(child in members for node in parents for child in node.children)


class Router:
    """Moves the rows of one table from nodes to their children."""

    def __init__(self, device: Device, features: FeatureTable, bins: Bins) -> None:
        self._device, self._features, self._bins = device, features, bins
        self._placed: tuple[RouteStep, Routes] | None = None

    def step(self, parents: Sequence[Node], trees: range, nodes: int, places: Places, groups: np.ndarray) -> RouteStep:
        """Return the splits of `parents` as a step on a page of `groups`. Each of `trees` has up to `nodes` nodes."""
        junctions = Junctions.of(
            [(node.tree - trees.start) * nodes + node.number for node in parents],
            [node.children[0].number for node in parents],
            [node.split for node in parents],
        )
        return RouteStep.of(junctions, (len(trees), nodes), self._features, places, groups)

    def steps(self, parents: Sequence[Node], trees: range, nodes: int) -> list[RouteStep]:
        """Pack the splits of `parents` into few steps of one page each, parents first. Only their features are read."""
        if not parents:
            return []
        features = split_features(parents)
        narrowed = self._bins.narrowed(np.array(sorted(set(features.tolist()))))
        own_groups = narrowed.places.groups_of(features).tolist()
        if len(needed := set(own_groups)) <= narrowed.page_groups:
            return [self.step(parents, trees, nodes, narrowed.places, np.array(sorted(needed), np.int32))]
        nested = is_nested(parents)
        pairs = sorted(
            zip(own_groups, parents, strict=True), key=lambda pair: (pair[1].depth if nested else 0, pair[0])
        )
        pages: list[tuple[set[int], list[Node]]] = []
        for group, parent in pairs:
            if not pages or (len(pages[-1][0]) == narrowed.page_groups and group not in pages[-1][0]):
                pages.append((set(), []))
            pages[-1][0].add(group)
            pages[-1][1].append(parent)
        return [
            self.step(splits, trees, nodes, narrowed.places, np.array(sorted(groups), np.int32))
            for groups, splits in pages
        ]

    def apply(self, steps: Sequence[RouteStep], pages: Iterator[BinPage], nodes: Buffer, sums: Buffer) -> None:
        """Apply each step with the next of `pages`, updating `nodes` (each row's node) and its word sums, `sums`."""
        for step in steps:
            next(pages).route_rows(self._table(step), nodes, sums)

    def _table(self, step: RouteStep) -> Routes:
        if self._placed is None or self._placed[0] is not step:
            self._placed = None  # The old table is freed first, to make room.
            self._placed = step, step.placed(self._device)
        return self._placed[1]
