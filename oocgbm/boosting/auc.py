"""The exact area under the ROC curve, in bounded memory.

The area is the share of (negative, positive) pairs in which the positive scores higher, a tie counting half. One pass
counts the rows into buckets of score, which settles every pair that spans two buckets, and every bucket of a single
score or class. Further passes gather and sort as many of the other buckets as fit; one too large for that is counted
again, into finer buckets. Weights and areas are integers, so the way the work is cut changes nothing.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from oocgbm.boosting import auc_kernels as kernels
from oocgbm.boosting.auc_kernels import HIGHEST, LOWEST, ROWS, STRIPE_ROWS, WEIGHT, Rule, Share
from oocgbm.boosting.row_sums import Block, Blocks, sum_over_rows
from oocgbm.boosting.team import ALONE, Team
from oocgbm.errors import InputError
from oocgbm_kernels.cpu.threads import count_parts, run_parts

_MOST_BUCKETS, _LEAST_BUCKETS = 4096, 16
# A lane's counts, cursors and cursor limits, and its share of the merged counts.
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


def area_under_curve(blocks: Blocks, *, memory: int, threads: int, team: Team = ALONE) -> float:
    """Labels above 0 are positive. As in LightGBM, the area is 1 where a class is absent."""
    first_pass = (block for block in blocks() if len(block[1]))
    first = next(first_pass, None)
    rows: Iterable[Block] = itertools.chain([first] if first else [], first_pass)
    table_bytes = memory // 4
    lanes = min(threads, max(table_bytes // (_MOST_BUCKETS * _BYTES_PER_BUCKET), 1))
    bucket_count = min(max(table_bytes // (lanes * _BYTES_PER_BUCKET), _LEAST_BUCKETS), _MOST_BUCKETS)
    sample = first and (first[0][0][:: len(first[1]) // _SAMPLE_ROWS + 1].copy(), first[2] is not None)
    del first
    samples, counts, rooms = zip(*team.gather((sample, bucket_count, memory - table_bytes)), strict=True)
    if not any(samples):
        return 1.0
    (scores, is_weighted), bucket_count, scales = next(filter(None, samples)), min(counts), None
    buckets = _Buckets.around(scores, bucket_count)
    if is_weighted:
        scales, rows = _weight_scales(rows, memory, threads, team), blocks()
    # In a team the gathered rows are also sent and received.
    row_bytes = (_BYTES_PER_WEIGHTED_ROW if is_weighted else _BYTES_PER_ROW) * (1 if team.size == 1 else 4)
    passes = _Passes(blocks, scales, max(min(rooms) // row_bytes, _LEAST_GATHERED_ROWS), lanes, threads, team)

    twice_area, pairs, unsettled = passes.settle(buckets, rows)
    while unsettled:
        area, _, crowded = passes.settle(_Buckets.between(*unsettled.pop(), bucket_count), blocks())
        twice_area += area
        unsettled += crowded
    return twice_area / (2 * pairs) if pairs else 1.0


def _weight_scales(rows: Iterable[Block], memory: int, threads: int, team: Team) -> tuple[float, float]:
    """The powers of two that make integers of the negatives' weights, and of the positives'."""

    def by_class(first_row: int, scores: np.ndarray, labels: np.ndarray, weights: np.ndarray | None) -> list:
        assert weights is not None
        if not (weights.min() >= 0 and weights.max() < math.inf):
            row = int(np.argmin((weights >= 0) & (weights < math.inf)))
            raise InputError(f"weight {weights[row]:g} in row {first_row + row} is negative or not finite")
        positive = weights * (labels > 0)
        return [weights - positive, positive]

    totals = sum_over_rows(rows, by_class, 2, memory=memory, threads=threads, team=team)
    if math.inf in totals:
        raise InputError("the weights add up to more than a float can hold")
    negative, positive = (2.0 ** min(_WEIGHT_BITS - math.frexp(total)[1], 1023) for total in totals)
    return negative, positive


@dataclasses.dataclass(frozen=True)
class _Buckets:
    """Cuts the keys from `low` to `high` in order: evenly by score if `slope` is positive, else evenly by key."""

    count: int
    low: int
    high: int
    shift: int = 0
    origin: float = 0.0
    slope: float = 0.0

    @classmethod
    def around(cls, sample: np.ndarray, count: int) -> "_Buckets":
        """For all keys. A sample spreads the usual scores well, and the end buckets take what it missed."""
        sample = sample[np.abs(sample) < 1e100]
        low, high = (float(sample.min()), float(sample.max())) if len(sample) else (0.0, 0.0)
        width = high - low if high - low > 1e-100 else 1.0
        return cls(count, *_ALL_KEYS, origin=low - width / 2, slope=count / (2 * width))

    @classmethod
    def between(cls, low: int, high: int, count: int) -> "_Buckets":
        """However the scores lie, a few such steps come down to single keys."""
        return cls(count, low, high, shift=((high - low) // count).bit_length())

    @property
    def rule(self) -> Rule:
        return self.count, self.low, self.high, self.shift, self.origin, self.slope


@dataclasses.dataclass(frozen=True)
class _Passes:
    """Rows are dealt to lanes in stripes, by row number. So a lane's counts say where it will put what it gathers."""

    blocks: Blocks
    scales: tuple[float, float] | None
    capacity: int  # rows
    lanes: int
    threads: int
    team: Team

    def settle(self, buckets: _Buckets, rows: Iterable[Block]) -> tuple[int, int, list[tuple[int, int]]]:
        """Twice the area, the weight of all pairs, and the key ranges whose inner pairs the area lacks."""
        tables = self._count(buckets, rows)
        table = _merged(self.team.gather(_merged(tables)))
        row_counts, (negative, positive) = table[:, :, ROWS], table[:, :, WEIGHT].T
        lowest, highest = table[:, :, LOWEST].min(axis=1), table[:, :, HIGHEST].max(axis=1)
        beaten_twice = 2 * (np.cumsum(negative) - negative) + negative * (lowest == highest)
        present = np.flatnonzero(positive)
        twice_area = sum(map(operator.mul, positive[present].tolist(), beaten_twice[present].tolist()))

        sizes = row_counts.sum(axis=1)
        mixed = (negative > 0) & (positive > 0) & (lowest < highest)
        crowded = mixed & (sizes > self.capacity)
        for chosen in _runs(np.flatnonzero(mixed & ~crowded), sizes, self.capacity):
            twice_area += self._area_within(buckets, chosen, tables, row_counts[chosen].T)
        ranges = list(zip(lowest[crowded].tolist(), highest[crowded].tolist(), strict=True))
        return twice_area, int(negative.sum()) * int(positive.sum()), ranges

    def _count(self, buckets: _Buckets, rows: Iterable[Block]) -> list[np.ndarray]:
        """int64 [buckets, 2 classes, 4] for each lane that has rows; these are the first lanes."""
        tables = {0: kernels.empty_table(buckets.count)}

        def count(lane: int, share: Share) -> None:
            if lane not in tables:
                tables[lane] = kernels.empty_table(buckets.count)
            kernels.count_rows(share, buckets.rule, tables[lane])

        self._deal(rows, count)
        return [tables[lane] for lane in range(len(tables))]

    def _area_within(self, buckets: _Buckets, chosen: np.ndarray, tables: list[np.ndarray], totals: np.ndarray) -> int:
        """Gathers all the negatives, by bucket and lane, and then all the positives. Sorts runs of buckets.

        `totals` is [2 classes, chosen]: the rows of the whole team.
        """
        counts = np.stack([table[chosen, :, ROWS].T for table in tables], axis=-1)
        stops = np.cumsum(counts).reshape(counts.shape)
        cursors = np.full((len(tables), buckets.count, 2, 2), -1, np.int64)
        cursors[:, chosen] = np.stack([(stops - counts).T, stops.T], axis=-1)
        keys = np.empty(stops[-1, -1, -1], np.int64)
        weights = np.empty(0 if self.scales is None else len(keys), np.int64)
        self._deal(
            self.blocks(),
            lambda lane, share: kernels.gather_rows(share, buckets.rule, cursors[lane], keys, weights),
        )
        if (cursors[..., 0] != cursors[..., 1]).any():
            raise RuntimeError("the scores or labels changed between two passes of the AUC")

        bounds = np.column_stack([stops[:, 0, 0] - counts[:, 0, 0], stops[:, :, -1]])
        if self.team.size > 1:
            return sum(self.team.gather(self._own_area(keys, weights, bounds, totals)))
        runs = _runs(np.arange(len(chosen)), counts.sum(axis=(0, 2)), _ROWS_PER_SORT)
        waiting = iter([(int(run[0]), int(run[-1]) + 1) for run in runs])

        def work(part: int) -> int:
            return sum(_sorted_area(keys, weights, bounds, first, stop) for first, stop in waiting)

        return sum(run_parts(self.threads, count_parts(self.threads, len(keys) * _STEPS_PER_SORTED_ROW), work))

    def _own_area(self, keys: np.ndarray, weights: np.ndarray, bounds: np.ndarray, totals: np.ndarray) -> int:
        """Each member is sent everyone's rows of a run of the buckets, and settles those."""
        ends, team = np.cumsum(totals.sum(axis=0)), self.team
        cuts = np.searchsorted(ends, ends[-1] * np.arange(team.size + 1) // team.size, "right")
        parts = [
            [(keys[rows], weights[rows]) for rows in map(slice, bounds[:, first], bounds[:, stop])]
            for first, stop in itertools.pairwise(cuts)
        ]
        by_class = itertools.chain.from_iterable(zip(*team.exchange(parts), strict=True))
        keys, weights = map(np.concatenate, zip(*by_class, strict=True))
        counts = totals[:, cuts[team.rank] : cuts[team.rank + 1]]
        stops = np.cumsum(counts).reshape(counts.shape)
        bounds = np.column_stack([[0, counts[0].sum()], stops])
        return _sorted_area(keys, weights, bounds, 0, counts.shape[1])

    def _deal(self, rows: Iterable[Block], work: Callable[[int, Share], None]) -> None:
        """Calls `work` for each lane that has rows in a block."""

        def run_lane(arrays: tuple[np.ndarray, ...], first_row: int, part: int) -> None:
            stripe = first_row // STRIPE_ROWS + part
            scores, labels, weights = arrays
            start, step = stripe * STRIPE_ROWS - first_row, self.lanes * STRIPE_ROWS
            work(stripe % self.lanes, (scores, labels, weights, self.scales or (0.0, 0.0), start, step))

        first_row = 0
        for scores, labels, weights in rows:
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


def _sorted_area(keys: np.ndarray, weights: np.ndarray, bounds: np.ndarray, first: int, stop: int) -> int:
    """Twice the area within each of the gathered buckets from `first` to `stop`."""
    for class_bounds in bounds:
        rows = slice(class_bounds[first], class_bounds[stop])
        if len(weights):
            order = keys[rows].argsort()
            keys[rows] = keys[rows][order]
            weights[rows] = weights[rows][order]
        else:
            keys[rows].sort()
    high, low = kernels.area_within_buckets(keys, weights, bounds, first, stop)
    return (int(high) << 64) + int(low)


def _runs(items: np.ndarray, sizes: np.ndarray, capacity: int) -> Iterator[np.ndarray]:
    """Cuts `items` into runs whose `sizes[item]` add up to at most `capacity`. A larger item is a run by itself."""
    ends = np.cumsum(sizes[items])
    start = 0
    while start < len(items):
        stop = max(int(np.searchsorted(ends, ends[start] - sizes[items[start]] + capacity, "right")), start + 1)
        yield items[start:stop]
        start = stop


def _read_only(values: np.ndarray) -> np.ndarray:
    """One array type, so one compilation."""
    view = np.ascontiguousarray(values, np.float64).view()
    view.flags.writeable = False
    return view
