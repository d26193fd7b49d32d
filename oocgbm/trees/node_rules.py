"""The limits on one node's split: monotone and interaction constraints, and its random features and thresholds.

These limits follow from the path to the node, so the order in which nodes are searched changes nothing.
"""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from oocgbm.errors import ParameterError
from oocgbm.params import Params
from oocgbm.trees.nodes import Limits, Node
from oocgbm.trees.sampling import feature_limit
from oocgbm.trees.settings import TreeSettings
from oocgbm_kernels.rules import EPSILON
from oocgbm_storage import FeatureTable

ANY_HASH = 2**64 - 1


class Constraints:
    """The monotone and interaction constraints of a run. They cannot change during it."""

    def __init__(self, directions: np.ndarray, interaction_sets: Sequence[np.ndarray] = ()) -> None:
        """`directions` is each feature's monotone constraint (-1, 0 or 1). A branch keeps to one interaction set."""
        self.directions, self.is_monotone = directions, bool(directions.any())
        self._sets = interaction_sets
        self._sets_of: dict[int, frozenset[int]] = {}
        self.every_set = frozenset(range(len(self._sets))) if self._sets else None

    @classmethod
    def from_params(cls, params: Params, features: FeatureTable) -> Self:
        """Read the constraints from `params`. Raises `ParameterError` if they do not fit the features."""
        given = params.monotone_constraints
        if any(given) and len(given) != len(features):
            raise ParameterError(f"monotone_constraints has {len(given)} entries for {len(features)} features")
        directions = np.array(given, np.int8) if any(given) else np.zeros(len(features), np.int8)
        for feature in np.flatnonzero(features.categorical & (directions != 0))[:1].tolist():
            name = features.names[feature]
            raise ParameterError(
                f"monotone_constraints: feature {feature} ({name!r}) is categorical, so it has no order"
            )
        sets = [np.unique(members) for members in params.interaction_constraints]
        if sets and (highest := max(int(members[-1]) for members in sets)) >= len(features):
            raise ParameterError(
                f"interaction_constraints names feature {highest}, but the features are 0 to {len(features) - 1}"
            )
        return cls(directions, sets)

    def sets_with(self, feature: int) -> frozenset[int]:
        if feature not in self._sets_of:
            self._sets_of[feature] = frozenset(index for index, members in enumerate(self._sets) if feature in members)
        return self._sets_of[feature]

    def features_in(self, sets: frozenset[int]) -> np.ndarray:
        """Return the features in the interaction sets numbered `sets`. A feature in several of them is repeated."""
        return np.concatenate([self._sets[index] for index in sets])


class NodeRules:
    """Constraints and random draws for the nodes of one tree."""

    def __init__(self, settings: TreeSettings, constraints: Constraints, tree_number: int) -> None:
        """`tree_number` is the tree's index in its model, which seeds the random draws of its nodes."""
        self._sampling, self._penalty, self.constraints = settings.sampling, settings.monotone_penalty, constraints
        self.of_root = Limits(sets=constraints.every_set, path=(tree_number,) if self._sampling.draws_by_node else ())

    def of_children(self, parent: Node, outputs: Sequence[float]) -> list[Limits]:
        """Return the children's `Limits`. A monotone split bounds each by the mean of `outputs`, their two values."""
        limits, feature = parent.limits, parent.split.feature
        if limits.sets is not None:
            limits = limits._replace(sets=limits.sets & self.constraints.sets_with(feature))
        sides = [limits._replace(path=(*limits.path, side)) for side in (0, 1)] if limits.path else [limits, limits]
        if self.constraints.is_monotone and (direction := self.constraints.directions[feature]):
            low, middle = int(direction < 0), (outputs[0] + outputs[1]) / 2
            sides[low], sides[1 - low] = sides[low]._replace(upper=middle), sides[1 - low]._replace(lower=middle)
        return sides

    def draws_of(self, limits: Limits, features: np.ndarray) -> tuple[int, int, int]:
        """Return the random draws of the node with `limits`, as (feature key, feature limit, threshold key).

        The node may use those of its tree's `features` whose hash under the feature key is at most the limit. The
        threshold key picks the thresholds of `extra_trees`, and is 0 without that.
        """
        if not limits.path:
            return 0, ANY_HASH, 0
        sampling, limit = self._sampling, ANY_HASH
        feature_key, threshold_key = sampling.node_keys(limits.path)
        count = max(int(len(features) * sampling.feature_fraction_bynode + 0.5), 1)
        if count < len(features) and limits.sets is not None:
            features = features[np.isin(features, self.constraints.features_in(limits.sets), kind="table")]
        if count < len(features):
            limit = feature_limit(feature_key, features, count)
        return feature_key, limit, threshold_key | 1 if sampling.extra_trees else 0

    def monotone_factor(self, depth: int) -> float:
        """Return the share of its gain that `monotone_penalty` leaves to a monotone feature at this depth."""
        penalty = self._penalty
        if penalty == 0:
            return 1.0
        if penalty >= depth + 1:
            return EPSILON
        return 1 - (math.ldexp(penalty, -depth) if penalty <= 1 else 2 ** (penalty - 1 - depth)) + EPSILON
