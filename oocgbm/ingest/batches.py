"""A function that gives the table in batches, as a source."""

from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

from oocgbm.errors import InputError
from oocgbm.ingest.source import Part, Source
from oocgbm.ingest.tables import as_part
from oocgbm.ingest.typed.layout import Opening
from oocgbm.ingest.typed.part import TypedPart


def open_batches(make_batches: Callable[[], Iterable[Any]], opening: Opening) -> Source:
    def read_batches() -> Iterator[TypedPart]:
        batches = make_batches()
        if not isinstance(batches, Iterable):
            raise InputError(f"the batch function must return an iterator, not a {type(batches).__name__}")
        number = first_row = 0
        # Nothing here may hold a batch while the next is made (`enumerate` would): two may not fit the GPU.
        for batch in batches:
            part = as_part(batch, f"batch {number}", opening)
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
    schema, unread = first.table.layout.schema, [first]

    def parts() -> Generator[Part, None, None]:
        rest = started if unread else read_batches()
        if unread:
            yield unread.pop()
        for part in rest:
            part.order, part.kinds = schema.order_in(part.table.layout.schema), schema.kinds
            yield part

    return Source(schema, parts)
