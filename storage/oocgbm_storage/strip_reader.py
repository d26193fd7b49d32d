"""Finds the strips in the tiles of an array in format 1."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from oocgbm_storage.array_reader import ArrayReader
from oocgbm_storage.bin_reader import BinReader, Shares, Spots
from oocgbm_storage.feature_file import GROUP_BYTES, StripPlaces
from oocgbm_storage.feature_runs import FeatureRuns, expand_ranges
from oocgbm_storage.folders.base import Readable, StoreFolder
from oocgbm_storage.layout import METADATA_NAME
from oocgbm_storage.parts import ArrayEntry


class StripReader(BinReader):
    """Reads an array in format 1, whose chunks are strips. `read_places` returns its feature segment's packing."""

    def __init__(self, folder: StoreFolder, entry: ArrayEntry, read_places: Callable[[], StripPlaces]) -> None:
        super().__init__(folder)
        self.layout, self.chunks, self.slabs = entry.layout, entry.layout.groups, entry.layout.slabs
        self._array, self._read_places = ArrayReader(folder, entry), read_places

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
        return Spots(
            chunks, slabs, in_tile * layout.strip_stride, np.full(len(chunks), layout.rows_in(block) * layout.width)
        )

    def tile(self, slab: int, block: int) -> tuple[str, int]:
        return self._array.chunk_name(slab, block), self.layout.chunk_bytes

    def checksums(self, block: int) -> np.ndarray:
        return self._array.checksums(block)

    def chunks_in(self, slab: int) -> range:
        return self.layout.groups_in(slab)

    def used_bytes(self, slab: int, block: int) -> int:
        return len(self.chunks_in(slab)) * self.layout.rows_in(block) * self.layout.width

    def shares(self, blocks: range, starts: np.ndarray, stops: np.ndarray) -> Shares:
        features = expand_ranges(starts, stops - starts)
        groups = self._read_places().groups[features]
        strip_bytes = sum(map(self.layout.rows_in, blocks)) * self.layout.width
        return Shares(features, features + 1, strip_bytes / np.bincount(groups)[groups])

    def check_padding(self, file: Readable, slab: int, block: int) -> None:
        self._array.check_padding_once(file, slab, block)
