"""Central moments of sparse operands, from sums over their stored entries alone.

A factor such as `X[n,a] - m[a]` is a base, which no row changes, plus a change at the stored
entries. Multiplied out, a product of them has a sum for each subset, and subsets of one size have
the same sum. A column with no absent entry keeps its base in its entries, so a large mean there
costs no digits. In any other, an absent entry's term is as large as those that cancel, so the loss
is at most a factor of the number of rows. A weight could make that term small, and the loss total.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import field
from typing import NamedTuple

from tcompiler.ir import rewrites, zeros
from tcompiler.ir.expr import Access, Expr, Reduce, type_of, walk
from tcompiler.ir.polynomials import doubled, widened
from tcompiler.ir.promotion import cast
from tcompiler.ir.rewrites import Factor, Product, apply, as_product, is_product, literal, operands
from tcompiler.planner.distribution import pays
from tcompiler.planner.problem import Problem
from tcompiler.planner.sums import BOOL, Pivot, Sums, added, outer_and_inner, times
from tcompiler.records import record, replace

# Two factors have few enough terms for the forms of `distribution`, which cancel less.
_FEWEST_FACTORS, _MOST_FACTORS = 3, 8

# Gives a part of a problem as a temporary. With the flag, the result is as large as any such part.
Store = Callable[[Problem, Expr, bool], Access]


class _Centred(NamedTuple):
    pivot: Pivot
    change: Expr
    base: Expr


@record(frozen=False)
class Centring:
    problem: Problem
    sums: Sums
    store: Store
    # The weighted moments, which must visit every row.
    swept: list[Expr] = field(default_factory=list)

    def rewritten(self) -> Expr:
        """The problem's expression, with each central moment made of temporaries."""
        expr = self.problem.expr
        found = {whole: self._expanded(whole) for whole in _outermost_sums(expr)}
        changes = {whole: new for whole, new in found.items() if new}
        return rewrites.replace(expr, changes) if changes else expr

    def _centred(self, factor: Factor, summed: tuple[str, ...]) -> _Centred | None:
        expr, absent = factor.expr, self.sums.can_be_absent
        if factor.divides or any(isinstance(node, Reduce) for node in walk(expr)):
            return None
        for pivot in self.sums.pivots([expr]):
            base = zeros.without(expr, pivot.gone, absent)
            change = base and zeros.increment(expr, pivot.gone, absent)
            if base and change and base.free.isdisjoint(summed):
                return _Centred(pivot, change, base)
        return None

    def _expanded(self, whole: Expr) -> Expr | None:
        load, dtype = self.sums.load, doubled(type_of(whole))
        if dtype.kind == "b":
            return None
        outer, inner = outer_and_inner(as_product(widened(whole, dtype)))
        parts = [self._centred(factor, inner.indices) for factor in inner.factors]
        centred = [part for part in parts if part]
        if not _FEWEST_FACTORS <= len(centred) <= _MOST_FACTORS:
            return None
        others = tuple(f for f, part in zip(inner.factors, parts, strict=True) if not part)
        if others and dtype.kind in "fc":
            self.swept.append(whole)
            return None
        plain = replace(inner, factors=others)
        sparse = times(plain, *(part.change for part in centred)).expr()
        if not pays(load.work(whole), 0) or load.work(sparse) > load.work(whole):
            return None
        full = not load.of(self.problem.expr).indices
        if not full and not any(load.of(part.base).indices for part in centred):
            # A sparse factor says where the moment is needed, which may be in few places.
            return None
        changes, bases = zip(*(self._shifted(part, inner) for part in centred), strict=True)
        terms = []
        for chosen in itertools.product((True, False), repeat=len(centred)):
            total = self._total(times(plain, *itertools.compress(changes, chosen)), full)
            left = (base for base, taken in zip(bases, chosen, strict=True) if not taken)
            terms.append((1, times(Product((), (), dtype), *left, *total).expr()))
        return cast(times(outer, added(terms)).expr(), type_of(whole))

    def _shifted(self, part: _Centred, product: Product) -> tuple[Expr, Expr]:
        """The change and the base, with all of it in the change where no entry is absent."""
        pivot, change, base = part
        if product.dtype.kind in "iu":
            return change, base
        some_absent = self.store(self.problem, self.sums.any_absent(pivot, product.indices), True)
        zero = literal(0, product.dtype)
        none_absent = apply("eq", some_absent, literal(False, BOOL))
        shift, kept = (
            self.store(self.problem, apply("where", flag, base, zero), False)
            for flag in (none_absent, some_absent)
        )
        return apply("add", change, apply("mul", pivot.flag(product.dtype), shift)), kept

    def _total(self, product: Product, full: bool) -> list[Expr]:
        """The factors of a sum: a temporary, and a count for the indices that it lacks."""
        used = frozenset().union(*(factor.expr.free for factor in product.factors))
        idle = [index for index in product.indices if index not in used]
        found = [self.sums.count(idle, product.dtype)] if idle else []
        if product.factors:
            summed = tuple(index for index in product.indices if index in used)
            found.append(self.store(self.problem, replace(product, indices=summed).expr(), full))
        return found


def _outermost_sums(expr: Expr) -> Iterator[Expr]:
    if is_product(expr) and as_product(expr).indices:
        yield expr
    elif not isinstance(expr, Reduce):
        for operand in operands(expr):
            yield from _outermost_sums(operand)
