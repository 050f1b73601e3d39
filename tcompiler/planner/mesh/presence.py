"""Where an expression is present, as a formula over the accesses that can be absent."""

import itertools
from collections.abc import Callable, Iterable
from typing import TypeAlias

from tcompiler.errors import InvalidValue
from tcompiler.ir.absence import presence_clauses
from tcompiler.ir.expr import Access, Apply, Expr

# Present if, in any one clause, all the accesses are.
Presence: TypeAlias = frozenset[frozenset[Access]]

ALWAYS: Presence = frozenset({frozenset()})
_MOST_CLAUSES = 256


def presence_of(expr: Expr, can_be_absent: Callable[[Access], bool]) -> Presence:
    """For an expression without reductions."""
    if isinstance(expr, Access) and can_be_absent(expr):
        return frozenset({frozenset({expr})})
    if not isinstance(expr, Apply):
        return ALWAYS
    args = [presence_of(arg, can_be_absent) for arg in expr.args]
    ways = (itertools.product(*(args[n] for n in way)) for way in presence_clauses(expr))
    return _simplest(frozenset[Access]().union(*parts) for way in ways for parts in way)


def implies(known: Presence, wanted: Presence) -> bool:
    return all(any(clause <= given for clause in wanted) for given in known)


def _simplest(clauses: Iterable[frozenset[Access]]) -> Presence:
    kept: list[frozenset[Access]] = []
    for clause in sorted(set(clauses), key=len):
        if not any(other <= clause for other in kept):
            kept.append(clause)
        if len(kept) > _MOST_CLAUSES:
            raise InvalidValue(
                f"on the mesh, the sparse operands of a statement may meet in {_MOST_CLAUSES} "
                "ways; name some of its sums of sparse terms in outputs=, to compute them first"
            )
    return frozenset(kept)
