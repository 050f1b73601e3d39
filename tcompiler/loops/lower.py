"""From a nest, or a pass of several, to a function."""

from collections.abc import Mapping, Sequence

from tcompiler.ir.expr import Access
from tcompiler.ir.printing import show
from tcompiler.ir.rewrites import rename_tensors, substitute
from tcompiler.loops.addressing import Addressing, Node, Strip, element_strides
from tcompiler.loops.builder import ONE, ZERO, Builder, Scope, guarded, number, op, test
from tcompiler.loops.dense.gemm import call_blas
from tcompiler.loops.dense.tables import Tables
from tcompiler.loops.dense.tiles import Tiling
from tcompiler.loops.expressions import Expressions, widened
from tcompiler.loops.ir import (
    FLAG,
    INDEX,
    Assign,
    Function,
    Literal,
    Load,
    Op,
    Prefetch,
    Role,
    Statement,
    Store,
    Value,
    While,
)
from tcompiler.loops.iteration import Iteration
from tcompiler.loops.listing import Listing, Pass
from tcompiler.loops.prune import prune
from tcompiler.planner.dense.mapping import Blas, Tiles
from tcompiler.planner.loop import Write
from tcompiler.planner.plan import Fused, Native
from tcompiler.planner.tensors import Tensor
from tcompiler.records import replace

# The processor foresees no line beyond the end of a page.
_BYTES_AHEAD = 4096


def lower(step: Native, tensors: Mapping[str, Tensor]) -> list[Function]:
    """The function that runs one task of a step; or if it lists entries, one for each `Pass`."""
    if isinstance(step, Fused):
        return [_fused(step, tensors)]
    tiled, functions = step.contraction and isinstance(step.contraction.method, Tiles), []
    for listing in list(Pass) if step.write.lists else [None]:
        lowering = _Lowering((Tables if tiled else Addressing)(step, tensors, code := Builder()))
        result = lowering.emit(listing)
        functions.append(_function(code, lowering.summary(), result))
    return functions


def _function(code: Builder, summary: str, result: Value = ZERO) -> Function:
    parameters = sorted(code.parameters.values(), key=lambda p: (p.role is Role.RANGE, p.var.name))
    return prune(Function(summary, tuple(parameters), tuple(code.scopes[0].statements), result))


def _fused(step: Fused, tensors: Mapping[str, Tensor]) -> Function:
    code, summaries = Builder(), []
    (low, high), width = code.task_range(0), code.number(step.width)
    rooms = {
        name: code.scratch("room", tensors[name].dtype, step.width * pitch, zeroed=False)
        for name, pitch in step.passing.items()
    }
    first = code.declare("first", low)
    with code.inside(Scope()) as scope:
        last = code.declare("last", op("min", op("add", first, width), high))
        back = op("sub", ZERO, first)
        buffers = {
            name: code.shifted(rooms[name], op("mul", back, code.number(pitch)))
            for name, pitch in step.passing.items()
        }
        strip = Strip(step.nests, (first, last), buffers)
        for run in step.runs:
            leader, *others = (_Lowering(Addressing(nest, tensors, code, strip)) for nest in run)
            with code.apart():
                leader.emit(None, others)
            summaries += [lowering.summary() for lowering in (leader, *others)]
        code.emit(Assign(first, last))
    code.emit(While(test("lt", first, high), tuple(scope.statements)))
    return _function(code, "; ".join(summaries))


class _Lowering:
    def __init__(self, where: Addressing) -> None:
        self.where, self.nest, self.code = where, where.nest, where.code
        self.result = where.tensors[self.nest.target.name]
        self.loops = Iteration(self.code, self.where)
        self.expressions = Expressions(self.code, self.where, self.loops)

    def emit(self, listing: Pass | None, others: Sequence["_Lowering"] = ()) -> Value:
        """Write the nest, with `others` in its loops, and give what its function returns."""

        def write_all() -> None:
            for lowering in (self, *others):
                lowering.write()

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
            self.loops.nested(self.nest.outer, write_all)
            self.skip_in_place()
        return result

    def skip_in_place(self) -> None:
        """A plain copy, such as `+=` starts with, has nothing to do if `out` is its operand."""
        nest, source, top = self.nest, self.nest.body, self.code.scopes[0]
        if not (isinstance(source, Access) and nest.fills_result) or nest.packs or self.where.strip:
            return
        if source.subscripts == nest.target.subscripts and self.result.varying_modes is None:
            ends = (
                Op("address", (self.where.buffer(a.name),), INDEX) for a in (source, nest.target)
            )
            top.statements = guarded(test("ne", *ends), *top.statements)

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
            if nest.prefetches_result and place.step is None:
                ahead = op("add", place.offset, number(_BYTES_AHEAD // place.type.dtype.itemsize))
                statements.insert(0, Prefetch(replace(place, offset=ahead)))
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
        index, short = self.code.lanes(target.free)[0], self.where.names[target.name]
        strides: list[Value] = [
            ONE
            if stride == 1
            and index in (subscript.indices if isinstance(subscript, Node) else [subscript])
            else self.code.parameter(f"{short}_s{axis}", INDEX, Role.OUT_STRIDE, target.name, axis)
            for axis, (subscript, stride) in enumerate(
                zip(subscripts, element_strides(self.result), strict=True)
            )
        ]
        return self.where.element(self.where.buffer(target.name), subscripts, strides)
