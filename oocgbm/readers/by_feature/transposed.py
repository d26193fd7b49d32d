"""`transposed=true`: reads a table that has a feature on each line, and a sample in each column."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from oocgbm.errors import InputError
from oocgbm.params import Params
from oocgbm.readers.added_columns import id_texts
from oocgbm.readers.annotations import AskedColumns
from oocgbm.readers.by_feature.matrix import FeatureMatrix
from oocgbm.readers.by_feature.spool import Spool
from oocgbm.readers.by_feature.table import source_of, with_annotations
from oocgbm.readers.source import ColumnKind, ReadLimits, ReadRules, Schema, Source, check_width
from oocgbm.runtime.progress import task
from oocgbm.runtime.resources import scratch_folder
from oocgbm.runtime.user_text import quote
from oocgbm_storage.names import Names

ID = "id"


def open_transposed(open_lines: Callable[[bool | None], Source], params: Params, asked: AskedColumns) -> Source:
    """Return the table whose columns are the rows of `open_lines(header)`.

    A first column of text, or one without a heading, names the features. Column names become the rows' ids.
    """
    lines = open_lines(params.header)
    if params.header is None and lines.schema.names is None and lines.schema.all_kinds()[0] == ColumnKind.TEXT:
        # A heading whose ids are numbers looks like any other line, but its numbers are whole and distinct.
        with contextlib.suppress(InputError):
            headed = open_lines(True)
            lines = headed if all(map(str.isdigit, (headed.schema.names or ())[1:])) else lines
    schema, origin = lines.schema, lines.schema.origin
    if schema.starts_with_label:
        raise InputError(f"{origin} is a LibSVM file, to which transposed=true does not apply")
    has_names = int(schema.all_kinds()[0] == ColumnKind.TEXT or schema.blank_names > 0)
    if schema.width == has_names:
        raise InputError(f"{origin} has no column beside the names of its features")
    matrix, texts = spool_lines(lines, has_names, range(has_names), params)
    turned, ids = Schema(origin, matrix.width, None), None if schema.names is None else schema.names[has_names:]
    if has_names:
        turned = dataclasses.replace(Schema.named(origin, id_texts(texts[0])), blank_names=0)
    source = source_of(matrix, turned, lines.paths, functools.partial(_place, origin, ids, has_names), params)
    source = dataclasses.replace(source, notes=(*lines.notes, "transposed"), text_options=lines.text_options)
    if not has_names:
        return source
    source = dataclasses.replace(source, schema=dataclasses.replace(turned, names=Names.of(turned.names or ())))
    ids = list(map(str, range(matrix.rows))) if ids is None else list(ids)
    return with_annotations(source, {ID: pa.array(ids, pa.large_string())}, asked, ID, None)


def spool_lines(
    lines: Source, first: int, text_columns: Sequence[int], params: Params
) -> tuple[FeatureMatrix, list[pa.Array]]:
    """Read `lines` once. Return a matrix with a column for each line's numbers, which start in its column `first`.

    Also return the `text_columns` of all the lines, as large strings.
    """
    schema, count = lines.schema, 0
    # A line that is left out would only turn into an absent feature.
    bad_rows = "error" if params.bad_rows == "error" else "missing"
    rules = ReadRules(verbatim=tuple(text_columns), bad_rows=bad_rows, will_be_copied=True)
    spool, texts = Spool(schema.width - first, scratch_folder(params)), []
    with contextlib.closing(lines.parts()) as parts, task("Reading lines", lines.rows, "features") as bar:
        for part in parts:
            for batch in part.batches(np.arange(first, schema.width), ReadLimits.for_opening(params), rules):
                if batch.rows:
                    check_width(schema.origin, count := count + batch.rows)
                    spool.add(np.ascontiguousarray(batch.values[:, batch.positions]))
                    texts.append([column.cast(pa.large_string()).fill_null("") for column in batch.verbatim])
                bar.advance(batch.rows)
    if not count:
        raise InputError(f"{schema.origin} has no lines of features")
    return spool.finish(), [pa.concat_arrays(chunks) for chunks in zip(*texts, strict=True)]


def _place(origin: str, ids: Sequence[str] | None, first: int, row: int) -> str:
    return f"{origin}, column {first + row} (counting from 0)" if ids is None else f"{origin}, column {quote(ids[row])}"
