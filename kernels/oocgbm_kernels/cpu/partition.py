"""Sends rows [start, stop) down the trees, and lists them by node. The twin of `partition.cu`.

A row's *word* is its entry in `nodes`. The processor cannot predict whether a row takes part, so the loops first
collect the rows that do, a few thousand at a time and without a branch.
"""

import numpy as np

from oocgbm_kernels.cpu.memory import load_uint32
from oocgbm_kernels.cpu.threads import compiled
from oocgbm_kernels.cpu.word_sums import words_of_double
from oocgbm_kernels.records import DROPPED_HESSIAN

_ROWS_AT_ONCE = 2048

u64 = np.uint64


@compiled
def to_fixed_point(value: np.float32, scale: np.float32) -> np.int64:
    return np.int64(np.rint(value * scale))


@compiled
def hash_row(key: u64, row: int) -> u64:
    """Returns 64 random bits for a row or feature number: output number `row` of SplitMix64, seeded with `key`."""
    z = key + u64(row) * u64(0x9E3779B97F4A7C15)
    z = (z ^ z >> u64(30)) * u64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> u64(27)) * u64(0x94D049BB133111EB)
    return z ^ z >> u64(31)


@compiled
def start_trees(
    nodes: np.ndarray,
    first_row: int,
    row_numbers: np.ndarray,
    selected: np.ndarray,
    key: u64,
    threshold: u64,
    gradients: np.ndarray,
    scales: np.ndarray,
    start: int,
    stop: int,
) -> np.ndarray:
    """Puts rows [start, stop) in the roots. Returns by tree the bag's gradient and hessian, and `nodes`' word sum."""
    totals = np.empty((len(nodes), 3), np.int64)
    for tree in range(len(nodes)):
        words, values, gradient_scale, hessian_scale = nodes[tree], gradients[tree], scales[tree, 0], scales[tree, 1]
        for row in range(u64(start), u64(stop)):
            out_of_bag = np.float32(values[row, 1]).view(np.uint32) == DROPPED_HESSIAN
            out_of_bag |= len(selected) > 0 and selected[row] == 0
            if threshold >> u64(32) == 0:
                number = row_numbers[row] if len(row_numbers) else first_row + np.int64(row)
                out_of_bag |= hash_row(key, number) >> u64(32) >= threshold
            words[row] = out_of_bag
        gradient = hessian = written = np.int64(0)
        for row in range(u64(start), u64(stop)):
            in_bag_mask = np.int64(words[row]) - 1
            gradient += to_fixed_point(values[row, 0], gradient_scale) & in_bag_mask
            hessian += to_fixed_point(values[row, 1], hessian_scale) & in_bag_mask
            written += words[row]
        totals[tree, 0], totals[tree, 1], totals[tree, 2] = gradient, hessian, written
    return totals


@compiled
def _contains(sets: np.ndarray, first: int, bin: int) -> bool:
    low, high = first + 1, first + sets[first]
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if sets[middle] < bin else (low, middle)
    return sets[low] == bin


@compiled
def _descend(
    strips: np.ndarray, table: np.ndarray, sets: np.ndarray, first_row: int, words: np.ndarray, moving: np.ndarray
) -> np.int64:
    """Sends the page's rows from `first_row` on down the splits in `table`, and updates `words`, their node entries.

    An entry is 2 * node, plus 1 if out of the bag. Returns the change in the entries' sum. `moving` is scratch.
    """
    count, change = u64(0), np.int64(0)
    for row in range(u64(len(words))):
        moving[count] = row
        count += u64(table[u64(words[row] >> 1)].left_child != 0)
    while count:
        still_moving = u64(0)
        for index in range(count):
            row = moving[index]
            word = words[row]
            route = table[u64(word >> 1)]
            # No feature crosses an aligned 4-byte word.
            address = strips[u64(route.strip)] + (first_row + row) * route.width + (route.bit_offset >> 5 << 2)
            bin = load_uint32(address) >> (route.bit_offset & 31) & ((1 << route.bits) - 1)
            right = (bin > route.threshold) != (bin == route.flipped_bin)
            if route.left_set:
                right = not _contains(sets, route.left_set, bin)
            node = route.left_child + right
            words[row] = 2 * node + (word & 1)
            change += node - (word >> 1)
            moving[still_moving] = row
            still_moving += u64(table[u64(node)].left_child != 0)
        count = still_moving
    return 2 * change


@compiled
def route_rows(
    strips: np.ndarray, routes: np.ndarray, sets: np.ndarray, nodes: np.ndarray, start: int, stop: int
) -> np.ndarray:
    """Does `Kernels.route_rows` for rows [start, stop), and returns the change in each tree's word sum of `nodes`."""
    moving, changes = np.empty(_ROWS_AT_ONCE + 1, np.uint32), np.zeros(len(nodes), np.int64)
    for tree in range(len(nodes)):
        for first in range(start, stop, _ROWS_AT_ONCE):
            words = nodes[tree][first : min(first + _ROWS_AT_ONCE, stop)]
            changes[tree] += _descend(strips, routes[tree], sets, first, words, moving)
    return changes


@compiled
def add_trees(
    strips: np.ndarray,
    routes: np.ndarray,
    sets: np.ndarray,
    roots: np.ndarray,
    node_values: np.ndarray,
    scores: np.ndarray,
    first_row: int,
    start: int,
    stop: int,
) -> np.ndarray:
    """Adds finished trees to the scores, and returns the change in the scores' word sums."""
    moving, words = np.empty(_ROWS_AT_ONCE + 1, np.uint32), np.empty(_ROWS_AT_ONCE, np.int32)
    changes = np.zeros(len(scores), np.int64)
    for first in range(start, stop, _ROWS_AT_ONCE):
        rows = min(_ROWS_AT_ONCE, stop - first)
        for round in range(len(roots)):
            for line in range(len(scores)):
                for row in range(rows):
                    words[row] = 2 * roots[round, line]
                _descend(strips, routes, sets, first, words[:rows], moving)
                line_scores, change = scores[line][first_row + first :], np.int64(0)
                for row in range(u64(rows)):
                    before = line_scores[row]
                    line_scores[row] = after = before + node_values[u64(words[row] >> 1)]
                    change += words_of_double(after) - words_of_double(before)
                changes[line] += change
    return changes


@compiled
def _collect_listed(words: np.ndarray, word_buckets: np.ndarray, start: int, stop: int, listed: np.ndarray) -> u64:
    count = u64(0)
    for row in range(u64(start), u64(min(start + _ROWS_AT_ONCE, stop))):
        listed[count] = row
        count += u64(word_buckets[u64(words[row])] >= 0)
    return count


@compiled
def count_buckets(nodes: np.ndarray, word_buckets: np.ndarray, buckets: int, start: int, stop: int) -> np.ndarray:
    counts = np.zeros(buckets, np.int64)
    # Neighbouring rows use different counters. Otherwise each increment would wait for the one before.
    word_counts = np.empty((word_buckets.shape[1], 4), np.int32)
    for tree in range(len(nodes)):
        word_counts[:] = 0
        for row in range(u64(start), u64(stop)):
            word_counts[u64(nodes[tree, row]), row & u64(3)] += 1
        for word, bucket in enumerate(word_buckets[tree]):
            if bucket >= 0:
                for copy in range(4):
                    counts[bucket] += word_counts[word, copy]
    return counts


@compiled
def scatter_rows(
    nodes: np.ndarray,
    gradients: np.ndarray,
    word_buckets: np.ndarray,
    buckets: np.ndarray,
    cursors: np.ndarray,
    listed_rows: np.ndarray,
    listed_gradients: np.ndarray,
    start: int,
    stop: int,
) -> None:
    listed = np.empty(_ROWS_AT_ONCE + 1, np.uint32)
    for tree in range(len(nodes)):
        words, bucket_of = nodes[tree], word_buckets[tree]
        for first in range(start, stop, _ROWS_AT_ONCE):
            for index in range(_collect_listed(words, bucket_of, first, stop, listed)):
                row = listed[index]
                bucket = u64(bucket_of[u64(words[row])])
                place = u64(cursors[bucket])
                cursors[bucket] += 1
                listed_rows[place] = row
                listed_gradients[place, 0] = to_fixed_point(gradients[tree, row, 0], buckets[bucket].gradient_scale)
                listed_gradients[place, 1] = to_fixed_point(gradients[tree, row, 1], buckets[bucket].hessian_scale)
