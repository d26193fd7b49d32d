"""What limits a node's split beyond its sums: monotone and interaction constraints, and the node's own draws.

All of it follows from the path to the node, so the order in which nodes are searched changes nothing.
"""

import math
from collections.abc import Sequence

import numpy as np

from oocgbm.errors import ParameterError
from oocgbm.params import Params
from oocgbm.trees.nodes import Limits, Node
from oocgbm.trees.sampling import feature_limit, node_keys
from oocgbm_kernels.rules import EPSILON
from oocgbm_storage import FeatureTable

_ANY_HASH = 2**64 - 1
_NO_DRAWS = (0, _ANY_HASH, 0)


def monotone_directions(params: Params, features: FeatureTable) -> np.ndarray:
    """int8 [features]."""
    given = params.monotone_constraints
    if not any(given):
        return np.zeros(len(features), np.int8)
    if len(given) != len(features):
        raise ParameterError(f"monotone_constraints has {len(given)} entries for {len(features)} features")
    directions = np.array(given, np.int8)
    if (has_no_order := features.categorical & (directions != 0)).any():
        feature = int(has_no_order.argmax())
        raise ParameterError(
            f"monotone_constraints: feature {feature} ({features.names[feature]!r}) is categorical, so it has no order"
        )
    return directions


class Constraints:
    """A run's. They cannot change during it."""

    def __init__(self, params: Params, features: FeatureTable) -> None:
        self.directions = monotone_directions(params, features)
        self.is_monotone = bool(self.directions.any())
        self._sets = [np.unique(members) for members in params.interaction_constraints]
        self._sets_of: dict[int, frozenset[int]] = {}
        if self._sets and (highest := max(int(members[-1]) for members in self._sets)) >= len(features):
            raise ParameterError(
                f"interaction_constraints names feature {highest}, but the features are 0 to {len(features) - 1}"
            )
        self.every_set = frozenset(range(len(self._sets))) if self._sets else None

    def sets_with(self, feature: int) -> frozenset[int]:
        if feature not in self._sets_of:
            self._sets_of[feature] = frozenset(index for index, members in enumerate(self._sets) if feature in members)
        return self._sets_of[feature]

    def features_in(self, sets: frozenset[int]) -> np.ndarray:
        """With repeats."""
        return np.concatenate([self._sets[index] for index in sets])


class NodeRules:
    """A round's."""

    def __init__(self, params: Params, constraints: Constraints, round_index: int) -> None:
        self._params, self.constraints, self._round = params, constraints, round_index
        self._draws = params.feature_fraction_bynode < 1 or params.extra_trees

    def of_root(self, tree: int) -> Limits:
        classes = self._params.num_class
        path = (self._round * classes + tree % classes,) if self._draws else ()
        return Limits(sets=self.constraints.every_set, path=path)

    def of_children(self, parent: Node, outputs: Sequence[float]) -> list[Limits]:
        """A monotone split keeps everything below its two sides apart, at the middle of their values."""
        limits, feature = parent.limits, parent.split.feature
        if limits.sets is not None:
            limits = limits._replace(sets=limits.sets & self.constraints.sets_with(feature))
        sides = [limits._replace(path=(*limits.path, side)) for side in (0, 1)] if limits.path else [limits, limits]
        if self.constraints.is_monotone and (direction := self.constraints.directions[feature]):
            low, middle = int(direction < 0), (outputs[0] + outputs[1]) / 2
            sides[low], sides[1 - low] = sides[low]._replace(upper=middle), sides[1 - low]._replace(lower=middle)
        return sides

    def query_fields(self, node: Node, features: np.ndarray) -> tuple[float, ...]:
        """The last six of `records.NODE_SEARCH`. `features` are those of the node's tree."""
        limits = node.limits
        draws = self._draws_of(limits, features) if limits.path else _NO_DRAWS
        return limits.lower, limits.upper, self._monotone_factor(node.depth), *draws

    def _draws_of(self, limits: Limits, features: np.ndarray) -> tuple[int, int, int]:
        params, limit = self._params, _ANY_HASH
        feature_key, threshold_key = node_keys(params, limits.path)
        count = max(int(len(features) * params.feature_fraction_bynode + 0.5), 1)
        if count < len(features) and limits.sets is not None:
            features = features[np.isin(features, self.constraints.features_in(limits.sets), kind="table")]
        if count < len(features):
            limit = feature_limit(feature_key, features, count)
        return feature_key, limit, threshold_key | 1 if params.extra_trees else 0

    def _monotone_factor(self, depth: int) -> float:
        penalty = self._params.monotone_penalty
        if penalty == 0:
            return 1.0
        if penalty >= depth + 1:
            return EPSILON
        return 1 - (math.ldexp(penalty, -depth) if penalty <= 1 else 2 ** (penalty - 1 - depth)) + EPSILON
