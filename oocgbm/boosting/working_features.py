"""Chooses each fold's working set of features."""

import itertools
from collections.abc import Sequence

import numpy as np

from oocgbm.boosting.batch import Batch
from oocgbm.boosting.feature_slots import best_of
from oocgbm.boosting.nodes import GrownTree, Node, Round
from oocgbm.boosting.scanner import Scanner
from oocgbm.boosting.survey import Question, survey
from oocgbm.streaming.bins import Bins
from oocgbm_kernels.records import LANES, Bag

# A feature in use has had its gain taken, so it looks worse than it is. One at hand costs no fetch.
_USED_BONUS, _MEMBER_BONUS = np.float32(2), np.float32(1.125)

# Newcomers are fetched in a second sweep, each at the cost of its whole group, and the least promising are noise.
# So a refresh admits only a share of the set: first a quarter, twice, since those sets last for a few trees only.
_FIRST_TURNOVERS, _TURNOVER, _LEAST_NEWCOMERS = (0.25, 0.25), 0.5, 32


class WorkingFeatures:
    """A refresh scores all features at every node of the latest trees, which is what finds interactions."""

    def __init__(self, surveyor: Scanner, usable: np.ndarray, count: int, folds: int, leaves: int) -> None:
        """A refresh looks at the first `leaves` leaves of each tree, and the nodes above them."""
        self._surveyor, self._usable, self._count, self._leaves = surveyor, usable, count, leaves
        self._classes = surveyor.rows.objective.classes
        self._bonus = np.ones((folds, len(surveyor.rows.features)), np.float32)
        self._chosen = [usable[:0]] * folds
        self._turnovers = itertools.chain(_FIRST_TURNOVERS, itertools.repeat(_TURNOVER))
        self._latest = [GrownTree([root], [], [root]) for root in (Node(tree, 0, 0) for tree in surveyor.rows.trees)]

    def note(self, done: Round) -> None:
        self._latest = done.trees
        for node in done.splits:
            self._bonus[node.tree // self._classes, node.split.feature] = _USED_BONUS

    def choose(self, batches: Sequence[Batch], bins: Bins) -> list[np.ndarray]:
        """`bins` hold the latest trees' features for all the rows."""
        rows, layout = self._surveyor.rows, self._surveyor.layout
        gains = rows.device.zeros((len(self._bonus), layout.bands * LANES), np.float32)
        for batch in batches:
            trees = self._latest[batch.trees.start : batch.trees.stop]
            parents = [node for tree in trees for node in tree.splits[: self._leaves - 1]]
            rows.start_trees(batch.trees, Bag())
            for _ in rows.move(bins, parents, batch.trees, max(len(tree.nodes) for tree in trees)):
                pass
            nodes = [tree.nodes[0] for tree in trees] + [child for parent in parents for child in parent.children]
            questions = [
                Question(node, node.tree - batch.trees.start, len(trees) + index, node.tree // self._classes)
                for index, node in enumerate(nodes)
            ]
            self._surveyor.begin(batch, len(trees) + len(nodes))
            survey(self._surveyor, batch, trees, questions, gains)
        scores = rows.device.get(gains)[:, layout.feature_lanes] * self._bonus
        newcomers = max(int(next(self._turnovers) * self._count), _LEAST_NEWCOMERS)
        self._chosen = [self._renewed(*pair, newcomers) for pair in zip(self._chosen, scores, strict=True)]
        self._bonus[:] = 1
        for line, features in zip(self._bonus, self._chosen, strict=True):
            line[features] = _MEMBER_BONUS
        return self._chosen

    def _renewed(self, members: np.ndarray, scores: np.ndarray, newcomers: int) -> np.ndarray:
        challengers = best_of(scores, np.setdiff1d(self._usable, members, assume_unique=True), newcomers)
        return np.sort(best_of(scores, np.union1d(members, challengers), self._count))
