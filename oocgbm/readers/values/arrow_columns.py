"""Converts one Arrow column to numbers, or to category names that are written the same for every input format."""

import numpy as np
import pyarrow as pa

from oocgbm.readers.source import ColumnKind

_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_SECONDS_PER_DAY = 86_400
_TEXT_TYPE_IDS = frozenset(
    each.id
    for each in (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view())
)


def storage_type(arrow_type: pa.DataType) -> pa.DataType:
    """Return the type beneath any extension type or run-end encoding."""
    if isinstance(arrow_type, pa.BaseExtensionType):
        return storage_type(arrow_type.storage_type)
    return storage_type(arrow_type.value_type) if pa.types.is_run_end_encoded(arrow_type) else arrow_type


def as_one_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def storage_of(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return a column as one array, with its chunks joined and any extension type or run-end encoding undone."""
    column = as_one_array(column)
    if isinstance(column, pa.ExtensionArray):
        return storage_of(column.storage)
    if isinstance(column, pa.RunEndEncodedArray):
        import pyarrow.compute as pc

        return storage_of(pc.run_end_decode(column))
    return column


def is_plain(arrow_type: pa.DataType) -> bool:
    """Return whether this is a type of numbers or booleans that NumPy has too."""
    return pa.types.is_floating(arrow_type) or pa.types.is_integer(arrow_type) or pa.types.is_boolean(arrow_type)


def kind_of(arrow_type: pa.DataType) -> ColumnKind:
    arrow_type = storage_type(arrow_type)
    if pa.types.is_dictionary(arrow_type):
        kind = kind_of(arrow_type.value_type)
        return kind if kind in (ColumnKind.EMPTY, ColumnKind.UNREADABLE) else ColumnKind.TEXT
    if pa.types.is_boolean(arrow_type):
        return ColumnKind.BOOLEAN
    if is_plain(arrow_type) or pa.types.is_decimal(arrow_type):
        return ColumnKind.NUMBER
    if pa.types.is_temporal(arrow_type) and not pa.types.is_interval(arrow_type):
        return ColumnKind.DATE
    if arrow_type.id in _TEXT_TYPE_IDS:
        return ColumnKind.TEXT
    return ColumnKind.EMPTY if pa.types.is_null(arrow_type) else ColumnKind.UNREADABLE


def as_numbers(
    column: pa.Array, missing: tuple[str, ...] = (), expected: ColumnKind | None = None, date_order: str | None = None
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return a column as numbers (NaN if null or a word in `missing`), and a mask of bad values (None unless text).

    A value is bad if it cannot be parsed, or is a date where a number is `expected`, or the reverse.
    """
    column = storage_of(column)
    if pa.types.is_dictionary(column.type):
        return as_numbers(_without_views(column.dictionary).take(column.indices), missing, expected, date_order)
    kind = kind_of(column.type)
    if kind == ColumnKind.TEXT:
        from oocgbm.readers.values.strings import Spelling, read_values

        numbers, kinds = read_values(_spell(column).fill_null(""), Spelling(missing=missing, date_order=date_order))
        is_bad = kinds == ColumnKind.TEXT
        if expected is not None:
            is_bad |= (kinds != ColumnKind.EMPTY) & ((kinds == ColumnKind.DATE) != (expected == ColumnKind.DATE))
        return numbers, is_bad
    if kind == ColumnKind.DATE:
        return _seconds(column), None
    if pa.types.is_decimal(column.type):
        # Decimals go by way of text, because the direct cast is not correctly rounded.
        column = column.cast(pa.string())
    is_native = kind == ColumnKind.NUMBER and is_plain(column.type)
    return np.asarray(column if is_native else column.cast(pa.float64())), None


def as_names(column: pa.Array, missing: tuple[str, ...] = ()) -> tuple[np.ndarray, pa.Array]:
    """Return each row's index among the column's category names (NaN if null or in `missing`), and those names."""
    import pyarrow.compute as pc

    from oocgbm.readers.values.strings import Spelling, names_of

    column = storage_of(column)
    if pa.types.is_dictionary(column.type):
        # A dictionary may be far larger than the batch.
        encoded = pc.dictionary_encode(column.indices)
        distinct = _without_views(storage_of(column.dictionary)).take(encoded.dictionary)
    else:
        encoded = pc.dictionary_encode(_hashable(column))
        distinct = encoded.dictionary
    names = names_of(_spell(distinct), Spelling(missing=missing))
    return np.asarray(names.indices.take(encoded.indices).cast(pa.float64())), names.dictionary


def _without_views(column: pa.Array) -> pa.Array:
    """Cast string views to plain bytes, since few of Arrow's functions take views."""
    is_view = column.type in (pa.string_view(), pa.binary_view())
    return column.cast(pa.large_binary()) if is_view else column


def _hashable(column: pa.Array) -> pa.Array:
    if pa.types.is_decimal(column.type) or pa.types.is_null(column.type):
        return _spell(column)
    return pa.array(np.asarray(column), pa.float32()) if pa.types.is_float16(column.type) else _without_views(column)


def _seconds(column: pa.Array) -> np.ndarray:
    ticks = np.asarray(column.view(pa.int32() if column.type.bit_width == 32 else pa.int64()).fill_null(0), np.int64)
    if pa.types.is_date32(column.type):
        seconds = ticks * float(_SECONDS_PER_DAY)
    else:
        # Whole seconds and the rest are converted apart, so that an instant is the same number in every unit.
        per_second = _TICKS_PER_SECOND[getattr(column.type, "unit", "ms")]
        whole, rest = np.divmod(ticks, per_second)
        seconds = whole + rest / per_second
    if column.null_count:
        seconds[np.asarray(column.is_null())] = np.nan
    return seconds


def _spell(column: pa.Array) -> pa.Array:
    """Return any column as text. Raise `pa.ArrowInvalid` for bytes that are not UTF-8."""
    import pyarrow.compute as pc

    arrow_type, text = column.type, pa.large_string()
    if arrow_type.id in _TEXT_TYPE_IDS:
        return column.cast(text)
    if pa.types.is_duration(arrow_type):
        return _spell(pa.array(_seconds(column)))
    if pa.types.is_floating(arrow_type):
        numbers = np.asarray(column)
        is_whole = (numbers == np.floor(numbers)) & (np.abs(numbers, dtype=np.float64) < 2.0**63)
        integers = pa.array(np.where(is_whole, numbers, 0).astype(np.int64))
        return pc.if_else(is_whole, integers.cast(text), column.cast(text))
    if pa.types.is_timestamp(arrow_type):
        column = column.view(pa.timestamp(arrow_type.unit))
    spellings = column.cast(text)
    if pa.types.is_decimal(arrow_type) or pa.types.is_temporal(arrow_type):
        spellings = pc.replace_substring_regex(spellings, r"(\.[0-9]*[1-9])0*$|\.0*$", r"\1")
        spellings = pc.replace_substring_regex(spellings, " 00:00:00$", "")
    return spellings
