"""The look-ahead mode, which grows the plain mode's trees in fewer scans.

The features with the best recent gains are copied out, and a whole tree is grown on them alone. One scan of the
store then finds the true best split of every node of that guess. Where another feature wins, it is fetched and the
tree is grown again, which changes it only from that node down. When every node has been confirmed, the tree is
the one that the plain mode gives, since each node's best split among all features is also its best among those held.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from oocgbm.modes.feature_slots import FeatureSlots, best_of
from oocgbm.modes.plain import Mode
from oocgbm.modes.tree_features import TreeFeatures
from oocgbm.runtime.faults import Mismatch
from oocgbm.scan.finder import Question, ScanningFinder, survey
from oocgbm.scan.scanner import Scanner, unused
from oocgbm.streaming.copied_bins import CopiedBins
from oocgbm.trees.batch import TreeBatch
from oocgbm.trees.grower import grow_trees
from oocgbm.trees.nodes import UNSEARCHED, GrownTree, Node, Split
from oocgbm_kernels.records import LANES, NO_FEATURE

# The weight of the latest tree in a feature's average gain, and in the average cost of guessing.
_GAIN_WEIGHT, _COST_WEIGHT = 0.3, 0.3
# Features that only look good are fetched too, up to these shares of the features.
_FIRST_FETCH_SHARE, _FETCH_SHARE = 0.01, 0.001
# A confirming scan costs this many plain ones, with the guess and the fetches. A GPU mostly waits for the link.
_GPU_SCAN_COST, _CPU_SCAN_COST = 1.2, 1.8

_DISAGREEMENT = "the bins that are kept at hand give other sums than the store's"


@dataclass(eq=False)
class _Fact:
    """A node's best split among all features, found by scanning the store, with the `_Fact`s of its two children."""

    split: Split
    mask: int
    children: "list[_Fact | None]" = field(default_factory=lambda: [None, None])


class _Evidence:
    """Checks trees guessed on the copied features against the best splits that full scans found among all features."""

    def __init__(self, batch: TreeBatch, masks: range) -> None:
        self._batch, self._masks = batch, masks
        self._roots: list[_Fact | None] = [None] * len(batch.trees)

    def review(self, trees: Sequence[GrownTree], answers: dict[Node, Split]) -> None:
        """Record `answers`, each node's best split among all features, and compare the guessed `trees` with them.

        It sets `missed` and `winners`. Earlier answers for nodes that are not in `trees` are dropped, so that at most
        two are kept for each leaf.
        """
        self.missed: list[int] = []
        """For each node where a full scan found a better split than the guess, the feature of that better split."""
        self.winners: list[int] = []
        """The features that full scans found best at the guessed nodes. The next guess needs them all copied."""
        self._unknown: list[tuple[Node, Node | int]] = []
        self._used_masks: set[int] = set()
        for index, tree in enumerate(trees):
            inner = set(tree.splits)
            # A leaf's true split does not matter if the tree is full without it.
            is_full = len(tree.leaves) == self._batch.own_specs[index].settings.leaves
            least_gain = min(node.split.gain for node in inner) if is_full else 0.0
            self._roots[index] = self._visit(tree.nodes[0], self._roots[index], index, inner, least_gain, answers)

    def questions(self) -> list[Question]:
        free = unused(self._masks, self._used_masks)
        self._asked = {node: next(free) for node, _ in self._unknown}
        return [
            Question(node, parent if isinstance(parent, int) else self._asked[parent], self._asked[node])
            for node, parent in self._unknown
        ]

    def _visit(
        self,
        root: Node,
        known: _Fact | None,
        mask: int,
        inner: set[Node],
        least_gain: float,
        answers: dict[Node, Split],
    ) -> _Fact | None:
        top = _Fact(UNSEARCHED, mask, [known])
        waiting = [(root, top, 0)]
        for node, parent, side in waiting:
            if node in answers:
                parent.children[side] = _Fact(answers[node], self._asked[node])
            fact = parent.children[side]
            if fact is None:
                self._unknown += _searched_subtree(node, parent.mask, inner)
                continue
            self._used_masks.add(fact.mask)
            agrees = fact.split.cut == node.split.cut
            if node.split.gain > fact.split.gain or (agrees and node.split.gain and node.split != fact.split):
                raise Mismatch(_DISAGREEMENT, node.split.feature)
            if fact.split.feature != NO_FEATURE and (agrees or node in inner or fact.split.gain >= least_gain):
                self.winners.append(fact.split.feature)
                self.missed += [] if agrees else [fact.split.feature]
            if agrees and _has_searched_children(node, inner):
                waiting += [(child, fact, side) for side, child in enumerate(node.children)]
            else:
                fact.children = [None, None]
        return top.children[0]


def _has_searched_children(node: Node, inner: set[Node]) -> bool:
    return node in inner and node.children[0].split is not UNSEARCHED


def _searched_subtree(top: Node, parent_mask: int, inner: set[Node]) -> Iterator[tuple[Node, Node | int]]:
    """Yield (node, parent) for `top` and the searched nodes below it, going down through the split nodes `inner`.

    In place of its parent, `top` comes with `parent_mask`, the number of the mask of the features to try for it.
    """
    nodes: list[tuple[Node, Node | int]] = [(top, parent_mask)]
    for node, parent in nodes:
        yield node, parent
        if _has_searched_children(node, inner):
            nodes += [(child, node) for child in node.children]


class LookAhead(Mode):
    """The mode that guesses each tree on a copy of a few features, and confirms it by scanning the whole store."""

    def __init__(
        self,
        plain: Scanner,
        surveyor: Scanner,
        guesser: Scanner,
        copied: CopiedBins,
        slots: FeatureSlots,
        usable: np.ndarray,
        drawn: TreeFeatures | None,
        always: bool,
    ) -> None:
        """`guesser` scans `copied`, `surveyor` checks guesses on the store, and `plain` grows trees without guessing.

        Unless `always` is set, the mode guesses only while the recent trees show that guessing saves scans.
        """
        super().__init__(plain, usable, drawn)
        self._plain, self._surveyor, self._guesser, self._copied = plain, surveyor, guesser, copied
        self._slots, self._usable, self._always = slots, usable[slots.is_own[usable]], always
        self._team = plain.rows.share.team
        self._device = plain.rows.device
        self._gains = self._device.zeros((1, plain.layout.bands * LANES), np.float32)
        self._average_gains = np.zeros(len(slots.is_held), np.float32)
        self._batches = 0
        self._cost: float | None = None
        """A moving average of the scan time of a guessed tree over that of a plain one. Below 1, guessing pays."""

    def verify(self) -> None:
        super().verify()
        self._copied.verify()

    def grow(self, batch: TreeBatch) -> list[GrownTree]:
        self._narrow(batch, self._plain, self._surveyor)
        pays = self._always or (self._cost is not None and self._cost < 1)
        has_room = 2 * batch.total_leaves <= min(self._surveyor.slots, self._slots.count // 2)
        if all(self._team.gather(pays and has_room and self._batches > 0)):
            self.scanner = self._guesser
            trees, scans = self._guess_and_confirm(batch)
        else:
            self.scanner = self._plain
            trees = grow_trees(ScanningFinder(self._plain, batch, self._gains), batch)
            scans = 1 + max(self._most_misses(tree) for tree in trees)
        if self._batches:
            levels = 1 + max(node.depth for tree in trees for node in tree.nodes if node.split is not UNSEARCHED)
            cost = scans * (_CPU_SCAN_COST if self._device.is_host else _GPU_SCAN_COST) / levels
            self._cost = cost if self._cost is None else self._cost + _COST_WEIGHT * (cost - self._cost)
        self._average_gains, self._batches = self._current_gains(), self._batches + 1
        self._device.clear(self._gains)
        return trees

    def _guess_and_confirm(self, batch: TreeBatch) -> tuple[list[GrownTree], int]:
        masks = range(len(batch.trees), len(batch.trees) + 4 * batch.total_leaves)
        evidence, scans = _Evidence(batch, masks), 0
        self._surveyor.begin(batch, masks.stop)
        self._fetch([], self._average_gains, _FETCH_SHARE if self._slots.is_held.any() else _FIRST_FETCH_SHARE)
        while True:
            trees = grow_trees(ScanningFinder(self._guesser, batch), batch)
            evidence.review(trees, {})
            scanned = not evidence.missed and bool(questions := evidence.questions())
            if scanned:
                evidence.review(trees, survey(self._surveyor, batch, trees, questions, self._gains))
                scans += 1
            if not evidence.missed:
                return trees, scans
            if self._held_by_anyone(self._slots.is_held, evidence.missed).all():
                raise Mismatch(_DISAGREEMENT, evidence.missed[0])
            self._fetch(evidence.winners, self._current_gains(), _FETCH_SHARE if scanned else 0)

    def _current_gains(self) -> np.ndarray:
        latest, average = self._plain.gains_of(self._gains)[0], self._average_gains
        is_scanned = self._plain.layout.feature_lanes >= 0
        return np.where(is_scanned, average + np.float32(_GAIN_WEIGHT) * (latest - average), average)

    def _promising(self, gains: np.ndarray, room: int, share: float) -> np.ndarray:
        """Return the features to copy next: of the `room` with the highest positive `gains`, those not copied yet.

        Each costs the read of its column, so their number is limited to a `share` of the features.
        """
        best = best_of(gains, self._usable, max(room, 1))[:room]
        return best[~self._slots.is_held[best] & (gains[best] > 0)][: int(np.ceil(share * len(self._usable)))]

    def _fetch(self, winners: list[int], gains: np.ndarray, share: float) -> None:
        promising = self._promising(gains, self._slots.count - len(set(winners)), share)
        new = self._slots.admit(np.concatenate([np.array(winners, np.int64), promising]), gains, self._copied)
        if len(new):
            self._copied.copy(*self._copied.reading(self._plain.bins, new))
            self._guesser.use(self._copied, self._slots.layout())

    def _most_misses(self, tree: GrownTree) -> int:
        """Estimate the extra scans to guess `tree`: the most splits on uncopied features along any one branch."""
        at_hand = self._slots.is_held.copy()
        at_hand[self._promising(self._average_gains, self._slots.count, _FIRST_FETCH_SHARE)] = True
        inner, misses = set(tree.splits), {tree.nodes[0]: 0}
        are_held = self._held_by_anyone(at_hand, [node.split.feature for node in tree.splits])
        for node, is_held in zip(tree.splits, are_held.tolist(), strict=True):
            if node in misses and _has_searched_children(node, inner):
                misses |= dict.fromkeys(node.children, misses[node] + (not is_held))
        return max(misses.values())

    def _held_by_anyone(self, is_held: np.ndarray, features: list[int]) -> np.ndarray:
        return np.logical_or.reduce(self._plain.rows.share.with_other_features.gather(is_held[features]))
