"""Bagging and feature sampling. Each draw is a hash of the seed, the round and the row's or feature's number."""

import numpy as np

from oocgbm.params import Params
from oocgbm_kernels.records import Bag
from oocgbm_storage import Store

_BAGGING, _FEATURES = 1, 2


def _hash(key: int, numbers: np.ndarray) -> np.ndarray:
    """SplitMix64, as in the kernels."""
    z = np.uint64(key % 2**64) + numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return z ^ z >> np.uint64(31)


def _key(seed: int, *numbers: int) -> int:
    for number in numbers:
        seed = int(_hash(seed, np.array([number]))[0])
    return seed


def bag_of_round(params: Params, round_index: int) -> Bag:
    if params.bagging_freq <= 0 or params.bagging_fraction >= 1:
        return Bag()
    key = _key(params.bagging_seed, _BAGGING, round_index // params.bagging_freq)
    return Bag(key, int(params.bagging_fraction * 2**32))


def usable_features(params: Params, store: Store) -> np.ndarray:
    """Those with more than one bin and, under `feature_pre_filter`, a cut that leaves enough rows on each side."""
    usable = store.features.num_bins > 1
    if params.feature_pre_filter:
        sample_rows = store.binning.get("sample_rows", 0)
        least = params.min_data_in_leaf * sample_rows // store.rows
        usable &= np.rint(store.features.split_support * sample_rows) >= least
    return np.flatnonzero(usable)


def features_of_tree(params: Params, usable: np.ndarray, tree_index: int) -> np.ndarray:
    count = max(int(len(usable) * params.feature_fraction + 0.5), 1)
    if count >= len(usable):
        return usable
    draws = _hash(_key(params.feature_fraction_seed, _FEATURES, tree_index), usable)
    return usable[np.argpartition(draws, count)[:count]]
