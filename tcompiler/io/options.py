"""What a caller can tell a reader about a file."""

from dataclasses import dataclass
from typing import TypeAlias

from tcompiler.errors import InvalidValue
from tcompiler.io.problems import Defect
from tcompiler.native.memory import Array
from tcompiler.storage.tensor import SparseTensor

Tensor: TypeAlias = SparseTensor | Array
Shape: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class Options:
    """The arguments of `read`; None leaves the matter to the file."""

    shape: Shape | None
    index_base: int | None
    order: str | None

    def __post_init__(self) -> None:
        if self.index_base not in (None, 0, 1):
            raise InvalidValue(f"index_base is 0 or 1, not {self.index_base!r}")
        if self.order not in (None, "C", "F"):
            raise InvalidValue(f'order is "C" (by rows) or "F" (by columns), not {self.order!r}')

    def confirm(self, declared: Shape) -> None:
        """Refuse a file whose own shape is not the one asked for."""
        if self.shape not in (None, declared):
            raise Defect(f"the file declares shape {declared}, not {self.shape}; leave out shape=")
