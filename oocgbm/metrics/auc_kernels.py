"""The compiled loops of `metrics/auc.py`. A *key* is a score as an int64 that sorts the same way, with NaN last."""

from typing import NamedTuple

import numpy as np

from oocgbm_kernels.cpu.threads import compiled

# The fields of a table, for each bucket and class: the rows, their weight, and their lowest and highest key.
ROWS, WEIGHT, LOWEST, HIGHEST = range(4)
STRIPE_ROWS = 1 << 14
# The kinds of mark of a positive row. TWICE_LOST is twice the weight of the negatives that score above it, plus the
# weight of those tied with it. NOT_WON is the weight of the negatives above it or tied. PRECISION is the share of
# positives among all rows above it or tied, times FULL_PRECISION.
TWICE_LOST, NOT_WON, PRECISION = range(3)
FULL_PRECISION = 2**62

_LARGEST_KEY = 2**63 - 1
_LOW_HALF = np.uint64(2**32 - 1)
_HALF_BITS = np.uint64(32)

# One thread's rows of a batch: the scores, labels and weights (empty if every row weighs 1); each class's weight scale;
# where its first stripe starts, which may be before the batch does; and the distance between its stripes.
LaneRows = tuple[np.ndarray, np.ndarray, np.ndarray, tuple[float, float], int, int]
# A kind of mark, and the worth of a unit of the negatives' weight in units of the positives' weight.
Marking = tuple[int, float]


class Buckets(NamedTuple):
    """Divides the keys (scores as sortable int64s) from `low` to `high` into `size` consecutive buckets.

    The bucket is `(score - origin) * slope` if `slope` is positive, and otherwise `(key - low) >> shift`.
    """

    size: int  # the number of buckets
    low: int
    high: int
    shift: int = 0
    origin: float = 0.0
    slope: float = 0.0


def empty_table(buckets: Buckets) -> np.ndarray:
    table = np.zeros((buckets.size, 2, 4), np.int64)
    table[:, :, LOWEST] = _LARGEST_KEY
    table[:, :, HIGHEST] = -_LARGEST_KEY
    return table


@compiled
def _locate(score: float, buckets: Buckets) -> tuple[int, int]:
    """Return a score as a sortable int64 key, and the index of its bucket, or -1 if it is in none of `buckets`."""
    count, low, high, shift, origin, slope = buckets
    bits = int(np.float64(score + 0.0).view(np.int64))  # adding 0 turns -0 into 0
    key = bits ^ ((bits >> 63) & _LARGEST_KEY) if score == score else _LARGEST_KEY
    if key < low or key > high:
        return key, -1
    if slope > 0:
        place = (score - origin) * slope
        return key, int(max(place, 0.0)) if place < count else count - 1
    return key, int(np.int64((np.uint64(key) - np.uint64(low)) >> np.uint64(shift)))


@compiled
def count_rows(lane_rows: LaneRows, buckets: Buckets, table: np.ndarray) -> None:
    scores, labels, weights, scales, first_start, step = lane_rows
    for start in range(first_start, len(scores), step):
        for row in range(max(start, 0), min(start + STRIPE_ROWS, len(scores))):
            key, bucket = _locate(scores[row], buckets)
            if bucket >= 0:
                side = int(labels[row] > 0)
                table[bucket, side, ROWS] += 1
                table[bucket, side, WEIGHT] += int(weights[row] * scales[side] + 0.5) if len(weights) else 1
                table[bucket, side, LOWEST] = min(table[bucket, side, LOWEST], key)
                table[bucket, side, HIGHEST] = max(table[bucket, side, HIGHEST], key)


@compiled
def gather_rows(
    lane_rows: LaneRows, buckets: Buckets, cursors: np.ndarray, keys_out: np.ndarray, weights_out: np.ndarray
) -> None:
    """Copy the keys (scores as sortable int64s) and integer weights of one thread's rows to the two output arrays.

    `cursors[bucket, class]` is (the next output index for such a row, or -1 to skip it; the index to stop at).
    """
    scores, labels, weights, scales, first_start, step = lane_rows
    for start in range(first_start, len(scores), step):
        for row in range(max(start, 0), min(start + STRIPE_ROWS, len(scores))):
            key, bucket = _locate(scores[row], buckets)
            side = int(labels[row] > 0)
            if bucket >= 0 and cursors[bucket, side, 0] >= 0:
                place = cursors[bucket, side, 0]
                cursors[bucket, side, 0] += 1
                if place < cursors[bucket, side, 1]:
                    keys_out[place] = key
                    if len(weights_out):
                        weights_out[place] = int(weights[row] * scales[side] + 0.5)


@compiled
def sum_marks(
    keys: np.ndarray, weights: np.ndarray, bounds: np.ndarray, upwards: np.ndarray, marking: Marking
) -> tuple[np.uint64, np.uint64]:
    """Return the sum of each positive row's weight times its mark, as the high and low words of 128 bits.

    By `marking`, a *mark* is the weight of the negatives that beat or tie the row, or the precision there. `keys`
    has the negatives' sorted scores and then the positives', and `bounds[class]` the index where each bucket starts,
    and the end. `upwards[class, bucket]` is the weight of the rows in that bucket and in all higher ones.
    """
    kind, negative_unit = marking
    high = low = np.uint64(0)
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
            product_high, product_low = _multiply(np.uint64(weight), np.uint64(mark))
            low += product_low
            high += product_high + np.uint64(low < product_low)
    return high, low


@compiled
def _multiply(a: np.uint64, b: np.uint64) -> tuple[np.uint64, np.uint64]:
    """Return the high and low words of the product of two numbers below 2**63."""
    a_high, a_low, b_high, b_low = a >> _HALF_BITS, a & _LOW_HALF, b >> _HALF_BITS, b & _LOW_HALF
    middle = a_high * b_low + a_low * b_high + (a_low * b_low >> _HALF_BITS)
    return a_high * b_high + (middle >> _HALF_BITS), a * b
