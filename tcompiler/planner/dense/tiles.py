"""Register tiles and cache blocks for a contraction, from the host's registers and caches."""

import itertools
import math
from collections.abc import Iterator

from tcompiler.ir.expr import Access, Expr, type_of
from tcompiler.ir.open_extents import Open
from tcompiler.native.memory import CACHE_LINE
from tcompiler.planner import traffic
from tcompiler.planner.dense import strides
from tcompiler.planner.dense.candidate import Candidate
from tcompiler.planner.dense.forms import Form
from tcompiler.planner.dense.mapping import Ahead, Axis, Packing, Tiles
from tcompiler.planner.dense.tile_prices import Prices
from tcompiler.records import replace

# Each row of a tile takes a general register.
_TALLEST = 8
_MOST_ROWS, _MOST_DEPTH = 2048, 512
# Rows of memory that a packing loop follows side by side.
_STREAMS = 8
# Tiles whose arithmetic is this near the best are priced with their traffic.
_NEAR_BEST, _REFINED = 1.2, 4
_LONG_RUN_BYTES, _FORESEEN_BYTES = 512, 1024
# Beside so many multiplications of each element, the wait for it is nothing.
_MANY_USES = 400
# Beside more columns than fill this share of the registers, asking for a factor that is read in
# place does not pay.
_FEW_COLUMNS = 0.25


def tilings(form: Form) -> Iterator[Candidate]:
    product, prices = form.product, Prices(form)
    left, right, result = prices.left_steps, prices.right_steps, form.result_steps
    line = CACHE_LINE // prices.itemsize
    all_rows = _orders(form, product.rows, (left, result), 0)
    all_depths = _orders(form, product.depth, (left, right), line)
    shapes = [
        (prices.in_cache(height, columns), height, columns)
        for height, width in _shapes(form, prices)
        for columns in _orders(form, product.columns, (result, right), width)
    ]
    best = min(time for time, _, _ in shapes)
    blockings = [
        _blockings(prices, replace(rows, panel=height), columns, depth)
        for (time, height, columns), rows, depth in itertools.product(shapes, all_rows, all_depths)
        if time <= best * _NEAR_BEST + prices.leeway
    ]
    # Orders and shapes are judged by their largest blocks, and the best are tried with others.
    first = [
        (min(map(prices.of, largest), key=_time), others)
        for others in blockings
        if (largest := next(others, None))
    ]
    for rank, (candidate, others) in enumerate(sorted(first, key=lambda pair: _time(pair[0]))):
        yield candidate
        if rank < _REFINED:
            yield from map(prices.of, dict.fromkeys(itertools.chain(*others)))


def _time(candidate: Candidate) -> float:
    return candidate.nanoseconds


def _orders(
    form: Form, group: tuple[str, ...], tensors: tuple[strides.Steps, strides.Steps], grain: int
) -> list[Axis]:
    """A group in the order of either tensor's memory, and with a `grain`, in short runs of one."""
    extents = form.problem.extents
    if form.product.chained(group):
        return [Axis(group, 0, grain)]
    first, second = (strides.by_stride(group, steps, extents) for steps in tensors)
    found = [Axis(order, 0, grain) for order in dict.fromkeys((first, second))]
    last, line = first[-1], CACHE_LINE // type_of(form.whole).itemsize
    if grain and 0 < abs(tensors[1].get(second[-1], 0)) < line and last != second[-1]:
        order = (*(index for index in second if index != last), last)
        most = max(_LONG_RUN_BYTES * line // CACHE_LINE, grain)
        runs = [run for run in range(grain, most + 1, grain) if extents[last] % run == 0]
        found += [Axis(order, 0, grain, run) for run in dict.fromkeys(runs[:1] + runs[-1:])]
    return found


def _shapes(form: Form, prices: Prices) -> Iterator[tuple[int, int]]:
    """The tiles whose sums, one row of the right factor and one of the left fit the registers."""
    registers = form.problem.setting.machine.processor.vector_registers
    for across in range(1, 5):
        tallest = max(min((registers - 1 - across) // across, _TALLEST), 1)
        heights = (min(height, prices.m) for height in range(tallest, max(tallest - 3, 0), -1))
        width = across * prices.lanes
        yield min(heights, key=lambda height: prices.arithmetic(height, width)), width


def _even_blocks(axis: Axis, extent: int, most: float) -> Axis:
    """The axis in equal blocks of at most about `most` cells, and of whole panels and runs."""
    grain = axis.run or axis.panel
    blocks = math.ceil(extent / max(most // grain * grain, grain))
    return replace(axis, block=math.ceil(extent / blocks / grain) * grain)


def _blockings(prices: Prices, rows: Axis, columns: Axis, depth: Axis) -> Iterator[list[Tiles]]:
    """A tile's rows stay in the first cache, and the right block in the first or the second."""
    form, (first, second, last) = prices.form, prices.processor.cache_bytes
    packed, depth = prices.packed_bytes, replace(depth, panel=1)
    # A narrow right factor leaves room for a deeper block, and a wide one needs it for columns.
    deepest = min(max(second / 2 / packed / prices.n, 256), _MOST_DEPTH)
    most, safe = (
        min(size * 0.75 / rows.panel / prices.itemsize, deepest)
        for size in (first, strides.modelled_bytes(first))
    )
    depths = [most, *[safe] * (safe < min(most, prices.k)), *[most / 4] * (prices.k > most)]
    if type_of(form.whole) != form.result.dtype:
        # The result cannot hold unfinished sums.
        fits = prices.k * columns.panel * packed <= second and not isinstance(prices.k, Open)
        depths = [prices.k] * fits
    for most, room in itertools.product(depths, (second / 2, second / 8, first / 2)):
        depth = _even_blocks(depth, prices.k, most)
        columns = _even_blocks(columns, prices.n, room / packed / depth.block)
        # A packed left block that is used again waits in the third cache.
        threads = form.problem.setting.machine.threads
        room = last / 4 / threads if columns.block < prices.n else max(second / 8, first)
        tall = min(room / prices.itemsize / depth.block, _MOST_ROWS)
        lefts = [(_MOST_ROWS, False)] * isinstance(form.product.left, Access) + [(tall, True)]
        yield [
            tiles
            for height, packs in lefts
            for tiles in _completed(
                prices, _even_blocks(rows, prices.m, height), columns, depth, packs
            )
        ]


def _completed(
    prices: Prices, rows: Axis, columns: Axis, depth: Axis, packs_left: bool
) -> Iterator[Tiles]:
    """The ways to move data in these blocks."""
    form, (first, second, last) = prices.form, prices.processor.cache_bytes
    ahead = _ahead(prices, rows, columns, depth, packs_left)
    left_bytes = traffic.tensor_bytes(form.problem.tensor(prices.left))
    if packs_left:
        left_bytes = rows.block * depth.block * prices.itemsize / 2
    # In a Gram matrix of one block, packing the right factor has just read the left one.
    whole = prices.m <= prices.n <= columns.block
    already_near = whole and not packs_left and prices.left.name == prices.right.name
    already_near |= not packs_left and ahead is not None and ahead.access is not prices.right
    # A line is asked for in so many steps that all are by the end of the block.
    turns = panels = columns.block / columns.panel
    if ahead:
        cells = (columns if ahead.access is prices.right else rows).block
        turns = panels * rows.block / rows.panel * ahead.across * ahead.along / cells
    size, steps = traffic.tensor_bytes(form.result), form.result_steps
    narrow = rows.panel * columns.block * prices.itemsize <= first / 8
    yield (
        tiles := Tiles(
            rows,
            columns,
            depth,
            _packing(prices, form.product.left, rows, depth) if packs_left else None,
            _packing(prices, form.product.right, columns, depth),
            ahead,
            left_bytes > second / 4 and not already_near,
            4 if turns >= 3 else 2 if turns >= 2 else 1,
            prices.finishes_in_lanes,
            None if size <= 2 * second else (rows.panel, 0) if narrow else (0, 2 * columns.panel),
        )
    )
    tile = prices.block((rows, rows.panel), (columns, columns.panel))
    if (
        size > last / 4
        and depth.block >= prices.k
        and form.is_bare
        and not form.product.chains
        and steps[columns.group[-1]] == 1
        and strides.contiguous_bytes(steps, tile, prices.itemsize) % CACHE_LINE == 0
        and prices.whole_share(columns, [steps]) > 0.9
    ):
        yield replace(tiles, result_ahead=None, streams=True)


def _packing(prices: Prices, factor: Expr, side: Axis, depth: Axis) -> Packing:
    """The most steps at a time that leave lines in the cache until they are used up."""
    steps = prices.left_steps if factor is prices.form.product.left else prices.right_steps
    in_lanes, first = prices.in_lanes(factor, side.group), prices.processor.cache_bytes[0]
    if prices.reuse(depth, steps) <= depth.block:
        return Packing(depth.block, in_lanes)
    if len(prices.form.product.chained(side.group)) > 1:
        # Each element is read for many cells, so as much is taken as stays in the cache.
        row = prices.extents[side.group[-1]] * prices.itemsize
        return Packing(max(first // 2 // row, _STREAMS), in_lanes)
    across, chunk = min(max(prices.reuse(side, steps), side.panel), side.block), _STREAMS
    while chunk > 1 and not strides.fits(
        steps, prices.block((side, across), (depth, 2 * chunk)), prices.itemsize, first
    ):
        chunk //= 2
    return Packing(_STREAMS if across == side.panel and not side.run else chunk, in_lanes)


def _waits_in_place(prices: Prices, depth: Axis) -> bool:
    """Whether the left factor comes from memory for few uses, in runs too short to be foreseen."""
    run = strides.contiguous_bytes(
        prices.left_steps, prices.block((depth, depth.block)), prices.itemsize
    )
    size = traffic.tensor_bytes(prices.form.problem.tensor(prices.left))
    far = size > prices.processor.cache_bytes[2] / 2
    few = _FEW_COLUMNS * prices.processor.vector_registers * prices.lanes
    return far and prices.n <= few and run < _FORESEEN_BYTES


def _ahead(
    prices: Prices, rows: Axis, columns: Axis, depth: Axis, packs_left: bool
) -> Ahead | None:
    """The next block of the larger factor, unless it waits in a near cache."""
    sides = [(prices.right, columns, (columns, depth))]
    sides += [(prices.left, rows, (depth, rows))] * (packs_left or _waits_in_place(prices, depth))
    size, (access, side, loops) = max(
        ((traffic.tensor_bytes(prices.form.problem.tensor(s[0])), s) for s in sides),
        key=lambda pair: pair[0],
    )
    second, steps = prices.processor.cache_bytes[1], prices.form.steps(access)
    axis = next((axis for axis in loops if axis.block < prices.form.size(axis.group)), None)
    uses = rows.block if side is columns else prices.n
    if (
        not axis
        or uses > _MANY_USES
        or size <= 2 * second
        or side.block * depth.block * prices.itemsize > second / 2
    ):
        return None
    # A step that shares no factor with a panel meets every line, however the cells are counted.
    skip = max(CACHE_LINE // prices.itemsize - 1, 1)
    along_depth = prices.reuse(depth, steps) <= depth.block
    return Ahead(access, axis.group, *((1, skip) if along_depth else (skip, 1)))
