"""Reads consecutive small files as one batch, since every batch costs as much as parsing thousands of fields."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from oocgbm.errors import InputError
from oocgbm.readers.source import Batch, Part, ReadLimits, ReadRules
from oocgbm.readers.text.chunks import SMALL_CHUNK_BYTES, Chunk
from oocgbm.readers.text.delimited import Delimited
from oocgbm.readers.text.part import Request, TextPart, join_batches, memory_to_parse

MOST_SMALL_BYTES = SMALL_CHUNK_BYTES
_MOST_JOINED_BYTES = 1 << 20


@dataclasses.dataclass(frozen=True)
class SmallFiles(Part):
    """Small delimited files that are written alike, as one part. A batch's `path` is that of its first row."""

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
        """Yield files that fit the memory together, with their text. A file that must be read alone has no text."""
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
    """Parse the files as one batch, or return None if any row is bad or in doubt.

    Each file is then read alone, which gives that row its place and its own file's spelling.
    """
    form, byte_range = first.form, first.byte_range
    assert isinstance(form, Delimited)
    # With no rows of its own, the joined text proves no spelling.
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
