"""Exact quantiles of any number of rows, in bounded memory.

A *group* here is a set of rows that gets one quantile, such as a leaf. A sweep counts each group's values into buckets,
and the next looks only into the bucket that holds the quantile, until that bucket has a single value. Weights are
integers, so neither the buckets nor the devices change the result.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from oocgbm.runtime.team import ALONE, Team
from oocgbm_kernels import Device
from oocgbm_kernels.records import KEY_BUCKET, KEY_RANGE, Buffer, Weighing

_LEAST_BUCKETS, _MOST_BUCKETS, _BUCKETS_OF_ALL_GROUPS = 4, 256, 1 << 14
_LOWEST, _HIGHEST = np.iinfo(np.int64).min, np.iinfo(np.int64).max


class Located(NamedTuple):
    """What `locate` finds in each set of rows (such as a leaf): the `value` at a rank, and what interpolation needs.

    `value` is the lowest at which the running total of weights, in sorted order, exceeds the rank.
    """

    total: np.ndarray
    """The total weight of each set of rows (such as a leaf). Where it is 0, the other fields mean nothing."""
    value: np.ndarray
    before: np.ndarray
    """The total weight of the rows with a value below `value`."""
    previous: np.ndarray
    """The highest value below `value`, or NaN if there is none."""
    weight: np.ndarray
    """The total weight of the rows that have exactly `value`."""
    first_weight: np.ndarray
    """The weight, before scaling to an integer, of the first row that has `value`."""
    is_highest: np.ndarray
    """Whether `value` is the highest in its set of rows (such as a leaf)."""


def locate(
    device: Device,
    count: Callable[[Buffer, Buffer], None],
    groups: int,
    rank_of: Callable[[np.ndarray], np.ndarray],
    team: Team = ALONE,
) -> Located:
    """Find the value at one weighted rank in each of `groups` sets of rows, such as a tree's leaves.

    `rank_of` turns the sets' total weights into those ranks. `count(ranges, table)` must fill `table` with a histogram
    of this worker's values for each set, between the limits that `ranges` gives for the set.
    """
    bits = int(np.log2(np.clip(_BUCKETS_OF_ALL_GROUPS // groups, _LEAST_BUCKETS, _MOST_BUCKETS)))
    ranges = np.array([(_LOWEST, _HIGHEST, 64 - bits)] * groups, KEY_RANGE)
    found, before, previous = np.zeros(groups, KEY_BUCKET), np.zeros(groups, np.int64), np.full(groups, _HIGHEST)
    is_open, is_highest, total = np.ones(groups, bool), np.ones(groups, bool), None
    while is_open.any():
        table = device.kernels.new_key_table(groups, 1 << bits)
        count(device.put(ranges.copy()), table)
        local = _merged(device.get(table).view(KEY_BUCKET).reshape(-1, groups, 1 << bits))
        buckets = _merged(np.stack(team.gather(local)))
        if total is None:
            total = buckets["weight"].sum(axis=1)
            ranks, is_open = np.minimum(rank_of(total), total - 1), total > 0
        buckets = buckets[is_open]
        ends = before[is_open, None] + np.cumsum(buckets["weight"], axis=1)
        is_below = ends <= ranks[is_open, None]
        chosen = np.arange(len(buckets)), is_below.sum(axis=1)
        found[is_open] = buckets[chosen]
        before[is_open] = ends[chosen] - found["weight"][is_open]
        below = buckets["highest"].max(axis=1, where=is_below, initial=_LOWEST)
        previous[is_open] = np.where(below == _LOWEST, previous[is_open], below)
        is_highest[is_open] &= buckets["highest"].max(axis=1, initial=_LOWEST) == found["highest"][is_open]

        is_open &= found["lowest"] < found["highest"]
        widths = (found["highest"] - found["lowest"]).view(np.uint64).tolist()
        ranges["low"], ranges["high"] = np.where(is_open, found["lowest"], _HIGHEST), found["highest"]
        ranges["shift"] = [max(width.bit_length() - bits, 0) for width in widths]
    assert total is not None
    first_weight = (found["first"] & 0x7FFFFFFF).astype(np.int32).view(np.float32).astype(np.float64)
    return Located(
        total, _values(found["lowest"]), before, _values(previous), found["weight"], first_weight, is_highest
    )


def find_quantiles(
    device: Device,
    count: Callable[[Weighing, Buffer, Buffer], None],
    groups: int,
    quantile: float,
    weighing: Weighing,
    has_weights: bool,
    team: Team = ALONE,
) -> np.ndarray:
    """Return the `quantile` of each of `groups` sets of rows, interpolated as in LightGBM, or NaN for a weight of 0.

    `count(weighing, ranges, table)` fills histograms as for `locate`; `weighing` turns row weights into integers.
    """
    is_weighted = has_weights or weighing.is_relative
    weighing = weighing if is_weighted else weighing._replace(scale=1.0)

    def positions(total: np.ndarray) -> np.ndarray:
        return quantile * (total if is_weighted else total - 1)

    def ranks(total: np.ndarray) -> np.ndarray:
        return (np.floor if is_weighted else np.ceil)(positions(total)).astype(np.int64)

    found = locate(device, functools.partial(count, weighing), groups, ranks, team)
    beyond = positions(found.total) - found.before
    # How far the quantile lies from the previous value to the found one. It is all the way among equal values.
    if not is_weighted:
        share = np.minimum(beyond + 1, 1)
    else:
        first = np.rint(found.first_weight * weighing.scale)
        is_inner = (beyond < first) & ~(found.is_highest & (found.weight == first))
        share = np.where(is_inner, (found.first_weight >= 1) * beyond / np.maximum(first, 1), 1)
    with np.errstate(invalid="ignore"):
        between = found.previous + share * (found.value - found.previous)
    return np.where(found.total > 0, np.where((share == 1) | np.isnan(found.previous), found.value, between), np.nan)


def _merged(tables: np.ndarray) -> np.ndarray:
    merged = tables[0].copy()
    if len(tables) > 1:
        for field, combine in (("weight", np.sum), ("lowest", np.min), ("highest", np.max), ("first", np.min)):
            merged[field] = combine(tables[field], axis=0)
    return merged


def _values(keys: np.ndarray) -> np.ndarray:
    return (keys ^ (keys >> 63 & _HIGHEST)).view(np.float64)
