"""Gradient histograms of packed bins. The twin of `histogram.cu`.

The work is all pairs of a strip and a listed row, cut into even parts for the threads. If a cut goes through the rows
of one histogram, the later part sums them into a separate buffer, `aside`, which is added when all have finished.
"""

from typing import Any

import numpy as np

from oocgbm_kernels.cpu.memory import add_to_cell, address_of, array_at, load_uint8, load_uint16, load_uint32, prefetch
from oocgbm_kernels.cpu.threads import compiled
from oocgbm_kernels.records import CELL_BYTES, LANES

_LINE_BYTES = LANES * CELL_BYTES
_PREFETCH_ROWS = 12
_CELLS_AT_ONCE = 1024

# From this many rows on, it pays to sum a packed byte as one 256-bin feature and separate its features afterwards.
_LEAST_JOINT_ROWS = 512

u64 = np.uint64


@compiled
def locate_buckets(buckets: np.ndarray, histograms: np.ndarray, first_cell: int) -> np.ndarray:
    """Returns the address that cell 0 would have in each bucket's histogram. `histograms` starts at `first_cell`."""
    addresses = np.empty(len(buckets), np.int64)
    for index, bucket in enumerate(buckets):
        addresses[index] = address_of(histograms) + bucket.slot * histograms.strides[0] - first_cell * CELL_BYTES
    return addresses


@compiled
def clear_buckets(buckets: np.ndarray, histograms: np.ndarray, cells: int, start: int, stop: int) -> None:
    """Zeroes the first `cells` cells in the histograms of buckets [start, stop)."""
    for bucket in buckets[start:stop]:
        words = array_at(address_of(histograms) + bucket.slot * histograms.strides[0], 2 * cells, np.int64)
        for index in range(len(words)):
            words[index] = 0


@compiled
def _add_bytes(strip: int, width: int, rows: np.ndarray, gradients: np.ndarray, cells: int) -> None:
    """Adds `rows` to the histogram at address `cells`, each byte as one feature. A row is `width` bytes of `strip`."""
    last = len(rows) - 1
    for entry in range(len(rows)):
        prefetch(strip + rows[u64(min(entry + _PREFETCH_ROWS, last))] * width)
        bytes = strip + rows[entry] * width
        gradient, hessian = gradients[entry, 0], gradients[entry, 1]
        for first_column in range(0, width, 4):
            word = load_uint32(bytes + first_column)
            for byte in range(4):
                cell = cells + (first_column + byte) * CELL_BYTES + (word >> 8 * byte & 255) * _LINE_BYTES
                add_to_cell(cell, gradient, hessian)


@compiled
def _add_features(
    strip: int, width: int, column_bits: np.ndarray, rows: np.ndarray, gradients: np.ndarray, cells: int
) -> None:
    """Like `_add_bytes`, but for features of any width. `column_bits` is the width of those that start in each byte."""
    for column in range(width):
        bits: Any = np.int64(column_bits[column])
        if bits == 0:
            continue
        for rank in range(max(1, 8 // bits)):
            feature_cells = cells + column * CELL_BYTES + (rank << bits) * _LINE_BYTES
            for entry in range(len(rows)):
                address = strip + rows[entry] * width + column
                bin = load_uint16(address) if bits == 16 else load_uint8(address) >> rank * bits & (1 << bits) - 1
                add_to_cell(feature_cells + bin * _LINE_BYTES, gradients[entry, 0], gradients[entry, 1])


@compiled
def _separate_features(joint: np.ndarray, width: int, column_bits: np.ndarray, cells: int) -> None:
    """Splits `joint`, a histogram of whole bytes, into its features' bins at address `cells`. Then zeroes `joint`."""
    for column in range(width):
        bits: Any = np.int64(column_bits[column])
        for rank in range(8 // bits if bits else 0):
            feature_cells = cells + column * CELL_BYTES + (rank << bits) * _LINE_BYTES
            for byte in range(256):
                if bits < 8 or joint[byte, column, 0] or joint[byte, column, 1]:
                    bin = byte >> rank * bits & (1 << bits) - 1
                    add_to_cell(feature_cells + bin * _LINE_BYTES, joint[byte, column, 0], joint[byte, column, 1])
    joint[:] = 0


@compiled
def build_part(
    strips: np.ndarray,
    strip_groups: np.ndarray,
    groups: np.ndarray,
    column_bits: np.ndarray,
    rows: np.ndarray,
    gradients: np.ndarray,
    bucket_starts: np.ndarray,
    bucket_addresses: np.ndarray,
    aside: np.ndarray,
    start: int,
    stop: int,
) -> tuple[int, int]:
    """Adds items [start, stop) to the histograms. An item is one of `rows` in one of `strips`, strip after strip.

    If `start` falls inside a bucket, which another thread then shares, this thread's rows of it are summed into
    `aside`, and the result is that (strip, bucket). Otherwise it is (-1, -1).
    """
    listed = bucket_starts[len(bucket_addresses)]
    joint = np.empty((0, LANES, 2), np.int64)
    aside_strip, aside_bucket = -1, -1
    for strip in range(start // listed, (stop - 1) // listed + 1):
        group, bits = groups[strip_groups[strip]], column_bits[strip_groups[strip]]
        one_per_byte = group.byte_values != 0
        for column in range(group.width):
            one_per_byte &= bits[column] == 8 or bits[column] == 0
        for bucket in range(len(bucket_addresses)):
            first = max(bucket_starts[bucket], start - strip * listed)
            last = min(bucket_starts[bucket + 1], stop - strip * listed)
            if first >= last:
                continue
            cells = bucket_addresses[bucket] + group.first_cell * CELL_BYTES
            if first > bucket_starts[bucket]:
                cells, aside_strip, aside_bucket = np.int64(aside.ctypes.data), strip, bucket
            if one_per_byte:
                _add_bytes(strips[strip], group.width, rows[first:last], gradients[first:last], cells)
            elif group.byte_values != 0 and last - first >= _LEAST_JOINT_ROWS:
                joint = joint if len(joint) else np.zeros((256, LANES, 2), np.int64)
                _add_bytes(strips[strip], group.width, rows[first:last], gradients[first:last], address_of(joint))
                _separate_features(joint, group.width, bits, cells)
            else:
                _add_features(strips[strip], group.width, bits, rows[first:last], gradients[first:last], cells)
    return aside_strip, aside_bucket


@compiled
def add_slots(sums: np.ndarray, histograms: np.ndarray, start: int, stop: int) -> None:
    """For each (parent, left, right) in `sums`, sets cells [start, stop) of histogram `parent` to left + right."""
    for first in range(start, stop, _CELLS_AT_ONCE):
        for parent, left, right in sums:
            for cell in range(u64(first), u64(min(first + _CELLS_AT_ONCE, stop))):
                for part in range(2):
                    histograms[u64(parent), cell, part] = (
                        histograms[u64(left), cell, part] + histograms[u64(right), cell, part]
                    )
