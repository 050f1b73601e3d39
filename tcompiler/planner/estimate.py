"""The time that a drafted nest would take on one thread, loop by loop and access by access."""

import math
import operator
from dataclasses import field
from typing import NamedTuple

from tcompiler.ir.expr import Access, Apply, Cast, Expr, Orderings, Reduce, type_of
from tcompiler.ir.operators import OPERATORS
from tcompiler.native.memory import CACHE_LINE
from tcompiler.planner import traffic
from tcompiler.planner.loop import Find, Loop, Write
from tcompiler.planner.nest import Draft
from tcompiler.planner.packing import can_pack, packed, padded_row
from tcompiler.planner.results import contributions
from tcompiler.planner.tensors import Tensor
from tcompiler.records import record
from tcompiler.storage.formats import Format
from tcompiler.storage.sorting import Key, count_passes
from tcompiler.storage.statistics import count_cells

# Nanoseconds, fitted to MTTKRP in some 270 formats and ranks on one machine. Only ratios matter.
_TRIP = 0.15
_MERGE_STEP = 2.0
_JOINED_COORDINATE = 0.4
_GALLOP_STEP = 2.5
_MAP_STEP = 0.4
_LISTED_LEAF = 0.6
_COLLECTED_TERM = 1.0
_ORDERED_LEAF = 4.0
_COMBINED_TERM = 15.0
_LOOP_START = 0.5
_ADDRESS = 0.06
_REPEATED_UPDATE = 1.2
_MISPREDICTED_EXIT = 3.5
_ADD_LATENCY = 0.3
# A maximum, minimum or product waits longer for its last step than a sum does.
_FOLD_LATENCY = 1.2
_REGISTER_OPERATION = 0.08
_SUM_ACROSS_LANES = 1.0
_SEARCH_STEP = 1.5
_ROW_UPDATE = 0.7
_ORDERED_VISIT = 1.0
_SORTED_COORDINATE = 0.25
_COUNTED_ORDERINGS = 0.8
# The share of exits that are mispredicted, where each loop is one longer than the last.
_CHAINED_EXITS = 0.3
# Rows that straddle cache lines are this much dearer.
_MISALIGNED = 1.5
_MISSES_TO_PREFETCH = 0.15

_DEPTH = operator.attrgetter("depth")


class _Scope(NamedTuple):
    """The inside of a loop, with how often it runs in all."""

    loop: Loop | None
    runs: float
    parallel: bool
    depth: int


def _merge_step(loop: Loop) -> float:
    return _MERGE_STEP + _JOINED_COORDINATE * (len(loop.indices) - 1)


@record(frozen=False)
class Estimate:
    """Nanoseconds inside and outside the loop that threads can share.

    `savings` is what a packed copy of a tensor, with a given mode as its rows, would save.
    """

    draft: Draft
    may_pack: bool
    serial: float = 0.0
    parallel: float = 0.0
    # Clearing or sorting the result.
    finishing: float = 0.0
    flops: float = 0.0
    savings: dict[tuple[str, int], float] = field(default_factory=dict)
    far_rows: list[Access] = field(default_factory=list)
    scopes: dict[str, _Scope] = field(default_factory=dict)
    seen: set[Expr] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.problem, self.nest = self.draft.problem, self.draft.nest
        self.processor = self.problem.setting.machine.processor
        self.top = scope = _Scope(None, 1.0, False, 0)
        for loop in self.nest.outer:
            scope = self.enter(loop, scope)
        self.visit(self.nest.body)
        self.store(scope)

    def charge(self, scope: _Scope, nanoseconds: float) -> None:
        if scope.parallel:
            self.parallel += scope.runs * nanoseconds
        else:
            self.serial += scope.runs * nanoseconds

    def home(self, indices: frozenset[str]) -> _Scope:
        return max(map(self.scopes.__getitem__, indices), key=_DEPTH, default=self.top)

    def enter(self, loop: Loop, scope: _Scope) -> _Scope:
        if loop.whole:
            self.scopes[loop.indices[0]] = _Scope(loop, 1.0, False, 0)
            return scope
        cut = self.nest.split.loops[:1] == (loop,)
        inside = _Scope(loop, scope.runs * loop.trips, scope.parallel or cut, scope.depth + 1)
        self.scopes.update(dict.fromkeys(loop.indices, inside))
        if loop.unrolled:
            return inside
        # The fuller a level, or the closer to one child a node, the more alike its loops are.
        fill = loop.trips / max(count_cells(self.nest.extents[i] for i in loop.indices), 1)
        uneven = bool(loop.drivers) * min(1.0, 1.5 * abs(loop.trips - 1)) * max(1 - fill, 0.0)
        split = self.nest.split
        if loop.at_most and not loop.drivers:
            uneven = _CHAINED_EXITS * max(len(loop.widths), 1)
        if split.by_length and cut:
            self.charge(inside, _ORDERED_VISIT)
        elif split.by_length and loop.drivers == (split.access,):
            uneven /= 4
        self.charge(scope, _LOOP_START + _MISPREDICTED_EXIT * uneven)
        merging = len(loop.drivers) * _merge_step(loop) / 2 * (len(loop.drivers) > 1)
        self.charge(inside, _TRIP + merging)
        if levels := loop.intersected:
            self.intersect(loop, [level.length for level in levels], levels[0].find, scope)
        return inside

    def intersect(self, loop: Loop, others: list[float], find: Find, scope: _Scope) -> None:
        lengths = [loop.offered, *others]
        stepping = loop.offered * _MAP_STEP
        if find is Find.MERGE:
            stepping = sum(lengths) * _merge_step(loop)
        leaps = min(lengths) * math.log2(2 + max(lengths) / max(min(lengths), 1))
        self.charge(scope, min(stepping, leaps * len(lengths) * len(loop.indices) * _GALLOP_STEP))

    def lanes(self, indices: frozenset[str]) -> tuple[str | None, float]:
        """The index among these that runs in lanes, and the mean width of its panels."""
        for index in indices & self.draft.choice.lanes:
            loop = self.scopes[index].loop
            assert loop is not None
            return index, (loop.offered if loop.at_most else self.nest.extents[index]) / loop.trips
        return None, 1.0

    def registers(self, index: str, itemsize: int) -> float:
        """The mean number that a panel takes, where each of a tail's narrow panels takes one."""
        loop, left, count = self.scopes[index].loop, self.nest.extents[index], 0
        assert loop is not None
        if loop.at_most:
            return max(loop.offered / loop.trips * itemsize / self.processor.vector_bytes, 1.0)
        for width in loop.widths:
            panels, left = divmod(left, width)
            count += panels * math.ceil(width * itemsize / self.processor.vector_bytes)
        return count / loop.trips

    def compute(self, scope: _Scope, expr: Expr, scalar_price: float) -> None:
        index, width = self.lanes(expr.free)
        dtype = type_of(expr)
        price = scalar_price * (4 if dtype.kind == "c" else 1)
        if index:
            itemsize = max(type_of(node).itemsize for node in (expr, *expr.children))
            registers = self.registers(index, itemsize)
            price = registers * max(_REGISTER_OPERATION, price * (price > 1))
        self.charge(scope, price)
        self.flops += scope.runs * width * (not isinstance(expr, Cast))

    def visit(self, expr: Expr) -> None:
        if expr in self.seen:
            return
        self.seen.add(expr)
        scope = self.home(expr.free)
        if isinstance(expr, Reduce):
            loop = self.nest.inner[expr.indices]
            inside = self.enter(loop, scope)
            self.visit(expr.body)
            self.flops += inside.runs * self.lanes(expr.body.free)[1]
            if loop.widths:
                self.charge(scope, _SUM_ACROSS_LANES)
            if not loop.whole:
                latency = _ADD_LATENCY if expr.op == "sum" else _FOLD_LATENCY
                self.charge(inside, latency / loop.interleave * min(1.0, loop.trips / 16))
            return
        for child in expr.children:
            self.visit(child)
        if isinstance(expr, Access):
            self.load(expr, scope)
        elif isinstance(expr, Orderings):
            self.charge(scope, _COUNTED_ORDERINGS)
        elif expr.children:
            price = (
                OPERATORS[expr.op].nanoseconds if isinstance(expr, Apply) else _REGISTER_OPERATION
            )
            self.compute(scope, expr, price)

    def load(self, access: Access, scope: _Scope) -> None:
        tensor = self.problem.tensor(access)
        if format := self.draft.formats.get(access):
            known = frozenset[str]()
            for level in format.spine:
                unit = access.along(level.modes)
                home = self.home(known := known | unit.free)
                loop = home.loop or Loop(())
                walked = [*loop.drivers, *(other.access for other in loop.intersected)]
                if not level.dense and access not in walked:
                    # A search for an index that only grows goes on from where it was.
                    resumes = not unit.children and loop.indices == unit.subscripts
                    self.charge(home, _SEARCH_STEP * (2 if resumes else 12))
            self.charge(scope, self.touch_leaves(access, tensor, format))
            return
        price = self.touch(access, tensor, scope) + self.sorting(access, tensor, scope)
        self.charge(scope, price)
        index = self.lanes(access.free)[0]
        if index and self.may_pack and can_pack(self.problem, access, index):
            key = access.name, access.subscripts.index(index)
            saving = price - self.touch(access, packed(tensor, key[1]), scope)
            self.savings[key] = self.savings.get(key, 0.0) + saving * scope.runs

    def sorting(self, access: Access, tensor: Tensor, scope: _Scope) -> float:
        """The price of putting the innermost coordinate among the others of its packed group."""
        if not tensor.packed:
            return 0.0
        loop, price = scope.loop or Loop(()), 0.0
        far = traffic.tensor_bytes(tensor) > traffic.usable_caches(self.processor)[-1] / 2
        for group in map(access.along, tensor.packed):
            if not group.free.isdisjoint(loop.indices) and not group.free <= self.nest.flat:
                unknown = sum(s not in (*loop.indices, *loop.at_most) for s in group.subscripts)
                price += _SORTED_COORDINATE * unknown
                if unknown and far:
                    # Where it is the largest, each step is to another page.
                    price += traffic.gathered(self.processor, 1, lambda _: 0.5) / (unknown + 1)
        return price

    def touch_leaves(self, access: Access, tensor: Tensor, format: Format) -> float:
        """The price of one value of a sparse tensor, or lanes of them, with its coordinates."""
        assert tensor.statistics is not None
        each = tensor.dtype.itemsize + 4 * len(format.spine[-1].modes) * (not format.block)
        footprint = each * tensor.statistics.entries
        return traffic.streamed(self.processor, footprint, each * self.lanes(access.free)[1])

    def touch(self, access: Access, tensor: Tensor, scope: _Scope) -> float:
        """The price of one element or row of a dense tensor."""
        itemsize, size = tensor.dtype.itemsize, traffic.tensor_bytes(tensor)
        steps: dict[object, int] = {}
        for subscript, stride in zip(access.subscripts, tensor.strides, strict=True):
            steps[subscript] = steps.get(subscript, 0) + abs(stride) * itemsize
        index, width = self.lanes(access.free)
        lines, penalty, row = 1.0, 1.0, float(itemsize)
        if index and steps[index] == itemsize:
            row = width * itemsize
            lines = math.ceil(row / CACHE_LINE)
            grain = min(CACHE_LINE, padded_row(math.ceil(width), itemsize) * itemsize)
            if not tensor.aligned or any(step % grain for s, step in steps.items() if s != index):
                # A row with room to spare in its last line seldom spills into another.
                penalty += (_MISALIGNED - 1) * (row / (lines * CACHE_LINE)) ** 5
        elif index:
            lines, row, penalty = width, width * min(steps[index], CACHE_LINE), _MISALIGNED
        floor = _ADDRESS + lines * _REGISTER_OPERATION * penalty
        rows = max(size / (lines * CACHE_LINE), 1.0)
        loop = scope.loop
        if loop is None or loop.whole:
            return floor
        moving = [i for i in loop.indices if i in steps]
        if not moving:
            return penalty * traffic.gathered(self.processor, lines, lambda n: min(1.0, n / rows))
        if not loop.drivers:
            step = row if loop.widths else steps[moving[-1]]
            if (
                index
                and not loop.widths
                and (block := self.touch_block(access, steps, scope, size))
            ):
                return floor + penalty * block
            if step <= max(row, CACHE_LINE):
                # Strided lanes are so many streams, each of which moves on.
                streams = width if index and steps[index] != itemsize and not loop.widths else 1
                return floor + traffic.streamed(self.processor, size, max(step, streams * itemsize))
            kept = min(rows, 4 * loop.trips + 1)
            return penalty * traffic.gathered(self.processor, lines, lambda n: min(0.5, n / kept))
        return floor + penalty * self.touch_by_pattern(access, loop, moving[-1], size, lines)

    def touch_block(
        self, access: Access, steps: dict[object, int], scope: _Scope, size: float
    ) -> float | None:
        """The price of a row of a contiguous block that a sparse operand's coordinates select."""
        loops = {index: self.scopes[index].loop or Loop(()) for index in access.free}
        outer = self.home(frozenset(index for index in loops if loops[index].drivers))
        if outer.loop is None or not access.is_plain:
            return None
        inside = [i for i in loops if loops[i].whole or self.scopes[i].depth > outer.depth]
        block = count_cells(self.nest.extents[i] for i in inside) * min(
            map(steps.__getitem__, inside)
        )
        if not block or max(steps[i] * self.nest.extents[i] for i in inside) > block:
            return None
        moving = [index for index in outer.loop.indices if index in loops][-1]
        fetching = self.touch_by_pattern(access, outer.loop, moving, size, block / CACHE_LINE)
        rows = count_cells(self.nest.extents[i] for i in inside if not loops[i].widths)
        walking = traffic.streamed(self.processor, block, block / max(rows, 1))
        return walking + fetching * outer.runs / max(scope.runs, 1)

    def changes(self, loop: Loop, index: str) -> float:
        """The share of a sparse loop's trips on which one of its indices has a new value."""
        driver = loop.drivers[0]
        order, statistics = self.draft.formats[driver].order, self.problem.tensor(driver).statistics
        assert statistics is not None
        runs, trips = (
            statistics.distinct(order[: order.index(driver.subscripts.index(last)) + 1])
            for last in (index, loop.indices[-1])
        )
        return min(1.0, runs / max(trips, 1))

    def touch_by_pattern(
        self, access: Access, loop: Loop, index: str, size: float, lines: float
    ) -> float:
        """The price of a row that the coordinates of a sparse operand select."""
        driver, rows = loop.drivers[0], max(size / (lines * CACHE_LINE), 1.0)
        format, statistics = self.draft.formats[driver], self.problem.tensor(driver).statistics
        assert statistics is not None
        mode = driver.subscripts.index(index)
        known, changes = format.order[: format.order.index(mode) + 1], self.changes(loop, index)
        extent = max(statistics.shape[mode], 1)
        if len(known) == 1:
            return changes * traffic.streamed(
                self.processor, size, min(size / extent, lines * CACHE_LINE)
            )
        tiling = format.tiling if format.tiling and format.tiling.mode == mode else None

        def hit_rate(kept: float) -> float:
            coordinates = kept * extent / rows
            if tiling and kept < rows:
                threads = self.problem.setting.machine.threads
                first_touches = min(1.0, threads * extent / max(statistics.distinct(known), 1))
                in_tile = min(1.0, coordinates / (1 << tiling.shift)) * (1 - first_touches)
                return max(in_tile, statistics.share_of_busiest(mode, coordinates))
            return statistics.share_of_busiest(mode, coordinates)

        walks_leaves = driver == self.nest.split.access and mode in format.spine[-1].modes
        if (
            walks_leaves
            and changes * traffic.second_level_misses(self.processor, lines, hit_rate)
            > _MISSES_TO_PREFETCH
        ):
            self.far_rows.append(access)
        return changes * traffic.gathered(self.processor, lines, hit_rate)

    def repeats(self, scope: _Scope) -> float:
        """The chance that an update is to the element just updated, and must wait for it."""
        target, loop = self.nest.target, scope.loop
        if loop is None or target.free.isdisjoint(loop.indices):
            return 1.0
        moving = [index for index in loop.indices if index in target.free]
        return 1 - self.changes(loop, moving[-1]) if loop.drivers else 0.0

    def list_entries(self, scope: _Scope, size: float) -> None:
        nest, result = self.nest, self.draft.result
        assert result.statistics is not None
        total, modes = 2 * traffic.streamed(self.processor, size, size), len(result.shape)
        total += contributions(nest, result) * _LISTED_LEAF
        if nest.write is not Write.APPEND:
            self.flops += scope.runs
        if nest.write is Write.SORT:
            passes = count_passes([*map(Key, range(modes))], result.shape)
            self.finishing += traffic.sorting(contributions(nest, result), modes + 1, passes)
            self.finishing += contributions(nest, result) * _COMBINED_TERM
        elif nest.write is Write.COLLECT:
            row = count_cells(nest.extents[i] for i in nest.collected) * result.dtype.itemsize
            missing = traffic.gathered(self.processor, 1, lambda n: min(1.0, n * CACHE_LINE / row))
            self.charge(scope, _COLLECTED_TERM + missing)
            self.finishing += traffic.streamed(self.processor, row, row)
            total += result.statistics.entries * _ORDERED_LEAF
        self.charge(scope._replace(runs=1.0), total)

    def store(self, scope: _Scope) -> None:
        nest, result = self.nest, self.draft.result
        for gather in nest.target.children:
            self.visit(gather)
        size = traffic.tensor_bytes(result)
        if nest.write.lists:
            self.list_entries(scope, size)
            return
        if result.format:
            price = self.touch_leaves(nest.target, result, result.format)
        else:
            price = self.touch(nest.target, result, self.home(nest.target.free))
        if nest.write is Write.ADD:
            self.flops += scope.runs * self.lanes(nest.target.free)[1]
            price += price / 2 + _ROW_UPDATE + _REPEATED_UPDATE * self.repeats(scope)
        self.charge(scope, price)
        if not nest.fills_result and not nest.continues:
            self.finishing += traffic.streamed(self.processor, size, size)
