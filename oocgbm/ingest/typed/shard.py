"""A typed file as a shard of a table, and its pieces for other processes."""

import dataclasses
import itertools
import os
import threading
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from oocgbm.errors import InputError
from oocgbm.ingest.source import ColumnKind, Part, Piece, Schema, Spread, quote, reading_file
from oocgbm.ingest.typed.layout import Opening
from oocgbm.ingest.typed.part import Table, TypedPart

# A worker keeps the file that it opened last, so that its next piece does not parse the metadata again.
_KEPT_SECONDS = 20
# Parsing a byte of metadata takes as long as reading some dozens of bytes of data.
_PIECE_BYTES_PER_METADATA_BYTE = 16


class StoredTable(Table, Protocol):
    """It holds its metadata, and perhaps an open file, until it is dropped."""

    held_bytes: int  # memory that it needs, whatever the limits
    all_columns_bytes: int  # and beside that, to read more columns at a time than `most_columns`
    metadata_bytes: int
    cuts: np.ndarray  # the first row of each part, and the number of rows
    sizes: np.ndarray  # the bytes of each part


Opener = Callable[[Path, Opening], StoredTable]


class TypedShard:
    def __init__(self, path: Path, opener: Opener, opening: Opening, skips_bad_rows: bool) -> None:
        self.path, self._skips_bad_rows = path, skips_bad_rows
        self.order = np.zeros(0, np.int64)
        self.kinds: np.ndarray | None = None
        with reading_file(path):
            self._recipe = _Recipe(path, path.absolute(), _stamp(path), opener, opening)
        self._table: StoredTable | None = None
        self._describe()

    def spread_lists_found_since(self) -> None:
        """A shard without a list in a column learns the length from the shards after it."""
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
        self.schema: Schema | None = table.layout.schema if table.layout.schema.width else None
        self.rows: int = table.rows
        # Only text can be a bad field.
        self._may_drop_rows = self._skips_bad_rows and ColumnKind.TEXT in table.layout.schema.all_kinds()
        self.held_bytes = table.held_bytes + (table.all_columns_bytes if self._may_drop_rows else 0)
        self._cuts, self._sizes, self._metadata_bytes = table.cuts, table.sizes, table.metadata_bytes

    def parts(self) -> Iterator[Part]:
        return self._piece(0, len(self._sizes), self._order_if_other(), self._opened()).parts(None)

    def pieces(self, piece_bytes: int, spread: Spread) -> list[Piece]:
        piece_bytes = max(piece_bytes, _PIECE_BYTES_PER_METADATA_BYTE * self._metadata_bytes, 1)
        numbers = (self._sizes.cumsum() - self._sizes) // piece_bytes
        firsts = [*np.flatnonzero(np.diff(numbers, prepend=-1)).tolist(), len(numbers)]
        order = self._order_if_other()
        pieces = [self._piece(first, last, order, self._table) for first, last in itertools.pairwise(firsts)]
        return [piece for piece in pieces if piece.rows]

    def close(self) -> None:
        self._table = None

    def _opened(self) -> StoredTable:
        self._table = self._table or self._recipe.open()
        return self._table

    def _order_if_other(self) -> np.ndarray | None:
        return None if np.array_equal(self.order, np.arange(len(self.order))) else self.order

    def _piece(self, first: int, last: int, order: np.ndarray | None, table: StoredTable | None) -> "_Piece":
        cuts, size = self._cuts[first : last + 1].tolist(), int(self._sizes[first:last].sum())
        return _Piece(self._recipe, cuts, size, order, self.kinds, self._may_drop_rows, table)


@dataclasses.dataclass(frozen=True)
class _Recipe:
    path: Path
    absolute: Path  # a worker has its own current folder
    stamp: tuple[int, int]
    opener: Opener
    opening: Opening

    def open(self) -> StoredTable:
        path = self.path if self.path.absolute() == self.absolute else self.absolute
        with reading_file(path):
            return self.opener(path, self.opening)

    def check_unchanged(self) -> None:
        with reading_file(self.absolute):
            if _stamp(self.absolute) != self.stamp:
                raise InputError(f"{self.path} changed while it was being read; files must stay as they are")


@dataclasses.dataclass
class _Piece:
    recipe: _Recipe
    cuts: list[int]
    size: int
    order: np.ndarray | None
    kinds: np.ndarray | None
    may_drop_rows: bool
    table: StoredTable | None  # only in the process that opened it
    needs = None

    @property
    def rows(self) -> int:
        return self.cuts[-1] - self.cuts[0]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"table": None}

    def parts(self, computed: Any) -> Generator[Part, None, None]:
        self.recipe.check_unchanged()
        table = self.table or _last_opened.get(self.recipe)
        schema = table.layout.schema
        order = np.arange(schema.width) if self.order is None else self.order
        try:
            for start, stop in itertools.pairwise(self.cuts):
                if start < stop:
                    yield TypedPart(
                        table,
                        start,
                        stop,
                        order,
                        self.kinds,
                        schema.origin,
                        0,
                        self.may_drop_rows,
                        path=self.recipe.path,
                    )
        finally:
            if self.table is None:
                _last_opened.keep(self.recipe, table)


class _LastOpened:
    def __init__(self) -> None:
        self._kept: tuple[_Recipe, StoredTable] | None = None
        self._timer: threading.Timer | None = None
        self._lock = threading.Lock()

    def get(self, recipe: _Recipe) -> StoredTable:
        with self._lock:
            kept, self._kept = self._kept, None
        if kept is not None and kept[0] == recipe:
            return kept[1]
        del kept
        return recipe.open()

    def keep(self, recipe: _Recipe, table: StoredTable) -> None:
        with self._lock:
            if self._timer is not None:
                self._timer.cancel()
            self._kept, self._timer = (recipe, table), threading.Timer(_KEPT_SECONDS, setattr, (self, "_kept", None))
            self._timer.daemon = True
            self._timer.start()


_last_opened = _LastOpened()


def _stamp(path: Path) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns
