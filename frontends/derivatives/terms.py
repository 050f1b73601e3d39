"""The terms of a derivative: simplified products, each counted only where its guards hold."""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tcompiler.frontends.parser import parse
from tcompiler.ir.expr import Access, Apply, Const, Expr, Number, Reduce, Size, map_children
from tcompiler.ir.numbers import apply_to_numbers
from tcompiler.ir.rewrites import Factor
from tcompiler.records import record, replace

ZERO, ONE = Const(0), Const(1)


class Guard(NamedTuple):
    """A branch that is taken where `condition` is `holds`.

    The guard of a `where` `lasts` into the statements that the branch reads, which may be NaN
    elsewhere. That of a `max` does only if their slope can be infinite, as it passes a NaN on.
    """

    condition: Expr
    holds: bool = True
    lasts: bool = False

    def around(self, expr: Expr) -> Expr:
        return Apply("where", (self.condition, *((expr, ZERO) if self.holds else (ZERO, expr))))


@record
class Term:
    """`scale` times the factors, summed over `indices`. With `keeps_scale`, even a 1 is written."""

    scale: Number = 1
    factors: tuple[Factor, ...] = ()
    guards: tuple[Guard, ...] = ()
    indices: tuple[str, ...] = ()
    keeps_scale: bool = False

    def times(self, expr: Expr, divides: bool = False) -> "Term":
        match expr:
            case Const(value=value) if not divides:
                return replace(self, scale=apply_to_numbers("mul", [self.scale, value]))
            case Const(value=int(value) | float(value)) if abs(math.frexp(value)[0]) == 0.5:
                return self.times(Const(1 / value))
            case Apply(op="mul" | "div" as op, args=(left, right)) if not divides:
                return self.times(left).times(right, op == "div")
        return replace(self, factors=(*self.factors, Factor(expr, divides)))

    def times_formula(self, formula: Expr, args: Mapping[str, Expr], lasts: bool) -> "Term":
        """Times a formula of the operator table, whose own signs and choices are taken apart."""
        match formula:
            case Apply(op="where", args=(test, taken, Const(value=0))):
                guard = Guard(filled(test, args), True, lasts)
                return self.within(guard).times_formula(taken, args, lasts)
            case Apply(op="where", args=(test, Const(value=0), taken)):
                guard = Guard(filled(test, args), False, lasts)
                return self.within(guard).times_formula(taken, args, lasts)
            case Apply(op="neg", args=(arg,)):
                return self.times(Const(-1)).times_formula(arg, args, lasts)
            case Apply(op="mul" | "div" as op, args=(left, right)):
                term = self.times_formula(left, args, lasts)
                return term.times(filled(right, args), op == "div")
        return self.times(filled(formula, args))

    def within(self, guard: Guard) -> "Term":
        return self if guard in self.guards else replace(self, guards=(*self.guards, guard))

    def product(self) -> Expr:
        """The scale and the factors alone."""
        factors = list(self.factors)
        first = next((n for n, factor in enumerate(factors) if not factor.divides), None)
        product: Expr = Const(self.scale)
        if first is not None and self.scale == 1 and not self.keeps_scale:
            product = factors.pop(first).expr
        for expr, divides in factors:
            product = Apply("div" if divides else "mul", (product, expr))
        return product

    def expr(self) -> Expr:
        used = frozenset().union(
            *(factor.expr.free for factor in self.factors),
            *(guard.condition.free for guard in self.guards),
        )
        sizes = (Size(index) for index in self.indices if index not in used)
        expr = functools.reduce(Term.times, sizes, self).product()
        for guard in reversed(self.guards):
            expr = guard.around(expr)
        summed = tuple(index for index in self.indices if index in used)
        return Reduce("sum", summed, expr) if summed else expr


def collected(terms: Iterable[Term]) -> list[Term]:
    """With terms that differ only in scale, and in the order of their factors, as one."""
    found: dict[object, Term] = {}
    for term in terms:
        factors = frozenset((factor, term.factors.count(factor)) for factor in term.factors)
        key = (factors, term.guards, frozenset(term.indices))
        if key in found:
            term = replace(term, scale=apply_to_numbers("add", [found[key].scale, term.scale]))
        found[key] = term
    return list(found.values())


def total(terms: Iterable[Term]) -> Expr:
    result: Expr | None = None
    for term in terms:
        negative = not isinstance(term.scale, complex) and term.scale < 0
        if result is None:
            bare = term.scale == -1 and term.factors
            result = Apply("neg", (replace(term, scale=1).expr(),)) if bare else term.expr()
        elif negative:
            result = Apply("sub", (result, replace(term, scale=-term.scale).expr()))
        else:
            result = Apply("add", (result, term.expr()))
    return result or ZERO


@functools.cache
def formula(text: str) -> Expr:
    return parse(f"formula = {text}").statements[0].expr


def filled(template: Expr, args: Mapping[str, Expr]) -> Expr:
    """A formula with expressions for its names, simplified where they are literals."""
    if isinstance(template, Access):
        return args[template.name]
    return _simplified(map_children(template, lambda child: filled(child, args)))


def _simplified(expr: Expr) -> Expr:
    match expr:
        case Apply() if all(isinstance(arg, Const) for arg in expr.args):
            values = [arg.value for arg in expr.args if isinstance(arg, Const)]
            return Const(apply_to_numbers(expr.op, values))
        case Apply(op="where", args=(Const(value=test), taken, other)):
            return taken if test else other
        case Apply(op="mul", args=(one, other)) if Const(False) in (one, other):
            return Const(False)
        case Apply(op="pow", args=(base, Const(value=1))):
            return base
        case Apply(op="conj", args=(Apply(op="conj", args=(inner,)),)):
            return inner
    return expr


def at_zero(expr: Expr, name: str) -> Expr:
    """An elementwise expression where the scalar `name` is zero, and annihilates products."""
    if isinstance(expr, Access):
        return ZERO if expr.name == name else expr
    expr = map_children(expr, lambda child: at_zero(child, name))
    match expr:
        case (
            Apply(op="mul" | "div", args=(Const(value=0), _))
            | Apply(op="mul", args=(_, Const(value=0)))
        ):
            return ZERO
        case Apply(op="add" | "sub", args=(left, Const(value=0))):
            return left
        case Apply(op="add" | "sub" as op, args=(Const(value=0), right)):
            return right if op == "add" else _simplified(Apply("neg", (right,)))
        case Apply(op="mul", args=(Const(value=1), other) | (other, Const(value=1))):
            return other
    return _simplified(expr)
