"""Binding and signalling tasks, and initialising queues."""

import functools

from tcompiler.backends.wse.emulator.csl.builtins import handles
from tcompiler.backends.wse.emulator.csl.builtins.registry import builtin, options
from tcompiler.backends.wse.emulator.csl.context import Context
from tcompiler.backends.wse.emulator.csl.conversions import NUMBERS, coerce, retyped
from tcompiler.backends.wse.emulator.csl.state import BoundTask, Function
from tcompiler.backends.wse.emulator.csl.types import (
    COLOUR,
    DATA_TASK,
    INPUT_QUEUE,
    LOCAL_TASK,
    OUTPUT_QUEUE,
    VOID,
)
from tcompiler.backends.wse.emulator.csl.values import Known, Value


def _task(cx: Context, value: Value) -> Function:
    if value.type.kind != "task":
        raise cx.error(f"only a task can be bound, not a {value.type}")
    if value.type.parts[-1] is not VOID:
        raise cx.error(f"a task returns void, not {value.type.parts[-1]}")
    function: Function = cx.known(value)
    return function


def _bind(cx: Context, function: Function, number: int, is_data: bool) -> None:
    if first := cx.bindings.tasks.get(number):
        why = "; on wse2, colours and local task ids share ids" * (first.is_data != is_data)
        raise cx.error(
            f"task id {number} is bound twice: to {function.name} here, and to "
            f"{first.function.name} at {first.site}{why}"
        )
    cx.bindings.tasks[number] = BoundTask(function, is_data, cx.site)


@builtin("bind_local_task", 2, within="comptime")
def _bind_local_task(cx: Context, task: Value, id: Value) -> None:
    function = _task(cx, task)
    if len(function.type.parts) > 1:
        raise cx.error(f"a local task takes no arguments, but {function.name} does")
    _bind(cx, function, cx.known(handles.usable(cx, id, LOCAL_TASK, "the id")), False)


@builtin("bind_data_task", 2, within="comptime")
def _bind_data_task(cx: Context, task: Value, id: Value) -> None:
    function = _task(cx, task)
    widths = [each.size * (each.kind in NUMBERS) for each in function.type.parts[:-1]]
    if widths not in ([4], [2], [2, 2]):
        raise cx.error(
            f"a data task takes one 32-bit number, or one or two of 16 bits, but {function.name} "
            f"is a {function.type}"
        )
    type = handles.data_task_source(cx)
    source = retyped(coerce(cx, id, DATA_TASK, "the id"), type)
    _bind(cx, function, cx.known(handles.usable(cx, source, type, "the id")), True)


def task_id(cx: Context, target: Value, action: str) -> Value:
    """The id that a task, an id, or a data task's colour or queue stands for."""
    if target.type.kind == "task":
        function = cx.known(target)
        ids = [n for n, bound in cx.bindings.tasks.items() if bound.function is function]
        if len(ids) != 1:
            raise cx.error(f"the task {function.name} is bound to {len(ids) or 'no'} task ids")
        target = Known(DATA_TASK if cx.bindings.tasks[ids[0]].is_data else LOCAL_TASK, ids[0])
    if target.type is LOCAL_TASK:
        return target
    if action == "activate":
        raise cx.error(f"only a local task can be activated, not a {target.type}")
    if target.type in (COLOUR, INPUT_QUEUE):
        return handles.data_task_id(cx, target)
    if target.type is not DATA_TASK:
        raise cx.error(f"{action} takes a task or a task id, not {target.type}")
    return target


def _signal(action: str, cx: Context, target: Value) -> None:
    if cx.frame.writer:
        id = cx.code(task_id(cx, target, action))
        cx.charge()
        cx.on_core(f"core.{action}({id}, {cx.constant(cx.site)})")
    elif cx.frame.within == "comptime":
        cx.bindings.signals.append((action, target, cx.site))
    else:
        raise cx.error(f"@{action} stands only in run-time code or a top-level comptime block")


for _action in ("activate", "block", "unblock"):
    builtin(_action, 1)(functools.partial(_signal, _action))


@builtin("initialize_queue", 1, 2, within="comptime")
def _initialize_queue(cx: Context, queue: Value, config: Value | None = None) -> None:
    type, bindings = queue.type, cx.bindings
    if type not in (INPUT_QUEUE, OUTPUT_QUEUE):
        raise cx.error(f"@initialize_queue takes an input or output queue, not {type}")
    number = cx.known(handles.usable(cx, queue, type, "the queue"))
    name = f"{handles.NOUNS[type]} {number}"
    if number in (bindings.input_queues if type is INPUT_QUEUE else bindings.output_queues):
        raise cx.error(f"{name} is initialised twice; @initialize_queue is repeated")
    fields = options(cx, config, "a queue's configuration", (), ("color",)) if config else {}
    if type is OUTPUT_QUEUE and cx.layout.arch == "wse2":
        if fields:
            raise cx.error("an output queue takes no colour on wse2; its DSD has .fabric_color")
        bindings.output_queues[number] = None
        return
    if not fields:
        raise cx.error(f"{name} needs a colour, as in .{{ .color = c }}")
    colour = cx.known(handles.usable(cx, fields["color"], COLOUR, ".color"))
    (bindings.input_queues if type is INPUT_QUEUE else bindings.output_queues)[number] = colour
