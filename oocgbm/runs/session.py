"""The session: a run's trials, finished rounds and checkpoints, from which its trainer can be rebuilt at any time."""

import contextlib
import dataclasses
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from oocgbm.boosting.model_spec import RunSpec
from oocgbm.boosting.training_protocol import Probe, Scores, Training
from oocgbm.dask_cluster.connection import ClusterError
from oocgbm.errors import InputError
from oocgbm.model.outputs import output_transform
from oocgbm.runs.checkpoint import Checkpoints, Record, Results, Saved, Standing
from oocgbm.runs.expectations import log_expectations
from oocgbm.runs.trial import Trial
from oocgbm.runs.user_functions import UserFunction, call_metrics, call_objective
from oocgbm.runtime import progress, stopping
from oocgbm.runtime.faults import DamagedCache
from oocgbm.runtime.resources import thread_count
from oocgbm.runtime.stopwatch import Stopwatch
from oocgbm.streaming.traffic import PURPOSES
from oocgbm.trees.settings import TreeSettings
from oocgbm_kernels import DeviceError

# Unless the user gave `checkpoint_interval`, the interval is at least this many times a checkpoint's duration.
_LEAST_INTERVAL_IN_COSTS = 50
_OVERFLOW = "a gradient is beyond the range of float32 (3e38): scale the labels or weights down, or lower learning_rate"


class Session:
    """Holds the trials that train side by side and the record of their rounds, runs rounds, and writes checkpoints."""

    def __init__(
        self,
        trials: Sequence[Trial],
        spec: RunSpec,
        trainer: Training,
        checkpoints: Checkpoints | None,
        scope: stopping.Scope,
        clock: Stopwatch,
        count_edits: Callable[[], int],
    ) -> None:
        """`spec` has the models of all the `trials`, in their order."""
        self.clock, self._count_edits, self._edits = clock, count_edits, count_edits()
        self.trials, self.spec, self.trainer, self.scope, self.checkpoints = trials, spec, trainer, scope, checkpoints
        self.params = trials[0].params
        """The parameters of the first trial, for those that all share, such as `checkpoint_interval`."""
        self._numbers = {trial: number for number, trial in enumerate(trials)}
        saved = checkpoints.load() if checkpoints else Saved()
        self.records, self.position = list(saved.records), saved.position
        self.verified = saved.position
        """The run's `Position` (rounds done, and state) when the self-check last passed. A fault rolls back to it."""
        self._resumed_from = saved.position.rounds
        if checkpoints and saved.records:
            progress.log.info("Resuming from round %d of the checkpoint in %s", len(saved.records), checkpoints.folder)
        with trainer.activate():
            self.sizes = trainer.plan(saved.sizes)
        firsts = itertools.accumulate((len(trial.spec.models) for trial in trials), initial=0)
        for trial, first in zip(trials, firsts, strict=False):
            trial.join(first, sum(len(model.trees) for model in spec.models[:first]), self.sizes)
        self._verified_at, self._last_cost = time.monotonic(), 0.0
        self.is_check_due = False
        """Whether to verify and save after the next round, even if `checkpoint_interval` has not passed."""

    @property
    def has_stale_data(self) -> bool:
        """Whether a Dataset's labels, weights, queries or initial scores were set after the session began."""
        return self._count_edits() != self._edits

    @property
    def has_unverified_rounds(self) -> bool:
        return self.position.rounds > self.verified.rounds

    def standing(self, trial: Trial) -> Standing:
        return self.position.standings.get(self._numbers[trial], Standing())

    def note(self, trial: Trial, **changes: Any) -> None:
        """Record these `changes` of the trial's `Standing` in `position`."""
        if (standing := dataclasses.replace(self.standing(trial), **changes)) != self.standing(trial):
            standings = {**self.position.standings, self._numbers[trial]: standing}
            self.position = dataclasses.replace(self.position, standings=standings)

    def replay_round(self, trial: Trial, index: int) -> Results:
        """Add the trees of `records[index]`, a round grown earlier, to a trial, and return its metrics then."""
        trial.extend(trial.take(self.records[index].trees))
        return self.records[index].results[self._numbers[trial]]

    def start(self) -> None:
        """Start the trainer, unless it is running, and bring its scores up to date with the recorded rounds."""
        if not self.trainer.is_started:
            if self.params.verbosity > 0 and not self.spec.refitted_trees:
                rounds = self.spec.rounds - len(self.records)
                log_expectations(self.trainer.expect(rounds), rounds, self.params)
            with self.clock.timing("loading"):
                self.trainer.start([record.trees for record in self.records], self.position.mode_state)
            self._verified_at = time.monotonic()
            self._reserve_time(self.trainer.seconds_to_verify())

    def boost(self, objective: UserFunction | None = None) -> dict[Trial, Results]:
        """Train and record a round of the trials that have not ended. Return the metrics of those that do not fail.

        `objective` is a custom one for this round alone.
        """
        settings: dict[Trial, Sequence[TreeSettings | None]] = {}
        gradients: list[np.ndarray] = []
        for trial in self._going():
            with self.sparing_others(trial):
                own = trial.round_settings()
                gradients += self._users_gradients(trial, objective or trial.evaluation.objective)
                settings[trial] = own
        if not settings:
            return {}
        by_model = [own for trial in self.trials for own in settings.get(trial, [None] * len(trial.models))]
        with self.clock.timing("growing"):
            trees, mode_state = self.trainer.boost(by_model, gradients)
        for trial in (trial for trial in settings if not trial.has_trees_in(trees)):
            with self.sparing_others(trial):
                raise InputError(_OVERFLOW)
        effects = {trial: trial.take(trees) for trial in self._going()}
        results = self._metrics([trial for trial, own in effects.items() if any(effect.kept for effect in own)])
        self.records.append(Record(trees, [results.get(trial, []) for trial in self.trials]))
        self.position = dataclasses.replace(self.position, rounds=len(self.records), mode_state=mode_state)
        for trial, own_effects in effects.items():
            trial.extend(own_effects)
            self.note(trial, is_ended_by_callback=False, best=None)
        return {trial: results.get(trial, []) for trial in self._going()}

    def evaluate(self, trial: Trial, probes: Sequence[Probe], functions: Sequence[UserFunction]) -> list[Scores]:
        """Return the built-in metrics, and then those of the user's `functions`, for each of a trial's `probes`."""
        with self.clock.timing("evaluating"):
            scores = self.trainer.evaluate(list(map(trial.in_session, probes)))
            return self._with_users_metrics(trial, probes, scores, functions)

    @contextlib.contextmanager
    def sparing_others(self, trial: Trial) -> Iterator[None]:
        """Wrap work for one trial. In a run of many models, an error that is not the machine's ends only that trial."""
        try:
            with progress.about(trial.name):
                yield
        except Exception as error:
            if not trial.name or isinstance(error, DeviceError | ClusterError):
                raise
            trial.fail(error)
            self.note(trial, failure=trial.failure)

    @contextlib.contextmanager
    def calling_user(self, trial: Trial, description: str) -> Iterator[None]:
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

        outer = trial.models[0].check_rounds  # A callback may evaluate, which calls the user's metrics.
        for state in trial.models:
            state.check_rounds = check
        try:
            with progress.task(description), self.scope.shielded(), self.trainer.reselecting():
                yield
        finally:
            for state in trial.models:
                state.check_rounds = outer
            if damage:  # The user's code may have caught the error, or turned it into another.
                raise damage.pop()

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

    def report(self, trial: Trial) -> dict[str, Any]:
        seconds, traffic, store_bytes = self.clock.read(), self.trainer.report(), self.spec.data.store.nbytes
        spent = {purpose: traffic.pop(f"bytes_for_{purpose}") for purpose in PURPOSES}
        spent["other"] = traffic["bytes_from_disk"] - sum(spent.values())
        return {
            "rounds": trial.rounds,
            "resumed_from": self._resumed_from,
            "store_bytes": store_bytes,
            **traffic,
            "reads": {purpose: size / max(store_bytes, 1) for purpose, size in spent.items()},
            "checkpoint_seconds": seconds.get("checkpoints", 0.0),
            "seconds": seconds,
        } | ({"name": trial.name} if trial.name else {})

    def _going(self) -> list[Trial]:
        return [trial for trial in self.trials if not trial.has_ended]

    def _metrics(self, trials: Sequence[Trial]) -> dict[Trial, Results]:
        """Evaluate `trials` after a round. One call of the trainer, which may be a cluster, serves them all."""
        results, probes = {}, [trial.in_session(probe) for trial in trials for probe in trial.evaluation.probes]
        with self.clock.timing("evaluating"):
            built_in = iter(self.trainer.evaluate(probes) if trials else ())
            for trial in trials:
                own = trial.evaluation
                scores = list(itertools.islice(built_in, len(own.probes)))
                with self.sparing_others(trial):
                    scores = self._with_users_metrics(trial, own.probes, scores, own.metrics)
                    results[trial] = own.results_of(own.names, scores)
        return results

    def _with_users_metrics(
        self, trial: Trial, probes: Sequence[Probe], scores: list[Scores], functions: Sequence[UserFunction]
    ) -> list[Scores]:
        for probe, probe_scores in zip(probes, scores, strict=True) if functions else ():
            transform = output_transform(trial.spec.models[probe.model].objective.text)
            predictions = transform(self.trainer.scores(trial.in_session(probe)))
            with self.calling_user(trial, "Running feval"):
                probe_scores += call_metrics(functions, predictions, trial.evaluation.dataset_of(probe))
        return scores

    def _users_gradients(self, trial: Trial, objective: UserFunction | None) -> list[np.ndarray]:
        if trial.params.objective != "custom":
            return []
        gradients = []
        with self.clock.timing("gradients"):
            for probe in (Probe(0, model) for model in range(len(trial.models))):
                scores = self.trainer.scores(trial.in_session(probe)._replace(is_for_gradients=True))
                data = trial.evaluation.dataset_of(probe)
                with self.calling_user(trial, "Running the objective"):
                    gradients.append(call_objective(objective, scores, data, thread_count(self.params)))
        return gradients

    def _reserve_time(self, seconds: float) -> None:
        """Make `time_limit` stop the run early enough for a last checkpoint, which takes about `seconds`."""
        self.scope.closing_seconds = max(self.scope.closing_seconds, 2 * seconds)
