"""Bagging and feature sampling. A draw follows from the seed and the round, tree or row, never from earlier draws."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from oocgbm.params import Params
from oocgbm.params.lightgbm_random import INCREMENT, MULTIPLIER, state_after
from oocgbm_kernels.cpu.partition import hash_row
from oocgbm_kernels.cpu.threads import compiled
from oocgbm_kernels.records import Bag

_BAGGING, _WORKING_ROWS, _NODE_FEATURES, _THRESHOLDS, _ROUNDING = 1, 2, 3, 4, 5
_LEAST_ROUGH_COUNT = 1024


def _key(seed: int, *numbers: int) -> int:
    for number in numbers:
        seed = int(hash_row(np.uint64(seed % 2**64), number))
    return seed


@dataclass(frozen=True)
class Sampling:
    """The settings for sampling rows and features. A field without a description is the parameter of its name."""

    data_sample_strategy: str
    bagging_freq: int
    bagging_fraction: float
    bagging_seed: int
    bagging_by_query: bool
    class_fractions: tuple[float, float] | None
    """Under balanced bagging, the shares of the negative and of the positive rows that are drawn."""
    top_rate: float
    other_rate: float
    feature_fraction: float
    feature_fraction_bynode: float
    feature_fraction_seed: int
    extra_trees: bool
    extra_seed: int
    working_set_refresh: int | None

    @classmethod
    def from_params(cls, params: Params) -> Self:
        fractions = (params.neg_bagging_fraction, params.pos_bagging_fraction)
        bags = params.data_sample_strategy == "bagging" and params.bagging_freq > 0
        is_balanced = bags and params.objective == "binary" and not params.bagging_by_query and min(fractions) < 1
        return params.narrowed(cls, class_fractions=fractions if is_balanced else None)

    @property
    def draws_by_node(self) -> bool:
        return self.feature_fraction_bynode < 1 or self.extra_trees

    @property
    def is_random(self) -> bool:
        """Whether anything is drawn, so that two rounds on the same gradients may grow different trees."""
        draws_rows = self.data_sample_strategy == "goss" or self.class_fractions is not None or self._draw(0) != Bag()
        return draws_rows or self.feature_fraction < 1 or self.draws_by_node

    def bag_key(self, round_index: int) -> int:
        period = self.bagging_freq if self.data_sample_strategy == "bagging" else 1
        return _key(self.bagging_seed, _BAGGING, round_index // period)

    def bag(self, round_index: int) -> Bag:
        """Return the `Bag` that picks the round's rows: all, if bagging is off, balanced or by query."""
        return Bag() if self.bagging_by_query else self._draw(round_index)

    def query_bag(self, round_index: int) -> Bag:
        """Return the `Bag` that picks the round's queries, by their first rows: all, without `bagging_by_query`."""
        return self._draw(round_index) if self.bagging_by_query else Bag()

    def _draw(self, round_index: int) -> Bag:
        if self.bagging_freq <= 0 or self.bagging_fraction >= 1 or self.class_fractions:
            return Bag()
        return Bag(self.bag_key(round_index), int(self.bagging_fraction * 2**32))

    def working_rows_key(self, round_index: int) -> int:
        return _key(self.bagging_seed, _WORKING_ROWS, round_index)

    def rounding_key(self, tree: int) -> int:
        return _key(self.bagging_seed, _ROUNDING, tree)

    def root_keys(self, tree: int) -> tuple[int, int]:
        """Return the random keys for the features and the thresholds of the root of a model's tree number `tree`.

        A child's keys are the hashes of 0 (left) or 1 under its parent's.
        """
        return _key(self.feature_fraction_seed, _NODE_FEATURES, tree), _key(self.extra_seed, _THRESHOLDS, tree)

    def features_of_tree(self, candidates: np.ndarray, tree_number: int) -> np.ndarray:
        """Return the `feature_fraction` of `candidates` that LightGBM would draw for a model's tree `tree_number`."""
        total = len(candidates)
        count = max(int(total * self.feature_fraction + 0.5), 1)
        if count >= total:
            return candidates
        draw, steps = (_draw_each, total) if count > 1 and count > total / math.log2(count) else (_draw_few, count)
        # LightGBM draws once before the first tree.
        return candidates[draw(state_after(self.feature_fraction_seed, (tree_number + 1) * steps), total, count)]


def feature_limits(keys: np.ndarray, features: np.ndarray, count: int) -> np.ndarray | int:
    """Return the `count`-th lowest hash of `features` under each key. A node may use the features up to that hash.

    For a large `count` it is an estimate, which admits `count` features give or take about 3%.
    """
    if count >= _LEAST_ROUGH_COUNT:
        return (count << 64) // len(features)
    return _ranked_hashes(keys, features, count)


@compiled
def _ranked_hashes(keys: np.ndarray, features: np.ndarray, count: int) -> np.ndarray:
    """Return the `count`-th lowest hash of `features` under each key, by narrowing the rivals down a byte at a time."""
    ranked, hashes, sizes = np.empty_like(keys), np.empty(len(features), np.uint64), np.empty(256, np.int64)
    for index, key in enumerate(keys):
        for place, feature in enumerate(features):
            hashes[place] = hash_row(key, feature)
        rivals, rank, shift = len(features), count, 56
        while rivals > 1:
            sizes[:] = 0
            for place in range(rivals):
                sizes[np.int64(hashes[place]) >> shift & 255] += 1
            byte = kept = 0
            while sizes[byte] < rank:
                rank, byte = rank - sizes[byte], byte + 1
            for place in range(rivals):
                if np.int64(hashes[place]) >> shift & 255 == byte:
                    hashes[kept], kept = hashes[place], kept + 1
            rivals, shift = kept, shift - 8
        ranked[index] = hashes[0]
    return ranked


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
    """Return `total` bools, `count` of them true, drawn by Floyd's algorithm from LightGBM's random `state`."""
    chosen = np.zeros(total, np.bool_)
    for last in range(total - count, total):
        state = (MULTIPLIER * state + INCREMENT) & 0xFFFFFFFF
        index = (state & 0x7FFFFFFF) % (last + 1)
        chosen[last if chosen[index] else index] = True
    return chosen
