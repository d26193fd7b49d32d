"""Settles on one kind for each column of a table whose shards give it different types."""

from collections.abc import Generator, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np

from oocgbm.readers.shard import Shard
from oocgbm.readers.source import LOOKING_LIMITS, Batch, ColumnKind, ReadRules, Schema
from oocgbm.readers.values.strings import numbers_of
from oocgbm.runtime.user_text import quote

# Binning stops at the first conflict, so finding the places of thousands would only delay the error.
_MOST_CONFLICTS = 100
_KIND_WORDS = {
    ColumnKind.NUMBER: "the number",
    ColumnKind.BOOLEAN: "the boolean",
    ColumnKind.DATE: "the date",
    ColumnKind.TEXT: "the text",
}


class _Example(NamedTuple):
    place: str
    text: str


def merge_kinds(shards: Sequence[Shard]) -> tuple[Schema, dict[int, str]]:
    """Return the schema with the whole table's kinds, and `Source.conflicts`. The shards' order does not matter."""
    schema = shards[0].schema
    assert schema is not None
    found = np.zeros(schema.width, np.uint8)  # a bit for each kind
    for shard in shards:
        if shard.rows != 0:
            found |= 1 << _kinds_in(shard)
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
    """Find a value of each kind that the column has. Text that only spells numbers or dates is no kind of its own."""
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
