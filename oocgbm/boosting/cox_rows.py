"""Computes the gradients of `objective=cox`, in three sweeps over the row state."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from oocgbm.boosting.model_spec import ModelSpec
from oocgbm.modes.plain import ModeState
from oocgbm.objectives.cox import Cohort, cumulative_hazards
from oocgbm.scan.training_rows import TrainingRows
from oocgbm.training_data.targets import RangeValues
from oocgbm_kernels.metric_records import ScoreBatch


class Cox:
    """The loss in which a row's gradient depends on all the rows that were at risk at the events before its time."""

    def __init__(self, rows: TrainingRows, models: Sequence[ModelSpec]) -> None:
        self._rows, self._models = rows, models
        self._events: dict[int, np.ndarray] = {}

    def begin_round(self, index: int) -> None:
        self._rows.set_gradients(self._gradients(self._rows, model) for model in self._rows.models)

    def state(self) -> ModeState:
        return {}

    def _gradients(self, rows: TrainingRows, model: int) -> RangeValues:
        device, spec = rows.device, self._models[model]
        # Every tree of a random forest starts from the score 0.
        divisor = 1.0 if rows.losses[model].fixed_scores is None else math.inf

        def batches() -> Iterator[ScoreBatch]:
            for span in rows.spans:
                labels, weights, selected = (rows.line(name, span, model) for name in ("labels", "weights", "selected"))
                yield ScoreBatch(rows.state["scores"].load(span, spec.trees), labels, weights, selected, divisor)

        cohort = Cohort(batches, spec.targets.ranks, spec.rows.count, device, rows.share.with_other_rows)
        if model not in self._events:
            self._events[model] = cohort.events()
        hazards = device.put(cumulative_hazards(self._events[model], cohort.at_risk()))
        for span, batch in zip(rows.spans, batches(), strict=True):
            device.survival_kernels.cox_gradients(batch, hazards, rows.state["gradients"].blank(span, spec.trees))
            rows.state["gradients"].save(span, spec.trees)
        return iter(())
