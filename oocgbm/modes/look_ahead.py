"""The look-ahead mode, which grows the plain mode's trees in fewer scans.

The features with the best recent gains are copied out, and a whole tree is grown on them alone. One scan of the
store then finds the true best split of every node of that guess. Where another feature wins, it is fetched and the
tree is grown again, which changes it only from that node down. When every node has been confirmed, the tree is
the one that the plain mode gives, since each node's best split among all features is also its best among those held.
"""

from collections.abc import Sequence

import numpy as np

from oocgbm.modes.evidence import DISAGREEMENT, Evidence, has_searched_children
from oocgbm.modes.feature_slots import FeatureSlots, best_of
from oocgbm.modes.plain import Mode
from oocgbm.modes.tree_features import TreeFeatures
from oocgbm.runtime.faults import Mismatch
from oocgbm.scan.finder import ScanningFinder
from oocgbm.scan.scanner import Scanner
from oocgbm.scan.survey import survey
from oocgbm.streaming.copied_bins import CopiedBins
from oocgbm.trees.batch import TreeBatch
from oocgbm.trees.grower import grow_trees
from oocgbm.trees.nodes import GrownTrees
from oocgbm_kernels.records import LANES

# The weight of the latest tree in a feature's average gain, and in the average cost of guessing.
_GAIN_WEIGHT, _COST_WEIGHT = 0.3, 0.3
# Features that only look good are fetched too, up to these shares of the features.
_FIRST_FETCH_SHARE, _FETCH_SHARE = 0.01, 0.001
# A confirming scan costs this many plain ones, with the guess and the fetches. A GPU mostly waits for the link.
_GPU_SCAN_COST, _CPU_SCAN_COST = 1.2, 1.8


class LookAhead(Mode):
    """The mode that guesses each tree on a copy of a few features, and confirms it by scanning the whole store."""

    def __init__(
        self,
        plain: Scanner,
        surveyor: Scanner,
        guesser: Scanner,
        copied: CopiedBins,
        slots: FeatureSlots,
        usable: Sequence[np.ndarray],
        drawn: TreeFeatures | None,
        always: bool,
    ) -> None:
        """`guesser` scans `copied`, `surveyor` checks guesses on the store, and `plain` grows trees without guessing.

        Unless `always` is set, the mode guesses only while the recent trees show that guessing saves scans.
        """
        super().__init__(plain, usable, drawn)
        self._plain, self._surveyor, self._guesser, self._copied = plain, surveyor, guesser, copied
        is_usable = np.zeros_like(slots.is_own)
        for own in usable:
            is_usable[own] = True
        self._slots, self._usable, self._always = slots, np.flatnonzero(is_usable & slots.is_own), always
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

    def grow(self, batch: TreeBatch) -> GrownTrees:
        self._narrow(batch, self._plain, self._surveyor)
        pays = self._always or (self._cost is not None and self._cost < 1)
        forced = batch.constraints.forced_features
        has_room = 2 * batch.total_leaves <= min(self._surveyor.slots, (self._slots.count - len(forced)) // 2)
        if all(self._team.gather(pays and has_room and self._batches > 0)):
            self.scanner = self._guesser
            trees, scans = self._guess_and_confirm(batch)
        else:
            self.scanner = self._plain
            trees = grow_trees(ScanningFinder(self._plain, batch, self._gains), batch)
            scans = 1 + self._most_misses(trees)
        if self._batches:
            links = trees.nodes.links[: trees.nodes.count]
            levels = 1 + int((links["depth"] * links["is_searched"]).max())
            cost = scans * (_CPU_SCAN_COST if self._device.is_host else _GPU_SCAN_COST) / levels
            self._cost = cost if self._cost is None else self._cost + _COST_WEIGHT * (cost - self._cost)
        self._average_gains, self._batches = self._current_gains(), self._batches + 1
        self._device.clear(self._gains)
        return trees

    def _guess_and_confirm(self, batch: TreeBatch) -> tuple[GrownTrees, int]:
        masks = range(len(batch.trees), len(batch.trees) + 4 * batch.total_leaves)
        evidence, scans = Evidence(masks), 0
        self._surveyor.begin(batch, masks.stop)
        self._fetch(
            forced := batch.constraints.forced_features,
            self._average_gains,
            _FETCH_SHARE if self._slots.is_held.any() else _FIRST_FETCH_SHARE,
        )
        while True:
            trees = grow_trees(ScanningFinder(self._guesser, batch), batch)
            evidence.review(trees)
            scanned = not len(evidence.missed) and len((questions := evidence.questions()).nodes) > 0
            if scanned:
                evidence.answer(questions, survey(self._surveyor, trees.nodes, questions, self._gains))
                scans += 1
            if not len(evidence.missed):
                return trees, scans
            if self._held_by_anyone(self._slots.is_held, evidence.missed).all():
                raise Mismatch(DISAGREEMENT, int(evidence.missed[0]))
            self._fetch(np.union1d(evidence.winners, forced), self._current_gains(), _FETCH_SHARE if scanned else 0)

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

    def _fetch(self, winners: np.ndarray, gains: np.ndarray, share: float) -> None:
        promising = self._promising(gains, self._slots.count - len(winners), share)
        new = self._slots.admit(np.concatenate([winners, promising]), gains)
        self._copied.places = self._slots.places()
        if len(new):
            self._copied.copy(*self._copied.reading(self._plain.bins, new))
            self._guesser.use(self._copied, self._slots.layout())

    def _most_misses(self, trees: GrownTrees) -> int:
        """Estimate the extra scans to guess `trees`: the most splits on uncopied features along any one branch."""
        at_hand = self._slots.is_held.copy()
        at_hand[self._promising(self._average_gains, self._slots.count, _FIRST_FETCH_SHARE)] = True
        nodes, parents = trees.nodes, np.flatnonzero(has_searched_children(trees))
        misses = np.zeros(nodes.count, np.int64)
        misses[parents] = ~self._held_by_anyone(at_hand, nodes.splits["feature"][parents])
        for level in nodes.levels()[1:]:
            misses[level] += misses[nodes.links["parent"][level]]
        return int(misses.max())

    def _held_by_anyone(self, is_held: np.ndarray, features: np.ndarray) -> np.ndarray:
        return np.logical_or.reduce(self._plain.rows.share.with_other_features.gather(is_held[features]))
