"""Reads a store's kept columns (stored unbinned, by `keep_columns`), and parses one to serve as label or weight."""

import functools
import math
import re
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from oocgbm.binning.rows.row_columns import checked_row_column, without_missing
from oocgbm.columns.labels import LabelTally, class_numbers, read_text_labels
from oocgbm.errors import InputError, ParameterError
from oocgbm.model.column_record import ColumnRecord
from oocgbm.readers.source import ColumnKind
from oocgbm.readers.values.arrow_columns import as_names, as_numbers, kind_of
from oocgbm.runtime.progress import task
from oocgbm.runtime.resources import format_bytes
from oocgbm.runtime.user_text import quote
from oocgbm.selection import RowRange, RowRule, RowSelection
from oocgbm_storage import Names, Store

_MOST_BYTES_IN_MEMORY = 16 << 20
_NAMED, _BYTES_PER_NAME = ("fold", "group"), 160
# As a float, such a text would lose its leading zeros or its last digits.
_CODE = re.compile(r"0\d+|-?\d{16,}")

KeptReader = Callable[[int, int], pa.ChunkedArray]


class KeptNumbers:
    """A store's kept column `name`, parsed to numbers to serve in the `role` of "label", "weight", "event" or the like.

    Metrics read it every round, so it is parsed once, to a temporary file. For a validation set, `known_classes` are
    the class names of the training data. A "fold" or "group" is its index in `names`, which must fit `memory`.
    """

    def __init__(
        self,
        store: Store,
        name: str,
        role: str,
        known_classes: list[str],
        missing_values: Sequence[str],
        scratch: Path,
        memory: float = math.inf,
    ) -> None:
        self._arguments = (store.path, name, role, known_classes, missing_values)
        self._role, self._origin = role, f"{store.path}, column {quote(name)}"
        self._remedy = "missing_label=skip trains on" if role in ("label", "event") else f"rows={name}!=NA chooses"
        self._file = tempfile.SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY, dir=str(scratch))  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)
        tally, read = LabelTally(), kept_reader(store, name, missing_values)
        indices: dict[str, int] = {}
        parse = (
            functools.partial(self._indices, indices, memory)
            if role in _NAMED
            else functools.partial(self._numbers, tally)
        )
        self._write(read, store.rows, parse)
        self.names = Names.of(indices)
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

    def move_to_disk(self) -> None:
        with self._lock:
            self._file.rollover()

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

    def _indices(self, indices: dict[str, int], memory: float, column: pa.ChunkedArray, start: int) -> np.ndarray:
        codes, texts = as_names(column)
        by_code = np.array([*(indices.setdefault(text, len(indices)) for text in texts.to_pylist()), np.nan])
        if (needed := _BYTES_PER_NAME * len(indices)) > memory:
            raise ParameterError(
                f"host_memory is {format_bytes(int(memory))}, but {self._origin} has {len(indices):,} or more "
                f"{self._role}s, which take {format_bytes(needed)}"
            )
        return by_code[np.nan_to_num(codes, nan=-1).astype(np.int64)]

    def _class_numbers(self, column: pa.ChunkedArray, start: int) -> np.ndarray:
        codes, texts = as_names(column)
        found = read_text_labels(texts, codes, self._place(start))[1]
        return class_numbers(found.places, found.codes, self.classes)


def _parse_again(path: Path, name: str, role: str, known: list[str], missing_values: Sequence[str]) -> KeptNumbers:
    return KeptNumbers(Store.open(path), name, role, known, missing_values, Path(tempfile.gettempdir()))


def kept_reader(store: Store, name: str, missing_values: Sequence[str]) -> KeptReader:
    """Return a reader of the kept column `name`. The store's missing values and `missing_values` read as null."""
    if kind_of(dtype := store.read_kept(name, 0, 0).type) == ColumnKind.UNREADABLE:
        raise InputError(
            f"{store.path}: the kept column {quote(name)} holds {dtype}, which is neither numbers nor text"
        )
    missing = kept_missing_values(store, name, missing_values)
    return lambda start, stop: without_missing(store.read_kept(name, start, stop), missing)


def kept_values(
    store: Store, name: str, rows: RowSelection, missing_values: Sequence[str], as_text: bool
) -> np.ndarray:
    """Return the kept column `name` in `rows`, as `Dataset.get_column` describes it."""
    if name not in store.kept_names:
        raise InputError(f"{quote(name)} is not a kept column: the data {describe_kept(store)}")
    missing, parts = kept_missing_values(store, name, missing_values), []
    for start, stop in rows.row_ranges():
        parts += without_missing(store.read_kept(name, start, stop).filter(rows.mask(start, stop)), missing).chunks
    column = pa.chunked_array(parts, store.read_kept(name, 0, 0).type if not parts else None)
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if kind_of(column.type) == ColumnKind.TEXT and not as_text and name != store.binning.get("id_column"):
        (numbers, is_word), names = as_numbers(column, expected=ColumnKind.NUMBER), as_names(column)[1].to_pylist()
        if not (np.any(is_word) or any(map(_CODE.fullmatch, names))):
            return numbers
    return column.to_numpy().copy()


def describe_kept(store: Store) -> str:
    names = ", ".join(map(quote, store.kept_names[:10])) + ", ..." * (len(store.kept_names) > 10)
    return f"keeps only {names}" if names else "keeps no columns (keep_columns)"


def kept_missing_values(store: Store, name: str, of_run: Sequence[str]) -> list[str]:
    """Return the texts that mean missing in the kept column `name`: `of_run` and the store's, but none for the ids."""
    if name == store.binning.get("id_column"):
        return []
    # A column that was appended later had its own `missing_values`, which binning has already applied.
    is_original = name in store.binning.get("kept_numbers", {})
    return [*of_run, *(ColumnRecord.of_store(store).missing_values if is_original else ())]
