"""A training run from the Datasets' point of view: it checks them, plans, and holds the engine and the boosters."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from oocgbm import progress
from oocgbm.booster import Booster
from oocgbm.boosting.engine import Engine, Source, open_engine
from oocgbm.boosting.job import Design, Table, design_run
from oocgbm.boosting.metrics import check_metrics, evaluate_metrics
from oocgbm.boosting.objectives import Objective
from oocgbm.boosting.rows import ScoredRows
from oocgbm.boosting.targets import Targets
from oocgbm.boosting.trainer import Learner, Trainer
from oocgbm.dataset import Dataset
from oocgbm.errors import InputError, ParameterError
from oocgbm.files import check_writable
from oocgbm.model import Model
from oocgbm.params import Params
from oocgbm.resources import thread_count
from oocgbm.selection import RowRange, RowSelection
from oocgbm.streaming.devices import choose_device, find_budgets
from oocgbm.streaming.summary import describe_plan
from oocgbm.streaming.tile_cache import TileCache
from oocgbm_kernels import Device
from oocgbm_storage import Store

Scores = list[tuple[str, float, bool]]
"""Each metric's name and value, and whether higher is better."""


_FIXED = ("objective", "num_class", "sigmoid", "feature_pre_filter", "working_set_features", "working_set_rows")


class Fold(NamedTuple):
    train: RowSelection
    held_out: RowSelection


def prepare_params(params: Mapping[str, Any] | Params, train_set: Dataset, num_boost_round: int) -> Params:
    """The run's parameters, over those of the Dataset, checked as far as can be without the data."""
    settings = {"num_iterations": num_boost_round} | dict(Params.parse(params).settings)
    params = Params.parse(train_set.params).updated(settings)
    check_metrics(params)
    if params.report:
        check_writable(params.report)
    return params


def selection_of(data: Dataset, store: Store) -> RowSelection:
    selection = data._selection()
    return RowRange(0, store.rows) if selection is None else selection


class Session:
    def __init__(
        self,
        params: Params,
        design: Design,
        engine: Engine,
        sources: Sequence[Source],
        folds: Sequence[Fold],
        averages: Sequence[list[float]],
    ) -> None:
        self.params = params
        self._design, self._engine, self._sources, self._folds = design, engine, sources, folds
        self._objective = engine.training.objective
        learners = [
            Learner(self._new_model(fold), scores, scores if params.boost_from_average else [0.0] * len(scores))
            for fold, scores in enumerate(averages)
        ]
        self.boosters = [Booster._from_model(learner.model, params) for learner in learners]
        self._trainer = Trainer(engine, learners, sources[0].cache.store.rows)

    @property
    def rounds(self) -> int:
        return max(booster.current_iteration() for booster in self.boosters)

    def boost(self) -> bool:
        """Runs one round, with the parameters as callbacks have left them. Returns whether more can follow."""
        params = self.boosters[0]._params
        for name in () if params is self.params else (*_FIXED, *params.for_binning()):
            if getattr(params, name) != getattr(self.params, name):
                raise ParameterError(f"{name} cannot be reset during training")
        return self._trainer.boost(params)

    def evaluate_fold(self, fold: int, held_out: bool) -> Scores:
        self._engine.growth.update_training_scores()
        selection = self._folds[fold].held_out if held_out else self._sources[0].selections[fold]
        return self._evaluate(self._engine.training, fold, self._sources[0].targets, selection)

    def evaluate_validation(self, index: int) -> Scores:
        source = self._sources[1 + index]
        return self._evaluate(self._engine.validation[index], 0, source.targets, source.selections[0])

    def report(self) -> dict[str, Any]:
        device = self._engine.training.device
        return {
            "device": device.kind,
            "device_name": device.name,
            "rounds": self.rounds,
            "resumed_from": 0,
            "store_bytes": self._sources[0].cache.store.nbytes,
            **dataclasses.asdict(self._engine.traffic),
            "peak_gpu_bytes": device.peak_bytes,
        }

    def _evaluate(self, rows: ScoredRows, fold: int, targets: Targets, selection: RowSelection) -> Scores:
        classes = self._objective.classes
        blocks = partial(rows.metric_blocks, range(fold * classes, (fold + 1) * classes), targets, selection)
        return evaluate_metrics(
            self.params, blocks, memory=self._design.plan.metric_bytes, threads=thread_count(self.params)
        )

    def _new_model(self, fold: int) -> Model:
        store, data, design = self._sources[0].cache.store, self._sources[0].data, self._design
        decided = {name: store.binning[name] for name in self.params.for_binning() if name in store.binning}
        if design.working_features:
            decided["working_set_features"] = design.working_features
        if design.working_rows:
            decided["working_set_rows"] = design.working_rows[fold]
        return Model.for_features(
            store.features,
            objective=self._objective.text,
            num_class=self._objective.classes,
            parameters=self.params.updated(decided).for_model(),
            label_index=data._label_index(),
            label_classes=data._label_classes(),
            ignored=data._ignored_features(),
        )


@contextlib.contextmanager
def open_session(
    params: Params, train_set: Dataset, valid_sets: Sequence[Dataset] = (), folds: Sequence[Fold] = ()
) -> Iterator[Session]:
    """Without `folds`, one model is trained on all the rows of `train_set`."""
    with progress.verbosity(params.verbosity), contextlib.ExitStack() as stack:
        device = choose_device(params)
        stack.enter_context(device.activate())
        store = train_set._open(params)
        stores = [store, *(data._open(params, store) for data in valid_sets)]
        sources = [
            stack.enter_context(_source(*pair, device)) for pair in zip([train_set, *valid_sets], stores, strict=True)
        ]
        if folds:
            sources[0] = sources[0]._replace(selections=[fold.train for fold in folds])
        tables = [Table(source.cache.store, source.selections) for source in sources]
        tables[0] = Table(store, [*sources[0].selections, *(fold.held_out for fold in folds)])

        TileCache.empty_idle()
        budgets = find_budgets(params, device, [source.cache for source in sources])
        design = design_run(params, tables, len(sources[0].selections), sources[0].targets.weights is not None, budgets)
        objective = Objective.from_params(params)
        for source, table in zip(sources, tables, strict=True):
            for selection in table.selections:
                objective.check_labels(source.targets, selection)
        averages = [objective.average_scores(sources[0].targets, selection) for selection in sources[0].selections]
        progress.log.info("Training on %s: %s", device.name, describe_plan(design.plan, not device.is_host))
        engine = stack.enter_context(open_engine(params, design, sources))
        yield Session(params, design, engine, sources, folds, averages)


@contextlib.contextmanager
def _source(data: Dataset, store: Store, device: Device) -> Iterator[Source]:
    name = "the data" if data._scratch else str(store.path)
    if not data._has_column("label"):
        raise InputError(f"{name} has no labels: bin it with a label column, or give the Dataset label=")
    if store.features.categorical.any():
        raise InputError(f"{name} has categorical features, which this version cannot train on")
    weights = data._column_reader("weight") if data._has_column("weight") else None
    targets = Targets(name, store.block_starts, data._column_reader("label"), weights)
    cache = data._cache
    if cache is None or cache.in_use or cache.store is not store or cache.device is not device:
        cache = data._cache = TileCache(store, device)
    cache.in_use = True
    try:
        yield Source(cache, targets, [selection_of(data, store)], data)
    finally:
        cache.in_use = False
