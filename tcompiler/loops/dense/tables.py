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
from tcompiler.loops.dense import flow, stairs
from tcompiler.loops.ir import FLAG, INDEX, Assign, Load, Store, Type, Value, Var, While
from tcompiler.planner.dense import strides
from tcompiler.planner.dense.mapping import Axis, Group, Tiles
from tcompiler.planner.plan import Nest
from tcompiler.planner.tensors import Tensor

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
            (access, axis.group): self._table("offsets", axis)
            for axis in self.axes
            for access in self.everything
            if not access.free.isdisjoint(axis.group)
        }
        # For each row of a staircase, how many columns it has.
        self.widths = self._table("widths", self.tiles.rows) if self.product.has_stairs else None
        # For each cell of an axis whose runs differ in length, where its run starts.
        self._runs = {a: self._table("runs", a) for a in self.axes if self.product.chained(a.group)}
        self._listed = {axis: builder.declare("listed", number(-1)) for axis in self.axes}
        self._evenness: list[tuple[Axis, list[Access], Var]] = []

    def _table(self, stem: str, axis: Axis) -> Var:
        length = self._reach(axis) + MARGIN + 2 * axis.panel
        return self.code.scratch(stem, INDEX.dtype, length, zeroed=False)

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
        if chained := self.product.chained(axis.group):
            return self.code.number(self.product.cells(chained, self.nest.extents))
        steps = [strides.steps_of(access, self.tensors[access.name]) for access in among]
        return self.code.number(strides.run_length(axis, steps, self.nest.extents))

    def list_offsets(self, axis: Axis, first: Value, count: Value, stop: Value) -> Value:
        """Fill an axis's tables for a block, unless they hold it. Gives their length."""
        code, cells = self.code, count
        if self._reach(axis) > axis.block:
            cells = code.let("count", op("min", op("add", count, count), op("sub", stop, first)))
        with flow.only_if(code, test("ne", self._listed[axis], first)):
            done = code.declare("p", ZERO)
            with code.inside(Scope()) as each_run:
                tables = self._list_run(axis, code.let("cell", op("add", first, done)), done, cells)
            code.emit(While(test("lt", done, cells), tuple(each_run.statements)))
            if axis is self.tiles.rows:
                last = [code.let("last", element(table, op("sub", cells, ONE))) for table in tables]
                with flow.each(code, cells, op("add", cells, number(MARGIN))) as place:
                    code.emit(*map(Store, (element(table, place) for table in tables), last))
            self._flag_panels(axis, first, count)
            code.emit(Assign(self._listed[axis], first))
        return cells

    def _list_run(self, axis: Axis, cell: Value, done: Var, cells: Value) -> list[Var]:
        """List the cells for which only the last index moves. Gives the tables that it writes."""
        code, group = self.code, axis.group
        users = [access for access in self.everything if (access, group) in self.tables]
        length = self._bind_run(axis, cell, self._run_length(axis, users))
        length = code.let("length", op("min", length, op("sub", cells, done)))
        starts = [code.let("start", self._offset(access, group)) for access in users]
        entries: dict[Var, Value] = {}
        with flow.each(code, ZERO, length) as place:
            for access, start in zip(users, starts, strict=True):
                moved = op("mul", place, self.step(access, group[-1]))
                entries[self.tables[access, group]] = op("add", start, moved)
            if axis in self._runs:
                entries |= self._chained_entries(axis, place) | {self._runs[axis]: done}
            at = op("add", done, place)
            code.emit(*(Store(element(table, at), entry) for table, entry in entries.items()))
        code.emit(increased(done, length))
        return [*entries]

    def _chained_entries(self, axis: Axis, place: Value) -> dict[Var, Value]:
        """The entries, so far into a run, that do not move by equal steps."""
        target, group = self.nest.target, axis.group
        chain = next(chain for chain in self.product.chains if group[-1] in chain)
        at = {index: self.code.index(index) for index in group}
        at[group[-1]] = self.code.let("p", op("add", at[group[-1]], place))
        terms = (
            stairs.tuples_below(at[i], chain.index(i) + 1) if i in chain else at[i] for i in group
        )
        moved = (
            op("mul", term, self.step(target, i)) for term, i in zip(terms, group, strict=True)
        )
        entries = {self.tables[target, group]: fold("add", moved)}
        if self.widths and axis is self.tiles.rows:
            bound = op("add", at[group[0]], ONE)
            entries[self.widths] = stairs.tuples_below(bound, len(self.product.columns))
        return entries

    def _flag_panels(self, axis: Axis, first: Value, count: Value) -> None:
        code, size = self.code, number(axis.panel)
        for _, among, flags in (wanted for wanted in self._evenness if wanted[0] is axis):
            moving = {access for access in among if (access, axis.group) in self.tables}
            run = self._run_length(axis, among)
            within = code.declare("p", op("mod", first, run))
            with flow.each(code, ZERO, count, axis.panel) as panel:
                code.emit(increased(within, size))
                even, end = test("le", within, run), op("add", panel, size)
                if (runs := self._runs.get(axis)) and moving != {self.nest.target}:
                    even = test("le", element(runs, op("sub", end, ONE)), panel)
                code.emit(Store(element(flags, panel), test("and", test("le", end, count), even)))
                with flow.only_if(code, test("ge", within, run)):
                    code.emit(Assign(within, op("mod", within, run)))

    def _bind_run(self, axis: Axis, cell: Value, run: Value) -> Value:
        """Bind an axis's indices to a cell's coordinates. Gives the cells left of its run."""
        code, group, chained = self.code, axis.group, self.product.chained(axis.group)
        low = code.let("p", op("mod", cell, run))
        if chained:
            if others := group[: -len(chained)]:
                self.bind_cell(others, code.let("cell", op("floordiv", cell, run)))
            extent, stored = self.extent(group[-1]), axis is self.tiles.columns
            coordinates, left = stairs.first_of_run(code, low, len(chained), extent, stored)
            for index, coordinate in zip(chained, coordinates, strict=True):
                self.bind(index, coordinate)
            return left
        if axis.run:
            cell = code.let("cell", op("floordiv", cell, run))
            count = fold("mul", map(self.extent, group[:-1]))
            self.bind(group[-1], op("add", op("mul", op("floordiv", cell, count), run), low))
            self.bind_cell(group[:-1], code.let("cell", op("mod", cell, count)))
        else:
            self.bind_cell(group, cell)
        return op("sub", run, low)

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
