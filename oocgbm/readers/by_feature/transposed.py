"""`transposed=true`: reads a table that has a feature on each line, and a sample in each column."""

import contextlib
import dataclasses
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
from oocgbm.readers.name_matching import is_id_name, plain_name
from oocgbm.readers.source import ColumnKind, ReadLimits, ReadRules, Schema, Source, check_width
from oocgbm.runtime.progress import task
from oocgbm.runtime.resources import scratch_folder
from oocgbm_storage.names import Names, default_name

ID = "id"
# Like those of ids, these headings are no sample's, even above numbers.
_NAMING_HEADINGS = ("gene", "geneid", "entrez", "entrezid", "probe", "probeset", "id_ref", "feature", "name")


def open_transposed(open_lines: Callable[[bool | None], Source], params: Params, asked: AskedColumns) -> Source:
    """Return the table whose columns are the rows of `open_lines(header)`.

    One column may name the features, as `_divide_columns` finds. The other headings become the rows' ids.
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
    naming, samples = _divide_columns(schema)
    if not len(samples):
        raise InputError(f"{origin} has no column of numbers; with transposed=true, every line must hold numbers")
    try:
        matrix, texts = spool_lines(lines, samples, naming, params)
    except InputError as error:
        error.add_note("With transposed=true, the columns that parameters name are the file's lines")
        raise
    turned = Schema(origin, matrix.width, None)
    if naming:
        turned = Schema(origin, matrix.width, Names.of(Schema.named(origin, id_texts(texts[0])).names or ()))
    source = source_of(matrix, turned, lines.paths, lambda row: f"{origin}, {schema.describe(samples[row])}", params)
    left_out = schema.width - len(naming) - len(samples)
    notes = (*lines.notes, "transposed" + f", without {left_out:,} column(s) of descriptions" * bool(left_out))
    source = dataclasses.replace(source, notes=notes, text_options=lines.text_options)
    if not naming:
        return source
    ids = map(str, range(matrix.rows)) if schema.names is None else Names.of(schema.names).take(samples)
    return with_annotations(source, {ID: pa.array(list(ids), pa.large_string())}, asked, ID, None)


def _divide_columns(schema: Schema) -> tuple[list[int], np.ndarray]:
    """Return in a list the column that names the lines, if there is one, and then the columns that are samples.

    The names are in a first column without a heading, or else in the first of text, or else under a heading for ids.
    """
    kinds, last = schema.all_kinds(), schema.width - 1
    is_sample = kinds != ColumnKind.TEXT
    is_sample[0] &= not schema.blank_names
    naming = np.flatnonzero(~is_sample)[:1].tolist()
    for column, name in enumerate(schema.names or ()):
        if is_sample[column] and not (is_id_name(name) or plain_name(name) in _NAMING_HEADINGS):
            break
        naming, is_sample[column] = naming or [column], False
    # A delimiter at the end of each line adds an empty column without a name.
    is_sample[last] &= kinds[last] != ColumnKind.EMPTY or not schema.names or schema.names[last] != default_name(last)
    samples = np.flatnonzero(is_sample)
    for column in samples[:-1][np.diff(samples) > 1][:1].tolist():
        raise InputError(
            f"{schema.origin}: {schema.describe(column + 1)} holds text, but stands between columns of numbers, which "
            "transposed=true takes for samples; add its words to missing_values, or remove the other columns"
        )
    return naming, samples


def spool_lines(
    lines: Source, samples: np.ndarray, text_columns: Sequence[int], params: Params
) -> tuple[FeatureMatrix, list[pa.Array]]:
    """Read `lines` once. Return a matrix with a column for each line, of its numbers in the columns `samples`.

    Also return the `text_columns` of all the lines, as large strings.
    """
    schema, count = lines.schema, 0
    # A line that is left out would only turn into an absent feature.
    bad_rows = "error" if params.bad_rows == "error" else "missing"
    rules = ReadRules(verbatim=tuple(text_columns), bad_rows=bad_rows, will_be_copied=True)
    spool, texts = Spool(len(samples), scratch_folder(params)), []
    with contextlib.closing(lines.parts()) as parts, task("Reading lines", lines.rows, "features") as bar:
        for part in parts:
            for batch in part.batches(samples, ReadLimits.for_opening(params), rules):
                if batch.rows:
                    check_width(schema.origin, count := count + batch.rows)
                    spool.add(np.ascontiguousarray(batch.values[:, batch.positions]))
                    texts.append([column.cast(pa.large_string()).fill_null("") for column in batch.verbatim])
                bar.advance(batch.rows)
    if not count:
        raise InputError(f"{schema.origin} has no lines of features")
    return spool.finish(), [pa.concat_arrays(chunks) for chunks in zip(*texts, strict=True)]
