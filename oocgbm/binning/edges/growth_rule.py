"""Decides which bin edges a numerical feature gains when rows are appended to a store. The code is compiled by numba.

The old rows' values are gone: only their bins, minimum and maximum are known. So a bin is cut only where all its old
rows lie on one side: outside their range, or beside the single value that the bin holds. No edge is ever removed.
"""

from typing import NamedTuple

import numpy as np

from oocgbm.binning.edges.bin_rule import NONE_YET, SHARE_OF_A_FREQUENT_BIN, add_cut, count_distinct, cut_one_sign
from oocgbm.binning.edges.sorted_sample import SortedSample
from oocgbm_kernels.binning import ZERO_THRESHOLD
from oocgbm_kernels.cpu.threads import compiled

# Appended rows outside the old range count as a shift in the data if random order makes them less likely than this.
_LOG_CHANCE_OF_A_SHIFT = float(np.log(1e-9))
# A bin of one value may hide `min_data_in_bin - 1` rows of others. A cut must separate this many times as many.
_ROWS_PER_RARE_ROW = 5
_FEW_BINS = 4
_ROUNDING = 1e-12


class Sizes(NamedTuple):
    """The row counts that decide which edges a feature gains."""

    old_rows: int
    old_sample_rows: int
    new_rows: int
    min_data_in_bin: int


@compiled
def _follow_midpoints(edges: np.ndarray, start: int, stop: int, step: int, value: float, found: np.ndarray) -> None:
    """Writes into `found` the value in each bin of `range(start, stop, step)`, supposing that each holds just one.

    Bin `start` holds `value`, and each edge lies midway between two values. If one falls outside its bin, all are NaN.
    """
    for place in range(start, stop, step):
        if place != start:
            value = 2 * np.nextafter(edges[min(place, place - step)], -np.inf) - value
        if not (value <= edges[place] and (place == 0 or value > edges[place - 1])):
            found[min(start, place) : max(start, place) + 1] = np.nan
            return
        found[place] = value


@compiled
def _single_values(edges: np.ndarray, minimum: float, maximum: float) -> np.ndarray:
    """Returns each bin's value, supposing that every bin holds a single one, or NaN where `edges` contradict that."""
    found, zero_bin = np.full(len(edges), np.nan), np.searchsorted(edges, 0.0)
    if maximum > 0 and edges[zero_bin] == ZERO_THRESHOLD:
        _follow_midpoints(edges, len(edges) - 1, zero_bin, -1, maximum, found)
    if zero_bin > 0 and edges[zero_bin - 1] == -ZERO_THRESHOLD:
        if maximum < 0:
            _follow_midpoints(edges, zero_bin - 1, -1, -1, maximum, found)
        elif zero_bin > 1:
            _follow_midpoints(edges, np.int64(0), zero_bin, 1, minimum, found)
    return found


@compiled
def _is_near(one: float, other: float) -> bool:
    return abs(one - other) <= _ROUNDING * abs(other)


@compiled
def _is_confirmed(singles: np.ndarray, place: int, zero_bin: int, minimum: float, maximum: float) -> bool:
    """Returns whether to trust `singles[place]`, the only value of bin `place` as `_single_values` inferred it.

    Yes if the bins on its side of `zero_bin` are just one, run from `minimum` to `maximum`, or start with x and 2x.
    """
    if place > zero_bin:
        first, last, inner, outer = zero_bin + 1, len(singles) - 1, zero_bin + 1, zero_bin + 2
    else:
        first, last, inner, outer = 0, zero_bin - 1, zero_bin - 1, zero_bin - 2
    if first == last:
        return True
    spans_the_range = _is_near(singles[first], minimum) and _is_near(singles[last], maximum)
    return spans_the_range or _is_near(singles[outer], 2 * singles[inner])


@compiled
def _new_edges(
    old: np.ndarray,
    minimum: float,
    maximum: float,
    support: float,
    values: np.ndarray,
    counts: np.ndarray,
    sample_rows: int,
    max_bin: int,
    sizes: Sizes,
    cuts: np.ndarray,
) -> int:
    """Writes into `cuts`, unsorted, the edges that one feature gains beside its `old` edges. Returns their number.

    `minimum`, `maximum` and `support` (`split_support`) describe the stored rows. `values` and `counts` are the
    distinct non-zero values in a sample of `sample_rows` appended rows.
    """
    least, all_rows = sizes.min_data_in_bin, sizes.old_rows + sizes.new_rows
    used, zero_bin, room = NONE_YET, np.searchsorted(old, 0.0), max_bin - len(old)
    if len(values) and values[0] < 0 <= minimum:
        cuts[used] = -ZERO_THRESHOLD
        used += 1
    if len(values) and values[-1] > 0 >= maximum:
        cuts[used] = ZERO_THRESHOLD
        used += 1
    # A feature with few values had bins and rows to spare, so binning all rows at once would give any new value a bin.
    has_few_values = (
        room > 0
        and (len(old) <= _FEW_BINS or sizes.old_sample_rows >= 2 * (least + 1) * len(old))
        and (room >= len(old) or len(values) <= max_bin)
    )
    may_cut_within = (
        has_few_values
        and room >= len(old) - 1
        and np.rint(support * sizes.old_sample_rows) >= _ROWS_PER_RARE_ROW * (least - 1)
    )
    singles = _single_values(old, minimum, maximum) if may_cut_within else np.full(len(old), np.nan)
    nonzero_rows, stop = counts.sum(), NONE_YET
    while stop < len(values):
        # The next run of values of one sign, in one bin, and on one side of the old rows in that bin.
        start, value, place = stop, values[stop], np.searchsorted(old, values[stop])
        is_outside = value < minimum or value > maximum
        neighbour = minimum if value < minimum else maximum if value > maximum else singles[place]
        limit = min(old[place], 0.0 if value < 0 else np.inf, np.inf if value > maximum else maximum)
        stop += 1
        if not is_outside and (np.isnan(neighbour) or _is_near(value, neighbour)):
            continue
        while (
            stop < len(values)
            and values[stop] <= limit
            and (value > neighbour or (values[stop] < neighbour and not _is_near(values[stop], neighbour)))
        ):
            stop += 1
        run, run_counts = values[start:stop], counts[start:stop]
        run_rows = run_counts.sum()
        rows = run_rows * sizes.new_rows / sample_rows
        bins = int(max_bin * rows / all_rows)
        if not is_outside:
            recurs = np.abs(values - neighbour).min() <= _ROUNDING * abs(neighbour)
            # Among many values, one that is rare in the new rows may well hide among the old ones too.
            is_common = run_counts.max() >= (least if len(old) <= _FEW_BINS else _ROWS_PER_RARE_ROW * (least - 1))
            if not (is_common and (recurs or _is_confirmed(singles, place, zero_bin, minimum, maximum))):
                continue
        elif not has_few_values:
            log_share = np.log(sizes.new_rows / all_rows)
            is_unlikely = rows * log_share < _LOG_CHANCE_OF_A_SHIFT
            is_far = abs(run[len(run) // 2] - neighbour) > maximum - minimum
            is_worth_bins = bins > 0 and run_rows >= least and (is_unlikely or is_far)
            # Small appends, such as a day's, would otherwise all end up in the outermost bin. That bin's rows are not
            # known, so its width decides. `least` of the run's rows may only stand for an extreme outside the sample.
            inner_edge = old[place] if value < minimum else old[max(place - 1, 0)]
            is_bin_full = abs(neighbour - inner_edge) * max_bin >= maximum - minimum
            if not (is_worth_bins or (is_bin_full and (run_rows - least) * log_share < _LOG_CHANCE_OF_A_SHIFT)):
                continue
        if has_few_values:
            bins = max(bins, room if len(values) <= max_bin else room * run_rows // nonzero_rows)
        used += cut_one_sign(run, run_counts, run_rows, max(bins, 1), least, cuts[used:])
        if value * np.sign(neighbour) > 0 and np.searchsorted(old, neighbour) == place:
            below, above = (run[-1], neighbour) if value < neighbour else (neighbour, value)
            if above > np.nextafter(np.nextafter(below, np.inf), np.inf):
                used += add_cut(below, above, cuts[used:], NONE_YET)
    return used


@compiled
def _merged(old: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """Returns the sorted union of the edges `old` and `cuts`, by insertion sort: NumPy's sort is slow to compile."""
    edges, count = np.empty(len(old) + len(cuts)), 0
    for index in range(len(edges)):
        edge, place = cuts[index] if index < len(cuts) else old[index - len(cuts)], count
        while place > 0 and edges[place - 1] > edge:
            place -= 1
        if place == 0 or edges[place - 1] != edge:
            for later in range(count, place, -1):
                edges[later] = edges[later - 1]
            edges[place], count = edge, count + 1
    return edges[:count]


@compiled
def old_rows_bins(old: np.ndarray, minimum: float, maximum: float, new: np.ndarray) -> np.ndarray:
    """Maps each bin of the edges `old` to its rows' bin under `new`. The rows lie between `minimum` and `maximum`."""
    singles, bins = _single_values(old, minimum, maximum), np.empty(len(old), np.int32)
    for place in range(len(old)):
        value = min(max(old[place] if np.isnan(singles[place]) else singles[place], minimum), maximum)
        lowest = np.nextafter(old[place - 1], np.inf) if place else -np.inf
        bins[place] = np.searchsorted(new, min(max(value, lowest), old[place]))
    return bins


@compiled
def grow_edges(
    sample: SortedSample, new: tuple, table: tuple, sizes: Sizes, statistics: tuple, edge_counts: np.ndarray
) -> np.ndarray:
    """Returns all edges of the features that gain any, one feature after the other, and fills in their `edge_counts`.

    `sample` is that of the appended rows, for some of the features. `edge_counts` and the arrays in `new` have
    an entry for each of its features. `table` and `statistics` describe all the store's features, and `statistics` are
    updated to include the appended rows. A feature whose `max_bins` in `table` is 0 gains nothing.
    """
    features, new_minimum, new_maximum, has_nan, has_nan_bin = new
    old_edges, old_offsets, old_minimum, old_maximum, max_bins = table
    most_frequent_bin, split_support = statistics
    sample_rows = sample.rows
    values, counts = np.empty(sample_rows + 2), np.empty(sample_rows + 2, np.int64)
    cuts, grown, total = np.empty(2 * sample_rows + 6), np.empty(sample_rows), 0
    least_count = 0 if sample_rows == sizes.new_rows else sizes.min_data_in_bin
    old_share = sizes.old_rows / (sizes.old_rows + sizes.new_rows)
    for index, feature in enumerate(features):
        edges = old = old_edges[old_offsets[feature] : old_offsets[feature + 1]].copy()
        if len(old) == 0:
            continue
        extremes = (new_minimum[index], new_maximum[index])
        distinct, zeros, nans = count_distinct(sample, index, extremes, least_count, values, counts)
        minimum, maximum, support = old_minimum[feature], old_maximum[feature], split_support[feature]
        found, fullest = (values[:distinct], counts[:distinct]), most_frequent_bin[feature]
        if max_bins[feature]:
            max_bin = max_bins[feature] - has_nan_bin[index]
            used = _new_edges(old, minimum, maximum, support, *found, sample_rows, max_bin, sizes, cuts)
            edges = _merged(old, cuts[:used]) if used else old
        if len(edges) > len(old):
            while total + len(edges) > len(grown):
                grown = np.concatenate((grown, grown))
            for edge in edges:
                grown[total] = edge
                total += 1
            edge_counts[index] = len(edges)
            fullest = len(edges) if fullest == len(old) else old_rows_bins(old, minimum, maximum, edges)[fullest]

        zero_bin, shares = np.searchsorted(edges, 0.0), np.zeros(len(edges) + 1)
        shares[zero_bin] = zeros
        shares[-1 if has_nan_bin[index] else zero_bin] += max(nans, least_count * has_nan[index])
        place = 0
        for value, count in zip(*found):  # noqa: B905
            while value > edges[place]:
                place += 1
            shares[place] += count
        shares *= (1 - old_share) / shares.sum()
        # Only a small `support` proves that most old rows are in the bin `fullest`. Overstating it does no harm.
        is_concentrated = 2 * support < 1 - SHARE_OF_A_FREQUENT_BIN
        beside = max(shares[:fullest].sum(), shares[fullest + 1 :].sum()) if is_concentrated else 1 - old_share
        split_support[feature] = min(0.5, support * old_share + beside, 1 - shares.max())
        if is_concentrated or fullest != zero_bin:
            shares[fullest] += (1 - support) * old_share
        most_frequent_bin[feature] = shares.argmax() if shares.max() >= SHARE_OF_A_FREQUENT_BIN else zero_bin
    return grown[:total]
