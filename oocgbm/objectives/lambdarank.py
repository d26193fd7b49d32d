"""The gradients of lambdarank on the host, for rows that arrive in pieces and queries that may cross them."""

import numpy as np

from oocgbm.objectives.objective import RankingSettings
from oocgbm.objectives.relevance import rank_discounts
from oocgbm.runtime.team import Team
from oocgbm.selection import RowSelection
from oocgbm.training_data.queries import Queries
from oocgbm.training_data.targets import Pieces, Targets
from oocgbm.training_data.whole_queries import QueryBatch, whole_queries
from oocgbm_kernels.cpu.kernels import CpuKernels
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
    """Each row of `pieces` once, in any order: stretches with float32 [1, rows, 2], which is 0 where not selected.

    The labels must have passed `check_relevance`. Every member of `team` must read this to its end.
    """
    for batch in whole_queries(targets, queries, selection, pieces, team):
        gradients = _gradients(ranking, batch, threads)[batch.first_own :]
        for rows, selected in batch.stretches:
            count = int(np.count_nonzero(selected))
            own, gradients = gradients[:count], gradients[count:]
            if count < len(rows):
                spread = np.zeros(len(rows), np.uint64)
                spread[selected] = own.view(np.uint64)[:, 0]
                own = spread.view(np.float32)
            yield rows, own.reshape(1, -1, 2)


def rank_rules(ranking: RankingSettings, longest: int) -> RankRules:
    """On the host, for queries of up to so many rows."""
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
