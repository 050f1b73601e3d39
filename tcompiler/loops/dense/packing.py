"""Computing a block of a factor into panels, in the order in which tiles read them.

Complex products use real lanes: each row of the right factor is packed twice, once multiplied by i,
and the two are scaled by the real and the imaginary part of the left factor.
"""

from tcompiler.ir.expr import Expr, accesses, type_of
from tcompiler.loops.builder import ONE, ZERO, element, number, op
from tcompiler.loops.dense import flow
from tcompiler.loops.dense.tables import Tables
from tcompiler.loops.expressions import Expressions
from tcompiler.loops.ir import Load, Op, Store, Value, Var
from tcompiler.native.memory import CACHE_LINE
from tcompiler.planner.dense.mapping import Axis, Packing


class Panels:
    """A panel has, for each step of the depth, `parts` rows of its side's cells."""

    def __init__(
        self,
        expressions: Expressions,
        where: Tables,
        factor: Expr,
        side: Axis,
        packing: Packing,
        parts: int = 1,
    ) -> None:
        self.code, self.expressions, self.where = expressions.code, expressions, where
        self.factor, self.side, self.packing, self.parts = factor, side, packing, parts
        dtype = type_of(factor)
        # An odd number of lines, so that successive panels start in different sets of the cache.
        line = CACHE_LINE // dtype.itemsize
        pitch = (-(-where.tiles.depth.block * side.panel * parts // line) | 1) * line
        self.buffer = self.code.scratch(
            "panels", dtype, side.block // side.panel * pitch, zeroed=False
        )
        self.pitch = self.code.number(pitch)
        self.even = where.evenness(side, accesses(factor)) if packing.in_lanes else None

    def panel(self, cell: Value) -> Var:
        """The panel that starts at this cell of the block."""
        count = op("floordiv", cell, number(self.side.panel))
        return self.code.shifted(self.buffer, op("mul", count, self.pitch))

    def pack(self, cells: Value, depth: Value) -> None:
        code, where, size = self.code, self.where, number(self.side.panel)

        def pack(cell: Value, width: int) -> None:
            # A panel that reaches past the last cell repeats it, and those sums are not stored.
            read = cell if width else code.let("cell", op("min", cell, op("sub", cells, ONE)))
            lane = ZERO if width else op("sub", cell, first)
            with (
                where.at_cell(self.side, read, width),
                flow.each(code, start, op("add", start, count)) as step,
                where.at_cell(where.tiles.depth, step),
            ):
                place = op("add", op("mul", step, number(self.side.panel * self.parts)), lane)
                packed = self.expressions.term(self.factor).value
                code.emit(Store(Load(panel, place, packed.type), packed))
                if self.parts == 2:
                    turned = Op("times_i", (packed,), packed.type)
                    code.emit(Store(element(panel, op("add", place, size)), turned))

        with (
            flow.pieces(code, ZERO, depth, self.packing.chunk) as (start, count),
            flow.each(code, ZERO, cells, self.side.panel, "cell") as first,
        ):
            panel, even = self.panel(first), self.even and element(self.even, first)
            flow.across(code, (first, op("add", first, size)), self.side.panel, even, pack)
