"""Computes lambdarank's gradients: on the device for most queries, and on the host for the rest."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from oocgbm.boosting.model_spec import ModelSpec
from oocgbm.boosting.query_runs import MOST_ROWS_PER_LAUNCH, runs_for_device, scores_on_host
from oocgbm.objectives.lambdarank import lambdarank_gradients, rank_rules
from oocgbm.scan.row_tables import TrainingRows
from oocgbm.training_data.queries import Queries
from oocgbm.training_data.targets import RangeValues
from oocgbm.training_data.whole_queries import whole_queries
from oocgbm_kernels.records import MOST_RANKED_ROWS

# This many pairs (rows times top rows) keep a launch well under 100 ms on a small card.
_MOST_PAIRS_PER_LAUNCH = 1 << 24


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
        step = min(_MOST_PAIRS_PER_LAUNCH // rules.top, MOST_ROWS_PER_LAUNCH)
        for span, span_rows in enumerate(rows.plan.spans):
            inputs = (rows.inputs(span, model), rows.line("selected", span, model))
            device.clear(gradients := rows.state["gradients"].blank(span, line))
            for bounds, is_plain in runs_for_device(self.queries, span_rows, selection, step):
                if is_plain:
                    device.kernels.rank_gradients(rules, *inputs, device.put(bounds - span_rows.start), gradients)
                else:
                    left.setdefault(span, []).append(range(bounds[0], bounds[-1]))
            rows.state["gradients"].save(span, line)
        scores, team = scores_on_host(rows, line, left), rows.share.with_other_rows
        if rows.losses[model].fixed_scores is not None:
            scores = ((part, np.zeros_like(values)) for part, values in scores)
        batches = whole_queries(spec.targets, self.queries, selection, scores, team)
        return lambdarank_gradients(ranking, batches, self.threads)
