"""What a contraction in register tiles costs, in nanoseconds for one member of its batch."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from tcompiler.ir.expr import Access, Apply, Expr, accesses, type_of, walk
from tcompiler.ir.operators import OPERATORS
from tcompiler.lazy import remembered
from tcompiler.native.memory import CACHE_LINE
from tcompiler.planner.dense import strides
from tcompiler.planner.dense.candidate import Candidate, Cut, fused_steps
from tcompiler.planner.dense.forms import Form, largest
from tcompiler.planner.dense.mapping import Axis, Group, Packing, Tiles
from tcompiler.planner.dense.strides import Steps
from tcompiler.planner.lanes import has_vector_form
from tcompiler.records import replace
from tcompiler.storage.packing import packed_size

# Two units with a latency of four need this many sums to keep busy, and a few more to be sure.
_SUMS_TO_HIDE_LATENCY, _SUMS_TO_BE_SURE = 8, 12
# The share of a wait for memory that is left when the lines were asked for in good time.
_LEFT_AFTER_ASKING = 0.4
_HIDING_DEPTH = 160
# The addresses of more rows than this are read from the stack at each step.
_ROWS_IN_REGISTERS, _SPILLED_ROW = 6, 0.1

_TILE_START, _PANEL_START, _BLOCK_START = 4.0, 1.5, 120.0
_VECTOR_MOVE, _STRIDED_MOVE, _SCALAR_MOVE = 0.3, 0.28, 0.7
_TABLE_ENTRY, _TABLE_RUN = 0.3, 6.0
# A line that is read again: from the first cache, the second, or further.
_LINE_AGAIN = (0.0, 0.5, 2.0)
_STREAMED_LINE = 1.9
# The least time between lines of the right block, when they come from the second cache.
_PANEL_LINE = 0.7


class Prices:
    def __init__(self, form: Form) -> None:
        self.form, self.extents, product = form, form.problem.extents, form.product
        self.processor, dtype = form.problem.setting.machine.processor, type_of(form.whole)
        self.itemsize, self.lanes = dtype.itemsize, self.processor.vector_bytes // dtype.itemsize
        self.packed_bytes = self.itemsize * (1 + (dtype.kind == "c"))
        groups = (product.batch, product.rows, product.columns, product.depth)
        self.batches, self.m, self.n, self.k = map(form.size, groups)
        self.filled = form.size(product.rows + product.columns) / self.m / self.n
        self._power = _power(form)
        self.left, self.right = (largest(form, side) for side in (product.left, product.right))
        self.left_steps, self.right_steps = form.steps(self.left), form.steps(self.right)
        self._steps = {
            side: [*map(form.steps, accesses(side))] for side in (product.left, product.right)
        }
        finish = [] if form.is_bare else _around(form.body(product), product.total)
        self.finishes_in_lanes = _in_lanes([product.total, *finish], product.columns)
        self._finishing = _operations(finish) / (self.lanes if self.finishes_in_lanes else 1)
        # The most that one order of the columns can save in traffic.
        tensors = ((form.problem.tensor(self.right), self.k), (form.result, self.m))
        self.leeway = self.n * sum(
            count * strides.element_price(self.processor, tensor, CACHE_LINE)
            for tensor, count in tensors
        )

    @remembered
    def in_lanes(self, factor: Expr, group: Group) -> bool:
        return _in_lanes(walk(factor), group)

    def block(self, *parts: tuple[Axis, float]) -> dict[str, float]:
        found: dict[str, float] = {}
        for axis, cells in parts:
            found |= strides.covered(axis, cells, self.extents)
        return found

    def reuse(self, axis: Axis, steps: Steps) -> float:
        """After how many cells a tensor's line is met again."""
        cells = 1
        for index, base in strides.places(axis, self.extents):
            if base > 1 and 0 < abs(steps.get(index, 0)) * self.itemsize < CACHE_LINE:
                return cells
            cells *= base
        return math.inf

    def whole_share(self, side: Axis, tensors: Sequence[Steps]) -> float:
        """The share of the cells whose panel lies within one run of these tensors."""
        run, panel = self._run(side, tensors), side.panel
        if run == self.form.size(side.group):
            return run // panel * panel / run
        return (run - panel + math.gcd(run, panel)) / run if run >= panel else 0.0

    def _run(self, axis: Axis, tensors: Sequence[Steps]) -> int:
        """The runs of a chain's tuples are of every length, but the result has them end to end."""
        if not (chained := self.form.product.chained(axis.group)):
            return strides.run_length(axis, tensors, self.extents)
        tuples = self.form.size(chained)
        stored = len(tensors) == 1 and tensors[0] is self.form.result_steps
        return tuples if stored else tuples // self.form.size(chained[1:]) | (len(chained) > 1)

    def tiles(self, height: int, width: int) -> float:
        """How many are computed. Those on the edge of a staircase are partly wasted."""
        down, across = -(-self.m // height), -(-self.n // width)
        return down * min(across * self.filled + self.form.product.has_stairs, across)

    @remembered
    def arithmetic(self, height: int, width: int) -> float:
        across = width // self.lanes
        tiles, sums = self.tiles(height, width), height * across
        stalls = max(_SUMS_TO_BE_SURE - sums, 0) / 6
        busy = max(max(sums, _SUMS_TO_HIDE_LATENCY) + stalls, 1.2 * (height + across + 1))
        return fused_steps(self.form, tiles * self.k * busy * self.lanes) + tiles * _TILE_START

    def in_cache(self, height: int, columns: Axis) -> float:
        """The price if everything were in the first cache."""
        right = self.form.product.right
        packing = self._computing(right, columns, self.in_lanes(right, columns.group))
        moving = self.n * (self.k * packing + self.m * self.filled * self._storing(columns))
        return self.arithmetic(height, columns.panel) + moving

    def _move(self, side: Axis, tensors: Sequence[Steps], in_lanes: bool) -> float:
        """Moving one element between a panel and these tensors."""
        whole = self.whole_share(side, tensors) * in_lanes
        registers = -(-side.panel // self.lanes) / side.panel
        units = (steps.get(side.group[-1], 0) in (0, 1) for steps in tensors)
        vector = sum(_VECTOR_MOVE * registers if unit else _STRIDED_MOVE for unit in units)
        return whole * vector + (1 - whole) * _SCALAR_MOVE * len(tensors)

    @remembered
    def _storing(self, columns: Axis) -> float:
        steps = self.form.result_steps
        slower = 1 if steps[columns.group[-1]] == 1 else 1.5
        return slower * self._move(columns, [steps], self.finishes_in_lanes)

    @remembered
    def _computing(self, factor: Expr, side: Axis, in_lanes: bool) -> float:
        work = _operations(walk(factor)) / (min(self.lanes, side.panel) if in_lanes else 1)
        return self._move(side, self._steps[factor], in_lanes) + work

    @remembered
    def _fetching(self, access: Access | None, *parts: tuple[Axis, float]) -> float:
        """One element of an operand, or of the result, when it is read in these blocks."""
        form, block = self.form, self.block(*parts)
        tensor = form.problem.tensor(access) if access else form.result
        if all(cells >= form.size(axis.group) for axis, cells in parts):
            block |= self.block((Axis(form.product.batch, 0), 2))
        steps = form.steps(access) if access else form.result_steps
        run = strides.contiguous_bytes(steps, block, tensor.dtype.itemsize)
        return strides.element_price(self.processor, tensor, run)

    def _line_again(self, steps: Steps, block: dict[str, float]) -> float:
        """A line that is read again after a block of the same tensor."""
        first, second = self.processor.cache_bytes[:2]
        if strides.fits(steps, block, self.itemsize, first):
            return _LINE_AGAIN[0]
        return _LINE_AGAIN[2 - strides.fits(steps, block, self.itemsize, second)]

    def _scattering(self, steps: Steps, inner: tuple[Axis, int], outer: tuple[Axis, int]) -> float:
        """An element that has a line to itself in the innermost loops, over so many cells.

        The `inner` axis is finished before the `outer` one moves on.
        """
        near, far = self.reuse(inner[0], steps), self.reuse(outer[0], steps)
        if min(near, far) == 1:
            return 0.0
        if near < inner[0].block:
            return self._line_again(steps, self.block((inner[0], max(near, inner[1])), outer))
        cells = min(max(far, outer[1]), outer[0].block)
        return self._line_again(steps, self.block((inner[0], inner[0].block), (outer[0], cells)))

    def _packing(self, factor: Expr, side: Axis, packing: Packing, tiles: Tiles) -> float:
        """One element of a factor."""
        access, depth = self.left if side is tiles.rows else self.right, tiles.depth
        steps = self.form.steps(access)
        price = self._computing(factor, side, packing.in_lanes)
        price += _PANEL_START / side.panel / packing.chunk
        if packing.chunk == depth.block:
            price += self._scattering(steps, (depth, 1), (side, side.panel))
        else:
            price += self._scattering(steps, (side, side.panel), (depth, packing.chunk))
        size = side.block * depth.block * self.itemsize
        level = sum(size > cache / 2 for cache in self.processor.cache_bytes[:2])
        price += 2 * _LINE_AGAIN[level] * self.itemsize / CACHE_LINE
        fetching = self._fetching(access, (side, side.block), (depth, depth.block))
        share = self.form.size(tuple(access.free)) / self.form.size(tuple(factor.free))
        if (ahead := tiles.ahead) and ahead.access is access:
            first = (side if ahead.group == side.group else depth).block / self.form.size(
                ahead.group
            )
            # A large block pushes the next one out of the second cache.
            crowds = 1 + size / self.processor.cache_bytes[1]
            fetching *= first + (1 - first) * _LEFT_AFTER_ASKING * crowds
        return price + fetching * share

    def _in_place(self, tiles: Tiles) -> float:
        """One element of the left factor, for one block of columns."""
        rows, depth, steps = tiles.rows, tiles.depth, self.left_steps
        kept = self.processor.cache_bytes[1] / 2 / CACHE_LINE
        near = min(rows.block, max(kept / depth.block, rows.panel))
        price = self._fetching(self.left, (rows, near), (depth, depth.block))
        price *= _LEFT_AFTER_ASKING
        price += self._scattering(steps, (depth, 1), (rows, rows.panel))
        # A tile's rows share the first cache with the right factor's panels.
        tile = self.block((rows, rows.panel), (depth, depth.block))
        lines = strides.lines(steps, tile, self.itemsize) / rows.panel / depth.block
        panels = tiles.columns.block / tiles.columns.panel
        price += panels * _SPILLED_ROW * max(rows.panel - _ROWS_IN_REGISTERS, 0) / rows.panel
        return price + lines * (_LINE_AGAIN[1] / 2 + panels * self._line_again(steps, tile))

    def _writing(self, tiles: Tiles) -> float:
        """One element of the result, for one block of the depth."""
        rows, columns, steps = tiles.rows, tiles.columns, self.form.result_steps
        if tiles.streams:
            return self._storing(columns) + _STREAMED_LINE * self.itemsize / CACHE_LINE
        near = max(self.processor.cache_bytes[0] / 2 / self.itemsize / columns.block, rows.panel)
        price = self._fetching(None, (rows, min(near, rows.block)), (columns, columns.block))
        if steps[columns.group[-1]] == 1:
            # The deeper a tile, the more of the wait it hides.
            price *= max(1 - tiles.depth.block / _HIDING_DEPTH, 0.25)
        else:
            # The next row of tiles comes back to lines that this one has only begun.
            row = self.block((rows, rows.panel), (columns, columns.block))
            lines = strides.lines(steps, row, self.itemsize) / rows.panel / columns.block
            price += lines * self._line_again(steps, row)
            price *= 0.6 if CACHE_LINE % (rows.panel * self.itemsize) == 0 else 0.8
        scattering = self._scattering(steps, (columns, columns.panel), (rows, rows.panel))
        return self._storing(columns) + price + scattering

    def _tables(self, axis: Axis, tensors: Sequence[Steps], listings: float) -> float:
        """Listing an axis's offsets. One of a single block is listed once for the whole batch."""
        cells, run = self.form.size(axis.group), self._run(axis, tensors)
        each = _TABLE_ENTRY * len(tensors) + _TABLE_RUN * len(axis.group) / run
        return cells * each * (listings if axis.block < cells else 1 / self.batches)

    def of(self, tiles: Tiles) -> Candidate:
        form, m, n, k = self.form, self.m, self.n, self.k
        rows, columns, depth = axes = tiles.rows, tiles.columns, tiles.depth
        product = replace(form.product, rows=rows.group, columns=columns.group, depth=depth.group)
        down, across, deep = (-(-form.size(axis.group) // axis.block) for axis in axes)
        lefts, rights = self._steps[product.left], self._steps[product.right]

        right = k * n * self._packing(product.right, columns, tiles.right, tiles)
        right += self._tables(depth, lefts + rights, 1)
        right += self._tables(columns, [*rights, form.result_steps], deep)
        if tiles.left:
            left = m * k * self._packing(product.left, rows, tiles.left, tiles)
            level = rows.block * depth.block * self.itemsize > self.processor.cache_bytes[1] / 4
            left += (across - 1) * m * k * _LINE_AGAIN[1 + level] / 2 * self.itemsize / CACHE_LINE
        else:
            left = m * k * across * self._in_place(tiles)
        left += self._tables(rows, [*lefts, form.result_steps], 1)
        packings = down if across * deep > 1 else 1
        count, stored = self.tiles(rows.panel, columns.panel), m * n * self.filled
        time = self.arithmetic(rows.panel, columns.panel)
        if columns.block * depth.block * self.packed_bytes > self.processor.cache_bytes[0] / 2:
            lines = count * k * columns.panel * self.packed_bytes / CACHE_LINE
            time = max(time, lines * _PANEL_LINE)
        time += (deep - 1) * count * _TILE_START
        time += stored * (deep * self._writing(tiles) + self._finishing)
        time += left + packings * right + across * deep * (down * _BLOCK_START + m / rows.panel * 3)

        readings = 1 if tiles.left else across
        whole_columns = () if product.has_stairs else product.columns
        cuts = (
            Cut(product.batch),
            Cut(product.rows, rows.panel, self.batches * right, packings, self._power),
            Cut(
                whole_columns,
                columns.run or columns.panel,
                self.batches * left / readings,
                readings,
            ),
            Cut(product.depth, depth.run or 8),
        )
        packed = (depth.block + 8) * (
            columns.block * self.packed_bytes + rows.block * self.itemsize * bool(tiles.left)
        )
        scratch = packed * 1.2 + 16 * sum(a.block for a in axes) * len(form.problem.accesses)
        reads_left = across if not tiles.left or across == 1 else across + 1
        moved: float = (
            m * k * reads_left + form.size(tuple(self.right.free - {*product.batch})) * packings
        )
        moved += stored * (2 * deep - 1)
        mapped = replace(product, method=tiles)
        return Candidate(form, mapped, self.batches * time, cuts, scratch, self.batches * moved)


def _power(form: Form) -> float:
    """The power of the rows that their work grows as, to judge by where half of it is done."""
    if not (product := form.product).has_stairs:
        return 1
    extent, (_, *others) = form.problem.extents[product.rows[0]], product.rows
    # The rows and the cells whose smallest row coordinate is each number in turn.
    rows = [packed_size(len(others), extent - least) for least in range(extent)]
    cells = [n * packed_size(len(product.columns), least + 1) for least, n in enumerate(rows)]
    half = np.interp(sum(cells) / 2, np.cumsum([0, *cells]), np.cumsum([0, *rows]))
    return math.log(0.5) / math.log(half / sum(rows))


def _around(expr: Expr, inner: Expr) -> list[Expr]:
    """The nodes of `expr` outside `inner`."""
    if expr == inner:
        return []
    return [expr, *(node for child in expr.children for node in _around(child, inner))]


def _in_lanes(nodes: Iterable[Expr], group: Group) -> bool:
    return all(has_vector_form(node) for node in nodes if not node.free.isdisjoint(group))


def _operations(nodes: Iterable[Expr]) -> float:
    return sum(OPERATORS[node.op].nanoseconds for node in nodes if isinstance(node, Apply))
