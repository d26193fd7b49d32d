"""Packs features' columns into the strips of a page. The twin of `packing.cu`.

It takes `ROWS_AT_ONCE` rows of a strip at a time. First it makes a *line* for each byte of the strip, which holds that
byte of every row. Then it transposes the lines. The column of an 8-bit feature is such a line as it stands.
"""

from typing import Any

import numpy as np

from oocgbm_kernels.cpu.memory import array_at, load_uint8, load_uint16, load_uint32, transpose_bytes
from oocgbm_kernels.cpu.threads import compiled
from oocgbm_kernels.records import ENTRY_ROW_BITS, GROUP_WORDS, LANES

ROWS_AT_ONCE = 1024
# The padding keeps the lines in different sets of the processor's cache.
_LINE_BYTES = ROWS_AT_ONCE + 64
_SIDE = 16  # `transpose_bytes` takes this many lines and rows.

u8, u16, u32, u64 = np.uint8, np.uint16, np.uint32, np.uint64


@compiled
def _add_packed(source: int, bits: int, rows: int, line: int, shift: int) -> None:
    """Adds `rows` bins of a column chunk at address `source` to the `line` there, shifted left by `shift` bits."""
    packed = array_at(source, (rows * bits + 7) // 8, u8)
    if bits == 1:
        eights = array_at(line, len(packed), u64)
        for index in range(len(packed)):
            spread = (u64(packed[index]) | u64(packed[index]) << u64(28)) & u64(0x0000000F0000000F)
            spread = (spread | spread << u64(14)) & u64(0x0003000300030003)
            eights[index] |= ((spread | spread << u64(7)) & u64(0x0101010101010101)) << u64(shift)
    elif bits == 2:
        fours, factor = array_at(line, len(packed), u32), u32(1 << shift)
        for index in range(len(packed)):
            halves = (u32(packed[index]) | u32(packed[index]) << 12) & 0x000F000F
            fours[index] |= u32(((halves | halves << 6) & 0x03030303) * factor)
    elif bits == 4:
        pairs, multiple = array_at(line, len(packed), u16), u16(1 << shift)
        for index in range(len(packed)):
            pairs[index] |= u16(((u16(packed[index]) | u16(packed[index]) << 4) & 0x0F0F) * multiple)
    else:
        low, high = array_at(line, rows, u8), array_at(line + _LINE_BYTES, rows, u8)
        for row in range(rows):
            low[row], high[row] = packed[2 * row], packed[2 * row + 1]


@compiled
def _add_strided(column: Any, first_row: int, rows: int, lines: np.ndarray) -> None:
    """Adds `rows` bins of a feature that lies in a strip, between other features."""
    byte, shift, step = column.target_bit >> 3, column.target_bit & 7, column.stride >> 3
    source, source_shift = column.location + (column.first >> 3) + first_row * step, column.first & 7
    line, mask = lines[byte], (1 << column.bits) - 1
    if column.bits == 16:
        for row in range(rows):
            bin = load_uint16(source + row * step)
            line[row], lines[byte + 1, row] = bin, bin >> 8
    else:
        for row in range(rows):
            line[row] |= (load_uint8(source + row * step) >> source_shift & mask) << shift


@compiled
def _add_sparse(column: Any, first_row: int, rows: int, lines: np.ndarray) -> None:
    """Adds `rows` bins of a sparse feature. Its entries in these rows are found by bisection."""
    byte, shift, bits = column.target_bit >> 3, column.target_bit & 7, np.int64(column.bits)
    line, next_line = lines[byte], lines[min(byte + 1, LANES - 1)]
    if column.fill:
        for row in range(rows):
            line[row] |= column.fill << shift
            next_line[row] |= column.fill >> 8
    first_key = (np.int64(column.first) << ENTRY_ROW_BITS) + first_row
    low, high = 0, int(column.entries)
    while low < high:
        middle = (low + high) // 2
        low, high = (
            (middle + 1, high) if load_uint32(column.location + 4 * middle) >> bits < first_key else (low, middle)
        )
    for index in range(low, column.entries):
        entry = load_uint32(column.location + 4 * index)
        row = (entry >> bits) - first_key
        if not 0 <= row < rows:
            break
        change = entry & ((1 << bits) - 1) ^ column.omitted_bin
        line[row] ^= change << shift
        next_line[row] ^= change >> 8


@compiled
def _copy_strip(columns: np.ndarray, width: int, first_row: int, rows: int, target: int) -> bool:
    """Copies rows whole if `columns` lie in one strip just as they should in the target. Returns whether they do."""
    masks = np.zeros(GROUP_WORDS, u32)
    for column in columns:
        if column.stride != 8 * width or column.first != column.target_bit or column.location != columns[0].location:
            return False
        masks[column.target_bit >> 5] |= ((1 << column.bits) - 1) << (column.target_bit & 31)
    words, source = array_at(target, rows * width // 4, u32), columns[0].location + first_row * width
    for word in range(width // 4):
        for index in range(word, len(words), width // 4):
            words[index] = load_uint32(source + 4 * index) & masks[word]
    return True


@compiled
def _write_rows(addresses: np.ndarray, width: int, rows: int, adds: bool, target: int) -> None:
    """Transposes the lines at `addresses` into `rows` rows of `width` bytes at `target`. `adds` XORs them in."""
    done = 0 if adds or width < _SIDE else rows - rows % _SIDE
    for row in range(0, done, _SIDE):
        transpose_bytes(addresses.ctypes.data, row, target + row * width, width)
        if width > _SIDE:
            last = width - _SIDE
            transpose_bytes(addresses.ctypes.data + 8 * last, row, target + row * width + last, width)

    words, step = array_at(target + done * width, (rows - done) * width // 4, u32), width // 4
    joined = np.empty(rows - done, u32)
    for word in range(step if done < rows else 0):
        joined[:] = 0
        for byte in range(4):
            line, factor = array_at(addresses[4 * word + byte] + done, len(joined), u8), u32(1 << 8 * byte)
            for row in range(len(joined)):
                joined[row] |= u32(line[row] * factor)
        for row in range(len(joined)):
            place = u64(row * step + word)
            words[place] = words[place] ^ joined[row] if adds else joined[row]


@compiled
def pack_columns(
    columns: np.ndarray,
    word_starts: np.ndarray,
    widths: np.ndarray,
    row_ranges: np.ndarray,
    adds: bool,
    strips: np.ndarray,
    runs: int,
    start: int,
    stop: int,
) -> None:
    """Does items [start, stop) of `Kernels.pack_columns`. Each strip of a range has `runs` items."""
    lines, addresses = np.zeros((LANES, _LINE_BYTES), u8), np.empty(LANES, np.int64)
    for item in range(start, stop):
        index, strip, first_row = item // runs // len(strips), item // runs % len(strips), item % runs * ROWS_AT_ONCE
        rows, width = min(row_ranges[index, 1] - row_ranges[index, 0] - first_row, ROWS_AT_ONCE), widths[strip]
        own = columns[index, word_starts[strip * GROUP_WORDS] : word_starts[(strip + 1) * GROUP_WORDS]]
        target = strips[strip] + (row_ranges[index, 0] + first_row) * width
        if rows <= 0 or (
            len(own) and not adds and own[0].stride > 16 and _copy_strip(own, width, first_row, rows, target)
        ):
            continue

        for byte in range(width):
            addresses[byte] = lines.ctypes.data + byte * _LINE_BYTES
        is_clean = True
        for column in own:
            byte, source = column.target_bit >> 3, column.location + (column.first + first_row * column.stride) // 8
            if column.stride == 8:
                addresses[byte] = source
                continue
            is_clean = False
            if column.stride == 0:
                _add_sparse(column, first_row, rows, lines)
            elif column.stride == column.bits:
                _add_packed(source, np.int64(column.bits), rows, addresses[byte], column.target_bit & 7)
            else:
                _add_strided(column, first_row, rows, lines)
        _write_rows(addresses, width, rows, adds, target)
        if not is_clean:
            lines[: width + 1] = 0
