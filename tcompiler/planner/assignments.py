"""A program as typed assignments, each to a name of its own."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from tcompiler.ir.absence import absence
from tcompiler.ir.expr import (
    Access,
    Apply,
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
from tcompiler.ir.rewrites import rename_tensors
from tcompiler.native.memory import DType
from tcompiler.planner.plan import Scalar, Tensor


@dataclass(frozen=True)
class Assignment:
    """`target = expr`. With `initial`, it is added to the dense result of that instead.

    `sparse` is the kind that the language gives the result. `scalars` must be computed first.
    """

    target: Access
    expr: Expr
    shape: Shape
    extents: Mapping[str, int]
    sparse: bool
    scalars: Mapping[Access, Expr]
    initial: "Assignment | None" = None


@dataclass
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
        return [step for pair in pairs for step in self._statement(*pair)]

    def _statement(
        self, statement: Statement, extents: dict[str, int]
    ) -> Iterator[Assignment | Scalar]:
        user_name = statement.target.name
        before, expr = (rename_tensors(e, self.names) for e in (statement.target, statement.expr))
        assert isinstance(before, Access)
        name = f"{user_name}+" if statement.accumulates else user_name
        target = Access(name, before.subscripts, at=before.at)
        self.names[user_name] = self.stored[user_name] = name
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
        promotion, name = self._promotion(extents), target.name
        expr = promotion.typed(expr, dtype)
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
