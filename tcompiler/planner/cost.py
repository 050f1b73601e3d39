"""The price of a drafted nest, and what only a price can settle: threads and packed copies."""

import math
from collections.abc import Mapping
from dataclasses import field

from tcompiler.ir.expr import Access
from tcompiler.native.memory import CACHE_LINE
from tcompiler.planner import traffic
from tcompiler.planner.estimate import Estimate
from tcompiler.planner.loop import Write
from tcompiler.planner.nest import Draft
from tcompiler.planner.packing import packed
from tcompiler.planner.plan import Cost
from tcompiler.planner.scratch import scratch_bytes
from tcompiler.planner.threads import share_among_threads
from tcompiler.records import record, replace
from tcompiler.storage.formats import coo
from tcompiler.storage.statistics import count_cells

# Nanoseconds.
STEP_START = 5_000.0
_STEP_PREPARATION = 1_000_000.0
_STRIDED_ELEMENT = 0.5
# To convert dense levels, each of their elements is listed with its coordinates.
_RELISTED_ELEMENT = 8.0
# A copy, in reading passes. One that writes parts of lines must first fetch them.
_COPY_PASSES = {False: 2.5, True: 15.0}
# With shrinking tasks, each thread runs about this many, and repeats what is outside the cut.
_TASKS_A_THREAD = 6
# Shares of a nest's time: for not reading an operand as the user stored it, and for a result
# whose `coords` would need a sort.
_OVERRULING, _OUT_OF_ORDER = 3.0, 0.25
# Estimates of intersections are rough, so a transposed copy must promise more than this. So must
# any copy for a moment, whose memory is not to grow with its rows.
_ANOTHER_COPY = 0.1


@record
class Priced:
    """`packs` gives, for each dense operand worth copying, the mode that becomes its rows."""

    draft: Draft
    packs: dict[str, int]
    cost: Cost
    # The nest's time, its share of conversions and copies, and the price of their memory.
    total: float
    # The strides of the dense operands that are to be copied whole.
    copies: Mapping[Access, tuple[int, ...]] = field(default_factory=dict)


def price(draft: Draft, *, may_pack: bool = True) -> Priced:
    estimate = Estimate(draft, may_pack)
    problem, nest, result = draft.problem, draft.nest, draft.result
    byte_price, split = problem.setting.byte_price * 1e9, nest.split

    work, packs, extra = estimate.parallel, {}, 0.0
    for (name, mode), saving in estimate.savings.items():
        tensor = problem.setting.tensors[name]
        size = traffic.tensor_bytes(packed(tensor, mode))
        padded = tensor.shape[mode] * tensor.dtype.itemsize % CACHE_LINE > 0
        copying = _COPY_PASSES[padded] * traffic.streamed(estimate.processor, 2 * size, size)
        copying += count_cells(tensor.shape) * _STRIDED_ELEMENT * (tensor.strides[mode] != 1)
        overhead = STEP_START + _STEP_PREPARATION / problem.setting.calls + size * byte_price
        if name not in packs and saving > copying + overhead:
            packs[name] = mode
            work += copying - saving
            extra += overhead

    copy_bytes = traffic.tensor_bytes(result) if split.loops and not split.owned else 0.0
    most = min(split.threads, math.prod(loop.trips for loop in split.loops))
    repeated = estimate.serial * _TASKS_A_THREAD * bool(split.owned)
    threads, work = share_among_threads(
        problem.setting, work, most, copy_bytes, repeated, split.heaviest
    )
    time = STEP_START + estimate.serial + estimate.finishing + work

    scratch = scratch_bytes(nest, result, threads, problem.setting.machine)
    extra += scratch * byte_price
    scratch += copy_bytes * (threads - 1)
    for name, format in dict.fromkeys((a.name, format) for a, format in draft.formats.items()):
        tensor = problem.setting.tensors[name]
        converting, size = traffic.conversion(tensor, format)
        held = tensor.format or format
        if converting and (held.block or format.block) and tensor.statistics:
            converting += tensor.statistics.entries * _RELISTED_ELEMENT
        extra += converting / tensor.calls + size * byte_price
        extra += byte_price and traffic.conversion_scratch(tensor, format) * byte_price
        extra += time * _ANOTHER_COPY * (len(draft.formats) > 1 and format.order != held.order)
        extra += time * _ANOTHER_COPY * (size > 0 and bool(problem.destination.packed))
        extra += time * _OVERRULING * (tensor.fixed and format != tensor.format)
    if result.format and (order := problem.destination.order):
        if order != result.format.order:
            sorting, size = traffic.conversion(result, coo(order))
            extra += sorting + size * byte_price
    elif nest.write.lists and result.format and not _is_ascending(result.format.order):
        extra += time * _OUT_OF_ORDER

    rows = (access for access in estimate.far_rows if access.free & draft.choice.lanes)
    prefetched = tuple(dict.fromkeys(a for a in rows if a != nest.target and not a.children))
    walked = split.access and traffic.tensor_bytes(problem.tensor(split.access))
    hurried = split.by_length or any(loop.interleave > 1 for loop in nest.loops)
    # Slices that are visited out of order wait even for the third cache.
    _, second, third = traffic.usable_caches(estimate.processor)
    far = (walked or 0) > (4 * second if split.by_length else third / 2)
    split = replace(split, threads=threads)
    nest = replace(
        nest,
        split=split,
        prefetched=prefetched,
        prefetches_leaves=hurried and far,
        prefetches_result=traffic.tensor_bytes(result) > third and _stores_rows_in_order(draft),
    )
    cost = Cost(time * 1e-9, estimate.flops, scratch)
    return Priced(replace(draft, nest=nest), packs, cost, (time + extra) * 1e-9)


def _stores_rows_in_order(draft: Draft) -> bool:
    """Whether a walk of a sparse operand stores rows of a cache line or more, one after another."""
    nest, result = draft.nest, draft.result
    rows = [loop for loop in nest.outer if loop.whole]
    if nest.write is not Write.STORE or not (draft.choice.lead and rows and nest.target.is_plain):
        return False
    if rows[-1].widths[0] * result.dtype.itemsize < CACHE_LINE:
        return False
    if result.format:
        return nest.pattern is not None
    walked = [i for loop in nest.outer if not loop.whole for i in loop.indices]
    return nest.target.subscripts == (*walked, *rows[-1].indices)


def _is_ascending(modes: tuple[int, ...]) -> bool:
    return list(modes) == sorted(modes)
