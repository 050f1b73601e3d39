"""The processes that read one file. Each has a run of it, and their ranks are in the file's order.

Readers are written for a team, and `tcompiler.read` is a team of one. All members call these
methods at the same points.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from tcompiler.io.options import Shape
from tcompiler.io.problems import Defect
from tcompiler.native.memory import Array
from tcompiler.storage.symmetric import from_packed
from tcompiler.storage.tensor import SparseTensor, from_entries

T = TypeVar("T")


class ReadingTeam:
    """One process alone. A larger team's dense and symmetric tensors are distributed ones."""

    rank, size = 0, 1

    @property
    def is_last(self) -> bool:
        return self.rank == self.size - 1

    def run_of(self, count: int) -> tuple[int, int]:
        """Where this member's even share of so many items starts and stops."""
        return count * self.rank // self.size, count * (self.rank + 1) // self.size

    def everyones(self, value: T) -> list[T]:
        return [value]

    def total(self, count: int) -> int:
        return sum(self.everyones(count))

    def sparse(self, arrays: list[Array], shape: Shape) -> SparseTensor:
        """Some of all members' entries, with repeats summed, that no other member has.

        `arrays` are as `from_entries` takes them.
        """
        return from_entries(arrays, shape)

    def dense(self, run: Array, shape: Shape, order: str) -> Any:
        """The array whose values, in "C" or "F" order, are the members' runs end to end."""
        return shaped(run, shape, order)

    def symmetric(self, run: Array, order: int, extent: int) -> Any:
        """The tensor whose unique entries are the members' runs end to end."""
        return from_packed(run, order, extent)

    def computed(self, shape: Shape, block: Callable[[tuple[slice, ...]], Array]) -> Any:
        """The array of which any member can compute any block."""
        return block(tuple(slice(0, extent) for extent in shape))

    def filled(self, own: SparseTensor) -> Any:
        """The array that has all members' entries, and zeros between them."""
        return own.to_dense()


ALONE = ReadingTeam()


def shaped(values: Array, shape: Shape, order: str) -> Array:
    try:
        return values.reshape(shape, order="F" if order == "F" else "C")
    except ValueError:
        raise Defect(f"shape {shape} is too large for an array; correct the sizes") from None
