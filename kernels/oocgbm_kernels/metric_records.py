"""What the kernels of the metrics take. `cuda/row_losses.cu` and `cuda/auc.cu` number things in the same order."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from oocgbm_kernels.records import Buffer

# An *exact sum* of floats is int64 *limbs*. Limb i counts units of 2 ** (LIMB_BITS * i - UNIT_BITS), so no addend is
# rounded. Three more count the addends that are NaN, infinite, and infinite and negative. UNIT_BITS is more than the
# smallest float needs, so that the addends from 2 ** -22 to 2 ** 10 all start in the same limb.
LIMB_BITS, UNIT_BITS = 32, 1098
NANS, INFINITIES, NEGATIVE_INFINITIES, LIMBS = range(67, 71)

# These are the fields of a *table of scores*, for each bucket and class: the rows, their weight if they have weights,
# and their lowest and highest key. A *key* is a score as an int64 that sorts the same way, with NaN last.
ROWS, WEIGHT, LOWEST, HIGHEST = range(4)
LARGEST_KEY = 2**63 - 1

SORTED_BYTES = 16
"""The bytes in which a GPU sorts one row's key, which is twice its size. A weight takes as many again."""

STRIPE_ROWS = 1 << 14
"""The CPU deals rows to its threads in stripes of this many, and each thread has a table of scores of its own."""

# These are the kinds of *mark* of a positive row. TWICE_LOST is twice the weight of the negatives that score above it,
# plus the weight of those tied with it. NOT_WON is the weight of the negatives above it or tied. PRECISION is the share
# of positives among all rows above it or tied, times FULL_PRECISION.
TWICE_LOST, NOT_WON, PRECISION = range(3)
FULL_PRECISION = 2**62


class Output(IntEnum):
    """The functions that turn raw scores into predictions."""

    IDENTITY = 0
    EXPONENTIAL = 1
    SIGMOID = 2
    SOFTMAX = 3
    SOFTPLUS = 4
    SIGNED_SQUARE = 5


class RowLoss(IntEnum):
    """What `sum_losses` can add up. The first five do not depend on the scores."""

    ONE = 0
    IS_NEGATIVE = 1
    IS_POSITIVE = 2
    LABEL = 3
    LABEL_SPREAD = 4
    SQUARED_ERROR = 5
    ABSOLUTE_ERROR = 6
    RELATIVE_ERROR = 7
    HUBER = 8
    FAIR = 9
    QUANTILE = 10
    POISSON = 11
    GAMMA = 12
    GAMMA_DEVIANCE = 13
    TWEEDIE = 14
    BINARY_LOGLOSS = 15
    BINARY_ERROR = 16
    CROSS_ENTROPY = 17
    KULLBACK_LEIBLER = 18
    MULTI_LOGLOSS = 19
    MULTI_ERROR = 20
    EVENT_SCORE = 21
    ROWS = 22
    """This counts the rows. It and the losses below are not multiplied by the rows' weights."""
    INTENSITY = 23
    """The loss of `cross_entropy_lambda`. Its parameter is 1 if the predictions are still raw scores."""


class RowLossRules(NamedTuple):
    """The losses for `sum_losses` to add up, and how scores become predictions."""

    losses: tuple[tuple[RowLoss, float], ...]
    """Each loss with its one parameter, such as a quantile, a power, or the mean for LABEL_SPREAD."""
    output: Output = Output.IDENTITY
    slope: float = 1.0


class ScoreBatch(NamedTuple):
    """Some rows to evaluate, with float64 labels and weights. The next batch may reuse the buffers."""

    scores: Buffer
    """The float64 [classes, rows] that give the raw scores when divided by `divisor`. Each line is contiguous."""
    labels: Buffer
    weights: Buffer | None = None
    selected: Buffer | None = None
    divisor: float = 1.0

    def part(self, start: int, stop: int) -> "ScoreBatch":
        if start == 0 and stop >= len(self.labels):
            return self
        labels, weights, selected = (None if column is None else column[start:stop] for column in self[1:4])
        return ScoreBatch(self.scores[:, start:stop], labels, weights, selected, self.divisor)


class ScoreBuckets(NamedTuple):
    """Divides the keys from `low` to `high` into `size` consecutive buckets, and makes weights integers.

    The bucket is `(score - origin) * slope` if `slope` is positive, and otherwise `(key - low) >> shift`.
    """

    size: int
    low: int
    high: int
    shift: int = 0
    origin: float = 0.0
    slope: float = 0.0
    negative_scale: float = 0.0
    """The factor on the weight of a row whose label is not above 0, before it is rounded."""
    positive_scale: float = 0.0

    def empty_tables(self, count: int) -> np.ndarray:
        tables = np.zeros((count, self.size, 2, 4), np.int64)
        tables[..., LOWEST], tables[..., HIGHEST] = LARGEST_KEY, -LARGEST_KEY
        return tables


class GatheredScores(NamedTuple):
    """The int64 keys of some rows, and their integer weights if they have any: the negatives' first, by bucket."""

    keys: Buffer
    weights: Buffer | None


class Marking(NamedTuple):
    """How `sum_marks` marks gathered rows. Its arrays are on the host."""

    kind: int
    negative_unit: float
    """The worth of a unit of the negatives' weight, in units of the positives' weight."""
    bounds: np.ndarray
    """For each class, the index at which each bucket starts among the gathered rows, and then the end."""
    upwards: np.ndarray
    """For each class and bucket, the weight of the rows in that bucket and in all higher ones."""

    def part(self, first: int, stop: int) -> "Marking":
        return self._replace(bounds=self.bounds[:, first : stop + 1], upwards=self.upwards[:, first:stop])


class QueryRules(NamedTuple):
    """The settings of `sum_query_scores`. Its arrays are on the host."""

    tops: np.ndarray
    """The ascending int64 numbers of top rows for which to score each query. None is above the longest query's rows."""
    gains: np.ndarray
    """The gain of each relevance label, for ndcg. It is empty for map."""
    discounts: np.ndarray
