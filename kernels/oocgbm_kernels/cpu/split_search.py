"""LightGBM's search for the best threshold. Every floating-point step repeats `split_search.cu`."""

import math
from typing import Any

import numpy as np

from oocgbm_kernels.cpu.gains import (
    NodeSums,
    beats,
    estimate_rows,
    leaf_gain,
    may_win,
    node_sums,
    only_split,
    raise_gain,
    scaled_gain,
    split_gain,
    step_of,
)
from oocgbm_kernels.cpu.memory import FLAGS, add_to_cell, array_at, first_flags, lowest_bit
from oocgbm_kernels.cpu.threads import compiled, inlined
from oocgbm_kernels.records import (
    BY_THRESHOLD,
    CELL_BYTES,
    DECREASING,
    FIRST_BIN_IS_COMMONEST,
    HAS_NAN_BIN,
    INCREASING,
    IS_CATEGORICAL,
    LANES,
    NO_FEATURE,
    WRONG_SUMS,
    ZERO_BIN_SHIFT,
    ZERO_IS_MISSING,
)
from oocgbm_kernels.rules import EPSILON, SplitRules

u64 = np.uint64

_FEW_BINS, _MOST_BINS = 4, 1 << 16
# A split is passed over only if its rough gain falls short by more than this factor, which rounding cannot explain.
_MARGIN = 1 - 1e-9


@inlined
def _direction_of(lane: Any) -> int:
    return 1 if lane.flags & INCREASING else -1 if lane.flags & DECREASING else 0


@inlined
def _cell_of(cells: int, lane: Any, bin: int) -> np.ndarray:
    """Returns the gradient and hessian of a feature's `bin`. `cells` is the address of its first."""
    return array_at(cells + bin * step_of(lane) * CELL_BYTES, 2, np.int64)


@inlined
def _collect_bins(cells: int, sibling: int, lane: Any, search: Any, bins: np.ndarray) -> tuple[int, int, int]:
    """Lists in `bins` a feature's bins that are worth trying. Returns their count, and their gradient and hessian.

    `cells` is the address of the feature's first bin. If `sibling` is one too, it is first subtracted in place. The
    processor cannot predict which bins are empty, so they are flagged 64 at a time without a branch.
    """
    count = gradient = hessian = 0
    keeps_from = 0 if search.threshold_key or lane.num_bins <= _FEW_BINS else lane.num_bins - 2
    for first in range(0, lane.num_bins, FLAGS):
        some, flags = min(lane.num_bins - first, FLAGS), 0
        for index in range(some):
            cell = _cell_of(cells, lane, first + index)
            own_gradient, own_hessian = cell[0], cell[1]
            if sibling:
                other = _cell_of(sibling, lane, first + index)
                cell[0], cell[1] = own_gradient, own_hessian = own_gradient - other[0], own_hessian - other[1]
            gradient, hessian = gradient + own_gradient, hessian + own_hessian
            flags |= int(own_gradient | own_hessian != 0) << index
        # A sweep may start at the first bin or at one of the last two, and the omitted bin is yet to be filled.
        flags |= int(first == 0)
        if keeps_from < first + some:
            flags |= -1 << max(keeps_from - first, 0) & first_flags(some)
        if first <= lane.omitted_bin < first + some:
            flags |= 1 << lane.omitted_bin - first
        while flags:
            bins[u64(count)], count, flags = first + lowest_bit(flags), count + 1, flags & flags - 1
    if lane.omitted_bin < 0:
        return count, gradient, hessian
    add_to_cell(cells + lane.omitted_bin * CELL_BYTES, search.gradient - gradient, search.hessian - hessian)
    return count, search.gradient, search.hessian


@inlined
def _sweep_bins(
    cells: int,
    bins: np.ndarray,
    lane: Any,
    places: tuple[int, int, int],
    rows: int,
    node: NodeSums,
    search: Any,
    rules: SplitRules,
    rival_gain: float,
    best: Any,
) -> None:
    """Tries thresholds by moving the `bins` at `range(*places)`, one by one, to the *near* side of the split.

    The near side is the right one if the step is -1. It starts with `rows` rows. If zero counts as missing, its bin
    stays on the far side. `best` takes each split that beats its gain. Once it has one, those that are clearly below
    `rival_gain` are passed over, since another feature wins anyway.
    """
    first, stop, direction = places
    zero_bin = lane.flags >> ZERO_BIN_SHIFT if lane.flags & ZERO_IS_MISSING else -1
    only_threshold, slope = only_split(search, lane.feature, lane.num_bins - 2), direction * _direction_of(lane)
    is_plain = not rules.is_monotone and rules.max_delta_step <= 0.0 and rules.path_smooth <= 0.0
    gradient_unit, hessian_unit = search.gradient_unit, search.hessian_unit
    total_gradient, total_hessian, downward = search.gradient, search.hessian, direction < 0
    bar = _MARGIN * (best.gain if best.feature == NO_FEATURE else max(best.gain, rival_gain))
    gradient = hessian = 0
    for step in range((stop - first) * direction):
        bin = np.int64(bins[u64(first + step * direction)])
        if bin == zero_bin:
            continue
        bin_gradient, bin_hessian = _cell_of(cells, lane, bin)[0], _cell_of(cells, lane, bin)[1]
        gradient, hessian = gradient + bin_gradient, hessian + bin_hessian
        rows += estimate_rows(bin_hessian, node.rows_per_hessian)
        near_hessian = hessian * hessian_unit + EPSILON
        if rows < rules.min_rows or near_hessian < rules.min_hessian:
            continue
        far_hessian = (total_hessian - hessian) * hessian_unit + EPSILON
        if node.rows - rows < rules.min_rows or far_hessian < rules.min_hessian:
            break
        near = (gradient * gradient_unit, near_hessian, rows)
        far = ((total_gradient - gradient) * gradient_unit, far_hessian, node.rows - rows)
        # This bound on the gain needs no division.
        near_weight, far_weight = near_hessian + rules.lambda_l2, far_hessian + rules.lambda_l2
        if is_plain and near[0] * near[0] * far_weight + far[0] * far[0] * near_weight < bar * near_weight * far_weight:
            continue
        threshold = bin - 1 if downward else bin
        if threshold != only_threshold if only_threshold >= 0 else step and not (bin_gradient | bin_hessian):
            continue  # An empty bin only repeats the gain of the threshold before.
        gain = split_gain(near, far, slope, node.output, search, rules)
        if gain > best.gain:
            best.gain, bar = gain, _MARGIN * max(gain, rival_gain)
            best.feature, best.threshold, best.missing_left = lane.feature, threshold, downward
            best.left_gradient = total_gradient - gradient if downward else gradient
            best.left_hessian = total_hessian - hessian if downward else hessian
            best.left_rows = node.rows - rows if downward else rows


@inlined
def _search_thresholds(
    cells: int,
    bins: np.ndarray,
    count: int,
    lane: Any,
    node: NodeSums,
    search: Any,
    rules: SplitRules,
    rival: float,
    best: Any,
) -> None:
    """Fills `best` with the best split of the numerical feature `lane`, from the first `count` of its `bins`.

    If no split gains as much as `rival`, it may give any valid one.
    """
    unsplit_gain = leaf_gain((node.gradient, node.hessian, node.rows), node.output, rules)
    best.gain, nan_picks_side = unsplit_gain + rules.min_gain, lane.flags & HAS_NAN_BIN != 0 and lane.num_bins > 2
    for sweep in range(2 if nan_picks_side or lane.flags & ZERO_IS_MISSING else 1):
        places, uncounted = (0, count - 1, 1) if sweep else (count - 1 - nan_picks_side, 0, -1), 0
        # If the first bin is the commonest, LightGBM gives it all the rows that the other bins' estimates leave.
        if sweep and nan_picks_side and lane.flags & FIRST_BIN_IS_COMMONEST:
            uncounted = node.rows
            for place in range(count):
                uncounted -= estimate_rows(_cell_of(cells, lane, bins[place])[1], node.rows_per_hessian)
        _sweep_bins(cells, bins, lane, places, uncounted, node, search, rules, unsplit_gain + rival, best)
    if lane.flags & HAS_NAN_BIN and not (nan_picks_side or lane.flags & ZERO_IS_MISSING):
        best.missing_left = 0
    factor = np.float64(lane.gain_factor) * (search.monotone_factor if _direction_of(lane) else 1.0)
    best.gain = 0.0 if best.feature == NO_FEATURE else scaled_gain(best.gain - unsplit_gain, factor, rules)


@compiled
def search_bands(
    lanes: np.ndarray,
    band_cells: np.ndarray,
    first_band: int,
    histograms: np.ndarray,
    panel_first_cell: int,
    searches: np.ndarray,
    bucket_rows: np.ndarray,
    rules: SplitRules,
    masks: np.ndarray,
    allowed: np.ndarray,
    best: np.ndarray,
    feature_gains: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Puts each node's best numerical split into `best` (whose extra last entry is scratch), and fills in `masks`.

    It runs tasks [start, stop), each one band for one node of `searches`. It also raises any `feature_gains`.
    """
    found, bins = best[len(searches)], np.empty(_MOST_BINS, np.uint16)
    first_cell, slot_bytes = np.int64(histograms.ctypes.data) - panel_first_cell * CELL_BYTES, histograms.strides[0]
    band, index = first_band + start // len(searches), start % len(searches) - 1
    for _ in range(start, stop):
        band, index = (band + 1, 0) if index + 1 == len(searches) else (band, index + 1)
        search = searches[index]
        waiting, mask, node = np.int64(masks[search.parent_mask, band]), 0, node_sums(search, bucket_rows, rules)
        if node.rows < 2 * rules.min_rows:
            waiting, best[index].rows = np.int64(0), node.rows
            best[index].gradient, best[index].hessian = search.gradient, search.hessian
        while waiting:
            place, waiting = lowest_bit(waiting), waiting & waiting - 1
            lane = lanes[band, place]
            offset = first_cell + (band_cells[band] + lane.first_cell) * CELL_BYTES
            sibling = offset + search.sibling_slot * slot_bytes if search.sibling_slot >= 0 else 0
            cells = offset + search.slot * slot_bytes
            count, gradient, hessian = _collect_bins(cells, sibling, lane, search, bins)
            found.gradient, found.hessian, found.rows = gradient, hessian, node.rows
            is_sound = gradient == search.gradient and hessian == search.hessian
            found.left_gradient = found.left_hessian = found.left_rows = found.threshold = found.missing_left = 0
            found.gain, found.feature, found.kind = 0.0, NO_FEATURE, BY_THRESHOLD
            if not is_sound:
                found.gain, found.feature, found.kind = math.inf, lane.feature, WRONG_SUMS
            elif not lane.flags & IS_CATEGORICAL and lane.gain_factor > 0:
                rival = 0.0 if len(feature_gains) or lane.gain_factor > 1 else best[index].gain
                _search_thresholds(cells, bins, count, lane, node, search, rules, rival, found)
            mask |= (found.feature != NO_FEATURE) << place
            if not (len(feature_gains) or beats(found, best[index])):
                continue
            if is_sound and not may_win(search, lane.feature, allowed, band, place):
                continue
            if found.feature != NO_FEATURE:
                raise_gain(feature_gains, search.gain_line, band * LANES + place, found.gain)
            if beats(found, best[index]):
                best[index] = found
        masks[search.mask, band] = mask


@compiled
def merge_candidates(candidates: np.ndarray, best: np.ndarray) -> None:
    for index in range(len(best)):
        if beats(candidates[index], best[index]):
            best[index] = candidates[index]
