"""The boosting loop, with its callbacks and its report."""

import json
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from oocgbm import progress
from oocgbm.boosting.session import Session
from oocgbm.callbacks import Callback, CallbackEnv, adopt, early_stopping, is_early_stopping, stop_exceptions
from oocgbm.files import atomic_output

Results = Sequence[Any]
"""Tuples of a data set's name, a metric, its value, whether higher is better, and for folds the deviation."""


class Outcome(NamedTuple):
    best_iteration: int
    """Counted from 1; 0 if early stopping named none."""
    results: Results
    """Of the best round, or else of the last."""
    report: dict[str, Any]


def run_rounds(session: Session, model: Any, evaluate: Callable[[], Results], callbacks: Sequence[Callback]) -> Outcome:
    """`model` is what the callbacks see. Its `report` has the traffic so far."""
    params, rounds = session.params, session.params.num_iterations
    callbacks = [adopt(callback) for callback in callbacks]
    if params.early_stopping_round > 0:
        options = (params.first_metric_only, params.verbosity > 0, params.early_stopping_min_delta)
        callbacks.append(early_stopping(params.early_stopping_round, *options))
    callbacks.sort(key=lambda callback: getattr(callback, "order", 0))
    before = [callback for callback in callbacks if getattr(callback, "before_iteration", False)]
    after = [callback for callback in callbacks if not getattr(callback, "before_iteration", False)]
    settings = dict(params.settings)

    def call(chosen: Sequence[Callback], index: int, end: int, results: Results | None) -> None:
        if chosen:
            model.report = session.report()
        for callback in chosen:
            callback(CallbackEnv(model, settings, index, 0, end, results))

    results: Results = []
    best_iteration, round_seconds = 0, []
    history: dict[str, dict[str, list[float]]] = {}
    with progress.task("Training", rounds, "rounds") as bar:
        try:
            for index in range(rounds):
                call(before, index, rounds, None)
                started = time.perf_counter()
                can_go_on = session.boost()
                if session.rounds > index:
                    results = evaluate()
                    round_seconds.append(time.perf_counter() - started)
                    for name, metric, value, *_ in results:
                        history.setdefault(name, {}).setdefault(metric, []).append(value)
                    call(after, index, rounds, results)
                if not can_go_on:
                    progress.log.warning("stopped in round %d, because no split meets the requirements", index + 1)
                    # Told that the round before was the last, early stopping names the best one.
                    call(list(filter(is_early_stopping, after)), session.rounds - 1, session.rounds, results)
                    break
                bar.advance()
        except stop_exceptions() as stop:
            best_iteration, results = stop.best_iteration + 1, stop.best_score
    report = session.report() | {"best_iteration": best_iteration, "round_seconds": round_seconds, "metrics": history}
    if params.report:
        _write_report(report, params.report)
    return Outcome(best_iteration, results, report)


def _write_report(report: dict[str, Any], path: str) -> None:
    """JSON has no NaN or infinity, so such a metric is null."""
    metrics = {
        name: {
            metric: [value if math.isfinite(value) else None for value in values] for metric, values in history.items()
        }
        for name, history in report["metrics"].items()
    }
    with atomic_output(path) as temporary:
        temporary.write_text(json.dumps(report | {"metrics": metrics}, indent=1) + "\n", encoding="utf-8")
