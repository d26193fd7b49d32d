"""Chooses each model's working set of features."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from oocgbm.modes.feature_slots import best_of
from oocgbm.scan.finder import Question, survey
from oocgbm.scan.scanner import Scanner
from oocgbm.streaming.bins import Bins
from oocgbm.trees.batch import TreeBatch
from oocgbm.trees.node_rules import NodeRules
from oocgbm.trees.nodes import UNSEARCHED, GrownTree, Node, Round
from oocgbm_kernels.records import LANES

# These factors favour a feature that recent trees split on, whose gain they have used up, and one that is in the set
# already, which need not be fetched.
_USED_BONUS, _MEMBER_BONUS = np.float32(2), np.float32(1.125)

# Newcomers must be fetched in a second sweep, and the least promising are noise.
# So a refresh admits only a share of the set: a half, but a quarter in the first two, whose sets last for a few trees.
_FIRST_TURNOVERS, _TURNOVER, _LEAST_NEWCOMERS = (0.25, 0.25), 0.5, 32


class WorkingFeatures:
    """Chooses working sets of features by their split gains at every node of the last trees, so interactions count."""

    def __init__(self, surveyor: Scanner, usable: np.ndarray, count: int, leaves: int) -> None:
        """A set has up to `count` `usable` features. `surveyor` scores them on the last trees, cut to `leaves`."""
        self._surveyor, self._usable, self._count, self._leaves = surveyor, usable, count, leaves
        self._model_of_tree, models = surveyor.rows.model_of_tree, len(surveyor.rows.models)
        self.chosen = [usable[:0]] * models
        self._state: dict[str, Any] = {
            "refreshes": 0,
            "chosen": [[]] * models,
            "used": [[]] * models,
            "latest": [[] for _ in surveyor.rows.trees],
        }

    @property
    def state(self) -> dict[str, Any]:
        """JSON for a checkpoint, never changed in place: the working sets, features split on lately, and last trees."""
        return self._state

    @state.setter
    def state(self, state: dict[str, Any]) -> None:
        self._state, self.chosen = state, [np.array(features, np.int64) for features in state["chosen"]]

    def note(self, done: Round) -> None:
        used = [set(features) for features in self._state["used"]]
        for node in done.splits:
            used[self._model_of_tree[node.tree]].add(node.split.feature)
        latest = [_outline(tree.splits[: self._leaves - 1]) for tree in done.trees]
        self._state = self._state | {"used": list(map(sorted, used)), "latest": latest}

    def choose(self, batches: Sequence[TreeBatch], bins: Bins) -> None:
        """Score every feature by a scan of the store, and update `chosen`, which is each model's working set.

        `bins` sends the rows down the latest trees first, so it must hold the features that they split on.
        """
        rows, layout, refreshes = self._surveyor.rows, self._surveyor.layout, self._state["refreshes"]
        gains = rows.device.zeros((len(self.chosen), layout.bands * LANES), np.float32)
        for batch in batches:
            trees = self._latest_trees(batch, bins)
            questions = [
                Question(node, node.tree - batch.trees.start, len(trees) + index, self._model_of_tree[node.tree])
                for index, node in enumerate(node for tree in trees for node in tree.nodes)
            ]
            self._surveyor.begin(batch, len(trees) + len(questions))
            survey(self._surveyor, batch, trees, questions, gains)
        scores = self._surveyor.gains_of(gains)
        turnover = _FIRST_TURNOVERS[refreshes] if refreshes < len(_FIRST_TURNOVERS) else _TURNOVER
        chosen = []
        for members, used, own_scores in zip(self.chosen, self._state["used"], scores, strict=True):
            bonus = np.ones_like(own_scores)
            bonus[members], bonus[used] = _MEMBER_BONUS, _USED_BONUS
            newcomers = max(int(turnover * self._count), _LEAST_NEWCOMERS)
            chosen.append(self._renewed(members, own_scores * bonus, newcomers).tolist())
        self.state = self._state | {"refreshes": refreshes + 1, "chosen": chosen, "used": [[]] * len(chosen)}

    def _latest_trees(self, batch: TreeBatch, bins: Bins) -> list[GrownTree]:
        """Return the last round's trees for `batch`, with each node's current gradient sums. `bins` routes the rows."""
        rows = self._surveyor.rows
        trees = [_rebuilt(tree, self._state["latest"][tree], batch.specs[tree].node_rules) for tree in batch.trees]
        rows.start_trees(batch, is_bagged=False)
        parents, own = [node for tree in trees for node in tree.splits], [range(len(tree.nodes)) for tree in trees]
        sums = rows.sum_leaves(bins, parents, batch.trees, own, batch.scale_table("histogram"))
        for tree, totals in zip(trees, sums, strict=True):
            for node in reversed(tree.nodes):
                totals[node.number] += sum(totals[child.number] for child in node.children)
                node.totals = tuple(totals[node.number, :2].tolist())
        return trees

    def _renewed(self, members: np.ndarray, scores: np.ndarray, newcomers: int) -> np.ndarray:
        """Return the next working set: the top features by `scores` among its `members` and `newcomers` outsiders."""
        is_own, team = self._surveyor.layout.feature_lanes >= 0, self._surveyor.rows.share.with_other_features
        others = np.setdiff1d(self._usable[is_own[self._usable]], members, assume_unique=True)
        nominees = np.union1d(members[is_own[members]], best_of(scores, others, newcomers))
        # Each worker has scores only for the features that it owns.
        features, values = map(np.concatenate, zip(*team.gather((nominees, scores[nominees])), strict=True))
        scores[features] = values
        challengers = best_of(scores, np.setdiff1d(features, members), newcomers)
        return np.sort(best_of(scores, np.union1d(members, challengers), self._count))


def _outline(splits: Sequence[Node]) -> list[list[Any]]:
    """Return `splits` as JSON: [node number, children's values, *`Cut`] each. Split k makes nodes 2k + 1 and 2k + 2."""
    numbers = {
        child: 2 * index + 1 + side for index, node in enumerate(splits) for side, child in enumerate(node.children)
    }
    return [[numbers.get(node, 0), [child.output for child in node.children], *node.split.cut] for node in splits]


def _rebuilt(tree: int, outline: list[list[Any]], rules: NodeRules) -> GrownTree:
    """Rebuild a round's tree number `tree` from its `_outline`, with the constraints of `rules` but no random draws."""
    nodes, splits = [Node(tree, 0, 0, limits=rules.of_root._replace(path=()))], []
    for number, outputs, feature, threshold, missing_left, categories in outline:
        splits.append(node := nodes[number])
        node.split = UNSEARCHED._replace(
            feature=feature, threshold=threshold, missing_left=missing_left, categories=tuple(categories)
        )
        node.children = tuple(
            Node(tree, len(nodes) + side, node.depth + 1, outputs[side], limits=limits)
            for side, limits in enumerate(rules.of_children(node, outputs))
        )
        nodes += node.children
    return GrownTree(nodes, splits, [node for node in nodes if not node.children])
