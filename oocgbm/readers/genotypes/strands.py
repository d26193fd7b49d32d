"""Finds the A/T and C/G variants that a cohort has on the other strand than the training data, by their frequencies.

The alleles of such a variant look the same on both strands, so only a frequency near its complement gives it away.
"""

import contextlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oocgbm.errors import InputError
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


def check_strands(source: Source, first: int, match: Match, precedent: Precedent, limits: ReadLimits) -> None:
    """Refuse `source`, which is not flipped yet, if a needed variant's frequency mirrors the training data's.

    The variants of `match` are its columns from `first` on.
    """
    if (record := precedent.record.variants) is None:
        return
    places, trained = record.places_of(match.features), Names.of(precedent.trained_names)
    columns = np.flatnonzero((places >= 0) & np.isin(match.features, precedent.needed))
    counted = pc.replace_substring_regex(as_strings(trained.take(match.features[columns])), "^.*_", "")
    pairs = joined_by("/", counted, as_strings(record.other_alleles.take(places[columns])))
    expected = (record.percents[places[columns]] + 0.5) / 100
    is_telling = np.asarray(pc.is_in(pairs, pa.array(_AMBIGUOUS, pairs.type))) & (abs(expected - 0.5) > _LEAST_DISTANCE)
    columns, expected = columns[is_telling], expected[is_telling]
    if not len(columns):
        return
    copies, called = _count_alleles(source, first + columns, limits)
    with np.errstate(invalid="ignore", divide="ignore"):
        found = abs(match.is_flipped[columns] - copies / called / 2)
        error = np.sqrt((1 / called + 1 / record.samples) / 8)
    is_across = np.sign(0.5 - expected) * (found - 0.5) > _LEAST_DISTANCE
    mirrored = np.flatnonzero(is_across & (abs(found - expected) > _STANDARD_ERRORS * error))
    for index in mirrored[:1]:
        more = f" (like {len(mirrored) - 1:,} more)" * (len(mirrored) > 1)
        raise InputError(
            f"{source.schema.origin}: the A/T or C/G variant {quote(trained[match.features[columns[index]]])}{more} "
            f"seems to be on the other strand, since its allele has the frequency {found[index]:.2f}, but had "
            f"{expected[index]:.2f} in the training data. Turn it with plink --flip, or give check_strands=false if "
            "the populations do differ that much"
        )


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
