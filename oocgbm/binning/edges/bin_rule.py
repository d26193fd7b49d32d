"""LightGBM's rules for a numerical feature: where its bin edges go, and which of its values count as missing."""

import dataclasses
from typing import cast

import numpy as np

from oocgbm.binning.edges.forced_bins import ForcedEdges
from oocgbm.binning.edges.sorted_sample import SortedSample, rows_of_value, unlisted_zeros
from oocgbm.params import Params
from oocgbm_kernels.binning import ZERO_THRESHOLD, ColumnSummary
from oocgbm_kernels.cpu.threads import compiled
from oocgbm_storage import MISSING_ZERO, FeatureTable

_LARGEST_NUMBER = float(np.finfo(np.float64).max)
# As in LightGBM, the fullest bin is recorded as the most frequent only with this share of the rows.
SHARE_OF_A_FREQUENT_BIN = 0.7
# A count that starts as a literal 0 makes numba compile every function that it is passed to twice.
NONE_YET = cast(int, np.int64(0))


@compiled
def count_distinct(
    sample: SortedSample,
    feature: int,
    extremes: tuple[float, float],
    least_count: int,
    values: np.ndarray,
    counts: np.ndarray,
) -> tuple[int, int, int]:
    """Writes the distinct non-zero numbers of one `feature` of the `sample` into `values` and `counts`.

    Returns how many distinct numbers, zeros and NaNs there are. `extremes` are the feature's minimum and maximum over
    all rows. Each is counted at least `least_count` times, even if it was not sampled.
    """
    ordered = sample.values[sample.starts[feature] : sample.stops[feature]]
    numbers = len(ordered)
    while numbers > 0 and np.isnan(ordered[numbers - 1]):
        numbers -= 1
    distinct, zeros = 0, unlisted_zeros(sample, feature)
    for index in range(-1, numbers + 1):
        is_extreme = index < 0 or index == numbers
        if is_extreme and (least_count == 0 or extremes[0] > extremes[1]):
            continue
        value = extremes[0] if index < 0 else extremes[1] if index == numbers else np.float64(ordered[index])
        rows = 0 if is_extreme else rows_of_value(sample, sample.starts[feature] + index)
        if abs(value) <= ZERO_THRESHOLD:
            zeros += rows
            continue
        # Neighbouring doubles count as one value: no cut fits between them. The cheap test spares the exact one.
        last = values[distinct - 1] if distinct else 0.0
        if distinct == 0 or (
            value != last and (value - last > abs(last) * 1e-15 or value > np.nextafter(last, np.inf))
        ):
            counts[distinct] = 0
            distinct += 1
        values[distinct - 1] = value
        counts[distinct - 1] += rows
    if least_count and extremes[0] <= extremes[1]:
        if abs(extremes[0]) > ZERO_THRESHOLD:
            counts[0] = max(counts[0], least_count)
        if abs(extremes[1]) > ZERO_THRESHOLD:
            counts[distinct - 1] = max(counts[distinct - 1], least_count)
        if min(abs(extremes[0]), abs(extremes[1])) <= ZERO_THRESHOLD:
            zeros = max(zeros, least_count)
    return distinct, zeros, len(ordered) - numbers + sample.nans[feature]


@compiled
def add_cut(below: float, above: float, edges: np.ndarray, count: int) -> int:
    """Adds an edge midway between `below` and `above` to `edges[:count]`, unless it repeats. Returns the new count."""
    middle = (below + above) / 2
    if np.isinf(middle):
        middle = below / 2 + min(above, _LARGEST_NUMBER) / 2
    cut = np.nextafter(middle, np.inf)
    if count > 0 and cut <= np.nextafter(edges[count - 1], np.inf):
        return count
    edges[count] = cut
    return count + 1


@compiled
def cut_one_sign(
    values: np.ndarray, counts: np.ndarray, rows: int, bins: int, min_data_in_bin: int, edges: np.ndarray
) -> int:
    """Writes the `edges` that cut sorted distinct `values` of one sign into at most `bins` bins. Returns their number.

    `counts` has the number of rows with each value, and `rows` is the sum of `counts`.
    """
    cuts = open_rows = NONE_YET
    if len(values) <= bins:
        for index in range(len(values) - 1):
            open_rows += counts[index]
            if open_rows >= min_data_in_bin:
                cuts_before, cuts = cuts, add_cut(values[index], values[index + 1], edges, cuts)
                open_rows = open_rows if cuts == cuts_before else 0
        return cuts

    bins = max(1, min(bins, rows // min_data_in_bin))
    heavy_count = rows / bins  # a value with this many rows gets a bin to itself
    light_rows, light_bins, bins_left = rows, bins, bins
    for count in counts:
        if count >= heavy_count:
            light_rows -= count
            light_bins -= 1
    target = light_rows / light_bins
    for index in range(len(values) - 1):
        if bins_left == 1:
            break
        is_heavy = counts[index] >= heavy_count
        open_rows += counts[index]
        if not is_heavy:
            light_rows -= counts[index]
        if is_heavy or open_rows >= target or (counts[index + 1] >= heavy_count and open_rows >= max(1.0, target / 2)):
            cuts = add_cut(values[index], values[index + 1], edges, cuts)
            open_rows = 0
            bins_left -= 1
            if not is_heavy:
                light_bins -= 1
                target = light_rows / light_bins
    return cuts


@compiled
def _cut_around_zero(values: np.ndarray, counts: np.ndarray, bins: int, min_data_in_bin: int, edges: np.ndarray) -> int:
    """Writes the `edges` of up to `bins` bins, for negative `values`, zero and positive ones. Returns their number."""
    negatives = negative_rows = positive_rows = used = NONE_YET
    for index in range(len(values)):
        if values[index] < 0:
            negatives += 1
            negative_rows += counts[index]
        else:
            positive_rows += counts[index]
    if negatives > 0 and bins > 1:
        share = max(1, int(negative_rows / (negative_rows + positive_rows) * (bins - 1)))
        used = cut_one_sign(values[:negatives], counts[:negatives], negative_rows, share, min_data_in_bin, edges)
        edges[used] = -ZERO_THRESHOLD
        used += 1
    share = bins - 1 - used
    if positive_rows > 0 and share > 0:
        edges[used] = ZERO_THRESHOLD
        used += 1
        rest = edges[used:]
        used += cut_one_sign(values[negatives:], counts[negatives:], positive_rows, share, min_data_in_bin, rest)
    edges[used] = np.inf
    return used + 1


@compiled
def _cut_between_forced(
    values: np.ndarray,
    counts: np.ndarray,
    zeros: int,
    bins: int,
    min_data_in_bin: int,
    candidates: tuple[np.ndarray, np.ndarray],
    edges: np.ndarray,
) -> int:
    """As `_cut_around_zero`, for a feature with forced bounds. `candidates` are its bounds and ranks in `ForcedEdges`.

    Zero's edges come first, and then as many forced bounds as fit. The ranges between those share the bins that are
    left, by their rows, and the last range takes all that the others do not use.
    """
    bounds, ranks = candidates
    has_negatives, has_positives = len(values) > 0 and values[0] < 0, len(values) > 0 and values[-1] > 0
    below_zero = has_negatives and bins > 1
    above_zero = has_positives if bins > 2 else bins == 2 and not has_negatives
    forced = min(len(bounds) - 3, bins - 1 - below_zero - above_zero)
    shared = spare = bins - 1 - below_zero - above_zero - forced
    all_rows, used, stop = max(zeros + counts.sum(), 1), NONE_YET, NONE_YET
    for index in range(len(bounds)):
        bound, is_last = bounds[index], index == len(bounds) - 1
        if not (ranks[index] < forced if ranks[index] >= 0 else is_last or (below_zero if bound < 0 else above_zero)):
            continue
        start = stop
        while stop < len(values) and (is_last or values[stop] < bound):
            stop += 1
        rows = counts[start:stop].sum()
        share = spare if is_last else min(int(rows * shared / all_rows + 0.5), spare)
        cuts = cut_one_sign(values[start:stop], counts[start:stop], rows, share + 1, min_data_in_bin, edges[used:])
        edges[used + cuts] = bound
        used, spare = used + cuts + 1, spare - cuts
    return used


@compiled
def _weigh_bins(
    values: np.ndarray, counts: np.ndarray, zeros: int, nans: int, edges: np.ndarray
) -> tuple[int, float, int, float]:
    """Returns a feature's `most_frequent_bin` and `split_support`, then its fullest bin and the share outside that.

    The first is the bin with 70% or more of the rows, or else the bin of zero. The second is the largest share of the
    rows that any cut leaves on its smaller side.
    """
    total = zeros + nans
    for count in counts:
        total += count
    zero_bin = -1
    index = left = support = fullest = fullest_rows = 0
    for bin_number in range(len(edges)):
        rows = 0
        if zero_bin < 0 and edges[bin_number] >= 0:
            zero_bin, rows = bin_number, zeros
        while index < len(values) and values[index] <= edges[bin_number]:
            rows += counts[index]
            index += 1
        if rows > fullest_rows:
            fullest, fullest_rows = bin_number, rows
        left += rows
        support = max(support, min(left, total - left))
    if nans > fullest_rows:
        fullest, fullest_rows = len(edges), nans
    most_frequent = fullest if fullest_rows / total >= SHARE_OF_A_FREQUENT_BIN else zero_bin
    return most_frequent, support / total, fullest, (total - fullest_rows) / total


@compiled
def find_edges(
    sample: SortedSample,
    facts: tuple,
    forced: ForcedEdges | None,
    is_whole_table: bool,
    min_data_in_bin: int,
    edges: np.ndarray,
    results: tuple,
) -> int:
    """Writes the bin edges of many features into `edges`, one feature after the other, and returns their number.

    `facts` is (minimum, maximum, has_nan_bin, max_bin) by feature, over all rows, so that an extreme or NaN that the
    sample lacks still gets a bin. `results` is filled in with the number of edges, and what `_weigh_bins` returns.
    """
    minimum, maximum, has_nan_bin, max_bin = facts
    edge_counts, most_frequent_bin, split_support, fullest, density = results
    values = np.empty(sample.rows + 2, np.float64)
    counts = np.empty(sample.rows + 2, np.int64)
    least_count = 0 if is_whole_table else min_data_in_bin
    used = 0
    for feature in range(len(sample.starts)):
        extremes = (minimum[feature], maximum[feature])
        distinct, zeros, nans = count_distinct(sample, feature, extremes, least_count, values, counts)
        if has_nan_bin[feature]:
            bins, nans = max_bin[feature] - 1, max(nans, least_count)
        else:
            bins, zeros, nans = max_bin[feature], zeros + nans, 0
        found, count = (values[:distinct], counts[:distinct]), 0
        # numba compiles this branch only if there are forced bounds.
        if forced is not None:
            start, stop = forced.starts[feature], forced.starts[feature + 1]
            if stop > start:
                candidates = forced.bounds[start:stop], forced.ranks[start:stop]
                count = _cut_between_forced(*found, zeros, bins, min_data_in_bin, candidates, edges[used:])
        if count == 0:
            count = _cut_around_zero(*found, bins, min_data_in_bin, edges[used:])
        most_frequent_bin[feature], split_support[feature], fullest[feature], density[feature] = _weigh_bins(
            *found, zeros, nans, edges[used : used + count]
        )
        edge_counts[feature] = count
        used += count
    return used


def has_nan_bins(params: Params) -> bool:
    """Returns whether these parameters give NaN a bin of its own, instead of the bin of zero."""
    return params.use_missing and not params.zero_as_missing


def takes_zero_for_missing(params: Params) -> bool:
    return params.use_missing and params.zero_as_missing


def with_missing_zeros(table: FeatureTable, params: Params) -> FeatureTable:
    """Under `zero_as_missing`, sets MISSING_ZERO on numerical features with over two bins, as LightGBM does."""
    if not takes_zero_for_missing(params):
        return table
    is_marked = ~table.categorical & (table.num_bins > 2)
    return dataclasses.replace(table, missing=np.where(is_marked, np.uint8(MISSING_ZERO), table.missing))


def with_strays_in_range(table: FeatureTable, features: np.ndarray, summary: ColumnSummary) -> FeatureTable:
    """Returns a reference's `table`, with minima and maxima widened where new non-zero values fall in zero's bin.

    That happens if the reference had no values of that sign. Under `zero_as_missing`, a model would take them for
    missing, and the wider range lets prediction refuse the store. `summary` describes the new rows' `features`.
    """
    places = np.flatnonzero(table.missing[features] == MISSING_ZERO)
    if not len(places):
        return table
    marked, low, high = features[places], summary.minimum[places], summary.maximum[places]
    below, above = table.bounds_of_zero(marked)
    minimum, maximum = table.minimum.copy(), table.maximum.copy()
    minimum[marked] = np.where(np.fmax(below, low) < -ZERO_THRESHOLD, np.fmin(low, minimum[marked]), minimum[marked])
    maximum[marked] = np.where(np.fmin(above, high) > ZERO_THRESHOLD, np.fmax(high, maximum[marked]), maximum[marked])
    return dataclasses.replace(table, minimum=minimum, maximum=maximum)
