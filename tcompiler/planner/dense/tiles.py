"""Register tiles and cache blocks for a contraction, from the host's registers and caches."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from tcompiler.ir.expr import Access, Apply, Expr, accesses, type_of, walk
from tcompiler.ir.operators import OPERATORS
from tcompiler.native.memory import CACHE_LINE
from tcompiler.planner.dense import strides
from tcompiler.planner.dense.candidate import Candidate, Cut, fused_steps
from tcompiler.planner.dense.forms import Form, largest
from tcompiler.planner.dense.mapping import Contraction, Group, Tiles
from tcompiler.planner.lanes import has_vector_form

# Each row of a tile takes a general register.
_TALLEST = 8
# Two units with a latency of four need this many sums to keep busy, and a few more to be sure.
_SUMS_TO_HIDE_LATENCY = 10
_MOST_ROWS, _MOST_DEPTH = 2048, 512
# Rows of memory that a packing loop follows side by side.
_STREAMS = 8
# Elements this many bytes apart fall in a few sets of each cache, and evict each other.
_ALIASING_BYTES = 2048

# Nanoseconds.
_TILE_START = 5.0
_VECTOR_MOVE, _STRIDED_MOVE, _SCALAR_MOVE = 0.25, 0.3, 0.6
_TABLE_ENTRY, _TABLE_RUN = 0.3, 6.0
_BLOCK_START = 25.0
_LONE_LINE = 0.8


def tilings(form: Form) -> Iterator[Candidate]:
    product, extents = form.product, form.problem.extents
    left, right = (form.steps(largest(form, side)) for side in (product.left, product.right))

    def orders(group: Group, *tensors: strides.Steps) -> list[Group]:
        return list(dict.fromkeys(strides.by_stride(group, t, extents) for t in tensors))

    for rows, columns, depth in itertools.product(
        orders(product.rows, left, form.result_steps),
        orders(product.columns, form.result_steps, right),
        orders(product.depth, left, right),
    ):
        ordered = _Ordered(form, replace(product, rows=rows, columns=columns, depth=depth))
        shape = min(_shapes(form), key=lambda shape: ordered.arithmetic(*shape))
        for packs_left in (False, True) if isinstance(product.left, Access) else (True,):
            if tiles := ordered.blocked(*shape, packs_left):
                yield ordered.priced(tiles)


def _lanes(form: Form) -> int:
    return form.problem.setting.machine.processor.vector_bytes // type_of(form.whole).itemsize


def _shapes(form: Form) -> Iterator[tuple[int, int]]:
    """The tiles whose sums, one row of the right factor and one of the left fit the registers."""
    registers = form.problem.setting.machine.processor.vector_registers
    for across in range(1, 5):
        tallest = max(min((registers - 1 - across) // across, _TALLEST), 1)
        for height in range(max(tallest - 2, 1), tallest + 1):
            yield min(height, form.size(form.product.rows)), across * _lanes(form)


def _even_blocks(extent: int, most: float, grain: int) -> int:
    """The size of equal blocks of at most about `most`, in multiples of `grain`."""
    blocks = math.ceil(extent / max(most // grain * grain, grain))
    return math.ceil(extent / blocks / grain) * grain


class _Ordered:
    """The prices of a contraction whose groups are in their final order."""

    def __init__(self, form: Form, product: Contraction) -> None:
        self.form, self.product, self.extents = form, product, form.problem.extents
        self.processor = form.problem.setting.machine.processor
        self.itemsize = type_of(form.whole).itemsize
        groups = (product.batch, product.rows, product.columns, product.depth)
        self.batches, self.m, self.n, self.k = map(form.size, groups)
        self.left, self.right = (largest(form, side) for side in (product.left, product.right))
        self.finish = [] if form.is_bare else _around(form.body(product), product.total)
        self.packs_in_lanes = self.in_lanes([*walk(product.right)])
        self.finishes_in_lanes = self.in_lanes([product.total, *self.finish])

    def in_lanes(self, nodes: list[Expr]) -> bool:
        columns = self.product.columns
        return all(has_vector_form(node) for node in nodes if not node.free.isdisjoint(columns))

    def move(self, steps: list[strides.Steps], in_lanes: bool, width: int) -> float:
        """The price of moving one element between a tile and these tensors, along the columns."""
        columns = self.product.columns
        run = self.form.size(strides.run_of(columns, steps, self.extents))
        whole = (run - width + math.gcd(run, width)) / run if run >= width and in_lanes else 0.0
        if run == self.n:
            whole = self.n // width * width / self.n * in_lanes
        units = (each.get(columns[-1], 0) == 1 for each in steps)
        vector = sum(_VECTOR_MOVE / _lanes(self.form) if unit else _STRIDED_MOVE for unit in units)
        return whole * vector + (1 - whole) * _SCALAR_MOVE * len(steps)

    def packing(self, width: int) -> float:
        steps = [*map(self.form.steps, accesses(self.product.right))]
        work = _operations(walk(self.product.right)) / (
            _lanes(self.form) if self.packs_in_lanes else 1
        )
        return self.k * self.n * (self.move(steps, self.packs_in_lanes, width) + work)

    def arithmetic(self, height: int, width: int, depth_blocks: int = 0) -> float:
        """One member of the batch, if all were in the cache."""
        across, depth_blocks = width // _lanes(self.form), depth_blocks or -(-self.k // _MOST_DEPTH)
        tiles, sums = -(-self.m // height) * -(-self.n // width), height * across
        busy = max(
            sums,
            (_SUMS_TO_HIDE_LATENCY + max(sums, 8)) / 2 if sums < _SUMS_TO_HIDE_LATENCY else 0,
            1.2 * (height + across + 1),
        )
        steps = fused_steps(self.form, tiles * self.k * busy * _lanes(self.form))
        storing = (
            self.m * self.n * self.move([self.form.result_steps], self.finishes_in_lanes, width)
        )
        return steps + depth_blocks * (tiles * _TILE_START + storing) + self.packing(width)

    def blocked(self, height: int, width: int, packs_left: bool) -> Tiles | None:
        """A tile's rows, the right block and the left block stay in the three caches in turn."""
        first, second, last = self.processor.cache_bytes
        packed = self.itemsize * (1 + (type_of(self.form.whole).kind == "c"))
        left, right = self.form.steps(self.left), self.form.steps(self.right)
        along_depth = [abs(steps.get(self.product.depth[-1], 0)) == 1 for steps in (left, right)]
        row_bytes = height * self.itemsize if packs_left or along_depth[0] else 2 * CACHE_LINE
        most = min(first * 0.75 / row_bytes, _MOST_DEPTH)
        # A narrow right factor leaves room for a deeper block, and a wide one needs it for columns.
        most = min(most, max(second / 2 / packed / self.n, 256))
        if type_of(self.form.whole) != self.form.result.dtype:
            # The result cannot hold unfinished sums.
            most = self.k
            if self.k * width * packed > second:
                return None
        depth = _even_blocks(self.k, most, 1)
        columns = _even_blocks(self.n, second / 2 / packed / depth, width)
        threads = self.form.problem.setting.machine.threads
        room = last / 4 / threads if columns < self.n else second / 4
        rows = min(room / self.itemsize / depth, _MOST_ROWS) if packs_left else _MOST_ROWS
        panels = columns // width
        return Tiles(
            height,
            width,
            _even_blocks(self.m, rows, height),
            columns,
            depth,
            packs_left,
            depth if along_depth[0] else _STREAMS,
            depth if along_depth[1] else _STREAMS,
            4 if panels > 2 else panels,
            self.packs_in_lanes,
            self.finishes_in_lanes,
        )

    def fetching(self, access: Access | None, blocks: dict[Group, float]) -> float:
        """The price of one element of an operand, or of the result, when read in these blocks."""
        form = self.form
        tensor = form.problem.tensor(access) if access else form.result
        block: dict[str, float] = {}
        for group, cells in blocks.items():
            block |= strides.covered(group, cells, self.extents)
        if all(cells >= form.size(group) for group, cells in blocks.items()):
            block |= strides.covered(self.product.batch, 2, self.extents)
        steps = form.steps(access) if access else form.result_steps
        run = strides.contiguous_bytes(steps, block, tensor.dtype.itemsize)
        return strides.element_price(self.processor, tensor, run)

    def scattering(self, steps: strides.Steps, *groups: Group) -> float:
        """The price of an element that has a cache line to itself, in the loops over two groups."""
        nearest = min(abs(steps.get(group[-1], 0)) for group in groups) * self.itemsize
        return _LONE_LINE * (nearest >= CACHE_LINE)

    def priced(self, tiles: Tiles) -> Candidate:
        product, m, n, k = self.product, self.m, self.n, self.k
        sizes = (tiles.row_block, tiles.column_block, tiles.depth_block)
        down, across, deep = (
            -(-total // size) for total, size in zip((m, n, k), sizes, strict=True)
        )
        kept = self.processor.cache_bytes[1] / 2 / CACHE_LINE
        right = self.packing(tiles.width)
        time = self.arithmetic(tiles.height, tiles.width, deep) - right
        right += (
            k * n * self.fetching(self.right, {product.depth: sizes[2], product.columns: sizes[1]})
        )
        right += self.tables(product.depth, product.left, product.right)
        right += self.tables(product.columns, product.right) * (deep if across > 1 else 1 / down)

        near = min(tiles.row_block, max(kept / sizes[2], tiles.height))
        left = m * k * self.fetching(self.left, {product.rows: near, product.depth: sizes[2]})
        if tiles.packs_left:
            nodes = [*walk(product.left)]
            left += m * k * (_STRIDED_MOVE * 1.5 * len(accesses(product.left)) + _operations(nodes))
        else:
            step = abs(self.form.steps(self.left).get(product.depth[-1], 0)) * self.itemsize
            evicted = (
                step % _ALIASING_BYTES == 0 and sizes[2] * step > self.processor.cache_bytes[1]
            )
            left = across * left * 0.6 + evicted * m * k * -(-n // tiles.width) * 0.15
        left += self.tables(product.rows, product.left)
        near = min(tiles.row_block, max(kept / sizes[1], tiles.height))
        time += m * n * deep * self.fetching(None, {product.rows: near, product.columns: sizes[1]})
        time += (
            m * n * _operations(self.finish) / (_lanes(self.form) if self.finishes_in_lanes else 1)
        )
        time += (
            m * n * deep * self.scattering(self.form.result_steps, product.rows, product.columns)
        )
        time += m * k * self.scattering(self.form.steps(self.left), product.rows, product.depth)
        right += (
            k * n * self.scattering(self.form.steps(self.right), product.depth, product.columns)
        )
        time += left + down * right + down * across * deep * _BLOCK_START

        cuts = (
            Cut(product.batch),
            Cut(product.rows, tiles.height, self.batches * right * (down == 1)),
            Cut(
                product.columns,
                tiles.width,
                self.batches * left * (across == 1 or tiles.packs_left),
            ),
            Cut(product.depth, _STREAMS),
        )
        packed = sizes[2] * (2 * sizes[1] if type_of(product.left).kind == "c" else sizes[1])
        packed += sizes[0] * (sizes[2] + _STREAMS) * tiles.packs_left
        scratch = packed * self.itemsize + 8 * sum(sizes) * len(self.form.problem.accesses)
        reads_left = across if not tiles.packs_left or across == 1 else across + 1
        moved = (
            m * k * reads_left + self.form.size(tuple(self.right.free - {*product.batch})) * down
        )
        moved += m * n * (2 * deep - 1)
        method = replace(product, method=tiles)
        return Candidate(
            self.form, method, self.batches * time, cuts, scratch, self.batches * moved
        )

    def tables(self, group: Group, *sides: Expr) -> float:
        """Listing a group's offsets. A group of one block is listed once for the whole batch."""
        steps = [self.form.steps(a) for side in sides for a in accesses(side)]
        steps += [self.form.result_steps] * (group is not self.product.depth)
        run = self.form.size(strides.run_of(group, steps, self.extents))
        each = _TABLE_ENTRY * len(steps) + _TABLE_RUN * len(group) / run
        return self.form.size(group) * each / self.batches


def _around(expr: Expr, inner: Expr) -> list[Expr]:
    """The nodes of `expr` outside `inner`."""
    if expr == inner:
        return []
    return [expr, *(node for child in expr.children for node in _around(child, inner))]


def _operations(nodes: Iterable[Expr]) -> float:
    return sum(OPERATORS[node.op].nanoseconds for node in nodes if isinstance(node, Apply))
