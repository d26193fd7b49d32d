"""What a round's trees mean for one model in training: the only one, or a fold's."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from oocgbm.model import Tree


class Taken(NamedTuple):
    additions: list[Tree]
    """For each class, what the round adds to the scores."""
    kept: list[Tree]
    """What the model gets."""


@dataclasses.dataclass
class Learner:
    averages: Sequence[float]
    """The best constant score of each class."""
    initial_scores: Sequence[float]
    is_first: bool
    """Whether the model has no trees yet."""
    is_forest: bool = False
    """Then each tree starts from the initial scores, and the scores are the trees' sum, to be averaged."""
    draws: bool = False
    """Whether a round may find a split where the one before, with another draw, found none."""
    is_finished: bool = False

    @property
    def starting_scores(self) -> Sequence[float]:
        return [0.0] * len(self.averages) if self.is_forest else self.initial_scores

    def take(self, trees: Sequence[Tree]) -> Taken:
        """Unless rounds draw, one without a split ends the training, and is kept only if it is the first."""
        if self.is_forest:
            whole = list(map(_with_bias, self._with_constants(trees), self.initial_scores))
            return Taken(whole, whole)
        is_first, goes_on = self.is_first, self.draws or any(tree.num_leaves > 1 for tree in trees)
        keeps = not self.is_finished and (goes_on or is_first)
        self.is_first, self.is_finished = False, self.is_finished or not goes_on
        if not keeps:
            return Taken([dataclasses.replace(tree, leaf_value=np.zeros(tree.num_leaves)) for tree in trees], [])
        if not is_first:
            return Taken(list(trees), list(trees))
        additions = self._with_constants(trees)
        return Taken(additions, list(map(_with_bias, additions, self.initial_scores)))

    def _with_constants(self, trees: Sequence[Tree]) -> list[Tree]:
        """A tree without a split takes the scores to the best constant."""
        return [
            dataclasses.replace(tree, leaf_value=np.array([average - initial]), shrinkage=1.0)
            if tree.num_leaves == 1
            else tree
            for tree, average, initial in zip(trees, self.averages, self.initial_scores, strict=True)
        ]


def take_round(learners: Sequence[Learner], trees: Sequence[Tree]) -> list[Taken]:
    """`trees` has one for each class of each learner."""
    classes = len(trees) // len(learners)
    return [learner.take(trees[index * classes :][:classes]) for index, learner in enumerate(learners)]


def _with_bias(tree: Tree, bias: float) -> Tree:
    """A model has no initial score of its own: its first trees carry it."""
    if bias == 0:
        return tree
    values = {"leaf_value": tree.leaf_value + bias, "internal_value": tree.internal_value + bias}
    return dataclasses.replace(tree, **values, shrinkage=1.0)
