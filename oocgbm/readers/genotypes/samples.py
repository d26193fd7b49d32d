"""The samples of a cohort: their ids, and what a .fam or .psam file says about them."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oocgbm.errors import InputError
from oocgbm.readers.genotypes.plink_columns import FAM_NAMES, ID, MISSING_PHENOTYPE
from oocgbm.readers.text.field_lines import read_fields
from oocgbm.readers.values.strings import numbers_of
from oocgbm_storage.locations import Location

# By name, a column with an item for each sample. It has `ID`, which is text.
Samples = Mapping[str, pa.Array]

_TEXT_NAMES = (*FAM_NAMES[:4], "SID")
_SEXES = {"1": 1.0, "m": 1.0, "male": 1.0, "2": 2.0, "f": 2.0, "female": 2.0}


def samples_named(ids: Sequence[str]) -> Samples:
    return {ID: pa.array(ids, pa.large_string())}


def read_samples(path: Location, encoding: str | None) -> Samples:
    """Read a .fam or .psam file. A column of phenotypes without any value is left out."""
    columns = read_fields(path, encoding, lambda fields: FAM_NAMES[:5] if fields == 5 else FAM_NAMES, is_even=True)
    if ID not in columns:
        raise InputError(f"{path} has no column {ID}")
    for name in [name for name in columns if name not in _TEXT_NAMES]:
        columns[name] = _sexes(columns[name]) if name == "SEX" else phenotypes_of(columns[name])
    return {name: column for name, column in columns.items() if name == "SEX" or column.null_count < len(column)}


def default_label(samples: Samples) -> str | None:
    """Return the name of the samples' phenotype, if they have exactly one."""
    names = [name for name in samples if name not in (*_TEXT_NAMES, "SEX")]
    return names[0] if len(names) == 1 else None


def phenotypes_of(texts: pa.Array) -> pa.Array:
    """Return phenotypes by PLINK's rules: -9 is missing, and a column of only 0, 1 and 2 means missing, 0 and 1."""
    numbers, is_word = numbers_of(texts)
    if is_word.any():
        return pc.if_else(numbers == MISSING_PHENOTYPE, None, texts)
    numbers = np.where(numbers == MISSING_PHENOTYPE, np.nan, numbers)
    if np.isin(numbers[~np.isnan(numbers)], (0, 1, 2)).all():
        numbers = np.where(numbers == 0, np.nan, numbers - 1)
    return pa.array(numbers, mask=np.isnan(numbers))


def _sexes(texts: pa.Array) -> pa.Array:
    known = pc.index_in(pc.ascii_lower(texts), pa.array(list(_SEXES), texts.type))
    return pa.array(list(_SEXES.values())).take(known)
