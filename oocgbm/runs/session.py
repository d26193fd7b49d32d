"""The session: a run's models, finished rounds and checkpoints, from which its trainer can be rebuilt at any time."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from oocgbm.boosting.model_spec import RunSpec
from oocgbm.boosting.strategies import RoundEffect, take_round
from oocgbm.boosting.training_protocol import Probe, Scores, Training
from oocgbm.errors import InputError, ParameterError
from oocgbm.files.origins import Origins
from oocgbm.model import Model
from oocgbm.model.outputs import output_transform
from oocgbm.params import PARAMETERS, Params, Role
from oocgbm.params.table import DART_PARAMETERS
from oocgbm.runs.checkpoint import Checkpoints, Record, Results, Saved
from oocgbm.runs.expectations import log_expectations
from oocgbm.runs.model_state import ModelState
from oocgbm.runs.setup import empty_models
from oocgbm.runs.user_functions import UserFunction, call_metrics, call_objective
from oocgbm.runtime import progress, stopping
from oocgbm.runtime.faults import DamagedCache
from oocgbm.runtime.resources import thread_count
from oocgbm.runtime.stopwatch import Stopwatch
from oocgbm.streaming.traffic import PURPOSES
from oocgbm.trees.settings import TreeSettings

_FIXED = (
    *(*DART_PARAMETERS, "feature_contri", "forcedsplits_filename"),
    *(name for name, parameter in PARAMETERS.items() if parameter.role in (Role.OBJECTIVE, Role.BINNING)),
    *("boosting", "monotone_constraints", "interaction_constraints", "feature_pre_filter", "bagging_by_query"),
    "use_quantized_grad",
    "working_set_keep",
    *("working_set_features", "working_set_rows", "metric", "eval_at", "multi_error_top_k", "auc_mu_weights"),
)
# Unless the user gave `checkpoint_interval`, the interval is at least this many times a checkpoint's duration.
_LEAST_INTERVAL_IN_COSTS = 50


def check_reset(original: Params, reset: Params) -> None:
    """Raise if `reset` changes a parameter that must keep its `original` value throughout training."""
    for name in () if reset is original else _FIXED:
        if getattr(reset, name) != getattr(original, name):
            raise ParameterError(f"{name} cannot be reset during training")


def name_scores(names: Sequence[str], scores: Sequence[Scores]) -> Results:
    """Flatten the metric results of several data sets into (data set's name, metric, value, higher is better)."""
    return [(name, *score) for name, set_scores in zip(names, scores, strict=True) for score in set_scores]


class Evaluation(NamedTuple):
    """The rows that a session evaluates after each round (`probes`), and the user's own objective and metrics."""

    dataset_of: Callable[[Probe], Any]
    """A function that returns the Dataset of a probe's rows, to pass to the user's objective or metric."""
    objective: UserFunction | None = None
    metrics: Sequence[UserFunction] = ()
    names: Sequence[str] = ()
    probes: Sequence[Probe] = ()
    results_of: Callable[[Sequence[str], Sequence[Scores]], Results] = name_scores
    """A function that combines the data sets' `names` and each probe's metric results into a round's results."""

    @classmethod
    def of_datasets(cls, datasets: Sequence[Any]) -> "Evaluation":
        """Return an evaluation of nothing, for one model whose `datasets` are its training and validation sets."""
        return cls(lambda probe: datasets[probe.validation])


class Session:
    """Holds a run's models and the record of its rounds, runs one round at a time, and writes checkpoints."""

    def __init__(
        self,
        params: Params,
        spec: RunSpec,
        trainer: Training,
        evaluation: Evaluation,
        checkpoints: Checkpoints | None,
        origins: Origins,
        scope: stopping.Scope,
        clock: Stopwatch,
        count_edits: Callable[[], int],
    ) -> None:
        self.clock, self._count_edits, self._edits = clock, count_edits, count_edits()
        self.params, self.spec, self.trainer, self.scope = params, spec, trainer, scope
        self._evaluation, self.checkpoints, self.origins = evaluation, checkpoints, origins
        saved = checkpoints.load() if checkpoints else Saved()
        self.records, self.position = list(saved.records), saved.position
        self.verified = saved.position
        """The run's `Position` (rounds done, and state) when the self-check last passed. A fault rolls back to it."""
        self._resumed_from = saved.position.rounds
        if checkpoints and saved.records:
            progress.log.info("Resuming from round %d of the checkpoint in %s", len(saved.records), checkpoints.folder)
        with trainer.activate():
            self.sizes = trainer.plan(saved.sizes)
        self.models = [ModelState(model, params, origins) for model in self._empty_models()]
        self._verified_at, self._last_cost = time.monotonic(), 0.0
        self.is_check_due = False
        """Whether to verify and save after the next round, even if `checkpoint_interval` has not passed."""
        self.rewind()

    @property
    def rounds(self) -> int:
        """The number of rounds so far, including `input_model`'s. Under `cv`, that of the fold with the most."""
        return max(state.model.rounds for state in self.models)

    @property
    def has_stale_data(self) -> bool:
        """Whether a Dataset's labels, weights, queries or initial scores were set after the session began."""
        return self._count_edits() != self._edits

    @property
    def has_unverified_rounds(self) -> bool:
        return self.position.rounds > self.verified.rounds

    @property
    def can_go_on(self) -> bool:
        return not all(strategy.is_finished for strategy in self._strategies)

    @property
    def round_params(self) -> Params:
        """The parameters of the next round, as callbacks have left them."""
        params = self.models[0].params
        if any(state.params is not params and state.params != params for state in self.models):
            raise ParameterError("the folds share their parameters: call reset_parameter on the whole CVBooster")
        return params

    def set_params(self, params: Params) -> None:
        for state in self.models:
            state.params = params

    def rewind(self) -> None:
        """Reset the models to `input_model`'s trees, if any, and the first parameters. The recorded rounds stay."""
        self._strategies = self.spec.new_strategies()
        self.set_params(self.params)
        for state in self.models:
            state.model.trees[:] = self.spec.input_trees
            state.reset_names.clear()

    def replay_round(self, index: int) -> Results:
        """Add the trees of `records[index]`, a round grown earlier, to the models, and return that round's metrics."""
        self._extend_models(take_round(self._strategies, self.records[index].trees))
        return self.records[index].results

    def start(self) -> None:
        """Start the trainer, unless it is running, and bring its scores up to date with the recorded rounds."""
        if not self.trainer.is_started:
            if self.params.verbosity > 0 and not self.spec.refitted_trees:
                rounds = self.params.num_iterations - len(self.records)
                log_expectations(self.trainer.expect(rounds), rounds, self.params)
            with self.clock.timing("loading"):
                self.trainer.start([record.trees for record in self.records], self.position.mode_state)
            self._verified_at = time.monotonic()
            self._reserve_time(self.trainer.seconds_to_verify())

    def boost(self, objective: UserFunction | None = None) -> Results:
        """Train and record one round, and return its metrics. `objective` is a custom one for this round alone."""
        params = self.round_params
        check_reset(self.params, params)
        settings = [model.settings for model in self.spec.models]
        if params is not self.params:
            settings = [TreeSettings.from_params(params, self.spec.data.store.rows)] * len(settings)
        gradients = self._users_gradients(objective or self._evaluation.objective)
        with self.clock.timing("growing"):
            trees, mode_state, overflowed = self.trainer.boost(settings, gradients)
        if overflowed:
            raise InputError(
                "a gradient is beyond the range of float32 (3e38): scale the labels or weights down, "
                "or lower learning_rate"
            )
        effects, evaluation = take_round(self._strategies, trees), self._evaluation
        results: Results = []
        if any(effect.kept for effect in effects):
            results = evaluation.results_of(evaluation.names, self.evaluate(evaluation.probes, evaluation.metrics))
        self.records.append(Record(trees, results))
        self.position = dataclasses.replace(
            self.position, rounds=len(self.records), mode_state=mode_state, is_ended_by_callback=False
        )
        self._extend_models(effects)
        return results

    def evaluate(self, probes: Sequence[Probe], functions: Sequence[UserFunction]) -> list[Scores]:
        """Return the built-in metrics, and then those of the user's `functions`, for each probe's rows."""
        with self.clock.timing("evaluating"):
            scores = self.trainer.evaluate(probes)
            for probe, probe_scores in zip(probes, scores, strict=True) if functions else ():
                transform = output_transform(self.spec.models[probe.model].objective.text)
                predictions = transform(self.trainer.scores(probe))
                with self.calling_user("Running feval"):
                    probe_scores += call_metrics(functions, predictions, self._evaluation.dataset_of(probe))
        return scores

    def dataset_of(self, probe: Probe) -> Any:
        """Return a Dataset of the probe's rows, with the labels that the run uses."""
        return self._evaluation.dataset_of(probe)

    @contextlib.contextmanager
    def calling_user(self, description: str) -> Iterator[None]:
        """Wrap a call of the user's code, and put off any stop until after it, since a resume would not repeat it.

        `description` is shown as progress. The code may use the GPU or predict; saving a model runs the self-check.
        """
        thread, damage = threading.get_ident(), list[DamagedCache]()

        def check() -> None:
            if threading.get_ident() == thread and not damage and self.has_unverified_rounds:
                try:
                    with self.trainer.activate():
                        self.trainer.verify()
                except DamagedCache as error:
                    damage.append(type(error)(*error.args))
            if damage:
                raise damage[0]

        outer = self.models[0].check_rounds  # A callback may evaluate, which calls the user's metrics.
        for state in self.models:
            state.check_rounds = check
        try:
            with progress.task(description), self.scope.shielded(), self.trainer.reselecting():
                yield
        finally:
            for state in self.models:
                state.check_rounds = outer
            if damage:  # The user's code may have caught the error, or turned it into another.
                raise damage.pop()

    def note_callbacks(self, has_ended: bool) -> None:
        """Record in `position` which parameters the callbacks have reset, and whether one has ended the run."""
        changed = self._changed_parameters()
        self.position = dataclasses.replace(self.position, reset_parameters=changed, is_ended_by_callback=has_ended)

    def verify_and_save_if_due(self) -> None:
        interval = self.params.checkpoint_interval
        if "checkpoint_interval" not in self.params.given:
            interval = max(interval, _LEAST_INTERVAL_IN_COSTS * self._last_cost)
        if time.monotonic() - self._verified_at >= interval or (self.is_check_due and self.has_unverified_rounds):
            self.verify_and_save()

    def verify_and_save(self) -> None:
        """Run the self-check on the bins and row state that the new rounds used, and then checkpoint those rounds."""
        started = time.monotonic()
        with self.scope.shielded(), self.clock.timing("checkpoints"):
            if self.has_unverified_rounds:
                self.trainer.verify()
                self.verified, self.is_check_due = self.position, False
            self.save_verified()
        self._verified_at = time.monotonic()
        self._last_cost = self._verified_at - started
        self._reserve_time(self._last_cost)

    def save_verified(self) -> None:
        if self.checkpoints:
            with progress.task("Writing a checkpoint"):
                self.checkpoints.save(self.records, self.verified, self.sizes)

    def drop_unverified(self) -> None:
        self.position = self.verified
        del self.records[self.position.rounds :]

    def report(self) -> dict[str, Any]:
        seconds, traffic, store_bytes = self.clock.read(), self.trainer.report(), self.spec.data.store.nbytes
        spent = {purpose: traffic.pop(f"bytes_for_{purpose}") for purpose in PURPOSES}
        spent["other"] = traffic["bytes_from_disk"] - sum(spent.values())
        return {
            "rounds": self.rounds,
            "resumed_from": self._resumed_from,
            "store_bytes": store_bytes,
            **traffic,
            "reads": {purpose: size / max(store_bytes, 1) for purpose, size in spent.items()},
            "checkpoint_seconds": seconds.get("checkpoints", 0.0),
            "seconds": seconds,
        }

    def _empty_models(self) -> list[Model]:
        return empty_models(self.params, self.spec, self.sizes)

    def _changed_parameters(self) -> dict[str, str]:
        if (params := self.models[0].params) is self.params:
            return {}
        return dict(sorted(params.for_model().items() - self.params.for_model().items()))

    def _users_gradients(self, objective: UserFunction | None) -> list[np.ndarray]:
        if self.params.objective != "custom":
            return []
        gradients = []
        with self.clock.timing("gradients"):
            for probe in (Probe(0, model) for model in range(len(self.models))):
                scores, data = self.trainer.scores(probe._replace(is_for_gradients=True)), self.dataset_of(probe)
                with self.calling_user("Running the objective"):
                    gradients.append(call_objective(objective, scores, data, thread_count(self.params)))
        return gradients

    def _reserve_time(self, seconds: float) -> None:
        """Make `time_limit` stop the run early enough for a last checkpoint, which takes about `seconds`."""
        self.scope.closing_seconds = max(self.scope.closing_seconds, 2 * seconds)

    def _extend_models(self, effects: Sequence[RoundEffect]) -> None:
        for state, effect in zip(self.models, effects, strict=True):
            trees = state.model.trees
            for age, _, after in effect.dropped:
                first = len(trees) - age * len(after)
                trees[first : first + len(after)] = after
            trees.extend(effect.kept)
