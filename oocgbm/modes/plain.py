"""A *mode* is a way of growing a round's trees. The plain mode scans the store; its subclasses scan less."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from oocgbm.modes.tree_features import TreeFeatures
from oocgbm.scan.finder import ScanningFinder
from oocgbm.scan.finished_trees import FinishedTrees
from oocgbm.scan.remaining import Remaining
from oocgbm.scan.scanner import Scanner
from oocgbm.scan.training_rows import TrainingRows
from oocgbm.trees.batch import TreeBatch
from oocgbm.trees.grower import grow_trees
from oocgbm.trees.nodes import GrownTrees, Round
from oocgbm.trees.sampling import Sampling

Batches = Callable[[TrainingRows, Sequence[np.ndarray]], list[TreeBatch]]
"""A function that cuts a round's trees into `TreeBatch`es, given the rows and the features of each tree."""

ModeState = dict[str, Any]
"""What a checkpoint saves of a mode, as plain JSON. A mode makes a new dict instead of changing an old one."""


class EarlierRounds(NamedTuple):
    """The rounds that a run had finished when its engine was built, as after a resume or a fault."""

    rounds: int
    trees: Callable[[range], list[FinishedTrees]]
    """A function that returns the finished trees of a range of round numbers."""
    input_trees: list[FinishedTrees]
    state: ModeState

    def trees_before(self, index: int) -> list[FinishedTrees]:
        return self.input_trees + self.trees(range(index))


class Mode:
    """The plain mode, which scans the store once for each level of the trees. The other modes extend it."""

    shares_scans = True
    """Whether a batch may have trees of several models."""

    def __init__(self, scanner: Scanner, usable: Sequence[np.ndarray], drawn: TreeFeatures | None = None) -> None:
        """`usable` has the features that each model may split on. With `drawn`, a batch scans only its own features."""
        self._drawn = drawn
        self.scanner = scanner
        """The scanner that grew the latest trees. Its `rows` are all the training rows, or a working set of them."""
        self.candidates = list(usable)
        """For each model, the features that its trees choose from."""

    def start(self, earlier: EarlierRounds) -> None:
        """Add the trees of the `earlier` rounds to the training scores, in at most one scan, and compute gradients."""
        self.scanner.rows.add_trees(earlier.trees_before(earlier.rounds))
        self.scanner.rows.advance()

    def state(self) -> ModeState:
        return {}

    def keep_models(self, remaining: Remaining) -> None:
        """Forget the models that have stopped, between two rounds or before `start`. The others are numbered anew."""
        self.scanner.rows.keep_models(remaining)
        self.candidates = remaining.of(self.candidates)

    def verify(self) -> None:
        """Raise `DamagedCache` if the training rows' state, or the bins that the mode has copied, are damaged."""
        self.scanner.rows.verify()
        if self._drawn:
            self._drawn.verify()

    def begin_round(self, samplings: Sequence[Sampling], index: int, batches: Batches) -> None:
        pass

    def grow(self, batch: TreeBatch) -> GrownTrees:
        self._narrow(batch, self.scanner)
        return grow_trees(ScanningFinder(self.scanner, batch), batch)

    def end_round(self, done: Round) -> None:
        self.scanner.rows.advance(done.node_values)

    def update_training_scores(self) -> None:
        """Make sure that every training row's score includes every finished tree."""

    def _narrow(self, batch: TreeBatch, *scanners: Scanner) -> None:
        if self._drawn:
            bins, layout = self._drawn.of(batch)
            for scanner in scanners:
                scanner.use(bins, layout)
