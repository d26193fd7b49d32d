"""Turns whatever the user hands over into a `Source`."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

from oocgbm.errors import InputError
from oocgbm.params import Params
from oocgbm.readers.objects.batched import is_dask, is_lazy, open_batches
from oocgbm.readers.objects.tables import as_part, is_instance, split_batch
from oocgbm.readers.precedent import NO_PRECEDENT, Precedent
from oocgbm.readers.source import Part, Source, Spread, one_by_one
from oocgbm.readers.typed.field_columns import Opening
from oocgbm_storage.locations import Location
from oocgbm_storage.names import Names


def open_source(
    data: Any,
    params: Params,
    *,
    header: bool | None,
    precedent: Precedent = NO_PRECEDENT,
    spread: Spread = one_by_one,
    choose: Callable[[Sequence[Location]], Sequence[bool]] | None = None,
) -> Source:
    """Return a `Source` for `data`: paths, a table in memory, a lazy or dask table, or a function that makes batches.

    `header` says whether text files start with column names; None detects it. `precedent` describes the model or store
    that the data must match. `spread` is a parallel map, for steps that read whole files. `choose` is given all the
    files that the paths stand for, and says which of them to read.
    """
    opening = Opening.of(params, precedent.kept)
    paths = [data] if isinstance(data, str | os.PathLike) else data
    if isinstance(paths, list | tuple) and all(isinstance(path, str | os.PathLike) for path in paths):
        from oocgbm.readers.files import open_files
        from oocgbm.readers.joining import SHARED_PARAMETERS, join_tables, names_of

        params = precedent.with_missing_values(params)
        shared = Params.parse({name: params.settings[name] for name in SHARED_PARAMETERS if name in params.settings})
        tables = [open_source(path, shared, header=True) for path in params.join]
        joined = Names.join([names_of(table) for table in tables]) if tables else ()
        source = open_files(
            paths, params, opening, header=header, precedent=precedent, spread=spread, choose=choose, joined=joined
        )
        return join_tables(source, tables, params, precedent) if tables else source
    params.refuse(["join", "transposed"], "a table in memory")
    table, label, weight = split_batch(data, "the data")
    if is_dask(table):
        from oocgbm.readers.objects.dask_input import open_dask

        return open_dask(table, label, weight, opening)
    if is_lazy(table):
        return open_batches(lambda: [data], opening)
    if callable(data):
        return open_batches(data, opening)
    if isinstance(table, Iterator):
        raise InputError("an iterator can be read only once; pass a function that returns a fresh one")
    part = as_part(data, "the data", opening)

    def parts() -> Generator[Part, None, None]:
        # A zarr array is cut into the same parts as when it is opened by its path.
        for start, stop in itertools.pairwise(getattr(part.table, "cuts", (0, part.rows))):
            yield dataclasses.replace(part, start=int(start), stop=int(stop))

    def reopen(frame: Any) -> Source:
        return open_source((frame, label, weight), params, header=header, precedent=precedent)

    is_frame = is_instance(table, "pandas", "DataFrame")
    return Source(
        part.table.layout.schema,
        parts,
        rows=part.rows,
        held_bytes=getattr(part.table, "held_bytes", 0),
        is_sparse=part.table.sparse_fields is not None,
        may_change=False,
        frame=table if is_frame else None,
        reopen=reopen if is_frame else None,
    )
