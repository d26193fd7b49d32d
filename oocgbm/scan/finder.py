"""Finds the best splits of a level's nodes by scanning, for the grower."""

import itertools
from collections.abc import Iterator

import numpy as np

from oocgbm.scan.forcing import Forcing
from oocgbm.scan.order import ScanOrder
from oocgbm.scan.routing import Junctions
from oocgbm.scan.scanner import Scanner
from oocgbm.trees.batch import TreeBatch
from oocgbm.trees.nodes import Found, Nodes
from oocgbm_kernels.cpu.threads import compiled
from oocgbm_kernels.records import BUCKET, MAX_BUCKETS, Buffer

_MOST_USUAL_WIDTH = 127
# The tables of this many orders may be on the device together.
_MOST_ORDERS = 16
# A level with a lower share of its possible nodes would mostly clear histograms that nothing uses.
_LEAST_FULL_SHARE = 0.25


class ScanningFinder:
    """The `SplitFinder` that scans the bins, for one batch of trees. A *slot* is the room for one histogram.

    If there is room for whole histograms, each stays until its node is split, and only the smaller child is built
    from rows. Otherwise every node is built, one panel of features at a time. A tree never has more than half its
    leaves to split at once, so a slot for each leaf is enough, and so is a mask for each leaf on each of two levels.

    In a tree's first levels, its *opening*, the grower splits every node that has a split. The device then needs no
    word from the host, and scans for them all at once if it can.
    """

    def __init__(self, scanner: Scanner, batch: TreeBatch, gains: Buffer | None = None) -> None:
        self._scanner, self._batch, self._gains = scanner, batch, gains
        self._subtracts = scanner.holds_whole_histograms and scanner.slots >= batch.total_leaves
        self._usual_width = min(2 * batch.total_leaves // len(batch.trees) - 1, _MOST_USUAL_WIDTH)
        self._first_masks = (len(batch.trees) + batch.total_leaves, len(batch.trees))
        scanner.begin(batch, len(batch.trees) + 2 * batch.total_leaves)
        self._forcing = Forcing(scanner, batch) if batch.constraints.forced else None
        self._depth = 0

    def search_roots(self, nodes: Nodes) -> Found:
        roots = nodes.searches[: nodes.count]
        roots["gradient"], roots["hessian"] = self._scanner.rows.start_trees(self._batch).T
        roots["mask"] = np.arange(nodes.count)
        levels, self._scanner.busy_levels = self._levels_to_open(nodes), 1
        if levels == 1:
            return self._search(nodes, None, subtracts=False)
        nodes.number_fully(levels)
        (order,) = self._orders(nodes, subtracts=False)
        first_masks = tuple(self._first_masks[depth % 2] for depth in range(1, levels))
        self._opened = self._scanner.scan_opening(order._replace(first_masks=first_masks), self._gains)
        return self._from_opening(nodes)

    def search_children(self, nodes: Nodes, parents: np.ndarray) -> Found:
        self._depth += 1
        if len(nodes.newest) / (len(nodes.sizes) << self._depth) >= _LEAST_FULL_SHARE:
            self._scanner.busy_levels = self._depth + 1
        if self._depth < nodes.full_levels:
            return self._from_opening(nodes)
        return self._search(nodes, Junctions.of(nodes, parents), self._subtracts)

    def _levels_to_open(self, nodes: Nodes) -> int:
        """Return how many levels to scan for at once. The last trees tell which would mostly have no nodes."""
        batch, scanner = self._batch, self._scanner
        needs_host = self._forcing or nodes.rules.is_needed or batch.needs_outputs or batch.has_mixed_rules
        if needs_host or not (self._subtracts and scanner.can_open):
            return 1
        return min(scanner.busy_levels, batch.unrivalled_levels, (MAX_BUCKETS // len(batch.trees)).bit_length()) or 1

    def _from_opening(self, nodes: Nodes) -> Found:
        """Return the best splits that the opening has found for the newest nodes."""
        (searches, splits), level, each = self._opened, slice(nodes.newest.start, nodes.count), 1 << self._depth
        links = nodes.links[level]
        # Each tree has `each` places on this level, and `each - 1` on those above. Its numbers here start from that.
        places = links["number"] + (each * links["line"] + (len(nodes.sizes) - 1) * (each - 1))
        if self._depth + 1 == nodes.full_levels:
            # The host steers from here on, and so must know where the device left the histograms and masks.
            for name in ("slot", "mask"):
                nodes.searches[name][level] = searches[name][places]
        self._scanner.count_scan()
        return Found(splits.take(places))

    def _search(self, nodes: Nodes, junctions: Junctions | None, subtracts: bool) -> Found:
        """Apply `junctions` to the rows, and then search the newest nodes: in one scan, if they all fit."""
        scanner, orders, parts = self._scanner, self._orders(nodes, subtracts), []
        while some := list(itertools.islice(orders, _MOST_ORDERS)):
            parts += scanner.scan_all(some, junctions, self._gains)
            junctions = None
        found = scanner.best_of_team(Found.joined(parts))
        return self._forcing.apply(nodes, found) if self._forcing else found

    def _orders(self, nodes: Nodes, subtracts: bool) -> Iterator[ScanOrder]:
        """Give the newest nodes their masks and slots, and yield an order for as many of them as fit at a time."""
        scanner, level = self._scanner, nodes.newest
        step = MAX_BUCKETS if self._subtracts else min(scanner.slots, MAX_BUCKETS)
        slots = scanner.slots if self._subtracts else step
        tables = (nodes.links, nodes.searches, nodes.splits)
        _place_level(*tables, level.start, level.stop, self._first_masks[self._depth % 2], slots, subtracts)
        # Few different widths let the scanner reuse the calls that it has prepared.
        width = 1 << max(nodes.widest, self._usual_width).bit_length()
        for first in range(level.start, level.stop, step):
            some = slice(first, min(first + step, level.stop))
            searches, links = nodes.searches[some], nodes.links[some]
            node_buckets = np.empty((len(nodes.sizes), width), np.int32)
            buckets = np.empty(len(links) // 2 if subtracts else len(links), BUCKET)
            _list_buckets(links, searches, self._batch.table, node_buckets, buckets)
            yield ScanOrder(nodes, node_buckets, buckets, searches, links)


@compiled
def _place_level(
    links: np.ndarray,
    searches: np.ndarray,
    splits: np.ndarray,
    first: int,
    stop: int,
    first_mask: int,
    slots: int,
    subtracts: bool,
) -> None:
    """Give nodes [first, stop) a mask and a slot each, in place of the parent's that each starts with.

    If it `subtracts`, the larger of two siblings keeps the parent's slot. Otherwise the nodes take `slots` in turn.
    """
    for index in range(stop - first):
        search = searches[first + index]
        search.parent_mask, search.mask, search.sibling_slot = search.mask, first_mask + index, -1
        if not subtracts:
            search.slot = index % slots
    if subtracts:
        is_used, free = np.zeros(slots, np.bool_), 0
        for left in range(first, stop, 2):
            is_used[searches[left].slot] = True
        for left in range(first, stop, 2):
            split = splits[links[left].parent]
            side = int(2 * split.left_rows > split.rows)
            smaller, larger = searches[left + side], searches[left + 1 - side]
            while is_used[free]:
                free += 1
            smaller.slot, larger.sibling_slot, larger.parent_rows, free = free, free, split.rows, free + 1


@compiled
def _list_buckets(
    links: np.ndarray, searches: np.ndarray, trees: np.ndarray, node_buckets: np.ndarray, buckets: np.ndarray
) -> None:
    """Give a bucket to each search whose histogram is built from rows. One that subtracts gets its sibling's."""
    node_buckets.fill(-1)
    count = 0
    for index, search in enumerate(searches):
        if search.sibling_slot >= 0:
            search.bucket = index // 2
        else:
            link, bucket, tree = links[index], buckets[count], trees[links[index].line]
            node_buckets[link.line, link.number] = search.bucket = count
            bucket.slot, bucket.largest, count = search.slot, tree.largest, count + 1
            bucket.gradient_scale, bucket.hessian_scale = tree.gradient_scale, tree.hessian_scale
