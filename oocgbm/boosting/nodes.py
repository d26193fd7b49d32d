"""A tree while it grows."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from oocgbm_kernels.records import NO_FEATURE


class Split(NamedTuple):
    """A node's best split. Sums are in the tree's histogram scale. The fields are those of `records.SPLIT`."""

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

    @property
    def cut(self) -> tuple[int, int, int]:
        """What decides where the rows go."""
        return self.feature, self.threshold, self.missing_left


UNSEARCHED = Split(0.0, 0, 0, 0, 0, 0, 0, NO_FEATURE, 0, 0)


@dataclass(eq=False, slots=True)
class Node:
    tree: int
    """Which of the round's trees it belongs to."""
    number: int
    """What the row state calls it. The root is 0, and siblings are neighbours."""
    depth: int
    output: float = 0.0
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
