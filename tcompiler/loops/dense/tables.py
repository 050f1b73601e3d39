"""Finding elements through tables of offsets, so that any group of indices acts as one."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np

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
from tcompiler.loops.ir import INDEX, Assign, For, If, Load, Store, Type, Value, Var, While
from tcompiler.planner.dense import strides
from tcompiler.planner.dense.mapping import Group, Tiles
from tcompiler.planner.plan import Nest, Tensor

# A table repeats its last offset this often, for the tiles that reach or look past a block's end.
MARGIN = 32


class Tables(Addressing):
    """A scope binds all the indices of a group to one value: their cell's place in its block."""

    def __init__(self, nest: Nest, tensors: Mapping[str, Tensor], builder: Builder) -> None:
        super().__init__(nest, tensors, builder)
        assert nest.contraction is not None
        self.product = product = nest.contraction
        tiles = product.method
        assert isinstance(tiles, Tiles)
        self.blocks = {
            product.rows: tiles.row_block,
            product.columns: tiles.column_block,
            product.depth: tiles.depth_block,
        }
        self.everything = list(dict.fromkeys([*accesses(nest.body), nest.target]))
        self.tables = {
            (access, group): builder.scratch(
                "offsets", np.dtype(np.int64), size + MARGIN, zeroed=False
            )
            for group, size in self.blocks.items()
            for access in self.everything
            if not access.free.isdisjoint(group)
        }
        self._listed = {group: builder.declare("listed", number(-1)) for group in self.blocks}

    def run_length(self, group: Group, among: list[Access]) -> Value:
        """For how many cells on end these accesses move by equal steps."""
        steps = [strides.steps_of(access, self.tensors[access.name]) for access in among]
        return self.code.number(
            strides.size(strides.run_of(group, steps, self.nest.extents), self.nest.extents)
        )

    def list_offsets(self, group: Group, first: Value, count: Value) -> None:
        """Fill the group's tables for a block, unless it is the one that they hold."""
        code, users = self.code, [a for a in self.everything if (a, group) in self.tables]
        run = self.run_length(group, users)
        with code.inside(Scope()) as listing:
            done = code.declare("p", ZERO)
            with code.inside(Scope()) as each_run:
                cell = code.let("cell", op("add", first, done))
                left = op("min", op("sub", run, op("mod", cell, run)), op("sub", count, done))
                length, place = code.let("length", left), code.variable("p", INDEX)
                self.bind_cell(group, cell)
                stores = []
                for access in users:
                    start = code.let("start", self._offset(access, group))
                    offset = op("add", start, op("mul", place, self.step(access, group[-1])))
                    stores.append(
                        Store(element(self.tables[access, group], op("add", done, place)), offset)
                    )
                code.emit(For(place, ZERO, length, 1, tuple(stores)))
                code.emit(increased(done, length))
            code.emit(While(test("lt", done, count), tuple(each_run.statements)))
            if group == self.product.rows:
                tables = [self.tables[access, group] for access in users]
                last = [code.let("last", element(table, op("sub", count, ONE))) for table in tables]
                stores = [Store(element(t, place), x) for t, x in zip(tables, last, strict=True)]
                code.emit(For(place, count, op("add", count, number(MARGIN)), 1, tuple(stores)))
            code.emit(Assign(self._listed[group], first))
        code.emit(If(test("ne", self._listed[group], first), tuple(listing.statements)))

    def _offset(self, access: Access, group: Group) -> Value:
        moved = (op("mul", self.code.index(i), self.step(access, i)) for i in group)
        return fold("add", [ZERO, *moved])

    @contextmanager
    def at_cell(self, group: Group, place: Value, width: int = 0) -> Iterator[Scope]:
        """A scope in which a group is at one cell of its block, or at `width` cells in lanes."""
        scope = Scope(dict.fromkeys(group, place), dict.fromkeys(group if width else (), width))
        with self.code.inside(scope):
            yield scope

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

    def offset(self, access: Access, group: Group) -> Value:
        """A group's part of an offset, read where the group is bound."""
        code = self.code
        if (access, group) not in self.tables:
            return ZERO
        with code.at(code.depth_of(frozenset(group))) as scope:
            if (access, group) not in scope.known:
                entry = element(self.tables[access, group], code.index(group[0]))
                scope.known[access, group] = code.let("offset", entry)
            found: Value = scope.known[access, group]
            return found

    def dense_element(self, access: Access) -> Load:
        buffer, width = self.origin(access), self.code.lanes(access.free)[1]
        offset = fold("add", [self.offset(access, group) for group in self.blocks])
        step = self.step(access, self.product.columns[-1]) if width else ONE
        return Load(buffer, offset, Type(buffer.type.dtype, width), None if step == ONE else step)
