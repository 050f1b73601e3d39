"""The native parser for lines of numbers. It stops at any line that it is not sure of.

Compiled arithmetic that mixes signed and unsigned words gives floats, hence the typed constants.
"""

from typing import Any

import numpy as np

from tcompiler.native.memory import Array
from tcompiler.native.routine import Routine

_U = np.uint64
_ZERO, _ONE, _TEN, _HALF_WORD, _LOW_HALF = map(_U, (0, 1, 10, 32, (1 << 32) - 1))
_ALL_ONES, _SIGN, _EXACT_LIMIT = _U((1 << 64) - 1), _U(1 << 63), _U(1 << 53)
_ROOM_FOR_A_DIGIT = _U((1 << 64) // 10)
_INFINITY, _NAN, _UNSURE = _U(0x7FF << 52), _U(0xFFF << 51), _ALL_ONES
_TAB, _NEWLINE, _SPACE, _HASH, _PERCENT, _SLASH = b"\t\n #%/"
_PLUS, _MINUS, _POINT, _DIGIT_0, _DIGIT_9, _D, _E = b"+-.09de"
_LOWER_CASE = 0x20
_NAN_LETTERS, _INF_LETTERS = int.from_bytes(b"nan"), int.from_bytes(b"inf")


@Routine
def scan(
    text: Array,
    length: int,
    cursor: Array,
    separator: int,
    width: int,
    integers: int,
    bounds: Array,
    powers: Array,
    capacity: int,
    words: Array,
    floats: Array,
    lines: Array,
) -> int:
    """Parse rows of `width` fields into the columns of `words`, of which `floats` is a view.

    The first `integers` fields are whole. `bounds` has the largest positive and negative magnitude
    of each. `cursor` is the byte, line and row to start at, and is left at the line not parsed.
    `text` ends with a line feed, which ends every loop here.
    """
    start, line, row = cursor[0], cursor[1], cursor[2]
    while start < length:
        at = _skip_blanks(text, start)
        first = text[at]
        if first in (_NEWLINE, _HASH, _PERCENT) or (first == _SLASH and text[at + 1] == _SLASH):
            while text[at] != _NEWLINE:
                at += 1
        else:
            field = 0
            while field < width:
                negative = text[at] == _MINUS
                if negative or text[at] == _PLUS:
                    at += 1
                end, digits, exponent, plain, cut = _decimal(text, at)
                slot = field * capacity + row
                if field < integers:
                    if not plain:
                        digits = _whole(digits, exponent)
                        cut = cut or digits == _UNSURE
                    if cut or digits > bounds[2 * field + negative]:
                        break
                    words[slot] = _ZERO - digits if negative else digits
                elif plain and end > at and digits < _EXACT_LIMIT:
                    floats[slot] = -float(np.int64(digits)) if negative else float(np.int64(digits))
                else:
                    if end == at:
                        end, bits = _nan_or_infinity(text, at)
                    else:
                        bits = _float_bits(digits, exponent, cut, powers)
                    if bits == _UNSURE:
                        break
                    words[slot] = bits | _SIGN if negative else bits
                if end == at:
                    break
                at = _skip_blanks(text, end)
                if field + 1 < width:
                    if text[at] == separator:
                        at = _skip_blanks(text, at + 1)
                    elif separator != _SPACE or at == end:
                        break
                field += 1
            if field < width or text[at] != _NEWLINE:
                break
            lines[row] = line
            row += 1
        start, line = at + 1, line + 1
    cursor[0], cursor[1], cursor[2] = start, line, row
    return 0


def _skip_blanks(text: Array, at: int) -> int:
    while text[at] == _SPACE or text[at] == _TAB:
        at += 1
    return at


def _decimal(text: Array, start: int) -> tuple[int, Any, int, bool, bool]:
    """The end of an unsigned number, or `start` if there is none; its digits and exponent of ten;
    whether it is a plain integer; and whether nonzero digits did not fit."""
    at, digits, exponent, point, cut = start, _ZERO, 0, -1, False
    while True:
        digit = _U(text[at]) - _U(_DIGIT_0)
        if digit < _TEN:
            if digits < _ROOM_FOR_A_DIGIT:
                digits = digits * _TEN + digit
            else:
                exponent += 1
                cut = cut or digit != _ZERO
        elif text[at] == _POINT and point < 0:
            point = at
        else:
            break
        at += 1
    if at - start == (point >= 0):
        return start, _ZERO, 0, True, False
    if point >= 0:
        exponent -= at - point - 1
    if (text[at] | _LOWER_CASE) in (_E, _D):
        negative = text[at + 1] == _MINUS
        at += 2 if negative or text[at + 1] == _PLUS else 1
        first, written = at, 0
        while _DIGIT_0 <= text[at] <= _DIGIT_9 and at < first + 9:
            written = written * 10 + text[at] - _DIGIT_0
            at += 1
        exponent += -written if negative else written
        return at if at > first else start, digits, exponent, False, cut
    return at, digits, exponent, point < 0 and exponent == 0, cut


def _whole(digits: Any, exponent: int) -> Any:
    """The integer that a float spells, if it is one below 2^53."""
    if digits == _ZERO:
        return _ZERO
    while exponent < 0 and digits % _TEN == _ZERO:
        digits, exponent = digits // _TEN, exponent + 1
    while exponent > 0 and digits < _EXACT_LIMIT:
        digits, exponent = digits * _TEN, exponent - 1
    return digits if exponent == 0 and digits < _EXACT_LIMIT else _UNSURE


def _nan_or_infinity(text: Array, at: int) -> tuple[int, Any]:
    letters, end = 0, at
    while end < at + 3 and text[end] > _DIGIT_9:
        letters = letters << 8 | text[end] | _LOWER_CASE
        end += 1
    return end, _NAN if letters == _NAN_LETTERS else (
        _INFINITY if letters == _INF_LETTERS else _UNSURE
    )


def _high_product(a: Any, b: Any) -> Any:
    """The upper word of a 128-bit product."""
    a_high, a_low, b_high, b_low = a >> _HALF_WORD, a & _LOW_HALF, b >> _HALF_WORD, b & _LOW_HALF
    middle = a_high * b_low + (a_low * b_low >> _HALF_WORD)
    carry = (a_low * b_high + (middle & _LOW_HALF)) >> _HALF_WORD
    return a_high * b_high + (middle >> _HALF_WORD) + carry


def _float_bits(digits: Any, exponent: int, cut: bool, powers: Array) -> Any:
    """The float64 nearest to digits * 10^exponent, by the idea of Eisel and Lemire.

    The product with a truncated power is a slight underestimate. It decides the rounding unless
    the midpoint between two floats lies within its error.
    """
    if digits == _ZERO:
        return _ZERO
    if not -342 <= exponent <= 308:
        return _UNSURE
    shift = 0
    for step in (32, 16, 8, 4, 2, 1):
        move = step * (digits >> _U(64 - step) == _ZERO)
        digits, shift = digits << _U(move), shift + move
    power = powers[3 * exponent]
    high, low = _high_product(digits, power), digits * power
    correction = _high_product(digits, powers[3 * exponent + 1])
    low += correction
    high += _U(low < correction)
    spare = 10 + np.int64(high >> _U(63))
    significand = high >> _U(spare)
    past_midpoint = np.int64(high - (significand << _U(spare))) - (1 << (spare - 1))
    round_up = past_midpoint >= 0
    if cut:
        # The lost digits are worth less than 1 << shift, and the shift is then at most 3.
        if -10 <= past_midpoint <= 0:
            return _UNSURE
    elif past_midpoint == -1 and low == _ALL_ONES:
        return _UNSURE
    elif past_midpoint == 0 and low == _ZERO and 0 <= exponent <= 27:
        # These powers fit one word, so this is a true tie.
        round_up = significand & _ONE == _ONE
    biased = np.int64(powers[3 * exponent + 2]) + spare - shift + 1076
    if not 1 <= biased <= 2046:
        return _UNSURE
    # The leading bit of the significand adds the last 1 to the exponent, and so may a carry.
    return (_U(biased - 1) << _U(52)) + significand + _U(round_up)
