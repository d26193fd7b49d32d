"""Turns whatever the user hands over into a `Source`."""

import os
from collections.abc import Generator, Iterator
from typing import Any

from oocgbm.errors import InputError
from oocgbm.ingest.batches import open_batches
from oocgbm.ingest.source import Part, Source, Spread, one_by_one
from oocgbm.ingest.tables import as_part
from oocgbm.ingest.typed.layout import Opening
from oocgbm.params import Params


def open_source(
    data: Any, params: Params, *, header: bool | None, features: int | None = None, spread: Spread = one_by_one
) -> Source:
    """`header` says whether text files start with column names; None detects it.

    `features` is the count of the model or the reference, if there is one. It is the width of a LibSVM file.
    """
    paths = [data] if isinstance(data, str | os.PathLike) else data
    if isinstance(paths, list | tuple) and all(isinstance(path, str | os.PathLike) for path in paths):
        from oocgbm.ingest.files import open_files

        return open_files(paths, params, header=header, features=features, spread=spread)
    opening = Opening.of(params)
    if callable(data):
        return open_batches(data, opening)
    if isinstance(data, Iterator):
        raise InputError("an iterator can be read only once; pass a function that returns a fresh one")
    part = as_part(data, "the data", opening)

    def parts() -> Generator[Part, None, None]:
        yield part

    return Source(part.table.layout.schema, parts, rows=part.rows, may_change=False)
