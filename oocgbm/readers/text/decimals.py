"""Reads a decimal number in compiled code, correctly rounded.

Digits are taken eight at a time. Up to 15 need one exact division or product, and up to 19 one product with a 128-bit
power of ten (the method of Eisel and Lemire). Any other number gives NaN, and the caller parses it by a slower method.
"""

import numpy as np

from oocgbm.readers.text.intrinsics import (
    byte_at,
    float_of_bits,
    leading_zeros,
    multiply_wide,
    signed,
    text_step,
    trailing_zeros,
    word_at,
)

_PLUS, _MINUS, _ZERO, _NINE, _LETTER_E, _LOWER_CASE_BIT = b"+-09e "
_MOST_EXACT_DIGITS, _MOST_EXACT_POWER, _MOST_DIGITS = 15, 22, 19
# Between these powers of ten, every result is a normal double.
_LEAST_POWER, _MOST_POWER = -307, 288

_U = np.uint64
_EACH_BYTE = 0x0101010101010101
_ZEROS, _BELOW_TEN, _TOP_BITS = _U(_ZERO * _EACH_BYTE), _U((0x80 - 10) * _EACH_BYTE), _U(0x80 * _EACH_BYTE)
_INTEGER_POWERS = np.array([10**power for power in range(9)], np.uint64)
_EXACT_POWERS = np.array([float(10**power) for power in range(_MOST_EXACT_POWER + 1)])


def _truncate_power(power: int) -> tuple[int, int, int]:
    """Return the top 128 bits of 10**power as two 64-bit words, and floor(log2(10**power)) plus the bias 1023."""
    point = 1200
    scaled = 10**power << point if power >= 0 else (1 << point) // 10**-power
    high, low = divmod(scaled >> (scaled.bit_length() - 128), 1 << 64)
    return high, low, scaled.bit_length() - 1 - point + 1023


_WIDE_POWERS = np.array([_truncate_power(power) for power in range(_LEAST_POWER, _MOST_POWER + 1)], np.uint64)


@text_step
def _leading_digits(word: np.uint64) -> tuple[int, np.uint64]:
    """Return how many ASCII digits the eight bytes of `word` start with, and the integer that those digits spell."""
    digits = word ^ _ZEROS
    count = trailing_zeros(((digits + _BELOW_TEN) | digits) & _TOP_BITS) >> 3
    half_shift = _U(32 - 4 * count)  # a shift by all 64 bits is undefined
    digits = digits << half_shift << half_shift
    pairs = (digits * _U((10 << 8) + 1) >> _U(8)) & _U(0x00FF00FF00FF00FF)
    fours = (pairs * _U((100 << 16) + 1) >> _U(16)) & _U(0x0000FFFF0000FFFF)
    return count, fours * _U((10_000 << 32) + 1) >> _U(32)


@text_step
def read_digits(text: np.ndarray, at: int, number: np.uint64) -> tuple[np.uint64, int]:
    """Append the digits at `text[at]` to `number`, modulo 2**64. Return the result, and the offset after the digits."""
    while True:
        count, value = _leading_digits(word_at(text, at))
        if count < 8:
            return number * _INTEGER_POWERS[_U(count)] + value, at + count
        # Read two more words with no branch between them: doubles have about 16 digits, so it could not be predicted.
        second_count, second_value = _leading_digits(word_at(text, at + 8))
        third_count, third_value = _leading_digits(word_at(text, at + 16))
        mask = -(second_count >> 3)
        third_count, third_value = third_count & mask, third_value & _U(mask)
        number = (number * _INTEGER_POWERS[8] + value) * _INTEGER_POWERS[_U(second_count)] + second_value
        number, at = number * _INTEGER_POWERS[_U(third_count)] + third_value, at + 8 + second_count + third_count
        if third_count < 8:
            return number, at


@text_step
def _round(number: np.uint64, power: int) -> float:
    """Return `number * 10**power`, or NaN if that lies too near the middle of two doubles to tell."""
    row, shift = _U(power - _LEAST_POWER), _U(leading_zeros(number))
    high, low = multiply_wide(number << shift, _WIDE_POWERS[row, 0])
    carried = multiply_wide(number << shift, _WIDE_POWERS[row, 1])[0]
    low += carried
    high += _U(low < carried)
    # The true product is less than two units of `low` above this one.
    top_bit = high >> _U(63)
    half = _U(1) << (_U(9) + top_bit)
    if low + _U(2) <= _U(2) and (high + _U(low != _U(0))) & (half + half - _U(1)) == half:
        return np.nan
    fraction = ((high >> (_U(9) + top_bit)) + _U(1)) >> _U(1)
    return float_of_bits(((_WIDE_POWERS[row, 2] + _U(62) + top_bit - shift) << _U(52)) + fraction)


@text_step
def read_decimal(text: np.ndarray, at: int, point: int) -> tuple[float, int]:
    """Parse the number at `text[at]`, whose decimal mark is the byte `point`. Return it, and the offset after it.

    The value is NaN if there is no number, or if this fast method cannot round it correctly.
    """
    sign = byte_at(text, at)
    start = at + ((sign == _MINUS) | (sign == _PLUS))
    first, second = byte_at(text, start), byte_at(text, start + 1)
    if (_U(first - _ZERO) < _U(10)) & (_U(second - _ZERO) >= _U(10)):
        number, at = _U(first - _ZERO), start + 1
    else:
        number, at = read_digits(text, start, _U(0))
    digits, power = at - start, 0
    if byte_at(text, at) == point:
        number, stop = read_digits(text, at + 1, number)
        power = at + 1 - stop
        digits, at = digits - power, stop
    if digits == 0:
        return np.nan, at
    if byte_at(text, at) | _LOWER_CASE_BIT == _LETTER_E:
        exponent_sign = byte_at(text, at + 1)
        at = exponent_start = at + 1 + ((exponent_sign == _MINUS) | (exponent_sign == _PLUS))
        exponent = 0
        while _ZERO <= byte_at(text, at) <= _NINE and at < exponent_start + 4:
            exponent, at = exponent * 10 + byte_at(text, at) - _ZERO, at + 1
        if at == exponent_start:
            return np.nan, at
        power += -exponent if exponent_sign == _MINUS else exponent

    if digits <= _MOST_EXACT_DIGITS and -_MOST_EXACT_POWER <= power <= _MOST_EXACT_POWER:
        value = float(signed(number))
        if power < 0:
            value /= _EXACT_POWERS[_U(-power)]
        else:
            value *= _EXACT_POWERS[_U(power)]
    else:
        while digits > _MOST_DIGITS and (byte_at(text, start) == _ZERO or byte_at(text, start) == point):
            digits, start = digits - (byte_at(text, start) == _ZERO), start + 1
        if digits > _MOST_DIGITS or not _LEAST_POWER <= power <= _MOST_POWER:
            return np.nan, at
        value = _round(number, power) if number else 0.0
    return value * (1 - 2 * (sign == _MINUS)), at
