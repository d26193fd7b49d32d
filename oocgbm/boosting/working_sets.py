"""Grows many trees on some of the features, some of the rows, or both, and chooses those afresh now and then."""

import numpy as np

from oocgbm.boosting.feature_slots import FeatureSlots
from oocgbm.boosting.growth import Batches, Growth
from oocgbm.boosting.nodes import Round
from oocgbm.boosting.rows import TrainingRows
from oocgbm.boosting.sampling import working_rows_key
from oocgbm.boosting.scanner import Scanner
from oocgbm.boosting.working_features import WorkingFeatures
from oocgbm.boosting.working_rows import WorkingRows
from oocgbm.params import Params
from oocgbm.streaming.bins import GROUP_BITS
from oocgbm.streaming.copied_bins import BitRanges, CopiedBins

# Before the first tree there is only a root to score features at, and the first few trees change the picture most.
EARLY_REFRESHES = (1, 4)
# Their tables are on the device together while they are applied.
_ROUNDS_PER_SWEEP = 128


class WorkingSets(Growth):
    def __init__(
        self,
        scanner: Scanner,
        copied: CopiedBins,
        all_rows: TrainingRows,
        usable: np.ndarray,
        folds: int,
        features: tuple[WorkingFeatures, FeatureSlots] | None,
        sample: WorkingRows | None,
    ) -> None:
        super().__init__(scanner, usable, folds)
        self._copied, self._all_rows, self._usable = copied, all_rows, usable
        self._features, self._sample = features, sample
        self._unapplied: list[Round] = []
        """Grown on the sample, and not yet in the scores of all rows."""

    def begin_round(self, params: Params, index: int, batches: Batches) -> None:
        if index % params.working_set_refresh and not (self._features and index in EARLY_REFRESHES):
            return
        rows = self._all_rows
        if self._sample:
            self.update_training_scores()
            rows.advance()
        ranges = self._refresh_features(batches, *self._features) if self._features else self._whole_rows()
        if self._sample:
            self._sample.redraw(working_rows_key(params, index), self._copied, ranges)
        else:
            self._copied.copy(rows.bins, ranges)

    def end_round(self, done: Round) -> None:
        super().end_round(done)
        if self._features:
            self._features[0].note(done)
        if self._sample:
            self._unapplied.append(done)

    def update_training_scores(self) -> None:
        while self._unapplied:
            self._all_rows.add_rounds(self._unapplied[:_ROUNDS_PER_SWEEP])
            del self._unapplied[:_ROUNDS_PER_SWEEP]

    def _refresh_features(self, batches: Batches, chooser: WorkingFeatures, slots: FeatureSlots) -> BitRanges:
        """Returns what has to be copied from the store."""
        rows = self._all_rows
        every_feature = batches(rows, [self._usable] * len(rows.trees))
        self.candidates = chooser.choose(every_feature, rows.bins if self._sample else self._copied)
        wanted = np.unique(np.concatenate(self.candidates))
        new = slots.admit(wanted, np.zeros(len(rows.features)))
        self.scanner.set_layout(slots.layout())
        return slots.bit_ranges(wanted if self._sample else new, rows.bins.places)

    def _whole_rows(self) -> BitRanges:
        widths = self._all_rows.bins.places.group_widths
        group, word = np.nonzero(4 * np.arange(GROUP_BITS // 32) < widths[:, None])
        words = GROUP_BITS * group + 32 * word
        return BitRanges(words, words, np.full(len(words), 32))
