"""Calls: run at compile time, or written out, with each function translated once."""

from typing import Any

from tcompiler.backends.wse.emulator.csl.context import Context, Frame, Jump, Scope
from tcompiler.backends.wse.emulator.csl.conversions import coerce
from tcompiler.backends.wse.emulator.csl.limits import (
    MAX_CALL_DEPTH,
    STEPS_PER_CALL,
    STEPS_PER_TRANSLATION,
)
from tcompiler.backends.wse.emulator.csl.state import Function
from tcompiler.backends.wse.emulator.csl.syntax import Node, walk
from tcompiler.backends.wse.emulator.csl.types import VOID
from tcompiler.backends.wse.emulator.csl.values import (
    NOTHING,
    Aggregate,
    Computed,
    Value,
    identity,
    is_known,
)
from tcompiler.backends.wse.emulator.csl.writer import Writer
from tcompiler.errors import counted


def root_name(node: Node) -> str:
    """The variable that an expression is a part of, for messages too."""
    while node.kind in ("index", "member", "dereference"):
        node = node.parts[0]
    return str(node.parts[0]) if node.kind == "name" else "this value"


def _addressed(body: Node) -> frozenset[str]:
    taken = (node for node in walk(body) if node.kind == "prefix" and node.parts[0] == "&")
    return frozenset(root_name(node.parts[1]) for node in taken)


def _run_body(cx: Context, function: Function, frame: Frame) -> Value:
    if cx.call_depth >= MAX_CALL_DEPTH:
        raise cx.error(
            f"calls are nested more than {MAX_CALL_DEPTH} deep; is this recursion endless?"
        )
    cx.work(steps=STEPS_PER_TRANSLATION if frame.writer else STEPS_PER_CALL)
    cx.call_depth += 1
    try:
        with cx.entering(frame, function.node.site):
            cx.evaluate(function.node.parts[4])
    except Jump as jump:
        return jump.value
    finally:
        cx.call_depth -= 1
    if frame.result is not VOID:
        cause = f"{function.name} can reach its end without returning {frame.result}"
        raise cx.error(cause, function.node.site)
    return NOTHING


def _key(cx: Context, value: Value) -> Any:
    if isinstance(value, Aggregate):
        return value.type, value.names, tuple(_key(cx, item) for item in value.items)
    return value.type, identity(cx.known(value))


def translate(cx: Context, function: Function, fixed: dict[str, Value]) -> Writer:
    """The Python of a function, for these values of its compile-time arguments."""
    key = (function, *(_key(cx, value) for value in fixed.values()))
    if key in cx.functions:
        return cx.functions[key]
    writer = cx.functions[key] = Writer(f"f{len(cx.functions)}")
    _, _, parameters, _, body = function.node.parts
    scope: Scope = {**fixed}
    for parameter, type in zip(parameters, function.type.parts, strict=False):
        if parameter.parts[1] not in fixed:
            writer.parameters.append(writer.variable())
            scope[parameter.parts[1]] = Computed(type, writer.parameters[-1])
    result = function.type.parts[-1]
    frame = Frame(function.module, [scope], writer, result=result, addressed=_addressed(body))
    _run_body(cx, function, frame)
    writer.flush()
    writer.finished = True
    return writer


def call(cx: Context, function: Function, given: list[Value]) -> Value:
    *taken, result = function.type.parts
    if function.type.kind == "task":
        raise cx.error(f"{function.name} is a task, which cannot be called; @activate it")
    if len(given) != len(taken):
        count = counted(len(taken), "argument")
        raise cx.error(f"{function.name} takes {count}, not {len(given)}")
    arguments, fixed = {}, {}
    for parameter, type, value in zip(function.node.parts[2], taken, given, strict=True):
        is_comptime, name, _ = parameter.parts
        arguments[name] = coerce(cx, value, type, f"argument {name} of {function.name}")
        if is_comptime or not type.storable:
            fixed[name] = arguments[name]
    caller = cx.frame.writer
    folds = caller is None or not (result.storable or result is VOID)
    for name, value in (arguments if folds else fixed).items():
        if not is_known(value):
            raise cx.error(f"argument {name} of {function.name} must be known at compile time")
    if caller is None or folds:
        frame = Frame(function.module, [{**arguments}], within=cx.frame.within, result=result)
        return _run_body(cx, function, frame)

    callee = translate(cx, function, fixed)
    caller.callees.append(callee)
    passed = ", ".join(cx.code(value) for name, value in arguments.items() if name not in fixed)
    caller.pending += cx.layout.costs.call
    if not callee.finished:
        # The call is recursive. Meeting makes generators of all the functions on the cycle.
        cx.meet()
        callee.is_generator = True
        cause = f"recursion is more than {MAX_CALL_DEPTH} calls deep"
        cx.fault_unless(f"depth[0] < {MAX_CALL_DEPTH}", cause)
        caller.line("depth[0] += 1")
    caller.flush()
    caller.is_generator |= callee.is_generator
    value = cx.result_of(result, f"{'yield from ' * callee.is_generator}{callee.name}({passed})")
    if not callee.finished:
        caller.line("depth[0] -= 1")
    caller.met = False
    return value


def stack_bytes(cx: Context) -> int:
    """The most memory that local variables take at once."""
    deepest: dict[Writer, int] = {}

    def visit(writer: Writer, path: list[Writer]) -> int:
        if writer in path:
            for (function, *_), each in cx.functions.items():
                if each.frame_bytes and each in path[path.index(writer) :]:
                    raise cx.error(
                        f"{function.name} is recursive, so it cannot have a local array or struct, "
                        "or take the address of a local variable",
                        function.node.site,
                    )
            return 0
        if writer not in deepest:
            below = [visit(callee, [*path, writer]) for callee in writer.callees]
            deepest[writer] = writer.frame_bytes + max(below, default=0)
        return deepest[writer]

    return max((visit(writer, []) for writer in cx.functions.values()), default=0)
