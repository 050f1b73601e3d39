"""A scalar loop: the levels that drive it, and those in which its coordinate must be found too."""

import math
from collections import Counter
from collections.abc import Mapping

from tcompiler.ir.absence import presence_clauses
from tcompiler.ir.expr import Access, Apply, Expr, Reduce, accesses, walk
from tcompiler.lazy import remembered
from tcompiler.planner import traffic
from tcompiler.planner.cursors import Cursor, Cursors
from tcompiler.planner.loop import Find, Loop, Required
from tcompiler.planner.problem import Problem, Unit
from tcompiler.planner.results import suits_dense_scratch
from tcompiler.storage.statistics import count_cells

# A map pays if it is asked this often for each coordinate that is put in it.
_READS_TO_MAP = 1.5
_MOST_UNROLLED = 8

# A set of accesses, in the order that they are written.
Needs = dict[Access, None]


def scalar_loop(
    problem: Problem, cursors: Cursors, unit: Unit, expr: Expr, around: Mapping[Unit, Loop]
) -> Loop:
    """The loop over `unit` around `expr`. `around` has every loop that encloses it, and more."""
    cells = count_cells(problem.extents[index] for index in unit)
    if not cursors.formats:
        return Loop(unit, trips=cells)
    # A sum that does not use an inner loop's indices is taken outside that loop.
    used = expr.free | problem.destination.target.free
    around = {other: loop for other, loop in around.items() if not used.isdisjoint(other)}
    cover = cursors.cover(expr, unit, problem.extents) or []
    needed, terms = _sparse_needs(problem, expr)
    if not cover:
        in_block = any(unit == a.along(f.block).subscripts[:1] for a, f in cursors.formats.items())
        unrolled = in_block and 0 < cells <= _MOST_UNROLLED and _is_innermost(cursors, unit, expr)
        required = _searched(cursors, unit, needed, [])
        return Loop(unit, trips=cells, unrolled=unrolled, required=required)
    if len(cover) > 1:
        trips = min(sum(_length(cursors, cursor, around) for cursor in cover), cells)
        drivers = tuple(cursor.access for cursor in cover)
        uses = Counter(accesses(expr))
        fellows = tuple(_fellows(cursors, unit, a, terms[a]) * (uses[a] == 1) for a in drivers)
        required = _searched(cursors, unit, needed, [])
        return Loop(unit, drivers, trips=trips, required=required, fellows=fellows)

    (driver,) = cover
    offers = (cursors.offer(access, unit) for access in needed if access != driver.access)
    others = [cursor for cursor in offers if cursor]
    if any(cursors.formats[c.access].tiling for c in (driver, *others)):
        others = []
    trips = _matches(problem, cursors, [driver, *others], around)
    find = Find.MERGE
    if others and (walked := _beside_maps(problem, cursors, unit, expr, [driver, *others], around)):
        find, others = Find.MAP, [cursor for cursor in (driver, *others) if cursor != walked]
        driver = walked
    required = (
        *(Required(c.access, c.depth, find, _length(cursors, c, around)) for c in others),
        *_searched(cursors, unit, needed, [driver, *others]),
    )
    offered = _length(cursors, driver, around)
    fetches, drivers = _far_rows(problem, cursors, unit, needed, driver), (driver.access,)
    return Loop(unit, drivers, trips=trips, required=required, fetches=fetches, offered=offered)


def _far_rows(
    problem: Problem, cursors: Cursors, unit: Unit, needed: list[Access], driver: Cursor
) -> tuple[Required, ...]:
    """The levels under dense roots that this loop's coordinates select, in no order."""
    cache, found = traffic.usable_caches(problem.setting.machine.processor)[1], []
    for access in needed if driver.depth or len(unit) > 1 else ():
        format, counts = cursors.formats[access], cursors.counts[access]
        selected = format.levels[0].dense and access.subscripts[format.order[0]] == unit[-1]
        large = selected and traffic.tensor_bytes(problem.tensor(access), format) > cache
        if large and not format.levels[1].dense:
            found.append(Required(access, 1, length=counts[2] / max(counts[1], 1)))
    return tuple(found)


def _is_innermost(cursors: Cursors, unit: Unit, expr: Expr) -> bool:
    indices = frozenset().union(*(node.free for node in walk(expr)))
    return all(cursors.depth_of((index,)) <= cursors.depth_of(unit) for index in indices)


def _matches(
    problem: Problem, cursors: Cursors, levels: list[Cursor], around: Mapping[Unit, Loop]
) -> float:
    """The shortest level's length, less what lies on coordinates that another operand never has.

    The coordinates that one operand uses are taken to be among those of any that uses more.
    """
    used = []
    for cursor in levels:
        statistics = problem.tensor(cursor.access).statistics
        assert statistics is not None
        modes = cursors.formats[cursor.access].spine[cursor.depth].modes
        used.append(max(statistics.distinct(modes), 1.0) if len(levels) > 1 else 1.0)
    lengths = (_length(cursors, cursor, around) for cursor in levels)
    return min(length * min(used) / own for length, own in zip(lengths, used, strict=True))


def _length(cursors: Cursors, cursor: Cursor, around: Mapping[Unit, Loop]) -> float:
    spine, counts = cursors.formats[cursor.access].spine, cursors.counts[cursor.access]
    found = 1.0
    for depth, level in enumerate(spine[: cursor.depth]):
        # A level that is looked up for every coordinate is often not there.
        loop = around.get(tuple(str(cursor.access.subscripts[mode]) for mode in level.modes))
        if loop and not loop.drivers:
            found *= counts[depth + 1] / max(counts[depth] * loop.trips, 1)
    return max(cursor.fan_out * found, cursors.busy_fan_out(cursor, around.values()))


@remembered
def _sparse_needs(problem: Problem, expr: Expr) -> tuple[list[Access], dict[Access, Needs]]:
    terms: dict[Access, Needs] = {}
    return [access for access in _needed(problem, expr, terms) if access in problem.sparse], terms


def _needed(problem: Problem, expr: Expr, terms: dict[Access, Needs]) -> Needs:
    """The accesses without any one of which `expr` is absent.

    For each access, `terms` receives the needs of the largest part of `expr` that needs it.
    """
    match expr:
        case Access():
            needs = {expr: None}
        case Reduce(op="prod") if not all(problem.extents[i] for i in expr.indices):
            needs = {}
        case Apply():
            args = [_needed(problem, arg, terms) for arg in expr.args]
            first, *rest = ({a: None for n in c for a in args[n]} for c in presence_clauses(expr))
            needs = {a: None for a in first if all(a in clause for clause in rest)}
        case _:
            needs = _needed(problem, expr.children[0], terms) if expr.children else {}
    terms.update(dict.fromkeys(needs, needs))
    return needs


def _deepest_compressed(cursors: Cursors, access: Access, depths: range) -> list[Required]:
    spine = cursors.formats[access].spine
    return [Required(access, depth) for depth in depths if not spine[depth].dense][-1:]


def _searched(
    cursors: Cursors, unit: Unit, needed: list[Access], walked: list[Cursor]
) -> tuple[Required, ...]:
    """The needed levels that this loop's index selects, and that it does not walk."""
    known = [(cursor.access, cursor.depth) for cursor in walked]
    levels = (_deepest_compressed(cursors, a, cursors.known_levels(a, unit)[1]) for a in needed)
    return tuple(
        level for found in levels for level in found if (level.access, level.depth) not in known
    )


def _fellows(cursors: Cursors, unit: Unit, driver: Access, term: Needs) -> tuple[Required, ...]:
    """The levels, known outside this loop, whose absence annihilates the term of `driver`."""
    fellows = (access for access in term if access != driver and access in cursors.formats)
    levels = (_deepest_compressed(cursors, a, cursors.known_levels(a, unit)[0]) for a in fellows)
    return tuple(level for found in levels for level in found)


def _beside_maps(
    problem: Problem,
    cursors: Cursors,
    unit: Unit,
    expr: Expr,
    levels: list[Cursor],
    around: Mapping[Unit, Loop],
) -> Cursor | None:
    """The level to walk, if all the others stay the same for long enough to repay a map."""
    depth, innermost = cursors.depth_of(unit), _is_innermost(cursors, unit, expr)
    if len(unit) > 1 or not innermost or not suits_dense_scratch(problem, problem.extents[unit[0]]):
        return None
    walked = max(levels, key=cursors.starts_within)
    trips = {cursors.depth_of(loop.indices): loop.trips for loop in around.values()}
    for cursor in (cursor for cursor in levels if cursor != walked):
        between = range(int(cursors.starts_within(cursor)) + 1, depth)
        reads = math.prod(trips.get(n, 1.0) for n in between) * walked.fan_out
        if not between or reads < _READS_TO_MAP * cursor.fan_out:
            return None
    return walked
