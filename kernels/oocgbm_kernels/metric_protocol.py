"""What a back end implements for the metrics. As in `protocol.py`, calls run in order, and may return early."""

from typing import Protocol

import numpy as np

from oocgbm_kernels.metric_records import GatheredScores, Marking, QueryRules, RowLossRules, ScoreBatch, ScoreBuckets
from oocgbm_kernels.records import (
    Buffer,
)


class MetricKernels(Protocol):
    """The arithmetic of the metrics. Every back end must give the same bits as the one for the CPU."""

    def sum_losses(self, rules: RowLossRules, batch: ScoreBatch, memory: int) -> np.ndarray:
        """Returns on the host the exact sum of each loss times the rows' weights, as int64 [losses, LIMBS].

        The CPU works in about `memory` bytes.
        """

    def sum_query_scores(self, rules: QueryRules, batch: ScoreBatch, starts: np.ndarray) -> np.ndarray:
        """Returns on the host the exact sums of the queries' weights, and of their scores times those for each top.

        Query q is the rows from `starts[q]` to `starts[q + 1]`, and counts if its first is selected. On a GPU it has at
        most `MOST_RANKED_ROWS` rows.
        """

    def count_scores(self, batch: ScoreBatch, first_row: int, buckets: ScoreBuckets, tables: Buffer) -> None:
        """Counts the rows into `tables` of scores, int64 [lanes, buckets, 2, 4]. `first_row` rows came before them.

        The stripes of rows go to the lanes in turn. A GPU has one lane.
        """

    def gather_scores(
        self, batch: ScoreBatch, first_row: int, buckets: ScoreBuckets, cursors: Buffer, gathered: GatheredScores
    ) -> None:
        """Copies the rows of some buckets to `gathered`, in any order within a class, bucket and lane.

        `cursors` is int64 [lanes, buckets, 2, 2]: the index for the next such row, which it advances, and the index
        from which on rows are dropped. Both are -1 for a bucket that is left out.
        """

    def sum_marks(self, gathered: GatheredScores, spare: GatheredScores | None, marking: Marking) -> int:
        """Returns the sum of each positive row's weight times its mark. It overwrites `gathered` as it sorts them.

        A GPU also needs a `spare` of the same size.
        """
