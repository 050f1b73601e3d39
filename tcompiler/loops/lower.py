"""From a nest to a function."""

from collections.abc import Mapping

from tcompiler.ir.printing import show
from tcompiler.ir.rewrites import rename_tensors, substitute
from tcompiler.loops.addressing import Addressing, Node, element_strides
from tcompiler.loops.builder import ONE, ZERO, Builder, guarded, test
from tcompiler.loops.dense.gemm import call_blas
from tcompiler.loops.dense.tables import Tables
from tcompiler.loops.dense.tiles import Tiling
from tcompiler.loops.expressions import Expressions, widened
from tcompiler.loops.ir import (
    FLAG,
    INDEX,
    Function,
    Literal,
    Load,
    Role,
    Statement,
    Store,
    Value,
)
from tcompiler.loops.iteration import Iteration
from tcompiler.loops.listing import Listing, Pass
from tcompiler.loops.prune import prune
from tcompiler.planner.dense.mapping import Blas, Tiles
from tcompiler.planner.plan import Nest, Tensor, Write


def lower(nest: Nest, tensors: Mapping[str, Tensor]) -> list[Function]:
    """The function that runs one task of a nest; or if it lists entries, one for each `Pass`."""
    passes = list(Pass) if nest.write.lists else [None]
    return [_Lowering(nest, tensors).function(listing) for listing in passes]


class _Lowering:
    def __init__(self, nest: Nest, tensors: Mapping[str, Tensor]) -> None:
        self.nest, self.result = nest, tensors[nest.target.name]
        self.code = Builder()
        tiled = nest.contraction and isinstance(nest.contraction.method, Tiles)
        self.where = (Tables if tiled else Addressing)(nest, tensors, self.code)
        self.loops = Iteration(self.code, self.where)
        self.expressions = Expressions(self.code, self.where, self.loops)

    def function(self, listing: Pass | None) -> Function:
        top = self.code.scopes[0]
        for loop in self.nest.loops:
            if loop.whole:
                top.indices[loop.indices[0]], top.widths[loop.indices[0]] = ZERO, loop.widths[0]
        result: Value = ZERO
        self.loops.reads_rows = listing is not Pass.BOUND
        if listing:
            result = Listing(self.expressions, listing).entries()
        elif product := self.nest.contraction:
            if isinstance(product.method, Blas):
                call_blas(self.loops, product, product.method)
            elif isinstance(self.where, Tables):
                Tiling(self.expressions, self.where).emit()
        else:
            self.loops.nested(self.nest.outer, self.write)
        parameters = sorted(
            self.code.parameters.values(), key=lambda p: (p.role is Role.RANGE, p.var.name)
        )
        return prune(Function(self.summary(), tuple(parameters), tuple(top.statements), result))

    def summary(self) -> str:
        names = self.where.index_names
        target, body = (
            show(rename_tensors(substitute(expr, names, names.__getitem__), self.where.names))
            for expr in (self.nest.target, self.nest.body)
        )
        return f"{target} {'+=' if self.nest.sums else '='} {body}"

    def write(self) -> None:
        nest, place = self.nest, self.destination()
        if nest.write is Write.ADD:
            term = self.expressions.added(nest.body, place)
            statements = guarded(term.present, Store(place, term.value))
        else:
            term = self.expressions.term(nest.body)
            statements = [Store(place, widened(term.or_zero(), place.type.lanes))]
        if flag := self.where.mask_element(nest.target):
            raised: list[Statement] = [Store(flag, Literal(True, FLAG))]
            if nest.write is Write.ADD and self.result.packed:
                # Threads share the flags, and would take each line from one another all the time.
                raised = guarded(test("eq", flag, Literal(False, FLAG)), *raised)
            statements += guarded(term.present, *raised)
        self.code.emit(*statements)

    def destination(self) -> Load:
        target, format = self.nest.target, self.result.format
        subscripts = self.where.along_axes(target)
        if format and self.nest.pattern:
            leaf = self.where.node(self.nest.pattern, len(format.spine) - 1)
            subscripts = [leaf, *(target.subscripts[mode] for mode in format.block)]
        # A task with a private copy has strides of its own, except along contiguous lanes.
        index = self.code.lanes(target.free)[0]
        strides: list[Value] = [
            ONE
            if stride == 1
            and index in (subscript.indices if isinstance(subscript, Node) else [subscript])
            else self.code.parameter(f"out_s{axis}", INDEX, Role.OUT_STRIDE, "", axis)
            for axis, (subscript, stride) in enumerate(
                zip(subscripts, element_strides(self.result), strict=True)
            )
        ]
        return self.where.element(self.where.buffer(target.name), subscripts, strides)
