"""The cuts of `planner/cuts.py`, made when the plan runs."""

from tcompiler.backends.cpu.export.interface import TILES
from tcompiler.backends.cpu.export.runtime.primitives import scaled_root, zero
from tcompiler.backends.cpu.export.runtime.records import WORD, At, record
from tcompiler.backends.cpu.export.runtime.trees import ascend, descend, level_at
from tcompiler.planner.loop import FINEST_TASKS

# `positions` has the level that each cut loop walks. The tasks follow.
TASKS = record("total", "private", "loops", "sharers", "shrinks", "tensor", "positions")
# `copy` counts the private tasks from one. The start and the stop of each cut loop follow.
TASK = record("copy", "node", "first_leaf", "leaves", "visits")
_FINE = 1 << 20


def most_tasks(threads: int) -> int:
    """There are at most twice the finest cuts, and one in a heavy node makes three tasks."""
    return 1 if threads == 1 else 6 * FINEST_TASKS * threads + 1


def tasks_bytes(threads: int, loops: int) -> int:
    return (TASKS + most_tasks(threads) * (TASK + 2 * loops)) * WORD


def task_at(tasks: At, number: int) -> At:
    return tasks + (TASKS + number * (TASK + 2 * tasks.loops)) * WORD


def begin_tasks(tasks: At, loops: int, threads: int, shrinks: int) -> None:
    zero(tasks, TASKS * WORD)
    tasks.loops, tasks.sharers, tasks.shrinks = loops, threads, shrinks and threads > 1


def add_task(tasks: At, private: int, node: int) -> At:
    task = task_at(tasks, tasks.total)
    tasks.total, tasks.private = tasks.total + 1, tasks.private + private
    task.copy, task.node = private * tasks.private, node
    return task


def _next_cut(tasks: At, point: int, number: int, total: int) -> At:
    """Equal parts where each needs a copy of the result; otherwise parts that shrink."""
    threads = tasks.sharers
    if not tasks.shrinks:
        return total * number // threads
    finest = max(total // (threads * FINEST_TASKS), 1)
    return min(total, point + max((total - point) // (2 * threads), finest))


def even_tasks(tasks: At, extent: int, grain: int, owned: int, power: int) -> None:
    """Tasks over the coordinates of one loop. `power` is in 256ths."""
    steps = -(-extent // grain)
    total = steps if power == 256 else _FINE
    low, point, number = 0, 0, 0
    while low < extent or not tasks.total:
        number += 1
        point = _next_cut(tasks, point, number, total)
        cut = point if power == 256 else scaled_root(steps, point, total, power)
        high = min(cut * grain, extent)
        if high > low or not extent:
            task = add_task(tasks, low > 0 and not owned, 0)
            task[TASK], task[TASK + 1], low = low, high, high


def _add_nodes(tasks: At, position: int, low: int, high: int, private: int, node: int) -> None:
    """A task with the nodes of every cut level that lie above or below some at `position`."""
    tensor, task = tasks.tensor, add_task(tasks, private, node)
    for loop in range(tasks.loops):
        own, ranges = tasks.positions[loop], task + (TASK + 2 * loop) * WORD
        if own < position:
            ranges[0] = ascend(tensor, low, position, own)
            ranges[1] = ascend(tensor, high - 1, position, own) + 1
        else:
            ranges[0] = descend(tensor, low, position, own)
            ranges[1] = descend(tensor, high, position, own)


def balanced_tasks(tasks: At, tensor: At, tile: int, positions: At, owned: int, leaf: int) -> None:
    """Tasks over a tile's roots, with about the planned share of entries each."""
    tasks.tensor, tasks.positions = tensor, positions
    root, deepest = positions[0], positions[tasks.loops - 1]
    low, high = 0, level_at(tensor, root).count
    if tensor.levels.kind == TILES:
        low, high = descend(tensor, tile, 0, root), descend(tensor, tile + 1, 0, root)
    first = descend(tensor, low, root, leaf)
    total = descend(tensor, high, root, leaf) - first
    if tasks.sharers == 1 or not total:
        _add_nodes(tasks, root, low, high, 0, 0)
        return
    own = positions[owned - 1] if owned else root
    done, end = descend(tensor, low, root, own), descend(tensor, high, root, own)
    point, number = _next_cut(tasks, 0, 1, total), 1
    while done < end:
        # With no loop owned, all the roots are shared as one heavy node is.
        node, stop = done, end
        if owned:
            node = ascend(tensor, first + point, leaf, own) if point < total else end
            stop = node + 1
        if node > done:
            _add_nodes(tasks, own, done, node, 0, 0)
            done = node
        if node == end:
            return
        past = descend(tensor, stop, own, leaf)
        weight = past - descend(tensor, node, own, leaf)
        shares = not owned or (deepest > own and weight * tasks.sharers * FINEST_TASKS > total)
        start = descend(tensor, node, own, deepest)
        piece = start
        while point < total and first + point < past:
            cut = ascend(tensor, first + point, leaf, deepest)
            if shares and cut > piece:
                _add_nodes(tasks, deepest, piece, cut, piece > start, node)
                piece = cut
            number += 1
            point = _next_cut(tasks, point, number, total)
        if shares:
            last = descend(tensor, stop, own, deepest)
            _add_nodes(tasks, deepest, piece, last, piece > start, node)
            done = stop
