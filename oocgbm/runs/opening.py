"""Opens a run: `long_run` sets up its time limit, locks and cluster, and within that `open_session` its session."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from oocgbm.boosting.model_spec import RunSpec
from oocgbm.boosting.trainer import Trainer
from oocgbm.boosting.training_protocol import Probe, Training
from oocgbm.dask_cluster.connection import cluster_of_this_thread, one_cluster
from oocgbm.datasets.access import origins_of_datasets
from oocgbm.datasets.dataset import Dataset
from oocgbm.datasets.freezing import count_edits, keep_cache, kept_cache, with_renumbered_labels
from oocgbm.datasets.subset import labelled
from oocgbm.files.locations import locate
from oocgbm.files.origins import Origins, origins_of_files, origins_of_settings, stand_in
from oocgbm.params import Params
from oocgbm.runs.checkpoint import Checkpoints, identify, locked_folder
from oocgbm.runs.run_stores import RunStores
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
    client = cluster_of_this_thread()
    device, checkpoints = None if client else choose_device(params), None
    with clock.timing("binning"):
        datasets = [datasets[0], *(labelled(data, params, datasets[0]) for data in datasets[1:])]
        spec = make_spec(params, datasets, folds)
    evaluation = _with_labels_of_run(evaluation, spec, datasets)
    origins, resources = _origins(params, datasets), Resources.from_params(params)
    if params.checkpoint_dir:
        folder = locate(params.checkpoint_dir, params).absolute()
        evaluated = [*evaluation.names, *["feval"] * len(evaluation.metrics)]
        stores = RunStores([rows.store for rows in spec.data.sets], params)
        checkpoints = Checkpoints(folder, identify(params, spec, evaluated), stores, origins)
    with stopping.scope(params.time_limit) as scope, contextlib.ExitStack() as stack:
        trainer: Training
        if device:
            pairs = zip(datasets, spec.data.sets, strict=True)
            caches = [stack.enter_context(_cache_of(data, rows.store, device)) for data, rows in pairs]
            trainer = Trainer(spec, resources, caches)
        else:
            from oocgbm.distributed.cluster_trainer import ClusterTrainer

            trainer = stack.enter_context(contextlib.closing(ClusterTrainer(spec, resources, client)))
        edits = functools.partial(count_edits, datasets)
        yield Session(params, spec, trainer, evaluation, checkpoints, origins, scope, clock, edits)


@contextlib.contextmanager
def continuing(params: Params, model_text: str, origins: Origins) -> Iterator[Params]:
    """Yield `params` with `input_model` naming a temporary file of `model_text`, a model made from `origins`."""
    with scratch_lease(scratch_folder(params)) as lease:
        stand_in(lease, origins)
        path = lease.folder / "init_model.txt"
        path.write_bytes(model_text.encode())
        yield params.updated({"input_model": path})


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
