"""Turns the rows that a user names, in Python or as the text of `rows=`, into a checked `RowSelection`."""

import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from oocgbm.binning.rows.input_rows import InputRows
from oocgbm.errors import InputError
from oocgbm.files.locations import locate
from oocgbm.params import Params
from oocgbm.readers.source import is_on_gpu
from oocgbm.selection import RowBitmap, RowList, RowRange, RowRule, RowSelection
from oocgbm_storage.locations import Location

RowChoice = Callable[[int], RowSelection]
"""A function that is given a table's number of rows, checks a user's chosen rows against it, and returns them."""

_RANGE = re.compile(r"\s*(-?\d*)\s*:\s*(-?\d*)\s*", re.ASCII)
_READ_BYTES = 1 << 20
# A list takes 64 bits for each selected row, and a bitmap one for every row.
_BITS_PER_LISTED_ROW = 64


def choose_indices(indices: Any, subject: str) -> RowChoice:
    """Return a function that checks `indices` against a row count and selects them. `subject` names them in errors."""
    if isinstance(indices, range):
        return lambda rows: _checked_range(indices, rows, subject)
    if isinstance(indices, slice):
        return lambda rows: _checked_range(range(rows)[indices], rows, subject)
    array = np.asarray(
        indices.get() if is_on_gpu(indices) else sorted(indices) if isinstance(indices, set) else indices
    )
    if array.ndim == 1 and not len(array):
        raise _no_rows_error(subject)
    if array.ndim != 1 or array.dtype.kind not in "biu":
        raise InputError(
            f"{subject} must be whole row numbers, a boolean mask, a range or a slice, "
            f"not {array.dtype} values of shape {array.shape}"
        )
    if array.dtype == bool:
        return _choose_mask(array, subject)
    numbers = np.sort(array)
    _refuse_repeats(numbers, subject)

    def choose(rows: int) -> RowSelection:
        _check_bounds(int(numbers[0]), int(numbers[-1]), rows, subject)
        listed = RowList(numbers.astype(np.int64, copy=False))
        extent = listed.stop - listed.start
        if len(numbers) == extent:
            return RowRange(listed.start, listed.stop)
        if len(numbers) * _BITS_PER_LISTED_ROW > extent:
            return RowRule(listed.mask, listed.start, listed.stop).compact()
        return listed

    return choose


def length_if_mask(indices: Any) -> int | None:
    """Return the length of a boolean mask, or None if `indices` are row numbers."""
    if isinstance(indices, range | slice | set):
        return None
    return len(indices) if (indices if is_on_gpu(indices) else np.asarray(indices)).dtype == bool else None


def count_reached(indices: Any) -> int:
    """Return the least number of rows that a table needs for `indices` to be valid. A slice fits any, and gives 0."""
    if isinstance(indices, slice):
        return 0
    return choose_indices(indices, "folds")(length_if_mask(indices) or sys.maxsize).stop


def stored_rows(counted: InputRows, chosen: RowSelection, subject: str) -> RowSelection:
    """Return the stored rows for the `chosen` input rows. `counted` says which were skipped. Raise if all were."""
    if not (rows := counted.to_stored(chosen)).count:
        raise InputError(f"{subject} selects only skipped rows: {counted.describe()}")
    return rows


def parse_rows(text: str, rows: int, subject: str, params: Params) -> RowSelection:
    """Parse `text`, a range `start:stop` (ends optional) or a file of row numbers, for a table of `rows` rows."""
    if match := _RANGE.fullmatch(text):
        start, stop = int(match[1] or 0), int(match[2] or rows)
        _check_bounds(min(start, stop), start, rows, subject)
        return _checked_range(range(start, stop), rows, subject)
    if not (path := locate(text, params)).exists() or path.is_dir():
        raise InputError(f"{subject}: no such file; expected a range such as 0:800000, a file, or a condition")
    return _read_row_file(path, rows, subject)


def read_lines(path: Location) -> Iterator[tuple[int, list[bytes]]]:
    """Yield a text file in batches: the number of a batch's first line, from 1, and its stripped lines."""
    number = 1
    try:
        with path.open("rb") as file:
            while lines := file.readlines(_READ_BYTES):
                if number == 1:
                    lines[0] = lines[0].removeprefix(b"\xef\xbb\xbf")
                yield number, [line.strip() for line in lines]
                number += len(lines)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def _choose_mask(mask: np.ndarray, subject: str) -> RowChoice:
    if not mask.any():
        raise _no_rows_error(subject)
    selection = RowBitmap(np.packbits(mask, bitorder="little"), 0, len(mask))

    def choose(rows: int) -> RowSelection:
        if selection.stop != rows:
            raise InputError(f"{subject} is a mask of {selection.stop:,} values, but the data has {rows:,} rows")
        return selection

    return choose


def _read_row_file(path: Location, rows: int, subject: str) -> RowSelection:
    """Read a file of row numbers below `rows`. A long list is held as a bitmap, a bit for each row of the table."""
    listed: list[np.ndarray] = []
    bits, count = None, 0
    for first_line, lines in read_lines(path):
        listed.append(_row_numbers(lines, first_line, rows, subject))
        count += len(listed[-1])
        if count * _BITS_PER_LISTED_ROW > rows:
            bits = np.zeros(-(-rows // 8), np.uint8) if bits is None else bits
            while listed:
                _set_bits(bits, listed.pop(), subject)
    if not count:
        raise _no_rows_error(subject)
    return choose_indices(np.concatenate(listed), subject)(rows) if bits is None else RowBitmap(bits, 0, rows)


def _row_numbers(lines: list[bytes], first_line: int, rows: int, subject: str) -> np.ndarray:
    numbers = []
    for line_number, line in enumerate(lines, first_line):
        if not line:
            continue
        try:
            # numpy.savetxt writes whole numbers as 1.2e+01.
            number = float(line)
        except ValueError:
            number = float("nan")
        if not (0 <= number < rows and number.is_integer()):
            found = line[:40].decode(errors="replace")
            raise InputError(f"{subject}, line {line_number:,}: {found!r} is not a row number from 0 to {rows - 1:,}")
        numbers.append(number)
    return np.array(numbers, np.int64)


def _set_bits(bits: np.ndarray, numbers: np.ndarray, subject: str) -> None:
    numbers.sort()
    places, values = numbers >> 3, (1 << (numbers & 7)).astype(np.uint8)
    _refuse_repeats(numbers, subject)
    _refuse_repeats(numbers[bits[places] & values != 0].repeat(2), subject)
    np.bitwise_or.at(bits, places, values)


def _checked_range(numbers: range, rows: int, subject: str) -> RowSelection:
    if not numbers:
        raise _no_rows_error(subject)
    first, last = sorted((numbers[0], numbers[-1]))
    _check_bounds(first, last, rows, subject)
    return RowRange(first, last + 1, abs(numbers.step))


def _check_bounds(first: int, last: int, rows: int, subject: str) -> None:
    if first < 0 or last >= rows:
        raise InputError(f"{subject} names row {first if first < 0 else last:,}, but the rows are 0 to {rows - 1:,}")


def _refuse_repeats(ascending: np.ndarray, subject: str) -> None:
    for row in ascending[1:][ascending[1:] == ascending[:-1]][:1]:
        raise InputError(f"{subject} names row {row:,} more than once; to count a row twice, give it a weight")


def _no_rows_error(subject: str) -> InputError:
    return InputError(f"{subject} selects no rows")
