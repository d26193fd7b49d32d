"""The sample of the features that come as packed genotypes, which is only a count of each genotype."""

from collections.abc import Callable

import numpy as np

from oocgbm.binning.edges.row_picker import RowPicker
from oocgbm.binning.edges.sorted_sample import SortedSample
from oocgbm.readers.packed_genotypes import MISSING, ONE, TWO, PackedGenotypes, row_mask
from oocgbm.runtime.progress import task

# The values that are listed for a feature, ascending, with their codes.
_LISTED = ((1.0, ONE), (2.0, TWO))

# Returns a batch of genotypes, and the column of each of its features.
ReadGenotypes = Callable[[], tuple[PackedGenotypes, np.ndarray]]


class GenotypeSample:
    """Counts the genotypes in the rows that `picker` samples, for any of a table's `features`.

    The sample may shrink until all features have been seen. Those that came before its size was sure are read again.
    """

    def __init__(self, picker: RowPicker, features: int) -> None:
        self._picker = picker
        self._counts, self._is_counted = np.zeros((features, 3), np.int32), np.zeros(features, bool)
        # For each batch: its features, the size of the sample that it was counted for, and how to read it again.
        self._batches: list[tuple[slice, int | None, ReadGenotypes]] = []
        self._mask: tuple[int, np.ndarray] | None = None

    def add(
        self,
        features: slice,
        genotypes: PackedGenotypes,
        positions: np.ndarray,
        may_shrink: bool,
        read_again: ReadGenotypes,
    ) -> None:
        """Takes all the rows of `features`, which are the columns `positions`. `read_again` returns those two anew."""
        self._is_counted[features] = True
        is_worth_counting = not may_shrink or genotypes.rows <= self._picker.size
        size = self._count(features, genotypes, positions) if is_worth_counting else None
        self._batches.append((features, size, read_again))

    def finish(self, rows: int, lengths: np.ndarray) -> None:
        """Counts what is not yet counted for the final sample of `rows` rows, and sets those features' `lengths`."""
        lengths[self._is_counted] = len(_LISTED)
        batches, self._batches = [batch for batch in self._batches if batch[1] != rows], []
        with task("Sampling", sum(features.stop - features.start for features, _, _ in batches), "features") as bar:
            for features, _, read_again in batches:
                self._count(features, *read_again())
                bar.advance(features.stop - features.start)

    def copy_into(self, sample: SortedSample, features: slice) -> SortedSample:
        """Returns `sample`, which is of these `features`, with the genotypes among them."""
        if not len(own := np.flatnonzero(self._is_counted[features])):
            return sample
        counts, repeats = self._counts[features][own], np.ones(len(sample.values), np.int32)
        sample.nans[own] = counts[:, MISSING]
        for value, code in _LISTED:
            having = counts[:, code] > 0
            places = sample.stops[own[having]]
            sample.values[places], repeats[places] = value, counts[having, code]
            sample.stops[own[having]] += 1
        return sample._replace(repeats=repeats)

    def _count(self, features: slice, genotypes: PackedGenotypes, positions: np.ndarray) -> int:
        """Counts `features` in the sample as it is now, and returns its size."""
        picker, rows = self._picker, genotypes.rows
        if rows <= picker.size:
            self._counts[features] = genotypes.counts[positions]
            return rows
        if self._mask is None or self._mask[0] != picker.size:
            picker.extend(rows)
            picker.settle()
            self._mask = picker.size, row_mask(picker.pick(0, rows)[0], rows)
        self._counts[features] = genotypes.counts_among(self._mask[1])[positions]
        return picker.size
