"""CSV and TSV files: one part each, parsed by several threads in pieces of whole lines."""

import codecs
import csv
import re
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from oocgbm.errors import InputError
from oocgbm.ingest.source import Block, Part, Piece, ReadLimits, ReadRules, Schema, Spread, quote, reading_file
from oocgbm.ingest.text.header import is_header
from oocgbm.ingest.text.parser import TextProblem, find_record_end, parse_lines
from oocgbm.resources import format_bytes

# The most memory that parsing takes for a byte of text: every field is `NA`.
_MEMORY_PER_TEXT_BYTE = 16
_USUAL_PIECE_BYTES = 4 << 20
_LEAST_PIECE_BYTES = 1 << 16
# Every block costs some work for each column, so the few rows in each piece of a wide file are joined.
_LEAST_BLOCK_ROWS = 64
_READ_BUFFER_BYTES = 1 << 18
_MOST_FIRST_LINE_BYTES = 256 << 20
_QUOTED = re.compile(rb'"[^"]*"')
_LIBSVM = re.compile(rb"[-+.\d]+ +(?:qid|\d+):\S")


class _Parsed(NamedTuple):
    values: np.ndarray
    lines: np.ndarray  # where each row starts
    text_bytes: int


class TextFile:
    rows = None
    held_bytes = 0

    def __init__(self, path: Path, header: bool | None) -> None:
        self.path = path
        self.order = np.zeros(0, np.int64)  # where each of the source's columns is in this file
        self.schema: Schema | None = None  # an empty file has none
        self._delimiter = ","
        self._data_offset, self._data_line = 0, 1
        self._hint = ""
        with reading_file(path), path.open("rb") as file:
            self._read_head(file, header)

    needs = None
    notes: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    def parts(self, computed: Any = None) -> Generator[Part, None, None]:
        yield self

    def pieces(self, piece_bytes: int, spread: Spread) -> list[Piece]:
        return [self]

    def close(self) -> None:
        """The file is open only while blocks are read."""

    def most_columns(self, limits: ReadLimits) -> None:
        return None

    def blocks(self, columns: np.ndarray, limits: ReadLimits, rules: ReadRules = ReadRules()) -> Iterator[Block]:  # noqa: B008
        assert self.schema is not None
        fields, positions = np.unique(self.order[columns], return_inverse=True)
        targets = np.full(self.schema.width, -1)
        targets[fields] = np.arange(len(fields))
        wanted_rows = min(_LEAST_BLOCK_ROWS, limits.memory // 8 // (8 * len(fields) + 8))
        pieces: list[_Parsed] = []

        def join_pieces() -> Block:
            values = pieces[0].values if len(pieces) == 1 else np.concatenate([piece.values for piece in pieces])
            lines = np.concatenate([piece.lines for piece in pieces])
            text_bytes = sum(piece.text_bytes for piece in pieces)
            pieces.clear()
            return Block(values, positions, lambda row: self._place(lines[row]), text_bytes=text_bytes)

        for parsed in self._parse(targets, limits):
            if len(parsed.lines):
                pieces.append(parsed)
                if sum(len(piece.lines) for piece in pieces) >= wanted_rows:
                    yield join_pieces()
        if pieces:
            yield join_pieces()

    def _parse(self, targets: np.ndarray, limits: ReadLimits) -> Iterator[_Parsed]:
        most_text = limits.memory * 3 // 4 // _MEMORY_PER_TEXT_BYTE
        piece_bytes = max(_LEAST_PIECE_BYTES, min(_USUAL_PIECE_BYTES, most_text // (limits.threads + 1)))

        def parse(text: bytes, first_line: int, line_count: int) -> _Parsed:
            try:
                values, lines = parse_lines(text, line_count, self._delimiter, targets)
            except TextProblem as problem:
                raise self._explain(problem, first_line) from None
            return _Parsed(values, first_line + lines, len(text))

        parsing: deque[tuple[Future[_Parsed], int]] = deque()
        with (
            reading_file(self.path),
            self.path.open("rb", _READ_BUFFER_BYTES) as file,
            ThreadPoolExecutor(limits.threads) as pool,
        ):
            file.seek(self._data_offset)
            for text, first_line, line_count in self._cut_text(file, piece_bytes, limits.memory // 2):
                parsing.append((pool.submit(parse, text, first_line, line_count), len(text)))
                while len(parsing) > 1 and (len(parsing) > limits.threads or sum(n for _, n in parsing) > most_text):
                    yield parsing.popleft()[0].result()
            while parsing:
                yield parsing.popleft()[0].result()

    def _cut_text(self, file: BinaryIO, piece_bytes: int, most_line_bytes: int) -> Iterator[tuple[bytes, int, int]]:
        """Whole records that end in a line feed, with the number of their first line and their count of lines."""
        line, rest = self._data_line, b""
        while more := file.read(max(piece_bytes, len(rest))):
            text = b"".join([rest, more, file.readline(most_line_bytes)])
            end = find_record_end(text, self._delimiter, first=False)
            text, rest = text[:end], text[end:]
            if text:
                line_count = int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")))
                yield text, line, line_count
                line += line_count
            if len(rest) >= most_line_bytes:
                raise self._too_long(line, most_line_bytes, ", or raise host_memory")
        if rest:
            yield rest + b"\n", line, rest.count(b"\n") + 1

    def _read_head(self, file: BinaryIO, header: bool | None) -> None:
        self._data_offset = len(codecs.BOM_UTF8) if file.read(3) == codecs.BOM_UTF8 else 0
        file.seek(self._data_offset)
        first, line = self._read_record(file, 1)
        if not first:
            return
        place, after_first, next_line = self._place(line), file.tell(), line + first.count(b"\n")
        bare = _QUOTED.sub(b"", first)
        if b"\0" in first:
            raise InputError(f"{self.path} is neither UTF-8 text nor Parquet")
        if b"\r" in bare.rstrip():
            raise InputError(f"{place}: lines end in a bare carriage return; save the file with LF or CRLF line ends")
        if b"," not in bare and _LIBSVM.match(bare):
            raise InputError(f"{self.path} is a LibSVM file; only CSV, TSV and Parquet are supported")
        if b"\t" in bare:
            self._delimiter = "\t"
        elif b";" in bare:
            self._hint = "; fields must be separated by commas or tabs, not semicolons, with a point for decimals"
        elif b"," not in bare and b" " in bare.strip():
            self._hint = "; fields must be separated by commas or tabs, not spaces"

        fields = self._split(first, line)
        if len(fields) == 1 and self._hint and (b";" in bare or bare.count(b" ") > 2):
            raise InputError(f"{place} has only one field{self._hint}")
        if header is None:
            second, second_line = self._read_record(file, next_line)
            header = is_header(fields, self._split(second, second_line) if second else None, place)
        if not header:
            self.schema = Schema(str(self.path), len(fields), None)
            return
        try:
            first.decode()
        except UnicodeDecodeError:
            raise InputError(f"{place}: the column names are not UTF-8; save the file in that encoding") from None
        self.schema = Schema.named(str(self.path), fields)
        self._data_offset, self._data_line = after_first, next_line

    def _read_record(self, file: BinaryIO, line: int) -> tuple[bytes, int]:
        """The next record that is not blank, and its line. Empty at the end of the file."""
        while (text := file.readline(_MOST_FIRST_LINE_BYTES)) and not text.strip(b" \r\n"):
            line += 1
        start = file.tell() - len(text)
        delimiter = "\t" if b"\t" in _QUOTED.sub(b"", text) else self._delimiter
        while not (end := find_record_end(text, delimiter, first=True)):
            if len(text) >= _MOST_FIRST_LINE_BYTES:
                raise self._too_long(line, _MOST_FIRST_LINE_BYTES, "")
            if not (more := file.read(len(text))):
                return text, line
            text += more
        file.seek(start + end)
        return text[:end], line

    def _split(self, record: bytes, line: int) -> list[str]:
        try:
            reader = csv.reader([record.decode(errors="replace")], delimiter=self._delimiter, skipinitialspace=True)
            return [field.strip(" ") for field in next(reader)]
        except csv.Error as error:
            raise InputError(f"{self._place(line)}: cannot be split into fields ({error})") from None

    def _place(self, line: int) -> str:
        return f"{self.path}, line {line}"

    def _too_long(self, line: int, limit: int, advice: str) -> InputError:
        return InputError(
            f"{self._place(line)}: the record does not end within {format_bytes(limit)}; "
            f"look for a quote that is never closed{advice}"
        )

    def _explain(self, problem: TextProblem, first_line: int) -> InputError:
        assert self.schema is not None
        place = self._place(first_line + problem.line)
        if problem.column is not None:
            place += f", {self.schema.describe(problem.column)}"
        if problem.field is None:
            return InputError(f"{place}: {problem.description}{self._hint}")
        advice = self._hint or "; mend it, or name a column of text in ignore_column"
        if not self._hint and self.schema.names is None and first_line + problem.line == 1:
            advice = "; if this line names the columns, set header=true" + advice
        return InputError(f"{place}: {quote(problem.field)} {problem.description}{advice}")
