"""Matches a cohort's variants to the features of a model or a store, whichever allele the cohort counts."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oocgbm.errors import InputError
from oocgbm.model.variant_record import UNKNOWN_ALLELE, UNKNOWN_ALLELES
from oocgbm.readers.genotypes.variants import Variants, as_names_list, as_strings, joined_by
from oocgbm.readers.precedent import Precedent
from oocgbm.runtime.user_text import quote
from oocgbm_storage.names import ABSENT, Names

_COMPLEMENTS = str.maketrans("ACGT", "TGCA")


class Match(NamedTuple):
    """For each of a cohort's variants, its feature in the training data or ABSENT, and whether it must be flipped."""

    features: np.ndarray
    is_flipped: np.ndarray

    def aligned(self, variants: Variants, trained: Names) -> tuple[Names, Names]:
        """Return the columns' names and other alleles, once they count the alleles of the features `trained`."""
        matched = np.flatnonzero(self.features != ABSENT)
        names = pc.replace_with_mask(
            as_strings(variants.names), self.features != ABSENT, as_strings(trained.take(self.features[matched]))
        )
        # A variant that has a feature's name, but other alleles, must not pass for that feature.
        is_namesake = pc.and_(self.features == ABSENT, pc.is_in(names, as_strings(trained)))
        names = pc.if_else(is_namesake, joined_by("/", names, variants.other), names)
        return as_names_list(names), as_names_list(pc.if_else(self.is_flipped, variants.counted, variants.other))


def match_variants(variants: Variants, precedent: Precedent, origin: str) -> Match:
    """Match `variants` by id and alleles. Alleles that match neither way are an error in a feature that is needed."""
    trained = Names.of(precedent.trained_names)
    others = _other_alleles(precedent, len(trained))
    match = Match(trained.find(variants.names), np.zeros(len(variants), bool))
    match.features[~_agree(others, match.features, variants.other)] = ABSENT

    rest = np.flatnonzero(match.features == ABSENT)
    found = trained.find(as_names_list(joined_by("_", variants.ids.take(rest), variants.other.take(rest))))
    is_free = _agree(others, found, variants.counted.take(rest)) & ~np.isin(found, match.features)
    features, firsts = np.unique(found[is_free], return_index=True)
    match.features[rest[is_free][firsts]], match.is_flipped[rest[is_free][firsts]] = features, True
    _match_by_id(match, variants, precedent, others, origin)
    return match


def _other_alleles(precedent: Precedent, features: int) -> pa.Array:
    """Return each feature's other allele in the training data, or null where that is not known."""
    if (record := precedent.record.variants) is None:
        return pa.nulls(features, pa.large_string())
    places = record.places_of(np.arange(features))
    alleles = as_strings(record.other_alleles).take(pa.array(places, mask=places < 0))
    return pc.if_else(_is_unknown(alleles), None, alleles)


def _is_unknown(alleles: pa.Array) -> pa.Array:
    return pc.is_in(alleles, pa.array(UNKNOWN_ALLELES, alleles.type))


def _agree(others: pa.Array, features: np.ndarray, alleles: pa.Array) -> np.ndarray:
    """Return whether each of `features` is present, and its other allele may be the one in `alleles`."""
    is_same = pc.equal(others.take(pa.array(features, mask=features == ABSENT)), alleles).fill_null(True)
    return np.asarray(pc.or_(is_same, _is_unknown(alleles))) & (features != ABSENT)


def _match_by_id(match: Match, variants: Variants, precedent: Precedent, others: pa.Array, origin: str) -> None:
    """Match what is left where PLINK knew only one allele, since it saw no other. Refuse the rest, if it is needed."""
    trained, columns = Names.of(precedent.trained_names), np.flatnonzero(match.features == ABSENT)
    features = np.setdiff1d(np.arange(len(trained)), match.features) if len(columns) else columns
    ids = pc.replace_substring_regex(as_strings(trained.take(features)), "_[^_]*$", "")
    places = np.asarray(pc.index_in(ids, variants.ids.take(columns)).fill_null(ABSENT))
    features, columns = features[places != ABSENT], columns[places[places != ABSENT]]
    conflicts = []
    for feature, column, is_needed in zip(features, columns, np.isin(features, precedent.needed), strict=True):
        known = trained[feature].rpartition("_")[2], others[feature].as_py() or UNKNOWN_ALLELE
        given = variants.counted[column].as_py(), variants.other[column].as_py()
        ways = [way for way in (given, given[::-1]) if _may_be_same(known, way)]
        if ways and match.features[column] == ABSENT:
            match.features[column], match.is_flipped[column] = feature, ways[0] != given
        elif is_needed:
            conflicts.append((variants.ids[column].as_py(), given, known))
    for name, given, known in conflicts[:1]:
        is_complement = set(known) - set(UNKNOWN_ALLELES) <= {allele.translate(_COMPLEMENTS) for allele in given}
        more = f" (and so do those of {len(conflicts) - 1:,} more)" * (len(conflicts) > 1)
        raise InputError(
            f"{origin}: the variant {quote(name)} has the alleles {quote('/'.join(given))}, but had "
            f"{quote('/'.join(known))} in the training data, so they match neither way{more}. "
            + ("It is on the other strand: turn it with plink --flip" if is_complement else "It is another variant")
            + ", or drop it from the files and predict with absent_columns=missing"
        )


def _may_be_same(known: tuple[str, str], given: tuple[str, str]) -> bool:
    """Return whether two pairs of a counted and another allele share one of them, and differ in neither."""
    pairs = [pair for pair in zip(known, given, strict=True) if set(pair).isdisjoint(UNKNOWN_ALLELES)]
    return bool(pairs) and all(one == other for one, other in pairs)
