"""Copies features' bits, or whole 32-bit words, from one page's rows to another's. The twin of `copy_bits.cu`."""

import numpy as np

from oocgbm_kernels.cpu.memory import load_uint32, store_uint32
from oocgbm_kernels.cpu.threads import compiled

# These rows are few enough that their bytes are still in the cache for the next move.
_ROWS_AT_ONCE = 512


@compiled
def copy_bits(
    source_strips: np.ndarray,
    source_rows: np.ndarray,
    moves: np.ndarray,
    target_strips: np.ndarray,
    first_target_row: int,
    start: int,
    stop: int,
) -> None:
    for first in range(start, stop, _ROWS_AT_ONCE):
        for move in moves:
            source = source_strips[move.source_strip] + (move.source_bit >> 5 << 2)
            target = target_strips[move.target_strip] + (move.target_bit >> 5 << 2)
            source_shift, target_shift, mask = move.source_bit & 31, move.target_bit & 31, (1 << move.bits) - 1
            source_width, target_width = move.source_width, move.target_width
            for row in range(first, min(first + _ROWS_AT_ONCE, stop)):
                source_row = source_rows[row] if len(source_rows) else row
                value = load_uint32(source + source_row * source_width) >> source_shift & mask
                word = target + (first_target_row + row) * target_width
                store_uint32(word, load_uint32(word) & ~(mask << target_shift) | value << target_shift)
