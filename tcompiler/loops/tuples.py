"""Sorted tuples of coordinates: their places along a packed axis, and their orderings."""

from collections.abc import Callable, Sequence

from tcompiler.ir.expr import Access, Orderings, Subscript
from tcompiler.loops.builder import (
    ONE,
    ZERO,
    Builder,
    cast,
    element,
    fold,
    increased,
    number,
    op,
    test,
)
from tcompiler.loops.ir import INDEX, For, Statement, Store, Type, Value, Var
from tcompiler.planner.plan import Nest


class Tuples:
    """Each part of an answer is computed in the outermost loop that can."""

    def __init__(self, nest: Nest, code: Builder, value_of: Callable[[Subscript], Value]) -> None:
        self.code, self.value_of, self.flat = code, value_of, nest.flat
        self.at_most: dict[Subscript, tuple[str, ...]] = {
            x.indices[0]: x.at_most for x in nest.loops
        }

    def place(self, subscripts: Sequence[Subscript], extent: int) -> Value:
        """The sorted coordinates i0 <= i1 <= ... are at the sum of C(ik + k, k + 1)."""
        if subscripts[0] in self.flat:
            return fold("add", map(self.value_of, subscripts))
        ordered = self._sorted(sorted(subscripts, key=self._depth))
        terms = [(self._term(value, k, extent, at), at) for k, (value, at) in enumerate(ordered)]
        total: Value = ZERO
        for term, at in sorted(terms, key=lambda pair: pair[1]):
            total = self._let("place", op("add", total, term), at)
        return total

    def _depth(self, subscript: Subscript) -> int:
        return self.code.depth_of(Access("", (subscript,)).free)

    def _let(self, stem: str, value: Value, depth: int) -> Value:
        with self.code.at(depth) as scope:
            if value not in scope.known:
                scope.known[value] = self.code.let(stem, value)
            found: Value = scope.known[value]
            return found

    def _sorted(self, subscripts: Sequence[Subscript]) -> list[tuple[Value, int]]:
        """The coordinates in ascending order, each with the depth at which it is known.

        Each in turn is put among the earlier ones, with no comparison that the loops settle.
        """
        row: list[tuple[Value, int]] = []
        for count, subscript in enumerate(subscripts):
            new, depth = self.value_of(subscript), self._depth(subscript)
            above = (subscript, *self.at_most.get(subscript, ()))
            # At least so many of the largest stay where they are.
            staying = sum(earlier in above for earlier in subscripts[:count])
            moving, row = row[: count - staying], row[count - staying :]
            for value, _ in reversed(moving):
                row.insert(0, (self._let("sorted", op("max", value, new), depth), depth))
                new = self._let("sorted", op("min", value, new), depth)
            row.insert(0, (new, depth))
        return row

    def _term(self, coordinate: Value, k: int, extent: int, depth: int) -> Value:
        if k == 0:
            return coordinate
        if k == 1:
            twice = op("mul", coordinate, op("add", coordinate, ONE))
            return self._let("place", op("halved", twice), depth)
        return self._let("place", element(self._table(k, extent), coordinate), depth)

    def _table(self, k: int, extent: int) -> Var:
        """C(i + k, k + 1) for each coordinate, which is a running sum of the table before it."""
        code, key = self.code, ("binomials", k, extent)
        with code.at(0) as top:
            if key not in top.known:
                i = code.variable("p", INDEX)
                if k == 2:
                    step = op("halved", op("mul", i, op("add", i, ONE)))
                else:
                    step = element(self._table(k - 1, extent), i)
                table = top.known[key] = code.scratch(
                    "binomials", INDEX.dtype, extent, zeroed=False
                )
                total = code.declare("total", ZERO)
                body: list[Statement] = [increased(total, step), Store(element(table, i), total)]
                code.emit(For(i, ZERO, code.number(extent), 1, tuple(body)))
            found: Var = top.known[key]
            return found

    def orderings(self, node: Orderings) -> Value:
        """How many tuples sort to the present one of a chain. Only equal neighbours repeat."""
        order = sorted(node.indices, key=self._depth)
        # The count so far, and the length of the last run of equal coordinates.
        values: tuple[Value, Value] = (ONE, ONE)
        for place in range(1, len(order)):
            outside, here = (self._depth(index) for index in order[place - 1 : place + 1])
            kind = Type(node.dtype) if place == len(order) - 1 else INDEX
            apart = self._let("orderings", op("mul", values[0], number(place + 1)), outside)
            longer = self._let("run", op("add", values[1], ONE), outside)
            counts = (op("floordiv", apart, longer), apart)
            same = test("eq", *map(self.value_of, order[place - 1 : place + 1]))
            chosen = (self._let("orderings", cast(n, kind), outside) for n in counts)
            values = (
                self._let("orderings", op("select", same, *chosen), here),
                self._let("run", op("select", same, longer, ONE), here),
            )
        return values[0]
