"""What the planner knows of a tensor."""

import math
import re
from collections.abc import Mapping

from tcompiler.ir.absence import Absence, absence
from tcompiler.ir.expr import Expr
from tcompiler.ir.symmetry import Groups
from tcompiler.lazy import lazy
from tcompiler.native.memory import DType
from tcompiler.planner.axes import axes_of, stored_shape
from tcompiler.records import record
from tcompiler.storage.formats import Format
from tcompiler.storage.statistics import Statistics


@record
class Tensor:
    """What is known of a tensor before anything runs."""

    shape: tuple[int, ...]
    dtype: DType
    # Dense: strides in elements, and whether the first element starts a cache line.
    strides: tuple[int, ...] = ()
    aligned: bool = True
    # A dense intermediate that can be absent has a flag for each coordinate of these modes.
    mask: tuple[int, ...] | None = None
    # Sparse: the format, the pattern, and the formats of copies that need not be made again.
    format: Format | None = None
    statistics: Statistics | None = None
    copies: tuple[Format, ...] = ()
    # How many calls are expected to share the cost of a new copy.
    calls: int = 1
    # The user chose the format.
    fixed: bool = False
    # The groups of modes that it is known to be symmetric in.
    symmetry: Groups = ()
    # Dense: the groups of which only sorted coordinates are stored, each along one packed axis.
    # Every mode of such a group has the stride of that axis.
    packed: Groups = ()

    @property
    def axes(self) -> Groups:
        """The modes that each axis of a dense tensor's array stands for."""
        return axes_of(len(self.shape), self.packed)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return stored_shape(self.shape, self.packed)

    @property
    def stored_strides(self) -> tuple[int, ...]:
        return tuple(self.strides[axis[0]] for axis in self.axes) if self.packed else self.strides

    @lazy
    def dense_bytes(self) -> int:
        """From its first element to its last."""
        axes = zip(self.stored_strides, self.stored_shape, strict=True)
        span = 1 + sum(abs(stride) * (extent - 1) for stride, extent in axes)
        return span * self.dtype.itemsize if 0 not in self.shape else 0

    @property
    def mask_shape(self) -> tuple[int, ...]:
        axes = zip(self.axes, self.stored_shape, strict=True)
        return tuple(extent for axis, extent in axes if axis[0] in (self.mask or ()))

    @property
    def walkable(self) -> tuple[Format, ...]:
        """The formats at hand whose levels list entries, and not blocks of them."""
        return tuple(held for held in (self.format, *self.copies) if held and not held.blocks)

    @property
    def varying_modes(self) -> tuple[int, ...] | None:
        """The modes along which absence varies; None if no element can be absent."""
        if self.format is None:
            return self.mask
        return self.format.order[: len(self.shape) - len(self.format.block)]


def absence_of(expr: Expr, tensors: Mapping[str, Tensor]) -> Absence | None:
    """How `expr` can be absent, given how these tensors are stored."""
    return absence(expr, lambda name: tensors[name].varying_modes)


def row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def written_name(name: str) -> str:
    """The user's name behind a tensor's.

    The planner marks its own with characters that no identifier has: `G+` is the result of `+=`,
    `G+=` its addend, `s=` a number as a tensor, `X*` a copy, and `T'` a temporary.
    """
    return re.split("[+=*]", name)[0]
