"""A run's monotone and interaction constraints."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from oocgbm.errors import ParameterError
from oocgbm.params import Params
from oocgbm_storage import FeatureTable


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
