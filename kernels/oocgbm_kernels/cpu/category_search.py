"""LightGBM's search for the best set of categories. Every floating-point step repeats `category_search.cu`."""

from typing import Any

import numpy as np

from oocgbm_kernels.cpu.gains import (
    NodeSums,
    beats,
    estimate_rows,
    gain_at,
    leaf_gain,
    may_win,
    node_sums,
    only_split,
    raise_gain,
    scaled_gain,
    split_gain,
    step_of,
)
from oocgbm_kernels.cpu.threads import compiled
from oocgbm_kernels.records import (
    BY_THRESHOLD,
    HIGHEST_CATEGORIES,
    IS_CATEGORICAL,
    LANES,
    LOWEST_CATEGORIES,
    ONE_CATEGORY,
)
from oocgbm_kernels.rules import EPSILON, SplitRules


@compiled
def _order_bins(cells: np.ndarray, node: NodeSums, search: Any, rules: SplitRules) -> np.ndarray:
    """Returns the bins with at least `cat_smooth` rows, except bin 0, by rising mean gradient and then by number."""
    bins, keys, count = np.empty(len(cells), np.int64), np.empty(len(cells)), 0
    for bin in range(1, len(cells)):
        if estimate_rows(cells[bin, 1], node.rows_per_hessian) >= rules.cat_smooth:
            weight = cells[bin, 1] * search.hessian_unit + rules.cat_smooth
            bins[count], keys[count] = bin, cells[bin, 0] * search.gradient_unit / weight if weight > 0.0 else 0.0
            count += 1
    order = np.argsort(keys[:count], kind="mergesort")
    for index in range(count):
        order[index] = bins[order[index]]
    return order


@compiled
def _consider(left: tuple[int, int, int], node: NodeSums, search: Any, rules: SplitRules, best: Any) -> bool:
    """Tries the split whose left side sums to `left` (gradient, hessian, rows). Returns whether it replaced `best`."""
    gradient, hessian, rows = left
    left_hessian = hessian * search.hessian_unit + EPSILON
    right_hessian = (search.hessian - hessian) * search.hessian_unit + EPSILON
    right = ((search.gradient - gradient) * search.gradient_unit, right_hessian, node.rows - rows)
    gain = split_gain((gradient * search.gradient_unit, left_hessian, rows), right, 0, node.output, search, rules)
    if not gain > best.gain:
        return False
    best.gain, best.left_gradient, best.left_hessian, best.left_rows = gain, gradient, hessian, rows
    return True


@compiled
def _is_large_enough(hessian: int, rows: int, search: Any, rules: SplitRules) -> bool:
    return rows >= rules.min_rows and hessian * search.hessian_unit + EPSILON >= rules.min_hessian


@compiled
def _try_single_categories(cells: np.ndarray, node: NodeSums, search: Any, rules: SplitRules, best: Any) -> None:
    only = only_split(search, best.feature, len(cells) - 1)
    for bin in range(1, len(cells)):
        hessian, rows = cells[bin, 1], estimate_rows(cells[bin, 1], node.rows_per_hessian)
        if (
            (only < 0 or bin - 1 == only)
            and _is_large_enough(hessian, rows, search, rules)
            and _is_large_enough(search.hessian - hessian, node.rows - rows, search, rules)
            and _consider((cells[bin, 0], hessian, rows), node, search, rules, best)
        ):
            best.kind, best.threshold = ONE_CATEGORY, bin


@compiled
def _try_lowest_and_highest(cells: np.ndarray, node: NodeSums, search: Any, rules: SplitRules, best: Any) -> None:
    order = _order_bins(cells, node, search, rules)
    largest = min(rules.most_left_categories, (len(order) + 1) // 2)
    only = only_split(search, best.feature, largest - 1)
    for kind in range(LOWEST_CATEGORIES, HIGHEST_CATEGORIES + 1):
        gradient = hessian = rows = tried_rows = np.int64(0)
        for size in range(1, largest + 1):
            bin = order[size - 1 if kind == LOWEST_CATEGORIES else -size]
            gradient, hessian = gradient + cells[bin, 0], hessian + cells[bin, 1]
            rows += estimate_rows(cells[bin, 1], node.rows_per_hessian)
            if not _is_large_enough(hessian, rows, search, rules):
                continue
            others = node.rows - rows
            if others < rules.min_group_rows or not _is_large_enough(search.hessian - hessian, others, search, rules):
                break
            if rows - tried_rows >= rules.min_group_rows:
                tried_rows = rows
                if (only < 0 or size - 1 == only) and _consider((gradient, hessian, rows), node, search, rules, best):
                    best.kind, best.threshold = kind, size


@compiled
def _cells_of(histogram: np.ndarray, first_cell: int, lane: Any) -> np.ndarray:
    return histogram[first_cell + lane.first_cell :: step_of(lane)][: lane.num_bins]


@compiled
def search_categories(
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
    penalised: SplitRules,
) -> None:
    """Improves `best` with splits on categorical features. `search_bands` must have run on the same arguments.

    `penalised` is `rules` with `cat_l2` added, for splits that may send several categories left.
    """
    found = best[len(searches)]
    for task in range(start, stop):
        band, index = first_band + task // len(searches), task % len(searches)
        search = searches[index]
        node = node_sums(search, bucket_rows, rules)
        if rules.path_smooth > 0.0:
            unsplit_gain = gain_at(node.gradient, node.hessian, node.output, rules)
        else:
            unsplit_gain = leaf_gain((node.gradient, node.hessian, node.rows), 0.0, rules)
        for place in range(LANES):
            lane = lanes[band, place]
            if not (lane.flags & IS_CATEGORICAL and masks[search.parent_mask, band] >> place & 1 and lane.gain_factor):
                continue
            cells = _cells_of(histograms[search.slot], band_cells[band] - panel_first_cell, lane)
            found.gain, found.feature, found.kind = unsplit_gain + rules.min_gain, lane.feature, BY_THRESHOLD
            if lane.num_bins <= rules.most_one_hot_bins:
                _try_single_categories(cells, node, search, rules, found)
            else:
                _try_lowest_and_highest(cells, node, search, penalised, found)
            if found.kind == BY_THRESHOLD:
                continue
            found.gain, found.missing_left = (
                scaled_gain(found.gain - unsplit_gain, np.float64(lane.gain_factor), rules),
                0,
            )
            found.gradient, found.hessian, found.rows = search.gradient, search.hessian, node.rows
            masks[search.mask, band] |= 1 << place
            if not may_win(search, lane.feature, allowed, band, place):
                continue
            raise_gain(feature_gains, search.gain_line, band * LANES + place, found.gain)
            if beats(found, best[index]):
                best[index] = found


@compiled
def list_categories(
    lanes: np.ndarray,
    first_cells: np.ndarray,
    histograms: np.ndarray,
    searches: np.ndarray,
    bucket_rows: np.ndarray,
    rules: SplitRules,
    best: np.ndarray,
    categories: np.ndarray,
) -> None:
    """Writes to `categories` the bins that go left, for each many-category split in `best` on a feature in `lanes`."""
    for index in range(len(searches)):
        search, split = searches[index], best[index]
        is_on_many = LOWEST_CATEGORIES <= split.kind <= HIGHEST_CATEGORIES
        for place in range(lanes.size if is_on_many else 0):
            lane = lanes[place // LANES, place % LANES]
            if lane.feature == split.feature:
                cells = _cells_of(histograms[search.slot], first_cells[place // LANES], lane)
                order = _order_bins(cells, node_sums(search, bucket_rows, rules), search, rules)
                for size in range(1, split.threshold + 1):
                    categories[index, size - 1] = order[size - 1 if split.kind == LOWEST_CATEGORIES else -size]
