"""Changes of type: those that happen by themselves, @as and @bitcast."""

from tcompiler.backends.wse.emulator.csl import types
from tcompiler.backends.wse.emulator.csl.context import Context
from tcompiler.backends.wse.emulator.csl.memory import blank
from tcompiler.backends.wse.emulator.csl.types import ANONYMOUS, BOOL, FLOAT, INTEGER, Type
from tcompiler.backends.wse.emulator.csl.values import (
    Aggregate,
    Box,
    Computed,
    Known,
    Value,
    integer,
)
from tcompiler.errors import counted

NUMBERS = ("int", "float")
POINTERS = ("pointer", "many")


def retyped(value: Value, type: Type) -> Value:
    if isinstance(value, Aggregate):
        return Aggregate(type, value.items, value.names)
    if isinstance(value, Computed):
        return Computed(type, value.code)
    return Known(type, value.raw, value.wrapped)


def _fit(cx: Context, value: Value, type: Type, what: str) -> Value:
    sure = isinstance(value, Known) and isinstance(value.raw, int)
    if type.size and not (sure and type.low <= cx.known(value) <= type.high):
        cause = f"{what} is {{0}}, which does not fit in {type} ({type.low} to {type.high})"
        cx.require(f"{type.low} <= {{0}} <= {type.high}", cause, value)
    return retyped(value, type)


def points_alike(source: Type, target: Type) -> bool:
    """Whether a pointer of one type converts to the other by itself."""
    if source.kind not in POINTERS or target.kind not in POINTERS or source.const > target.const:
        return False
    if source.kind == target.kind:
        return source.element is target.element
    pointee = source.element
    return target.kind == "many" and pointee.kind == "array" and pointee.element is target.element


def coerce(cx: Context, value: Value, type: Type, what: str = "this value") -> Value:
    """`value` as a `type`, where CSL needs no cast. `what` names it in messages."""
    source = value.type
    if source is type:
        return value
    if source.kind == type.kind == "int" and (isinstance(value, Known) or source is INTEGER):
        return _fit(cx, value, type, what)
    if type.kind == "float" and source in (INTEGER, FLOAT):
        result = convert(cx, value, type, cost=0)
        if isinstance(value, Known):
            cause = f"{what} is {{1}}, which does not fit in {type}"
            cx.require("{0} - {0} == 0 or {1} - {1} != 0", cause, result, value)
        return result
    if points_alike(source, type):
        return retyped(value, type)
    if source.kind == "fn" and type.kind == "pointer" and type.const and type.element is source:
        return Known(type, Box(source, [value], 0, mutable=False))
    if type is ANONYMOUS and (source is types.MODULE or source.kind == "struct"):
        return value
    if isinstance(value, Aggregate) and source is ANONYMOUS:
        if type.kind in ("array", "struct"):
            return build(cx, type, value)
        if type is types.MODULE:
            return value
    hint = "; convert it with @as" if source.kind in NUMBERS and type.kind in NUMBERS else ""
    raise cx.error(f"{what} has type {source}, where {type} is expected{hint}")


def coerce_count(cx: Context, value: Value, type: Type, what: str) -> Value:
    """An integer argument of a builtin. A run-time one of another type is checked as it runs."""
    if isinstance(value, Computed) and value.type.kind == "int" and value.type is not type:
        if value.type is not INTEGER:
            cx.layout.warn(f"{what} has type {value.type}, where {type} is expected", cx.site)
        return _fit(cx, value, type, what)
    refuse_wrapped(cx, value, what)
    return coerce(cx, value, type, what)


def refuse_wrapped(cx: Context, value: Value, what: str) -> None:
    if isinstance(value, Known) and value.wrapped:
        raise cx.error(f"{what} does not fit in {value.type}: the arithmetic for it overflows")


def _names(value: Aggregate) -> tuple[str, ...]:
    """A tuple in memory is a struct whose fields are named by their positions."""
    return value.names or tuple(map(str, range(len(value.items))))


def build(cx: Context, type: Type, given: Aggregate) -> Aggregate:
    """The array or named struct with the items of an anonymous one."""
    if type.kind == "array":
        if given.names or len(given.items) != type.count:
            found = "named fields" if given.names else len(given.items)
            raise cx.error(f"{type} takes {counted(type.count, 'element')}, not {found}")
        return Aggregate(type, [coerce(cx, x, type.element, "an element") for x in given.items])
    if type.kind != "struct":
        raise cx.error(f"only an array or a struct is written with braces, not {type}")
    names = _names(given)
    if set(names) != set(type.names):
        found = ", ".join(given.names) or "unnamed items"
        raise cx.error(f"this struct has the fields {', '.join(type.names)}, not {found}")
    fields = dict(zip(names, given.items, strict=True))
    parts = zip(type.names, type.parts, strict=True)
    return Aggregate(type, [coerce(cx, fields[n], part, f".{n}") for n, part in parts], type.names)


def settled(cx: Context, value: Value) -> Value:
    """`value`, with an anonymous struct given the type of its fields, as a variable needs."""
    if not (isinstance(value, Aggregate) and value.type is ANONYMOUS):
        return value
    items = [settled(cx, item) for item in value.items]
    names = _names(value)
    type = types.struct_of({name: item.type for name, item in zip(names, items, strict=True)})
    return Aggregate(type, items, names)


def zero(cx: Context, type: Type) -> Value:
    if type.kind in ("array", "struct"):
        zeros = {part: zero(cx, part) for part in dict.fromkeys(type.parts)}
        items = [zeros[part] for part in type.parts] * type.count
        whole = Aggregate(type, items, type.names, all_zero=True)
        cx.work(whole.weight)
        return whole
    if type in (INTEGER, FLOAT):
        return coerce(cx, integer(0), type)
    if type is ANONYMOUS:
        return Aggregate(type, [])
    if not type.storable:
        raise cx.error(f"a {type} has no zero, so this needs a value")
    return Known(type, blank(type))


def common_type(cx: Context, first: Type, second: Type, what: str) -> Type:
    if first is second:
        return first
    for loose, firm in ((first, second), (second, first)):
        adapts = {INTEGER: NUMBERS, FLOAT: ("float",), ANONYMOUS: ("array", "struct")}.get(
            loose, ()
        )
        if firm.kind in adapts or points_alike(loose, firm):
            return firm
    if first.kind == second.kind == "pointer" and first.element.kind == "array":
        many = types.pointer_to(first.element.element, first.const or second.const, many=True)
        if points_alike(second, many):
            return many
    hint = "; convert one with @as" if first.kind in NUMBERS and second.kind in NUMBERS else ""
    raise cx.error(f"{what} have mixed types, {first} and {second}{hint}")


def convert(cx: Context, value: Value, type: Type, cost: int = 1) -> Value:
    """@as."""
    source = value.type
    if source.kind == "enum" and type.kind in NUMBERS:
        return convert(cx, retyped(value, source.element), type)
    if type.kind == "enum" and source.kind == "int":
        members = Known(types.ANONYMOUS, type.numbers)
        cx.require("{0} in {1}", "{0} is the value of no member of this enum", value, members)
        return retyped(value, type)
    if source is type or not {source.kind, type.kind} <= {"int", "float", "bool"}:
        return coerce(cx, value, type)
    if type is BOOL:
        return cx.compute(BOOL, "{0} != 0", value, cost=cost)
    if type.kind == "float":
        exact = "float({0})" if 0 < source.size < 8 or type is FLOAT else "to_float({0})"
        return cx.rounded(type, "{0}" if source.kind == "float" else exact, value, cost=cost)
    if source is FLOAT:
        cx.require("{0} - {0} == 0", f"{{0}} does not fit in {type}", value)
        return _fit(cx, cx.compute(INTEGER, "truncate({0})", value), type, "this value")
    if source is INTEGER:
        return _fit(cx, value, type, "this value")
    whole = {"float": "truncate({0})", "bool": "int({0})"}.get(source.kind, "{0}")
    return cx.rounded(type, whole, value, cost=cost)


def bitcast(cx: Context, value: Value, type: Type) -> Value:
    source = value.type
    if not (source.kind in NUMBERS and type.kind in NUMBERS and source.size == type.size > 0):
        raise cx.error(f"@bitcast needs two numeric types of one width, not {source} and {type}")
    if source is type:
        return value
    unsigned = types.UNSIGNED[type.size]
    if source.kind == "float":
        return cx.rounded(type, f"{source}_to_bits({{0}})", value)
    if type.kind == "float":
        return cx.compute(type, f"{type}_from_bits({{0}} & {unsigned.high})", value)
    return cx.rounded(type, "{0}", value)
