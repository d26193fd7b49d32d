"""Hive's partitioned folders: `year=2020/part-0.parquet` has a column `year`, whatever the format of the file."""

import dataclasses
import re
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from oocgbm.errors import InputError
from oocgbm.files.shard_names import is_partition
from oocgbm.readers.source import (
    AS_NUMBERS,
    Batch,
    ColumnKind,
    Part,
    Piece,
    ReadLimits,
    ReadRules,
    Shard,
    Spread,
    TextInEmptyColumns,
)
from oocgbm.readers.values.arrow_columns import as_names
from oocgbm.readers.values.strings import numbers_of
from oocgbm.runtime.user_text import quote
from oocgbm_storage.locations import Location

_MISSING_VALUE = "__HIVE_DEFAULT_PARTITION__"
_DATE = re.compile(r"\d{4}-\d\d-\d\d")


def keys_of(folders: Sequence[str]) -> dict[str, str | None]:
    """Return the key and value of each folder that is named key=value. A missing value is None."""
    pairs = (name.split("=", 1) for name in folders if is_partition(name))
    return {unquote(key): None if value == _MISSING_VALUE else unquote(value) for key, value in pairs}


def key_kinds(all_keys: Sequence[Mapping[str, str | None]]) -> dict[str, ColumnKind]:
    """Return the `ColumnKind` of each key, judged by its values in all the table's folders."""
    kinds = {}
    for key in dict.fromkeys(key for keys in all_keys for key in keys):
        texts = list({keys.get(key) or "" for keys in all_keys})
        numbers, is_word = numbers_of(pa.array(texts, pa.large_string()))
        present = [text.strip().lower() for text, number in zip(texts, numbers, strict=True) if not np.isnan(number)]
        if is_word.any() or not present:
            kinds[key] = ColumnKind.TEXT if is_word.any() else ColumnKind.EMPTY
        elif set(present) <= {"true", "false"}:
            kinds[key] = ColumnKind.BOOLEAN
        else:
            kinds[key] = ColumnKind.DATE if all(map(_DATE.match, present)) else ColumnKind.NUMBER
    return kinds


class KeyedShard(Shard):
    """A shard that has the keys of its folders as its last columns, after those of the file that it wraps."""

    def __init__(self, shard: Shard, keys: Mapping[str, str | None], kinds: Mapping[str, ColumnKind]) -> None:
        assert shard.schema is not None
        assert shard.schema.names is not None
        self._shard, self._width = shard, shard.schema.width
        self._keys = {key: value for key, value in keys.items() if key not in shard.schema.names}
        self.path, self.rows, self.held_bytes, self.notes = shard.path, shard.rows, shard.held_bytes, shard.notes
        all_kinds = np.array([*shard.schema.all_kinds(), *(kinds[key] for key in self._keys)], np.uint8)
        names = [*shard.schema.names, *self._keys]
        widened = dataclasses.replace(shard.schema, width=len(names), names=names)
        self.schema = widened.with_kinds(all_kinds)

    def parts(self) -> Iterator[Part]:
        keys = self._prepared()
        return (_KeyedPart(part, keys) for part in self._shard.parts())

    def pieces(self, piece_bytes: int, spread: Spread) -> list[Piece]:
        keys = self._prepared()
        return [_KeyedPiece(piece, keys) for piece in self._shard.pieces(piece_bytes, spread)]

    def close(self) -> None:
        self._shard.close()

    def _prepared(self) -> "_Keys":
        """Set the wrapped shard to be read by its own column numbers, and return the keys to add to it."""
        self._shard.order = np.arange(self._width)
        self._shard.kinds = None if self.kinds is None else self.kinds[np.argsort(self.order)][: self._width]
        return _Keys(self.path, list(self._keys.items()), self.order, self._width)


@dataclasses.dataclass(frozen=True)
class _Keys:
    """The keys and values of one file's folders."""

    path: Location
    items: list[tuple[str, str | None]]
    order: np.ndarray  # as in `Shard`
    first: int  # the first key's place among the shard's columns

    def text(self, column: int, rows: int = 1) -> pa.Array:
        return pa.repeat(pa.scalar(self.items[column - self.first][1], pa.large_string()), rows)

    def number(self, column: int) -> float:
        numbers, is_word = numbers_of(self.text(column).fill_null(""))
        if is_word[0]:
            key, value = self.items[column - self.first]
            raise InputError(f"{self.path}, column {quote(key)}: the folder's {quote(value or '')} is not a number")
        return numbers[0]


@dataclasses.dataclass(frozen=True)
class _KeyedPart:
    part: Part
    keys: _Keys

    @property
    def rows(self) -> int | None:
        return self.part.rows

    def most_columns(self, limits: ReadLimits) -> int | None:
        return self.part.most_columns(_leaving_room(limits))

    def batches(self, columns: np.ndarray, limits: ReadLimits, rules: ReadRules = AS_NUMBERS) -> Iterator[Batch]:
        order, first = self.keys.order, self.keys.first
        asked, verbatim = order[columns], order[list(rules.verbatim)].tolist()
        as_text = frozenset(order[list(rules.as_text)].tolist())
        in_file, in_folder = np.flatnonzero(asked < first), np.flatnonzero(asked >= first).tolist()
        inner_rules = dataclasses.replace(
            rules,
            as_text=frozenset(column for column in as_text if column < first),
            may_be_text=frozenset(order[list(rules.may_be_text)].tolist()),
            expected={int(order[column]): kind for column, kind in rules.expected.items() if order[column] < first},
            verbatim=tuple(column for column in verbatim if column < first),
        )
        named = {index: as_names(self.keys.text(asked[index])) for index in in_folder if asked[index] in as_text}
        constants = [named[index][0][0] if index in named else self.keys.number(asked[index]) for index in in_folder]
        try:
            for batch in self.part.batches(asked[in_file], _leaving_room(limits), inner_rules):
                values, positions = batch.values, batch.positions
                if in_folder:
                    values, positions = np.empty((batch.rows, len(asked)), order="F"), np.arange(len(asked))
                    values[:, in_file], values[:, in_folder] = batch.values[:, batch.positions], constants
                dictionaries = {int(in_file[index]): names for index, names in batch.dictionaries.items()}
                kept = iter(batch.verbatim)
                yield dataclasses.replace(
                    batch,
                    values=values,
                    positions=positions,
                    dictionaries=dictionaries | {index: names for index, (_, names) in named.items()},
                    verbatim=[next(kept) if each < first else self.keys.text(each, batch.rows) for each in verbatim],
                )
        except TextInEmptyColumns as found:
            raise TextInEmptyColumns(np.argsort(order)[found.args[0]].tolist()) from None


@dataclasses.dataclass(frozen=True)
class _KeyedPiece:
    piece: Piece
    keys: _Keys
    needs = None

    @property
    def rows(self) -> int | None:
        return self.piece.rows

    @property
    def size(self) -> int:
        return self.piece.size

    def parts(self, computed: Any) -> Generator[Part, None, None]:
        with closing(self.piece.parts(computed)) as parts:
            yield from (_KeyedPart(part, self.keys) for part in parts)


def _leaving_room(limits: ReadLimits) -> ReadLimits:
    """Return limits that leave room for a copy of each batch with the keys added."""
    return dataclasses.replace(limits, memory=limits.memory * 2 // 3)
