"""The working sets that are worth offering to a user whose run would be long."""

import math
from typing import Any

from oocgbm.planning.workload import ModeChoice
from oocgbm_storage import Store

LONG_RUN_SECONDS, WORTHWHILE_SPEEDUP = 600, 3
"""A mode that changes the model is recommended only if it makes a run this long so many times shorter."""

_FEATURE_SHARE, _ROW_SHARE = 0.01, 0.05
# Smaller working sets than these are likely to cost accuracy.
_LEAST_FEATURES, _LEAST_ROWS = 200, 500_000


def working_set_modes(choice: ModeChoice, store: Store) -> dict[str, dict[str, Any]]:
    """Return the parameters that select each kind of working set, by its name. Sizes that `choice` gives are kept."""
    features = choice.working_set_features or max(math.ceil(_FEATURE_SHARE * len(store.features)), _LEAST_FEATURES)
    rows = choice.working_set_rows or max(math.ceil(_ROW_SHARE * store.rows), _LEAST_ROWS)
    modes: dict[str, dict[str, Any]] = {
        "working set of features": {"working_set_features": features},
        "working set of rows": {"working_set_rows": rows},
    }
    is_large = len(store.features) >= 10 * _LEAST_FEATURES and store.rows >= 4 * _LEAST_ROWS
    if is_large or (choice.working_set_features and choice.working_set_rows):
        modes["both working sets"] = {"working_set_features": features, "working_set_rows": rows}
    return modes
