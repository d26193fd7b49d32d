"""Reads one model's scores for the rows of a `Probe`, and computes its metrics on them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from oocgbm.boosting.training_protocol import Scores
from oocgbm.metrics.evaluate import evaluate_metrics
from oocgbm.metrics.row_sums import ScoreBatch
from oocgbm.metrics.settings import MetricSettings
from oocgbm.runtime.team import Team
from oocgbm.scan.row_tables import ScoredRows
from oocgbm.training_data.sets import LabelledRows, missing_queries
from oocgbm.training_data.targets import RangeValues
from oocgbm.training_data.whole_queries import QueryBatch, whole_queries


class ProbedRows(NamedTuple):
    """The rows that a `Probe` names. `rows` holds every model's scores, and `lines` picks out this model's."""

    rows: ScoredRows
    lines: range
    own: range
    """The rows that this worker of the team evaluates."""
    source: LabelledRows
    divisor: int
    """What the stored scores are divided by to give raw scores: the number of rounds under `rf`, and otherwise 1."""

    def evaluate(self, settings: MetricSettings, memory: int, threads: int, team: Team) -> Scores:
        targets, queries = self.source.targets, self.source.queries

        def read_queries(name: str) -> Iterator[QueryBatch]:
            if queries is None:
                raise missing_queries(targets.name, f"metric={name}")
            return whole_queries(targets, queries, self.source.rows, self._scores(), team)

        return evaluate_metrics(settings, self._batches, read_queries, memory, threads, team)

    def whole_scores(self) -> np.ndarray:
        selection = self.source.rows
        whole = np.empty(
            (len(self.lines), selection.count_before(self.own.stop) - selection.count_before(self.own.start))
        )
        filled = 0
        for _, _, scores in self._selected():
            whole[:, filled : filled + scores.shape[1]] = scores
            filled += scores.shape[1]
        return whole

    def _scores(self) -> RangeValues:
        for rows, scores in self.rows.scores_of(self.lines, self.own):
            yield rows, scores if self.divisor == 1 else scores / self.divisor

    def _selected(self) -> Iterator[tuple[range, np.ndarray, np.ndarray]]:
        for rows, scores in self._scores():
            selected = self.source.rows.mask(rows.start, rows.stop)
            if selected.any():
                yield rows, selected, scores if selected.all() else np.compress(selected, scores, axis=1)

    def _batches(self) -> Iterator[ScoreBatch]:
        for rows, selected, scores in self._selected():
            yield ScoreBatch(scores, *self.source.targets.read(rows, selected))
