"""The device's arithmetic on Python's numbers, for compile time and run time alike.

An f32 or f16 is the double of the same value. A NaN keeps its payload in the double's, since
programs carry integers in floats, and the processor's own conversions would change some of them.
"""

import math
import struct
from collections.abc import Callable

_DOUBLE, _SINGLE, _HALF = struct.Struct("<d"), struct.Struct("<f"), struct.Struct("<e")


def round_f32(x: float) -> float:
    try:
        rounded: float = _SINGLE.unpack(_SINGLE.pack(x))[0]
    except OverflowError:
        return math.copysign(math.inf, x)
    return rounded


def round_f16(x: float) -> float:
    try:
        rounded: float = _HALF.unpack(_HALF.pack(x))[0]
    except OverflowError:
        return math.copysign(math.inf, x)
    return rounded


def _codec(
    form: struct.Struct, fraction: int
) -> tuple[Callable[[float], int], Callable[[int], float]]:
    size, sign = form.size, 8 * form.size - 1
    payload = (1 << fraction) - 1
    infinity = (1 << sign) - 1 - payload

    def to_bits(x: float) -> int:
        if x == x:
            return int.from_bytes(form.pack(x), "little")
        wide = int.from_bytes(_DOUBLE.pack(x), "little")
        return wide >> 63 << sign | infinity | (wide >> 52 - fraction & payload or payload + 1 >> 1)

    def from_bits(bits: int) -> float:
        if bits & infinity != infinity:
            return float(form.unpack(bits.to_bytes(size, "little"))[0])
        wide = bits >> sign << 63 | 0x7FF << 52 | (bits & payload) << 52 - fraction
        return float(_DOUBLE.unpack(wide.to_bytes(8, "little"))[0])

    return to_bits, from_bits


f32_to_bits, f32_from_bits = _codec(_SINGLE, 23)
f16_to_bits, f16_from_bits = _codec(_HALF, 10)


def to_float(n: int) -> float:
    """A double that rounds to f32 as `n` does. Its last bit says whether any were dropped."""
    dropped = max(n.bit_length() - 53, 0)
    kept = abs(n) >> dropped
    return math.copysign((kept | (kept << dropped != abs(n))) << dropped, n)


def truncate(x: float) -> int:
    return int(x) if math.isfinite(x) else 0


def quotient(a: int, b: int) -> int:
    return a // b if (a < 0) == (b < 0) else -(-a // b)


def remainder(a: int, b: int) -> int:
    return a % b if (a < 0) == (b < 0) else -(-a % b)


def divide(a: float, b: float) -> float:
    return a / b if b else a * math.copysign(math.inf, b)


def float_remainder(a: float, b: float) -> float:
    return math.fmod(a, b) if b and math.isfinite(a) else math.nan


def _total(function: Callable[[float], float]) -> Callable[[float], float]:
    def apply(x: float) -> float:
        try:
            return function(x)
        except ValueError:
            return math.nan
        except OverflowError:
            return math.inf

    return apply


def _whole(function: Callable[[float], int]) -> Callable[[float], float]:
    return lambda x: math.copysign(function(x), x) if math.isfinite(x) else x


def _power(x: float, y: float) -> float:
    try:
        return math.pow(x, y)
    except (ValueError, OverflowError):
        if x < 0 and y % 1:
            return math.nan
        return math.copysign(math.inf, x if y % 2 == 1 else 1)


# What generated code and folded templates may call.
FUNCTIONS: dict[str, object] = {
    "round_f32": round_f32,
    "round_f16": round_f16,
    "f32_to_bits": f32_to_bits,
    "f32_from_bits": f32_from_bits,
    "f16_to_bits": f16_to_bits,
    "f16_from_bits": f16_from_bits,
    "to_float": to_float,
    "truncate": truncate,
    "quotient": quotient,
    "remainder": remainder,
    "divide": divide,
    "float_remainder": float_remainder,
    "floor": _whole(math.floor),
    "ceil": _whole(math.ceil),
    "sqrt": _total(math.sqrt),
    "exp": _total(math.exp),
    "log": _total(lambda x: math.log(x) if x else -math.inf),
    "sin": _total(math.sin),
    "cos": _total(math.cos),
    "tanh": math.tanh,
    "power": _power,
}
