"""Gives a run's rows their lambdarank gradients: on the device, but for the few queries that the host must gather."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from oocgbm.objectives.lambdarank import lambdarank_gradients, rank_rules
from oocgbm.objectives.objective import Objective
from oocgbm.params import Params
from oocgbm.runtime.resources import thread_count
from oocgbm.scan.row_tables import TrainingRows
from oocgbm.selection import RowSelection
from oocgbm.training_data.queries import Queries
from oocgbm.training_data.targets import Pieces, Targets, cut_into_pieces
from oocgbm_kernels.records import MOST_RANKED_ROWS

# Rows times top rows: a launch stays well under 100 ms on a small card.
_MOST_PAIRS_PER_LAUNCH, _MOST_ROWS_PER_LAUNCH = 1 << 24, 1 << 19
# Where the two kinds of query alternate more often than this, the host takes them all.
_MOST_RUNS = 16


@dataclass(frozen=True)
class Lambdarank:
    params: Params
    targets: Targets
    queries: Queries
    selections: Sequence[RowSelection]

    def __call__(self, rows: TrainingRows) -> None:
        rows.set_gradients(self._of_fold(rows, fold) for fold in range(rows.folds))

    def _of_fold(self, rows: TrainingRows, fold: int) -> Pieces:
        """Does the device's part at once, and returns the host's."""
        device, selection, line = rows.device, self.selections[fold], rows.trees_of(fold)
        ranking = Objective.from_params(self.params).ranking
        rules = rank_rules(ranking, MOST_RANKED_ROWS)
        rules = rules._replace(gains=device.put(rules.gains), discounts=device.put(rules.discounts))
        left: dict[int, list[range]] = {}
        for span, span_rows in enumerate(rows.plan.spans):
            inputs = (rows.inputs(span, fold), rows.line("selected", span, fold))
            device.clear(gradients := rows.state["gradients"].blank(span, line))
            for bounds, is_plain in self._runs(span_rows, selection, rules.top):
                if is_plain:
                    device.kernels.rank_gradients(rules, *inputs, device.put(bounds - span_rows.start), gradients)
                else:
                    left.setdefault(span, []).append(range(bounds[0], bounds[-1]))
            rows.state["gradients"].save(span, line)
        scores, threads = _scores_on_host(rows, fold, left), thread_count(self.params)
        team = rows.share.with_other_rows
        return lambdarank_gradients(ranking, self.targets, self.queries, selection, scores, team=team, threads=threads)

    def _runs(self, span: range, selection: RowSelection, top: int) -> Iterator[tuple[np.ndarray, bool]]:
        """The bounds of runs of queries within the span. A plain one is short, whole, and all selected or none."""
        start, step = span.start, min(_MOST_PAIRS_PER_LAUNCH // top, _MOST_ROWS_PER_LAUNCH)
        while start < span.stop:
            whole = self.queries.bounds(range(start, min(start + step, span.stop)))
            bounds = whole.clip(span.start, span.stop)
            sizes, selected = np.diff(bounds), selection.mask(start, int(bounds[-1]))
            is_plain = (sizes == np.diff(whole)) & (sizes <= MOST_RANKED_ROWS)
            if not selected.all():
                is_plain &= np.add.reduceat(selected, bounds[:-1] - start, dtype=np.int64) % sizes == 0
            changes = (np.flatnonzero(np.diff(is_plain)) + 1).tolist()
            if len(changes) >= _MOST_RUNS:
                changes, is_plain[0] = [], False
            for first, stop in itertools.pairwise([0, *changes, len(sizes)]):
                yield bounds[first : stop + 1], bool(is_plain[first])
            start = int(bounds[-1])


def _scores_on_host(rows: TrainingRows, fold: int, stretches: dict[int, list[range]]) -> Pieces:
    for span, own in stretches.items():
        scores, first = rows.state["scores"].load(span, rows.trees_of(fold)), rows.plan.spans[span].start
        for piece in itertools.chain.from_iterable(map(cut_into_pieces, own)):
            values = rows.device.get(scores[:, piece.start - first : piece.stop - first])
            yield piece, np.zeros_like(values) if rows.losses.fixed_scores else values
