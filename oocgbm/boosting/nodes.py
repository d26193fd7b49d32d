"""A tree while it grows."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple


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


@dataclass(eq=False, slots=True)
class Node:
    tree: int
    """Which of the round's trees it belongs to."""
    number: int
    """What the row state calls it. The root is 0, and siblings are neighbours."""
    depth: int
    output: float = 0.0
    split: Split = field(init=False)
    """Set once the node has been searched."""
    children: "tuple[Node, ...]" = ()
    """Set once its rows are, or are about to be, sent left and right."""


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
            below = [leaf]
            for node in below:
                leaf_of[node.number] = index
                below.extend(node.children)
        return leaf_of
