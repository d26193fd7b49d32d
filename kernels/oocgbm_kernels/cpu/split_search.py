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
    split_gain,
    step_of,
)
from oocgbm_kernels.cpu.threads import compiled
from oocgbm_kernels.records import (
    BY_THRESHOLD,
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


@compiled
def _direction_of(lane: Any) -> int:
    return 1 if lane.flags & INCREASING else -1 if lane.flags & DECREASING else 0


@compiled
def _sweep_bins(
    cells: np.ndarray,
    lane: Any,
    direction: int,
    first_bin: int,
    steps: int,
    rows: int,
    rows_per_hessian: float,
    search: Any,
    output: float,
    rules: SplitRules,
    best: Any,
) -> None:
    """Tries thresholds by moving `steps` bins, from `first_bin` on, one by one to the *near* side of the split.

    The near side is the right one when `direction` is -1. It starts with `rows` rows. If zero counts as missing, its
    bin stays on the far side. `best` holds the node's totals, and takes each split that beats its gain.
    """
    zero_bin = lane.flags >> ZERO_BIN_SHIFT if lane.flags & ZERO_IS_MISSING else -1
    only_threshold, slope = only_split(search, lane.feature, lane.num_bins - 2), direction * _direction_of(lane)
    downward = direction < 0
    gradient = hessian = 0
    gradient_unit, hessian_unit = search.gradient_unit, search.hessian_unit
    first_cell, cell_step = lane.first_cell, step_of(lane)
    for step in range(steps):
        bin = first_bin + direction * step
        cell = u64(first_cell + bin * cell_step)
        if bin == zero_bin:
            continue
        if step and not (cells[cell, 0] | cells[cell, 1]) and only_threshold < 0:
            continue  # An empty bin only repeats the gain of the threshold before.
        gradient += cells[cell, 0]
        hessian += cells[cell, 1]
        rows += estimate_rows(cells[cell, 1], rows_per_hessian)
        near_hessian = hessian * hessian_unit + EPSILON
        if rows < rules.min_rows or near_hessian < rules.min_hessian:
            continue
        far_hessian = (best.hessian - hessian) * hessian_unit + EPSILON
        if best.rows - rows < rules.min_rows or far_hessian < rules.min_hessian:
            break
        threshold = bin - 1 if downward else bin
        if only_threshold >= 0 and threshold != only_threshold:
            continue
        near = (gradient * gradient_unit, near_hessian, rows)
        far = ((best.gradient - gradient) * gradient_unit, far_hessian, best.rows - rows)
        gain = split_gain(near, far, slope, output, search, rules)
        if gain > best.gain:
            best.gain = gain
            best.feature = lane.feature
            best.threshold = threshold
            best.missing_left = downward
            best.left_gradient = best.gradient - gradient if downward else gradient
            best.left_hessian = best.hessian - hessian if downward else hessian
            best.left_rows = best.rows - rows if downward else rows


@compiled
def _search_feature(
    cells: np.ndarray, sibling: np.ndarray, lane: Any, node: NodeSums, search: Any, rules: SplitRules, best: Any
) -> None:
    """Fills `best` with the best split of the feature `lane`. For a categorical one it only checks the totals.

    If `search` has a sibling, `cells` starts as the parent's histogram, and `sibling` is subtracted from it in place.
    """
    total_gradient = total_hessian = 0
    subtracts, first_cell, cell_step = search.sibling_slot >= 0, lane.first_cell, step_of(lane)
    for bin in range(lane.num_bins):
        cell = u64(first_cell + bin * cell_step)
        if subtracts:
            cells[cell, 0] -= sibling[cell, 0]
            cells[cell, 1] -= sibling[cell, 1]
        total_gradient += cells[cell, 0]
        total_hessian += cells[cell, 1]
    if lane.omitted_bin >= 0:
        cells[lane.first_cell + lane.omitted_bin, 0] += search.gradient - total_gradient
        cells[lane.first_cell + lane.omitted_bin, 1] += search.hessian - total_hessian
        total_gradient, total_hessian = search.gradient, search.hessian
    best.gradient, best.hessian, best.rows = total_gradient, total_hessian, node.rows
    best.left_gradient = best.left_hessian = best.left_rows = best.threshold = best.missing_left = 0
    best.gain, best.feature, best.kind = 0.0, NO_FEATURE, BY_THRESHOLD
    if total_gradient != search.gradient or total_hessian != search.hessian:
        best.gain, best.feature, best.kind = math.inf, lane.feature, WRONG_SUMS
        return
    if lane.flags & IS_CATEGORICAL:
        return
    gradient, hessian, rows_per_hessian, output, rows = node
    unsplit_gain = leaf_gain((gradient, hessian, rows), output, rules)
    best.gain = unsplit_gain + rules.min_gain

    nan_picks_side = lane.flags & HAS_NAN_BIN != 0 and lane.num_bins > 2
    top_bin = lane.num_bins - 1 - nan_picks_side
    down, up, zero = np.int64(-1), np.int64(1), np.int64(0)  # With literals, numba would compile `_sweep_bins` twice.
    _sweep_bins(cells, lane, down, top_bin, top_bin, zero, rows_per_hessian, search, output, rules, best)
    if nan_picks_side or lane.flags & ZERO_IS_MISSING:
        # If the first bin is the commonest, LightGBM gives it all the rows that the other bins' estimates leave.
        uncounted = zero
        if nan_picks_side and lane.flags & FIRST_BIN_IS_COMMONEST:
            uncounted += rows
            for bin in range(lane.num_bins):
                uncounted -= estimate_rows(cells[lane.first_cell + bin * step_of(lane), 1], rows_per_hessian)
        _sweep_bins(cells, lane, up, zero, lane.num_bins - 1, uncounted, rows_per_hessian, search, output, rules, best)
    elif lane.flags & HAS_NAN_BIN:
        best.missing_left = 0
    best.gain = 0.0 if best.feature == NO_FEATURE else best.gain - unsplit_gain
    if best.feature != NO_FEATURE and _direction_of(lane) and search.monotone_factor != 1.0:
        best.gain = (best.gain - rules.min_gain) * search.monotone_factor + rules.min_gain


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
    spare = len(searches)
    for task in range(start, stop):
        band, index = first_band + task // len(searches), task % len(searches)
        search = searches[index]
        if masks[search.parent_mask, band] == 0:
            masks[search.mask, band] = 0
            continue
        node = node_sums(search, bucket_rows, rules)
        cells = histograms[search.slot, band_cells[band] - panel_first_cell :]
        sibling = histograms[search.sibling_slot, band_cells[band] - panel_first_cell :]
        mask = 0
        for lane in range(LANES):
            if masks[search.parent_mask, band] >> lane & 1:
                _search_feature(cells, sibling, lanes[band, lane], node, search, rules, best[spare])
                found = best[spare]
                mask |= (found.feature != NO_FEATURE) << lane
                if found.kind != WRONG_SUMS and not may_win(search, lanes[band, lane].feature, allowed, band, lane):
                    continue
                if found.feature != NO_FEATURE:
                    raise_gain(feature_gains, search.gain_line, band * LANES + lane, found.gain)
                if beats(found, best[index]):
                    best[index] = found
        masks[search.mask, band] = mask


@compiled
def merge_candidates(candidates: np.ndarray, best: np.ndarray) -> None:
    for index in range(len(best)):
        if beats(candidates[index], best[index]):
            best[index] = candidates[index]
