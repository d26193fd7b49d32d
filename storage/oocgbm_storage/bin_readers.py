"""A reader for each layout of an array of bins: column chunks, sparse entries, and format 1's strips.

Features count within their feature segment here, and blocks and chunks within the array.
"""

import abc
import functools
import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from oocgbm_storage.array_reader import ArrayReader
from oocgbm_storage.checksums import read_checked, read_in_steps, run_checksums
from oocgbm_storage.chunk_index import ChunkIndex, RecentPages
from oocgbm_storage.chunks import batches
from oocgbm_storage.errors import StoreError
from oocgbm_storage.feature_file import StripPlaces
from oocgbm_storage.feature_runs import FeatureRuns, expand_ranges, run_heads
from oocgbm_storage.features import GROUP_BYTES
from oocgbm_storage.folders.base import Readable, StoreFolder
from oocgbm_storage.layout import METADATA_NAME
from oocgbm_storage.parts import ArrayEntry, DenseEntry, SparseEntry
from oocgbm_storage.retries import retried
from oocgbm_storage.sparse_layout import ENTRY_BYTES, Bundles

# Chunks are checked in batches of a size that is still in the processor's cache.
_BATCH_BYTES = 1 << 20


class Spots(NamedTuple):
    """Where some chunks lie in their tiles."""

    slabs: np.ndarray
    offsets: np.ndarray
    sizes: np.ndarray


class Shares(NamedTuple):
    """Ranges of features, and the stored bytes of each feature in them."""

    starts: np.ndarray
    stops: np.ndarray
    nbytes: np.ndarray


class BinReader(abc.ABC):
    """Reads and checks the chunks of one array. It is thread-safe, and opens files only when they are needed."""

    is_sparse = False
    chunks: int  # in each block

    def __init__(self, folder: StoreFolder) -> None:
        self.folder = folder

    @property
    @abc.abstractmethod
    def features(self) -> FeatureRuns: ...

    @abc.abstractmethod
    def place(self, features: np.ndarray, positions: np.ndarray) -> Sequence[Any]:
        """Return the fields of `ChunkPlaces` for features at these `positions` among the array's features."""

    @abc.abstractmethod
    def features_in(self, chunks: np.ndarray) -> np.ndarray: ...

    @abc.abstractmethod
    def locate(self, block: int, chunks: np.ndarray) -> Spots: ...

    @abc.abstractmethod
    def tile(self, slab: int, block: int) -> tuple[str, int]:
        """Return the name and size of a tile's file."""

    @abc.abstractmethod
    def checksums(self, block: int) -> np.ndarray: ...

    @abc.abstractmethod
    def shares(self, blocks: range, starts: np.ndarray, stops: np.ndarray) -> Shares:
        """Return the bytes that `blocks` take for each of the features in these ascending ranges."""

    @abc.abstractmethod
    def check_padding(self, file: Readable, slab: int, block: int) -> None:
        """Check that the bytes of a tile that no checksum covers are zeros, unless that was done before."""

    def read(
        self, block: int, chunks: np.ndarray, out: np.ndarray, direct: bool, check: bool, name: Callable[..., str]
    ) -> int:
        """Read ascending `chunks` into the start of `out`, and return the bytes that were read from files for them.
        `name(features)` names features in errors."""
        spots = self.locate(block, chunks)
        ends, read_bytes = np.r_[0, np.cumsum(spots.sizes)], 0
        for start, stop in itertools.pairwise([*run_heads(spots.slabs).tolist(), len(chunks)]):
            if len(target := out[ends[start] : ends[stop]]):
                some = Spots(*(field[start:stop] for field in spots))
                read_bytes += self._read_tile(block, chunks[start:stop], some, target, direct, check, name)
        return read_bytes

    @retried
    def _read_tile(
        self,
        block: int,
        chunks: np.ndarray,
        spots: Spots,
        out: np.ndarray,
        direct: bool,
        check: bool,
        name: Callable[..., str],
    ) -> int:
        slab, suspects, filled, read_bytes = int(spots.slabs[0]), chunks, 0, 0
        tile, size = self.tile(slab, block)
        is_batched = check and not direct and not self.folder.is_remote
        expected = self.checksums(block)[chunks] if check else chunks
        try:
            with self.folder.reading(tile, size, direct=direct) as file:
                # No value depends on the padding, so no request to a server is spent on it.
                if not self.folder.is_remote:
                    self.check_padding(file, slab, block)
                for some in batches(spots.sizes, _BATCH_BYTES) if is_batched else [slice(None)]:
                    offsets, sizes = spots.offsets[some], spots.sizes[some]
                    target = out[filled : filled + int(sizes.sum())]
                    read_bytes += file.read_ranges(offsets, sizes, target)
                    filled += len(target)
                    if check and (is_wrong := run_checksums(target, sizes) != expected[some]).any():
                        suspects = chunks[some][is_wrong]
                        raise self.folder.damaged(tile, "a checksum does not match")
        except StoreError as error:
            error.args = (f"{error} (reading {name(self.features_in(suspects))})",)
            raise
        return read_bytes


class _IndexedReader(BinReader):
    """A reader of an array in format 2, whose zarr.json lists its features."""

    def __init__(self, folder: StoreFolder, entry: DenseEntry | SparseEntry, pages: RecentPages) -> None:
        super().__init__(folder)
        self.chunks, self.index, self._entry = entry.layout.chunks, ChunkIndex(folder, entry, pages), entry
        self._features: FeatureRuns | None = None

    @property
    def features(self) -> FeatureRuns:
        # Two threads may both read the metadata, which does no harm.
        if self._features is None:
            entry, name = self._entry, f"{self._entry.path}/{METADATA_NAME}"
            content = read_checked(self.folder, name, entry.metadata_size, entry.metadata_checksum)
            try:
                attributes = json.loads(content.tobytes())["attributes"]
                features = FeatureRuns.decode(attributes["feature_runs"])
                self._describe(attributes, features)
            except (ValueError, LookupError, TypeError, OverflowError) as error:
                raise self.folder.damaged(name, f"it does not describe an array of bins ({error})") from error
            self._features = features
        return self._features

    @abc.abstractmethod
    def _describe(self, attributes: dict[str, Any], features: FeatureRuns) -> None:
        """Take in the attributes of the array's zarr.json, or raise ValueError if they do not fit its layout."""

    def checksums(self, block: int) -> np.ndarray:
        return self.index.of(block).checksums


class DenseReader(_IndexedReader):
    """Reads an array of column chunks."""

    def __init__(self, folder: StoreFolder, entry: DenseEntry, pages: RecentPages) -> None:
        super().__init__(folder, entry, pages)
        self.layout = entry.layout
        self._padding_checked: set[int] = set()

    def _describe(self, attributes: dict[str, Any], features: FeatureRuns) -> None:
        if len(features) != self.layout.features:
            raise ValueError(f"it lists {len(features)} of its {self.layout.features} features")

    def place(self, features: np.ndarray, positions: np.ndarray) -> Sequence[Any]:
        layout = self.layout
        if layout.features_per_checksum == 1:
            return positions, 0, layout.bits, layout.bits
        slabs, in_tile = np.divmod(positions, layout.tile_features)
        chunks, in_chunk = np.divmod(in_tile, layout.features_per_checksum)
        return slabs * layout.tile_chunks + chunks, in_chunk * (8 * layout.column_bytes), layout.bits, layout.bits

    def features_in(self, chunks: np.ndarray) -> np.ndarray:
        first = self.layout.first_features(chunks)
        return self.features.at(expand_ranges(first, self.layout.first_features(chunks + 1) - first))

    def locate(self, block: int, chunks: np.ndarray) -> Spots:
        layout = self.layout
        first = layout.first_features(chunks)
        slabs, in_tile = np.divmod(first, layout.tile_features)
        return Spots(
            slabs, in_tile * layout.column_bytes, (layout.first_features(chunks + 1) - first) * layout.column_bytes
        )

    def tile(self, slab: int, block: int) -> tuple[str, int]:
        return f"{self._entry.path}/{self.layout.tile_key(slab, block)}", self.layout.tile_bytes

    def shares(self, blocks: range, starts: np.ndarray, stops: np.ndarray) -> Shares:
        return Shares(starts, stops, np.full(len(starts), len(blocks) * self.layout.column_bytes))

    def chunks_in(self, slab: int) -> range:
        return self.layout.chunks_in(slab)

    def used_bytes(self, slab: int, block: int) -> int:
        return len(self.layout.features_in(slab)) * self.layout.column_bytes

    def check_padding(self, file: Readable, slab: int, block: int) -> None:
        used_bytes = self.used_bytes(slab, block)
        if used_bytes < self.layout.tile_bytes and block not in self._padding_checked:
            if any(buffer.any() for buffer in read_in_steps(file, used_bytes, self.layout.tile_bytes)):
                raise self.folder.damaged(self.tile(slab, block)[0], "its padding is not all zeros")
            self._padding_checked.add(block)


class SparseReader(_IndexedReader):
    """Reads an array of entries. A chunk is a bundle's entries."""

    is_sparse = True

    def __init__(self, folder: StoreFolder, entry: SparseEntry, pages: RecentPages) -> None:
        super().__init__(folder, entry, pages)
        self.layout, self._tile_entries = entry.layout, entry.tile_entries

    def _describe(self, attributes: dict[str, Any], features: FeatureRuns) -> None:
        self._bundles = Bundles.parse(attributes, self.layout, features)

    @functools.cached_property
    def bundles(self) -> Bundles:
        _ = self.features  # This reads the metadata.
        return self._bundles

    def place(self, features: np.ndarray, positions: np.ndarray) -> Sequence[Any]:
        chunks = self.bundles.bundle_of(features)
        return chunks, features - self.bundles.first_features[chunks], 0, self.bundles.bin_bits[chunks]

    def features_in(self, chunks: np.ndarray) -> np.ndarray:
        bounds = np.r_[self.features.count_below(self.bundles.first_features), len(self.features)]
        return self.features.at(expand_ranges(bounds[chunks], bounds[chunks + 1] - bounds[chunks]))

    def locate(self, block: int, chunks: np.ndarray) -> Spots:
        slab_starts = self.bundles.slab_starts
        before = np.r_[0, np.cumsum(self.index.of(block).counts, dtype=np.int64)]
        if np.diff(before[slab_starts]).tolist() != self._tile_entries[block]:
            raise self.folder.damaged(self._entry.path, f"its counts do not add up to the tiles of block {block}")
        slabs, first = slab_starts.searchsorted(chunks, "right") - 1, before[chunks]
        return Spots(
            slabs, ENTRY_BYTES * (first - before[slab_starts[slabs]]), ENTRY_BYTES * (before[chunks + 1] - first)
        )

    def tile(self, slab: int, block: int) -> tuple[str, int]:
        return f"{self._entry.path}/{self.layout.tile_key(slab, block)}", ENTRY_BYTES * self._tile_entries[block][slab]

    def shares(self, blocks: range, starts: np.ndarray, stops: np.ndarray) -> Shares:
        entries = sum(self.index.of(block).counts.astype(np.int64) for block in blocks)
        cuts = np.union1d(starts, self.bundles.first_features)
        cuts = cuts[cuts >= starts[0]]
        ends = np.minimum(np.r_[cuts[1:], stops[-1]], stops[starts.searchsorted(cuts, "right") - 1])
        cuts, ends = cuts[cuts < ends], ends[cuts < ends]
        bundles = self.bundles.bundle_of(cuts)
        return Shares(cuts, ends, ENTRY_BYTES * np.take(entries, bundles) / np.bincount(bundles, ends - cuts)[bundles])

    def chunks_in(self, slab: int) -> range:
        return range(*self.bundles.slab_starts[slab : slab + 2])

    def used_bytes(self, slab: int, block: int) -> int:
        return self.tile(slab, block)[1]

    def check_padding(self, file: Readable, slab: int, block: int) -> None:
        """Do nothing, since a tile of entries has no padding."""


class StripReader(BinReader):
    """Reads an array in format 1, whose chunks are strips. `read_places` returns its feature segment's packing."""

    def __init__(self, folder: StoreFolder, entry: ArrayEntry, read_places: Callable[[], StripPlaces]) -> None:
        super().__init__(folder)
        self.layout, self.chunks, self.array = entry.layout, entry.layout.groups, ArrayReader(folder, entry)
        self._read_places = read_places

    @functools.cached_property
    def _first_group(self) -> int:
        """The number of the array's first group. An array has all the groups of its width."""
        groups = np.flatnonzero(self._read_places().group_widths == self.layout.width)
        if len(groups) != self.chunks:
            raise self.folder.damaged(METADATA_NAME, "its bins do not fit its feature table")
        return int(groups[0])

    @functools.cached_property
    def features(self) -> FeatureRuns:
        groups = self._read_places().groups - self._first_group
        return FeatureRuns.decode(FeatureRuns.encode(np.flatnonzero((groups >= 0) & (groups < self.chunks))))

    def place(self, features: np.ndarray, positions: np.ndarray) -> Sequence[Any]:
        places = self._read_places()
        groups, first = np.divmod(places.first_bits[features], 8 * GROUP_BYTES)
        return groups - self._first_group, first, 8 * self.layout.width, places.bits[features]

    def features_in(self, chunks: np.ndarray) -> np.ndarray:
        return np.flatnonzero(np.isin(self._read_places().groups, chunks + self._first_group))

    def locate(self, block: int, chunks: np.ndarray) -> Spots:
        layout = self.layout
        slabs, in_tile = np.divmod(chunks, layout.tile_groups)
        return Spots(slabs, in_tile * layout.strip_stride, np.full(len(chunks), layout.rows_in(block) * layout.width))

    def tile(self, slab: int, block: int) -> tuple[str, int]:
        return self.array.chunk_name(slab, block), self.layout.chunk_bytes

    def checksums(self, block: int) -> np.ndarray:
        return self.array.checksums(block)

    def shares(self, blocks: range, starts: np.ndarray, stops: np.ndarray) -> Shares:
        features = expand_ranges(starts, stops - starts)
        groups = self._read_places().groups[features]
        strip_bytes = sum(map(self.layout.rows_in, blocks)) * self.layout.width
        return Shares(features, features + 1, strip_bytes / np.bincount(groups)[groups])

    def check_padding(self, file: Readable, slab: int, block: int) -> None:
        self.array.check_padding_once(file, slab, block)
