"""Adds rows or features to a store, all at once or not at all. No file of the store is changed.

The new bins are first written as a store of their own, in a folder inside this one. Its files are then linked in, and
one new manifest lists them beside the old ones.
"""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from oocgbm_storage.array_writer import ArrayWriter
from oocgbm_storage.errors import StoreError
from oocgbm_storage.features import FeatureTable
from oocgbm_storage.kept import KeptWriter
from oocgbm_storage.layout import bin_layouts, column_layout
from oocgbm_storage.manifest import STAGING_NAME, ArrayEntry, ArrowEntry, RowSegment
from oocgbm_storage.names import Names
from oocgbm_storage.renumbering import BinNumbers, OnBytes, renumber_bins
from oocgbm_storage.store import Store, overlaps
from oocgbm_storage.transaction import Transaction

_COPY_BYTES = 8 << 20
_COPY_ROWS = 1 << 16
_COMPARED_ROWS, _COMPARED_FEATURES = 1 << 12, 32


class Appender(contextlib.AbstractContextManager["Appender"]):
    """A context manager that locks a store to append to it. The store changes only in `add_rows` or `add_columns`.

    The caller first bins the new data into a temporary *staged* store at `staging_path`. New features are hard-linked
    from there if both stores have the same blocks and no rows were ever appended. Otherwise they are copied.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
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

    def has_unrecorded(self, staged: Store) -> bool:
        """Return whether the new rows, binned in `staged`, exactly repeat a segment of the store's rows. Only segments
        from old releases are compared, since those did not record their input files."""

        def content(segment: RowSegment) -> list[str]:
            kept = [file.checksum for name in sorted(segment.kept) for file in segment.kept[name]]
            return [array.strips_checksum for array in segment.content_arrays()] + kept

        unrecorded = [content(segment) for segment in self._segments if segment.input_rows is None]
        return content(staged.manifest.row_segments[0]) in unrecorded and staged.features.same_bins(self.store.features)

    def has_first_rows_of(self, staged: Store, numbers: BinNumbers) -> bool:
        """Return whether the new rows in `staged` begin with the same labels and bins as a segment of the store's rows.
        Up to 4,096 rows are compared. `numbers[feature]` maps the store's bin numbers to those of `staged`."""
        store, table = self.store, staged.features

        def comparisons(segment: RowSegment, start: int) -> Iterator[bool]:
            rows = min(_COMPARED_ROWS, segment.rows, segment.block_rows, int(staged.block_starts[1]))
            if "label" in store.columns:
                yield (store.read_column("label", start, start + rows) == staged.read_column("label", 0, rows)).all()
            block = int(store.block_starts.searchsorted(start))
            for some in np.array_split(np.argsort(table.byte_offset), -(-len(table) // _COMPARED_FEATURES)):
                old, new = store.read_feature_bins(block, some)[:, :rows], staged.read_feature_bins(0, some)[:, :rows]
                for feature, old_bins, new_bins in zip(some.tolist(), old, new, strict=True):
                    is_same = (numbers[feature][old_bins] if feature in numbers else old_bins) == new_bins
                    # When a rare value gains a bin, its old rows keep their bin, so a majority of rows suffices.
                    has_gained = table.num_bins[feature] > store.features.num_bins[feature]
                    yield is_same.mean() > 0.5 if has_gained else is_same.all()

        starts = itertools.accumulate((segment.rows for segment in self._segments), initial=0)
        return any(map(all, map(comparisons, self._segments, starts)))

    def discard_staging(self) -> None:
        self._transaction.folder.discard(STAGING_NAME)

    def add_rows(
        self,
        staged: Store,
        numbers: BinNumbers,
        on_bytes: OnBytes,
        binning: Mapping[str, Any],
        column_record: Mapping[str, Any],
    ) -> Store:
        """Append the rows of the temporary store `staged`, take over its bin edges, and return the grown store.

        `numbers[feature]` maps old bin numbers to new ones, and `on_bytes` is given byte counts as old tiles are
        redone. `binning` (the parameters) and `column_record` (how the input's columns were read) replace the store's.
        """
        kept = {name: self._take_kept(staged, name) for name in self.store.kept_names}
        segment = dataclasses.replace(staged.manifest.row_segments[0], kept=kept)
        tables = zip(self.store.manifest.feature_segments, staged.manifest.feature_segments, strict=True)
        origin = self.store.origin
        return self._commit(
            staged,
            binning=dict(binning),
            column_record=dict(column_record),
            row_segments=[*renumber_bins(self.store, staged.features, numbers, self._transaction, on_bytes), segment],
            feature_segments=[old if old.checksum == new.checksum else new for old, new in tables],
            origin=origin | {"files": origin.get("files", []) + staged.origin.get("files", [])},
        )

    def write_column(self, name: str, first_row: int, values: np.ndarray) -> None:
        """Write the next rows of a new float64 column, which `add_columns` then adds to the store."""
        if name not in self._columns:
            layouts = [column_layout("float64", (s.rows, *values.shape[1:]), s.block_rows) for s in self._segments]
            self._columns[name] = [ArrayWriter(self._transaction, "column", layout) for layout in layouts]
        as_bytes = np.ascontiguousarray(values, "<f8").view(np.uint8).reshape(1, len(values), -1)
        for index, row, share in self._overlaps(first_row, len(values)):
            self._columns[name][index].write(row, 0, as_bytes[:, share])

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
        mask_of: Callable[[int, int], np.ndarray],
    ) -> Store:
        """Append the columns written so far, and the features of the temporary store `staged`, renamed to `names`.

        `marks` identify this append, and are saved so that a repeat is noticed. `binning` and any `column_record`
        replace the store's attributes. `mask_of(start, stop)` flags the rows of `staged` that the store has.
        """
        files, bins = list(self.store.manifest.feature_segments), [list(segment.bins) for segment in self._segments]
        if staged is not None:
            table = dataclasses.replace(staged.features, names=Names.of(names))
            files += self._transaction.write_features(table)
            for old, new in zip(bins, self._take_bins(staged, table, mask_of), strict=True):
                old.append(new)
        segments = [
            dataclasses.replace(
                segment,
                bins=bins[index],
                columns=segment.columns | {name: arrays[index].finish() for name, arrays in self._columns.items()},
                kept=segment.kept | {name: writers[index].finish() for name, writers in self._kept.items()},
            )
            for index, segment in enumerate(self._segments)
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

    def _take_bins(
        self, staged: Store, table: FeatureTable, mask_of: Callable[[int, int], np.ndarray]
    ) -> list[list[ArrayEntry]]:
        """Return the zarr arrays with the bins of `staged`, the new features, for each row segment of the store. Unless
        the stores' blocks match, copy the rows that `mask_of(start, stop)` flags, packed as `table` says."""
        if np.array_equal(staged.block_starts, self.store.block_starts) and len(self._segments) == 1:
            return [staged.manifest.row_segments[0].bin_arrays()]
        writers = [
            [
                ArrayWriter(self._transaction, "bins", layout)
                for layout in bin_layouts(table, s.rows, s.block_rows, None)
            ]
            for s in self._segments
        ]
        first_group = 0
        for position, array in enumerate(writers[0]):
            groups, width = array.layout.groups, array.layout.width
            written = 0
            for block, (start, stop) in enumerate(itertools.pairwise(staged.block_starts.tolist())):
                step = max(1, _COPY_BYTES // ((stop - start) * width))
                chosen = np.flatnonzero(mask_of(start, stop))
                for group in range(0, groups, step):
                    strips = np.empty((min(step, groups - group), stop - start, width), np.uint8)
                    staged.read_strips(block, first_group + group, list(strips.reshape(len(strips), -1)))
                    strips = strips.take(chosen, axis=1)
                    for index, row, share in self._overlaps(written, len(chosen)) if len(chosen) else ():
                        writers[index][position].write(row, group, strips[:, share])
                written += len(chosen)
            first_group += groups
        return [[array.finish() for array in arrays] for arrays in writers]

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
