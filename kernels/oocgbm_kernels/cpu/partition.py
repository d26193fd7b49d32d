"""Which node each row is in, and the row lists, for rows [start, stop). The twin of `partition.cu`.

Whether a row takes part is as good as random, so the loops first collect those that do, a batch at a time and
without a branch.
"""

import numpy as np

from oocgbm_kernels.cpu.memory import load_uint32
from oocgbm_kernels.cpu.threads import compiled

_BATCH_ROWS = 2048

u64 = np.uint64


@compiled
def to_fixed_point(value: np.float32, scale: np.float32) -> np.int64:
    return np.int64(np.rint(value * scale))


@compiled
def hash_row(key: u64, row: int) -> u64:
    """SplitMix64's output for the state `key + row * gamma`."""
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
    start: int,
    stop: int,
) -> None:
    for tree in range(len(nodes)):
        for row in range(u64(start), u64(stop)):
            out_of_bag = len(selected) > 0 and selected[row] == 0
            if threshold >> u64(32) == 0:
                number = row_numbers[row] if len(row_numbers) else first_row + np.int64(row)
                out_of_bag |= hash_row(key, number) >> u64(32) >= threshold
            nodes[tree, row] = out_of_bag


@compiled
def route_rows(strips: np.ndarray, routes: np.ndarray, nodes: np.ndarray, start: int, stop: int) -> None:
    moving = np.empty(_BATCH_ROWS + 1, np.uint32)
    for tree in range(len(nodes)):
        words, table = nodes[tree], routes[tree]
        for first in range(start, stop, _BATCH_ROWS):
            count = u64(0)
            for row in range(u64(first), u64(min(first + _BATCH_ROWS, stop))):
                moving[count] = row
                count += u64(table[u64(words[row] >> 1)].left_child != 0)
            while count:
                still_moving = u64(0)
                for index in range(count):
                    row = moving[index]
                    route = table[u64(words[row] >> 1)]
                    # No feature crosses an aligned 4-byte word.
                    address = strips[u64(route.strip)] + np.int64(row) * route.width + (route.bit_offset >> 5 << 2)
                    bin = load_uint32(address) >> (route.bit_offset & 31) & ((1 << route.bits) - 1)
                    is_missing = bin == route.missing_bin
                    right = is_missing & (route.missing_left == 0) | (not is_missing) & (bin > route.threshold)
                    node = route.left_child + right
                    words[row] = 2 * node + (words[row] & 1)
                    moving[still_moving] = row
                    still_moving += u64(table[u64(node)].left_child != 0)
                count = still_moving


@compiled
def _collect_listed(words: np.ndarray, word_buckets: np.ndarray, start: int, stop: int, listed: np.ndarray) -> u64:
    count = u64(0)
    for row in range(u64(start), u64(min(start + _BATCH_ROWS, stop))):
        listed[count] = row
        count += u64(word_buckets[u64(words[row])] >= 0)
    return count


@compiled
def count_buckets(nodes: np.ndarray, word_buckets: np.ndarray, buckets: int, start: int, stop: int) -> np.ndarray:
    counts = np.zeros(buckets, np.int64)
    # Neighbouring rows count apart, or each increment would wait for the one before.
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
    listed = np.empty(_BATCH_ROWS + 1, np.uint32)
    for tree in range(len(nodes)):
        words, bucket_of = nodes[tree], word_buckets[tree]
        for first in range(start, stop, _BATCH_ROWS):
            for index in range(_collect_listed(words, bucket_of, first, stop, listed)):
                row = listed[index]
                bucket = u64(bucket_of[u64(words[row])])
                place = u64(cursors[bucket])
                cursors[bucket] += 1
                listed_rows[place] = row
                listed_gradients[place, 0] = to_fixed_point(gradients[tree, row, 0], buckets[bucket].gradient_scale)
                listed_gradients[place, 1] = to_fixed_point(gradients[tree, row, 1], buckets[bucket].hessian_scale)
