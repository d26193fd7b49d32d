"""Kernels on the entries of sparse features. The twin of `entries.cu`.

Entries may have been damaged in memory before a checksum says so. So no entry is trusted to point into a buffer.
"""

import numpy as np

from oocgbm_kernels.cpu.memory import add_to_cell, array_at
from oocgbm_kernels.cpu.partition import to_fixed_point
from oocgbm_kernels.cpu.threads import compiled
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

    Most entries are in rows that no histogram wants, and the processor cannot predict which. So it marks a block's
    wanted rows in a small table, and collects their entries without a branch.
    """
    is_wanted, wanted = np.zeros(_BLOCK_ROWS, np.uint8), np.empty(_ENTRIES_AT_ONCE + 1, u32)
    for tree in range(len(nodes)):
        bucket_of, marked_row = word_buckets[tree], -1
        for chunk in chunks:
            entries, bits = array_at(chunk.location, chunk.entries, u32), u64(chunk.bin_bits)
            last_feature = chunk.first_feature + np.int64(entries[-1] >> bits >> u64(ENTRY_ROW_BITS))
            if chunk.first_feature >= end_feature or last_feature < first_feature:
                continue
            words, values = nodes[tree][chunk.first_row :][:_BLOCK_ROWS], gradients[tree][chunk.first_row :]
            if chunk.first_row != marked_row:
                marked_row, is_wanted[len(words) :] = chunk.first_row, 0
                for row in range(len(words)):
                    is_wanted[row] = bucket_of[u64(words[row])] >= 0

            for first in range(0, len(entries), _ENTRIES_AT_ONCE):
                count = u64(0)
                for index in range(u64(first), u64(min(first + _ENTRIES_AT_ONCE, len(entries)))):
                    wanted[count] = entries[index]
                    count += is_wanted[entries[index] >> bits & u64(_BLOCK_ROWS - 1)]
                for index in range(count):
                    entry = u64(wanted[index])
                    feature = chunk.first_feature + np.int64(entry >> bits >> u64(ENTRY_ROW_BITS))
                    if not first_feature <= feature < end_feature or sparse_cells[u64(feature)] < 0:
                        continue
                    cell = sparse_cells[u64(feature)] + np.int64(entry & (u64(1) << bits) - u64(1))
                    place = entry >> bits & u64(_BLOCK_ROWS - 1)
                    number = u64(bucket_of[u64(words[place])])
                    if cell < end_cell:
                        gradient = to_fixed_point(values[place, 0], buckets[number].gradient_scale)
                        hessian = to_fixed_point(values[place, 1], buckets[number].hessian_scale)
                        add_to_cell(addresses[number] + cell * CELL_BYTES, gradient, hessian)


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
