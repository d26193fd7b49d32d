"""Reads and changes the leaf values and the order of a finished model's trees."""

import dataclasses
import math
import operator

import numpy as np

from oocgbm.errors import ParameterError
from oocgbm.model.ensemble import Model
from oocgbm.model.tree import Tree
from oocgbm.params.lightgbm_random import short_draws

_SHUFFLE_SEED = 17


def leaf_output(model: Model, tree_id: int, leaf_id: int) -> float:
    return float(_tree_with(model, tree_id, leaf_id).leaf_value[leaf_id])


def set_leaf_output(model: Model, tree_id: int, leaf_id: int, value: float) -> None:
    tree = _tree_with(model, tree_id, leaf_id)
    if not math.isfinite(value):
        raise ParameterError(f"the output of a leaf must be a finite number, not {value}")
    # Copy the tree, since other models and predictors may share it.
    values = np.array(tree.leaf_value, np.float64)
    values[leaf_id] = value
    model.trees[tree_id] = dataclasses.replace(tree, leaf_value=values)


def shuffle_rounds(model: Model, start: int, stop: int) -> None:
    """Shuffle the rounds [start, stop) in place. The order is LightGBM's, which uses the same seed every time."""
    stop = min(stop, model.rounds) if stop > 0 else model.rounds
    size, draws = model.trees_per_round, short_draws(_SHUFFLE_SEED)
    rounds = [model.trees[first : first + size] for first in range(0, len(model.trees), size)]
    for place in range(max(start, 0), stop - 1):
        other = place + 1 + next(draws) % (stop - place - 1)
        rounds[place], rounds[other] = rounds[other], rounds[place]
    model.trees[:] = [tree for trees in rounds for tree in trees]


def _tree_with(model: Model, tree_id: int, leaf_id: int) -> Tree:
    if not 0 <= operator.index(tree_id) < len(model.trees):
        raise ParameterError(f"there is no tree {tree_id}: the model has {len(model.trees)}, numbered from 0")
    tree = model.trees[tree_id]
    if not 0 <= operator.index(leaf_id) < tree.num_leaves:
        raise ParameterError(f"there is no leaf {leaf_id}: tree {tree_id} has {tree.num_leaves}, numbered from 0")
    return tree
