"""Writes a new store from packed bins and the columns that go with them, such as labels and weights."""

import contextlib
import dataclasses
import functools
import itertools
import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from oocgbm_storage.array_writer import ArrayWriter, finish_array
from oocgbm_storage.bin_writer import BinArray, BinFiles, BinWriter, check_rows
from oocgbm_storage.errors import StoreError, suppress_damage
from oocgbm_storage.feature_file import read_features
from oocgbm_storage.features import GROUP_BYTES, FeatureTable
from oocgbm_storage.kept import KeptWriter
from oocgbm_storage.layout import Layout, bin_layouts, choose_block_rows, column_layout
from oocgbm_storage.manifest import ArrayEntry, ArrowEntry, Manifest, RowSegment
from oocgbm_storage.store import Store
from oocgbm_storage.transaction import Transaction

_QUERY_SIZES = "query_sizes"
_COPY_BYTES = 8 << 20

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
    return [ArrowEntry(**entry) for entry in record["features"]]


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

    One thread at a time may use it. The bins come through `write_bins`, or else other processes write `bin_files` and
    the caller reports that through `accept_tiles`. If `destination` is a `Transaction`, the caller must close that.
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
        overwrite: bool = False,
        threads: int = 4,
        records_skips: bool = True,
    ) -> None:
        path = destination.folder.path if isinstance(destination, Transaction) else destination
        if rows < 1:
            raise StoreError(f"cannot write a store at {os.fspath(path)}: rows must be at least 1, not {rows}")
        self._rows = int(rows)
        self._binning = json.loads(json.dumps(dict(binning), allow_nan=False))
        self._column_record = json.loads(json.dumps(dict(column_record or {}), allow_nan=False))
        self._origin = dict(origin or {})
        self._block_rows = int(choose_block_rows(self._rows, int(features.group_widths.sum()), chunk_rows))
        self._columns: dict[str, ArrayWriter] = {}
        self._kept: dict[str, KeptWriter] = {}
        self._skipped: _SkipWriter | None = None
        self._records_skips, self._is_closed = records_skips, False
        layouts = [bin_layouts(part, self._rows, self._block_rows, chunk_features) for part in features.segments()]
        self._arrays_by_segment = list(map(len, layouts))
        with contextlib.ExitStack() as stack:
            if not isinstance(destination, Transaction):
                destination = stack.enter_context(Transaction(path, overwrite))
            self._transaction = destination
            self.bin_files = self._begin(features, [layout for some in layouts for layout in some])
            self._bins = stack.enter_context(BinWriter(self.bin_files, range(self._rows), threads, drafts=False))
            self._resources = stack.pop_all()
        shape = (self.bin_files.arrays[0].layout.blocks, len(self.bin_files.groups))
        self._accepted_checksums, self._accepted_rows = np.zeros(shape, "<u8"), np.zeros(shape[1], np.int64)

    def __exit__(self, *exception: object) -> None:
        self._is_closed = True
        self._resources.close()

    @_closing_on_failure
    def write_bins(self, first_row: int, first_group: int, packed: np.ndarray) -> None:
        """Write `packed`, uint8 [groups, rows, 32], at `first_row` and `first_group`. A group of fewer than 32 bytes is
        given padded to 32. Each group's rows must come in order."""
        self._bins.write_bins(first_row, first_group, packed)

    @_closing_on_failure
    def accept_tiles(self, rows: range, groups: range, checksums: np.ndarray) -> None:
        """Record that another process has durably written the tiles of `rows` (whole blocks) and `groups`. `checksums`
        are those of their strips, as uint64 [blocks, groups]."""
        self._accepted_checksums[rows.start // self._block_rows :][: len(checksums), groups] = checksums
        self._accepted_rows[groups] += len(rows)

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
            self._columns[name] = ArrayWriter(self._transaction, "column", layout)
        array = self._columns[name]
        data = column.reshape(-1).view(np.uint8).reshape(1, len(column), array.layout.width)
        check_rows(f"column {name!r}", array.rows_written, first_row, len(column), array.layout.rows)
        array.write(int(first_row), 0, data)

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
    def commit(self) -> Store:
        """Make everything durable, then put the manifest in place, close the writer and return the new store."""
        written = self._bins.rows_written + self._accepted_rows
        self._check_complete(f"group {written.argmin()}", written.min(), self._rows)
        for name, column in self._columns.items():
            self._check_complete(f"column {name!r}", column.rows_written[0], column.layout.rows)
        checksums = self._bins.finish()[0] | self._accepted_checksums
        bins = (
            finish_array(self._transaction, array.path, array.layout, checksums[:, array.groups])
            for array in self.bin_files.arrays
        )
        segment = RowSegment(
            self._rows,
            self._block_rows,
            [list(itertools.islice(bins, count)) for count in self._arrays_by_segment],
            {name: self._columns[name].finish() for name in sorted(self._columns)},
            {name: writer.finish() for name, writer in self._kept.items()},
            *self._finish_skipped(),
        )
        files = list(self.bin_files.feature_files)
        manifest = Manifest(self._binning, files, [segment], column_record=self._column_record, origin=self._origin)
        with self:
            return self._transaction.commit(manifest)

    def _finish_skipped(self) -> tuple[int | None, ArrayEntry | None]:
        if (skipped := self._skipped) is None:
            return self._rows if self._records_skips else None, None
        self._check_complete("the record of skipped rows", skipped.rows_written, skipped.input_rows)
        self._check_complete("the input less its skipped rows", skipped.rows_written - skipped.rows_skipped, self._rows)
        return skipped.input_rows, skipped.finish()

    def _begin(self, table: FeatureTable, layouts: Sequence[Layout]) -> BinFiles:
        transaction = self._transaction
        if transaction.inherited is not None:
            features, paths = _feature_files(transaction.inherited), transaction.inherited["bins"]
            for file in features:
                transaction.sync_soon(file.path)
        else:
            self._check_room(layouts)
            paths = [transaction.new_part("bins") for _ in layouts]
            features = transaction.write_features(table)
            record = {"features": list(map(dataclasses.asdict, features)), "bins": paths}
            transaction.record_parts(record, [*paths, *(file.path for file in features)])
        first_groups = itertools.accumulate((layout.groups for layout in layouts), initial=0)
        arrays = list(map(BinArray, paths, layouts, first_groups))
        return BinFiles(transaction.journal, arrays, features, self._rows, self._block_rows)

    def _check_room(self, layouts: Sequence[Layout]) -> None:
        folder = self._transaction.folder
        needed, free = sum(layout.groups * layout.rows * layout.width for layout in layouts), folder.free_bytes()
        if free is not None and needed > free:
            raise StoreError(
                f"no space for a store at {folder.path}: its bins take {needed:,} bytes, and {free:,} are free"
            )

    def _check_complete(self, what: str, written: int, rows: int) -> None:
        if written != rows:
            raise StoreError(f"cannot finish {self._transaction.folder.path}: {what} has {written:,} of {rows:,} rows")


class _SkipWriter:
    """Writes a bit for each input row, set if the row was skipped. The flags come in order, any number at a time."""

    def __init__(self, transaction: Transaction, input_rows: int, block_rows: int) -> None:
        self.input_rows, self.rows_written, self.rows_skipped = input_rows, 0, 0
        self._array = ArrayWriter(transaction, "column", column_layout("uint8", (-(-input_rows // 8),), block_rows))
        self._pending = np.empty(0, bool)  # the flags of an unfinished byte

    def add(self, flags: np.ndarray) -> None:
        first_byte = self.rows_written // 8
        self.rows_written += len(flags)
        self.rows_skipped += int(np.count_nonzero(flags))
        flags = np.concatenate([self._pending, flags])
        ready = len(flags) if self.rows_written == self.input_rows else len(flags) // 8 * 8
        self._pending = flags[ready:]
        if ready:
            self._array.write(first_byte, 0, np.packbits(flags[:ready], bitorder="little").reshape(1, -1, 1))

    def finish(self) -> ArrayEntry:
        return self._array.finish()


def copy_bins(
    source: Store,
    mask_of: Callable[[int, int], np.ndarray],
    writer: StoreWriter,
    first_group: int,
    on_rows: Callable[[int], object],
) -> None:
    """Copy the bins of some rows of `source` to the writer's groups from `first_group` on.

    `mask_of(start, stop)` flags the rows to copy in that range. `on_rows` is told how many were copied from each block.
    """
    widths, written = source.features.group_widths.tolist(), 0
    for block, (start, stop) in enumerate(itertools.pairwise(source.block_starts.tolist())):
        chosen = np.flatnonzero(mask_of(start, stop))
        step = max(1, _COPY_BYTES // ((stop - start) * GROUP_BYTES))
        for group in range(0, len(widths) if len(chosen) else 0, step):
            strips = [np.empty((stop - start, width), np.uint8) for width in widths[group : group + step]]
            source.read_strips(block, group, [strip.reshape(-1) for strip in strips])
            packed = np.zeros((len(strips), len(chosen), GROUP_BYTES), np.uint8)
            for rows, strip in zip(packed, strips, strict=True):
                rows[:, : strip.shape[1]] = strip.take(chosen, axis=0)
            writer.write_bins(written, first_group + group, packed)
        written += len(chosen)
        on_rows(len(chosen))
