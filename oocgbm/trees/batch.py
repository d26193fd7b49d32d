"""The trees of a round that grow together, and so share each scan."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from oocgbm.trees.constraints import Constraints
from oocgbm.trees.fixed_point import TreeScales
from oocgbm.trees.settings import TreeSettings
from oocgbm_kernels.records import Bag, Quantising, record
from oocgbm_kernels.rules import rule_records

# A TREE is what compiled code needs to know of one tree of a batch.
TREE = record(
    gradient_scale="f8",  # These two are `Scale.histogram`.
    hessian_scale="f8",
    gradient_unit="f8",  # An integer sum in a histogram, times its unit, is the real sum.
    hessian_unit="f8",
    largest="i8",  # This is for BUCKET.
    leaves="i8",
    deepest_parent="i8",  # The children of a deeper node are not searched, since they cannot be split.
)


class TreeSpec(NamedTuple):
    """The settings, scales, features and bag of rows with which one tree is grown."""

    settings: TreeSettings
    scales: TreeScales
    features: np.ndarray
    bag: Bag
    number: int
    """The tree's index in its model, which seeds the random draws of its nodes."""
    quantising: Quantising | None = None
    """If this is given, the tree grows on quantised values, and `scales` are for those."""

    def as_record(self) -> tuple[float, ...]:
        """Return the fields of a TREE."""
        (gradient, hessian), leaves, depth = self.scales, self.settings.leaves, self.settings.max_depth
        units = gradient.unit / gradient.histogram, hessian.unit / hessian.histogram
        largest = max(self.quantising.steps) if self.quantising else 0
        return gradient.histogram, hessian.histogram, *units, largest, leaves, depth - 2 if depth > 0 else leaves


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
    def table(self) -> np.ndarray:
        """A TREE record for each tree of the batch."""
        return np.array([spec.as_record() for spec in self.own_specs], TREE)

    @cached_property
    def rule_table(self) -> np.ndarray:
        """Each tree's `SplitRules`, and then its rules for splits on many categories, as records [trees, 2]."""
        rules = (spec.settings.rules for spec in self.own_specs)
        return rule_records(*(one for own in rules for one in (own, own.for_many_categories()))).reshape(-1, 2)

    @cached_property
    def has_mixed_rules(self) -> bool:
        return len({spec.settings.rules for spec in self.own_specs}) > 1

    @cached_property
    def needs_outputs(self) -> bool:
        """Whether a search uses its node's value, as only path smoothing and monotone constraints do."""
        return any(spec.settings.rules.path_smooth or spec.settings.rules.is_monotone for spec in self.own_specs)

    @cached_property
    def total_leaves(self) -> int:
        """The most leaves that the batch's trees can have between them."""
        return sum(spec.settings.leaves for spec in self.own_specs)

    @cached_property
    def unrivalled_levels(self) -> int:
        """How many levels of each tree are searched whatever the gains, since it has room for all their nodes."""
        return min(min((leaves - 1).bit_length(), deepest + 2) for *_, leaves, deepest in self.table.tolist())

    def scale_table(self, which: Literal["histogram", "leaf"]) -> np.ndarray:
        """Return float32 [trees, 2]: each tree's gradient and hessian factors, from the `Scale` field `which`."""
        return np.array([[getattr(scale, which) for scale in spec.scales] for spec in self.own_specs], np.float32)
