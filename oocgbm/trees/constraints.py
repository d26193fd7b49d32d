"""A run's limits on splits: monotone and interaction constraints, factors on the gains, and forced splits."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from oocgbm.errors import ParameterError
from oocgbm.params import Params
from oocgbm_storage import FeatureTable

# The kernels take the factors as normal float32s.
_LARGEST_FACTOR = 1e37


class ForcedSplit(NamedTuple):
    """A split that every tree starts with, if it gains. Forced split number k makes the nodes 2k + 1 and 2k + 2."""

    node: int
    depth: int
    feature: int
    bin: int
    """The highest bin that goes left, with missing values; or for a categorical feature, the only one."""
    is_categorical: bool


class Constraints:
    """The limits on the splits of a run. They cannot change during it."""

    def __init__(
        self,
        directions: np.ndarray,
        interaction_sets: Sequence[np.ndarray] = (),
        gain_factors: np.ndarray | None = None,
        forced: Sequence[ForcedSplit] = (),
    ) -> None:
        """`directions` is each feature's monotone constraint (-1, 0 or 1). A branch keeps to one interaction set.

        `gain_factors` is `feature_contri`, or None if all are 1. The `forced` splits are in breadth-first order.
        """
        self.gain_factors, self.forced = gain_factors, forced
        self.forced_features = np.unique(np.array([split.feature for split in forced], np.int64))
        self.directions, self.is_monotone = directions, bool(directions.any())
        self._sets = interaction_sets
        self._sets_of: dict[int, frozenset[int]] = {}
        self.every_set = frozenset(range(len(self._sets))) if self._sets else None

    @classmethod
    def from_params(cls, params: Params, features: FeatureTable, forced: Sequence[ForcedSplit] = ()) -> Self:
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
        return cls(directions, sets, _gain_factors(params.feature_contri, len(features)), forced)

    def sets_with(self, feature: int) -> frozenset[int]:
        if feature not in self._sets_of:
            self._sets_of[feature] = frozenset(index for index, members in enumerate(self._sets) if feature in members)
        return self._sets_of[feature]

    def features_in(self, sets: frozenset[int]) -> np.ndarray:
        """Return the features in the interaction sets numbered `sets`. A feature in several of them is repeated."""
        return np.concatenate([np.empty(0, np.int64), *(self._sets[index] for index in sets)])


def _gain_factors(given: Sequence[float], features: int) -> np.ndarray | None:
    factors = np.array(given, np.float64)
    if (factors == 1).all():
        return None
    if len(factors) != features:
        raise ParameterError(f"feature_contri has {len(factors):,} entries for {features:,} features")
    return np.where(factors > 0, factors.clip(1 / _LARGEST_FACTOR, _LARGEST_FACTOR), 0).astype(np.float32)
