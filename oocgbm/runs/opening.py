"""Opens a run: `long_run` sets up its time limit, locks and cluster, and `open_session` trains its trials."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from oocgbm.boosting.model_spec import RunSpec
from oocgbm.boosting.trainer import Trainer
from oocgbm.boosting.training_protocol import Probe, Training
from oocgbm.dask_cluster.connection import cluster_of_this_thread, one_cluster
from oocgbm.datasets.access import origins_of_datasets
from oocgbm.datasets.dataset import Dataset
from oocgbm.datasets.freezing import count_edits, keep_cache, kept_cache, with_renumbered_labels
from oocgbm.datasets.subset import labelled, rows_of_run
from oocgbm.files.locations import locate
from oocgbm.files.origins import Origins, origins_of_files, origins_of_settings, stand_in
from oocgbm.params import Params
from oocgbm.planning.design import find_budgets
from oocgbm.runs.checkpoint import (
    Checkpoints,
    Identity,
    identify,
    joined_identity,
    locked_folder,
    with_interval_of_checkpoint,
)
from oocgbm.runs.run_stores import RunStores
from oocgbm.runs.separate_folds import FoldsTrial, SeparateFold, identify_folds, own_probe
from oocgbm.runs.session import Session
from oocgbm.runs.setup import make_spec
from oocgbm.runs.trial import Evaluation, Trial
from oocgbm.runtime import stopping
from oocgbm.runtime.devices import check_device, choose_device
from oocgbm.runtime.resources import Resources, scratch_folder
from oocgbm.runtime.stopwatch import Stopwatch
from oocgbm.runtime.watchdog import watching
from oocgbm.streaming.tile_cache import TileCache
from oocgbm.training_data.sets import Fold
from oocgbm_kernels import Device
from oocgbm_storage import Store
from oocgbm_storage.locations import Location
from oocgbm_storage.scratch_stores import scratch_lease


@contextlib.contextmanager
def long_run(params: Params, client: Any, datasets: Iterable[Dataset] = ()) -> Iterator[Stopwatch]:
    """Set up the log, time limit, `checkpoint_dir` and cluster around a whole run, including any binning.

    It yields the run's stopwatch, after checking that no output would overwrite the files behind `datasets`.
    """
    clock = Stopwatch()
    with contextlib.ExitStack() as stack:
        stack.enter_context(stopping.scope(params.time_limit))
        stack.enter_context(watching(params))
        if params.report or params.checkpoint_dir:
            origins = _origins(params, datasets) | origins_of_files(params.input_model)
            if params.report:
                origins.check(locate(params.report, params))
            if params.checkpoint_dir:
                stack.enter_context(locked_folder(locate(params.checkpoint_dir, params), origins))
        if not stack.enter_context(one_cluster(params, client)):
            check_device(params)
        yield clock


def new_trial(
    params: Params, datasets: Sequence[Dataset], evaluation: Evaluation, clock: Stopwatch, folds: Sequence[Fold] = ()
) -> Trial:
    """Open and check `datasets`, training data first, and return the trial that trains on them with `params`."""
    params = with_interval_of_checkpoint(params)
    datasets, spec = _specified(params, datasets, clock, folds)
    return Trial(params, spec, _with_labels_of_run(evaluation, spec, datasets), datasets, _origins(params, datasets))


def joined_spec(trials: Sequence[Trial]) -> RunSpec:
    """Return the run in which the models of `trials` train side by side. `turns.py` says which trials can."""
    spec = trials[0].spec.with_models([model for trial in trials for model in trial.spec.models])
    return dataclasses.replace(spec, rounds=max(trial.spec.rounds for trial in trials))


@contextlib.contextmanager
def open_session(trials: Sequence[Trial], clock: Stopwatch, folder: Location | None = None) -> Iterator[Session]:
    """Yield a `Session` that trains `trials`: on the enclosing `long_run`'s cluster, or else on one device.

    Its checkpoints go to `folder`, if that is given, in place of `checkpoint_dir`.
    """
    first, spec = trials[0], joined_spec(trials)
    checkpoints = _checkpoints(first, [spec], functools.partial(_identify_trials, trials), folder)
    with stopping.scope(first.params.time_limit) as scope, contextlib.ExitStack() as stack:
        trainer = _open_trainer(
            stack, spec, Resources.from_params(first.params), first.datasets, device_of(first.params)
        )
        edits = functools.partial(count_edits, [data for trial in trials for data in trial.datasets])
        yield Session(trials, spec, trainer, checkpoints, scope, clock, edits)


@contextlib.contextmanager
def open_separate_folds(
    params: Params,
    source: Dataset,
    folds: Sequence[tuple[Params, Dataset, Dataset]],
    evaluation: Evaluation,
    clock: Stopwatch,
) -> Iterator[Session]:
    """Like `open_session`, for `folds` of `source` that each have their own parameters, training and test Datasets."""
    device, runs = device_of(params), []
    for own, training, test in folds:
        with clock.timing("binning"):
            runs.append(_specified(own, [rows_of_run(training, own)[0], test], clock))
    every = [data for datasets, _ in runs for data in datasets]
    origins, resources = _origins(params, [source, *every]), _divided(Resources.from_params(params), device, len(folds))
    with stopping.scope(params.time_limit) as scope, contextlib.ExitStack() as stack:
        separate, views = [], []
        for (own, *_), (datasets, spec) in zip(folds, runs, strict=True):
            separate.append(SeparateFold(own, spec, _open_trainer(stack, spec, resources, datasets, device)))
            views.append(_with_labels_of_run(Evaluation.of_datasets(datasets), spec, datasets))
        evaluation = evaluation._replace(dataset_of=lambda probe: views[probe.model].dataset_of(own_probe(probe)))
        trial = FoldsTrial(separate, params, evaluation, every, origins)
        identity = functools.partial(identify_folds, separate, _evaluated(trial))
        checkpoints = _checkpoints(trial, [fold.spec for fold in separate], identity)
        edits = functools.partial(count_edits, every)
        yield Session([trial], trial.spec, trial.trainer, checkpoints, scope, clock, edits)


@contextlib.contextmanager
def continuing(params: Params, model_text: str, origins: Origins) -> Iterator[Params]:
    """Yield `params` with `input_model` naming a temporary file of `model_text`, a model made from `origins`."""
    with scratch_lease(scratch_folder(params)) as lease:
        stand_in(lease, origins)
        path = lease.folder / "init_model.txt"
        path.write_bytes(model_text.encode())
        yield params.updated({"input_model": path})


def device_of(params: Params) -> Device | None:
    """Return the device to train on, or None if the enclosing `long_run` has a cluster."""
    return None if cluster_of_this_thread() else choose_device(params)


def _specified(
    params: Params, datasets: Sequence[Dataset], clock: Stopwatch, folds: Sequence[Fold] = ()
) -> tuple[list[Dataset], RunSpec]:
    """Open or bin `datasets`, training data first. Return them without unlabelled rows, and the run's description."""
    with clock.timing("binning"):
        used = [datasets[0], *(labelled(data, params, datasets[0]) for data in datasets[1:])]
        return used, make_spec(params, used, folds)


def _checkpoints(
    trial: Trial, specs: Sequence[RunSpec], identity: Callable[[], Identity], folder: Location | None = None
) -> Checkpoints | None:
    if not (params := trial.params).checkpoint_dir:
        return None
    folder = (folder or locate(params.checkpoint_dir, params)).absolute()
    stores = RunStores([rows.store for spec in specs for rows in spec.data.sets], params)
    return Checkpoints(folder, identity(), stores, trial.origins)


def _identify_trials(trials: Sequence[Trial]) -> Identity:
    parts = {f"of {trial.name}": identify(trial.params, trial.spec, _evaluated(trial)) for trial in trials}
    return joined_identity(parts, {"evaluated": ""}) if trials[0].name else parts.popitem()[1]


def _evaluated(trial: Trial) -> list[str]:
    return [*trial.evaluation.names, *["feval"] * len(trial.evaluation.metrics)]


def _open_trainer(
    stack: contextlib.ExitStack, spec: RunSpec, resources: Resources, datasets: Sequence[Dataset], device: Device | None
) -> Training:
    if device is None:
        from oocgbm.distributed.cluster_trainer import ClusterTrainer

        return stack.enter_context(contextlib.closing(ClusterTrainer(spec, resources, cluster_of_this_thread())))
    pairs = zip(datasets, spec.data.sets, strict=True)
    return Trainer(spec, resources, [stack.enter_context(_cache_of(data, rows.store, device)) for data, rows in pairs])


def _divided(resources: Resources, device: Device | None, runs: int) -> Resources:
    """Return `resources` with an equal share of the memory budgets for each of `runs` that train side by side."""
    host, gpu = resources.host_memory, resources.gpu_memory
    if device is not None:
        with device.activate():
            TileCache.empty_idle()
            budgets = find_budgets(resources, device, [])
        gpu = budgets.gpu_bytes
        host = budgets.host_bytes + (gpu if gpu and budgets.is_integrated else 0)
    return dataclasses.replace(resources, host_memory=host and host // runs, gpu_memory=gpu and gpu // runs, runs=runs)


def _with_labels_of_run(evaluation: Evaluation, spec: RunSpec, datasets: Sequence[Dataset]) -> Evaluation:
    """Return `evaluation`, changed to give the user's functions Datasets with the rows and labels that the run uses."""

    @functools.cache
    def dataset_of(probe: Probe) -> Dataset:
        data = datasets[probe.validation] if probe.validation else evaluation.dataset_of(probe)
        renumbering = spec.data.sets[probe.validation].renumbering
        return data if renumbering is None else with_renumbered_labels(data, renumbering)

    return evaluation._replace(dataset_of=dataset_of)


def _origins(params: Params, datasets: Iterable[Dataset]) -> Origins:
    return origins_of_datasets(datasets) | origins_of_settings(params)


@contextlib.contextmanager
def _cache_of(data: Dataset, store: Store, device: Device) -> Iterator[TileCache]:
    """Yield the cache of bins that the Dataset kept from its last run, or a new one if that cannot be used."""
    cache = kept_cache(data)
    if cache is None or cache.in_use or cache.store is not store or cache.device is not device:
        keep_cache(data, cache := TileCache(store, device))
    cache.in_use = True
    try:
        yield cache
    finally:
        cache.in_use = False
