"""Opens a run: `long_run` sets up its time limit, locks and cluster, and within that `open_session` its session."""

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
from oocgbm.runs.checkpoint import Checkpoints, Identity, identify, locked_folder, with_interval_of_checkpoint
from oocgbm.runs.run_stores import RunStores
from oocgbm.runs.separate_folds import FoldsSession, SeparateFold, joined_identity, own_probe
from oocgbm.runs.session import Evaluation, Session
from oocgbm.runs.setup import make_spec
from oocgbm.runtime import stopping
from oocgbm.runtime.devices import check_device, choose_device
from oocgbm.runtime.resources import Resources, scratch_folder
from oocgbm.runtime.stopwatch import Stopwatch
from oocgbm.runtime.watchdog import watching
from oocgbm.streaming.tile_cache import TileCache
from oocgbm.training_data.sets import Fold
from oocgbm_kernels import Device
from oocgbm_storage import Store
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


@contextlib.contextmanager
def open_session(
    params: Params, datasets: Sequence[Dataset], evaluation: Evaluation, clock: Stopwatch, folds: Sequence[Fold] = ()
) -> Iterator[Session]:
    """Yield a `Session` that trains on `datasets[0]`: on the enclosing `long_run`'s cluster, or else on one device."""
    device, params = _device_of(params), with_interval_of_checkpoint(params)
    datasets, spec = _specified(params, datasets, clock, folds)
    evaluation, origins = _with_labels_of_run(evaluation, spec, datasets), _origins(params, datasets)
    checkpoints = _checkpoints(params, [spec], functools.partial(identify, params, spec), evaluation, origins)
    with stopping.scope(params.time_limit) as scope, contextlib.ExitStack() as stack:
        trainer = _open_trainer(stack, spec, Resources.from_params(params), datasets, device)
        edits = functools.partial(count_edits, datasets)
        yield Session(params, spec, trainer, evaluation, checkpoints, origins, scope, clock, edits)


@contextlib.contextmanager
def open_separate_folds(
    params: Params,
    source: Dataset,
    folds: Sequence[tuple[Params, Dataset, Dataset]],
    evaluation: Evaluation,
    clock: Stopwatch,
) -> Iterator[FoldsSession]:
    """Like `open_session`, for `folds` of `source` that each have their own parameters, training and test Datasets."""
    device, runs = _device_of(params), []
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
        identity = functools.partial(joined_identity, separate)
        checkpoints = _checkpoints(params, [fold.spec for fold in separate], identity, evaluation, origins)
        edits = functools.partial(count_edits, every)
        yield FoldsSession(separate, params, evaluation, checkpoints, origins, scope, clock, edits)


@contextlib.contextmanager
def continuing(params: Params, model_text: str, origins: Origins) -> Iterator[Params]:
    """Yield `params` with `input_model` naming a temporary file of `model_text`, a model made from `origins`."""
    with scratch_lease(scratch_folder(params)) as lease:
        stand_in(lease, origins)
        path = lease.folder / "init_model.txt"
        path.write_bytes(model_text.encode())
        yield params.updated({"input_model": path})


def _device_of(params: Params) -> Device | None:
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
    params: Params,
    specs: Sequence[RunSpec],
    identity_of: Callable[[Sequence[str]], Identity],
    evaluation: Evaluation,
    origins: Origins,
) -> Checkpoints | None:
    if not params.checkpoint_dir:
        return None
    folder = locate(params.checkpoint_dir, params).absolute()
    evaluated = [*evaluation.names, *["feval"] * len(evaluation.metrics)]
    stores = RunStores([rows.store for spec in specs for rows in spec.data.sets], params)
    return Checkpoints(folder, identity_of(evaluated), stores, origins)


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
