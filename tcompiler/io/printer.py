"""Native printing of rows of numbers, with few digits that still read back exactly."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tcompiler.io.powers import powers_of_ten
from tcompiler.native.memory import Array
from tcompiler.native.routine import Routine

_U = np.uint64
_ZERO, _ONE, _TEN, _HALF_WORD, _LOW_HALF = map(_U, (0, 1, 10, 32, (1 << 32) - 1))
_SIGN, _INFINITY, _FRACTION = _U(1 << 63), _U(0x7FF << 52), _U((1 << 52) - 1)
_NEWLINE, _SPACE, _MINUS, _POINT, _DIGIT_0, _E = b"\n -.0e"
_NAN_TEXT, _INF_TEXT, _ZERO_TEXT = (int.from_bytes(w, "little") for w in (b"nan", b"inf", b"0.0"))
# The longest field, such as -1.23456789012345678e-308, and its separator.
_FIELD_BYTES = 26


def print_rows(coordinates: Sequence[Array], values: Array) -> bytes:
    """One line a value, after its coordinates counted from 1. A complex value is two fields."""
    parts = [values.real, values.imag] if values.dtype.kind == "c" else [values]
    kind, modes = parts[0].dtype.kind, len(coordinates)
    words = np.empty((modes + len(parts), len(values)), np.uint64)
    for mode, column in enumerate(coordinates):
        words[mode] = column
    words[:modes] += _ONE
    with np.errstate(invalid="ignore"):
        words[modes:].view({"f": "f8", "i": "i8"}.get(kind, "u8"))[...] = parts
    precision = np.finfo(values.dtype).nmant + 1 if kind == "f" else 0
    text = np.empty(words.size * _FIELD_BYTES, np.uint8)
    length = _print(words, *words.shape, modes, kind in "if", precision, powers_of_ten(), text)
    return text[:length].tobytes()


@Routine
def _print(
    words: Array,
    width: int,
    count: int,
    modes: int,
    signed: int,
    precision: int,
    powers: Array,
    text: Array,
) -> int:
    """Values are integers if `precision` is 0, or else floats with that many significant bits."""
    at = 0
    for row in range(count):
        for field in range(width):
            word, is_float = words[field * count + row], field >= modes and precision > 0
            if signed and word >= _SIGN:
                text[at] = _MINUS
                at += 1
                word = word - _SIGN if is_float else _ZERO - word
            if is_float:
                at = _put_float(text, at, word, precision, powers)
            else:
                at = _put_digits(text, at, word, _length(word))
            text[at] = _SPACE
            at += 1
        text[at - 1] = _NEWLINE
    return at


def _length(number: Any) -> int:
    length, bound = 1, _TEN
    while length < 20 and number >= bound:
        length, bound = length + 1, bound * _TEN
    return length


def _put_digits(text: Array, at: int, number: Any, length: int) -> int:
    for place in range(at + length - 1, at - 1, -1):
        text[place] = _U(_DIGIT_0) + number % _TEN
        number //= _TEN
    return at + length


def _put_float(text: Array, at: int, bits: Any, precision: int, powers: Array) -> int:
    # Zero keeps its point, so that the vector "2 0.0 / 3 4" is not the header of an empty matrix.
    if bits == _ZERO or bits >= _INFINITY:
        letters = _ZERO_TEXT if bits == _ZERO else _INF_TEXT if bits == _INFINITY else _NAN_TEXT
        for place in range(3):
            text[at + place] = letters >> 8 * place & 0xFF
        return at + 3
    digits, exponent = _decimal(bits, precision, powers)
    length = _length(digits)
    before_point, scale = length + exponent, 0
    if not -3 <= before_point <= 15:
        before_point, scale = 1, before_point - 1
    elif before_point < 1:
        before_point, length = 1, length + 1 - before_point
    end = _put_digits(text, at, digits, length)
    while end < at + before_point:
        text[end] = _DIGIT_0
        end += 1
    if length > before_point:
        for place in range(end, at + before_point, -1):
            text[place] = text[place - 1]
        text[at + before_point] = _POINT
        end += 1
    if scale:
        text[end], text[end + 1] = _E, _MINUS
        end = _put_digits(text, end + 1 + (scale < 0), _U(abs(scale)), _length(_U(abs(scale))))
    return end


def _decimal(bits: Any, precision: int, powers: Array) -> tuple[Any, int]:
    """Digits and an exponent of ten that lie safely nearer to this float than to any other."""
    log = np.int64(bits >> _U(52)) - 1023
    significand = (bits & _FRACTION) << _U(11)
    if log > -1023:
        significand |= _SIGN
    else:
        log += 1
        while significand < _SIGN:
            significand, log = significand << _ONE, log - 1
    # Scale to 17 or 18 digits before the point; 78913 / 2^18 is log10(2).
    scale = 16 - (log * 78913 >> 18)
    power = powers[3 * scale]
    upper, lower = significand >> _HALF_WORD, significand & _LOW_HALF
    crossed = (upper * (power & _LOW_HALF) >> _HALF_WORD) + (
        lower * (power >> _HALF_WORD) >> _HALF_WORD
    )
    scaled = np.int64((upper * (power >> _HALF_WORD) + crossed) >> _U(2))
    unit = 1 << (60 - log - np.int64(powers[3 * scale + 2]))
    # Half the gap to the neighbours, which is narrower below a power of two, less the errors
    # of `scaled` and of reading a float32 by way of float64.
    reach = np.int64(power >> _U(precision + 3 + (significand == _SIGN)))
    reach -= 3 + (reach >> 20)
    step, exponent = unit, -scale
    while step <= 2 * reach:
        step, exponent = step * 10, exponent + 1
    digits = (scaled + step // 2) // step
    while step > unit and abs(digits * step - scaled) > reach:
        step, exponent = step // 10, exponent - 1
        digits = (scaled + step // 2) // step
    short = _U(digits)
    while short % _U(10_000) == _ZERO:
        short, exponent = short // _U(10_000), exponent + 4
    while short % _TEN == _ZERO:
        short, exponent = short // _TEN, exponent + 1
    return short, int(exponent)
