"""Batches of scored rows, and sums over them that do not depend on how batches, threads and workers divide the rows."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from oocgbm.runtime.exact_sum import ExactSum
from oocgbm.runtime.team import Team
from oocgbm_kernels.cpu.threads import compiled, count_parts, run_parts

# A thread works on so few rows at a time that they stay in the processor's cache.
_MOST_BYTES_AT_ONCE, _LEAST_ROWS_AT_ONCE = 4 << 20, 256
_WORKING_COLUMNS = 4
_STEPS_PER_SCORE = 4
# A float32 total stops growing on large sets. If it is off by more than this share, the exact one is used.
_MOST_DRIFT = 0.01


class ScoreBatch(NamedTuple):
    """Raw scores [classes, rows], labels and weights, all float64. The next batch may reuse the arrays."""

    scores: np.ndarray
    labels: np.ndarray
    weights: np.ndarray | None = None

    def part(self, start: int, stop: int) -> "ScoreBatch":
        rows = slice(start, stop)
        return ScoreBatch(self.scores[:, rows], self.labels[rows], None if self.weights is None else self.weights[rows])


ReadBatches = Callable[[], Iterator[ScoreBatch]]
"""Starts a pass over the rows that are evaluated. Every pass must give the same rows in the same order."""


def sum_over_rows(
    batches: Iterable[ScoreBatch],
    terms: Callable[[ScoreBatch], Sequence[np.ndarray]],
    count: int,
    memory: int,
    threads: int,
    team: Team,
) -> list[float]:
    """Return `count` exact sums over all workers' rows. `terms(batch)` returns an array of addends for each sum."""
    sums_by_part = [[ExactSum() for _ in range(count)]]
    bytes_at_once = min(memory // threads, _MOST_BYTES_AT_ONCE)

    def add_part(batch: ScoreBatch, parts: int, part: int) -> None:
        step = max(bytes_at_once // (8 * (2 * len(batch.scores) + count + _WORKING_COLUMNS)), _LEAST_ROWS_AT_ONCE)
        stop = len(batch.labels) * (part + 1) // parts
        for start in range(len(batch.labels) * part // parts, stop, step):
            new_terms = terms(batch.part(start, min(start + step, stop)))
            for total, values in zip(sums_by_part[part], new_terms, strict=True):
                total.add(values)

    for batch in batches:
        parts = count_parts(threads, batch.scores.size * _STEPS_PER_SCORE)
        sums_by_part += [[ExactSum() for _ in range(count)] for _ in range(len(sums_by_part), parts)]
        run_parts(threads, parts, functools.partial(add_part, batch, parts))
    return sum_over_workers(_merged(sums_by_part), team)


def sum_over_workers(sums: list[ExactSum], team: Team) -> list[float]:
    """Add each of this worker's sums to the other workers' sums at the same index, and return the totals."""
    return [total.value() for total in _merged(team.gather(sums))]


def _merged(sums_by_part: list[list[ExactSum]]) -> list[ExactSum]:
    totals = [ExactSum() for _ in sums_by_part[0]]
    for sums in sums_by_part:
        for total, share in zip(totals, sums, strict=True):
            total.merge(share)
    return totals


def rounded_weight(read_batches: ReadBatches, exact: float, team: Team) -> float:
    """Return the total weight that LightGBM divides `cross_entropy` and `kullback_leibler` by.

    LightGBM adds the weights in float32, in row order and two rows at a time; of an odd number of rows, the first goes
    alone. The `exact` total is returned instead if the rows have no weights, or if LightGBM's is far from it.
    """
    running = np.zeros(3, np.float32)
    for rank in range(team.size):
        if rank == team.rank:
            for batch in read_batches():
                if batch.weights is None:
                    break
                running = _add_in_pairs(running, batch.weights)
        running = team.gather(running)[rank]
    total = float(running[0])
    return total if abs(total - exact) <= _MOST_DRIFT * exact else exact


@compiled
def _add_in_pairs(running: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Continue LightGBM's float32 sum, which adds two weights at a time, and return the new `running` state.

    `running` is (total, total without the last row, last weight). Which rows pair up depends on whether their number is
    odd, which is not known yet, so both totals are kept.
    """
    total, shorter_total, last = running[0], running[1], running[2]
    for row in range(len(weights)):
        weight = np.float32(weights[row])
        total, shorter_total, last = shorter_total + (last + weight), total, weight
    return np.array([total, shorter_total, last], np.float32)
