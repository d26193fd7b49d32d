"""Reads one model's scores for the rows of a `Probe`, and computes its metrics on them."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from oocgbm.boosting.query_runs import runs_for_device, scores_on_host
from oocgbm.boosting.training_protocol import Scores
from oocgbm.metrics.evaluate import ScoreSource, evaluate_metrics
from oocgbm.metrics.ranking import QueryRun, runs_on_host
from oocgbm.metrics.row_sums import Workplace
from oocgbm.metrics.settings import MetricSettings
from oocgbm.objectives.cox import Cohort
from oocgbm.scan.row_tables import ScoredRows
from oocgbm.training_data.sets import LabelledRows, missing_queries
from oocgbm.training_data.targets import RangeValues
from oocgbm.training_data.whole_queries import whole_queries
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
    """The line of "selected" in `rows`. Under `cv`, the folds' held-out rows follow all their training rows."""
    own: range
    """The rows that this worker of the team evaluates."""
    source: LabelledRows
    divisor: int
    """What the stored scores are divided by to give raw scores: the number of rounds under `rf`, and otherwise 1."""

    def evaluate(self, settings: MetricSettings, place: Workplace, constants: dict[str, Any]) -> Scores:
        """Return the metrics. Pass the same `constants` for the same rows in each round; see `ScoreSource`."""
        cohort = None
        if ranks := self.source.targets.ranks:
            cohort = Cohort(self._on_device, ranks, self.source.rows.count, place.device, place.team)
        source = ScoreSource(self._on_device, self._on_host, partial(self._queries, place), constants, cohort)
        return evaluate_metrics(settings, source, place)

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

    def _own_spans(self) -> Iterator[tuple[int, range, ScoreBatch]]:
        """Yield each span that has some of this worker's rows, with those rows and their batch on the device."""
        for span, rows in enumerate(self.rows.plan.spans):
            if own := range(max(self.own.start, rows.start), min(self.own.stop, rows.stop)):
                labels, weights = (self.rows.line(name, span, self.target_line) for name in ("labels", "weights"))
                scores = self.rows.state["scores"].load(span, self.lines)
                selected = self.rows.line("selected", span, self.selected_line)
                batch = ScoreBatch(scores, labels, weights, selected, self.divisor)
                yield span, own, batch.part(own.start - rows.start, own.stop - rows.start)

    def _on_device(self) -> Iterator[ScoreBatch]:
        return (batch for _, _, batch in self._own_spans())

    def _queries(self, place: Workplace, metric: str) -> Iterator[QueryRun]:
        _, targets, selection, queries, _ = self.source
        if queries is None:
            raise missing_queries(targets.name, f"metric={metric}")
        left: dict[int, list[range]] = {}
        for span, own, batch in self._own_spans():
            for bounds, is_plain in runs_for_device(queries, own, selection):
                if is_plain:
                    yield QueryRun(place.device.metric_kernels, batch, bounds - own.start)
                else:
                    left.setdefault(span, []).append(range(bounds[0], bounds[-1]))
        scores = ((rows, values / self.divisor) for rows, values in scores_on_host(self.rows, self.lines, left))
        yield from runs_on_host(whole_queries(targets, queries, selection, scores, place.team), place.threads)

    def _on_host(self) -> Iterator[ScoreBatch]:
        for rows, selected, scores in self._selected():
            yield ScoreBatch(scores, *self.source.targets.read(rows, selected))
