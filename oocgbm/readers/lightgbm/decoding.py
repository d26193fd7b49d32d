"""The loops that turn the values of LightGBM's columns into a store's bins. They trust no byte of the file."""

from typing import Any

import numpy as np

from oocgbm.readers.lightgbm.features import LEFT_OUT
from oocgbm.readers.lightgbm.groups import DENSE
from oocgbm_kernels.cpu.threads import compiled, inlined

SOUND = -1
# Some rows of one column, as they were read into a buffer.
PIECE = np.dtype(
    [
        ("at", "<i8"),  # the place of its values in the buffer. A sparse piece's gaps start at `gaps_at`
        ("gaps_at", "<i8"),
        ("entries", "<i8"),  # or DENSE
        ("last_row", "<i8"),  # of the column's entry before this piece, or -1
        ("bits", "<i8"),
        ("values", "<i8"),
        ("first_mapper", "<i8"),
        ("mappers", "<i8"),
    ]
)
# In a table of bins, this bit marks a value that the column cannot have.
_IMPOSSIBLE = 1 << 16
_MOST_SHIFT = 32


@inlined
def _value_at(buffer: np.ndarray, start: int, bits: int, index: int) -> Any:
    if bits == 4:
        return np.int64(buffer[start + (index >> 1)]) >> 4 * (index & 1) & 15
    size, value = bits >> 3, np.int64(0)
    for byte in range(size):
        value |= np.int64(buffer[start + index * size + byte]) << 8 * byte
    return value


@inlined
def _bin_of(ranges: np.ndarray, mapper: int, value: int) -> int:
    own = ranges[mapper]
    return own.last_bin if value == own.last else own.first_bin + value - own.first


@inlined
def _pack_units(units: np.ndarray, table: np.ndarray, per_byte: int, out: np.ndarray) -> Any:
    """Write `table[unit]` for each of `units`, with `per_byte` of them in a byte. Return all their bits together."""
    seen, top, width = np.uint32(0), np.uint64(len(table) - 1), 8 // per_byte
    whole = len(units) // per_byte
    for place in range(whole):
        packed = np.uint32(0)
        for rank in range(per_byte):
            packed |= table[min(np.uint64(units[np.uint64(place * per_byte + rank)]), top)] << rank * width
        out[np.uint64(place)] = packed
        seen |= packed
    for rank in range(len(units) - whole * per_byte):
        packed = table[min(np.uint64(units[whole * per_byte + rank]), top)] << rank * width
        out[whole] = out[whole] | packed if rank else packed
        seen |= packed
    return seen


@inlined
def _translate(units: np.ndarray, table: np.ndarray, width: int, out: np.ndarray) -> int:
    """As `_pack_units`, for items of `width` bits. A constant lets the compiler unroll the loop over a byte."""
    if width == 16:
        return _pack_units(units, table, 1, out.view(np.uint16))
    if width == 8:
        return _pack_units(units, table, 1, out)
    if width == 4:
        return _pack_units(units, table, 2, out)
    return _pack_units(units, table, 8 // width, out)


@compiled
def pack_pieces(
    buffer: np.ndarray, pieces: np.ndarray, ranges: np.ndarray, rows: int, bits: int, out: np.ndarray
) -> int:
    """Write dense `pieces` of one feature each into the lines of `out`, as packed columns of `bits` bits.

    The lines must have an even length. Return the number of a damaged piece, or SOUND.
    """
    for number in range(len(pieces)):
        piece, line = pieces[number], out[number]
        bins = np.full(max(piece.values + 1, 16), _IMPOSSIBLE, np.uint32)
        bins[0] = ranges[piece.first_mapper].other_bin
        for value in range(1, piece.values):
            bins[value] = _bin_of(ranges, piece.first_mapper, value)
        stored = buffer[piece.at : piece.at + (rows * piece.bits + 7) // 8]
        if piece.bits == 16:
            seen = _translate(stored.view(np.uint16), bins, bits, line)
        else:
            table, width = bins, bits
            if piece.bits == 4:
                # Two rows are translated at once.
                table, width = np.empty(256, np.uint32), 2 * bits
                for pair in range(256):
                    table[pair] = bins[pair & 15] | bins[pair >> 4] << bits
            seen = _translate(stored, table, width, line)
        if seen >= _IMPOSSIBLE:
            return number
        if rows * bits % 8:
            line[rows * bits // 8] &= (1 << rows * bits % 8) - 1
    return SOUND


@compiled
def list_entries(
    buffer: np.ndarray,
    pieces: np.ndarray,
    ranges: np.ndarray,
    bounds: tuple[int, int],
    has_digits: bool,
    features: np.ndarray,
    rows: np.ndarray,
    bins: np.ndarray,
) -> int:
    """List the cells of `pieces` that are not in their feature's commonest bin, in `features`, `rows` and `bins`.

    The pieces hold the rows within `bounds`, and `rows` count from the first of those. `has_digits` is as in
    `_gap_after`. Return the number of cells, or -1 - n if the piece n is damaged.
    """
    (start, stop), count = bounds, 0
    for number in range(len(pieces)):
        piece = pieces[number]
        last_row, gap, shift = piece.last_row, 0, 0
        for index in range(stop - start if piece.entries == DENSE else piece.entries):
            value, row = _value_at(buffer, piece.at, piece.bits, index), start + index
            if piece.entries != DENSE:
                gap, shift = _gap_after(gap, shift, buffer[piece.gaps_at + index], has_digits)
                row = max(last_row, 0) + gap
            if value == 0:
                continue
            if value >= piece.values or row <= last_row or not start <= row < stop:
                return -1 - number
            last_row, gap, shift = row, 0, 0
            mapper, beyond = piece.first_mapper, piece.first_mapper + piece.mappers
            while beyond - mapper > 1:
                middle = (mapper + beyond) >> 1
                mapper, beyond = (middle, beyond) if ranges[middle].first <= value else (mapper, middle)
            if ranges[mapper].feature != LEFT_OUT:
                features[count], rows[count] = ranges[mapper].feature, row - start
                bins[count] = _bin_of(ranges, mapper, value)
                count += 1
    return count


@inlined
def _gap_after(gap: int, shift: int, byte: int, has_digits: bool) -> tuple[Any, int]:
    """Return the rows since a sparse column's last entry, with one more `byte` of the gap, and the next byte's shift.

    A long gap takes several bytes, of which all but the last have the value 0. They add up, or with `has_digits`, they
    are digits in base 256.
    """
    return gap + (np.int64(byte) << shift), min(shift + 8 * has_digits, _MOST_SHIFT)


@compiled
def find_cuts(
    buffer: np.ndarray, pieces: np.ndarray, first: int, has_digits: bool, step: int, state: np.ndarray, cuts: np.ndarray
) -> None:
    """Note where a sparse column's ranges of `step` rows end, given one piece of it, which starts at its entry `first`.

    `cuts[r]` becomes the number of the entry after the last in range r, and that last one's row. `state` carries the
    last row, the gap and the shift from one piece to the next.
    """
    piece, last_row, gap, shift = pieces[0], state[0], state[1], state[2]
    for index in range(piece.entries):
        gap, shift = _gap_after(gap, shift, buffer[piece.gaps_at + index], has_digits)
        if _value_at(buffer, piece.at, piece.bits, index):
            last_row, gap, shift = last_row + gap, 0, 0
            place = min(np.uint64(last_row // step), np.uint64(len(cuts) - 1))
            cuts[place, 0], cuts[place, 1] = first + index + 1, last_row
    state[0], state[1], state[2] = last_row, gap, shift
