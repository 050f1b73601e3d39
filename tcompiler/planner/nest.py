"""From a choice to the nest that it means, if it is a legal one."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tcompiler.ir.expr import Access, Expr, Reduce, type_of, walk
from tcompiler.planner.arrange import Arrangement
from tcompiler.planner.cursors import Cursors
from tcompiler.planner.partition import split_nest
from tcompiler.planner.plan import MAX_LOOP_DEPTH, Loop, Nest, Tensor, Write, row_major
from tcompiler.planner.problem import Choice, Problem, Unit
from tcompiler.storage.formats import Format, Level, coo
from tcompiler.storage.statistics import Projected, Statistics, count_cells

# Below this many trips, the loop that mops up after interleaved sums costs more than they save.
_TRIPS_TO_INTERLEAVE = 8


@dataclass(frozen=True)
class Draft:
    """A nest whose sparse operands are still to be converted to `formats`."""

    problem: Problem
    choice: Choice
    nest: Nest
    formats: Mapping[Access, Format]
    result: Tensor


def draft(problem: Problem, choice: Choice, widths: Mapping[str, tuple[int, ...]]) -> Draft | None:
    for unit in (unit for unit in choice.units if len(unit) > 1):
        if len({problem.owners[index] for index in unit}) > 1 or choice.lanes.intersection(unit):
            return None
    whole = frozenset(i for i in choice.lanes if widths[i] == (problem.extents[i],))
    arranged = Arrangement(problem, choice, whole)
    if max(arranged.depths.values(), default=0) > MAX_LOOP_DEPTH:
        return None
    destination, body = problem.destination, arranged.body
    nodes = list(walk(body))
    if len(choice.lanes) > 1:
        stored = destination.target.free | body.free
        if any(len(free & choice.lanes) > 1 for free in (stored, *(n.free for n in nodes))):
            return None
    cursors = Cursors(arranged)
    loops: dict[Unit, Loop] = {}
    scopes = [(unit, body) for unit in arranged.outer]
    for unit, expr in scopes + [(n.indices, n.body) for n in nodes if isinstance(n, Reduce)]:
        if unit[0] in choice.lanes:
            panels = -(-problem.extents[unit[0]] // widths[unit[0]][0])
            loops[unit] = Loop(unit, (), widths[unit[0]], unit[0] in whole, panels)
        else:
            loops[unit] = _scalar_loop(problem, cursors, unit, expr, loops)
    for node in nodes:
        if isinstance(node, Reduce) and _gains_by_interleaving(node, loops, choice):
            loops[node.indices] = replace(loops[node.indices], interleave=4)
    if not all(_can_be_read(access, format, loops) for access, format in cursors.formats.items()):
        return None

    outer = tuple(loops.pop(unit) for unit in arranged.outer)
    tiled = any(format.tiling for format in cursors.formats.values())
    sums = any(not destination.target.free.issuperset(loop.indices) for loop in outer)
    if problem.scaled and (sums or tiled):
        return None
    write = Write.ADD if sums or tiled or destination.continues else Write.STORE
    nest = Nest(destination.target, body, outer, loops, problem.extents, write)
    if not destination.sparse:
        nest, result = replace(nest, continues=destination.continues), _dense_result(problem)
    elif shared := _shared_pattern(problem, nest, cursors.formats):
        nest, result = replace(nest, pattern=problem.sparse[0]), shared
    elif choice.lanes & destination.target.free:
        return None
    else:
        nest, result = replace(nest, write=Write.APPEND), _listed_result(problem, nest)
    split = split_nest(problem, nest, cursors.formats, choice.lead)
    if tiled and (destination.sparse or split.access != choice.lead or not split.owned):
        return None
    return Draft(problem, choice, replace(nest, split=split), cursors.formats, result)


def _scalar_loop(
    problem: Problem, cursors: Cursors, unit: Unit, expr: Expr, around: Mapping[Unit, Loop]
) -> Loop:
    cells = count_cells(problem.extents[index] for index in unit)
    cover = cursors.cover(expr, unit, problem.extents)
    if cover is None:
        return Loop(unit, trips=cells)
    trips = 0.0
    for cursor in cover:
        spine, counts = cursors.formats[cursor.access].spine, cursors.counts[cursor.access]
        found = 1.0
        for depth, level in enumerate(spine[: cursor.depth]):
            # A level that is looked up for every coordinate is often not there.
            loop = around.get(tuple(str(cursor.access.subscripts[mode]) for mode in level.modes))
            if loop and not loop.drivers:
                found *= counts[depth + 1] / max(counts[depth] * loop.trips, 1)
        trips += cursor.fan_out * found
    drivers = tuple(cursor.access for cursor in cover)
    return Loop(unit, drivers, trips=min(trips, cells) if len(cover) > 1 else trips)


def _gains_by_interleaving(node: Reduce, loops: Mapping[Unit, Loop], choice: Choice) -> bool:
    loop = loops[node.indices]
    plain = node.op == "sum" and type_of(node).kind == "f" and not node.body.free & choice.lanes
    innermost = not any(isinstance(part, Reduce) for part in walk(node.body))
    long = len(loop.drivers) == 1 and loop.trips >= _TRIPS_TO_INTERLEAVE
    return plain and long and innermost


def _can_be_read(access: Access, format: Format, loops: Mapping[Unit, Loop]) -> bool:
    """A level of several modes, or with repeated coordinates, can be walked but not searched."""
    for depth, level in enumerate(format.spine):
        if len(level.modes) > 1 or (format.tiling and depth == 0):
            loop = loops.get(tuple(str(access.subscripts[mode]) for mode in level.modes))
            if loop is None or loop.drivers != (access,):
                return False
    return True


def _dense_result(problem: Problem) -> Tensor:
    destination = problem.destination
    mask = problem.varying_modes if destination.masked else None
    strides = destination.strides or row_major(destination.shape)
    return Tensor(destination.shape, type_of(problem.expr), strides, mask=mask)


def _shared_pattern(
    problem: Problem, nest: Nest, formats: Mapping[Access, Format]
) -> Tensor | None:
    """The result, if it has one leaf for each node of some level of the only sparse operand."""
    target = nest.target
    can_be_absent = [a for a in problem.accesses if problem.tensor(a).varying_modes is not None]
    if len(problem.sparse) != 1 or len(can_be_absent) != 1 or not problem.may_factor:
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


def listed_entries(nest: Nest) -> float:
    """At most about how many entries the outer loops list."""
    entries = 1.0
    for loop in nest.outer:
        entries *= loop.trips
    return entries


def _listed_result(problem: Problem, nest: Nest) -> Tensor:
    shape, subscripts = problem.destination.shape, nest.target.subscripts
    order = list(range(len(shape)))
    if nest.write is Write.STORE and nest.target.is_plain:
        bound = [index for loop in nest.outer for index in loop.indices]
        order.sort(key=lambda mode: bound.index(str(subscripts[mode])))
    statistics = Statistics(shape, min(listed_entries(nest), count_cells(shape)))
    return Tensor(shape, type_of(problem.expr), format=coo(order), statistics=statistics)
