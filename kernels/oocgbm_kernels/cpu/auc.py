"""Counts rows into buckets of score, gathers and sorts them, and adds up an AUC's marks. The twin of `auc.cu`."""

import itertools

import numpy as np

from oocgbm_kernels.cpu.threads import compiled, count_parts, inlined, run_parts
from oocgbm_kernels.metric_records import (
    FULL_PRECISION,
    HIGHEST,
    LARGEST_KEY,
    LOWEST,
    PRECISION,
    ROWS,
    STRIPE_ROWS,
    TWICE_LOST,
    WEIGHT,
    GatheredScores,
    Marking,
    ScoreBatch,
    ScoreBuckets,
)

_LOW_HALF = np.uint64(2**32 - 1)
_HALF_BITS = np.uint64(32)
_ROWS_PER_SORT = 1 << 15
_STEPS_PER_SORTED_ROW = 8
_NO_WEIGHTS = np.empty(0, np.int64)

Columns = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, float]
"""A `ScoreBatch` with one line of scores, and with empty arrays for those that it lacks."""


def columns_of(batch: ScoreBatch) -> Columns:
    """The arrays are read-only views, so that the loops are compiled for one type of each."""

    def view(values: np.ndarray | None, dtype: type) -> np.ndarray:
        values = np.ascontiguousarray(() if values is None else values, dtype).view()
        values.flags.writeable = False
        return values

    scores, labels, weights = (view(values, np.float64) for values in (batch.scores[0], batch.labels, batch.weights))
    return scores, labels, weights, view(batch.selected, np.uint8), float(batch.divisor)


@inlined
def key_of(score: float) -> int:
    bits = int(np.float64(score + 0.0).view(np.int64))  # Adding 0 turns -0 into 0.
    return bits ^ ((bits >> 63) & LARGEST_KEY) if score == score else LARGEST_KEY


@inlined
def _locate(columns: Columns, buckets: ScoreBuckets, row: int) -> tuple[int, int, int, int]:
    """Returns a row's key, bucket, class and integer weight. The bucket is -1 if it is not selected, or in none."""
    scores, labels, weights, selected, divisor = columns
    score, side = scores[row] if divisor == 1.0 else scores[row] / divisor, int(labels[row] > 0)
    key = key_of(score)
    if key < buckets.low or key > buckets.high or (len(selected) and not selected[row]):
        return key, -1, side, 0
    scale = buckets.positive_scale if side else buckets.negative_scale
    weight = int(weights[row] * scale + 0.5) if len(weights) else 0
    if buckets.slope > 0:
        place = (score - buckets.origin) * buckets.slope
        return key, int(max(place, 0.0)) if place < buckets.size else buckets.size - 1, side, weight
    return key, int(np.int64((np.uint64(key) - np.uint64(buckets.low)) >> np.uint64(buckets.shift))), side, weight


@compiled
def count_scores(columns: Columns, buckets: ScoreBuckets, table: np.ndarray, first_start: int, step: int) -> None:
    """Counts the stripes of rows that start at `first_start`, which may be negative, and every `step` rows after it."""
    for start in range(first_start, len(columns[0]), step):
        for row in range(max(start, 0), min(start + STRIPE_ROWS, len(columns[0]))):
            key, bucket, side, weight = _locate(columns, buckets, row)
            if bucket >= 0:
                table[bucket, side, ROWS] += 1
                table[bucket, side, WEIGHT] += weight
                table[bucket, side, LOWEST] = min(table[bucket, side, LOWEST], key)
                table[bucket, side, HIGHEST] = max(table[bucket, side, HIGHEST], key)


@compiled
def gather_scores(
    keys: np.ndarray,
    weights: np.ndarray,
    columns: Columns,
    buckets: ScoreBuckets,
    cursors: np.ndarray,
    first_start: int,
    step: int,
) -> None:
    """Writes to `keys` and any `weights` the same stripes of rows that `count_scores` takes."""
    for start in range(first_start, len(columns[0]), step):
        for row in range(max(start, 0), min(start + STRIPE_ROWS, len(columns[0]))):
            key, bucket, side, weight = _locate(columns, buckets, row)
            if bucket >= 0 and cursors[bucket, side, 0] >= 0:
                place = cursors[bucket, side, 0]
                cursors[bucket, side, 0] += 1
                if place < cursors[bucket, side, 1]:
                    keys[place] = key
                    if len(weights):
                        weights[place] = weight


def sum_marks_in_threads(threads: int, gathered: GatheredScores, marking: Marking) -> int:
    """Does `MetricKernels.sum_marks`. Each thread takes a few buckets at a time, which stay in its cache."""
    firsts = np.unique(marking.bounds[:, :-1].sum(axis=0) // _ROWS_PER_SORT, return_index=True)[1].tolist()
    waiting = iter(list(itertools.pairwise([*firsts, marking.upwards.shape[1]])))

    def work(part: int) -> int:
        return sum(sort_and_sum(gathered, marking.part(first, stop)) for first, stop in waiting)

    return sum(run_parts(threads, count_parts(threads, len(gathered.keys) * _STEPS_PER_SORTED_ROW), work))


def sort_and_sum(gathered: GatheredScores, marking: Marking) -> int:
    """Does `MetricKernels.sum_marks` in this thread. Each class's rows may be in any order, even across buckets."""
    keys, weights = gathered
    for rows in map(slice, marking.bounds[:, 0], marking.bounds[:, -1]):
        if weights is None:
            keys[rows].sort()
        else:
            order = keys[rows].argsort()
            keys[rows] = keys[rows][order]
            weights[rows] = weights[rows][order]
    return sum_sorted(gathered, marking)


def sum_sorted(gathered: GatheredScores, marking: Marking) -> int:
    """Like `sort_and_sum`, for rows that are sorted within each class and bucket."""
    keys, weights = gathered
    tables = map(np.ascontiguousarray, (marking.bounds, marking.upwards))
    high, low = _sum_marks(keys, _NO_WEIGHTS if weights is None else weights, *tables, *marking[:2])
    return (int(high) << 64) + int(low)


@compiled
def _sum_marks(
    keys: np.ndarray, weights: np.ndarray, bounds: np.ndarray, upwards: np.ndarray, kind: int, negative_unit: float
) -> tuple[np.uint64, np.uint64]:
    """Returns the sum of each sorted positive row's weight times its mark, as the high and low words of 128 bits."""
    total = np.uint64(0), np.uint64(0)
    for bucket in range(upwards.shape[1]):
        below = through = bounds[0, bucket]
        negatives_end = bounds[0, bucket + 1]
        above = not_below = upwards[0, bucket]
        positives_ahead = positives_not_below = upwards[1, bucket]
        for positive in range(bounds[1, bucket], bounds[1, bucket + 1]):
            while through < negatives_end and keys[through] <= keys[positive]:
                above -= weights[through] if len(weights) else 1
                through += 1
            while below < through and keys[below] < keys[positive]:
                not_below -= weights[below] if len(weights) else 1
                below += 1
            weight = weights[positive] if len(weights) else 1
            mark = not_below + above if kind == TWICE_LOST else not_below
            if kind == PRECISION:
                if positive > bounds[1, bucket] and keys[positive - 1] < keys[positive]:
                    positives_not_below = positives_ahead
                positives_ahead -= weight
                if weight:
                    precision = positives_not_below / (positives_not_below + not_below * negative_unit)
                    mark = int(precision * FULL_PRECISION)
            total = add_product(total, weight, mark)
    return total


@compiled
def add_product(total: tuple[np.uint64, np.uint64], one: int, other: int) -> tuple[np.uint64, np.uint64]:
    """Returns `total`, the high and low words of 128 bits, plus the product of two numbers from 0 to 2**63 - 1."""
    a, b = np.uint64(one), np.uint64(other)
    a_high, a_low, b_high, b_low = a >> _HALF_BITS, a & _LOW_HALF, b >> _HALF_BITS, b & _LOW_HALF
    middle = a_high * b_low + a_low * b_high + (a_low * b_low >> _HALF_BITS)
    low = total[1] + a * b
    return total[0] + a_high * b_high + (middle >> _HALF_BITS) + np.uint64(low < total[1]), low
