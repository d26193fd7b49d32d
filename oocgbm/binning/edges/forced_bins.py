"""Reads `forcedbins_filename`, LightGBM's JSON file of the bin edges that some features must have."""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from oocgbm.errors import ParameterError
from oocgbm.files.name_files import feature_in_json, is_finite_number, read_json, recorded_value
from oocgbm.params import Params
from oocgbm.params.table import FORCED_BINS
from oocgbm.readers.sparse_rows import starts_of
from oocgbm.runtime.progress import log
from oocgbm.runtime.user_text import quote
from oocgbm_kernels.binning import ZERO_THRESHOLD
from oocgbm_storage import FeatureTable, Names, Store

_EXAMPLE = '{"feature": 0, "bin_upper_bound": [0.5, 2]}'

# The distinct bounds of each feature that has any, in the file's order.
ForcedBounds = Mapping[int, list[float]]


class ForcedEdges(NamedTuple):
    """The candidates for the fixed edges of some features, as `bin_rule.find_edges` takes them.

    A feature with forced bounds has those, the two edges around zero and +inf, ascending. Any other has none.
    """

    starts: np.ndarray  # int64 [features + 1]: where each feature's candidates start
    bounds: np.ndarray
    ranks: np.ndarray  # int64: a forced bound's place among its feature's in the file, or -1 for the other three

    @classmethod
    def of(cls, forced: ForcedBounds, features: np.ndarray) -> "ForcedEdges":
        counts, candidates = np.zeros(len(features), np.int64), []
        for place in np.flatnonzero(np.isin(features, list(forced))).tolist():
            own = [(bound, rank) for rank, bound in enumerate(_beside_zero(forced[int(features[place])]))]
            own += [(-ZERO_THRESHOLD, -1), (ZERO_THRESHOLD, -1), (math.inf, -1)]
            counts[place] = len(own)
            candidates += sorted(own)
        bounds, ranks = np.array(candidates, np.float64).reshape(-1, 2).T
        return cls(starts_of(counts), bounds.copy(), ranks.astype(np.int64))

    def of_range(self, features: slice) -> "ForcedEdges":
        return self._replace(starts=self.starts[features.start : features.stop + 1])


def read_forced_bounds(params: Params, names: Names, origin: str) -> ForcedBounds:
    """Returns the bounds that `forcedbins_filename` gives the features `names` of the table `origin`."""
    if (path := params.forcedbins_filename) is None:
        return {}
    forced: dict[int, dict[float, None]] = {}
    try:
        if not isinstance(entries := read_json(path, params), list):
            raise ParameterError(f"{path} must hold a list of entries, such as [{_EXAMPLE}]")
        for number, entry in enumerate(entries, 1):
            feature, bounds = _read_entry(entry, names, f"{path}, entry {number:,}", origin)
            forced.setdefault(feature, {}).update(dict.fromkeys(bounds))
    except ParameterError as error:
        raise ParameterError(f"forcedbins_filename: {error}") from None
    return {feature: list(bounds) for feature, bounds in forced.items() if bounds}


def record_forced_bins(params: Params, reference: Store | None) -> dict[str, str]:
    """Returns the entry of `Store.binning` that stands for the forced bounds, or {} if there are none."""
    value = recorded_value(params, FORCED_BINS) if reference is None else reference.binning.get(FORCED_BINS)
    return {FORCED_BINS: value} if value else {}


def has_other_forced_bins(store: Store, params: Params) -> bool:
    """Returns whether `params` give other forced bounds than `store` has. If their file is gone, any will do."""
    try:
        return recorded_value(params, FORCED_BINS) not in (None, store.binning.get(FORCED_BINS))
    except ParameterError:
        return FORCED_BINS not in store.binning


def _read_entry(entry: Any, names: Names, place: str, origin: str) -> tuple[int, list[float]]:
    feature, bounds = (entry.get(key) if isinstance(entry, dict) else None for key in ("feature", "bin_upper_bound"))
    if not isinstance(bounds, list) or not isinstance(feature, int | float | str) or isinstance(feature, bool):
        raise ParameterError(f"{place}: expected a feature and a list of its bounds, such as {_EXAMPLE}")
    for bound in bounds:
        if not is_finite_number(bound):
            raise ParameterError(f"{place}: the bound {quote(json.dumps(bound))} is not a finite number")
    return feature_in_json(feature, names, place, origin), list(map(float, bounds))


def count_bounds(forced: ForcedBounds) -> int:
    return sum(map(len, forced.values()))


def _beside_zero(bounds: list[float]) -> list[float]:
    """Returns the `bounds` other than 0, which has edges of its own."""
    return [bound for bound in bounds if abs(bound) > ZERO_THRESHOLD]


def warn_of_unmet_bounds(forced: ForcedBounds, table: FeatureTable, read: np.ndarray) -> None:
    """Warns of forced bounds that are no edges of `table`, although their features are among those `read`."""
    categorical, crowded = [], []
    for feature in read[np.isin(read, list(forced))].tolist():
        if table.categorical[feature]:
            categorical.append(feature)
        elif not set(table.edges_of(feature).tolist()).issuperset(_beside_zero(forced[feature])):
            crowded.append(feature)
    for features, problem in (
        (categorical, "has no effect on %s categorical feature(s), such as %s"),
        (crowded, "gives %s feature(s) more bounds than max_bin has room for, such as %s; the last ones are left out"),
    ):
        if features:
            log.warning("forcedbins_filename " + problem, f"{len(features):,}", quote(table.names[features[0]]))
