"""The order of `tasks._order_by_length`, for the roots of each task."""

from tcompiler.backends.cpu.export.runtime.memory import obtain, owner_of
from tcompiler.backends.cpu.export.runtime.primitives import (
    atomic_load,
    free,
    load,
    malloc,
    move,
    replace_if,
    stack,
    store,
    zero,
)
from tcompiler.backends.cpu.export.runtime.records import TENSOR, WORD, At, record
from tcompiler.backends.cpu.export.runtime.tasks import TASK, task_at
from tcompiler.backends.cpu.export.runtime.threads import in_parts, parts_for
from tcompiler.backends.cpu.export.runtime.trees import POSITION
from tcompiler.planner.cuts import LONGEST_ORDERED, WINDOW

# The last of a prepared tensor's copies has no levels. It heads a list of the orders that calls
# have found: each for some starts and cuts. The cuts and then the order follow the record.
NOTES = record("orders", after=TENSOR)
_ORDER = record("next_order", "of_starts", "cuts")
_MOST_ORDERS = 16
_ROOTS_A_THREAD = 10_000


def notes_of(operand: At) -> At:
    while operand and operand.depth:
        operand = operand.copies
    return operand


def forget_orders(notes: At) -> None:
    order = notes and notes.orders
    while order:
        following = order.next_order
        free(order)
        order = following


def plan_visits(run: At, tasks: At, starts: At, operand: At) -> None:
    """Give each task its `visits`, which `operand` keeps if it is prepared, or else `tasks`."""
    notes = 0 if owner_of(run, starts) else notes_of(operand)
    order, known = notes and atomic_load(notes + TENSOR * WORD), 0
    while order and not _serves(order, tasks, starts):
        order, known = order.next_order, known + 1
    if order:
        _share_out(order, tasks)
        return
    size = _share_out(0, tasks)
    kept = notes and known < _MOST_ORDERS and malloc(size)
    order = kept or obtain(run, tasks, size)
    order.of_starts, order.cuts = starts, tasks.total
    for number in range(tasks.total):
        move(order + (_ORDER + 2 * number) * WORD, task_at(tasks, number) + TASK * WORD, 2 * WORD)
    _share_out(order, tasks)
    parts = min(parts_for(run, size, _ROOTS_A_THREAD), tasks.total)
    in_parts(run, _order_roots, [tasks, starts, parts], parts, parts)
    while kept:
        order.next_order = atomic_load(notes + TENSOR * WORD)
        kept = not replace_if(notes + TENSOR * WORD, order.next_order, order)


def _serves(order: At, tasks: At, starts: At) -> bool:
    alike: bool = order.of_starts == starts and order.cuts == tasks.total
    for end in range(2 * tasks.total if alike else 0):
        alike = alike and order[_ORDER + end] == task_at(tasks, end >> 1)[TASK + (end & 1)]
    return alike


def _share_out(order: At, tasks: At) -> At:
    """Gives the end of the order."""
    place = order + (_ORDER + 2 * tasks.total) * WORD
    for number in range(tasks.total):
        task = task_at(tasks, number)
        task.visits, place = place, place + task[TASK + 1] - task[TASK]
    return place


def _length(starts: At, root: int) -> At:
    return min(load(starts, root + 1, POSITION) - load(starts, root, POSITION), LONGEST_ORDERED)


def _order_roots(frame: At) -> None:
    tasks, starts, places = frame.work[0], frame.work[1], stack(LONGEST_ORDERED + 2)
    for number in range(frame.part, tasks.total, frame.work[2]):
        task = task_at(tasks, number)
        for first in range(task[TASK], task[TASK + 1], WINDOW):
            stop = min(first + WINDOW, task[TASK + 1])
            zero(places, (LONGEST_ORDERED + 2) * WORD)
            places[0] = first - task[TASK]
            for root in range(first, stop):
                places[_length(starts, root) + 1] += 1
            for length in range(LONGEST_ORDERED):
                places[length + 1] += places[length]
            for root in range(first, stop):
                length = _length(starts, root)
                store(task.visits, places[length], 1, root - first)
                places[length] += 1
