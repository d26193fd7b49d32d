"""The rows that bin edges are made from.

Every row has a key, a hash of the seed and its number. The sample is the rows with the smallest keys, so it does not
depend on how the table is cut into shards and batches, and it can be drawn before the number of rows is known.
"""

import contextlib
import dataclasses
import itertools
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from oocgbm.errors import InputError
from oocgbm_kernels.cpu.threads import compiled
from oocgbm_storage import StoreError
from oocgbm_storage.locations import Location
from oocgbm_storage.remote.path import RemotePath

_ROWS_HASHED_AT_ONCE = 1 << 18
_LARGEST_KEY = np.uint64(2**64 - 1)


@compiled
def _find_keys(seed: np.uint64, first_row: int, limit: np.uint64, rows: np.ndarray, keys: np.ndarray) -> int:
    """Hashes `len(rows)` row numbers from `first_row` on into keys, by SplitMix64, and keeps those up to `limit`.

    Writes the kept rows' offsets into `rows` and their keys into `keys`, and returns how many there are.
    """
    found = 0
    for row in range(len(rows)):
        key = seed + np.uint64(first_row + row + 1) * np.uint64(0x9E3779B97F4A7C15)
        key = (key ^ (key >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        key = (key ^ (key >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        key ^= key >> np.uint64(31)
        if key <= limit:
            rows[found], keys[found] = row, key
            found += 1
    return found


class RowPicker:
    """Picks candidates for a sample of the `size` rows with the smallest hashes (keys): those with a key <= `limit`."""

    def __init__(self, size: int, seed: int) -> None:
        self.size = size
        self.limit = _LARGEST_KEY
        self._seed = np.uint64(seed % 2**64)
        self._rows_known = 0
        self._keys: list[np.ndarray] = []
        self._key_count = 0

    def extend(self, rows: int) -> None:
        """Notes that the table has at least `rows` rows. That lowers `limit`, so fewer rows are picked in vain."""
        if rows <= self._rows_known:  # Nothing changes then, so threads whose rows are known can share a picker.
            return
        for start in range(self._rows_known, rows, _ROWS_HASHED_AT_ONCE):
            self._keys.append(self.pick(start, min(_ROWS_HASHED_AT_ONCE, rows - start))[1])
            self._key_count += len(self._keys[-1])
            if self._key_count > self.size + self.size // 8:
                self.settle()
        self._rows_known = rows

    def settle(self) -> None:
        """Lowers `limit` to the largest key in the sample of the rows known so far, so that just `size` rows pass."""
        if self._key_count > self.size:
            smallest = np.partition(np.concatenate(self._keys), self.size - 1)[: self.size].copy()
            self._keys, self._key_count, self.limit = [smallest], self.size, smallest[-1]

    def pick(self, first_row: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Of `count` rows from `first_row` on, returns the offsets of those that may be sampled, and their keys."""
        rows, keys = np.empty(count, np.int64), np.empty(count, np.uint64)
        found = _find_keys(self._seed, first_row, self.limit, rows, keys)
        return rows[:found].copy(), keys[:found].copy()


@dataclasses.dataclass(slots=True)
class _Chunk:
    """The rows that were picked for the sample from one batch, which holds a range of the columns."""

    first_column: int
    stop_column: int
    keys: np.ndarray
    dtype: np.dtype
    values: np.ndarray | None  # [columns, rows], or None once spilled
    path: Path | None = None  # of the file that it was spilled to, if that has a name
    offset: int = 0


class Sample:
    """The rows that were picked to make bin edges from: up to `memory` bytes in memory, and the rest in a file.

    The file is a temporary one in the folder `scratch`. With `is_named`, the file is `scratch` itself, and another
    `Sample` can take it over with `add_record`.
    """

    def __init__(self, picker: RowPicker, memory: int, scratch: Path, *, is_named: bool = False) -> None:
        self.picker = picker
        self.dtype = np.dtype(np.float32)  # until float64 values are added
        self._room = memory
        self._scratch, self._is_named = scratch, is_named
        self._file: IO[bytes] | None = None
        self._file_lock = threading.Lock()
        self._chunks: list[_Chunk] = []

    def add(self, first_column: int, keys: np.ndarray, values: np.ndarray) -> None:
        """Adds picked rows. `values` is `[columns, rows]`, from `first_column` on, and `keys` are the rows' hashes."""
        chunk = _Chunk(first_column, first_column + len(values), keys, values.dtype, values)
        self.dtype = np.promote_types(self.dtype, values.dtype)
        if values.nbytes <= self._room:
            self._room -= values.nbytes
        else:
            chunk.values, chunk.offset = None, self._spill(values)
        self._chunks.append(chunk)

    def to_record(self) -> list[dict[str, Any]]:
        """Returns where each chunk lies in the named file, for another `Sample`'s `add_record`. All must be on disk."""
        return [
            {
                "columns": [chunk.first_column, chunk.stop_column],
                "keys": chunk.keys,
                "type": chunk.dtype.str,
                "offset": chunk.offset,
            }
            for chunk in self._chunks
        ]

    def add_record(self, record: list[dict[str, Any]], path: Location) -> None:
        if isinstance(path, RemotePath):
            return self._fetch(record, path) if record else None
        for entry in record:
            (first, stop), dtype = entry["columns"], np.dtype(entry["type"])
            self._chunks.append(_Chunk(first, stop, entry["keys"].copy(), dtype, None, path, entry["offset"]))
            self.dtype = np.promote_types(self.dtype, dtype)

    def finish(self, table_rows: int) -> None:
        """Fixes the final sample, now that the table's size is known. Surplus rows that were picked early drop out."""
        self.rows = min(self.picker.size, table_rows)
        self.picker.extend(table_rows)
        self.picker.settle()
        self._chunks = [chunk for chunk in self._chunks if chunk.keys.min() <= self.picker.limit]

    def read_columns(self, first: int, out: np.ndarray) -> None:
        """Fills `out`, `[columns, rows]`, with the sample's columns from `first` on, in any row order. Thread-safe."""
        filled = np.zeros(len(out), np.int64)
        for chunk, start, stop, values in self._read(first, first + len(out)):
            kept = chunk.keys <= self.picker.limit
            if not kept.all():
                values = values.compress(kept, axis=1)
            # Parts may be cut into different runs of columns, but a part is complete before the next begins.
            at = filled[start - first]
            out[start - first : stop - first, at : at + values.shape[1]] = values
            filled[start - first : stop - first] += values.shape[1]

    def close(self) -> None:
        self._chunks = []
        if self._file is not None:
            with contextlib.suppress(OSError):  # Closing fails only after a failed write, which was reported.
                self._file.close()

    def _fetch(self, record: list[dict[str, Any]], path: RemotePath) -> None:
        """Add another `Sample`'s rows from its file `path` in object storage, where `record` says that they lie.

        They are all read now, since reading on demand would take many requests. `record` comes from `to_record`.
        """
        with path.open() as file:
            for entry in record:
                (first, stop), keys = entry["columns"], entry["keys"].copy()
                values = np.empty((stop - first, len(keys)), entry["type"])
                file.seek(entry["offset"])
                if file.readinto(values.data) != values.nbytes:
                    raise StoreError(f"{path} is damaged: it is too short")
                self.add(first, keys, values)

    def _spill(self, values: np.ndarray) -> int:
        try:
            if self._file is None and self._is_named:
                self._file = self._scratch.open("xb")
            elif self._file is None:
                self._file = tempfile.TemporaryFile(prefix="oocgbm-sample-", dir=self._scratch)  # noqa: SIM115
            offset = self._file.tell()
            self._file.write(values.data)
            self._file.flush()
        except OSError as error:
            if self._is_named:
                raise StoreError(f"cannot write {self._scratch}: {error.strerror}") from error
            raise InputError(
                f"cannot keep the sample in {self._scratch}: {error.strerror}; set scratch_dir or raise host_memory"
            ) from None
        return offset

    def _read(self, first: int, stop: int) -> Iterator[tuple[_Chunk, int, int, np.ndarray]]:
        """Yields (chunk, low, high, values) for each chunk that overlaps columns `first:stop`, at `low:high`."""
        wanted = (chunk for chunk in self._chunks if chunk.first_column < stop and first < chunk.stop_column)
        for path, chunks in itertools.groupby(wanted, lambda chunk: chunk.path):
            with path.open("rb") if path else contextlib.nullcontext(self._file) as file:
                for chunk in chunks:
                    low, high = max(first, chunk.first_column), min(stop, chunk.stop_column)
                    if chunk.values is not None:
                        yield chunk, low, high, chunk.values[low - chunk.first_column : high - chunk.first_column]
                        continue
                    assert file is not None
                    column_bytes = len(chunk.keys) * chunk.dtype.itemsize
                    with contextlib.nullcontext() if path else self._file_lock:
                        file.seek(chunk.offset + (low - chunk.first_column) * column_bytes)
                        data = file.read((high - low) * column_bytes)
                    yield chunk, low, high, np.frombuffer(data, chunk.dtype).reshape(high - low, -1)
