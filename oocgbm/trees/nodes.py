"""The nodes and splits of a tree while it grows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from oocgbm_kernels.records import BY_THRESHOLD, HIGHEST_CATEGORIES, LOWEST_CATEGORIES, NO_FEATURE
from oocgbm_kernels.rules import SplitRules


class Split(NamedTuple):
    """A node's best split, as a kernel found it. Its gradient and hessian sums are scaled by `Scale.histogram`."""

    gain: float
    left_gradient: int
    left_hessian: int
    left_rows: int
    gradient: int
    hessian: int
    rows: int
    feature: int
    threshold: int
    missing_left: int
    kind: int = BY_THRESHOLD
    categories: tuple[int, ...] = ()
    """The bins that a categorical split sends left, in ascending order. It is empty for a numerical split."""

    @property
    def cut(self) -> "Cut":
        return Cut(self.feature, self.threshold, self.missing_left, self.categories)

    @property
    def is_on_many_categories(self) -> bool:
        return self.kind in (LOWEST_CATEGORIES, HIGHEST_CATEGORIES)

    def rules_for_children(self, rules: SplitRules) -> SplitRules:
        return rules.for_many_categories() if self.is_on_many_categories else rules


class Cut(NamedTuple):
    """The part of a split that decides which side each row goes to."""

    feature: int
    threshold: int
    missing_left: int
    categories: Sequence[int]


UNSEARCHED = Split(0.0, 0, 0, 0, 0, 0, 0, NO_FEATURE, 0, 0)


class Limits(NamedTuple):
    """What a node inherits from the splits above: bounds on its value, its allowed features, and its random seed."""

    lower: float = -math.inf
    upper: float = math.inf
    sets: frozenset[int] | None = None
    """Which sets of `interaction_constraints` hold all the features split on above the node. None without any sets."""
    path: tuple[int, ...] = ()
    """The seed of the node's draws, if it makes any: its tree's number, then 0 (left) or 1 for each step down."""

    def clip(self, output: float) -> float:
        return min(max(output, self.lower), self.upper)


@dataclass(eq=False, slots=True)
class Node:
    """A node of a growing tree. Nodes compare by identity."""

    tree: int
    """The number of the node's tree among those of the round."""
    number: int
    """The node's index in its tree, as row state records it. The root is 0; a right child is its sibling's plus 1."""
    depth: int
    output: float = 0.0
    totals: tuple[int, int] = (0, 0)
    """The node's sums of gradients and hessians, times `Scale.histogram`. Each feature's bins add up to these."""
    limits: Limits = Limits()  # noqa: RUF009 (a tuple)
    split: Split = UNSEARCHED
    children: "tuple[Node, ...]" = ()
    """The left and right child, set once the node's rows are about to be sent to them."""

    def subtree(self) -> "list[Node]":
        """Return this node and all the nodes below it, level by level."""
        nodes = [self]
        for node in nodes:
            nodes.extend(node.children)
        return nodes


@dataclass(eq=False)
class GrownTree:
    """A tree whose shape is final, before its leaves have their values."""

    nodes: list[Node]
    """All nodes, indexed by `Node.number`. Some lie below the leaves: they were searched, but not kept in the tree."""
    splits: list[Node]
    """The inner nodes, in the order of best-first growth."""
    leaves: list[Node]
    """The leaves, in the order in which LightGBM numbers them."""
    unapplied: list[Node] = field(default_factory=list)
    """The inner nodes whose training rows have not been sent to their children yet."""

    @cached_property
    def leaf_of_each_node(self) -> list[int]:
        """For each node, the number of the leaf at or above it. An inner node, where no row stays, has 0."""
        leaf_of = [0] * len(self.nodes)
        for index, leaf in enumerate(self.leaves):
            for node in leaf.subtree() if leaf.children else (leaf,):
                leaf_of[node.number] = index
        return leaf_of


class Round(NamedTuple):
    """The trees that one round grew, and what each of their nodes adds to the scores."""

    trees: list[GrownTree]
    node_values: np.ndarray
    """What a row that ends in each node adds to its score, as float64 [trees, nodes]."""

    @property
    def splits(self) -> list[Node]:
        return [node for tree in self.trees for node in tree.splits]
