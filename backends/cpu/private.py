"""The copies of a result that tasks sum into when they do not own its rows."""

import math

import numpy as np

from tcompiler.native.memory import whole_lines
from tcompiler.planner.plan import Nest
from tcompiler.planner.tensors import Tensor, row_major
from tcompiler.storage.layout import Layout

Part = tuple[int | slice, ...]


class PrivateCopy:
    """Of the part of a result's elements that lies under one node of the last owned level.

    `fixed` has each axis along which the part is one element thick. Its place there is a
    coordinate on the way to the node, given as a depth and a column; or with None, the node.
    """

    def __init__(self, nest: Nest, result: Tensor) -> None:
        self._depth, shape = nest.split.owned - 1, result.stored_shape
        self.fixed: dict[int, tuple[int, int] | None] = {}
        if result.format:
            self.fixed, shape = {0: None}, (1, *(result.shape[m] for m in result.format.block))
        elif not result.packed:
            columns: dict[object, tuple[int, int]] = {
                index: (depth, column)
                for depth, loop in enumerate(nest.split.loops[: nest.split.owned])
                for column, index in enumerate(loop.indices)
            }
            axes = enumerate(nest.target.subscripts)
            self.fixed = {axis: columns[index] for axis, index in axes if index in columns}
        self.shape = tuple(1 if axis in self.fixed else n for axis, n in enumerate(shape))
        self.strides = [0 if a in self.fixed else s for a, s in enumerate(row_major(self.shape))]
        # Each copy has cache lines of its own.
        self.bytes_each = whole_lines(math.prod(self.shape) * result.dtype.itemsize)

    def part(self, layout: Layout | None, node: int) -> Part:
        part: list[int | slice] = [slice(None)] * len(self.shape)
        for axis, place in self.fixed.items():
            part[axis] = node
            if place:
                assert layout is not None
                above = part[axis] = int(layout.ascend(np.array([node]), self._depth, place[0])[0])
                if columns := layout.levels[place[0]].coordinates:
                    part[axis] = int(columns[place[1]][above])
        return tuple(part)
