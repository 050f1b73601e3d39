"""The loops and branches that tiled code is written with."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tcompiler.loops.builder import ONE, ZERO, Builder, Scope, op
from tcompiler.loops.ir import INDEX, For, If, Value, Var


@contextmanager
def each(code: Builder, start: Value, stop: Value, step: int = 1, stem: str = "p") -> Iterator[Var]:
    counter = code.variable(stem, INDEX)
    with code.inside(Scope()) as scope:
        yield counter
    code.emit(For(counter, start, stop, step, tuple(scope.statements)))


@contextmanager
def only_if(code: Builder, flag: Value) -> Iterator[None]:
    with code.inside(Scope()) as scope:
        yield
    code.emit(If(flag, tuple(scope.statements)))


@contextmanager
def pieces(code: Builder, start: Value, stop: Value, size: int) -> Iterator[tuple[Value, Value]]:
    """A loop over pieces of a range: where each starts, and how long it is."""
    most = code.number(size)
    count = op("floordiv", op("add", op("sub", stop, start), op("sub", most, ONE)), most)
    with each(code, ZERO, count, stem="block") as piece:
        first = code.let("first", op("add", start, op("mul", piece, most)))
        yield first, code.let("count", op("min", most, op("sub", stop, first)))


def across(
    code: Builder,
    cells: tuple[Value, Value],
    width: int,
    even: Value | None,
    body: Callable[[Value, int], None],
) -> None:
    """A panel in `width` lanes where `even` holds, and otherwise cell by cell."""
    start, end = cells
    if even:
        even = code.let("even", even)
        with only_if(code, even):
            body(start, width)
        start = code.let("start", op("select", even, end, start))
    with each(code, start, end, stem="cell") as cell:
        body(cell, 0)
