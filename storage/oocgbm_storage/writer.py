"""Writes a new store from packed bins and row columns."""

import contextlib
import json
import operator
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from oocgbm_storage.array_writer import ArrayWriter
from oocgbm_storage.errors import StoreError
from oocgbm_storage.feature_file import encode_features
from oocgbm_storage.features import GROUP_BYTES, FeatureTable
from oocgbm_storage.kept import KeptWriter
from oocgbm_storage.layout import Layout, bin_layouts, choose_block_rows, column_layout
from oocgbm_storage.manifest import Manifest, RowSegment
from oocgbm_storage.store import Store
from oocgbm_storage.transaction import Transaction

_QUERY_SIZES = "query_sizes"
# Below this many bytes a strip, threads spend longer passing the GIL around than they save.
_LEAST_THREADED_BYTES = 4 << 10


class StoreWriter:
    """A context manager. Nothing is a store until `commit`, and leaving without it removes the partial work.

    Calls may come from several threads, and are served one at a time.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        features: FeatureTable,
        rows: int,
        *,
        chunk_rows: int | None = None,
        chunk_features: int | None = None,
        binning: Mapping[str, Any],
        overwrite: bool = False,
        threads: int = 4,
    ) -> None:
        for name, number in {"rows": rows, "chunk_rows": chunk_rows, "chunk_features": chunk_features}.items():
            if number is not None and number < 1:
                raise StoreError(f"cannot write a store at {os.fspath(path)}: {name} must be at least 1, not {number}")
        self._rows = operator.index(rows)
        self._groups = len(features.group_widths)
        self._binning = json.loads(json.dumps(dict(binning), allow_nan=False))
        self._block_rows = int(choose_block_rows(self._rows, int(features.group_widths.sum()), chunk_rows))
        self._columns: dict[str, ArrayWriter] = {}
        self._kept: dict[str, KeptWriter] = {}
        self._one_at_a_time = threading.RLock()
        self._pool = ThreadPoolExecutor(max(1, threads), thread_name_prefix="oocgbm-write")
        segments = features.segments()
        tile_features = None if chunk_features is None else operator.index(chunk_features)
        layouts = [bin_layouts(segment, self._rows, self._block_rows, tile_features) for segment in segments]
        self._transaction = transaction = Transaction(path, overwrite)
        with self._working():
            self._check_room([layout for some in layouts for layout in some])
            self._bins = [[ArrayWriter(transaction, "bins", layout) for layout in some] for some in layouts]
            self._feature_files = [
                transaction.write_arrow("features", len(segment), encode_features(segment)) for segment in segments
            ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._close()

    def write_bins(self, first_row: int, first_group: int, packed: np.ndarray) -> None:
        """Writes uint8 [groups, rows, 32], where narrow groups are padded. Each group's rows must come in order."""
        with self._working():
            if packed.dtype != np.uint8 or packed.ndim != 3 or packed.shape[2] != GROUP_BYTES:
                raise ValueError(f"packed bins must be uint8 [groups, rows, 32], not {packed.dtype} {packed.shape}")
            if not 0 <= first_group <= self._groups - len(packed):
                raise ValueError(f"groups {first_group} to {first_group + len(packed)} are not among {self._groups}")
            jobs: list[Callable[[], None]] = []
            for start, array in self._bin_arrays():
                low, high = max(first_group, start), min(first_group + len(packed), start + array.layout.groups)
                if low < high:
                    piece = packed[low - first_group : high - first_group, :, : array.layout.width]
                    _check_rows("bins", array, low - start, first_row, piece)
                    jobs += array.plan(int(first_row), int(low - start), piece)
            self._run(jobs, min(packed.shape[1], self._block_rows) * GROUP_BYTES)

    def write_column(self, name: str, first_row: int, values: ArrayLike) -> None:
        """Writes the next rows of a float64 column, [rows] or [rows, K]. "query_sizes" is int64, and comes whole."""
        with self._working():
            dtype = np.dtype("<i8" if name == _QUERY_SIZES else "<f8")
            column = np.ascontiguousarray(values, dtype)
            if column.ndim > 2 or 0 in column.shape[1:]:
                raise ValueError(f"column {name!r} must have the shape [rows] or [rows, K], not {column.shape}")
            if name == _QUERY_SIZES and (column.ndim != 1 or column.sum() != self._rows or column.min() < 1):
                raise ValueError(f"{name} must be positive and add up to the {self._rows} rows")
            if name not in self._columns:
                shape = column.shape if name == _QUERY_SIZES else (self._rows, *column.shape[1:])
                layout = column_layout(dtype.name, shape, self._block_rows)
                self._columns[name] = ArrayWriter(self._transaction, "column", layout)
            array = self._columns[name]
            if column.shape[1:] != array.layout.shape[1:]:
                raise ValueError(f"column {name!r} has the shape {array.layout.shape}; {column.shape} does not fit")
            piece = column.reshape(-1).view(np.uint8).reshape(1, len(column), array.layout.width)
            _check_rows(f"column {name!r}", array, 0, first_row, piece)
            self._run(array.plan(int(first_row), 0, piece), piece.nbytes)

    def write_kept(self, name: str, values: Any) -> None:
        """Writes the next rows of a kept column, from an Arrow array."""
        with self._working():
            self._kept.setdefault(name, KeptWriter(self._transaction.write_arrow)).add(values)

    def commit(self) -> Store:
        """Makes everything durable, then puts the manifest in place."""
        with self._working():
            for start, array in self._bin_arrays():
                self._check_complete(f"group {start + array.rows_written.argmin()}", array)
            for name, array in self._columns.items():
                self._check_complete(f"column {name!r}", array)
            segment = RowSegment(
                self._rows,
                self._block_rows,
                [[array.finish() for array in arrays] for arrays in self._bins],
                {name: self._columns[name].finish() for name in sorted(self._columns)},
                {name: writer.finish() for name, writer in self._kept.items()},
            )
            manifest = self._transaction.commit(Manifest(self._binning, self._feature_files, [segment]))
            self._close()
            return Store(self._transaction.folder, manifest)

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        """After any failure the files are in an unknown state, so the writer gives up."""
        with self._one_at_a_time:
            if self._transaction.closed:
                raise StoreError(f"the writer of {self._transaction.folder.path} has finished or failed")
            try:
                yield
            except BaseException:
                self._close()
                raise

    def _close(self) -> None:
        with self._one_at_a_time:
            self._pool.shutdown(cancel_futures=True)
            self._transaction.close()

    def _bin_arrays(self) -> Iterator[tuple[int, ArrayWriter]]:
        """Each array of bins, after the number of its first group."""
        start = 0
        for arrays in self._bins:
            for array in arrays:
                yield start, array
                start += array.layout.groups

    def _run(self, jobs: Sequence[Callable[[], None]], strip_bytes: int) -> None:
        threaded = len(jobs) > 1 and strip_bytes >= _LEAST_THREADED_BYTES
        for _ in self._pool.map(operator.call, jobs) if threaded else map(operator.call, jobs):
            pass

    def _check_room(self, layouts: Sequence[Layout]) -> None:
        folder = self._transaction.folder
        needed, free = sum(layout.groups * layout.rows * layout.width for layout in layouts), folder.free_bytes()
        if free is not None and needed > free:
            raise StoreError(
                f"no space for a store at {folder.path}: its bins take {needed:,} bytes, and {free:,} are free"
            )

    def _check_complete(self, what: str, array: ArrayWriter) -> None:
        written, rows = int(array.rows_written.min()), array.layout.rows
        if written < rows:
            raise StoreError(f"cannot finish {self._transaction.folder.path}: {what} has {written:,} of {rows:,} rows")


def _check_rows(what: str, array: ArrayWriter, first_group: int, first_row: int, piece: np.ndarray) -> None:
    written = array.rows_written[first_group : first_group + len(piece)]
    for expected in written[written != first_row][:1]:
        raise ValueError(f"the rows of {what} must come in order: expected row {expected}, not {first_row}")
    if first_row + piece.shape[1] > array.layout.rows:
        raise ValueError(f"{first_row + piece.shape[1]} rows of {what} do not fit in {array.layout.rows}")
