"""The elements of a DSD operation, with the device's rounding. This runs as native code.

Elements are passed as their bits. A double has over twice the digits of a single, so a sum or a
product that is rounded to double first still rounds right; a multiply-add needs more care.
"""

from typing import Any

import numpy as np

from tcompiler.backends.wse.emulator.machine import records as at

_SMALLEST_HALF, _SMALLEST_NORMAL_HALF, _OVERFLOWING_HALF = 2.0**-24, 2.0**-14, 65520.0
_WHOLE = 2.0**52
_HALF_TO_DOUBLE_EXPONENT = (1023 - 15) << 10


def load(ram: Any, place: int, wide: int) -> Any:
    bits = np.int64(ram[place]) | np.int64(ram[place + 1]) << 8
    if wide:
        bits |= np.int64(ram[place + 2]) << 16 | np.int64(ram[place + 3]) << 24
    return bits


def store(ram: Any, place: int, wide: int, bits: int) -> None:
    ram[place], ram[place + 1] = bits & 0xFF, bits >> 8 & 0xFF
    if wide:
        ram[place + 2], ram[place + 3] = bits >> 16 & 0xFF, bits >> 24 & 0xFF


def _value(bits: int, wide: int) -> Any:
    if wide:
        return np.float64(np.uint32(bits).view(np.float32))
    size = bits & 0x7FFF
    if size < 0x400:
        magnitude = size * _SMALLEST_HALF
    elif size < 0x7C00:
        magnitude = np.int64((size + _HALF_TO_DOUBLE_EXPONENT) << 42).view(np.float64)
    else:
        magnitude = np.inf if size == 0x7C00 else np.nan
    return -magnitude if bits & 0x8000 else magnitude


def _rounded(value: float, wide: int) -> Any:
    if wide:
        return np.int64(np.float32(value).view(np.uint32))
    sign, magnitude = np.float64(value).view(np.int64) >> 48 & 0x8000, abs(value)
    if magnitude < _SMALLEST_NORMAL_HALF:
        return sign | np.int64(magnitude / _SMALLEST_HALF + _WHOLE - _WHOLE)
    if magnitude < _OVERFLOWING_HALF:
        bits = np.float64(magnitude).view(np.int64)
        return sign | ((bits + (1 << 41) - 1 + (bits >> 42 & 1)) >> 42) - _HALF_TO_DOUBLE_EXPONENT
    return sign | 0x7C00 if magnitude == magnitude else 0x7E00


def _sum_rounded_to_odd(x: float, y: float) -> Any:
    """An inexact sum ends in a one, so that it cannot pass for a tie when it is rounded again."""
    total = x + y
    part = total - x
    error = (x - (total - part)) + (y - part)
    bits = np.float64(total).view(np.int64)
    if abs(error) > 0 and not bits & 1:
        bits += 1 if (error > 0) == (total > 0) else -1
    return np.int64(bits).view(np.float64)


def _combine(action: int, wide: int, fused: int, a: int, b: int, c: int) -> Any:
    sign = 0x8000_0000 if wide else 0x8000
    if action == at.MOVE:
        return a
    if action == at.NEGATE:
        return a ^ sign
    if action == at.ABSOLUTE:
        return a & sign - 1
    if action <= at.INTEGER_SUBTRACT:
        return (a + b if action == at.INTEGER_ADD else a - b) & 0xFFFF
    x, y = _value(a, wide), _value(b, wide)
    if action == at.MAXIMUM:
        return a if x >= y or x != x else b
    if action == at.ADD:
        result = x + y
    elif action == at.SUBTRACT:
        result = x - y
    elif action == at.MULTIPLY:
        result = x * y
    else:
        product = y * _value(c, wide)
        result = _sum_rounded_to_odd(x, product if fused else _value(_rounded(product, wide), wide))
    return _rounded(result, wide)


def _place(state: Any, operand: int, index: int) -> Any:
    place = state[operand + at.PLACE] + index * state[operand + at.STRIDE]
    if state[operand + at.MODE] == at.NESTED:
        for level in range(operand + at.SHAPE, operand + at.OPERAND_WORDS, 2):
            place += index % state[level] * state[level + 1]
            index //= state[level]
    return place


def _read(state: Any, ram: Any, operand: int, index: int, wide: int) -> Any:
    if at.STRIDED <= state[operand + at.MODE] <= at.NESTED:
        return load(ram, _place(state, operand, index), wide)
    return state[operand + at.VALUE] & (0xFFFF_FFFF if wide else 0xFFFF)


def next_element(state: Any, ram: Any, operation: int) -> Any:
    """Compute an element, and store it unless it is for the fabric.

    The `VALUE` of each fabric input must hold its wavelet.
    """
    index, wide = state[operation + at.DONE], state[operation + at.WIDE]
    a = _read(state, ram, operation + at.FIRST, index, wide)
    b = _read(state, ram, operation + at.SECOND, index, wide)
    c = state[operation + at.THIRD + at.VALUE]
    bits = _combine(state[operation + at.ACTION], wide, state[at.FUSED], a, b, c)
    state[operation + at.DONE] = index + 1
    mode = state[operation + at.DESTINATION + at.MODE]
    if mode == at.FOLDED and index + 1 < state[operation + at.EXTENT]:
        state[operation + at.FIRST + at.VALUE] = bits
    elif mode != at.FABRIC:
        store(ram, _place(state, operation + at.DESTINATION, index), wide, bits)
    return bits


def all_elements(state: Any, ram: Any, operation: int) -> None:
    """Do an operation that has no fabric operand, from first element to last."""
    result, first, second = operation + at.DESTINATION, operation + at.FIRST, operation + at.SECOND
    action, wide, fused = state[operation + at.ACTION], state[operation + at.WIDE], state[at.FUSED]
    nested, c = False, state[operation + at.THIRD + at.VALUE]
    for operand in range(result, operation + at.THIRD, at.OPERAND_WORDS):
        nested |= state[operand + at.MODE] == at.NESTED
        if state[operand + at.MODE] == at.SCALAR:
            # Memory starts where the state does, so a scalar is an array with a stride of 0.
            state[operand + at.PLACE] = 8 * (operand + at.VALUE)
    target = first if state[result + at.MODE] == at.FOLDED else result
    d, a, b = state[target + at.PLACE], state[first + at.PLACE], state[second + at.PLACE]
    strides = state[target + at.STRIDE], state[first + at.STRIDE], state[second + at.STRIDE]
    for index in range(state[operation + at.EXTENT]):
        if nested:
            d = _place(state, target, index)
            a, b = _place(state, first, index), _place(state, second, index)
        bits = _combine(action, wide, fused, load(ram, a, wide), load(ram, b, wide), c)
        store(ram, d, wide, bits)
        d, a, b = d + strides[0], a + strides[1], b + strides[2]
    if target != result:
        store(ram, state[result + at.PLACE], wide, state[first + at.VALUE])
