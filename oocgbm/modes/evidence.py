"""Checks the trees that look-ahead guesses on a few features against the best splits among all features."""

import numpy as np

from oocgbm.runtime.faults import Mismatch
from oocgbm.scan.survey import Questions
from oocgbm.trees.nodes import GrownTrees
from oocgbm_kernels.records import NO_FEATURE, no_splits

DISAGREEMENT = "the bins that are kept at hand give other sums than the store's"

_UNKNOWN = -1


def has_searched_children(trees: GrownTrees) -> np.ndarray:
    """Return, for each node, whether it is an inner node whose children were searched for splits."""
    links = trees.nodes.links[: trees.nodes.count]
    return (links["place"] >= 0) & (links["is_searched"][links["left"]] > 0)


class Evidence:
    """The *facts* about a guess: the best splits that scans of the store have found for its nodes.

    A fact holds for the node at the same place in the next guess, if the splits above it agree with their facts. The
    others are dropped, so that at most two are kept for each leaf.
    """

    def __init__(self, masks: range) -> None:
        """Each fact keeps one of `masks`, with the features that have a valid split in its node."""
        self._all_masks = masks
        self._trees: GrownTrees | None = None
        self._facts, self._masks = no_splits(0), np.empty(0, np.int64)
        self.missed = np.empty(0, np.int64)
        """For each node whose fact is a better split than the guess, the feature of that split."""
        self.winners = self.missed
        """The distinct features of the facts that matter. The next guess needs them all copied."""

    def review(self, trees: GrownTrees) -> None:
        """Compare a new guess with the facts so far, and set `missed` and `winners`."""
        nodes, goes_on = trees.nodes, has_searched_children(trees)
        facts, masks = no_splits(nodes.count), np.full(nodes.count, _UNKNOWN)
        new = old = np.arange(len(trees.inner))
        while self._trees and len(new):
            facts[new], masks[new] = self._facts[old], self._masks[old]
            old_lefts = self._trees.nodes.links["left"][old]
            agrees = (masks[new] != _UNKNOWN) & (facts["feature"][new] == nodes.splits["feature"][new])
            descends = agrees & goes_on[new] & (old_lefts > 0)
            new, old = (
                np.add.outer(lefts[descends], (0, 1)).ravel() for lefts in (nodes.links["left"][new], old_lefts)
            )
        self._trees, self._facts, self._masks = trees, facts, masks
        self._compare(trees)

    def questions(self) -> Questions:
        """Return the searches that would give a fact for every node of the guess that may still turn out right."""
        assert self._trees is not None
        links, asked = self._trees.nodes.links, np.flatnonzero(self._is_open)
        masks = self._masks.copy()
        masks[asked] = np.setdiff1d(self._all_masks, masks)[: len(asked)]
        parents = links["parent"][asked]
        return Questions(asked, np.where(parents < 0, links["line"][asked], masks[parents]), masks[asked])

    def answer(self, questions: Questions, splits: np.ndarray) -> None:
        """Take `splits` as the facts for `questions`, and set `missed` and `winners` again."""
        assert self._trees is not None
        self._facts[questions.nodes], self._masks[questions.nodes] = splits, questions.masks
        forced = list(self._trees.nodes.forced_gains)
        self._facts[forced] = self._trees.nodes.splits[forced]
        self._compare(self._trees)

    def _compare(self, trees: GrownTrees) -> None:
        nodes, facts = trees.nodes, self._facts
        links, guesses = nodes.links[: nodes.count], nodes.splits[: nodes.count]
        agrees, is_unknown = facts["feature"] == guesses["feature"], self._masks == _UNKNOWN
        may_be_right, is_reached = has_searched_children(trees) & (agrees | is_unknown), links["parent"] < 0
        for level in nodes.levels()[1:]:
            parents = links["parent"][level]
            is_reached[level] = is_reached[parents] & may_be_right[parents]
        self._masks[~is_reached], self._is_open, is_known = _UNKNOWN, is_reached & is_unknown, is_reached & ~is_unknown

        # The same feature has the same histogram, and so must have the very same split.
        has_split = facts["feature"] != NO_FEATURE
        is_wrong = (guesses["gain"] > facts["gain"]) | (agrees & has_split & (guesses != facts))
        for node in np.flatnonzero(is_known & is_wrong)[:1].tolist():
            raise Mismatch(DISAGREEMENT, int(guesses["feature"][node]))
        # A leaf's true split does not matter if the tree is full without it.
        least_gains = [
            guesses["gain"][inner].min() if len(inner) + 1 == leaves else 0.0
            for inner, leaves in zip(trees.inner, nodes.batch.table["leaves"].tolist(), strict=True)
        ]
        matters = agrees | (links["place"] >= 0) | (facts["gain"] >= np.take(least_gains, links["line"]))
        matters &= is_known & has_split
        features = facts["feature"].astype(np.int64)
        self.winners, self.missed = np.unique(features[matters]), features[matters & ~agrees]
