"""The areas under the ROC curve and the precision-recall curve, in bounded memory. Labels above 0 are positive.

Each area is a sum over the positive rows of a *mark*: a number that depends on the rows that score as high or higher.
One pass counts the rows into buckets of score, which is enough for every bucket whose positives all get the same mark.
Further passes gather and sort as many of the other buckets as fit; one too large for that is counted again, into finer
buckets. Weights and marks are integers, so the way that the work is cut changes nothing.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from oocgbm.errors import InputError
from oocgbm.metrics import auc_kernels as kernels
from oocgbm.metrics.auc_kernels import HIGHEST, LOWEST, PRECISION, ROWS, STRIPE_ROWS, WEIGHT, Buckets, LaneRows
from oocgbm.metrics.row_sums import ReadBatches, ScoreBatch, sum_over_rows
from oocgbm.runtime.team import Team
from oocgbm_kernels.cpu.threads import count_parts, run_parts

_MOST_BUCKETS, _LEAST_BUCKETS = 4096, 16
# For each bucket, a thread holds counts, cursors and cursor limits, and its part of the merged counts.
_BYTES_PER_BUCKET = 256
# A gathered row is a key. With weights it is also a weight, a place in the order, and a copy while it moves.
_BYTES_PER_ROW, _BYTES_PER_WEIGHTED_ROW = 8, 32
_LEAST_GATHERED_ROWS = 64
_ROWS_PER_SORT = 1 << 15
_STEPS_PER_SORTED_ROW = 8
# Each class's weights are scaled to a total just under 2**61, which leaves room to round them and to double it.
_WEIGHT_BITS = 61
_SAMPLE_ROWS = 1024
_ALL_KEYS = (-(2**63), 2**63 - 1)


def area_under_curve(read_batches: ReadBatches, memory: int, threads: int, team: Team) -> float:
    """Return the share of (negative, positive) pairs in which the positive scores higher, a tie counting half.

    As in LightGBM, it is 1 if a class is absent.
    """
    twice_lost, negative, positive = add_up_marks(kernels.TWICE_LOST, read_batches, memory, threads, team)
    twice_pairs = 2 * negative * positive
    return (twice_pairs - twice_lost) / twice_pairs if twice_pairs else 1.0


def average_precision(read_batches: ReadBatches, memory: int, threads: int, team: Team) -> float:
    """Return the mean, over the positive rows, of the precision at each one's score. It is 1 if a class is absent."""
    total, _, positive = add_up_marks(PRECISION, read_batches, memory, threads, team)
    return total / (positive * kernels.FULL_PRECISION) if positive else 1.0


class Marks(NamedTuple):
    """An AUC's numerator (`total`, from `add_up_marks`) and each class's total weight, all scaled to integers."""

    total: int
    negative_weight: int
    positive_weight: int


def add_up_marks(kind: int, read_batches: ReadBatches, memory: int, threads: int, team: Team) -> Marks:
    """Add up weight times *mark* over all workers' positive rows, and each class's weight, in about `memory` bytes.

    By `kind` (see `auc_kernels`), a row's mark is the weight of the negatives that beat or tie it, or the precision.
    """
    first_pass = (batch for batch in read_batches() if len(batch.labels))
    first = next(first_pass, None)
    batches: Iterable[ScoreBatch] = itertools.chain([first] if first else [], first_pass)
    table_bytes = memory // 4
    lanes = min(threads, max(table_bytes // (_MOST_BUCKETS * _BYTES_PER_BUCKET), 1))
    bucket_count = min(max(table_bytes // (lanes * _BYTES_PER_BUCKET), _LEAST_BUCKETS), _MOST_BUCKETS)
    sample = first and (first.scores[0][:: len(first.labels) // _SAMPLE_ROWS + 1].copy(), first.weights is not None)
    del first
    samples, counts, spare_bytes = zip(*team.gather((sample, bucket_count, memory - table_bytes)), strict=True)
    if not any(samples):
        return Marks(0, 0, 0)
    (scores, is_weighted), bucket_count, scales = next(filter(None, samples)), min(counts), None
    buckets = _buckets_around(scores, bucket_count)
    if is_weighted:
        scales, batches = _weight_scales(batches, memory, threads, team), read_batches()
    # In a team the gathered rows are also sent and received.
    row_bytes = (_BYTES_PER_WEIGHTED_ROW if is_weighted else _BYTES_PER_ROW) * (1 if team.size == 1 else 4)
    capacity = max(min(spare_bytes) // row_bytes, _LEAST_GATHERED_ROWS)
    # Beyond these bounds, one class's weights vanish beside the other's anyway.
    negative_unit = min(max(scales[1] / scales[0], 2.0**-500), 2.0**500) if scales else 1.0
    passes = _Passes(read_batches, scales, (kind, negative_unit), capacity, lanes, threads, team)

    marks, crowded = passes.add_up(buckets, batches, np.zeros(2, np.int64))
    total = marks.total
    while crowded:
        low, high, above = crowded.pop()
        # These buckets divide the keys evenly, so a few such steps reach single keys, however the scores lie.
        finer = Buckets(bucket_count, low, high, shift=((high - low) // bucket_count).bit_length())
        inner, still_crowded = passes.add_up(finer, read_batches(), above)
        total += inner.total
        crowded += still_crowded
    return marks._replace(total=total)


def _weight_scales(batches: Iterable[ScoreBatch], memory: int, threads: int, team: Team) -> tuple[float, float]:
    """Return two powers of two, for negative and for positive rows, that scale their weights up to large integers."""

    def by_class(batch: ScoreBatch) -> list[np.ndarray]:
        assert batch.weights is not None
        positive = batch.weights * (batch.labels > 0)
        return [batch.weights - positive, positive]

    totals = sum_over_rows(batches, by_class, 2, memory, threads, team)
    if math.inf in totals:
        raise InputError("the weights add up to more than a float can hold")
    negative, positive = (2.0 ** min(_WEIGHT_BITS - math.frexp(total)[1], 1023) for total in totals)
    return negative, positive


def _buckets_around(sample: np.ndarray, count: int) -> Buckets:
    """Return `count` buckets spread evenly around the scores in `sample`. The end buckets take all scores beyond."""
    sample = sample[np.abs(sample) < 1e100]
    low, high = (float(sample.min()), float(sample.max())) if len(sample) else (0.0, 0.0)
    width = high - low if high - low > 1e-100 else 1.0
    return Buckets(count, *_ALL_KEYS, origin=low - width / 2, slope=count / (2 * width))


@dataclasses.dataclass(frozen=True)
class _Passes:
    """Runs an AUC's passes over the rows: one counts them into buckets of score, and others gather them to sort.

    Rows are dealt to `lanes` threads in stripes of `STRIPE_ROWS`, and a *lane* is one thread's rows. A lane is the same
    in every pass, so the counting pass tells each thread where to write in the gathering pass.
    """

    read_batches: ReadBatches
    scales: tuple[float, float] | None
    marking: kernels.Marking
    capacity: int  # the most rows that one pass may gather
    lanes: int
    threads: int
    team: Team

    def add_up(
        self, buckets: Buckets, batches: Iterable[ScoreBatch], above: np.ndarray
    ) -> tuple[Marks, list[tuple[int, int, np.ndarray]]]:
        """Return the part of the AUC's sum, and the class weights, from the rows whose scores fall into `buckets`.

        `above` is the weight of the negatives, and of the positives, that score above all the buckets. A bucket with
        too many rows to sort is left out, and returned as (lowest key, highest key, the weights above it).
        """
        tables = self._count(buckets, batches)
        table = _merged(self.team.gather(_merged(tables)))
        row_counts, weights = table[:, :, ROWS], table[:, :, WEIGHT].T
        lowest, highest = table[:, :, LOWEST].min(axis=1), table[:, :, HIGHEST].max(axis=1)
        upwards = np.cumsum(weights[:, ::-1], axis=1)[:, ::-1] + above[:, None]
        # Precision changes from one positive to the next even where no negative lies between them.
        negatives_matter = (upwards if self.marking[0] == PRECISION else weights)[0] > 0
        mixed = negatives_matter & (weights[1] > 0) & (lowest < highest)

        # A bucket that is not mixed needs no sorting: it counts as one negative row tied with one positive row.
        plain = np.flatnonzero((weights[1] > 0) & ~mixed)
        bounds = np.arange(len(plain) + 1) + np.array([[0], [len(plain)]])
        total = self._sum(np.zeros(2 * len(plain), np.int64), weights[:, plain].ravel(), bounds, upwards[:, plain])

        sizes = row_counts.sum(axis=1)
        crowded = mixed & (sizes > self.capacity)
        for chosen in runs_that_fit(np.flatnonzero(mixed & ~crowded), sizes, self.capacity):
            total += self._gathered_sum(buckets, chosen, tables, row_counts[chosen].T, upwards[:, chosen])
        ranges = zip(lowest[crowded].tolist(), highest[crowded].tolist(), (upwards - weights).T[crowded], strict=True)
        return Marks(total, *weights.sum(axis=1).tolist()), list(ranges)

    def _count(self, buckets: Buckets, batches: Iterable[ScoreBatch]) -> list[np.ndarray]:
        """Return a table for each thread: by bucket and class, the rows' count, weight, and lowest and highest key."""
        tables = {0: kernels.empty_table(buckets)}

        def count(lane: int, lane_rows: LaneRows) -> None:
            if lane not in tables:
                tables[lane] = kernels.empty_table(buckets)
            kernels.count_rows(lane_rows, buckets, tables[lane])

        self._run_lanes(batches, count)
        return [tables[lane] for lane in range(len(tables))]

    def _gathered_sum(
        self, buckets: Buckets, chosen: np.ndarray, tables: list[np.ndarray], totals: np.ndarray, upwards: np.ndarray
    ) -> int:
        """Gather the rows of the `chosen` buckets in one pass, sort them, and return their part of the metric's sum.

        `tables` has each thread's counts. For each class and chosen bucket, `totals` has the rows on all workers, and
        `upwards` the weight in and above the bucket. The gathered rows are ordered by class, bucket and thread.
        """
        counts = np.stack([table[chosen, :, ROWS].T for table in tables], axis=-1)
        stops = np.cumsum(counts).reshape(counts.shape)
        cursors = np.full((len(tables), buckets.size, 2, 2), -1, np.int64)
        cursors[:, chosen] = np.stack([(stops - counts).T, stops.T], axis=-1)
        keys = np.empty(stops[-1, -1, -1], np.int64)
        weights = np.empty(0 if self.scales is None else len(keys), np.int64)
        self._run_lanes(
            self.read_batches(), lambda lane, rows: kernels.gather_rows(rows, buckets, cursors[lane], keys, weights)
        )
        if (cursors[..., 0] != cursors[..., 1]).any():
            raise RuntimeError("the scores or labels changed between two passes of a metric")

        bounds = np.column_stack([stops[:, 0, 0] - counts[:, 0, 0], stops[:, :, -1]])
        if self.team.size > 1:
            return sum(self.team.gather(self._exchanged_sum(keys, weights, bounds, totals, upwards)))
        runs = runs_that_fit(np.arange(len(chosen)), counts.sum(axis=(0, 2)), _ROWS_PER_SORT)
        waiting = iter([(int(run[0]), int(run[-1]) + 1) for run in runs])

        def work(part: int) -> int:
            return sum(
                self._sort_and_sum(keys, weights, bounds[:, first : stop + 1], upwards[:, first:stop])
                for first, stop in waiting
            )

        return sum(run_parts(self.threads, count_parts(self.threads, len(keys) * _STEPS_PER_SORTED_ROW), work))

    def _exchanged_sum(
        self, keys: np.ndarray, weights: np.ndarray, bounds: np.ndarray, totals: np.ndarray, upwards: np.ndarray
    ) -> int:
        """Send each score bucket's rows to one worker, and return the part of the AUC's sum from those that we get.

        `bounds` cuts our rows' scores (`keys`) and `weights` by class and bucket. See `_gathered_sum` for the rest.
        """
        ends, team = np.cumsum(totals.sum(axis=0)), self.team
        cuts = np.searchsorted(ends, ends[-1] * np.arange(team.size + 1) // team.size, "right")
        parts = [
            [(keys[rows], weights[rows]) for rows in map(slice, bounds[:, first], bounds[:, stop])]
            for first, stop in itertools.pairwise(cuts)
        ]
        by_class = itertools.chain.from_iterable(zip(*team.exchange(parts), strict=True))
        keys, weights = map(np.concatenate, zip(*by_class, strict=True))
        our_buckets = slice(cuts[team.rank], cuts[team.rank + 1])
        counts = totals[:, our_buckets]
        stops = np.cumsum(counts).reshape(counts.shape)
        bounds = np.column_stack([[0, counts[0].sum()], stops])
        return self._sort_and_sum(keys, weights, bounds, upwards[:, our_buckets])

    def _sort_and_sum(self, keys: np.ndarray, weights: np.ndarray, bounds: np.ndarray, upwards: np.ndarray) -> int:
        for rows in map(slice, bounds[:, 0], bounds[:, -1]):
            if len(weights):
                order = keys[rows].argsort()
                keys[rows] = keys[rows][order]
                weights[rows] = weights[rows][order]
            else:
                keys[rows].sort()
        return self._sum(keys, weights, bounds, upwards)

    def _sum(self, keys: np.ndarray, weights: np.ndarray, bounds: np.ndarray, upwards: np.ndarray) -> int:
        high, low = kernels.sum_marks(keys, weights, *map(np.ascontiguousarray, (bounds, upwards)), self.marking)
        return (int(high) << 64) + int(low)

    def _run_lanes(self, batches: Iterable[ScoreBatch], work: Callable[[int, LaneRows], None]) -> None:
        """Divide each batch among the threads, and call `work(lane, rows)` with each thread's number and rows."""

        def run_lane(arrays: tuple[np.ndarray, ...], first_row: int, part: int) -> None:
            stripe = first_row // STRIPE_ROWS + part
            scores, labels, weights = arrays
            start, step = stripe * STRIPE_ROWS - first_row, self.lanes * STRIPE_ROWS
            work(stripe % self.lanes, (scores, labels, weights, self.scales or (0.0, 0.0), start, step))

        first_row = 0
        for scores, labels, weights in batches:
            if len(labels):
                arrays = tuple(map(_read_only, (scores[0], labels, np.empty(0) if weights is None else weights)))
                stripes = (first_row % STRIPE_ROWS + len(labels) - 1) // STRIPE_ROWS + 1
                run_parts(self.threads, min(stripes, self.lanes), functools.partial(run_lane, arrays, first_row))
                first_row += len(labels)


def _merged(tables: list[np.ndarray]) -> np.ndarray:
    merged = tables[0].copy()
    for table in tables[1:]:
        for field, combine in ((ROWS, np.add), (WEIGHT, np.add), (LOWEST, np.minimum), (HIGHEST, np.maximum)):
            combine(merged[..., field], table[..., field], out=merged[..., field])
    return merged


def runs_that_fit(items: np.ndarray, sizes: np.ndarray, capacity: int) -> Iterator[np.ndarray]:
    """Cut `items` into runs whose `sizes[item]` add up to at most `capacity`. A larger item is a run by itself."""
    ends = np.cumsum(sizes[items])
    start = 0
    while start < len(items):
        stop = max(int(np.searchsorted(ends, ends[start] - sizes[items[start]] + capacity, "right")), start + 1)
        yield items[start:stop]
        start = stop


def _read_only(values: np.ndarray) -> np.ndarray:
    """Return a read-only, contiguous float64 view, so that the kernels are compiled for one array type only."""
    view = np.ascontiguousarray(values, np.float64).view()
    view.flags.writeable = False
    return view
