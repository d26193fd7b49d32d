"""Word sums, by which the self-check notices damaged memory; see `protocol.py`. The twin of `word_sums.cu`."""

import numpy as np

from oocgbm_kernels.cpu.threads import compiled, inlined


@inlined
def words_of_float(value: np.float32) -> np.int64:
    return np.int64(np.float32(value).view(np.uint32))


@inlined
def words_of_double(value: float) -> np.int64:
    bits = np.float64(value).view(np.uint64)
    return np.int64((bits & np.uint64(0xFFFFFFFF)) + (bits >> np.uint64(32)))


@compiled
def sum_words(words: np.ndarray, start: int, stop: int) -> np.ndarray:
    """Returns the sum of items [start, stop) of each line of `words`, which is uint32 or uint8 [lines, items]."""
    sums = np.empty(len(words), np.int64)
    for line in range(len(words)):
        total, items = np.int64(0), words[line]
        for index in range(np.uint64(start), np.uint64(stop)):
            total += np.int64(items[index])
        sums[line] = total
    return sums
