"""The coordinates of a loop's indices as one integer, which orders nodes as their level does."""

from collections.abc import Sequence
from typing import NamedTuple

from tcompiler.ir.expr import Access
from tcompiler.loops.addressing import Addressing
from tcompiler.loops.builder import ONE, fold, op
from tcompiler.loops.ir import INDEX, Assign, Op, Statement, Value, Var


class Cursor(NamedTuple):
    """A range of one level's nodes."""

    access: Access
    depth: int
    start: Value
    stop: Value

    @property
    def length(self) -> Value:
        return op("sub", self.stop, self.start)


class Keys:
    """Each index has a field of bits, the first the highest. A lone index is its own key."""

    def __init__(self, where: Addressing, indices: tuple[str, ...]) -> None:
        self.where, self.code, self.indices = where, where.code, indices
        widths = [where.nest.extents[index].bit_length() for index in indices[1:]]
        self._shifts = [self.code.number(sum(widths[n:])) for n in range(len(widths))]
        self._masks = [self.code.number((1 << width) - 1) for width in widths]

    def _joined(self, coordinates: Sequence[Value]) -> Value:
        fields = (op("left", *pair) for pair in zip(coordinates, self._shifts, strict=False))
        return fold("add", [coordinates[-1], *fields])

    def parts(self, key: Value) -> list[Value]:
        first, *others = [*(op("right", key, shift) for shift in self._shifts), key]
        return [first, *(op("bits", *pair) for pair in zip(others, self._masks, strict=True))]

    def coordinates(self, cursor: Cursor, place: Value) -> list[Value]:
        columns = range(len(self.indices))
        return [self.where.coordinate(cursor.access, cursor.depth, place, n) for n in columns]

    def at(self, cursor: Cursor, place: Value) -> Value:
        return self._joined(self.coordinates(cursor, place))

    def of_cell(self, cell: Value) -> Value:
        """The key of a cell, counted in row-major order. It may be one past the last."""
        coordinates = list[Value]()
        for index in self.indices[:0:-1]:
            extent = op("max", self.where.extent(index), ONE)
            coordinates.insert(0, op("mod", cell, extent))
            cell = op("floordiv", cell, extent)
        return self.code.let("key", self._joined([cell, *coordinates]))

    def bind(self, coordinates: Sequence[Value]) -> None:
        for index, coordinate in zip(self.indices, coordinates, strict=True):
            self.where.bind(index, coordinate)

    def seeking(self, how: str, cursor: Cursor, place: Var, key: Value) -> list[Statement]:
        """Move `place` on to the first node at or after `key`, by "search" or "advance"."""
        statements, stop = list[Statement](), cursor.stop
        for n, wanted in enumerate(self.parts(key)):
            column = self.where.coordinates(cursor.access, cursor.depth, n)
            statements.append(Assign(place, Op(how, (column, place, stop, wanted), INDEX)))
            if n < len(self._shifts):
                past = Op(how, (column, place, stop, op("add", wanted, ONE)), INDEX)
                statements.append(Assign(stop := self.code.variable("stop", INDEX), past))
        return statements

    def between(self, cursor: Cursor, low: Value, high: Value) -> Cursor:
        """The part of a range whose keys are from `low` up to `high`."""
        ends: list[Value] = [cursor.start]
        for stem, key in (("start", low), ("stop", high)):
            ends.append(place := self.code.declare(stem, ends[-1]))
            self.code.emit(*self.seeking("search", cursor, place, key))
        return cursor._replace(start=ends[1], stop=ends[2])
