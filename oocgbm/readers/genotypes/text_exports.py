"""PLINK's tables of allele counts: .traw, with a variant on each line, and .raw, with a sample on each."""

import dataclasses

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oocgbm.model.variant_record import UNKNOWN_ALLELE
from oocgbm.params import Params
from oocgbm.readers.by_feature.transposed import spool_lines
from oocgbm.readers.genotypes.cohort import aligned_to
from oocgbm.readers.genotypes.genotype_file import GenotypeFile
from oocgbm.readers.genotypes.plink_columns import FAM_NAMES, ID, PHENOTYPE
from oocgbm.readers.genotypes.variants import Variants, as_strings
from oocgbm.readers.precedent import NO_PRECEDENT, Precedent
from oocgbm.readers.shard import ColumnMap
from oocgbm.readers.source import OwnRoles, Source, one_by_one
from oocgbm.readers.text.shards import open_text_shards
from oocgbm_storage.locations import Location
from oocgbm_storage.names import Names

# The places in a .traw file of the arguments of `Variants.of`, and of the first sample.
_TRAW_FIELDS, _FIRST_SAMPLE = (1, 4, 5, 0, 3), 6
# A heading is ID_ALLELE, and may go on with the other allele, as in rs1_A(/G).
_RAW_HEADING = r"^(?P<id>.+)_(?P<counted>[^_(]+)(?:\(/(?P<other>.+)\))?$"


def open_traw(path: Location, params: Params) -> GenotypeFile:
    # The other parameters for text describe a joined table, and not this file.
    layout = Params.parse({"host_memory": params.host_memory or "auto", "encoding": params.encoding})
    (shard,) = open_text_shards([path], layout, True, NO_PRECEDENT, one_by_one)
    assert shard.schema is not None
    shard.columns = ColumnMap(str(path), np.arange(shard.schema.width))
    lines = Source(shard.schema, lambda: (part for part in shard.parts()))
    matrix, fields = spool_lines(lines, np.arange(_FIRST_SAMPLE, shard.schema.width), _TRAW_FIELDS, params)
    families, ids = zip(*map(_split_id, (shard.schema.names or ())[_FIRST_SAMPLE:]), strict=True)
    return GenotypeFile(matrix, Variants.of(*fields), {"FID": as_strings(families), ID: as_strings(ids)}, None)


def _split_id(heading: str) -> tuple[str, str]:
    """Return the FID and the IID in a heading FID_IID. Either may have underscores, but the two are often equal."""
    half = heading[: len(heading) // 2]
    family, _, own = (half, "_", half) if heading == f"{half}_{half}" else heading.partition("_")
    return family, own or family


def as_raw_cohort(source: Source, params: Params, precedent: Precedent) -> Source:
    """Return `source`, a .raw file's table, with PLINK's id and phenotype, and with the training data's alleles."""
    schema, first = source.schema, len(FAM_NAMES)
    # A model or a store may have been made from such a table in memory, where IID and the headings stay as they are.
    has_id = not params.id_column and (precedent.is_for_predicting or ID not in precedent.names)
    roles = OwnRoles(FAM_NAMES.index(ID) if has_id else None, FAM_NAMES.index(PHENOTYPE))
    schema = dataclasses.replace(schema, own_roles=roles, has_genotypes=True)
    given = as_strings(Names.of(schema.names or ())[first:])
    headings, long_headings = pc.extract_regex(given, _RAW_HEADING), given.filter(pc.ends_with(given, ")"))
    is_known = pc.any(pc.is_in(long_headings, as_strings(Names.of(precedent.trained_names)))).as_py()
    if is_known or headings.null_count or not len(headings):
        return dataclasses.replace(source, schema=schema)
    ids, counted, other = headings.flatten()
    other = pc.if_else(pc.equal(other, ""), pa.scalar(UNKNOWN_ALLELE, other.type), other)
    variants = Variants(ids, counted, other)
    schema = dataclasses.replace(schema, names=Names.join([FAM_NAMES, variants.names]))
    return aligned_to(precedent, dataclasses.replace(source, schema=schema), variants, params, first)
