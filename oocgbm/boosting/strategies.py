"""How a model's trees combine: boosted (`gbdt`) or averaged (`rf`). Each class follows one model through its rounds."""

import dataclasses
import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from oocgbm.model import Tree


class RoundEffect(NamedTuple):
    """What one round's trees do to one model."""

    additions: list[Tree]
    """For each class, the tree that is added to the rows' scores."""
    kept: list[Tree]
    """The trees that are added to the model."""


@dataclasses.dataclass
class Strategy(ABC):
    """Decides the scores that gradients start from, the shrinkage, the divisor of the scores and the trees to keep."""

    averages_trees: ClassVar[bool]

    best_constants: list[float]
    """For each class, the constant score with the least loss."""
    initial_scores: list[float]
    is_empty: bool
    """Whether the model has no trees yet."""
    is_random: bool
    """Whether rounds draw rows or features, so that a round may find a split where the one before found none."""
    is_finished: bool = False

    @property
    @abstractmethod
    def starting_scores(self) -> list[float]:
        """For each class, the score of every row before the first tree."""

    @property
    @abstractmethod
    def fixed_scores(self) -> list[float] | None:
        """The scores that all gradients are computed at, or None if they are computed at the rows' own scores."""

    @abstractmethod
    def shrinkage(self, learning_rate: float) -> float:
        """Return the factor on a new tree's leaf values."""

    @abstractmethod
    def divisor(self, rounds: int) -> int:
        """Return what the rows' scores are divided by, after this many rounds, to give the model's raw scores."""

    @abstractmethod
    def take(self, trees: Sequence[Tree]) -> RoundEffect:
        """Record a round's trees, one for each class."""

    def _with_constants(self, trees: Sequence[Tree]) -> list[Tree]:
        """Give each tree that has no split the value that takes the initial score to the best constant."""
        return [
            dataclasses.replace(tree, leaf_value=np.array([best - initial]), shrinkage=1.0)
            if tree.num_leaves == 1
            else tree
            for tree, best, initial in zip(trees, self.best_constants, self.initial_scores, strict=True)
        ]


class GradientBoosting(Strategy):
    """Each tree corrects the sum of the trees before it."""

    averages_trees = False

    @property
    def starting_scores(self) -> list[float]:
        return self.initial_scores

    @property
    def fixed_scores(self) -> None:
        return None

    def shrinkage(self, learning_rate: float) -> float:
        return learning_rate

    def divisor(self, rounds: int) -> int:
        return 1

    def take(self, trees: Sequence[Tree]) -> RoundEffect:
        """Without random sampling, a round with no split ends training. It is kept only if the model is empty."""
        is_first, goes_on = self.is_empty, self.is_random or any(tree.num_leaves > 1 for tree in trees)
        keeps = not self.is_finished and (goes_on or is_first)
        self.is_empty, self.is_finished = False, self.is_finished or not goes_on
        if not keeps:
            return RoundEffect([dataclasses.replace(tree, leaf_value=np.zeros(tree.num_leaves)) for tree in trees], [])
        if not is_first:
            return RoundEffect(list(trees), list(trees))
        additions = self._with_constants(trees)
        return RoundEffect(additions, list(map(_with_bias, additions, self.initial_scores)))


class RandomForest(Strategy):
    """Every tree is fitted at the initial scores, and the model is the mean of its trees."""

    averages_trees = True

    @property
    def starting_scores(self) -> list[float]:
        return [0.0] * len(self.initial_scores)

    @property
    def fixed_scores(self) -> list[float]:
        return self.initial_scores

    def shrinkage(self, learning_rate: float) -> float:
        return 1.0

    def divisor(self, rounds: int) -> int:
        return max(rounds, 1)

    def take(self, trees: Sequence[Tree]) -> RoundEffect:
        whole = list(map(_with_bias, self._with_constants(trees), self.initial_scores))
        return RoundEffect(whole, whole)


STRATEGIES: dict[str, type[Strategy]] = {"gbdt": GradientBoosting, "rf": RandomForest}
"""The class for each value of the parameter `boosting`."""


def take_round(strategies: Sequence[Strategy], trees: Sequence[Tree]) -> list[RoundEffect]:
    """Give each model its share of a round's trees, which come in the order of the models."""
    rest = iter(trees)
    return [strategy.take(list(itertools.islice(rest, len(strategy.initial_scores)))) for strategy in strategies]


def _with_bias(tree: Tree, bias: float) -> Tree:
    """Add an initial score to a tree's values, since a model file has no other place for it."""
    if bias == 0:
        return tree
    values = {"leaf_value": tree.leaf_value + bias, "internal_value": tree.internal_value + bias}
    return dataclasses.replace(tree, **values, shrinkage=1.0)
