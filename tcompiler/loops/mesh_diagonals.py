"""A stage whose entries are themselves the lanes. They lie in jagged diagonals.

Each operand that entries share is first gathered into a column. The terms are then computed all at
once, and each diagonal of them is added to the start of the result.
"""

from tcompiler.ir.expr import Access
from tcompiler.loops.ir import FLAG, Assign, For, If, Load, Op, Statement, Store, Type, Value, Var
from tcompiler.loops.mesh_nest import REAL, RESULT, SCRATCH, SHORT, Nest, Placed, short
from tcompiler.planner.mesh.layout import ENTRIES, Kind, Piece

DIAGONAL = Var("diagonal", SHORT)

# A turn of a loop costs more than the gather of one element.
_UNROLLED = 8


class Diagonals(Nest):
    def open_loops(self) -> None:
        self.lanes = Type(REAL.dtype, self.layout.partition.entries)
        self.gathered = [access for access in self.stage.reads if self.layout.grid.is_table(access)]
        for access in self.gathered:
            self.stores[self.pieces[Kind.VALUES, access][1]] = self._column(access)

    def body(self) -> tuple[Statement, ...]:
        scalar, vector = self._product(self._factors())
        assert vector is not None
        terms: Value
        if self.gathered and isinstance(vector.value, Op):
            self._store(terms := self._column(self.gathered[0]), vector.value)
        else:
            terms = self._stored(vector)
        assert isinstance(terms, Load)
        factor = scalar and self._at(scalar, 1)

        first, count, rows = Var("first", SHORT), Var("count", SHORT), Var("rows", self.lanes)
        start = Op("add", (terms.offset, first), SHORT) if terms.offset != short(0) else first
        some = Op("first", (Load(terms.buffer, start, self.lanes), count), self.lanes)
        added = Op("fma", (some, factor, rows), self.lanes) if factor else None
        adding = (
            Assign(rows, Op("first", (Load(RESULT, short(0), self.lanes), count), self.lanes)),
            Store(Load(rows, short(0), self.lanes), added or Op("add", (rows, some), self.lanes)),
            Assign(first, Op("add", (first, count), SHORT)),
        )
        each = (
            Assign(count, Load(self.pieces[Kind.LENGTHS, ENTRIES][1], DIAGONAL, SHORT)),
            If(Op("gt", (count, short(0)), FLAG), adding),
        )
        loop = For(DIAGONAL, short(0), short(self.layout.diagonals), 1, each)
        return (self._cleared(), *self._gathers(), *self.blocks[0], Assign(first, short(0)), loop)

    def _column(self, access: Access) -> Load:
        return Load(SCRATCH, short(self.gathered.index(access) * self.lanes.lanes), self.lanes)

    def _element(self, piece: Piece, buffer: Var) -> Placed:
        if buffer in self.stores:
            return Placed(self.stores[buffer])
        return Placed(Load(buffer, short(0), self.lanes if piece.dims else REAL))

    def _gathers(self) -> list[Statement]:
        """Of padding too, whose terms are never added."""
        entries, entry = self.lanes.lanes, Var("entry", SHORT)
        looped = entries - entries % _UNROLLED if entries >= 2 * _UNROLLED else 0
        found: list[Statement] = []
        if looped and self.gathered:
            turn = self._gather(entry)
            for n in range(1, _UNROLLED):
                at = self._fresh("at", SHORT)
                turn += [Assign(at, Op("add", (entry, short(n)), SHORT)), *self._gather(at)]
            found.append(For(entry, short(0), short(looped), _UNROLLED, tuple(turn)))
        return found + [store for n in range(looped, entries) for store in self._gather(short(n))]

    def _gather(self, entry: Value) -> list[Statement]:
        stores: list[Statement] = []
        for number, access in enumerate(self.gathered):
            place = Load(self.pieces[Kind.PLACES, access][1], entry, SHORT)
            at = Op("add", (entry, self._column(access).offset), SHORT) if number else entry
            element = Load(self.pieces[Kind.VALUES, access][1], place, REAL)
            stores.append(Store(Load(SCRATCH, at, REAL), element))
        return stores
