"""LightGBM's side files: DATA.weight, DATA.query, DATA.init and DATA.position, beside each file of a table."""

import codecs
import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import xxhash

from oocgbm.binning.rows.row_columns import checked_row_column
from oocgbm.errors import InputError
from oocgbm.files.shard_names import SUFFIXES
from oocgbm.readers.folders.paths import may_have_side_files
from oocgbm.readers.source import reading_file
from oocgbm.runtime.user_text import quote
from oocgbm_storage.locations import Location

_CHUNK_BYTES = 1 << 20
_FIRST_NAMED_POSITION = 1 << 52


class SideFiles:
    """The side files of one `role`, such as weights. `rows` has each data file's row count, skipped rows included."""

    def __init__(self, role: str, paths: Sequence[Location], rows: Mapping[str, int]) -> None:
        self._role = role
        paths = list(filter(may_have_side_files, paths))
        readings = Counter(paths)
        shards = [
            (path.with_name(path.name + SUFFIXES[role]), rows.get(str(path), 0) // readings[path]) for path in paths
        ]
        self.found = [(side, count) for side, count in shards if side.is_file()]  # with their data's rows
        for side, count in shards:
            if self.found and count and not side.is_file():
                raise InputError(f"{side} is missing, but {self.found[0][0]} exists; each file needs one, or none")

    def __str__(self) -> str:
        return f"{self.found[0][0]}" + (f" and {len(self.found) - 1:,} more" if len(self.found) > 1 else "")

    def row_values(self) -> Iterator[np.ndarray]:
        """Yields the files' weights or positions, or their initial scores as `[rows, classes]`, a chunk at a time."""
        width = None if self._role == "init_score" else 1
        for path, rows in self.found:
            count = 0
            for values, lines in _read_positions(path) if self._role == "position" else _read_numbers(path, width):
                width, count = values.shape[1], count + len(values)
                checked_row_column(self._role, values, lambda row: f"{path}, line {lines[row]}")  # noqa: B023
                if count <= rows:
                    yield values if self._role == "init_score" else values[:, 0]
            if count != rows:
                raise InputError(f"{path} has {count:,} lines, but {path.with_suffix('')} has {rows:,} rows")

    def query_sizes(self) -> np.ndarray:
        chunks = [np.empty(0, np.int64)]
        for path, rows in self.found:
            total = 0
            for values, lines in _read_numbers(path, 1):
                sizes = values[:, 0]
                for row in np.flatnonzero(~((sizes >= 0) & (sizes < 2**53) & (sizes == np.floor(sizes))))[:1]:
                    raise InputError(f"{path}, line {lines[row]}: {sizes[row]:g} is not a query's number of rows")
                chunks.append(sizes.astype(np.int64))
                total += int(sizes.sum())
            if total != rows:
                raise InputError(f"the queries of {path} have {total:,} rows, but {path.with_suffix('')} has {rows:,}")
        return np.concatenate(chunks)


def _read_texts(path: Location) -> Iterator[bytes]:
    """Yields a side file in chunks of whole lines."""
    with reading_file(path), path.open("rb") as file:
        if file.read(len(codecs.BOM_UTF8)) != codecs.BOM_UTF8:
            file.seek(0)
        while chunk := file.read(_CHUNK_BYTES):
            rest = file.readline(_CHUNK_BYTES)
            if len(rest) == _CHUNK_BYTES:
                raise InputError(f"{path} has a line of over {_CHUNK_BYTES:,} bytes; expected a line for each row")
            yield chunk + rest


def _read_numbers(path: Location, width: int | None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields a side file in chunks: a float64 array with `width` numbers for each non-blank line, and line numbers."""
    next_line = 1
    for text in _read_texts(path):
        counts = np.fromiter(map(len, map(bytes.split, text.splitlines())), np.int64)
        lines, next_line = np.flatnonzero(counts) + next_line, next_line + len(counts)
        counts = counts[counts > 0]
        if len(counts) == 0:
            continue
        width = width or int(counts[0])
        for row in np.flatnonzero(counts != width)[:1]:
            raise InputError(f"{path}, line {lines[row]}: expected {width} number(s), but found {counts[row]}")
        yield _parse(path, text.split(), np.repeat(lines, width)).reshape(-1, width), lines


def _read_positions(path: Location) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields a file of positions as `_read_numbers` would. As in LightGBM, any text can name a position."""
    next_line = 1
    for text in _read_texts(path):
        words = text.splitlines()
        numbers = {word: _position_of(word.strip()) for word in set(words)}
        values = np.fromiter(map(numbers.__getitem__, words), np.float64)
        if len(filled := np.flatnonzero(~np.isnan(values))):
            yield values[filled, None], filled + next_line
        next_line += len(words)


def _position_of(word: bytes) -> float:
    """Returns a whole number as it is, and NaN for a blank. A name gets a hash, which all shards and appends share."""
    with contextlib.suppress(ValueError):
        if (number := float(word)).is_integer() and abs(number) < _FIRST_NAMED_POSITION:
            return number
    return _FIRST_NAMED_POSITION + xxhash.xxh3_64_intdigest(word) % _FIRST_NAMED_POSITION if word else np.nan


def _parse(path: Location, fields: list[bytes], lines: np.ndarray) -> np.ndarray:
    unread = iter(fields)
    try:
        return np.fromiter(map(float, unread), np.float64)
    except ValueError:
        bad = len(fields) - len(list(unread)) - 1
        field = quote(fields[bad].decode(errors="replace"))
        raise InputError(f"{path}, line {lines[bad]}: {field} is not a number; a side file has no header") from None
