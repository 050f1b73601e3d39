"""The rectangle, its code and routes, and what the host can name."""

from tcompiler.backends.wse.emulator.csl import types
from tcompiler.backends.wse.emulator.csl.builtins.handles import usable
from tcompiler.backends.wse.emulator.csl.builtins.registry import (
    builtin,
    known,
    known_type,
    options,
)
from tcompiler.backends.wse.emulator.csl.context import Context, suggestion
from tcompiler.backends.wse.emulator.csl.conversions import POINTERS
from tcompiler.backends.wse.emulator.csl.limits import MAX_EXPORTED_ARGUMENTS
from tcompiler.backends.wse.emulator.csl.modules import DIRECTIONS, fields_of
from tcompiler.backends.wse.emulator.csl.places import value_of
from tcompiler.backends.wse.emulator.csl.state import ExportedName, TileCode
from tcompiler.backends.wse.emulator.csl.syntax import Node
from tcompiler.backends.wse.emulator.csl.types import BOOL, COLOUR, INTEGER, STRING, U16
from tcompiler.backends.wse.emulator.csl.values import Aggregate, Known, Stored, Value, record
from tcompiler.backends.wse.emulator.image import Direction, Route

# What memcpy needs on the west and north, and on the east and south.
_MEMCPY_OFFSETS, _MEMCPY_MARGINS = (4, 1), (3, 1)


def check_fabric(cx: Context) -> None:
    layout = cx.layout
    width, height = rectangle(cx)
    (x, y), (east, south) = layout.offsets, _MEMCPY_MARGINS if layout.uses_memcpy else (0, 0)
    if layout.uses_memcpy and (x < _MEMCPY_OFFSETS[0] or y < _MEMCPY_OFFSETS[1]):
        cause = f"memcpy needs --fabric-offsets of at least 4,1, not {x},{y}"
        raise cx.error(cause, layout.rectangle_site)
    needed = (x + width + east, y + height + south)
    if needed[0] > layout.fabric[0] or needed[1] > layout.fabric[1]:
        raise cx.error(
            f"the fabric is too small: {width} x {height} PEs at offsets {x},{y} need "
            f"--fabric-dims={needed[0]},{needed[1]}, not {layout.fabric[0]},{layout.fabric[1]}",
            layout.rectangle_site,
        )


def rectangle(cx: Context) -> tuple[int, int]:
    if cx.layout.rectangle is None:
        raise cx.error("@set_rectangle is missing; the layout block must call it before this")
    return cx.layout.rectangle


@builtin("set_rectangle", 2, within="layout")
def _set_rectangle(cx: Context, *sides: Value) -> None:
    if first := cx.layout.rectangle_site:
        raise cx.error(f"@set_rectangle is repeated; it was first called at {first}")
    width, height = (known(cx, side, U16, "a side of the rectangle") for side in sides)
    if not (width and height):
        raise cx.error(f"a rectangle of {width} x {height} has no PEs")
    cx.layout.rectangle, cx.layout.rectangle_site = (width, height), cx.site
    check_fabric(cx)


@builtin("get_rectangle", 0)
def _get_rectangle(cx: Context) -> Value:
    width, height = rectangle(cx)
    return record(width=Known(U16, width), height=Known(U16, height))


def position(cx: Context, column: Value, row: Value) -> tuple[int, int]:
    width, height = rectangle(cx)
    x, y = (
        each.raw
        if isinstance(each, Known) and each.type.kind == "int"
        else known(cx, each, INTEGER, "a coordinate")
        for each in (column, row)
    )
    if not (0 <= x < width and 0 <= y < height):
        raise cx.error(f"PE ({x}, {y}) is outside the rectangle of {width} x {height}")
    return x, y


@builtin("set_tile_code", 2, 3, 4, within="layout")
def _set_tile_code(
    cx: Context, x: Value, y: Value, file: Value | None = None, params: Value | None = None
) -> None:
    at, module = position(cx, x, y), cx.frame.module
    if first := cx.layout.tiles.get(at):
        raise cx.error(
            f"@set_tile_code is repeated for PE {at}; it was first called at {first.site}"
        )
    if file is None:
        source, fields = module.source, module.params
    else:
        path = known(cx, file, STRING, "the file")
        source = cx.layout.sources.find(path, module.source.name, cx.site)
        fields = fields_of(cx, params, "the params") if params else {}
    cx.layout.tiles[at] = TileCode(source, record(**fields), cx.site)
    cx.steps = 0


def _directions(cx: Context, value: Value) -> tuple[Direction, ...]:
    items = value.items if isinstance(value, Aggregate) else [value]
    return tuple({DIRECTIONS[known(cx, x, types.DIRECTION, "a route's side")]: 0 for x in items})


def _configure(cx: Context, routes: dict[int, Route], colour: int, config: Value, pe: str) -> None:
    if first := routes.get(colour):
        raise cx.error(f"colour {colour} is configured twice on {pe}; first at {first.site}")
    given = options(cx, config, "a colour's configuration", ("routes",))["routes"]
    sides = options(cx, given, ".routes", ("rx", "tx"))
    routes[colour] = Route(_directions(cx, sides["rx"]), _directions(cx, sides["tx"]), cx.site)


@builtin("set_color_config", 4, within="layout")
def _set_color_config(cx: Context, x: Value, y: Value, colour: Value, config: Value) -> None:
    at = position(cx, x, y)
    routes = cx.layout.routes.setdefault(at, {})
    _configure(cx, routes, known(cx, colour, COLOUR, "the colour"), config, f"PE {at}")
    cx.steps = 0


@builtin("set_local_color_config", 2, within="comptime")
def _set_local_color_config(cx: Context, colour: Value, config: Value) -> None:
    number = cx.known(usable(cx, colour, COLOUR, "the colour"))
    _configure(cx, cx.bindings.routes, number, config, "this PE")


@builtin("export_name", 2, 3, within="layout")
def _export_name(cx: Context, word: Value, written: Value, mutable: Value | None = None) -> None:
    name, type = known(cx, word, STRING, "the name"), known_type(cx, written)
    if first := cx.layout.exports.get(name):
        raise cx.error(f"{name!r} is exported twice; first at {first.site}")
    if type.kind == "fn":
        *taken, _ = type.parts
        if len(taken) > MAX_EXPORTED_ARGUMENTS:
            raise cx.error(f"an exported function takes at most {MAX_EXPORTED_ARGUMENTS} arguments")
        for each in taken:
            if not each.code:
                raise cx.error(f"the host cannot pass a {each} to an exported function")
    elif not (type.code or type.kind in POINTERS):
        raise cx.error(f"a {type} cannot be exported; export a pointer to it, such as [*]f32")
    elif mutable is None:
        raise cx.error("@export_name needs a third argument, which says if the name is mutable")
    is_mutable = mutable is not None and known(cx, mutable, BOOL, "the mutability")
    cx.layout.exports[name] = ExportedName(type, is_mutable, cx.site)


@builtin("export_symbol", 1, 2, within="comptime", takes_nodes=True)
def _export_symbol(cx: Context, symbol: Node, word: Node | None = None) -> None:
    if symbol.kind not in ("name", "member"):
        raise cx.error("@export_symbol takes the name of a global pointer or function")
    name = known(cx, value_of(cx, word), STRING, "the name") if word else symbol.parts[-1]
    found = cx.evaluate(symbol)
    if name not in cx.layout.exports:
        hint = suggestion(name, cx.layout.exports)
        raise cx.error(f"the export {name!r} does not match any @export_name of the layout{hint}")
    if name in cx.bindings.symbols:
        raise cx.error(f"{name!r} is exported twice; first at {cx.bindings.symbols[name][1]}")
    declared = cx.layout.exports[name]
    mismatch = f"the export {name!r} does not match its @export_name at {declared.site}"
    if found.type is not declared.type:
        raise cx.error(f"{mismatch}: it has type {found.type}, not {declared.type}")
    if not isinstance(found, Stored | Known):
        raise cx.error("only a global can be exported")
    if found.type.kind != "fn" and isinstance(found, Stored) != declared.mutable:
        actual = "a const, so not mutable" if declared.mutable else "a var, so mutable"
        raise cx.error(f"{mismatch}: it is {actual}")
    cx.bindings.symbols[name] = (found, cx.site)
