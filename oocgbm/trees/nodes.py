"""A tree while it grows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from oocgbm_kernels.records import BY_THRESHOLD, HIGHEST_CATEGORIES, LOWEST_CATEGORIES, NO_FEATURE
from oocgbm_kernels.rules import SplitRules


class Split(NamedTuple):
    """A node's best split. Sums are in the tree's histogram scale. All but `categories` is `records.SPLIT`."""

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
    """The bins that go left, in ascending order, unless the split is by threshold."""

    @property
    def cut(self) -> "Cut":
        return Cut(self.feature, self.threshold, self.missing_left, self.categories)

    @property
    def is_on_many_categories(self) -> bool:
        return self.kind in (LOWEST_CATEGORIES, HIGHEST_CATEGORIES)

    def rules_for_children(self, rules: SplitRules) -> SplitRules:
        return rules.for_many_categories() if self.is_on_many_categories else rules


class Cut(NamedTuple):
    """What decides where a split's rows go."""

    feature: int
    threshold: int
    missing_left: int
    categories: Sequence[int]


UNSEARCHED = Split(0.0, 0, 0, 0, 0, 0, 0, NO_FEATURE, 0, 0)


class Limits(NamedTuple):
    """What a node inherits from the splits above it. See `node_rules`."""

    lower: float = -math.inf
    upper: float = math.inf
    sets: frozenset[int] | None = None
    """The interaction constraints that hold every feature above it; None if there are none."""
    path: tuple[int, ...] = ()
    """Its tree's number in the model, and then 0 or 1 for each turn. Empty unless nodes draw."""

    def clip(self, output: float) -> float:
        return min(max(output, self.lower), self.upper)


@dataclass(eq=False, slots=True)
class Node:
    tree: int
    """Which of the round's trees it belongs to."""
    number: int
    """What the row state calls it. The root is 0, and siblings are neighbours."""
    depth: int
    output: float = 0.0
    totals: tuple[int, int] = (0, 0)
    """Its gradient and hessian in the histogram scale, which each feature's bins must add up to."""
    limits: Limits = Limits()  # noqa: RUF009 (a tuple)
    split: Split = UNSEARCHED
    children: "tuple[Node, ...]" = ()
    """Set once its rows are, or are about to be, sent left and right."""

    def subtree(self) -> "list[Node]":
        """This node and all below it, level by level."""
        nodes = [self]
        for node in nodes:
            nodes.extend(node.children)
        return nodes


@dataclass(eq=False)
class GrownTree:
    nodes: list[Node]
    """By number. It includes nodes below the leaves, which were tried and did not make it into the tree."""
    splits: list[Node]
    """The inner nodes, in the order of best-first growth."""
    leaves: list[Node]
    """In LightGBM's order."""
    unapplied: list[Node] = field(default_factory=list)
    """The inner nodes whose training rows have not been sent to their children yet."""

    @cached_property
    def leaf_of_each_node(self) -> list[int]:
        """For the leaves and all nodes below them. The inner nodes, where no row stays, get 0."""
        leaf_of = [0] * len(self.nodes)
        for index, leaf in enumerate(self.leaves):
            for node in leaf.subtree():
                leaf_of[node.number] = index
        return leaf_of


class Round(NamedTuple):
    """A finished round's trees."""

    trees: list[GrownTree]
    node_values: np.ndarray
    """float64 [trees, nodes]: what a row that ends in a node adds to its score."""

    @property
    def splits(self) -> list[Node]:
        return [node for tree in self.trees for node in tree.splits]
