"""Turns a chunk of CSV, TSV or the like into rows, and says what is wrong with those that cannot be read."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oocgbm.errors import InputError
from oocgbm.readers.source import BadRow, Batch, ColumnKind, Part, ReadLimits, ReadRules, Schema, TextInEmptyColumns
from oocgbm.readers.text.chunks import SMALL_CHUNK_BYTES, ByteRange, Chunk
from oocgbm.readers.text.dialect import name_delimiter, read_names
from oocgbm.readers.text.fields import Fields, decode, gather, point_of, split_fields
from oocgbm.readers.text.first_rows import FileRows, Guesses, SpellingCheck
from oocgbm.readers.text.header import read_head
from oocgbm.readers.text.part import Parse, Request, TextBatch, TextPart, join_batches, memory_to_parse
from oocgbm.readers.text.records import Syntax
from oocgbm.readers.text.totals import TotalsSearch
from oocgbm.readers.values.strings import Spelling, as_words, names_of, read_numbers, read_values, with_points
from oocgbm.runtime.user_text import quote

MOST_SMALL_BYTES = SMALL_CHUNK_BYTES
_MOST_JOINED_BYTES = 1 << 20


@dataclasses.dataclass(frozen=True)
class Delimited:
    """The settings for parsing one delimited file. They are pickled with each piece, so they omit the column names."""

    rows: FileRows
    spelling: Spelling
    guesses: Guesses
    header: ByteRange | None
    kinds: np.ndarray | None = None  # in the file's order; None if all are NUMBER
    finds_late_text: bool = True  # whether words in an EMPTY column make it text, or are bad fields
    totals: TotalsSearch | None = None  # set if the file's last row can be checked for totals only by reading it all
    is_sparse: ClassVar[bool] = False

    @property
    def syntax(self) -> Syntax:
        return self.rows.syntax

    @property
    def width(self) -> int:
        return self.rows.width

    def parser(self, request: Request) -> Parse:
        return _Parser(self, request).parse

    def checked(self, chunks: Iterator[Chunk], request: Request) -> Iterator[Chunk]:
        if self.totals is None:
            yield from chunks
        elif totals := (yield from self.totals.watch(chunks)):
            is_dropped = request.rules.bad_rows == "skip" and bool(totals.mark) and totals.column in request.numbers
            if not is_dropped:
                raise totals.refusal()


class _Parser:
    def __init__(self, form: Delimited, request: Request) -> None:
        self._form, self._request = form, request
        self._kinds = np.zeros(form.width, np.uint8) if form.kinds is None else form.kinds.copy()
        self._kinds[list(request.rules.expected)] = list(request.rules.expected.values())
        self._number_kinds = self._kinds[request.numbers]
        self._dates = np.flatnonzero(self._number_kinds == ColumnKind.DATE)
        self._targets, self._slots = np.full((2, form.width), -1, np.int32)
        self._targets[request.numbers] = np.arange(len(request.numbers))
        as_strings = np.union1d(request.texts, np.array(request.rules.verbatim, np.int64))
        self._slots[as_strings] = np.arange(len(as_strings))
        self._point = point_of(form.spelling.decimal, form.syntax)
        self._check = SpellingCheck(form.rows, form.spelling, form.guesses)

    def parse(self, chunk: Chunk) -> TextBatch:
        request = self._request
        fields = split_fields(chunk, self._form.syntax, self._point, self._targets, self._slots, request.width)
        bad_cells, bad_words = self._read_numbers(chunk, fields)
        rows = TextBatch(fields.values, fields.lines, chunk.file_bytes)
        rows.bad_rows = list(self._report(chunk.byte_range, fields, bad_cells, bad_words))
        if len(request.texts):
            rows.names = self._read_names(chunk, fields)
        rows.verbatim = [self._read_verbatim(chunk, fields, column) for column in request.rules.verbatim]
        return rows.without_skipped()

    def _read_numbers(self, chunk: Chunk, fields: Fields) -> tuple[np.ndarray, pa.Array | None]:
        """Parse the fields that `split_fields` left as text (`fields.loose`), such as dates, into `fields.values`.

        Return the flat indices in `fields.values` of the bad fields, and their text (None if there are none).
        """
        values, spelling = fields.values, self._form.spelling
        if spelling.missing:
            numbers = values[:, : len(self._number_kinds)]
            numbers[np.isin(numbers, spelling.missing_numbers)] = np.nan
        date_rows, date_columns = np.nonzero(~np.isnan(values[:, self._dates]))
        if not len(fields.loose) and not len(date_rows):
            return date_rows, None
        cells, encoded = fields.loose[:, 0], pc.dictionary_encode(gather(chunk.text, fields.loose[:, 1:]))
        strings, codes = decode(encoded.dictionary, chunk.byte_range), np.asarray(encoded.indices)
        numbers, kinds = read_values(strings, spelling)
        kinds[(kinds == ColumnKind.NUMBER) & self._check.doubt(strings)] = ColumnKind.TEXT
        # A date among numbers is a bad field, as is a number among dates.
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
        encoded = pc.dictionary_encode(gather(chunk.text, fields.bounds[:, self._slots[texts]]))
        names = names_of(decode(encoded.dictionary, chunk.byte_range), self._form.spelling)
        codes = np.asarray(names.indices.cast(pa.float64()))[np.asarray(encoded.indices)]
        fields.values[:, -len(texts) :] = codes.reshape(chunk.rows, len(texts))
        return names.dictionary

    def _read_verbatim(self, chunk: Chunk, fields: Fields, column: int) -> pa.Array:
        """Return `column` as strings, null if empty. 1.234,5 becomes 1234.5, as later code knows no decimal commas."""
        strings = decode(gather(chunk.text, fields.bounds[:, self._slots[column]]), chunk.byte_range)
        spelling = self._form.spelling
        is_null = np.asarray(pc.binary_length(strings)) == 0
        has_marks = spelling.decimal == "," or (spelling.has_thousands and pc.match_substring(strings, ",").true_count)
        if self._kinds[column] == ColumnKind.NUMBER and has_marks:
            for row in np.flatnonzero(self._check.doubt(strings) & ~is_null)[:1].tolist():
                line, word = int(fields.lines[row]), strings[row].as_py()
                raise InputError(
                    f"{self._describe_value(chunk.byte_range, line, column, word)}{self._advise(word, line)}"
                )
            is_number = ~np.isnan(read_numbers(as_words(strings), spelling))
            strings = pc.if_else(is_number, with_points(strings, spelling), strings)
        return pc.if_else(is_null, None, strings) if is_null.any() else strings

    def _report(
        self, byte_range: ByteRange, fields: Fields, bad_cells: np.ndarray, bad_words: pa.Array | None
    ) -> Iterator[tuple[int, BadRow]]:
        """Yield (line, `BadRow`) for each row that is malformed or in `bad_cells`, or raise if `bad_rows` says so."""
        request, width, policy = self._request, self._form.width, self._request.rules.bad_rows
        is_malformed = fields.widths != width
        if bad_words is None and not is_malformed.any():
            return
        in_order = np.argsort(bad_cells)
        rows, targets = np.divmod(bad_cells[in_order], max(request.width, 1))
        is_open = (self._number_kinds[targets] == ColumnKind.EMPTY) & self._form.finds_late_text
        late = targets[
            (is_open | np.isin(request.numbers[targets], list(request.rules.may_be_text))) & ~is_malformed[rows]
        ]
        if len(late):
            raise TextInEmptyColumns(request.numbers[np.unique(late)].tolist())

        contesting = np.zeros(0, np.int64)
        if bad_words is not None and policy != "error":
            contesting = np.flatnonzero(self._check.contest(bad_words)[in_order] & ~is_malformed[rows])
        for row in np.union1d(rows, np.flatnonzero(is_malformed)).tolist():
            line, found = int(fields.lines[row]), int(fields.widths[row])
            if found == width:
                assert bad_words is not None
                is_contested = len(contesting) > 0 and rows[contesting[0]] == row
                first = contesting[0] if is_contested else rows.searchsorted(row)
                column, word = request.numbers[targets[first]], bad_words[in_order[first]].as_py()
                message = self._describe_value(byte_range, line, column, word)
                if policy == "error" or is_contested:
                    raise InputError(f"{message}{self._advise(word, line)}")
            else:
                message = self._describe_malformed(byte_range.place(line), found)
                # A stray quote may have swallowed many rows, which must not be skipped as if they were one.
                if found < 0 and fields.is_multiline[row]:
                    raise InputError(f"{message}, on a later line; look for a quote that is never closed")
                if policy == "error" or (policy == "missing" and not 0 < found < width):
                    raise InputError(f"{message}; mend it, or set bad_rows=skip")
            yield line, BadRow(message, is_skipped=policy == "skip")

    def _describe_value(self, byte_range: ByteRange, line: int, column: int, word: str) -> str:
        noun = "date" if self._kinds[column] == ColumnKind.DATE else "number"
        return f"{byte_range.place(line)}, {self._schema.describe(column)}: {quote(word)} is not a {noun}"

    def _describe_malformed(self, place: str, found: int) -> str:
        if found < 0:
            column = f", {self._schema.describe(-1 - found)}" if -found <= self._form.width else ""
            return f"{place}{column}: there is text after a closing quote"
        expected = f"{self._form.width} {'on the first line' if self._form.header is None else 'in the header'}"
        separators = name_delimiter(self._form.syntax.delimiter)
        return f"{place}: the number of fields is {found}, but {expected} (split at {separators})"

    def _advise(self, word: str, line: int) -> str:
        if advice := self._check.advise(word):
            return advice
        advice = "; if this line names the columns, set header=true" if self._form.header is None and line == 1 else ""
        return (
            f"{advice}; mend it, name the column in categorical_feature or ignore_column, "
            "add the word to missing_values, or set bad_rows=skip or missing"
        )

    @functools.cached_property
    def _schema(self) -> Schema:
        form = self._form
        head = [] if form.header is None else read_head(form.header, form.syntax.delimiter, most_records=1)
        return Schema.named("", read_names(head[0], form.width)) if head else Schema("", form.width, None)


@dataclasses.dataclass(frozen=True)
class SmallFiles(Part):
    """Small delimited files with one layout, parsed together, since a batch's overhead equals thousands of fields.

    A batch may span several files, and its `path` is the file of its first row.
    """

    parts: Sequence[TextPart]

    def batches(self, columns: np.ndarray, limits: ReadLimits, rules: ReadRules) -> Iterator[Batch]:
        request = Request.of(columns, rules)
        groups = (([part], []) for part in self.parts) if rules.is_a_look else self._groups(request, limits)
        for parts, chunks in groups:
            if len(chunks) > 1 and (batch := _join(parts[0], chunks, request)):
                yield batch
            else:
                for part in parts:
                    yield from part.batches(columns, limits, rules)

    def _groups(self, request: Request, limits: ReadLimits) -> Iterator[tuple[list[TextPart], list[Chunk]]]:
        """Yield (parts, chunks) for files that fit `limits` together. A file to be read alone comes with no chunk."""
        parts: list[TextPart] = []
        chunks: list[Chunk] = []
        size = rows = 0
        for part in self.parts:
            byte_range = part.byte_range
            text = byte_range.file.read(byte_range.start, min(byte_range.stop - byte_range.start, MOST_SMALL_BYTES + 1))
            chunk = Chunk.of_text(text, part.form.syntax, byte_range) if len(text) <= MOST_SMALL_BYTES else None
            if chunk is None:
                yield from [(parts, chunks), ([part], [])]
                parts, chunks, size, rows = [], [], 0, 0
                continue
            size, rows = size + chunk.size, rows + chunk.rows
            if size > _MOST_JOINED_BYTES or memory_to_parse(request, size, rows) > limits.memory // 4:
                yield parts, chunks
                parts, chunks, size, rows = [], [], chunk.size, chunk.rows
            parts.append(part)
            chunks.append(chunk)
        yield parts, chunks


def _join(first: TextPart, chunks: list[Chunk], request: Request) -> Batch | None:
    """Parse `chunks`, each a whole small file, as one batch, with the settings of the `first` of those files.

    Return None if any row is bad or has an ambiguous number, such as 2.250. The caller then reads each file alone,
    to report the right line and to judge numbers by that file's own rows.
    """
    form, byte_range = first.form, first.byte_range
    assert isinstance(form, Delimited)
    # An empty byte range leaves `SpellingCheck` no rows to confirm a guess by, so any ambiguous number is an error.
    form = dataclasses.replace(form, rows=form.rows._replace(byte_range=byte_range._replace(stop=byte_range.start)))
    text = b"".join(chunk.text[: chunk.size].data for chunk in chunks)
    joined = Chunk.of_text(text, form.syntax, byte_range._replace(line=0))
    assert joined is not None
    try:
        rows = form.parser(request._replace(rules=dataclasses.replace(request.rules, bad_rows="error")))(joined)
    except InputError:
        return None
    lines, files = rows.lines, [chunk.byte_range for chunk in chunks]
    first_lines = np.array([0, *itertools.accumulate(chunk.lines for chunk in chunks)])

    def place(row: int) -> str:
        index = int(first_lines.searchsorted(lines[row], "right")) - 1
        return files[index].place(files[index].line + lines[row] - first_lines[index])

    return dataclasses.replace(join_batches([rows], request, byte_range), place=place)
