"""What is left of an expression where some of its sparse operands are absent."""

import functools
from collections.abc import Callable

from tcompiler.ir.absence import presence_clauses
from tcompiler.ir.expr import Apply, Cast, Const, Expr, type_of
from tcompiler.ir.polynomials import is_arithmetic
from tcompiler.ir.rewrites import apply, literal, stored

CanBeAbsent = Callable[[Expr], bool]


@functools.lru_cache(maxsize=4096)
def mentions(expr: Expr, gone: frozenset[Expr]) -> bool:
    """Whether `expr` has one of `gone` outside all its reductions."""
    inside = isinstance(expr, Apply | Cast) and any(mentions(c, gone) for c in expr.children)
    return inside or expr in gone


def without(
    expr: Expr, gone: frozenset[Expr], can_be_absent: CanBeAbsent, *, exact: bool = False
) -> Expr | None:
    """`expr` where all of `gone` are absent; None if it is then absent too.

    With `exact`, which holds inside functions, a zero keeps its sign and no literal is bared.
    """
    if expr in gone:
        return None
    if not isinstance(expr, Apply | Cast) or not mentions(expr, gone):
        return expr
    args = [
        without(arg, gone, can_be_absent, exact=exact or not is_arithmetic(expr, n))
        for n, arg in enumerate(expr.children)
    ]
    if isinstance(expr, Cast):
        return args[0] and Cast(args[0], expr.dtype)
    if all(any(args[n] is None for n in clause) for clause in presence_clauses(expr)):
        return None
    zeros: list[Expr] = [literal(0, type_of(arg)) for arg in expr.args]
    if expr.op in ("add", "sub") and None in args:
        other = args[0] or args[1]
        assert other is not None
        if not exact:
            return apply("neg", other) if expr.op == "sub" and args[0] is None else other
        if can_be_absent(other):
            zeros = [apply("mul", stored(other, type_of(expr)), zeros[0])] * 2
    elif expr.op == "where" and args[0] is None and not isinstance(args[2], Const):
        return args[2]
    filled = tuple(arg or zero for arg, zero in zip(args, zeros, strict=True))
    if expr.op == "where" and args[0] is None:
        return Apply("where", (filled[0], zeros[1], filled[2]), expr.dtype)
    return Apply(expr.op, filled, expr.dtype)


def increment(expr: Expr, gone: frozenset[Expr], can_be_absent: CanBeAbsent) -> Expr | None:
    """The terms that `gone` add to `expr`, if it has them only in sums and times other factors."""
    if not _adds(expr) and without(expr, gone, can_be_absent) is None:
        return expr
    moving = [n for n, arg in enumerate(expr.children) if mentions(arg, gone)]
    terms = [increment(expr.children[n], gone, can_be_absent) for n in moving]
    found = [term for term in terms if term]
    if not isinstance(expr, Apply) or len(found) < len(terms):
        return None
    match expr.op, moving:
        case ("add", [_]) | ("sub", [0]):
            return found[0]
        case "sub", [1]:
            return apply("neg", found[0])
        case ("add" | "sub" | "neg" | "conj", _) | ("mul", [_]) | ("div", [0]):
            args = (found[moving.index(n)] if n in moving else a for n, a in enumerate(expr.args))
            return Apply(expr.op, tuple(args), expr.dtype)
    return None


def is_strict(expr: Expr, gone: frozenset[Expr], can_be_absent: CanBeAbsent) -> bool:
    """Whether `expr` is sure not to be finite wherever it would not be without `gone`."""
    if type_of(expr).kind not in "fc" or not mentions(expr, gone):
        return True
    if not _adds(expr) and without(expr, gone, can_be_absent) is None:
        return True
    return all(
        is_arithmetic(expr, n) and is_strict(arg, gone, can_be_absent)
        for n, arg in enumerate(expr.children)
        if mentions(arg, gone)
    )


def _adds(expr: Expr) -> bool:
    return isinstance(expr, Apply) and expr.op in ("add", "sub")
