"""Reads a store's kept columns (stored unbinned, by `keep_columns`), and parses one to serve as label or weight."""

import functools
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from oocgbm.binning.rows.row_columns import checked_row_column, without_missing
from oocgbm.columns.labels import LabelTally, class_numbers, read_text_labels
from oocgbm.errors import InputError
from oocgbm.model.column_record import ColumnRecord
from oocgbm.readers.source import ColumnKind
from oocgbm.readers.values.arrow_columns import as_names, as_numbers, kind_of
from oocgbm.runtime.progress import task
from oocgbm.runtime.user_text import quote
from oocgbm.selection import RowRange, RowRule, RowSelection
from oocgbm_storage import Store

_MOST_BYTES_IN_MEMORY = 16 << 20

KeptReader = Callable[[int, int], pa.ChunkedArray]


class KeptNumbers:
    """A store's kept column `name`, parsed to numbers to serve in the `role` of "label", "weight" or "event".

    Metrics read it every round, so it is parsed once, to a temporary file. For a validation set, `known_classes` are
    the class names of the training data.
    """

    def __init__(
        self, store: Store, name: str, role: str, known_classes: list[str], scratch: Path, missing_values: Sequence[str]
    ) -> None:
        self._arguments = (store.path, name, role, known_classes, missing_values)
        self._role, self._origin = role, f"{store.path}, column {quote(name)}"
        self._remedy = "missing_label=skip trains on" if role in ("label", "event") else f"rows={name}!=NA chooses"
        self._file = tempfile.SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY, dir=str(scratch))  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)
        tally, read = LabelTally(), kept_reader(store, name, missing_values)
        self._write(read, store.rows, functools.partial(self._numbers, tally))
        self.classes = tally.classes(known_classes) if tally.places else []
        if self.classes:
            self._write(read, store.rows, self._class_numbers)

    def __reduce__(self) -> tuple[Callable[..., "KeptNumbers"], tuple[object, ...]]:
        """Pickle only the arguments, so that a worker parses the column for itself."""
        return _parse_again, self._arguments

    def checked_reader(self, rows: RowSelection) -> Callable[[int, int], np.ndarray]:
        """Refuse a missing or invalid value in `rows`. Return a reader of the column that gives 0 for NaN or inf."""
        for start, stop in rows.row_ranges():
            values = np.where(rows.mask(start, stop), self.read(start, stop), 0)
            for row in np.flatnonzero(np.isnan(values))[:1].tolist():
                raise InputError(
                    f"{self._place(start)(row)}: the {self._role} is missing; {self._remedy} the rows that have one"
                )
            for row in np.flatnonzero((values != 0) & (values != 1))[:1].tolist() if self._role == "event" else ():
                raise InputError(
                    f"{self._place(start)(row)}: the event is {values[row]:g}; expected 1, or 0 for a censored time"
                )
            checked_row_column(self._role, values, self._place(start))

        def read(start: int, stop: int) -> np.ndarray:
            values = self.read(start, stop)
            return np.where(np.isfinite(values), values, 0)

        return read

    def rows_with_value(self, rows: RowSelection) -> RowSelection:
        """Return those of `rows` whose value is not missing. Raise InputError if there are none."""
        has_value = RowRule(lambda start, stop: ~np.isnan(self.read(start, stop)), rows.start, rows.stop)
        if not (chosen := (rows & has_value).compact()).count:
            raise InputError(f"{self._origin}: the {self._role} is missing in every row that is chosen")
        return chosen

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return the values of the rows [start, stop), with NaN where one is missing."""
        with self._lock:
            self._file.seek(8 * start)
            return np.frombuffer(self._file.read(8 * (stop - start)), np.float64)

    def _write(self, read: KeptReader, rows: int, parse: Callable[[pa.ChunkedArray, int], np.ndarray]) -> None:
        self._file.seek(0)
        with task("Reading a kept column", rows) as bar:
            for start, stop in RowRange(0, rows).row_ranges():
                self._file.write(parse(read(start, stop), start).astype(np.float64).tobytes())
                bar.advance(stop - start)

    def _place(self, start: int) -> Callable[[int], str]:
        return lambda row: f"{self._origin}, row {start + row:,} (counting from 0)"

    def _numbers(self, tally: LabelTally, column: pa.ChunkedArray, start: int) -> np.ndarray:
        """Parse `column`, which begins at row `start`, as numbers. Class names are noted in `tally`, and give 0."""
        if self._role == "label" and kind_of(column.type) == ColumnKind.TEXT:
            codes, texts = as_names(column)
            labels, found = read_text_labels(texts, codes, self._place(start))
            tally.add(found.places)
            return labels
        numbers, is_unreadable = as_numbers(column)
        for row in [] if is_unreadable is None else np.flatnonzero(is_unreadable)[:1].tolist():
            raise InputError(f"{self._place(start)(row)}: the {self._role} {quote(str(column[row]))} is not a number")
        return numbers

    def _class_numbers(self, column: pa.ChunkedArray, start: int) -> np.ndarray:
        codes, texts = as_names(column)
        found = read_text_labels(texts, codes, self._place(start))[1]
        return class_numbers(found.places, found.codes, self.classes)


def _parse_again(path: Path, name: str, role: str, known: list[str], missing_values: Sequence[str]) -> KeptNumbers:
    return KeptNumbers(Store.open(path), name, role, known, Path(tempfile.gettempdir()), missing_values)


def kept_reader(store: Store, name: str, missing_values: Sequence[str]) -> KeptReader:
    """Return a reader of the kept column `name`. The store's missing values and `missing_values` read as null."""
    if kind_of(dtype := store.read_kept(name, 0, 0).type) == ColumnKind.UNREADABLE:
        raise InputError(
            f"{store.path}: the kept column {quote(name)} holds {dtype}, which is neither numbers nor text"
        )
    missing = kept_missing_values(store, name, missing_values)
    return lambda start, stop: without_missing(store.read_kept(name, start, stop), missing)


def kept_missing_values(store: Store, name: str, of_run: Sequence[str]) -> list[str]:
    """Return the texts that mean missing in the kept column `name`: `of_run` and the store's, but none for the ids."""
    if name == store.binning.get("id_column"):
        return []
    # A column that was appended later had its own `missing_values`, which binning has already applied.
    is_original = name in store.binning.get("kept_numbers", {})
    return [*of_run, *(ColumnRecord.of_store(store).missing_values if is_original else ())]
