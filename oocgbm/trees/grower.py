"""Leaf-wise growth in batches.

Growing one leaf at a time would cost a scan per leaf. Instead, best-first growth is *replayed* on the splits that
are known, and one scan searches the children of every node that the replay splits. Searching more nodes only adds
rivals, so a node that drops out of the replay never returns; and once the replay meets no unsearched node, it is
the tree that one-at-a-time growth gives. That takes about as many scans as the tree is deep.
"""

from typing import Protocol

import numpy as np

from oocgbm.trees.batch import TreeBatch
from oocgbm.trees.nodes import Found, GrownTrees, Nodes
from oocgbm_kernels.cpu.threads import compiled, inlined
from oocgbm_kernels.records import NO_FEATURE


class SplitFinder(Protocol):
    """Answers "what is the best split of each of `nodes.newest`?", wherever the rows and bins may be."""

    def search_roots(self, nodes: Nodes) -> Found:
        """Put every row in the roots, write the roots' sums into `nodes.searches`, and return their best splits."""

    def search_children(self, nodes: Nodes, parents: np.ndarray) -> Found:
        """Send the rows of `parents` to their children, and return the best split of each left and right child in turn.

        The parents are among the nodes of the last search. The others of those will never be parents.
        """


def grow_trees(finder: SplitFinder, batch: TreeBatch) -> GrownTrees:
    """Grow the batch's trees side by side, so that they share each scan."""
    nodes, splittable = Nodes(batch), np.zeros(len(batch.trees), np.int64)
    nodes.record(finder.search_roots(nodes))
    while True:
        parents = _choose_parents(nodes.links, nodes.splits, batch.table, splittable, nodes.newest.start, nodes.count)
        if not len(parents):
            break
        nodes.add_children(parents)
        nodes.record(finder.search_children(nodes, parents))
    inner = [_replay(nodes.links, nodes.splits, root, own.leaves - 1) for root, (own, *_) in enumerate(batch.own_specs)]
    for node, gain in nodes.forced_gains.items():
        nodes.splits["gain"][node] = gain
    return finish_trees(nodes, inner)


def finish_trees(nodes: Nodes, inner: list[np.ndarray]) -> GrownTrees:
    """Return the trees in which the `inner` nodes are split, in that order. Those without children get them here."""
    every = np.concatenate(inner)
    unapplied = every[nodes.links["left"][every] == 0]
    nodes.add_children(unapplied, are_searched=False)
    leaves = [_number_leaves(nodes.links, root, own) for root, own in enumerate(inner)]
    node_leaves = np.zeros((len(inner), nodes.widest), np.int32)
    _find_leaves(nodes.links, nodes.count, node_leaves)
    return GrownTrees(nodes, inner, leaves, unapplied, node_leaves)


@compiled
def _choose_parents(
    links: np.ndarray, splits: np.ndarray, trees: np.ndarray, splittable: np.ndarray, first: int, stop: int
) -> np.ndarray:
    """Return those of the newly searched nodes [first, stop) whose children are worth searching.

    The nodes are in the order of their trees. `splittable` counts each tree's nodes with a split, and is updated.
    """
    is_chosen, line = np.zeros(stop - first, np.bool_), np.int64(-1)
    for node in range(first, stop):
        splittable[links[node].line] += splits[node].feature != NO_FEATURE
    for node in range(first, stop):
        tree = trees[links[node].line]
        if splits[node].feature == NO_FEATURE or links[node].depth > tree.deepest_parent:
            continue
        # While the tree has room for every known split and one more, a replay would take them all.
        if splittable[links[node].line] <= tree.leaves - 2:
            is_chosen[node - first] = True
        elif line != links[node].line:
            line = np.int64(links[node].line)
            for taken in _replay(links, splits, line, tree.leaves - 2):
                if taken >= first:
                    is_chosen[taken - first] = True
    parents, count = np.empty(stop - first, np.int64), 0
    for node in range(first, stop):
        parents[count], count = node, count + is_chosen[node - first]
    return parents[:count]


@inlined
def _precedes(splits: np.ndarray, node_of_leaf: np.ndarray, leaf: int, other_leaf: int) -> bool:
    """Return whether one leaf is split before another: by the higher gain, then the lower feature, then leaf."""
    one, other = splits[node_of_leaf[leaf]], splits[node_of_leaf[other_leaf]]
    if one.gain != other.gain:
        return one.gain > other.gain
    return one.feature < other.feature if one.feature != other.feature else leaf < other_leaf


@compiled
def _replay(links: np.ndarray, splits: np.ndarray, root: int, most_splits: int) -> np.ndarray:
    """Return the nodes below `root` that best-first growth splits, in order, going by the splits found so far."""
    most_splits = min(most_splits, len(links))
    taken, node_of_leaf = np.empty(most_splits, np.int64), np.empty(most_splits + 1, np.int64)
    heap, waiting = np.zeros(most_splits + 1, np.int64), int(splits[root].feature != NO_FEATURE)
    node_of_leaf[0], count = root, 0
    while waiting and count < most_splits:
        # The best leaf leaves the top of the heap, and the last one sinks from there.
        best, waiting, place = heap[0], waiting - 1, 0
        while 2 * place + 1 < waiting:
            below = 2 * place + 1
            below += below + 1 < waiting and _precedes(splits, node_of_leaf, heap[below + 1], heap[below])
            if _precedes(splits, node_of_leaf, heap[waiting], heap[below]):
                break
            heap[place], place = heap[below], below
        heap[place], taken[count], count = heap[waiting], node_of_leaf[best], count + 1

        left = links[node_of_leaf[best]].left
        for side in range(2 if left else 0):
            leaf = count if side else best
            node_of_leaf[leaf] = left + side
            if splits[left + side].feature != NO_FEATURE:
                place, waiting = waiting, waiting + 1
                while place and _precedes(splits, node_of_leaf, leaf, heap[(place - 1) // 2]):
                    heap[place], place = heap[(place - 1) // 2], (place - 1) // 2
                heap[place] = leaf
    return taken[:count]


@compiled
def _number_leaves(links: np.ndarray, root: int, inner: np.ndarray) -> np.ndarray:
    """Set the `place` of a tree's nodes, and return its leaves. A left child keeps its parent's number as a leaf."""
    leaves = np.empty(len(inner) + 1, np.int64)
    leaves[0], links[root].place = root, ~0
    for index, node in enumerate(inner):
        leaf, left = ~links[node].place, links[node].left
        links[node].place, links[left].place, links[left + 1].place = index, ~leaf, ~(index + 1)
        leaves[leaf], leaves[index + 1] = left, left + 1
    return leaves


@compiled
def _find_leaves(links: np.ndarray, count: int, node_leaves: np.ndarray) -> None:
    """Fill `GrownTrees.node_leaves`. A node below a leaf gets that leaf's `place`."""
    for link in links[:count]:
        if link.parent >= 0 and links[link.parent].place < 0:
            link.place = links[link.parent].place
        node_leaves[link.line, link.number] = max(~link.place, 0)
