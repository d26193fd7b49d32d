"""Writes a new store from its bins and the columns that go with them, such as labels and weights."""

import contextlib
import dataclasses
import functools
import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from oocgbm_storage.array_writer import ArrayWriter
from oocgbm_storage.bin_files import WrittenTile
from oocgbm_storage.bin_writer import USUAL_MEMORY
from oocgbm_storage.errors import StoreError, suppress_damage
from oocgbm_storage.feature_file import read_features
from oocgbm_storage.features import FeatureTable
from oocgbm_storage.kept import KeptWriter
from oocgbm_storage.layout import block_rows_for, column_layout
from oocgbm_storage.manifest import Manifest, RowSegment
from oocgbm_storage.parts import ArrayEntry, ArrowEntry, parse_file
from oocgbm_storage.segment_writer import SegmentWriter
from oocgbm_storage.store import Store
from oocgbm_storage.transaction import Transaction

_QUERY_SIZES = "query_sizes"

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def inherited_features(transaction: Transaction) -> FeatureTable | None:
    """Return the feature table saved by the interrupted writer that `transaction` resumes, or None if none is intact.

    A new writer that is given this table keeps the bins that were already written.
    """
    if transaction.inherited is not None:
        with suppress_damage():
            return read_features(transaction.folder, _feature_files(transaction.inherited))
        transaction.inherited = None
    return None


def _feature_files(record: Mapping[str, Any]) -> list[ArrowEntry]:
    return list(map(parse_file, record["features"]))


def _closing_on_failure(
    method: Callable[Concatenate["StoreWriter", _Arguments], _Result],
) -> Callable[Concatenate["StoreWriter", _Arguments], _Result]:
    """Make a failed call close the writer, so that a caller who swallows the error cannot commit half-written data."""

    @functools.wraps(method)
    def guarded(writer: "StoreWriter", /, *args: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        if writer._is_closed:
            raise StoreError(f"the writer of {writer._transaction.folder.path} has finished or failed")
        try:
            return method(writer, *args, **options)
        except BaseException:
            writer.__exit__()
            raise

    return guarded


class StoreWriter(contextlib.AbstractContextManager["StoreWriter"]):
    """A context manager that writes a new store. Leaving it without `commit` removes the partial work.

    One thread at a time may use it. The bins come through `bins`, a `SegmentWriter` that holds about `memory` bytes,
    or through the methods below, which call it. If `destination` is a `Transaction`, the caller must close that.
    `records_skips=False` says that it is unknown which input rows were skipped.
    """

    def __init__(
        self,
        destination: str | os.PathLike[str] | Transaction,
        features: FeatureTable,
        rows: int,
        *,
        chunk_rows: int | None = None,
        chunk_features: int | None = None,
        binning: Mapping[str, Any],
        column_record: Mapping[str, Any] | None = None,
        origin: Mapping[str, Any] | None = None,
        appended: Sequence[str] = (),
        overwrite: bool = False,
        threads: int = 4,
        memory: int = USUAL_MEMORY,
        records_skips: bool = True,
    ) -> None:
        path = destination.folder.path if isinstance(destination, Transaction) else destination
        if rows < 1:
            raise StoreError(f"cannot write a store at {os.fspath(path)}: rows must be at least 1, not {rows}")
        self._rows = int(rows)
        self._binning = json.loads(json.dumps(dict(binning), allow_nan=False))
        self._column_record = json.loads(json.dumps(dict(column_record or {}), allow_nan=False))
        self._origin, self._appended = dict(origin or {}), list(appended)
        self._block_rows = block_rows_for(self._rows, features, chunk_rows)
        self._columns: dict[str, ArrayWriter] = {}
        self._kept: dict[str, KeptWriter] = {}
        self._skipped: _SkipWriter | None = None
        self._records_skips, self._is_closed = records_skips, False
        with contextlib.ExitStack() as stack:
            if not isinstance(destination, Transaction):
                destination = stack.enter_context(Transaction(path, overwrite))
            self._transaction, inherited = destination, destination.inherited
            bins = SegmentWriter(
                destination,
                features,
                self._rows,
                self._block_rows,
                chunk_features=chunk_features,
                threads=threads,
                memory=memory,
                paths=None if inherited is None else inherited["bins"],
            )
            self.bins = stack.enter_context(bins)
            self.feature_files = self._begin(features)
            self._resources = stack.pop_all()

    def __exit__(self, *exception: object) -> None:
        self._is_closed = True
        self._resources.close()

    @_closing_on_failure
    def write_bins(self, first_row: int, features: np.ndarray, bins: np.ndarray) -> None:
        self.bins.write_bins(first_row, features, bins)

    @_closing_on_failure
    def write_entries(self, rows: range, *entries: np.ndarray, **options: Any) -> None:
        self.bins.write_entries(rows, *entries, **options)

    @_closing_on_failure
    def accept_tiles(self, tiles: Sequence[Sequence[Any]]) -> None:
        """Record that other processes have durably written `tiles`, each given as the fields of a `WrittenTile`."""
        for tile in tiles:
            self.bins.accept(WrittenTile(*tile))

    @_closing_on_failure
    def write_column(self, name: str, first_row: int, values: ArrayLike) -> None:
        """Write rows from `first_row` on of a float64 column, 1-D or 2-D. "query_sizes" is int64, written at once."""
        dtype = np.dtype("<i8" if name == _QUERY_SIZES else "<f8")
        column = np.ascontiguousarray(values, dtype)
        if column.ndim > 2 or 0 in column.shape[1:]:
            raise ValueError(f"column {name!r} must have the shape [rows] or [rows, K], not {column.shape}")
        if name == _QUERY_SIZES and (column.ndim != 1 or column.sum() != self._rows or column.min() < 1):
            raise ValueError(f"{name} must be positive and add up to the {self._rows} rows")
        if name not in self._columns:
            shape = column.shape if name == _QUERY_SIZES else (self._rows, *column.shape[1:])
            layout = column_layout(dtype.name, shape, self._block_rows)
            self._columns[name] = ArrayWriter(self._transaction, layout, f"column {name!r}")
        self._columns[name].write(first_row, column)

    @_closing_on_failure
    def write_kept(self, name: str, values: Any) -> None:
        """Write the next rows of a column that is stored unbinned, from an Arrow array."""
        self._kept.setdefault(name, KeptWriter(self._transaction.write_arrow)).add(values)

    @_closing_on_failure
    def write_skipped(self, input_rows: int, flags: np.ndarray) -> None:
        """Record which of the next input rows binning skipped (true in `flags`). `input_rows` is the whole input's row
        count. Do not call it if no row of the input was skipped."""
        self._skipped = self._skipped or _SkipWriter(self._transaction, input_rows, self._block_rows)
        self._skipped.add(flags)

    @_closing_on_failure
    def finish_segment(self) -> RowSegment:
        """Complete the arrays of bins and columns, and return their entry for a manifest. `commit` calls this."""
        bins = self.bins.finish()
        for name, column in self._columns.items():
            self._check_complete(f"column {name!r}", column.rows_written, column.layout.rows)
        return RowSegment(
            self._rows,
            self._block_rows,
            bins,
            {name: self._columns[name].finish() for name in sorted(self._columns)},
            {name: writer.finish() for name, writer in self._kept.items()},
            *self._finish_skipped(),
        )

    @_closing_on_failure
    def commit(self) -> Store:
        """Make everything durable, then put the manifest in place, close the writer and return the new store."""
        files, segments = self.feature_files, [self.finish_segment()]
        manifest = Manifest(
            self._binning,
            files,
            segments,
            appended=self._appended,
            column_record=self._column_record,
            origin=self._origin,
        )
        with self:
            return self._transaction.commit(manifest)

    def _finish_skipped(self) -> tuple[int | None, ArrayEntry | None]:
        if (skipped := self._skipped) is None:
            return self._rows if self._records_skips else None, None
        self._check_complete("the record of skipped rows", skipped.rows_written, skipped.input_rows)
        self._check_complete("the input less its skipped rows", skipped.rows_written - skipped.rows_skipped, self._rows)
        return skipped.input_rows, skipped.finish()

    def _begin(self, table: FeatureTable) -> list[ArrowEntry]:
        """Write the feature table and note the new parts for a rerun, unless this is the rerun. Return its files."""
        transaction = self._transaction
        if transaction.inherited is not None:
            features = _feature_files(transaction.inherited)
            for file in features:
                transaction.sync_soon(file.path)
            return features
        features, paths = transaction.write_features(table), [array.path for array in self.bins.files.arrays]
        record = {"features": list(map(dataclasses.asdict, features)), "bins": paths}
        transaction.record_parts(record, [*paths, *(file.path for file in features)])
        return features

    def _check_complete(self, what: str, written: int, rows: int) -> None:
        if written != rows:
            raise StoreError(f"cannot finish {self._transaction.folder.path}: {what} has {written:,} of {rows:,} rows")


class _SkipWriter:
    """Writes a bit for each input row, set if the row was skipped. The flags come in order, any number at a time."""

    def __init__(self, transaction: Transaction, input_rows: int, block_rows: int) -> None:
        self.input_rows, self.rows_written, self.rows_skipped = input_rows, 0, 0
        self._array = ArrayWriter(transaction, column_layout("uint8", (-(-input_rows // 8),), block_rows))
        self._pending = np.empty(0, bool)  # the flags of an unfinished byte

    def add(self, flags: np.ndarray) -> None:
        first_byte = self.rows_written // 8
        self.rows_written += len(flags)
        self.rows_skipped += int(np.count_nonzero(flags))
        flags = np.concatenate([self._pending, flags])
        ready = len(flags) if self.rows_written == self.input_rows else len(flags) // 8 * 8
        self._pending = flags[ready:]
        if ready:
            self._array.write(first_byte, np.packbits(flags[:ready], bitorder="little"))

    def finish(self) -> ArrayEntry:
        return self._array.finish()
