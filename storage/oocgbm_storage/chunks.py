"""Where features lie in the chunks of a block, and how their bins are taken out of the chunks' bytes."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from oocgbm_storage.feature_runs import expand_ranges
from oocgbm_storage.layout import ROW_BITS

# So many bins are unpacked at a time, which keeps the temporary arrays in the processor's cache.
_STEP_BINS = 1 << 18
_LONG_COLUMN_ROWS = 1 << 14
# For each width below a byte, the uint16 bins in each value of a byte.
_BINS_OF_BYTE = {
    bits: (np.arange(256)[:, None] >> np.arange(0, 8, bits) & (1 << bits) - 1).astype(np.uint16) for bits in (1, 2, 4)
}


class ChunkPlaces(NamedTuple):
    """The place of each of some features in a block. A *chunk* is a run of bytes with a checksum of its own."""

    chunks: np.ndarray  # int64: the chunk that holds the feature
    first: np.ndarray  # int64. Dense: the bit at which row 0 starts. Sparse: the feature, less its bundle's first one
    stride: np.ndarray  # int32. Dense: the bits from one row to the next. Sparse: 0
    bits: np.ndarray  # uint8. Dense: the stored width, which is at most the feature's. Sparse: the bits of a bin

    @classmethod
    def empty(cls, count: int) -> Self:
        return cls(*(np.empty(count, dtype) for dtype in (np.int64, np.int64, np.int32, np.uint8)))

    def take(self, chosen: np.ndarray | slice) -> Self:
        return type(self)(self.chunks[chosen], self.first[chosen], self.stride[chosen], self.bits[chosen])


class Entries(NamedTuple):
    """The entries of some sparse features in a block. Those of the `i`th are at `offsets[i]:offsets[i + 1]`."""

    offsets: np.ndarray  # int64
    rows: np.ndarray  # uint16, ascending for each feature, counted from the block's start
    bins: np.ndarray  # uint16


def batches(sizes: np.ndarray, most: int) -> Iterator[slice]:
    """Cut items of these `sizes` into ranges that each add up to `most` at most, or have only one item."""
    ends, start = np.cumsum(sizes), 0
    while start < len(sizes):
        stop = max(int(ends.searchsorted(ends[start] - sizes[start] + most, "right")), start + 1)
        yield slice(start, stop)
        start = stop


def unpack_dense(
    data: np.ndarray, offsets: np.ndarray, places: ChunkPlaces, out: np.ndarray, lines: np.ndarray
) -> None:
    """Put the bins of dense features into these `lines` of `out`, uint16 [features, rows]. Each feature's chunk is at
    its item of `offsets` in the bytes `data`."""
    rows, starts = out.shape[1], offsets + places.first // 8
    shapes, step = places.stride * 32 + places.bits, max(_STEP_BINS // rows, 1)
    for shape in np.unique(shapes).tolist():
        (stride, bits), alike = divmod(shape, 32), np.flatnonzero(shapes == shape)
        is_column = stride == bits
        length = -(-rows * bits // 8) if is_column else (rows - 1) * stride // 8 + (bits + 7) // 8
        windows = sliding_window_view(data, length)
        # Indexing by a single number saves two copies, which for long columns is worth a call each.
        for some in alike.tolist() if rows >= _LONG_COLUMN_ROWS else np.split(alike, range(step, len(alike), step)):
            if is_column:
                out[lines[some]] = _unpack_columns(windows[starts[some]], bits)[..., :rows]
            elif bits == 16:
                out[lines[some]] = windows.view("<u2")[:, :: stride // 16][starts[some]]
            else:
                shifts = (places.first[some, None] % 8).astype(np.uint8)
                out[lines[some]] = windows[:, :: stride // 8][starts[some]] >> shifts & (1 << bits) - 1


def _unpack_columns(columns: np.ndarray, bits: int) -> np.ndarray:
    if bits == 1:
        return np.unpackbits(columns, axis=-1, bitorder="little")
    if bits < 8:
        return _BINS_OF_BYTE[bits].take(columns, axis=0).reshape(*columns.shape[:-1], -1)
    return columns.view("<u2") if bits == 16 else columns


def select_entries(entries: np.ndarray, starts: np.ndarray, stops: np.ndarray, places: ChunkPlaces) -> Entries:
    """Return the entries of sparse features, whose bundles are each at `starts[i]:stops[i]` in the uint32 `entries`."""
    shifts = places.bits + np.uint8(ROW_BITS)
    low, high = (_search(entries, starts, stops, first << shifts) for first in (places.first, places.first + 1))
    counts = high - low
    chosen, bits = entries[expand_ranges(low, counts)], np.repeat(places.bits, counts)
    places_in_bundle = chosen >> bits
    bins = chosen - (places_in_bundle << bits)
    return Entries(np.r_[0, np.cumsum(counts)], places_in_bundle.astype(np.uint16), bins.astype(np.uint16))


def _search(values: np.ndarray, starts: np.ndarray, stops: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Return, for each ascending range of `values`, the index of its first value that is not below its bound."""
    found = starts.copy()
    longest = int((stops - starts).max(initial=0))
    for power in reversed(range(longest.bit_length())):
        probe = found + ((1 << power) - 1)
        found += ((probe < stops) & (values.take(probe, mode="clip") < bounds)) * (1 << power)
    return found
