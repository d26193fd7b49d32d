"""Puts a run together: what surrounds it, and its session on a device or on a cluster."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from oocgbm.boosting.trainer import Trainer
from oocgbm.boosting.training_protocol import Training
from oocgbm.dask_cluster.connection import cluster_of_this_thread, one_cluster
from oocgbm.datasets.access import origins_of_datasets
from oocgbm.datasets.dataset import Dataset
from oocgbm.datasets.subset import labelled
from oocgbm.files.locations import locate
from oocgbm.files.origins import Origins, origins_of_files, origins_of_settings
from oocgbm.params import Params
from oocgbm.runs.checkpoint import Checkpoints, locked_folder
from oocgbm.runs.function_labels import with_labels_of_run
from oocgbm.runs.identity import identify
from oocgbm.runs.session import Evaluation, Session
from oocgbm.runs.setup import set_up
from oocgbm.runtime import stopping
from oocgbm.runtime.devices import check_device, choose_device
from oocgbm.runtime.stopwatch import Stopwatch
from oocgbm.runtime.watchdog import watching
from oocgbm.streaming.tile_cache import TileCache
from oocgbm.training_data.sets import Fold
from oocgbm_kernels import Device
from oocgbm_storage import Store


@contextlib.contextmanager
def long_run(params: Params, client: Any, datasets: Iterable[Dataset] = ()) -> Iterator[Stopwatch]:
    """Surrounds a whole run, with any binning on the way: its log, time limit, `checkpoint_dir` and cluster.

    The run's outputs are checked against the files behind `datasets`.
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
    """Within `long_run`. `datasets` are the training data and then the validation sets."""
    client = cluster_of_this_thread()
    device, checkpoints = None if client else choose_device(params), None
    with clock.timing("binning"):
        datasets = [datasets[0], *(labelled(data, params, datasets[0]) for data in datasets[1:])]
        setup = set_up(params, datasets, folds)
    evaluation = with_labels_of_run(evaluation, setup, datasets)
    origins = _origins(params, datasets)
    if params.checkpoint_dir:
        folder = locate(params.checkpoint_dir, params).absolute()
        evaluated = [*evaluation.names, *["feval"] * len(evaluation.functions.metrics)]
        checkpoints = Checkpoints(folder, identify(setup, evaluated), setup.store.generation, origins)
    with stopping.scope(params.time_limit) as scope, contextlib.ExitStack() as stack:
        trainer: Training
        if device:
            pairs = zip(datasets, setup.sets, strict=True)
            trainer = Trainer(setup, [stack.enter_context(_cache_of(data, rows.store, device)) for data, rows in pairs])
        else:
            from oocgbm.distributed.cluster_trainer import ClusterTrainer

            trainer = stack.enter_context(contextlib.closing(ClusterTrainer(setup, client)))
        session = Session(
            setup, trainer, evaluation, checkpoints, scope, clock, lambda: sum(data._count_edits() for data in datasets)
        )
        for booster in session.boosters:
            booster._origins = origins
        yield session


def _origins(params: Params, datasets: Iterable[Dataset]) -> Origins:
    return origins_of_datasets(datasets) | origins_of_settings(params)


@contextlib.contextmanager
def _cache_of(data: Dataset, store: Store, device: Device) -> Iterator[TileCache]:
    cache = data._cache
    if cache is None or cache.in_use or cache.store is not store or cache.device is not device:
        cache = data._cache = TileCache(store, device)
    cache.in_use = True
    try:
        yield cache
    finally:
        cache.in_use = False
