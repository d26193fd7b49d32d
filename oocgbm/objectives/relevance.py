"""Labels as grades of relevance: what each gains, and how a gain fades down a ranking."""

import functools

import numpy as np

from oocgbm.errors import InputError
from oocgbm.objectives.objective import RankingSettings
from oocgbm.selection import RowSelection
from oocgbm.training_data.targets import Targets
from oocgbm_kernels.cpu.portable_math import portable_log2
from oocgbm_kernels.cpu.threads import compiled


def check_relevance(ranking: RankingSettings, targets: Targets, selection: RowSelection) -> None:
    """The kernels look a label's gain up unchecked, so this must come first."""
    grades = len(ranking.gains)
    for rows, selected in targets.pieces(selection):
        labels = targets.labels(rows.start, rows.stop)
        is_whole = (labels >= 0) & (labels == np.floor(labels))
        for row in np.flatnonzero(selected & ~(is_whole & (labels < grades)))[:1].tolist():
            remedy = "; for higher ones, give label_gain a gain for each" if is_whole[row] else ""
            raise InputError(
                f"{targets.name}: the label of row {rows[row]} (counting from 0) is {labels[row]:g}, "
                f"but a relevance must be a whole number from 0 to {grades - 1}{remedy}"
            )


def rank_discounts(ranks: int) -> np.ndarray:
    """1 / log2(2 + rank), for at least so many ranks."""
    return _discounts(1 << max(ranks, 1024).bit_length())


@functools.lru_cache(2)
def _discounts(ranks: int) -> np.ndarray:
    discounts = np.empty(ranks)
    _fill_discounts(discounts)
    return discounts


@compiled
def _fill_discounts(discounts: np.ndarray) -> None:
    for rank in range(len(discounts)):
        discounts[rank] = 1.0 / portable_log2(2.0 + rank)
