"""The price of compiling a nest, and nests that are quick to compile.

A few kernels are worth any wait. A large network has a kernel for each of its many steps, and most
of them run for microseconds, so there the time to compile is part of the price. So it is where the
caller knows how often a kernel will run.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

from tcompiler.ir.expr import Expr, Reduce, accesses
from tcompiler.planner.cost import Priced
from tcompiler.planner.dense.mapping import Blas, Tiles
from tcompiler.planner.plan import Nest
from tcompiler.planner.problem import Choice, Problem, Unit
from tcompiler.records import replace

# A statement of more indices has many steps. Steps of few have few shapes, and so share kernels.
_MANY_INDICES, _FEW_INDICES = 24, 4
_CALLS_THAT_SHARE = 300
# Seconds to compile, measured on one machine.
_KERNEL, _SUBSCRIPT, _LOOP, _PAIR_OF_LOOPS = 0.04, 0.007, 0.02, 0.01
_TILES, _TILED_SUBSCRIPT = 0.8, 0.05
_BLAS = 0.1
# Seconds to run: a joined loop divides its counter for each index but one.
_DIVISION = 5e-9
_LOOPS_LEFT_APART = (0, 2, 5)


def counts_compiling(problem: Problem) -> bool:
    many = len(problem.extents) > _MANY_INDICES and len(problem.owners) > _FEW_INDICES
    return many and not (problem.can_be_absent or problem.destination.sparse)


def share_of_compiling(problem: Problem, what: Nest | Tiles | Blas | None) -> float:
    """A call's, in seconds, if the number of calls is known. Sparse nests are all about alike."""
    lifetime = problem.setting.lifetime
    if lifetime is None or problem.can_be_absent:
        return 0.0
    if isinstance(what, Nest):
        return _seconds_to_compile(what) / lifetime
    subscripts = sum(len(a.subscripts) for a in (problem.destination.target, *problem.accesses))
    tiles = _TILES + _TILED_SUBSCRIPT * subscripts
    return (tiles if isinstance(what, Tiles) else _BLAS) / lifetime


def joined_choices(problem: Problem, units: Sequence[Unit]) -> Iterator[Choice]:
    """The result's indices in one loop and each sum's in another, but for a few innermost."""
    results = problem.destination.target.free
    groups: dict[int, list[str]] = {-1: []}
    for index in itertools.chain(*units):
        groups.setdefault(-1 if index in results else problem.owners[index], []).append(index)
    outer, *sums = groups.values()
    for outside, inside in itertools.product(_LOOPS_LEFT_APART, repeat=2):
        inner = (unit for group in sums for unit in _joined(group, inside))
        yield Choice((*_joined(outer, outside), *inner))


def _joined(indices: list[str], apart: int) -> list[Unit]:
    together = max(len(indices) - apart, 0)
    return [tuple(indices[:together])] * bool(together) + [(i,) for i in indices[together:]]


def with_compiling(priced: Priced) -> Priced:
    """`priced` with the time to take joined loops apart, and a call's share of compiling."""
    nest = priced.draft.nest
    dividing = 0.0 if nest.contraction else _divisions(nest) * _DIVISION / nest.split.threads
    total = priced.total + dividing + _seconds_to_compile(nest) / _CALLS_THAT_SHARE
    cost = replace(priced.cost, seconds=priced.cost.seconds + dividing)
    return replace(priced, cost=cost, total=total)


def is_brief(priced: Priced) -> bool:
    """Whether no gain in speed could pay for compiling a few more loops."""
    return priced.cost.seconds < 8 * _LOOP / _CALLS_THAT_SHARE


def _seconds_to_compile(nest: Nest) -> float:
    subscripts = sum(len(access.subscripts) for access in (nest.target, *accesses(nest.body)))
    if nest.contraction and isinstance(nest.contraction.method, Tiles):
        return _TILES + _TILED_SUBSCRIPT * subscripts
    loops = sum(1 + len(loop.widths) for loop in nest.loops)
    return _KERNEL + _SUBSCRIPT * subscripts + _LOOP * loops + _PAIR_OF_LOOPS * math.comb(loops, 2)


def _divisions(nest: Nest) -> float:
    def within(expr: Expr) -> float:
        inside = sum(map(within, expr.children))
        if isinstance(expr, Reduce):
            return nest.inner[expr.indices].trips * (len(expr.indices) - 1 + inside)
        return inside

    runs = [math.prod(x.trips for x in nest.outer[:n]) for n in range(len(nest.outer) + 1)]
    outer = sum(n * (len(loop.indices) - 1) for n, loop in zip(runs[1:], nest.outer, strict=True))
    return outer + runs[-1] * within(nest.body)
