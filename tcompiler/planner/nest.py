"""From a choice to the nest that it means, if it is a legal one."""

from collections.abc import Mapping

from tcompiler.ir.expr import Access, Reduce, type_of, walk
from tcompiler.planner import chains
from tcompiler.planner.arrange import Arrangement
from tcompiler.planner.cursors import Cursors
from tcompiler.planner.intersections import scalar_loop
from tcompiler.planner.loop import MAX_LOOP_DEPTH, Loop, Write
from tcompiler.planner.partition import split_nest
from tcompiler.planner.plan import Nest
from tcompiler.planner.problem import Choice, Problem, Unit
from tcompiler.planner.results import with_result
from tcompiler.planner.tensors import Tensor
from tcompiler.records import record, replace
from tcompiler.storage.formats import Format

# Below this many trips, the loop that mops up after interleaved sums costs more than they save.
_TRIPS_TO_INTERLEAVE = 8


@record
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
    if (bounds := chains.bounds(problem, choice, arranged.depths)) is None:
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
            loops[unit] = scalar_loop(problem, cursors, unit, expr, loops)
        if len(unit) == 1 and problem.is_idle(unit[0]):
            loops[unit] = replace(loops[unit], unrolled=True)
        elif unit[0] in bounds:
            loops[unit] = chains.bounded(loops[unit], bounds[unit[0]], problem.extents[unit[0]])
    for node in nodes:
        if isinstance(node, Reduce) and _gains_by_interleaving(node, loops, choice):
            loops[node.indices] = replace(loops[node.indices], interleave=4)
    if not all(_can_be_read(access, format, loops) for access, format in cursors.formats.items()):
        return None

    outer = tuple(loops.pop(unit) for unit in arranged.outer)
    tiled = any(format.tiling for format in cursors.formats.values())
    sums = any(not destination.target.free.issuperset(loop.indices) for loop in outer)
    if (problem.scaled and (sums or tiled)) or (tiled and bounds):
        return None
    # A slice of a scatter starts from zeros, and its places may still repeat.
    adds = destination.continues or bool(destination.target.children)
    write = Write.ADD if sums or tiled or adds else Write.STORE
    nest = Nest(destination.target, body, outer, loops, problem.extents, write, flat=problem.flat)
    if not (written := with_result(problem, nest, cursors.formats)):
        return None
    nest, result = written
    split = split_nest(problem, nest, result, cursors.formats, choice.lead)
    if tiled and (destination.sparse or split.access != choice.lead or not split.owned):
        return None
    return Draft(problem, choice, replace(nest, split=split), cursors.formats, result)


def _gains_by_interleaving(node: Reduce, loops: Mapping[Unit, Loop], choice: Choice) -> bool:
    loop = loops[node.indices]
    plain = node.op == "sum" and type_of(node).kind == "f" and not node.body.free & choice.lanes
    innermost = not any(isinstance(part, Reduce) for part in walk(node.body))
    long = len(loop.drivers) == 1 and not loop.required and loop.trips >= _TRIPS_TO_INTERLEAVE
    return plain and long and innermost


def _can_be_read(access: Access, format: Format, loops: Mapping[Unit, Loop]) -> bool:
    """A level of several modes, or with repeated coordinates, can be walked but not searched."""
    for depth, level in enumerate(format.spine):
        if len(level.modes) > 1 or (format.tiling and depth == 0):
            loop = loops.get(tuple(str(access.subscripts[mode]) for mode in level.modes))
            if loop is None or (format.tiling and loop.drivers != (access,)):
                return False
            if access not in (*loop.drivers, *(other.access for other in loop.intersected)):
                return False
    return True
