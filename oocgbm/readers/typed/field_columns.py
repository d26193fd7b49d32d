"""How the fields of a typed table become columns: a list or a Spark vector expands into a column for each element."""

import dataclasses
import fnmatch
import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pyarrow as pa

from oocgbm.errors import InputError, ParameterError
from oocgbm.files.name_files import all_items
from oocgbm.params import Params
from oocgbm.params.column_lists import is_pattern
from oocgbm.params.kinds import BY_NAME
from oocgbm.readers.source import ColumnKind, Schema, check_width
from oocgbm.readers.values.arrow_columns import as_numbers, is_plain, kind_of, storage_of, storage_type
from oocgbm.runtime.resources import format_bytes, host_budget
from oocgbm.runtime.user_text import quote

_SIMPLE_TYPE_IDS = frozenset(pa.from_numpy_dtype(np.dtype(code)).id for code in "?bBhHiIqQefdU")
_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)

_BYTES_PER_TEXT_CELL = 64
# Each column has a name, and entries in the layout.
_BYTES_PER_NAMED_COLUMN = 200
# An open file may take this much without counting against host_memory, as part of the allowance for the libraries.
UNCOUNTED_BYTES = 128_000_000
# A vector of Spark ML holds either all its values, or the indices and values of some. Python's dicts are converted to
# this type, which has floats because pandas makes floats of integers with gaps.
VECTOR_TYPE = pa.struct(
    {
        "type": pa.float64(),
        "size": pa.float64(),
        "indices": pa.large_list(pa.int64()),
        "values": pa.large_list(pa.float64()),
    }
)
VECTOR_FIELDS = frozenset(field.name for field in VECTOR_TYPE)
_SPARSE, _DENSE = 0, 1


@dataclasses.dataclass(frozen=True)
class Opening:
    """What a table's shards or batches share while being opened: `host_memory`, and the lengths of list columns."""

    memory: int  # host_memory in bytes
    # By field name, the length of the table's first list in that field. 0 means that the field is not expanded.
    list_lengths: dict[str, int] = dataclasses.field(default_factory=dict)
    whole_patterns: tuple[str, ...] = ()  # a field that matches one of these is not expanded either

    @classmethod
    def of(cls, params: Params, kept: Sequence[str]) -> "Opening":
        """Return a new `Opening`. Lists are not expanded in `kept`, or in the ignored, kept and id columns."""
        texts = (
            params.ignore_column,
            params.keep_columns,
            params.id_column,
            params.event_column,
            params.fold_column,
            params.fold_group,
        )
        named = [text.removeprefix(BY_NAME) for text in texts if text.startswith(BY_NAME)]
        items = [item for text in named for item in all_items(text, params)]
        return cls(host_budget(params), dict.fromkeys([*kept, *named, *items], 0), tuple(filter(is_pattern, items)))

    def require(self, needed: int, subject: str, advice: str = "") -> None:
        """Raise if `needed` bytes exceed `host_memory` + `UNCOUNTED_BYTES`. The error has `subject` and `advice`."""
        if needed - UNCOUNTED_BYTES > self.memory:
            least = -(-(needed - UNCOUNTED_BYTES) // 10**6)
            raise ParameterError(
                f"host_memory is {format_bytes(self.memory)}, too little for {subject}, "
                f"which takes about {format_bytes(needed)} to open; raise host_memory{advice}. "
                f"With host_memory={least}MB it opens, and the need of the whole table is then known"
            )


@dataclasses.dataclass(frozen=True)
class Layout:
    """Maps each column of a table to the stored field that it comes from. A field of lists gives several columns."""

    schema: Schema
    fields: np.ndarray  # by column, its field
    elements: np.ndarray  # by column, its place in the field's lists, or -1 if the field is not expanded
    is_plain: np.ndarray  # by column, whether `TypedBatch.numbers` reads it
    lengths: dict[int, tuple[str, int]]  # the name and the list length of each field that is expanded

    @classmethod
    def of_fields(
        cls,
        origin: str,
        names: Sequence[str] | None,
        types: Sequence[pa.DataType],
        opening: Opening,
        read_field: Callable[[int], Iterable[pa.Array]],
        *,
        left_out: Sequence[int] = (),
        plain: np.ndarray | None = None,
    ) -> "Layout":
        """Return the layout of fields with these names and Arrow types, without those in `left_out`.

        `read_field(i)` yields field i some rows at a time, to find the length of its lists. `plain` marks the fields
        that `TypedBatch.numbers` can read; by default, those with a type of numbers or booleans.
        """
        check_width(origin, len(types))
        # A wide table has many fields but few types.
        keys = [each.id if each.id in _SIMPLE_TYPE_IDS else -1 - field for field, each in enumerate(types)]
        _, firsts, codes = np.unique(np.array(keys, np.int64), return_index=True, return_inverse=True)
        distinct = [types[field] for field in firsts]
        kinds = np.array([kind_of(each) for each in distinct], np.uint8)[codes]
        plain = np.array([is_plain(each) for each in distinct], bool)[codes] if plain is None else plain
        widths, expanded, lengths = np.ones(len(types), np.int64), {}, opening.list_lengths
        widths[list(left_out)] = 0
        for field in np.flatnonzero(widths & np.isin(kinds, (ColumnKind.UNREADABLE, ColumnKind.EMPTY))).tolist():
            if names is None or not _may_be_expanded(arrow_type := storage_type(types[field])):
                continue
            name = names[field]
            if name not in lengths and any(fnmatch.fnmatchcase(name, each) for each in opening.whole_patterns):
                lengths[name] = 0
            if name not in lengths and (length := _first_length(arrow_type, read_field, field)):
                lengths[name] = length
            if lengths.get(name):
                widths[field], expanded[field] = lengths[name], (name, lengths[name])
                kinds[field] = _element_kind(arrow_type)
            elif name not in lengths:
                kinds[field] = ColumnKind.EMPTY

        check_width(origin, width := int(widths.sum()))
        opening.require(width * _BYTES_PER_NAMED_COLUMN, f"{origin} with its {width:,} columns")
        fields = np.repeat(np.arange(len(types)), widths)
        first_columns = widths.cumsum() - widths
        elements = np.where(np.isin(fields, list(expanded)), np.arange(width) - first_columns[fields], -1)
        if names is None:
            schema = Schema(origin, len(fields), None)
        else:
            places = zip(fields.tolist(), elements.tolist(), strict=True)
            schema = Schema.named(origin, [names[field] if at < 0 else f"{names[field]}_{at}" for field, at in places])
        return cls(schema.with_kinds(kinds[fields]), fields, elements, plain[fields], expanded)

    def most_columns(self, most_fields: int) -> int:
        """Return how many columns to read at once: all if the fields number `most_fields` or fewer, else that many."""
        most_fields = max(most_fields, 1)
        return self.schema.width if np.count_nonzero(self.elements <= 0) <= most_fields else most_fields

    @functools.cached_property
    def field_bytes(self) -> np.ndarray:
        """For each field, an estimate of the bytes that one row of it takes in memory."""
        sizes = 8 * np.bincount(self.fields)
        sizes[self.text_fields] = _BYTES_PER_TEXT_CELL
        return sizes

    @functools.cached_property
    def text_fields(self) -> np.ndarray:
        """The indices of the TEXT and UNREADABLE fields, whose values may have any size."""
        return self.fields[np.isin(self.schema.all_kinds(), (ColumnKind.TEXT, ColumnKind.UNREADABLE))]

    @functools.cached_property
    def unmeasured(self) -> set[int]:
        """The text fields whose entry in `field_bytes` is still a guess."""
        return set(self.text_fields.tolist())

    def row_bytes(self, fields: np.ndarray) -> int:
        return int(self.field_bytes[fields].sum())

    def flatten(self, field: int, lists: pa.Array, place: Callable[[int], str]) -> tuple[pa.Array, np.ndarray]:
        """Return the elements of `field`'s equally long `lists` as one array, and a mask of the non-null lists."""
        lists, (name, length) = storage_of(lists), self.lengths[field]
        if lists.null_count == len(lists):
            return pa.array([], pa.float64()), np.zeros(len(lists), bool)
        if not _may_be_expanded(lists.type):
            raise InputError(f"{place(0)} or after, column {quote(name)}: expected lists of numbers, not {lists.type}")
        if not pa.types.is_fixed_size_list(lists.type) or lists.type.list_size != length:
            found = _lengths_of(lists)
            if (is_ragged := (found != length) & (found >= 0)).any():
                row = int(is_ragged.argmax())
                raise InputError(
                    f"{place(row)}, column {quote(name)}: the list has {found[row]} values, but the first has "
                    f"{length}; make the lists equally long, or name the column in ignore_column"
                )
        has_list = np.asarray(lists.is_valid())
        if _is_vector(lists.type):
            return _dense_elements(lists, length, lambda row: f"{place(row)}, column {quote(name)}"), has_list
        return lists.flatten(), has_list

    def expand(self, field: int, lists: pa.Array, place: Callable[[int], str]) -> np.ndarray:
        """Return `lists`, some rows of `field`, as a float matrix with a column per element. A null list gives NaNs."""
        elements, has_list = self.flatten(field, lists, place)
        numbers = as_numbers(elements)[0].reshape(-1, self.lengths[field][1])
        if numbers.dtype in (np.float32, np.float64) and has_list.all():
            return numbers
        matrix = np.full((len(has_list), numbers.shape[1]), np.nan)
        matrix[has_list] = numbers
        return matrix

    def element(self, column: int, lists: pa.Array, place: Callable[[int], str]) -> pa.Array:
        """Return the values of `column`, which is one element of each of `lists`. `place(row)` names a bad row."""
        field = int(self.fields[column])
        elements, has_list = self.flatten(field, lists, place)
        indices = (has_list.cumsum() - 1) * self.lengths[field][1] + self.elements[column]
        return elements.take(pa.array(indices, mask=~has_list))


def _may_be_expanded(arrow_type: pa.DataType) -> bool:
    if isinstance(arrow_type, _LIST_TYPES):
        return kind_of(arrow_type.value_type) not in (ColumnKind.TEXT, ColumnKind.UNREADABLE)
    return pa.types.is_null(arrow_type) or _is_vector(arrow_type)


def _element_kind(arrow_type: pa.DataType) -> ColumnKind:
    return ColumnKind.NUMBER if _is_vector(arrow_type) else kind_of(getattr(arrow_type, "value_type", arrow_type))


def _lengths_of(lists: pa.Array) -> np.ndarray:
    return _vector_lengths(lists) if _is_vector(lists.type) else _list_lengths(lists)


def _first_length(arrow_type: pa.DataType, read_field: Callable[[int], Iterable[pa.Array]], field: int) -> int:
    """Return the length of the first non-empty list in `field`, or 0. `read_field(field)` yields the field's rows."""
    if pa.types.is_null(arrow_type):
        return 0
    if pa.types.is_fixed_size_list(arrow_type):
        return arrow_type.list_size
    for lists in read_field(field):
        if lists.null_count < len(lists) and (lengths := _lengths_of(storage_of(lists))).max() > 0:
            return int(lengths[(lengths > 0).argmax()])
    return 0


def _is_vector(arrow_type: pa.DataType) -> bool:
    return pa.types.is_struct(arrow_type) and {field.name for field in arrow_type} == VECTOR_FIELDS


def _vector_lengths(vectors: pa.Array) -> np.ndarray:
    """Return the length of each Spark ML vector, or -1 for a null."""
    fields = _fields_of(vectors)
    lengths = np.where(_integers(fields["type"]) == _SPARSE, _integers(fields["size"]), _list_lengths(fields["values"]))
    return np.where(np.asarray(vectors.is_valid()), np.maximum(lengths, 0), -1)


def _list_lengths(lists: pa.Array) -> np.ndarray:
    """Return the length of each row's list, or -1 where the row has none."""
    import pyarrow.compute as pc

    if lists.null_count == len(lists):
        return np.full(len(lists), -1)
    return np.asarray(pc.list_value_length(lists).fill_null(-1))


def _dense_elements(vectors: pa.Array, length: int, place: Callable[[int], str]) -> pa.Array:
    """Return the Spark ML `vectors`, each of this `length`, made dense and joined in one array. Nulls are left out."""
    rows = np.flatnonzero(np.asarray(vectors.is_valid()))
    fields = _fields_of(vectors.drop_null())
    kinds = _integers(fields["type"])
    counts, index_counts = (np.maximum(_list_lengths(fields[name]), 0) for name in ("values", "indices"))
    is_sparse = kinds == _SPARSE

    def refuse(numbers: np.ndarray, problem: str) -> None:
        if len(numbers):
            raise InputError(f"{place(int(rows[numbers[0]]))}: the Spark vector {problem}")

    refuse(np.flatnonzero(~is_sparse & (kinds != _DENSE)), "is neither sparse nor dense")
    refuse(np.flatnonzero(is_sparse & (counts != index_counts)), "does not have one index for each value")
    values = _elements_of(fields["values"]).cast(pa.float64())
    if not is_sparse.any():
        return values
    indices = _integers(_elements_of(fields["indices"].filter(is_sparse)))
    owners = np.repeat(np.flatnonzero(is_sparse), counts[is_sparse])
    refuse(owners[(indices < 0) | (indices >= length)], f"has an index outside 0 to {length - 1}")
    numbers, is_listed = np.asarray(values), np.repeat(is_sparse, counts)
    matrix = np.zeros((len(rows), length))
    matrix[owners, indices] = numbers[is_listed]
    matrix[~is_sparse] = numbers[~is_listed].reshape(-1, length)
    return pa.array(matrix.reshape(-1))


def _fields_of(vectors: pa.Array) -> dict[str, pa.Array]:
    return dict(zip((field.name for field in vectors.type), vectors.flatten(), strict=True))


def _integers(column: pa.Array) -> np.ndarray:
    return np.asarray(column.cast(pa.int64(), safe=False).fill_null(-1))


def _elements_of(lists: pa.Array) -> pa.Array:
    return pa.nulls(0) if pa.types.is_null(lists.type) else lists.flatten()
