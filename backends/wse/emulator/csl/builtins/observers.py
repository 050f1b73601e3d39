"""The libraries by which a program is watched: <time>, <simprint> and <debug>."""

import functools
import re
from collections.abc import Callable

import numpy as np

from tcompiler.backends.wse.emulator.csl import places, types
from tcompiler.backends.wse.emulator.csl.builtins.registry import known, library, options
from tcompiler.backends.wse.emulator.csl.context import Context
from tcompiler.backends.wse.emulator.csl.conversions import coerce
from tcompiler.backends.wse.emulator.csl.types import BOOL, F16, F32, STRING, U16, U32, Type
from tcompiler.backends.wse.emulator.csl.values import NOTHING, Aggregate, Known, Value, record
from tcompiler.errors import counted

_TIMESTAMP = types.array_of((3,), U16)
_TRACED = ("bool", "u8", "i8", "u16", "i16", "f16", "u32", "i32", "f32")
_SPELLINGS: dict[tuple[str, Type], Callable[[float], str]] = {
    ("d", U16): str,
    ("d", U32): str,
    ("X", U16): "{:04X}".format,
    ("X", U32): "{:08X}".format,
    ("b", U16): "{:016b}".format,
    ("b", U32): "{:032b}".format,
    ("f", F16): lambda x: str(np.float16(x)),
    ("f", F32): lambda x: str(np.float32(x)),
}


def _set_counter(method: str, cx: Context) -> Value:
    cx.charge()
    cx.writer.flush()
    cx.writer.line(f"counter.{method}(core.now)")
    return NOTHING


def _get_timestamp(cx: Context, pointer: Value) -> Value:
    pointer = coerce(cx, pointer, types.pointer_to(_TIMESTAMP, const=False), "the buffer")
    cx.writer.flush()
    words = cx.result_of(_TIMESTAMP, "counter.words(core.now)")
    places.store(cx, places.dereference(cx, pointer), words)
    return NOTHING


def time(cx: Context, params: dict[str, Value]) -> Value:
    return library(
        tsc_size_words=Known(U16, _TIMESTAMP.count),
        get_timestamp=(1, _get_timestamp),
        enable_tsc=(0, functools.partial(_set_counter, "enable")),
        disable_tsc=(0, functools.partial(_set_counter, "disable")),
        reset_tsc_counter=(0, functools.partial(_set_counter, "reset")),
    )


def _spelled(cx: Context, letter: str, value: Value) -> str:
    if (letter, value.type) not in _SPELLINGS:
        taken = " or ".join(type.name for each, type in _SPELLINGS if each == letter)
        raise cx.error(f"{{{letter}}} prints a {taken}, not {value.type}")
    return f"{cx.constant(_SPELLINGS[letter, value.type])}({cx.code(value)})"


def _formatted(cx: Context, pattern: Value, given: Value) -> list[str]:
    """The code of each piece of text."""
    parts = re.split(r"(\{\{|\{[dXbf]\}|\{)", known(cx, pattern, STRING, "the format"))
    if "{" in parts:
        raise cx.error("a format has {d}, {X}, {b} and {f}, and {{ for a brace")
    count = sum(part != "{{" for part in parts[1::2])
    if not isinstance(given, Aggregate) or len(given.items) != count:
        raise cx.error(f"this format takes a tuple of {counted(count, 'value')}")
    values, pieces = iter(given.items), [cx.constant(parts[0])]
    for field, text in zip(parts[1::2], parts[2::2], strict=True):
        filled = cx.constant("{") if field == "{{" else _spelled(cx, field[1], next(values))
        pieces += [filled, cx.constant(text)]
    return pieces


def simprint(cx: Context, params: dict[str, Value]) -> Value:
    fields = options(cx, record(**params), "<simprint>", (), ("enable",))
    is_enabled = known(cx, fields.get("enable", Known(BOOL, True)), BOOL, ".enable")

    def write(cx: Context, *pieces: str) -> Value:
        if is_enabled:
            cx.charge()
            # Waiting for the machine puts the lines of all PEs in the order of their cycles.
            cx.suspend(cx.constant(cx.site))
            cx.writer.line(f"printer.write(core.now, {', '.join(pieces)})")
        return NOTHING

    def number(letter: str, type: Type, cx: Context, value: Value) -> Value:
        return write(cx, _spelled(cx, letter, coerce(cx, value, type, "the argument")))

    def formatted(before: str, after: str, cx: Context, pattern: Value, given: Value) -> Value:
        return write(cx, before, *_formatted(cx, pattern, given), repr(after))

    bases = {"d": "_decimal", "X": "_hex", "b": "_binary", "f": ""}
    return library(
        print_string=(1, lambda cx, x: write(cx, cx.constant(known(cx, x, STRING, "the text")))),
        fmt=(2, functools.partial(formatted, "''", "\n")),
        fmt_no_nl=(2, functools.partial(formatted, "''", "")),
        fmt_with_coords=(2, functools.partial(formatted, "f'PE({core.x},{core.y}): '", "\n")),
        **{
            f"print_{type}{bases[letter]}": (1, functools.partial(number, letter, type))
            for letter, type in _SPELLINGS
        },
    )


def debug(cx: Context, params: dict[str, Value]) -> Value:
    fields = options(cx, record(**params), "<debug>", ("key", "buffer_size"))
    key = known(cx, fields["key"], STRING, ".key")
    words = known(cx, fields["buffer_size"], U16, ".buffer_size")
    if key in cx.bindings.traces:
        raise cx.error(f"two imports of <debug> have the key {key!r}")
    cx.bindings.traces.append(key)
    places.allocate(cx, "a trace's buffer", types.array_of((words,), U16), local=False)

    def keep(cx: Context, code: str) -> Value:
        cx.charge()
        cx.writer.flush()
        trace = f"traces[{cx.constant(key)}]"
        cx.writer.line(f"if len({trace}) < {words}: {trace}.append({code})")
        return NOTHING

    def typed(type: Type | None, cx: Context, value: Value) -> Value:
        if type is None and value.type.name not in (*_TRACED, STRING.name):
            raise cx.error(f"a {value.type} cannot be traced")
        return keep(cx, cx.code(coerce(cx, value, type or value.type, "the argument")))

    return library(
        trace=(1, functools.partial(typed, None)),
        trace_string=(1, functools.partial(typed, STRING)),
        trace_timestamp=(0, lambda cx: keep(cx, "counter.cycles(core.now)")),
        **{f"trace_{name}": (1, functools.partial(typed, types.NAMED[name])) for name in _TRACED},
    )
