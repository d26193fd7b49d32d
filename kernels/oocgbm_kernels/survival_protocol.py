"""What a back end implements for survival. As in `protocol.py`, calls run in order, and may return early."""

from typing import Protocol

from oocgbm_kernels.metric_records import ScoreBatch
from oocgbm_kernels.records import (
    Buffer,
)
from oocgbm_kernels.survival_records import OutcomeFilter, RankSums


class SurvivalKernels(Protocol):
    """The arithmetic of Cox's loss and of concordance. The labels are outcomes, which `survival_records` explains."""

    def raise_exponents(self, batch: ScoreBatch, rules: RankSums) -> None:
        """Raises each of `rules.exponents` to that of its rank's largest term. Rows of rank 0 have no term."""

    def add_terms(self, batch: ScoreBatch, rules: RankSums, sums: Buffer) -> None:
        """Adds each row's scaled term to int64 `sums[rank]`. The exponents must have been raised by all the rows."""

    def cox_gradients(self, batch: ScoreBatch, hazards: Buffer, gradients: Buffer) -> None:
        """Writes each row's weighted gradient and hessian. A row that is not selected gets zeros.

        `hazards` is float64 [ranks, 2]: over the events up to a rank, the sums of an event's weight divided by the sum
        of the risks at that event, and by its square.
        """

    def gather_outcomes(
        self, batch: ScoreBatch, chosen: OutcomeFilter, by_outcome: Buffer, count: Buffer, gathered: Buffer
    ) -> None:
        """Adds the `chosen` rows' weights to int64 `by_outcome`, and their number to int64 `count[0]`.

        As far as they fit, it appends them in any order to the contiguous `gathered`. A row without a weight weighs 1.
        """

    def weigh_concordant(self, gathered: Buffer, rows: int, spare: Buffer | None) -> int:
        """Returns a sum over the pairs of an event and a row that outlived it, among the first `rows` of `gathered`.

        A pair adds the product of its weights twice if the event has the higher key, and once if the keys are equal.
        A GPU overwrites `gathered` as it sorts, and needs a `spare` of the same shape.
        """
