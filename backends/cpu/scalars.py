"""Scalar functions that generated source calls, where numba's own would raise or need Python."""

import cmath
import math
from typing import Any

import numpy as np
from numba import boolean, int64

from tcompiler.native.compiler import callee, intrinsic

# NumPy multiplies out whole powers below this, which keeps small ones exact.
_MULTIPLIED_POWERS = 100


@intrinsic
def _choose(typing: Any, flag: Any, a: Any, b: Any) -> Any:
    """`a if flag else b`, which LLVM must not make a branch of."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        chosen = builder.select(*args)
        chosen.set_metadata("unpredictable", builder.module.add_metadata([]))
        return chosen

    return int64(boolean, int64, int64), emit


@callee
def search(coordinates: Any, low: int, high: int, target: int) -> int:
    length = high - low
    while length > 0:
        half = length >> 1
        low = _choose(coordinates[low + half] < target, low + length - half, low)
        length = half
    return low


@callee
def advance(coordinates: Any, low: int, high: int, target: int) -> int:
    """Gallop, so that the cost grows with the logarithm of the distance moved."""
    step = 1
    while low + step <= high and coordinates[low + step - 1] < target:
        low += step
        step *= 4
    return search(coordinates, low, min(low + step - 1, high), target)


@callee
def integer_power(base: Any, exponent: Any) -> Any:
    """In unsigned arithmetic, which wraps as every narrower or signed type does."""
    one = np.uint64(1)
    if exponent < 0 and base != 1 and base != -1:
        return np.uint64(0)
    result, square, bits = one, np.uint64(base), np.uint64(exponent)
    while bits:
        if bits & one:
            result *= square
        square *= square
        bits >>= one
    return result


@callee
def complex_power(base: complex, exponent: complex) -> complex:
    if exponent == 0:
        return 1 + 0j
    if base == 0:
        return 0j if exponent.real > 0 else complex(math.nan, math.nan)
    count = abs(exponent.real)
    if exponent.imag != 0 or count >= _MULTIPLIED_POWERS or count != np.floor(count):
        return cmath.exp(exponent * cmath.log(base))
    result = complex(base)
    for _ in range(int(count) - 1):
        result *= base
    return result if exponent.real > 0 else np.divide(1 + 0j, result)


@callee
def complex_sign(value: complex) -> complex:
    size = abs(value)
    return complex(value.real / size, value.imag / size) if size else 0j


@callee
def times_i(value: complex) -> complex:
    return complex(-value.imag, value.real)
