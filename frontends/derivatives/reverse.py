"""The backward pass, and the whole program of a derivative.

The adjoint of a value z is the `g` for which the result changes by real(g * dz). For complex
numbers that is the conjugate of the gradient, so the rules of holomorphic functions need no change.
"""

from collections.abc import Iterable, Mapping, Sequence

from tcompiler.frontends.derivatives.forward import Forward
from tcompiler.frontends.derivatives.names import Names, with_distinct_indices
from tcompiler.frontends.derivatives.terms import ONE, Guard, Term, collected, formula, total
from tcompiler.frontends.derivatives.terms import filled as fill
from tcompiler.frontends.parser import parse_generated
from tcompiler.ir.checks import operands_of
from tcompiler.ir.expr import (
    Access,
    Apply,
    Const,
    Expr,
    Program,
    Reduce,
    Statement,
    Subscript,
    walk,
)
from tcompiler.ir.limits import stack_room
from tcompiler.ir.operators import OPERATORS
from tcompiler.ir.printing import show_statement
from tcompiler.ir.rewrites import term_places
from tcompiler.records import record, replace

# More terms than this are added up in several statements, which keeps each within the depth limit.
_MOST_TERMS = 64
_LARGEST_UNNAMED = 8
# The product of all factors but `a`. `q` is that of the nonzero ones, and `z` counts the others.
# Their sum `s` is zero, but has the derivative that makes second derivatives right.
_OTHER_FACTORS = (
    "where(z - (a == 0) < 2, q / where(a == 0, 1, a)"
    " * where(z == (a == 0), 1, s - where(a == 0, a, 0)), 0)"
)

# Terms, by the subscripts of the elements that they are added to.
Parts = dict[tuple[Subscript, ...], list[Term]]


@record
class Derivative:
    """`gradients` names the statement for each operand, and `seeds` the operand for each result."""

    program: Program
    gradients: Mapping[str, str]
    seeds: Mapping[str, str]


def derivative(
    program: Program,
    results: Sequence[str],
    wrt: Sequence[str],
    *,
    seeded: bool = False,
    is_complex: bool = False,
    reserved: Iterable[str] = (),
) -> Derivative:
    """`program`, followed by the statements that give the gradient of the sum of `results`.

    With `seeded`, each result is weighted by a new operand of its shape: a vector-Jacobian product.
    `is_complex` must be set if any operand is. No new name is one of `reserved`.
    """
    nodes = (node for statement in program.statements for node in walk(statement.expr))
    is_complex |= any(isinstance(n, Const) and isinstance(n.value, complex) for n in nodes)
    names = Names(program, reserved)
    gradients = {name: names.new(f"d{name}") for name in wrt}
    seeds = {name: names.new(f"{name}_seed") for name in results if seeded}
    with stack_room():
        forward = Forward(names, set(wrt), is_complex)
        forward.add_all(with_distinct_indices(program, names))
        backward = _Backward(forward, operands_of(program))
        backward.run(results, seeds, gradients)
        text = "\n".join(map(show_statement, forward.statements + backward.statements))
    derived = parse_generated(text)
    read = operands_of(derived)
    return Derivative(derived, gradients, {name: s for name, s in seeds.items() if s in read})


def slope(expr: Expr, name: str) -> Expr:
    """The derivative of a real elementwise expression by the scalar `name`, as one expression."""
    scalar = Access(name, ())
    names = Names(Program((Statement(scalar, expr),), ""))
    backward = _Backward(Forward(names, {name}, is_complex=False), {})
    with stack_room():
        backward.descend(expr, Term(), scalar)
        return total(collected(backward.parts.get(name, {}).get((), [])))


class _Backward:
    def __init__(self, forward: Forward, operands: Mapping[str, Access]) -> None:
        self.forward, self.names, self.operands = forward, forward.names, operands
        self.statements: list[Statement] = []
        # What has reached each tensor's adjoint so far.
        self.parts: dict[str, Parts] = {}

    def run(
        self, results: Sequence[str], seeds: Mapping[str, str], gradients: Mapping[str, str]
    ) -> None:
        for statement in reversed(self.forward.statements):
            name = statement.target.name
            if name in results and name in self.forward.varying:
                modes = self.whole(statement.target)
                seed = self.conjugated(Access(seeds[name], modes)) if seeds else ONE
                self.reach(Access(name, modes), Term().times(seed))
            if name in self.parts:
                self.statement(statement, self.parts.pop(name))
        for name, gradient in gradients.items():
            parts = self.parts.get(name) or {self.whole(self.operands[name]): []}
            self.add_up(gradient, name, parts, conjugate=True)

    def whole(self, access: Access) -> tuple[Subscript, ...]:
        return access.subscripts if access.is_plain else self.forward.modes(len(access.subscripts))

    def conjugated(self, expr: Expr) -> Expr:
        return fill(formula("conj(a)"), {"a": expr}) if self.forward.is_complex else expr

    def reach(self, access: Access, term: Term) -> None:
        # Left bare, a sum of integers would be taken for several terms, and no longer wrap.
        bare = len(term.factors) == 1 and self.may_wrap(term.factors[0].expr)
        summed = tuple(index for index in term.indices if index not in access.free)
        term = replace(term, indices=summed, keeps_scale=bare)
        self.parts.setdefault(access.name, {}).setdefault(access.subscripts, []).append(term)

    def may_wrap(self, expr: Expr) -> bool:
        if (
            isinstance(expr, Apply)
            and expr.op in ("add", "sub", "neg")
            and not self.forward.varies(expr)
        ):
            return True
        return any(self.may_wrap(expr.children[place]) for place in term_places(expr))

    def statement(self, statement: Statement, parts: Parts) -> None:
        target = statement.target
        if target.name in self.forward.originals:
            for subscripts, terms in parts.items():
                for term in terms:
                    self.reach(Access(self.forward.originals[target.name], subscripts), term)
            return
        adjoint = self.adjoint(statement, parts)
        if statement.accumulates:
            modes = self.whole(target)
            self.reach(Access(target.name, modes), _at(adjoint, modes))
        term = replace(_at(adjoint, target.subscripts), indices=_indices(target))
        self.descend(statement.expr, term, target)

    def adjoint(self, statement: Statement, parts: Parts) -> "_Adjoint":
        name, like = statement.target.name, statement.like
        (subscripts, terms), *others = parts.items()
        if not (others or like) and Access(name, subscripts).is_plain:
            only, *rest = collected(terms)
            expr = only.expr()
            uniform = not (rest or only.guards or expr.free or (only.indices and only.factors))
            if uniform and expr.weight <= _LARGEST_UNNAMED:
                return _Adjoint(Term().times(expr))
            if isinstance(expr, Access) and not rest and expr.subscripts == subscripts:
                return _Adjoint(Term(), expr.name)
        model = like.name if like else name
        if statement.accumulates:
            # The operand of that name may have fewer entries than the sum, or a narrower type.
            model, modes = self.names.new(f"{name}_after"), self.whole(statement.target)
            self.statements.append(Statement(Access(model, modes), Access(name, modes)))
        adjoint = self.add_up(self.names.new(f"d{name}"), model, parts)
        if (branches := _branches(parts)) is None:
            return _Adjoint(Term(), adjoint)
        return _Adjoint(
            Term(), adjoint, self.add_up(self.names.new(f"{name}_used"), model, branches)
        )

    def add_up(self, name: str, model: str, parts: Parts, conjugate: bool = False) -> str:
        """Add the statements that make `name` the sum of `parts`."""
        groups = [(subscripts, collected(terms)) for subscripts, terms in parts.items()]
        if len(groups) == 1 and len(groups[0][1]) <= _MOST_TERMS:
            modes, terms = groups[0]
        else:
            plain = [subscripts for subscripts in parts if Access(name, subscripts).is_plain]
            modes = plain[0] if plain else self.forward.modes(len(groups[0][0]))
            terms = []
            for subscripts, own in groups:
                uniform = Access(name, subscripts).is_plain and not any(t.expr().free for t in own)
                if subscripts == modes or (uniform and not any(t.indices for t in own)):
                    terms += own
                else:
                    terms += self.partial_sums(name, model, subscripts, own, modes)
            while len(terms) > _MOST_TERMS:
                terms = self.partial_sums(name, model, modes, terms, modes)
        self.assign(
            name, model, modes, self.conjugated(total(terms)) if conjugate else total(terms)
        )
        return name

    def partial_sums(
        self,
        stem: str,
        model: str,
        subscripts: tuple[Subscript, ...],
        terms: list[Term],
        modes: tuple[Subscript, ...],
    ) -> list[Term]:
        sums = []
        for start in range(0, len(terms), _MOST_TERMS):
            name = self.names.new(stem)
            self.assign(name, model, subscripts, total(terms[start : start + _MOST_TERMS]))
            sums.append(Term().times(Access(name, modes)))
        return sums

    def assign(self, name: str, model: str, subscripts: tuple[Subscript, ...], expr: Expr) -> None:
        self.statements.append(
            Statement(Access(name, subscripts), expr, like=Access(model, subscripts))
        )

    def descend(self, expr: Expr, term: Term, target: Access) -> None:
        """Pass on the adjoint `term` of `expr`, whose indices are all those bound so far."""
        if not self.forward.varies(expr):
            return
        if isinstance(expr, Access):
            self.reach(expr, term)
        elif isinstance(expr, Reduce):
            term = replace(term, indices=term.indices + expr.indices)
            self.descend(expr.body, self.through_reduction(expr, term, target), target)
        elif (inside := _in_squared_size(expr)) is not None:
            # Without abs and sign, it is smooth at zero, and can be multiplied out.
            if self.forward.is_complex:
                term = self.through_operator(Apply("real", (expr,)), 0, term)
            self.descend(inside, term.times(Const(2)).times(self.conjugated(inside)), target)
        else:
            assert isinstance(expr, Apply)
            for place in self.forward.smooth_places(expr):
                if self.forward.varies(expr.args[place]):
                    inner = self.through_operator(expr, place, term)
                    if inner.scale != 0:
                        self.descend(expr.args[place], inner, target)

    def through_operator(self, expr: Apply, place: int, term: Term) -> Term:
        operator, args = OPERATORS[expr.op], dict(zip("abc", expr.args, strict=False))
        text = operator.derivatives[place]
        if self.forward.is_complex and operator.pullback:
            # Inside a function, a product of integers needs a float among its factors.
            inexact = replace(term, scale=term.scale * 1.0, keeps_scale=len(term.factors) > 1)
            text, args["g"] = operator.pullback, inexact.product()
            term = replace(term, scale=1, factors=())
            if args["g"].weight > _LARGEST_UNNAMED:
                args["g"] = self.named("g", args["g"])
        steep = expr.op in ("max", "min") and self.forward.reads_steep(expr.args[place])
        return term.times_formula(formula(text), args, lasts=steep or expr.op == "where")

    def through_reduction(self, expr: Reduce, term: Term, result: Access) -> Term:
        """Any but a sum is a whole statement, which `result` names, and has an element as body."""

        def folded(stem: str, op: str, text: str) -> Access:
            return self.named(stem, Reduce(op, expr.indices, fill(formula(text), args)))

        args: dict[str, Expr] = {"a": expr.body, "b": result}
        if expr.op == "sum":
            return term
        if expr.op == "prod":
            args["z"] = folded("zeros", "sum", "a == 0")
            args["q"] = folded("others", "prod", "where(a == 0, 1, a)")
            args["s"] = folded("nought", "sum", "where(a == 0, a, 0)")
            return term.times_formula(formula(_OTHER_FACTORS), args, lasts=False)
        args["n"] = folded("ties", "sum", "a == b")
        steep = self.forward.reads_steep(expr.body)
        return term.times_formula(formula("where(a == b, 1 / n, 0)"), args, lasts=steep)

    def named(self, stem: str, expr: Expr) -> Access:
        target = Access(self.names.new(stem), tuple(sorted(expr.free)))
        self.statements.append(Statement(target, expr))
        return target


@record
class _Adjoint:
    """`term`, times the tensor `name`, where the tensor `used` is not zero."""

    term: Term
    name: str | None = None
    used: str | None = None


def _at(adjoint: _Adjoint, subscripts: tuple[Subscript, ...]) -> Term:
    term = adjoint.term
    if adjoint.name:
        term = term.times(Access(adjoint.name, subscripts))
    return (
        term.within(Guard(Access(adjoint.used, subscripts), lasts=True)) if adjoint.used else term
    )


def _in_squared_size(expr: Expr) -> Expr | None:
    """The `z` of `abs(z)^2`."""
    match expr:
        case Apply(op="pow", args=(Apply(op="abs") as size, Const(value=2))):
            return size.args[0]
        case Apply(op="square", args=(Apply(op="abs") as size,)):
            return size.args[0]
    return None


def _indices(access: Access) -> tuple[str, ...]:
    found = (s for node in walk(access) if isinstance(node, Access) for s in node.subscripts)
    return tuple(dict.fromkeys(s for s in found if isinstance(s, str)))


def _branches(parts: Parts) -> Parts | None:
    """Terms that count the branches which read each element; None if no `where` hides any."""
    counts: Parts = {}
    hidden = False
    for subscripts, terms in parts.items():
        ways = {tuple(guard for guard in term.guards if guard.lasts): term for term in terms}
        if not _exhaustive(list(ways)):
            hidden = True
        elif Access("", subscripts).is_plain:
            return None
        for guards, term in ways.items():
            used = frozenset().union(*(guard.condition.free for guard in guards))
            indices = tuple(index for index in term.indices if index in used)
            counts.setdefault(subscripts, []).append(Term(guards=guards, indices=indices))
    return counts if hidden else None


def _exhaustive(ways: list[tuple[Guard, ...]]) -> bool:
    """Whether all the guards of some way are sure to hold."""
    return () in ways or any(
        all(
            _exhaustive([way[1:] for way in ways if way[0][:2] == (condition, holds)])
            for holds in (True, False)
        )
        for condition in {way[0].condition for way in ways}
    )
