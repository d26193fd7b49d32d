"""Computes the gradients of the ranking objectives: on the device for most queries, and on the host for the rest."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from oocgbm.boosting.model_spec import ModelSpec
from oocgbm.boosting.position_bias import PositionBiases
from oocgbm.boosting.query_runs import MOST_ROWS_PER_LAUNCH, runs_for_device, scores_on_host
from oocgbm.modes.plain import ModeState
from oocgbm.objectives.lambdarank import lambdarank_gradients, rank_rules
from oocgbm.objectives.xendcg import QueryDraws, xendcg_gradients
from oocgbm.scan.training_rows import TrainingRows
from oocgbm.training_data.queries import Queries
from oocgbm.training_data.targets import RangeValues
from oocgbm.training_data.whole_queries import QueryBatch, whole_queries
from oocgbm_kernels.records import MOST_RANKED_ROWS, Buffer, PositionBias, RowInputs

# This many pairs (rows times top rows) keep a launch well under 100 ms on a small card.
_MOST_PAIRS_PER_LAUNCH = 1 << 24
_BIASES = "position_biases"

_Arguments = tuple[RowInputs, Buffer | None, Buffer, Buffer]
"""What both ranking kernels take: the inputs, the `selected` flags, the queries' starts, and the gradients."""
_Launch = Callable[[int, np.ndarray, _Arguments], None]
"""Runs a ranking kernel, given the span, the queries' bounds in the store, and its arguments."""


class Ranking:
    """Gives the training `rows` the gradients of a ranking objective, in which each depends on its whole query."""

    def __init__(
        self, rows: TrainingRows, models: Sequence[ModelSpec], queries: Queries, threads: int, state: ModeState
    ) -> None:
        """`state` has what the method `state` returned after the latest round, if there was one."""
        self._rows, self._models, self._queries, self._threads = rows, models, queries, threads
        self._biases: list[PositionBiases] = []
        if positions := models[0].targets.positions:
            rows.fill("positions", [lambda start, stop: 2 * positions.read(start, stop)])
            saved = state.get(_BIASES) or [None] * len(models)
            self._biases = [PositionBiases(model, positions, own) for model, own in zip(models, saved, strict=True)]

    def state(self) -> ModeState:
        return {_BIASES: [biases.values.tolist() for biases in self._biases]} if self._biases else {}

    def begin_round(self, index: int) -> None:
        """Set the gradients for round number `index`. Every round of a random forest has those of the first."""
        rows, is_forest = self._rows, self._models[0].strategy.averages_trees
        if self._models[0].objective.name == "rank_xendcg":
            rows.set_gradients(self._xendcg(model, 0 if is_forest else index) for model in rows.models)
        else:
            rows.set_gradients(map(self._lambdarank, rows.models))
        for biases in () if is_forest else self._biases:
            biases.learn(rows)

    def _lambdarank(self, model: int) -> RangeValues:
        rows, device, ranking = self._rows, self._rows.device, self._models[model].objective.ranking
        rules = rank_rules(ranking, MOST_RANKED_ROWS)
        rules = rules._replace(gains=device.put(rules.gains), discounts=device.put(rules.discounts))
        biases = device.put(self._biases[model].values) if self._biases else None

        def launch(span: int, bounds: np.ndarray, common: _Arguments) -> None:
            bias = None if biases is None else PositionBias(rows.line("positions", span, 0), biases)
            device.kernels.rank_gradients(rules, *common, bias)

        step = min(_MOST_PAIRS_PER_LAUNCH // rules.top, MOST_ROWS_PER_LAUNCH)
        return lambdarank_gradients(ranking, self._on_device(model, launch, step), self._threads)

    def _xendcg(self, model: int, index: int) -> RangeValues:
        device, seed = self._rows.device, self._models[model].objective.ranking.objective_seed
        draws = QueryDraws(self._queries, seed, index)

        def launch(span: int, bounds: np.ndarray, common: _Arguments) -> None:
            device.kernels.xendcg_gradients(device.put(draws.states(bounds[:-1], np.diff(bounds))), *common)

        return xendcg_gradients(draws, self._on_device(model, launch, MOST_ROWS_PER_LAUNCH), self._threads)

    def _on_device(self, model: int, launch: _Launch, step: int) -> Iterator[QueryBatch]:
        """Call `launch` for the queries that the device can take, in runs of about `step` rows. Return the others."""
        rows, device, spec = self._rows, self._rows.device, self._models[model]
        left: dict[int, list[range]] = {}
        for span, span_rows in enumerate(rows.plan.spans):
            inputs = (rows.inputs(span, model), rows.line("selected", span, model))
            device.clear(gradients := rows.state["gradients"].blank(span, spec.trees))
            for bounds, is_plain in runs_for_device(self._queries, span_rows, spec.rows, step):
                if is_plain:
                    launch(span, bounds, (*inputs, device.put(bounds - span_rows.start), gradients))
                else:
                    left.setdefault(span, []).append(range(bounds[0], bounds[-1]))
            rows.state["gradients"].save(span, spec.trees)
        scores = scores_on_host(rows, spec.trees, left)
        if rows.losses[model].fixed_scores is not None:
            scores = ((part, np.zeros_like(values)) for part, values in scores)
        elif self._biases:
            scores = ((part, values + self._biases[model].of_rows(part)) for part, values in scores)
        return whole_queries(spec.targets, self._queries, spec.rows, scores, rows.share.with_other_rows)
