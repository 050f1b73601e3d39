"""A program as typed assignments, each to a name of its own."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field

import numpy as np

from tcompiler.ir.absence import absence
from tcompiler.ir.expr import (
    Access,
    Apply,
    Const,
    Expr,
    Program,
    Reduce,
    Statement,
    accesses,
    type_of,
    walk,
)
from tcompiler.ir.extents import Shape, infer_extents
from tcompiler.ir.promotion import Promotion, Type, default_type, with_sizes
from tcompiler.ir.rewrites import apply, literal, rename_tensors, stored
from tcompiler.native.memory import DType
from tcompiler.planner.plan import Scalar
from tcompiler.planner.tensors import Tensor
from tcompiler.records import record, replace


@record
class Assignment:
    """`target = expr`. With `initial`, it is added to the dense result of that instead.

    `sparse` is the kind that the language gives the result. `scalars` must be computed first.
    A `kept` one must be computed once and stored, as its readers rely on seeing the same bits.
    """

    target: Access
    expr: Expr
    shape: Shape
    extents: Mapping[str, int]
    sparse: bool
    scalars: Mapping[Access, Expr]
    initial: "Assignment | None" = None
    kept: bool = False


@record(frozen=False)
class Typing:
    """`names` follows each of the user's names to the one that now holds its value.

    `stored` gives the tensor that holds each statement's result, which a Python number is not.
    """

    program: Program
    operands: Mapping[str, Tensor | Type]
    results: tuple[str, ...]
    names: dict[str, str] = field(default_factory=dict)
    stored: dict[str, str] = field(default_factory=dict)
    shapes: dict[str, Shape] = field(default_factory=dict)
    _types: dict[str, Type] = field(default_factory=dict)
    _varying: dict[str, tuple[int, ...]] = field(default_factory=dict)
    _reduced: set[str] = field(default_factory=set)

    def assignments(self) -> list[Assignment | Scalar]:
        for name, operand in self.operands.items():
            self._types[name] = operand.dtype if isinstance(operand, Tensor) else operand
            self.shapes[name] = operand.shape if isinstance(operand, Tensor) else ()
            if isinstance(operand, Tensor) and operand.format:
                self._varying[name] = tuple(range(len(operand.shape)))
        extents = infer_extents(self.program, self.shapes)
        pairs = zip(self.program.statements, extents, strict=True)
        steps = [step for pair in pairs for step in self._statement(*pair)]
        searched = {self.stored[name] for name in _searched_for_extremes(self.program)}
        return [
            replace(step, kept=True)
            if isinstance(step, Assignment) and step.target.name in searched
            else step
            for step in steps
        ]

    def adopted(self, steps: Sequence[Assignment | Scalar]) -> list[Assignment | Scalar]:
        """Steps that are typed already, in place of the program's."""
        self.shapes = {n: t.shape for n, t in self.operands.items() if isinstance(t, Tensor)}
        for step in steps:
            if isinstance(step, Assignment):
                name = self.stored[step.target.name] = step.target.name
                self.shapes[name] = step.shape
        return list(steps)

    def _statement(
        self, statement: Statement, extents: dict[str, int]
    ) -> Iterator[Assignment | Scalar]:
        user_name = statement.target.name
        before, expr = (rename_tensors(e, self.names) for e in (statement.target, statement.expr))
        assert isinstance(before, Access)
        name = f"{user_name}+" if statement.accumulates else user_name
        target = Access(name, before.subscripts, at=before.at)
        self.names[user_name] = self.stored[user_name] = name
        if statement.like:
            yield from self._like(statement.like.name, target, expr, extents)
            return
        if statement.accumulates and not before.is_plain:
            yield from self._scatter(before, target, expr, extents)
            return
        if statement.accumulates:
            expr = Apply("add", (before, expr), at=before.at)
        kind = self._promotion(extents).infer(expr)
        if not target.subscripts and not isinstance(kind, np.dtype):
            self._types[name] = kind
            yield Scalar(name, with_sizes(expr, extents))
            if user_name not in self.results:
                return
            expr, target = Access(name, ()), Access(f"{name}=", ())
        self.stored[user_name] = target.name
        shape = tuple(extents[str(index)] for index in target.subscripts)
        yield self._assign(target, expr, shape, extents)

    def _promotion(self, extents: Mapping[str, int]) -> Promotion:
        return Promotion(self.program.source, self._types, extents)

    def _scatter(
        self, before: Access, target: Access, expr: Expr, extents: dict[str, int]
    ) -> Iterator[Assignment]:
        """`+=` through a gather, a literal or a diagonal."""
        shape = self.shapes[before.name]
        dtype = default_type(self._promotion(extents).infer(Apply("add", (before, expr))))
        modes = {f"m{mode}": extent for mode, extent in enumerate(shape)}
        operand, whole = Access(before.name, tuple(modes)), Access(target.name, tuple(modes))
        if before.name in self._varying:
            addend = Access(f"{target.name}=", target.subscripts)
            yield self._assign(addend, expr, shape, extents, dtype, sparse=True)
            total = Apply("add", (operand, Access(addend.name, tuple(modes))))
            yield self._assign(whole, total, shape, modes)
        else:
            initial = self._assign(whole, operand, shape, modes, dtype)
            yield self._assign(target, expr, shape, extents, dtype, initial=initial)

    def _like(
        self, model: str, target: Access, expr: Expr, extents: dict[str, int]
    ) -> Iterator[Assignment]:
        """A statement that takes its shape and type from `model`, and an operand's kind too."""
        is_operand = model in self.operands
        shape, dtype = self.shapes.get(model, ()), default_type(self._types[model])
        promotion = self._promotion(extents)
        expr = promotion.typed_like(expr, dtype)
        modes = {f"m{mode}": extent for mode, extent in enumerate(shape)}
        whole = Access(target.name, tuple(modes))
        if is_operand and model in self._varying:
            if not target.is_plain:
                addend = Access(f"{target.name}=", target.subscripts)
                yield self._typed(addend, expr, shape, promotion, sparse=True)
                target, expr = whole, Access(addend.name, tuple(modes), dtype)
                promotion = self._promotion(modes)
            if absence(expr, self._varying.get):
                expr = apply("sub", expr, literal(0, dtype))
            entries = stored(promotion.access(Access(model, target.subscripts)), dtype)
            yield self._typed(target, apply("mul", entries, expr), shape, promotion, sparse=True)
        elif target.is_plain:
            step = self._typed(target, expr, shape, promotion)
            yield replace(step, sparse=False) if is_operand else step
        elif is_operand:
            zeros = self._assign(whole, Const(0), shape, modes, dtype)
            yield self._typed(target, expr, shape, promotion, initial=zeros)
        else:
            yield self._typed(target, expr, shape, promotion, sparse=True)

    def _assign(
        self,
        target: Access,
        expr: Expr,
        shape: Shape,
        extents: Mapping[str, int],
        dtype: DType | None = None,
        *,
        sparse: bool = False,
        initial: Assignment | None = None,
    ) -> Assignment:
        promotion = self._promotion(extents)
        expr = promotion.typed(expr, dtype)
        return self._typed(target, expr, shape, promotion, sparse=sparse, initial=initial)

    def _typed(
        self,
        target: Access,
        expr: Expr,
        shape: Shape,
        promotion: Promotion,
        *,
        sparse: bool = False,
        initial: Assignment | None = None,
    ) -> Assignment:
        name, extents = target.name, promotion.extents
        self._types[name], self.shapes[name] = type_of(expr), shape
        target = promotion.access(target)
        if any(isinstance(node, Reduce) for node in walk(expr)) or any(
            access.name in self._reduced for access in accesses(expr)
        ):
            self._reduced.add(name)
        if sparse:
            self._varying[name] = tuple(range(len(shape)))
        elif not initial and (absent := absence(expr, self._varying.get)):
            modes = self._varying[name] = absent.modes_of(target)
            sparse = len(modes) > 1 or (len(shape) == 1 and name not in self._reduced)
        return Assignment(target, expr, shape, extents, sparse, promotion.numbers, initial)


def _searched_for_extremes(program: Program) -> set[str]:
    """The statements that are compared with their own `max` or `min`, and could round two ways."""
    exprs = {statement.target.name: statement.expr for statement in program.statements}
    extremes = {
        (name, expr.body.name)
        for name, expr in exprs.items()
        if isinstance(expr, Reduce) and expr.op in ("max", "min") and isinstance(expr.body, Access)
    }
    found = set()
    for node in (node for expr in exprs.values() for node in walk(expr)) if extremes else ():
        match node:
            case Apply(op="eq", args=(Access(name=one), Access(name=other))):
                found |= {name for _, name in extremes & {(one, other), (other, one)}}

    def rounds_once(expr: Expr) -> bool:
        exact = isinstance(expr, Apply) and expr.op in ("add", "sub", "mul", "neg", "abs")
        given = (isinstance(c, Const | Access) for c in expr.children)
        return exact and all(given) and not any(a.name in exprs for a in accesses(expr))

    return {name for name in found & exprs.keys() if not rounds_once(exprs[name])}
