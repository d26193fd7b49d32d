"""Matrix Market files, and the folders of 10x Genomics, in which two lists name such a file's rows and columns."""

import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from oocgbm.errors import InputError
from oocgbm.files.shard_names import companion_names
from oocgbm.readers.source import check_width
from oocgbm.readers.sparse_files.annotated import AnnotatedMatrix, Annotations
from oocgbm.readers.sparse_files.entries import Entries
from oocgbm.readers.sparse_files.listed_entries import ListedEntries
from oocgbm.readers.sparse_files.options import FileOptions
from oocgbm.readers.text.field_lines import read_first_column
from oocgbm.readers.text.streams import TextFile
from oocgbm.readers.typed.field_columns import Opening
from oocgbm.readers.typed.table import StoredTable
from oocgbm.runtime.user_text import quote
from oocgbm_storage.locations import Location

_HEADER = re.compile(
    rb"(?:\xef\xbb\xbf)?%%?MatrixMarket[ \t]+matrix[ \t]+(coordinate|array)[ \t]+(\w+)[ \t]+([\w-]+)[^\n]*\n"
    rb"(?:[ \t\r]*(?:%[^\n]*)?\n)*+[ \t]*(\d{1,18})[ \t]+(\d{1,18})(?:[ \t]+(\d{1,18}))?[ \t\r]*(?:\n|$)",
    re.IGNORECASE,
)
_MOST_HEADER_BYTES = 1 << 20
_TEXT_BYTES_PER_ENTRY = 8
# By symmetry, what an entry is multiplied by on the other side of the diagonal.
_MIRRORS = {"general": 0, "symmetric": 1, "skew-symmetric": -1}
_ID = "barcode"


class _Header(NamedTuple):
    shape: tuple[int, int]
    lines: int  # of entries
    fields: int  # of each line: 1 for a dense array, 2 for a pattern without values, or 3
    mirror: int
    end: int


def open_matrix_market(path: Location, opening: Opening, options: FileOptions) -> StoredTable:
    file, start = TextFile.detect(path, None, _MOST_HEADER_BYTES)
    header = _read_header(start, path)
    lists = [each for name in companion_names(path.name) if (each := path.with_name(name)).is_file()]
    is_transposed = options.is_transposed or bool(lists)
    shape, read = header.shape[:: -1 if is_transposed else 1], functools.partial(_entries, file, header, is_transposed)
    check_width(str(path), shape[1])
    matrix = ListedEntries(str(path), shape, np.dtype(np.float64), header.lines, read, opening, options.scratch)
    if not lists:
        return matrix
    read_list = functools.partial(_read_list, path, options.encoding)
    barcodes = read_list([each for each in lists if "barcodes.tsv" in each.name], "barcodes", shape[0])
    features = read_list([each for each in lists if "barcodes.tsv" not in each.name], "features", shape[1])
    matrix.held_bytes += barcodes.nbytes
    annotations = Annotations({_ID: lambda: lambda first, stop: barcodes[first:stop]}, _ID)
    return AnnotatedMatrix(matrix, features.to_pylist(), annotations, options.asked)


def _read_list(matrix: Location, encoding: str | None, found: list[Location], content: str, length: int) -> pa.Array:
    """Return the first column of the first of `found`, which must list so many barcodes or features."""
    if not found:
        raise InputError(f"{matrix} is from 10x Genomics, but its {content}.tsv.gz is not beside it")
    names = read_first_column(found[0], encoding)
    if len(names) != length:
        raise InputError(
            f"{found[0]} has the wrong length: it lists {len(names):,}, but {matrix.name} holds {length:,}"
        )
    return names


def _read_header(start: bytes, path: Location) -> _Header:
    if not (found := _HEADER.match(start)) or (found[1].lower() == b"array") != (found[6] is None):
        raise InputError(f"{path} is truncated, or does not start as a Matrix Market file of a matrix does")
    layout, field, symmetry = (word.decode().lower() for word in found.groups()[:3])
    shape, is_dense = (int(found[4]), int(found[5])), layout == "array"
    if field == "complex" or symmetry not in _MIRRORS or (is_dense and symmetry != "general"):
        raise InputError(
            f"{path} is a {field} {symmetry} {layout} matrix, which is not read; save it as real and general"
        )
    count, fields = (shape[0] * shape[1], 1) if is_dense else (int(found[6]), 2 if field == "pattern" else 3)
    return _Header(shape, count, fields, _MIRRORS[symmetry], found.end())


def _entries(file: TextFile, header: _Header, is_transposed: bool, most: int) -> Iterator[Entries]:
    count, rest = 0, b""
    with file.open(header.end) as (stream, _):
        while (more := stream.read(most * _TEXT_BYTES_PER_ENTRY)) or rest:
            text = rest + more
            end = text.rfind(b"\n") + 1 if more else len(text)
            fields, rest = _parse(text[:end], header.fields, file.path), text[end:]
            if len(rest) > _MOST_HEADER_BYTES:
                raise InputError(f"{file.path} has a line that is too long to be an entry")
            if header.fields == 1:
                places = np.flatnonzero(fields[0])
                (columns, rows), values = np.divmod(count + places, max(header.shape[0], 1)), fields[0][places]
            else:
                rows, columns, values = (
                    fields[0] - 1,
                    fields[1] - 1,
                    fields[2] if fields[2:] else np.ones(len(fields[0])),
                )
            count += len(fields[0])
            yield (columns, rows, values) if is_transposed else (rows, columns, values)
            if header.mirror:
                rows, columns, values = (array[rows != columns] for array in (columns, rows, header.mirror * values))
                yield (columns, rows, values) if is_transposed else (rows, columns, values)
    if count != header.lines:
        cause = "is truncated" if count < header.lines else "is damaged"
        raise InputError(f"{file.path} {cause}: it has {count:,} entries, but its header calls for {header.lines:,}")


def _parse(text: bytes, fields: int, path: Location) -> list[np.ndarray]:
    """Return the columns of some whole lines: any rows and columns as int64, and any values as float64."""
    from pyarrow import csv

    types = [pa.float64()] if fields == 1 else [pa.int64(), pa.int64(), pa.float64()][:fields]
    names = list(map(str, range(fields)))

    def read(lines: bytes) -> Any:
        converting = csv.ConvertOptions(column_types=dict(zip(names, types, strict=True)), null_values=[])
        reading = csv.ReadOptions(column_names=names, use_threads=False)
        return csv.read_csv(pa.py_buffer(lines + b"\n"), reading, csv.ParseOptions(delimiter=" "), converting)

    try:
        table = read(text)
    except pa.ArrowInvalid:
        # Arrow takes only single spaces between fields.
        try:
            table = read(b"\n".join(b" ".join(line.split()) for line in text.splitlines() if line[:1] != b"%"))
        except pa.ArrowInvalid as error:
            raise InputError(f"{path} is truncated or damaged: {quote(str(error))}") from None
    return [column.to_numpy() for column in table.columns]
