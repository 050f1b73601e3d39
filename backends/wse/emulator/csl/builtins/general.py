"""Ranges, filled arrays, casts and assertions."""

from tcompiler.backends.wse.emulator.csl import conversions, types
from tcompiler.backends.wse.emulator.csl.builtins.registry import builtin, known, known_type
from tcompiler.backends.wse.emulator.csl.context import Context
from tcompiler.backends.wse.emulator.csl.conversions import POINTERS, coerce, coerce_count, retyped
from tcompiler.backends.wse.emulator.csl.modules import fields_of
from tcompiler.backends.wse.emulator.csl.places import value_of
from tcompiler.backends.wse.emulator.csl.syntax import Node, outside_subset
from tcompiler.backends.wse.emulator.csl.types import BOOL, STRING, Type
from tcompiler.backends.wse.emulator.csl.values import Aggregate, Box, Known, Value, integer, record


@builtin("range", 2, 4)
def _range(cx: Context, written: Value, *bounds: Value) -> Value:
    type = known_type(cx, written)
    if type.kind != "int":
        raise cx.error(f"a range is of an integer type, not {type}")
    if len(bounds) == 1:
        bounds = (integer(0), bounds[0], integer(1))
    named = zip(bounds, ("start", "end", "step"), strict=True)
    items = [coerce_count(cx, bound, type, f"the {name} of this range") for bound, name in named]
    cx.require("{0} != 0", "the step of this range is zero", items[2])
    return Aggregate(types.RANGE, items)


def _array_type(cx: Context, written: Value) -> Type:
    type = known_type(cx, written)
    if type.kind != "array":
        raise cx.error(f"an array type is expected here, as in [8]f32, not {type}")
    return type


@builtin("zeros", 1)
def _zeros(cx: Context, written: Value) -> Value:
    return conversions.zero(cx, _array_type(cx, written))


@builtin("constants", 2)
def _constants(cx: Context, written: Value, fill: Value) -> Value:
    type = _array_type(cx, written)
    return Aggregate(type, [coerce(cx, fill, type.element, "the element")] * type.count)


@builtin("as", 2)
def _as(cx: Context, written: Value, value: Value) -> Value:
    return conversions.convert(cx, value, known_type(cx, written))


@builtin("bitcast", 2)
def _bitcast(cx: Context, written: Value, value: Value) -> Value:
    return conversions.bitcast(cx, value, known_type(cx, written))


@builtin("ptrcast", 2)
def _ptrcast(cx: Context, written: Value, pointer: Value) -> Value:
    type = known_type(cx, written)
    if type.kind not in POINTERS or pointer.type.kind not in POINTERS:
        raise cx.error(f"@ptrcast needs two pointer types, not {pointer.type} and {type}")
    if isinstance(pointer, Known) and isinstance(pointer.raw, Box):
        return coerce(cx, pointer, type, "this pointer to a compile-time variable")
    if not type.element.storable:
        raise cx.error(f"memory cannot hold a {type.element}")
    old, new = pointer.type.element.innermost, type.element.innermost
    if old is not new and not (old.is_plain and new.is_plain):
        raise cx.error(outside_subset(f"reading the bytes of a pointer or DSD ({old} as {new})"))
    if (alignment := type.element.alignment) > pointer.type.element.alignment:
        cause = f"this pointer into {{0[1].name}} is not aligned to {alignment} bytes"
        cx.require(f"{{0}}[0] % {alignment} == 0", cause, pointer)
    return retyped(pointer, type)


@builtin("assert", 1)
def _assert(cx: Context, condition: Value) -> None:
    check = cx.fault_unless if cx.frame.writer else cx.require
    check("{0}", "@assert failed", coerce(cx, condition, BOOL, "the condition"))


@builtin("comptime_assert", 1, 2, takes_nodes=True)
def _comptime_assert(cx: Context, condition: Node, why: Node | None = None) -> None:
    with cx.at_compile_time():
        reason = f": {known(cx, value_of(cx, why), STRING, 'the reason')}" if why else ""
        if not known(cx, value_of(cx, condition), BOOL, "the condition"):
            raise cx.error(f"@comptime_assert failed{reason}")


@builtin("is_arch", 1)
def _is_arch(cx: Context, written: Value) -> Value:
    name = known(cx, written, STRING, "the architecture")
    if name not in ("wse", "wse1", "wse2", "wse3"):
        raise cx.error(f'the architecture is "wse2" or "wse3", not {name!r}')
    return Known(BOOL, name == cx.layout.arch)


@builtin("get_int", 1)
def _get_int(cx: Context, handle: Value) -> Value:
    if handle.type.kind == "enum":
        return retyped(handle, handle.type.element)
    if handle.type.kind != "handle" or handle.type is types.DIRECTION:
        raise cx.error(f"@get_int takes a colour, a queue or a task id, not {handle.type}")
    return retyped(handle, types.U16)


@builtin("concat_structs", 2)
def _concat_structs(cx: Context, *structs: Value) -> Value:
    first, second = (fields_of(cx, each, "an argument of @concat_structs") for each in structs)
    if repeated := [name for name in first if name in second]:
        raise cx.error(f"both structs have the field .{repeated[0]}")
    return record(**first, **second)
