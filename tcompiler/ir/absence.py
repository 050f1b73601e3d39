"""Where an expression is absent, as far as its form tells."""

from collections.abc import Callable

import numpy as np

from tcompiler.ir.expr import Access, Apply, Cast, Const, Expr, Reduce
from tcompiler.ir.operators import OPERATORS, AtZero
from tcompiler.records import record

Clauses = tuple[tuple[int, ...], ...]
_ALWAYS: Clauses = ((),)


def presence_clauses(expr: Apply) -> Clauses:
    """The result is present if, in any one clause, all the numbered arguments are."""
    operator = OPERATORS[expr.op]
    match operator.at_zero:
        case AtZero.PRODUCT:
            return ((0, 1),)
        case AtZero.QUOTIENT:
            return ((0,),)
        case AtZero.SUM:
            return ((0,), (1,))
    literals = {n: arg.value for n, arg in enumerate(expr.args) if isinstance(arg, Const)}
    if operator.at_zero is AtZero.CHOICE:
        return tuple(c for c in ((0, 1), (2,)) if literals.get(c[-1]) != 0) or _ALWAYS
    with np.errstate(all="ignore"):
        at_zero = operator.numpy(*(literals.get(n, 0) + 0.0 for n in range(operator.arity)))
    others = tuple((n,) for n in range(operator.arity) if n not in literals)
    return others if at_zero == 0 and others else _ALWAYS


@record
class Absence:
    """An expression can be absent, and that can vary along `indices`."""

    indices: frozenset[str]

    def modes_of(self, target: Access) -> tuple[int, ...]:
        """The modes of `target` that it varies along, when `target` is assigned the expression."""
        subscripts = target.subscripts
        return tuple(
            mode
            for mode, index in enumerate(subscripts)
            if index in self.indices or subscripts.count(index) > 1
        )


def absence(expr: Expr, varying_modes: Callable[[str], tuple[int, ...] | None]) -> Absence | None:
    """How `expr` can be absent; None if it is always present.

    `varying_modes` gives the modes along which a tensor's absence varies, or None if it has none.
    """
    match expr:
        case Access():
            modes = varying_modes(expr.name)
            if modes is None:
                return None
            return Absence(expr.along(modes).free)
        case Cast():
            return absence(expr.arg, varying_modes)
        case Reduce():
            body = absence(expr.body, varying_modes)
            return body and Absence(body.indices.difference(expr.indices))
        case Apply():
            args = [absence(arg, varying_modes) for arg in expr.args]
            indices: set[str] = set()
            for clause in presence_clauses(expr):
                found = [arg.indices for n in clause if (arg := args[n])]
                if not found:
                    return None
                indices.update(*found)
            return Absence(frozenset(indices))
    return None
