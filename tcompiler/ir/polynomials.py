"""Expressions seen as sums, products and whole powers of anything else."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from tcompiler.ir.expr import Apply, Cast, Const, Expr, Reduce, map_children, type_of
from tcompiler.ir.operators import OPERATORS
from tcompiler.ir.promotion import cast
from tcompiler.ir.rewrites import apply, as_product, is_product, literal
from tcompiler.native.memory import DType

_HIGHEST_POWER = 8
_DOUBLED = {"float32": np.dtype(np.float64), "complex64": np.dtype(np.complex128)}


def doubled(dtype: DType) -> DType:
    return _DOUBLED.get(dtype.name, dtype)


def as_power(expr: Expr) -> tuple[Expr, int]:
    """A base and a small whole exponent, which is one if `expr` is no such power."""
    match expr:
        case Apply(op="square", args=(base,)):
            return base, 2
        case Apply(op="pow", args=(base, Const(value=n))) if n in range(1, _HIGHEST_POWER + 1):
            return base, int(n.real)
    return expr, 1


def is_arithmetic(expr: Expr, place: int) -> bool:
    """Whether an infinity or a NaN in the child at `place` always reaches the result."""
    if isinstance(expr, Apply):
        if expr.op in ("div", "pow"):
            return place == 0 and (expr.op == "div" or as_power(expr)[0] is not expr)
        return expr.op in ("add", "sub", "neg", "mul", "square", "abs", "conj")
    if isinstance(expr, Cast):
        inexact = type_of(expr.arg).kind in "fc"
        return np.can_cast(type_of(expr.arg), expr.dtype, "same_kind" if inexact else "safe")
    return isinstance(expr, Reduce) and expr.op == "sum"


def widened(expr: Expr, dtype: DType) -> Expr:
    """`expr` in a type at least as wide, with its floating-point arithmetic done in that type.

    Integers must wrap, and comparisons come out, as they were written; so those are only cast.
    """
    kind = type_of(expr).kind
    if kind not in "fc" or not is_arithmetic(expr, 0):
        return literal(expr.value, dtype) if isinstance(expr, Const) else cast(expr, dtype)
    match expr:
        case Cast():
            inexact = type_of(expr.arg).kind in "fc"
            return widened(expr.arg, dtype) if inexact else cast(expr.arg, dtype)
        case Reduce():
            return Reduce(expr.op, expr.indices, widened(expr.body, dtype))
    assert isinstance(expr, Apply)
    if expr.op == "abs" or (kind != dtype.kind and _has_abs_base(expr)):
        args = tuple(widened(arg, doubled(type_of(arg))) for arg in expr.args)
        return cast(Apply(expr.op, args, doubled(type_of(expr))), dtype)
    if expr.op == "div" and dtype.kind == "c":
        # A real infinity would turn to NaN in complex arithmetic, and no longer divide to zero.
        return apply("div", widened(expr.args[0], dtype), cast(expr.args[1], dtype))
    return Apply(expr.op, tuple(widened(arg, dtype) for arg in expr.args), dtype)


def _has_abs_base(expr: Expr) -> bool:
    base = as_power(expr)[0]
    return isinstance(base, Apply) and base.op == "abs"


def conjugate(expr: Expr) -> Expr:
    """With the conjugation taken down to the leaves."""
    if type_of(expr).kind != "c" or (isinstance(expr, Cast) and type_of(expr.arg).kind != "c"):
        return expr
    if isinstance(expr, Apply) and expr.op == "conj":
        return expr.args[0]
    if isinstance(expr, Const):
        return literal(expr.value.conjugate(), type_of(expr))
    return map_children(expr, conjugate) if is_arithmetic(expr, 0) else apply("conj", expr)


def signed_terms(expr: Expr, sign: int = 1) -> Iterator[tuple[int, Expr]]:
    if isinstance(expr, Apply) and expr.op in ("add", "sub", "neg"):
        for n, arg in enumerate(expr.args, start=1):
            flips = expr.op != "add" and n == len(expr.args)
            yield from signed_terms(arg, -sign if flips else sign)
    else:
        yield sign, expr


def count_monomials(base: Expr, power: int) -> int:
    return math.comb(len(list(signed_terms(base))) + power - 1, power)


def monomials(base: Expr, power: int) -> Iterator[tuple[int, list[Expr]]]:
    """The coefficient and the factors of each term of a power of a sum."""
    terms = list(signed_terms(base))
    for chosen in itertools.combinations_with_replacement(range(len(terms)), power):
        ways = math.factorial(power) // math.prod(map(math.factorial, Counter(chosen).values()))
        yield ways * math.prod(terms[n][0] for n in chosen), [terms[n][1] for n in chosen]


def is_nonnegative(expr: Expr) -> bool:
    """Whether the form of a floating-point expression makes it real and not below zero."""
    real = type_of(expr).kind == "f"
    if is_product(expr):
        return all(is_nonnegative(factor.expr) for factor in as_product(expr).factors)
    match expr:
        case Const():
            return expr.value.imag == 0 and expr.value.real >= 0
        case Cast():
            kind = type_of(expr.arg).kind
            return kind in "bu" or (kind == "f" and is_nonnegative(expr.arg))
        case Apply(op="add"):
            return all(map(is_nonnegative, expr.args))
        case Apply(op="where"):
            return all(map(is_nonnegative, expr.args[1:]))
        case Apply(op="max"):
            return any(map(is_nonnegative, expr.args))
        case Apply() if OPERATORS[expr.op].nonnegative:
            return real
    return real and as_power(expr)[1] % 2 == 0
