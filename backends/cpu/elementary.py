"""Elementary functions of LLVM vectors of floats, with no branch, table or call.

None relies on a multiply-add being fused. Comparisons are false for NaN, which each choice uses to
let a NaN through.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir

from tcompiler.backends.cpu import series
from tcompiler.backends.cpu.lanes import call_llvm, uniform
from tcompiler.records import record

Operand: TypeAlias = "Vector | float"


@record
class Vector:
    """An LLVM vector whose operators emit instructions. A Python number stands in every lane."""

    builder: Any
    value: Any

    @property
    def format(self) -> "np.finfo[Any]":
        return np.finfo(np.float64 if self.value.type.element == ir.DoubleType() else np.float32)

    def _operand(self, other: Operand) -> Any:
        return other.value if isinstance(other, Vector) else uniform(self.value.type, other)

    def _emit(self, name: str, a: Operand, b: Operand) -> "Vector":
        return Vector(self.builder, getattr(self.builder, name)(*map(self._operand, (a, b))))

    def _arithmetic(self, name: str, a: Operand, b: Operand) -> "Vector":
        whole = isinstance(self.value.type.element, ir.IntType)
        return self._emit(name if whole else f"f{name}", a, b)

    def __add__(self, other: Operand) -> "Vector":
        return self._arithmetic("add", self, other)

    def __sub__(self, other: Operand) -> "Vector":
        return self._arithmetic("sub", self, other)

    def __rsub__(self, other: float) -> "Vector":
        return self._arithmetic("sub", other, self)

    def __mul__(self, other: Operand) -> "Vector":
        return self._arithmetic("mul", self, other)

    def __truediv__(self, other: Operand) -> "Vector":
        return self._emit("fdiv", self, other)

    def __rtruediv__(self, other: float) -> "Vector":
        return self._emit("fdiv", other, self)

    def __neg__(self) -> "Vector":
        return Vector(self.builder, self.builder.fneg(self.value))

    def __and__(self, other: int) -> "Vector":
        return self._emit("and_", self, other)

    def __lshift__(self, other: int) -> "Vector":
        return self._emit("shl", self, other)

    def __rshift__(self, other: int) -> "Vector":
        return self._emit("lshr", self, other)

    def call(self, name: str, *others: Operand) -> "Vector":
        kind, args = self.value.type, map(self._operand, (self, *others))
        return Vector(self.builder, call_llvm(self.builder, name, kind, kind, *args))

    def fma(self, factor: Operand, addend: Operand) -> "Vector":
        return self.call("fmuladd", factor, addend)

    def choose(self, relation: str, bound: float, then: Operand, otherwise: Operand) -> "Vector":
        """`then` in the lanes that stand in `relation` to `bound`."""
        flags = self.builder.fcmp_ordered(relation, self.value, self._operand(bound))
        chosen = self.builder.select(flags, self._operand(then), self._operand(otherwise))
        return Vector(self.builder, chosen)

    def at_least(self, bound: float) -> "Vector":
        return self.choose("<", bound, bound, self)

    def at_most(self, bound: float) -> "Vector":
        return self.choose(">", bound, bound, self)

    def bits(self) -> "Vector":
        words = ir.VectorType(ir.IntType(self.format.bits), self.value.type.count)
        return Vector(self.builder, self.builder.bitcast(self.value, words))

    def from_bits(self, bits: "Vector") -> "Vector":
        return Vector(self.builder, self.builder.bitcast(bits.value, self.value.type))


def exp(x: Vector) -> Vector:
    return _exp(x.at_most((x.format.maxexp + 1) * math.log(2)))


def log(x: Vector) -> Vector:
    smallest, digits = float(x.format.smallest_normal), x.format.nmant
    normal = x.choose("<", smallest, x * 2.0**digits, x)
    return _with_ends_of_log(x, _log(normal, scaled_by=x.choose("<", smallest, digits, 0)))


def log1p(x: Vector) -> Vector:
    return x.choose("==", 0, x, _with_ends_of_log(x + 1, _log1p(x)))


def tanh(x: Vector) -> Vector:
    size, square = x.call("fabs"), x * x
    near = (size * square).fma(_polynomial(square, series.for_tanh(float(x.format.eps))), size)
    # The result has rounded to one long before this bound.
    far = 1 - 2 / (_exp((size + size).at_most(x.format.nmant)) + 1)
    return size.choose("<", series.TANH_REACH, near, far).call("copysign", x)


def sigmoid(x: Vector) -> Vector:
    small = _exp(-x.call("fabs"))
    return x.choose("<", 0, small, 1) / (small + 1)


def softplus(x: Vector) -> Vector:
    return x.at_least(0) + _log1p(_exp(-x.call("fabs")))


def _exp(x: Vector) -> Vector:
    """`2^n exp(r)` with a small `r`, for an `x` that is at most a little past overflow."""
    format = x.format
    digits, bias = format.nmant, format.maxexp - 1
    x = x.at_least((format.minexp - digits - 2) * math.log(2))
    # Adding this rounds to a whole number, and leaves that in the low bits, with two biases.
    rounder = 1.5 * 2.0**digits + 2 * bias
    rounded = x.fma(1 / math.log(2), rounder)
    n, (high, low) = rounded - rounder, _parts_of_ln2(x)
    r = n.fma(-low, n.fma(-high, x))
    near_one = (r * r).fma(_polynomial(r, series.for_exp(float(format.eps))), r) + 1
    # Each half of the power is a normal number, so only the last product rounds or overflows.
    half = rounded.bits() >> 1
    return near_one * x.from_bits(half << digits) * x.from_bits((rounded.bits() - half) << digits)


def _log(x: Vector, scaled_by: Operand = 0, plus: Operand = 0) -> Vector:
    """`log(x / 2^scaled_by) + plus`, for a positive, normal `x = 2^n (1 + f)` with a small `f`."""
    format = x.format
    digits, bias = format.nmant, format.maxexp - 1
    one, least = _bits(x, 1), _bits(x, math.sqrt(0.5))
    # This carries into the exponent from sqrt(2) on.
    carried = x.bits() + (one - least)
    f = x.from_bits((carried & ((1 << digits) - 1)) + least) - 1
    # AVX2 cannot convert a 64-bit integer, so it is laid into the low bits of a float.
    n = x.from_bits((carried >> digits) + _bits(x, 2.0**digits)) - (2.0**digits + bias) - scaled_by
    s, (high, low) = f / (f + 2), _parts_of_ln2(x)
    square = s * s
    # As 2 s = f - s f, the leading term is exact, and the rounding of `s` reaches only the rest.
    rest = square.fma(_polynomial(square, series.for_log(float(format.eps))), -f)
    return n.fma(high, f + s.fma(rest, n.fma(low, plus)))


def _log1p(x: Vector) -> Vector:
    rounded = x + 1
    return _log(rounded, plus=(x - (rounded - 1)) / rounded)


def _with_ends_of_log(x: Vector, inside: Vector) -> Vector:
    positive = x.choose("<", math.inf, inside, x)
    return x.choose(">", 0, positive, x.choose("==", 0, -math.inf, math.nan))


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    """The even and the odd terms apart, which halves the chain of dependent steps."""
    square, halves = x * x, []
    for terms in (coefficients[::2], coefficients[1::2]):
        value: Operand = terms[-1]
        for term in terms[-2::-1]:
            value = square.fma(value, term)
        halves.append(value)
    return x.fma(halves[1], halves[0])


def _parts_of_ln2(like: Vector) -> tuple[float, float]:
    """The first is so short that its product with any exponent is exact."""
    unit = 2 ** (like.format.nmant - like.format.nexp)
    high = Fraction(round(series.LN2 * unit), unit)
    return float(high), float(series.LN2 - high)


def _bits(like: Vector, number: float) -> int:
    return int(np.array(number, like.format.dtype).view(f"i{like.format.bits // 8}"))
