"""Chooses a *slice*: the rows on which a refresh scores features. That takes fewer rows than fitting leaves does.

A slice is made of *ranges* of rows by their numbers in the store, so that it reads whole chunks and does not depend on
the store's layout. They are spread evenly, since tables are often sorted by time or by label. A range counts as
several if its gradients are several times the usual, so that no slice misses a rare class that lies in one place.

In a round, all models take the ranges in one order. So a model that needs more of them, as it lacks some labels, also
takes those of the others.
"""

import functools
import math

import numpy as np

from oocgbm.scan.training_rows import TrainingRows
from oocgbm.trees.fixed_point import choose_scale
from oocgbm_kernels.cpu.threads import compiled

RANGE_ROWS = 1 << 16

# A look only has to get a feature onto the shortlist, and so needs fewer rows than a refresh.
ROWS_OF_A_LOOK, ROWS_OF_A_REFRESH = 250_000, 500_000

# Multiples of this fraction of 2**32, the root of 2 less 1, fall far apart for every interval between refreshes.
_TURN = 0x6A09E667
# Multiples of this one, the golden ratio less 1, fall into any interval at even steps.
_STEP = 0x9E3779B9


def slices_in(rows: int, least_rows: int) -> int:
    """Return how many slices of at least `least_rows` there are in a table of `rows`. With 1, all rows are used."""
    return max(rows // least_rows, 1)


def weigh_ranges(rows: TrainingRows, model: int) -> np.ndarray:
    """Return each range's sum of a model's absolute gradients, as a whole multiple of the mean. It is 0 only for 0."""
    trees = rows.trees_of(model)
    scales = [choose_scale(rows.exponent_counts[tree, 0]).leaf for tree in trees]
    sums = np.zeros((len(trees), -(-int(rows.plan.shape.block_starts[-1]) // RANGE_ROWS)), np.int64)
    for _, part, gradients in rows.on_host("gradients", trees):
        for line, scale, own in zip(gradients, scales, sums, strict=True):
            _add_by_range(line, scale, part.start, own)
    sizes = functools.reduce(np.add, rows.share.with_other_rows.add(sums) / np.array(scales)[:, None])
    is_live = sizes > 0
    usual = math.fsum(sizes) / np.count_nonzero(is_live) if is_live.any() else 1.0
    return np.maximum(np.rint(sizes / usual).astype(np.int64), is_live)


def choose_slice(weights: np.ndarray, slices: int, index: int, is_look: bool) -> np.ndarray:
    """Return whether each range is in the slice for round `index`, which is one of about `slices`."""
    live = np.flatnonzero(weights)
    places = (live * _STEP + (index * _TURN + (is_look << 31)) % 2**32) % 2**32
    is_chosen = weights * len(live) >= max(slices * int(weights.sum()), 1)
    is_chosen[live[np.argsort(places / weights[live], kind="stable")[: max(round(len(live) / slices), 1)]]] = True
    return is_chosen


def blocks_of(ranges: np.ndarray, block_starts: np.ndarray) -> np.ndarray:
    """Return whether each of a store's blocks has rows of the `ranges` that are true."""
    before = np.append(0, ranges.cumsum())
    return before[-(-block_starts[1:] // RANGE_ROWS)] > before[block_starts[:-1] // RANGE_ROWS]


def keep_slices(rows: TrainingRows, trees: range, slices: list[np.ndarray | None]) -> None:
    """Put the rows outside each tree's slice out of its bag. They must be in the roots. None stands for all rows."""
    if all(ranges is None for ranges in slices):
        return
    out_of_bag = np.ones(RANGE_ROWS, np.int32)
    for span, own in enumerate(rows.plan.spans):
        for line, ranges in zip(rows.state["nodes"].edit(span, trees), slices, strict=True):
            for number in range(own.start // RANGE_ROWS, -(-own.stop // RANGE_ROWS)):
                if ranges is not None and not ranges[number]:
                    start, stop = max(number * RANGE_ROWS, own.start), min((number + 1) * RANGE_ROWS, own.stop)
                    rows.device.upload(line[start - own.start : stop - own.start], out_of_bag[: stop - start])
        rows.state["nodes"].save(span, trees)


@compiled
def _add_by_range(gradients: np.ndarray, scale: float, first_row: int, sums: np.ndarray) -> None:
    for row in range(len(gradients)):
        sums[(first_row + row) // RANGE_ROWS] += int(abs(gradients[row, 0]) * scale)
