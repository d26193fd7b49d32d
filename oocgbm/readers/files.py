"""Joins files of any mix of formats into one table."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence

import numpy as np

from oocgbm.errors import InputError
from oocgbm.files.locations import locate
from oocgbm.params import Params
from oocgbm.readers.folders.partitions import key_kinds
from oocgbm.readers.folders.paths import find_files, find_side_files
from oocgbm.readers.formats import find_opener
from oocgbm.readers.precedent import Precedent
from oocgbm.readers.shard import ColumnMap, Shard
from oocgbm.readers.shard_kinds import merge_kinds
from oocgbm.readers.source import ColumnKind, Part, Piece, Schema, Source, Spread
from oocgbm.readers.text.limits import find_most_rows
from oocgbm.readers.text.shards import cut_text_shards, join_small_shards, open_text_shards
from oocgbm.readers.typed.field_columns import Opening
from oocgbm.readers.typed.shard import Opener, TypedShard
from oocgbm.runtime.user_text import quote
from oocgbm_storage.locations import Location


def open_files(
    patterns: Sequence[str | os.PathLike[str]],
    params: Params,
    opening: Opening,
    *,
    header: bool | None,
    precedent: Precedent,
    spread: Spread,
    choose: Callable[[Sequence[Location]], Sequence[bool]] | None = None,
) -> Source:
    """Open files as one source. The start of each is read now, so that a misfit is found before the long work."""
    paths, all_keys = zip(*find_files([locate(pattern, params) for pattern in patterns]), strict=True)
    kinds_of_keys = key_kinds(all_keys)
    if choose is not None:
        paths, all_keys = zip(*itertools.compress(zip(paths, all_keys, strict=True), choose(paths)), strict=True)
    openers = [find_opener(path) for path in paths]
    text_paths = [path for path, opener in zip(paths, openers, strict=True) if opener is None]
    text_shards = open_text_shards(text_paths, params, header, precedent, spread) if text_paths else []
    opened = _open_typed_shards(paths, openers, iter(text_shards), opening, params)
    shards = _map_columns(opened, all_keys, kinds_of_keys)
    if not shards:
        raise InputError(f"{paths[0]} is empty" if len(paths) == 1 else f"{paths[0]} and the other files are empty")
    schema, conflicts = merge_kinds(shards)
    for shard in shards:
        shard.columns = dataclasses.replace(shard.columns, kinds=schema.kinds)

    rows = [shard.rows for shard in shards if shard.rows is not None]
    sizes = [] if rows else [shard.path.stat().st_size for shard in shards]
    # Shards with side files are not joined, since each side file is checked against the rows of its own shard.
    joined = join_small_shards(shards, sizes) if len(sizes) > 1 and not find_side_files(paths) else shards

    def parts() -> Generator[Part, None, None]:
        for shard in joined:
            if isinstance(shard, Part):
                yield shard
                continue
            try:
                yield from map(shard.columns.map_part, shard.parts())
            finally:
                if len(paths) > 1:
                    shard.close()

    def pieces(piece_bytes: int, spread: Spread) -> list[Piece]:
        cut_text_shards(text_shards, piece_bytes, spread)
        return [shard.columns.map_piece(piece) for shard in shards for piece in shard.pieces(piece_bytes)]

    recorded = next((shard for shard in text_shards if shard.options), None)
    return Source(
        schema,
        parts,
        rows=sum(rows) if len(rows) == len(shards) else None,
        text_bytes=None if rows else sum(sizes),
        is_files=True,
        held_bytes=max(shard.held_bytes for shard in shards),
        pieces=pieces,
        paths=paths,
        notes=tuple(dict.fromkeys(note for shard in shards for note in shard.notes)),
        conflicts=conflicts,
        text_options={} if recorded is None else recorded.options,
        most_rows=find_most_rows(paths, schema, params, precedent) if len(text_paths) == len(paths) else None,
        lacks_thousands=recorded is not None and recorded.lacks_thousands,
    )


def _open_typed_shards(
    paths: Sequence[Location], openers: list[Opener | None], texts: Iterator[Shard], opening: Opening, params: Params
) -> list[Shard]:
    """Return a shard for every path. A path without an opener gets the next of the text shards."""
    shards: list[Shard] = []
    for path, opener in zip(paths, openers, strict=True):
        shard = next(texts) if opener is None else TypedShard(path, opener, opening, params.bad_rows == "skip")
        if len(paths) > 1:
            shard.close()
        _share_names(shard, shards)
        shards.append(shard)
    for typed in shards:
        if isinstance(typed, TypedShard):
            typed.expand_lists_found_later()
    return shards


def _share_names(shard: Shard, before: Sequence[Shard]) -> None:
    """Let a shard use the list of names of the shard before, so that thousands of wide shards keep only one."""
    if before and shard.schema and before[-1].schema and shard.schema.names == before[-1].schema.names:
        shard.schema = dataclasses.replace(shard.schema, names=before[-1].schema.names)


def _map_columns(
    opened: Sequence[Shard], all_keys: Sequence[Mapping[str, str | None]], kinds_of_keys: Mapping[str, ColumnKind]
) -> list[Shard]:
    """Add each file's keys to its schema, and map its columns to the first file's. Leave out the empty files."""
    shards: list[Shard] = []
    first: Schema | None = None
    for shard, keys in zip(opened, all_keys, strict=True):
        if (schema := shard.schema) is None:
            continue
        added = [(key, value) for key, value in keys.items() if schema.names and key not in schema.names]
        if keys:
            outcome = "are columns" if schema.names else "are left out, as the files have no column names"
            shard.notes.append(f"the folders' keys {', '.join(map(quote, keys))} {outcome}")
        if added and schema.names:
            kinds = np.array([*schema.all_kinds(), *(kinds_of_keys[key] for key, _ in added)], np.uint8)
            names = [*schema.names, *(key for key, _ in added)]
            schema = shard.schema = dataclasses.replace(schema, width=len(names), names=names).with_kinds(kinds)
            _share_names(shard, shards)
        first = first or schema
        order = first.order_in(schema)
        if shards and np.array_equal(order, shards[-1].columns.order):
            order = shards[-1].columns.order  # one array serves thousands of wide shards
        shard.columns = ColumnMap(str(shard.path), order, keys=added)
        shards.append(shard)
    return shards
