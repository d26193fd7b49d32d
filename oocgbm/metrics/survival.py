"""The metrics cox_nll and concordance, in bounded memory. Both are NaN where there is nothing to compare.

Concordance goes through ranges of score from the lowest up, each with as many rows as can be sorted at once. The pairs
within a range come from that sort. The pairs across ranges need only each range's weight by outcome. Weights are
integers, so the way that the work is cut changes nothing.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from oocgbm.metrics.auc import ALL_KEYS, merged_tables, runs_that_fit
from oocgbm.metrics.row_sums import Workplace, sum_losses
from oocgbm.objectives.cox import Cohort, sum_log_risks
from oocgbm_kernels.cpu.concordance import weigh_concordant, weigh_pairs
from oocgbm_kernels.metric_records import HIGHEST, LOWEST, ROWS, RowLoss, RowLossRules, ScoreBuckets
from oocgbm_kernels.survival_records import LARGEST_SCORE, OutcomeFilter

# A gathered row has three numbers. Sorting it, or sending it to another worker, takes as much again.
_LINES, _BYTES_PER_ROW = 3, 48
_LEAST_GATHERED_ROWS = 64
# With more, the digits in which a GPU sums the pairs could overflow.
_MOST_GATHERED_ROWS = 1 << 25
_BUCKETS = 1024
# The weights are scaled to a total under 2**61, which leaves room to round them and to double it.
_WEIGHT_BITS = 61


def cox_nll(cohort: Cohort, place: Workplace, constants: dict[str, Any]) -> float:
    """Return the negative log partial likelihood, divided by the weight of the events."""
    if "events" not in constants:
        constants["events"] = cohort.events()
    log_risks, weight = sum_log_risks(constants["events"], cohort.at_risk())
    (scores,) = sum_losses(cohort.batches(), RowLossRules(((RowLoss.EVENT_SCORE, LARGEST_SCORE),)), place)
    return (log_risks - scores) / weight if weight else math.nan


def concordance(cohort: Cohort, place: Workplace, constants: dict[str, Any]) -> float:
    """Return Harrell's C: of the pairs of an event and a row that outlived it, the share where the event scores higher.

    A tie of scores counts half, and a pair weighs the product of its rows' weights.
    """
    if "weight scale" not in constants:
        (weight,) = sum_losses(cohort.batches(), RowLossRules(((RowLoss.ONE, 0.0),)), place)
        constants["weight scale"] = 2.0 ** min(_WEIGHT_BITS - math.frexp(weight)[1], 1023)
    capacity = max(min(*place.team.gather(_capacity(place)), _MOST_GATHERED_ROWS), _LEAST_GATHERED_ROWS)
    ranges = [(*ALL_KEYS, cohort.rows)] if cohort.rows <= capacity else _ranges(cohort, capacity, *ALL_KEYS)
    twice_concordant, below = 0, np.zeros(2 * cohort.ranks, np.int64)
    for low, high, rows in ranges:
        within, weights = _weigh_range(cohort, place, OutcomeFilter(low, high, constants["weight scale"]), rows)
        twice_concordant += within + 2 * weigh_pairs(weights, below)
        below += weights
    return twice_concordant / (2 * pairs) if (pairs := weigh_pairs(below, below)) else math.nan


def _capacity(place: Workplace) -> int:
    """Return how many rows one pass may gather. In a team the host sorts them, and holds them a third time."""
    on_device = (place.sort_room.size if place.sort_room else place.memory) // _BYTES_PER_ROW
    return on_device if place.team.size == 1 else min(on_device, place.memory // (2 * _BYTES_PER_ROW))


def _ranges(cohort: Cohort, capacity: int, low: int, high: int) -> Iterator[tuple[int, int, int]]:
    """Yield (lowest key, highest key, rows) in ascending order. A range has at most `capacity` rows, or one key."""
    device, buckets = cohort.device, ScoreBuckets(_BUCKETS, low, high, ((high - low) // _BUCKETS).bit_length())
    tables = device.put(buckets.empty_tables(1))
    for batch in cohort.batches():
        device.metric_kernels.count_scores(batch._replace(weights=None), 0, buckets, tables)
    table = merged_tables(cohort.team.gather(device.get(tables)[0]))
    del tables
    sizes, lowest, highest = table[..., ROWS].sum(1), table[..., LOWEST].min(1), table[..., HIGHEST].max(1)
    for run in runs_that_fit(np.flatnonzero(sizes), sizes, capacity):
        first, last, rows = int(lowest[run[0]]), int(highest[run[-1]]), int(sizes[run].sum())
        yield from _ranges(cohort, capacity, first, last) if rows > capacity and first < last else [(first, last, rows)]


def _weigh_range(cohort: Cohort, place: Workplace, chosen: OutcomeFilter, rows: int) -> tuple[int, np.ndarray]:
    """Return twice the weight of the concordant pairs among the `chosen` rows, and those rows' weight by outcome."""
    device, team, is_tied = place.device, place.team, chosen.low == chosen.high
    room = 1 if is_tied else rows
    if place.sort_room:
        gathered, spare = place.sort_room.take(2 * _LINES * room).reshape(2, _LINES, room)
    else:
        gathered, spare = np.empty((_LINES, room), np.int64), None
    by_outcome, count = device.zeros(2 * cohort.ranks, np.int64), device.zeros(1, np.int64)
    for batch in cohort.batches():
        device.survival_kernels.gather_outcomes(batch, chosen, by_outcome, count, gathered)
    weights, own_rows = team.add(device.get(by_outcome)), int(device.get(count)[0])
    if sum(team.gather(own_rows)) != rows:
        raise RuntimeError("the scores or the selected rows changed between two passes of a metric")
    if is_tied:
        return weigh_pairs(weights, weights), weights
    if team.size == 1:
        return device.survival_kernels.weigh_concordant(gathered, rows, spare), weights
    own = np.ascontiguousarray(device.get(gathered)[:, :own_rows])
    received = team.exchange([own, *[own[:, :0]] * (team.size - 1)])
    return sum(team.gather(weigh_concordant(np.concatenate(received, axis=1)))), weights
