"""A store's kept columns as labels, as weights, and as conditions on rows."""

import functools
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from oocgbm.binning.rows.row_columns import checked_row_column, is_listed, without_missing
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
_EXACT_INTEGERS = 2.0**53

_Pieces = Iterator[tuple[int, pa.ChunkedArray]]

# A tuning loop parses a column once. They are kept outside the Datasets, which a file would make impossible to copy.
_PARSED: "weakref.WeakKeyDictionary[Store, dict[object, KeptNumbers]]" = weakref.WeakKeyDictionary()


class KeptNumbers:
    """A kept column as the label or the weight. Metrics read it every round, so it is parsed once, into a file."""

    def __init__(
        self, store: Store, name: str, role: str, known_classes: list[str], scratch: Path, missing_values: Sequence[str]
    ) -> None:
        self._arguments = (store.path, name, role, known_classes, missing_values)
        self._role, self._origin = role, f"{store.path}, column {quote(name)}"
        self._remedy = "missing_label=skip trains on" if role == "label" else f"rows={name}!=NA chooses"
        self._file = tempfile.SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY, dir=str(scratch))  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)
        tally = LabelTally()
        self._write(_pieces(store, name, missing_values), functools.partial(self._numbers, tally))
        self.classes = tally.classes(known_classes) if tally.places else []
        if self.classes:
            self._write(_pieces(store, name, missing_values), self._class_numbers)

    @classmethod
    def of(
        cls,
        store: Store,
        name: str,
        role: str,
        known_classes: list[str],
        scratch: Path,
        missing_values: Sequence[str],
    ) -> "KeptNumbers":
        """`known_classes` are those of the training data's label, if this is a validation set's."""
        parsed, key = _PARSED.setdefault(store, {}), (name, role, tuple(known_classes), tuple(missing_values))
        if key not in parsed:
            parsed[key] = cls(store, name, role, known_classes, scratch, missing_values)
        return parsed[key]

    def __reduce__(self) -> tuple[Callable[..., "KeptNumbers"], tuple[object, ...]]:
        """A worker parses the column for itself."""
        return _parse_again, self._arguments

    def checked_reader(self, rows: RowSelection) -> Callable[[int, int], np.ndarray]:
        """Only `rows` need a value. The others read as 0 where they have none."""
        for start, stop in rows.row_ranges():
            values = np.where(rows.mask(start, stop), self.read(start, stop), 0)
            for row in np.flatnonzero(np.isnan(values))[:1].tolist():
                raise InputError(
                    f"{self._place(start)(row)}: the {self._role} is missing; {self._remedy} the rows that have one"
                )
            checked_row_column(self._role, values, self._place(start))

        def read(start: int, stop: int) -> np.ndarray:
            values = self.read(start, stop)
            return np.where(np.isfinite(values), values, 0)

        return read

    def rows_with_value(self, rows: RowSelection) -> RowSelection:
        def has_value(start: int, stop: int) -> np.ndarray:
            return rows.mask(start, stop) & ~np.isnan(self.read(start, stop))

        if not (chosen := RowRule(has_value, rows.start, rows.stop).compact()).count:
            raise InputError(f"{self._origin}: the {self._role} is missing in every row that is chosen")
        return chosen

    def read(self, start: int, stop: int) -> np.ndarray:
        """NaN where the value is missing."""
        with self._lock:
            self._file.seek(8 * start)
            return np.frombuffer(self._file.read(8 * (stop - start)), np.float64)

    def _write(self, pieces: _Pieces, parse: Callable[[pa.ChunkedArray, int], np.ndarray]) -> None:
        self._file.seek(0)
        for start, column in pieces:
            self._file.write(parse(column, start).astype(np.float64).tobytes())

    def _place(self, start: int) -> Callable[[int], str]:
        return lambda row: f"{self._origin}, row {start + row:,} (counting from 0)"

    def _numbers(self, tally: LabelTally, column: pa.ChunkedArray, start: int) -> np.ndarray:
        """Words give 0, until the whole column has shown which classes there are."""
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


def read_kept(store: Store, name: str, start: int, stop: int, missing_values: Sequence[str]) -> pa.ChunkedArray:
    """Rows of a kept column, with nulls for the store's missing values and for the run's `missing_values`."""
    return without_missing(store.read_kept(name, start, stop), _missing_in(store, name, missing_values))


def _missing_in(store: Store, name: str, given: Sequence[str]) -> list[str]:
    """A column that was appended later had `missing_values` of its own, and binning has applied those."""
    if name == store.binning.get("id_column"):
        return []
    is_original = name in store.binning.get("kept_numbers", {})
    return [*given, *(ColumnRecord.of_store(store).missing_values if is_original else ())]


def equals(read: Callable[[int, int], np.ndarray], value: str, classes: list[str]) -> Callable[[int, int], np.ndarray]:
    """Which rows of a column of numbers hold `value`, which may also be one of a label's classes."""
    if not len(as_names(pa.array([value]))[1]):
        return lambda start, stop: np.isnan(read(start, stop))
    number = classes.index(value.lower()) if value.lower() in classes else _number(value)
    return lambda start, stop: read(start, stop) == number


def kept_equals(store: Store, name: str, value: str, missing_values: Sequence[str]) -> Callable[[int, int], np.ndarray]:
    """Which rows hold `value`, as text or as a number. Any spelling of missing finds the missing ones."""
    _check_readable(store, name)
    is_missing = is_listed(pa.array([value]), _missing_in(store, name, missing_values))[0]
    wanted = [] if is_missing else as_names(pa.array([value]))[1].to_pylist()
    number = _number(value)

    def matching(start: int, stop: int) -> np.ndarray:
        codes, texts = as_names(read_kept(store, name, start, stop, missing_values))
        matches = np.array([text in wanted for text in texts.to_pylist()], bool)
        # Long ids that differ can be one double.
        if abs(number) < _EXACT_INTEGERS:
            matches |= as_numbers(texts)[0] == number
        return _by_code(matches, codes, not wanted)

    return matching


def _number(text: str) -> float:
    return float(as_numbers(pa.array([text]))[0][0])


def _by_code(values: np.ndarray | list[int], codes: np.ndarray, missing: float) -> np.ndarray:
    return np.append(values, missing)[np.nan_to_num(codes, nan=-1).astype(np.int64)]


def _pieces(store: Store, name: str, missing_values: Sequence[str]) -> _Pieces:
    _check_readable(store, name)
    with task("Reading a kept column", store.rows) as bar:
        for start, stop in RowRange(0, store.rows).row_ranges():
            yield start, read_kept(store, name, start, stop, missing_values)
            bar.advance(stop - start)


def _check_readable(store: Store, name: str) -> None:
    if kind_of(held := store.read_kept(name, 0, 0).type) == ColumnKind.UNREADABLE:
        raise InputError(f"{store.path}: the kept column {quote(name)} holds {held}, which is neither numbers nor text")
