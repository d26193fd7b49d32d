"""How a round's trees get at the bins. Plain growth scans the store; its subclasses find ways to scan less."""

from collections.abc import Callable, Sequence

import numpy as np

from oocgbm.boosting.batch import Batch
from oocgbm.boosting.finder import ScanningFinder
from oocgbm.boosting.grower import grow_trees
from oocgbm.boosting.nodes import GrownTree, Round
from oocgbm.boosting.rows import TrainingRows
from oocgbm.boosting.scanner import Scanner
from oocgbm.params import Params

Batches = Callable[[TrainingRows, Sequence[np.ndarray]], list[Batch]]
"""Cuts the round into batches, for these rows' current gradients and these features of each tree."""


class Growth:
    def __init__(self, scanner: Scanner, usable: np.ndarray, folds: int) -> None:
        self.scanner = scanner
        """Its rows are those that trees grow on, and its bins hold the features of the trees grown last."""
        self.candidates = [usable] * folds
        """For each fold, the features that its trees choose from."""

    def begin_round(self, params: Params, index: int, batches: Batches) -> None:
        pass

    def grow(self, batch: Batch) -> list[GrownTree]:
        return grow_trees(ScanningFinder(self.scanner, batch), batch)

    def end_round(self, done: Round) -> None:
        self.scanner.rows.advance(done.node_values)

    def update_training_scores(self) -> None:
        """Makes sure that every training row's score includes every finished tree."""
