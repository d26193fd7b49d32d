"""Runs rounds on one device: gradients, trees, scores and metrics. It can be stopped and started again at any round."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from oocgbm.boosting.dropped_trees import DroppedTrees
from oocgbm.boosting.engine import Engine, coupled_loss, open_engine
from oocgbm.boosting.evaluation import ProbedRows
from oocgbm.boosting.leaf_refit import refit_round
from oocgbm.boosting.model_spec import ModelSpec, RunSpec
from oocgbm.boosting.renewal import leaf_quantiles
from oocgbm.boosting.replay import replay_rounds, share_scores
from oocgbm.boosting.strategies import take_round
from oocgbm.boosting.thinning import thin_rows
from oocgbm.boosting.training_protocol import Boosted, Probe, RoundSettings, RoundTrees, Scores
from oocgbm.model import Tree
from oocgbm.modes.plain import EarlierRounds, ModeState
from oocgbm.planning.design import WorkingSizes, design_in_team, find_budgets
from oocgbm.planning.forecast import Expectation, expect
from oocgbm.runtime.devices import keeping_to, plannable_bytes
from oocgbm.runtime.resources import Resources
from oocgbm.runtime.team import Share
from oocgbm.scan.finished_trees import FinishedTrees
from oocgbm.scan.remaining import Remaining
from oocgbm.scan.routing import Junctions
from oocgbm.scan.row_tables import ScoredRows
from oocgbm.scan.scanner import Scanner
from oocgbm.scan.training_rows import TrainingRows
from oocgbm.selection import RowSelection
from oocgbm.streaming.plan import Budgets, Tier
from oocgbm.streaming.tile_cache import TileCache
from oocgbm.streaming.traffic import Traffic
from oocgbm.training_data.sets import LabelledRows
from oocgbm.training_data.targets import ColumnReader, RangeValues, Targets, cut_rows
from oocgbm.trees.batch import TreeBatch, TreeSpec
from oocgbm.trees.export import export_tree
from oocgbm.trees.fixed_point import TreeScales, choose_scales
from oocgbm.trees.nodes import GrownTrees, Round
from oocgbm.trees.quantisation import quantised_scales
from oocgbm.trees.settings import TreeSettings

# After running out of GPU memory, the next plan gets at most this share of what the last one held.
_SHARE_AFTER_SHORTAGE = 0.8
# A modest machine checksums this many bytes a second, in RAM (True) and on a GPU (False).
_CHECK_RATES = {True: 5e9, False: 50e9}


class Trainer:
    """Trains a run's models on one device. `training_protocol.Training` says what each method does."""

    def __init__(self, spec: RunSpec, resources: Resources, caches: Sequence[TileCache]) -> None:
        """Set up the trainer. `caches` has a cache of bins for the training data and one for each validation set."""
        self._whole, self._resources, self._caches, self._device = spec, resources, caches, caches[0].device
        self._spec, self._numbers = spec, list(range(len(spec.models)))
        """The run with only the models that have not stopped, and the numbers that they have in the `_whole` run."""
        self.name, self.activate, self.reselecting = self._device.name, self._device.activate, self._device.reselecting
        self._traffic, self._peak_bytes = Traffic(), 0
        self._stack = contextlib.ExitStack()
        self._running: Engine | None = None
        self._most_gpu_bytes: int | None = None
        self.take_share(Share(), has_earlier_trees=False)

    def take_share(self, share: Share, has_earlier_trees: bool) -> None:
        """Plan from here on for only this worker's `share`. `has_earlier_trees` says if `start` has trees to add."""
        self._share, self._workload = (
            share,
            self._whole.workload().of_share(share, has_earlier_trees or self._whole.drops_trees),
        )

    def plan(self, sizes: WorkingSizes | None, is_short_of_memory: bool = False) -> WorkingSizes:
        TileCache.empty_idle()
        if is_short_of_memory:
            self._most_gpu_bytes = int(_SHARE_AFTER_SHORTAGE * self._budgets.device_bytes)
        budgets = find_budgets(self._resources, self._device, self._caches)
        self._device_limit = sys.maxsize  # By default, a card's budget leaves some of its memory free anyway.
        if budgets.gpu_bytes and (self._resources.gpu_memory or budgets.is_integrated):
            self._device_limit = budgets.gpu_bytes
            budgets = dataclasses.replace(budgets, gpu_bytes=plannable_bytes(self._device, budgets.gpu_bytes))
        if budgets.gpu_bytes and self._most_gpu_bytes:
            budgets = dataclasses.replace(budgets, gpu_bytes=min(budgets.gpu_bytes, self._most_gpu_bytes))
        self._design = design_in_team(self._share, self._workload, budgets, sizes)
        self._budgets: Budgets = budgets
        return self._design.sizes

    def expect(self, rounds: int) -> list[Expectation]:
        return [expect(self._resources, self._design, self._budgets, self._caches, rounds)]

    def start(self, rounds: Sequence[RoundTrees], mode_state: ModeState) -> None:
        spec, sets = self._whole, self._whole.data.sets
        scoring_tables = self._workload.tables[len(sets) :]  # See `Workload.of_share`.
        caches = [*self._caches, *(TileCache(table.store, self._device) for table in scoring_tables)]
        self._keep_to_budget()
        opening = open_engine(spec, self._resources, self._share, self._design, caches, self._traffic)
        engine = self._stack.enter_context(opening)
        self._spec, self._numbers = spec, list(range(len(spec.models)))
        self._strategies, self._round = spec.new_strategies(), len(rounds)
        self._keep(engine, [not rounds or rounds[-1][model.trees.start] is not None for model in spec.models])
        for rows, number in zip((engine.training, *engine.others), [*range(len(sets)), 0], strict=False):
            rows.fill("scores", list(self._starting_scores(number)))
        lines = [line for number in self._numbers for line in spec.models[number].trees]
        own_rounds = [cast(list[Tree], [trees[line] for line in lines]) for trees in rounds]
        engine.mode.start(self._replay(engine, own_rounds, mode_state))
        engine.coupled = coupled_loss(self._spec, engine, mode_state)
        self._running = engine

    def _keep_to_budget(self) -> None:
        """Limit the device's memory until the trainer stops. Drop the bins on it if they might be in the way.

        A buffer cannot move, so the gaps between an earlier run's bins may be of no use to this one.
        """
        plan = self._design.plan
        room = self._stack.enter_context(keeping_to(self._device, plan.device_bytes, self._device_limit))
        pairs = zip(self._caches, plan.tables, strict=False)
        kept = sum(min(cache.held_bytes(Tier.DEVICE), table.bin_bytes(Tier.DEVICE)) for cache, table in pairs)
        if plan.device_bytes - kept > room:
            for cache in self._caches:
                cache.pages.clear()
                cache.chunks.replace([shelf for shelf in cache.chunks if shelf.tier != Tier.DEVICE])

    def _replay(self, engine: Engine, rounds: Sequence[list[Tree]], mode_state: ModeState) -> EarlierRounds:
        """Add the earlier trees to the scores. Return the rounds, with any trees left for the mode to add."""
        spec = self._spec
        earlier = replay_rounds(spec, self._strategies, () if spec.drops_trees else rounds, mode_state)
        for rows in engine.others:
            rows.add_trees(earlier.trees_before(earlier.rounds))
        scored: ScoredRows = engine.training
        share = None
        if len(engine.others) == len(spec.data.sets):  # The last is this worker's share of the training rows.
            scored = engine.others.pop()
            share = partial(share_scores, self._share.team, scored, self._own_rows(0), engine.training)
        if spec.drops_trees:
            if not share:
                scored.add_trees(earlier.input_trees)
            engine.dropped = DroppedTrees(scored, engine.others, share)
            engine.dropped.replay(take_round(self._strategies, trees) for trees in rounds)
        elif share:
            share()
        else:
            return earlier
        return EarlierRounds(len(rounds), lambda rounds: [], [], mode_state)

    @property
    def is_started(self) -> bool:
        return self._running is not None

    def stop(self) -> None:
        self._running, self._peak_bytes = None, self.report()["peak_gpu_bytes"]
        self._stack.close()

    def boost(self, settings: RoundSettings, gradients: Sequence[np.ndarray] = ()) -> Boosted:
        engine = self._engine
        self._keep(engine, [settings[number] is not None for number in self._numbers])
        grown = self._grow_round(list(filter(None, settings)), gradients)
        failed = engine.training.overflowed | engine.mode.scanner.rows.overflowed
        trees: list[Tree | None] = [None] * self._whole.models[-1].trees.stop
        for index, (number, model) in enumerate(zip(self._numbers, self._spec.models, strict=True)):
            if index not in failed:
                lines = self._whole.models[number].trees
                trees[lines.start : lines.stop] = grown[model.trees.start : model.trees.stop]
        self._keep(engine, [index not in failed for index in range(len(self._numbers))])
        return Boosted(trees, engine.mode.state() | (engine.coupled.state() if engine.coupled else {}))

    def _keep(self, engine: Engine, goes_on: Sequence[bool]) -> None:
        """Make the `engine` forget the models that do not go on. If none goes on, the run is over anyway."""
        if all(goes_on) or not any(goes_on):
            return
        remaining = Remaining(np.flatnonzero(goes_on).tolist(), [model.trees for model in self._spec.models])
        self._spec = self._spec.with_models(remaining.of(self._spec.models))
        self._numbers, self._strategies = remaining.of(self._numbers), remaining.of(self._strategies)
        engine.keep_models(self._spec, remaining)

    def _grow_round(self, settings: Sequence[TreeSettings], gradients: Sequence[np.ndarray]) -> list[Tree]:
        mode, training, models = self._engine.mode, self._engine.training, self._spec.models
        if dropped := self._engine.dropped:
            dropped.drop(self._strategies)
            if dropped.has_new_scores:
                training.advance()
        if gradients:
            pairs = zip(gradients, models, strict=True)
            training.set_gradients(_spread(own, model.rows, training) for own, model in pairs)
        if coupled := self._engine.coupled:
            coupled.begin_round(self._model_round)
        if self._spec.refitted_trees:
            return self._refit(settings)
        mode.begin_round([own.sampling for own in settings], self._round, partial(self._batches, settings))
        thin_rows(mode.scanner.rows, settings, self._model_round, self._spec.data.sets[0].queries)
        features = [
            own.sampling.features_of_tree(candidates, number)
            for model, own, candidates in zip(models, settings, mode.candidates, strict=True)
            for number in self._tree_numbers(model)
        ]
        if len(forced := self._spec.constraints.forced_features):
            draws = (settings[model].sampling.feature_fraction < 1 for model in training.model_of_tree)
            features = [np.union1d(own, forced) if drew else own for own, drew in zip(features, draws, strict=True)]
        grown: list[GrownTrees] = []
        trees: list[Tree] = []
        for batch in self._batches(settings, mode.scanner.rows, features, mode.shares_scans):
            grown.append(mode.grow(batch))
            trees += self._export(grown[-1])

        node_values = np.zeros((len(trees), max(some.nodes.widest for some in grown)))
        node_leaves = (line for some in grown for line in some.node_leaves)
        effects = take_round(self._strategies, trees)
        additions = (tree for effect in effects for tree in effect.additions)
        for line, leaves, added in zip(node_values, node_leaves, additions, strict=True):
            line[: len(leaves)] = added.leaf_value[leaves]
        done = Round(grown, node_values)
        for rows in self._engine.others:
            rows.add_trees([FinishedTrees.of_round(done)])
        mode.end_round(done)
        if dropped:
            dropped.end_round(effects)
        self._round += 1
        return trees

    def evaluate(self, probes: Sequence[Probe]) -> list[Scores]:
        place, models, constants = self._engine.workplace, self._whole.models, self._engine.metric_constants
        return [
            self._probed(probe).evaluate(models[probe.model].metrics, place, constants.setdefault(probe, {}))
            for probe in probes
        ]

    def scores(self, probe: Probe) -> np.ndarray:
        return self._probed(probe).whole_scores()

    def verify(self) -> None:
        for held in self._caches:
            held.verify()
        if self._running:
            self._running.mode.verify()
            for rows in self._running.others:
                rows.verify()
            if self._running.dropped:
                self._running.dropped.verify()

    def seconds_to_verify(self) -> float:
        return sum(held.held_bytes(Tier.DEVICE) for held in self._caches) / _CHECK_RATES[self._device.is_host]

    def report(self) -> dict[str, Any]:
        return {
            "device": self._device.kind,
            "device_name": self.name,
            **dataclasses.asdict(self._traffic),
            "peak_gpu_bytes": max(self._peak_bytes, self._device.peak_bytes),
        }

    @property
    def _engine(self) -> Engine:
        assert self._running is not None
        return self._running

    @property
    def _model_round(self) -> int:
        """The next round's number, counting `input_model`'s rounds too, so that no random draw is repeated."""
        return self._spec.input_rounds + self._round

    def _tree_numbers(self, model: ModelSpec) -> range:
        """Return the indices that the next round's trees will have among all the trees of `model`."""
        return range(self._model_round * len(model.trees), (self._model_round + 1) * len(model.trees))

    def _own_rows(self, number: int) -> range:
        return self._share.rows[number] if self._share.rows else range(self._spec.data.sets[number].store.rows)

    def _rows_of(self, probe: Probe) -> LabelledRows:
        model = self._whole.models[probe.model]
        if probe.validation:
            return model.sets[probe.validation]
        rows = model.held_out if probe.held_out and model.held_out is not None else model.rows
        return model.sets[0]._replace(rows=rows)

    def _starting_scores(self, number: int) -> Iterator[ColumnReader]:
        """Yield a reader of the initial scores of data set `number` (0 is training), for each class of each model."""
        for model, strategy in zip(self._spec.models, self._strategies, strict=True):
            targets = model.sets[number].targets
            for line, score in enumerate(strategy.starting_scores):
                yield partial(_initial_scores, targets, score, line)

    def _probed(self, probe: Probe) -> ProbedRows:
        engine, (validation, number, held_out, is_for_gradients) = self._engine, probe
        model = self._numbers.index(number)
        if engine.dropped and is_for_gradients:
            engine.dropped.drop(self._strategies)
        if not validation:
            (engine.dropped or engine.mode).update_training_scores()
        rows, lines = (engine.training, *engine.others)[validation], self._spec.models[model].trees
        divisor = self._strategies[model].divisor(self._model_round)
        selected_line = model + len(self._spec.models) * held_out
        return ProbedRows(rows, lines, model, selected_line, self._own_rows(validation), self._rows_of(probe), divisor)

    def _batches(
        self, settings: Sequence[TreeSettings], rows: TrainingRows, features: Sequence[np.ndarray], shares: bool = True
    ) -> list[TreeBatch]:
        """Unless it `shares` scans, a batch has the trees of only one model."""
        constraints, specs, is_quantised = self._spec.constraints, [], settings[0].quantisation is not None
        scales = [] if is_quantised else choose_scales(rows.exponent_counts)
        largest = rows.largest_gradients() if is_quantised else np.empty(0)
        for model, own in zip(self._spec.models, settings, strict=True):
            bag = own.sampling.bag(self._model_round)
            for tree, number in zip(model.trees, self._tree_numbers(model), strict=True):
                if own.quantisation:
                    rule = own.quantisation.rule(largest[tree], own.sampling.rounding_key(number))
                    specs.append(TreeSpec(own, quantised_scales(rule), features[tree], bag, number, rule))
                else:
                    specs.append(TreeSpec(own, scales[tree], features[tree], bag, number))
        step, runs = self._engine.trees_at_once, [rows.trees] if shares else map(rows.trees_of, rows.models)
        cuts = (run[first : first + step] for run in runs for first in range(0, len(run), step))
        return [TreeBatch(trees, specs, constraints) for trees in cuts]

    def _refit(self, settings: Sequence[TreeSettings]) -> list[Tree]:
        spec, rows, (model,) = self._spec, self._engine.training, self._spec.models
        trees = [spec.refitted_trees[number] for number in self._tree_numbers(model)]
        batches = self._batches(settings, rows, [model.usable_features] * len(trees))
        refitted = refit_round(rows, batches, trees, spec.refit_decay_rate)
        self._round += 1
        return refitted

    def _export(self, grown: GrownTrees) -> list[Tree]:
        scanner, batch = self._engine.mode.scanner, grown.nodes.batch
        rows, unapplied, scales = scanner.rows, Junctions.of(grown.nodes, grown.unapplied), batch.scale_table("leaf")
        totals = rows.sum_leaves(scanner.router, unapplied, batch.trees, grown.node_leaves, scales, is_last=True)
        trees, unquantised = [], _unquantised_totals(scanner, grown, unapplied)
        for line, index in enumerate(batch.trees):
            model = rows.model_of_tree[index]
            quantile = self._spec.models[model].objective.quantile
            renewed = leaf_quantiles(rows, grown, line, quantile) if quantile and len(grown.inner[line]) else None
            shrinkage = self._strategies[model].shrinkage(batch.specs[index].settings.learning_rate)
            trees.append(
                export_tree(grown, line, totals[line], rows.features, shrinkage, renewed, unquantised.get(line))
            )
        return trees


def _unquantised_totals(
    scanner: Scanner, grown: GrownTrees, applied: Junctions
) -> dict[int, tuple[np.ndarray, TreeScales]]:
    """Return, by line, the leaves' true totals and their scales, for the trees under `quant_train_renew_leaf`."""
    batch, rows = grown.nodes.batch, scanner.rows
    settings = (spec.settings.quantisation for spec in batch.own_specs)
    if not (lines := [line for line, own in enumerate(settings) if own and own.quant_train_renew_leaf]):
        return {}
    scales = choose_scales(rows.exponent_counts[batch.trees.start : batch.trees.stop])
    table = np.array([[scale.leaf for scale in own] for own in scales], np.float32)
    none = applied.take(np.empty(0, np.int64))
    totals = rows.sum_leaves(scanner.router, none, batch.trees, grown.node_leaves, table, True, unquantised=True)
    return {line: (totals[line], scales[line]) for line in lines}


def _spread(gradients: np.ndarray, selection: RowSelection, rows: TrainingRows) -> RangeValues:
    """Yield (row range, gradients) for all of `rows`, given `gradients` for only the `selection`. Other rows get 0."""
    pairs = gradients.view(np.uint64)[..., 0]
    for part in (part for span in rows.plan.spans for part in cut_rows(span)):
        own = pairs[:, selection.count_before(part.start) : selection.count_before(part.stop)]
        if own.shape[1] < len(part):
            own, selected = np.zeros((len(own), len(part)), np.uint64), own
            own[:, selection.mask(part.start, part.stop)] = selected
        yield part, own[..., None].view(np.float32)


def _initial_scores(targets: Targets, constant: float, line: int, start: int, stop: int) -> np.ndarray:
    if targets.init_scores:
        return targets.init_scores(start, stop)[:, line] + constant
    return np.full(stop - start, constant)
