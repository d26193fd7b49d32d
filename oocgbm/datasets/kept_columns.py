"""A store's kept columns as labels, as weights, and as conditions on rows."""

import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from oocgbm.errors import InputError
from oocgbm.ingest.rows.labels import choose_classes, read_text_labels
from oocgbm.ingest.rows.row_columns import checked_row_column
from oocgbm.ingest.source import ColumnKind
from oocgbm.ingest.typed.values import as_names, as_numbers, kind_of
from oocgbm.progress import task
from oocgbm.selection import RowRange, RowSelection
from oocgbm.user_text import quote
from oocgbm_storage import Store

_MOST_BYTES_IN_MEMORY = 16 << 20
_EXACT_INTEGERS = 2.0**53

# A tuning loop parses a column once. They are kept outside the Datasets, which a file would make impossible to copy.
_PARSED: "weakref.WeakKeyDictionary[Store, dict[object, KeptNumbers]]" = weakref.WeakKeyDictionary()


class KeptNumbers:
    """A kept column as the label or the weight. Metrics read it every round, so it is parsed once, into a file."""

    def __init__(self, store: Store, name: str, role: str, known_classes: list[str], scratch: Path) -> None:
        self.classes: list[str] = []
        self._arguments = (store.path, name, role, known_classes)
        self._role, self._origin = role, f"{store.path}, column {quote(name)}"
        self._file = tempfile.SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY, dir=str(scratch))  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)
        self._places: dict[str, str] = {}
        self._has_words = False
        self._write(store, name, self._numbers)
        if self._has_words or (self._places and self._places.keys() <= set(known_classes)):
            self.classes = choose_classes(self._places, known_classes or None)
            self._write(store, name, self._class_numbers)

    @classmethod
    def of(cls, store: Store, name: str, role: str, known_classes: list[str], scratch: Path) -> "KeptNumbers":
        """`known_classes` are those of the training data's label, if this is a validation set's."""
        parsed, key = _PARSED.setdefault(store, {}), (name, role, *known_classes)
        if key not in parsed:
            parsed[key] = cls(store, name, role, known_classes, scratch)
        return parsed[key]

    def __reduce__(self) -> tuple[Callable[..., "KeptNumbers"], tuple[object, ...]]:
        """A worker parses the column for itself."""
        return _parse_again, self._arguments

    def checked_reader(self, rows: RowSelection) -> Callable[[int, int], np.ndarray]:
        """Only `rows` need a value. The others read as 0 where they have none."""
        for start, stop in rows.pieces():
            values = np.where(rows.mask(start, stop), self._read(start, stop), 0)
            for row in np.flatnonzero(np.isnan(values))[:1].tolist():
                raise InputError(
                    f"{self._place(start)(row)}: the {self._role} is missing; "
                    "rows=COLUMN!=NA chooses the rows that have one"
                )
            checked_row_column(self._role, values, self._place(start))

        def read(start: int, stop: int) -> np.ndarray:
            values = self._read(start, stop)
            return np.where(np.isfinite(values), values, 0)

        return read

    def _read(self, start: int, stop: int) -> np.ndarray:
        with self._lock:
            self._file.seek(8 * start)
            return np.frombuffer(self._file.read(8 * (stop - start)), np.float64)

    def _write(self, store: Store, name: str, parse: Callable[[pa.ChunkedArray, int], np.ndarray]) -> None:
        self._file.seek(0)
        for start, column in _pieces(store, name):
            self._file.write(parse(column, start).astype(np.float64).tobytes())

    def _place(self, start: int) -> Callable[[int], str]:
        return lambda row: f"{self._origin}, row {start + row:,} (counting from 0)"

    def _numbers(self, column: pa.ChunkedArray, start: int) -> np.ndarray:
        if self._role == "label" and kind_of(column.type) == ColumnKind.TEXT:
            return self._text_labels(column, start)
        numbers, is_unreadable = as_numbers(column)
        for row in [] if is_unreadable is None else np.flatnonzero(is_unreadable)[:1].tolist():
            raise InputError(f"{self._place(start)(row)}: the {self._role} {quote(str(column[row]))} is not a number")
        return numbers

    def _text_labels(self, column: pa.ChunkedArray, start: int) -> np.ndarray:
        """Words give 0, until all the column has shown which classes there are."""
        codes, texts = as_names(column)
        labels, given = np.full(len(codes), np.nan), np.flatnonzero(~np.isnan(codes))
        if len(given):
            place = self._place(start)
            labels[given], found = read_text_labels(texts, codes[given].astype(np.int64), lambda row: place(given[row]))
            self._has_words |= not found.are_numbers
            if len(self._places) < 3:
                self._places |= {text: place for text, place in found.places.items() if text not in self._places}
        return labels

    def _class_numbers(self, column: pa.ChunkedArray, start: int) -> np.ndarray:
        codes, texts = as_names(column)
        return _by_code([self.classes.index(text.lower()) for text in texts.to_pylist()], codes, np.nan)


def _parse_again(path: Path, name: str, role: str, known_classes: list[str]) -> KeptNumbers:
    return KeptNumbers(Store.open(path), name, role, known_classes, Path(tempfile.gettempdir()))


def equals(read: Callable[[int, int], np.ndarray], value: str, classes: list[str]) -> Callable[[int, int], np.ndarray]:
    """Which rows of a column of numbers hold `value`, which may also be one of a label's two classes."""
    number = classes.index(value.lower()) if value.lower() in classes else _number(value)
    return lambda start, stop: read(start, stop) == number


def kept_equals(store: Store, name: str, value: str) -> Callable[[int, int], np.ndarray]:
    """Which rows hold `value`, as text or as a number. Any spelling of missing finds the missing ones."""
    _check_readable(store, name)
    wanted = as_names(pa.array([value]))[1].to_pylist()
    number = _number(value)

    def matching(start: int, stop: int) -> np.ndarray:
        codes, texts = as_names(store.read_kept(name, start, stop))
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


def _pieces(store: Store, name: str) -> Iterator[tuple[int, pa.ChunkedArray]]:
    _check_readable(store, name)
    with task("Reading a kept column", store.rows) as bar:
        for start, stop in RowRange(0, store.rows).pieces():
            yield start, store.read_kept(name, start, stop)
            bar.advance(stop - start)


def _check_readable(store: Store, name: str) -> None:
    if kind_of(held := store.read_kept(name, 0, 0).type) == ColumnKind.UNREADABLE:
        raise InputError(f"{store.path}: the kept column {quote(name)} holds {held}, which is neither numbers nor text")
