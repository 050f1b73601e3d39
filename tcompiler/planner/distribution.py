"""Sums that would visit every absent entry of a sparse operand, rewritten so that they do not.

A sum is split into its terms at the stored entries and those elsewhere. There the operand drops
out, and what is left is counted or multiplied out until its sums collapse. The forms are tried
from the one that cancels least, and the sum stays as written unless it is far dearer.
"""

import functools
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from tcompiler.ir import rewrites, zeros
from tcompiler.ir.expr import Access, Apply, Cast, Expr, Reduce, type_of, walk
from tcompiler.ir.polynomials import (
    as_power,
    conjugate,
    count_monomials,
    doubled,
    is_nonnegative,
    monomials,
    signed_terms,
    widened,
)
from tcompiler.ir.promotion import cast
from tcompiler.ir.rewrites import Factor, Product, apply, as_product, is_product, literal
from tcompiler.planner import folds
from tcompiler.planner.density import FULL, Pattern
from tcompiler.planner.parts import Part, subset
from tcompiler.planner.sums import (
    BOOL,
    REAL,
    Pivot,
    Sums,
    added,
    components,
    outer_and_inner,
    times,
    whole_number,
)
from tcompiler.records import record, replace

# A rewrite must divide the work by this, and save this many operations.
_GAIN, _FEW_OPERATIONS = 4, 200_000
# No better form is looked for once the work is this close to that of reading the operands.
_NEAR_LEAST = 4
_OPERATIONS_A_REDUCTION = 5_000
_MOST_MONOMIALS = 250
_MOST_SUMS = 1500
_COMPLEX = np.dtype(np.complex128)


class _Context(NamedTuple):
    """`mask` is where the sum is needed.

    With `licensed`, a sparse operand has dropped out, so products may be multiplied out. With
    `centred`, the sum is part of a product of differences, which would lose half its digits by it.
    """

    mask: Pattern
    licensed: bool = False
    centred: bool = False


def pays(before: float, after: float) -> bool:
    return before > _GAIN * after + _FEW_OPERATIONS


def may_gain(expr: Expr) -> bool:
    """Whether some reduction is more than a plain contraction. A quick test."""
    for node in walk(expr):
        if isinstance(node, Reduce):
            if not node.body.free.issuperset(node.indices):
                return True
            if any(isinstance(x, Apply) and x.op != "mul" for x in walk(node.body)):
                return True
    return False


@record(frozen=False)
class Distribution(Sums):
    """Bound indices may share names in what it gives. The sums in `swept` stay as written."""

    swept: Collection[Expr] = ()
    _sums_tried: int = 0

    def rewritten(self, expr: Expr, mask: Pattern = FULL) -> Expr:
        if isinstance(expr, Access) or not any(isinstance(x, Reduce) for x in walk(expr)):
            return expr
        if expr in self.swept:
            return expr
        load = self.load
        inner = {old: self.rewritten(old, m) for old, m in load.masked_operands(expr, mask)}
        if any(new is not old for old, new in inner.items()):
            expr = rewrites.replace(expr, inner)
        if not pays(before := load.work(expr, mask), 0):
            return expr
        dtype = type_of(expr)
        if is_product(expr) and as_product(expr).indices and dtype.kind != "b":
            product = as_product(widened(expr, doubled(dtype)))
            total = self.total(product, _Context(mask), clamp=True)
            candidates = [cast(total, dtype)]
        else:
            candidates = list(folds.forms(expr, self))
        best = min(candidates, key=lambda new: load.work(new, mask), default=expr)
        steps = sum(isinstance(node, Reduce) for node in walk(best))
        after = load.work(best, mask) + _OPERATIONS_A_REDUCTION * steps
        return best if best != expr and pays(before, after) else expr

    def first_part(self, expr: Expr, mask: Pattern = FULL) -> Part | None:
        """A small sum to compute first, which keeps apart factors that each need distributing."""
        load = self.load
        if is_product(expr) and pays(load.work(expr, mask), 0):
            product = as_product(expr)
            alone = [replace(product, factors=(factor,)) for factor in product.factors]
            mixed = sum(
                any(self._without(one, pivot) for pivot in self.pivots([one.factors[0].expr])) << n
                for n, one in enumerate(alone)
            )
            nodes = load.order(product.factors, expr.free).nodes() if mixed.bit_count() > 1 else ()
            for node in nodes:
                parts_them = node.members & mixed not in (0, mixed)
                if node.sums and parts_them and node.size <= load.least(expr, mask):
                    return subset(expr, {n for n in range(len(alone)) if node.members >> n & 1})
        found = (self.first_part(*operand) for operand in load.masked_operands(expr, mask))
        return next(filter(None, found), None)

    def total(self, product: Product, context: _Context, *, clamp: bool = False) -> Expr:
        """The cheapest form found of a sum of products."""
        sign, product = self.flattened(product)
        outer, inner = outer_and_inner(product)
        sums = components(inner)
        if idle := set(inner.indices).difference(*(part.indices for part in sums)):
            outer = times(outer, self.count(idle, product.dtype))
        totals = (self._connected(part, context, clamp) for part in sums)
        return added([(sign, times(outer, *totals).expr())])

    def _connected(self, product: Product, context: _Context, clamp: bool) -> Expr:
        best = plain = product.expr()
        load, mask = self.load, context.mask
        self._sums_tried += 1
        forms, enough = self._forms(product, context, clamp), _NEAR_LEAST * load.least(plain, mask)
        while self._sums_tried < _MOST_SUMS and self._is_dear(best, plain, mask, enough):
            if (form := next(forms, None)) is None:
                break
            if self._is_better(form, best, mask):
                best = form
        return self._clamped(best, product) if clamp and best is not plain else best

    def _clamped(self, total: Expr, product: Product) -> Expr:
        """`total`, kept from falling below zero if no term of `product` can."""
        dtype, zero = product.dtype, literal(0, REAL)
        weights = [factor.expr for factor in product.factors if not is_nonnegative(factor.expr)]
        if dtype.kind not in "fc" or len(weights) == len(product.factors):
            return total
        weights = [weight.arg if isinstance(weight, Cast) else weight for weight in weights]
        if any(type_of(weight).kind == "c" for weight in weights):
            return total
        real = Apply("real", (total,), REAL) if dtype.kind == "c" else total
        if not weights:
            return cast(apply("max", real, zero), dtype)
        # The signs of weights are known only when the plan runs.
        lows = [
            self.rewritten(Reduce("min", tuple(sorted(w.free)), cast(w, REAL))) for w in weights
        ]
        if sum(map(self.load.work, lows)) > _GAIN * self.load.work(total):
            return total
        sure = Apply("ge", (functools.reduce(functools.partial(apply, "min"), lows), zero), BOOL)
        if self.can_be_absent(real):
            return cast(apply("where", sure, apply("max", real, zero), real), dtype)
        return cast(apply("max", real, apply("where", sure, zero, literal(-np.inf, REAL))), dtype)

    def _is_dear(self, best: Expr, plain: Expr, mask: Pattern, enough: float) -> bool:
        # Once a form has paid, the later ones are seldom cheaper, and they cancel more.
        work = self.load.work(best, mask)
        return work > enough and (
            best is plain or work * work > enough * self.load.work(plain, mask)
        )

    def _is_better(self, form: Expr, best: Expr, mask: Pattern) -> bool:
        return 2 * self.load.work(form, mask) < self.load.work(best, mask)

    def _forms(self, product: Product, context: _Context, clamp: bool) -> Iterator[Expr]:
        exprs = [factor.expr for factor in product.factors]
        if len(exprs) == 1 and not product.factors[0].divides:
            match exprs[0]:
                case (
                    Apply(op="real" | "imag" as op, args=(z,))
                    | Cast(arg=Apply(op="real" | "imag" as op, args=(z,)))
                ) if type_of(z).kind == "c" and product.dtype == REAL:
                    inside = Product(product.indices, (Factor(widened(z, _COMPLEX)),), _COMPLEX)
                    yield Apply(op, (self.total(inside, context, clamp=clamp),), REAL)
        left = {pivot: self._without(product, pivot) for pivot in self.pivots(exprs)}
        mixed = {pivot: rest for pivot, rest in left.items() if rest}
        for pivot, rest in mixed.items():
            # Another factor that is neither plainly dense nor plainly sparse.
            others = any(
                zeros.mentions(expr, other.gone) and not zeros.mentions(expr, pivot.gone)
                for other in mixed
                for expr in exprs
            )
            licensed = _Context(context.mask, True, context.centred or others)
            yield from self._split(product, pivot, rest, licensed)
        atoms = frozenset().union(*(pivot.gone for pivot in mixed))
        places = [n for n, expr in enumerate(exprs) if not zeros.mentions(expr, atoms)]
        for place in sorted(places, key=lambda n: -self.load.cells(exprs[n].free)):
            if form := self._multiplied_out(product, place, context):
                yield form

    def _without(self, product: Product, pivot: Pivot) -> Product | None:
        """The sum, if the pivot had no entries; None if it would then be absent."""
        factors = []
        for expr, divides in product.factors:
            left = zeros.without(expr, pivot.gone, self.can_be_absent, exact=divides)
            if left is None and not divides:
                return None
            factors.append(Factor(left or literal(0, product.dtype), divides))
        return replace(product, factors=tuple(factors))

    def _split(
        self, product: Product, pivot: Pivot, rest: Product, context: _Context
    ) -> Iterator[Expr]:
        """The forms of a sum that visit only the pivot's entries. `rest` is it without them."""
        moving = [n for n, f in enumerate(product.factors) if zeros.mentions(f.expr, pivot.gone)]
        base, power = as_power(product.factors[moving[0]].expr)
        if power == 2 and isinstance(base, Apply) and base.op == "abs":
            base = base.args[0] if type_of(base.args[0]) == product.dtype else base
        alone = len(moving) == 1 and not product.factors[moving[0]].divides and not context.centred
        change = zeros.increment(base, pivot.gone, self.can_be_absent) if alone else None
        others = _omitting(product, moving[0])

        def plus_rest(*exprs: Expr) -> Expr:
            return apply(
                "add", self.total(rest, context), self.total(times(others, *exprs), context)
            )

        if change and power == 1:
            yield plus_rest(change)
            return
        spanned = frozenset().union(*(factor.expr.free for factor in rest.factors))
        if not spanned.issuperset(pivot.free.intersection(product.indices)):
            yield apply(
                "add",
                self._at_entries(product, pivot, context),
                self._counted(rest, pivot, context),
            )
        if change and power == 2:
            # (a + x)^2 is a^2 + x (x + 2 a), which an infinite x leaves infinite.
            left = zeros.without(base, pivot.gone, self.can_be_absent)
            assert left is not None
            twice = apply("mul", literal(2, product.dtype), left)
            yield plus_rest(change, apply("add", change, twice))
        elif elsewhere := self._subtracted(product, pivot, rest, context):
            yield apply("add", self._at_entries(product, pivot, context), elsewhere)

    def _at_entries(self, product: Product, pivot: Pivot, context: _Context) -> Expr:
        return self.total(times(product, pivot.flag(product.dtype)), context)

    def _counted(self, rest: Product, pivot: Pivot, context: _Context) -> Expr:
        """The terms at absent entries, as each value times how often it occurs. Nothing cancels."""
        value, dtype = replace(rest, indices=()).expr(), rest.dtype
        idle = [index for index in rest.indices if index not in value.free]
        number = cast(self.absences(pivot, idle, REAL if dtype.kind == "c" else dtype), dtype)
        indices = tuple(index for index in rest.indices if index in value.free)
        terms = Product(indices, (Factor(apply("repeated", number, value)),), dtype)
        return self.total(terms, context)

    def _subtracted(
        self, product: Product, pivot: Pivot, rest: Product, context: _Context
    ) -> Expr | None:
        """The terms at absent entries, as those everywhere less those at stored entries."""
        dtype = product.dtype
        for expr, divides in product.factors if dtype.kind in "fc" else ():
            # A function can hide a huge value at a stored entry, which would swamp the others.
            strict = not divides and zeros.is_strict(expr, pivot.gone, self.can_be_absent)
            if zeros.mentions(expr, pivot.gone) and not strict:
                return None
        sign, rest = self.flattened(rest)
        outer, inner = outer_and_inner(rest)
        terms = [(1, self.total(inner, context)), (-1, self._at_entries(inner, pivot, context))]
        value = added([(sign, times(outer, added(terms)).expr())])
        if dtype.kind in "iu":
            return value
        return apply("where", self.any_absent(pivot, product.indices), value, literal(0, dtype))

    def _multiplied_out(self, product: Product, place: int, context: _Context) -> Expr | None:
        """A sum for each term of one factor, which is a sum or a power."""
        (expr, divides), others = product.factors[place], _omitting(product, place)
        base, power = as_power(expr.arg if isinstance(expr, Cast) else expr)
        if divides:
            return None
        if isinstance(base, Apply) and base.op == "abs" and power % 2 == 0:
            inside = base.args[0]
            if type_of(inside) == _COMPLEX:
                factors = tuple(
                    Factor(widened(f.expr, _COMPLEX), f.divides) for f in others.factors
                )
                pairs = [inside, conjugate(inside)] * (power // 2)
                opened = times(Product(others.indices, factors, _COMPLEX), *pairs)
                total = self.total(opened, context)
                return Apply("real", (total,), REAL) if product.dtype == REAL else total
            base = inside
        if isinstance(expr, Cast):
            return None
        count = count_monomials(base, power)
        # Opening a power of a product, or summing terms one by one, only reorders.
        reorders = count == 1 or (power == 1 and not others.factors)
        opens = count > 1 or (power > 1 and is_product(next(signed_terms(base))[1]))
        if not opens or count > _MOST_MONOMIALS or not (context.licensed or reorders):
            return None
        terms = []
        for coefficient, chosen in monomials(base, power):
            scale = [whole_number(abs(coefficient), product.dtype)] * (abs(coefficient) > 1)
            terms.append((coefficient, self.total(times(others, *scale, *chosen), context)))
        return added(terms)


def _omitting(product: Product, place: int) -> Product:
    return replace(product, factors=product.factors[:place] + product.factors[place + 1 :])
