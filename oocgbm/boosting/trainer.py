"""One round of boosting: gradients, trees, scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from oocgbm.boosting.batch import Batch
from oocgbm.boosting.engine import Engine
from oocgbm.boosting.fixed_point import choose_scales
from oocgbm.boosting.job import most_leaves
from oocgbm.boosting.nodes import GrownTree, Round
from oocgbm.boosting.rows import TrainingRows
from oocgbm.boosting.sampling import bag_of_round, features_of_tree
from oocgbm.boosting.tree_export import add_bias, export_tree
from oocgbm.model import Model, Tree
from oocgbm.params import Params
from oocgbm_kernels.rules import EPSILON, SplitRules


def split_rules(params: Params) -> SplitRules:
    return SplitRules(
        lambda_l1=float(params.lambda_l1),
        lambda_l2=float(params.lambda_l2),
        max_delta_step=float(params.max_delta_step),
        path_smooth=float(params.path_smooth) if params.path_smooth > EPSILON else 0.0,
        min_gain=float(params.min_gain_to_split),
        min_hessian=float(params.min_sum_hessian_in_leaf),
        min_rows=params.min_data_in_leaf,
    )


@dataclass
class Learner:
    """One model in training: the only one, or a fold's."""

    model: Model
    averages: Sequence[float]
    """The best constant score of each class."""
    initial_scores: Sequence[float]
    is_finished: bool = False

    def take(self, trees: list[Tree]) -> list[np.ndarray]:
        """Adds a round's trees to the model. Returns what each leaf adds to the scores.

        A round without a split ends the training, and is kept only if it is the first.
        """
        is_first, has_splits = not self.model.trees, any(tree.num_leaves > 1 for tree in trees)
        keeps = not self.is_finished and (has_splits or is_first)
        self.is_finished |= not has_splits
        if not keeps:
            return [np.zeros(tree.num_leaves) for tree in trees]
        additions = []
        for tree, average, initial in zip(trees, self.averages, self.initial_scores, strict=True):
            if is_first and tree.num_leaves == 1:
                tree.leaf_value[0], tree.shrinkage = average - initial, 1.0
            additions.append(tree.leaf_value.copy())
            add_bias(tree, initial if is_first else 0.0)
        self.model.trees.extend(trees)
        return additions


class Trainer:
    """Adds trees to the learners' models, and keeps the scores up to date with them."""

    def __init__(self, engine: Engine, learners: Sequence[Learner], store_rows: int) -> None:
        self._engine, self._growth, self._learners, self._store_rows = engine, engine.growth, learners, store_rows
        self._classes = engine.training.objective.classes
        self._round = 0
        constants = [partial(_constant, score) for learner in learners for score in learner.initial_scores]
        for rows in (engine.training, *engine.validation):
            rows.fill("scores", constants)
        if engine.growth.scanner.rows is engine.training:
            engine.training.advance()

    def boost(self, params: Params) -> bool:
        """Runs one round. Returns whether any learner can go on."""
        growth, classes = self._growth, self._classes
        growth.begin_round(params, self._round, partial(self._batches, params))
        features = [
            features_of_tree(params, candidates, self._round * classes + index)
            for candidates in growth.candidates
            for index in range(classes)
        ]
        grown: list[GrownTree] = []
        trees: list[Tree] = []
        for batch in self._batches(params, growth.scanner.rows, features):
            grown += (new := growth.grow(batch))
            trees += self._export(new, batch, params.learning_rate)

        node_values = np.zeros((len(trees), max(len(tree.nodes) for tree in grown)))
        for first, learner in zip(range(0, len(trees), classes), self._learners, strict=True):
            for index, additions in enumerate(learner.take(trees[first : first + classes]), first):
                node_values[index, : len(grown[index].nodes)] = additions[grown[index].leaf_of_each_node]
        done = Round(grown, node_values)
        for rows in self._engine.validation:
            rows.add_rounds([done])
        growth.end_round(done)
        self._round += 1
        return not all(learner.is_finished for learner in self._learners)

    def _batches(self, params: Params, rows: TrainingRows, features: Sequence[np.ndarray]) -> list[Batch]:
        limits = (most_leaves(params, self._store_rows), params.max_depth)
        shared = (
            choose_scales(rows.exponent_counts),
            features,
            *limits,
            bag_of_round(params, self._round),
            split_rules(params),
        )
        step = self._engine.trees_at_once
        return [Batch(rows.trees[first : first + step], *shared) for first in rows.trees[::step]]

    def _export(self, grown: list[GrownTree], batch: Batch, learning_rate: float) -> list[Tree]:
        scanner, scales = self._growth.scanner, [batch.scales[tree] for tree in batch.trees]
        leaf_scales = np.array([[scale.leaf for scale in pair] for pair in scales], np.float32)
        totals = scanner.rows.sum_leaves(scanner.bins, grown, batch.trees, leaf_scales)
        return [
            export_tree(*parts, batch.rules, scanner.rows.features, learning_rate)
            for parts in zip(grown, totals, scales, strict=True)
        ]


def _constant(value: float, start: int, stop: int) -> np.ndarray:
    return np.full(stop - start, value)
