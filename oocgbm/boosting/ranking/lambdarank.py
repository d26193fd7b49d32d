"""The gradients of lambdarank. Sums are float32 and in LightGBM's order, so that they round as its own do."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from oocgbm.boosting.ranking.order import rank_rows
from oocgbm.boosting.ranking.queries import Queries
from oocgbm.boosting.ranking.relevance import ideal_gains, label_gains, portable_log2, rank_discounts
from oocgbm.boosting.ranking.whole_queries import Members, Pieces, QueryBatch, share_queries, whole_queries
from oocgbm.boosting.targets import Targets
from oocgbm.boosting.team import Team
from oocgbm.params import Params
from oocgbm.selection import RowSelection
from oocgbm_kernels.cpu.gradients import portable_exp
from oocgbm_kernels.cpu.threads import compiled

# LightGBM floors the sigmoid's argument onto this many steps, within this reach of 0.
_STEPS, _REACH = 1 << 20, 25.0
_LEAST_DISTANCE = float(np.float32(0.01))
# GPUs flush subnormal floats to zero and CPUs do not.
_LEAST_GRADIENT = 1e-37
_STEPS_PER_PAIR = 4


class _Rules(NamedTuple):
    gains: np.ndarray
    discounts: np.ndarray
    top: int
    sigmoid: float
    is_normalised: bool


def lambdarank_gradients(
    params: Params,
    targets: Targets,
    queries: Queries,
    selection: RowSelection,
    pieces: Pieces,
    *,
    team: Team,
    threads: int,
) -> Iterator[tuple[range, np.ndarray]]:
    """Each row of `pieces` once, in any order: stretches with float32 [1, rows, 2], which is 0 where not selected.

    The labels must have passed `check_relevance`. Every member of `team` must read this to its end.
    """
    for batch in whole_queries(targets, queries, selection, pieces, team):
        gradients = _gradients(params, batch, threads)[batch.first_own :]
        for rows, selected in batch.stretches:
            count = int(np.count_nonzero(selected))
            own, gradients = gradients[:count], gradients[count:]
            if count < len(rows):
                spread = np.zeros(len(rows), np.uint64)
                spread[selected] = own.view(np.uint64)[:, 0]
                own = spread.view(np.float32)
            yield rows, own.reshape(1, -1, 2)


def _gradients(params: Params, batch: QueryBatch, threads: int) -> np.ndarray:
    gradients = np.zeros((batch.starts[-1], 2), np.float32)
    if len(gradients):
        longest = int(np.diff(batch.starts).max())
        top = min(params.lambdarank_truncation_level, longest)
        rules = _Rules(label_gains(params), rank_discounts(longest), top, float(params.sigmoid), params.lambdarank_norm)
        work = partial(_rank_queries, rules, batch.members, batch.starts, longest, gradients)
        share_queries(batch.starts, threads, _STEPS_PER_PAIR * top, work)
    return gradients


@compiled
def _rank_queries(
    rules: _Rules, members: Members, starts: np.ndarray, longest: int, out: np.ndarray, first: int, stop: int
) -> None:
    room, ranked, pairs = np.empty((2, longest), np.int64), np.empty((3, longest)), np.empty((2, longest))
    sums = np.empty((2, longest), np.float32)
    counts, ideal = np.zeros(len(rules.gains), np.int64), np.empty(rules.top)
    for query in range(first, stop):
        start, rows = starts[query], starts[query + 1] - starts[query]
        scores, labels, top = members.scores[start:][:rows], members.labels[start:][:rows], min(rules.top, rows)
        differing = 0
        for row in range(rows):
            differing += labels[row] != labels[0]
        if not differing:
            continue
        ideal_gains(labels, rules.gains, rules.discounts, counts, ideal[:top])
        order = rank_rows(scores, rows, room)
        for rank in range(rows):
            label = labels[order[rank]]
            ranked[0, rank], ranked[1, rank], ranked[2, rank] = scores[order[rank]], label, rules.gains[int(label)]
            sums[0, rank] = sums[1, rank] = 0
        best = ideal[top - 1]
        total = _sum_pairs(rules, ranked, rows, 1.0 / best if best > 0 else best, pairs, sums)
        scale = portable_log2(1.0 + total) / total if rules.is_normalised and total > 0 else 1.0
        for rank in range(rows):
            row = start + order[rank]
            weight = members.weights[row] if len(members.weights) else 1.0
            for kind in range(2):
                value = np.float32(sums[kind, rank] * scale) * weight
                out[row, kind] = 0.0 if abs(value) < _LEAST_GRADIENT else value


@compiled
def _sum_pairs(rules: _Rules, ranked: np.ndarray, rows: int, unit: float, pairs: np.ndarray, sums: np.ndarray) -> float:
    """`ranked` has the scores, labels and gains by rank. Adds to `sums`, and returns the size of all the pulls."""
    sigmoid, discounts, total = rules.sigmoid, rules.discounts, 0.0
    reach = _REACH / sigmoid
    steps_per_score = _STEPS / (2 * reach)
    by_distance = rules.is_normalised and ranked[0, 0] != ranked[0, rows - 1]
    for upper in range(min(rules.top, rows - 1)):
        score, label, gain, discount = ranked[0, upper], ranked[1, upper], ranked[2, upper], discounts[upper]
        below = range(np.uint64(upper + 1), np.uint64(rows))
        # Without branches or running sums, so that it is vectorised.
        for lower in below:
            sign = 1.0 if label > ranked[1, lower] else -1.0
            lead = sign * (score - ranked[0, lower])
            change = sign * (gain - ranked[2, lower]) * (discount - discounts[lower]) * unit
            change /= _LEAST_DISTANCE + abs(lead) if by_distance else 1.0
            step = min(max(np.floor((lead + reach) * steps_per_score), 0.0), _STEPS - 1.0)
            doubt = 1.0 / (1.0 + portable_exp(step * (2 * _REACH / _STEPS) - _REACH))
            pairs[0, lower] = doubt * (sigmoid * change)
            pairs[1, lower] = doubt * (1.0 - doubt) * (sigmoid * sigmoid * change)
        gradient, hessian = sums[0, upper], sums[1, upper]
        for lower in below:
            pull = np.float32(pairs[0, lower] if label > ranked[1, lower] else -pairs[0, lower])
            sums[0, lower] += pull
            sums[1, lower] += np.float32(pairs[1, lower])
            gradient -= pull
            hessian += np.float32(pairs[1, lower])
            total += pairs[0, lower]
        sums[0, upper], sums[1, upper] = gradient, hessian
    return 2.0 * total
