"""The one shape that every input takes, for binning and prediction alike.

A `Source` is a table that can be read any number of times. It is a series of `Part`s (a text file, a Parquet row
group, a user's batch), and a part gives the columns that are asked of it in `Block`s of bounded size.
"""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from oocgbm.errors import InputError

_MOST_QUOTED_CHARACTERS = 60


@dataclasses.dataclass(frozen=True)
class ReadLimits:
    memory: int  # bytes that a reader may hold, the block that it has handed out included
    threads: int
    gpu_memory: int = 1 << 27  # bytes for a converted copy of a block that is on a GPU


@dataclasses.dataclass(frozen=True)
class Block:
    """Some rows of a part."""

    values: Any  # NumPy or CuPy, float32 or float64, [rows, any columns], no negative stride; NaN is missing
    positions: np.ndarray  # int64: where in `values` each of the columns asked for is
    place: Callable[[int], str]  # names a row of the block for an error message
    label: Any = None  # a vector that came beside the columns
    weight: Any = None
    text_bytes: int = 0  # how much of a text file the block took up

    @property
    def rows(self) -> int:
        return len(self.values)


class Part(Protocol):
    @property
    def rows(self) -> int | None:
        """None where only reading tells."""

    def most_columns(self, limits: ReadLimits) -> int | None:
        """How many columns to ask for at a time, if the part is stored by column and knows its rows. Else None."""

    def blocks(self, columns: np.ndarray, limits: ReadLimits) -> Iterator[Block]:
        """All rows in order. `columns` are the source's column numbers; other columns may hold anything."""


@dataclasses.dataclass(frozen=True)
class Schema:
    """The columns of a file or batch."""

    origin: str  # names it in error messages
    width: int
    names: list[str] | None

    @classmethod
    def named(cls, origin: str, names: Sequence[str]) -> "Schema":
        filled = [name or default_name(index) for index, name in enumerate(names)]
        if len(set(filled)) < len(filled):
            repeated = next(name for name, count in Counter(filled).items() if count > 1)
            raise InputError(f"{origin}: more than one column is named {quote(repeated)}")
        return cls(origin, len(filled), filled)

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
        positions = {name: position for position, name in enumerate(other.names)}
        for name in self.names:
            if name not in positions:
                raise InputError(f"{other.origin} has no column {quote(name)}, which {self.origin} has")
        if other.width > self.width:
            extra = min(set(other.names) - set(self.names))
            raise InputError(f"{other.origin} has a column {quote(extra)}, which {self.origin} lacks")
        return np.array([positions[name] for name in self.names])


@dataclasses.dataclass(frozen=True)
class Source:
    schema: Schema  # of the first shard, whose column order counts
    parts: Callable[[], Generator[Part, None, None]]  # a part is valid until the next one is asked for
    rows: int | None = None
    text_bytes: int | None = None  # the total, where all parts are text files
    is_files: bool = False  # then the first column is the label, unless the user says otherwise
    may_change: bool = True  # whether a second reading must be checked against the first
    held_bytes: int = 0  # memory that its open files need, whatever the limits


def default_name(index: int) -> str:
    return f"Column_{index}"


def quote(text: str) -> str:
    """A user's text for an error message: short, on one line, without control characters."""
    return repr(text if len(text) <= _MOST_QUOTED_CHARACTERS else text[:_MOST_QUOTED_CHARACTERS] + "...")


def place_rows(origin: str, first_row: int) -> Callable[[int], str]:
    return lambda row: f"{origin}, row {first_row + row} (counting from 0)"


@contextlib.contextmanager
def reading_file(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None


def is_on_gpu(array: Any) -> bool:
    return type(array).__module__.partition(".")[0] == "cupy"


def host_columns(values: Any, positions: np.ndarray) -> np.ndarray:
    """A host copy of some columns of a block."""
    if not is_on_gpu(values):
        return values[:, positions]
    with values.device:
        return values[:, positions].get()
