"""A model: its trees, and what is needed to apply them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from oocgbm.errors import ParameterError
from oocgbm.model.column_record import NOT_RECORDED, ColumnRecord
from oocgbm.model.names import pandas_lists
from oocgbm.model.tree import Tree
from oocgbm_storage import FeatureTable


@dataclasses.dataclass(eq=False, repr=False)
class Model:
    """Trees, with all that the model text records of the training data and parameters.

    Tree i adds to score i % `trees_per_round`. A tree must not change once it is in `trees`.
    """

    trees: list[Tree]
    objective: str  # as in the model text, such as "binary sigmoid:1"; empty for a custom objective
    num_class: int
    trees_per_round: int
    label_index: int
    feature_names: list[str]
    feature_infos: list[str]
    parameters: dict[str, str]
    # For each feature whose categories are text, their names by code. A category that is a number is its own code.
    categories: dict[int, list[str]] = dataclasses.field(default_factory=dict)
    # The features that were a pandas frame's category columns. `pandas_categorical` has their values by code.
    pandas_features: list[int] = dataclasses.field(default_factory=list)
    column_names: list[str] = dataclasses.field(default_factory=list)  # the data's names, if the features were renamed
    label_classes: list[str] = dataclasses.field(default_factory=list)  # the texts of the labels 0, 1, ...
    text_options: dict[str, Any] = dataclasses.field(default_factory=dict)  # how the training files were parsed
    column_record: ColumnRecord = NOT_RECORDED
    average_output: bool = False  # True for a random forest
    # These two stay as text, so that saving one of LightGBM's models loses nothing.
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
        label_classes: Sequence[str] = (),
        text_options: Mapping[str, Any] | None = None,
        frame_lists: Mapping[int, list[Any]] | None = None,
        column_names: Sequence[str] = (),
        column_record: ColumnRecord = NOT_RECORDED,
        ignored: Sequence[int] | np.ndarray = (),
    ) -> Self:
        """Return a model with no trees yet. The `ignored` features appear as if they had never been read."""
        is_used = features.num_bins > 1
        is_used[np.asarray(ignored, np.int64)] = False
        ranges = zip(features.minimum.tolist(), features.maximum.tolist(), is_used.tolist(), strict=True)
        infos = [f"[{low:.17g}:{high:.17g}]" if used and low <= high else "none" for low, high, used in ranges]
        categories = {}
        categorical = np.flatnonzero(features.categorical & is_used).tolist()
        for feature in categorical:
            infos[feature] = ":".join(map(str, [-1, *category_codes(features, feature).tolist()]))
            if has_names(features, feature):
                categories[feature] = list(map(str, features.categories[feature]))
        return cls(
            trees=[],
            objective=objective,
            num_class=num_class,
            trees_per_round=num_class,
            label_index=label_index,
            feature_names=list(features.names),
            feature_infos=infos,
            parameters=dict(parameters),
            categories=categories,
            pandas_features=sorted(frame_lists or ()),
            column_names=list(column_names),
            label_classes=list(label_classes),
            text_options=dict(text_options or {}),
            column_record=column_record.only_for(is_used),
            pandas_categorical=pandas_lists(categories, frame_lists or {}) if categorical or frame_lists else "null",
        )

    @property
    def rounds(self) -> int:
        return len(self.trees) // self.trees_per_round

    @property
    def has_missing_values(self) -> bool:
        """Whether the training data was read with the parameter `missing_values`."""
        record = self.column_record
        return bool(record.missing_values or record.other_missing_values or self.text_options.get("missing_values"))

    def select_rounds(self, start: int, count: int) -> Self:
        """Return a model of `count` rounds from round `start`. A `count` of 0 or less takes all the rest."""
        first = max(start, 0) * self.trees_per_round
        stop = first + count * self.trees_per_round if count > 0 else None
        return dataclasses.replace(self, trees=self.trees[first:stop])

    def numerical_features(self) -> np.ndarray:
        """Return a mask of the features that had a range of numbers in training."""
        return np.array([info.startswith("[") for info in self.feature_infos], bool)

    def feature_importance(self, importance_type: str) -> np.ndarray:
        """Return, for each feature, the number of its splits ("split") or their total gain ("gain")."""
        if importance_type not in ("split", "gain"):
            raise ParameterError(f"importance_type must be 'split' or 'gain', not {importance_type!r}")
        features = self.join_trees("split_feature", np.int64)
        gains = self.join_trees("split_gain", np.float64)
        features, gains = features[gains > 0], gains[gains > 0]
        if importance_type == "split":
            return np.bincount(features, minlength=len(self.feature_names)).astype(np.int32)
        return np.bincount(features, gains, len(self.feature_names)).astype(np.float64)

    def join_trees(self, field: str, dtype: type) -> np.ndarray:
        """Return the array `field` of every tree, joined end to end."""
        parts = [getattr(tree, field) for tree in self.trees]
        return np.concatenate(parts, dtype=dtype, casting="unsafe") if parts else np.empty(0, dtype)


def has_names(features: FeatureTable, feature: int) -> bool:
    """Return whether the categories of a store's feature are text."""
    return any(isinstance(value, str) for value in features.categories.get(feature, ())[:1])


def category_codes(features: FeatureTable, feature: int) -> np.ndarray:
    """Return the codes that a model uses for the categories in bins 1, 2, ... of a store's feature."""
    values = features.categories[feature]
    return np.arange(len(values)) if has_names(features, feature) else np.array(values, np.int64)
