"""Handles PLINK's .raw export: a plain table whose first columns are ids and a phenotype, and not features."""

from collections.abc import Callable

import numpy as np

from oocgbm.errors import InputError
from oocgbm.readers.genotypes.plink_columns import MISSING_PHENOTYPE, is_raw
from oocgbm.readers.source import Schema

_IDS, _PHENOTYPE = (0, 1, 2, 3), 5


def plink_non_features(schema: Schema, categorical: np.ndarray) -> list[int]:
    """Returns a PLINK .raw file's id and phenotype columns that are not in `categorical`, or [] for other tables."""
    if not is_raw(schema):
        return []
    return [column for column in (*_IDS, _PHENOTYPE) if column not in categorical]


def is_plink_phenotype(schema: Schema, column: int | None) -> bool:
    return schema.has_genotypes or (column == _PHENOTYPE and is_raw(schema))


def check_phenotypes(labels: np.ndarray, place: Callable[[int], str]) -> None:
    for row in np.flatnonzero(labels == MISSING_PHENOTYPE)[:1].tolist():
        raise InputError(
            f"{place(row)}: the label is -9, which PLINK writes for a missing phenotype; "
            "give missing_values=-9 missing_label=skip"
        )
