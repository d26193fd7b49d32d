"""LightGBM's search for the best threshold. Every floating-point step repeats `split_search.cu`."""

import math
from typing import Any

import numpy as np

from oocgbm_kernels.cpu.threads import compiled
from oocgbm_kernels.records import FIRST_BIN_IS_COMMONEST, HAS_NAN_BIN, LANES, NO_FEATURE
from oocgbm_kernels.rules import EPSILON, SplitRules, plain_output, smoothed_output

u64 = np.uint64

_plain_output, _smoothed_output = compiled(plain_output), compiled(smoothed_output)


@compiled
def _leaf_gain(gradient: float, hessian: float, rows: int, parent_output: float, rules: SplitRules) -> float:
    shrunk = math.copysign(max(abs(gradient) - rules.lambda_l1, 0.0), gradient)
    curvature = hessian + rules.lambda_l2
    if rules.max_delta_step <= 0.0 and rules.path_smooth <= 0.0:
        return shrunk * shrunk / curvature
    output = _smoothed_output(_plain_output(gradient, hessian, rules), rows, parent_output, rules)
    return -(2.0 * shrunk * output + curvature * output * output)


@compiled
def _estimate_rows(hessian: int, rows_per_hessian: float) -> int:
    return int(hessian * rows_per_hessian + 0.5)


@compiled
def _scan(
    cells: np.ndarray,
    lane: Any,
    direction: int,
    first_bin: int,
    steps: int,
    rows: int,
    rows_per_hessian: float,
    query: Any,
    output: float,
    rules: SplitRules,
    best: Any,
) -> None:
    """Moves `steps` bins, from `first_bin` on, one by one to one side of the split: the right when going down."""
    gradient = hessian = 0
    gradient_unit, hessian_unit = query.gradient_unit, query.hessian_unit
    for step in range(steps):
        bin = first_bin + direction * step
        cell = u64(lane.first_cell + bin * LANES)
        if step and not (cells[cell, 0] or cells[cell, 1]):
            continue  # an empty bin repeats the last gain, which cannot beat it
        gradient += cells[cell, 0]
        hessian += cells[cell, 1]
        rows += _estimate_rows(cells[cell, 1], rows_per_hessian)
        near_hessian = hessian * hessian_unit + EPSILON
        if rows < rules.min_rows or near_hessian < rules.min_hessian:
            continue
        far_hessian = (best.hessian - hessian) * hessian_unit + EPSILON
        if best.rows - rows < rules.min_rows or far_hessian < rules.min_hessian:
            break
        gain = _leaf_gain(gradient * gradient_unit, near_hessian, rows, output, rules) + _leaf_gain(
            (best.gradient - gradient) * gradient_unit, far_hessian, best.rows - rows, output, rules
        )
        if gain > best.gain:
            downward = direction < 0
            best.gain = gain
            best.feature = lane.feature
            best.threshold = bin - 1 if downward else bin
            best.missing_left = downward
            best.left_gradient = best.gradient - gradient if downward else gradient
            best.left_hessian = best.hessian - hessian if downward else hessian
            best.left_rows = best.rows - rows if downward else rows


@compiled
def _search_feature(
    cells: np.ndarray, sibling: np.ndarray, lane: Any, rows: int, query: Any, rules: SplitRules, best: Any
) -> None:
    """Fills `best` for one feature. When subtracting, `cells` holds the parent's bins and is left with the node's."""
    total_gradient = total_hessian = 0
    subtracts = query.sibling_slot >= 0
    for bin in range(lane.num_bins):
        cell = u64(lane.first_cell + bin * LANES)
        if subtracts:
            cells[cell, 0] -= sibling[cell, 0]
            cells[cell, 1] -= sibling[cell, 1]
        total_gradient += cells[cell, 0]
        total_hessian += cells[cell, 1]
    best.gradient, best.hessian, best.rows = total_gradient, total_hessian, rows
    best.left_gradient = best.left_hessian = best.left_rows = best.threshold = best.missing_left = 0
    best.feature = NO_FEATURE
    hessian = total_hessian * query.hessian_unit + 2.0 * EPSILON
    rows_per_hessian = rows / hessian * query.hessian_unit
    gradient = total_gradient * query.gradient_unit
    output = _plain_output(gradient, hessian, rules) if query.is_root else query.output
    unsplit_gain = _leaf_gain(gradient, hessian, rows, output, rules)
    best.gain = unsplit_gain + rules.min_gain

    nan_floats = lane.flags & HAS_NAN_BIN != 0 and lane.num_bins > 2
    top_bin = lane.num_bins - 1 - nan_floats
    down, up, zero = np.int64(-1), np.int64(1), np.int64(0)  # not literals, which would compile `_scan` twice
    _scan(cells, lane, down, top_bin, top_bin, zero, rows_per_hessian, query, output, rules, best)
    if nan_floats:
        # LightGBM keeps no sums for a commonest first bin, and gives it the rows that the others leave.
        uncounted = zero
        if lane.flags & FIRST_BIN_IS_COMMONEST:
            uncounted += rows
            for bin in range(lane.num_bins):
                uncounted -= _estimate_rows(cells[lane.first_cell + bin * LANES, 1], rows_per_hessian)
        _scan(cells, lane, up, zero, lane.num_bins - 1, uncounted, rows_per_hessian, query, output, rules, best)
    elif lane.flags & HAS_NAN_BIN:
        best.missing_left = 0
    best.gain = 0.0 if best.feature == NO_FEATURE else best.gain - unsplit_gain


@compiled
def _beats(one: Any, other: Any) -> bool:
    """The higher gain wins, then the lower feature. Among non-splits, one that carries the node's totals wins."""
    if one.gain != other.gain:
        return one.gain > other.gain
    if one.feature != other.feature:
        return bool(np.uint32(one.feature) < np.uint32(other.feature))
    return one.rows > other.rows


@compiled
def search_bands(
    lanes: np.ndarray,
    band_cells: np.ndarray,
    first_band: int,
    histograms: np.ndarray,
    panel_first_cell: int,
    queries: np.ndarray,
    bucket_rows: np.ndarray,
    rules: SplitRules,
    masks: np.ndarray,
    best: np.ndarray,
    feature_gains: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Does [start, stop) of every band times every query. `best` has one spare entry, at its end."""
    spare = len(queries)
    for task in range(start, stop):
        band, index = first_band + task // len(queries), task % len(queries)
        query = queries[index]
        rows = query.parent_rows - bucket_rows[query.bucket] if query.sibling_slot >= 0 else bucket_rows[query.bucket]
        cells = histograms[query.slot, band_cells[band] - panel_first_cell :]
        sibling = histograms[query.sibling_slot, band_cells[band] - panel_first_cell :]
        mask = 0
        for lane in range(LANES):
            if masks[query.parent_mask, band] >> lane & 1:
                _search_feature(cells, sibling, lanes[band, lane], rows, query, rules, best[spare])
                if best[spare].feature != NO_FEATURE:
                    mask |= 1 << lane
                    if len(feature_gains):
                        gains, gain = feature_gains[query.gain_line], np.float32(max(best[spare].gain, 1e-37))
                        gains[band * LANES + lane] = max(gains[band * LANES + lane], gain)
                if _beats(best[spare], best[index]):
                    best[index] = best[spare]
        masks[query.mask, band] = mask


@compiled
def merge_candidates(candidates: np.ndarray, best: np.ndarray) -> None:
    for index in range(len(best)):
        if _beats(candidates[index], best[index]):
            best[index] = candidates[index]
