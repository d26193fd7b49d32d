"""Opens the genotype files of one cohort as a table: the variants of all the files, and then the samples' columns."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oocgbm.errors import InputError
from oocgbm.params import Params
from oocgbm.readers.annotations import AskedColumns
from oocgbm.readers.by_feature.matrix import SideBySide
from oocgbm.readers.by_feature.table import source_of, with_annotations
from oocgbm.readers.genotypes.alleles import Match, match_variants
from oocgbm.readers.genotypes.genotype_file import GenotypeFile
from oocgbm.readers.genotypes.plink_columns import ID
from oocgbm.readers.genotypes.samples import Samples
from oocgbm.readers.genotypes.strands import check_strands
from oocgbm.readers.genotypes.variants import Variants, as_names_list, joined_by
from oocgbm.readers.precedent import Precedent
from oocgbm.readers.source import ReadLimits, Schema, Source, check_width, has_own_names
from oocgbm.runtime.progress import log
from oocgbm.runtime.user_text import quote
from oocgbm_storage.locations import Location
from oocgbm_storage.names import Names

GenotypeOpener = Callable[[Location, Params], GenotypeFile]


def open_cohort(
    paths: Sequence[Location],
    openers: Sequence[GenotypeOpener],
    params: Params,
    precedent: Precedent,
    asked: AskedColumns,
) -> Source:
    """Return the table of the genotype files `paths`, such as one for each chromosome, with the same samples."""
    origin = str(paths[0]) if len(paths) == 1 else f"{paths[0]} (with {len(paths) - 1:,} more)"
    matrices, lists, samples, label = [], [], None, None
    for path, opener in zip(paths, openers, strict=True):
        file = opener(path, params)
        samples, label = (file.samples, file.label) if samples is None else (samples, label)
        _check_same_samples(paths[0], samples, path, file.samples)
        matrices.append(file.matrix)
        lists.append(file.variants)
        check_width(origin, sum(map(len, lists)))
    assert samples is not None
    matrix, variants = SideBySide(matrices), Variants.join(lists)
    names = variants.names
    for column in names.repeats()[:1]:
        raise InputError(
            f"{origin} has more than one variant {quote(variants.ids[column].as_py())} that counts the allele "
            f"{quote(variants.counted[column].as_py())}; give each its own id, as plink2 --set-all-var-ids does, or "
            "drop the repeats with plink2 --rm-dup"
        )
    place = functools.partial(_place, origin, samples[ID])
    source = source_of(matrix, Schema(origin, len(names), names, has_genotypes=True), paths, place, params)
    notes = (f"{matrix.rows:,} samples and {matrix.width:,} variants",)
    source = dataclasses.replace(source, notes=notes, other_alleles=as_names_list(variants.other), loci=variants.loci)
    source = aligned_to(precedent, source, variants, params)
    label = None if params.label_column or precedent.label_name or precedent.is_for_predicting else label
    pa.default_memory_pool().release_unused()
    return with_annotations(source, samples, asked, ID, label)


def aligned_to(precedent: Precedent, source: Source, variants: Variants, params: Params, first: int = 0) -> Source:
    """Return `source`, whose columns from `first` on are `variants`, with the training data's names and alleles."""
    if not has_own_names(precedent.trained_names):
        return source
    match = match_variants(variants, precedent, source.schema.origin)
    if params.check_strands:
        check_strands(source, first, match, precedent, ReadLimits.for_opening(params))
    names, other_alleles = match.aligned(variants, Names.of(precedent.trained_names))
    if flipped := int(match.is_flipped.sum()):
        log.info("%s counts the other allele of %s variant(s), which are flipped", source.schema.origin, f"{flipped:,}")
        _warn_of_third_alleles(source.schema.origin, variants, match, precedent)
    return dataclasses.replace(
        source,
        schema=dataclasses.replace(source.schema, names=Names.join([(source.schema.names or ())[:first], names])),
        other_alleles=source.other_alleles and other_alleles,
        flipped=first + np.flatnonzero(match.is_flipped),
    )


def _warn_of_third_alleles(origin: str, variants: Variants, match: Match, precedent: Precedent) -> None:
    """Warn of the needed variants that are flipped although they have several ALT alleles, each with its column."""
    ids, is_needed = as_names_list(variants.ids), np.isin(match.features, precedent.needed)
    flipped = variants.ids.filter(match.is_flipped & is_needed)
    if len(doubtful := flipped.filter(pc.is_in(flipped, variants.ids.take(pa.array(ids.repeats(), pa.int64()))))):
        log.warning(
            "%s: %s flipped variant(s), such as %s, have a third allele, whose copies count as the trained one",
            *(origin, f"{len(doubtful):,}", quote(doubtful[0].as_py())),
        )


def _check_same_samples(first: Location, samples: Samples, path: Location, others: Samples) -> None:
    ids, other_ids = samples[ID], others[ID]
    if "FID" in samples and "FID" in others and len(ids.unique()) < len(ids):
        # The ids count within families.
        ids, other_ids = (joined_by(" ", some["FID"], some[ID]) for some in (samples, others))
    if ids.equals(other_ids):
        return
    if len(ids) != len(other_ids):
        difference = f"it has {len(other_ids):,}, and not {len(ids):,}"
    else:
        row = pc.index(pc.equal(ids, other_ids), False).as_py()
        difference = f"number {row + 1:,} is {quote(other_ids[row].as_py())}, and not {quote(ids[row].as_py())}"
    raise InputError(
        f"{path} has different samples than {first}: {difference}. The files of a cohort must list the same samples "
        "in the same order; to add other samples to a store, give append=true"
    )


def _place(origin: str, ids: pa.Array, row: int) -> str:
    return f"{origin}, sample {quote(ids[row].as_py())}"
