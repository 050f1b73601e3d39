"""From a nest to a function."""

from collections.abc import Mapping

from tcompiler.ir.expr import Access, Subscript
from tcompiler.ir.printing import show
from tcompiler.ir.rewrites import rename_tensors, substitute
from tcompiler.loops.addressing import Addressing, Node, element_strides
from tcompiler.loops.builder import ONE, ZERO, Builder, cast, op
from tcompiler.loops.expressions import Expressions, guarded, widened
from tcompiler.loops.ir import (
    FLAG,
    INDEX,
    Assign,
    Function,
    Literal,
    Load,
    Role,
    Statement,
    Store,
    Type,
    Value,
)
from tcompiler.loops.iteration import Iteration
from tcompiler.loops.prune import prune
from tcompiler.planner.plan import Nest, Tensor, Write
from tcompiler.storage.elements import coordinate_type


def lower(nest: Nest, tensors: Mapping[str, Tensor]) -> list[Function]:
    """The function that runs one task of a nest.

    A nest that lists entries has two: the first returns how many there are, the second lists them.
    """
    passes = (True, False) if nest.write is Write.APPEND else (False,)
    return [_Lowering(nest, tensors, counts_only).function() for counts_only in passes]


class _Lowering:
    def __init__(self, nest: Nest, tensors: Mapping[str, Tensor], counts_only: bool) -> None:
        self.nest, self.result, self.counts_only = nest, tensors[nest.target.name], counts_only
        self.code = Builder()
        self.where = Addressing(nest, tensors, self.code)
        self.loops = Iteration(self.code, self.where)
        self.expressions = Expressions(self.code, self.where, self.loops)
        self.out = self.code.parameter("out", Type(self.result.dtype), Role.OUT)
        first = ZERO if counts_only else self.code.parameter("first", INDEX, Role.FIRST)
        self.listed = self.code.declare("listed", first)

    def function(self) -> Function:
        top = self.code.scopes[0]
        for loop in self.nest.loops:
            if loop.whole:
                top.indices[loop.indices[0]], top.widths[loop.indices[0]] = ZERO, loop.widths[0]
        self.outer_loops(0)
        parameters = sorted(
            self.code.parameters.values(), key=lambda p: (p.role is Role.RANGE, p.var.name)
        )
        result = self.listed if self.counts_only else ZERO
        return prune(Function(self.summary(), tuple(parameters), tuple(top.statements), result))

    def summary(self) -> str:
        names = self.where.index_names
        target, body = (
            show(rename_tensors(substitute(expr, names, names.__getitem__), self.where.names))
            for expr in (self.nest.target, self.nest.body)
        )
        return f"{target} {'+=' if self.nest.write is Write.ADD else '='} {body}"

    def outer_loops(self, depth: int) -> None:
        if depth < len(self.nest.outer):
            self.loops.loop(self.nest.outer[depth], lambda _: self.outer_loops(depth + 1))
        else:
            statements = self.append() if self.nest.write is Write.APPEND else self.write()
            self.code.scopes[-1].statements += statements

    def write(self) -> list[Statement]:
        nest, place = self.nest, self.destination()
        if nest.write is Write.ADD:
            term = self.expressions.added(nest.body, place)
            statements = guarded(term.present, Store(place, term.value))
        else:
            term = self.expressions.term(nest.body)
            statements = [Store(place, widened(term.or_zero(), place.type.lanes))]
        if flag := self.where.mask_element(nest.target):
            statements += guarded(term.present, Store(flag, Literal(True, FLAG)))
        return statements

    def destination(self) -> Load:
        target, format = self.nest.target, self.result.format
        subscripts: list[Subscript | Node] = list(target.subscripts)
        if format and self.nest.pattern:
            leaf = self.where.node(self.nest.pattern, len(format.spine) - 1)
            subscripts = [leaf, *(target.subscripts[mode] for mode in format.block)]
        # A task with a private copy has strides of its own, except along contiguous lanes.
        index = self.code.lanes(target.free)[0]
        strides: list[Value] = [
            ONE
            if stride == 1 and subscript == index
            else self.code.parameter(f"out_s{axis}", INDEX, Role.OUT_STRIDE, "", axis)
            for axis, (subscript, stride) in enumerate(
                zip(subscripts, element_strides(self.result), strict=True)
            )
        ]
        return self.where.element(self.out, subscripts, strides)

    def append(self) -> list[Statement]:
        target: Access = self.nest.target
        term, stores = self.expressions.term(self.nest.body), list[Statement]()
        if not self.counts_only:
            stores.append(Store(Load(self.out, self.listed, self.out.type), term.value))
            for mode, subscript in enumerate(target.subscripts):
                kind = Type(coordinate_type(self.result.shape[mode]))
                column = self.code.parameter(
                    f"out_coords{mode}", kind, Role.OUT_COORDINATES, "", mode
                )
                coordinate = cast(self.where.subscript(subscript), kind)
                stores.append(Store(Load(column, self.listed, kind), coordinate))
        return guarded(term.present, *stores, Assign(self.listed, op("add", self.listed, ONE)))
