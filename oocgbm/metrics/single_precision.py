"""The rounding errors that two of LightGBM's metrics have from float32. They depend on labels and weights alone."""

import math

import numpy as np

from oocgbm.metrics.row_sums import ReadBatches, sum_over_workers
from oocgbm.runtime.exact_sum import ExactSum
from oocgbm.runtime.team import Team
from oocgbm_kernels.cpu.threads import compiled

# A float32 total stops growing on large sets. If it is off by more than this share, the exact one is used.
_MOST_DRIFT = 0.01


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


def gamma_log_error(read_batches: ReadBatches, team: Team) -> float:
    """Return the weighted sum of each label's float64 log minus its float32 log, which `gamma` subtracts."""
    total = ExactSum()
    for _, labels, weights, *_ in read_batches():
        errors = _log_errors(labels.astype(np.float32))
        total.add(errors if weights is None else errors * weights)
    return sum_over_workers([total], team)[0]


@compiled
def _log_errors(labels: np.ndarray) -> np.ndarray:
    errors = np.zeros(len(labels))
    for row, label in enumerate(labels):
        if 0 < label < math.inf:
            errors[row] = math.log(np.float64(label)) - math.log(label)
    return errors
