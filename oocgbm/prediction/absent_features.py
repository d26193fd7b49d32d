"""The values that stand in for the features which a table lacks, under `absent_columns=missing`."""

from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np

from oocgbm.model.ensemble import Model
from oocgbm.model.tree import CATEGORICAL, MISSING_SHIFT, Tree
from oocgbm_storage import MISSING_NONE

_ESTIMATING_STEPS = 50

# The values above the first number, and up to the second.
_Interval = tuple[float, float]


def stand_ins(model: Model, features: np.ndarray) -> np.ndarray:
    """Return NaN for each of the ascending `features` that was missing in training, and else its commonest value.

    The trees would take a missing value for zero in a feature that had none.
    """
    split_features, decisions = model.join_trees("split_feature", np.int64), model.join_trees("decision_type", np.uint8)
    values = np.full(len(features), np.nan)
    is_open = ~np.isin(features, split_features[decisions >> MISSING_SHIFT != MISSING_NONE])
    for index in np.flatnonzero(is_open & np.isin(features, split_features[decisions & CATEGORICAL != 0])).tolist():
        # A model lists the codes from the commonest on.
        codes = [code for code in model.feature_infos[features[index]].split(":") if code.isdigit()]
        values[index], is_open[index] = float(codes[0]) if codes else np.nan, False
    if (variants := model.column_record.variants) is not None:
        places = variants.places_of(features)
        is_recorded = is_open & (places >= 0)
        values[is_recorded], is_open[is_recorded] = variants.commonest[places[is_recorded]], False
    rows: dict[int, Counter[_Interval]] = defaultdict(Counter)
    wanted = set(features[is_open].tolist())
    for tree in model.trees:
        if not wanted.isdisjoint(tree.split_feature.tolist()):
            _count_intervals(tree, wanted, rows)
    values[is_open] = [_in_fullest_interval(rows[feature]) for feature in features[is_open].tolist()]
    return values


def _count_intervals(tree: Tree, features: set[int], rows: Mapping[int, Counter[_Interval]]) -> None:
    """Add each leaf's training rows to the interval that the splits above it leave to each of `features`."""
    bounds: dict[int | None, dict[int, _Interval]] = {}
    for node, parent, _ in tree.depth_first():
        own = bounds[node] = dict(bounds.get(parent, {}))
        if parent is not None and (feature := int(tree.split_feature[parent])) in features:
            (low, high), cut = own.get(feature, (-np.inf, np.inf)), float(tree.threshold[parent])
            own[feature] = (low, min(high, cut)) if node == tree.left_child[parent] else (max(low, cut), high)
        for feature, interval in own.items() if node < 0 else ():
            rows[feature][interval] += int(tree.leaf_count[~node])


def _in_fullest_interval(rows: Counter[_Interval]) -> float:
    """Return a value between the two neighbouring thresholds that most training rows lie between.

    `rows` counts overlapping intervals, so each count is shared out over its parts, in proportion to the last estimate.
    """
    intervals, counts = np.array(list(rows)), np.array(list(rows.values()), float)
    cuts = np.union1d(intervals, [-np.inf, np.inf])
    covers = (intervals[:, :1] <= cuts[:-1]) & (cuts[1:] <= intervals[:, 1:])
    shares = np.ones(len(cuts) - 1)
    for _ in range(_ESTIMATING_STEPS):
        shares *= counts / np.maximum(covers @ shares, np.finfo(float).eps) @ covers
    low, high = cuts[shares.argmax() :][:2]
    if np.isfinite(low) and np.isfinite(high):
        return low / 2 + high / 2
    return low + max(abs(low), 1) if np.isfinite(low) else high - max(abs(high), 1)
