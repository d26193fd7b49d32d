"""Works out the fingerprint that a store's content had in format 1, without writing anything.

A checkpoint names its data by fingerprints. A run on a file or an array bins that again when it resumes, which now
gives format 2. The shapes and byte orders here are those of release 0.1.0, and must never change.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from oocgbm_storage.checksums import RunningChecksum, checksum, text_checksum
from oocgbm_storage.feature_file import encode_batch, feature_batch
from oocgbm_storage.features import FeatureTable
from oocgbm_storage.layout import Layout, balance, ceil_divide, column_layout, split_range
from oocgbm_storage.manifest import Manifest, RowSegment
from oocgbm_storage.parts import ArrayEntry, ArrowEntry, BinEntry
from oocgbm_storage.store import Store

_GROUP_BYTES, _ROW_STEP, _TILE_BYTES, _SMALL_TILE_BYTES = 32, 128, 32 << 20, 8 << 20
_WIDE_ROWS, _NARROW_ROWS, _MOST_ROWS = 1 << 16, 1 << 18, 1 << 20
_NUMBER_FIELDS = ("num_bins", "missing", "minimum", "maximum", "most_frequent_bin", "split_support", "bits")
# About this many bins are unpacked at a time, and this many bytes of packed rows are held.
_STEP_SIZE = 4 << 20


def format_1_fingerprint(
    store: Store, chunk_rows: int | None, chunk_features: int | None, advance: Callable[[int], Any]
) -> str:
    """Return the fingerprint of `store` as format 1 would have written it at once, with these two parameters.

    It unpacks all the bins, at two bytes each, and tells `advance` those bytes.
    """
    store = Store(store.folder, store.manifest)  # A narrowed view lacks some edges.
    segments = store.features.segments()
    first_bits = [_pack_row(segment.bits) for segment in segments]
    row_bytes = [4 * ceil_divide(int((at + s.bits).max()), 32) for s, at in zip(segments, first_bits, strict=True)]
    block_rows = _block_rows(store.rows, sum(row_bytes), chunk_rows)
    files, bins = [], []
    for index, (segment, places) in enumerate(zip(segments, first_bits, strict=True)):
        files.append(ArrowEntry("", len(segment), 0, text_checksum(_feature_file(segment, places))))
        strips = _Strips(store, int(store.features.segment_starts[index]), places, row_bytes[index], block_rows)
        bins.append(_bin_arrays(strips.checksums(advance), strips.layouts(segment, chunk_features)))
    columns = {name: _column_array(store, name, block_rows) for name in sorted(store.columns)}
    rows = RowSegment(store.rows, block_rows, bins, columns, store.manifest.row_segments[0].kept)
    return Manifest(store.binning, files, [rows]).sealed(store.generation).fingerprint


def _pack_row(bits: np.ndarray) -> np.ndarray:
    """Return the bit of a packed row at which each feature starts. The widest come first, each width on a new byte."""
    first_bits, used_bytes = np.empty(len(bits), np.int64), 0
    for width in (16, 8, 4, 2, 1):
        count = int(np.count_nonzero(bits == width))
        first_bits[bits == width] = 8 * used_bytes + width * np.arange(count)
        used_bytes += ceil_divide(width * count, 8)
    return first_bits


def _block_rows(rows: int, row_bytes: int, chunk_rows: int | None) -> int:
    most = min(max(_TILE_BYTES // row_bytes, _WIDE_ROWS), _NARROW_ROWS)
    most = min(max(_SMALL_TILE_BYTES // row_bytes, most), _MOST_ROWS)
    return _ROW_STEP * ceil_divide(balance(rows, most) if chunk_rows is None else min(chunk_rows, rows), _ROW_STEP)


def _feature_file(segment: FeatureTable, first_bits: np.ndarray) -> list[Any]:
    numbers = {field: getattr(segment, field) for field in _NUMBER_FIELDS}
    numbers |= {"byte_offset": first_bits // 8, "bit_shift": (first_bits % 8).astype(np.uint8)}
    return encode_batch(feature_batch(segment, numbers, lists_names=True))


class _Strips:
    """The packed rows of the feature segment that starts at `first_feature`, cut into groups and blocks."""

    def __init__(
        self, store: Store, first_feature: int, first_bits: np.ndarray, row_bytes: int, block_rows: int
    ) -> None:
        order = np.argsort(first_bits)
        self._features, self._first_bits = first_feature + order, first_bits[order]
        self._store, self._row_bytes, self._block_rows = store, row_bytes, block_rows

    def layouts(self, segment: FeatureTable, chunk_features: int | None) -> Iterator[Layout]:
        """Yield the layout of the full groups, and then that of a narrower last one. Either may be absent."""
        (groups, rest), rows, block_rows = divmod(self._row_bytes, _GROUP_BYTES), self._store.rows, self._block_rows
        if groups:
            tile_groups = balance(groups, max(1, _TILE_BYTES // (block_rows * _GROUP_BYTES)))
            if chunk_features is not None:
                tile_bits = ceil_divide(chunk_features * int(segment.bits.sum()), len(segment))
                tile_groups = min(groups, ceil_divide(tile_bits, 8 * _GROUP_BYTES))
            yield Layout("uint8", (groups, rows, _GROUP_BYTES), (tile_groups, block_rows, _GROUP_BYTES))
        if rest:
            yield Layout("uint8", (1, rows, rest), (1, block_rows, rest))

    def checksums(self, advance: Callable[[int], Any]) -> np.ndarray:
        """Return the checksum of each strip, as [blocks, groups]."""
        store, starts = self._store, self._store.block_starts.tolist()
        shape = (ceil_divide(store.rows, self._block_rows), ceil_divide(self._row_bytes, _GROUP_BYTES))
        found, step = np.empty(shape, "<u8"), _GROUP_BYTES * max(_STEP_SIZE // (_GROUP_BYTES * starts[1]), 1)
        for _, low, high in split_range(0, self._row_bytes, step):
            running = [RunningChecksum() for _ in range(low, high, _GROUP_BYTES)]
            for block, (first_row, end_row) in enumerate(itertools.pairwise(starts)):
                packed = self._packed(block, end_row - first_row, range(low, high), advance)
                for old_block, start, stop in split_range(first_row, end_row, self._block_rows):
                    for index, strip in enumerate(running):
                        if start % self._block_rows == 0:
                            strip.reset()
                        group = packed[_GROUP_BYTES * index :][:_GROUP_BYTES, start - first_row : stop - first_row]
                        strip.update(np.ascontiguousarray(group.T).data)
                        found[old_block, low // _GROUP_BYTES + index] = strip.intdigest()
        return found

    def _packed(self, block: int, rows: int, part: range, advance: Callable[[int], Any]) -> np.ndarray:
        """Return the bytes `part` of the packed rows of one of the store's blocks, as uint8 [bytes, rows]."""
        packed = np.zeros((len(part), rows), np.uint8)
        first, last = self._first_bits.searchsorted([8 * part.start, 8 * part.stop]).tolist()
        for _, start, stop in split_range(first, last, max(_STEP_SIZE // rows, 1)):
            features, (places, shifts) = self._features[start:stop], np.divmod(self._first_bits[start:stop], 8)
            bins, places = self._store.read_feature_bins(block, features), places - part.start
            for shift in np.unique(shifts).tolist():
                packed[places[shifts == shift]] |= bins[shifts == shift].astype(np.uint8) << shift
            is_wide = self._store.features.bits[features] == 16
            packed[places[is_wide] + 1] = bins[is_wide] >> 8
            advance(bins.nbytes)
        return packed


def _bin_arrays(checksums: np.ndarray, layouts: Iterator[Layout]) -> list[BinEntry]:
    arrays: list[BinEntry] = []
    for layout in layouts:
        arrays.append(_array(layout, checksums[:, : layout.groups]))
        checksums = checksums[:, layout.groups :]
    return arrays


def _column_array(store: Store, name: str, block_rows: int) -> ArrayEntry:
    stored = store.manifest.row_segments[0].columns[name].layout
    layout = column_layout(stored.dtype, stored.shape, block_rows)
    chunks = (store.read_column(name, start, stop) for _, start, stop in split_range(0, layout.rows, layout.block_rows))
    return _array(layout, np.fromiter(map(checksum, chunks), "<u8"))


def _array(layout: Layout, checksums: np.ndarray) -> ArrayEntry:
    return ArrayEntry("", layout, text_checksum([layout.zarr_metadata()]), text_checksum([checksums.tobytes()]))
