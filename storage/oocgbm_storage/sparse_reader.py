"""Finds the bundles' entries in the tiles of a sparse array."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from oocgbm_storage.bin_reader import IndexedReader, Shares, Spots
from oocgbm_storage.chunk_index import RecentPages
from oocgbm_storage.feature_runs import FeatureRuns, expand_ranges
from oocgbm_storage.folders.base import Readable, StoreFolder
from oocgbm_storage.parts import SparseEntry
from oocgbm_storage.sparse_layout import ENTRY_BYTES, Bundles


class SparseReader(IndexedReader):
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
