"""Takes the trees that dart drops out of the rows' scores, and puts them back with their new weights.

Each step walks just those trees, and so reads just their features. Sums of floats depend on their order, so a trainer
that starts again repeats every step.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence

from oocgbm.boosting.strategies import DroppedRound, RoundEffect, Strategy
from oocgbm.model import Tree
from oocgbm.scan.finished_trees import trees_of_rounds
from oocgbm.scan.remaining import Remaining
from oocgbm.scan.row_tables import ScoredRows

# Trees are added once they have this many leaves, which take about 100 MB in their several forms.
_MOST_LEAVES_OWED = 1 << 19

_ByModel = Sequence[Sequence[Sequence[Tree]]]
"""For each model, some rounds of trees, each with a tree for each class."""


class _OwedTrees:
    """Rounds of trees that are still to be added to the scores of some `tables`, which then takes one read."""

    def __init__(self, tables: Sequence[ScoredRows], training: ScoredRows) -> None:
        self._tables, self._features = tables, training.features
        self._rounds: list[list[Tree]] = []
        self._leaves = 0

    def append(self, by_model: _ByModel) -> None:
        for own in itertools.zip_longest(*by_model) if self._tables else ():
            # A model that has fewer rounds than the others adds 0.
            idle = [] if all(own) else [tree.scaled(0.0) for tree in next(filter(None, own))]
            self._rounds.append([tree for trees in own for tree in trees or idle])
            self._leaves += sum(tree.num_leaves for tree in self._rounds[-1])
            if self._leaves >= _MOST_LEAVES_OWED:
                self.settle()

    def settle(self) -> None:
        trees, self._rounds, self._leaves = trees_of_rounds(self._rounds, self._features), [], 0
        for rows in self._tables:
            rows.add_trees(trees)


class DroppedTrees:
    """Applies dart's changes to the scores of the `training` rows and of the `validation` sets."""

    def __init__(
        self, training: ScoredRows, validation: Sequence[ScoredRows], share: Callable[[], None] | None = None
    ) -> None:
        """A worker that owns only some features cannot walk trees on the rows that it trains on.

        It passes its share of those rows as `training`, and as `share` a function that gathers all workers' scores.
        """
        self._training, self._validation = _OwedTrees([training], training), _OwedTrees(validation, training)
        self._rows, self._share = training, share
        self._is_behind = self._has_dropped = self.has_new_scores = False

    def replay(self, rounds: Iterable[Sequence[RoundEffect]]) -> None:
        """Repeat what the finished `rounds`, each with an effect for each model, did to the scores."""
        for effects in rounds:
            additions = [[effect.additions] for effect in effects]
            self._training.append(_of_dropped(effects, lambda dropped: _negated(dropped.before)))
            self._training.append(additions)
            self._validation.append(additions)
            self._put_back(effects)
        self._validation.settle()
        self._is_behind = True
        self.update_training_scores()

    def drop(self, strategies: Sequence[Strategy]) -> None:
        """Take the trees that the next round drops out of the training scores, unless that has been done."""
        if not self._has_dropped:
            dropped = [list(map(_negated, strategy.dropped_trees())) for strategy in strategies]
            self._training.append(dropped)
            self._has_dropped, self._is_behind = True, self._is_behind or any(dropped)
            self.update_training_scores()

    def end_round(self, effects: Sequence[RoundEffect]) -> None:
        """Put the dropped trees back. On the training rows that waits, to share a read with the next `drop`."""
        if self._share:
            self._training.append([[effect.additions] for effect in effects])
        self._put_back(effects)
        self._validation.settle()
        self._is_behind = any(effect.dropped for effect in effects)
        self._has_dropped = self.has_new_scores = False

    def update_training_scores(self) -> None:
        """Add all waiting trees to the training scores. If there were any, `has_new_scores` is set for this round."""
        if self._is_behind:
            self._training.settle()
            if self._share:
                self._share()
            self._is_behind, self.has_new_scores = False, True

    def keep_models(self, remaining: Remaining) -> None:
        """Add the waiting trees while their lines are still there. Call this before the tables forget any model."""
        self._training.settle()
        if self._share:
            self._rows.keep_models(remaining)

    def verify(self) -> None:
        """Run the self-check on a worker's share of the training rows, which nothing else holds."""
        if self._share:
            self._rows.verify()

    def _put_back(self, effects: Sequence[RoundEffect]) -> None:
        self._training.append(_of_dropped(effects, lambda dropped: dropped.after))
        self._validation.append(_of_dropped(effects, lambda dropped: list(map(_change, dropped.before, dropped.after))))


def _of_dropped(effects: Sequence[RoundEffect], trees_of: Callable[[DroppedRound], Sequence[Tree]]) -> _ByModel:
    return [list(map(trees_of, effect.dropped)) for effect in effects]


def _negated(trees: Sequence[Tree]) -> list[Tree]:
    return [tree.scaled(-1.0) for tree in trees]


def _change(before: Tree, after: Tree) -> Tree:
    return dataclasses.replace(after, leaf_value=after.leaf_value - before.leaf_value)
