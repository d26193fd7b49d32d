"""`train`: the boosting loop, with its callbacks, metrics and report."""

import contextlib
import dataclasses
import json
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from oocgbm import progress
from oocgbm.booster import Booster
from oocgbm.boosting.metrics import check_metrics, evaluate_metrics
from oocgbm.boosting.objectives import Objective
from oocgbm.boosting.rows import ScoredRows
from oocgbm.boosting.setup import Run, Source, open_run
from oocgbm.boosting.targets import Targets
from oocgbm.boosting.trainer import Trainer
from oocgbm.callbacks import Callback, CallbackEnv, EarlyStopException, adopt, early_stopping, is_early_stopping
from oocgbm.dataset import Dataset
from oocgbm.errors import InputError, ParameterError
from oocgbm.files import atomic_output, check_writable
from oocgbm.model import Model
from oocgbm.params import Params
from oocgbm.resources import thread_count
from oocgbm.streaming.devices import choose_device
from oocgbm.streaming.tile_cache import TileCache
from oocgbm_kernels import Device
from oocgbm_storage import Store

Result = tuple[str, str, float, bool]


def train(
    params: Mapping[str, Any] | Params,
    train_set: Dataset,
    num_boost_round: int = 100,
    valid_sets: Sequence[Dataset] | Dataset | None = None,
    valid_names: Sequence[str] | str | None = None,
    *,
    callbacks: Sequence[Callback] | None = None,
) -> Booster:
    """Train a model, as `lightgbm.train` does. `num_iterations` in `params` overrides `num_boost_round`.

    The booster's `report` says how the run went: its device, time per round, traffic and metrics.
    """
    named_sets = _name_sets(train_set, valid_sets, valid_names)
    params = Params.parse(params)
    params = Params.parse(train_set.params).updated({"num_iterations": num_boost_round} | dict(params.settings))
    check_metrics(params)
    if params.report:
        check_writable(params.report)
    if params.early_stopping_round > 0 and not (named_sets and params.metric):
        raise ParameterError(f"early_stopping_round={params.early_stopping_round} needs a validation set and a metric")
    if params.is_provide_training_metric and train_set not in named_sets.values():
        named_sets = {"training": train_set} | named_sets

    with progress.verbosity(params.verbosity), contextlib.ExitStack() as stack:
        device = choose_device(params)
        stack.enter_context(device.activate())
        store = train_set._open(params)
        datasets = [train_set, *dict.fromkeys(data for data in named_sets.values() if data is not train_set)]
        stores = [store, *(data._open(params, store) for data in datasets[1:])]
        sources = [stack.enter_context(_source(*pair, device)) for pair in zip(datasets, stores, strict=True)]
        objective = Objective.from_params(params)
        for source in sources:
            objective.check_labels(source.targets)
        averages = objective.average_scores(sources[0].targets)

        run = stack.enter_context(open_run(params, sources))
        model = Model.for_features(
            store.features,
            objective=objective.text,
            num_class=objective.trees,
            parameters=params.updated(
                {name: store.binning[name] for name in params.for_binning() if name in store.binning}
            ).for_model(),
            label_index=store.binning.get("label_index", 0),
        )
        booster = Booster._from_model(model, params)
        rows = dict(zip(datasets, (run.training, *run.validation), strict=True))
        loop = _Loop(booster, run, {name: rows[data] for name, data in named_sets.items()}, callbacks or ())
        loop.run(Trainer(run, params, objective, averages, model))
        booster.report = loop.report(device, store)
    if params.report:
        _write_report(booster.report, params.report)
    return booster


def _name_sets(
    train_set: Dataset, valid_sets: Sequence[Dataset] | Dataset | None, valid_names: Sequence[str] | str | None
) -> dict[str, Dataset]:
    """The sets to evaluate, under LightGBM's default names and in its order: the training data first."""
    sets = [valid_sets] if isinstance(valid_sets, Dataset) else list(valid_sets or ())
    for data in (train_set, *sets):
        if not isinstance(data, Dataset):
            raise TypeError(f"train takes oocgbm.Dataset objects, not {type(data).__name__}")
    names = [valid_names] if isinstance(valid_names, str) else list(valid_names or ())
    names += ["training" if sets[index] is train_set else f"valid_{index}" for index in range(len(names), len(sets))]
    named = dict(sorted(zip(names, sets, strict=False), key=lambda pair: pair[1] is not train_set))
    if len(named) < len(sets):
        raise ParameterError(f"valid_names must differ from each other: {names}")
    return named


@contextlib.contextmanager
def _source(data: Dataset, store: Store, device: Device) -> Iterator[Source]:
    name = "the data" if data._scratch else str(store.path)
    if not data._has_column("label"):
        raise InputError(f"{name} has no labels: bin it with a label column, or give the Dataset label=")
    weights = partial(data._row_column, "weight") if data._has_column("weight") else None
    cache = data._cache
    if cache is None or cache.in_use or cache.store is not store or cache.device is not device:
        cache = data._cache = TileCache(store, device)
    cache.in_use = True
    try:
        yield Source(cache, Targets(name, store.rows, partial(data._row_column, "label"), weights))
    finally:
        cache.in_use = False


class _Loop:
    def __init__(
        self, booster: Booster, run: Run, evaluated: dict[str, ScoredRows], callbacks: Sequence[Callback]
    ) -> None:
        self._booster, self._run, self._evaluated = booster, run, evaluated
        self._params = params = booster._params
        booster._train_data_name = next((name for name, rows in evaluated.items() if rows.training), None)
        self._callbacks = [adopt(callback) for callback in callbacks]
        if params.early_stopping_round > 0:
            rounds, verbose = params.early_stopping_round, params.verbosity > 0
            self._callbacks.append(
                early_stopping(rounds, params.first_metric_only, verbose, params.early_stopping_min_delta)
            )
        self._callbacks.sort(key=lambda callback: getattr(callback, "order", 0))
        self._round_seconds: list[float] = []
        self._history: dict[str, dict[str, list[float]]] = {}

    def run(self, trainer: Trainer) -> None:
        booster, end = self._booster, self._params.num_iterations
        results: Sequence[Result] = []
        with progress.task("Training", end, "rounds") as bar:
            try:
                for index in range(end):
                    self._call_back(index, end, None)
                    started = time.perf_counter()
                    grew = trainer.boost(self._current_params())
                    if booster.current_iteration() > index:
                        results = self._evaluate()
                        self._round_seconds.append(time.perf_counter() - started)
                        self._call_back(index, end, results)
                    if not grew:
                        progress.log.warning("stopped in round %d, because no split meets the requirements", index + 1)
                        self._settle_early_stopping(booster.current_iteration(), results)
                        break
                    bar.advance()
            except EarlyStopException as stop:
                booster.best_iteration, results = stop.best_iteration + 1, stop.best_score
        for data_name, metric, value, *_ in results:
            booster.best_score[data_name][metric] = value

    def _current_params(self) -> Params:
        params = self._booster._params
        if Objective.from_params(params) != Objective.from_params(self._params):
            raise ParameterError("objective, num_class and sigmoid cannot be reset during training")
        return params

    def _call_back(self, index: int, end: int, results: Sequence[Result] | None) -> None:
        for callback in self._callbacks:
            if getattr(callback, "before_iteration", False) == (results is None):
                callback(CallbackEnv(self._booster, self._booster.params, index, 0, end, results))

    def _settle_early_stopping(self, rounds: int, results: Sequence[Result]) -> None:
        """Training ended before its last round, so early stopping has not named the best one yet."""
        for callback in self._callbacks:
            if is_early_stopping(callback):
                callback(CallbackEnv(self._booster, self._booster.params, rounds - 1, 0, rounds, results))

    def _evaluate(self) -> list[Result]:
        params, results = self._params, []
        for name, rows in self._evaluated.items():
            for metric, value, higher_is_better in evaluate_metrics(
                params, rows.metric_blocks, memory=self._run.plan.metric_bytes, threads=thread_count(params)
            ):
                results.append((name, metric, value, higher_is_better))
                self._history.setdefault(name, {}).setdefault(metric, []).append(value)
        return results

    def report(self, device: Device, store: Store) -> dict[str, Any]:
        return {
            "device": device.kind,
            "device_name": device.name,
            "rounds": self._booster.current_iteration(),
            "best_iteration": self._booster.best_iteration,
            "round_seconds": self._round_seconds,
            "resumed_from": 0,
            "store_bytes": store.nbytes,
            **dataclasses.asdict(self._run.traffic),
            "peak_gpu_bytes": device.peak_bytes,
            "metrics": self._history,
        }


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
