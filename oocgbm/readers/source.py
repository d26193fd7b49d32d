"""The one shape that every input takes, for binning and prediction alike.

A `Source` is a table that can be read any number of times. It is a series of `Part`s (a text file, a Parquet row
group, a user's batch), and a part gives the columns that are asked of it in `Batch`s of bounded size. A source that
other processes can read also cuts itself into `Piece`s, each a run of parts.
"""

import contextlib
import dataclasses
import enum
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from oocgbm.errors import InputError
from oocgbm.readers.name_matching import ABSENT, match_names
from oocgbm.runtime.user_text import quote
from oocgbm_storage.locations import Location

MOST_COLUMNS = 10_000_000


@dataclasses.dataclass(frozen=True)
class ReadLimits:
    memory: int  # bytes that a reader may hold, the batch that it has handed out included
    threads: int
    gpu_memory: int = 1 << 27  # bytes for a converted copy of a batch that is on a GPU


# For a look at a few values, before there is a budget.
LOOKING_LIMITS = ReadLimits(16 << 20, threads=1)


class ColumnKind(enum.IntEnum):
    """What a column holds, by its type or, in a text file, by the first rows of the table."""

    NUMBER = 0
    BOOLEAN = 1  # read as 0 and 1
    DATE = 2  # read as seconds since 1970 in UTC; a time of day or a duration as seconds
    TEXT = 3  # also a dictionary column, whatever its values
    EMPTY = 4  # only missing values so far
    UNREADABLE = 5  # such as a struct; it can only be ignored or kept


@dataclasses.dataclass(frozen=True)
class ReadRules:
    """How to read the columns that are asked for. The numbers are the source's column numbers."""

    as_text: frozenset[int] = frozenset()  # categories by name, whatever their kind; all others are read as numbers
    verbatim: tuple[int, ...] = ()  # wanted in `Batch.verbatim`, beside the columns
    bad_rows: str = "error"  # or "skip", or "missing"
    may_be_text: frozenset[int] = frozenset()  # read as numbers, but words there count as they do in an EMPTY column
    missing: tuple[str, ...] = ()  # `missing_values`, for the strings of a typed table; a text file has its own
    # By column of the kind EMPTY or TEXT that is read as numbers: whether it must hold numbers or dates.
    expected: Mapping[int, ColumnKind] = dataclasses.field(default_factory=dict)
    will_be_copied: bool = False  # then a batch must fit the limits even where it could be a view
    is_a_look: bool = False  # the first rows may be enough, so a reader should hand them over as soon as it can


AS_NUMBERS = ReadRules()


class BadRow(NamedTuple):
    message: str  # the place and the cause
    is_skipped: bool  # or else its bad fields were read as missing
    rows_before: int | None = None  # how many of the batch's rows come before it; side files need it of a skipped row


class TooLittleMemory(InputError):
    """The input does not fit the memory that its reader was given. A larger share of `host_memory` would help."""


class UnclearHeader(InputError):
    """The first line of a text file may be names or values. Another shard, or a model's names, may settle it."""


class TextInEmptyColumns(Exception):
    """Columns of the kind EMPTY were read as numbers, and hold text. The one argument is a list of their numbers."""


@dataclasses.dataclass(frozen=True)
class Batch:
    """Some rows of a part."""

    values: Any  # NumPy or CuPy, float32 or float64, [rows, any columns], no negative stride; NaN is missing
    positions: np.ndarray  # int64: where in `values` each of the columns asked for is
    place: Callable[[int], str]  # names a row of the batch for an error message
    label: Any = None  # a vector that came beside the columns
    weight: Any = None
    text_bytes: int = 0  # how much of a text file the batch took up
    # By index into the columns asked for, for those read as text: their cells in `values` index these strings.
    dictionaries: Mapping[int, pa.Array] = dataclasses.field(default_factory=dict)
    verbatim: Sequence[pa.Array] = ()  # in the file's own type; strings for a text file
    query_ids: pa.Array | None = None  # LibSVM's qid
    bad_rows: Sequence[BadRow] = ()  # those met since the batch before; a batch may have these and no rows
    path: Location | None = None  # the file that the rows are from

    @property
    def rows(self) -> int:
        return len(self.values)


class Part(Protocol):
    @property
    def rows(self) -> int | None:
        """None where only reading tells."""

    def most_columns(self, limits: ReadLimits) -> int | None:
        """How many columns to ask for at a time, if the part is stored by column and knows its rows. Else None."""

    def batches(self, columns: np.ndarray, limits: ReadLimits, rules: ReadRules = AS_NUMBERS) -> Iterator[Batch]:
        """All rows in order. `columns` are the source's column numbers; other columns may hold anything."""


class Piece(Protocol):
    """Consecutive rows that any process can read. It pickles small, and holds no open file until it is read."""

    @property
    def rows(self) -> int | None:
        """Bad ones included. None where only reading tells."""

    @property
    def size(self) -> int:
        """Its bytes in the file or in memory, or a guess: the measure of its work."""

    @property
    def needs(self) -> Any:
        """A dask delayed whose result `parts` must be given, or None."""

    def parts(self, computed: Any) -> Generator[Part, None, None]: ...


Spread = Callable[[str, Callable[[Any], Any], Sequence[Any]], list[Any]]
"""Given what a progress line calls the step, maps a function over items, perhaps in other processes.

The function and the items must pickle. The results must be plain JSON, since a rerun after a kill reuses them.
"""


def one_by_one(step: str, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    return [function(item) for item in items]


@dataclasses.dataclass(frozen=True)
class Schema:
    """The columns of a file or batch."""

    origin: str  # names it in error messages
    width: int
    names: list[str] | None
    kinds: np.ndarray | None = dataclasses.field(default=None, compare=False)  # uint8 `ColumnKind`; None if all NUMBER
    starts_with_label: bool = False  # as LibSVM does, whatever a model or a parameter says
    blank_names: int = 0  # how many of the first columns had no name, and were given one

    @classmethod
    def named(cls, origin: str, names: Sequence[str]) -> "Schema":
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
        """Where each of these columns is in another shard of the same table."""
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
        for extra in np.setdiff1d(np.arange(other.width), order)[:1]:
            raise InputError(f"{other.origin} has a column {quote(other.names[extra])}, which {self.origin} lacks")
        return order


class Shard(Protocol):
    """A file of any format."""

    path: Location
    schema: Schema | None  # None for a file with nothing in it
    held_bytes: int  # memory that it needs while it is open
    # These two are set from outside, before it is read or cut.
    order: np.ndarray  # where each of the source's columns is in this file
    kinds: np.ndarray | None  # the source's

    @property
    def rows(self) -> int | None: ...

    @property
    def notes(self) -> Sequence[str]: ...

    def parts(self) -> Iterator[Part]: ...

    def pieces(self, piece_bytes: int, spread: Spread) -> list[Piece]: ...

    def close(self) -> None:
        """Frees what it holds. It opens again when it is read."""


@dataclasses.dataclass(frozen=True)
class Source:
    schema: Schema  # of the first shard, whose column order counts
    parts: Callable[[], Generator[Part, None, None]]  # a part is valid until the next one is asked for
    rows: int | None = None
    text_bytes: int | None = None  # the total, where all parts are text files
    is_files: bool = False  # then the first column is the label, unless the user says otherwise
    may_change: bool = True  # whether a second reading must be checked against the first
    held_bytes: int = 0  # memory that its open files need, whatever the limits
    # Cuts the table, in order, into pieces of about so many bytes. None if only this process can read it.
    pieces: Callable[[int, Spread], list[Piece]] | None = None
    paths: tuple[Location, ...] = ()  # every file that is read, in order; a zarr array is a folder
    notes: tuple[str, ...] = ()  # what the readers decided, such as "semicolons with decimal commas"
    # By column, how its shards disagree on what it holds. Binning it is an error, unless it is declared categorical.
    conflicts: Mapping[int, str] = dataclasses.field(default_factory=dict)
    # The parameters for text files that were given, or that its rows proved and fewer rows might not.
    text_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    lacks_thousands: bool = False  # whether it records a decimal mark, but no number showed the other mark in use
    most_rows: int | None = None  # of wide text with few rows, whose edges need less memory
    # If it is a pandas frame in memory: that, and what makes the same source of a changed copy.
    frame: Any = None
    reopen: Callable[[Any], "Source"] | None = None

    @property
    def is_bare_matrix(self) -> bool:
        """Numbers without names or types, such as a NumPy array."""
        return self.schema.names is None and self.schema.kinds is None and self.text_bytes is None

    @property
    def holds_codes(self) -> bool:
        """Whether it has codes where a frame had category columns. LibSVM can hold nothing else."""
        return self.is_bare_matrix or self.schema.starts_with_label


def default_name(index: int) -> str:
    return f"Column_{index}"


def check_width(origin: str, columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise InputError(f"{origin} has {columns:,} columns; the limit is {MOST_COLUMNS:,}")


def place_rows(origin: str, first_row: int) -> Callable[[int], str]:
    return lambda row: f"{origin}, row {first_row + row} (counting from 0)"


@contextlib.contextmanager
def reading_file(path: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None


def is_on_gpu(array: Any) -> bool:
    return type(array).__module__.partition(".")[0] == "cupy"


def host_columns(values: Any, positions: np.ndarray) -> np.ndarray:
    """A host copy of some columns of a batch."""
    if not is_on_gpu(values):
        return values[:, positions]
    with values.device:
        return values[:, positions].get()


def has_own_names(names: Sequence[str]) -> bool:
    return any(name != default_name(index) for index, name in enumerate(names))
