"""Python numbers: literals, `size(i)` and operands such as `2.0`, which never widen an array."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from tcompiler.errors import InvalidValue
from tcompiler.ir.expr import Access, Apply, Const, Expr, Number, Size
from tcompiler.ir.operators import OPERATORS
from tcompiler.native.memory import Array, DType


def is_number(value: object) -> bool:
    """NumPy's scalars are not, though `numpy.float64` is a subclass of `float`."""
    return isinstance(value, int | float | complex) and not isinstance(value, np.generic)


def apply_to_numbers(op: str, args: Sequence[Number]) -> Number:
    """An operator on numbers: IEEE for floats, and exact for integers up to 10^308."""
    function = OPERATORS[op].numpy
    with np.errstate(all="ignore"):
        result: Number = np.asarray(function(*map(_inexact, args))).item()
    integers = all(isinstance(arg, int) for arg in args[op == "where" :])
    if not integers or (op == "pow" and args[1].real < 0) or not math.isfinite(result.real):
        return result
    if np.asarray(function(*[1] * len(args))).dtype.kind == "f":
        return result
    exact = np.asarray(function(*(np.array([arg], object) for arg in args))).item()
    return exact if isinstance(result, bool) else int(exact)


def _inexact(number: Number) -> np.inexact:
    return np.complex128(number) if isinstance(number, complex) else np.float64(number)


def evaluate_number(expr: Expr, operands: Mapping[str, Number], sizes: Mapping[str, int]) -> Number:
    match expr:
        case Const():
            return expr.value
        case Size():
            return sizes[expr.index]
        case Access():
            return operands[expr.name]
    assert isinstance(expr, Apply)
    return apply_to_numbers(expr.op, [evaluate_number(a, operands, sizes) for a in expr.args])


def as_element(number: Number, dtype: DType, what: str) -> Array:
    """A number as an array of no modes. Integers are never wrapped or truncated to fit."""
    if dtype.kind in "iu":
        bounds = np.iinfo(dtype)
        if not isinstance(number, int) or not bounds.min <= number <= bounds.max:
            which = f"the number {number}" if what == str(number) else f"{what} is {number}, which"
            raise InvalidValue(f"{which} does not fit in {dtype}")
    with np.errstate(all="ignore"):
        return np.array(number, dtype)
