"""Arithmetic, comparisons and bit operators."""

from tcompiler.backends.wse.emulator.csl.context import Context
from tcompiler.backends.wse.emulator.csl.conversions import NUMBERS, POINTERS, coerce, common_type
from tcompiler.backends.wse.emulator.csl.limits import MAX_INTEGER_BITS
from tcompiler.backends.wse.emulator.csl.types import BOOL, FLOAT, I64, INTEGER, STRING, TYPE, Type
from tcompiler.backends.wse.emulator.csl.values import (
    Computed,
    Known,
    Value,
    Varying,
    is_known,
    lift,
)

_ORDERINGS = ("<", "<=", ">", ">=")
_BITWISE = ("&", "|", "^", "<<", ">>")
_INTEGER_DIVISIONS = {
    "/": "{0} // {1} if {0} >= 0 < {1} else quotient({0}, {1})",
    "%": "{0} % {1} if {0} >= 0 < {1} else remainder({0}, {1})",
}
_FLOAT_DIVISIONS = {
    "/": "{0} / {1} if {1} else divide({0}, {1})",
    "%": "float_remainder({0}, {1})",
}


def _integer_result(cx: Context, type: Type, template: str, *operands: Value) -> Value:
    if not all(map(is_known, operands)):
        # A number without a type can reach run time as a loop's index, or as the arms of an `if`.
        result = cx.rounded(I64 if type is INTEGER else type, template, *operands, cost=1)
        return Computed(type, cx.code(result))
    exact = cx.compute(type, template, *operands)
    assert isinstance(exact, Known)
    exact.wrapped = any(isinstance(each, Known) and each.wrapped for each in operands)
    extremes = exact.raw.each if isinstance(exact.raw, Varying) else (exact.raw,)
    low, high = min(extremes), max(extremes)
    if type is INTEGER:
        if max(-low, high).bit_length() > MAX_INTEGER_BITS:
            raise cx.error(f"this integer is past the limit of {MAX_INTEGER_BITS} bits")
    elif low < type.low or high > type.high:
        span = type.high - type.low + 1
        return Known(type, lift(lambda n: (n - type.low) % span + type.low, exact.raw), True)
    return exact


def _compare(cx: Context, symbol: str, left: Value, right: Value) -> Value:
    type = left.type
    has_equality = type.kind in ("bool", "enum", "handle", *POINTERS) or type in (TYPE, STRING)
    if type.kind not in NUMBERS and (symbol in _ORDERINGS or not has_equality):
        raise cx.error(f"{symbol} cannot compare values of type {type}")
    part = "[0]" * (type.kind in POINTERS)
    return cx.compute(BOOL, f"{{0}}{part} {symbol} {{1}}{part}", left, right, cost=1)


def binary(cx: Context, symbol: str, left: Value, right: Value) -> Value:
    type = left.type
    is_shift = symbol in ("<<", ">>")
    if right.type is not type and not (is_shift and type.size and right.type.kind == "int"):
        type = common_type(cx, type, right.type, f"the operands of {symbol}")
        left, right = (coerce(cx, each, type, "an operand") for each in (left, right))
    if symbol in _ORDERINGS or symbol in ("==", "!="):
        return _compare(cx, symbol, left, right)
    if type.kind != "int" and (type.kind != "float" or symbol in _BITWISE):
        needed = "integers" if symbol in _BITWISE else "numbers"
        raise cx.error(f"{symbol} needs {needed}, not {type}")
    template = f"{{0}} {symbol} {{1}}"
    if type.kind == "float":
        if type is FLOAT and symbol in _FLOAT_DIVISIONS and is_known(right):
            cx.require("{0} != 0", "a comptime_float is divided by zero", right)
        return cx.rounded(type, _FLOAT_DIVISIONS.get(symbol, template), left, right, cost=1)
    if symbol in _INTEGER_DIVISIONS:
        cx.require("{1} != 0", "integer division by zero", left, right)
        template = _INTEGER_DIVISIONS[symbol]
    elif is_shift:
        cx.require("{0} >= 0", "a shift by {0}, which is negative", right)
        template = f"{{0}} {symbol} min({{1}}, {MAX_INTEGER_BITS + 1})"
    result = _integer_result(cx, type, template, left, right)
    if symbol in (*_BITWISE, "%") and isinstance(result, Known):
        result.wrapped = False
    return result


def unary(cx: Context, symbol: str, operand: Value) -> Value:
    type = operand.type
    if symbol == "!" and type is BOOL:
        return cx.compute(BOOL, "not {0}", operand, cost=1)
    if symbol == "-" and type.kind == "float":
        return cx.compute(type, "-{0}", operand, cost=1)
    if symbol == "-" and type.kind == "int":
        return _integer_result(cx, type, "-{0}", operand)
    if symbol == "~" and type.kind == "int":
        return cx.rounded(type, "~{0}", operand, cost=1)
    needed = {"!": "a bool", "-": "a number", "~": "an integer"}[symbol]
    raise cx.error(f"{symbol} needs {needed}, not {type}")
