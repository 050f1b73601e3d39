"""The frames of a step's tasks, ready but for the addresses of this call's buffers."""

import itertools

import numpy as np

from tcompiler.backends.cpu.needs import Needs
from tcompiler.loops.ir import BUFFERS, Function, Parameter, Role
from tcompiler.native import blas
from tcompiler.native.memory import Array
from tcompiler.planner.cuts import LONGEST_ORDERED, WINDOW, Cutter, cut_coordinates, cut_entries
from tcompiler.records import record
from tcompiler.storage.layout import Layout

# A buffer, by the role, tensor and place that a parameter names.
Slot = tuple[str, str, tuple[int, ...]]
VISITS: Slot = (Role.VISITS.name, "", ())
OUT_STARTS: Slot = (Role.OUT_STARTS.name, "", ())


@record
class Frames:
    """A function's frames are `words + addresses[slots]`.

    The addresses are zero, those of the `own` buffers, which a driver provides, then each tensor's.
    """

    words: Array
    slots: Array
    own: list[Slot]
    address_count: int


def slot_of(parameter: Parameter) -> Slot:
    return parameter.role.name, parameter.of, parameter.at


def out_values(name: str) -> Slot:
    return Role.OUT.name, name, ()


def private_values(name: str) -> Slot:
    return "private copies", name, ()


def out_coordinates(column: int) -> Slot:
    return Role.OUT_COORDINATES.name, "", (column,)


def _tensor_slots(needs: Needs) -> list[Slot]:
    """Each tensor's buffers: in the order of `Layout.arrays`, or its elements and its mask."""
    slots = list[Slot]()
    for name in needs.read:
        tensor = needs.tensors[name]
        slots.append((Role.VALUES.name, name, ()))
        if tensor.mask is not None:
            slots.append((Role.MASK.name, name, ()))
        for depth, level in enumerate(tensor.format.spine if tensor.format else ()):
            if not level.dense:
                slots.append((Role.STARTS.name, name, (depth,)))
                slots += [
                    (Role.COORDINATES.name, name, (depth, n)) for n in range(len(level.modes))
                ]
    return slots


def _order_by_length(layout: Layout, low: int, high: int) -> Array:
    """For each step through these roots, the place to visit within the step's window."""
    starts = layout.levels[1].starts
    assert starts is not None
    lengths = np.full(-(-(high - low) // WINDOW) * WINDOW, LONGEST_ORDERED + 1, np.uint8)
    lengths[: high - low] = np.minimum(np.diff(starts[low : high + 1]), LONGEST_ORDERED)
    return np.argsort(lengths.reshape(-1, WINDOW), kind="stable").astype(np.uint8).ravel()


class Tasks:
    """The tasks of a step. Those of one phase may run at the same time; a tile is a phase."""

    def __init__(self, needs: Needs, layout: Layout | None) -> None:
        self._needs, cutter, firsts = needs, Cutter(needs.split, layout), [0]
        for roots in itertools.pairwise(layout.tile_starts) if layout else [(0, 0)]:
            if layout:
                cut_entries(cutter, *roots, len(layout.levels) - 1)
            elif needs.split.loops:
                cut_coordinates(cutter, *needs.coordinates())
            else:
                cutter.add_task(False, 0)
            firsts.append(len(cutter.tasks))
        self._tasks = cutter.tasks
        self.phases = [slice(*ends) for ends in itertools.pairwise(firsts)]

        orders = [np.empty(0, np.uint8)]
        if layout and needs.split.by_length:
            orders += [_order_by_length(layout, *task.ranges[0]) for task in self._tasks]
        self.visits = np.concatenate(orders)
        self._visit_starts = [*itertools.accumulate(map(len, orders[:-1]))]

        self._private = [n for n, task in enumerate(self._tasks) if task.private]
        # For each output that has private copies, the part of it that each is added to.
        self.parts = {
            name: [copy.part(layout, self._tasks[n].node) for n in self._private]
            for name, copy in needs.copies.items()
            if self._private
        }

    def rows(self, extent: int) -> list[tuple[int, int]]:
        """Each task's range of the outermost loop, which has `extent` trips in all."""
        return [task.ranges[0] if task.ranges else (0, extent) for task in self._tasks]

    def frames(self, function: Function) -> Frames:
        needs, private, read = self._needs, self._private, _tensor_slots(self._needs)
        wanted = (slot_of(p) for p in function.parameters if p.role in BUFFERS)
        own = [*map(private_values, self.parts), *(slot for slot in wanted if slot not in read)]
        order = [None, *own, *read]
        words = np.zeros((len(self._tasks), 1 + len(function.parameters)), np.int64)
        slots = np.zeros_like(words, np.intp)
        for column, parameter in enumerate(function.parameters, start=1):
            if constant := needs.constant(parameter):
                words[:, column] = constant[0]
                if constant[1] != constant[0]:
                    words[private, column] = constant[1]
            elif parameter.role not in BUFFERS:
                words[:, column] = self._integer(parameter)
            else:
                slots[:, column] = order.index(slot_of(parameter))
            if parameter.role is Role.VISITS:
                words[:, column] = self._visit_starts
            if parameter.role is Role.OUT and (name := parameter.of) in self.parts:
                slots[private, column] = order.index(private_values(name))
                words[private, column] = np.arange(len(private)) * needs.copies[name].bytes_each
        return Frames(words, slots, own, len(order))

    def _integer(self, parameter: Parameter) -> int | list[int]:
        match parameter.role:
            case Role.GEMM:
                library = blas.library()
                assert library is not None
                return library.gemm(np.dtype(parameter.of))
            case Role.RANGE:
                loop, side = parameter.at
                return [task.ranges[loop][side] for task in self._tasks]
            case Role.GIVEN:
                # Each pass is told its own.
                return 0
        raise NotImplementedError(parameter.role)
