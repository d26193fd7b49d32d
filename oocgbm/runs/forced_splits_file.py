"""Reads `forcedsplits_filename`, LightGBM's JSON file of the splits at the top of every tree."""

import collections
import json
from typing import Any

import numpy as np

from oocgbm.errors import ParameterError
from oocgbm.files.name_files import feature_in_json, is_finite_number, read_json
from oocgbm.model.ensemble import category_codes
from oocgbm.params import Params
from oocgbm.runtime.progress import log
from oocgbm.runtime.user_text import quote
from oocgbm.trees.constraints import ForcedSplit
from oocgbm_storage import FeatureTable

_EXAMPLE = '{"feature": 0, "threshold": 0.5, "left": {"feature": 3, "threshold": 2}}'
_KEYS = ("feature", "threshold", "left", "right")
# No tree has room for more.
_MOST_SPLITS = 1 << 17


def read_forced_splits(params: Params, features: FeatureTable, ignored: np.ndarray, origin: str) -> list[ForcedSplit]:
    """Return the forced splits in breadth-first order, on the bins of the data `origin`.

    They end before the first that its bins rule out, as in LightGBM. No split may be on an `ignored` feature.
    """
    if (path := params.forcedsplits_filename) is None:
        return []
    splits: list[ForcedSplit] = []
    try:
        waiting = collections.deque([(read_json(path, params), 0, 0, "the root")])
        while waiting and len(splits) < _MOST_SPLITS:
            entry, node, depth, side = waiting.popleft()
            if entry == {} or (entry is None and depth):
                continue
            feature, bin = _read_entry(entry, features, ignored, f"{path}, {side}", origin)
            if bin is None:
                log.warning(
                    "forcedsplits_filename: %s, %s: no bin of %s divides the rows at %s, so no more are forced",
                    *(path, side, quote(features.names[feature]), json.dumps(entry["threshold"])),
                )
                break
            splits.append(ForcedSplit(node, depth, feature, bin, bool(features.categorical[feature])))
            for child, key in enumerate(("left", "right"), 2 * len(splits) - 1):
                waiting.append((entry.get(key), child, depth + 1, f"{side}.{key}" if depth else key))
    except ParameterError as error:
        raise ParameterError(f"forcedsplits_filename: {error}") from None
    return splits


def _read_entry(
    entry: Any, features: FeatureTable, ignored: np.ndarray, place: str, origin: str
) -> tuple[int, int | None]:
    """Return a split's feature, and its bin, or None if that would leave one side without rows."""
    if not (isinstance(entry, dict) and "feature" in entry and "threshold" in entry):
        raise ParameterError(f"{place}: expected a feature and a threshold, such as {_EXAMPLE}")
    for key in sorted(entry.keys() - set(_KEYS))[:1]:
        log.warning(
            "forcedsplits_filename: %s: the key %s is ignored; a split has %s", place, quote(key), ", ".join(_KEYS)
        )
    feature, threshold = feature_in_json(entry["feature"], features.names, place, origin), entry["threshold"]
    if feature in ignored:
        raise ParameterError(f"{place}: the feature {quote(features.names[feature])} is ignored in this run")
    if features.categorical[feature] and isinstance(threshold, str):
        bins = np.flatnonzero([str(category) == threshold for category in features.categories[feature]]) + 1
    elif not is_finite_number(threshold):
        raise ParameterError(f"{place}: the threshold {quote(json.dumps(threshold))} is not a finite number")
    elif features.categorical[feature]:
        bins = np.flatnonzero(category_codes(features, feature) == float(int(threshold))) + 1
    else:
        edges = features.edges_of(feature)
        bins = np.flatnonzero((edges >= float(threshold)) & np.isfinite(edges))
    return feature, int(bins[0]) if len(bins) else None
