"""Maps the rows of a store's input to the rows of the store, which lacks those that binning skipped."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Self

import numpy as np

from oocgbm.errors import InputError
from oocgbm.selection import RowRange, RowRule, RowSelection
from oocgbm_storage import Store

_SKIPPING = ("bad_rows", "missing_label")


@dataclasses.dataclass(frozen=True)
class InputRows:
    """Which rows of a table's input are in its store, and which were skipped."""

    origin: str  # names the table in messages
    count: int  # the rows of the input
    stored: int  # the rows that were not skipped
    read_skipped: Callable[[int, int], np.ndarray] | None = None  # marks the skipped rows from a start to a stop
    settings: str = ""  # the parameters that let binning skip rows, such as "bad_rows=skip"
    is_known: bool = True  # False if the store may have skipped rows and does not record which

    @classmethod
    def of(cls, store: Store, origin: str | None = None) -> Self:
        settings = " and ".join(f"{name}=skip" for name in _SKIPPING if store.binning.get(name) == "skip")
        is_known = store.records_skips or not settings
        return cls(origin or str(store.path), store.input_rows, store.rows, store.read_skipped, settings, is_known)

    @property
    def has_gaps(self) -> bool:
        return self.is_known and self.count > self.stored

    @property
    def may_have_gaps(self) -> bool:
        return not self.is_known or self.count > self.stored

    @functools.cached_property
    def staying(self) -> RowSelection:
        """The rows that are stored, by their numbers in the input."""
        return RowRule(self._stays, 0, self.count).compact() if self.count > self.stored else RowRange(0, self.count)

    def numbering_of(self, length: int | None) -> str | None:
        """Returns "stored" or "input" if `length` is the number of stored or of input rows, and otherwise None."""
        return "stored" if length == self.stored else "input" if length == self.count else None

    def counted_as(self, row_numbers: str | None, subject: str) -> "InputRows":
        """Returns `self` if a user's row numbers count skipped rows, and otherwise a copy without skipped rows.

        `row_numbers` ("input" or "stored") decides, and is required if rows were skipped. Errors name `subject`.
        """
        if row_numbers == "stored" or not self.may_have_gaps:
            return InputRows(self.origin, self.stored, self.stored)
        if not self.is_known:
            raise InputError(
                f"{subject} cannot be lined up with the rows of the input, since {self.describe()}: "
                "bin it again, or give row_numbers=stored to count only the rows that it has"
            )
        if row_numbers is None:
            raise InputError(
                f"{subject} may or may not count skipped rows, and {self.describe()}: give the parameter "
                f"row_numbers=input if it counts all {self.count:,}, or row_numbers=stored if the {self.stored:,} left"
            )
        return self

    def to_stored(self, chosen: RowSelection) -> RowSelection:
        """Returns the store's row numbers of the `chosen` input rows, less skipped ones. The result may be empty."""
        return self.staying.positions_of(chosen) if self.count > self.stored else chosen

    def without_skipped(self, values: np.ndarray) -> np.ndarray:
        """Drops the skipped rows from an array with an entry for each input row. Other arrays are left as they are."""
        if not self.has_gaps or values.shape[:1] != (self.count,):
            return values
        return self.staying.gather(lambda start, stop: values[start:stop])

    def rows_beside(self, other: "InputRows", row_numbers: str | None = None) -> RowSelection | None:
        """Returns which stored rows of `other` stand for this table's stored rows, or None if the row counts differ."""
        are_both_cut = self.may_have_gaps and other.may_have_gaps and row_numbers != "stored"
        if self.stored == other.stored and not are_both_cut:
            return RowRange(0, other.stored)
        if self.is_known and other.is_known and self.count == other.count:
            for row in (self.staying - other.staying).first_rows(1):
                raise InputError(
                    f"{other.origin} has skipped its row {row:,} (counting from 0), but {self.origin} has that row: "
                    "mend it; bad_rows=missing keeps a bad row, and keep_columns a label with gaps"
                )
            return other.to_stored(self.staying)
        if self.stored == other.stored:
            raise InputError(
                f"the rows of the two tables cannot be lined up, since {self.describe()}, and {other.describe()}: "
                "give row_numbers=stored if the rows that are left are the same"
            )
        return None

    def has_same_gaps(self, other: "InputRows") -> bool:
        return (self.count, self.stored) == (other.count, other.stored) and not (
            self.count > self.stored and (self.staying - other.staying).first_rows(1)
        )

    def describe(self) -> str:
        if not self.is_known:
            return f"{self.origin} was binned with {self.settings} and does not record which rows were skipped"
        cause = self.settings or "bad_rows=skip or missing_label=skip"
        return f"{self.origin} lacks {self.count - self.stored:,} row(s) of its input, which {cause} dropped"

    def _stays(self, start: int, stop: int) -> np.ndarray:
        assert self.read_skipped is not None
        return ~self.read_skipped(start, stop)
