"""Computes lambdarank's gradients: on the device for most queries, and on the host for the rest."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from oocgbm.boosting.model_spec import ModelSpec
from oocgbm.objectives.lambdarank import lambdarank_gradients, rank_rules
from oocgbm.scan.row_tables import TrainingRows
from oocgbm.selection import RowSelection
from oocgbm.training_data.queries import Queries
from oocgbm.training_data.targets import RangeValues, cut_rows
from oocgbm.training_data.whole_queries import whole_queries
from oocgbm_kernels.records import MOST_RANKED_ROWS

# These limits on pairs (rows times top rows) and rows keep a launch well under 100 ms on a small card.
_MOST_PAIRS_PER_LAUNCH, _MOST_ROWS_PER_LAUNCH = 1 << 24, 1 << 19
# If queries for the device and queries for the host alternate more often than this, the host takes them all.
_MOST_RUNS = 16


@dataclass(frozen=True)
class Lambdarank:
    """Computes the gradients of `objective=lambdarank`, in which a row's gradient depends on its whole query."""

    models: Sequence[ModelSpec]
    queries: Queries
    threads: int

    def gradients(self, rows: TrainingRows, model: int) -> RangeValues:
        device, spec = rows.device, self.models[model]
        selection, line, ranking = spec.rows, spec.trees, spec.objective.ranking
        rules = rank_rules(ranking, MOST_RANKED_ROWS)
        rules = rules._replace(gains=device.put(rules.gains), discounts=device.put(rules.discounts))
        left: dict[int, list[range]] = {}
        for span, span_rows in enumerate(rows.plan.spans):
            inputs = (rows.inputs(span, model), rows.line("selected", span, model))
            device.clear(gradients := rows.state["gradients"].blank(span, line))
            for bounds, is_plain in self._runs(span_rows, selection, rules.top):
                if is_plain:
                    device.kernels.rank_gradients(rules, *inputs, device.put(bounds - span_rows.start), gradients)
                else:
                    left.setdefault(span, []).append(range(bounds[0], bounds[-1]))
            rows.state["gradients"].save(span, line)
        scores, team = _scores_on_host(rows, model, left), rows.share.with_other_rows
        batches = whole_queries(spec.targets, self.queries, selection, scores, team)
        return lambdarank_gradients(ranking, batches, self.threads)

    def _runs(self, span: range, selection: RowSelection, top: int) -> Iterator[tuple[np.ndarray, bool]]:
        """Cut `span` into runs of queries. Yield each run's query boundaries, and whether the device can rank it.

        It can if each query is short, lies wholly in the span, and has all or none of its rows in `selection`. `top` is
        `lambdarank_truncation_level`, which limits the rows of one launch.
        """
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


def _scores_on_host(rows: TrainingRows, model: int, row_ranges: dict[int, list[range]]) -> RangeValues:
    for span, own in row_ranges.items():
        scores, first = rows.state["scores"].load(span, rows.trees_of(model)), rows.plan.spans[span].start
        for part in itertools.chain.from_iterable(map(cut_rows, own)):
            values = rows.device.get(scores[:, part.start - first : part.stop - first])
            yield part, values if rows.losses[model].fixed_scores is None else np.zeros_like(values)
