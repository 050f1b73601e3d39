"""A step's tasks, and what the rules of `planner/cuts.py` ask of a `Cutter`."""

from tcompiler.backends.cpu.export.interface import TILES
from tcompiler.backends.cpu.export.runtime.primitives import scaled_root, zero
from tcompiler.backends.cpu.export.runtime.records import WORD, At, record
from tcompiler.backends.cpu.export.runtime.trees import ascend, descend, level_at
from tcompiler.planner.cuts import FINE, cut_entries, most_tasks

# `positions` has the level of `tensor` for each depth. The tasks follow.
TASKS = record(
    *("total", "private", "next_range", "tensor", "positions"),
    *("sharers", "loops", "owned", "even", "uneven_work", "power"),
)
# `copy` counts the private tasks from one. The start and the stop of each cut loop follow.
TASK = record("copy", "node", "first_leaf", "leaves", "visits")
# Powers are whole numbers of these parts of one.
POWER_PARTS = 256


def tasks_bytes(threads: int, loops: int) -> int:
    return (TASKS + most_tasks(threads) * (TASK + 2 * loops)) * WORD


def task_at(tasks: At, number: int) -> At:
    return tasks + (TASKS + number * (TASK + 2 * tasks.loops)) * WORD


def begin_tasks(tasks: At, threads: int, loops: int, owned: int, even: int, power: int) -> None:
    zero(tasks, TASKS * WORD)
    tasks.sharers, tasks.loops, tasks.owned, tasks.even = threads, loops, owned, even
    tasks.uneven_work, tasks.power = power != POWER_PARTS, power


def add_task(tasks: At, private: int, node: int) -> None:
    task = task_at(tasks, tasks.total)
    tasks.total, tasks.private = tasks.total + 1, tasks.private + private
    task.copy, task.node, tasks.next_range = private * tasks.private, node, task + TASK * WORD


def add_range(tasks: At, low: int, high: int) -> None:
    tasks.next_range[0], tasks.next_range[1] = low, high
    tasks.next_range += 2 * WORD


def step_after(tasks: At, work: int, steps: int) -> At:
    return scaled_root(steps, work, FINE, tasks.power)


def first_below(tasks: At, node: int, depth: int, to_depth: int) -> int:
    return descend(tasks.tensor, node, tasks.positions[depth], tasks.positions[to_depth])


def ancestor(tasks: At, node: int, depth: int, to_depth: int) -> int:
    return ascend(tasks.tensor, node, tasks.positions[depth], tasks.positions[to_depth])


def cut_tile(tasks: At, tensor: At, tile: int, positions: At, leaf: int) -> None:
    tasks.tensor, tasks.positions = tensor, positions
    low, high = 0, level_at(tensor, positions[0]).count
    if tensor.levels.kind == TILES:
        low, high = descend(tensor, tile, 0, 1), descend(tensor, tile + 1, 0, 1)
    cut_entries(tasks, low, high, leaf)
