"""Computes lambdarank's gradients on the host, and prepares the settings (`RankRules`) of the gradient kernel."""

import functools
from collections.abc import Iterable

import numpy as np

from oocgbm.objectives.objective import RankingSettings
from oocgbm.training_data.targets import RangeValues
from oocgbm.training_data.whole_queries import QueryBatch
from oocgbm_kernels.cpu.kernels import CpuKernels
from oocgbm_kernels.cpu.portable_math import portable_log2
from oocgbm_kernels.cpu.threads import compiled
from oocgbm_kernels.records import RankRules, RowInputs


def lambdarank_gradients(ranking: RankingSettings, batches: Iterable[QueryBatch], threads: int) -> RangeValues:
    """Yield (row range, its gradients and hessians as a float32 array [1, rows, 2]). Unselected rows get 0.

    The labels must have passed `ranking.check_labels`.
    """
    for batch in batches:
        yield from batch.spread(_gradients(ranking, batch, threads))


def rank_rules(ranking: RankingSettings, longest: int) -> RankRules:
    """Return the ranking kernel's gains, discounts and settings, for queries of up to `longest` rows."""
    top = min(ranking.lambdarank_truncation_level, longest)
    gains, discounts = np.array(ranking.gains), rank_discounts(longest)
    return RankRules(gains, discounts, top, float(ranking.sigmoid), ranking.lambdarank_norm)


def _gradients(ranking: RankingSettings, batch: QueryBatch, threads: int) -> np.ndarray:
    gradients = np.zeros((1, batch.starts[-1], 2), np.float32)
    if gradients.size:
        scores, labels, weights = batch.members
        rules, inputs = rank_rules(ranking, int(np.diff(batch.starts).max())), RowInputs(scores[None], labels, weights)
        CpuKernels(threads).rank_gradients(rules, inputs, None, batch.starts, gradients)
    return gradients[0]


def rank_discounts(ranks: int) -> np.ndarray:
    """Return the discount of each rank in a DCG, 1 / log2(2 + rank), for at least `ranks` ranks."""
    return _discounts(1 << max(ranks, 1024).bit_length())


@functools.lru_cache(2)
@compiled
def _discounts(ranks: int) -> np.ndarray:
    return np.array([1.0 / portable_log2(2.0 + rank) for rank in range(ranks)])
