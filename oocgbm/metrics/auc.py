"""The areas under the ROC curve and under the precision-recall curve. Labels above 0 are positive."""

from oocgbm.metrics.auc_kernels import FULL_PRECISION, PRECISION, TWICE_LOST
from oocgbm.metrics.auc_passes import add_up_marks
from oocgbm.metrics.row_sums import Blocks
from oocgbm.runtime.team import Team


def area_under_curve(blocks: Blocks, *, memory: int, threads: int, team: Team) -> float:
    """The share of (negative, positive) pairs in which the positive scores higher, a tie counting half.

    As in LightGBM, it is 1 where a class is absent.
    """
    twice_lost, negative, positive = add_up_marks(TWICE_LOST, blocks, memory=memory, threads=threads, team=team)
    twice_pairs = 2 * negative * positive
    return (twice_pairs - twice_lost) / twice_pairs if twice_pairs else 1.0


def average_precision(blocks: Blocks, *, memory: int, threads: int, team: Team) -> float:
    """The mean, over the positives, of the precision at each one's score. It too is 1 where a class is absent."""
    total, _, positive = add_up_marks(PRECISION, blocks, memory=memory, threads=threads, team=team)
    return total / (positive * FULL_PRECISION) if positive else 1.0
