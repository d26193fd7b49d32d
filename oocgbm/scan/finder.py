"""Finds nodes' best splits by scanning: a level at a time for the grower, or all the nodes of whole trees at once."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from oocgbm.scan.order import NodeSearch, ScanOrder
from oocgbm.scan.scanner import Scanner, unused
from oocgbm.trees.batch import TreeBatch
from oocgbm.trees.nodes import GrownTree, Node, Split
from oocgbm_kernels.records import MAX_BUCKETS, Buffer


class _Held(NamedTuple):
    """The numbers of a searched node's histogram slot, and of the mask of the features that had a valid split there."""

    slot: int
    mask: int


class _Search(NamedTuple):
    node: Node
    parent_mask: int
    parent: Node | None = None
    sibling: Node | None = None
    """If this and `parent` are set, the node's histogram is the parent's minus the sibling's."""


class ScanningFinder:
    """The `SplitFinder` that scans the bins, for one batch of trees. A *slot* is the room for one histogram.

    If there is room for whole histograms, each stays until its node is split, and only the smaller child is built
    from rows. Otherwise every node is built, one panel of features at a time. A tree never has more than half its
    leaves to split at once, so a slot for each leaf is enough.
    """

    def __init__(self, scanner: Scanner, batch: TreeBatch, gains: Buffer | None = None) -> None:
        self._scanner, self._batch, self._gains = scanner, batch, gains
        self._subtracts = scanner.holds_whole_histograms and scanner.slots >= batch.total_leaves
        self._held: dict[Node, _Held] = {}
        self._node_count = 1
        self._masks = range(len(batch.trees), 2 * (batch.total_leaves + len(batch.trees)))
        scanner.begin(batch, self._masks.stop)

    def search_roots(self, roots: Sequence[Node]) -> list[Split]:
        for root, totals in zip(roots, self._scanner.rows.start_trees(self._batch), strict=True):
            root.totals = totals
        return self._search([_Search(root, root.tree - self._batch.trees.start) for root in roots], [])

    def search_children(self, parents: Sequence[Node]) -> list[Split]:
        self._held = {parent: self._held[parent] for parent in parents}
        self._node_count = max(self._node_count, *(parent.children[1].number + 1 for parent in parents))
        searches = []
        for parent in parents:
            (left, right), mask = parent.children, self._held[parent].mask
            larger = left if 2 * parent.split.left_rows > parent.split.rows else right
            for child, sibling in ((left, right), (right, left)):
                subtracts = self._subtracts and child is larger
                searches.append(_Search(child, mask, parent, sibling) if subtracts else _Search(child, mask))
        return self._search(searches, parents)

    def _search(self, searches: list[_Search], parents: Sequence[Node]) -> list[Split]:
        """Send the rows of `parents` to their children, then find each search's best split: in one scan if all fit."""
        slots, held = self._scanner.slots, self._held
        free_masks = unused(self._masks, {place.mask for place in held.values()})
        free_slots = unused(range(slots), {place.slot for place in held.values()})
        step = MAX_BUCKETS if self._subtracts else min(slots, MAX_BUCKETS)
        for index, (node, _, parent, _) in enumerate(searches):
            slot = held[parent].slot if parent else next(free_slots) if self._subtracts else index % step
            held[node] = _Held(slot, next(free_masks))
        splits = []
        for first in range(0, len(searches), step):
            order = self._order(searches[first : first + step])
            splits += self._scanner.scan(order, parents if first == 0 else (), self._gains)
        return self._scanner.best_of_team(splits)

    def _order(self, searches: list[_Search]) -> ScanOrder:
        order, held = ScanOrder(self._batch, self._node_count), self._held
        buckets = {node: order.build([node], held[node].slot) for node, _, parent, _ in searches if not parent}
        for node, parent_mask, parent, sibling in searches:
            slot, mask = held[node]
            if parent and sibling:
                subtraction = {"sibling_slot": held[sibling].slot, "parent_rows": parent.split.rows}
                order.searches.append(NodeSearch(node, slot, buckets[sibling], parent_mask, mask, **subtraction))
            else:
                order.searches.append(NodeSearch(node, slot, buckets[node], parent_mask, mask))
        return order


class Question(NamedTuple):
    """A node for `survey` to search. It tries the features of mask `parent_mask`, and records valid ones in `mask`."""

    node: Node
    parent_mask: int
    mask: int
    gain_line: int = 0
    """The line of `gains` in which the search raises each feature's best gain."""


def survey(
    scanner: Scanner, batch: TreeBatch, trees: Sequence[GrownTree], questions: Sequence[Question], gains: Buffer
) -> dict[Node, Split]:
    """Return the best split of each node in `questions`, from one scan. The nodes are those of grown `trees`.

    Only the lowest nodes get their histograms from rows, and those add up to the others. So `questions` must hold both
    of a node's children or neither, and each row must be at or below the nodes asked about. Call `scanner.begin(batch,
    ...)` first. `gains` is as in `Scanner.scan`.
    """
    questions = sorted(questions, key=lambda question: question.node.depth)
    asked = {question.node for question in questions}
    order = ScanOrder(batch, max(len(tree.nodes) for tree in trees))
    slots: dict[Node, int] = {}
    for node, *_ in questions:
        if not asked.intersection(node.children):
            slots[node] = order.build(node.subtree(), len(slots))
    for node, *_ in reversed(questions):
        if node not in slots:
            slots[node] = len(slots)
            order.sums.append((slots[node], slots[node.children[0]], slots[node.children[1]]))
    for _, level in itertools.groupby(questions, lambda question: question.node.depth):
        order.level_starts.add(len(order.searches))
        for node, parent_mask, mask, gain_line in level:
            order.searches.append(NodeSearch(node, slots[node], slots[node], parent_mask, mask, gain_line))
    splits = scanner.best_of_team(scanner.scan(order, gains=gains))
    return dict(zip((question.node for question in questions), splits, strict=True))
