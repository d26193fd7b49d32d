"""The models that stay when others stop training. An engine then closes the gaps, and knows only these."""

import itertools
from collections.abc import Iterable, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def tree_ranges(classes: Iterable[int]) -> list[range]:
    """Return where each model's trees lie among those of a round, given how many each model has."""
    return list(itertools.starmap(range, itertools.pairwise(itertools.accumulate(classes, initial=0))))


class Remaining:
    """Some of an engine's `models`, and their `trees` of a round, by the numbers that they have had so far."""

    def __init__(self, models: Sequence[int], trees_by_model: Sequence[range]) -> None:
        self.models, self._before = list(models), len(trees_by_model)
        self.trees = [tree for model in models for tree in trees_by_model[model]]
        self.new_trees = tree_ranges(len(trees_by_model[model]) for model in models)

    def of(self, by_model: Sequence[Item]) -> list[Item]:
        return [by_model[model] for model in self.models]

    def of_trees(self, by_tree: Sequence[Item]) -> list[Item]:
        return [by_tree[tree] for tree in self.trees]

    def lines(self, count: int) -> list[int]:
        """Return which of `count` lines stay, if those are one or more runs with a line for each model."""
        return [first + model for first in range(0, count, self._before) for model in self.models]

    def renumbered(self, models: set[int]) -> set[int]:
        return {new for new, old in enumerate(self.models) if old in models}
