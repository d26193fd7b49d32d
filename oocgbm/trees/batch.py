"""The trees of a round that grow together, and so share each scan."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from oocgbm.trees.fixed_point import TreeScales
from oocgbm.trees.node_rules import Constraints, NodeRules
from oocgbm.trees.settings import TreeSettings
from oocgbm_kernels.records import Bag


class TreeSpec(NamedTuple):
    """The settings, scales, features, bag of rows and node rules with which one tree is grown."""

    settings: TreeSettings
    scales: TreeScales
    features: np.ndarray
    bag: Bag
    node_rules: NodeRules


@dataclass(frozen=True)
class TreeBatch:
    """Consecutive trees of a round. A round has one tree for each class of each model, in the order of the models."""

    trees: range
    specs: Sequence[TreeSpec]
    """A spec for every tree of the round, not only for this batch, so that a tree's number is its index."""
    constraints: Constraints

    @cached_property
    def own_specs(self) -> Sequence[TreeSpec]:
        return self.specs[self.trees.start : self.trees.stop]

    @cached_property
    def has_mixed_rules(self) -> bool:
        return len({spec.settings.rules for spec in self.own_specs}) > 1

    @cached_property
    def draws_by_node(self) -> bool:
        return any(spec.settings.sampling.draws_by_node for spec in self.own_specs)

    @cached_property
    def histogram_scales(self) -> list[list[float]]:
        return self.scale_table("histogram").tolist()

    @cached_property
    def total_leaves(self) -> int:
        """The most leaves that the batch's trees can have between them."""
        return sum(spec.settings.leaves for spec in self.own_specs)

    def scale_table(self, which: Literal["histogram", "leaf"]) -> np.ndarray:
        """Return float32 [trees, 2]: each tree's gradient and hessian factors, from the `Scale` field `which`."""
        return np.array([[getattr(scale, which) for scale in spec.scales] for spec in self.own_specs], np.float32)
