"""The one shape that every input takes, for binning and prediction alike.

A `Source` is a table that can be read any number of times. It is a series of `Part`s (a text file, a Parquet row group,
a table from the user's function), and a part gives the columns that are asked of it in `Batch`es of bounded size. A
source that other processes can read also cuts itself into `Piece`s: the parts that one task reads.
"""

import abc
import contextlib
import dataclasses
import enum
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from oocgbm.errors import InputError
from oocgbm.model.loci import Loci
from oocgbm.params import Params
from oocgbm.readers.name_matching import ABSENT, match_names
from oocgbm.readers.reused_memory import ReusedMemory
from oocgbm.readers.sparse_columns import SparseColumns
from oocgbm.readers.sparse_rows import SparseRows
from oocgbm.runtime.resources import host_budget, thread_count
from oocgbm.runtime.user_text import quote
from oocgbm_storage.locations import Location
from oocgbm_storage.names import Names, default_name

MOST_COLUMNS = 10_000_000


@dataclasses.dataclass(frozen=True)
class ReadLimits:
    """The memory and the threads that a reader may use."""

    memory: int  # bytes that a reader may hold, the batch that it has handed out included
    threads: int
    gpu_memory: int = 1 << 27  # bytes for a converted copy of a batch that is on a GPU
    allows_views: bool = True  # whether a batch that is only a view of the user's array may exceed these limits

    @classmethod
    def for_opening(cls, params: Params) -> "ReadLimits":
        """Return the limits for a reading that is part of opening a source, before there is a budget."""
        return cls(min(host_budget(params) // 4, 1 << 28), thread_count(params))


# The limits for looking at a few values, before there is a budget.
LOOKING_LIMITS = ReadLimits(16 << 20, threads=1)


class ColumnKind(enum.IntEnum):
    """What a column holds, as its type says or, in a text file, as the table's first rows show."""

    NUMBER = 0
    BOOLEAN = 1  # read as 0 and 1
    DATE = 2  # read as seconds since 1970 in UTC; a time of day or a duration as seconds
    TEXT = 3  # also a dictionary column, whatever its values
    EMPTY = 4  # only missing values so far
    UNREADABLE = 5  # such as a struct; it can only be ignored or kept


@dataclasses.dataclass(frozen=True)
class ReadRules:
    """Options for `Part.batches`, such as which columns to read as text. Columns go by their numbers in the source."""

    as_text: frozenset[int] = frozenset()  # read as names of categories; all other columns are read as numbers
    verbatim: tuple[int, ...] = ()  # columns to hand over unconverted, in `Batch.verbatim`
    bad_rows: str = "error"  # or "skip", or "missing"
    may_be_text: frozenset[int] = frozenset()  # read as numbers, but a word there raises `TextInEmptyColumns`
    missing: tuple[str, ...] = ()  # `missing_values` for a typed table; a text file gets them when it is opened
    # For columns of the kind EMPTY or TEXT that are read as numbers: whether each must hold numbers or dates.
    expected: Mapping[int, ColumnKind] = dataclasses.field(default_factory=dict)
    will_be_copied: bool = False  # the caller copies each batch, so even a view must fit the limits
    is_a_look: bool = False  # the first rows may be enough, so a reader should hand them over as soon as it can
    allows_sparse: bool = False  # a sparse table may give its values as `SparseRows`
    # Columns among `Source.packed_columns` may come as `PackedGenotypes`, in one batch with all the table's rows.
    allows_packed: bool = False
    packed_memory: ReusedMemory | None = None  # for those batches, if many of them are read


class BadRow(NamedTuple):
    """A row that could not be read in full, and was skipped or read with missing values, as `bad_rows` allows."""

    message: str  # the place and the cause
    is_skipped: bool  # if not, its bad fields were read as missing
    rows_before: int | None = None  # the batch's rows before it, to drop a skipped row from side files too


class TooLittleMemory(InputError):
    """The input does not fit the memory that its reader was given. A larger share of `host_memory` would help."""


class UnclearHeader(InputError):
    """The first line of a text file may be names or values. Another shard, or a model's names, may settle it."""


class TextInEmptyColumns(Exception):
    """Text turned up in columns that looked empty and were being read as numbers. `args[0]` lists the columns."""


@dataclasses.dataclass(frozen=True)
class Batch:
    """Some consecutive rows of a part, in memory."""

    # Float32 or float64 [rows, any columns], with NaN for missing: NumPy or CuPy without negative strides, or else
    # `SparseRows` or `PackedGenotypes` if the `ReadRules` allow them.
    values: Any
    # int64: where in `values` each of the columns asked for is. Sparse batches of one call share one array.
    positions: np.ndarray
    place: Callable[[int], str]  # names a row of the batch for an error message
    label: Any = None  # the labels of these rows, if the user gave them as a vector beside the table
    weight: Any = None  # their weights, likewise
    text_bytes: int = 0  # how much of a text file the batch took up
    # For each column that is read as text, by its index among those asked for: the names that its cells index.
    dictionaries: Mapping[int, pa.Array] = dataclasses.field(default_factory=dict)
    verbatim: Sequence[pa.Array] = ()  # the columns of `ReadRules.verbatim`, unconverted; strings in a text file
    query_ids: pa.Array | None = None  # LibSVM's qid
    bad_rows: Sequence[BadRow] = ()  # the bad rows since the last batch; a batch may have these and no rows
    path: Location | None = None  # the file that the rows are from

    @property
    def rows(self) -> int:
        return len(self.values)


class Part(abc.ABC):
    """Consecutive rows of the input, such as a text file or a Parquet row group, that are read batch by batch."""

    @property
    def rows(self) -> int | None:
        """The number of rows, or None if only reading them tells."""
        return None

    def most_columns(self, limits: ReadLimits) -> int | None:
        """Return how many columns one call of `batches` can read within `limits`, or None to ask for all at once.

        Only a part that is stored by column and knows its `rows` may give a number.
        """
        return None

    def best_columns(self, limits: ReadLimits) -> int | None:
        """Return how many columns to read at once if their order does not matter, as in binning, or None for all."""
        return self.most_columns(limits)

    def sparse_columns(self, columns: np.ndarray, limits: ReadLimits) -> Iterator[SparseColumns] | None:
        """Return `columns` a few at a time, if the part has them as whole sparse columns that fit `limits`."""
        return None

    @property
    def join_key(self) -> Any:
        """None, or what neighbouring parts must share to be read as one. Such a part stays valid for good."""
        return None

    def followed_by(self, parts: Sequence["Part"]) -> "Part":
        """Return one part with the rows of this one and then of `parts`, which have the same `join_key`."""
        raise NotImplementedError

    @abc.abstractmethod
    def batches(self, columns: np.ndarray, limits: ReadLimits, rules: ReadRules) -> Iterator[Batch]:
        """Yield all the part's rows in order, in batches that fit `limits` and hold the columns numbered `columns`."""


@dataclasses.dataclass(frozen=True, eq=False)
class Piece:
    """The parts that one task reads, in any process. A piece pickles small, and opens no file until it is read."""

    parts: Callable[[Any], Generator[Part, None, None]]  # is given the result of `needs`, or None
    rows: int | None  # bad rows included; None if only reading them tells
    size: int  # its bytes in the file or in memory, or an estimate; they measure the work of reading it
    needs: Any = None  # a dask delayed that must be computed first

    def __getstate__(self) -> dict[str, Any]:
        """Leave `needs`, a dask delayed, out of the pickle, since dask sends it separately as the task's dependency."""
        return vars(self) | {"needs": None}


Spread = Callable[[str, Callable[[Any], Any], Sequence[Any]], list[Any]]
"""Maps a function over items, perhaps in other processes. The first argument names the step in the progress line.

The function and the items must pickle. The results must be plain JSON, since a rerun after a kill reuses them.
"""


def one_by_one(step: str, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """Map `function` over `items` in this thread. As a `Spread` it takes `step`, a progress label, but ignores it."""
    return [function(item) for item in items]


class OwnRoles(NamedTuple):
    """The columns that a format itself makes the id and the label, unless a parameter names others."""

    id: int | None
    label: int | None


@dataclasses.dataclass(frozen=True)
class Schema:
    """The names and kinds of the columns of a file or table."""

    origin: str  # names the file or table in error messages
    width: int
    names: Sequence[str] | None
    kinds: np.ndarray | None = dataclasses.field(default=None, compare=False)  # uint8 `ColumnKind`; None if all NUMBER
    starts_with_label: bool = False  # as LibSVM does, whatever a model or a parameter says
    blank_names: int = 0  # how many of the first columns had no name, and were given one
    own_roles: OwnRoles | None = None  # if these are set, a file's first column is not its label
    has_genotypes: bool = False  # if so, a label follows PLINK's rules

    @classmethod
    def named(cls, origin: str, names: Sequence[str]) -> "Schema":
        """Return a schema with these names. A blank name gets a default, and a repeated name is an error."""
        filled = [name or default_name(index) for index, name in enumerate(names)]
        if len(set(filled)) < len(filled):
            repeated = next(name for name, count in Counter(filled).items() if count > 1)
            raise InputError(f"{origin}: more than one column is named {quote(repeated)}")
        blank_names = next((index for index, name in enumerate(names) if name), len(names))
        return cls(origin, len(filled), filled, blank_names=blank_names)

    def with_kinds(self, kinds: np.ndarray) -> "Schema":
        return dataclasses.replace(self, kinds=kinds if kinds.any() else None)

    def all_kinds(self) -> np.ndarray:
        return np.zeros(self.width, np.uint8) if self.kinds is None else self.kinds

    def describe(self, column: int) -> str:
        return f"column {column} (counting from 0)" if self.names is None else f"column {quote(self.names[column])}"

    def order_in(self, other: "Schema") -> np.ndarray:
        """Return the index in `other` of each of this schema's columns. Raise if the two have different columns."""
        if self.names == other.names:
            if self.width != other.width:
                raise InputError(f"{other.origin} has {other.width} columns, but {self.origin} has {self.width}")
            return np.arange(self.width)
        if self.names is None or other.names is None:
            named, unnamed = (other, self) if self.names is None else (self, other)
            raise InputError(f"{named.origin} has column names, but {unnamed.origin} has none")
        order = match_names(self.names, other.names)
        for absent in np.flatnonzero(order == ABSENT)[:1]:
            raise InputError(f"{other.origin} has no column {quote(self.names[absent])}, which {self.origin} has")
        for extra in np.delete(np.arange(other.width), order)[:1]:
            raise InputError(f"{other.origin} has a column {quote(other.names[extra])}, which {self.origin} lacks")
        return order


@dataclasses.dataclass(frozen=True)
class Source:
    """A table that can be read any number of times, and what is known about it before it is read."""

    schema: Schema  # the columns, in the order of the first shard
    parts: Callable[[], Generator[Part, None, None]]  # a part is valid until the next one is asked for
    rows: int | None = None
    text_bytes: int | None = None  # the size of the files, if all of them are text
    is_files: bool = False  # in files, the first column is the label unless the user says otherwise
    is_sparse: bool = False  # whether its batches are `SparseRows`, as far as the first part shows
    packed_columns: int = 0  # how many of the first columns can be read as `PackedGenotypes`
    other_alleles: Names | None = None  # of the first columns, if those are variants
    loci: Loci | None = None  # of the same columns
    flipped: Sequence[int] | np.ndarray = ()  # the variants whose batches count the other allele than their names say
    may_change: bool = True  # whether a second pass must be checked against the first
    held_bytes: int = 0  # memory that its open files need, whatever the limits
    # Cuts the table, in order, into pieces of about so many bytes. None if only this process can read it.
    pieces: Callable[[int, Spread], list[Piece]] | None = None
    paths: tuple[Location, ...] = ()  # every file that is read, in order; a zarr array is a folder
    notes: tuple[str, ...] = ()  # what the readers decided, such as "semicolons with decimal commas"
    # For each column whose shards disagree on its kind: the error to raise, unless it is declared categorical.
    conflicts: Mapping[int, str] = dataclasses.field(default_factory=dict)
    # The parameters for text files that were given, or that these rows proved and a smaller file might not.
    text_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    lacks_thousands: bool = False  # `text_options` has a decimal mark, but no number showed a thousands mark
    most_rows: int | None = None  # a bound on the rows of wide, short text, whose edges then need less memory
    # For a pandas frame in memory: the frame, and a function that opens a changed copy of it in the same way.
    frame: Any = None
    reopen: Callable[[Any], "Source"] | None = None

    @property
    def is_bare_matrix(self) -> bool:
        """Whether the table is numbers without names or types, such as a NumPy array."""
        return self.schema.names is None and self.schema.kinds is None and self.text_bytes is None

    @property
    def has_annotated_entries(self) -> bool:
        """Whether the table is a sparse matrix whose rows have annotations beside it, as in AnnData."""
        return self.is_sparse and self.schema.own_roles is not None

    @property
    def holds_codes(self) -> bool:
        """Whether categories can only be integer codes, not names, as in a bare matrix or a LibSVM file."""
        return self.is_bare_matrix or self.schema.starts_with_label


def check_width(origin: str, columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise InputError(f"{origin} has {columns:,} columns; the limit is {MOST_COLUMNS:,}")


@contextlib.contextmanager
def reading_file(path: Location) -> Iterator[None]:
    """Turn an `OSError` into an `InputError` that names the file."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None


def is_on_gpu(array: Any) -> bool:
    return type(array).__module__.partition(".")[0] == "cupy"


def host_columns(values: Any, positions: np.ndarray | int) -> np.ndarray:
    """Return `values[:, positions]` as a NumPy array, wherever `values` is, and even if it is sparse."""
    if isinstance(values, SparseRows):
        return values.dense(np.atleast_1d(positions)).reshape(len(values), *np.shape(positions))
    if not is_on_gpu(values):
        return values[:, positions]
    with values.device:
        return values[:, positions].get()


def has_own_names(names: Sequence[str]) -> bool:
    """Return whether any name differs from the default, Column_0, Column_1 and so on."""
    if isinstance(names, Names):
        return not names.are_defaults
    return any(name != default_name(index) for index, name in enumerate(names))
