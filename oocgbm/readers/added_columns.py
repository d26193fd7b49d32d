"""Adds the columns of a second table on the right of a source: a cohort's samples, or a table of `join`.

The columns that are asked of the second table are held in memory, and the source streams past them.
"""

import dataclasses
import functools
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oocgbm.readers.source import Batch, Part, Piece, ReadLimits, ReadRules, Schema, Source, Spread, TextInEmptyColumns
from oocgbm.readers.sparse_columns import SparseColumns
from oocgbm.readers.sparse_rows import SparseRows
from oocgbm.readers.values.arrow_columns import as_one_array
from oocgbm_storage.names import ABSENT, Names

# A column may be held both as numbers and as text.
HELD_BYTES_PER_CELL = 16
# Binning asks for the row columns and for the features apart, in each of its passes.
_HELD_REQUESTS = 2


class _Held(NamedTuple):
    """All the rows of some columns, in the forms of a `Batch`. The last row of `values` is missing throughout."""

    values: np.ndarray
    dictionaries: dict[int, pa.Array]
    verbatim: list[pa.Array]


@dataclasses.dataclass(eq=False)
class AddedTable:
    """A table whose `columns` are added to a source. It can be pickled, and shared by threads.

    With `ids`, a row of the source gets the row whose id is in its column `key`. Otherwise the rows are in one order.
    """

    pieces: Sequence[Piece]
    columns: np.ndarray
    ids: Names | None = None
    key: int = 0
    _held: dict[str, _Held] = dataclasses.field(default_factory=dict, init=False)
    _lock: threading.Lock = dataclasses.field(default_factory=threading.Lock, init=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return AddedTable, (self.pieces, self.columns, self.ids, self.key)

    def held(self, columns: np.ndarray, limits: ReadLimits, rules: ReadRules) -> _Held:
        """Return the table's own `columns`, which are read on the first call."""
        request = repr((columns.tolist(), rules))
        with self._lock:
            if request not in self._held:
                for oldest in list(self._held)[: 1 - _HELD_REQUESTS]:
                    del self._held[oldest]
                self._held[request] = _gathered(self._batches(columns, limits, rules), len(columns))
            return self._held[request]

    def _batches(self, columns: np.ndarray, limits: ReadLimits, rules: ReadRules) -> Iterator[Batch]:
        for piece in self.pieces:
            with closing(piece.parts(None)) as parts:
                for part in parts:
                    yield from part.batches(columns, limits, rules)


def _gathered(batches: Iterator[Batch], width: int) -> _Held:
    matrices, unconverted = [], []
    names: dict[int, list[pa.Array]] = {}
    for batch in batches:
        matrices.append(values := batch.values[:, batch.positions].astype(np.float64))
        unconverted.append([as_one_array(column) for column in batch.verbatim])
        for index, dictionary in batch.dictionaries.items():
            values[:, index] += sum(map(len, names.setdefault(index, [])))
            names[index].append(dictionary.cast(pa.large_string()))
    values, dictionaries = np.concatenate([*matrices, np.full((1, width), np.nan)]), {}
    for index, some in names.items():
        encoded, is_given = pa.concat_arrays(some).dictionary_encode(), ~np.isnan(values[:, index])
        values[is_given, index] = np.asarray(encoded.indices)[values[is_given, index].astype(np.int64)]
        dictionaries[index] = encoded.dictionary
    return _Held(values, dictionaries, [_concatenated(chunks) for chunks in zip(*unconverted, strict=True)])


def _concatenated(chunks: Sequence[pa.Array]) -> pa.Array:
    """Return the `chunks` of a column as one array that has a `take`. Shards that differ in type give text."""
    if len({chunk.type for chunk in chunks}) > 1 or chunks[0].type == pa.string_view():
        chunks = [chunk.cast(pa.large_string()) for chunk in chunks]
    return pa.concat_arrays(chunks)


def id_texts(ids: pa.Array) -> list[str]:
    """Return ids of any type as text, in which the number 12 equals the text 12. A missing id is empty."""
    ids = as_one_array(ids)
    texts = ids.cast(pa.large_string())
    if ids.type == pa.float64():
        # Arrow writes a float of over ten digits with an exponent.
        whole = ids.cast(pa.int64(), safe=False)
        texts = pc.if_else(pc.equal(whole.cast(ids.type, safe=False), ids), whole.cast(texts.type), texts)
    return pc.utf8_trim_whitespace(texts).fill_null("").to_pylist()


def with_columns(source: Source, table: AddedTable, added: Schema) -> Source:
    """Return `source` with the columns of `table` on its right. `added` describes all the columns that `table` has."""
    schema, cut = source.schema, source.pieces
    assert schema.names is not None
    assert added.names is not None
    names = Names.join([schema.names, Names.of(added.names).take(table.columns)])
    kinds = np.concatenate([schema.all_kinds(), added.all_kinds()[table.columns]])
    widen = functools.partial(_wider_parts, schema.width, table)

    def pieces(piece_bytes: int, spread: Spread) -> list[Piece]:
        assert cut is not None
        return [dataclasses.replace(p, parts=functools.partial(widen, p.parts)) for p in cut(piece_bytes, spread)]

    return dataclasses.replace(
        source,
        schema=dataclasses.replace(schema, width=len(names), names=names).with_kinds(kinds),
        parts=functools.partial(widen, source.parts),
        pieces=None if cut is None else pieces,
    )


def _wider_parts(
    width: int, table: AddedTable, parts: Callable[..., Generator[Part, None, None]], *arguments: Any
) -> Generator[Part, None, None]:
    with closing(parts(*arguments)) as narrow:
        for part in narrow:
            yield _WiderPart(part, width, table)


@dataclasses.dataclass(frozen=True)
class _WiderPart(Part):
    """A `part` of `width` columns, followed by those of `table`. Without ids, the part must have all the rows."""

    part: Part
    width: int
    table: AddedTable

    @property
    def rows(self) -> int | None:
        return self.part.rows

    def most_columns(self, limits: ReadLimits) -> int | None:
        return self.part.most_columns(_leaving_room(limits))

    def best_columns(self, limits: ReadLimits) -> int | None:
        return self.part.best_columns(_leaving_room(limits))

    def sparse_columns(self, columns: np.ndarray, limits: ReadLimits) -> Iterator[SparseColumns] | None:
        return self.part.sparse_columns(columns, limits) if (columns < self.width).all() else None

    def batches(self, columns: np.ndarray, limits: ReadLimits, rules: ReadRules) -> Iterator[Batch]:
        columns, table = np.asarray(columns, np.int64), self.table
        is_own = columns < self.width
        own_rules = _rules_for(rules, lambda column: column if column < self.width else None)
        if is_own.all() and own_rules.verbatim == rules.verbatim:
            yield from self.part.batches(columns, limits, own_rules)
            return
        held = self._held(columns[~is_own], _leaving_room(limits), rules)
        key = () if table.ids is None else (table.key,)
        own_rules = dataclasses.replace(
            own_rules, verbatim=own_rules.verbatim + key, allows_packed=False, will_be_copied=True
        )
        first, places = 0, _Places.of(is_own)
        for batch in self.part.batches(columns[is_own], _leaving_room(limits), own_rules):
            if table.ids is None:
                rows, first = np.arange(first, first + batch.rows), first + batch.rows
            else:
                rows = table.ids.find(id_texts(batch.verbatim[-1])) if batch.rows else np.empty(0, np.int64)
            own = iter(batch.verbatim)
            added = (column.take(pa.array(rows, mask=rows == ABSENT)) for column in held.verbatim)
            verbatim = [next(own if column < self.width else added) for column in rules.verbatim if batch.rows]
            yield dataclasses.replace(places.joined(batch, held, rows), verbatim=verbatim)

    def _held(self, columns: np.ndarray, limits: ReadLimits, rules: ReadRules) -> _Held:
        numbers = self.table.columns
        rules = _rules_for(rules, lambda column: int(numbers[column - self.width]) if column >= self.width else None)
        # A row that is left out would only turn into a row of missing values.
        bad_rows = "error" if rules.bad_rows == "error" else "missing"
        rules = dataclasses.replace(rules, bad_rows=bad_rows, is_a_look=False, allows_sparse=False, allows_packed=False)
        try:
            return self.table.held(numbers[columns - self.width], limits, rules)
        except TextInEmptyColumns as found:
            raise TextInEmptyColumns((self.width + numbers.searchsorted(found.args[0])).tolist()) from None


class _Places(NamedTuple):
    """Where the source's own columns and the added ones stand among those that were asked for."""

    own: np.ndarray
    added: np.ndarray

    @classmethod
    def of(cls, is_own: np.ndarray) -> Self:
        return cls(np.flatnonzero(is_own), np.flatnonzero(~is_own))

    def joined(self, batch: Batch, held: _Held, rows: np.ndarray) -> Batch:
        """Return `batch` with these `rows` of the `held` columns beside it. ABSENT gives missing values."""
        values, added = batch.values, held.values[rows]
        positions = np.empty(len(self.own) + len(self.added), np.int64)
        positions[self.own], positions[self.added] = batch.positions, values.shape[1] + np.arange(len(self.added))
        if isinstance(values, SparseRows):
            values = values.beside(added)
        elif len(self.added):
            values = np.concatenate([values, added], axis=1)
        dictionaries = {int(self.own[index]): names for index, names in batch.dictionaries.items()}
        dictionaries |= {int(self.added[index]): names for index, names in held.dictionaries.items()}
        return dataclasses.replace(batch, values=values, positions=positions, dictionaries=dictionaries)


def _rules_for(rules: ReadRules, number: Callable[[int], int | None]) -> ReadRules:
    """Return `rules` for one of the two tables. `number` gives a column's number in that table, or else None."""

    def numbers(columns: Any) -> list[int]:
        return [found for found in map(number, columns) if found is not None]

    return dataclasses.replace(
        rules,
        as_text=frozenset(numbers(rules.as_text)),
        verbatim=tuple(numbers(rules.verbatim)),
        may_be_text=frozenset(numbers(rules.may_be_text)),
        expected={found: kind for column, kind in rules.expected.items() if (found := number(column)) is not None},
    )


def _leaving_room(limits: ReadLimits) -> ReadLimits:
    """Return `limits` with less memory, since adding columns copies each batch."""
    return dataclasses.replace(limits, memory=limits.memory // 2)
