"""The total weight that LightGBM divides `cross_entropy` and `kullback_leibler` by.

It adds the weights in float32, in row order and two rows at a time; of an odd number of rows, the first goes alone.
"""

import numpy as np

from oocgbm.metrics.row_sums import Blocks
from oocgbm.runtime.team import Team
from oocgbm_kernels.cpu.threads import compiled

METRICS_OF_ROUNDED_WEIGHT = frozenset({"cross_entropy", "kullback_leibler"})

# A float32 total stops growing on large sets. Further off than this share, it is a fault and not a rounding.
_MOST_DRIFT = 0.01


def rounded_weight(blocks: Blocks, exact: float, team: Team) -> float:
    """`exact` if the rows have no weights, or if LightGBM's total is far from it."""
    running = np.zeros(3, np.float32)
    for rank in range(team.size):
        if rank == team.rank:
            for _, _, weights in blocks():
                if weights is None:
                    break
                running = _add_in_pairs(running, weights)
        running = team.gather(running)[rank]
    total = float(running[0])
    return total if abs(total - exact) <= _MOST_DRIFT * exact else exact


@compiled
def _add_in_pairs(running: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """`running` is the total of the rows so far, that of all but the last, and the last weight.

    With both totals at hand, any row may turn out to be the last.
    """
    total, shorter_total, last = running[0], running[1], running[2]
    for row in range(len(weights)):
        weight = np.float32(weights[row])
        total, shorter_total, last = shorter_total + (last + weight), total, weight
    return np.array([total, shorter_total, last], np.float32)
