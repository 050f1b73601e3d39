"""Counting through the sorted tuples of a symmetric result's indices.

Columns are counted as the result stores them, the smallest coordinate fastest. Rows are counted
with their smallest slowest, so that each has at least as many columns as the one before it.
"""

from collections.abc import Sequence

from tcompiler.loops.builder import ONE, ZERO, Builder, increased, number, op, test
from tcompiler.loops.ir import Value, While


def tuples_below(coordinate: Value, length: int) -> Value:
    """How many sorted tuples have only smaller coordinates: what it adds to a packed place."""
    count = coordinate
    for n in range(1, length):
        count = op("floordiv", op("mul", count, op("add", coordinate, number(n))), number(n + 1))
    return count


def first_of_run(
    code: Builder, cell: Value, length: int, extent: Value, smallest_fastest: bool
) -> tuple[Sequence[Value], Value]:
    """A cell's coordinates, the fastest last; and for how many cells only that one moves."""
    last = op("sub", extent, ONE)
    if not smallest_fastest:
        # This order is the other one backwards, with each coordinate mirrored.
        cell = op("sub", op("sub", tuples_below(extent, length), ONE), cell)
    found = list[Value]()
    for rank in range(length, 1, -1):
        cell, coordinate = code.let("cell", cell), code.declare("p", ZERO)
        passed = test("le", tuples_below(op("add", coordinate, ONE), rank), cell)
        code.emit(While(passed, (increased(coordinate),)))
        cell = op("sub", cell, tuples_below(coordinate, rank))
        found.append(coordinate)
    fastest = code.let("p", cell)
    if smallest_fastest:
        return [*found, fastest], op("sub", op("add", [last, *found][-1], ONE), fastest)
    return [code.let("p", op("sub", last, x)) for x in (*found, fastest)], op("add", fastest, ONE)
