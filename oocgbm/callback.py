"""Callbacks for `train` and `cv`, with LightGBM's protocol.

A callback is called with a `CallbackEnv` after each round, or before it if its `before_iteration` is true. Callbacks
run by ascending `order`.
"""

import copy
import math
import operator
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from oocgbm.errors import ParameterError
from oocgbm.runtime.progress import evaluation_log, log

__all__ = [
    "CallbackEnv",
    "EarlyStopException",
    "EvalResult",
    "early_stopping",
    "log_evaluation",
    "record_evaluation",
    "reset_parameter",
]


class EvalResult(tuple[Any, ...]):
    """The value of one metric on one data set after a round. `maximize` says whether higher is better.

    It is a tuple of four. Under `cv`, the value is the mean over the folds, and their standard deviation is a fifth.
    """

    __slots__ = ()
    _fields = ("dataset_name", "metric_name", "metric_value", "maximize", "metric_std_dev")

    dataset_name = property(operator.itemgetter(0))
    metric_name = property(operator.itemgetter(1))
    metric_value = property(operator.itemgetter(2))
    maximize = property(operator.itemgetter(3))
    metric_std_dev = property(lambda self: self[4] if self.is_cv_result() else None)

    def __new__(
        cls,
        dataset_name: str,
        metric_name: str,
        metric_value: float,
        maximize: bool,
        metric_std_dev: float | None = None,
    ) -> Self:
        values = dataset_name, metric_name, metric_value, maximize, metric_std_dev
        return super().__new__(cls, values[:4] if metric_std_dev is None else values)

    def __getnewargs__(self) -> tuple[Any, ...]:
        return tuple(self)

    def __repr__(self) -> str:
        return f"EvalResult({', '.join(f'{name}={value!r}' for name, value in self._asdict().items())})"

    def __str__(self) -> str:
        deviation = f" + {self.metric_std_dev:g}" if self.is_cv_result() else ""
        return f"{self.dataset_name}'s {self.metric_name}: {self.metric_value:g}{deviation}"

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=False))

    def _replace(self, **changes: Any) -> Self:
        return type(self)(**self._asdict() | changes)

    def is_cv_result(self) -> bool:
        return len(self) == len(self._fields)

    def statistics(self) -> dict[str, float]:
        """Return what `record_evaluation` stores: `{"auc": value}`, or under `cv` "auc-mean" and "auc-stdv"."""
        if not self.is_cv_result():
            return {self.metric_name: self.metric_value}
        return {f"{self.metric_name}-mean": self.metric_value, f"{self.metric_name}-stdv": self.metric_std_dev}


_Results = list[EvalResult]


@dataclass
class CallbackEnv:
    """What a callback is given: the Booster (`model`), its parameters, and the round's metrics (None before a round).

    `iteration` is the current round, counted from 0. The run's rounds are range(begin_iteration, end_iteration).
    """

    model: Any
    params: dict[str, Any]
    iteration: int
    begin_iteration: int
    end_iteration: int
    evaluation_result_list: Sequence[tuple[Any, ...]] | None

    def __post_init__(self) -> None:
        if self.evaluation_result_list is not None:
            self.evaluation_result_list = _results(self)


Callback = Callable[[CallbackEnv], None]


class EarlyStopException(Exception):
    """Raise this from a callback to end training. `best_iteration` counts from 0."""

    def __init__(self, best_iteration: int, best_score: Sequence[Any]) -> None:
        super().__init__(best_iteration, best_score)
        self.best_iteration = best_iteration
        self.best_score = [EvalResult(*result) for result in best_score or ()]


def log_evaluation(period: int = 1, show_stdv: bool = True) -> Callback:
    """Log the metrics every `period` rounds. Under `cv`, `show_stdv` adds each one's standard deviation over folds."""
    return _LogEvaluation(period, show_stdv)


def record_evaluation(eval_result: dict[str, dict[str, list[float]]]) -> Callback:
    """Empty `eval_result`, and fill it with `{data name: {metric: [value of each round]}}`.

    Under `cv` each metric has two entries, such as "auc-mean" and "auc-stdv".
    """
    if not isinstance(eval_result, dict):
        raise TypeError(f"eval_result must be a dictionary, not {type(eval_result).__name__}")
    return _RecordEvaluation(eval_result)


def reset_parameter(**schedules: Sequence[Any] | Callable[[int], Any]) -> Callback:
    """Change parameters before each round. Each keyword is a list with a value per round, or `function(round)`."""
    for name, schedule in schedules.items():
        if isinstance(schedule, str) or not (callable(schedule) or hasattr(schedule, "__len__")):
            raise ParameterError(f"reset_parameter({name}=...) takes a list or a function, not {schedule!r}")
    return _ResetParameter(schedules)


def early_stopping(
    stopping_rounds: int,
    first_metric_only: bool = False,
    verbose: bool = True,
    min_delta: float | Sequence[float] = 0.0,
) -> Callback:
    """Stop once any validation metric has gone `stopping_rounds` rounds without improving by more than `min_delta`.

    `min_delta` may be a list with a value for each metric. Metrics of the training data never stop training.
    The best round, counted from 1, becomes the booster's `best_iteration`.
    """
    if not all(delta >= 0 for delta in _as_deltas(min_delta)):
        raise ParameterError(f"min_delta={min_delta}: expected numbers >= 0")
    return _EarlyStopping(operator.index(stopping_rounds), first_metric_only, verbose, min_delta)


def is_early_stopping(callback: Callback) -> bool:
    return isinstance(callback, _EarlyStopping)


def watched_metrics(callback: Callback, metrics: Sequence[str]) -> Sequence[str]:
    """Return the `metrics` that `callback` watches to stop the run early. Only `early_stopping` watches any."""
    if not isinstance(callback, _EarlyStopping) or not callback.enabled:
        return ()
    return metrics[:1] if callback.first_metric_only else metrics


def is_repeated(callback: Callback) -> bool:
    """Return whether a resumed run must call `callback` again for each earlier round, to rebuild its state."""
    return isinstance(callback, _EarlyStopping | _RecordEvaluation | _ResetParameter)


def copy_for_one_of_many(callback: Callback, recorded: set[int]) -> Callback:
    """Return `callback` for one model of several. `recorded` collects the ids of the dictionaries that they fill."""
    if isinstance(callback := adopt(callback), _RecordEvaluation):
        if id(callback.eval_result) in recorded:
            raise ParameterError(
                "record_evaluation would mix several models' metrics: read each one's report['metrics'], or give "
                "callbacks a list for each model"
            )
        recorded.add(id(callback.eval_result))
    return copy.copy(callback) if is_early_stopping(callback) else callback


def stop_exceptions() -> tuple[type[EarlyStopException], ...]:
    """Return the exceptions that end training early: our `EarlyStopException`, and LightGBM's if it is imported."""
    theirs = getattr(sys.modules.get("lightgbm.callback"), "EarlyStopException", EarlyStopException)
    return EarlyStopException, theirs


def adopt(callback: Any) -> Callback:
    """Return oocgbm's version of a built-in lightgbm callback, which needs lightgbm's Booster. Others pass through."""
    if type(callback).__module__ != "lightgbm.callback":
        return callback
    match type(callback).__name__:
        case "_LogEvaluationCallback":
            return log_evaluation(callback.period, callback.show_stdv)
        case "_RecordEvaluationCallback":
            return record_evaluation(callback.eval_result)
        case "_ResetParameterCallback":
            return reset_parameter(**callback.kwargs)
        case "_EarlyStoppingCallback":
            return early_stopping(
                callback.stopping_rounds, callback.first_metric_only, callback.verbose, callback.min_delta
            )
    return callback


@dataclass(eq=False)
class _LogEvaluation:
    period: int
    show_stdv: bool
    order = 10
    before_iteration = False

    def __call__(self, env: CallbackEnv) -> None:
        if self.period > 0 and env.evaluation_result_list and (env.iteration + 1) % self.period == 0:
            results: _Results = [result if self.show_stdv else EvalResult(*result[:4]) for result in _results(env)]
            evaluation_log.info("%s", _describe_round(env.iteration, results))


@dataclass(eq=False)
class _RecordEvaluation:
    eval_result: dict[str, dict[str, list[float]]]
    order = 20
    before_iteration = False

    def __call__(self, env: CallbackEnv) -> None:
        if env.iteration == env.begin_iteration:
            self.eval_result.clear()
        for result in _results(env):
            for name, value in result.statistics().items():
                self.eval_result.setdefault(result.dataset_name, {}).setdefault(name, []).append(value)


@dataclass(eq=False)
class _ResetParameter:
    kwargs: dict[str, Any]  # each parameter's schedule
    order = 10
    before_iteration = True

    def __call__(self, env: CallbackEnv) -> None:
        position, rounds = env.iteration - env.begin_iteration, env.end_iteration - env.begin_iteration
        changes = {}
        for name, schedule in self.kwargs.items():
            if not callable(schedule) and len(schedule) != rounds:
                raise ParameterError(f"reset_parameter({name}=...) has {len(schedule)} values for {rounds} rounds")
            value = schedule(position) if callable(schedule) else schedule[position]
            if value != env.params.get(name):
                changes[name] = value
        if changes:
            env.model.reset_parameter(changes)
            env.params.update(changes)


@dataclass
class _Best:
    """The best round so far for one metric and data set, with all its `results`. The metric is `results[position]`."""

    position: int
    min_delta: float
    iteration: int
    results: _Results

    def consider(self, iteration: int, results: _Results) -> None:
        """Make `iteration` the best round if the metric in its `results` beats the best by more than `min_delta`."""
        best, latest = self.results[self.position].metric_value, results[self.position].metric_value
        maximize = results[self.position].maximize
        improved = latest > best + self.min_delta if maximize else latest < best - self.min_delta
        if improved or (math.isnan(best) and not math.isnan(latest)):
            self.iteration, self.results = iteration, results


@dataclass(eq=False)
class _EarlyStopping:
    stopping_rounds: int
    first_metric_only: bool
    verbose: bool
    min_delta: float | Sequence[float]
    _watched: Sequence[_Best] = ()
    order = 30
    before_iteration = False

    @property
    def enabled(self) -> bool:
        return self.stopping_rounds > 0

    def __call__(self, env: CallbackEnv) -> None:
        if not self.enabled:
            return
        if env.iteration == env.begin_iteration:
            self._watched = self._choose_metrics(env)
        results = _results(env)
        for best in self._watched:
            best.consider(env.iteration, results)
            if env.iteration - best.iteration >= self.stopping_rounds:
                self._stop("Early stopping, best iteration is:", best)
            if env.iteration == env.end_iteration - 1:
                self._stop("Did not meet early stopping. Best iteration is:", best)

    def _choose_metrics(self, env: CallbackEnv) -> list[_Best]:
        results = _results(env)
        if not results:
            raise ParameterError("early stopping needs a validation set and a metric")
        metrics = list(dict.fromkeys(result.metric_name for result in results))
        if len(given := _as_deltas(self.min_delta)) not in (1, len(metrics)):
            raise ParameterError(f"min_delta has {len(given)} values for {len(metrics)} metrics")
        deltas = dict(zip(metrics, given * len(metrics), strict=False))
        training_name = getattr(env.model, "_train_data_name", "training")
        watched = [
            _Best(position, deltas[result.metric_name], env.iteration, results)
            for position, result in enumerate(results)
            if result.dataset_name != training_name and (result.metric_name == metrics[0] or not self.first_metric_only)
        ]
        if not watched:
            log.warning("early stopping is off, because only the training data is evaluated")
        elif self.verbose:
            evaluation_log.info("Training until validation scores don't improve for %d rounds", self.stopping_rounds)
        return watched

    def _stop(self, headline: str, best: _Best) -> None:
        if self.verbose:
            evaluation_log.info("%s %s", headline, _describe_round(best.iteration, best.results))
        raise EarlyStopException(best.iteration, best.results)


def _as_deltas(min_delta: float | Sequence[float]) -> list[float]:
    return (list(min_delta) or [0.0]) if isinstance(min_delta, Sequence) else [min_delta]


def _results(env: CallbackEnv) -> _Results:
    return [EvalResult(*result) for result in env.evaluation_result_list or ()]


def _describe_round(iteration: int, results: _Results) -> str:
    return "\t".join([f"[{iteration + 1}]", *map(str, results)])
