"""The outer loops of a nest whose sparse result has a pattern of its own."""

import enum
import math
from collections.abc import Callable, Sequence

import numpy as np

from tcompiler.loops.addressing import Node
from tcompiler.loops.builder import (
    ONE,
    ZERO,
    Scope,
    cast,
    constant,
    element,
    fold,
    guarded,
    increased,
    op,
    test,
)
from tcompiler.loops.expressions import Expressions, widened
from tcompiler.loops.ir import (
    FLAG,
    INDEX,
    SORT_MARGIN,
    Assign,
    Call,
    For,
    Literal,
    Role,
    Statement,
    Store,
    Type,
    Value,
    Var,
)
from tcompiler.planner.loop import Loop, Write
from tcompiler.storage.elements import POSITION, coordinate_type

_CELL, _WORD = np.dtype(np.int32), np.dtype(np.uint64)
_TRUE, _FALSE = Literal(True, FLAG), Literal(False, FLAG)


class Pass(enum.Enum):
    BOUND = "returns at least the number of leaves, without running the innermost loop"
    COUNT = "returns the number of leaves, but gives up once its thread is past `most`"
    FILL = "lists the leaves from `first` on, and returns where they end"


class Listing:
    def __init__(self, expressions: Expressions, stage: Pass) -> None:
        self.expressions, self.fills, self.bounds = (
            expressions,
            stage is Pass.FILL,
            stage is Pass.BOUND,
        )
        self.code, self.where, self.loops = expressions.code, expressions.where, expressions.loops
        self.nest = self.where.nest
        self.result = self.where.tensors[self.nest.target.name]
        assert self.result.format is not None
        self.format = self.result.format
        self.given = self.code.parameter("first" if self.fills else "most", INDEX, Role.GIVEN)
        self.listed = self.code.declare("listed", self.given if self.fills else ZERO)
        # What the thread has counted in its earlier tasks.
        self.before = element(self.code.scratch("counted", INDEX.dtype, 1), ZERO)
        self.counts = stage is Pass.COUNT
        self.out = self.where.buffer(self.nest.target.name)

    def entries(self) -> Value:
        """Write the loops, and give what the function returns."""
        nest, block = self.nest, self.nest.target.along(self.format.block).free
        leaves = [loop for loop in nest.outer if block.isdisjoint(loop.indices)]
        within = [loop for loop in nest.outer if loop not in leaves]
        if nest.write is Write.COLLECT:
            self._rows(nest.ordered, lambda: self._collect(nest.outer[len(nest.ordered) :]))
        elif self.bounds:
            self._add_bound(leaves, self.listed)
        else:
            self._rows(leaves, lambda: self._append(within))
        if self.counts:
            self.code.emit(Store(self.before, op("add", self.before, self.listed)))
        return self.listed

    def _rows(self, loops: Sequence[Loop], innermost: Callable[[], None]) -> None:
        def row() -> None:
            first = len(statements := self.code.scopes[-1].statements)
            self.loops.nested(loops[1:], innermost)
            if self.counts:
                hopeful = test("le", op("add", self.before, self.listed), self.given)
                statements[first:] = guarded(hopeful, *statements[first:])
            if self.fills and self.format.levels[0].dense:
                starts = self.code.parameter("out_starts", Type(POSITION), Role.OUT_STARTS)
                end = element(starts, op("add", self.code.index(loops[0].indices[0]), ONE))
                self.code.emit(Store(end, cast(self.listed, starts.type)))

        if loops:
            self.loops.loop(loops[0], lambda _: row())
        else:
            innermost()

    def _add_bound(self, loops: Sequence[Loop], total: Var) -> None:
        def add() -> None:
            self.code.emit(increased(total, self.loops.most_trips(loops[-1]) if loops else ONE))

        self.loops.nested(loops[:-1], add)

    def _coordinates(self, place: Value) -> list[Statement]:
        stores = list[Statement]()
        for column, mode in enumerate(self.format.spine[-1].modes if self.fills else ()):
            kind = Type(coordinate_type(self.result.shape[mode]))
            buffer = self.code.parameter(
                f"out_coords{mode}", kind, Role.OUT_COORDINATES, "", column
            )
            coordinate = self.where.subscript(self.nest.target.subscripts[mode])
            stores.append(Store(element(buffer, place), cast(coordinate, kind)))
        return stores

    def _append(self, block: Sequence[Loop]) -> None:
        """List one leaf if it is present, as all the elements of its block then are."""
        present = self.code.declare("found", _FALSE)

        def store() -> None:
            term, target = self.expressions.term(self.nest.body), self.nest.target
            subscripts = [Node(self.listed), *target.along(self.format.block).subscripts]
            place = self.where.element(self.out, subscripts, self.where.strides(target.name))
            stores = [Store(place, widened(term.value, place.type.lanes))] * self.fills
            self.code.emit(*guarded(term.present, *stores, Assign(present, _TRUE)))

        self.loops.nested(block, store)
        self.code.emit(*guarded(present, *self._coordinates(self.listed), increased(self.listed)))

    def _collect(self, loops: Sequence[Loop]) -> None:
        """Sum a row in a workspace, then list its cells in order, and leave the workspace clear."""
        code, indices = self.code, self.nest.collected
        cells, count = fold("mul", map(self.where.extent, indices)), code.declare("count", ZERO)
        if self.bounds:
            self._add_bound(loops, count)
            self.code.emit(increased(self.listed, op("min", count, cells)))
            return
        size = math.prod(self.nest.extents[index] for index in indices)
        if self.counts:
            self._count_cells(loops, size)
            return
        seen = code.scratch("seen", FLAG.dtype, size)
        met = code.scratch("met", _CELL, size + SORT_MARGIN, zeroed=False)
        sums = code.scratch("sums", self.result.dtype, size)

        def add_term() -> None:
            cell, term = self._cell(), self.expressions.term(self.nest.body)
            # Listed without a branch: a cell that was met before is overwritten by the next.
            updates: list[Statement] = [
                Store(element(met, count), cast(cell, met.type)),
                increased(count, op("sub", ONE, cast(element(seen, cell), INDEX))),
                Store(element(seen, cell), _TRUE),
                Store(total := element(sums, cell), op("add", total, term.value)),
            ]
            code.emit(*guarded(term.present, *updates))

        self.loops.nested(loops, add_term)
        ordered = code.scratch("ordered", _CELL, size + SORT_MARGIN, zeroed=False)
        bits = code.scratch("bits", _WORD, size // 32 + 3)
        code.emit(Call("sort_distinct", (met, count, ordered, bits, cells)))
        step = code.variable("p", INDEX)
        with code.inside(Scope()) as scope:
            cell = code.let("cell", cast(element(ordered, step), INDEX))
            code.emit(Store(element(seen, cell), _FALSE))
            self.where.bind_cell(indices, cell)
            place, total = code.let("p", op("add", self.listed, step)), element(sums, cell)
            code.emit(Store(element(self.out, place), total), *self._coordinates(place))
            code.emit(Store(total, constant(0, total.type)))
        code.emit(For(step, ZERO, count, 1, tuple(scope.statements)), increased(self.listed, count))

    def _cell(self) -> Value:
        cell: Value = ZERO
        for index in self.nest.collected:
            cell = op("add", op("mul", cell, self.where.extent(index)), self.code.index(index))
        return self.code.let("cell", cell)

    def _count_cells(self, loops: Sequence[Loop], size: int) -> None:
        """A row marks its cells with the count before it, so that no marks need clearing.

        That count could come round only past the most entries that a tensor can hold.
        """
        code, marks = self.code, self.code.scratch("marks", POSITION, size)
        own = code.declare("mark", cast(fold("add", [self.before, self.listed, ONE]), marks.type))

        def add_term() -> None:
            mark = element(marks, self._cell())
            updates = increased(self.listed, cast(test("ne", mark, own), INDEX)), Store(mark, own)
            code.emit(*guarded(self.expressions.term(self.nest.body).present, *updates))

        self.loops.nested(loops, add_term)
