"""Writes batches of predictions as text or as Parquet, with each row's value of `id_column` if there is one."""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from oocgbm.columns.model_input import ValueBatch
from oocgbm.errors import InputError
from oocgbm.runtime.user_text import quote

_VALUES_PER_TEXT_WRITE = 1 << 15
_VALUES_PER_ROW_GROUP = 1 << 20
_MOST_ID_BYTES_PER_ROW_GROUP = 16 << 20
_ROWS_PER_MEASURE = 1024
# Ids escape the backslash, and every character that some reader takes for the end of a field or a line.
_ID_ESCAPES = {code: ascii(chr(code))[1:-1] for code in (*range(0x20), *range(0x7F, 0xA0), 0x2028, 0x2029, ord("\\"))}
# This matches where a spreadsheet would start a formula. One that opens the file as CSV splits lines at , or ; too.
_FORMULA_START = re.compile(
    r"""
    (?<![^\n,;])
    (?! [+-] (?: (?:[0-9]++\.?|\.[0-9])[0-9]*+ (?:[eE][+-]?[0-9]+)? )? (?:[,;]|$) )  # a number, or a sign alone
    (?= (?:["']|[^\S\n])*+ [-+=@\uff0d\uff0b\uff1d\uff20] )
    """,
    re.VERBOSE | re.MULTILINE,
)


def write_predictions(
    batches: Iterable[ValueBatch],
    columns: int,
    name: str,
    path: Path,
    as_list: pa.Field | None = None,
    header: Sequence[str] = (),
) -> int:
    """Write to `path` in the format that the output's `name` asks for, under any `header`. Return the row count."""
    if name.lower().endswith(".parquet"):
        return write_parquet(batches, columns, path, as_list, header)
    return write_text(batches, columns, path, header)


def write_text(batches: Iterable[ValueBatch], columns: int, path: Path, header: Sequence[str] = ()) -> int:
    """Write predictions, `columns` values to a row, to `path` in LightGBM's format. Return the number of rows.

    That format has tabs, 17 significant digits and no header. If the rows have ids, each line starts with its id.
    With a `header`, which names the values, the first line has those names.
    """
    line = b"\t".join([b"%.17g"] * columns) + b"\n"
    rows = 0
    with path.open("wb") as file:
        for values, ids, _ in _small_batches(batches, columns, _VALUES_PER_TEXT_WRITE):
            if header and not rows:
                names = [*(() if ids is None else ids.column_names[:1]), *header]
                file.write(b"\t".join(spell_ids(pa.chunked_array([names]))) + b"\n")
            # One formatting call for the whole batch is several times faster than one for each row.
            if ids is None:
                file.write(line * len(values) % tuple(values.ravel().tolist()))
            else:
                fields = zip(spell_ids(ids.column(0)), *values.T.tolist(), strict=True)
                file.write((b"%b\t" + line) * len(values) % tuple(itertools.chain.from_iterable(fields)))
            rows += len(values)
    return rows


def write_parquet(
    batches: Iterable[ValueBatch], columns: int, path: Path, as_list: pa.Field | None = None, header: Sequence[str] = ()
) -> int:
    """Write predictions, `columns` values to a row, to `path` as Parquet. Return the number of rows.

    The rows' ids, if any, are the first column. With `as_list`, a row's values go into that one list column. Otherwise
    they go into `prediction`, or into `prediction_0`, `prediction_1`, ... for several classes, unless `header`
    names them.
    """
    import pyarrow.parquet as pq

    names = header or (["prediction"] if columns == 1 else [f"prediction_{index}" for index in range(columns)])
    schema = pa.schema([(name, pa.float64()) for name in names] if as_list is None else [as_list])
    groups = _row_groups(batches, columns, schema)
    first = next(groups, None) or schema.empty_table()
    rows = 0
    with path.open("wb") as file, pq.ParquetWriter(file, first.schema, use_dictionary=False) as writer:
        for group in itertools.chain([first], groups):
            writer.write_table(group)
            rows += len(group)
    return rows


def spell_ids(ids: pa.ChunkedArray) -> list[bytes]:
    """Return each row's id as UTF-8, with control characters escaped and `'` before what a spreadsheet would run."""
    is_numbers = pa.types.is_integer(ids.type) or pa.types.is_floating(ids.type)
    with contextlib.suppress(pa.ArrowException):
        ids = ids.cast(pa.large_string())
    lines = "\n".join([_as_text(value).translate(_ID_ESCAPES) for value in ids.to_pylist()])
    return (lines if is_numbers else _FORMULA_START.sub("'", lines)).encode().split(b"\n")


def _as_text(value: object) -> str:
    if isinstance(value, bytes):
        with contextlib.suppress(UnicodeDecodeError):
            return value.decode()
    return "" if value is None else str(value)


def _row_groups(batches: Iterable[ValueBatch], columns: int, schema: pa.Schema) -> Iterator[pa.Table]:
    """Yield an Arrow table for each Parquet row group. Where groups end does not depend on the sizes of `batches`."""
    most_rows = max(_VALUES_PER_ROW_GROUP // max(columns, 1), 1)
    pending: list[pa.Table] = []
    rows = id_bytes = 0
    for table in _evenly_cut(_tables(batches, columns, schema), min(most_rows, _ROWS_PER_MEASURE)):
        pending.append(table)
        rows += len(table)
        if table.num_columns > len(schema):
            id_bytes += pa.concat_arrays(table.column(0).chunks).nbytes
        if rows >= most_rows or id_bytes >= _MOST_ID_BYTES_PER_ROW_GROUP:
            yield pa.concat_tables(pending).combine_chunks()
            pending, rows, id_bytes = [], 0, 0
    if pending:
        yield pa.concat_tables(pending).combine_chunks()


def _tables(batches: Iterable[ValueBatch], columns: int, schema: pa.Schema) -> Iterator[pa.Table]:
    """Convert predictions, `columns` values to a row, into Arrow tables of `schema`, with any row ids in front."""
    id_type = None
    for values, ids, _ in _small_batches(batches, columns, _VALUES_PER_ROW_GROUP // 8):
        if pa.types.is_list(schema.types[0]):
            starts = np.arange(len(values) + 1, dtype=np.int32) * columns
            table = pa.table([pa.ListArray.from_arrays(starts, values.ravel())], schema=schema)
        else:
            table = pa.table(list(values.T), schema=schema)
        if ids is not None:
            id_type = id_type or _plain_type(ids.schema.types[0])
            name = "id" if ids.column_names[0] in schema.names else ids.column_names[0]
            table = table.add_column(0, name, _cast_ids(ids, id_type))
        yield table


def _evenly_cut(tables: Iterable[pa.Table], rows: int) -> Iterator[pa.Table]:
    """Yield the rows of `tables` again, in tables of exactly `rows` rows. Only the last may be shorter."""
    rest = None
    for table in tables:
        rest = pa.concat_tables([rest, table]) if rest else table
        while len(rest) >= rows:
            yield rest.slice(0, rows)
            rest = rest.slice(rows)
    if rest:
        yield rest


def _plain_type(id_type: pa.DataType) -> pa.DataType:
    """Return the Arrow type in which to write ids whose first batch has `id_type`, so that later batches fit it too.

    A dictionary type becomes the type of its values, since dictionaries differ by shard. The null type becomes string.
    """
    if pa.types.is_dictionary(id_type):
        return _plain_type(id_type.value_type)
    return pa.string() if pa.types.is_null(id_type) else id_type


def _cast_ids(ids: pa.Table, id_type: pa.DataType) -> pa.ChunkedArray:
    try:
        return ids.column(0).cast(id_type)
    except pa.ArrowException:
        raise InputError(
            f"the id column {quote(ids.column_names[0])} holds {id_type} in some rows and {ids.schema.types[0]} in "
            "later ones; write the predictions as text"
        ) from None


def _small_batches(batches: Iterable[ValueBatch], columns: int, most_values: int) -> Iterator[ValueBatch]:
    """Yield `batches` in slices of at most `most_values` predictions (but one row or more), as [rows, `columns`]."""
    step = max(most_values // max(columns, 1), 1)
    for values, ids, _ in batches:
        for start in range(0, len(values), step):
            part = values[start : start + step]
            yield ValueBatch(part.reshape(len(part), columns), ids and ids.slice(start, step))
