"""A *mode* is a way of growing a round's trees. The plain mode scans the store; its subclasses scan less."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from oocgbm.scan.finder import ScanningFinder
from oocgbm.scan.finished_trees import FinishedTrees
from oocgbm.scan.row_tables import TrainingRows
from oocgbm.scan.scanner import Scanner
from oocgbm.trees.batch import TreeBatch
from oocgbm.trees.grower import grow_trees
from oocgbm.trees.nodes import GrownTree, Round
from oocgbm.trees.sampling import Sampling

Batches = Callable[[TrainingRows, Sequence[np.ndarray]], list[TreeBatch]]
"""A function that cuts the round into batches, given the rows with their gradients and each tree's features."""

ModeState = dict[str, Any]
"""What a mode remembers beyond the trees, as plain JSON for the checkpoint. It is replaced, never changed."""


class EarlierRounds(NamedTuple):
    """What a run has done before this engine was built."""

    rounds: int
    trees: Callable[[range], list[FinishedTrees]]
    """A function that gives the trees of a range of those rounds."""
    input_trees: list[FinishedTrees]
    """The trees of the model that the run continues."""
    state: ModeState

    def trees_before(self, index: int) -> list[FinishedTrees]:
        return self.input_trees + self.trees(range(index))


class Mode:
    """The plain mode, which scans the store once for each level of the trees. The other modes extend it."""

    def __init__(self, scanner: Scanner, usable: np.ndarray) -> None:
        self.scanner = scanner
        """The scanner that grew the latest trees. Its rows are those that trees grow on."""
        self.candidates = [usable] * len(scanner.rows.models)
        """For each model, the features that its trees choose from."""

    def start(self, earlier: EarlierRounds) -> None:
        """Bring the training rows from their initial scores to where the run stands, in at most one scan."""
        self.scanner.rows.add_trees(earlier.trees_before(earlier.rounds))
        self.scanner.rows.advance()

    def state(self) -> ModeState:
        return {}

    def verify(self) -> None:
        """Raise `DamagedCache` if the training rows' state, or the bins that the mode has copied, are damaged."""
        self.scanner.rows.verify()

    def begin_round(self, sampling: Sampling, index: int, batches: Batches) -> None:
        pass

    def grow(self, batch: TreeBatch) -> list[GrownTree]:
        return grow_trees(ScanningFinder(self.scanner, batch), batch)

    def end_round(self, done: Round) -> None:
        self.scanner.rows.advance(done.node_values)

    def update_training_scores(self) -> None:
        """Make sure that every training row's score includes every finished tree."""
