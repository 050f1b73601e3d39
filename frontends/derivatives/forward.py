"""The forward pass: a program cut into statements whose derivatives are of bounded size."""

from collections.abc import Iterable
from dataclasses import field

from tcompiler.frontends.derivatives.names import Names
from tcompiler.frontends.derivatives.terms import ZERO, formula
from tcompiler.ir.checks import reads
from tcompiler.ir.expr import (
    Access,
    Apply,
    Const,
    Expr,
    Reduce,
    Statement,
    accesses,
    map_children,
    walk,
)
from tcompiler.ir.operators import OPERATORS
from tcompiler.ir.rewrites import is_product, rename_tensors
from tcompiler.records import record, replace

# Derivatives repeat a function's arguments and a product's factors, so larger ones are named.
_LARGEST_REPEATED = 16
# The planner orders a product best when it sees all of it.
_LARGEST_PRODUCT = 64


@record(frozen=False)
class Forward:
    """`varying` are the tensors that depend smoothly on those with a gradient.

    The sum that `G += ...` makes is `G` to later statements, so what backward statements read of
    the operand is a copy. `originals` maps such a copy to its operand.
    """

    names: Names
    varying: set[str]
    is_complex: bool
    statements: list[Statement] = field(default_factory=list)
    originals: dict[str, str] = field(default_factory=dict)
    # The statements whose slope can be infinite at a finite point, as that of `sqrt` is at zero.
    steep: set[str] = field(default_factory=set)
    _named: dict[Expr, Access] = field(default_factory=dict)

    def add_all(self, statements: Iterable[Statement]) -> None:
        pending = list(statements)
        copies = self._copies(pending)
        for statement in pending:
            target = map_children(statement.target, lambda gather: rename_tensors(gather, copies))
            assert isinstance(target, Access)
            expr = self._cut(rename_tensors(statement.expr, copies), target.free, whole=True)
            if statement.accumulates or statement.like or not target.is_plain:
                expr = self._name(expr) if _is_fold(expr) and self.varies(expr) else expr
            like = statement.like and replace(statement.like, subscripts=target.subscripts)
            self._add(replace(statement, target=target, expr=expr, like=like))
            copies.pop(target.name, None)

    def varies(self, expr: Expr) -> bool:
        if isinstance(expr, Access):
            return expr.name in self.varying
        return any(self.varies(expr.children[place]) for place in self.smooth_places(expr))

    def reads_steep(self, expr: Expr) -> bool:
        return any(access.name in self.steep for access in accesses(expr))

    def smooth_places(self, expr: Expr) -> list[int]:
        """The children by which the derivative of `expr` is not always zero."""
        if not isinstance(expr, Apply):
            return [0] if isinstance(expr, Reduce) else []
        operator = OPERATORS[expr.op]
        if self.is_complex and operator.pullback:
            return [0]
        return [n for n, text in enumerate(operator.derivatives) if formula(text) != ZERO]

    def modes(self, order: int) -> tuple[str, ...]:
        return tuple(self.names.new("n") for _ in range(order))

    def _copies(self, statements: list[Statement]) -> dict[str, str]:
        copies, read = {}, set[str]()
        for statement in statements:
            target = statement.target
            read.update(access.name for access in reads(statement) if access is not target)
            if statement.accumulates and target.name in read:
                copy = copies[target.name] = self.names.new(f"{target.name}_before")
                modes = self.modes(len(target.subscripts))
                self._add(Statement(Access(copy, modes), Access(target.name, modes)))
                self.originals[copy] = target.name
        return copies

    def _add(self, statement: Statement) -> None:
        self.statements.append(statement)
        if self.varies(statement.expr):
            self.varying.add(statement.target.name)
        if self.reads_steep(statement.expr) or any(map(_has_pole, walk(statement.expr))):
            self.steep.add(statement.target.name)

    def _name(self, expr: Expr) -> Access:
        if expr not in self._named:
            used = (s for access in accesses(expr) for s in access.subscripts if s in expr.free)
            self._named[expr] = Access(self.names.new("t"), tuple(dict.fromkeys(used)))
            self._add(Statement(self._named[expr], expr))
        return self._named[expr]

    def _cut(self, expr: Expr, scope: frozenset[str], whole: bool = False) -> Expr:
        """`expr` with parts of it named. `scope` has the indices that are bound around it."""
        if isinstance(expr, Reduce):
            body = self._cut(expr.body, scope.union(expr.indices))
            if not self.varies(body):
                return replace(expr, body=body)
            if expr.op != "sum" and not isinstance(body, Access):
                body = self._name(body)
            expr = replace(expr, body=body)
            apart = (expr.op != "sum" and not whole) or not scope.isdisjoint(expr.indices)
            return self._name(expr) if apart else expr
        if not isinstance(expr, Apply):
            return expr
        args = [self._cut(arg, scope) for arg in expr.args]
        if expr.op not in ("add", "sub", "neg") and any(map(self.varies, args)):
            args = [
                self._name(arg)
                if self._is_dear(arg, expr.op == "mul" or (expr.op, n) == ("div", 0))
                else arg
                for n, arg in enumerate(args)
            ]
        return replace(expr, args=tuple(args))

    def _is_dear(self, arg: Expr, is_factor: bool) -> bool:
        """Whether to name an argument, rather than repeat it."""
        if isinstance(arg, Access):
            return False
        if is_factor and is_product(arg):
            # Named apart, factors that are integers would not take the product's type.
            return arg.weight > _LARGEST_PRODUCT and self.varies(arg)
        sums = not is_factor and any(isinstance(node, Reduce) for node in walk(arg))
        return sums or arg.weight > _LARGEST_REPEATED


def _has_pole(node: Expr) -> bool:
    match node:
        case Apply(op="pow", args=(_, Const(value=power))):
            return power.real < 1
        case Apply(op="div", args=(_, divisor)):
            return bool(accesses(divisor))
        case Apply():
            slopes = (walk(formula(text)) for text in OPERATORS[node.op].derivatives)
            parts = (part for slope in slopes for part in slope if isinstance(part, Apply))
            return node.op == "pow" or any(part.op == "div" for part in parts)
    return False


def _is_fold(expr: Expr) -> bool:
    return isinstance(expr, Reduce) and expr.op != "sum"
