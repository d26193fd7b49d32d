"""Turns whatever the user hands over into a `Source`."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

from oocgbm.errors import InputError
from oocgbm.ingest.source import Part, Source
from oocgbm.ingest.tables import TablePart


def open_source(data: Any, *, header: bool | None) -> Source:
    """`header` says whether text files start with column names; None detects it."""
    paths = [data] if isinstance(data, str | os.PathLike) else data
    if isinstance(paths, list | tuple) and all(isinstance(path, str | os.PathLike) for path in paths):
        from oocgbm.ingest.files import open_files

        return open_files(paths, header=header)
    if callable(data):
        return _open_batches(data)
    if isinstance(data, Iterator):
        raise InputError("an iterator can be read only once; pass a function that returns a fresh one")
    table = _as_part(data, "the data")

    def parts() -> Generator[Part, None, None]:
        yield table

    return Source(table.schema, parts, rows=table.rows, may_change=False)


def _as_part(batch: Any, origin: str) -> TablePart:
    if not (isinstance(batch, tuple) and batch and len(getattr(batch[0], "shape", ())) == 2):
        return TablePart(batch, origin)
    if len(batch) > 3:
        raise InputError(f"{origin} is a tuple of {len(batch)}; expected (X, y) or (X, y, weight)")
    return TablePart(batch[0], origin, *batch[1:])


def _open_batches(make_batches: Callable[[], Iterable[Any]]) -> Source:
    def read_batches() -> Iterator[TablePart]:
        batches = make_batches()
        if not isinstance(batches, Iterable):
            raise InputError(f"the batch function must return an iterator, not a {type(batches).__name__}")
        number = first_row = 0
        # Nothing here may hold a batch while the next is made (`enumerate` would): two may not fit the GPU.
        for batch in batches:
            part = _as_part(batch, f"batch {number}")
            del batch
            part.first_row = first_row
            yield part
            part.release()
            number, first_row = number + 1, first_row + part.rows

    # The first batch gives the columns. The first reading carries on from it, so that no batch is made for nothing.
    started = read_batches()
    first = next(started, None)
    if first is None:
        raise InputError("the batch function gave no batches")
    schema, unread = first.schema, [first]

    def parts() -> Generator[Part, None, None]:
        rest = started if unread else read_batches()
        if unread:
            yield unread.pop()
        for part in rest:
            part.order = schema.order_in(part.schema)
            yield part

    return Source(schema, parts)
