"""Applies `missing_values` to a kept column, whatever its type."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from oocgbm.readers.source import ColumnKind
from oocgbm.readers.typed.values import as_names, in_one_piece, kind_of


def is_listed(texts: pa.Array, missing_values: Sequence[str]) -> np.ndarray:
    """Which texts are among `missing_values`, as words or as numbers: -9 also stands for -9.0."""
    import pyarrow.compute as pc

    from oocgbm.readers.strings import PLAIN, Spelling, as_words, read_numbers

    words, spelling = as_words(texts), Spelling(missing=tuple(missing_values))
    is_word = np.asarray(pc.is_in(words, pa.array(spelling.missing, words.type)))
    return is_word | np.isin(read_numbers(words, PLAIN), spelling.missing_numbers)


def without_missing(column: pa.Array | pa.ChunkedArray, missing_values: Sequence[str]) -> pa.Array | pa.ChunkedArray:
    """The column, with nulls where it holds one of `missing_values`."""
    if not missing_values or kind_of(column.type) not in (ColumnKind.NUMBER, ColumnKind.TEXT):
        return column
    try:
        codes, texts = as_names(column)
    except pa.ArrowInvalid:  # bytes that are not text
        return column
    is_missing = np.isin(codes, np.flatnonzero(is_listed(texts, missing_values)))
    if not is_missing.any():
        return column
    column = in_one_piece(column)
    if column.type in (pa.string_view(), pa.binary_view()):
        column = column.cast(pa.string())
    return column.take(pa.array(np.arange(len(column)), mask=is_missing))
