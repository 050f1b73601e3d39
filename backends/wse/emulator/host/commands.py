"""What a host can ask of the machine, once its arguments are known to be sound."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from tcompiler.native.memory import Array


class Block(NamedTuple):
    """A rectangle of PEs, and the elements for each."""

    x: int
    y: int
    width: int
    height: int
    length: int

    def pes(self, mesh_width: int) -> list[int]:
        rows, columns = range(self.y, self.y + self.height), range(self.x, self.x + self.width)
        return [y * mesh_width + x for y in rows for x in columns]


@dataclass(eq=False, repr=False)
class Command:
    """The handle of a command, for `task_wait`."""

    label: str
    begun: bool = field(default=False, init=False)
    done: bool = field(default=False, init=False)

    def __repr__(self) -> str:
        return f"<{self.label}>"


@dataclass(eq=False, repr=False)
class Launch(Command):
    name: str
    arguments: Sequence[Any]


@dataclass(eq=False, repr=False)
class Movement(Command):
    """`rows` has the elements of each PE, as they are on the device. `host` is for their return."""

    block: Block
    order: Literal["C", "F"]
    rows: Array
    host: Array | None

    @property
    def inward(self) -> bool:
        return self.host is None

    def complete(self, mask: int = 0xFFFF_FFFF) -> None:
        if self.host is not None:
            shape = self.block.height, self.block.width, self.block.length
            self.host[:] = self.rows.reshape(shape).ravel(self.order) & np.uint32(mask)
        self.done = True


@dataclass(eq=False, repr=False)
class Copy(Movement):
    name: str


@dataclass(eq=False, repr=False)
class Stream(Movement):
    """Wavelets are whole words. `mask` keeps what the host is to see of them."""

    colour: int
    mask: int
    pes_left: int = field(default=0, init=False)
