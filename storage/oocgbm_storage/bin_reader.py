"""`BinReader`: what the readers of dense arrays, sparse arrays and format 1's strips have in common.

Features count within their feature segment here, and blocks and chunks within the array.
"""

import abc
import functools
import itertools
import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from oocgbm_storage.checksums import read_checked, run_checksums
from oocgbm_storage.chunk_index import ChunkIndex
from oocgbm_storage.chunks import batches
from oocgbm_storage.errors import StoreError, suppress_damage
from oocgbm_storage.feature_runs import FeatureRuns, run_heads
from oocgbm_storage.folders.base import Readable, StoreFolder
from oocgbm_storage.layout import METADATA_NAME
from oocgbm_storage.parts import DenseEntry, SparseEntry
from oocgbm_storage.recent import Recent
from oocgbm_storage.retries import retried

# Chunks are checked in batches of a size that is still in the processor's cache.
_BATCH_BYTES = 1 << 20
# This list may be long, and is mostly the same in every row segment, so it is parsed apart from the other metadata.
_FEATURE_RUNS = re.compile(rb'(?<="feature_runs":)\s*(\[[^\]]*\])')


class Spots(NamedTuple):
    """Where some chunks lie in their tiles."""

    chunks: np.ndarray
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
    slabs: int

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

    @functools.cached_property
    def slab_starts(self) -> np.ndarray:
        """The first chunk of each slab, and then the number of chunks."""
        return np.array([*(self.chunks_in(slab).start for slab in range(self.slabs)), self.chunks])

    @abc.abstractmethod
    def chunks_in(self, slab: int) -> range: ...

    @abc.abstractmethod
    def used_bytes(self, slab: int, block: int) -> int:
        """Return the bytes of a tile, without its padding."""

    @abc.abstractmethod
    def checksums(self, block: int) -> np.ndarray: ...

    @abc.abstractmethod
    def shares(self, blocks: range, starts: np.ndarray, stops: np.ndarray) -> Shares:
        """Return the bytes that `blocks` take for each of the features in these ascending ranges."""

    @abc.abstractmethod
    def check_padding(self, file: Readable, slab: int, block: int) -> None:
        """Check that the bytes of a tile that no checksum covers are zeros, unless that was done before."""

    @retried
    def check_tile(self, slab: int, block: int) -> None:
        """Check a tile's size and padding."""
        with self.folder.reading(*self.tile(slab, block)) as file:
            self.check_padding(file, slab, block)

    def read(
        self, block: int, spots: Spots, out: np.ndarray, direct: bool, check: bool, name: Callable[..., str]
    ) -> int:
        """Read the ascending chunks at `spots` into `out`, and return the bytes that were read from files for them.
        `name(features)` names features in errors."""
        ends, read_bytes = np.r_[0, np.cumsum(spots.sizes)], 0
        for start, stop in itertools.pairwise([*run_heads(spots.slabs).tolist(), len(spots.slabs)]):
            if len(target := out[ends[start] : ends[stop]]):
                some = Spots(*(field[start:stop] for field in spots))
                read_bytes += self._read_tile(block, some, target, direct, check, name)
        return read_bytes

    @retried
    def _read_tile(
        self,
        block: int,
        spots: Spots,
        out: np.ndarray,
        direct: bool,
        check: bool,
        name: Callable[..., str],
    ) -> int:
        chunks = suspects = spots.chunks
        slab, filled, read_bytes = int(spots.slabs[0]), 0, 0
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
            with suppress_damage():  # The files that name the features may be damaged too.
                error.args = (f"{error} (reading {name(self.features_in(suspects))})",)
            raise
        return read_bytes


class IndexedReader(BinReader):
    """A reader of an array in format 2, whose zarr.json lists its features."""

    def __init__(self, folder: StoreFolder, entry: DenseEntry | SparseEntry, pages: Recent) -> None:
        super().__init__(folder)
        self.chunks, self.index, self._entry = entry.layout.chunks, ChunkIndex(folder, entry, pages), entry
        self.slabs = entry.layout.slabs
        self._features: FeatureRuns | None = None

    @property
    def features(self) -> FeatureRuns:
        # Two threads may both read the metadata, which does no harm.
        if self._features is None:
            entry, name = self._entry, f"{self._entry.path}/{METADATA_NAME}"
            content = read_checked(self.folder, name, entry.metadata_size, entry.metadata_checksum)
            try:
                before, runs, after = _FEATURE_RUNS.split(content.tobytes())
                attributes, features = json.loads(before + b"[]" + after)["attributes"], FeatureRuns.parse(runs)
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
