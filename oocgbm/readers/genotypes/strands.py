"""Finds the variants whose alleles fit the training data's although they are the wrong way round, by their frequencies.

The alleles of an A/T or C/G variant look the same on both strands, and an insertion has those of a deletion. Only a
frequency near its complement gives such a variant away.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oocgbm.errors import InputError
from oocgbm.model.variant_record import UNKNOWN_ALLELES, VariantRecord
from oocgbm.readers.genotypes.alleles import Match
from oocgbm.readers.genotypes.variants import as_strings, joined_by
from oocgbm.readers.packed_genotypes import MISSING, ONE, TWO, PackedGenotypes
from oocgbm.readers.precedent import Precedent
from oocgbm.readers.source import ReadLimits, ReadRules, Source
from oocgbm.runtime.progress import task
from oocgbm.runtime.user_text import quote
from oocgbm_storage.names import Names

_AMBIGUOUS = ("A/T", "T/A", "C/G", "G/C")
# A frequency that is nearer to one half than this says nothing about the strand.
_LEAST_DISTANCE = 0.1
# Among a million variants, sampling alone gives a difference of this many standard errors less than once.
_STANDARD_ERRORS = 5


class AmbiguousVariants:
    """The variants among the training data's `features` that only their frequency shows to be turned, and can.

    `names` are those of all its features. `chosen` has the variants' indices in `features`.
    """

    def __init__(self, record: VariantRecord, names: Sequence[str], features: np.ndarray) -> None:
        places = record.places_of(features)
        chosen = np.flatnonzero((places >= 0) & (abs(record.frequencies(places) - 0.5) > _LEAST_DISTANCE))
        own_names, others = (
            Names.of(names).take(features[chosen]),
            as_strings(record.other_alleles.take(places[chosen])),
        )
        counted = pc.replace_substring_regex(as_strings(own_names), "^.*_", "")
        is_indel = np.asarray(pc.not_equal(pc.binary_length(counted), pc.binary_length(others)))
        is_indel = is_indel & ~np.asarray(pc.is_in(others, as_strings(list(UNKNOWN_ALLELES))))
        is_kept = is_indel | np.asarray(pc.is_in(joined_by("/", counted, others), pa.array(_AMBIGUOUS, others.type)))
        self.chosen, self._names, self._is_indel = (
            chosen[is_kept],
            own_names.take(np.flatnonzero(is_kept)),
            is_indel[is_kept],
        )
        self._expected, self._samples = record.frequencies(places[self.chosen]), record.samples

    def check(self, origin: str, found: np.ndarray, samples: Any) -> None:
        """Refuse `origin` if the frequencies `found` among so many of its `samples` mirror the training data's."""
        expected = self._expected
        with np.errstate(divide="ignore"):
            error = np.sqrt((1 / samples + 1 / self._samples) / 8)
        is_across = np.sign(0.5 - expected) * (found - 0.5) > _LEAST_DISTANCE
        mirrored = np.flatnonzero(is_across & (abs(found - expected) > _STANDARD_ERRORS * error))
        for index in mirrored[:1]:
            more = f" (like {len(mirrored) - 1:,} more)" * (len(mirrored) > 1)
            kind, suspicion, remedy = "A/T or C/G variant", "on the other strand", "Turn it with plink --flip"
            if self._is_indel[index]:
                kind, suspicion, remedy = "insertion or deletion", "the opposite one", "Drop it from the files"
            raise InputError(
                f"{origin}: the {kind} {quote(self._names[index])}{more} seems to be {suspicion}, since its allele has "
                f"the frequency {found[index]:.2f}, but had {expected[index]:.2f} in the training data. {remedy}, or "
                "give check_strands=false if the populations do differ that much"
            )


def check_strands(source: Source, first: int, match: Match, precedent: Precedent, limits: ReadLimits) -> None:
    """Refuse `source`, which is not flipped yet, if a needed variant's frequency mirrors the training data's.

    The variants of `match` are its columns from `first` on.
    """
    if (record := precedent.record.variants) is None:
        return
    columns = np.flatnonzero(np.isin(match.features, precedent.needed))
    variants = AmbiguousVariants(record, precedent.trained_names, match.features[columns])
    if not len(columns := columns[variants.chosen]):
        return
    copies, called = _count_alleles(source, first + columns, limits)
    with np.errstate(invalid="ignore"):
        variants.check(source.schema.origin, abs(match.is_flipped[columns] - copies / called / 2), called)


def _count_alleles(source: Source, columns: np.ndarray, limits: ReadLimits) -> tuple[np.ndarray, np.ndarray]:
    """Return the sum of each of `columns`, and how many of its values are not missing."""
    copies, called = np.zeros((2, len(columns)))
    with contextlib.closing(source.parts()) as parts, task("Checking strands", len(columns), "features") as bar:
        for part in parts:
            step = part.best_columns(limits) or len(columns)
            for some in (slice(first, first + step) for first in range(0, len(columns), step)):
                for batch in part.batches(columns[some], limits, ReadRules(bad_rows="missing", allows_packed=True)):
                    if isinstance(batch.values, PackedGenotypes):
                        counts = batch.values.counts[batch.positions]
                        copies[some] += 2 * counts[:, TWO] + counts[:, ONE]
                        called[some] += batch.rows - counts[:, MISSING]
                    else:
                        values = batch.values[:, batch.positions]
                        copies[some] += np.nansum(values, axis=0, dtype=np.float64)
                        called[some] += np.count_nonzero(values == values, axis=0)
                bar.advance(min(len(columns[some]), len(columns) - bar.completed))
    return copies, called
