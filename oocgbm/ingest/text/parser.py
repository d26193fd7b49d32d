"""Turns whole lines of delimited text into a matrix.

The cost is by the byte, whatever the number of columns. A compiled loop splits the fields and converts short
decimals, which one division gives exactly. All other fields go to Arrow as one long column, for correct rounding.
"""

import dataclasses

import numpy as np
import pyarrow as pa

from oocgbm_kernels.cpu.threads import compiled

MISSING_WORDS = ("na", "n/a", "#n/a", "<na>", "null", "none")

_LINE_FEED, _RETURN, _SPACE, _QUOTE, _MINUS, _POINT, _ZERO, _NINE = b'\n\r "-.09'
# Such digits, and every power of ten to divide them by, are exact in a double.
_MOST_EXACT_DIGITS = 15
_POWERS_OF_TEN = np.array([float(10**power) for power in range(_MOST_EXACT_DIGITS + 1)])
_FINE, _WRONG_FIELD_COUNT, _OPEN_QUOTE, _TEXT_AFTER_QUOTE = range(4)


@dataclasses.dataclass
class TextProblem(Exception):
    line: int  # counted from 0, in the text that was parsed
    column: int | None
    description: str
    field: str | None = None  # the text that is not a number


@compiled
def _find_record_ends(text: np.ndarray, delimiter: int, only_first: bool) -> int:
    end, quoted, may_open = 0, False, True
    for at in range(len(text)):
        byte = text[at]
        if quoted:
            # A quote that follows at once opens the field again, which is how a doubled one reads.
            quoted, may_open = byte != _QUOTE, True
        elif byte == _QUOTE and may_open:
            quoted = True
        elif byte != _SPACE:
            may_open = byte in (delimiter, _LINE_FEED)
            if byte == _LINE_FEED:
                end = at + 1
                if only_first:
                    break
    return end


def find_record_end(text: bytes, delimiter: str, *, first: bool) -> int:
    """The offset after the first or last line feed that is not inside a quoted field, or 0."""
    if b'"' not in text:
        return (text.find(b"\n") if first else text.rfind(b"\n")) + 1
    return _find_record_ends(np.frombuffer(text, np.uint8), ord(delimiter), first)


@compiled
def _split_fields(
    text: np.ndarray,
    delimiter: int,
    targets: np.ndarray,
    values: np.ndarray,
    lines: np.ndarray,
    hard_cells: np.ndarray,
    hard_offsets: np.ndarray,
    hard_text: np.ndarray,
) -> tuple[int, int, bool, int, int]:
    """Returns the rows, the hard fields, whether any of those is a word, and a problem with its column."""
    at = line = row = hard = hard_bytes = 0
    has_words = False
    while at < len(text):
        first = at
        while text[first] == _SPACE or text[first] == _RETURN:
            first += 1
        if text[first] == _LINE_FEED and len(targets) > 1:
            at, line = first + 1, line + 1
            continue
        lines[row] = line
        column = 0
        while True:
            while text[np.uint64(at)] == _SPACE:
                at += 1
            start = at
            if text[np.uint64(at)] == _QUOTE:
                start = at = at + 1
                while at < len(text) and (text[at] != _QUOTE or text[at + 1] == _QUOTE):
                    line += text[at] == _LINE_FEED
                    at += 2 if text[at] == _QUOTE else 1
                if at >= len(text):
                    return row, hard, has_words, _OPEN_QUOTE, column
                stop, at = at, at + 1
                while text[at] == _SPACE or text[at] == _RETURN:
                    at += 1
                if text[at] != delimiter and text[at] != _LINE_FEED:
                    return row, hard, has_words, _TEXT_AFTER_QUOTE, column
                while start < stop and text[start] == _SPACE:
                    start += 1
            else:
                while text[np.uint64(at)] != delimiter and text[np.uint64(at)] != _LINE_FEED:
                    at += 1
                stop = at
            while stop > start and (text[np.uint64(stop - 1)] == _SPACE or text[np.uint64(stop - 1)] == _RETURN):
                stop -= 1

            target = targets[column] if column < len(targets) else -1
            if target >= 0 and start == stop:
                values[row, target] = np.nan
            elif target >= 0:
                negative = text[np.uint64(start)] == _MINUS
                number, digits, point = 0, 0, -1
                is_short = stop - start - negative <= _MOST_EXACT_DIGITS
                for index in range(start + negative, stop if is_short else start):
                    byte = text[np.uint64(index)]
                    if _ZERO <= byte <= _NINE:
                        number, digits = number * 10 + (byte - _ZERO), digits + 1
                    elif byte == _POINT and point < 0:
                        point = digits
                    else:
                        digits = 0
                        break
                if digits > 0:
                    values[row, target] = (1 - 2 * negative) * (
                        number / _POWERS_OF_TEN[digits - point if point >= 0 else 0]
                    )
                else:
                    for index in range(stop - start):
                        hard_text[np.uint64(hard_bytes + index)] = text[np.uint64(start + index)]
                    hard_bytes += stop - start
                    hard_cells[hard] = row * values.shape[1] + target
                    hard += 1
                    hard_offsets[hard] = hard_bytes
                    has_words |= text[np.uint64(stop - 1)] > _NINE

            column += 1
            at += 1
            if text[np.uint64(at - 1)] == _LINE_FEED:
                break
        if column != len(targets):
            return row, hard, has_words, _WRONG_FIELD_COUNT, column
        row, line = row + 1, line + 1
    return row, hard, has_words, _FINE, 0


def parse_lines(text: bytes, line_count: int, delimiter: str, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A float64 matrix, and the line that each of its rows starts on. Raises `TextProblem`.

    `text` ends with a line feed. Field i of a line goes to column `targets[i]`, or nowhere if that is -1. Blank lines
    are skipped, but in a file of one column, where they are missing values.
    """
    most_rows, columns = min(line_count, len(text) // len(targets) + 1), int(targets.max()) + 1
    values, lines = np.empty((most_rows, columns)), np.empty(most_rows, np.int64)
    cells, offsets = np.empty(values.size, np.int64), np.empty(values.size + 1, np.int64)
    offsets[0], hard_text = 0, np.empty(len(text), np.uint8)
    rows, hard, has_words, problem, column = _split_fields(
        np.frombuffer(text, np.uint8), ord(delimiter), targets, values, lines, cells, offsets, hard_text
    )
    if problem == _WRONG_FIELD_COUNT:
        raise TextProblem(
            int(lines[rows]), None, f"the number of fields is {column}, but {len(targets)} on the first line"
        )
    if problem != _FINE:
        description = "a quote is never closed" if problem == _OPEN_QUOTE else "there is text after a closing quote"
        raise TextProblem(int(lines[rows]), column if column < len(targets) else None, description)
    if hard:
        fields = pa.Array.from_buffers(pa.large_string(), hard, [None, pa.py_buffer(offsets), pa.py_buffer(hard_text)])
        numbers = _convert(fields, has_words)
        if numbers is None:
            bad = _first_unreadable(fields)
            row, target = divmod(int(cells[bad]), columns)
            field = hard_text[offsets[bad] : offsets[bad + 1]].tobytes().decode(errors="replace")
            raise TextProblem(int(lines[row]), int(np.argmax(targets == target)), "is not a number", field)
        values.reshape(-1)[cells[:hard]] = numbers
    return values[:rows], lines[:rows]


def _convert(fields: pa.Array, has_words: bool) -> np.ndarray | None:
    import pyarrow.compute as pc

    if has_words:
        is_missing = pc.is_in(pc.ascii_lower(fields), pa.array(MISSING_WORDS, fields.type))
        fields = pc.if_else(is_missing, pa.scalar("nan", fields.type), fields)
    try:
        return np.frombuffer(fields.cast(pa.float64()).buffers()[1], np.float64, len(fields))
    except (pa.ArrowInvalid, UnicodeDecodeError):
        return None


def _first_unreadable(fields: pa.Array) -> int:
    start, stop = 0, len(fields)
    while stop - start > 1:
        middle = (start + stop) // 2
        start, stop = (start, middle) if _convert(fields[start:middle], True) is None else (middle, stop)
    return start
