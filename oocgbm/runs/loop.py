"""The boosting loop, with its callbacks and its report."""

import time
from collections.abc import Mapping, Sequence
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
from oocgbm.files.locations import locate
from oocgbm.files.output import write_report
from oocgbm.runs.checkpoint import Results
from oocgbm.runs.recovery import Recovery
from oocgbm.runs.session import Session
from oocgbm.runtime import progress
from oocgbm.runtime.stopping import TIME_LIMIT, Stop
from oocgbm.streaming.traffic import PURPOSES
from oocgbm_storage import StoreError


class Outcome(NamedTuple):
    """A finished run. `history` has each round's metrics, and `results` those of the best round, or else the last."""

    best_iteration: int
    """The round that early stopping chose, counted from 1, or else 0."""
    results: Results
    history: list[Results]
    report: dict[str, Any]


def run_rounds(session: Session, model: Any, callbacks: Sequence[Callback], shown: Mapping[str, Any]) -> Outcome:
    """Train until the run ends, and write its report.

    The callbacks see `model`, a Booster or CVBooster, and the parameters `shown`.
    """
    if session.checkpoints or session.scope.wants_signals:
        session.scope.hold_signals()
    loop, recovery = _Loop(session, model, callbacks, shown), Recovery(session)
    best_iteration, results, stopped = recovery.run(loop.run)
    metrics: dict[str, dict[str, list[float]]] = {}
    for name, metric, value, *_ in (result for results in loop.history for result in results):
        metrics.setdefault(name, {}).setdefault(metric, []).append(value)
    report = session.report() | {
        "best_iteration": best_iteration,
        "stopped_by": stopped,
        "healed": recovery.healed,
        "round_seconds": loop.round_seconds,
        "metrics": metrics,
    }
    if session.spec.choice.has_working_set:
        _log_reads(session.report()["reads"])
    if session.params.report:
        try:
            path = locate(session.params.report, session.params)
            write_report(report, path, session.origins)
        except (OSError, InputError, StoreError) as error:
            progress.log.warning("the model is finished, but its report cannot be written: %s", error)
    return Outcome(best_iteration, results, loop.history, report)


def _log_reads(reads: Mapping[str, float]) -> None:
    parts = [f"{share:.2g} on {PURPOSES.get(purpose, 'the rest')}" for purpose, share in reads.items() if share]
    if parts:
        progress.log.info("Spent %.3g reads of the store: %s", sum(reads.values()), ", ".join(parts))


class _Loop:
    """Runs the rounds and calls the callbacks. Resumed rounds are not grown again, only shown to the callbacks."""

    def __init__(self, session: Session, model: Any, callbacks: Sequence[Callback], shown: Mapping[str, Any]) -> None:
        self._session, self._model, params = session, model, session.params
        self._shown, self._shown_by_model = shown, [dict(state.shown_params) for state in session.models]
        callbacks = [adopt(callback) for callback in callbacks]
        if params.early_stopping_round > 0:
            options = (params.first_metric_only, params.verbosity > 0, params.early_stopping_min_delta)
            callbacks.append(early_stopping(params.early_stopping_round, *options))
        if session.spec.drops_trees and any(map(is_early_stopping, callbacks)):
            progress.log.warning("early stopping is off under boosting=dart, whose later rounds change earlier trees")
            callbacks = [callback for callback in callbacks if not is_early_stopping(callback)]
        for callback in callbacks:
            for rows in session.spec.data.sets[1:]:
                check_early_stopping(watched_metrics(callback, params.metric), rows.targets, rows.rows)
        callbacks.sort(key=lambda callback: getattr(callback, "order", 0))
        self._before = [callback for callback in callbacks if getattr(callback, "before_iteration", False)]
        self._after = [callback for callback in callbacks if not getattr(callback, "before_iteration", False)]
        self._first = session.spec.input_rounds
        self.round_seconds: list[float] = []

    def run(self) -> tuple[int, Results, str | None]:
        """Run from the first round. Return the best round, the final results, and what stopped the run, or None."""
        session = self._session
        session.rewind()
        self._settings = dict(self._shown)
        for state, shown in zip(session.models, self._shown_by_model, strict=True):
            state.shown_params = dict(shown)
        self.history: list[Results] = []
        best_iteration, best_results, stopped = 0, None, None
        try:
            with session.scope.shielded():
                self._replay_rounds()
            self._boost_rounds()
        except stop_exceptions() as stop:
            best_iteration, best_results = stop.best_iteration + 1, stop.best_score
            session.note_callbacks(has_ended=True)
        except Stop as stop:
            if not session.rounds:
                raise
            stopped = stop.args[0]
        session.verify_and_save()
        session.trainer.stop()
        if stopped:
            self._announce_stop(stopped)
        return best_iteration, best_results or (self.history or [[]])[-1], stopped

    def _announce_stop(self, cause: str) -> None:
        outlook = ", and the same command resumes" if self._session.checkpoints else ""
        if cause == TIME_LIMIT and not self.round_seconds:
            outlook = ", before it had added one: it needs a longer limit to get any further"
        progress.log.warning("%s stopped the run after %d rounds%s", cause, self._session.rounds, outlook)

    def _replay_rounds(self) -> None:
        session, position = self._session, self._session.position
        before, after = (list(filter(is_repeated, callbacks)) for callbacks in (self._before, self._after))
        for index in range(min(position.rounds, session.params.num_iterations)):
            self._call(before, index)
            # If a callback ended the run, all of them see the last round again, so that it can end the run again.
            asks_all = position.is_ended_by_callback and index == position.rounds - 1
            self._end_round(index, session.replay_round(index), self._after if asks_all else after)
        if position.reset_parameters:
            self._model.reset_parameter(position.reset_parameters)
            self._settings |= {name: getattr(session.round_params, name) for name in position.reset_parameters}

    def _boost_rounds(self) -> None:
        session = self._session
        indices = range(session.position.rounds, session.params.num_iterations)
        if not (indices and session.can_go_on):
            return
        session.start()
        with progress.task("Training", len(indices), "rounds") as bar:
            for index in indices:
                self._call(self._before, index)
                if session.has_stale_data:
                    raise InputError(
                        "a Dataset's labels, weights, groups or initial scores were set during training, which cannot "
                        "follow them; Booster.update can"
                    )
                started = time.perf_counter()
                results = session.boost()
                if session.rounds > self._first + index:
                    self.round_seconds.append(time.perf_counter() - started)
                self._end_round(index, results, self._after)
                session.note_callbacks(has_ended=False)
                if not session.can_go_on or index == indices[-1]:
                    break
                session.verify_and_save_if_due()
                bar.advance()

    def _end_round(self, index: int, results: Results, callbacks: Sequence[Callback]) -> None:
        if self._session.rounds > self._first + index:
            self.history.append(results)
            self._call(callbacks, index, results)
        if not self._session.can_go_on:
            progress.log.warning("stopped in round %d, because no split meets the requirements", index + 1)
            # Early stopping reports the best round only at the last round, so repeat the latest one as the last.
            if done := len(self.history):
                self._call(list(filter(is_early_stopping, callbacks)), done - 1, self.history[-1], done)

    def _call(
        self, callbacks: Sequence[Callback], index: int, results: Results | None = None, rounds: int | None = None
    ) -> None:
        if not callbacks:
            return
        first, end = self._first, self._first + (rounds or self._session.params.num_iterations)
        self._model.report = self._session.report()
        with self._session.calling_user("Running callbacks"), self._session.clock.timing("callbacks"):
            for callback in callbacks:
                callback(CallbackEnv(self._model, self._settings, first + index, first, end, results))
