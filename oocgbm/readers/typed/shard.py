"""A typed file as a shard of a table, and the pieces in which other processes read it."""

import contextlib
import dataclasses
import itertools
import threading
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np

from oocgbm.errors import InputError
from oocgbm.readers.shard import Shard
from oocgbm.readers.source import ColumnKind, Part, Piece, reading_file
from oocgbm.readers.typed.field_columns import Opening
from oocgbm.readers.typed.part import TypedPart
from oocgbm.readers.typed.table import StoredTable
from oocgbm.runtime.user_text import quote
from oocgbm_storage.locations import Location, current_stamp

_LEAST_KEPT_METADATA_BYTES = 100_000
_KEPT_SECONDS = 20
# Parsing a byte of metadata takes as long as reading some dozens of bytes of data.
_PIECE_BYTES_PER_METADATA_BYTE = 16


Opener = Callable[[Location, Opening], StoredTable]


class TypedShard(Shard):
    """A file that a `StoredTable` reads. Once closed, it keeps only its schema and the rows where its parts start."""

    def __init__(self, path: Location, opener: Opener, opening: Opening, skips_bad_rows: bool) -> None:
        self.path, self._skips_bad_rows = path, skips_bad_rows
        with reading_file(path):
            self._recipe = _Recipe(path, path.absolute(), current_stamp(path), opener, opening)
        self._table: StoredTable | None = None
        self._describe()

    def expand_lists_found_later(self) -> None:
        """Read the schema again if a list column is empty in this file, and a later shard has shown its length."""
        if self.schema and self.schema.names and self.schema.kinds is not None:
            lengths = self._recipe.opening.list_lengths
            empty = np.flatnonzero(self.schema.kinds == ColumnKind.EMPTY).tolist()
            if any(lengths.get(self.schema.names[column]) for column in empty):
                self.close()
                self._describe()
                self.close()

    def _describe(self) -> None:
        table = self._opened()
        self.notes = [
            f"the lists of {quote(name)} are {length:,} columns" for name, length in table.layout.lengths.values()
        ]
        self.schema = table.layout.schema if table.layout.schema.width else None
        self.rows, self.is_sparse = table.rows, table.sparse_fields is not None
        # Only a text column can have a field that fails to parse.
        self._may_drop_rows = self._skips_bad_rows and ColumnKind.TEXT in table.layout.schema.all_kinds()
        self.held_bytes = table.held_bytes + (table.all_columns_bytes if self._may_drop_rows else 0)
        self._cuts, self._sizes, self._metadata_bytes = table.cuts, table.sizes, table.metadata_bytes

    def parts(self) -> Iterator[Part]:
        return self._run(0, len(self._sizes), self.columns.file_kinds()).parts_of(self._opened())

    def pieces(self, piece_bytes: int) -> list[Piece]:
        piece_bytes = max(piece_bytes, _PIECE_BYTES_PER_METADATA_BYTE * self._metadata_bytes, 1)
        numbers = (self._sizes.cumsum() - self._sizes) // piece_bytes
        firsts = [*np.flatnonzero(np.diff(numbers, prepend=-1)).tolist(), len(numbers)]
        kinds, pieces = self.columns.file_kinds(), []
        for first, last in itertools.pairwise(firsts):
            if rows := int(self._cuts[last] - self._cuts[first]):
                pieces.append(Piece(self._run(first, last, kinds).parts, rows, int(self._sizes[first:last].sum())))
        if self._table is not None:
            _idle.put(self._recipe, self._table)
            self.close()
        weakref.finalize(self, _idle.clear)
        return pieces

    def close(self) -> None:
        self._table = None

    def _opened(self) -> StoredTable:
        self._table = self._table or self._recipe.open()
        return self._table

    def _run(self, first: int, last: int, kinds: np.ndarray | None) -> "_PartRun":
        return _PartRun(self._recipe, self._cuts[first : last + 1].tolist(), kinds, self._may_drop_rows)


@dataclasses.dataclass(frozen=True)
class _Recipe:
    """What any process needs to open a file again, and to notice that it has changed."""

    path: Location
    absolute: Location  # a worker has its own current folder
    stamp: tuple[int, Any]
    opener: Opener
    opening: Opening

    def open(self) -> StoredTable:
        path = self.path if self.path.absolute() == self.absolute else self.absolute
        with reading_file(path):
            return self.opener(path, self.opening)

    def check_unchanged(self) -> None:
        with reading_file(self.absolute):
            if current_stamp(self.absolute) != self.stamp:
                raise InputError(f"{self.path} changed while it was being read; files must stay as they are")


@dataclasses.dataclass(frozen=True)
class _PartRun:
    """Consecutive parts of a typed file, in a form that pickles, so that any process can read them as one piece."""

    recipe: _Recipe
    cuts: list[int]
    kinds: np.ndarray | None
    may_drop_rows: bool

    def parts(self, computed: Any) -> Generator[Part, None, None]:
        table = _idle.take(self.recipe)
        try:
            yield from self.parts_of(table)
        finally:
            _idle.put(self.recipe, table)

    def parts_of(self, table: StoredTable) -> Iterator[Part]:
        self.recipe.check_unchanged()
        origin, path = table.layout.schema.origin, self.recipe.path
        for start, stop in itertools.pairwise(self.cuts):
            if start < stop:
                yield TypedPart(table, start, stop, self.kinds, origin, 0, self.may_drop_rows, path=path)


class _IdleTables:
    """Keeps the last file open between pieces, if its metadata is slow to parse. Each open copy serves one thread."""

    def __init__(self) -> None:
        self._tables: list[tuple[_Recipe, StoredTable]] = []
        self._timer: threading.Timer | None = None
        self._lock = threading.RLock()  # the garbage collector may call `clear` at any moment

    def take(self, recipe: _Recipe) -> StoredTable:
        with self._lock:
            self._tables = [each for each in self._tables if each[0] == recipe]
            with contextlib.suppress(IndexError):
                return self._tables.pop()[1]
        return recipe.open()

    def put(self, recipe: _Recipe, table: StoredTable) -> None:
        if table.metadata_bytes < _LEAST_KEPT_METADATA_BYTES:
            return
        with self._lock:
            self._tables.append((recipe, table))
            # A worker is not told when the work is over, so a timer closes the file.
            if self._timer is not None:
                self._timer.cancel()
            self._timer = threading.Timer(_KEPT_SECONDS, self.clear)
            self._timer.daemon = True
            self._timer.start()

    def clear(self) -> None:
        with self._lock:
            self._tables = []


_idle = _IdleTables()
