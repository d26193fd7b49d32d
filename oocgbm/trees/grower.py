"""Leaf-wise growth in batches.

Growing one leaf at a time would cost a scan per leaf. Instead, best-first growth is *replayed* on the splits that
are known, and one scan searches the children of every node that the replay splits. Searching more nodes only adds
rivals, so a node that drops out of the replay never returns; and once the replay meets no unsearched node, it is
the tree that one-at-a-time growth gives. That takes about as many scans as the tree is deep.
"""

import heapq
from collections.abc import Iterable, Sequence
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
    """One tree while it grows: the nodes whose best splits are known, from which `_replay` picks the tree's shape."""

    def __init__(self, tree: int, spec: TreeSpec) -> None:
        self._settings, self._rules = spec.settings, spec.settings.rules
        self._scales, self._node_rules = spec.scales, spec.node_rules
        self.root = Node(tree, 0, 0, limits=spec.node_rules.of_root)
        self._nodes = [self.root]
        self._splittable: list[Node] = []
        # Only path smoothing and monotone constraints use a node's value in the search.
        self._needs_outputs = bool(self._rules.path_smooth or self._rules.is_monotone)

    def record(self, node: Node, split: Split) -> None:
        node.split = split
        if split.feature != NO_FEATURE:
            self._splittable.append(node)
        if node is self.root:
            node.output = self._plain_output(*node.totals, 2 * EPSILON, self._rules)

    def open_parents(self) -> list[Node]:
        """Add children to the nodes newly split by `_replay`, if the children may split too. Return those nodes."""
        deepest = self._settings.max_depth - 2 if self._settings.max_depth > 0 else self._settings.leaves
        parents = [node for node in self._splittable if not node.children and node.depth <= deepest]
        # While the tree has room for every known split and one more, a replay would take them all.
        if parents and len(self._splittable) > (all_but_last := self._settings.leaves - 2):
            taken = self._replay(all_but_last)
            parents = [node for node in parents if node in taken]
        return self._with_children(sorted(parents, key=lambda node: -node.split.gain))

    def finish(self) -> GrownTree:
        taken = self._replay(self._settings.leaves - 1)
        unapplied = self._with_children([node for node in taken if not node.children])
        leaves = [self.root]
        for node, leaf in taken.items():
            leaves[leaf], right = node.children
            leaves.append(right)
        return GrownTree(self._nodes, list(taken), leaves, unapplied)

    def _replay(self, most_splits: int) -> dict[Node, int]:
        """Take the splits found so far, highest gain first. Ties go to the lower feature, then leaf.

        Returns the nodes that are split, in order, each with the number that it had as a leaf.
        """
        taken: dict[Node, int] = {}
        open_leaves: list[tuple[float, int, int, Node]] = []
        new_leaves: Iterable[tuple[int, Node]] = [(0, self.root)]
        for last_leaf in range(1, most_splits + 1):
            for leaf, node in new_leaves:
                if (split := node.split).feature != NO_FEATURE:
                    heapq.heappush(open_leaves, (-split.gain, split.feature, leaf, node))
            if not open_leaves:
                break
            _, _, leaf, node = heapq.heappop(open_leaves)
            taken[node] = leaf
            new_leaves = ((leaf, node.children[0]), (last_leaf, node.children[1])) if node.children else ()
        return taken

    def _with_children(self, parents: list[Node]) -> list[Node]:
        for parent in parents:
            split, number, depth = parent.split, len(self._nodes), parent.depth + 1
            left = (split.left_gradient, split.left_hessian)
            right = (split.gradient - left[0], split.hessian - left[1])
            outputs = (0.0, 0.0)
            if self._needs_outputs:
                outputs = (
                    self._child_output(parent, *left, split.left_rows),
                    self._child_output(parent, *right, split.rows - split.left_rows),
                )
            limits = self._node_rules.of_children(parent, outputs)
            parent.children = (
                Node(parent.tree, number, depth, outputs[0], left, limits[0]),
                Node(parent.tree, number + 1, depth, outputs[1], right, limits[1]),
            )
            self._nodes += parent.children
        return parents

    def _child_output(self, parent: Node, gradient: int, hessian: int, rows: int) -> float:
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
