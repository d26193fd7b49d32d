"""The values of a batch of genotypes, which keep the two bits each that a PLINK .bed file gives them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from oocgbm.readers.reused_memory import ReusedMemory
from oocgbm_kernels.cpu.threads import compiled, inlined, run_ranges

# The value of each code: the copies of the counted allele.
CODE_VALUES = np.array([2, np.nan, 1, 0], np.float32)
TWO, MISSING, ONE, ZERO = range(4)
# The codes that count the other allele.
FLIPPED = np.array([ZERO, MISSING, ONE, TWO], np.uint8)
ROWS_PER_WORD = 32

_LOW_BITS = np.uint64(0x5555555555555555)
_CODES_OF_BYTES = np.arange(256)[:, None] >> np.arange(0, 8, 2) & 3
_VALUES_OF_BYTES = CODE_VALUES[_CODES_OF_BYTES]
_STEPS_PER_WORD = 2


@dataclasses.dataclass(frozen=True, eq=False)
class PackedGenotypes:
    """Columns of two-bit codes, low bits first. After the last row, each is filled up with the code `ZERO`."""

    words: np.ndarray  # uint64 [columns, words], contiguous
    rows: int
    threads: int = 1

    @classmethod
    def empty(cls, columns: int, rows: int, threads: int = 1, memory: ReusedMemory | None = None) -> Self:
        """Return columns for `put` to fill."""
        words = -(-rows // ROWS_PER_WORD)
        room = (memory or ReusedMemory()).take(8 * columns * words)
        return cls(room.view(np.uint64).reshape(columns, words), rows, threads)

    def put(self, first: int, codes: np.ndarray) -> None:
        """Set the columns from `first` on to `codes`, uint8 [columns, bytes]. Bits after the last row are ignored."""
        words = self.words[first : first + len(codes)]
        words.view(np.uint8)[:, : codes.shape[1]] = codes
        if used := self.rows % ROWS_PER_WORD:
            words[:, -1] |= ~np.uint64(0) << np.uint64(2 * used)

    def __len__(self) -> int:
        return self.rows

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, len(self.words)

    @functools.cached_property
    def counts(self) -> np.ndarray:
        """How many rows of each column have the codes `TWO`, `MISSING` and `ONE`, as int64 [columns, 3]."""
        return self.counts_among(np.full(self.words.shape[1], _LOW_BITS))

    def counts_among(self, mask: np.ndarray) -> np.ndarray:
        """Return `counts` for only the rows in `mask`, which is from `row_mask`."""
        counts = np.empty((len(self.words), 3), np.int64)
        self._in_threads(lambda some: _count(self.words[some], mask, counts[some]))
        return counts

    def values_by_word(self) -> np.ndarray:
        """Return how many cells of all the columns are not 0, in each `ROWS_PER_WORD` rows. Missing ones count."""
        return np.sum(self._in_threads(lambda some: _count_values(self.words[some])), axis=0)

    def staying(self, keep: np.ndarray, memory: ReusedMemory | None = None) -> Self:
        """Return the rows that the booleans `keep` mark."""
        fewer = self.empty(len(self.words), int(np.count_nonzero(keep)), self.threads, memory)
        marks = np.zeros((self.words.shape[1] * 8, 4), bool)
        marks.reshape(-1)[: self.rows] = keep
        patterns = np.packbits(marks, axis=1, bitorder="little")[:, 0]
        self._in_threads(lambda some: _squeeze(self.words[some], patterns, *_squeezed_bytes(), fewer.words[some]))
        return fewer

    def recode(self, columns: np.ndarray, codes: np.ndarray) -> None:
        """Replace each code c of `columns` by `codes[c]`, in place. Do so before `counts` is read."""
        if len(columns) and (codes != np.arange(len(codes))).any():
            changed = self.empty(len(columns), self.rows)
            room = np.empty(changed.words.nbytes, np.uint8)
            changed.put(0, self.translated(columns, np.tile(codes, (len(columns), 1)), 2, room))
            self.words[columns] = changed.words

    def translated(self, columns: np.ndarray, tables: np.ndarray, bits: int, room: np.ndarray) -> np.ndarray:
        """Return `columns` with `tables[i, c]` for the code c of the i-th, packed in 1 or 2 `bits` and ending in zeros.

        The result is uint8 [columns, bytes], and lies at the start of the bytes `room`.
        """
        length = -(-self.rows * bits // 8)
        out, tables = room[: len(columns) * length].reshape(len(columns), length), tables.astype(np.uint64)
        run_ranges(
            self.threads,
            len(columns),
            _STEPS_PER_WORD * self.words.shape[1],
            lambda start, stop: _translate(self.words, columns[start:stop], tables[start:stop], bits, out[start:stop]),
        )
        if used := self.rows * bits % 8:
            out[:, -1] &= (1 << used) - 1
        return out

    def codes_of(self, column: int) -> np.ndarray:
        return _CODES_OF_BYTES[self.words[column].view(np.uint8)].reshape(-1)[: self.rows]

    def _in_threads(self, work: Callable[[slice], Any]) -> list[Any]:
        steps = _STEPS_PER_WORD * self.words.shape[1]
        return run_ranges(self.threads, len(self.words), steps, lambda start, stop: work(slice(start, stop)))


def row_mask(marked: np.ndarray, rows: int) -> np.ndarray:
    """Return the words that have the low bit of each row set whose number, below `rows`, is in `marked`."""
    bits = np.zeros(-(-rows // ROWS_PER_WORD) * 64, bool)
    bits[2 * marked] = True
    return np.packbits(bits, bitorder="little").view(np.uint64)


def unpack_values(codes: np.ndarray, start: int, stop: int) -> np.ndarray:
    """Return the rows [start, stop) of `codes`, uint8 [columns, bytes], as float32 [columns, rows]."""
    return _VALUES_OF_BYTES.take(codes, axis=0).reshape(len(codes), 4 * codes.shape[1])[:, start:stop]


def pack_values(values: np.ndarray, missing: float = np.nan) -> np.ndarray | None:
    """Return the numbers `values` [columns, rows] as codes, or None if any is not 0, 1, 2, NaN or `missing`."""
    codes = np.empty((len(values), -(-values.shape[1] // 4)), np.uint8)
    return codes if _pack(np.ascontiguousarray(values), values.dtype.type(missing), codes) else None


@compiled
def _pack(values: np.ndarray, missing: float, codes: np.ndarray) -> bool:
    """Neither inner loop has a branch, so both vectorise."""
    fours = np.zeros(codes.shape[1], np.uint32)
    singles = fours.view(np.uint8)
    for column in range(len(values)):
        line, packed, are_calls = values[column], codes[column], True
        for row in range(len(line)):
            value = line[row]
            is_zero, is_one, is_missing = value == 0, value == 1, (value != value) | (value == missing)
            are_calls &= is_zero | is_one | is_missing | (value == 2)
            singles[row] = ZERO * is_zero + ONE * is_one + MISSING * is_missing
        if not are_calls:
            return False
        for index in range(len(packed)):
            packed[index] = fours[index] | fours[index] >> 6 | fours[index] >> 12 | fours[index] >> 18
    return True


@inlined
def _ones(word: np.uint64) -> np.uint64:
    """Return the number of bits of `word` that are set. The compiler turns this into one instruction."""
    word -= (word >> np.uint64(1)) & _LOW_BITS
    word = (word & np.uint64(0x3333333333333333)) + ((word >> np.uint64(2)) & np.uint64(0x3333333333333333))
    word = (word + (word >> np.uint64(4))) & np.uint64(0x0F0F0F0F0F0F0F0F)
    return (word * np.uint64(0x0101010101010101)) >> np.uint64(56)


@compiled
def _count(words: np.ndarray, mask: np.ndarray, counts: np.ndarray) -> None:
    for column in range(len(words)):
        line = words[column]
        twos = missing = ones = np.uint64(0)
        for index in range(len(line)):
            low, high = line[index], line[index] >> np.uint64(1)
            twos += _ones(~low & ~high & mask[index])
            missing += _ones(low & ~high & mask[index])
            ones += _ones(~low & high & mask[index])
        counts[column, TWO], counts[column, MISSING], counts[column, ONE] = twos, missing, ones


@compiled
def _count_values(words: np.ndarray) -> np.ndarray:
    totals = np.zeros(words.shape[1], np.int64)
    for line in words:
        for index in range(len(line)):
            totals[index] += np.int64(_ones(~(line[index] & line[index] >> np.uint64(1)) & _LOW_BITS))
    return totals


@functools.cache
def _squeezed_bytes() -> tuple[np.ndarray, np.ndarray]:
    """Return, for each pattern of four rows that stay, what is left of every byte, and how many bits that is."""
    stays = np.arange(16)[:, None] >> np.arange(4) & 1
    shifts = 2 * (stays.cumsum(axis=1) - stays)
    left = (_CODES_OF_BYTES * stays[:, None] << shifts[:, None]).sum(axis=2)
    return left.astype(np.uint8), 2 * stays.sum(axis=1).astype(np.uint64)


@compiled
def _squeeze(words: np.ndarray, patterns: np.ndarray, left: np.ndarray, widths: np.ndarray, out: np.ndarray) -> None:
    """Write into `out` the rows that stay. `patterns` has a bit for each of the four rows of each byte."""
    for column in range(len(words)):
        waiting = filled = np.uint64(0)
        written, given = 0, words[column].view(np.uint8)
        for index in range(words.shape[1]):
            part = bits = np.uint64(0)
            for byte in range(8):
                pattern = patterns[np.uint64(8 * index + byte)]
                part |= np.uint64(left[pattern, given[np.uint64(8 * index + byte)]]) << (bits & np.uint64(63))
                bits += widths[pattern]
            waiting |= part << filled
            if filled + bits >= 64:
                out[column, written] = waiting
                waiting = part >> (np.uint64(64) - filled) if filled else np.uint64(0)
                written += 1
            filled = (filled + bits) & np.uint64(63)
        if filled:
            out[column, written] = waiting | ~np.uint64(0) << filled


@compiled
def _translate(words: np.ndarray, columns: np.ndarray, tables: np.ndarray, bits: int, out: np.ndarray) -> None:
    pairs, halves = np.empty(words.shape[1], np.uint64), np.empty(words.shape[1], np.uint32)
    for place in range(len(columns)):
        line, table = words[columns[place]], tables[place]
        if_two, if_missing = table[TWO] * _LOW_BITS, table[MISSING] * _LOW_BITS
        if_one, if_zero = table[ONE] * _LOW_BITS, table[ZERO] * _LOW_BITS
        for index in range(len(line)):
            low, high = line[index] & _LOW_BITS, line[index] >> np.uint64(1) & _LOW_BITS
            low, high = low | low << np.uint64(1), high | high << np.uint64(1)
            pairs[index] = ~high & (~low & if_two | low & if_missing) | high & (~low & if_one | low & if_zero)
        if bits == 1:
            for index in range(len(line)):
                word = (pairs[index] | pairs[index] >> np.uint64(1)) & np.uint64(0x3333333333333333)
                word = (word | word >> np.uint64(2)) & np.uint64(0x0F0F0F0F0F0F0F0F)
                word = (word | word >> np.uint64(4)) & np.uint64(0x00FF00FF00FF00FF)
                word = (word | word >> np.uint64(8)) & np.uint64(0x0000FFFF0000FFFF)
                halves[index] = word | word >> np.uint64(16)
        source, target = halves.view(np.uint8) if bits == 1 else pairs.view(np.uint8), out[place]
        for index in range(len(target)):
            target[index] = source[index]
