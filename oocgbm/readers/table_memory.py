"""The least memory in which a table can be read and binned. A reader refuses a table that is too wide for it."""

import math
from typing import NamedTuple, Self

import numpy as np

from oocgbm.params import Params

_USUAL_SAMPLE_ROWS = 200_000
_FEATURES_AT_FULL_SAMPLE = 1280
_LEAST_ROWS_PER_BIN = 32
# The sample is sized by the values of this many consecutive rows. No sample is cut to fewer rows than that.
STRETCH_ROWS = 2 * _LEAST_ROWS_PER_BIN

# Each column has a name, and entries in look-up tables, summaries and the feature table.
_BYTES_PER_COLUMN = 400
# The finished store loads its feature table while binning still holds a copy. Up to `_UNCOUNTED_COLUMNS`, the second
# copy counts as part of the interpreter's own memory.
_BYTES_PER_BINNED_COLUMN, _UNCOUNTED_COLUMNS = 240, 128_000
# Counting half a dozen values takes 1 KB, which must fit an eighth of the working memory.
_WORKING_BYTES_PER_TEXT_COLUMN = 8000
# Each step needs room for a few rows, with their text.
WORKING_BYTES_PER_COLUMN = 256
# A sparse table is read by its entries, so a column costs only its places in arrays, and two edges at the least.
_BYTES_PER_SPARSE_COLUMN, _WORKING_BYTES_PER_SPARSE_COLUMN, LEAST_SPARSE_EDGES = 280, 128, 2
# Reading without edges, as prediction does, holds no statistics and no feature table.
_BYTES_PER_UNBINNED_SPARSE_COLUMN = 64
_LEAST_WORKING_BYTES = 8_000_000
# An edge lasts in the feature table, and for a while it is also in a copy of the table with a mask.
BYTES_PER_EDGE, LASTING_BYTES_PER_EDGE = 17, 8
# Sorting one feature holds its values, the distinct values with their counts, and the keys of the sample.
SEARCH_BYTES_PER_SAMPLE_ROW = 48


def least_memory(columns: int, edges: int = 0, sample_rows: int = 0, texts: int = 0, *, is_sparse: bool = False) -> int:
    """Return the least `host_memory` for a table with this many columns, bin edges, sampled rows and text columns."""
    sorting = 2 * sample_rows * SEARCH_BYTES_PER_SAMPLE_ROW
    reading = columns * (_WORKING_BYTES_PER_SPARSE_COLUMN if is_sparse else WORKING_BYTES_PER_COLUMN)
    reading += texts * _WORKING_BYTES_PER_TEXT_COLUMN
    return held_memory(columns, edges, is_sparse=is_sparse) + max(_LEAST_WORKING_BYTES, reading, sorting)


def held_memory(columns: int, edges: int, *, is_sparse: bool = False) -> int:
    """Return the bytes held throughout binning for the names and statistics of `columns`, and for `edges` bin edges."""
    if is_sparse:
        return (
            columns * (_BYTES_PER_SPARSE_COLUMN if edges else _BYTES_PER_UNBINNED_SPARSE_COLUMN)
            + edges * BYTES_PER_EDGE
        )
    twice = max(columns - _UNCOUNTED_COLUMNS, 0) if edges else 0
    return columns * _BYTES_PER_COLUMN + twice * _BYTES_PER_BINNED_COLUMN + edges * BYTES_PER_EDGE


def advise_memory(parameter: str, least: int) -> str:
    return f"the least that would do is {parameter}={math.ceil(least / 1e6)}MB"


class SampleSize(NamedTuple):
    """How many rows to sample: `wanted`, or fewer if they would hold over `values` non-zero values."""

    wanted: int
    values: int
    least: int

    @classmethod
    def for_edges(cls, wanted_rows: int, max_bin: int) -> Self:
        values = max(wanted_rows, _USUAL_SAMPLE_ROWS) * _FEATURES_AT_FULL_SAMPLE
        return cls(wanted_rows, values, _LEAST_ROWS_PER_BIN * max_bin)

    def rows(self, stretch_values: int) -> int:
        """Return the size for a table that has up to this many non-zero values in `STRETCH_ROWS` rows."""
        return min(self.wanted, max(self.values * STRETCH_ROWS // max(stretch_values, 1), self.least))

    def rows_without_zeros(self, features: int) -> int:
        """Return the smallest size that a table of this many features can get."""
        return self.rows(features * STRETCH_ROWS)


def most_edges(max_bins: np.ndarray, params: Params, sample_rows: int | np.ndarray) -> int:
    """Return an upper bound on the total number of bin edges, if feature i has at most `max_bins[i]` bins.

    Each bin needs `min_data_in_bin` of the `sample_rows`, except the bins around zero and at the two extremes. An
    array counts each feature's sampled rows that are not zero.
    """
    return int(np.minimum(max_bins, sample_rows // params.min_data_in_bin + 5).sum())
