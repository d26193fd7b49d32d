"""Reads one model's scores for the rows of a `Probe`, and computes its metrics on them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from oocgbm.boosting.training_protocol import Scores
from oocgbm.metrics.evaluate import ScoreSource, evaluate_metrics
from oocgbm.metrics.row_sums import Workplace
from oocgbm.metrics.settings import MetricSettings
from oocgbm.scan.row_tables import ScoredRows
from oocgbm.training_data.sets import LabelledRows, missing_queries
from oocgbm.training_data.targets import RangeValues
from oocgbm.training_data.whole_queries import QueryBatch, whole_queries
from oocgbm_kernels import Device
from oocgbm_kernels.metric_records import ScoreBatch
from oocgbm_kernels.records import Buffer


class SortBuffer:
    """The `SortRoom` of a run: the `spare` buffer, or if that is too small one of its own, of at most `room` bytes."""

    def __init__(self, device: Device, spare: Buffer, room: int) -> None:
        self._device, self._buffer = device, spare.view(np.int64)
        self.size = max(spare.nbytes, room)

    def take(self, count: int) -> Buffer:
        if len(self._buffer) < count:
            del self._buffer  # The old one is freed first, to make room.
            # More rows need sorting as the scores spread, and each allocation idles the GPU.
            self._buffer = self._device.empty(max(min(2 * count, self.size // 8), count), np.int64)
        return self._buffer[:count]


class ProbedRows(NamedTuple):
    """The rows that a `Probe` names. `rows` holds every model's scores, and `lines` picks out this model's."""

    rows: ScoredRows
    lines: range
    target_line: int
    """The line of the labels and weights in `rows`."""
    selected_line: int
    own: range
    """The rows that this worker of the team evaluates."""
    source: LabelledRows
    divisor: int
    """What the stored scores are divided by to give raw scores: the number of rounds under `rf`, and otherwise 1."""

    def evaluate(self, settings: MetricSettings, place: Workplace, constants: dict[str, float]) -> Scores:
        """Return the metrics. Pass the same `constants` for the same rows in each round; see `ScoreSource`."""
        targets, queries = self.source.targets, self.source.queries

        def read_queries(name: str) -> Iterator[QueryBatch]:
            if queries is None:
                raise missing_queries(targets.name, f"metric={name}")
            return whole_queries(targets, queries, self.source.rows, self._scores(), place.team)

        return evaluate_metrics(settings, ScoreSource(self._on_device, self._on_host, read_queries, constants), place)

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

    def _on_device(self) -> Iterator[ScoreBatch]:
        for span, rows in enumerate(self.rows.plan.spans):
            start, stop = max(self.own.start, rows.start) - rows.start, min(self.own.stop, rows.stop) - rows.start
            if start < stop:
                targets = (self.rows.line(name, span, self.target_line) for name in ("labels", "weights"))
                scores = self.rows.state["scores"].load(span, self.lines)
                selected = self.rows.line("selected", span, self.selected_line)
                yield ScoreBatch(scores, *targets, selected, float(self.divisor)).part(start, stop)

    def _on_host(self) -> Iterator[ScoreBatch]:
        for rows, selected, scores in self._selected():
            yield ScoreBatch(scores, *self.source.targets.read(rows, selected))
