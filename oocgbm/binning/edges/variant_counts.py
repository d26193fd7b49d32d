"""Measures each variant's allele frequency and commonest genotype in the sample, for the store's `VariantRecord`."""

import numpy as np

from oocgbm.binning.edges.sorted_sample import SortedSample, rows_of_value, unlisted_zeros
from oocgbm.columns.roles import ColumnRoles
from oocgbm.model.loci import Loci
from oocgbm.model.variant_record import VariantRecord
from oocgbm_kernels.cpu.threads import compiled
from oocgbm_storage import Names


class VariantCounts:
    """Makes the record of a source whose first columns are variants, with the `other_alleles`, at `loci`."""

    def __init__(self, other_alleles: Names, loci: Loci, roles: ColumnRoles) -> None:
        self._other_alleles, self._loci, self._roles = other_alleles, loci, roles
        self._percents, self._commonest = np.zeros((2, len(roles.features)), np.uint8)

    def measure(self, some: slice, sample: SortedSample) -> None:
        """Takes the `sample` of these features among those that are read."""
        _measure(sample, self._percents[some], self._commonest[some])

    def record(self, sample_rows: int) -> VariantRecord | None:
        roles = self._roles
        if not len(chosen := np.flatnonzero(roles.columns < len(self._other_alleles))):
            return None
        arrays = self._other_alleles.take(roles.columns[chosen]), self._percents[chosen], self._commonest[chosen]
        return VariantRecord(roles.features[chosen], *arrays, self._loci.take(roles.columns[chosen]), sample_rows)


@compiled
def _measure(sample: SortedSample, percents: np.ndarray, commonest: np.ndarray) -> None:
    """A dosage counts as the nearest genotype. A variant without any value gets the frequency that says least."""
    counts = np.empty(3, np.int64)
    for feature in range(len(percents)):
        counts[0], counts[1], counts[2], copies = unlisted_zeros(sample, feature), 0, 0, 0.0
        for place in range(sample.starts[feature], sample.stops[feature]):
            value, rows = sample.values[place], rows_of_value(sample, place)
            if value >= 0 and value <= 2:
                counts[int(value + 0.5)] += rows
                copies += value * rows
        called = counts[0] + counts[1] + counts[2]
        percents[feature] = min(int(50 * copies / called), 99) if called else 50
        commonest[feature] = 0 if counts[0] >= max(counts[1], counts[2]) else 1 if counts[1] >= counts[2] else 2
