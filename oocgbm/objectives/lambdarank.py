"""The gradients of lambdarank on the host, for scores that arrive in row ranges, which queries may cross."""

import functools

import numpy as np

from oocgbm.objectives.objective import RankingSettings
from oocgbm.runtime.team import Team
from oocgbm.selection import RowSelection
from oocgbm.training_data.queries import Queries
from oocgbm.training_data.targets import Pieces, Targets
from oocgbm.training_data.whole_queries import QueryBatch, whole_queries
from oocgbm_kernels.cpu.kernels import CpuKernels
from oocgbm_kernels.cpu.portable_math import portable_log2
from oocgbm_kernels.cpu.threads import compiled
from oocgbm_kernels.records import RankRules, RowInputs


def lambdarank_gradients(
    ranking: RankingSettings,
    targets: Targets,
    queries: Queries,
    selection: RowSelection,
    pieces: Pieces,
    *,
    team: Team,
    threads: int,
) -> Pieces:
    """Yield row ranges with their gradients and hessians: float32 [1, rows, 2], and 0 for rows that are not selected.

    Each row of `pieces` comes once, in any order. The labels must have passed `ranking.check_labels`. Every worker of
    `team` must read the result to its end.
    """
    for batch in whole_queries(targets, queries, selection, pieces, team):
        gradients = _gradients(ranking, batch, threads)[batch.first_own :]
        for rows, selected in batch.stretches:
            count = int(np.count_nonzero(selected))
            values, gradients = gradients[:count], gradients[count:]
            if count < len(rows):
                spread = np.zeros(len(rows), np.uint64)
                spread[selected] = values.view(np.uint64)[:, 0]
                values = spread.view(np.float32)
            yield rows, values.reshape(1, -1, 2)


def rank_rules(ranking: RankingSettings, longest: int) -> RankRules:
    """Return the gradient kernel's rules, in host memory, for queries of up to `longest` rows."""
    top = min(ranking.truncation_level, longest)
    return RankRules(np.array(ranking.gains), rank_discounts(longest), top, ranking.sigmoid, ranking.is_normalised)


def _gradients(ranking: RankingSettings, batch: QueryBatch, threads: int) -> np.ndarray:
    gradients = np.zeros((1, batch.starts[-1], 2), np.float32)
    if gradients.size:
        (scores, labels, weights), rules = batch.members, rank_rules(ranking, int(np.diff(batch.starts).max()))
        CpuKernels(threads).rank_gradients(
            rules, RowInputs(scores[None], labels, weights), None, batch.starts, gradients
        )
    return gradients[0]


def rank_discounts(ranks: int) -> np.ndarray:
    """Return the discount of each rank in a DCG, 1 / log2(2 + rank), for at least `ranks` ranks."""
    return _discounts(1 << max(ranks, 1024).bit_length())


@functools.lru_cache(2)
@compiled
def _discounts(ranks: int) -> np.ndarray:
    return np.array([1.0 / portable_log2(2.0 + rank) for rank in range(ranks)])
