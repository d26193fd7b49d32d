"""The working-set mode: many trees grow on some of the features, some of the rows, or both, between scans."""

from collections.abc import Sequence

import numpy as np

from oocgbm.modes.plain import Batches, EarlierRounds, Mode, ModeState
from oocgbm.modes.refresh_pace import FIXED_INTERVAL
from oocgbm.modes.working_copy import WorkingCopy
from oocgbm.modes.working_features import WorkingFeatures
from oocgbm.modes.working_rows import WorkingRows
from oocgbm.scan.finished_trees import FinishedTrees, features_of
from oocgbm.scan.remaining import Remaining
from oocgbm.scan.scanner import Scanner
from oocgbm.scan.training_rows import TrainingRows
from oocgbm.streaming.copied_bins import BitRanges, CopiedBins, RowCopy
from oocgbm.streaming.traffic import Traffic
from oocgbm.trees.batch import TreeBatch
from oocgbm.trees.nodes import GrownTrees, Round
from oocgbm.trees.sampling import Sampling


class WorkingSets(Mode):
    """The mode that grows trees on a copy of some features or rows, which it chooses anew at each *refresh*."""

    def __init__(
        self,
        scanner: Scanner,
        copied: CopiedBins,
        all_rows: TrainingRows,
        usable: Sequence[np.ndarray],
        features: tuple[WorkingFeatures, WorkingCopy] | None,
        sample: WorkingRows | None,
        traffic: Traffic,
    ) -> None:
        super().__init__(scanner, usable)
        self._copied, self._all_rows, self._traffic = copied, all_rows, traffic
        self._features, self._sample = features, sample
        self.shares_scans = not features or features[1].is_shared
        self._unapplied: list[FinishedTrees] = []
        """The trees grown on the working set of rows that have not yet been added to the full table's scores."""

    def start(self, earlier: EarlierRounds) -> None:
        """Add the `earlier` trees to the scores and, on a resume, refill the working set, in one read of the store."""
        rows, sample = self._all_rows, self._sample
        if not earlier.rounds:
            rows.add_trees(earlier.input_trees)
            if not sample:
                rows.advance()
            return
        if self._features:
            self._features[0].state = earlier.state["features"]
            new = self._admit(*self._features)
        scored_rounds = earlier.state["rows"]["round"] if sample else earlier.rounds
        trees, places = earlier.trees_before(scored_rounds), self._copied.places
        bins = rows.gather(np.union1d(features_of(trees), places.features))
        if self._features:
            ranges = self._features[1].ranges(new, bins.places)
        else:
            ranges = BitRanges.of_features(places.features, rows.features.bits, bins.places, places)
        spans = rows.adding_trees(trees, bins)
        if sample:
            sample.draw_again(earlier.state["rows"], spans, self._copied, ranges)
            self._unapplied = list(earlier.trees(range(scored_rounds, earlier.rounds)))
            self.scanner.rows.add_trees(self._unapplied)
        else:
            for span, held in spans:
                copies = [RowCopy(index, len(own), own.start) for index, own in enumerate(held.row_ranges)]
                self._copied.copy(held, ranges, {span: copies})
            self._copied.entries.fill(rows.bins, self._copied.places)
        self.scanner.rows.advance()

    def state(self) -> ModeState:
        return {"features": self._features and self._features[0].state, "rows": self._sample and self._sample.state}

    def keep_models(self, remaining: Remaining) -> None:
        super().keep_models(remaining)
        self._unapplied = [some._replace(roots=some.roots.take(remaining.trees, 1)) for some in self._unapplied]
        if self._features:
            for part in self._features:
                part.keep_models(remaining)
        if self._sample:
            self._all_rows.keep_models(remaining)
            self._sample.keep_models(remaining)

    def verify(self) -> None:
        super().verify()
        self._copied.verify()
        if self._sample:
            self._all_rows.verify()

    def begin_round(self, samplings: Sequence[Sampling], index: int, batches: Batches) -> None:
        intervals, sampling = [own.working_set_refresh for own in samplings], samplings[0]
        draws_rows = self._sample and index % (sampling.working_set_refresh or FIXED_INTERVAL) == 0
        if not (draws_rows or (self._features and self._features[0].due(index, intervals))):
            return
        rows = self._all_rows
        if self._sample:
            self.update_training_scores()
            rows.advance()
        reading = self._copied.reading(rows.bins)
        if self._features:
            chooser, copy = self._features
            chooser.refresh(index, intervals, batches, rows.bins if self._sample else self._copied)
            new = self._admit(chooser, copy)
            if self._sample:
                reading = copy.reading(rows.bins, 0, copy.held(chooser.chosen)[0])
            else:
                with self._traffic.spending("working_set"):
                    copy.fetch(rows.bins, new)
        if self._sample:
            with self._traffic.spending("working_set"):
                self._sample.draw(index, sampling.working_rows_key(index), self._copied, *reading)
                self.scanner.rows.advance()

    def grow(self, batch: TreeBatch) -> GrownTrees:
        if self._features:
            self.scanner = self._features[1].scanner_of(self.scanner.rows.model_of_tree[batch.trees.start])
        return super().grow(batch)

    def end_round(self, done: Round) -> None:
        super().end_round(done)
        if self._features:
            self._features[0].note(done)
        if self._sample:
            self._unapplied.append(FinishedTrees.of_round(done))

    def update_training_scores(self) -> None:
        self._all_rows.add_trees(self._unapplied)
        self._unapplied = []

    def _admit(self, chooser: WorkingFeatures, copy: WorkingCopy) -> dict[int, np.ndarray]:
        self.candidates = chooser.chosen
        return copy.admit(chooser.chosen)
