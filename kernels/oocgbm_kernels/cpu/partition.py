"""Sends rows [start, stop) down the trees, and lists them by node. The twin of `partition.cu`.

A row's *word* is its entry in `nodes`. The processor cannot predict whether a row takes part, so the loops first
flag the rows that do, 64 at a time and without a branch.
"""

import numpy as np

from oocgbm_kernels.cpu.memory import FLAGS, address_of, array_at, first_flags, load_uint8, load_uint32, lowest_bit
from oocgbm_kernels.cpu.threads import compiled, inlined
from oocgbm_kernels.cpu.word_sums import words_of_double
from oocgbm_kernels.records import DROPPED_HESSIAN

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


@inlined
def _flag_rows(words: int, count: int, is_wanted: int) -> int:
    """Returns a bit for each of `count` rows, from the byte `is_wanted[word]`. Both arrays are given by address."""
    flags = 0
    if count == FLAGS:  # The compiler unrolls this loop.
        for row in range(FLAGS):
            flags |= load_uint8(is_wanted + load_uint32(words + 4 * row)) << row
    else:
        for row in range(count):
            flags |= load_uint8(is_wanted + load_uint32(words + 4 * row)) << row
    return flags


@inlined
def _descend(strips: np.ndarray, table: np.ndarray, sets: np.ndarray, first_row: int, words: int, moving: int) -> int:
    """Sends the `moving` rows, counted from the page's `first_row`, down the splits in `table`.

    `words` is the address of that row's word: 2 * node, plus 1 if out of the bag. Returns the change in the words' sum.
    """
    change, row_words = 0, array_at(words, FLAGS, np.int32)
    while moving:
        waiting, moving = moving, 0
        while waiting:
            row, waiting = lowest_bit(waiting), waiting & waiting - 1
            word = row_words[u64(row)]
            route = table[u64(word >> 1)]
            # No feature crosses an aligned 4-byte word.
            address = strips[u64(route.strip)] + (first_row + row) * route.width + (route.bit_offset >> 5 << 2)
            bin = load_uint32(address) >> (route.bit_offset & 31) & ((1 << route.bits) - 1)
            right = (bin > route.threshold) != (bin == route.flipped_bin)
            if route.left_set:
                right = not _contains(sets, route.left_set, bin)
            node = route.left_child + right
            row_words[u64(row)] = 2 * node + (word & 1)
            change += node - (word >> 1)
            moving |= int(table[u64(node)].left_child != 0) << row
    return 2 * change


@compiled
def route_rows(
    strips: np.ndarray, routes: np.ndarray, sets: np.ndarray, nodes: np.ndarray, start: int, stop: int
) -> np.ndarray:
    """Does `Kernels.route_rows` for rows [start, stop), and returns the change in each tree's word sum of `nodes`."""
    has_split, changes = np.empty(2 * routes.shape[1], np.uint8), np.zeros(len(nodes), np.int64)
    for tree in range(len(nodes)):
        table, words = routes[tree], address_of(nodes[tree])
        for word in range(len(has_split)):
            has_split[word] = table[word >> 1].left_child != 0
        for first in range(start, stop, FLAGS):
            moving = _flag_rows(words + 4 * first, min(stop - first, FLAGS), address_of(has_split))
            changes[tree] += _descend(strips, table, sets, first, words + 4 * first, moving)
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
    words, changes = np.empty(FLAGS, np.int32), np.zeros(len(scores), np.int64)
    for first in range(start, stop, FLAGS):
        rows = min(stop - first, FLAGS)
        for round in range(len(roots)):
            for line in range(len(scores)):
                for row in range(rows):
                    words[row] = 2 * roots[round, line]
                if routes[roots[round, line]].left_child:
                    _descend(strips, routes, sets, first, address_of(words), first_flags(rows))
                change = np.int64(0)
                for row in range(u64(rows)):
                    before = scores[line, u64(first_row + first) + row]
                    scores[line, u64(first_row + first) + row] = after = before + node_values[u64(words[row] >> 1)]
                    change += words_of_double(after) - words_of_double(before)
                changes[line] += change
    return changes


@compiled
def count_buckets(
    nodes: np.ndarray, node_buckets: np.ndarray, listed: np.ndarray, counts: np.ndarray, start: int, stop: int
) -> None:
    """Sets `counts` to the rows of each bucket, and flags those rows in `listed`, which is int64 [trees, rows / 64].

    `start` must be a multiple of 64.
    """
    is_wanted, own = np.zeros(2 * node_buckets.shape[1], np.uint8), np.zeros(len(counts), np.int64)
    for tree in range(len(nodes)):
        words, bucket_of = nodes[tree], node_buckets[tree]
        for node in range(len(bucket_of)):
            is_wanted[2 * node] = bucket_of[node] >= 0
        for first in range(start, stop, FLAGS):
            flags = _flag_rows(address_of(words) + 4 * first, min(stop - first, FLAGS), address_of(is_wanted))
            listed[tree, first // FLAGS] = flags
            while flags:
                row, flags = u64(first + lowest_bit(flags)), flags & flags - 1
                own[u64(bucket_of[u64(words[row] >> 1)])] += 1
    for bucket in range(len(counts)):
        counts[bucket] = own[bucket]


@compiled
def place_buckets(counts: np.ndarray, bucket_starts: np.ndarray, bucket_rows: np.ndarray) -> None:
    """Turns `counts`, [threads, buckets], into where each thread's rows of a bucket start. Adds to `bucket_rows`."""
    bucket_starts[0] = end = 0
    for bucket in range(counts.shape[1]):
        for part in range(len(counts)):
            counts[part, bucket], end = end, end + counts[part, bucket]
        bucket_starts[bucket + 1] = end
        bucket_rows[bucket] += end - bucket_starts[bucket]


@compiled
def scatter_rows(
    nodes: np.ndarray,
    gradients: np.ndarray,
    node_buckets: np.ndarray,
    buckets: np.ndarray,
    listed: np.ndarray,
    listed_rows: np.ndarray,
    listed_gradients: np.ndarray,
    firsts: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Lists the rows that `count_buckets` has flagged in `listed`. Those of bucket b start at index `firsts[b]`."""
    cursors = firsts.copy()  # The threads' lines would share cache lines.
    for tree in range(len(nodes)):
        words, bucket_of, values = nodes[tree], node_buckets[tree], gradients[tree]
        for first in range(start, stop, FLAGS):
            flags = listed[tree, first // FLAGS]
            while flags:
                row, flags = u64(first + lowest_bit(flags)), flags & flags - 1
                bucket = u64(bucket_of[u64(words[row] >> 1)])
                gradient = to_fixed_point(values[row, 0], buckets[bucket].gradient_scale)
                hessian = to_fixed_point(values[row, 1], buckets[bucket].hessian_scale)
                place = u64(cursors[bucket])
                cursors[bucket] = place + u64(1)
                listed_rows[place], listed_gradients[place, 0], listed_gradients[place, 1] = row, gradient, hessian
