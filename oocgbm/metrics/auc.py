"""The areas under the ROC curve and the precision-recall curve, in bounded memory. Labels above 0 are positive.

Each area is a sum over the positive rows of a *mark*: a number that depends on the rows that score as high or higher.
One pass counts the rows into buckets of score, which is enough for every bucket whose positives all get the same mark.
Further passes gather and sort as many of the other buckets as fit; one too large for that is counted again, into finer
buckets. Weights and marks are integers, so the way that the work is cut changes nothing.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from oocgbm.errors import InputError
from oocgbm.metrics.row_sums import ReadBatches, Workplace, sum_losses
from oocgbm_kernels import Device
from oocgbm_kernels.cpu.auc import sort_and_sum, sum_sorted
from oocgbm_kernels.metric_records import (
    FULL_PRECISION,
    HIGHEST,
    LOWEST,
    PRECISION,
    ROWS,
    SORTED_BYTES,
    STRIPE_ROWS,
    TWICE_LOST,
    WEIGHT,
    GatheredScores,
    Marking,
    RowLoss,
    RowLossRules,
    ScoreBatch,
    ScoreBuckets,
)

_MOST_BUCKETS, _LEAST_BUCKETS = 4096, 16
# A GPU idles while the host looks through the buckets, and their table should fit its pool of small buffers.
_MOST_GPU_BUCKETS = 2048
# For each bucket, a thread holds counts, cursors and cursor limits, and its part of the merged counts.
_BYTES_PER_BUCKET = 256
# A gathered row is a key. With weights it is also a weight, a place in the order, and a copy while it moves.
_BYTES_PER_ROW, _BYTES_PER_WEIGHTED_ROW = 8, 32
_LEAST_GATHERED_ROWS = 64
# Each class's weights are scaled to a total just under 2**61, which leaves room to round them and to double it.
_WEIGHT_BITS = 61
_SAMPLED_RUNS, _RUN_ROWS = 8, 128
ALL_KEYS = (-(2**63), 2**63 - 1)


def area_under_curve(read_batches: ReadBatches, place: Workplace) -> float:
    """Return the share of (negative, positive) pairs in which the positive scores higher, a tie counting half.

    As in LightGBM, it is 1 if a class is absent.
    """
    twice_lost, negative, positive = add_up_marks(TWICE_LOST, read_batches, place)
    twice_pairs = 2 * negative * positive
    return (twice_pairs - twice_lost) / twice_pairs if twice_pairs else 1.0


def average_precision(read_batches: ReadBatches, place: Workplace) -> float:
    """Return the mean, over the positive rows, of the precision at each one's score. It is 1 if a class is absent."""
    total, _, positive = add_up_marks(PRECISION, read_batches, place)
    return total / (positive * FULL_PRECISION) if positive else 1.0


class Marks(NamedTuple):
    """An AUC's numerator (`total`, from `add_up_marks`) and each class's total weight, all scaled to integers."""

    total: int
    negative_weight: int
    positive_weight: int


def add_up_marks(kind: int, read_batches: ReadBatches, place: Workplace) -> Marks:
    """Add up weight times *mark* over all workers' positive rows, and each class's weight.

    By `kind` (see `metric_records`), a row's mark is the weight of the negatives that beat or tie it, or the precision.
    """
    first_pass = (batch for batch in read_batches() if len(batch.labels))
    first = next(first_pass, None)
    batches: Iterable[ScoreBatch] = itertools.chain([first] if first else [], first_pass)
    lanes, bucket_count = _table_shape(place, len(first.labels) if first else 0)
    sample = first and (_sample_scores(first, place.device), first.weights is not None)
    del first
    everyones = place.team.gather((sample, bucket_count, _capacities(place)))
    samples, counts, capacities = zip(*everyones, strict=True)
    if not any(samples):
        return Marks(0, 0, 0)
    scores, is_weighted = next(filter(None, samples))
    buckets, negative_unit = _buckets_around(scores, min(counts)), 1.0
    if is_weighted:
        buckets, batches = _with_scales(buckets, batches, place), read_batches()
        # Beyond these bounds, one class's weights vanish beside the other's anyway.
        negative_unit = min(max(buckets.positive_scale / buckets.negative_scale, 2.0**-500), 2.0**500)
    capacity = max(min(own[is_weighted] for own in capacities), _LEAST_GATHERED_ROWS)
    passes = _Passes(read_batches, place, is_weighted, (kind, negative_unit), capacity, lanes)

    marks, crowded = passes.add_up(buckets, batches, np.zeros(2, np.int64))
    total = marks.total
    while crowded:
        low, high, above = crowded.pop()
        # These buckets divide the keys evenly, so a few such steps reach single keys, however the scores lie.
        finer = buckets._replace(low=low, high=high, shift=((high - low) // buckets.size).bit_length(), slope=0.0)
        inner, still_crowded = passes.add_up(finer, read_batches(), above)
        total += inner.total
        crowded += still_crowded
    return marks._replace(total=total)


def _table_shape(place: Workplace, rows: int) -> tuple[int, int]:
    """Return how many lanes and buckets the tables of scores get, for batches of about `rows` rows."""
    table_bytes, lanes, most = place.memory // 4, 1, _MOST_BUCKETS
    if place.sort_room:
        most = min(place.sort_room.size // _BYTES_PER_BUCKET, _MOST_GPU_BUCKETS)
    else:
        lanes = max(min(place.threads, table_bytes // (_MOST_BUCKETS * _BYTES_PER_BUCKET), -(-rows // STRIPE_ROWS)), 1)
    return lanes, max(min(table_bytes // (lanes * _BYTES_PER_BUCKET), most), _LEAST_BUCKETS)


def _capacities(place: Workplace) -> tuple[int, int]:
    """Return how many rows one pass may gather, without weights and with them."""
    # In a team the gathered rows are also sent and received.
    spare = (place.memory - place.memory // 4) // (1 if place.team.size == 1 else 4)
    on_host = (spare // _BYTES_PER_ROW, spare // _BYTES_PER_WEIGHTED_ROW)
    if not place.sort_room:
        return on_host
    plain, weighted = place.sort_room.size // SORTED_BYTES, place.sort_room.size // (2 * SORTED_BYTES)
    return (plain, weighted) if place.team.size == 1 else (min(plain, on_host[0]), min(weighted, on_host[1]))


def _sample_scores(batch: ScoreBatch, device: Device) -> np.ndarray:
    """Return a few runs of the batch's scores, spread over its rows."""
    line, length = batch.scores[0], min(_RUN_ROWS, len(batch.labels))
    runs = np.empty((min(_SAMPLED_RUNS, len(line) // length), length))
    for index, run in enumerate(runs):
        first = (len(line) - length) * index // max(len(runs) - 1, 1)
        device.download(run, line[first : first + length])
    device.synchronize()
    return runs.ravel() / batch.divisor


def _with_scales(buckets: ScoreBuckets, batches: Iterable[ScoreBatch], place: Workplace) -> ScoreBuckets:
    """Return `buckets` with a power of two for each class that scales its weights up to large integers."""
    totals = sum_losses(batches, RowLossRules(((RowLoss.IS_NEGATIVE, 0.0), (RowLoss.IS_POSITIVE, 0.0))), place)
    if math.inf in totals:
        raise InputError("the weights add up to more than a float can hold")
    negative, positive = (2.0 ** min(_WEIGHT_BITS - math.frexp(total)[1], 1023) for total in totals)
    return buckets._replace(negative_scale=negative, positive_scale=positive)


def _buckets_around(sample: np.ndarray, count: int) -> ScoreBuckets:
    """Return `count` buckets spread evenly around the scores in `sample`. The end buckets take all scores beyond."""
    sample = sample[np.abs(sample) < 1e100]
    low, high = (float(sample.min()), float(sample.max())) if len(sample) else (0.0, 0.0)
    width = high - low if high - low > 1e-100 else 1.0
    return ScoreBuckets(count, *ALL_KEYS, origin=low - width / 2, slope=count / (2 * width))


@dataclasses.dataclass(frozen=True)
class _Passes:
    """Runs an AUC's passes over the rows: one counts them into buckets of score, and others gather them to sort.

    On the CPU, rows are dealt to `lanes` threads, and a *lane* is one thread's rows. A lane is the same in every pass,
    so the counting pass tells each thread where to write in the gathering pass.
    """

    read_batches: ReadBatches
    place: Workplace
    is_weighted: bool
    marking: tuple[int, float]
    """The first two fields of a `Marking`."""
    capacity: int  # the most rows that one pass may gather
    lanes: int

    def add_up(
        self, buckets: ScoreBuckets, batches: Iterable[ScoreBatch], above: np.ndarray
    ) -> tuple[Marks, list[tuple[int, int, np.ndarray]]]:
        """Return the part of the AUC's sum, and the class weights, from the rows whose scores fall into `buckets`.

        `above` is the weight of the negatives, and of the positives, that score above all the buckets. A bucket with
        too many rows to sort is left out, and returned as (lowest key, highest key, the weights above it).
        """
        count = self.place.device.metric_kernels.count_scores
        tables = self._run_pass(batches, count, buckets, buckets.empty_tables(self.lanes))
        table = merged_tables(self.place.team.gather(merged_tables(list(tables))))
        row_counts, weights = table[:, :, ROWS], table[:, :, WEIGHT if self.is_weighted else ROWS].T
        lowest, highest = np.minimum(*table[:, :, LOWEST].T), np.maximum(*table[:, :, HIGHEST].T)
        upwards = np.cumsum(weights[:, ::-1], axis=1)[:, ::-1] + above[:, None]
        # Precision changes from one positive to the next even where no negative lies between them.
        negatives_matter = (upwards if self.marking[0] == PRECISION else weights)[0] > 0
        mixed = negatives_matter & (weights[1] > 0) & (lowest < highest)

        # A bucket that is not mixed needs no sorting: it counts as one negative row tied with one positive row.
        plain = np.flatnonzero((weights[1] > 0) & ~mixed)
        bounds = np.arange(len(plain) + 1) + np.array([[0], [len(plain)]])
        tied = GatheredScores(np.zeros(2 * len(plain), np.int64), weights[:, plain].ravel())
        total = sum_sorted(tied, Marking(*self.marking, bounds, upwards[:, plain]))

        sizes = row_counts[:, 0] + row_counts[:, 1]
        crowded = mixed & (sizes > self.capacity)
        for chosen in runs_that_fit(np.flatnonzero(mixed & ~crowded), sizes, self.capacity):
            total += self._gathered_sum(buckets, chosen, tables, row_counts[chosen].T, upwards[:, chosen])
        ranges = zip(lowest[crowded].tolist(), highest[crowded].tolist(), (upwards - weights).T[crowded], strict=True)
        return Marks(total, *weights.sum(axis=1).tolist()), list(ranges)

    def _run_pass(
        self,
        batches: Iterable[ScoreBatch],
        kernel: Callable[..., None],
        buckets: ScoreBuckets,
        table: np.ndarray,
        *rest: GatheredScores,
    ) -> np.ndarray:
        """Run `kernel` on each batch, with `table` on the device, and return what it has made of `table`."""
        on_device, first_row = self.place.device.put(table), 0
        for batch in batches:
            if len(batch.labels):
                kernel(batch, first_row, buckets, on_device, *rest)
                first_row += len(batch.labels)
        return self.place.device.get(on_device)

    def _gathered_sum(
        self, buckets: ScoreBuckets, chosen: np.ndarray, tables: np.ndarray, totals: np.ndarray, upwards: np.ndarray
    ) -> int:
        """Gather the rows of the `chosen` buckets in one pass, sort them, and return their part of the metric's sum.

        `tables` has each lane's counts. For each class and chosen bucket, `totals` has the rows on all workers, and
        `upwards` the weight in and above the bucket. The gathered rows are ordered by class, bucket and lane.
        """
        counts, kernels = tables[..., ROWS][:, chosen].T, self.place.device.metric_kernels
        stops = np.cumsum(counts).reshape(counts.shape)
        cursors = np.full((len(tables), buckets.size, 2, 2), -1, np.int64)
        cursors[:, chosen] = np.stack([(stops - counts).T, stops.T], axis=-1)
        gathered, spare = self._room_for(int(stops[-1, -1, -1]))
        cursors = self._run_pass(self.read_batches(), kernels.gather_scores, buckets, cursors, gathered)
        if (cursors[..., 0] != cursors[..., 1]).any():
            raise RuntimeError("the scores or labels changed between two passes of a metric")

        bounds = np.column_stack([stops[:, 0, 0] - counts[:, 0, 0], stops[:, :, -1]])
        marking = Marking(*self.marking, bounds, upwards)
        if self.place.team.size > 1:
            return sum(self.place.team.gather(self._exchanged_sum(gathered, marking, totals)))
        return kernels.sum_marks(gathered, spare, marking)

    def _room_for(self, rows: int) -> tuple[GatheredScores, GatheredScores | None]:
        """Return room for `rows` gathered rows, and on a GPU as much again."""
        room, lines = self.place.sort_room, 1 + self.is_weighted
        whole = room.take(2 * lines * rows) if room else np.empty(lines * rows, np.int64)

        def copy(number: int) -> GatheredScores:
            own = whole[number * lines * rows :]
            return GatheredScores(own[:rows], own[rows : 2 * rows] if self.is_weighted else None)

        return copy(0), copy(1) if room else None

    def _exchanged_sum(self, gathered: GatheredScores, marking: Marking, totals: np.ndarray) -> int:
        """Send each score bucket's rows to one worker, and return the part of the AUC's sum from those that we get.

        `totals` has the rows of each class and bucket on all workers. The host sorts what it gets.
        """
        ends, team, bounds = np.cumsum(totals.sum(axis=0)), self.place.team, marking.bounds
        columns = [self.place.device.get(column) for column in gathered if column is not None]
        cuts = np.searchsorted(ends, ends[-1] * np.arange(team.size + 1) // team.size, "right")
        parts = [
            [[column[rows] for column in columns] for rows in map(slice, bounds[:, first], bounds[:, stop])]
            for first, stop in itertools.pairwise(cuts)
        ]
        by_class = itertools.chain.from_iterable(zip(*team.exchange(parts), strict=True))
        keys, *weights = map(np.concatenate, zip(*by_class, strict=True))
        first, stop = cuts[team.rank : team.rank + 2]
        counts = totals[:, first:stop]
        bounds = np.column_stack([[0, counts[0].sum()], np.cumsum(counts).reshape(counts.shape)])
        received = GatheredScores(keys, weights[0] if weights else None)
        return sort_and_sum(received, marking.part(first, stop)._replace(bounds=bounds))


def merged_tables(tables: list[np.ndarray]) -> np.ndarray:
    merged = tables[0] if len(tables) == 1 else tables[0].copy()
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
