"""Colours, queues, task ids and microthreads: which exist, and which are reserved."""

from tcompiler.backends.wse.emulator.csl.builtins.registry import builtin
from tcompiler.backends.wse.emulator.csl.context import Context
from tcompiler.backends.wse.emulator.csl.conversions import coerce, retyped
from tcompiler.backends.wse.emulator.csl.types import (
    COLOUR,
    DATA_TASK,
    INPUT_QUEUE,
    LOCAL_TASK,
    MICROTHREAD,
    OUTPUT_QUEUE,
    Type,
)
from tcompiler.backends.wse.emulator.csl.values import Known, Value

NOUNS = {
    COLOUR: "colour",
    INPUT_QUEUE: "input queue",
    OUTPUT_QUEUE: "output queue",
    LOCAL_TASK: "local task id",
    MICROTHREAD: "microthread",
}
_EITHER = {COLOUR: (0, 23), INPUT_QUEUE: (0, 7)}
_RANGES = {
    "wse2": {**_EITHER, OUTPUT_QUEUE: (0, 5), LOCAL_TASK: (0, 30)},
    "wse3": {**_EITHER, OUTPUT_QUEUE: (0, 7), LOCAL_TASK: (8, 30), MICROTHREAD: (0, 7)},
}
_MEMCPY = {COLOUR: (21, 22, 23), OUTPUT_QUEUE: (0,), LOCAL_TASK: (27, 28, 30), MICROTHREAD: (0,)}
_RESERVED: dict[str, dict[Type, tuple[int, ...]]] = {
    "wse2": {**_MEMCPY, INPUT_QUEUE: (0,)},
    "wse3": {**_MEMCPY, INPUT_QUEUE: (0, 1)},
}
_SYSTEM_TASK = 29


def make(cx: Context, type: Type, number: Value) -> Value:
    arch, noun = cx.layout.arch, NOUNS[type]
    if type not in _RANGES[arch]:
        raise cx.error(f"a {noun} is chosen by its id only on wse3")
    if number.type.kind != "int":
        raise cx.error(f"a {noun} is made from an integer, not {number.type}")
    low, high = _RANGES[arch][type]
    cause = f"{noun} {{0}} is out of range: {arch} has {low} to {high}"
    cx.require(f"{low} <= {{0}} <= {high}", cause, number)
    return retyped(number, type)


def usable(cx: Context, handle: Value, type: Type, what: str) -> Value:
    """A handle that the program is about to use. To name a reserved one does no harm."""
    handle = coerce(cx, handle, type, what)
    if type is LOCAL_TASK:
        cause = "local task id {0} is reserved by the system"
        cx.require(f"{{0}} != {_SYSTEM_TASK}", cause, handle)
    if cx.layout.uses_memcpy:
        cause = f"{NOUNS[type]} {{0}} is reserved by memcpy"
        cx.require(f"{{0}} not in {_RESERVED[cx.layout.arch][type]}", cause, handle)
    return handle


def refuse_reserved_routes(cx: Context) -> None:
    """Checks the layout's routes, some of which may have come before its import of memcpy."""
    for colour in _MEMCPY[COLOUR]:
        for routes in cx.layout.routes.values():
            if colour in routes:
                with cx.entering(cx.frame, routes[colour].site):
                    usable(cx, Known(COLOUR, colour), COLOUR, "the colour")


def data_task_source(cx: Context) -> Type:
    return COLOUR if cx.layout.arch == "wse2" else INPUT_QUEUE


@builtin("get_data_task_id", 1)
def data_task_id(cx: Context, source: Value) -> Value:
    if source.type is not (type := data_task_source(cx)):
        raise cx.error(f"a data task on {cx.layout.arch} belongs to a {type}, not {source.type}")
    return retyped(source, DATA_TASK)


builtin("get_color", 1)(lambda cx, number: make(cx, COLOUR, number))
builtin("get_input_queue", 1)(lambda cx, number: make(cx, INPUT_QUEUE, number))
builtin("get_output_queue", 1)(lambda cx, number: make(cx, OUTPUT_QUEUE, number))
builtin("get_local_task_id", 1)(lambda cx, number: make(cx, LOCAL_TASK, number))
builtin("get_ut_id", 1)(lambda cx, number: make(cx, MICROTHREAD, number))
