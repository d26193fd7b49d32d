"""Adds rows or features to a store, all at once or not at all. No file of the store is changed.

The new bins are first written as a store of their own, in a folder inside this one. Its files are then linked in, and
one new manifest lists them beside the old ones.
"""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from oocgbm_storage.array_writer import ArrayWriter
from oocgbm_storage.copying import BinSource, Effort, batches_for, copy_bins
from oocgbm_storage.earlier_rows import files_after_appending, origin_after_merging
from oocgbm_storage.errors import StoreError
from oocgbm_storage.kept import KeptWriter
from oocgbm_storage.layout import ROW_BITS, block_ranges, column_layout
from oocgbm_storage.manifest import STAGING_NAME, RowSegment
from oocgbm_storage.merging import renumbered_segments
from oocgbm_storage.names import Names
from oocgbm_storage.parts import ArrowEntry, BinEntry
from oocgbm_storage.renumbering import BinNumbers, Renumberer, segments_with_starts
from oocgbm_storage.segment_writer import SegmentWriter
from oocgbm_storage.store import Store, is_finished_store, overlaps
from oocgbm_storage.transaction import Transaction

_COPY_ROWS = 1 << 16
_MOST_SPARSE_BLOCK_ROWS = 1 << ROW_BITS
_WRITER_BYTES_PER_FEATURE = 100


class ChosenRows(Protocol):
    """Some of a store's rows."""

    def mask(self, start: int, stop: int) -> np.ndarray:
        """Return which of the rows [start, stop) are chosen."""

    def row_at(self, position: int) -> int:
        """Return the chosen row at this position, counted from 0."""


class Appender(contextlib.AbstractContextManager["Appender"]):
    """A context manager that locks a store to append to it. The store changes only in `add_rows` or `add_columns`.

    The caller first bins the new data into a temporary *staged* store at `staging_path`. New features are hard-linked
    from there if both stores have the same blocks and no rows were ever appended. Otherwise they are copied.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not is_finished_store(path):
            Store.open(path)  # This reports a missing store before the transaction can make its folder.
        with contextlib.ExitStack() as stack:
            self._transaction = stack.enter_context(Transaction(path, overwrite=True))
            self.store = Store.open(path)
            self._resources = stack.pop_all()
        self.staging_path = self.store.path / STAGING_NAME
        self._segments = self.store.manifest.row_segments
        self.block_rows = self._segments[0].block_rows
        self._columns: dict[str, list[ArrayWriter]] = {}
        self._kept: dict[str, list[KeptWriter]] = {}

    def __exit__(self, *exception: object) -> None:
        self._resources.close()

    def discard_staging(self) -> None:
        self._transaction.folder.discard(STAGING_NAME)

    def add_rows(
        self,
        staged: Store,
        numbers: BinNumbers,
        effort: Effort,
        binning: Mapping[str, Any],
        column_record: Mapping[str, Any],
    ) -> Store:
        """Append the rows of the temporary store `staged`, take over its bin edges, and return the grown store.

        `numbers[feature]` maps old bin numbers to new ones, for the features whose stored bins must change. `binning`
        (the parameters) and `column_record` (how the input's columns were read) replace the store's.
        """
        kept = {name: self._take_kept(staged, name) for name in self.store.kept_names}
        segment = dataclasses.replace(staged.manifest.row_segments[0], kept=kept)
        tables = zip(self.store.manifest.feature_segments, staged.manifest.feature_segments, strict=True)
        segments, origin = self._segments, self.store.origin
        if numbers:
            renumberer = Renumberer(self.store, staged.features, numbers)
            segments = renumbered_segments(self.store, renumberer, self._transaction, effort)
        if len(segments) < len(self._segments):
            origin = origin_after_merging(self.store)
        return self._commit(
            staged,
            binning=dict(binning),
            column_record=dict(column_record),
            row_segments=[*segments, segment],
            feature_segments=[old if old.checksum == new.checksum else new for old, new in tables],
            origin=origin | files_after_appending(self.store, staged),
        )

    def write_column(self, name: str, first_row: int, values: np.ndarray) -> None:
        """Write the next rows of a new float64 column, which `add_columns` then adds to the store."""
        if name not in self._columns:
            layouts = [column_layout("float64", (s.rows, *values.shape[1:]), s.block_rows) for s in self._segments]
            self._columns[name] = [ArrayWriter(self._transaction, layout) for layout in layouts]
        for index, row, share in self._overlaps(first_row, len(values)):
            self._columns[name][index].write(row, np.asarray(values[share], "<f8"))

    def write_kept(self, name: str, first_row: int, values: Any) -> None:
        """Write the next rows of a new unbinned column, from an Arrow array. `add_columns` adds it to the store."""
        if name not in self._kept:
            self._kept[name] = [KeptWriter(self._transaction.write_arrow) for _ in self._segments]
        for index, _, share in self._overlaps(first_row, len(values)):
            self._kept[name][index].add(values[share])

    def forget_columns(self) -> None:
        """Drop the new columns written so far. Their files are removed when the append ends."""
        self._columns, self._kept = {}, {}

    def add_columns(
        self,
        staged: Store | None,
        names: Sequence[str],
        binning: Mapping[str, Any],
        marks: Sequence[str],
        column_record: Mapping[str, Any] | None,
        chosen: ChosenRows,
        effort: Effort,
    ) -> Store:
        """Append the columns written so far, and the features of the temporary store `staged`, renamed to `names`.

        `marks` identify this append, and are saved so that a repeat is noticed. `binning` and any `column_record`
        replace the store's attributes. `chosen` are the rows of `staged` that the store has.
        """
        files, segments = list(self.store.manifest.feature_segments), self._segments
        if staged is not None:
            if staged.features.is_sparse.any():
                segments = [self._with_short_blocks(*placed, effort) for placed in segments_with_starts(self.store)]
            files += self._transaction.write_features(dataclasses.replace(staged.features, names=Names.of(names)))
            taken = zip(segments, self._take_bins(staged, segments, chosen, effort), strict=True)
            segments = [dataclasses.replace(segment, bins=[*segment.bins, arrays]) for segment, arrays in taken]
        segments = [
            dataclasses.replace(
                segment,
                columns=segment.columns | {name: arrays[index].finish() for name, arrays in self._columns.items()},
                kept=segment.kept | {name: writers[index].finish() for name, writers in self._kept.items()},
            )
            for index, segment in enumerate(segments)
        ]
        return self._commit(
            staged,
            binning=dict(binning),
            column_record=dict(self.store.column_record if column_record is None else column_record),
            row_segments=segments,
            feature_segments=files,
            appended=[*self.store.manifest.appended, *marks],
        )

    def _commit(self, staged: Store | None, **changes: Any) -> Store:
        """Commit the store's manifest with the attributes in `changes` replaced, and return the grown store. Files that
        it lists from `staged`, the temporary store of the new data, are linked in first."""
        manifest = dataclasses.replace(self.store.manifest, **changes)
        return self._transaction.commit(self._transaction.adopt(manifest, staged) if staged else manifest)

    def _overlaps(self, first_row: int, rows: int) -> list[tuple[int, int, slice]]:
        return overlaps([0, *itertools.accumulate(s.rows for s in self._segments)], first_row, first_row + rows)

    def _with_short_blocks(self, segment: RowSegment, start: int, effort: Effort) -> RowSegment:
        """Return the row `segment` that begins at the row `start`, copied into shorter blocks if sparse features could
        not number the rows of its own. By default only a table of few features has such long blocks."""
        if min(segment.block_rows, segment.rows) <= _MOST_SPARSE_BLOCK_ROWS:
            return segment
        table, features = self.store.features, np.arange(len(self.store.features))
        source = BinSource(self.store, features, features, range(start, start + segment.rows))
        shape = segment.rows, _MOST_SPARSE_BLOCK_ROWS
        with SegmentWriter(self._transaction, table, *shape, **effort.for_writer) as writer:
            copy_bins(source, table, writer, effort.unreported)
            return dataclasses.replace(segment, block_rows=_MOST_SPARSE_BLOCK_ROWS, bins=writer.finish())

    def _take_bins(
        self, staged: Store, segments: list[RowSegment], chosen: ChosenRows, effort: Effort
    ) -> Iterator[list[BinEntry]]:
        """Yield the arrays with the bins of `staged`, the new features, for each of the store's row `segments`. Unless
        the stores' blocks match, copy the `chosen` rows of `staged`."""
        own = staged.manifest.row_segments[0]
        if [block_ranges(s.rows, s.block_rows) for s in segments] == [block_ranges(own.rows, own.block_rows)]:
            effort.on_rows(staged.rows)
            yield own.bin_arrays()
            return
        # Many small segments may lie in one staged block, so as many as memory allows are written from one read.
        table, features, first_row = staged.features, np.arange(len(staged.features)), 0
        step = max(1, effort.memory // 4 // (len(table) * _WRITER_BYTES_PER_FEATURE))
        for some in (segments[first : first + step] for first in range(0, len(segments), step)):
            starts = list(itertools.accumulate((segment.rows for segment in some), initial=0))
            rows = range(chosen.row_at(first_row), chosen.row_at(first_row + starts[-1] - 1) + 1)
            first_row += starts[-1]
            with contextlib.ExitStack() as stack:
                # Only the first and the last segment in a staged block have to hold back parts of their own blocks.
                limits = Effort(effort.memory // 4, threads=1).for_writer
                writers = [SegmentWriter(self._transaction, table, s.rows, s.block_rows, **limits) for s in some]
                for writer in writers:
                    stack.enter_context(writer)
                for batch in batches_for(BinSource(staged, features, features, rows, chosen.mask), table, effort):
                    shares = overlaps(starts, batch.rows.start, batch.rows.stop)
                    parts = batch.split([share.stop - share.start for _, _, share in shares])
                    for (index, _, _), part in zip(shares, parts, strict=True):
                        part.write_to(writers[index], starts[index])
                arrays = [writer.finish()[0] for writer in writers]
            yield from arrays

    def _take_kept(self, staged: Store, name: str) -> list[ArrowEntry]:
        """Return the files of the kept column `name` of the new rows `staged`, rewritten in the store's type if that
        differs, as when a CSV gives text where Parquet gave numbers."""
        import pyarrow as pa
        import pyarrow.compute as pc

        kind = self.store.read_kept(name, 0, 0).type
        if staged.read_kept(name, 0, 0).type == kind:
            return staged.manifest.row_segments[0].kept[name]
        writer = KeptWriter(self._transaction.write_arrow)
        for start in range(0, staged.rows, _COPY_ROWS):
            values = staged.read_kept(name, start, min(start + _COPY_ROWS, staged.rows)).combine_chunks()
            if values.type == pa.string():
                values = pc.if_else(pc.equal(values, ""), None, values)
            try:
                writer.add(values.cast(kind))
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
                raise StoreError(
                    f"{self.store.path} keeps the column {name!r} as {kind}, which cannot hold the new rows' values"
                ) from None
        return writer.finish()
