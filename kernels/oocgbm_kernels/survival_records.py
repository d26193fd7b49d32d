"""What the kernels of survival take. `cuda/risk_sets.cu` and `cuda/concordance.cu` have the same constants.

A row's *rank* is the number of distinct times of events that are not after its own time. So the row is at risk at the
events of the ranks from 1 to its own. Its label is its *outcome*: twice its rank, plus 1 if it is censored. A row has
outlived an event if its outcome is the higher.
"""

from typing import NamedTuple

from oocgbm_kernels.records import Buffer

LARGEST_SCORE = 300.0
"""A score counts as at most this far from 0, so that the square of a sum of risks is finite."""
LARGEST_TERM = 1e300
LEAST_EXPONENT = 64
"""A rank's exponent, in a float64's own offset, is at least this, so that its scale is finite."""
EXPONENT_OF_HALF = 1022


class RankSums(NamedTuple):
    """Sums of *terms* by rank. A row's term is its weight times its risk, `exp(score)`, or else that of its event.

    Each rank has a scale of its own, since the risks of the last few rows may be far below those of the first.
    """

    of_events: bool
    """Whether a term is the weight of a row with an event, and 0 for a censored one."""
    exponents: Buffer
    """The int32 exponent of each rank's largest term."""
    bits: int
    """A term is scaled by `2 ** (bits + EXPONENT_OF_HALF - exponent)`, and rounded to an integer of this many bits."""


class OutcomeFilter(NamedTuple):
    """Chooses the rows whose keys (see `metric_records`) are from `low` to `high`, and makes their weights integers."""

    low: int
    high: int
    scale: float


# These are the lines of *gathered outcomes*, which are int64 [3, rows].
KEYS, OUTCOMES, WEIGHTS = range(3)
