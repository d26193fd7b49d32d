"""Leaf-wise growth in batches.

Growing one leaf at a time would cost a scan per leaf. Instead, best-first growth is *replayed* on the splits that
are known, and one scan searches the children of every node that the replay splits. Searching more nodes only adds
rivals, so a node that drops out of the replay never returns; and once the replay meets no unsearched node, it is
the tree that one-at-a-time growth gives. That takes about as many scans as the tree is deep.
"""

import dataclasses
import heapq
from collections.abc import Sequence
from typing import Protocol

from oocgbm.trees.batch import TreeBatch, TreeSpec
from oocgbm.trees.nodes import GrownTree, Node, Split
from oocgbm_kernels.records import NO_FEATURE
from oocgbm_kernels.rules import EPSILON, SplitRules, plain_output, smoothed_output


class SplitFinder(Protocol):
    """Answers "what is the best split of each of these nodes?", wherever the rows and bins may be."""

    def search_roots(self, roots: Sequence[Node]) -> Sequence[Split]:
        """Put every row in the roots, set each root's `totals`, and return each root's best split."""

    def search_children(self, parents: Sequence[Node]) -> Sequence[Split]:
        """Send the parents' rows to their children, and return the best split of each left and right child in turn.

        A node that was searched before, and is not among `parents`, will never be a parent later.
        """


class _GrowingTree:
    """One tree while it grows: the nodes whose best splits are known, from which `replay` picks the tree's shape."""

    def __init__(self, tree: int, spec: TreeSpec) -> None:
        self._settings, self._rules = spec.settings, spec.settings.rules
        self._scales, self._node_rules = spec.scales, spec.node_rules
        self.root = Node(tree, 0, 0, limits=spec.node_rules.of_root)
        self._nodes = [self.root]

    def record(self, node: Node, split: Split) -> None:
        node.split = split
        if node is self.root:
            node.output = self._plain_output(*node.totals, 2 * EPSILON, self._rules)

    def replay(self) -> GrownTree:
        """Build a tree from the splits found so far, highest gain first. Ties go to the lower feature, then leaf."""
        splits: list[Node] = []
        leaves = [self.root]
        open_leaves: list[tuple[float, int, int]] = []
        new_leaves: tuple[int, ...] = (0,)
        for last_leaf in range(1, self._settings.leaves):
            for index in new_leaves:
                if (split := leaves[index].split).feature != NO_FEATURE:
                    heapq.heappush(open_leaves, (-split.gain, split.feature, index))
            if not open_leaves:
                break
            index = heapq.heappop(open_leaves)[2]
            node = leaves[index]
            splits.append(node)
            # A node without children yet stands in for both of them, and neither can be split further.
            leaves[index], right = node.children or (node, node)
            leaves.append(right)
            new_leaves = (index, last_leaf) if node.children else ()
        return GrownTree(self._nodes, splits, leaves)

    def open_parents(self) -> list[Node]:
        """Add children to the nodes newly split by `replay`, if the children may split too. Return those nodes."""
        deepest = self._settings.max_depth - 2 if self._settings.max_depth > 0 else self._settings.leaves
        not_last = self.replay().splits[: self._settings.leaves - 2]
        return self._with_children([node for node in not_last if not node.children and node.depth <= deepest])

    def finish(self) -> GrownTree:
        unapplied = self._with_children([node for node in self.replay().splits if not node.children])
        return dataclasses.replace(self.replay(), unapplied=unapplied)

    def _with_children(self, parents: list[Node]) -> list[Node]:
        for parent in parents:
            split = parent.split
            left = (split.left_gradient, split.left_hessian, split.left_rows)
            right = (split.gradient - left[0], split.hessian - left[1], split.rows - left[2])
            outputs = [self._child_output(parent, *side) for side in (left, right)]
            limits = self._node_rules.of_children(parent, outputs)
            for side, output, own in zip((left, right), outputs, limits, strict=True):
                self._nodes.append(Node(parent.tree, len(self._nodes), parent.depth + 1, output, side[:2], own))
            parent.children = tuple(self._nodes[-2:])
        return parents

    def _child_output(self, parent: Node, gradient: int, hessian: int, rows: int) -> float:
        if not (self._rules.path_smooth or self._rules.is_monotone):
            return 0.0  # Only path smoothing and monotone constraints use a node's value in the search.
        output = self._plain_output(gradient, hessian, EPSILON, parent.split.rules_for_children(self._rules))
        return parent.limits.clip(smoothed_output(output, rows, parent.output, self._rules))

    def _plain_output(self, gradient: int, hessian: int, guard: float, rules: SplitRules) -> float:
        gradient_scale, hessian_scale = self._scales.gradient.histogram, self._scales.hessian.histogram
        return plain_output(gradient / gradient_scale, hessian / hessian_scale + guard, rules)


def grow_trees(finder: SplitFinder, batch: TreeBatch) -> list[GrownTree]:
    """Grow the batch's trees side by side, so that they share each scan."""
    growing = {tree: _GrowingTree(tree, batch.specs[tree]) for tree in batch.trees}
    nodes = [tree.root for tree in growing.values()]
    splits = finder.search_roots(nodes)
    while True:
        for node, split in zip(nodes, splits, strict=True):
            growing[node.tree].record(node, split)
        parents = [parent for tree in growing.values() for parent in tree.open_parents()]
        if not parents:
            break
        nodes = [child for parent in parents for child in parent.children]
        splits = finder.search_children(parents)
    return [tree.finish() for tree in growing.values()]
