"""Small models by which the doctor tests a GPU. Every device must grow the same trees, so their checksums are known."""

from typing import Any, NamedTuple

import numpy as np
import xxhash

from oocgbm.datasets.dataset import Dataset
from oocgbm.params import Params
from oocgbm.training import train

_ROWS, _FEATURES, _ROUNDS = 10_000, 70, 3
_BAGGING = {"bagging_fraction": 0.6, "bagging_freq": 1, "feature_fraction": 0.8}
_WORKING_SETS = {"working_set_features": 20, "working_set_rows": 0.5}
CATEGORIES = {"categorical_feature": [1, 2, 3, 7, 8]}


class KnownModel(NamedTuple):
    settings: dict[str, Any]
    checksum: str  # of the trees that the CPU grows; it spares the doctor from compiling the CPU's kernels


MODELS = {
    "8-bit bins, regression": KnownModel({"objective": "regression"}, "21775e22c9d92a9e"),
    "packed bins, binary, bagging": KnownModel({"objective": "binary", "max_bin": 15, **_BAGGING}, "3e87ae0d8a0c43eb"),
    "16-bit bins, multiclass": KnownModel(
        {"objective": "multiclass", "num_class": 3, "max_bin": 1023}, "bc7c43ecded57566"
    ),
    "categorical splits": KnownModel({"objective": "binary", **CATEGORIES}, "57ceaa53b72bd3e7"),
    "look-ahead": KnownModel({"objective": "binary", "look_ahead": True}, "daa3c3032ddeb1e3"),
    "working sets": KnownModel({"objective": "binary", **_WORKING_SETS}, "7a8e5fdf1e416c93"),
}


def models_agree(params: Params, model: KnownModel) -> bool:
    """Return whether the GPU of `params` grows the CPU's trees for `model`, with the same self-check failures: none.

    The CPU trains only if the checksum differs, which it may where the system rounds an initial score differently.
    """
    found = grow(params, model.settings)
    return found == (model.checksum, []) or found == grow(params.updated({"device_type": "cpu"}), model.settings)


def grow(params: Params, settings: dict[str, Any]) -> tuple[str, list[str]]:
    """Train on `generated_table`, with `settings` on top of `params`. Return the trees' checksum, and any faults."""
    features, label, weight = generated_table()
    if settings["objective"] != "regression":
        label = np.digitize(label, np.arange(settings.get("num_class", 2) - 1))
    booster = train(params.updated(settings), Dataset(features, label, weight=weight), _ROUNDS)
    trees = booster.model_to_string().partition("Tree=0")[2].partition("end of trees")[0]
    wrong_sums = [finding for finding in booster.report["healed"] if "self-check" in finding]
    return xxhash.xxh3_64_hexdigest(trees.encode()), wrong_sums


def generated_table() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return features, labels and weights. Integers from NumPy's frozen generator make them the same everywhere."""
    random, levels = np.random.RandomState(0), np.resize([2, 4, 12, 200, 100_000], _FEATURES)

    def draw(low: int, high: int, *shape: int) -> np.ndarray:
        return random.randint(low, high, shape, np.int64)

    codes = draw(0, 1 << 30, _ROWS, _FEATURES) % levels
    centred = (2 * codes + 1 - levels) * 64 // levels
    label = (centred @ draw(-100, 101, _FEATURES) + draw(-10_000, 10_001, _ROWS)) / 7001
    features = codes.astype(np.float64)
    features[:, 3::4][draw(0, 10, _ROWS) == 0] = np.nan
    return features, label, draw(500, 2000, _ROWS) / 1000
