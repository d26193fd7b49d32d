"""LibSVM files as tables: column 0 is the label, column 1 + i is index i, and absent entries are 0."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from oocgbm.errors import InputError
from oocgbm.readers.source import BadRow, ColumnKind, Spread, check_width
from oocgbm.readers.strings import Spelling, read_values
from oocgbm.readers.text.chunks import ByteRange, Chunk, read_chunks, read_first_rows
from oocgbm.readers.text.fields import decode, gather
from oocgbm.readers.text.libsvm_lines import (
    FAULT_START,
    FAULT_STOP,
    HIGHEST_INDEX,
    LIBSVM,
    LINE,
    NO_QUERY,
    QUERY,
    QUERY_DIGITS,
    QUERY_SIGN,
    RECORD_SIZE,
    read_lines,
)
from oocgbm.readers.text.limits import check_room, has_room
from oocgbm.readers.text.pieces import cut_evenly, from_next_line
from oocgbm.readers.text.records import Syntax
from oocgbm.readers.text.rows import Request, TextBatch
from oocgbm.readers.typed.values import as_names
from oocgbm.runtime.user_text import quote

_SUFFIXES = {".svm", ".libsvm", ".svmlight"}
_ENTRY = re.compile(rb"(?:\d+|qid):[^:,;|]*")
_LABEL = re.compile(rb"[-+]?[\d.][-+\d.,e]*|nan?", re.IGNORECASE)
_VALUES_AND_TIMES = re.compile(rb"[^\s:]+(?:\t\d\d?:[0-5]\d)+")  # as likely to be TSV
_JUDGED_ENTRIES = 20
_STRETCH_BYTES, _CHUNK_BYTES, _CHUNK_ROWS = 256 << 20, 1 << 20, 1 << 15


def is_libsvm(span: ByteRange, start: bytes) -> bool | None:
    """By the first line with more than a label. None if the start of the text has no such line."""
    has_suffix = not _SUFFIXES.isdisjoint(suffix.lower() for suffix in span.file.path.suffixes)
    for line in start.splitlines():
        words = line.partition(b"#")[0].split(maxsplit=_JUDGED_ENTRIES)[:_JUDGED_ENTRIES]
        if _VALUES_AND_TIMES.fullmatch(line):
            continue
        if len(words) > 1:
            entries = words[1:] if _LABEL.fullmatch(words[0]) else words
            # A slip in one entry must not hide the format.
            found = [bool(_ENTRY.fullmatch(entry)) for entry in entries]
            return found[0] and 2 * sum(found) > len(found)
        # Alone on its line, 10:30 may be a time or an entry.
        if words and (b"," in words[0] or not (_LABEL.fullmatch(words[0]) or _ENTRY.fullmatch(words[0]))):
            return False
    return has_suffix or None


def has_query_ids(spans: Sequence[ByteRange], longest: int) -> bool:
    """Whether the table's first row has one."""
    for span in spans:
        with contextlib.closing(read_first_rows(span, LIBSVM, longest)) as chunks:
            for chunk in chunks:
                return bool(_read_records(chunk)[0, QUERY_SIGN] != NO_QUERY)
    return False


def find_width(spans: Sequence[ByteRange], memory: int, longest: int, spread: Spread) -> int:
    """Reads all the text, for its highest index."""
    stretches = [(span, stretch) for span in spans for stretch in cut_evenly(span, _STRETCH_BYTES)]
    widths = spread("finding the columns", functools.partial(_try_width, longest), stretches)
    failed = dict.fromkeys(span for (span, _), width in zip(stretches, widths, strict=True) if width is None)
    # Only a reading from the start can say on which line a fault is.
    width = max([*filter(None, widths), *(_read_width(span, longest, check_width) for span in failed)])
    for span in () if has_room(width, memory) else spans:
        _read_width(span, longest, functools.partial(check_room, memory=memory, whole_width=width))
    return width


def _try_width(longest: int, spans: tuple[ByteRange, ByteRange]) -> int | None:
    whole, stretch = spans
    try:
        return _read_width(from_next_line(stretch, whole, longest), longest, check_width)
    except InputError:
        if stretch.start == whole.start:
            raise
        return None


def _read_width(span: ByteRange, longest: int, check: Callable[[str, int], None]) -> int:
    width = 1
    for chunk in read_chunks(span, LIBSVM, longest, _CHUNK_BYTES, _CHUNK_ROWS):
        records = _read_records(chunk)
        records = records[records[:, FAULT_STOP] == 0]
        if len(records):
            line, highest = records[records[:, HIGHEST_INDEX].argmax(), [LINE, HIGHEST_INDEX]].tolist()
            width = max(width, highest + 2)
            check(f"{span.place(chunk.span.line + line)}: with the index {highest}, the table", width)
    return width


def _read_records(chunk: Chunk) -> np.ndarray:
    return _read(chunk, np.zeros(0, np.int32), 0)[2]


def _read(chunk: Chunk, targets: np.ndarray, columns: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    values, loose = np.zeros((chunk.rows, columns)), np.empty((min(chunk.rows * columns, chunk.size), 3), np.int32)
    records = np.empty((chunk.rows, RECORD_SIZE), np.int64)
    count = read_lines(chunk.text, LIBSVM, targets, values, loose, np.full(columns, -1), records)
    return values, loose[:count], records


@dataclasses.dataclass(frozen=True)
class LibSvm:
    width: int
    has_query_ids: bool
    spelling: Spelling
    syntax: Syntax = LIBSVM

    def parser(self, request: Request) -> "LibSvmParser":
        return LibSvmParser(self, request)

    def checked(self, chunks: Iterator[Chunk], request: Request) -> Iterator[Chunk]:
        return chunks


class LibSvmParser:
    def __init__(self, form: LibSvm, request: Request) -> None:
        self._form, self._request = form, request
        asked = np.concatenate([request.numbers, request.texts])
        self._columns = np.concatenate([asked, np.setdiff1d(request.verbatim, asked)])
        self._targets = np.full(int(self._columns.max(initial=0)) + 1, -1, np.int32)
        self._targets[self._columns] = np.arange(len(self._columns))

    def parse(self, chunk: Chunk) -> TextBatch:
        request, spelling = self._request, self._form.spelling
        values, loose, records = _read(chunk, self._targets, len(self._columns))
        if len(loose):
            strings = decode(gather(chunk.text, loose[:, 1:]), chunk.span)
            values.reshape(-1)[loose[:, 0]], kinds = read_values(strings, spelling)
            loose = loose[(kinds == ColumnKind.TEXT) | (kinds == ColumnKind.DATE)]
            values.reshape(-1)[loose[:, 0]] = np.nan
        if spelling.missing:
            values[np.isin(values, spelling.missing_numbers)] = np.nan
        verbatim = [pa.array(values[:, self._targets[column]].copy(), from_pandas=True) for column in request.verbatim]
        rows = TextBatch(
            np.ascontiguousarray(values[:, : request.width]), records[:, LINE] + chunk.span.line, chunk.file_bytes
        )
        rows.verbatim, rows.bad_rows = verbatim, list(self._report(chunk, loose, records))
        if len(request.texts):
            texts = rows.values[:, len(request.numbers) :]
            codes, rows.names = as_names(pa.array(texts.ravel(), from_pandas=True))
            texts[:] = codes.reshape(texts.shape)
        if self._form.has_query_ids:
            words = pa.py_buffer(np.ascontiguousarray(records[:, [QUERY, QUERY_SIGN]]))
            rows.query_ids = pa.Array.from_buffers(pa.decimal128(QUERY_DIGITS), chunk.rows, [None, words])
        return rows.without_skipped()

    def _report(self, chunk: Chunk, unread: np.ndarray, records: np.ndarray) -> Iterator[tuple[int, BadRow]]:
        def text_at(start: int, stop: int) -> str:
            return quote(chunk.text[start : min(stop, start + 256)].tobytes().decode(errors="replace"))

        policy, has_ids = self._request.bad_rows, self._form.has_query_ids
        is_malformed = (records[:, FAULT_STOP] > 0) | ((records[:, QUERY_SIGN] != NO_QUERY) != has_ids)
        rows, targets = np.divmod(unread[:, 0], max(len(self._columns), 1))
        for row in np.union1d(rows, np.flatnonzero(is_malformed)).tolist():
            line = int(records[row, LINE]) + chunk.span.line
            message, can_mend = chunk.span.place(line), not is_malformed[row]
            if records[row, FAULT_STOP]:
                entry = text_at(records[row, FAULT_START], records[row, FAULT_STOP])
                message += (
                    f": {entry} is not a LibSVM entry: index:value with an index that is new on its line, "
                    "or one qid with a whole number of up to 64 bits"
                )
            elif is_malformed[row]:
                message += f": it has {'no' if has_ids else 'a'} qid, unlike the first line"
            else:
                first = rows.searchsorted(row)
                column = self._columns[targets[first]]
                message += f", {f'index {column - 1}' if column else 'the label'}: {text_at(*unread[first, 1:])}"
                message += " is not a number"
            if policy == "error" or (policy == "missing" and not can_mend):
                raise InputError(f"{message}; mend it, or set bad_rows=skip{' or missing' if can_mend else ''}")
            yield line, BadRow(message, is_skipped=policy == "skip")
