"""A sparse result with a new pattern, put together as `assembly.py` does it."""

from tcompiler.backends.cpu.export.interface import NO_MEMORY, SIZE_BITS
from tcompiler.backends.cpu.export.runtime.memory import discard_one, fail, obtain
from tcompiler.backends.cpu.export.runtime.primitives import (
    load,
    move,
    physical_bytes,
    stack,
    store,
    times,
)
from tcompiler.backends.cpu.export.runtime.records import MOST_LEVELS, VAST, WORD, At, record
from tcompiler.backends.cpu.export.runtime.tasks import TASK, task_at
from tcompiler.backends.cpu.export.runtime.threads import in_parts, parts_for
from tcompiler.backends.cpu.export.runtime.trees import (
    POSITION,
    check_count,
    count_from,
    group_end,
    is_dense,
    level_at,
    level_width,
)
from tcompiler.storage.elements import MAX_ENTRIES

# One array whose runs are to be moved together.
_MOVE = record("moved_from", "moved_to", "leaf_bytes", "runs")
_LEAVES_A_THREAD = 10_000


def note_room(tasks: At, frames: At, step: int) -> int:
    """Give each task the room that its frame returned, and give it all."""
    total = 0
    for number in range(tasks.total):
        task = task_at(tasks, number)
        task.first_leaf, task.leaves = total, min((frames + number * step)[0], VAST)
        total = min(total + task.leaves, VAST)
    return total


def most_leaves(leaf_bytes: int) -> At:
    return min(MAX_ENTRIES, physical_bytes() // leaf_bytes)


def check_leaves(run: At, count: int, leaf_bytes: int, message: str) -> None:
    if count > most_leaves(leaf_bytes):
        fail(run, NO_MEMORY, message, most_leaves(leaf_bytes), 0)


def reserve_leaves(run: At, tensor: At, leaves: int) -> None:
    lead, rows = is_dense(tensor.levels), 1
    if lead:
        rows = tensor.shape[tensor.levels.mode]
        tensor.levels.count = rows
    count = count_from(tensor, lead, leaves)
    check_count(run, count)
    level_at(tensor, lead).starts = obtain(run, tensor, (rows + 1) * POSITION)
    for position in range(lead, group_end(tensor, lead)):
        level = level_at(tensor, position)
        level.coordinates = obtain(run, tensor, times(leaves, level_width(tensor, level)))
    tensor.values = obtain(run, tensor, count * (tensor.type & SIZE_BITS))


def close_gaps(run: At, tensor: At, tasks: At, frames: At, step: int) -> None:
    """Move together the runs that the tasks listed. Each frame returned where its run ends."""
    lead = is_dense(tensor.levels)
    top, count = level_at(tensor, lead), 0
    for number in range(tasks.total):
        task = task_at(tasks, number)
        task.leaves = (frames + number * step)[0] - task.first_leaf
        if lead and task.first_leaf > count:
            starts, gap = top.starts, task.first_leaf - count
            for row in range(task[TASK] + 1, task[TASK + 1] + 1):
                store(starts, row, POSITION, load(starts, row, POSITION) - gap)
        count += task.leaves
    store(top.starts, 0, POSITION, 0)
    store(top.starts, tensor.levels.count if lead else 1, POSITION, count)

    # A result keeps arrays that it fills at least half of.
    shrinks, arrays = 2 * count < top.count, group_end(tensor, lead) - lead + 1
    value_bytes = count_from(tensor, lead, 1) * (tensor.type & SIZE_BITS)
    count_from(tensor, lead, count)
    moves = stack(_MOVE * MOST_LEVELS)
    for array in range(arrays):
        moving, level = moves + array * _MOVE * WORD, level_at(tensor, lead + array - 1)
        source = level.coordinates if array else tensor.values
        size = level_width(tensor, level) if array else value_bytes
        target = obtain(run, tensor, count * size) if shrinks else source
        moving.moved_from, moving.moved_to = source, target
        moving.leaf_bytes, moving.runs = size, tasks
        if array:
            level.coordinates = target
        else:
            tensor.values = target
    if shrinks or tasks.total > 1:
        in_parts(
            run, _move_runs, moves, arrays, min(parts_for(run, count, _LEAVES_A_THREAD), arrays)
        )
    for array in range(arrays if shrinks else 0):
        discard_one(run, tensor, (moves + array * _MOVE * WORD).moved_from)


def _move_runs(frame: At) -> None:
    for array in range(frame.low, frame.high):
        moving = frame.work + array * _MOVE * WORD
        target, size = moving.moved_to, moving.leaf_bytes
        for number in range(moving.runs.total):
            task = task_at(moving.runs, number)
            source = moving.moved_from + task.first_leaf * size
            if source != target:
                move(target, source, task.leaves * size)
            target += task.leaves * size
