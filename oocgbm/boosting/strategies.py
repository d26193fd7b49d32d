"""How a model's trees combine: boosted (`gbdt`, `dart`) or averaged (`rf`). Each model has one `Strategy`."""

import dataclasses
import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from oocgbm.boosting.dropout import DropDraws, Dropout
from oocgbm.model import Tree


class DroppedRound(NamedTuple):
    """An earlier round that was left out while a new one was grown, with its trees before and after that."""

    age: int
    """How many rounds before the new one it is."""
    before: list[Tree]
    after: list[Tree]


class RoundEffect(NamedTuple):
    """What one round adds to a model, and to the scores of that model's rows."""

    additions: list[Tree]
    """For each class, the tree that is added to the rows' scores."""
    kept: list[Tree]
    """The trees that are added to the model."""
    dropped: Sequence[DroppedRound] = ()


@dataclasses.dataclass
class Strategy(ABC):
    """What differs between values of `boosting`: the scores that gradients use, the shrinkage, and the trees kept."""

    averages_trees: ClassVar[bool]
    drops_trees: ClassVar[bool] = False

    best_constants: list[float]
    """For each class, the constant score with the least loss."""
    initial_scores: list[float]
    is_empty: bool
    is_random: bool
    """Whether rounds sample rows or features. If so, a round that finds no split does not end training."""
    dropout: Dropout
    is_finished: bool = False

    @property
    @abstractmethod
    def starting_scores(self) -> list[float]:
        """For each class, the score of every row before the first tree."""

    @property
    @abstractmethod
    def fixed_scores(self) -> list[float] | None:
        """For each class, a constant score at which gradients are always computed, or None to use each row's score."""

    @abstractmethod
    def shrinkage(self, learning_rate: float) -> float:
        """Return the factor on a new tree's leaf values."""

    @abstractmethod
    def divisor(self, rounds: int) -> int:
        """Return what the rows' scores are divided by, after this many rounds, to give the model's raw scores."""

    @abstractmethod
    def take(self, trees: Sequence[Tree]) -> RoundEffect:
        """Take a round's new trees, one for each class, and return what to add to the scores and to the model."""

    def dropped_trees(self) -> list[list[Tree]]:
        """Return the earlier rounds that are left out of the scores while the next round is grown."""
        return []

    def _with_constants(self, trees: Sequence[Tree]) -> list[Tree]:
        """Return `trees`, with each one-leaf tree's value set to its class's `best_constants` - `initial_scores`."""
        return [
            dataclasses.replace(tree, leaf_value=np.array([best - initial]), shrinkage=1.0)
            if tree.num_leaves == 1
            else tree
            for tree, best, initial in zip(trees, self.best_constants, self.initial_scores, strict=True)
        ]


class GradientBoosting(Strategy):
    """The strategy of `boosting=gbdt`: each tree corrects the sum of the trees before it."""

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
        """A round with no split ends training unless `is_random`. Its trees are then dropped, except in round one."""
        is_first, goes_on = self.is_empty, self.is_random or any(tree.num_leaves > 1 for tree in trees)
        keeps = not self.is_finished and (goes_on or is_first)
        self.is_empty, self.is_finished = False, self.is_finished or not goes_on
        if not keeps:
            return RoundEffect([dataclasses.replace(tree, leaf_value=np.zeros(tree.num_leaves)) for tree in trees], [])
        if not is_first:
            return RoundEffect(list(trees), list(trees))
        additions = self._with_constants(trees)
        return RoundEffect(additions, list(map(_with_bias, additions, self.initial_scores)))


@dataclasses.dataclass
class Dart(GradientBoosting):
    """The strategy of `boosting=dart`: each tree corrects the sum of some earlier ones, and the others then shrink."""

    drops_trees = True

    def __post_init__(self) -> None:
        self._draws, self._rounds = DropDraws(self.dropout), list[list[Tree]]()

    def shrinkage(self, learning_rate: float) -> float:
        return self._draws.shrinkage(learning_rate)

    def dropped_trees(self) -> list[list[Tree]]:
        return [] if self.is_finished else [self._rounds[index] for index in self._draws.dropped]

    def take(self, trees: Sequence[Tree]) -> RoundEffect:
        """After a round with no split, nothing makes up for the dropped trees, so they come back as they were."""
        rounds, dropped, shrinkage = self._rounds, [], trees[0].shrinkage
        remainder = self._draws.remainder(shrinkage) if any(tree.num_leaves > 1 for tree in trees) else 1.0
        for index, before in zip(self._draws.dropped, self.dropped_trees(), strict=False):
            rounds[index] = [tree.scaled(remainder) for tree in before]
            dropped.append(DroppedRound(len(rounds) - index, before, rounds[index]))
        effect = super().take(trees)
        if effect.kept:
            rounds.append(effect.kept)
            self._draws.add_round(shrinkage, remainder)
        return effect._replace(dropped=dropped)


class RandomForest(Strategy):
    """The strategy of `boosting=rf`: every tree is fitted at the initial scores, and the model is their mean."""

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


class Refit(GradientBoosting):
    """The strategy of a refit, whose trees are whole already: they hold their initial scores, and none is dropped."""

    def take(self, trees: Sequence[Tree]) -> RoundEffect:
        return RoundEffect(list(trees), list(trees))


class ForestRefit(RandomForest):
    """The strategy of a refit of a random forest. As in LightGBM, every tree is fitted at the score 0."""

    @property
    def fixed_scores(self) -> list[float]:
        return self.starting_scores

    def take(self, trees: Sequence[Tree]) -> RoundEffect:
        return RoundEffect(list(trees), list(trees))


REFITS: dict[str, type[Strategy]] = {"gbdt": Refit, "rf": ForestRefit}
STRATEGIES: dict[str, type[Strategy]] = {"gbdt": GradientBoosting, "dart": Dart, "rf": RandomForest}


def take_round(strategies: Sequence[Strategy], trees: Sequence[Tree]) -> list[RoundEffect]:
    """Pass a round's `trees`, which are in model order, to each model's `Strategy.take`, and return the results."""
    rest = iter(trees)
    return [strategy.take(list(itertools.islice(rest, len(strategy.initial_scores)))) for strategy in strategies]


def _with_bias(tree: Tree, bias: float) -> Tree:
    """Add an initial score to a tree's values, since a model file has no other place for it."""
    if bias == 0:
        return tree
    values = {"leaf_value": tree.leaf_value + bias, "internal_value": tree.internal_value + bias}
    return dataclasses.replace(tree, **values, shrinkage=1.0)
