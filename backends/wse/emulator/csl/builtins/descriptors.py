"""Making and changing DSDs, which are the tuples that `image` describes."""

import math

from tcompiler.backends.wse.emulator.csl import operators, places, types
from tcompiler.backends.wse.emulator.csl.builtins.handles import usable
from tcompiler.backends.wse.emulator.csl.builtins.registry import (
    builtin,
    known,
    known_type,
    options,
)
from tcompiler.backends.wse.emulator.csl.context import Context, rule
from tcompiler.backends.wse.emulator.csl.conversions import POINTERS, coerce, coerce_count
from tcompiler.backends.wse.emulator.csl.modules import fields_of, look_up
from tcompiler.backends.wse.emulator.csl.places import value_of
from tcompiler.backends.wse.emulator.csl.syntax import Node, outside_subset, walk
from tcompiler.backends.wse.emulator.csl.types import (
    FABIN,
    FABOUT,
    I8,
    I16,
    INTEGER,
    MEM1D,
    MEM4D,
    U16,
    Type,
)
from tcompiler.backends.wse.emulator.csl.values import (
    NOTHING,
    Aggregate,
    Box,
    Known,
    Place,
    Value,
    integer,
    record,
)
from tcompiler.errors import counted

_MOST_VARIABLES = 4


def _base(cx: Context, found: Value | Place, name: str) -> Value:
    """A pointer to where a DSD starts, from an array or a pointer."""
    if found.type.kind == "array":
        pointer = places.address_of(cx, found, name)
    elif found.type.kind in POINTERS:
        pointer = places.load(cx, found)
    else:
        raise cx.error(f"the base of a DSD is an array or a pointer, not {found.type}")
    if isinstance(pointer, Known) and isinstance(pointer.raw, Box):
        raise cx.error("the base of a DSD must be in memory, not a compile-time variable")
    if not pointer.type.element.is_plain:
        raise cx.error(outside_subset(f"a DSD over the bytes of a {pointer.type.element}"))
    return pointer


def _affine(cx: Context, node: Node, variables: list[str]) -> list[Value]:
    """The coefficient of each variable, and then the constant."""

    def is_constant(part: Node) -> bool:
        return not any(each.kind == "name" and each.parts[0] in variables for each in walk(part))

    def combine(symbol: str, lefts: list[Value], rights: list[Value]) -> list[Value]:
        return [operators.binary(cx, symbol, a, b) for a, b in zip(lefts, rights, strict=True)]

    if is_constant(node):
        constant = coerce_count(cx, value_of(cx, node), INTEGER, "this index")
        return [*(integer(0) for _ in variables), constant]
    match node.kind, node.parts:
        case "name", (name,):
            return [integer(int(name == each)) for each in (*variables, "")]
        case "prefix", ("-", operand):
            return [operators.unary(cx, "-", x) for x in _affine(cx, operand, variables)]
        case "builtin", ("@as", [_, operand]):
            return _affine(cx, operand, variables)
        case "binary", (left, "+" | "-" as symbol, right):
            return combine(symbol, _affine(cx, left, variables), _affine(cx, right, variables))
        case "binary", (left, "*", right) if is_constant(left) or is_constant(right):
            factor, other = (left, right) if is_constant(left) else (right, left)
            terms = _affine(cx, other, variables)
            return combine("*", terms, _affine(cx, factor, variables)[-1:] * len(terms))
    raise cx.error(f"a tensor access must be affine in {', '.join(variables)}", node.site)


@rule("access")
def _access(
    cx: Context, variables: list[str], lengths: list[Node], name: str, indices: list[Node]
) -> Value:
    count = len(variables)
    if not 1 <= len(set(variables)) == count == len(lengths) <= _MOST_VARIABLES:
        raise cx.error(
            "a tensor access has one to four different variables, and an extent for each"
        )
    base = _base(cx, look_up(cx, name), name)
    pointee = base.type.element
    is_array = base.type.kind == "pointer" and pointee.kind == "array"
    shape = pointee.shape if is_array else (1,)
    if len(indices) != len(shape):
        raise cx.error(f"{name} takes {counted(len(shape), 'index')}, not {len(indices)}")
    with cx.at_compile_time():
        extents = [coerce_count(cx, value_of(cx, each), U16, "the extent") for each in lengths]
        terms: list[Value] = [integer(0)] * (count + 1)
        for axis, index in enumerate(indices):
            step = f"{{0}} + {{1}} * {math.prod(shape[axis + 1 :])}"
            pairs = zip(terms, _affine(cx, index, variables), strict=True)
            terms = [cx.compute(INTEGER, step, total, term) for total, term in pairs]
    size = (pointee.element if is_array else pointee).size
    start = cx.compute(base.type, f"({{0}}[0] + {{1}} * {size}, {{0}}[1])", base, terms[-1])
    return Aggregate(types.ACCESS, [start, *extents, *terms[:-1]])


def _from_access(cx: Context, type: Type, access: Value) -> Value:
    if not (isinstance(access, Aggregate) and access.type is types.ACCESS):
        raise cx.error(f".tensor_access is written as in |i|{{n}} -> a[i], not as a {access.type}")
    start, *rest = access.items
    count = len(rest) // 2
    if type is MEM1D and count > 1:
        raise cx.error(f"a mem1d_dsd has one variable, not {count}; use a mem4d_dsd")
    strides = [coerce(cx, x, I8 if type is MEM1D else I16, "the stride") for x in rest[count:]]
    parts = (rest[:count], strides)
    extent, stride = (x[0] if type is MEM1D else Aggregate(types.ANONYMOUS, x) for x in parts)
    return cx.compute(type, "({0}[0], {1}, {2}, {0}[1])", start, extent, stride, cost=1)


def _counts(cx: Context, given: Value, type: Type, what: str) -> list[Value]:
    items = given.items if isinstance(given, Aggregate) else [given]
    return [coerce_count(cx, item, type, what) for item in items]


def _strides(cx: Context, jumps: list[Value], extents: list[Value]) -> list[Value]:
    """CSL lists the fastest variable first, and counts from where the faster ones have ended."""
    strides: list[Value] = []
    reach: Value = integer(0)
    for jump, extent in zip(jumps, reversed(extents), strict=True):
        strides.insert(0, cx.compute(INTEGER, "{0} + {1}", reach, jump))
        reach = cx.compute(INTEGER, "{0} + ({1} - 1) * {2}", reach, extent, strides[0])
    return strides


def _from_base(cx: Context, type: Type, config: Value) -> Value:
    fields = options(cx, config, f"a {type}", ("base_address", "extent"), ("stride", "offset"))
    base = fields["base_address"]
    if base.type.kind not in POINTERS:
        raise cx.error(f".base_address is a pointer, as in &a, not a {base.type}")
    extents = _counts(cx, fields["extent"], U16, "the extent")
    ones = Aggregate(types.ANONYMOUS, [integer(1)] * len(extents))
    jumps = _counts(cx, fields.get("stride", ones), I8 if type is MEM1D else I16, "the stride")
    if not 1 <= len(extents) == len(jumps) <= (1 if type is MEM1D else _MOST_VARIABLES):
        has = "one extent and one stride" if type is MEM1D else "one to four extents and strides"
        raise cx.error(f"a {type} has {has}, not {len(extents)} and {len(jumps)}")
    extent, stride = extents[0], jumps[0]
    if type is MEM4D:
        parts = (extents, _strides(cx, jumps, extents))
        extent, stride = (Aggregate(types.ANONYMOUS, part) for part in parts)
    return cx.compute(
        type,
        f"({{0}}[0] + {{3}} * {base.type.element.innermost.size}, {{1}}, {{2}}, {{0}}[1])",
        _base(cx, base, ".base_address"),
        extent,
        stride,
        coerce_count(cx, fields.get("offset", integer(0)), I16, "the offset"),
        cost=1,
    )


def fabric_dsd(cx: Context, type: Type, config: Value) -> Value:
    queue_type = types.INPUT_QUEUE if type is FABIN else types.OUTPUT_QUEUE
    named = {"fabric_color": types.COLOUR, queue_type.name: queue_type}
    fields = options(cx, config, f"a {type}", ("extent",), named)
    colour, queue = (
        usable(cx, fields[name], each, f".{name}") if name in fields else NOTHING
        for name, each in named.items()
    )
    extent = coerce_count(cx, fields["extent"], U16, "the extent")
    return cx.compute(type, "({0}, {1}, {2})", extent, colour, queue, cost=1)


@builtin("get_dsd", 2, takes_nodes=True)
def _get_dsd(cx: Context, written: Node, properties: Node) -> Value:
    type = known_type(cx, value_of(cx, written))
    if type.kind != "dsd":
        raise cx.error(
            f"@get_dsd makes a mem1d_dsd, mem4d_dsd, fabin_dsd or fabout_dsd, not {type}"
        )
    fields = fields_of(cx, value_of(cx, properties), f"a {type}")
    indexed = fields.pop("wavelet_index_offset", None) if type is not FABIN else None
    config = record(**fields)
    if type in (FABIN, FABOUT):
        dsd = fabric_dsd(cx, type, config)
    elif "tensor_access" in fields:
        options(cx, config, f"a {type} with .tensor_access", ("tensor_access",))
        dsd = _from_access(cx, type, fields["tensor_access"])
    else:
        dsd = _from_base(cx, type, config)
    if indexed and known(cx, indexed, types.BOOL, ".wavelet_index_offset"):
        return cx.compute(type, "(*{0}, None)", dsd)
    return dsd


def at_index(cx: Context, operand: Value, index: Value, element: Type) -> Value:
    """An operand of an operation that has an `.index`, which counts 16-bit words."""
    if operand.type in (MEM1D, MEM4D):
        template = "({0}[0] + 2 * {1}, *{0}[1:4]) if {0}[4:] else {0}"
    elif operand.type is FABOUT:
        cause = "a wavelet has no room for .index beside an element of 32 bits"
        cx.require(f"{element.size == 2} or not {{0}}[3:]", cause, operand)
        template = "(*{0}[:3], {1}) if {0}[3:] else {0}"
    else:
        return operand
    return cx.compute(operand.type, template, operand, index)


def _edit(
    cx: Context, dsd: Value, allowed: tuple[Type, ...], template: str, change: Value
) -> Value:
    if dsd.type not in allowed:
        raise cx.error(f"this changes a {' or '.join(map(str, allowed))}, not a {dsd.type}")
    return cx.compute(dsd.type, template, dsd, change, cost=1)


@builtin("increment_dsd_offset", 3)
def _increment_dsd_offset(cx: Context, dsd: Value, count: Value, written: Value) -> Value:
    type = known_type(cx, written)
    if not type.code:
        raise cx.error(f"a DSD moves by elements of a numeric type, not {type}")
    template = f"({{0}}[0] + {{1}} * {type.size},) + {{0}}[1:]"
    return _edit(cx, dsd, (MEM1D, MEM4D), template, coerce_count(cx, count, I16, "the offset"))


@builtin("set_dsd_length", 2)
def _set_dsd_length(cx: Context, dsd: Value, length: Value) -> Value:
    template = "({0}[0], {1}) + {0}[2:]" if dsd.type is MEM1D else "({1},) + {0}[1:]"
    length = coerce_count(cx, length, U16, "the length")
    return _edit(cx, dsd, (MEM1D, FABIN, FABOUT), template, length)


@builtin("set_dsd_stride", 2)
def _set_dsd_stride(cx: Context, dsd: Value, stride: Value) -> Value:
    stride = coerce_count(cx, stride, I8, "the stride")
    return _edit(cx, dsd, (MEM1D,), "({0}[0], {0}[1], {1}) + {0}[3:]", stride)


@builtin("set_dsd_base_addr", 2, takes_nodes=True)
def _set_dsd_base_addr(cx: Context, written: Node, base: Node) -> Value:
    dsd, pointer = value_of(cx, written), _base(cx, cx.evaluate(base), "the base")
    return _edit(cx, dsd, (MEM1D, MEM4D), "({1}[0], {0}[1], {0}[2], {1}[1]) + {0}[4:]", pointer)
