"""How a nest reads its sparse operands: the format of each, and which of them drive each loop."""

import bisect
import itertools
from collections.abc import Iterable, Mapping

from tcompiler.ir.absence import presence_clauses
from tcompiler.ir.expr import Access, Apply, Expr, Reduce, Subscript
from tcompiler.lazy import remembered
from tcompiler.planner.arrange import Arrangement, depth_of
from tcompiler.planner.loop import Loop
from tcompiler.planner.problem import ONLY_MEMORY_COUNTS, Unit
from tcompiler.planner.tensors import Tensor
from tcompiler.records import record
from tcompiler.storage.formats import Format, Level, csf
from tcompiler.storage.statistics import count_cells, occupied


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


def with_dense_root(format: Format, tensor: Tensor) -> Format | None:
    """`format` with a dense first level, if that is possible and not much larger."""
    assert tensor.statistics is not None
    root, *rest = format.levels
    if len(root.modes) > 1 or len(format.spine) == 1 or format.tiling:
        return None
    small = tensor.shape[root.modes[0]] <= 2 * tensor.statistics.entries
    return Format((Level(root.modes, dense=True), *rest)) if small else None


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
        for held in tensor.walkable:
            searchable = len(held.levels) == len(tensor.shape) and not held.tiling
            if searchable and self._follows_loops(access, held):
                return held
        if self._problem.setting.byte_price >= ONLY_MEMORY_COUNTS:
            # Against the order of its levels, it can be searched for every element.
            held = tensor.format
            if held in tensor.walkable and len(held.levels) == len(tensor.shape):
                return held
        block = tensor.format.block
        spine = [mode for mode in tensor.format.order if mode not in block]
        spine.sort(key=lambda mode: self._known_at(access.subscripts[mode]))
        tree = csf(spine, block)
        return with_dense_root(tree, tensor) or tree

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
