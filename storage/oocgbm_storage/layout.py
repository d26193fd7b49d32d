"""How a store's rows are cut into blocks, and the layout of its zarr arrays of whole rows, such as the labels."""

import dataclasses
import functools
import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from oocgbm_storage.features import FeatureTable

METADATA_NAME = "zarr.json"
CHECKSUMS_NAME = "checksums"

# This many rows fill whole words at any width.
_ROW_STEP = 128
TILE_BYTES = 32 << 20
# A sparse entry has this many bits for its row in its block.
ROW_BITS = 16
_LEAST_BLOCK_BYTES = 16 << 20
_MOST_ROWS = 1 << 20
_LEAST_COLUMN_ROWS = 1 << 14


@dataclasses.dataclass(frozen=True)
class Layout:
    """An uncompressed zarr array, seen as `groups` x `rows` x `width` bytes.

    A column has the shape [rows] or [rows, values], and counts as one group. Bins in format 1 have the shape
    [groups, rows, width]. A chunk file holds the *strips* of `tile_groups` groups in one block of `block_rows` rows.
    """

    dtype: str
    shape: tuple[int, ...]
    chunks: tuple[int, ...]

    first_row = 0

    @property
    def holds_bins(self) -> bool:
        return len(self.shape) == 3

    @functools.cached_property
    def groups(self) -> int:
        return self.shape[0] if self.holds_bins else 1

    @functools.cached_property
    def tile_groups(self) -> int:
        return self.chunks[0] if self.holds_bins else 1

    @functools.cached_property
    def rows(self) -> int:
        return self.shape[1 if self.holds_bins else 0]

    @functools.cached_property
    def block_rows(self) -> int:
        return self.chunks[1 if self.holds_bins else 0]

    @functools.cached_property
    def width(self) -> int:
        return np.dtype(self.dtype).itemsize * math.prod(self.shape[2 if self.holds_bins else 1 :])

    @functools.cached_property
    def strip_stride(self) -> int:
        """The bytes from the start of one strip in a chunk file to the start of the next, padding included."""
        return self.block_rows * self.width

    @functools.cached_property
    def chunk_bytes(self) -> int:
        return self.tile_groups * self.strip_stride

    @property
    def blocks(self) -> int:
        return ceil_divide(self.rows, self.block_rows)

    @property
    def slabs(self) -> int:
        return ceil_divide(self.groups, self.tile_groups)

    def rows_in(self, block: int) -> int:
        return min(self.block_rows, self.rows - block * self.block_rows)

    def groups_in(self, slab: int) -> range:
        return range(slab * self.tile_groups, min((slab + 1) * self.tile_groups, self.groups))

    def each_chunk(self) -> Iterator[tuple[int, int]]:
        return ((slab, block) for block in range(self.blocks) for slab in range(self.slabs))

    def chunk_key(self, slab: int, block: int) -> str:
        if self.holds_bins:
            return f"c/{slab}/{block}/0"
        return f"c/{block}" + "/0" * (len(self.shape) - 1)

    def zarr_metadata(self) -> bytes:
        return json.dumps(array_metadata(self.dtype, self.shape, self.chunks)).encode()


@dataclasses.dataclass(frozen=True)
class BlockRange:
    """Blocks of one size in a row segment: all its whole blocks, or its shorter last one."""

    first_row: int
    rows: int
    block_rows: int

    @property
    def blocks(self) -> int:
        return self.rows // self.block_rows


def block_ranges(rows: int, block_rows: int) -> list[BlockRange]:
    """Return the whole blocks of a row segment, and then its shorter last block. Either may be absent."""
    rows, block_rows = int(rows), int(block_rows)
    rest = rows % block_rows
    return [span for span in (BlockRange(0, rows - rest, block_rows), BlockRange(rows - rest, rest, rest)) if span.rows]


def array_metadata(dtype: str, shape: tuple[int, ...], chunks: tuple[int, ...], separator: str = "/") -> dict[str, Any]:
    """Return the content of the zarr.json of an uncompressed array."""
    little_endian = {"configuration": {"endian": "little"}} if dtype != "uint8" else {}
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": dtype,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunks}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": separator}},
        "fill_value": 0,
        "codecs": [{"name": "bytes", **little_endian}],
    }


def split_range(start: int, stop: int, step: int) -> Iterator[tuple[int, int, int]]:
    """Cut [start, stop) at the multiples of `step`. For each part [low, high), yield (low // step, low, high)."""
    for index in range(start // step, ceil_divide(stop, step) if stop > start else 0):
        yield index, max(start, index * step), min(stop, (index + 1) * step)


def block_rows_for(rows: int, table: FeatureTable, chunk_rows: int | None) -> int:
    """Return the rows of a block: any `chunk_rows`, rounded up to a multiple of 128, or else 65,536. That is the most
    for a table with sparse features. A narrow dense table gets longer blocks, since each tile costs Python calls."""
    most = 1 << ROW_BITS
    if chunk_rows is not None:
        block_rows = _round_up(int(min(chunk_rows, rows)), _ROW_STEP)
        return min(block_rows, most) if table.is_sparse.any() else block_rows
    while most < _MOST_ROWS and not table.is_sparse.any() and most * int(table.bits.sum()) < 8 * _LEAST_BLOCK_BYTES:
        most *= 2
    return most


def column_layout(dtype: str, shape: tuple[int, ...], block_rows: int) -> Layout:
    """Return the zarr layout of a column such as the labels. Its chunks line up with the blocks of `block_rows` rows,
    so that reading one block's values seldom reads and checksums many rows outside that block."""
    chunk_rows = min(_round_up(_LEAST_COLUMN_ROWS, block_rows), _MOST_ROWS, shape[0])
    return Layout(dtype, shape, (chunk_rows, *shape[1:]))


def balance(total: int, most: int) -> int:
    """Return the length that cuts `total` items into the fewest, most even ranges of at most `most` items."""
    return ceil_divide(total, ceil_divide(total, most))


def ceil_divide(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def _round_up(number: int, step: int) -> int:
    return ceil_divide(number, step) * step
