"""Finds the bundles' entries in the tiles of a sparse array, and checks that they are possible."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from oocgbm_storage.bin_reader import IndexedReader, Shares, Spots
from oocgbm_storage.chunks import batches
from oocgbm_storage.feature_runs import FeatureRuns, expand_ranges
from oocgbm_storage.folders.base import Readable, StoreFolder
from oocgbm_storage.layout import ROW_BITS
from oocgbm_storage.parts import SparseEntry
from oocgbm_storage.recent import Recent
from oocgbm_storage.sparse_layout import ENTRY_BYTES, Bundles

_STEP_ENTRIES = 1 << 16
_STRAY_FEATURE = "an entry's feature is not in its bundle"


class BinLimits(NamedTuple):
    """What the entries of each feature may hold, from the first feature of the array's segment on."""

    num_bins: np.ndarray
    omitted_bin: np.ndarray


class SparseReader(IndexedReader):
    """Reads an array of entries. A chunk is a bundle's entries."""

    is_sparse = True

    def __init__(self, folder: StoreFolder, entry: SparseEntry, pages: Recent) -> None:
        super().__init__(folder, entry, pages)
        self.layout, self._tile_entries = entry.layout, entry.tile_entries

    def _describe(self, attributes: dict[str, Any], features: FeatureRuns) -> None:
        self._bundles, self._stop = Bundles.parse(attributes, self.layout, features), int(features.stops[-1])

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
            chunks,
            slabs,
            ENTRY_BYTES * (first - before[slab_starts[slabs]]),
            ENTRY_BYTES * (before[chunks + 1] - first),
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

    def are_checked(self, block: int, bundles: np.ndarray) -> bool:
        return bool(self.index.of(block).is_valid[bundles].all())

    def check_entries(
        self, block: int, spots: Spots, entries: np.ndarray, limits: BinLimits, name: Callable[..., str]
    ) -> None:
        """Raise StoreError unless the `entries` of the bundles at `spots` are possible. Kernels trust them, and no sum
        of a histogram would show a fault. `name(features)` names features in errors."""
        is_valid, bundles, counts = self.index.of(block).is_valid, spots.chunks, spots.sizes // ENTRY_BYTES
        ends = np.r_[0, np.cumsum(counts)]
        for some in batches(counts, _STEP_ENTRIES):
            chosen = entries[ends[some.start] : ends[some.stop]]
            is_new = len(chosen) and not is_valid[bundles[some]].all()
            if fault := is_new and self._find_fault(bundles[some], counts[some], chosen, limits):
                position, how = fault
                spot = ends.searchsorted(ends[some.start] + position, "right") - 1
                names = name(self._suspects(int(bundles[spot]), int(chosen[position])))
                raise self.folder.damaged(self.tile(int(spots.slabs[spot]), block)[0], f"{how} (reading {names})")
            is_valid[bundles[some]] = True

    def _find_fault(
        self, bundles: np.ndarray, counts: np.ndarray, entries: np.ndarray, limits: BinLimits
    ) -> tuple[int, str] | None:
        """Return the index of an impossible entry, and what is wrong with it."""
        bundles, counts, rows = bundles[counts > 0], counts[counts > 0], self.layout.block_rows
        first_features, lasts = self.bundles.first_features, np.cumsum(counts) - 1
        bits = np.repeat(self.bundles.bin_bits[bundles].astype(np.uint32), counts)
        places = entries >> bits
        is_wrong = places[1:] <= places[:-1]
        is_wrong[lasts[:-1]] = False
        if is_wrong.any():
            return int(is_wrong.argmax()) + 1, "its entries are out of order"
        if rows < 1 << ROW_BITS and (is_wrong := places.astype(np.uint16) >= rows).any():
            return int(is_wrong.argmax()), f"an entry's row is beyond the {rows:,} rows of its block"
        features = np.repeat(first_features[bundles], counts)
        features += places >> ROW_BITS
        is_wrong = (self.bundles.bundle_of(features[lasts]) != bundles) | (features[lasts] >= self._stop)
        if is_wrong.any():
            return int(lasts[is_wrong.argmax()]), _STRAY_FEATURE
        bins, omitted = (entries - (places << bits)).view(np.int32), limits.omitted_bin.take(features)
        for is_wrong, how in [
            (omitted < 0, _STRAY_FEATURE),
            (bins >= limits.num_bins.take(features), "an entry's bin is beyond its feature's bins"),
            (bins == omitted, "an entry has its feature's omitted bin"),
        ]:
            if is_wrong.any():
                return int(is_wrong.argmax()), how
        return None

    def _suspects(self, bundle: int, entry: int) -> np.ndarray:
        """Return the feature of an entry, or if that is not one of its bundle's features, all of those."""
        features = self.features_in(np.array([bundle]))
        feature = self.bundles.first_features[bundle] + (entry >> ROW_BITS + int(self.bundles.bin_bits[bundle]))
        return features[features == feature] if feature in features else features
