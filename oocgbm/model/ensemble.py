"""A model: its trees, and what is needed to apply them."""

import dataclasses
import json
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from oocgbm.errors import ParameterError, UnknownChoiceError
from oocgbm.model.column_record import NOT_RECORDED, ColumnRecord
from oocgbm.model.feature_infos import FeatureInfos
from oocgbm.model.tree import Tree
from oocgbm.params.lightgbm_random import short_draws
from oocgbm_storage import FeatureTable

_SHUFFLE_SEED = 17


@dataclasses.dataclass(eq=False, repr=False)
class Model:
    """A trained ensemble: its trees, and all that the model file records of the training data and parameters.

    Tree i adds to the score of class i % `trees_per_round`. A tree must not change once it is in `trees`.
    """

    trees: list[Tree] = dataclasses.field(default_factory=list)
    objective: str = ""  # as in the model text, such as "binary sigmoid:1"; empty for a custom objective
    trees_per_round: int = 1  # the model text's `num_class`
    label_index: int = 0
    feature_names: Sequence[str] = ()
    feature_infos: Sequence[str] = ()  # each feature's range or codes, or "none"
    parameters: dict[str, str] = dataclasses.field(default_factory=dict)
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
        frame_lists: Mapping[int, list[Any]] | None = None,
        column_record: ColumnRecord = NOT_RECORDED,
        ignored: Sequence[int] | np.ndarray = (),
        **fields: Any,
    ) -> Self:
        """Return a model without trees for a store's `features`. Features in `ignored` are recorded as unused.

        `frame_lists` maps the features that were pandas category columns to their categories. `fields` go to `Model`.
        """
        is_used = features.num_bins > 1
        is_used[np.asarray(ignored, np.int64)] = False
        codes, categories = {}, {}
        categorical = np.flatnonzero(features.categorical & is_used).tolist()
        for feature in categorical:
            codes[feature] = ":".join(map(str, [-1, *category_codes(features, feature).tolist()]))
            if has_names(features, feature):
                categories[feature] = list(map(str, features.categories[feature]))
        return cls(
            feature_names=features.names,
            feature_infos=FeatureInfos(features.minimum, features.maximum, is_used, codes),
            categories=categories,
            pandas_features=sorted(frame_lists or ()),
            column_record=column_record.only_for(is_used),
            pandas_categorical=_pandas_lists(categories, frame_lists or {}) if categorical or frame_lists else "null",
            **fields,
        )

    @property
    def rounds(self) -> int:
        return len(self.trees) // self.trees_per_round

    @property
    def lightgbm_objective(self) -> str:
        """The objective's line for LightGBM, which knows no cox but gives the same predictions under regression."""
        return "regression" if self.objective == "cox" else self.objective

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
        """Return a mask of the features that were numeric in training, and neither constant nor ignored."""
        return np.fromiter((info.startswith("[") for info in self.feature_infos), bool, len(self.feature_infos))

    def feature_importance(self, importance_type: str) -> np.ndarray:
        """Return each feature's number of splits ("split") or their total gain ("gain"). Only gains above 0 count."""
        if importance_type not in ("split", "gain"):
            raise UnknownChoiceError(f"importance_type must be 'split' or 'gain', not {importance_type!r}")
        features = self.join_trees("split_feature", np.int64)
        gains = self.join_trees("split_gain", np.float64)
        features, gains = features[gains > 0], gains[gains > 0]
        if importance_type == "split":
            return np.bincount(features, minlength=len(self.feature_names)).astype(np.int32)
        return np.bincount(features, gains, len(self.feature_names)).astype(np.float64, copy=False)

    def join_trees(self, field: str, dtype: type) -> np.ndarray:
        """Concatenate the array attribute `field`, such as "threshold", of every `Tree`, as `dtype`."""
        parts = [getattr(tree, field) for tree in self.trees]
        return np.concatenate(parts, dtype=dtype, casting="unsafe") if parts else np.empty(0, dtype)

    def leaf_output(self, tree_id: int, leaf_id: int) -> float:
        return float(self._tree_with(tree_id, leaf_id).leaf_value[leaf_id])

    def set_leaf_output(self, tree_id: int, leaf_id: int, value: float) -> None:
        tree = self._tree_with(tree_id, leaf_id)
        if not math.isfinite(value):
            raise ParameterError(f"the output of a leaf must be a finite number, not {value}")
        # Copy the tree, since other models and predictors may share it.
        values = np.array(tree.leaf_value, np.float64)
        values[leaf_id] = value
        self.trees[tree_id] = dataclasses.replace(tree, leaf_value=values)

    def shuffle_rounds(self, start: int, stop: int) -> None:
        """Shuffle the rounds [start, stop) in place, with LightGBM's fixed seed. A `stop` of 0 or less is the end."""
        stop = min(stop, self.rounds) if stop > 0 else self.rounds
        size, draws = self.trees_per_round, short_draws(_SHUFFLE_SEED)
        rounds = [self.trees[first : first + size] for first in range(0, len(self.trees), size)]
        for place in range(max(start, 0), stop - 1):
            other = place + 1 + next(draws) % (stop - place - 1)
            rounds[place], rounds[other] = rounds[other], rounds[place]
        self.trees[:] = [tree for trees in rounds for tree in trees]

    def _tree_with(self, tree_id: int, leaf_id: int) -> Tree:
        if not 0 <= operator.index(tree_id) < len(self.trees):
            raise ParameterError(f"there is no tree {tree_id}: the model has {len(self.trees)}, numbered from 0")
        tree = self.trees[tree_id]
        if not 0 <= operator.index(leaf_id) < tree.num_leaves:
            raise ParameterError(f"there is no leaf {leaf_id}: tree {tree_id} has {tree.num_leaves}, numbered from 0")
        return tree


def has_names(features: FeatureTable, feature: int) -> bool:
    """Return whether the categories of a store's feature are text."""
    return any(isinstance(value, str) for value in features.categories.get(feature, ())[:1])


def category_codes(features: FeatureTable, feature: int) -> np.ndarray:
    """Return the codes that a model uses for the categories in bins 1, 2, ... of a store's feature."""
    values = features.categories[feature]
    return np.arange(len(values)) if has_names(features, feature) else np.array(values, np.int64)


def _pandas_lists(categories: Mapping[int, list[str]], frame_lists: Mapping[int, list[Any]]) -> str:
    """Return the JSON for `pandas_categorical`: the categories, in code order, of each text or pandas category feature.

    `categories` has those of text, and `frame_lists` those of pandas. If both are empty the JSON is "[]", so that
    LightGBM, which encodes a frame by it, refuses a category column instead of using pandas' codes.
    """
    lists = {feature: _typed(names) for feature, names in categories.items()} | dict(frame_lists)
    return json.dumps([lists[feature] for feature in sorted(lists)])


def _typed(names: list[str]) -> list[Any]:
    """Return category `names` as numbers or booleans if all of them parse as such, since LightGBM compares values."""
    try:
        values = [json.loads(name) for name in names]
    except (ValueError, RecursionError):
        return names
    are_numbers = all(type(value) is int or (type(value) is float and math.isfinite(value)) for value in values)
    are_booleans = all(type(value) is bool for value in values)
    return values if (are_numbers or are_booleans) and len(set(values)) == len(values) else names
