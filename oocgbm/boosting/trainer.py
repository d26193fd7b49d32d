"""Runs rounds on one device: gradients, trees, scores and metrics. It can be stopped and started again at any round."""

import contextlib
import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from oocgbm.boosting.engine import Engine, open_engine
from oocgbm.boosting.evaluation import ProbedRows
from oocgbm.boosting.model_spec import Setup
from oocgbm.boosting.renewal import leaf_quantiles
from oocgbm.boosting.replay import replay_learners, share_scores
from oocgbm.boosting.strategies import take_round
from oocgbm.boosting.thinning import thin_rows
from oocgbm.boosting.training_protocol import Boosted, Probe, Scores
from oocgbm.model import Tree
from oocgbm.modes.plain import GrowthState
from oocgbm.params import Params
from oocgbm.planning.budgets import find_budgets
from oocgbm.planning.design import WorkingSizes, design_in_team, most_leaves, tables_of_share
from oocgbm.planning.estimate import Expectation, expect
from oocgbm.runtime.resources import thread_count
from oocgbm.runtime.team import Share
from oocgbm.scan.finished_trees import FinishedTrees
from oocgbm.scan.row_tables import TrainingRows
from oocgbm.selection import RowSelection
from oocgbm.streaming.plan import Budgets, Tier
from oocgbm.streaming.tile_cache import TileCache
from oocgbm.streaming.traffic import Traffic
from oocgbm.training_data.targets import Pieces, Targets, cut_into_pieces
from oocgbm.trees.batch import Batch
from oocgbm.trees.export import export_tree
from oocgbm.trees.fixed_point import choose_scales
from oocgbm.trees.node_rules import Constraints, NodeRules
from oocgbm.trees.nodes import GrownTree, Round
from oocgbm.trees.sampling import bag_of_round, features_of_tree
from oocgbm_kernels.rules import EPSILON, SplitRules

# After running out of GPU memory, the next plan gets at most this share of what the last one held.
_SHARE_AFTER_SHORTAGE = 0.8
# Bytes a second through the checksum on a modest machine, by whether they are in RAM.
_CHECK_RATES = {True: 5e9, False: 50e9}


def split_rules(params: Params) -> SplitRules:
    return SplitRules(
        lambda_l1=float(params.lambda_l1),
        lambda_l2=float(params.lambda_l2),
        max_delta_step=float(params.max_delta_step),
        path_smooth=float(params.path_smooth) if params.path_smooth > EPSILON else 0.0,
        min_gain=float(params.min_gain_to_split),
        min_hessian=float(params.min_sum_hessian_in_leaf),
        min_rows=params.min_data_in_leaf,
        cat_l2=float(params.cat_l2),
        cat_smooth=float(params.cat_smooth),
        most_left_categories=params.max_cat_threshold,
        most_one_hot_bins=params.max_cat_to_onehot,
        min_group_rows=params.min_data_per_group,
        is_monotone=int(any(params.monotone_constraints)),
    )


class Trainer:
    """`training_protocol.Training` says what each method does."""

    def __init__(self, setup: Setup, caches: Sequence[TileCache]) -> None:
        """There is a cache for each of the setup's sets."""
        self._setup, self._caches, self._device = setup, caches, caches[0].device
        self.name, self.activate, self.reselecting = self._device.name, self._device.activate, self._device.reselecting
        self._constraints = Constraints(setup.params, setup.store.features)
        self._traffic, self._peak_bytes = Traffic(), 0
        self._stack = contextlib.ExitStack()
        self._running: Engine | None = None
        self._most_gpu_bytes: int | None = None
        self.take_share(Share(), has_earlier_trees=False)

    def take_share(self, share: Share, has_earlier_trees: bool) -> None:
        """For the plans that follow."""
        self._share, self._tables = share, tables_of_share(self._setup.tables(), share, has_earlier_trees)

    def plan(self, sizes: WorkingSizes | None, is_short_of_memory: bool = False) -> WorkingSizes:
        params, training = self._setup.params, self._setup.sets[0]
        TileCache.empty_idle()
        if is_short_of_memory:
            self._most_gpu_bytes = int(_SHARE_AFTER_SHORTAGE * self._budgets.device_bytes)
        budgets = find_budgets(params, self._device, self._caches)
        if budgets.gpu_bytes and self._most_gpu_bytes:
            budgets = dataclasses.replace(budgets, gpu_bytes=min(budgets.gpu_bytes, self._most_gpu_bytes))
        shape = (self._tables, len(training.selections), training.targets.weights is not None)
        self._design = design_in_team(self._share, params, *shape, budgets, sizes)
        self._budgets: Budgets = budgets
        return self._design.sizes

    def expect(self, rounds: int) -> list[Expectation]:
        return [expect(self._setup.params, self._design, self._budgets, self._caches, rounds)]

    def start(self, rounds: Sequence[list[Tree]], growth: GrowthState) -> None:
        setup, sets = self._setup, len(self._setup.sets)
        caches = [*self._caches, *(TileCache(table.store, self._device) for table in self._tables[sets:])]
        engine = self._stack.enter_context(open_engine(setup, self._share, self._design, caches, self._traffic))
        self._learners, self._round = setup.new_learners(), len(rounds)
        earlier = replay_learners(setup, self._learners, rounds, growth)
        starts = [(score, line) for learner in self._learners for line, score in enumerate(learner.starting_scores)]
        for rows, source in zip((engine.training, *engine.others), [*setup.sets, setup.sets[0]], strict=False):
            rows.fill("scores", [partial(_initial_scores, source.targets, *start) for start in starts])
        for rows in engine.others:
            rows.add_trees(earlier.trees_before(earlier.rounds))
        if len(self._tables) > sets:
            share_scores(self._share.team, engine.others.pop(), self._own_rows(0), engine.training)
            earlier = earlier._replace(trees=lambda rounds: [], input_trees=[])
        engine.growth.start(earlier)
        self._running = engine

    @property
    def is_started(self) -> bool:
        return self._running is not None

    def stop(self) -> None:
        self._running, self._peak_bytes = None, self.report()["peak_gpu_bytes"]
        self._stack.close()

    def boost(self, params: Params, gradients: Sequence[np.ndarray] = ()) -> Boosted:
        growth, classes, training = self._engine.growth, params.num_class, self._engine.training
        if gradients:
            selections = self._setup.sets[0].selections
            training.set_gradients(_spread(*pair, training) for pair in zip(gradients, selections, strict=True))
        growth.begin_round(params, self._round, partial(self._batches, params, False))
        is_thinned = thin_rows(params, growth.scanner.rows, self._model_round)
        features = [
            features_of_tree(params, candidates, self._model_round * classes + index)
            for candidates in growth.candidates
            for index in range(classes)
        ]
        grown: list[GrownTree] = []
        trees: list[Tree] = []
        for batch in self._batches(params, is_thinned, growth.scanner.rows, features):
            grown += (new := growth.grow(batch))
            trees += self._export(new, batch, params)

        node_values = np.zeros((len(trees), max(len(tree.nodes) for tree in grown)))
        additions = (tree for taken in take_round(self._learners, trees) for tree in taken.additions)
        for line, tree, added in zip(node_values, grown, additions, strict=True):
            line[: len(tree.nodes)] = added.leaf_value[tree.leaf_of_each_node]
        done = Round(grown, node_values)
        for rows in self._engine.others:
            rows.add_trees([FinishedTrees.of_round(done)])
        growth.end_round(done)
        self._round += 1
        return Boosted(trees, growth.state())

    def evaluate(self, probes: Sequence[Probe]) -> list[Scores]:
        params, memory = self._setup.params, self._design.plan.metric_bytes
        return [self._probed(probe).evaluate(params, memory, self._share.team) for probe in probes]

    def scores(self, probe: Probe) -> np.ndarray:
        return self._probed(probe).whole_scores()

    def verify(self) -> None:
        for held in self._caches:
            held.verify(thread_count(self._setup.params))
        if self._running:
            self._running.growth.verify()
            for rows in self._running.others:
                rows.verify()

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
        """Random draws count the rounds of `input_model` too, so that continuing repeats none."""
        return self._setup.input_rounds + self._round

    def _own_rows(self, table: int) -> range:
        return self._share.rows[table] if self._share.rows else range(self._setup.sets[table].store.rows)

    def _probed(self, probe: Probe) -> ProbedRows:
        setup, engine, (validation, fold, held_out) = self._setup, self._engine, probe
        if not validation:
            engine.growth.update_training_scores()
        rows, source = (engine.training, *engine.others)[validation], setup.sets[validation]
        selection, lines = (setup.held_out if held_out else source.selections)[fold], engine.training.trees_of(fold)
        divisor = max(self._model_round, 1) if setup.params.boosting == "rf" else 1
        return ProbedRows(rows, lines, self._own_rows(validation), source, selection, divisor)

    def _batches(
        self, params: Params, is_thinned: bool, rows: TrainingRows, features: Sequence[np.ndarray]
    ) -> list[Batch]:
        limits = (most_leaves(params, self._setup.store.rows), params.max_depth)
        rules = (split_rules(params), NodeRules(params, self._constraints, self._model_round))
        drawn = bag_of_round(params, self._model_round)
        shared = (choose_scales(rows.exponent_counts), features, *limits, drawn, *rules, is_thinned)
        step = self._engine.trees_at_once
        return [Batch(rows.trees[first : first + step], *shared) for first in rows.trees[::step]]

    def _export(self, grown: list[GrownTree], batch: Batch, params: Params) -> list[Tree]:
        scanner, shrinkage = self._engine.growth.scanner, 1.0 if params.boosting == "rf" else params.learning_rate
        rows, unapplied = scanner.rows, [node for tree in grown for node in tree.unapplied]
        leaf_of = [tree.leaf_of_each_node for tree in grown]
        totals = rows.sum_leaves(scanner.bins, unapplied, batch.trees, leaf_of, batch.scale_table("leaf"), is_last=True)
        trees, quantile = [], self._setup.objective.quantile
        for tree, own, index in zip(grown, totals, batch.trees, strict=True):
            renewed = leaf_quantiles(rows, tree, quantile) if quantile and tree.splits else None
            trees.append(export_tree(tree, own, batch.scales[index], batch.rules, rows.features, shrinkage, renewed))
        return trees


def _spread(gradients: np.ndarray, selection: RowSelection, rows: TrainingRows) -> Pieces:
    """From the selected rows to all of this member's."""
    pairs = gradients.view(np.uint64)[..., 0]
    for piece in (piece for span in rows.plan.spans for piece in cut_into_pieces(span)):
        own = pairs[:, selection.count_before(piece.start) : selection.count_before(piece.stop)]
        if own.shape[1] < len(piece):
            own, selected = np.zeros((len(own), len(piece)), np.uint64), own
            own[:, selection.mask(piece.start, piece.stop)] = selected
        yield piece, own[..., None].view(np.float32)


def _initial_scores(targets: Targets, constant: float, line: int, start: int, stop: int) -> np.ndarray:
    if targets.init_scores:
        return targets.init_scores(start, stop)[:, line] + constant
    return np.full(stop - start, constant)
