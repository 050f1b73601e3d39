"""The frames of a nest's tasks, ready but for the addresses of this call's buffers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tcompiler.loops.addressing import element_strides
from tcompiler.loops.ir import BUFFERS, Function, Parameter, Role
from tcompiler.native import blas
from tcompiler.native.memory import CACHE_LINE, Array
from tcompiler.planner.cuts import Task, balanced_tasks, even_tasks, order_by_length
from tcompiler.planner.dense.strides import size
from tcompiler.planner.plan import Nest, Tensor, row_major
from tcompiler.storage.layout import Layout

# A buffer, by the role, tensor and place that a parameter names.
Slot = tuple[str, str, tuple[int, ...]]
NO_BUFFER: Slot = ("", "", ())
PRIVATE: Slot = ("private copies", "", ())
VISITS: Slot = (Role.VISITS.name, "", ())
OUT: Slot = (Role.OUT.name, "", ())
OUT_STARTS: Slot = (Role.OUT_STARTS.name, "", ())


@dataclass(frozen=True)
class Frames:
    """A function's frames are `words + addresses[slots]`.

    The addresses are those of the `own` buffers, which a launch provides, then of each tensor's.
    """

    words: Array
    slots: Array
    own: list[Slot]
    address_count: int


def tensors_read(nest: Nest, tensors: Mapping[str, Tensor]) -> list[str]:
    """The tensors whose buffers a nest needs, the result's own mask included."""
    masked = [nest.target.name] * (tensors[nest.target.name].mask is not None)
    return list(dict.fromkeys([*nest.reads, *masked]))


def slot_of(parameter: Parameter) -> Slot:
    return parameter.role.name, parameter.of, parameter.at


def out_coordinates(column: int) -> Slot:
    return Role.OUT_COORDINATES.name, "", (column,)


def _tensor_slots(nest: Nest, tensors: Mapping[str, Tensor]) -> list[Slot]:
    """Each tensor's buffers: in the order of `Layout.arrays`, or its elements and its mask."""
    slots = list[Slot]()
    for name in tensors_read(nest, tensors):
        tensor = tensors[name]
        slots += [(Role.VALUES.name, name, ())] + [(Role.MASK.name, name, ())] * (
            tensor.mask is not None
        )
        for depth, level in enumerate(tensor.format.spine if tensor.format else ()):
            if not level.dense:
                slots.append((Role.STARTS.name, name, (depth,)))
                slots += [
                    (Role.COORDINATES.name, name, (depth, n)) for n in range(len(level.modes))
                ]
    return slots


class Tasks:
    """The tasks of a nest. Those of one phase may run at the same time; a tile is a phase."""

    def __init__(self, nest: Nest, tensors: Mapping[str, Tensor], layout: Layout | None) -> None:
        self._nest, self._tensors, self._result = nest, tensors, tensors[nest.target.name]
        split = nest.split
        if layout:
            tiles = zip(layout.tile_starts, layout.tile_starts[1:], strict=False)
            phases = [balanced_tasks(split, layout, roots) for roots in tiles]
        elif split.loops:
            cut, product = split.loops[0].indices, nest.contraction
            cells = product.cells(cut, nest.extents) if product else size(cut, nest.extents)
            phases = [even_tasks(split, cells)]
        else:
            phases = [[Task(())]]
        self._tasks = [task for phase in phases for task in phase]
        ends = np.cumsum([len(phase) for phase in phases]).tolist()
        self.phases = [
            slice(end - len(phase), end) for phase, end in zip(phases, ends, strict=True)
        ]

        orders = [np.empty(0, np.uint8)]
        if layout and split.by_length:
            orders += [order_by_length(layout, *task.ranges[0]) for task in self._tasks]
        self.visits = np.concatenate(orders)
        self._visit_starts = np.cumsum([len(order) for order in orders[:-1]])

        # For each private copy, the part of the result that it is added to.
        self.parts = [self._owned_part(layout, t.node) for t in self._tasks if t.private]
        shape = self._result.stored_shape
        if format := self._result.format:
            shape = (1, *(shape[mode] for mode in format.block))
        self._shared = [isinstance(axis, slice) for axis in self.parts[0]] if self.parts else []
        self.copy_shape = tuple(
            n if shared else 1 for n, shared in zip(shape, self._shared, strict=False)
        )
        # Each copy has cache lines of its own.
        lanes = CACHE_LINE // self._result.dtype.itemsize
        self.copy_size = -(-math.prod(self.copy_shape) // lanes) * lanes

    def rows(self, extent: int) -> list[tuple[int, int]]:
        """Each task's range of the outermost loop, which has `extent` trips in all."""
        return [task.ranges[0] if task.ranges else (0, extent) for task in self._tasks]

    def _owned_part(self, layout: Layout | None, node: int) -> tuple[int | slice, ...]:
        split, target = self._nest.split, self._nest.target
        if self._result.format:
            return (node, *[slice(None)] * len(self._result.format.block))
        if self._result.packed:
            return (slice(None),) * len(self._result.axes)
        owned: dict[object, int] = {}
        for depth, loop in enumerate(split.loops[: split.owned]):
            assert layout is not None
            ancestor = int(layout.ascend(np.array([node]), split.owned - 1, depth)[0])
            coordinates = [int(column[ancestor]) for column in layout.levels[depth].coordinates]
            owned.update(zip(loop.indices, coordinates or [ancestor], strict=True))
        return tuple(owned.get(subscript, slice(None)) for subscript in target.subscripts)

    def frames(self, function: Function) -> Frames:
        read = _tensor_slots(self._nest, self._tensors)
        wanted = (slot_of(p) for p in function.parameters if p.role in BUFFERS)
        own = [NO_BUFFER, PRIVATE, *(slot for slot in wanted if slot not in read)]
        order = own + read
        words = np.zeros((len(self._tasks), 1 + len(function.parameters)), np.int64)
        slots = np.zeros_like(words, np.intp)
        private = np.flatnonzero([task.private for task in self._tasks])
        for column, parameter in enumerate(function.parameters, start=1):
            if parameter.role in BUFFERS:
                slots[:, column] = order.index(slot_of(parameter))
            else:
                words[:, column] = self._integer(parameter)
            if parameter.role is Role.VISITS:
                words[:, column] = self._visit_starts
            if self.parts and parameter.role is Role.OUT:
                slots[private, column] = order.index(PRIVATE)
                words[private, column] = (
                    np.arange(len(private)) * self.copy_size * self._result.dtype.itemsize
                )
            if self.parts and parameter.role is Role.OUT_STRIDE:
                (axis,) = parameter.at
                words[private, column] = row_major(self.copy_shape)[axis] * self._shared[axis]
        return Frames(words, slots, own, len(order))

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
            case Role.GEMM:
                library = blas.library()
                assert library is not None
                return library.gemm(np.dtype(parameter.of))
            case Role.NUMBER:
                return parameter.at[0]
            case Role.RANGE:
                loop, side = parameter.at
                return [task.ranges[loop][side] for task in self._tasks]
        return 0
