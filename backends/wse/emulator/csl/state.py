"""What compiling gathers: about the whole layout, and about one program."""

from dataclasses import dataclass, field
from typing import NamedTuple

from tcompiler.backends.wse.emulator.csl.sources import Source, Sources
from tcompiler.backends.wse.emulator.csl.syntax import Node
from tcompiler.backends.wse.emulator.csl.types import Type
from tcompiler.backends.wse.emulator.csl.values import Aggregate, Place, Value
from tcompiler.backends.wse.emulator.faults import Site, located
from tcompiler.backends.wse.emulator.image import Arch, CoreCosts, Route


@dataclass(eq=False)
class Module:
    """One copy of a file, whose globals are evaluated when they are first needed."""

    source: Source
    params: dict[str, Value]
    importers: tuple["Module", ...]
    declarations: dict[str, Node] = field(default_factory=dict)
    # None stands for a global that is being evaluated.
    globals: dict[str, Value | Place | None] = field(default_factory=dict)


@dataclass(eq=False)
class Function:
    name: str
    type: Type
    module: Module
    node: Node


class TileCode(NamedTuple):
    source: Source
    params: Aggregate
    site: Site


class ExportedName(NamedTuple):
    type: Type
    mutable: bool
    site: Site


@dataclass(eq=False)
class Layout:
    arch: Arch
    costs: CoreCosts
    data_bytes: int
    fabric: tuple[int, int]
    offsets: tuple[int, int]
    sources: Sources
    rectangle: tuple[int, int] | None = None
    rectangle_site: Site | None = None
    tiles: dict[tuple[int, int], TileCode] = field(default_factory=dict)
    routes: dict[tuple[int, int], dict[int, Route]] = field(default_factory=dict)
    exports: dict[str, ExportedName] = field(default_factory=dict)
    uses_memcpy: bool = False
    streams_in: set[int] = field(default_factory=set)
    streams_out: set[int] = field(default_factory=set)
    warnings: dict[str, None] = field(default_factory=dict)

    def warn(self, cause: str, site: Site | None) -> None:
        self.warnings[located(cause, site)] = None


class BoundTask(NamedTuple):
    function: Function
    is_data: bool
    site: Site


@dataclass(eq=False)
class Bindings:
    """What a program's `comptime` blocks set up."""

    tasks: dict[int, BoundTask] = field(default_factory=dict)
    # The calls of @activate, @block and @unblock, which may come before the binding.
    signals: list[tuple[str, Value, Site]] = field(default_factory=list)
    input_queues: dict[int, int] = field(default_factory=dict)
    output_queues: dict[int, int | None] = field(default_factory=dict)
    routes: dict[int, Route] = field(default_factory=dict)
    traces: list[str] = field(default_factory=list)
    symbols: dict[str, tuple[Value | Place, Site]] = field(default_factory=dict)
