"""How a nest writes its result: as a dense array, on an operand's pattern, or on a new one."""

import math
from collections.abc import Mapping

from tcompiler.ir.expr import Access, Reduce, type_of, walk
from tcompiler.ir.open_extents import Open
from tcompiler.planner.loop import Write
from tcompiler.planner.plan import Nest
from tcompiler.planner.problem import Problem
from tcompiler.planner.tensors import Tensor
from tcompiler.records import replace
from tcompiler.storage.formats import Format, Level, coo
from tcompiler.storage.statistics import Projected, Statistics, count_cells, occupied

# A dense array for each thread may have this many cells for each entry that the nest handles.
_CELLS_AN_ENTRY = 4
_ALWAYS_SMALL_CELLS = 4096
_MOST_CELLS = 1 << 30


def with_result(
    problem: Problem, nest: Nest, formats: Mapping[Access, Format]
) -> tuple[Nest, Tensor] | None:
    """`nest` with its way of writing settled, and its result; None if it cannot write one."""
    destination = problem.destination
    if not destination.sparse:
        return replace(nest, continues=destination.continues), problem.dense_result
    if not destination.packed and (shared := _shared_pattern(problem, nest, formats)):
        return replace(nest, pattern=problem.sparse[0]), shared
    return _new_pattern(problem, nest)


def suits_dense_scratch(problem: Problem, cells: float, entries: float = 0.0) -> bool:
    """Whether clearing `cells` for each thread is little beside the operands and `entries`."""
    held = (problem.tensor(access).statistics for access in problem.sparse)
    entries += sum(statistics.entries for statistics in held if statistics)
    allowed = _CELLS_AN_ENTRY * entries / problem.setting.machine.threads + _ALWAYS_SMALL_CELLS
    return 0 < cells <= min(allowed, _MOST_CELLS)


def _shared_pattern(
    problem: Problem, nest: Nest, formats: Mapping[Access, Format]
) -> Tensor | None:
    """The result, if it has one leaf for each node of some level of the only sparse operand."""
    target = nest.target
    if len(problem.sparse) != 1 or len(problem.can_be_absent) != 1 or not problem.may_factor:
        return None
    access = problem.sparse[0]
    if not (access.is_plain and target.is_plain):
        return None
    if any(isinstance(node, Reduce) and node.op == "prod" for node in walk(nest.body)):
        return None
    spine = formats[access].spine
    walked = [loop for loop in nest.outer if not loop.widths]
    levels: list[Level] = []
    for level, loop in zip(spine, walked, strict=False):
        indices = tuple(access.subscripts[mode] for mode in level.modes)
        if indices != loop.indices or not target.free.issuperset(indices):
            break
        if not level.dense and not loop.drivers:
            return None
        levels.append(Level(tuple(map(target.subscripts.index, indices)), level.dense))
    below = {access.subscripts[mode] for level in spine[len(levels) :] for mode in level.modes}
    if not levels or levels[-1].dense or below & target.free:
        return None
    shared = {mode for level in levels for mode in level.modes}
    in_lanes = {loop.indices[0] for loop in nest.outer if loop.widths}
    block = [mode for mode in range(len(target.subscripts)) if mode not in shared]
    block.sort(key=lambda mode: target.subscripts[mode] in in_lanes)
    format = Format((*levels, *(Level((mode,), dense=True) for mode in block)))
    origin = [
        access.subscripts.index(index) if mode in shared else None
        for mode, index in enumerate(target.subscripts)
    ]
    shape, base = problem.destination.shape, problem.tensor(access).statistics
    assert base is not None
    statistics = Projected(shape, base, origin)
    return Tensor(shape, type_of(problem.expr), format=format, statistics=statistics)


def contributions(nest: Nest, result: Tensor) -> float:
    """About how often the outer loops reach a leaf of a new pattern, if nothing is absent."""
    assert result.format is not None
    block = nest.target.along(result.format.block).free
    return math.prod(loop.trips for loop in nest.outer if block.isdisjoint(loop.indices))


def _new_pattern(problem: Problem, nest: Nest) -> tuple[Nest, Tensor] | None:
    shape, target = problem.destination.shape, nest.target
    block = _block(problem, nest)
    loops = [loop for loop in nest.outer if loop.indices[0] not in block]
    if any(loop.widths for loop in loops):
        return None
    trips, rows = (math.prod(loop.trips for loop in part) for part in (loops, nest.ordered))
    row_cells = count_cells(nest.extents[index] for index in nest.collected)
    if not target.is_plain:
        write, leaves = Write.SORT, min(trips, count_cells(shape))
    elif nest.write is Write.STORE:
        write, leaves = Write.APPEND, trips
    else:
        # Nothing bounds a product of open extents.
        bounded = sum(isinstance(nest.extents[index], Open) for index in nest.collected) < 2
        fits = bounded and suits_dense_scratch(problem, row_cells, trips)
        write = Write.COLLECT if fits else Write.SORT
        leaves = rows * occupied(row_cells, trips / rows) if rows else 0.0
    if write is Write.SORT:
        format = coo(range(len(shape)))
    else:
        walked = [i for loop in loops for i in loop.indices if i in target.subscripts]
        spine, dense = ([*map(target.subscripts.index, part)] for part in (walked, block))
        levels = [Level(tuple(spine))]
        if len(spine) == 2 and not block and _visits_every_row(nest):
            levels = [Level((spine[0],), dense=True), Level((spine[1],))]
        format = Format((*levels, *(Level((mode,), dense=True) for mode in dense)))
    listed = [mode for mode in range(len(shape)) if mode not in format.block]
    leaves = min(leaves * problem.setting.machine.caution, count_cells(shape[m] for m in listed))
    statistics = Statistics(tuple(shape[mode] for mode in listed), leaves)
    if block:
        origin = [listed.index(mode) if mode in listed else None for mode in range(len(shape))]
        statistics = Projected(shape, statistics, origin)
    result = Tensor(shape, type_of(problem.expr), format=format, statistics=statistics)
    return replace(nest, write=write), result


def _block(problem: Problem, nest: Nest) -> list[str]:
    """The innermost result indices, along which every listed leaf is dense. Lanes come last."""
    varying = nest.target.along(problem.varying_modes or ()).free
    if not varying or nest.write is not Write.STORE or not nest.target.is_plain:
        return []
    if problem.destination.packed:
        return []
    loops = [loop for loop in nest.outer if loop.whole]
    for loop in reversed(nest.outer):
        if loop.whole or loop.drivers or not varying.isdisjoint(loop.indices):
            break
        loops.insert(0, loop)
    loops.sort(key=lambda loop: bool(loop.widths))
    return [index for loop in loops for index in loop.indices]


def _visits_every_row(nest: Nest) -> bool:
    first = nest.ordered[:1]
    return any(len(x.indices) == 1 and not (x.drivers or x.required) for x in first)
