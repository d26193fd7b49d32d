"""A run's rounds so far, its models and its checkpoints. The trainer behind them can be rebuilt at any time."""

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
from oocgbm.model.outputs import OutputTransform
from oocgbm.params import PARAMETERS, Params, Role
from oocgbm.planning.estimate import log_expectations
from oocgbm.runs.checkpoint import NOTHING_SAVED, Checkpoints, Record, Results
from oocgbm.runs.model_state import ModelState, empty_model
from oocgbm.runs.user_functions import UserFunction, UserFunctions, call_metrics, call_objective
from oocgbm.runtime import progress, stopping
from oocgbm.runtime.faults import DamagedCache
from oocgbm.runtime.resources import thread_count
from oocgbm.runtime.stopwatch import Stopwatch
from oocgbm.trees.settings import TreeSettings

_FIXED = (
    *(name for name, parameter in PARAMETERS.items() if parameter.role in (Role.OBJECTIVE, Role.BINNING)),
    *("boosting", "monotone_constraints", "interaction_constraints", "feature_pre_filter"),
    *("working_set_features", "working_set_rows", "metric", "eval_at", "multi_error_top_k", "auc_mu_weights"),
)
# At the default interval, checkpoints come no sooner than this many times their own cost apart.
_LEAST_INTERVAL_IN_COSTS = 50


def check_reset(original: Params, reset: Params) -> None:
    for name in () if reset is original else _FIXED:
        if getattr(reset, name) != getattr(original, name):
            raise ParameterError(f"{name} cannot be reset during training")


class Evaluation(NamedTuple):
    """What is measured after each round, and what the caller and its functions are shown."""

    names: Sequence[str]
    probes: Sequence[Probe]
    results_of: Callable[[list[Scores]], Results]
    functions: UserFunctions


class Session:
    """Holds a run's models and the record of its rounds, runs one round at a time, and checkpoints those."""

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
        saved = checkpoints.load() if checkpoints else NOTHING_SAVED
        self.records, self.position = list(saved.records), saved.position
        self.verified = saved.position
        """Up to here, the cached bins and the row state are known to have been sound."""
        self._resumed_from = saved.position.rounds
        if checkpoints and saved.records:
            progress.log.info("Resuming from round %d of the checkpoint in %s", len(saved.records), checkpoints.folder)
        with trainer.activate():
            self.sizes = trainer.plan(saved.sizes)
        self.models = [
            ModelState(empty_model(params, spec, index, self.sizes), params, origins)
            for index in range(len(spec.models))
        ]
        self._secured_at, self._last_cost = time.monotonic(), 0.0
        self.is_check_due = False
        """Whether the next round is secured whatever the interval."""
        self.rewind()

    @property
    def rounds(self) -> int:
        """Of the models, with those of `input_model`."""
        return max(state.model.rounds for state in self.models)

    @property
    def has_stale_data(self) -> bool:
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
        """Give every model these parameters for the rounds that follow."""
        for state in self.models:
            state.set_params(params)

    def rewind(self) -> None:
        """Take the models back to before the first round. `repeat` brings them forward again."""
        self._strategies = self.spec.new_strategies()
        self.set_params(self.params)
        for state in self.models:
            state.model.trees[:] = self.spec.input_trees

    def refuse_stale_data(self) -> None:
        if self.has_stale_data:
            raise InputError(
                "a Dataset's labels, weights, groups or initial scores were set during training, which cannot follow "
                "them; Booster.update can"
            )

    def repeat(self, index: int) -> Results:
        self._extend_models(take_round(self._strategies, self.records[index].trees))
        return self.records[index].results

    def start(self) -> None:
        if not self.trainer.is_started:
            if self.params.verbosity > 0:
                rounds = self.params.num_iterations - len(self.records)
                log_expectations(self.trainer.expect(rounds), rounds)
            with self.clock.timing("loading"):
                self.trainer.start([record.trees for record in self.records], self.position.mode_state)
            self._secured_at = time.monotonic()
            self._reserve_time(self.trainer.seconds_to_verify())

    def boost(self, objective: UserFunction | None = None) -> Results:
        """Runs one round, with the parameters as callbacks have left them. `objective` is a custom one's function."""
        params = self.round_params
        check_reset(self.params, params)
        gradients = self._users_gradients(objective or self._evaluation.functions.objective)
        with self.clock.timing("growing"):
            settings = TreeSettings.from_params(params, self.spec.data.store.rows)
            trees, mode_state = self.trainer.boost([settings] * len(self.models), gradients)
        effects, evaluation = take_round(self._strategies, trees), self._evaluation
        results: Results = []
        if any(own.kept for own in effects):
            results = evaluation.results_of(self.evaluate(evaluation.probes, evaluation.functions.metrics))
        self.records.append(Record(trees, results))
        self.position = dataclasses.replace(
            self.position, rounds=len(self.records), mode_state=mode_state, is_ended_by_callback=False
        )
        self._extend_models(effects)
        return results

    def evaluate(self, probes: Sequence[Probe], functions: Sequence[UserFunction]) -> list[Scores]:
        with self.clock.timing("evaluating"):
            scores = self.trainer.evaluate(probes)
            for probe, own in zip(probes, scores, strict=True) if functions else ():
                transform = OutputTransform.parse(self.spec.models[probe.model].objective.text)
                predictions = transform.apply(self.trainer.scores(probe))
                with self.calling_user("Running feval"):
                    own += call_metrics(functions, predictions, self._evaluation.functions.dataset_of(probe))
        return scores

    @contextlib.contextmanager
    def calling_user(self, description: str) -> Iterator[None]:
        """Their code may predict, and must not be stopped halfway: a resumed run would not call it again.

        If it saves a model, the rounds so far are checked first.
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

        for state in self.models:
            state.check_rounds = check
        try:
            with progress.task(description), self.scope.shielded(), self.trainer.reselecting():
                yield
        finally:
            for state in self.models:
                state.check_rounds = None
            if damage:  # Their code may have caught the error, or turned it into another.
                raise damage.pop()

    def note_callbacks(self, has_ended: bool) -> None:
        """Records what the callbacks of the latest round have done."""
        params, changed = self.models[0].params, {}
        if params is not self.params:
            changed = dict(sorted(params.for_model().items() - self.params.for_model().items()))
        self.position = dataclasses.replace(self.position, reset_parameters=changed, is_ended_by_callback=has_ended)

    def secure_if_due(self) -> None:
        interval = self.params.checkpoint_interval
        if "checkpoint_interval" not in self.params.given:
            interval = max(interval, _LEAST_INTERVAL_IN_COSTS * self._last_cost)
        if time.monotonic() - self._secured_at >= interval or (self.is_check_due and self.has_unverified_rounds):
            self.secure()

    def secure(self) -> None:
        """Checks the bins and the row state that the new rounds were grown on, and then checkpoints those."""
        started = time.monotonic()
        with self.scope.shielded(), self.clock.timing("checkpoints"):
            if self.has_unverified_rounds:
                self.trainer.verify()
                self.verified, self.is_check_due = self.position, False
            self.save_verified()
        self._secured_at = time.monotonic()
        self._last_cost = self._secured_at - started
        self._reserve_time(self._last_cost)

    def save_verified(self) -> None:
        if self.checkpoints:
            with progress.task("Writing a checkpoint"):
                self.checkpoints.save(self.records, self.verified, self.sizes)

    def drop_unverified(self) -> None:
        self.position = self.verified
        del self.records[self.position.rounds :]

    def report(self) -> dict[str, Any]:
        seconds = self.clock.read()
        return {
            "rounds": self.rounds,
            "resumed_from": self._resumed_from,
            "store_bytes": self.spec.data.store.nbytes,
            **self.trainer.report(),
            "checkpoint_seconds": seconds.get("checkpoints", 0.0),
            "seconds": seconds,
        }

    def _users_gradients(self, objective: UserFunction | None) -> list[np.ndarray]:
        if self.params.objective != "custom":
            return []
        gradients = []
        with self.clock.timing("gradients"):
            for probe in (Probe(0, model) for model in range(len(self.models))):
                scores, data = self.trainer.scores(probe), self._evaluation.functions.dataset_of(probe)
                with self.calling_user("Running the objective"):
                    gradients.append(call_objective(objective, scores, data, thread_count(self.params)))
        return gradients

    def _reserve_time(self, seconds: float) -> None:
        self.scope.closing_seconds = max(self.scope.closing_seconds, 2 * seconds)

    def _extend_models(self, effects: Sequence[RoundEffect]) -> None:
        for state, own in zip(self.models, effects, strict=True):
            state.model.trees.extend(own.kept)
