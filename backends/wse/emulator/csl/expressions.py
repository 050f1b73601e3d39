"""Evaluates expressions, types among them."""

import contextlib
import functools
import itertools
import re
from typing import Any

from tcompiler.backends.wse.emulator.csl import functions, operators, places, types
from tcompiler.backends.wse.emulator.csl.context import Context, Jump, rule, suggestion
from tcompiler.backends.wse.emulator.csl.conversions import build, coerce, refuse_wrapped
from tcompiler.backends.wse.emulator.csl.limits import (
    MAX_ARRAY_ELEMENTS,
    MAX_INTEGER_BITS,
)
from tcompiler.backends.wse.emulator.csl.modules import global_of, look_up, type_of
from tcompiler.backends.wse.emulator.csl.places import value_of
from tcompiler.backends.wse.emulator.csl.syntax import Node
from tcompiler.backends.wse.emulator.csl.types import BOOL, INTEGER, TYPE, Type
from tcompiler.backends.wse.emulator.csl.values import (
    Aggregate,
    Box,
    Computed,
    Known,
    Place,
    Value,
    integer,
)
from tcompiler.errors import counted

_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\", "'": "'", '"': '"'}

rule("name")(look_up)


@functools.lru_cache(maxsize=4096)
def number_from(text: str) -> Known | None:
    """The value of a literal, or None if it is past the limit."""
    if len(text) > MAX_INTEGER_BITS + 2:
        return None
    base = {"0x": 16, "0b": 2}.get(text[:2].lower(), 10)
    if base == 10 and not text.isdigit():
        return Known(types.FLOAT, float(text)) if float(text) < float("inf") else None
    return integer(int(text, base)) if int(text, base).bit_length() <= MAX_INTEGER_BITS else None


@rule("number")
def _number(cx: Context, text: str) -> Value:
    if (value := number_from(text)) is None:
        raise cx.error(f"this number is too large; an integer has at most {MAX_INTEGER_BITS} bits")
    return value


@rule("string")
def _string(cx: Context, text: str) -> Value:
    def unescape(match: re.Match[str]) -> str:
        if len(match[1]) == 1 and match[1] not in _ESCAPES:
            raise cx.error(f"a string has no escape {match[0]!r}")
        return _ESCAPES.get(match[1]) or chr(int(match[1][1:], 16))

    return Known(types.STRING, re.sub(r"\\(x[0-9a-fA-F]{2}|.)", unescape, text[1:-1]))


@rule("binary")
def _binary(cx: Context, left: Node, symbol: str, right: Node) -> Value:
    return operators.binary(cx, symbol, value_of(cx, left), value_of(cx, right))


@rule("logical")
def _logical(cx: Context, left: Node, symbol: str, right: Node) -> Value:
    def operand(node: Node) -> Value:
        return coerce(cx, value_of(cx, node), BOOL, f"an operand of '{symbol}'")

    first = operand(left)
    if not isinstance(first, Computed):
        return operand(right) if cx.known(first) == (symbol == "and") else first
    cx.charge()
    result = cx.writer.assign(first.code)
    with (
        cx.writer.inside(cx.open(f"if {'not ' * (symbol == 'or')}{result}:")),
        contextlib.suppress(Jump),
    ):
        cx.writer.line(f"{result} = {cx.code(operand(right))}")
    return Computed(BOOL, result)


def _reference(cx: Context, node: Node) -> Value | Place:
    """As evaluating, but a part of a constant is found in the whole of it, in memory."""
    if node.kind != "index":
        return cx.evaluate(node)
    whole, name = _reference(cx, node.parts[0]), functions.root_name(node)
    if (
        isinstance(whole, Aggregate | Computed)
        and whole.type.kind == "array"
        and whole.type.storable
    ):
        whole = places.in_memory(cx, whole, name)
    return places.element_of(cx, whole, [value_of(cx, each) for each in node.parts[1]], name)


@rule("prefix")
def _prefix(cx: Context, symbol: str, operand: Node) -> Value:
    if symbol == "&":
        return places.address_of(cx, _reference(cx, operand), functions.root_name(operand))
    return operators.unary(cx, symbol, value_of(cx, operand))


@rule("comptime_value")
@rule("comptime_block")
def _comptime(cx: Context, operand: Node) -> Value:
    with cx.at_compile_time():
        return value_of(cx, operand)


@rule("dereference")
def _dereference(cx: Context, operand: Node) -> Place:
    pointer = value_of(cx, operand)
    if pointer.type.kind == "many":
        raise cx.error(f"a {pointer.type} is read with an index, as in p[0]")
    return places.dereference(cx, pointer)


@rule("index")
def _index(cx: Context, whole: Node, indices: list[Node]) -> Value | Place:
    found = cx.evaluate(whole)
    name = whole.parts[1] if whole.kind == "member" else functions.root_name(whole)
    return places.element_of(cx, found, [value_of(cx, each) for each in indices], name)


@rule("member")
def _member(cx: Context, owner: Node, name: str) -> Value | Place:
    whole = cx.evaluate(owner)
    if whole.type.kind == "pointer" and whole.type.element.kind == "struct":
        whole = places.dereference(cx, places.load(cx, whole))
    held = whole.items[whole.index] if isinstance(whole, Box) else whole
    type = held.type
    names = held.names if isinstance(held, Aggregate) else type.names * (type.kind == "struct")
    if name in names:
        number = names.index(name)
        return places.part_of(
            cx, whole, integer(number), type.parts[number] if type.parts else type
        )
    if isinstance(held, Known) and type is types.MODULE:
        names = tuple(held.raw.declarations)
        if name in held.raw.declarations:
            return global_of(cx, held.raw, name)
    elif isinstance(held, Known) and type is TYPE and held.raw.kind == "enum":
        names = held.raw.names
        if name in names:
            return Known(held.raw, held.raw.numbers[names.index(name)])
    what = owner.parts[-1] if owner.kind in ("name", "member") else f"this {type}"
    raise cx.error(f"{what} has no member {name}{suggestion(name, names)}")


@rule("call")
def _call(cx: Context, callee: Node, arguments: list[Node]) -> Value:
    target = value_of(cx, callee)
    if target.type.kind == "pointer" and target.type.element.kind == "fn":
        target = places.load(cx, places.dereference(cx, target))
    if target.type is not types.NATIVE and target.type.kind not in ("fn", "task"):
        raise cx.error(f"a value of type {target.type} cannot be called")
    given = [value_of(cx, each) for each in arguments]
    if target.type is not types.NATIVE:
        return functions.call(cx, cx.known(target), given)
    name, count, function = cx.known(target)
    if len(given) != count:
        raise cx.error(f"{name} takes {counted(count, 'argument')}, not {len(given)}")
    result: Value = function(cx, *given)
    return result


def _distinct(cx: Context, names: list[str]) -> tuple[str, ...]:
    if len(set(names)) < len(names):
        repeated = next(name for n, name in enumerate(names) if name in names[:n])
        raise cx.error(f"{repeated} is named twice")
    return tuple(names)


@rule("anonymous")
def _anonymous(cx: Context, *items: Node) -> Aggregate:
    names = [item.parts[0] for item in items if item.kind == "field"]
    if 0 < len(names) < len(items):
        raise cx.error("either every item has a name, or none has")
    values = [value_of(cx, item.parts[1] if names else item) for item in items]
    return Aggregate(types.ANONYMOUS, values, _distinct(cx, names))


@rule("literal")
def _literal(cx: Context, written: Node, *items: Node) -> Value:
    return build(cx, type_of(cx, written), _anonymous(cx, *items))


def _compile_time_integer(cx: Context, node: Node, what: str) -> Any:
    with cx.at_compile_time():
        value = value_of(cx, node)
    refuse_wrapped(cx, value, what)
    return cx.known(coerce(cx, value, INTEGER, what))


def _sized(cx: Context, type: Type) -> Value:
    if type.scalars > MAX_ARRAY_ELEMENTS:
        raise cx.error(
            f"{type} is over budget: a PE has {cx.layout.data_bytes:,} bytes of memory for data, "
            f"and even at compile time the limit is {MAX_ARRAY_ELEMENTS:,} elements"
        )
    return Known(TYPE, type)


@rule("array_type")
def _array_type(cx: Context, sizes: list[Node], element: Node) -> Value:
    shape = tuple(_compile_time_integer(cx, size, "the size of this array") for size in sizes)
    if not shape or min(shape) < 0:
        raise cx.error(f"an array needs sizes of 0 or more, not {list(shape)}")
    return _sized(cx, types.array_of(shape, type_of(cx, element)))


@rule("pointer_type")
def _pointer_type(cx: Context, const: str | None, element: Node) -> Value:
    return Known(TYPE, types.pointer_to(type_of(cx, element), bool(const)))


@rule("many_type")
def _many_type(cx: Context, const: str | None, element: Node) -> Value:
    return Known(TYPE, types.pointer_to(type_of(cx, element), bool(const), many=True))


@rule("function_type")
def _function_type(cx: Context, kind: str, parameters: list[Node], result: Node) -> Value:
    taken = tuple(type_of(cx, each.parts[-1]) for each in parameters)
    return Known(TYPE, types.function_of(kind, taken, type_of(cx, result)))


@rule("struct_type")
def _struct_type(cx: Context, *fields: Node) -> Value:
    _distinct(cx, [each.parts[0] for each in fields])
    return _sized(cx, types.struct_of({f.parts[0]: type_of(cx, f.parts[1]) for f in fields}))


@rule("enum_type")
def _enum_type(cx: Context, written: Node, *enumerators: Node) -> Value:
    base = type_of(cx, written)
    if base.kind != "int" or base is INTEGER:
        raise cx.error(f"an enum is based on an integer type, not {base}")
    _distinct(cx, [each.parts[0] for each in enumerators])
    written_out = {
        name: _compile_time_integer(cx, given, name)
        for name, given in (each.parts for each in enumerators)
        if given
    }
    taken = set(written_out.values())
    if len(taken) < len(written_out):
        raise cx.error("two members of this enum have the same value")
    # The other members count up from zero, past the values that are taken.
    free = (number for number in itertools.count() if number not in taken)
    members = {}
    for name, given in (each.parts for each in enumerators):
        number = integer(written_out[name] if given else next(free))
        members[name] = cx.known(coerce(cx, number, base, name))
    return Known(TYPE, types.enum_of(base, members))
