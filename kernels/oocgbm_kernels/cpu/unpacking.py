"""Turns stored columns and sparse rows into the matrices that trees read. The twin of `unpacking.cu`."""

from typing import Any

import numpy as np

from oocgbm_kernels.cpu.memory import address_of, array_at, load_uint16, load_uint32
from oocgbm_kernels.cpu.threads import compiled, inlined
from oocgbm_kernels.forest_records import RowEntries
from oocgbm_kernels.records import ENTRY_BYTES, ENTRY_ROW_BITS


@inlined
def _unpack_dense(source: int, bits: int, first_row: int, bins: np.ndarray) -> None:
    if bits == 16:
        for row in range(len(bins)):
            bins[row] = load_uint16(source + 2 * (first_row + row))
    elif bits == 8:
        column = array_at(source + first_row, len(bins), np.uint8)
        for row in range(len(bins)):
            bins[row] = column[row]
    else:
        column = array_at(source, ((first_row + len(bins)) * bits + 7) // 8, np.uint8)
        for row in range(len(bins)):
            bit = (first_row + row) * bits
            bins[row] = column[np.uint64(bit >> 3)] >> (bit & 7) & (1 << bits) - 1


@inlined
def _unpack_sparse(source: int, column: Any, first_row: int, bins: np.ndarray) -> None:
    for row in range(len(bins)):
        bins[row] = column.omitted_bin
    first_key, low, high = (np.int64(column.feature) << ENTRY_ROW_BITS) + first_row, 0, int(column.entries)
    while low < high:
        middle = (low + high) // 2
        is_before = load_uint32(source + ENTRY_BYTES * middle) >> column.bits < first_key
        low, high = (middle + 1, high) if is_before else (low, middle)
    for index in range(low, column.entries):
        entry = load_uint32(source + ENTRY_BYTES * index)
        row = (entry >> column.bits) - first_key
        if row >= len(bins):
            break
        bins[row] = entry & (1 << column.bits) - 1


@compiled
def unpack_columns(
    chunks: np.ndarray, columns: np.ndarray, block_rows: int, first_row: int, bins: np.ndarray, start: int, stop: int
) -> None:
    """Does the features [start, stop) of `ForestKernels.unpack_columns`."""
    for block in range(first_row // block_rows, (first_row + bins.shape[1] - 1) // block_rows + 1):
        low, high = max(first_row, block * block_rows), min(first_row + bins.shape[1], (block + 1) * block_rows)
        for feature in range(start, stop):
            column, own = columns[block, feature], bins[feature, low - first_row : high - first_row]
            if column.entries < 0:
                _unpack_dense(address_of(chunks) + column.offset, np.int64(column.bits), low % block_rows, own)
            else:
                _unpack_sparse(address_of(chunks) + column.offset, column, low % block_rows, own)


@compiled
def spread_entries(entries: RowEntries, fill: np.ndarray, values: np.ndarray, start: int, stop: int) -> None:
    """Does the rows [start, stop) of `ForestKernels.spread_entries`."""
    starts, columns, given = entries
    for column in range(len(fill)):
        for row in range(start, stop):
            values[column, row] = fill[column]
    for row in range(start, stop):
        for entry in range(starts[row], starts[row + 1]):
            if columns[entry] >= 0:
                values[columns[entry], row] = 0
        for entry in range(starts[row], starts[row + 1]):
            if columns[entry] >= 0:
                values[columns[entry], row] += given[entry]
