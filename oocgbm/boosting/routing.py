"""Sends rows down splits: the kernels' tables for that, and the pages that they need."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from oocgbm.boosting.nodes import Node
from oocgbm.streaming.bins import GROUP_BITS, Bins
from oocgbm_kernels import Device
from oocgbm_kernels.records import ROUTE, Buffer, Page
from oocgbm_storage import MISSING_NAN, FeatureTable


class RouteStep(NamedTuple):
    groups: np.ndarray
    """The groups that the step's page must hold."""
    shape: tuple[int, int]
    """Trees and nodes. A table of that shape for every step at once could outgrow any budget."""
    entries: np.ndarray
    """Where in that table, flattened, each of `routes` goes."""
    routes: np.ndarray


class Router:
    def __init__(self, device: Device, features: FeatureTable, bins: Bins) -> None:
        self._device, self._features, self._bins = device, features, bins
        self._placed: tuple[RouteStep, Buffer] | None = None

    def groups_of(self, parents: Sequence[Node]) -> np.ndarray:
        """The group that each split reads."""
        return self._bins.places.first_bits[[node.split.feature for node in parents]] // GROUP_BITS

    def step(self, parents: Sequence[Node], trees: range, nodes: int, groups: np.ndarray) -> RouteStep:
        """Applies the splits of `parents` from a page of `groups`. No node's number is `nodes` or more."""
        entries, routes = np.empty(0, np.int64), np.empty(0, ROUTE)
        if parents:
            facts = [(node.tree, node.number, node.children[0].number, *node.split.cut) for node in parents]
            tree, number, left_child, feature, threshold, missing_left = np.array(facts).T
            features, places = self._features, self._bins.places
            group, bit_offset = np.divmod(places.first_bits[feature], GROUP_BITS)
            missing_bin = np.where(features.missing[feature] == MISSING_NAN, features.num_bins[feature] - 1, -1)
            place = (np.searchsorted(groups, group), places.group_widths[group], bit_offset, features.bits[feature])
            fields = np.stack([left_child, *place, threshold, missing_bin, missing_left], axis=1).astype(np.int32)
            entries, routes = (tree - trees.start) * nodes + number, fields.view(ROUTE)[:, 0]
        return RouteStep(groups, (len(trees), nodes), entries, routes)

    def steps(self, parents: Sequence[Node], trees: range, nodes: int) -> list[RouteStep]:
        """Applies the splits of `parents`, upper ones first, from as few pages as that order allows."""
        members = set(parents)
        nested = any(child in members for node in parents for child in node.children)
        pairs = sorted(
            zip(self.groups_of(parents).tolist(), parents, strict=True),
            key=lambda pair: (pair[1].depth if nested else 0, pair[0]),
        )
        pages: list[tuple[set[int], list[Node]]] = []
        for group, parent in pairs:
            if not pages or (len(pages[-1][0]) == self._bins.page_groups and group not in pages[-1][0]):
                pages.append((set(), []))
            pages[-1][0].add(group)
            pages[-1][1].append(parent)
        return [self.step(splits, trees, nodes, np.array(sorted(groups), np.int32)) for groups, splits in pages]

    def apply(self, steps: Sequence[RouteStep], pages: Iterator[Page], nodes: Buffer) -> None:
        for step in steps:
            self._device.kernels.route_rows(next(pages), self._table(step), nodes)

    def _table(self, step: RouteStep) -> Buffer:
        if self._placed is None or self._placed[0] is not step:
            self._placed, table = None, np.zeros(step.shape, ROUTE)
            table.reshape(-1)[step.entries] = step.routes
            self._placed = step, self._device.put(table)
        return self._placed[1]
