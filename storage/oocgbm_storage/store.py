"""`Store`, which reads a store and all that was appended to it as one table: blocks of rows by groups of features."""

import bisect
import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from oocgbm_storage.array_reader import ArrayReader
from oocgbm_storage.errors import Inaccessible, StoreError
from oocgbm_storage.feature_file import read_features
from oocgbm_storage.features import GROUP_BYTES, FeatureTable
from oocgbm_storage.folders import open_folder
from oocgbm_storage.folders.base import StoreFolder
from oocgbm_storage.folders.cached import Cache, CachedFolder
from oocgbm_storage.kept import read_kept_file
from oocgbm_storage.locations import Location
from oocgbm_storage.manifest import MANIFEST_NAME, Manifest, holds_store, read_manifest
from oocgbm_storage.remote.path import RemotePath
from oocgbm_storage.verification import find_damage

if TYPE_CHECKING:
    import pyarrow as pa


def is_finished_store(path: str | os.PathLike[str]) -> bool:
    return is_store(path) and open_folder(path).exists(MANIFEST_NAME)


def is_store(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` holds a store, even a damaged or half-written one that `Store.open` would refuse."""
    folder = open_folder(path)
    # Credentials for a single file may not allow listing its name as a folder.
    if isinstance(folder.path, RemotePath) and not folder.is_folder():
        return False
    return holds_store(folder)


class Store:
    """A finished store, from `Store.open`. It holds no file open, is thread-safe, and checks every byte it returns.

    Attributes:
        rows: The number of rows.
        input_rows: `rows`, plus the rows of the input that the store records as skipped.
        records_skips: Whether every segment records its skipped rows. One that does not counts as skipping none.
        nbytes: The size of the bins in bytes, without padding.
        binning: The parameters that the data was binned with.
        column_record: How the input's columns were read (as dates, say), for reading later input alike. May be empty.
        origin: The files that the rows came from, and whether the bin edges came from a `reference`. It may be empty.
        columns: The names of the numeric columns that are not features, such as "label".
        kept_names: The names of the columns that were kept unbinned.
        row_segments: 1, plus one for each append of rows.
        queries: The number of queries, or 0.
        block_starts: int64 [blocks + 1], the first row of each block, and then `rows`.
        tile_groups: How many groups one chunk file holds; a hint for batching reads.
        fingerprint: A checksum that is the same for stores with the same content and tile shape.
        generation: A count that starts at 1, and grows each time the store at this path is replaced.
    """

    def __init__(self, folder: StoreFolder, manifest: Manifest) -> None:
        segments = manifest.row_segments
        layouts = [array.layout for array in segments[0].bin_arrays()]
        row_starts = _running_totals([segment.rows for segment in segments])
        blocks = [np.arange(segment.block_rows, segment.rows, segment.block_rows) for segment in segments]

        self.folder, self.manifest = folder, manifest
        self.path: Location = folder.path
        self.is_remote: bool = folder.is_remote
        self.rows: int = row_starts[-1]
        self.input_rows: int = sum(segment.input_rows or segment.rows for segment in segments)
        self.records_skips: bool = all(segment.input_rows is not None for segment in segments)
        self.nbytes: int = self.rows * sum(layout.groups * layout.width for layout in layouts)
        self.binning: dict[str, Any] = manifest.binning
        self.column_record: dict[str, Any] = manifest.column_record
        self.origin: dict[str, Any] = manifest.origin
        self.columns: tuple[str, ...] = tuple(segments[0].columns)
        self.kept_names: tuple[str, ...] = tuple(segments[0].kept)
        self.row_segments: int = len(segments)
        self.queries: int = sum(s.columns["query_sizes"].layout.rows for s in segments if "query_sizes" in s.columns)
        self.block_starts: np.ndarray = np.concatenate(
            [np.r_[0, later] + start for start, later in zip(row_starts, blocks, strict=False)] + [[self.rows]]
        )
        self.tile_groups: int = max(layout.tile_groups for layout in layouts)
        self.fingerprint: str = manifest.fingerprint
        self.generation: int = manifest.generation
        self.format_version: int = manifest.format_version

        self._cache: Cache | None = None
        self._first_blocks = _running_totals([len(later) + 1 for later in blocks])
        self._first_groups = _running_totals([layout.groups for layout in layouts])
        self._bins = [[ArrayReader(folder, array) for array in segment.bin_arrays()] for segment in segments]
        self._columns = {
            name: [ArrayReader(folder, segment.columns[name]) for segment in segments] for name in self.columns
        }
        self._skipped = [segment.skipped and ArrayReader(folder, segment.skipped) for segment in segments]
        self._kept = {name: [file for segment in segments for file in segment.kept[name]] for name in self.kept_names}

    @classmethod
    def open(cls, path: str | os.PathLike[str], cache: Cache | None = None) -> Self:
        """Open the store at a path or URL, reading only its manifest. Other files are checked when first needed.

        `cache` keeps local copies of a remote store's files.
        """
        folder = open_folder(path)
        manifest = read_manifest(folder)
        if cache is None or not isinstance(folder.path, RemotePath):
            return cls(folder, manifest)
        store = cls(CachedFolder(folder.path, cache, manifest.part_names()), manifest)
        store._cache = cache
        return store

    def __reduce__(self) -> tuple[Callable[..., "Store"], tuple[Any, ...]]:
        """Pickle as the path, so that another process reopens the store, with the same credentials and cache."""
        return _reopen, (self.folder.path_to_read(""), self.fingerprint, self._cache)

    def __repr__(self) -> str:
        return f"Store({str(self.path)!r}, rows={self.rows}, nbytes={self.nbytes})"

    @functools.cached_property
    def features(self) -> FeatureTable:
        with self._reporting_replacement():
            table = read_features(self.folder, self.manifest.feature_segments)
        widths = [array.layout.width for array in self._bins[0] for _ in range(array.layout.groups)]
        if table.group_widths.tolist() != widths:
            raise self.folder.damaged(MANIFEST_NAME, "its bins do not fit its feature table")
        return table

    def feature_segment(self, index: int) -> "Store":
        """Return a view with only the features of the `index`th append of features (0 for the original ones). It has no
        labels or other columns, and its `binning` keeps only the entries that are numbers."""
        whole = self.manifest
        rows = [dataclasses.replace(s, bins=[s.bins[index]], columns={}, kept={}) for s in whole.row_segments]
        binning = {name: value for name, value in whole.binning.items() if isinstance(value, int | float)}
        sizes = [file.rows for file in whole.feature_segments]
        record = whole.column_record | {"view": [sum(sizes[:index]), sum(sizes)]}
        view = Manifest(binning, [whole.feature_segments[index]], rows, column_record=record)
        return Store(self.folder, view.sealed(whole.generation))

    def read_strips(
        self, block: int, first_group: int, outs: Sequence[np.ndarray], *, direct: bool = False, check: bool = True
    ) -> None:
        """Read the strip of `block` and group `first_group + i` into `outs[i]`, a flat uint8 buffer of its exact size.

        `direct` bypasses the page cache where the system can; buffers aligned to 4096 bytes then need no extra copy.
        With `check=False` the caller must compare the bytes with `strip_checksums` before it uses them.
        """
        arrays, local_block = self._locate_block(block)
        for index, group, positions in overlaps(self._first_groups, first_group, first_group + len(outs), "groups"):
            array, strips = arrays[index], outs[positions]
            shape = (array.layout.rows_in(local_block) * array.layout.width,)
            if not all(strip.shape == shape and strip.strides == (1,) for strip in strips):
                raise ValueError(f"each buffer for these strips of block {block} must be contiguous uint8 {shape}")
            with self._reporting_replacement():
                array.read_strips(local_block, group, strips, direct, check)

    def strip_checksums(self, block: int) -> np.ndarray:
        """Return the XXH3 checksum of each strip of a block, as uint64 [groups]."""
        arrays, local_block = self._locate_block(block)
        with self._reporting_replacement():
            return np.concatenate([array.checksums(local_block) for array in arrays])

    def tile_path(self, block: int, group: int) -> Location:
        arrays, local_block = self._locate_block(block)
        index = bisect.bisect_right(self._first_groups, group) - 1
        slab = (group - self._first_groups[index]) // arrays[index].layout.tile_groups
        return self.path / arrays[index].chunk_name(slab, local_block)

    def read_feature_bins(self, block: int, features: ArrayLike) -> np.ndarray:
        """Return some features' bins in a block, as uint16 [features, rows]. Only their groups are read."""
        arrays, local_block = self._locate_block(block)
        table, chosen = self.features, np.asarray(features, np.int64)
        bins = np.empty((len(chosen), arrays[0].layout.rows_in(local_block)), np.uint16)
        by_group: dict[int, list[tuple[int, int, int, int]]] = {}
        places = (field[chosen].tolist() for field in (table.byte_offset, table.bit_shift, table.bits))
        for position, (offset, shift, bits) in enumerate(zip(*places, strict=True)):
            by_group.setdefault(offset // GROUP_BYTES, []).append((position, offset % GROUP_BYTES, shift, bits))

        def unpack_group(group: int, row: int, data: np.ndarray) -> None:
            for position, byte, shift, bits in by_group[group]:
                bins[position, row : row + len(data)] = _unpack(data, byte, shift, bits)

        with self._reporting_replacement():
            for group in sorted(by_group):
                index = bisect.bisect_right(self._first_groups, group) - 1
                unpack = functools.partial(unpack_group, group)
                arrays[index].stream_strip(local_block, group - self._first_groups[index], unpack)
        return bins

    def read_column(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Return rows [start, stop) of a column, by default all. For "query_sizes" the range counts queries."""
        if name not in self._columns:
            raise StoreError(f"{self.path} has no column {name!r}; it has {', '.join(self.columns) or 'none'}")
        arrays = self._columns[name]
        starts = _running_totals([array.layout.rows for array in arrays])
        start, stop = int(start), starts[-1] if stop is None else int(stop)
        layout, shares = arrays[0].layout, overlaps(starts, start, stop)
        values = np.empty((stop - start, *layout.shape[1:]), np.dtype(layout.dtype).newbyteorder("<"))
        as_bytes = values.reshape(-1).view(np.uint8).reshape(len(values), layout.width)
        with self._reporting_replacement():
            for index, local_row, positions in shares:
                arrays[index].read_rows(local_row, as_bytes[positions])
        return values

    def read_query_sizes(self) -> np.ndarray | None:
        """Return the number of rows of each query, as int64, or None for a store without queries."""
        return self.read_column("query_sizes") if "query_sizes" in self._columns else None

    def read_kept(self, name: str, start: int = 0, stop: int | None = None) -> "pa.ChunkedArray":
        """Return rows [start, stop) of an unbinned column, by default all. Only the files that hold them are read."""
        import pyarrow as pa

        if name not in self._kept:
            raise StoreError(f"{self.path} has no kept column {name!r}; it has {', '.join(self.kept_names) or 'none'}")
        files = self._kept[name]
        shares = overlaps(_running_totals([file.rows for file in files]), start, self.rows if stop is None else stop)
        with self._reporting_replacement():
            return pa.chunked_array(
                read_kept_file(self.folder, files[index]).slice(first, positions.stop - positions.start)
                for index, first, positions in shares or [(0, 0, slice(0, 0))]  # An empty result needs its type too.
            )

    def read_skipped(self, start: int, stop: int) -> np.ndarray:
        """Return a bool for each of the input's rows [start, stop), which is true if binning skipped the row."""
        flags = np.zeros(stop - start, bool)
        starts = _running_totals([segment.input_rows or segment.rows for segment in self.manifest.row_segments])
        for index, row, share in overlaps(starts, start, stop):
            if array := self._skipped[index]:
                byte, bit = divmod(row, 8)
                bits = bit + share.stop - share.start
                packed = np.empty((-(-bits // 8), 1), np.uint8)
                array.read_rows(byte, packed)
                flags[share] = np.unpackbits(packed, count=bits, bitorder="little")[bit:]
        return flags

    def verify(self, on_bytes: Callable[[int], object] | None = None, threads: int = 8) -> list[StoreError]:
        """Read every file again, and return one error for each that is damaged or missing.

        `on_bytes` is called, on the caller's thread, with counts that add up to `nbytes`.
        """
        folder = open_folder(self.path) if self.is_remote else self.folder  # Bypass any cached copies.
        return find_damage(folder, self.manifest, on_bytes, threads)

    def _locate_block(self, block: int) -> tuple[list[ArrayReader], int]:
        if not 0 <= block < self._first_blocks[-1]:
            raise IndexError(f"block {block} is not among {self._first_blocks[-1]}")
        segment = bisect.bisect_right(self._first_blocks, block) - 1
        return self._bins[segment], int(block) - self._first_blocks[segment]

    @contextlib.contextmanager
    def _reporting_replacement(self) -> Iterator[None]:
        """If a read in the `with` body fails because a writer has replaced the store, make the error say so."""
        try:
            yield
        except StoreError as error:
            if not isinstance(error, Inaccessible) and self._is_replaced():
                raise StoreError(f"{self.path} was replaced while it was in use: {error}") from error.__cause__
            raise

    def _is_replaced(self) -> bool:
        with contextlib.suppress(StoreError):
            return not self.manifest.part_names() <= read_manifest(self.folder).part_names()
        return False


def _reopen(path: Location, fingerprint: str, cache: Cache | None) -> Store:
    store = Store.open(path, cache)
    if store.fingerprint != fingerprint:
        raise StoreError(f"{path} holds another store than the one that this run opened")
    return store


def _running_totals(sizes: Sequence[int]) -> list[int]:
    return list(itertools.accumulate(sizes, initial=0))


def overlaps(starts: Sequence[int], start: int, stop: int, unit: str = "rows") -> list[tuple[int, int, slice]]:
    """Split [start, stop) among the parts [starts[i], starts[i + 1]). If it does not fit, raise IndexError in `unit`s.

    For each part that it touches, return i, the overlap's offset in the part, and its slice counted from `start`.
    """
    start, stop = int(start), int(stop)
    if not 0 <= start <= stop <= starts[-1]:
        raise IndexError(f"{unit} {start} to {stop} are not among {starts[-1]}")
    found = []
    for index in range(bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, stop)):
        low, high = max(start, starts[index]), min(stop, starts[index + 1])
        found.append((index, low - starts[index], slice(low - start, high - start)))
    return found


def _unpack(rows: np.ndarray, byte: int, shift: int, bits: int) -> np.ndarray:
    if bits == 16:
        return rows.view("<u2")[:, byte // 2]
    return rows[:, byte] if bits == 8 else (rows[:, byte] >> shift) & ((1 << bits) - 1)
