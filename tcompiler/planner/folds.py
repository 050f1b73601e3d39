"""Maxima, minima and products of expressions that are not zero where a sparse operand is absent."""

import math
from collections.abc import Iterator

import numpy as np

from tcompiler.ir import zeros
from tcompiler.ir.expr import Apply, Expr, Reduce, type_of
from tcompiler.ir.operators import REDUCTIONS
from tcompiler.ir.polynomials import doubled, is_nonnegative
from tcompiler.ir.promotion import cast
from tcompiler.ir.rewrites import apply, literal
from tcompiler.native.memory import DType
from tcompiler.planner.sums import BOOL, REAL, Pivot, Sums

# A power needs its count exactly, for the sign.
_EXACT_COUNTS = 2**53


def forms(expr: Expr, sums: Sums) -> Iterator[Expr]:
    """`expr` as a fold of the stored entries, and one of the values that the absent ones take."""
    if not isinstance(expr, Reduce) or expr.op == "sum" or sums.can_be_absent(expr):
        return
    for pivot in sums.pivots([expr.body]):
        left = zeros.without(expr.body, pivot.gone, sums.can_be_absent, exact=True)
        if left and (expr.op != "prod" or _has_exact_power(left, expr, sums)):
            elsewhere = _elsewhere(expr, left, pivot, sums)
            yield apply(REDUCTIONS[expr.op], _at_entries(expr, pivot), elsewhere)


def _has_exact_power(value: Expr, expr: Reduce, sums: Sums) -> bool:
    """A high complex power loses its phase, unless it has none."""
    kind = type_of(value).kind
    if kind in "fc" and is_nonnegative(value):
        return True
    return kind != "c" and sums.load.cells(frozenset(expr.indices)) < _EXACT_COUNTS


def _at_entries(expr: Reduce, pivot: Pivot) -> Expr:
    dtype = type_of(expr)
    body = apply("where", cast(pivot.flag(REAL), BOOL), expr.body, literal(0, dtype))
    spanned = tuple(index for index in expr.indices if index in pivot.free)
    count = Reduce("sum", spanned, pivot.flag(REAL)) if spanned else pivot.flag(REAL)
    some = Apply("gt", (count, literal(0, REAL)), BOOL)
    folded = Reduce(f"{expr.op}_stored", expr.indices, body)
    return apply("where", some, folded, _identity(expr.op, dtype))


def _elsewhere(expr: Reduce, value: Expr, pivot: Pivot, sums: Sums) -> Expr:
    dtype = type_of(expr)
    idle = [index for index in expr.indices if index not in value.free]
    if expr.op == "prod":
        wide = doubled(dtype) if dtype.kind in "fc" else np.dtype(np.int64)
        number = cast(sums.absences(pivot, idle, REAL if wide.kind == "c" else wide), wide)
        term = cast(apply("pow", cast(value, wide), number), dtype)
    else:
        term = apply("where", sums.any_absent(pivot, idle), value, _identity(expr.op, dtype))
    indices = tuple(index for index in expr.indices if index in value.free)
    return Reduce(expr.op, indices, term) if indices else term


def _identity(op: str, dtype: DType) -> Expr:
    if op == "prod" or dtype.kind == "b":
        return literal(op != "max", dtype)
    if dtype.kind == "f":
        return literal(-math.inf if op == "max" else math.inf, dtype)
    return literal(np.iinfo(dtype).min if op == "max" else np.iinfo(dtype).max, dtype)
