"""Finding elements through tables of offsets, so that any group of indices acts as one."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from tcompiler.ir.expr import Access, accesses
from tcompiler.loops.addressing import Addressing
from tcompiler.loops.builder import (
    ONE,
    ZERO,
    Builder,
    Scope,
    element,
    fold,
    increased,
    number,
    op,
    test,
)
from tcompiler.loops.dense import flow
from tcompiler.loops.ir import FLAG, INDEX, Assign, Load, Store, Type, Value, Var, While
from tcompiler.planner.dense import strides
from tcompiler.planner.dense.mapping import Axis, Group, Tiles
from tcompiler.planner.plan import Nest, Tensor

# The table of rows repeats its last offset this often, for tiles that reach or look past its end.
MARGIN = 32


class Tables(Addressing):
    """A scope binds all the indices of a group to one value: their cell's place in its block."""

    def __init__(self, nest: Nest, tensors: Mapping[str, Tensor], builder: Builder) -> None:
        super().__init__(nest, tensors, builder)
        assert nest.contraction is not None
        assert isinstance(nest.contraction.method, Tiles)
        self.product, self.tiles = nest.contraction, nest.contraction.method
        self.axes = (self.tiles.rows, self.tiles.columns, self.tiles.depth)
        self.everything = list(dict.fromkeys([*accesses(nest.body), nest.target]))
        self.tables = {
            (access, axis.group): builder.scratch(
                "offsets", INDEX.dtype, self._reach(axis) + MARGIN + 2 * axis.panel, zeroed=False
            )
            for axis in self.axes
            for access in self.everything
            if not access.free.isdisjoint(axis.group)
        }
        self._listed = {axis: builder.declare("listed", number(-1)) for axis in self.axes}
        self._evenness: list[tuple[Axis, list[Access], Var]] = []

    def _reach(self, axis: Axis) -> int:
        """The cells in a table: a block's, and the next block's if that is asked for."""
        ahead = self.tiles.ahead
        return axis.block * (2 if ahead and ahead.group == axis.group else 1)

    def evenness(self, side: Axis, among: list[Access]) -> Var:
        """Flags at each panel's first cell: is it whole, and within one run of these accesses?"""
        flags = self.code.scratch("even", FLAG.dtype, side.block, zeroed=False)
        self._evenness.append((side, among, flags))
        return flags

    def _run_length(self, axis: Axis, among: list[Access]) -> Value:
        steps = [strides.steps_of(access, self.tensors[access.name]) for access in among]
        return self.code.number(strides.run_length(axis, steps, self.nest.extents))

    def list_offsets(self, axis: Axis, first: Value, count: Value, stop: Value) -> Value:
        """Fill an axis's tables for a block, unless they hold it. Gives their length."""
        code, group, cells = self.code, axis.group, count
        users = [access for access in self.everything if (access, group) in self.tables]
        if self._reach(axis) > axis.block:
            cells = code.let("count", op("min", op("add", count, count), op("sub", stop, first)))
        with flow.only_if(code, test("ne", self._listed[axis], first)):
            done, run = code.declare("p", ZERO), self._run_length(axis, users)
            with code.inside(Scope()) as each_run:
                cell = code.let("cell", op("add", first, done))
                left = op("min", op("sub", run, op("mod", cell, run)), op("sub", cells, done))
                length = code.let("length", left)
                self._bind_place(axis, cell)
                starts = [code.let("start", self._offset(access, group)) for access in users]
                with flow.each(code, ZERO, length) as place:
                    for access, start in zip(users, starts, strict=True):
                        offset = op("add", start, op("mul", place, self.step(access, group[-1])))
                        entry = element(self.tables[access, group], op("add", done, place))
                        code.emit(Store(entry, offset))
                code.emit(increased(done, length))
            code.emit(While(test("lt", done, cells), tuple(each_run.statements)))
            if axis is self.tiles.rows:
                tables = [self.tables[access, group] for access in users]
                last = [code.let("last", element(table, op("sub", cells, ONE))) for table in tables]
                with flow.each(code, cells, op("add", cells, number(MARGIN))) as place:
                    code.emit(*map(Store, (element(table, place) for table in tables), last))
            self._flag_panels(axis, first, count)
            code.emit(Assign(self._listed[axis], first))
        return cells

    def _flag_panels(self, axis: Axis, first: Value, count: Value) -> None:
        code, size = self.code, number(axis.panel)
        for _, among, flags in (wanted for wanted in self._evenness if wanted[0] is axis):
            run = self._run_length(axis, among)
            within = code.declare("p", op("mod", first, run))
            with flow.each(code, ZERO, count, axis.panel) as panel:
                code.emit(increased(within, size))
                whole = test("le", op("add", panel, size), count)
                code.emit(Store(element(flags, panel), test("and", test("le", within, run), whole)))
                with flow.only_if(code, test("ge", within, run)):
                    code.emit(Assign(within, op("mod", within, run)))

    def _bind_place(self, axis: Axis, cell: Value) -> None:
        if not axis.run:
            self.bind_cell(axis.group, cell)
            return
        *others, last = axis.group
        run = self.code.number(axis.run)
        low, cell = op("mod", cell, run), self.code.let("cell", op("floordiv", cell, run))
        count = fold("mul", map(self.extent, others))
        self.bind(last, op("add", op("mul", op("floordiv", cell, count), run), low))
        self.bind_cell(others, self.code.let("cell", op("mod", cell, count)))

    def _offset(self, access: Access, group: Group) -> Value:
        moved = (op("mul", self.code.index(i), self.step(access, i)) for i in group)
        return fold("add", [ZERO, *moved])

    @contextmanager
    def at_cell(self, axis: Axis, place: Value, width: int = 0) -> Iterator[Scope]:
        """A scope in which an axis is at one cell of its block, or at `width` cells in lanes."""
        group = axis.group
        scope = Scope(dict.fromkeys(group, place), dict.fromkeys(group if width else (), width))
        with self.code.inside(scope):
            yield scope
        self.code.emit(*scope.statements)

    def origin(self, access: Access) -> Var:
        """The access's buffer, moved to the present cell of the batch."""
        code, batch = self.code, self.product.batch
        with code.at(code.depth_of(access.free.intersection(batch))) as scope:
            if ("origin", access) not in scope.known:
                axes = zip(access.subscripts, self.mode_strides(access.name), strict=True)
                fixed = [op("mul", number(s), stride) for s, stride in axes if isinstance(s, int)]
                moved = self._offset(access, tuple(i for i in batch if i in access.free))
                scope.known["origin", access] = code.shifted(
                    self.buffer(access.name), fold("add", [moved, *fixed])
                )
            found: Var = scope.known["origin", access]
            return found

    def entry(self, access: Access, axis: Axis, cell: Value) -> Value:
        """An axis's part of an access's offset, at a cell of its block."""
        table = self.tables.get((access, axis.group))
        return element(table, cell) if table else ZERO

    def _bound_entry(self, access: Access, axis: Axis) -> Value:
        """The same, read once where the axis is bound."""
        code, group = self.code, axis.group
        if (access, group) not in self.tables:
            return ZERO
        with code.at(code.depth_of(frozenset(group))) as scope:
            if (access, group) not in scope.known:
                entry = self.entry(access, axis, code.index(group[0]))
                scope.known[access, group] = code.let("offset", entry)
            found: Value = scope.known[access, group]
            return found

    def dense_element(self, access: Access) -> Load:
        buffer, (index, width) = self.origin(access), self.code.lanes(access.free)
        offset = fold("add", [self._bound_entry(access, axis) for axis in self.axes])
        step = next((self.step(access, a.group[-1]) for a in self.axes if index in a.group), ONE)
        return Load(buffer, offset, Type(buffer.type.dtype, width), None if step == ONE else step)
