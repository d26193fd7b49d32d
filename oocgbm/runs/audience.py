"""A trial's callbacks, which see its rounds and may end it. Resumed rounds are not grown again, only shown to them."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from oocgbm.callback import (
    Callback,
    CallbackEnv,
    adopt,
    early_stopping,
    is_early_stopping,
    is_repeated,
    stop_exceptions,
    watched_metrics,
)
from oocgbm.datasets.classes import check_early_stopping
from oocgbm.errors import InputError
from oocgbm.runs.checkpoint import Results
from oocgbm.runs.session import Session
from oocgbm.runs.trial import Trial
from oocgbm.runtime import progress


class Outcome(NamedTuple):
    """A finished trial. `history` has each round's metrics, and `results` those of the best round, or else the last."""

    best_iteration: int
    """The round that early stopping chose, counted from 1, or else 0."""
    results: Results
    history: list[Results]
    report: dict[str, Any]


def checked_callbacks(trial: Trial, given: Sequence[Callback]) -> list[Callback]:
    """Return the `given` callbacks, and any that the trial's parameters ask for, in the order in which they run."""
    params, callbacks = trial.params, [adopt(callback) for callback in given]
    if params.early_stopping_round > 0:
        options = (params.first_metric_only, params.verbosity > 0, params.early_stopping_min_delta)
        callbacks.append(early_stopping(params.early_stopping_round, *options))
    if trial.spec.drops_trees and any(map(is_early_stopping, callbacks)):
        progress.log.warning("early stopping is off under boosting=dart, whose later rounds change earlier trees")
        callbacks = [callback for callback in callbacks if not is_early_stopping(callback)]
    for callback in callbacks:
        for rows in trial.spec.data.sets[1:]:
            check_early_stopping(watched_metrics(callback, params.metric), rows.targets, rows.rows)
    return sorted(callbacks, key=lambda callback: getattr(callback, "order", 0))


class Audience:
    """Calls one trial's callbacks before and after its rounds, and keeps the history of its metrics."""

    def __init__(
        self, session: Session, trial: Trial, model: Any, callbacks: Sequence[Callback], shown: Mapping[str, Any]
    ) -> None:
        """`callbacks` come from `checked_callbacks`. They see `model`, a Booster or CVBooster, and `shown`."""
        self._session, self.trial, self._model = session, trial, model
        self._shown, self._shown_by_model = shown, [dict(state.shown_params) for state in trial.models]
        self._before = [callback for callback in callbacks if getattr(callback, "before_iteration", False)]
        self._after = [callback for callback in callbacks if not getattr(callback, "before_iteration", False)]
        self._first = trial.spec.input_rounds
        self.round_seconds: list[float] = []

    def replay(self) -> None:
        """Start again from the first round, and show the callbacks the rounds that the session has recorded."""
        session, trial, standing = self._session, self.trial, self._session.standing(self.trial)
        trial.rewind()
        self._settings = dict(self._shown)
        for state, shown in zip(trial.models, self._shown_by_model, strict=True):
            state.shown_params = dict(shown)
        self._history: list[Results] = []
        self._best: tuple[int, Results] = (0, [])
        done = sum(trial.has_trees_in(record.trees) for record in session.records)
        has_left = done < len(session.records)
        before, after = (list(filter(is_repeated, callbacks)) for callbacks in (self._before, self._after))
        # If a callback ended the trial, all of them see its last round again, so that it can end the trial again.
        last = [] if standing.failure else self._after if standing.is_ended_by_callback and not has_left else after
        with self._ending():
            for index in range(min(done, trial.params.num_iterations)):
                self._call(before, index)
                self._show_round(index, session.replay_round(trial, index), last if index == done - 1 else after)
            if standing.reset_parameters:
                self._model.reset_parameter(standing.reset_parameters)
                self._settings |= {name: getattr(trial.round_params, name) for name in standing.reset_parameters}
        if has_left and standing.best:
            self._best, trial.has_ended = (standing.best[0], list(map(tuple, standing.best[1]))), True
        trial.has_ended |= bool(standing.failure) or not trial.can_go_on or done >= trial.params.num_iterations
        if has_left and not trial.has_ended:
            raise InputError(
                f"the model {trial.name} ended after {done} rounds, and the checkpoint's other models went on without "
                "it, so it cannot have more: undo the change, or give another checkpoint_dir"
            )

    def begin_round(self, index: int) -> None:
        with self._ending():
            self._call(self._before, index)

    def end_round(self, index: int, results: Results, seconds: float) -> None:
        trial = self.trial
        if trial.rounds > self._first + index:
            self.round_seconds.append(seconds)
        with self._ending():
            self._show_round(index, results, self._after)
            self._session.note(trial, reset_parameters=trial.changed_parameters())
        trial.has_ended |= not trial.can_go_on or index + 1 == trial.params.num_iterations

    def outcome(self, stopped: str | None, healed: list[str]) -> Outcome:
        """`stopped` says what stopped the run, if anything did, and `healed` which faults it recovered from."""
        (best_iteration, results), trial = self._best, self.trial
        metrics: dict[str, dict[str, list[float]]] = {}
        for name, metric, value, *_ in (result for results in self._history for result in results):
            metrics.setdefault(name, {}).setdefault(metric, []).append(value)
        report = self._session.report(trial) | {
            "best_iteration": best_iteration,
            "stopped_by": None if trial.has_ended else stopped,
            "healed": healed,
            "round_seconds": self.round_seconds,
            "metrics": metrics,
        }
        report |= {"failure": self._session.standing(trial).failure} if trial.name else {}
        return Outcome(best_iteration, results or (self._history or [[]])[-1], self._history, report)

    @contextlib.contextmanager
    def _ending(self) -> Iterator[None]:
        """Wrap calls of the callbacks, one of which may end the trial."""
        session, trial = self._session, self.trial
        with session.sparing_others(trial):
            try:
                yield
            except stop_exceptions() as stop:
                self._best, trial.has_ended = (stop.best_iteration + 1, stop.best_score), True
                session.note(trial, reset_parameters=trial.changed_parameters(), is_ended_by_callback=True)
                if len(session.trials) > 1 and not is_repeated(self._latest):
                    scores = [
                        [*map(str, own[:2]), float(own[2]), bool(own[3]), *map(float, own[4:])]
                        for own in stop.best_score or ()
                    ]
                    session.note(trial, best=(int(stop.best_iteration) + 1, scores))

    def _show_round(self, index: int, results: Results, callbacks: Sequence[Callback]) -> None:
        if self.trial.rounds > self._first + index:
            self._history.append(results)
            self._call(callbacks, index, results)
        if not self.trial.can_go_on:
            progress.log.warning("stopped in round %d, because no split meets the requirements", index + 1)
            # Early stopping reports the best round only at the last round, so repeat the latest one as the last.
            if done := len(self._history):
                self._call(list(filter(is_early_stopping, callbacks)), done - 1, self._history[-1], done)

    def _call(
        self, callbacks: Sequence[Callback], index: int, results: Results | None = None, rounds: int | None = None
    ) -> None:
        if not callbacks:
            return
        first, end = self._first, self._first + (rounds or self.trial.params.num_iterations)
        self._model.report = self._session.report(self.trial)
        with self._session.calling_user(self.trial, "Running callbacks"), self._session.clock.timing("callbacks"):
            for callback in callbacks:
                self._latest = callback
                callback(CallbackEnv(self._model, self._settings, first + index, first, end, results))
