"""The compiled loop over LibSVM's lines: `label qid:7 index:value ... # comment`."""

import numpy as np

from oocgbm.readers.text.decimals import read_decimal, read_digits
from oocgbm.readers.text.intrinsics import byte_at, signed, text_loop, text_step, word_at
from oocgbm.readers.text.records import (
    HASH,
    LINE_FEED,
    SPACE,
    Syntax,
    after_line_end,
    find,
    is_line_end,
    is_padding,
    skip_blank_lines,
    skip_padding,
)

LIBSVM = Syntax(SPACE, has_quotes=False, has_comments=True)
# The columns of a row's record. A fault is the span of its first entry that is not `index:value` or has come before.
# A query id has 128 bits, of which the upper word only holds the sign.
LINE, QUERY, QUERY_SIGN, HIGHEST_INDEX, FAULT_START, FAULT_STOP, RECORD_SIZE = range(7)
NO_QUERY = 1  # as the sign

_COLON, _POINT, _MINUS, _ONE = b":.-1"
_QID, _FOUR_BYTES = np.uint64(int.from_bytes(b"qid:", "little")), np.uint64(2**32 - 1)
_MOST_DIGITS = 18
QUERY_DIGITS, _LEAST_OF_QUERY_DIGITS = 20, np.uint64(10**19)


@text_step
def _entry_end(text: np.ndarray, at: int) -> int:
    while not (is_padding(byte_at(text, at), SPACE) or is_line_end(byte_at(text, at)) or byte_at(text, at) == HASH):
        at += 1
    return at


@text_loop
def read_lines(
    text: np.ndarray,
    syntax: Syntax,
    targets: np.ndarray,
    values: np.ndarray,
    loose: np.ndarray,
    last_rows: np.ndarray,
    records: np.ndarray,
) -> int:
    """Fills `values` and `loose` as `split_fields` does, and returns the count of the loose.

    The label is column 0, and index i column 1 + i. `values` starts as zeros, and `last_rows`, which has an item for
    each of its columns, as -1.
    """
    at = line = count = signed(0)
    for row in range(len(records)):
        at, line = skip_blank_lines(text, at, line, syntax)
        query, sign, highest, fault_start, fault_stop = 0, NO_QUERY, -1, 0, 0
        at = first = skip_padding(text, at, SPACE)
        if len(targets) and targets[0] >= 0:
            values[row, targets[0]] = np.nan
        while not is_line_end(byte_at(text, at)) and byte_at(text, at) != HASH:
            entry, is_query = at, word_at(text, at) & _FOUR_BYTES == _QID
            is_negative = is_query and byte_at(text, at + 4) == _MINUS
            digits = at + 4 * is_query + is_negative
            number, at = read_digits(text, digits, np.uint64(0))
            is_number = digits < at <= digits + _MOST_DIGITS
            column, is_fault = -1, False
            if is_query:
                # Twenty digits that overflow start with 2 or more, or wrap round to fewer.
                fits = at < digits + QUERY_DIGITS or (
                    at == digits + QUERY_DIGITS and byte_at(text, digits) == _ONE and number >= _LEAST_OF_QUERY_DIGITS
                )
                is_fault = at == digits or not fits or sign != NO_QUERY or _entry_end(text, at) > at
                query, sign = (-signed(number), -1) if is_negative and number else (signed(number), 0)
            elif is_number and byte_at(text, at) == _COLON:
                column, at = signed(number) + 1, at + 1
                highest = max(highest, column - 1)
            elif entry == first:
                column, at = 0, entry
            else:
                is_fault = True

            target, start = targets[column] if 0 <= column < len(targets) else -1, at
            if target < 0:
                at = _entry_end(text, at)
            else:
                value, stop = read_decimal(text, at, _POINT)
                at = _entry_end(text, stop)
                if last_rows[target] == row or at == start:
                    is_fault = True
                elif value == value and stop == at:
                    values[row, target] = value
                else:
                    loose[count, 0], loose[count, 1], loose[count, 2] = row * values.shape[1] + target, start, at
                    count += 1
                last_rows[target] = row
            if is_fault and not fault_stop:
                fault_start, fault_stop = entry, at
            at = skip_padding(text, at, SPACE)
        records[row, LINE], records[row, HIGHEST_INDEX] = line, highest
        records[row, QUERY], records[row, QUERY_SIGN] = query, sign
        records[row, FAULT_START], records[row, FAULT_STOP] = fault_start, fault_stop
        at, line = after_line_end(text, find(text, at, LINE_FEED)), line + 1
    return count
