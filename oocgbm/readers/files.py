"""Joins files of any mix of formats into one table, with one order of columns and one `ColumnKind` for each column."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np

from oocgbm.errors import InputError
from oocgbm.files.locations import locate
from oocgbm.params import Params
from oocgbm.readers.annotations import AskedColumns
from oocgbm.readers.folders.paths import find_files, find_side_files, key_kinds
from oocgbm.readers.formats import SparseOpener, find_genotype_opener, find_opener
from oocgbm.readers.genotypes.plink_columns import is_raw
from oocgbm.readers.pieces import join_parts
from oocgbm.readers.precedent import NO_PRECEDENT, Precedent
from oocgbm.readers.shard import ColumnMap, Shard
from oocgbm.readers.source import LOOKING_LIMITS, Batch, ColumnKind, Part, Piece, ReadRules, Schema, Source, Spread
from oocgbm.readers.sparse_files.options import FileOptions
from oocgbm.readers.text.limits import find_most_rows
from oocgbm.readers.text.shards import cut_text_shards, join_small_shards, open_text_shards
from oocgbm.readers.typed.field_columns import Opening
from oocgbm.readers.typed.shard import Opener, TypedShard
from oocgbm.readers.values.strings import numbers_of
from oocgbm.runtime.resources import scratch_folder
from oocgbm.runtime.user_text import quote
from oocgbm_storage.locations import Location

# Binning stops at the first column whose kind differs between files, so examples for thousands would only delay it.
_MOST_CONFLICTS = 100
_KIND_WORDS = {
    ColumnKind.NUMBER: "the number",
    ColumnKind.BOOLEAN: "the boolean",
    ColumnKind.DATE: "the date",
    ColumnKind.TEXT: "the text",
}


def open_files(
    patterns: Sequence[str | os.PathLike[str]],
    params: Params,
    opening: Opening,
    *,
    header: bool | None,
    precedent: Precedent,
    spread: Spread,
    choose: Callable[[Sequence[Location]], Sequence[bool]] | None = None,
    joined: Sequence[str] = (),
) -> Source:
    """Open the files that `patterns` match as one `Source`, reading each one's start. `open_source` has the options.

    `joined` names the columns that `join` will add.
    """
    paths, all_keys = zip(*find_files([locate(pattern, params) for pattern in patterns]), strict=True)
    kinds_of_keys = key_kinds(all_keys)
    if choose is not None:
        paths, all_keys = zip(*itertools.compress(zip(paths, all_keys, strict=True), choose(paths)), strict=True)
    asked = functools.cache(functools.partial(AskedColumns.of, params, precedent, joined))
    if find_genotype_opener(paths[0]):
        params.refuse(["transposed"], "genotypes, whose format tells samples from variants")
        return _open_genotypes(paths, params, precedent, asked())
    found = [find_opener(path) for path in paths]
    has_sparse = any(isinstance(opener, SparseOpener) for opener in found)
    if has_sparse and len(paths) > 1:
        params.refuse(["transposed"], "several sparse files")
    options = FileOptions(asked(), scratch_folder(params), params.transposed, params.encoding) if has_sparse else None
    openers = [functools.partial(o.open, options=options) if isinstance(o, SparseOpener) else o for o in found]
    open_shards = functools.partial(_open_shards, paths, openers, all_keys, kinds_of_keys, params, opening, spread)
    if params.transposed and not has_sparse:
        from oocgbm.readers.by_feature.transposed import open_transposed

        return open_transposed(functools.partial(open_shards, NO_PRECEDENT), params, asked())
    source = open_shards(precedent, header)
    if not is_raw(source.schema):
        return source
    from oocgbm.readers.genotypes.text_exports import as_raw_cohort

    return as_raw_cohort(source, params, precedent)


def _open_shards(
    paths: Sequence[Location],
    openers: list[Opener | None],
    all_keys: Sequence[Mapping[str, str | None]],
    kinds_of_keys: Mapping[str, ColumnKind],
    params: Params,
    opening: Opening,
    spread: Spread,
    precedent: Precedent,
    header: bool | None,
) -> Source:
    """Return the table whose rows are those of all `paths`. A path whose opener is None is text."""
    text_paths = [path for path, opener in zip(paths, openers, strict=True) if opener is None]
    text_shards = open_text_shards(text_paths, params, header, precedent, spread) if text_paths else []
    opened = _open_typed_shards(paths, openers, iter(text_shards), opening, params)
    shards = _map_columns(opened, all_keys, kinds_of_keys)
    if not shards:
        raise InputError(f"{paths[0]} is empty" if len(paths) == 1 else f"{paths[0]} and the other files are empty")
    schema, conflicts = _merge_kinds(shards)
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
        lambda: join_parts(parts()),
        rows=sum(rows) if len(rows) == len(shards) else None,
        text_bytes=None if rows else sum(sizes),
        is_files=True,
        is_sparse=schema.starts_with_label or all(shard.is_sparse for shard in shards),
        held_bytes=max(shard.held_bytes for shard in shards),
        pieces=pieces,
        paths=tuple(paths),
        notes=tuple(dict.fromkeys(note for shard in shards for note in shard.notes)),
        conflicts=conflicts,
        text_options={} if recorded is None else recorded.options,
        most_rows=find_most_rows(paths, schema, params, precedent) if len(text_paths) == len(paths) else None,
        lacks_thousands=recorded is not None and recorded.lacks_thousands,
    )


def _open_genotypes(paths: Sequence[Location], params: Params, precedent: Precedent, asked: AskedColumns) -> Source:
    from oocgbm.readers.genotypes.cohort import open_cohort

    openers = []
    for path in paths:
        if (opener := find_genotype_opener(path)) is None:
            raise InputError(f"{path} is not a file of genotypes, as {paths[0]} is; add a table to them with join=")
        openers.append(opener)
    return open_cohort(paths, openers, params, precedent, asked)


def _open_typed_shards(
    paths: Sequence[Location], openers: list[Opener | None], texts: Iterator[Shard], opening: Opening, params: Params
) -> list[Shard]:
    """Return a shard for every path: a new `TypedShard` or, if the path's opener is None, the next of `texts`."""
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
    """Make `shard` share the column names of `before[-1]` if they are equal, so that wide shards keep one list."""
    if before and shard.schema and before[-1].schema and shard.schema.names == before[-1].schema.names:
        shard.schema = dataclasses.replace(shard.schema, names=before[-1].schema.names)


def _map_columns(
    opened: Sequence[Shard], all_keys: Sequence[Mapping[str, str | None]], kinds_of_keys: Mapping[str, ColumnKind]
) -> list[Shard]:
    """Return the shards that are not empty, each with a `ColumnMap` from the first shard's columns to its own.

    `all_keys` has each shard's folders named key=value. A shard with column names gains a column for each new key.
    """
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
        if shards and first.names is None and schema.names is None and first.width == schema.width:
            shard.columns = dataclasses.replace(shards[-1].columns, origin=str(shard.path))
            shards.append(shard)
            continue
        order = first.order_in(schema)
        if shards and np.array_equal(order, shards[-1].columns.order):
            order = shards[-1].columns.order  # one array serves thousands of wide shards
        shard.columns = ColumnMap(str(shard.path), order, keys=added)
        shards.append(shard)
    return shards


class _Example(NamedTuple):
    place: str
    text: str


def _merge_kinds(shards: Sequence[Shard]) -> tuple[Schema, dict[int, str]]:
    """Return the schema with one kind per column for all shards, and a message for each column whose kinds clash."""
    schema = shards[0].schema
    assert schema is not None
    found = np.zeros(schema.width, np.uint8)  # a bit for each kind
    for shard in shards:
        if shard.rows != 0:
            found |= 1 << (0 if shard.schema and shard.schema.kinds is None else _kinds_in(shard))
    if not found.any():
        return schema, {}
    kinds = np.empty(schema.width, np.uint8)
    conflicts: dict[int, str] = {}
    for bits in np.unique(found).tolist():
        candidates = {kind for kind in ColumnKind if bits >> kind & 1}
        kinds[found == bits] = _widest(candidates)
        if ColumnKind.UNREADABLE in candidates or _agree(candidates):
            continue
        # A shard's type says nothing if the column is empty there, so the values decide.
        for column in np.flatnonzero(found == bits).tolist():
            if len(conflicts) >= _MOST_CONFLICTS:
                kinds[column] = ColumnKind.TEXT
                conflicts[column] = f"{schema.describe(column)} has different types in different files"
                continue
            examples = _find_examples(shards, column)
            kinds[column] = _widest(set(examples))
            if not _agree(set(examples)):
                kinds[column] = ColumnKind.TEXT
                (first, one), (last, other) = min(examples.items()), max(examples.items())
                conflicts[column] = (
                    f"{other.place}, {schema.describe(column)}: {_KIND_WORDS[last]} {quote(other.text)} "
                    f"does not go with {_KIND_WORDS[first]} {quote(one.text)} in {one.place}"
                )
    return schema.with_kinds(kinds), conflicts


def _kinds_in(shard: Shard) -> np.ndarray:
    assert shard.schema is not None
    return shard.schema.all_kinds()[shard.columns.order]


def _agree(kinds: set[ColumnKind]) -> bool:
    kinds = kinds - {ColumnKind.EMPTY}
    return len(kinds) < 2 or kinds == {ColumnKind.NUMBER, ColumnKind.BOOLEAN}


def _widest(kinds: set[ColumnKind]) -> ColumnKind:
    order = (ColumnKind.UNREADABLE, ColumnKind.TEXT, ColumnKind.DATE, ColumnKind.NUMBER, ColumnKind.BOOLEAN)
    return next((kind for kind in order if kind in kinds), ColumnKind.EMPTY)


def _find_examples(shards: Sequence[Shard], column: int) -> dict[ColumnKind, _Example]:
    """Return an example value for each kind that `column` has in the shards. Text like "12" is only a last resort."""
    examples: dict[ColumnKind, _Example] = {}
    spelled_number = None
    for shard in shards:
        kind = ColumnKind(_kinds_in(shard)[column])
        if kind == ColumnKind.EMPTY or kind in examples:
            continue
        with closing(_batches_of(shard, column)) as batches:
            for batch in batches:
                codes, names = batch.values[:, batch.positions[0]], batch.dictionaries[0]
                rows = np.flatnonzero(~np.isnan(codes))
                if len(rows):
                    is_word = numbers_of(names)[1][codes[rows].astype(np.int64)]
                    row = int(rows[is_word.argmax() if kind == ColumnKind.TEXT else 0])
                    example = _Example(batch.place(row), names[int(codes[row])].as_py())
                    if kind == ColumnKind.TEXT and not is_word.any():
                        spelled_number = example
                    else:
                        examples[kind] = example
                    break
    return {ColumnKind.TEXT: spelled_number} if spelled_number and not examples else examples


def _batches_of(shard: Shard, column: int) -> Generator[Batch, None, None]:
    rules = ReadRules(as_text=frozenset([column]), bad_rows="skip")
    try:
        for part in map(shard.columns.map_part, shard.parts()):
            yield from (batch for batch in part.batches(np.array([column]), LOOKING_LIMITS, rules) if batch.rows)
    finally:
        shard.close()
