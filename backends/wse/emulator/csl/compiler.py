"""Evaluates a layout, and puts its PEs' programs together as an image."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from tcompiler.backends.wse.emulator.csl import builtins, expressions, statements, types
from tcompiler.backends.wse.emulator.csl.builtins import handles
from tcompiler.backends.wse.emulator.csl.context import Context, Frame
from tcompiler.backends.wse.emulator.csl.limits import stack_room
from tcompiler.backends.wse.emulator.csl.modules import global_of, instantiate, run_blocks, type_of
from tcompiler.backends.wse.emulator.csl.sharing import compile_tiles
from tcompiler.backends.wse.emulator.csl.sources import Source, Sources
from tcompiler.backends.wse.emulator.csl.state import ExportedName, Layout, Module
from tcompiler.backends.wse.emulator.csl.values import Known, Value
from tcompiler.backends.wse.emulator.faults import CompileError, Site, located
from tcompiler.backends.wse.emulator.image import Arch, CoreCosts, Export, Image, Tile

# Importing these registers their rules with the evaluator.
_RULES = (builtins, expressions, statements)
_NUMBER = re.compile(r"([+-]?)(0[xX][0-9a-fA-F]+|0[bB][01]+|[0-9]+(\.[0-9]*)?([eE][+-]?[0-9]+)?)")
_USUAL_COSTS = CoreCosts()


def _from_flag(name: str, given: object) -> Value:
    text = str(given).strip()
    if text.lower() in ("true", "false"):
        return Known(types.BOOL, text.lower() == "true")
    if (match := _NUMBER.fullmatch(text)) and (number := expressions.number_from(match[2])):
        return Known(number.type, -number.raw if match[1] == "-" else number.raw)
    raise CompileError(
        f"--params gives {name} the value {text[:40]!r}; expected a number or a bool"
    )


def _set_params(cx: Context, module: Module) -> None:
    """A flag has only numbers, so one may stand for a colour or a bool."""
    for name, node in module.declarations.items():
        if node.parts[0] == "param":
            with cx.entering(Frame(module, within="global"), node.site):
                given, written = module.params.get(name), node.parts[2]
                if isinstance(given, Known) and given.type is types.INTEGER and written:
                    type = type_of(cx, written)
                    if type in handles.NOUNS:
                        module.params[name] = handles.make(cx, type, given)
                    elif type is types.BOOL and given.raw in (0, 1):
                        module.params[name] = Known(type, bool(given.raw))
                global_of(cx, module, name)


def _evaluate_layout(layout: Layout, source: Source, params: dict[str, Value]) -> None:
    cx = Context(layout, 1, Site(source.name, 1, 1, ""))
    top = instantiate(cx, source, params, None)
    cx.frame = Frame(top)
    blocks = [item for item in source.items if item.kind == "layout_block"]
    if not blocks:
        raise CompileError(f"{source.name} has no layout block, so @set_rectangle is missing")
    cx.site = blocks[0].site
    if len(blocks) > 1:
        raise cx.error(f"there is already a layout block, at {cx.site}", blocks[1].site)
    _set_params(cx, top)
    run_blocks(cx, top, "layout")
    if layout.rectangle is None:
        raise cx.error("@set_rectangle is missing from this layout")
    # A file that is also a PE's code is evaluated for that PE.
    if all(code.source.name != source.name for code in layout.tiles.values()):
        for name, node in top.declarations.items():
            if node.kind == "declaration":
                global_of(cx, top, name)
        run_blocks(cx, top, "comptime")
    builtins.layout.check_fabric(cx)
    handles.refuse_reserved_routes(cx)
    width, height = layout.rectangle
    if missing := width * height - len(layout.tiles):
        every = ((x, y) for y in range(height) for x in range(width))
        first = next(at for at in every if at not in layout.tiles)
        others = f" and {missing - 1:,} more" * (missing > 1)
        raise cx.error(f"@set_tile_code is missing for PE {first}{others}")


def _export(name: str, exported: ExportedName) -> Export:
    type = exported.type
    if type.kind == "fn":
        taken = (each.element if each.kind == "enum" else each for each in type.parts[:-1])
        return Export(
            name, False, None, tuple("u16" if t.kind == "handle" else t.name for t in taken)
        )
    while type.kind in ("pointer", "many", "array"):
        type = type.element
    return Export(name, exported.mutable, type.name, None)


def _image(layout: Layout) -> Image:
    assert layout.rectangle
    width, height = layout.rectangle
    tiles: dict[tuple[int, int], Tile] = {}
    for positions, compiled in compile_tiles(layout):
        for at, (memory, bind) in zip(positions, compiled.tiles, strict=True):
            routes = layout.routes.get(at, {})
            for colour in sorted(routes.keys() & compiled.routes.keys()):
                second = compiled.routes[colour].site
                cause = f"colour {colour} is configured twice on PE {at}; also at {second}"
                raise CompileError(located(cause, routes[colour].site))
            tiles[at] = Tile(compiled.program, routes | compiled.routes, memory, bind)
    return Image(
        layout.arch,
        width,
        height,
        [tiles[x, y] for y in range(height) for x in range(width)],
        [_export(name, exported) for name, exported in layout.exports.items()],
        frozenset(layout.streams_in),
        frozenset(layout.streams_out),
        list(layout.warnings),
    )


def compile_layout(
    path: str | os.PathLike[str],
    *,
    fabric: tuple[int, int],
    arch: Arch = "wse2",
    params: Mapping[str, object] | None = None,
    offsets: tuple[int, int] = (4, 1),
    costs: CoreCosts = _USUAL_COSTS,
    data_bytes: int = 43_008,
    sources: Mapping[str, str] | None = None,
    import_paths: Sequence[Path] = (),
) -> Image:
    """The image of the layout file at `path`. With `sources`, files are found there by name."""
    path = Path(path)
    files = Sources(path.parent, sources, import_paths)
    layout = Layout(arch, costs, data_bytes, fabric, offsets, files)
    given = {name: _from_flag(name, value) for name, value in (params or {}).items()}
    try:
        with stack_room():
            _evaluate_layout(layout, layout.sources.find(path.name, "", None), given)
            return _image(layout)
    except RecursionError:
        raise CompileError(
            f"{path.name}: the program's declarations, calls and expressions together are nested "
            "too deeply to evaluate"
        ) from None
