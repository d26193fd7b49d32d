"""Bagging and feature sampling. A draw depends on the seed and on numbers of rounds and rows, never on a history."""

import math
from collections.abc import Sequence

import numpy as np

from oocgbm.params import Params
from oocgbm.params.lightgbm_random import INCREMENT, MULTIPLIER, state_after
from oocgbm_kernels.cpu.partition import hash_row
from oocgbm_kernels.cpu.threads import compiled
from oocgbm_kernels.records import Bag
from oocgbm_storage import Store

_BAGGING, _WORKING_ROWS, _NODE_FEATURES, _THRESHOLDS = 1, 2, 3, 4
_LEAST_ROUGH_COUNT = 1024


def _key(seed: int, *numbers: int) -> int:
    for number in numbers:
        seed = int(hash_row(np.uint64(seed % 2**64), number))
    return seed


def is_balanced(params: Params) -> bool:
    """Whether each class has a bagging fraction of its own."""
    fractions = (params.pos_bagging_fraction, params.neg_bagging_fraction)
    bags = params.data_sample_strategy == "bagging" and params.bagging_freq > 0
    return bags and params.objective == "binary" and min(fractions) < 1


def draws_at_random(params: Params) -> bool:
    rows = params.data_sample_strategy == "goss" or is_balanced(params) or bag_of_round(params, 0) != Bag()
    features = min(params.feature_fraction, params.feature_fraction_bynode) < 1 or params.extra_trees
    return bool(rows or features or params.working_set_rows or params.working_set_features)


def bag_key(params: Params, round_index: int) -> int:
    period = params.bagging_freq if params.data_sample_strategy == "bagging" else 1
    return _key(params.bagging_seed, _BAGGING, round_index // period)


def bag_of_round(params: Params, round_index: int) -> Bag:
    if params.bagging_freq <= 0 or params.bagging_fraction >= 1 or is_balanced(params):
        return Bag()
    return Bag(bag_key(params, round_index), int(params.bagging_fraction * 2**32))


def node_keys(params: Params, path: Sequence[int]) -> tuple[int, int]:
    """For a node's features, and for its thresholds."""
    return _key(params.feature_fraction_seed, _NODE_FEATURES, *path), _key(params.extra_seed, _THRESHOLDS, *path)


def feature_limit(key: int, features: np.ndarray, count: int) -> int:
    """The hash that `count` of the features do not exceed; of many, give or take 3%, which saves a pass over them."""
    if count >= _LEAST_ROUGH_COUNT:
        return (count << 64) // len(features)
    hashes, lower = _hashes_around(np.uint64(key), features, count)
    return int(np.sort(hashes)[count - 1 - lower])


@compiled
def _hashes_around(key: np.uint64, features: np.ndarray, count: int) -> tuple[np.ndarray, int]:
    """Those that share their top byte with the `count`-th lowest, and how many are lower than these."""
    sizes, shift = np.zeros(256, np.int64), np.uint64(56)
    for feature in features:
        sizes[hash_row(key, feature) >> shift] += 1
    top, lower = np.int64(0), np.int64(0)
    while lower + sizes[top] < count:
        lower, top = lower + sizes[top], top + 1
    hashes, found = np.empty(sizes[top], np.uint64), 0
    for feature in features:
        value = hash_row(key, feature)
        if value >> shift == top:
            hashes[found], found = value, found + 1
    return hashes, int(lower)


def working_rows_key(params: Params, round_index: int) -> int:
    return _key(params.bagging_seed, _WORKING_ROWS, round_index)


def usable_features(params: Params, store: Store) -> np.ndarray:
    """Those with more than one bin and, under `feature_pre_filter`, a cut that leaves enough rows on each side."""
    usable = store.features.num_bins > 1
    if params.feature_pre_filter:
        sample_rows = store.binning.get("sample_rows", 0)
        least = params.min_data_in_leaf * sample_rows // store.rows
        usable &= np.rint(store.features.split_support * sample_rows) >= least
    return np.flatnonzero(usable)


def features_of_tree(params: Params, usable: np.ndarray, tree_index: int) -> np.ndarray:
    """The features that LightGBM gives this tree, for the same `feature_fraction_seed`."""
    total = len(usable)
    count = max(int(total * params.feature_fraction + 0.5), 1)
    if count >= total:
        return usable
    draw, steps = (_draw_each, total) if count > 1 and count > total / math.log2(count) else (_draw_few, count)
    # LightGBM draws once before the first tree.
    return usable[draw(state_after(params.feature_fraction_seed, (tree_index + 1) * steps), total, count)]


@compiled
def _draw_each(state: int, total: int, count: int) -> np.ndarray:
    chosen = np.zeros(total, np.bool_)
    for index in range(total):
        state = (MULTIPLIER * state + INCREMENT) & 0xFFFFFFFF
        chosen[index] = (state >> 16 & 32767) / 32768 < count / (total - index)
        count -= chosen[index]
    return chosen


@compiled
def _draw_few(state: int, total: int, count: int) -> np.ndarray:
    """Floyd's algorithm."""
    chosen = np.zeros(total, np.bool_)
    for last in range(total - count, total):
        state = (MULTIPLIER * state + INCREMENT) & 0xFFFFFFFF
        index = (state & 0x7FFFFFFF) % (last + 1)
        chosen[last if chosen[index] else index] = True
    return chosen
