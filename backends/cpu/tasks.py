"""The frames of a nest's tasks, ready but for the addresses of this call's buffers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tcompiler.loops.addressing import element_strides
from tcompiler.loops.ir import BUFFERS, Function, Parameter, Role
from tcompiler.native.memory import CACHE_LINE, Array
from tcompiler.planner.partition import Task, balanced_tasks, even_tasks
from tcompiler.planner.plan import Nest, Tensor, row_major
from tcompiler.storage.layout import Layout


@dataclass(frozen=True)
class Frames:
    """A function's frames are `words + addresses[slots]`.

    The addresses are zero, then the private copies', then those of `buffers` in order.
    """

    buffers: list[Parameter]
    words: Array
    slots: Array


class Tasks:
    """The tasks of a nest. Those of one phase may run at the same time; a tile is a phase."""

    def __init__(self, nest: Nest, tensors: Mapping[str, Tensor], layout: Layout | None) -> None:
        self._nest, self._tensors, self._result = nest, tensors, tensors[nest.target.name]
        split = nest.split
        if layout:
            tiles = zip(layout.tile_starts, layout.tile_starts[1:], strict=False)
            phases = [balanced_tasks(split, layout, roots) for roots in tiles]
        elif split.loops:
            phases = [even_tasks(split, math.prod(nest.extents[i] for i in split.loops[0].indices))]
        else:
            phases = [[Task(())]]
        self._tasks = [task for phase in phases for task in phase]
        ends = np.cumsum([len(phase) for phase in phases]).tolist()
        self.phases = [
            slice(end - len(phase), end) for phase, end in zip(phases, ends, strict=True)
        ]

        # For each private copy, the part of the result that it is added to.
        self.parts = [self._owned_part(layout, t.node) for t in self._tasks if t.private]
        shape = self._result.shape
        if format := self._result.format:
            shape = (1, *(shape[mode] for mode in format.block))
        self._shared = [isinstance(axis, slice) for axis in self.parts[0]] if self.parts else []
        self.copy_shape = tuple(
            n if shared else 1 for n, shared in zip(shape, self._shared, strict=False)
        )
        # Each copy has cache lines of its own.
        lanes = CACHE_LINE // self._result.dtype.itemsize
        self.copy_size = -(-math.prod(self.copy_shape) // lanes) * lanes

    def _owned_part(self, layout: Layout | None, node: int) -> tuple[int | slice, ...]:
        split, target = self._nest.split, self._nest.target
        if self._result.format:
            return (node, *[slice(None)] * len(self._result.format.block))
        owned: dict[object, int] = {}
        for depth, loop in enumerate(split.loops[: split.owned]):
            assert layout is not None
            ancestor = int(layout.ascend(np.array([node]), split.owned - 1, depth)[0])
            coordinates = [int(column[ancestor]) for column in layout.levels[depth].coordinates]
            owned.update(zip(loop.indices, coordinates or [ancestor], strict=True))
        return tuple(owned.get(subscript, slice(None)) for subscript in target.subscripts)

    def frames(self, function: Function) -> Frames:
        buffers = [parameter for parameter in function.parameters if parameter.role in BUFFERS]
        words = np.zeros((len(self._tasks), 1 + len(function.parameters)), np.int64)
        slots = np.zeros_like(words, np.intp)
        private = np.flatnonzero([task.private for task in self._tasks])
        for column, parameter in enumerate(function.parameters, start=1):
            if parameter.role in BUFFERS:
                slots[:, column] = 2 + buffers.index(parameter)
            else:
                words[:, column] = self._integer(parameter)
            if self.parts and parameter.role is Role.OUT:
                slots[private, column] = 1
                words[private, column] = (
                    np.arange(len(private)) * self.copy_size * self._result.dtype.itemsize
                )
            if self.parts and parameter.role is Role.OUT_STRIDE:
                (axis,) = parameter.at
                words[private, column] = row_major(self.copy_shape)[axis] * self._shared[axis]
        return Frames(buffers, words, slots)

    def _integer(self, parameter: Parameter) -> int | list[int]:
        match parameter.role:
            case Role.EXTENT:
                return self._nest.extents[parameter.of]
            case Role.SHAPE:
                return self._tensors[parameter.of].shape[parameter.at[0]]
            case Role.STRIDE:
                return element_strides(self._tensors[parameter.of])[parameter.at[0]]
            case Role.OUT_STRIDE:
                return element_strides(self._result)[parameter.at[0]]
            case Role.RANGE:
                loop, side = parameter.at
                return [task.ranges[loop][side] for task in self._tasks]
        return 0
