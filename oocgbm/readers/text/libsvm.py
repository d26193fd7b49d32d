"""LibSVM files, whose lines are `label qid:7 index:value ... # comment`.

As a table, column 0 is the label, column 1 + i is index i, and absent entries are 0.
"""

import contextlib
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

import numpy as np
import pyarrow as pa

from oocgbm.errors import InputError
from oocgbm.readers.source import BadRow, ColumnKind, Spread, check_width
from oocgbm.readers.sparse_rows import SparseRows
from oocgbm.readers.text.chunks import ByteRange, Chunk, cut_evenly, from_next_line, read_chunks, read_first_rows
from oocgbm.readers.text.decimals import read_decimal, read_digits
from oocgbm.readers.text.fields import decode, gather
from oocgbm.readers.text.intrinsics import byte_at, signed, text_loop, text_step, word_at
from oocgbm.readers.text.limits import check_room, has_room
from oocgbm.readers.text.part import Parse, Request, TextBatch
from oocgbm.readers.text.records import (
    HASH,
    LINE_FEED,
    SPACE,
    Syntax,
    after_line_end,
    find,
    is_line_end,
    is_padding,
    skip_blank_lines,
    skip_padding,
)
from oocgbm.readers.values.arrow_columns import as_names
from oocgbm.readers.values.strings import Spelling, read_values
from oocgbm.runtime.user_text import quote

_LIBSVM = Syntax(SPACE, has_quotes=False, has_comments=True)
# What `_read_lines` notes about each row. The fault is its first entry that is malformed or repeats an index.
# A query id has 128 bits, of which the upper word only holds the sign.
_LINE, _QUERY, _QUERY_SIGN, _HIGHEST_INDEX, _FAULT_START, _FAULT_STOP, _NOTES = range(7)
_NO_QUERY = 1  # stands in _QUERY_SIGN for a row without a qid

_COLON, _POINT, _MINUS, _ONE = b":.-1"
_QID, _FOUR_BYTES = np.uint64(int.from_bytes(b"qid:", "little")), np.uint64(2**32 - 1)
_MOST_DIGITS = 18
_QUERY_DIGITS, _LEAST_OF_QUERY_DIGITS = 20, np.uint64(10**19)

_SUFFIXES = {".svm", ".libsvm", ".svmlight"}
_ENTRY = re.compile(rb"(?:\d+|qid):[^:,;|]*")
_LABEL = re.compile(rb"[-+]?[\d.][-+\d.,e]*|nan?|true|false", re.IGNORECASE)
_VALUES_AND_TIMES = re.compile(rb"[^\s:]+(?:\t\d\d?:[0-5]\d)+")  # as likely to be TSV
_JUDGED_ENTRIES = 20
# An entry as other tools write it, such as f3:1, 3.0:1 or `3: 1`. A time of day is matched too, but gives no index.
_LOOSE_ENTRY = re.compile(
    rb"(?<![\w:.])(?:[0-2]?\d:[0-5]\d(?::[0-5]\d(?:\.\d+)?)?(?![\d.:])|[A-Za-z_]*(\d{1,18})(?:\.0)?: ?[-+]?[\d.])"
)
_LEAST_LOOSE_ENTRIES, _JUDGED_LINES = 3, 5
_LEAST_ENTRY_BYTES = len("1:1 ")
_CUT_BYTES, _CHUNK_BYTES, _CHUNK_ROWS = 256 << 20, 1 << 20, 1 << 15
_LEAST_CUT_BYTES, _USUAL_CUTS = 16 << 20, 64


@text_step
def _entry_end(text: np.ndarray, at: int) -> int:
    while not (is_padding(byte_at(text, at), SPACE) or is_line_end(byte_at(text, at)) or byte_at(text, at) == HASH):
        at += 1
    return at


@text_loop
def _read_lines(
    text: np.ndarray,
    syntax: Syntax,
    targets: np.ndarray,
    entries: tuple[np.ndarray, np.ndarray, np.ndarray],
    loose: np.ndarray,
    last_rows: np.ndarray,
    notes: np.ndarray,
) -> int:
    """Parse `len(notes)` LibSVM rows. `notes` gets each row's line number, qid, highest index and first bad entry.

    `entries` are the arrays of a `SparseRows`, in which column i becomes `targets[i]`, unless that is -1. Fields that
    are not plain numbers go to `loose` as (entry, start, stop), and their count is returned. `last_rows` catches a
    repeated index: it starts as -1, and holds the last row that set each target. If it is empty, the indices of each
    row must ascend, or else -1 is returned.
    """
    starts, columns, values = entries
    at = line = count = used = signed(0)
    for row in range(len(notes)):
        at, line = skip_blank_lines(text, at, line, syntax)
        query, sign, highest, fault_start, fault_stop = 0, _NO_QUERY, -1, 0, 0
        at = first = skip_padding(text, at, SPACE)
        if len(targets) and targets[0] >= 0:
            columns[used], values[used] = targets[0], np.nan
            used += 1
        while not is_line_end(byte_at(text, at)) and byte_at(text, at) != HASH:
            entry, is_query = at, word_at(text, at) & _FOUR_BYTES == _QID
            is_negative = is_query and byte_at(text, at + 4) == _MINUS
            digits = at + 4 * is_query + is_negative
            number, at = read_digits(text, digits, np.uint64(0))
            is_number = digits < at <= digits + _MOST_DIGITS
            column, is_fault = -1, False
            if is_query:
                # Twenty digits that overflow start with 2 or more, or wrap round to fewer.
                fits = at < digits + _QUERY_DIGITS or (
                    at == digits + _QUERY_DIGITS and byte_at(text, digits) == _ONE and number >= _LEAST_OF_QUERY_DIGITS
                )
                is_fault = at == digits or not fits or sign != _NO_QUERY or _entry_end(text, at) > at
                query, sign = (-signed(number), -1) if is_negative and number else (signed(number), 0)
            elif is_number and byte_at(text, at) == _COLON:
                column, at = signed(number) + 1, at + 1
                if column - 1 <= highest and len(targets) and not len(last_rows):
                    return signed(-1)
                highest = max(highest, column - 1)
            elif entry == first:
                column, at = 0, entry
            else:
                is_fault = True

            target, start = targets[column] if 0 <= column < len(targets) else -1, at
            if target < 0:
                at = _entry_end(text, at)
            else:
                value, stop = read_decimal(text, at, _POINT)
                at = _entry_end(text, stop)
                if at == start or (len(last_rows) and last_rows[target] == row):
                    is_fault = True
                else:
                    used += column > 0  # The label has its entry already.
                    columns[used - 1], values[used - 1] = target, value
                    if value != value or stop != at:
                        loose[count, 0], loose[count, 1], loose[count, 2] = used - 1, start, at
                        count += 1
                if len(last_rows):
                    last_rows[target] = row
            if is_fault and not fault_stop:
                fault_start, fault_stop = entry, at
            at = skip_padding(text, at, SPACE)
        starts[row + 1] = used
        notes[row, _LINE], notes[row, _HIGHEST_INDEX] = line, highest
        notes[row, _QUERY], notes[row, _QUERY_SIGN] = query, sign
        notes[row, _FAULT_START], notes[row, _FAULT_STOP] = fault_start, fault_stop
        at, line = after_line_end(text, find(text, at, LINE_FEED)), line + 1
    return count


def is_libsvm(byte_range: ByteRange, start: bytes) -> bool | None:
    """Return whether a file is LibSVM, judged by its first bytes, `start`, or else its suffix. None if unclear."""
    has_suffix = not _SUFFIXES.isdisjoint(suffix.lower() for suffix in byte_range.file.path.suffixes)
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


def refuse_near_libsvm(byte_range: ByteRange, start: bytes) -> None:
    """Raise if a file that is not LibSVM has ascending index:value entries, which would be read as categories."""
    lines = [line for line in start.splitlines() if line.strip() and not line.startswith(b"#")][:_JUDGED_LINES]
    for line in lines:
        indices = [int(index) for index in _LOOSE_ENTRY.findall(line) if index]
        if len(indices) < _LEAST_LOOSE_ENTRIES or indices != sorted(indices):
            return
    for line in lines[:1]:
        raise InputError(
            f"{byte_range.file.path} looks like LibSVM, but has lines such as {quote(line.decode(errors='replace'))}"
            "; write them like `1 3:0.5 7:2`, with a number as the label, spaces between entries and decimal points, "
            "or give its delimiter to read it as a table"
        )


def has_query_ids(files: Sequence[ByteRange]) -> bool:
    """Return whether the table's first row has a qid."""
    for byte_range in files:
        with contextlib.closing(read_first_rows(byte_range, _LIBSVM)) as chunks:
            for chunk in chunks:
                return bool(_read_notes(chunk)[0, _QUERY_SIGN] != _NO_QUERY)
    return False


def find_width(files: Sequence[ByteRange], memory: int, spread: Spread) -> int:
    """Return the number of columns, by reading all the text for the highest index. Raise if they exceed `memory`."""
    cut_bytes = min(max(sum(byte_range.file.size for byte_range in files) // _USUAL_CUTS, _LEAST_CUT_BYTES), _CUT_BYTES)
    cuts = [(byte_range, cut) for byte_range in files for cut in cut_evenly(byte_range, cut_bytes)]
    widths = spread("finding the columns", _try_width, cuts)
    failed = dict.fromkeys(byte_range for (byte_range, _), width in zip(cuts, widths, strict=True) if width is None)
    # Only reading a file from its start can say on which line a fault is.
    width = max([*filter(None, widths), *(_read_width(byte_range, check_width) for byte_range in failed)])
    for byte_range in files if width == 1 else ():
        _refuse_first_fault(byte_range)
    for byte_range in () if has_room(width, memory, is_sparse=True) else files:
        _read_width(byte_range, functools.partial(check_room, memory=memory, whole_width=width, is_sparse=True))
    return width


def _refuse_first_fault(byte_range: ByteRange) -> None:
    """Raise if one of the first rows is malformed. That is why a table has no features if all its rows are."""
    with contextlib.closing(read_first_rows(byte_range, _LIBSVM)) as chunks:
        for chunk in itertools.islice(chunks, 1):
            notes = _read_notes(chunk)
            for row in notes[notes[:, _FAULT_STOP] > 0][:1]:
                place = byte_range.place(chunk.byte_range.line + int(row[_LINE]))
                raise InputError(f"{place}: {_describe_fault(chunk, row)}")


def _describe_fault(chunk: Chunk, notes: np.ndarray) -> str:
    """Say what is wrong with the row that has these `notes`."""
    return (
        f"{_text_at(chunk, notes[_FAULT_START], notes[_FAULT_STOP])} is not a LibSVM entry: index:value with an index "
        "that is new on its line, or one qid with a whole number of up to 64 bits"
    )


def _text_at(chunk: Chunk, start: int, stop: int) -> str:
    return quote(chunk.text[start : min(stop, start + 256)].tobytes().decode(errors="replace"))


def _try_width(task: tuple[ByteRange, ByteRange]) -> int | None:
    whole, cut = task
    try:
        return _read_width(from_next_line(cut, whole), check_width)
    except InputError:
        if cut.start == whole.start:
            raise
        return None


def _read_width(byte_range: ByteRange, check: Callable[[str, int], None]) -> int:
    width = 1
    for chunk in read_chunks(byte_range, _LIBSVM, _CHUNK_BYTES, _CHUNK_ROWS):
        notes = _read_notes(chunk)
        notes = notes[notes[:, _FAULT_STOP] == 0]
        if len(notes):
            line, highest = notes[notes[:, _HIGHEST_INDEX].argmax(), [_LINE, _HIGHEST_INDEX]].tolist()
            width = max(width, highest + 2)
            check(f"{byte_range.place(chunk.byte_range.line + line)}: with the index {highest}, the table", width)
    return width


def _read_notes(chunk: Chunk) -> np.ndarray:
    return _read(chunk, np.zeros(0, np.int32), 0)[2]


def _read(chunk: Chunk, targets: np.ndarray, columns: int) -> tuple[SparseRows, np.ndarray, np.ndarray]:
    most = min(chunk.rows * columns, chunk.size // _LEAST_ENTRY_BYTES + chunk.rows)
    entries = starts, targeted, values = np.zeros(chunk.rows + 1, np.int64), np.empty(most, np.int32), np.empty(most)
    loose, notes = np.empty((most, 3), np.int32), np.empty((chunk.rows, _NOTES), np.int64)
    count = _read_lines(chunk.text, _LIBSVM, targets, entries, loose, np.empty(0, np.int32), notes)
    if count < 0:
        last_rows = np.full(max(columns, 1), -1, np.int32)  # An empty one would ask for ascending indices again.
        count = _read_lines(chunk.text, _LIBSVM, targets, entries, loose, last_rows, notes)
    return SparseRows(starts, targeted[: starts[-1]], values[: starts[-1]], columns), loose[:count], notes


@dataclasses.dataclass(frozen=True)
class LibSvm:
    """The settings for parsing the LibSVM files of one table. It implements `part.Form`."""

    width: int
    has_query_ids: bool
    spelling: Spelling
    syntax: Syntax = _LIBSVM
    is_sparse: ClassVar[bool] = True

    def parser(self, request: Request) -> Parse:
        return _Parser(self, request).parse

    def checked(self, chunks: Iterator[Chunk], request: Request) -> Iterator[Chunk]:
        return chunks


class _Parser:
    def __init__(self, form: LibSvm, request: Request) -> None:
        self._form, self._request = form, request
        asked = np.concatenate([request.numbers, request.texts])
        verbatim = np.unique(np.array(request.rules.verbatim, np.int64))
        self._columns = np.concatenate([asked, verbatim[~np.isin(verbatim, asked)]])
        self._targets = np.full(int(self._columns.max(initial=0)) + 1, -1, np.int32)
        self._targets[self._columns] = np.arange(len(self._columns))
        self._nan_fill = np.ones(len(self._columns), bool) if 0 in form.spelling.missing_numbers else None

    def parse(self, chunk: Chunk) -> TextBatch:
        request, spelling = self._request, self._form.spelling
        entries, loose, notes = _read(chunk, self._targets, len(self._columns))
        entries, values = dataclasses.replace(entries, nan_fill=self._nan_fill), entries.values
        if len(loose):
            strings = decode(gather(chunk.text, loose[:, 1:]), chunk.byte_range)
            values[loose[:, 0]], kinds = read_values(strings, spelling)
            loose = loose[(kinds == ColumnKind.TEXT) | (kinds == ColumnKind.DATE)]
            values[loose[:, 0]] = np.nan
        if spelling.missing:
            values[np.isin(values, spelling.missing_numbers)] = np.nan
        lines, listed = notes[:, _LINE] + chunk.byte_range.line, len(request.numbers) - request.dense_numbers
        rows = TextBatch(entries.dense(np.arange(listed, request.width)), lines, chunk.file_bytes)
        verbatim = entries.dense(self._targets[list(request.rules.verbatim)]).T
        rows.verbatim = [pa.array(column.copy(), from_pandas=True) for column in verbatim]
        rows.bad_rows = list(self._report(chunk, entries, loose, notes))
        if request.is_sparse:
            rows.entries = entries.first_columns(listed)
        if len(request.texts):
            texts = rows.values[:, request.dense_numbers :]
            codes, rows.names = as_names(pa.array(texts.ravel(), from_pandas=True))
            texts[:] = codes.reshape(texts.shape)
        if self._form.has_query_ids:
            words = pa.py_buffer(np.ascontiguousarray(notes[:, [_QUERY, _QUERY_SIGN]]))
            rows.query_ids = pa.Array.from_buffers(pa.decimal128(_QUERY_DIGITS), chunk.rows, [None, words])
        return rows.without_skipped()

    def _report(
        self, chunk: Chunk, entries: SparseRows, unread: np.ndarray, notes: np.ndarray
    ) -> Iterator[tuple[int, BadRow]]:
        """Yield (line, `BadRow`) for each malformed row or row with an `unread` field, or raise as `bad_rows` says."""
        policy, has_ids = self._request.rules.bad_rows, self._form.has_query_ids
        is_malformed = (notes[:, _FAULT_STOP] > 0) | ((notes[:, _QUERY_SIGN] != _NO_QUERY) != has_ids)
        rows, targets = entries.starts.searchsorted(unread[:, 0], "right") - 1, entries.columns[unread[:, 0]]
        for row in np.union1d(rows, np.flatnonzero(is_malformed)).tolist():
            line = int(notes[row, _LINE]) + chunk.byte_range.line
            message, can_mend = chunk.byte_range.place(line), not is_malformed[row]
            if notes[row, _FAULT_STOP]:
                message += f": {_describe_fault(chunk, notes[row])}"
            elif is_malformed[row]:
                message += f": it has {'no' if has_ids else 'a'} qid, unlike the first line"
            else:
                first = rows.searchsorted(row)
                column = self._columns[targets[first]]
                message += (
                    f", {f'index {column - 1}' if column else 'the label'}: {_text_at(chunk, *unread[first, 1:])}"
                )
                message += " is not a number"
            if policy == "error" or (policy == "missing" and not can_mend):
                raise InputError(f"{message}; mend it, or set bad_rows=skip{' or missing' if can_mend else ''}")
            yield line, BadRow(message, is_skipped=policy == "skip")
