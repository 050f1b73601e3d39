"""Finds the PEs that can be compiled together, and compiles them."""

from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from tcompiler.backends.wse.emulator.csl import types
from tcompiler.backends.wse.emulator.csl.programs import Compiled, compile_program
from tcompiler.backends.wse.emulator.csl.state import Layout
from tcompiler.backends.wse.emulator.csl.values import Aggregate, Known, Split, Value, gather
from tcompiler.backends.wse.emulator.faults import CompileError, Site, located

Position = tuple[int, int]
_MAY_VARY = ("int", "float", "bool")
_FEW_PES = 8


def _form(value: Value, site: Site, seen: dict[Value, Hashable]) -> Hashable:
    """All that there is to a param but its numbers."""
    type = value.type
    if isinstance(value, Aggregate):
        if type.kind == "array" and type.element.kind in _MAY_VARY:
            return type
        if value not in seen:
            seen[value] = (type, value.names, *(_form(item, site, seen) for item in value.items))
        return seen[value]
    assert isinstance(value, Known)
    if type.kind in _MAY_VARY:
        return type
    if type.kind in ("pointer", "many", "fn", "task") or type in (
        types.MODULE,
        types.MEM1D,
        types.MEM4D,
    ):
        cause = f"a {type} belongs to the layout, and cannot be a param of a PE"
        raise CompileError(located(cause, site))
    return type, value.raw


def _merged(values: list[Any]) -> Any:
    """One value for params of one form."""
    first = values[0]
    if all(value is first for value in values):
        return first
    if isinstance(first, Known):
        wrapped = any(value.wrapped for value in values)
        return Known(first.type, gather([value.raw for value in values]), wrapped)
    columns = zip(*(value.items for value in values), strict=True)
    return Aggregate(first.type, [_merged(list(column)) for column in columns], first.names)


def _grouped(positions: list[Position], keys: Iterable[Hashable]) -> list[list[Position]]:
    groups: dict[Hashable, list[Position]] = {}
    for position, key in zip(positions, keys, strict=True):
        groups.setdefault(key, []).append(position)
    return list(groups.values())[::-1]


def _compile(layout: Layout, group: list[Position]) -> Compiled:
    first = layout.tiles[group[0]]
    merged = _merged([layout.tiles[position].params for position in group])
    params = dict(zip(merged.names, merged.items, strict=True))
    return compile_program(layout, first.source, params, len(group), first.site)


def compile_tiles(layout: Layout) -> Iterator[tuple[list[Position], Compiled]]:
    tiles = layout.tiles
    seen: dict[Value, Hashable] = {}
    forms = ((code.source.name, _form(code.params, code.site, seen)) for code in tiles.values())
    waiting = _grouped(list(tiles), forms)
    while waiting:
        group = waiting.pop()
        try:
            if len(group) > _FEW_PES:
                # A step takes longer with each PE, and one PE is enough to show an endless loop.
                _compile(layout, group[:1])
            compiled = _compile(layout, group)
        except Split as split:
            waiting += _grouped(group, split.keys)
        except CompileError as error:
            heading, *rest = str(error).split("\n")
            raise CompileError("\n".join([f"{heading} [PE {group[0]}]", *rest])) from None
        else:
            yield group, compiled
