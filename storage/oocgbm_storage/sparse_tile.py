"""Writes one tile of sparse features, from sorted entries in memory or in the patches of fragments.

On the way an entry is a *key*: the uint64 `feature << 32 | row in the block << 16 | bin`, which sorts as entries do.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import cast

import numpy as np

from oocgbm_storage.bin_files import Tile
from oocgbm_storage.checksums import RunningChecksum, run_checksums
from oocgbm_storage.fragments import PatchReader
from oocgbm_storage.sparse_layout import ENTRY_BYTES, SparsePlan
from oocgbm_storage.tile_output import TileOutput

KEY_BYTES = 8
_FEATURE_SHIFT, _ROW_SHIFT, _FIELD_MASK = 32, 16, 0xFFFF
# Keys are encoded this many at a time, which fits the processor's cache.
_STEP_KEYS = 1 << 15
# A merge holds up to two reads of each patch, their joined copy, and the reads that replace them.
_COPIES_IN_A_MERGE = 6
_LEAST_READ_KEYS = 256
_MOST_MERGED_RUNS = 8


def make_keys(features: np.ndarray, rows: np.ndarray, bins: np.ndarray) -> np.ndarray:
    keys = features.astype(np.uint64)
    for field in (rows, bins):
        keys <<= _ROW_SHIFT
        np.bitwise_or(keys, field, out=keys, dtype=np.uint64, casting="unsafe")
    return keys


def sort_keys(keys: np.ndarray) -> None:
    """Sort `keys` in place. Keys from dense columns are a few sorted runs, which NumPy's stable sort merges faster."""
    is_merge = np.count_nonzero(keys[1:] < keys[:-1]) < _MOST_MERGED_RUNS
    keys.sort(kind="stable" if is_merge else None)


def merge_tile(output: TileOutput, tile: Tile, patches: Sequence[PatchReader], memory: int) -> None:
    """Write and publish a sparse tile whose entries lie in `patches`, in about `memory` bytes."""
    step = max(memory // (KEY_BYTES * _COPIES_IN_A_MERGE * max(len(patches), 1)), _LEAST_READ_KEYS)
    try:
        write_tile(output, tile, sum(reader.bytes_left for reader in patches) // KEY_BYTES, _merge(patches, step))
    except (ValueError, IndexError):
        # Impossible entries may be damage, which the end of their patch reveals.
        for reader in patches:
            while reader.bytes_left:
                reader.read(step * KEY_BYTES)
        raise


def _merge(patches: Sequence[PatchReader], step: int) -> Iterator[np.ndarray]:
    """Yield the keys of all `patches` in order, reading `step` keys of a patch at a time."""
    heads = [np.empty(0, np.uint64)] * len(patches)
    while any(reader.bytes_left for reader in patches):
        for index, reader in enumerate(patches):
            if reader.bytes_left and len(heads[index]) < step:
                heads[index] = np.concatenate([heads[index], reader.read(step * KEY_BYTES).view(np.uint64)])
        # No key that is still unread lies below this bound.
        unfinished = (head[-1] for head, reader in zip(heads, patches, strict=True) if reader.bytes_left)
        bound = min(unfinished, default=~np.uint64(0))
        cuts = [head.searchsorted(bound, "right") for head in heads]
        keys = np.concatenate([head[:cut] for head, cut in zip(heads, cuts, strict=True)])
        heads = [head[cut:] for head, cut in zip(heads, cuts, strict=True)]
        sort_keys(keys)
        yield keys


def write_tile(output: TileOutput, tile: Tile, entries: int, sorted_keys: Iterable[np.ndarray]) -> None:
    """Write and publish a tile whose `entries` keys come in order, in any number of arrays."""
    encoder = _Encoder(tile, output.files.num_bins)
    if entries:
        steps = (keys[at : at + _STEP_KEYS] for keys in sorted_keys for at in range(0, len(keys), _STEP_KEYS))
        with output.open(tile, ENTRY_BYTES * entries) as file:
            offset = 0
            for content in map(encoder.encode, steps):
                file.write(offset, content)
                offset += len(content)
    output.publish(tile, encoder.checksums, encoder.counts)


class _Encoder:
    """Turns a tile's keys into entries, in order, and keeps each bundle's count and checksum."""

    def __init__(self, tile: Tile, num_bins: np.ndarray) -> None:
        bundles, chunks = cast(SparsePlan, tile.array.plan).bundles, slice(tile.chunks.start, tile.chunks.stop)
        self.counts, self.checksums = np.zeros(len(tile.chunks), np.uint32), np.zeros(len(tile.chunks), np.uint64)
        self._least_keys = least_keys(bundles.first_features[chunks] + tile.array.segment.start)
        self._bin_bits, self._num_bins = bundles.bin_bits[chunks], num_bins
        self._last_key = ~np.uint64(0)
        self._running = RunningChecksum()  # of the latest bundle, which the next keys may continue

    def encode(self, keys: np.ndarray) -> np.ndarray:
        """Return the bytes of the entries for the next `keys`."""
        bins = keys.astype(np.uint16)
        self._check(keys, bins)
        first, last = (self._least_keys.searchsorted(keys[[0, -1]], "right") - 1).tolist()
        some = slice(first, last + 1)
        counts = np.diff(keys.searchsorted(self._least_keys[some]), append=len(keys))
        entries = ((keys - np.repeat(self._least_keys[some], counts)) >> _ROW_SHIFT).astype("<u4")
        entries <<= np.repeat(self._bin_bits[some], counts)
        entries |= bins

        self.checksums[some] = run_checksums(entries.view(np.uint8), counts * ENTRY_BYTES)
        if is_continued := self.counts[first] > 0:
            self._running.update(entries[: counts[0]].data)
            self.checksums[first] = self._running.intdigest()
        if last > first or not is_continued:
            self._running = RunningChecksum(entries[-counts[-1] :].data)
        self.counts[some] += counts.astype(np.uint32)
        return entries.view(np.uint8)

    def _check(self, keys: np.ndarray, bins: np.ndarray) -> None:
        is_repeat = np.r_[self._last_key ^ keys[:1], keys[1:] ^ keys[:-1]] <= _FIELD_MASK
        for key in keys[np.flatnonzero(is_repeat)[:1]].tolist():
            row = key >> _ROW_SHIFT & _FIELD_MASK
            raise ValueError(f"feature {key >> _FEATURE_SHIFT} has two entries in row {row} of a block")
        self._last_key = keys[-1]
        features = (keys >> _FEATURE_SHIFT).view(np.int64)
        for at in np.flatnonzero(bins >= self._num_bins.take(features))[:1]:
            raise ValueError(f"feature {features[at]} has no bin {bins[at]}")


def least_keys(features: np.ndarray) -> np.ndarray:
    return features.astype(np.uint64) << _FEATURE_SHIFT
