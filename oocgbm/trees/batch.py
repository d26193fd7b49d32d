"""The trees of a round that grow together."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from oocgbm.trees.fixed_point import TreeScales
from oocgbm.trees.node_rules import NodeRules
from oocgbm_kernels.records import Bag
from oocgbm_kernels.rules import SplitRules


@dataclass(frozen=True)
class Batch:
    """A round has one tree for each class of each fold, fold after fold. A batch is a run of them."""

    trees: range
    scales: Sequence[TreeScales]
    features: Sequence[np.ndarray]
    """Those that a tree may split on. Like `scales`, it has an entry for every tree of the round."""
    leaves: int
    max_depth: int
    """0 or less for none."""
    bag: Bag
    rules: SplitRules
    node_rules: NodeRules
    is_thinned: bool
    """Whether the gradients mark rows that are dropped."""

    def scale_table(self, which: Literal["histogram", "leaf"]) -> np.ndarray:
        """float32 [trees, 2]: the scales of the gradients and hessians of these trees."""
        return np.array([[getattr(scale, which) for scale in self.scales[tree]] for tree in self.trees], np.float32)
