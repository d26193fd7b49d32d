"""Kernels on the entries of sparse features. The twin of `entries.cu`.

Entries may have been damaged in memory before a checksum says so. So no entry is trusted to point into a buffer.
"""

import numpy as np

from oocgbm_kernels.cpu.memory import add_pair_to_cell, array_at, load_uint32
from oocgbm_kernels.cpu.partition import to_fixed_point
from oocgbm_kernels.cpu.threads import compiled, inlined
from oocgbm_kernels.records import CELL_BYTES, ENTRY_ROW_BITS

_BLOCK_ROWS = 1 << ENTRY_ROW_BITS
_ENTRIES_AT_ONCE = 2048
_FEATURE_RANGES = 4096

u32, u64 = np.uint32, np.uint64


@compiled
def cut_features(chunks: np.ndarray, first: int, stop: int, parts: int) -> np.ndarray:
    """Returns the `parts + 1` bounds that cut features [first, stop) into ranges with about equally many entries."""
    step, counts = (stop - first) // _FEATURE_RANGES + 1, np.zeros(_FEATURE_RANGES, np.int64)
    for chunk in chunks:
        counts[min(max(chunk.first_feature - first, 0) // step, _FEATURE_RANGES - 1)] += chunk.entries
    bounds, total, seen, part = np.full(parts + 1, stop), counts.sum(), 0, 0
    for index in range(_FEATURE_RANGES):
        while part < parts and seen * parts >= part * total:
            bounds[part], part = min(first + index * step, stop), part + 1
        seen += counts[index]
    return bounds


@compiled
def _describe_rows(
    words: np.ndarray,
    gradients: np.ndarray,
    bucket_of: np.ndarray,
    buckets: np.ndarray,
    shift: int,
    rows: np.ndarray,
    is_wanted: np.ndarray,
) -> tuple[int, bool]:
    """Fills `rows` with a block's (gradient, hessian, bucket), and `is_wanted` with whether a row has anything to add.

    The values are their low 32 bits, or with a `shift` of 32 what those leave. Returns how many rows are wanted, and
    whether any value needs more than 32 bits.
    """
    count, is_wide = 0, False
    is_wanted[len(words) :], rows[len(words) :] = 0, 0
    for row in range(len(words)):
        number = bucket_of[u64(words[row])]
        bucket = buckets[u64(max(number, 0))]
        gradient = to_fixed_point(gradients[row, 0], bucket.gradient_scale)
        hessian = to_fixed_point(gradients[row, 1], bucket.hessian_scale)
        high_gradient, high_hessian = gradient - np.int32(gradient) >> 32, hessian - np.int32(hessian) >> 32
        has_high_bits = (number >= 0) & (high_gradient | high_hessian != 0)
        rows[row, 0], rows[row, 1] = (high_gradient, high_hessian) if shift else (gradient, hessian)
        rows[row, 2], is_wanted[row] = number, has_high_bits if shift else number >= 0
        count, is_wide = count + is_wanted[row], is_wide | has_high_bits
    return count, is_wide


@inlined
def _add_wanted(
    entries: np.ndarray,
    bits: np.uint64,
    first_number: int,
    first_cells: np.ndarray,
    end_cell: int,
    rows: np.ndarray,
    shift: int,
    addresses: np.ndarray,
) -> None:
    """Adds `entries`, whose rows are all wanted. `first_cells` starts with their chunk's feature `first_number`."""
    bin_mask, table = (u64(1) << bits) - u64(1), np.int64(rows.ctypes.data)
    for index in range(len(entries)):
        key = u64(entries[index]) >> bits
        number, row = u64(np.int64(key >> u64(ENTRY_ROW_BITS)) - first_number), key & u64(_BLOCK_ROWS - 1)
        if number < u64(len(first_cells)) and first_cells[number] >= 0:
            cell, record = first_cells[number] + np.int64(u64(entries[index]) & bin_mask), table + 12 * np.int64(row)
            if cell < end_cell:
                add_pair_to_cell(addresses[u64(load_uint32(record + 8))] + cell * CELL_BYTES, record, shift)


@compiled
def add_entries(
    chunks: np.ndarray,
    sparse_cells: np.ndarray,
    nodes: np.ndarray,
    gradients: np.ndarray,
    word_buckets: np.ndarray,
    buckets: np.ndarray,
    addresses: np.ndarray,
    end_cell: int,
    first_feature: int,
    end_feature: int,
) -> None:
    """Adds the entries of some features to the histograms, whose cell 0 would be at each bucket's of `addresses`.

    An entry costs least if its row's values are at hand in one small record. So those are int32, and the rare ones that
    are larger add their high bits in a second sweep. The processor cannot predict which entries are in wanted rows, so
    those are first collected without a branch.
    """
    rows, is_wanted = np.empty((_BLOCK_ROWS, 3), np.int32), np.empty(_BLOCK_ROWS, np.uint8)
    wanted = np.empty(_ENTRIES_AT_ONCE + 1, u32)
    for tree in range(len(nodes)):
        has_wide_values = False
        for shift in range(0, 64, 32):
            first_row, wants_all, wants_any = -1, False, False
            for chunk in chunks[: len(chunks) * (shift == 0 or has_wide_values)]:
                entries, bits = array_at(chunk.location, chunk.entries, u32), u64(chunk.bin_bits)
                last_feature = chunk.first_feature + np.int64(entries[-1] >> bits >> u64(ENTRY_ROW_BITS))
                if chunk.first_feature >= end_feature or last_feature < first_feature:
                    continue
                if chunk.first_row != first_row:
                    first_row = chunk.first_row
                    words, values = nodes[tree][first_row:][:_BLOCK_ROWS], gradients[tree][first_row:]
                    count, is_wide = _describe_rows(words, values, word_buckets[tree], buckets, shift, rows, is_wanted)
                    wants_all, wants_any, has_wide_values = count == len(words), count > 0, has_wide_values or is_wide

                own_first = max(first_feature, chunk.first_feature)
                cells = own_first - chunk.first_feature, sparse_cells[own_first:end_feature], end_cell
                for first in range(0, len(entries) * wants_any, _ENTRIES_AT_ONCE):
                    some = entries[first : first + _ENTRIES_AT_ONCE]
                    if not wants_all:
                        kept = u64(0)
                        for index in range(len(some)):
                            wanted[kept] = entry = some[index]
                            kept += is_wanted[u64(entry) >> bits & u64(_BLOCK_ROWS - 1)]
                        some = wanted[:kept]
                    _add_wanted(some, bits, *cells, rows, shift, addresses)


@compiled
def select_entries(
    chunks: np.ndarray,
    is_kept: np.ndarray,
    new_rows: np.ndarray,
    targets: np.ndarray,
    counts: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Does `Kernels.select_entries` for chunks [start, stop). If `targets` is empty, it only counts."""
    for index in range(start, stop):
        chunk, count = chunks[index], 0
        target = targets[index] if len(targets) else chunk
        kept, bits = array_at(target.location, target.entries if len(targets) else 0, u32), np.int64(chunk.bin_bits)
        for entry in array_at(chunk.location, chunk.entries, u32):
            key = np.int64(entry) >> bits
            feature, row = chunk.first_feature + (key >> ENTRY_ROW_BITS), chunk.first_row + key % _BLOCK_ROWS
            if feature < len(is_kept) and row < len(new_rows) and is_kept[feature] and new_rows[row] >= 0:
                if count < len(kept):
                    kept[count] = entry & ~(_BLOCK_ROWS - 1 << bits) | new_rows[row] - target.first_row << bits
                count += 1
        counts[index] = count
