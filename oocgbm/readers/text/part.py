"""A byte range of a text file as a `Part`. Several threads parse its chunks, within the memory limit."""

import contextlib
import dataclasses
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, ClassVar, NamedTuple, Protocol, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oocgbm.errors import InputError
from oocgbm.readers.source import BadRow, Batch, Part, ReadLimits, ReadRules
from oocgbm.readers.sparse_rows import SparseRows
from oocgbm.readers.text.chunks import ByteRange, Chunk, read_chunks
from oocgbm.readers.text.limits import most_record_bytes
from oocgbm.readers.text.records import Syntax
from oocgbm_kernels.cpu.threads import compiled

# The most memory that parsing takes, which is when no field is a plain number.
_MEMORY_PER_TEXT_BYTE, _MEMORY_PER_CELL, _MEMORY_PER_ROW, _MEMORY_PER_BAD_ROW = 4, 48, 64, 500
_MEMORY_PER_SPARSE_TEXT_BYTE = 12
_USUAL_CHUNK_BYTES, _MOST_CHUNK_CELLS = 4 << 20, 1 << 20
# With less memory for each, more threads would mostly wait for Python's lock.
_LEAST_THREAD_MEMORY = 4 << 20
# A smaller chunk is parsed in less time than a thread takes to start.
_LEAST_THREAD_BYTES = 1 << 13
# Every batch costs some work for each column, so the few rows in each chunk of a wide file are joined.
_LEAST_BATCH_ROWS, _LEAST_BATCH_CELLS = 64, 1 << 18


class Request(NamedTuple):
    """The columns that a caller wants from a text file, divided into those read as numbers and those read as text."""

    numbers: np.ndarray  # the columns to read as numbers, ascending; they come first in the values
    texts: np.ndarray  # the columns to read as text, ascending; they come last
    positions: np.ndarray  # where in the values each column is, in the order asked for
    rules: ReadRules
    is_sparse: bool = False  # whether the numbers are parsed into entries

    @classmethod
    def of(cls, columns: np.ndarray, rules: ReadRules, is_sparse: bool = False) -> "Request":
        columns, is_text = np.asarray(columns, np.int64), np.isin(columns, list(rules.as_text))
        numbers, texts = (np.flatnonzero(np.bincount(columns[chosen])) for chosen in (~is_text, is_text))
        places = np.empty(int(columns.max(initial=0)) + 1, np.int64)
        places[np.concatenate([numbers, texts])] = np.arange(len(numbers) + len(texts))
        return cls(numbers, texts, places[columns], rules, is_sparse)

    @property
    def width(self) -> int:
        return len(self.numbers) + len(self.texts)

    @property
    def dense_numbers(self) -> int:
        """How many columns of `TextBatch.values` come before those of text."""
        return 0 if self.is_sparse else len(self.numbers)

    @property
    def dense_cells(self) -> int:
        """How many cells a parsed row has beside its entries."""
        return self.dense_numbers + len(self.texts) + len(self.rules.verbatim)

    @property
    def memory_per_text_byte(self) -> int:
        return _MEMORY_PER_SPARSE_TEXT_BYTE if self.is_sparse else _MEMORY_PER_TEXT_BYTE


@dataclasses.dataclass
class TextBatch:
    """The rows that were parsed from one chunk."""

    values: np.ndarray  # float64 [rows, columns], with the columns in the order of `Request`
    lines: np.ndarray  # the line on which each row starts
    file_bytes: int
    names: pa.Array | None = None  # the cells of all text columns index these
    verbatim: Sequence[pa.Array] = ()
    query_ids: pa.Array | None = None
    bad_rows: Sequence[tuple[int, BadRow]] = ()  # each with its line
    entries: SparseRows | None = None  # the numbers of a sparse request, whose `values` hold only the text columns

    @property
    def size(self) -> int:
        arrays = [self.values, self.lines, self.names, self.query_ids, self.entries, *self.verbatim]
        return sum(array.nbytes for array in arrays if array is not None)

    def without_skipped(self) -> "TextBatch":
        skipped = [line for line, bad_row in self.bad_rows if bad_row.is_skipped]
        if not skipped:
            return self
        kept = np.flatnonzero(~np.isin(self.lines, skipped))
        return dataclasses.replace(
            self,
            values=self.values[kept],
            entries=None if self.entries is None else self.entries[kept],
            lines=self.lines[kept],
            verbatim=[column.take(kept) for column in self.verbatim],
            query_ids=None if self.query_ids is None else self.query_ids.take(kept),
        )


Parse = Callable[[Chunk], TextBatch]  # several threads call it at once


def join_batches(parsed: list[TextBatch], request: Request, byte_range: ByteRange) -> Batch:
    """Join the `parsed` chunks into one `Batch`, and empty that list, so that the values are not held twice."""
    lines = np.concatenate([rows.lines for rows in parsed])
    names = _share_names(parsed, request.dense_numbers) if len(request.texts) else None
    values = parsed[0].values if len(parsed) == 1 else np.concatenate([rows.values for rows in parsed])
    dictionaries = {} if names is None else _split_names(values, names, request)
    entries = [rows.entries for rows in parsed if rows.entries is not None]
    batch = Batch(
        SparseRows.join(entries).beside(values) if entries else values,
        request.positions,
        lambda row: byte_range.place(lines[row]),
        text_bytes=sum(rows.file_bytes for rows in parsed),
        dictionaries=dictionaries,
        verbatim=[pa.concat_arrays(pieces) for pieces in zip(*(rows.verbatim for rows in parsed), strict=True)],
        query_ids=None if parsed[0].query_ids is None else pa.concat_arrays([rows.query_ids for rows in parsed]),
        bad_rows=[
            bad_row._replace(rows_before=int(lines.searchsorted(line)))
            for rows in parsed
            for line, bad_row in rows.bad_rows
        ],
        path=byte_range.file.path,
    )
    parsed.clear()
    return batch


def _share_names(parsed: list[TextBatch], first_text: int) -> pa.DictionaryArray:
    """Concatenate the batches' category names, and shift each batch's codes (columns `first_text` on) to match."""
    offset = 0
    for rows in parsed:
        assert rows.names is not None
        rows.values[:, first_text:] += offset
        offset += len(rows.names)
    return pc.dictionary_encode(pa.concat_arrays([rows.names for rows in parsed]))


def _split_names(values: np.ndarray, names: pa.DictionaryArray, request: Request) -> dict[int, pa.Array]:
    """Recode each text column of `values` in place, from all columns' `names` to its own. Return each one's names."""
    first = len(request.numbers)
    picked, starts = np.empty(len(values) * len(request.texts), np.int32), np.zeros(len(request.texts) + 1, np.int64)
    codes = np.array(names.indices, np.int32)
    _renumber(values, request.dense_numbers, codes, np.full(len(names.dictionary), -1), picked, starts)
    ordered = names.dictionary.take(picked[: starts[-1]])
    asked = np.flatnonzero(request.positions >= first)
    begins, ends = (starts[request.positions[asked] - first + step].tolist() for step in (0, 1))
    return {index: ordered.slice(a, b - a) for index, a, b in zip(asked.tolist(), begins, ends, strict=True)}


@compiled
def _renumber(
    values: np.ndarray, first: int, codes: np.ndarray, places: np.ndarray, picked: np.ndarray, starts: np.ndarray
) -> None:
    """Recode each column of `values` from `first` on, in place, so that its categories count from 0.

    A value v is the category `codes[v]`, in a numbering that all columns share. Text column i's categories are listed,
    in that numbering, in `picked[starts[i] : starts[i + 1]]`. `places` is scratch for each category, and starts as -1.
    """
    count = 0
    for column in range(first, values.shape[1]):
        start = count
        for row in range(len(values)):
            if not np.isnan(values[row, column]):
                code = codes[int(values[row, column])]
                if places[code] < start:
                    places[code], picked[count] = count, code
                    count += 1
                values[row, column] = places[code] - start
        starts[column - first + 1] = count


class Form(Protocol):
    """The parser and the splitting rules that `TextPart` uses for a file. `Delimited` and `LibSvm` implement it."""

    @property
    def syntax(self) -> Syntax: ...

    is_sparse: ClassVar[bool]  # whether its parser can serve a sparse `Request`

    def parser(self, request: Request) -> Parse: ...

    def checked(self, chunks: Iterator[Chunk], request: Request) -> Iterator[Chunk]:
        """Yield `chunks` unchanged, then raise any error that only the whole file shows, such as a row of totals."""


@dataclasses.dataclass(frozen=True)
class TextPart(Part):
    """The rows in a byte range of a text file, and then those in any `later` ranges of other files."""

    byte_range: ByteRange
    form: Form
    later: tuple[ByteRange, ...] = ()

    @property
    def join_key(self) -> Any:
        # A sparse file may have far fewer entries than columns.
        return self.form if self.form.is_sparse else None

    def followed_by(self, parts: Sequence[Part]) -> Part:
        ranges = (each for part in cast(Sequence[TextPart], parts) for each in (part.byte_range, *part.later))
        return dataclasses.replace(self, later=(*self.later, *ranges))

    def batches(self, columns: np.ndarray, limits: ReadLimits, rules: ReadRules) -> Iterator[Batch]:
        request = Request.of(columns, rules, rules.allows_sparse and self.form.is_sparse)
        parse = self.form.parser(request)
        for byte_range in self.byte_range, *self.later:
            yield from self._batches(byte_range, parse, request, limits)

    def _batches(self, byte_range: ByteRange, parse: Parse, request: Request, limits: ReadLimits) -> Iterator[Batch]:
        wanted_rows = max(_LEAST_BATCH_ROWS, _LEAST_BATCH_CELLS // max(request.width, 1))
        wanted_rows = 1 if request.rules.is_a_look else wanted_rows
        parsed: list[TextBatch] = []
        rows = size = 0
        with contextlib.closing(self._parse(byte_range, parse, request, limits)) as parsing:
            for more in parsing:
                parsed.append(more)
                rows, size = rows + len(more.lines), size + more.size + len(more.bad_rows) * _MEMORY_PER_BAD_ROW
                if rows >= wanted_rows or size >= limits.memory // 8 or not more.lines.size:
                    del more
                    rows = size = 0
                    yield join_batches(parsed, request, byte_range)
        if parsed:
            yield join_batches(parsed, request, byte_range)

    def alone(self, computed: None) -> Generator[Part, None, None]:
        """Yield just this part. The method serves as a `Piece.parts`, which is why it takes the unused `computed`."""
        yield self

    def _parse(
        self, byte_range: ByteRange, parse: Parse, request: Request, limits: ReadLimits
    ) -> Generator[TextBatch, None, None]:
        memory = limits.memory // 2
        threads = max(1, min(limits.threads, memory // _LEAST_THREAD_MEMORY))
        row_memory = memory_to_parse(request, 0, rows=1)
        # Half of a chunk's share is for its text, and half for its rows.
        half_share = memory // (threads + 1) // 2
        chunk_bytes = max(1, min(_USUAL_CHUNK_BYTES, half_share // request.memory_per_text_byte))
        most_rows = max(1, min(half_share // row_memory, _MOST_CHUNK_CELLS // max(request.dense_cells, 1)))
        byte_range = byte_range._replace(longest=most_record_bytes(limits.memory))
        chunks = read_chunks(byte_range, self.form.syntax, chunk_bytes, most_rows)
        with contextlib.closing(chunks):
            checked = self.form.checked(chunks, request)
            for chunk in checked:
                if threads > 1 and chunk.size >= _LEAST_THREAD_BYTES:
                    ahead = itertools.chain(iter([chunk]), checked)
                    del chunk
                    yield from _parse_ahead(parse, ahead, threads, memory, request)
                else:
                    yield parse(chunk)


def memory_to_parse(request: Request, text_bytes: int, rows: int) -> int:
    row_memory = request.dense_cells * _MEMORY_PER_CELL + _MEMORY_PER_ROW
    row_memory += (request.rules.bad_rows != "error") * _MEMORY_PER_BAD_ROW
    return text_bytes * request.memory_per_text_byte + rows * row_memory


def _parse_ahead(
    parse: Parse, chunks: Iterator[Chunk], threads: int, memory: int, request: Request
) -> Iterator[TextBatch]:
    """Parse `chunks` in threads, within `memory` bytes. Yield the results in order."""
    parsing: deque[tuple[Future[TextBatch], int]] = deque()
    with ThreadPoolExecutor(threads, thread_name_prefix="oocgbm-parse") as pool:
        while True:
            try:
                chunk = next(chunks, None)
            except InputError:
                # A fault on an earlier line comes first, as it does with one thread.
                for earlier, _ in parsing:
                    earlier.result()
                raise
            if chunk is None:
                break
            parsing.append((pool.submit(parse, chunk), memory_to_parse(request, chunk.size, chunk.rows)))
            while len(parsing) > threads or sum(size for _, size in parsing) > memory:
                yield parsing.popleft()[0].result()
        while parsing:
            yield parsing.popleft()[0].result()
