"""The columns with which PLINK describes a sample, in a .fam file and at the start of a .raw file."""

from oocgbm.readers.source import Schema

ID, PHENOTYPE = "IID", "PHENOTYPE"
FAM_NAMES = ("FID", ID, "PAT", "MAT", "SEX", PHENOTYPE)
MISSING_PHENOTYPE = -9


def is_raw(schema: Schema) -> bool:
    """Return whether a table is PLINK's .raw export, which starts with the columns of a .fam file."""
    return tuple((schema.names or ())[: len(FAM_NAMES)]) == FAM_NAMES
