"""Chooses each model's working set of features."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from oocgbm.modes.feature_slots import best_of
from oocgbm.scan.remaining import Remaining
from oocgbm.scan.routing import Junctions
from oocgbm.scan.scanner import Scanner
from oocgbm.scan.survey import Questions, survey
from oocgbm.streaming.bins import Bins
from oocgbm.trees.batch import TreeBatch
from oocgbm.trees.nodes import Nodes, Round
from oocgbm_kernels.records import LANES

# These factors favour a feature that recent trees split on, whose gain they have used up, and one that is in the set
# already, which need not be fetched.
_USED_BONUS, _MEMBER_BONUS = np.float32(2), np.float32(1.125)

# Newcomers must be fetched in a second sweep, and the least promising are noise.
# So a refresh admits only a share of the set: a half, but a quarter in the first two, whose sets last for a few trees.
_FIRST_TURNOVERS, _TURNOVER, _LEAST_NEWCOMERS = (0.25, 0.25), 0.5, 32


class WorkingFeatures:
    """Chooses working sets of features by their split gains at every node of the last trees, so interactions count."""

    def __init__(self, surveyor: Scanner, usable: Sequence[np.ndarray], count: int, leaves: int) -> None:
        """A set has up to `count` of its model's `usable` features, scored on the last trees, cut to `leaves`."""
        self._surveyor, self._usable, self._count, self._leaves = surveyor, usable, count, leaves
        models = len(usable)
        self.chosen = [usable[0][:0]] * models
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

    def keep_models(self, remaining: Remaining) -> None:
        self._usable, state = remaining.of(self._usable), self._state
        by_model = {name: remaining.of(state[name]) for name in ("chosen", "used")}
        self.state = state | by_model | {"latest": remaining.of_trees(state["latest"])}

    def note(self, done: Round) -> None:
        used = [set(features) for features in self._state["used"]]
        trees = [(grown.nodes, inner) for grown in done.batches for inner in grown.inner]
        for model, (nodes, inner) in zip(self._surveyor.rows.model_of_tree, trees, strict=True):
            used[model].update(nodes.splits["feature"][inner].tolist())
        latest = [_outline(nodes, inner[: self._leaves - 1]) for nodes, inner in trees]
        self._state = self._state | {"used": list(map(sorted, used)), "latest": latest}

    def choose(self, batches: Sequence[TreeBatch], bins: Bins) -> None:
        """Score every feature by a scan of the store, and update `chosen`, which is each model's working set.

        `bins` sends the rows down the latest trees first, so it must hold the features that they split on.
        """
        rows, layout, refreshes = self._surveyor.rows, self._surveyor.layout, self._state["refreshes"]
        gains = rows.device.zeros((len(self.chosen), layout.bands * LANES), np.float32)
        for batch in batches:
            nodes = self._latest_trees(batch, bins)
            every, lines = np.arange(nodes.count), nodes.links["line"][: nodes.count]
            models = np.take(rows.model_of_tree, batch.trees.start + lines)
            self._surveyor.begin(batch, len(batch.trees) + nodes.count)
            survey(self._surveyor, nodes, Questions(every, lines, len(batch.trees) + every, models), gains)
        scores = self._surveyor.gains_of(gains)
        scores[:, forced := batches[0].constraints.forced_features] = np.inf
        turnover = _FIRST_TURNOVERS[refreshes] if refreshes < len(_FIRST_TURNOVERS) else _TURNOVER
        chosen = []
        for usable, members, used, own_scores in zip(
            self._usable, self.chosen, self._state["used"], scores, strict=True
        ):
            bonus = np.ones_like(own_scores)
            bonus[members], bonus[used] = _MEMBER_BONUS, _USED_BONUS
            newcomers = max(int(turnover * self._count), _LEAST_NEWCOMERS, len(forced))
            chosen.append(self._renewed(usable, members, own_scores * bonus, newcomers).tolist())
        self.state = self._state | {"refreshes": refreshes + 1, "chosen": chosen, "used": [[]] * len(chosen)}

    def _latest_trees(self, batch: TreeBatch, bins: Bins) -> Nodes:
        """Return the last round's trees for `batch`, with each node's current gradient sums. `bins` routes the rows."""
        rows, nodes = self._surveyor.rows, Nodes(batch, draws=False)
        for root, tree in enumerate(batch.trees):
            _rebuild(nodes, root, self._state["latest"][tree])
        rows.start_trees(batch, is_bagged=False)
        links, searches = nodes.links[: nodes.count], nodes.searches[: nodes.count]
        junctions = Junctions.of(nodes, np.flatnonzero(links["left"]))
        own_numbers = np.tile(np.arange(nodes.widest, dtype=np.int32), (len(batch.trees), 1))
        sums = rows.sum_leaves(rows.router(bins), junctions, batch.trees, own_numbers, batch.scale_table("histogram"))
        totals = sums[links["line"], links["number"]]
        for level in reversed(nodes.levels()[1:]):
            np.add.at(totals, links["parent"][level], totals[level])
        searches["gradient"], searches["hessian"], _ = totals.T
        return nodes

    def _renewed(self, usable: np.ndarray, members: np.ndarray, scores: np.ndarray, newcomers: int) -> np.ndarray:
        """Return the next working set: the top features by `scores` among its `members` and `newcomers` outsiders."""
        is_own, team = self._surveyor.layout.feature_lanes >= 0, self._surveyor.rows.share.with_other_features
        others = np.setdiff1d(usable[is_own[usable]], members, assume_unique=True)
        nominees = np.union1d(members[is_own[members]], best_of(scores, others, newcomers))
        # Each worker has scores only for the features that it owns.
        features, values = map(np.concatenate, zip(*team.gather((nominees, scores[nominees])), strict=True))
        scores[features] = values
        challengers = best_of(scores, np.setdiff1d(features, members), newcomers)
        return np.sort(best_of(scores, np.union1d(members, challengers), self._count))


def _outline(nodes: Nodes, inner: np.ndarray) -> list[list[Any]]:
    """Return the splits of `inner` as JSON. Split k makes nodes 2k + 1 and 2k + 2.

    Each is [node, its children's values, feature, threshold, missing left, the categories' bins that go left].
    """
    links, splits = nodes.links.take(inner), nodes.splits.take(inner)
    parents = nodes.links.take(links["parent"])
    numbers = np.where(links["parent"] < 0, 0, 2 * parents["place"] + 1 + inner - parents["left"])
    outputs = nodes.searches["output"][links["left"][:, None] + (0, 1)]
    columns = (numbers, outputs, splits["feature"], splits["threshold"], splits["missing_left"])
    outline: list[list[Any]] = [[*split, []] for split in zip(*(column.tolist() for column in columns), strict=True)]
    for index in np.flatnonzero(links["left_set"]).tolist():
        outline[index][-1] = nodes.categories_of(inner[index]).tolist()
    return outline


def _rebuild(nodes: Nodes, root: int, outline: list[list[Any]]) -> None:
    """Add to `nodes` the tree below `root`, from its `_outline`."""
    own = [root]
    for number, outputs, *cut, categories in outline:
        parent = np.array([own[number]])
        nodes.splits[["feature", "threshold", "missing_left"]][own[number]] = tuple(cut)
        nodes.set_categories(parent, np.array([len(categories)]), np.array(categories, np.int32))
        nodes.add_children(parent, outputs)
        own += nodes.newest
