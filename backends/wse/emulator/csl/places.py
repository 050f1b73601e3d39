"""Variables: making room for them, reading and writing them, and reaching their parts."""

from typing import Any

from tcompiler.backends.wse.emulator.csl import types
from tcompiler.backends.wse.emulator.csl.context import Context
from tcompiler.backends.wse.emulator.csl.conversions import POINTERS, coerce, settled
from tcompiler.backends.wse.emulator.csl.memory import ConstantRegion, blank
from tcompiler.backends.wse.emulator.csl.syntax import Node, outside_subset
from tcompiler.backends.wse.emulator.csl.types import F16, F32, INTEGER, Type
from tcompiler.backends.wse.emulator.csl.values import (
    Aggregate,
    Box,
    Computed,
    Known,
    Place,
    Register,
    Stored,
    Value,
    Varying,
    copied,
    integer,
    is_known,
    lift,
)
from tcompiler.errors import counted

_AGGREGATES = ("array", "struct")
_CONSTANT_REGION = Known(types.ANONYMOUS, ConstantRegion)


def check_budget(cx: Context, stack_bytes: int = 0) -> None:
    if (total := cx.data_bytes + stack_bytes) > (budget := cx.layout.data_bytes):
        largest = sorted([*cx.variables, (stack_bytes, "local variables")], reverse=True)[:4]
        raise cx.error(
            f"memory is over budget: the data take {total:,} bytes, and a PE has {budget:,} "
            f"for them ({', '.join(f'{name}: {size:,}' for size, name in largest if size)})"
        )


def allocate(cx: Context, name: str, type: Type, *, local: bool, alignment: int = 1) -> Stored:
    if not type.storable:
        if type.kind == "pointer" and type.element.kind == "fn":
            raise cx.error(outside_subset(f"{name}, a function pointer that is kept in memory,"))
        hint = "; give it a type such as i16 or f32" if type.kind in ("int", "float") else ""
        raise cx.error(f"{name} has type {type}, which exists only at compile time{hint}")
    size = type.size + -(cx.writer.frame_bytes if local else cx.data_bytes) % alignment
    if local:
        cx.writer.frame_bytes += size
    else:
        cx.variables.append((size, name))
        cx.data_bytes += size
    check_budget(cx, cx.writer.frame_bytes if local else 0)
    region = cx.memory.allocate(name, type.size, alignment)
    return Stored(type, integer(region.start), Known(types.ANONYMOUS, region), mutable=True)


def initialise(cx: Context, place: Stored, value: Value) -> None:
    if not (isinstance(value, Aggregate) and value.all_zero):
        cx.memory.write(place.type, cx.raw(place.address), cx.raw(value))


def in_memory(cx: Context, value: Value, name: str) -> Stored:
    """A place that holds a constant. It never changes, so a copy is as good as the original."""
    if value in cx.placed:
        return cx.placed[value]
    typed, is_static = settled(cx, value), is_known(value)
    place = allocate(cx, name, typed.type, local=not is_static)
    if is_static:
        initialise(cx, place, typed)
        cx.placed[value] = place
    else:
        store(cx, place, typed)
    place.mutable = False
    place.region = Known(types.ANONYMOUS, ConstantRegion(*cx.known(place.region)))
    return place


def require_writable(cx: Context, holder: Value, part: str = "") -> None:
    """For a write through a pointer or a DSD. `part` finds the region in `holder`."""
    cause = f"this writes to {{0{part}.name}}, which is constant; declare it with var"
    cx.require(f"not isinstance({{0}}{part}, {{1}})", cause, holder, _CONSTANT_REGION)


def _expand(type: Type, raw: Any) -> Value:
    if type.kind not in _AGGREGATES:
        return Known(type, raw)
    parts = type.parts * type.count
    items = [_expand(part, lift(tuple.__getitem__, raw, n)) for n, part in enumerate(parts)]
    return Aggregate(type, items, type.names)


def _reach(cx: Context, place: Stored) -> None:
    if not place.inside:
        size = place.type.size
        check = cx.fault_unless if cx.frame.writer else cx.require
        check(
            f"{{1}}[1] <= {{0}} <= {{1}}[2] - {size}",
            f"this access through a pointer is out of bounds: it takes {size} bytes at address "
            "{0}, and {1.name} runs from {1.start} up to {1.end}",
            place.address,
            place.region,
        )
    if cx.frame.writer:
        cx.meet()
        cx.charge(place.type.scalars)
    elif place.mutable and not cx.frame.within:
        raise cx.error("a var is known only at run time, but this is needed at compile time")


def _cell(cx: Context, code: str, place: Stored) -> str:
    view, shift = code.replace("?", "bool"), place.type.size.bit_length() - 1
    return f"as_{view}[{cx.code(place.address)} >> {shift}]"


def load(cx: Context, place: Value | Place) -> Value:
    if isinstance(place, Known | Aggregate):
        return place
    if isinstance(place, Box):
        return copied(place.items[place.index])
    if isinstance(place, Computed | Register):
        writer = cx.writer
        is_fixed = isinstance(place, Computed)
        return Computed(place.type, place.code if is_fixed else writer.assign(place.code))
    type = place.type
    _reach(cx, place)
    if cx.frame.writer is None:
        cx.work(steps=type.scalars)
        return _expand(type, cx.memory.read(type, cx.raw(place.address)))
    address = cx.code(place.address)
    if type.kind in _AGGREGATES:
        return cx.result_of(type, f"read({cx.constant(type)}, memory, objects, {address})")
    if not type.code:
        return cx.result_of(type, f"objects.get({address}, {cx.constant(blank(type))})")
    if type is F16:
        return cx.result_of(type, f"f16_from_bits({_cell(cx, 'H', place)})")
    name = cx.writer.assign(_cell(cx, type.code, place))
    if type is F32:
        cx.writer.line(f"if {name} != {name}: {name} = f32_from_bits({_cell(cx, 'I', place)})")
    return Computed(type, name)


def value_of(cx: Context, node: Node) -> Value:
    found = cx.evaluate(node)
    if isinstance(found, Known):
        return found
    outer, cx.site = cx.site, node.site
    value = load(cx, found)
    if isinstance(value, Aggregate):
        cx.work(value.weight)
    cx.site = outer
    return value


def _overwrite(items: list[Value], index: int, new: Value) -> None:
    """Item by item, so that pointers to the items see the new values."""
    old = items[index]
    if (
        isinstance(old, Aggregate)
        and isinstance(new, Aggregate)
        and (old.type, old.names, len(old.items)) == (new.type, new.names, len(new.items))
    ):
        for n, item in enumerate(new.items):
            _overwrite(old.items, n, item)
        new.items = old.items
    items[index] = new


def store(cx: Context, place: Value | Place, value: Value) -> None:
    if not (isinstance(place, Register) or (isinstance(place, Stored | Box) and place.mutable)):
        raise cx.error("this is constant, and cannot be assigned to")
    type = place.type
    value = coerce(cx, value, type)
    if isinstance(place, Box):
        if cx.frame.writer:
            raise cx.error("a compile-time variable cannot be assigned to at run time")
        _overwrite(place.items, place.index, copied(value))
        return
    if isinstance(place, Register):
        cx.writer.line(f"{place.code} = {cx.code(value)}")
        return
    if not place.inside:
        require_writable(cx, place.region)
    _reach(cx, place)
    if cx.frame.writer is None:
        cx.memory.write(type, cx.raw(place.address), cx.raw(value))
        return
    line, address, code = cx.writer.line, cx.code(place.address), cx.code(value)
    if type.kind in _AGGREGATES:
        line(f"write({cx.constant(type)}, memory, objects, {address}, {code})")
    elif not type.code:
        line(f"objects[{address}] = {code}")
    elif type is F16:
        line(f"{_cell(cx, 'H', place)} = f16_to_bits({code})")
    else:
        line(f"{_cell(cx, type.code, place)} = {code}")
        if type is F32:
            line(f"if {code} != {code}: {_cell(cx, 'I', place)} = f32_to_bits({code})")


def address_of(cx: Context, place: Value | Place, name: str) -> Value:
    if isinstance(place, Register):
        raise cx.error(f"the address of {name} cannot be taken here")
    if isinstance(place, Known | Computed | Aggregate):
        exists = settled(cx, place).type.storable
        place = in_memory(cx, place, name) if exists else Box(place.type, [place], 0, False)
    type = types.pointer_to(place.type, const=not place.mutable)
    if isinstance(place, Box):
        return Known(type, place)
    return cx.compute(type, "({0}, {1})", place.address, place.region)


def dereference(cx: Context, pointer: Value) -> Stored | Box:
    type = pointer.type
    if type.kind not in POINTERS:
        raise cx.error(f"this needs a pointer, not {type}")
    if isinstance(pointer, Known) and isinstance(box := pointer.raw, Box):
        return Box(box.type, box.items, box.index, not type.const)
    address, region = (cx.compute(INTEGER, part, pointer) for part in ("{0}[0]", "{0}[1]"))
    return Stored(type.element, address, region, not type.const, inside=False)


def part_of(cx: Context, whole: Value | Place, position: Value, type: Type) -> Value | Place:
    """An array's element by its flat position, or a struct's field by its number."""
    if isinstance(whole, Stored):
        if whole.type.kind == "struct":
            position, step = integer(whole.type.numbers[cx.known(position)]), 1
        else:
            step = type.size
        address = cx.compute(INTEGER, f"{{0}} + {{1}} * {step}", whole.address, position)
        return Stored(type, address, whole.region, whole.mutable, whole.inside)
    if isinstance(whole, Box):
        held = whole.items[whole.index]
        assert isinstance(held, Aggregate)
        index = cx.known(position)
        return Box(held.items[index].type, held.items, index, whole.mutable)
    if not isinstance(whole, Aggregate):
        return cx.compute(type, "{0}[{1}]", load(cx, whole), position, cost=1)
    varies = isinstance(position, Known) and isinstance(position.raw, Varying)
    if varies and whole.type.kind == "array" and type.kind in ("int", "float"):
        return cx.compute(type, "{0}[{1}]", whole, position)
    item: Value = whole.items[cx.known(position)]
    return item


def element_of(cx: Context, whole: Value | Place, indices: list[Value], name: str) -> Value | Place:
    for index in indices:
        if index.type.kind != "int":
            raise cx.error(f"an index is an integer, not {index.type}")
    if whole.type.kind == "many":
        whole = dereference(cx, load(cx, whole))
        if isinstance(whole, Stored) and len(indices) == 1:
            step = f"{{0}} + {{1}} * {whole.type.size}"
            whole.address = cx.compute(INTEGER, step, whole.address, indices[0])
            return whole
        if isinstance(whole, Stored):
            raise cx.error(f"a [*] pointer takes one index, not {len(indices)}")
        shape: tuple[int, ...] = (whole.type.count,)
    else:
        shape = whole.type.shape
    type = whole.type
    held = whole.items[whole.index] if isinstance(whole, Box) else whole
    if type is types.ANONYMOUS and isinstance(held, Aggregate) and not held.names:
        shape = (len(held.items),)
    elif type.kind == "struct" and type.names[:1] == ("0",):
        shape = (len(type.names),)
    elif type.kind != "array":
        hint = f"; write {name}.*[...]" if type.kind == "pointer" else ""
        raise cx.error(f"{name} has type {type}, which cannot be indexed{hint}")
    if len(indices) != len(shape):
        raise cx.error(f"{name} takes {counted(len(shape), 'index')}, not {len(indices)}")
    position = indices[0]
    for axis, (index, extent) in enumerate(zip(indices, shape, strict=True)):
        where = f" along axis {axis}" * (len(shape) > 1)
        cause = f"index {{0}} is out of bounds for {name}, which has {extent} elements{where}"
        cx.require(f"0 <= {{0}} < {extent}", cause, index)
        if axis:
            position = cx.compute(INTEGER, f"{{0}} * {extent} + {{1}}", position, index, cost=2)
    if type.kind != "array":
        return part_of(cx, whole, position, type.parts[cx.known(position)] if type.parts else type)
    if isinstance(whole, Aggregate) and isinstance(position, Computed):
        whole = in_memory(cx, whole, name)
    return part_of(cx, whole, position, type.element)
