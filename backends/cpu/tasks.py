"""The frames of a step's tasks, ready but for the addresses of this call's buffers."""

from collections.abc import Mapping

import numpy as np

from tcompiler.backends.cpu.private import PrivateCopies
from tcompiler.loops.addressing import element_strides
from tcompiler.loops.ir import BUFFERS, Function, Parameter, Role
from tcompiler.native import blas
from tcompiler.native.memory import Array
from tcompiler.planner.cuts import Task, balanced_tasks, even_tasks, order_by_length
from tcompiler.planner.dense.strides import size
from tcompiler.planner.plan import Native, nests_of, written_by
from tcompiler.planner.tensors import Tensor
from tcompiler.records import record
from tcompiler.storage.layout import Layout

# A buffer, by the role, tensor and place that a parameter names.
Slot = tuple[str, str, tuple[int, ...]]
NO_BUFFER: Slot = ("", "", ())
VISITS: Slot = (Role.VISITS.name, "", ())
OUT_STARTS: Slot = (Role.OUT_STARTS.name, "", ())


@record
class Frames:
    """A function's frames are `words + addresses[slots]`.

    The addresses are those of the `own` buffers, which a launch provides, then of each tensor's.
    """

    words: Array
    slots: Array
    own: list[Slot]
    address_count: int


def tensors_read(step: Native, tensors: Mapping[str, Tensor]) -> list[str]:
    """The tensors whose buffers a step needs, a result's own mask included."""
    masked = [name for name in written_by(step) if tensors[name].mask is not None]
    return list(dict.fromkeys([*step.reads, *masked]))


def slot_of(parameter: Parameter) -> Slot:
    return parameter.role.name, parameter.of, parameter.at


def out_values(name: str) -> Slot:
    return Role.OUT.name, name, ()


def private_values(name: str) -> Slot:
    return "private copies", name, ()


def out_coordinates(column: int) -> Slot:
    return Role.OUT_COORDINATES.name, "", (column,)


def _tensor_slots(step: Native, tensors: Mapping[str, Tensor]) -> list[Slot]:
    """Each tensor's buffers: in the order of `Layout.arrays`, or its elements and its mask."""
    slots = list[Slot]()
    for name in tensors_read(step, tensors):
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
    """The tasks of a step. Those of one phase may run at the same time; a tile is a phase."""

    def __init__(self, step: Native, tensors: Mapping[str, Tensor], layout: Layout | None) -> None:
        self._step, self._nests, self._tensors = step, nests_of(step), tensors
        split, nest = step.split, self._nests[0]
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

        self._private = [n for n, task in enumerate(self._tasks) if task.private]
        nodes = [self._tasks[n].node for n in self._private]
        # Fused nests that own their rows need no copy, though others in their task do.
        self.copies = {
            nest.target.name: PrivateCopies(nest, tensors[nest.target.name], layout, nodes)
            for nest in (self._nests if nodes else ())
            if nest is step or not nest.split.owned
        }

    def rows(self, extent: int) -> list[tuple[int, int]]:
        """Each task's range of the outermost loop, which has `extent` trips in all."""
        return [task.ranges[0] if task.ranges else (0, extent) for task in self._tasks]

    def frames(self, function: Function) -> Frames:
        read = _tensor_slots(self._step, self._tensors)
        wanted = (slot_of(p) for p in function.parameters if p.role in BUFFERS)
        own = [NO_BUFFER, *map(private_values, self.copies)]
        own += [slot for slot in wanted if slot not in read]
        order = own + read
        words = np.zeros((len(self._tasks), 1 + len(function.parameters)), np.int64)
        slots = np.zeros_like(words, np.intp)
        private = self._private
        for column, parameter in enumerate(function.parameters, start=1):
            if parameter.role in BUFFERS:
                slots[:, column] = order.index(slot_of(parameter))
            else:
                words[:, column] = self._integer(parameter)
            if parameter.role is Role.VISITS:
                words[:, column] = self._visit_starts
            copies = self.copies.get(parameter.of)
            if copies and parameter.role is Role.OUT:
                slots[private, column] = order.index(private_values(parameter.of))
                words[private, column] = np.arange(len(private)) * copies.bytes_each
            if copies and parameter.role is Role.OUT_STRIDE:
                words[private, column] = copies.strides[parameter.at[0]]
        return Frames(words, slots, own, len(order))

    def _integer(self, parameter: Parameter) -> int | list[int]:
        match parameter.role:
            case Role.EXTENT:
                return self._nests[parameter.at[0]].extents[parameter.of]
            case Role.SHAPE:
                return self._tensors[parameter.of].shape[parameter.at[0]]
            case Role.STRIDE | Role.OUT_STRIDE:
                return element_strides(self._tensors[parameter.of])[parameter.at[0]]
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
