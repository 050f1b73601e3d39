"""Blocks, local declarations, assignments, loops and jumps."""

import contextlib
from collections.abc import Iterable, Iterator

from tcompiler.backends.wse.emulator.csl import operators, places
from tcompiler.backends.wse.emulator.csl.branches import condition
from tcompiler.backends.wse.emulator.csl.context import Context, Jump, Loop, Scope, rule
from tcompiler.backends.wse.emulator.csl.conversions import coerce, settled
from tcompiler.backends.wse.emulator.csl.functions import root_name
from tcompiler.backends.wse.emulator.csl.limits import MAX_NESTED_LOOPS
from tcompiler.backends.wse.emulator.csl.modules import alignment_of, initial_value
from tcompiler.backends.wse.emulator.csl.places import value_of
from tcompiler.backends.wse.emulator.csl.syntax import Node
from tcompiler.backends.wse.emulator.csl.types import INTEGER, RANGE
from tcompiler.backends.wse.emulator.csl.values import (
    NOTHING,
    Aggregate,
    Box,
    Computed,
    Known,
    Place,
    Register,
    Value,
    copied,
    integer,
)


def _run(cx: Context, statements: Iterable[Node], scope: Scope) -> None:
    frame = cx.frame
    frame.scopes.append(scope)
    try:
        for statement in statements:
            if frame.writer:
                frame.writer.met = False
            cx.evaluate(statement)
    finally:
        frame.scopes.pop()


@rule("block")
def _block(cx: Context, *statements: Node) -> Value:
    _run(cx, statements, {})
    return NOTHING


def _variable(cx: Context, name: str, value: Value, alignment: int) -> Place:
    if cx.frame.writer is None:
        return Box(value.type, [copied(value)], 0)
    value = settled(cx, value)
    type = value.type
    if type.storable and type.kind not in ("array", "struct") and name not in cx.frame.addressed:
        return Register(type, cx.writer.assign(cx.code(value)))
    place = places.allocate(cx, name, type, local=True, alignment=alignment)
    places.store(cx, place, value)
    return place


@rule("declaration")
def _declaration(
    cx: Context,
    storage: str,
    name: str,
    written: Node | None,
    aligned: Node | None,
    given: Node | None,
) -> Value:
    if storage == "param":
        raise cx.error("a param is declared at the top level of a file")
    scope = cx.frame.scopes[-1]
    if name in scope:
        raise cx.error(f"{name} is already declared in this block")
    value, alignment = initial_value(cx, storage, name, written, given), alignment_of(cx, aligned)
    scope[name] = _variable(cx, name, value, alignment) if storage == "var" else value
    return NOTHING


@rule("assignment")
def _assignment(cx: Context, target: Node, symbol: str, source: Node) -> Value:
    if symbol == "=" and target.kind == "name" and target.parts[0] == "_":
        value_of(cx, source)
        return NOTHING
    place = cx.evaluate(target)
    if isinstance(place, Value) or not (isinstance(place, Register) or place.mutable):
        raise cx.error(f"{root_name(target)} is constant, and cannot be assigned to")
    if symbol == "=":
        value = value_of(cx, source)
    else:
        value = operators.binary(cx, symbol[:-1], places.load(cx, place), value_of(cx, source))
    places.store(cx, place, value)
    return NOTHING


@rule("return")
def _return(cx: Context, given: Node | None) -> Value:
    if cx.frame.result is None:
        raise cx.error("return stands only in a function or a task")
    value = coerce(cx, value_of(cx, given) if given else NOTHING, cx.frame.result, "the result")
    if writer := cx.frame.writer:
        writer.flush()
        writer.line(f"return {cx.code(value)}")
    raise Jump("return", value)


def _innermost_loop(cx: Context, word: str) -> Loop:
    if not cx.frame.loops:
        raise cx.error(f"{word} stands only in a loop")
    return cx.frame.loops[-1]


def _take_step(cx: Context, loop: Loop) -> None:
    """Evaluates the step of a `while`, which cannot see the names of its body."""
    if loop.step:
        if loop.step.kind in ("break", "continue"):
            raise cx.error(f"{loop.step.kind} cannot be the step of a loop", loop.step.site)
        frame = cx.frame
        scopes, frame.scopes = frame.scopes, frame.scopes[: loop.scopes]
        try:
            _run(cx, [loop.step], {})
        finally:
            frame.scopes = scopes


@rule("break")
def _break(cx: Context) -> Value:
    _innermost_loop(cx, "break").is_left = True
    if writer := cx.frame.writer:
        writer.flush()
        writer.line("break")
    raise Jump("break")


@rule("continue")
def _continue(cx: Context) -> Value:
    loop = _innermost_loop(cx, "continue")
    if writer := cx.frame.writer:
        _take_step(cx, loop)
        writer.flush()
        writer.line("continue")
    raise Jump("continue")


@contextlib.contextmanager
def _looping(cx: Context, step: Node | None) -> Iterator[Loop]:
    loops = cx.frame.loops
    if cx.frame.writer and len(loops) >= MAX_NESTED_LOOPS:
        raise cx.error(f"run-time loops are nested more than {MAX_NESTED_LOOPS} deep")
    loops.append(Loop(step, len(cx.frame.scopes)))
    try:
        yield loops[-1]
    finally:
        loops.pop()


def _iterate(cx: Context, body: Node, scope: Scope) -> bool:
    """Runs a loop's body at compile time, and says whether the loop goes on."""
    cx.work()
    try:
        _run(cx, [body], scope)
    except Jump as jump:
        if jump.kind == "return":
            raise
        return jump.kind == "continue"
    return True


def _write_body(cx: Context, loop: Loop, body: Node, scope: Scope) -> None:
    cx.writer.pending += cx.layout.costs.iteration
    cx.meet()
    with contextlib.suppress(Jump):
        _run(cx, [body], scope)
        _take_step(cx, loop)


@rule("while")
def _while(cx: Context, test: Node, step: Node | None, body: Node) -> Value:
    writer = cx.frame.writer
    with _looping(cx, step) as loop:
        if writer is None:
            while cx.known(condition(cx, test)) and _iterate(cx, body, {}):
                _take_step(cx, loop)
            return NOTHING
        with writer.inside(cx.open("while True:")):
            holds = condition(cx, test)
            if not (isinstance(holds, Known) and holds.raw is True):
                loop.is_left = True
                writer.flush()
                writer.line(f"if not {cx.code(holds)}: break")
            _write_body(cx, loop, body, {})
    if not loop.is_left:
        raise Jump("return")
    return NOTHING


@rule("for")
def _for(cx: Context, over: Node, names: list[str], body: Node) -> Value:
    if len(names) not in (1, 2):
        raise cx.error("for names an element and perhaps its index, as in |v| or |v, i|")
    whole = cx.evaluate(over)
    if whole.type is RANGE:
        whole = places.load(cx, whole)
        assert isinstance(whole, Aggregate)
        bounds = whole.items
    elif whole.type.kind == "array":
        bounds = [integer(0), integer(whole.type.count), integer(1)]
        if cx.frame.writer and isinstance(whole, Aggregate):
            whole = places.in_memory(cx, whole, root_name(over))
    else:
        raise cx.error(f"for walks a @range or an array, not {whole.type}")

    def scope(position: Value, index: Value) -> Scope:
        if whole.type is not RANGE:
            position = places.load(cx, places.part_of(cx, whole, position, whole.type.element))
        return dict(zip(names, (position, index), strict=False))

    type, writer = bounds[0].type, cx.frame.writer
    with _looping(cx, None) as loop:
        if writer is None:
            for count, raw in enumerate(range(*map(cx.known, bounds))):
                if not _iterate(cx, body, scope(Known(type, raw), integer(count))):
                    break
            return NOTHING
        position, index = Computed(type, writer.variable()), Computed(INTEGER, writer.variable())
        sequence = f"range({', '.join(map(cx.code, bounds))})"
        header = f"for {position.code} in {sequence}:"
        if len(names) == 2:
            header = f"for {index.code}, {position.code} in enumerate({sequence}):"
        with writer.inside(cx.open(header)):
            _write_body(cx, loop, body, scope(position, index))
    return NOTHING
