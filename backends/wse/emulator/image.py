"""What the compiler hands to the machine, and what compiled code asks of a core.

Addresses are in bytes. Values that are made at run time are plain tuples, which are the quickest.
"""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from tcompiler.backends.wse.emulator.faults import Fault, Site

Arch = Literal["wse2", "wse3"]
Direction = Literal["NORTH", "SOUTH", "EAST", "WEST", "RAMP"]


@dataclass(frozen=True)
class CoreCosts:
    """Cycles that compiled code adds to its clock. The machine adds those of DSD operations."""

    scalar: int = 2
    iteration: int = 9
    branch: int = 6
    call: int = 6
    math_function: int = 30


class Region(NamedTuple):
    """The variable that a pointer or DSD was made from: bytes `start` up to `end`."""

    name: str
    start: int
    end: int


Pointer = tuple[int, Region]
# Address of the first element, extent, stride in elements of the operation's width, and region.
Memory1d = tuple[int, int, int, Region]
# The same with an extent and a stride for each variable, the last one fastest. Element (i, j) is
# i * strides[0] + j * strides[1] elements from the address.
Memory4d = tuple[int, tuple[int, ...], tuple[int, ...], Region]
# Extent, `.fabric_color` and queue, either of which may be missing.
Fabric = tuple[int, int | None, int | None]
# A DSD with `.wavelet_index_offset` has one more item, None. An operation's `.index` takes that
# from a memory DSD as it moves the address, and puts itself there in a fabric output.

# A "scalar" is a Python number of the operation's element type: a float that is exact in f32 or
# f16, or for the integer operations the raw bits, unsigned. A "pointer" is only ever a destination.
OperandKind = Literal["mem1d", "mem4d", "fabin", "fabout", "scalar", "pointer"]


@dataclass(frozen=True, eq=False)
class Operation:
    """One DSD operation in the source, shared by every PE that runs it.

    `name` is the builtin without its @, and `kinds` has the destination first. Kinds ("pointer",
    "scalar", DSD) are a fold, which starts from the scalar. A move to a pointer stores each element
    there in turn, and there is one if its source is a scalar.
    """

    name: str
    kinds: tuple[OperandKind, ...]
    site: Site
    asynchronous: bool = False


class Transfer(NamedTuple):
    """An operation with a fabric operand. `activate` and `unblock` are task ids."""

    operation: Operation
    operands: tuple[Any, ...]
    activate: int | None
    unblock: int | None
    microthread: int | None


# Running code yields a `Site` when `core.now >= core.horizon`, to be resumed once the machine has
# caught up with `core.now`. It yields a `Transfer` that it issues at `core.now`, to be resumed,
# with `core.now` moved on, when that has ended or, if it is asynchronous, has been set up.
Steps = Generator[Site | Transfer, None, Any]
# Code that can never yield has run to its end when it returns None.
Entry = Callable[..., Steps | None]


class Core(Protocol):
    """A PE as its code sees it. Each call happens at `now`, which may be ahead of the machine.

    Code compares `now` with `horizon` on each loop iteration, and before it touches memory or calls
    any of these. So `horizon` is the first cycle at which something else may touch the PE's memory
    or task flags (0 is always safe), and is never past the cycle limit.
    """

    x: int
    y: int
    now: int
    horizon: int

    def operate(self, operation: Operation, *operands: Any) -> None:
        """Check and do an operation without fabric operands, and add all its cycles to `now`."""

    def activate(self, task: int, site: Site) -> None: ...

    def block(self, task: int, site: Site) -> None: ...

    def unblock(self, task: int, site: Site) -> None: ...

    def unblock_commands(self, site: Site) -> None: ...

    def fault(self, cause: str, site: Site) -> Fault:
        """The error to raise, with this PE and cycle in it."""


class Instance(NamedTuple):
    """A program's code, bound to one PE.

    A local task takes no argument, and a data task the wavelet's 32 bits, unsigned. An exported
    function takes Python numbers, and fits them to its parameters' types. `pointers` tell where
    each exported pointer points at present. `traces` has what <debug> has recorded, by key.
    """

    tasks: Mapping[int, Entry]
    functions: Mapping[str, Entry]
    pointers: Mapping[str, Callable[[], Pointer]]
    traces: Mapping[str, Sequence[float | str]]


class Task(NamedTuple):
    """A bound task. The id of a data task is its colour on WSE-2, and its input queue on WSE-3."""

    name: str
    is_data: bool
    site: Site


@dataclass(frozen=True, eq=False)
class Program:
    """What the PEs that run the same code share.

    `data_bytes` counts against the budget. Queues map to colours; an initialised WSE-2 output queue
    has none. `blocked` and `activated` are task ids, of which `blocked` may hold unbound ones.
    `symbols` has where each exported function is defined, and each pointer exported.
    `variables` are the global `var`s of its own file.
    """

    file: str
    data_bytes: int
    tasks: Mapping[int, Task]
    activated: frozenset[int]
    blocked: frozenset[int]
    input_queues: Mapping[int, int]
    output_queues: Mapping[int, int | None]
    symbols: Mapping[str, Site]
    variables: Mapping[str, Region]


class Route(NamedTuple):
    rx: tuple[Direction, ...]
    tx: tuple[Direction, ...]
    site: Site


@dataclass(frozen=True, eq=False)
class Tile:
    """One PE. `bind` takes its core and its own `bytearray(memory)`, whose length 8 divides."""

    program: Program
    routes: Mapping[int, Route]
    memory: bytes
    bind: Callable[[Core, bytearray], Instance]


class Export(NamedTuple):
    """An exported name. A function has `parameters`, as type names, and a pointer has `element`."""

    name: str
    mutable: bool
    element: str | None
    parameters: tuple[str, ...] | None


@dataclass(frozen=True, eq=False)
class Image:
    """A compiled layout. PE (x, y) is `tiles[y * width + x]`.

    The stream colours have no routes: they run between the host and each PE's ramp.
    """

    arch: Arch
    width: int
    height: int
    tiles: Sequence[Tile]
    exports: Sequence[Export]
    streams_in: frozenset[int]
    streams_out: frozenset[int]
    warnings: Sequence[str]
