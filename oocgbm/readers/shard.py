"""One file of a table, and the map from its columns to the table's.

Every reader works by its own file's column numbers. `ColumnMap` alone deals with shards whose columns are in another
order, and with *keys*: the constant columns that folders named key=value add.
"""

import abc
import dataclasses
import functools
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa

from oocgbm.errors import InputError
from oocgbm.readers.source import Batch, Part, Piece, ReadLimits, ReadRules, Schema, TextInEmptyColumns
from oocgbm.readers.sparse_columns import SparseColumns
from oocgbm.readers.values.arrow_columns import as_names, as_numbers
from oocgbm.runtime.user_text import quote
from oocgbm_storage.locations import Location


@dataclasses.dataclass(frozen=True)
class ColumnMap:
    """Maps the table's column numbers to one shard's. Columns from folders named key=value come last in the shard."""

    origin: str  # names the shard in error messages
    order: np.ndarray  # for each of the table's columns, its number in the shard
    kinds: np.ndarray | None = None  # the `ColumnKind` of each of the table's columns
    keys: Sequence[tuple[str, str | None]] = ()  # the name and the value of each key

    @property
    def first_key(self) -> int:
        return len(self.order) - len(self.keys)

    @functools.cached_property
    def changes_nothing(self) -> bool:
        return not self.keys and bool((self.order[1:] > self.order[:-1]).all())

    def file_kinds(self) -> np.ndarray | None:
        """Return each column's table-wide `ColumnKind`, in this file's column order, or None if all are NUMBER."""
        if self.kinds is None or self.changes_nothing:
            return self.kinds
        return self.kinds[np.argsort(self.order)][: self.first_key]

    def map_part(self, part: Part) -> Part:
        """Wrap the file's `part` so that it is read by the table's column numbers, and has the key=value columns."""
        return part if self.changes_nothing else _MappedPart(part, self)

    def map_piece(self, piece: Piece) -> Piece:
        if self.changes_nothing:
            return piece
        return dataclasses.replace(piece, parts=functools.partial(self._map_parts, piece))

    def _map_parts(self, piece: Piece, computed: Any) -> Generator[Part, None, None]:
        with closing(piece.parts(computed)) as parts:
            yield from map(self.map_part, parts)

    def key_text(self, column: int, rows: int = 1) -> pa.Array:
        return pa.repeat(pa.scalar(self.keys[column - self.first_key][1], pa.large_string()), rows)

    def key_number(self, column: int) -> float:
        numbers, is_word = as_numbers(self.key_text(column))
        if is_word is not None and is_word[0]:
            key, value = self.keys[column - self.first_key]
            raise InputError(f"{self.origin}, column {quote(key)}: the folder's {quote(value or '')} is not a number")
        return numbers[0]


class Shard(abc.ABC):
    """One input file of any format. Its parts and pieces are read by the file's own column numbers.

    A format whose metadata has no row count subclasses this, as `text.shards.TextShard` does. Set `path`, `schema` and
    `notes`, leave `rows` None, and implement the three methods. `parts` yields a `Part` whose `batches` obeys the
    `ReadLimits` and `ReadRules`. `pieces` may give one `Piece` for the whole file, with `rows=None`. Create the shard
    in `files.open_files`, which otherwise reads any unknown format as CSV or LibSVM. A table of such shards counts
    as text, so the reader applies `params.missing_values` itself, and sets each batch's `text_bytes` and `path`.
    """

    path: Location
    schema: Schema | None = None  # None for a file with nothing in it
    rows: int | None = None  # None if only reading the file tells
    is_sparse: bool = False  # whether its batches can be `SparseRows`, if it is typed
    held_bytes: int = 0  # the memory that the file needs while it is open
    notes: list[str]  # what its reader decided, for `Source.notes`
    columns: ColumnMap  # set by `files.open_files`, before the file is read or cut

    @abc.abstractmethod
    def parts(self) -> Iterator[Part]: ...

    @abc.abstractmethod
    def pieces(self, piece_bytes: int) -> list[Piece]:
        """Cut the file, in order, into pieces of about `piece_bytes`."""

    @abc.abstractmethod
    def close(self) -> None:
        """Free the memory and handles of the open file. Reading the shard opens the file again."""


@dataclasses.dataclass(frozen=True)
class _MappedPart(Part):
    part: Part
    columns: ColumnMap

    @property
    def rows(self) -> int | None:
        return self.part.rows

    def most_columns(self, limits: ReadLimits) -> int | None:
        return self.part.most_columns(self._leaving_room(limits))

    def sparse_columns(self, columns: np.ndarray, limits: ReadLimits) -> Iterator[SparseColumns] | None:
        asked = self.columns.order[columns]
        return self.part.sparse_columns(asked, limits) if (asked < self.columns.first_key).all() else None

    def batches(self, columns: np.ndarray, limits: ReadLimits, rules: ReadRules) -> Iterator[Batch]:
        order, first_key, key_text = self.columns.order, self.columns.first_key, self.columns.key_text
        asked, verbatim = order[columns], order[list(rules.verbatim)].tolist()
        as_text = frozenset(order[list(rules.as_text)].tolist())
        in_file, in_folder = np.flatnonzero(asked < first_key), np.flatnonzero(asked >= first_key).tolist()
        file_rules = dataclasses.replace(
            rules,
            as_text=frozenset(column for column in as_text if column < first_key),
            may_be_text=frozenset(order[list(rules.may_be_text)].tolist()),
            expected={int(order[column]): kind for column, kind in rules.expected.items() if order[column] < first_key},
            verbatim=tuple(column for column in verbatim if column < first_key),
        )
        named = {index: as_names(key_text(asked[index])) for index in in_folder if asked[index] in as_text}
        constants = [named[at][0][0] if at in named else self.columns.key_number(asked[at]) for at in in_folder]
        try:
            for batch in self.part.batches(asked[in_file], self._leaving_room(limits), file_rules):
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
                    verbatim=[next(kept) if each < first_key else key_text(each, batch.rows) for each in verbatim],
                )
        except TextInEmptyColumns as found:
            raise TextInEmptyColumns(np.argsort(order)[found.args[0]].tolist()) from None

    def _leaving_room(self, limits: ReadLimits) -> ReadLimits:
        """Return `limits`, with less memory if there are key=value columns, since adding them copies each batch."""
        return dataclasses.replace(limits, memory=limits.memory * 2 // 3) if self.columns.keys else limits
