"""Kernels on the entries of sparse features. The twin of `entries.cu`.

Entries may have been damaged in memory before a checksum says so. So no entry is trusted to point into a buffer.
"""

from typing import Any, NamedTuple

import numpy as np

from oocgbm_kernels.cpu.memory import (
    FLAGS,
    add_to_cell,
    address_of,
    array_at,
    first_flags,
    load_uint8,
    load_uint32,
    load_uint64,
    lowest_bit,
    prefetch,
)
from oocgbm_kernels.cpu.partition import to_fixed_point
from oocgbm_kernels.cpu.threads import compiled, inlined
from oocgbm_kernels.records import CELL_BYTES, ENTRY_BYTES, ENTRY_ROW_BITS

_BLOCK_ROWS = 1 << ENTRY_ROW_BITS
_ROW_BYTES, _PENDING_BYTES, _MOST_PENDING = 12, 16, 128
# With so few bins, as word counts have, most entries of a feature are in the same one.
_MOST_BITS_FOR_RUNS = 3
_FEATURE_RANGES = 4096

u32, u64 = np.uint32, np.uint64


class _Target(NamedTuple):
    """Where one thread adds entries. It holds addresses, since counting references to arrays would slow each chunk."""

    first_feature: int
    features: int
    first_cells: int
    """The address of the int64 first cell of each of those features."""
    end_cell: int
    histograms: int
    """The address of the int64 address of each bucket's histogram."""
    rows: int
    pending: int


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
def _flag_wanted(chunk: Any, first: int, is_wanted: int) -> int:
    """Returns a bit for each of the next 64 entries of `chunk` from `first` on, set if the entry's row is wanted.

    `is_wanted` is the address of the block's flags, or 0 for all rows.
    """
    entries, count, flags = chunk.location + first * ENTRY_BYTES, min(chunk.entries - first, FLAGS), 0
    if not is_wanted:
        return first_flags(count)
    if count == FLAGS:  # The compiler unrolls this loop.
        for index in range(FLAGS):
            flags |= (
                load_uint8(is_wanted + _row_of(load_uint32(entries + index * ENTRY_BYTES), chunk.bin_bits)) << index
            )
    else:
        for index in range(count):
            flags |= (
                load_uint8(is_wanted + _row_of(load_uint32(entries + index * ENTRY_BYTES), chunk.bin_bits)) << index
            )
    return flags


@inlined
def _row_of(entry: int, bin_bits: int) -> int:
    return entry >> (bin_bits & 31) & _BLOCK_ROWS - 1


@inlined
def _cell_of(entry: int, first_feature: int, bin_bits: int, target: _Target) -> int:
    """Returns the cell of an entry of the chunk that starts at `first_feature`, or -1 if it is not the target's."""
    number = first_feature - target.first_feature + (entry >> (ENTRY_ROW_BITS + bin_bits & 63))
    first_cell = load_uint64(target.first_cells + 8 * number) if u64(number) < u64(target.features) else -1
    cell = first_cell + (entry & (1 << (bin_bits & 31)) - 1)
    return cell if first_cell >= 0 and cell < target.end_cell else -1


@inlined
def _add_to_only_histogram(chunk: Any, target: _Target, is_wanted: int, shift: int) -> None:
    """Adds the entries of `chunk` when there is one bucket. A run of entries with one cell is summed in registers."""
    location, first_feature, bits, histogram = (
        chunk.location,
        chunk.first_feature,
        chunk.bin_bits,
        load_uint64(target.histograms),
    )
    run_key, cell, gradient, hessian, key_mask = -1, -1, 0, 0, ~(_BLOCK_ROWS - 1 << bits)
    for first in range(0, chunk.entries, FLAGS):
        flags = _flag_wanted(chunk, first, is_wanted)
        while flags:
            entry, flags = load_uint32(location + (first + lowest_bit(flags)) * ENTRY_BYTES), flags & flags - 1
            pair = load_uint64(target.rows + _ROW_BYTES * _row_of(entry, bits))
            if entry & key_mask != run_key:
                if cell >= 0:
                    add_to_cell(histogram + cell * CELL_BYTES, gradient << shift, hessian << shift)
                run_key, cell, gradient, hessian = entry & key_mask, _cell_of(entry, first_feature, bits, target), 0, 0
            gradient, hessian = gradient + (pair << 32 >> 32), hessian + (pair >> 32)
    if cell >= 0:
        add_to_cell(histogram + cell * CELL_BYTES, gradient << shift, hessian << shift)


@inlined
def _add_pending(pending: int, count: int, shift: int) -> None:
    """Adds `count` pairs of int32 to their cells. At the address `pending`, each pair follows its cell's address."""
    for item in range(pending, pending + count * _PENDING_BYTES, _PENDING_BYTES):
        cell, pair = array_at(load_uint64(item), 2, np.int64), load_uint64(item + 8)
        cell[0] += pair << 32 >> 32 << shift
        cell[1] += pair >> 32 << shift


@inlined
def _take_chunk(chunk: Any, target: _Target, is_wanted: int, count: int, shift: int) -> int:
    """Puts the entries of `chunk` after the `count` pending ones, adds those in batches, and returns their new count.

    The cells are fetched from RAM while their entries are pending.
    """
    location, first_feature, bits = chunk.location, chunk.first_feature, chunk.bin_bits
    for first in range(0, chunk.entries, FLAGS):
        flags = _flag_wanted(chunk, first, is_wanted)
        while flags:
            entry, flags = load_uint32(location + (first + lowest_bit(flags)) * ENTRY_BYTES), flags & flags - 1
            cell = _cell_of(entry, first_feature, bits, target)
            if cell >= 0:
                record = target.rows + _ROW_BYTES * _row_of(entry, bits)
                address = load_uint64(target.histograms + 8 * load_uint32(record + 8)) + cell * CELL_BYTES
                item = array_at(target.pending + count * _PENDING_BYTES, 2, np.int64)
                item[0], item[1], count = address, load_uint64(record), count + 1
                prefetch(address)
        if count >= _MOST_PENDING:
            _add_pending(target.pending, count, shift)
            count = 0
    return count


@inlined
def _overlaps(chunk: Any, target: _Target) -> bool:
    """Returns whether `chunk` may hold some of the target's features. It reads the chunk only if it must."""
    before = target.first_feature - chunk.first_feature
    if not -target.features < before < 1 << 32 - ENTRY_ROW_BITS - chunk.bin_bits:
        return False
    last = chunk.location + (chunk.entries - 1) * ENTRY_BYTES
    return before <= 0 or load_uint32(last) >> ENTRY_ROW_BITS + chunk.bin_bits >= before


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
    rows: np.ndarray,
    is_wanted: np.ndarray,
    pending: np.ndarray,
) -> None:
    """Adds the entries of some features to the histograms. Cell 0 of bucket b would be at `addresses[b]`.

    An entry costs least if its row's values are at hand in one small record. So those are int32, and the rare ones that
    are larger add their high bits in a second sweep.
    """
    features, first_cells = end_feature - first_feature, address_of(sparse_cells) + 8 * first_feature
    places = (address_of(addresses), address_of(rows), address_of(pending))
    target = _Target(first_feature, features, first_cells, end_cell, *places)
    for tree in range(len(nodes)):
        has_wide_values = False
        for shift in range(0, 64, 32):
            first_row, wants_all, wants_any, count = -1, False, False, 0
            for chunk in chunks[: len(chunks) * (shift == 0 or has_wide_values)]:
                if not _overlaps(chunk, target):
                    continue
                if chunk.first_row != first_row:
                    first_row = chunk.first_row
                    words, values = nodes[tree][first_row:][:_BLOCK_ROWS], gradients[tree][first_row:]
                    wanted, is_wide = _describe_rows(words, values, word_buckets[tree], buckets, shift, rows, is_wanted)
                    wants_all, wants_any, has_wide_values = wanted == len(words), wanted > 0, has_wide_values or is_wide
                flags = 0 if wants_all else address_of(is_wanted)
                if wants_any and len(buckets) == 1 and chunk.bin_bits <= _MOST_BITS_FOR_RUNS:
                    _add_to_only_histogram(chunk, target, flags, shift)
                elif wants_any:
                    count = _take_chunk(chunk, target, flags, count, shift)
            _add_pending(target.pending, count, shift)


def new_scratch() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the arrays `rows`, `is_wanted` and `pending` for one call of `add_entries`."""
    pending = np.empty((_MOST_PENDING + FLAGS) * _PENDING_BYTES, np.uint8)
    return np.empty((_BLOCK_ROWS, _ROW_BYTES // 4), np.int32), np.empty(_BLOCK_ROWS, np.uint8), pending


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
