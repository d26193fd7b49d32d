"""A model: its trees, and what is needed to apply them."""

import dataclasses
from collections.abc import Mapping
from typing import Self

import numpy as np

from oocgbm.errors import ParameterError
from oocgbm.model.tree import Tree
from oocgbm_storage import FeatureTable


@dataclasses.dataclass(eq=False, repr=False)
class Model:
    """Tree i adds to score i % `trees_per_round`. A tree must not change once it is in `trees`."""

    trees: list[Tree]
    objective: str  # as in the model text, such as "binary sigmoid:1"; empty for a custom objective
    num_class: int
    trees_per_round: int
    label_index: int
    feature_names: list[str]
    feature_infos: list[str]
    parameters: dict[str, str]
    average_output: bool = False  # a random forest
    # Kept as text, so that saving a model of LightGBM's loses neither.
    monotone_constraints: str = ""
    pandas_categorical: str = "null"

    @classmethod
    def for_features(
        cls,
        features: FeatureTable,
        *,
        objective: str,
        num_class: int,
        parameters: Mapping[str, str],
        label_index: int = 0,
    ) -> Self:
        """A model with no trees yet."""
        ranges = zip(features.minimum.tolist(), features.maximum.tolist(), features.num_bins.tolist(), strict=True)
        infos = [f"[{low:.17g}:{high:.17g}]" if bins > 1 and low <= high else "none" for low, high, bins in ranges]
        return cls([], objective, num_class, num_class, label_index, list(features.names), infos, dict(parameters))

    @property
    def rounds(self) -> int:
        return len(self.trees) // self.trees_per_round

    def select_rounds(self, start: int, count: int) -> Self:
        """The model of `count` rounds from round `start`, or of all from there unless `count` is positive."""
        first = max(start, 0) * self.trees_per_round
        stop = first + count * self.trees_per_round if count > 0 else None
        return dataclasses.replace(self, trees=self.trees[first:stop])

    def feature_importance(self, importance_type: str) -> np.ndarray:
        """For each feature, the number of its splits ("split") or their total gain ("gain")."""
        if importance_type not in ("split", "gain"):
            raise ParameterError(f"importance_type must be 'split' or 'gain', not {importance_type!r}")
        features = self.join_trees("split_feature", np.int64)
        gains = self.join_trees("split_gain", np.float64)
        features, gains = features[gains > 0], gains[gains > 0]
        if importance_type == "split":
            return np.bincount(features, minlength=len(self.feature_names)).astype(np.int32)
        return np.bincount(features, gains, len(self.feature_names)).astype(np.float64)

    def join_trees(self, field: str, dtype: type) -> np.ndarray:
        """One of the trees' arrays, for all of them in turn."""
        parts = [getattr(tree, field) for tree in self.trees]
        return np.concatenate(parts, dtype=dtype, casting="unsafe") if parts else np.empty(0, dtype)
