"""The value of an expression, each part computed in the outermost loop that can."""

import numpy as np

from tcompiler.ir.absence import presence_clauses
from tcompiler.ir.expr import Access, Apply, Cast, Const, Expr, Orderings, Reduce, type_of
from tcompiler.ir.operators import REDUCTIONS, identity
from tcompiler.loops.addressing import Addressing
from tcompiler.loops.builder import (
    ZERO,
    Builder,
    all_of,
    cast,
    constant,
    fold,
    guarded,
    increased,
    number,
    op,
    test,
    where,
)
from tcompiler.loops.ir import FLAG, Assign, If, Literal, Op, Type, Value, Var
from tcompiler.loops.iteration import Iteration
from tcompiler.planner.tensors import absence_of
from tcompiler.records import record

_REAL = Type(np.dtype(np.float64))
_SIGNED, _UNSIGNED = Type(np.dtype(np.int64)), Type(np.dtype(np.uint64))
_OVERFLOWING = ("add", "sub", "mul", "square")
# For each reduction, the operation that folds a vector's lanes into one.
_ACROSS = {"sum": "total", "prod": "product", "max": "greatest", "min": "least"}


@record
class Term:
    """A value that is present where `present` holds; None is always.

    Elsewhere it is zero if `cleared`, and otherwise anything.
    """

    value: Value
    present: Value | None = None
    cleared: bool = False

    def or_zero(self) -> Value:
        return self.value if self.cleared else where(self.present, self.value)


def widened(value: Value, lanes: int) -> Value:
    return (
        value if value.type.lanes == lanes else Op("splat", (value,), Type(value.type.dtype, lanes))
    )


def _wrapping(value: Value) -> Value:
    """Unsigned, if it could overflow: compilers take it that a signed word never does."""
    if not (isinstance(value, Op) and value.name in _OVERFLOWING and value.type == _SIGNED):
        return value
    args = tuple(cast(_wrapping(arg), _UNSIGNED) for arg in value.args)
    return cast(Op(value.name, args, _UNSIGNED), _SIGNED)


@record(frozen=False)
class Expressions:
    code: Builder
    where: Addressing
    loops: Iteration

    def term(self, expr: Expr) -> Term:
        with self.code.at(self.code.depth_of(expr.free)) as scope:
            if expr not in scope.known:
                term = self._compute(expr)
                present = term.present and self.code.let("found", term.present)
                value = self.code.let("v" if term.value.type.lanes else "x", term.value)
                scope.known[expr] = Term(value, present, term.cleared)
            found: Term = scope.known[expr]
            return found

    def added(self, expr: Expr, total: Value) -> Term:
        """`total + expr` where `expr` is present, as one fused multiply-add if it can be."""
        lanes = total.type.lanes
        fuses = isinstance(expr, Apply) and expr.op == "mul" and type_of(expr).kind == "f"
        # A scalar running sum waits for each addition, and a plain one is the quicker.
        if fuses and lanes and self.code.depth_of(expr.free) == len(self.code.scopes) - 1:
            a, b = map(self.term, expr.children)
            product = op("fma", widened(a.value, lanes), widened(b.value, lanes), total)
            return Term(product, all_of([a.present, b.present]))
        term = self.term(expr)
        return Term(_wrapping(op("add", total, widened(term.value, lanes))), term.present)

    def type(self, expr: Expr) -> Type:
        return Type(type_of(expr), self.code.lanes(expr.free)[1])

    def _compute(self, expr: Expr) -> Term:
        match expr:
            case Const():
                return Term(Literal(expr.value, self.type(expr)))
            case Access() if self.where.tensors[expr.name].format:
                return Term(*self.where.sparse_element(expr), cleared=True)
            case Access():
                return Term(self.where.dense_element(expr), self.where.mask_element(expr), True)
            case Orderings():
                return Term(widened(self.where.tuples.orderings(expr), self.type(expr).lanes))
            case Cast():
                arg = self.term(expr.arg)
                return Term(cast(arg.value, self.type(expr)), arg.present, arg.cleared)
            case Apply():
                return self._apply(expr)
        assert isinstance(expr, Reduce)
        if (loop := self.where.nest.inner[expr.indices]).whole:
            body = self.term(expr.body)
            across = _across(expr, widened(body.value, loop.widths[0]))
            return Term(across, body.present, body.cleared)
        return self._sum(expr) if expr.op == "sum" else self._fold(expr)

    def _apply(self, expr: Apply) -> Term:
        args, clauses, kind = [*map(self.term, expr.args)], presence_clauses(expr), self.type(expr)
        values = []
        for n, arg in enumerate(args):
            annihilates = all(n in clause for clause in clauses)
            value = arg.value if annihilates else self.code.let("x", arg.or_zero())
            values.append(widened(value, kind.lanes))
        ways = [all_of(args[n].present for n in clause) for clause in clauses]
        tested = [way for way in ways if way is not None]
        present = fold("or", tested) if len(tested) == len(ways) else None
        return Term(_wrapping(Op(expr.op, tuple(values), kind)), present, cleared=expr.op == "add")

    def _sum(self, expr: Reduce) -> Term:
        code, loop = self.code, self.where.nest.inner[expr.indices]
        home, seen = len(code.scopes) - 1, code.declare("found", Literal(False, FLAG))
        totals: dict[tuple[int, Type], Var] = {}
        flags: list[Value | None] = []

        def add_term(copy: int) -> None:
            kind = Type(type_of(expr), code.lanes(expr.free.union(expr.indices))[1])
            if (copy, kind) not in totals:
                with code.at(home):
                    totals[copy, kind] = code.declare("total", constant(0, kind))
            term = self.added(expr.body, total := totals[copy, kind])
            flags.append(term.present)
            updates = Assign(total, term.value), Assign(seen, Literal(True, FLAG))
            code.emit(*guarded(term.present, *updates))

        self.loops.loop(loop, add_term)
        parts: list[Value] = list(totals.values())
        if loop.widths:
            parts = [_across(expr, part) for part in parts]
        if loop.drivers or loop.required:
            runs = self.loops.never_empty(loop)
        else:
            runs = loop.trips > 0 or not self._can_be_absent(expr)
        total = _wrapping(fold("add", parts))
        return Term(total, None if runs and not any(flags) else seen, cleared=True)

    def _can_be_absent(self, expr: Expr) -> bool:
        return absence_of(expr, self.where.tensors) is not None

    def _fold(self, expr: Reduce) -> Term:
        """A maximum, minimum or product, for which an absent term is a zero, or is left out."""
        reduction = expr.op.removesuffix("_stored")
        code, loop, kind = self.code, self.where.nest.inner[expr.indices], self.type(expr)
        combine, start = REDUCTIONS[reduction], identity(reduction, kind.dtype)
        result = code.declare("total", constant(start, kind))
        count = code.declare("count", ZERO)
        rows = {
            width: code.declare("total", constant(start, Type(kind.dtype, width)))
            for width in loop.widths
        }

        def fold_term(_: int) -> None:
            width = code.lanes(frozenset(expr.indices))[1]
            term, so_far = self.term(expr.body), rows.get(width, result)
            folded = op(combine, so_far, widened(term.value, so_far.type.lanes))
            update = Assign(so_far, _wrapping(folded))
            code.emit(*guarded(term.present, update, increased(count, number(width or 1))))

        self.loops.loop(loop, fold_term)
        if rows:
            across = fold(combine, (_across(expr, row) for row in rows.values()))
            code.emit(Assign(result, _wrapping(across)))
        if not self._can_be_absent(expr):
            return Term(result)
        if reduction != expr.op:
            return Term(result, test("gt", count, ZERO))
        # In floating point, as the number of cells may not fit an integer.
        cells = fold("mul", (cast(self.where.extent(index), _REAL) for index in loop.indices))
        if expr.op == "prod":
            return Term(result, test("eq", cast(count, _REAL), cells))
        with_zero = Assign(result, op(expr.op, result, constant(0, kind)))
        code.emit(If(test("lt", cast(count, _REAL), cells), (with_zero,)))
        return Term(result, test("gt", count, ZERO), cleared=True)


def _across(expr: Reduce, row: Value) -> Value:
    return Op(_ACROSS[expr.op.removesuffix("_stored")], (row,), Type(type_of(expr)))
