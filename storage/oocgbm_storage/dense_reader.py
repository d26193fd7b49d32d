"""Finds the column chunks in the tiles of a dense array."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from oocgbm_storage.bin_reader import IndexedReader, Shares, Spots
from oocgbm_storage.checksums import read_in_steps
from oocgbm_storage.feature_runs import FeatureRuns, expand_ranges
from oocgbm_storage.folders.base import Readable, StoreFolder
from oocgbm_storage.parts import DenseEntry
from oocgbm_storage.recent import Recent


class DenseReader(IndexedReader):
    """Reads an array of column chunks."""

    def __init__(self, folder: StoreFolder, entry: DenseEntry, pages: Recent) -> None:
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
            chunks,
            slabs,
            in_tile * layout.column_bytes,
            (layout.first_features(chunks + 1) - first) * layout.column_bytes,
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
