"""One round of boosting: gradients, trees, scores."""

from collections.abc import Sequence

import numpy as np

from oocgbm.boosting.fixed_point import TreeScales, choose_scale
from oocgbm.boosting.grower import Limits, grow_trees
from oocgbm.boosting.nodes import GrownTree
from oocgbm.boosting.objectives import Objective
from oocgbm.boosting.sampling import bag_of_round, features_of_tree, usable_features
from oocgbm.boosting.scanning import Batch, ScanningFinder
from oocgbm.boosting.setup import Run, most_leaves
from oocgbm.boosting.tree_export import add_bias, export_tree
from oocgbm.errors import InputError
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


class Trainer:
    """Appends trees to `model`, and keeps every set's scores up to date with them."""

    def __init__(self, run: Run, params: Params, objective: Objective, averages: Sequence[float], model: Model) -> None:
        self._run, self._rows, self._objective, self._model = run, run.training, objective, model
        self._averages = averages
        self._initial_scores = averages if params.boost_from_average else [0.0] * objective.trees
        self._usable = usable_features(params, self._rows.cache.store)
        self._all_usable = run.workspace.layout.mask_of(self._usable)
        for rows in (self._rows, *run.validation):
            rows.set_scores(self._initial_scores)
        self._exponent_counts = self._rows.advance(objective, None)

    def boost(self, params: Params) -> bool:
        """Runs one round. Returns False if no tree could split; then only a first round is kept."""
        scales, rules = self._scales(), split_rules(params)
        grown: list[GrownTree] = []
        trees: list[Tree] = []
        count, step = self._objective.trees, self._run.plan.trees_at_once
        for first in range(0, count, step):
            batch = self._batch(params, range(first, min(first + step, count)), scales, rules)
            finder = ScanningFinder(self._run.workspace, batch)
            new = grow_trees(finder, batch.trees, scales, rules, Limits(batch.leaves, params.max_depth))
            leaf_scales = np.array([[scale.leaf for scale in scales[tree]] for tree in batch.trees], np.float32)
            totals = self._rows.sum_leaves(new, batch.trees, leaf_scales)
            grown += new
            trees += [
                export_tree(tree, leaf_totals, scales[index], rules, self._rows.features, params.learning_rate)
                for tree, leaf_totals, index in zip(new, totals, batch.trees, strict=True)
            ]
        is_first, has_splits = not self._model.trees, any(tree.splits for tree in grown)
        if not has_splits and not is_first:
            return False
        for tree, average, initial in zip(trees, self._averages, self._initial_scores, strict=True):
            if is_first and tree.num_leaves == 1:
                tree.leaf_value[0], tree.shrinkage = average - initial, 1.0
        self._add_to_scores(grown, trees)
        for tree, initial in zip(trees, self._initial_scores, strict=True):
            add_bias(tree, initial if is_first else 0.0)
        self._model.trees.extend(trees)
        return has_splits

    def _scales(self) -> list[TreeScales]:
        if self._exponent_counts[:, :, -1].any():
            raise InputError(
                f"{self._rows.targets.name}: in round {self._model.rounds + 1} a gradient is beyond the range of "
                "float32 (3e38); scale the labels or weights down, or lower learning_rate"
            )
        return [TreeScales(*map(choose_scale, counts)) for counts in self._exponent_counts]

    def _batch(self, params: Params, trees: range, scales: list[TreeScales], rules: SplitRules) -> Batch:
        masks = []
        for tree in trees:
            chosen = features_of_tree(params, self._usable, len(self._model.trees) + tree)
            masks.append(self._all_usable if chosen is self._usable else self._run.workspace.layout.mask_of(chosen))
        leaves, bag = most_leaves(params, self._rows.targets.rows), bag_of_round(params, self._model.rounds)
        return Batch(trees, leaves, scales, np.stack(masks), bag, rules)

    def _add_to_scores(self, grown: list[GrownTree], trees: list[Tree]) -> None:
        values = np.zeros((len(trees), max(len(tree.nodes) for tree in grown)))
        for line, shape, tree in zip(values, grown, trees, strict=True):
            line[: len(shape.nodes)] = tree.leaf_value[shape.leaf_of_each_node]
        node_values = self._rows.device.put(values)
        for rows in self._run.validation:
            rows.add_trees(grown, node_values)
        self._exponent_counts = self._rows.advance(self._objective, node_values)
