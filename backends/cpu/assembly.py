"""Putting a sparse result with a new pattern together, from the entries that each task lists."""

import math
from collections.abc import Callable

import numpy as np

from tcompiler.backends.checks import Underestimated, describe_result
from tcompiler.backends.cpu.tasks import OUT_STARTS, Slot, Tasks, out_coordinates, out_values
from tcompiler.errors import OutOfMemory
from tcompiler.loops.listing import Pass
from tcompiler.native.memory import (
    ALWAYS_FITS,
    Array,
    allocate,
    available_bytes,
    require,
)
from tcompiler.native.moving import move_runs
from tcompiler.native.sizes import format_bytes
from tcompiler.planner.loop import Write
from tcompiler.planner.plan import Nest, Plan
from tcompiler.planner.scratch import leaf_bytes, spare_bytes
from tcompiler.planner.tensors import Tensor
from tcompiler.storage.convert import assemble, check_count
from tcompiler.storage.elements import POSITION, coordinate_type
from tcompiler.storage.layout import Layout, LevelArrays

# A result may keep arrays of which it fills this share, rather than move to smaller ones.
_FULL_ENOUGH = 0.5
# Closing the gaps in place moves less memory than a copy, but has only one task for each array.
_FEW_THREADS = 4

# Runs all tasks of a pass, given its buffers and the number that each task is told.
Run = Callable[[Pass, dict[Slot, Array], Array | int], Array]


def list_entries(nest: Nest, plan: Plan, tasks: Tasks, run: Run) -> Layout:
    result, what = plan.tensors[nest.target.name], describe_result(nest, plan)
    format, shape, threads = result.format, result.shape, nest.split.threads
    assert format is not None
    room = run(Pass.BOUND, {}, 0)
    if (bound := sum(room.tolist())) * leaf_bytes(result) > spare_bytes(plan.machine):
        room = _counted(nest, plan, bound, run)
    firsts, total = np.cumsum(room) - room, sum(room.tolist())
    arrays = _leaves(result, total, what)
    own = {out_coordinates(n): column for n, column in enumerate(arrays[:-1])}
    own[out_values(nest.target.name)] = arrays[-1]
    rows = shape[format.order[0]] if format.levels[0].dense else 1
    starts = own[OUT_STARTS] = allocate((rows + 1,), POSITION, what)
    counts = run(Pass.FILL, own, firsts) - firsts
    del own

    places, count = np.cumsum(counts) - counts, sum(counts.tolist())
    runs = list(zip(firsts.tolist(), places.tolist(), counts.tolist(), strict=True))
    late = [run for run in runs if run[0] != run[1]]
    if count >= _FULL_ENOUGH * total and (threads <= _FEW_THREADS or not late):
        if late:
            move_runs(arrays, arrays, late, threads)
        arrays = [array[:count] for array in arrays]
    else:
        listed, arrays = arrays, _leaves(result, count, what)
        move_runs(listed, arrays, runs, threads)
        del listed
    if nest.write is Write.SORT:
        return assemble(arrays, shape, format, threads)
    levels = [LevelArrays(count, starts, tuple(arrays[:-1]))]
    if format.levels[0].dense:
        levels.insert(0, LevelArrays(rows))
        for (low, high), gap in zip(tasks.rows(rows), (firsts - places).tolist(), strict=True):
            if gap:
                starts[low + 1 : high + 1] -= gap
    starts[0], starts[-1] = 0, count
    return Layout(shape, format, tuple(levels), arrays[-1], (0, levels[0].count))


def _counted(nest: Nest, plan: Plan, bound: int, run: Run) -> Array:
    """Each task's number of leaves, or a refusal as soon as they are known to be too many."""
    each, limit = max(leaf_bytes(plan.tensors[nest.target.name]), 1), plan.machine.memory_limit
    allowed = available = available_bytes() if bound * each > ALWAYS_FITS else ALWAYS_FITS
    is_temporary = nest.write is Write.SORT or nest.target.name not in plan.results.values()
    if limit is not None and is_temporary:
        planned = nest.cost.scratch_bytes if nest.write is Write.SORT else nest.cost.result_bytes
        allowed = min(allowed, int(planned) + max(limit - plan.temporary_bytes, 0))
    counts = run(Pass.COUNT, {}, allowed // each)
    if sum(counts.tolist()) <= allowed // each:
        return counts
    needs = f"{describe_result(nest, plan)} needs up to {format_bytes(bound * each)}"
    if allowed < available:
        raise Underestimated(f"{needs}, and memory_limit allows {limit:,} bytes")
    raise OutOfMemory(f"{needs}: more than the {available:,} bytes that are available")


def _leaves(result: Tensor, count: int, what: str) -> list[Array]:
    """The coordinates and the values of so many leaves, not yet written."""
    assert result.format is not None
    block = [result.shape[mode] for mode in result.format.block]
    entries = count * math.prod(block)
    what = f"{what} with {entries:,} entries,"
    require(count * leaf_bytes(result), what)
    check_count(entries)
    kinds = (coordinate_type(result.shape[mode]) for mode in result.format.spine[-1].modes)
    values = allocate((count, *block), result.dtype, what)
    return [*(allocate((count,), kind, what) for kind in kinds), values]
