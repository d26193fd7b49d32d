"""`Store`, which reads a store and all that was appended to it as one table: blocks of rows, each cut into chunks."""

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
from oocgbm_storage.chunks import ChunkPlaces, Entries
from oocgbm_storage.errors import Inaccessible, StoreError
from oocgbm_storage.features import FeatureTable
from oocgbm_storage.folders import open_folder
from oocgbm_storage.folders.base import StoreFolder
from oocgbm_storage.folders.cached import Cache, cached_folder
from oocgbm_storage.kept import read_kept_file
from oocgbm_storage.locations import Location
from oocgbm_storage.manifest import MANIFEST_NAME, Manifest, holds_store, read_manifest
from oocgbm_storage.parts import BinEntry
from oocgbm_storage.remote.path import RemotePath
from oocgbm_storage.store_bins import StoreBins
from oocgbm_storage.verification import find_damage

if TYPE_CHECKING:
    import pyarrow as pa

# Python reads large chunks in batches, each of which costs it as much as several small chunks do.
_BYTES_AS_SLOW_AS_A_CHUNK = 1 << 17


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
        block_kinds: int32 [blocks]. Blocks of one kind have the same rows, chunk count and answers from `find_chunks`.
        fingerprint: A checksum that is the same for stores with the same content and tile shape.
        generation: A count that starts at 1, and grows each time the store at this path is replaced.
    """

    def __init__(self, folder: StoreFolder, manifest: Manifest) -> None:
        segments = manifest.row_segments
        self._bins = StoreBins(folder, manifest)

        self.folder, self.manifest = folder, manifest
        self.path: Location = folder.path
        self.is_remote: bool = folder.is_remote
        self.rows: int = sum(segment.rows for segment in segments)
        self.input_rows: int = sum(segment.input_rows or segment.rows for segment in segments)
        self.records_skips: bool = all(segment.input_rows is not None for segment in segments)
        self.nbytes: int = sum(array.nbytes for segment in segments for array in segment.bin_arrays())
        self.binning: dict[str, Any] = manifest.binning
        self.column_record: dict[str, Any] = manifest.column_record
        self.origin: dict[str, Any] = manifest.origin
        self.columns: tuple[str, ...] = tuple(segments[0].columns)
        self.kept_names: tuple[str, ...] = tuple(segments[0].kept)
        self.row_segments: int = len(segments)
        self.queries: int = sum(s.columns["query_sizes"].layout.rows for s in segments if "query_sizes" in s.columns)
        self.block_starts: np.ndarray = self._bins.block_starts()
        self.block_kinds: np.ndarray = self._bins.block_kinds()
        self.fingerprint: str = manifest.fingerprint
        self.generation: int = manifest.generation
        self.format_version: int = manifest.format_version

        self._cache: Cache | None = None
        self._with_edges: np.ndarray | None = None  # in a view from `narrowed`
        self._narrowed: Any = None  # the latest such view
        self._uncached_folder = folder
        self._columns = {
            name: [ArrayReader(folder, segment.columns[name]) for segment in segments] for name in self.columns
        }
        self._skipped = [segment.skipped and ArrayReader(folder, segment.skipped) for segment in segments]
        self._kept = {name: [file for segment in segments for file in segment.kept[name]] for name in self.kept_names}

    @classmethod
    def open(cls, path: str | os.PathLike[str], cache: Cache | None = None) -> Self:
        """Open the store at a path or URL, reading only its manifest. Other files are checked when first needed.

        `cache` keeps local copies of the files of a store that is at a URL or on a network file system.
        """
        folder = open_folder(path)
        manifest = read_manifest(folder)
        store = cls(folder if cache is None else cached_folder(folder, cache, manifest.part_names()), manifest)
        store._cache, store._uncached_folder = cache, folder
        return store

    def __reduce__(self) -> tuple[Callable[..., "Store"], tuple[Any, ...]]:
        """Pickle as the path, so that another process reopens the store, with the same credentials and cache."""
        return _reopen, (self.folder.path_to_read(""), self.fingerprint, self._cache, self._with_edges)

    def __repr__(self) -> str:
        return f"Store({str(self.path)!r}, rows={self.rows}, nbytes={self.nbytes})"

    @functools.cached_property
    def features(self) -> FeatureTable:
        if self._with_edges is not None:
            return self.outline(self._with_edges)
        with self._reporting_replacement():
            return self._bins.features.read_table()

    def narrowed(self, features: np.ndarray) -> "Store":
        """Return a view whose `features` have only these features' edges, or this store if that would save little.

        The same features give the same view again.
        """
        if (view := self._narrowed) is None or not np.array_equal(view._with_edges, features):
            if self._bins.features.comes_whole or 2 * len(features) > len(self.outline()):
                return self
            view = object.__new__(Store)
            vars(view).update(vars(self), _with_edges=features, _narrowed=None)
            self._narrowed = view
        return view

    def outline(self, with_edges: ArrayLike | None = None) -> FeatureTable:
        """Return `features`, but perhaps with only the edges of the features `with_edges`, which saves reading."""
        with self._reporting_replacement():
            return self._bins.features.read_outline(None if with_edges is None else np.asarray(with_edges, np.int64))

    @functools.cached_property
    def feature_bytes(self) -> np.ndarray:
        """The stored bytes of each feature over all blocks (float64). Features that share a chunk get equal parts."""
        with self._reporting_replacement():
            return self._bins.feature_bytes()

    def reference_from(self, first: int) -> "Store":
        """Return a view of the features from `first` to the end of its feature segment, to bin new columns with. Its
        bins may not be read, it has no labels or other columns, and its `binning` has only the numbers."""
        whole, starts = self.manifest, self.features.segment_starts
        index = int(starts.searchsorted(first, "right")) - 1
        rows = [dataclasses.replace(s, bins=[s.bins[index]], columns={}, kept={}) for s in whole.row_segments]
        binning = {name: value for name, value in whole.binning.items() if isinstance(value, int | float)}
        record = whole.column_record | {"view": [first, len(self.features)]}
        view = Manifest(binning, [whole.feature_segments[index]], rows, column_record=record)
        view = dataclasses.replace(view, strip_tables=[whole.strip_table(index)])
        reference = Store(self.folder, view.sealed(whole.generation))
        reference.features = self.features.take(np.arange(first, starts[index + 1]))
        return reference

    def find_chunks(self, block: int, features: ArrayLike) -> ChunkPlaces:
        """Return where each of `features` lies in a block. Its chunks are numbered from 0 in file order."""
        with self._reporting_replacement():
            return self._bins.locate(block)[0].find(np.asarray(features, np.int64))

    def chunk_sizes(self, block: int) -> np.ndarray:
        """Return the bytes of each chunk of a block, as read-only int64. A bundle without entries has none."""
        reader, local_block = self._bins.locate(block)
        with self._reporting_replacement():
            return reader.sizes(local_block)

    def chunk_checksums(self, block: int) -> np.ndarray:
        """Return the XXH3 checksum of each chunk of a block, as read-only uint64."""
        reader, local_block = self._bins.locate(block)
        with self._reporting_replacement():
            return reader.checksums(local_block)

    def read_chunks(
        self, block: int, chunks: ArrayLike, out: np.ndarray, *, direct: bool = False, check: bool = True
    ) -> int:
        """Read ascending `chunks` of a block back to back into `out`, a flat uint8 buffer of exactly their size, and
        return the bytes that were read from files.

        `direct` bypasses the page cache where the system can; what is aligned to 4096 bytes then needs no extra copy.
        With `check=False` the caller must compare dense chunks with `chunk_checksums`. Sparse ones are always checked.
        """
        reader, local_block = self._bins.locate(block)
        with self._reporting_replacement():
            return reader.read(local_block, np.asarray(chunks, np.int64), out, direct, check)

    def expect_reading(self, chunks: int, nbytes: int) -> None:
        """Announce the reading of about so many chunks and bytes. If that is much, the compiled reader does it all."""
        self._bins.shared.compiled_reader(chunks + nbytes // _BYTES_AS_SLOW_AS_A_CHUNK)

    def describe_chunk(self, block: int, chunk: int) -> str:
        """Return the names of a chunk's features and its file, for an error message."""
        reader, local_block = self._bins.locate(block)
        return reader.describe(local_block, chunk)

    def read_feature_bins(self, block: int, features: ArrayLike) -> np.ndarray:
        """Return some features' bins in a block, as uint16 [features, rows]. Only their chunks are read."""
        reader, local_block = self._bins.locate(block)
        with self._reporting_replacement():
            return reader.read_bins(local_block, np.asarray(features, np.int64))

    def read_entries(self, block: int, features: ArrayLike) -> Entries:
        """Return the entries of some sparse features in a block. Only their bundles are read."""
        reader, local_block = self._bins.locate(block)
        with self._reporting_replacement():
            return reader.read_entries(local_block, np.asarray(features, np.int64))

    def listed_features(self, index: int, entry: BinEntry) -> np.ndarray:
        """Return the features that an array of the feature segment `index` lists, counted within that segment."""
        with self._reporting_replacement():
            features = self._bins.array(index, entry).features
        return features.at(np.arange(len(features)))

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
        folder = open_folder(self.path) if self.is_remote else self._uncached_folder
        return find_damage(folder, self.manifest, on_bytes, threads)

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


def _reopen(path: Location, fingerprint: str, cache: Cache | None, with_edges: np.ndarray | None = None) -> Store:
    store = Store.open(path, cache)
    if store.fingerprint != fingerprint:
        raise StoreError(f"{path} holds another store than the one that this run opened")
    return store if with_edges is None else store.narrowed(with_edges)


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
