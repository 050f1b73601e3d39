"""The copies of a result that tasks sum into when they do not own its rows."""

import math
from collections.abc import Sequence

import numpy as np

from tcompiler.native.memory import Array, allocate, whole_lines
from tcompiler.planner.plan import Nest
from tcompiler.planner.tensors import Tensor, row_major
from tcompiler.storage.layout import Layout

Part = tuple[int | slice, ...]


class PrivateCopies:
    """One copy for each of `nodes`, of the part of the result that lies under it."""

    def __init__(
        self, nest: Nest, result: Tensor, layout: Layout | None, nodes: Sequence[int]
    ) -> None:
        self.result = result
        self.parts = [_owned_part(nest, result, layout, node) for node in nodes]
        shape = result.stored_shape
        if result.format:
            shape = (1, *(shape[mode] for mode in result.format.block))
        shared = [isinstance(axis, slice) for axis in self.parts[0]]
        self.shape = tuple(n if whole else 1 for n, whole in zip(shape, shared, strict=True))
        self.strides = [s * whole for s, whole in zip(row_major(self.shape), shared, strict=True)]
        # Each copy has cache lines of its own.
        self.bytes_each = whole_lines(math.prod(self.shape) * result.dtype.itemsize)

    def allocate(self, what: str) -> Array:
        shape = len(self.parts), self.bytes_each // self.result.dtype.itemsize
        return allocate(shape, self.result.dtype, f"the threads' copies of {what}", zeroed=True)

    def add(self, copies: Array, out: Array) -> None:
        """Add each copy to its part of `out`, in order."""
        with np.errstate(all="ignore"):
            for part, copy in zip(self.parts, copies, strict=True):
                region = out[*part, ...]
                region += copy[: region.size].reshape(region.shape)


def _owned_part(nest: Nest, result: Tensor, layout: Layout | None, node: int) -> Part:
    split = nest.split
    if result.format:
        return (node, *[slice(None)] * len(result.format.block))
    if result.packed:
        return (slice(None),) * len(result.axes)
    owned: dict[object, int] = {}
    for depth, loop in enumerate(split.loops[: split.owned]):
        assert layout is not None
        ancestor = int(layout.ascend(np.array([node]), split.owned - 1, depth)[0])
        coordinates = [int(column[ancestor]) for column in layout.levels[depth].coordinates]
        owned.update(zip(loop.indices, coordinates or [ancestor], strict=True))
    return tuple(owned.get(subscript, slice(None)) for subscript in nest.target.subscripts)
