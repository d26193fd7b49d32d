"""A stretch of a text file as a `Part`: chunks are parsed by several threads, within the memory limit."""

import contextlib
import dataclasses
import itertools
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

import numpy as np

from oocgbm.errors import InputError
from oocgbm.readers.source import AS_NUMBERS, Batch, Part, ReadLimits, ReadRules
from oocgbm.readers.text.chunks import ByteRange, Chunk, read_chunks
from oocgbm.readers.text.limits import most_record_bytes
from oocgbm.readers.text.records import Syntax
from oocgbm.readers.text.rows import Parser, Request, TextBatch, join_rows

# The most that parsing takes, which is when no field is a plain number.
_MEMORY_PER_TEXT_BYTE, _MEMORY_PER_CELL, _MEMORY_PER_ROW, _MEMORY_PER_BAD_ROW = 4, 48, 64, 500
_USUAL_CHUNK_BYTES, _MOST_CHUNK_CELLS = 4 << 20, 1 << 20
# With less for each, more threads would mostly wait for Python's lock.
_LEAST_THREAD_MEMORY = 4 << 20
# Starting a thread takes longer than parsing less text.
_LEAST_THREAD_BYTES = 1 << 13
# Every batch costs some work for each column, so the few rows in each chunk of a wide file are joined.
_LEAST_BATCH_ROWS, _LEAST_BATCH_CELLS = 64, 1 << 18


class Form(Protocol):
    """How a file is written."""

    @property
    def syntax(self) -> Syntax: ...

    def parser(self, request: Request) -> Parser: ...

    def checked(self, chunks: Iterator[Chunk], request: Request) -> Iterator[Chunk]:
        """The same chunks, and after them any error that only the whole file shows."""


@dataclasses.dataclass(frozen=True)
class TextPart:
    span: ByteRange
    form: Form
    order: np.ndarray | None  # where each of the source's columns is in the file; None if in the same place
    rows = None

    def most_columns(self, limits: ReadLimits) -> None:
        return None

    def batches(self, columns: np.ndarray, limits: ReadLimits, rules: ReadRules = AS_NUMBERS) -> Iterator[Batch]:
        request = Request.of(columns, rules, self.order)
        wanted_rows = 1 if rules.is_a_look else max(_LEAST_BATCH_ROWS, _LEAST_BATCH_CELLS // max(request.width, 1))
        runs: list[TextBatch] = []
        rows = size = 0
        with contextlib.closing(self._parse(request, limits)) as parsed:
            for run in parsed:
                runs.append(run)
                rows, size = rows + len(run.lines), size + run.size + len(run.bad_rows) * _MEMORY_PER_BAD_ROW
                if rows >= wanted_rows or size >= limits.memory // 8 or not run.lines.size:
                    del run
                    rows = size = 0
                    yield join_rows(runs, request, self.span)
        if runs:
            yield join_rows(runs, request, self.span)

    def _parse(self, request: Request, limits: ReadLimits) -> Generator[TextBatch, None, None]:
        memory = limits.memory // 2
        threads = max(1, min(limits.threads, memory // _LEAST_THREAD_MEMORY))
        cells = request.width + len(request.verbatim)
        row_memory = memory_to_parse(request, 0, rows=1)
        # Half of a chunk's share is for its text, and half for its rows.
        half_share = memory // (threads + 1) // 2
        chunk_bytes = max(1, min(_USUAL_CHUNK_BYTES, half_share // _MEMORY_PER_TEXT_BYTE))
        most_rows = max(1, min(half_share // row_memory, _MOST_CHUNK_CELLS // max(cells, 1)))
        chunks = read_chunks(self.span, self.form.syntax, most_record_bytes(limits.memory), chunk_bytes, most_rows)
        parser = self.form.parser(request)
        with contextlib.closing(chunks):
            checked = self.form.checked(chunks, request)
            for chunk in checked:
                if threads > 1 and chunk.size >= _LEAST_THREAD_BYTES:
                    ahead = itertools.chain(iter([chunk]), checked)
                    del chunk
                    yield from _parse_ahead(parser, ahead, threads, memory, row_memory)
                else:
                    yield parser.parse(chunk)


def memory_to_parse(request: Request, text_bytes: int, rows: int) -> int:
    row_memory = (request.width + len(request.verbatim)) * _MEMORY_PER_CELL + _MEMORY_PER_ROW
    return text_bytes * _MEMORY_PER_TEXT_BYTE + rows * (
        row_memory + (request.bad_rows != "error") * _MEMORY_PER_BAD_ROW
    )


def _parse_ahead(
    parser: Parser, chunks: Iterator[Chunk], threads: int, memory: int, row_memory: int
) -> Iterator[TextBatch]:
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
            parsing.append(
                (pool.submit(parser.parse, chunk), chunk.size * _MEMORY_PER_TEXT_BYTE + chunk.rows * row_memory)
            )
            while len(parsing) > threads or sum(size for _, size in parsing) > memory:
                yield parsing.popleft()[0].result()
        while parsing:
            yield parsing.popleft()[0].result()


@dataclasses.dataclass(frozen=True)
class TextPiece:
    part: TextPart
    rows: int | None
    size: int
    needs = None

    def parts(self, computed: Any) -> Generator[Part, None, None]:
        yield self.part
