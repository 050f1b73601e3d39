"""Copies of files, their globals, and the look-up of names."""

from tcompiler.backends.wse.emulator.csl import types
from tcompiler.backends.wse.emulator.csl.context import Context, Frame, suggestion
from tcompiler.backends.wse.emulator.csl.conversions import coerce, settled, zero
from tcompiler.backends.wse.emulator.csl.limits import MAX_IMPORT_DEPTH, MAX_MODULES
from tcompiler.backends.wse.emulator.csl.places import allocate, initialise, value_of
from tcompiler.backends.wse.emulator.csl.sources import Source
from tcompiler.backends.wse.emulator.csl.state import Function, Module
from tcompiler.backends.wse.emulator.csl.syntax import Node, outside_subset, walk
from tcompiler.backends.wse.emulator.csl.types import Type
from tcompiler.backends.wse.emulator.csl.values import Aggregate, Known, Place, Value
from tcompiler.backends.wse.emulator.image import Direction

DIRECTIONS: tuple[Direction, ...] = ("NORTH", "SOUTH", "EAST", "WEST", "RAMP")
_PREDEFINED: dict[str, Value] = {
    "true": Known(types.BOOL, True),
    "false": Known(types.BOOL, False),
    **{name: Known(types.DIRECTION, n) for n, name in enumerate(DIRECTIONS)},
    **{name: Known(types.TYPE, type) for name, type in types.NAMED.items()},
}
_UNSUPPORTED = {
    "anytype": "generics",
    "control_task_id": "control tasks",
    **dict.fromkeys(("dsr_dest", "dsr_src0", "dsr_src1", "xdsr", "sr"), "DSRs"),
    **dict.fromkeys(("dsr_fifo_dest", "dsr_fifo_src1", "fifo_dsd"), "FIFOs"),
    **dict.fromkeys(("bf16", "cb16"), "floats other than f16 and f32"),
    "circbuf_dsd": "circular buffers",
}


def fields_of(cx: Context, value: Value, what: str) -> dict[str, Value]:
    if not isinstance(value, Aggregate) or len(value.names) != len(value.items):
        found = "a tuple" if value.type is types.ANONYMOUS else value.type
        raise cx.error(f"{what} must be a struct, as in .{{ .name = value }}, not {found}")
    return dict(zip(value.names, value.items, strict=True))


def type_of(cx: Context, node: Node) -> Type:
    with cx.at_compile_time():
        value = value_of(cx, node)
    if value.type is not types.TYPE:
        raise cx.error(f"a type is expected here, not a value of type {value.type}", node.site)
    type: Type = cx.known(value)
    return type


def instantiate(
    cx: Context, source: Source, params: dict[str, Value], importer: Module | None
) -> Module:
    importers = (*importer.importers, importer) if importer else ()
    if len(importers) > MAX_IMPORT_DEPTH:
        names = [each.source.name for each in importers]
        if source.name in names:
            cycle = [
                source.name,
                *names[len(names) - names[::-1].index(source.name) :],
                source.name,
            ]
            raise cx.error(f"these files import each other in a cycle: {' -> '.join(cycle)}")
        raise cx.error(f"imports are nested more than {MAX_IMPORT_DEPTH} deep")
    cx.work(steps=len(source.items))
    if len(cx.modules) >= MAX_MODULES and cx.frame.within != "layout":
        raise cx.error(f"this program imports more than {MAX_MODULES:,} modules; is there a cycle?")
    module = Module(source, params, importers)
    for item in source.items:
        if item.kind in ("declaration", "function"):
            name = item.parts[1]
            if name in module.declarations:
                first = module.declarations[name].site.line
                raise cx.error(f"{name} is already declared, on line {first}", item.site)
            module.declarations[name] = item
    declared = [name for name, item in module.declarations.items() if item.parts[0] == "param"]
    for name in params:
        if name not in declared:
            cause = f"{source.name} has no param {name}{suggestion(name, declared)}"
            cx.layout.warn(cause, cx.site if cx.site.text else None)
    for name in declared:
        if name not in params and module.declarations[name].parts[4] is None:
            giver = f"by {cx.site}" if cx.site.text else f"with --params={name}:VALUE"
            cause = f"param {name} has no value; it has no default, and is not given {giver}"
            raise cx.error(cause, module.declarations[name].site)
    cx.modules.append(module)
    return module


def _function(cx: Context, module: Module, node: Node) -> Value:
    kind, name, parameters, result, _ = node.parts
    seen: set[str] = set()
    taken = []

    def fixed_type(written: Node) -> Type:
        for part in walk(written):
            word = part.parts[0] if part.kind == "name" else ""
            if word in seen and word not in module.declarations and word not in _PREDEFINED:
                what = f"a type that depends on the argument {word} (generics)"
                raise cx.error(outside_subset(what), part.site)
        return type_of(cx, written)

    for parameter in parameters:
        _, word, written = parameter.parts
        taken.append(fixed_type(written))
        if taken[-1] is types.TYPE:
            raise cx.error(outside_subset("a type as an argument (generics)"), parameter.site)
        if word in seen:
            raise cx.error(f"{name} has two arguments called {word}", parameter.site)
        seen.add(word)
    type = types.function_of(kind, tuple(taken), fixed_type(result))
    return Known(type, Function(name, type, module, node))


def alignment_of(cx: Context, node: Node | None) -> int:
    if node is None:
        return 1
    with cx.at_compile_time():
        alignment: int = cx.known(coerce(cx, value_of(cx, node), types.INTEGER, "the alignment"))
    if not 0 < alignment <= 1 << 15 or alignment & alignment - 1:
        raise cx.error(f"an alignment is a power of two up to 32768, not {alignment}")
    return alignment


def initial_value(
    cx: Context, storage: str, name: str, written: Node | None, given: Node | Value | None
) -> Value:
    type = type_of(cx, written) if written else None
    if given is not None:
        value = value_of(cx, given) if isinstance(given, Node) else given
        return coerce(cx, value, type, name) if type else value
    if storage != "var" or type is None:
        raise cx.error(f"{storage} {name} needs a {'type or a ' * (storage == 'var')}value")
    return zero(cx, type)


def _declaration(cx: Context, module: Module, node: Node) -> Value | Place:
    storage, name, written, aligned, given = node.parts
    if storage == "param":
        given = module.params.get(name, given)
    value = initial_value(cx, storage, name, written, given)
    alignment = alignment_of(cx, aligned)
    if storage != "var":
        return value
    value = settled(cx, value)
    place = allocate(cx, name, value.type, local=False, alignment=alignment)
    initialise(cx, place, value)
    return place


def global_of(cx: Context, module: Module, name: str) -> Value | Place:
    if name not in module.globals:
        module.globals[name] = None
        node = module.declarations[name]
        with cx.entering(Frame(module, within="global"), node.site):
            evaluate = _function if node.kind == "function" else _declaration
            module.globals[name] = evaluate(cx, module, node)
    found = module.globals[name]
    if found is None:
        raise cx.error(f"{name} depends on itself")
    return found


def look_up(cx: Context, name: str) -> Value | Place:
    frame = cx.frame
    for scope in reversed(frame.scopes):
        if name in scope:
            return scope[name]
    if name in frame.module.declarations:
        return global_of(cx, frame.module, name)
    if name in _PREDEFINED:
        return _PREDEFINED[name]
    if name in _UNSUPPORTED:
        raise cx.error(outside_subset(f"{name} ({_UNSUPPORTED[name]})"))
    if name == "f64":
        raise cx.error("there is no f64: the device has only f32 and f16")
    visible = [*frame.module.declarations, *_PREDEFINED, *(n for s in frame.scopes for n in s)]
    raise cx.error(f"{name} is not declared{suggestion(name, visible)}")


def run_blocks(cx: Context, module: Module, within: str) -> None:
    """Runs a module's top-level `layout` or `comptime` blocks."""
    for item in module.source.items:
        if item.kind == f"{within}_block":
            with cx.entering(Frame(module, within=within), item.site):
                cx.evaluate(item.parts[0])
