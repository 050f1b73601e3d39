"""How a nest reads its sparse operands: the format of each, and which of them drive each loop."""

import bisect
import itertools
from collections.abc import Iterable, Mapping

from tcompiler.ir.absence import presence_clauses
from tcompiler.ir.expr import Access, Apply, Expr, Reduce, Subscript
from tcompiler.ir.open_extents import Open
from tcompiler.lazy import remembered
from tcompiler.planner.arrange import Arrangement, depth_of
from tcompiler.planner.loop import Loop
from tcompiler.planner.problem import ONLY_MEMORY_COUNTS, Problem, Unit
from tcompiler.planner.tensors import Tensor
from tcompiler.records import record
from tcompiler.storage.formats import Format, Level
from tcompiler.storage.statistics import count_cells, occupied

_KEY_BITS = 62


@remembered
def level_counts(tensor: Tensor, format: Format) -> list[float]:
    """One, for the whole tensor, then about how many nodes each level of `format` has."""
    assert tensor.statistics is not None
    counts, modes = [1.0], list[int]()
    for level in format.spine:
        modes += level.modes
        if level.dense:
            count = counts[-1] * tensor.shape[level.modes[0]]
        else:
            count = tensor.statistics.distinct(modes)
        if format.tiling and format.tiling.mode not in modes:
            tiles = -(-tensor.shape[format.tiling.mode] >> format.tiling.shift)
            count = max(count, occupied(count * tiles, tensor.statistics.entries))
        counts.append(count)
    return counts


def with_dense_levels(format: Format, tensor: Tensor, most: int = 1) -> Format:
    """`format` with up to `most` leading levels made dense, as far as that is not much larger."""
    assert tensor.statistics is not None
    levels, cells = list(format.levels), 1
    for depth, level in enumerate(() if format.tiling else format.spine[:-1][:most]):
        cells *= tensor.shape[level.modes[0]]
        # An export's plan for vast extents is chosen by each alone, and not by their product.
        unbounded = depth > 0 and isinstance(cells, Open)
        if len(level.modes) > 1 or unbounded or cells > 2 * tensor.statistics.entries:
            break
        levels[depth] = Level(level.modes, dense=True)
    return Format(tuple(levels), format.tiling)


def can_merge(problem: Problem, access: Access, unit: Unit) -> bool:
    """Whether `access` could list a unit of several indices in one level, with a word as key."""
    listed = access.along(problem.tensor(access).varying_modes or ()).subscripts
    extents = [problem.extents[index] for index in unit]
    return (
        len(unit) > 1
        and all(listed.count(index) == access.subscripts.count(index) == 1 for index in unit)
        and not any(isinstance(extent, Open) for extent in extents)
        and sum(extent.bit_length() for extent in extents) <= _KEY_BITS
    )


@record
class Cursor:
    """A compressed level that a loop could walk."""

    access: Access
    depth: int
    fan_out: float


class Cursors:
    """The sparse accesses of an arranged nest."""

    def __init__(self, arrangement: Arrangement) -> None:
        self._arrangement, self._problem = arrangement, arrangement.problem
        self.formats = {access: self._format(access) for access in self._problem.sparse}
        self.counts = {a: level_counts(self._problem.tensor(a), f) for a, f in self.formats.items()}
        self._offers: dict[tuple[Access, Unit], Cursor] = {}
        for access, format in self.formats.items():
            seen: set[Subscript] = set()
            counts = self.counts[access]
            for depth, level in enumerate(format.spine):
                unit = tuple(access.subscripts[mode] for mode in level.modes)
                names = tuple(s for s in unit if isinstance(s, str) and s not in seen)
                in_turn = all(self._known_at(s) < self._known_at(unit[0]) for s in seen)
                if names == unit and not level.dense and in_turn:
                    fan_out = counts[depth + 1] / max(counts[depth], 1)
                    self._offers[access, names] = Cursor(access, depth, fan_out)
                seen.update(unit)

    def _known_at(self, subscript: Subscript) -> float:
        """The loop depth at which a subscript's value is known."""
        depths = self._arrangement.depths
        if isinstance(subscript, Access):
            return depth_of(subscript.free, depths) + 0.5
        return depths[subscript] if isinstance(subscript, str) else -1

    def known_levels(self, access: Access, unit: Unit) -> tuple[range, range]:
        """The levels whose nodes are known outside the loop over `unit`, and only within it."""
        depth = self._arrangement.depths[unit[0]]
        times = self._levels_known_at(access)
        before, after = bisect.bisect_left(times, depth), bisect.bisect_left(times, depth + 1)
        return range(before), range(before, after)

    @remembered
    def _levels_known_at(self, access: Access) -> list[float]:
        spine = self.formats[access].spine
        own = (max(self._known_at(access.subscripts[m]) for m in level.modes) for level in spine)
        return list(itertools.accumulate(own, max))

    def offer(self, access: Access, unit: Unit) -> Cursor | None:
        return self._offers.get((access, unit))

    def starts_within(self, cursor: Cursor) -> float:
        """The depth of the loop in which the parent of a cursor's level becomes known."""
        above = self.formats[cursor.access].spine[: cursor.depth]
        subscripts = (cursor.access.subscripts[mode] for level in above for mode in level.modes)
        return max([0, *map(self._known_at, subscripts)])

    def busy_fan_out(self, cursor: Cursor, around: Iterable[Loop]) -> float:
        """The mean length of rows that are walked for each entry of another operand that shares
        their coordinate: long rows are then often walked the most."""
        access, root = cursor.access, self.formats[cursor.access].levels[0].modes
        index = access.subscripts[root[0]]
        if cursor.depth != 1 or len(root) > 1:
            return 0.0
        for loop in (loop for loop in around if len(loop.drivers) == 1):
            (driver,) = loop.drivers
            reached = [driver.subscripts[mode] for mode in self.formats[driver].order]
            reached = reached[: reached.index(loop.indices[-1]) + 1]
            if index in reached and len(reached) > 1:
                mode = driver.subscripts.index(index)
                break
        else:
            return 0.0
        ours, theirs = (self._problem.tensor(a).statistics for a in (access, driver))
        assert ours is not None
        assert theirs is not None
        longest = count_cells(ours.shape[m] for m in self.formats[access].levels[1].modes)
        return min(self.counts[access][2] * ours.meeting_chance(root[0], theirs, mode), longest)

    def depth_of(self, unit: Unit) -> int:
        return self._arrangement.depths[unit[0]]

    def _follows_loops(self, access: Access, format: Format) -> bool:
        times = [self._known_at(access.subscripts[m]) for lv in format.spine for m in lv.modes]
        return times == sorted(times)

    def _format(self, access: Access) -> Format:
        choice, tensor = self._arrangement.choice, self._problem.tensor(access)
        assert tensor.format is not None
        if access == choice.lead and choice.format and self._follows_loops(access, choice.format):
            return choice.format
        merged = [u for u in choice.units if choice.merges and can_merge(self._problem, access, u)]
        for held in () if merged else tensor.walkable:
            searchable = len(held.levels) == len(tensor.shape) and not held.tiling
            if searchable and self._follows_loops(access, held):
                return held
        if self._problem.setting.byte_price >= ONLY_MEMORY_COUNTS:
            # Against the order of its levels, it can be searched for every element.
            held = tensor.format
            if held in tensor.walkable and len(held.levels) == len(tensor.shape):
                return held
        tree = self._tree(access, tensor.format, merged)
        if merged and tree in tensor.walkable:
            return tree
        # What the lead operand's loops select is found at once in a dense level.
        given = choice.lead.free if choice.lead and access != choice.lead else frozenset()
        selected = itertools.takewhile(lambda m: access.subscripts[m] in given, tree.order)
        return with_dense_levels(tree, tensor, max(len([*selected]), 1))

    def _tree(self, access: Access, held: Format, merged: list[Unit]) -> Format:
        """Compressed levels in the order of the loops: one for each mode, or `merged` unit."""
        groups = [tuple(map(access.subscripts.index, unit)) for unit in merged]
        taken = {*held.block, *itertools.chain(*groups)}
        groups += [(mode,) for mode in held.order if mode not in taken]
        groups.sort(key=lambda modes: self._known_at(access.subscripts[modes[0]]))
        return Format((*map(Level, groups), *(Level((mode,), dense=True) for mode in held.block)))

    def cover(self, expr: Expr, unit: Unit, extents: Mapping[str, int]) -> list[Cursor] | None:
        """The cheapest cursors such that `expr` is absent wherever all of them are."""
        if expr.free.isdisjoint(unit):
            return None
        match expr:
            case Access():
                return [found] if (found := self._offers.get((expr, unit))) else None
            case Reduce(op="prod") if not all(extents[index] for index in expr.indices):
                return None
            case Apply():
                covers = [self.cover(arg, unit, extents) for arg in expr.args]
                union: dict[Cursor, None] = {}
                for clause in presence_clauses(expr):
                    options = [cover for n in clause if (cover := covers[n])]
                    if not options:
                        return None
                    union |= dict.fromkeys(min(options, key=lambda c: sum(x.fan_out for x in c)))
                return list(union)
        return self.cover(expr.children[0], unit, extents) if expr.children else None
