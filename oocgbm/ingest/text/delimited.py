"""Turns a chunk of CSV, TSV or the like into rows, and says what is wrong with those that cannot be read."""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oocgbm.errors import InputError
from oocgbm.ingest.source import BadRow, ColumnKind, Schema, TextInEmptyColumns
from oocgbm.ingest.text.chunks import Chunk, Span
from oocgbm.ingest.text.fields import NO_POINT, Fields, gather, split_fields
from oocgbm.ingest.text.head import read_head
from oocgbm.ingest.text.layout import name_delimiter, read_names
from oocgbm.ingest.text.limits import MOST_RECORD_BYTES
from oocgbm.ingest.text.records import Syntax
from oocgbm.ingest.text.rows import Request, Rows
from oocgbm.ingest.values.dates import needs_order
from oocgbm.ingest.values.strings import (
    Spelling,
    as_words,
    decode,
    names_of,
    read_numbers,
    read_values,
    with_points,
)
from oocgbm.user_text import quote


@dataclasses.dataclass(frozen=True)
class Delimited:
    """How a file is written. It travels with every piece, so it has no column names: an error reads them again."""

    syntax: Syntax
    spelling: Spelling
    width: int
    header: Span | None
    kinds: np.ndarray | None = None  # in the file's order; None if all are NUMBER
    finds_late_text: bool = True  # whether words in an EMPTY column make it text, or are bad fields

    def parser(self, request: Request) -> "DelimitedParser":
        return DelimitedParser(self, request)


class DelimitedParser:
    def __init__(self, form: Delimited, request: Request) -> None:
        self._form, self._request = form, request
        self._kinds = np.zeros(form.width, np.uint8) if form.kinds is None else form.kinds
        self._number_kinds = self._kinds[request.numbers]
        self._dates = np.flatnonzero(self._number_kinds == ColumnKind.DATE)
        self._targets, self._slots = np.full((2, form.width), -1, np.int32)
        self._targets[request.numbers] = np.arange(len(request.numbers))
        as_strings = np.union1d(request.texts, request.verbatim)
        self._slots[as_strings] = np.arange(len(as_strings))
        decimal = form.spelling.decimal
        self._point = NO_POINT if decimal is None or ord(decimal) == form.syntax.delimiter else ord(decimal)

    def parse(self, chunk: Chunk) -> Rows:
        request = self._request
        fields = split_fields(chunk, self._form.syntax, self._point, self._targets, self._slots, request.width)
        bad_cells, bad_words = self._read_numbers(chunk, fields)
        rows = Rows(fields.values, fields.lines, chunk.file_bytes)
        rows.bad_rows = list(self._report(chunk.span, fields, bad_cells, bad_words))
        if len(request.texts):
            rows.names = self._read_names(chunk, fields)
        rows.verbatim = [self._read_verbatim(chunk, fields, column) for column in request.verbatim]
        return rows.without_skipped()

    def _read_numbers(self, chunk: Chunk, fields: Fields) -> tuple[np.ndarray, pa.Array | None]:
        """Fills in the loose fields. Returns the cells that stay unread, and their text."""
        values, spelling = fields.values, self._form.spelling
        if spelling.missing:
            numbers = values[:, : len(self._number_kinds)]
            numbers[np.isin(numbers, spelling.missing_numbers)] = np.nan
        date_rows, date_columns = np.nonzero(~np.isnan(values[:, self._dates]))
        if not len(fields.loose) and not len(date_rows):
            return date_rows, None
        cells, encoded = fields.loose[:, 0], pc.dictionary_encode(gather(chunk.text, fields.loose[:, 1:]))
        strings, codes = decode(encoded.dictionary), np.asarray(encoded.indices)
        numbers, kinds = read_values(strings, spelling)
        # A date among numbers is a slip, as is a number among dates.
        found, expected = kinds[codes], self._number_kinds[cells % values.shape[1]]
        is_misplaced = ((found == ColumnKind.DATE) != (expected == ColumnKind.DATE)) & (expected <= ColumnKind.DATE)
        is_bad = (found == ColumnKind.TEXT) | (is_misplaced & (found != ColumnKind.EMPTY))
        values.reshape(-1)[cells] = numbers[codes]
        if not is_bad.any() and not len(date_rows):
            return date_rows, None

        among_dates = date_rows * values.shape[1] + self._dates[date_columns]
        words = [strings.take(codes[is_bad]), pa.array(values.reshape(-1)[among_dates]).cast(strings.type)]
        bad_cells = np.concatenate([cells[is_bad], among_dates])
        values.reshape(-1)[bad_cells] = np.nan
        return bad_cells, pa.concat_arrays(words)

    def _read_names(self, chunk: Chunk, fields: Fields) -> pa.Array:
        texts = self._request.texts
        encoded = pc.dictionary_encode(gather(chunk.text, fields.spans[:, self._slots[texts]]))
        names = names_of(decode(encoded.dictionary), self._form.spelling)
        codes = np.asarray(names.indices.cast(pa.float64()))[np.asarray(encoded.indices)]
        fields.values[:, -len(texts) :] = codes.reshape(chunk.rows, len(texts))
        return names.dictionary

    def _read_verbatim(self, chunk: Chunk, fields: Fields, column: int) -> pa.Array:
        """Whoever reads it as a number later knows nothing of this file, so numbers are given their plain spelling."""
        strings, spelling = decode(gather(chunk.text, fields.spans[:, self._slots[column]])), self._form.spelling
        is_null = np.asarray(pc.binary_length(strings)) == 0
        if spelling.missing:
            is_null |= np.asarray(pc.is_in(as_words(strings), pa.array(spelling.missing)))
        has_marks = spelling.decimal == "," or (spelling.has_thousands and pc.match_substring(strings, ",").true_count)
        if self._kinds[column] == ColumnKind.NUMBER and has_marks:
            is_number = ~np.isnan(read_numbers(as_words(strings), spelling))
            strings = pc.if_else(is_number, with_points(strings, spelling), strings)
        return pc.if_else(is_null, None, strings) if is_null.any() else strings

    def _report(
        self, span: Span, fields: Fields, bad_cells: np.ndarray, bad_words: pa.Array | None
    ) -> Iterator[tuple[int, BadRow]]:
        request, width, policy = self._request, self._form.width, self._request.bad_rows
        is_malformed = fields.widths != width
        if bad_words is None and not is_malformed.any():
            return
        in_order = np.argsort(bad_cells)
        rows, targets = np.divmod(bad_cells[in_order], max(request.width, 1))
        may_be_text = (self._number_kinds[targets] == ColumnKind.EMPTY) | request.may_be_text[targets]
        late = targets[may_be_text & ~is_malformed[rows]]
        if len(late) and self._form.finds_late_text:
            raise TextInEmptyColumns(request.source_columns[np.unique(late)].tolist())

        for row in np.union1d(rows, np.flatnonzero(is_malformed)).tolist():
            line, found = int(fields.lines[row]), int(fields.widths[row])
            if found == width:
                assert bad_words is not None
                first = rows.searchsorted(row)
                column, word = request.numbers[targets[first]], bad_words[in_order[first]].as_py()
                noun = "date" if self._kinds[column] == ColumnKind.DATE else "number"
                message = f"{span.place(line)}, {self._schema.describe(column)}: {quote(word)} is not a {noun}"
                if policy == "error":
                    raise InputError(f"{message}{self._advise(word, line)}")
            else:
                message = self._describe_malformed(span.place(line), found)
                # A stray quote may have swallowed many rows, which must not go as one.
                if found < 0 and fields.is_multiline[row]:
                    raise InputError(f"{message}, on a later line; look for a quote that is never closed")
                if policy == "error" or (policy == "missing" and not 0 < found < width):
                    raise InputError(f"{message}; mend it, or set bad_rows=skip")
            yield line, BadRow(message, is_skipped=policy == "skip")

    def _describe_malformed(self, place: str, found: int) -> str:
        if found < 0:
            column = f", {self._schema.describe(-1 - found)}" if -found <= self._form.width else ""
            return f"{place}{column}: there is text after a closing quote"
        expected = f"{self._form.width} {'on the first line' if self._form.header is None else 'in the header'}"
        separators = name_delimiter(self._form.syntax.delimiter)
        return f"{place}: the number of fields is {found}, but {expected} (split at {separators})"

    def _advise(self, word: str, line: int) -> str:
        words, spelling = as_words(pa.array([word])), self._form.spelling
        if np.isnan(read_values(words, spelling)[0][0]):
            if needs_order(words)[0]:
                found = "of one clear meaning" if spelling.date_order is None else f"in the order {spelling.date_order}"
                return f" {found}; set date_order=dmy, mdy or ymd"
            if any(not np.isnan(read_numbers(words, Spelling(mark, True))[0]) for mark in ".,"):
                mark = "comma" if spelling.decimal == "," else "point"
                found = f"with a decimal {mark}" if spelling.has_thousands else "of one clear meaning"
                return f" {found}; set decimal=point or decimal=comma"
        advice = "; if this line names the columns, set header=true" if self._form.header is None and line == 1 else ""
        return (
            f"{advice}; mend it, name the column in categorical_feature or ignore_column, "
            "add the word to missing_values, or set bad_rows=skip or missing"
        )

    @functools.cached_property
    def _schema(self) -> Schema:
        form = self._form
        head = [] if form.header is None else read_head(form.header, form.syntax.delimiter, MOST_RECORD_BYTES, 1)
        return Schema.named("", read_names(head[0])) if head else Schema("", form.width, None)
