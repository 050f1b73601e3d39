"""Running one nest: allocating its result, filling in its frames and merging private copies."""

import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from tcompiler.backends.checks import describe_result
from tcompiler.backends.cpu.compile import load
from tcompiler.backends.cpu.tasks import (
    OUT,
    PRIVATE,
    VISITS,
    Frames,
    Slot,
    Tasks,
    out_coordinates,
    own_slots,
    tensors_read,
)
from tcompiler.loops.ir import Role
from tcompiler.loops.lower import lower
from tcompiler.native import pool
from tcompiler.native.memory import CACHE_LINE, Array, address, allocate, require
from tcompiler.planner.plan import Nest, Plan, Write, row_major
from tcompiler.planner.traffic import tensor_bytes
from tcompiler.storage.convert import assemble, check_count
from tcompiler.storage.elements import coordinate_type
from tcompiler.storage.layout import Layout, LevelArrays

_FLAG = np.dtype(np.bool_)


@dataclass
class Memory:
    """The tensors of one call, by name: arrays, layouts and Python numbers."""

    values: dict[str, Any]
    masks: dict[str, Array]


class Launch:
    """A compiled nest. Any number of threads may run it at once."""

    def __init__(self, nest: Nest, plan: Plan) -> None:
        self._nest, self._tensors = nest, plan.tensors
        self._result = plan.tensors[nest.target.name]
        self._what = describe_result(nest, plan)
        self._own, self._read = own_slots(nest), tensors_read(nest, plan.tensors)
        self._zeroed = not nest.fills_result
        self._compact = self._result.strides == row_major(self._result.shape)
        self._only_aligns = (
            nest.packs and plan.tensors[self._read[0]].strides == self._result.strides
        )
        self._loops = lower(nest, plan.tensors)
        self._functions = [load(function, plan.machine.processor) for function in self._loops]
        self._prepared: tuple[weakref.ref[LevelArrays] | None, Tasks, list[Frames]] | None = None

    def run(self, memory: Memory, into: Array | None = None) -> None:
        """Compute the nest's target, in `into` if that is given."""
        nest, name = self._nest, self._nest.target.name
        if self._only_aligns and address(source := memory.values[self._read[0]]) % CACHE_LINE == 0:
            memory.values[name] = source
            return
        tasks, frames = self._tasks(memory)
        if nest.write is Write.APPEND:
            memory.values[name] = self._list_entries(memory, tasks, frames)
            return
        if nest.pattern:
            memory.values[name] = self._shared_pattern(memory.values[nest.pattern.name])
            out = memory.values[name].values
        elif nest.continues:
            out = memory.values[name]
        else:
            out = memory.values[name] = self._dense_result(memory, into)
        own = {OUT: out, VISITS: tasks.visits}
        if tasks.parts:
            shape, what = (
                (len(tasks.parts), tasks.copy_size),
                f"the threads' copies of {self._what}",
            )
            own[PRIVATE] = allocate(shape, out.dtype, what, zeroed=True)
        self._call(0, tasks, self._filled(frames[0], memory, own))
        if tasks.parts:
            with np.errstate(all="ignore"):
                for part, copy in zip(tasks.parts, own[PRIVATE], strict=True):
                    region = out[*part, ...]
                    region += copy[: region.size].reshape(region.shape)

    def _tasks(self, memory: Memory) -> tuple[Tasks, list[Frames]]:
        """The tasks, made again only if the pattern that they balance is another one."""
        access = self._nest.split.access
        layout: Layout | None = memory.values[access.name] if access else None
        prepared = self._prepared
        if prepared is None or (layout and prepared[0] and prepared[0]() is not layout.levels[-1]):
            tasks = Tasks(self._nest, self._tensors, layout)
            pattern = weakref.ref(layout.levels[-1]) if layout else None
            prepared = self._prepared = pattern, tasks, [*map(tasks.frames, self._loops)]
        return prepared[1:]

    def _filled(self, frames: Frames, memory: Memory, own: dict[Slot, Array]) -> Array:
        addresses = [address(own[slot]) if slot in own else 0 for slot in self._own]
        for name in self._read:
            value = memory.values[name]
            addresses += value.addresses if type(value) is Layout else [address(value)]
            if name in memory.masks:
                addresses.append(address(memory.masks[name]))
        assert len(addresses) == frames.address_count
        filled: Array = frames.words + np.array(addresses)[frames.slots]
        return filled

    def _call(self, function: int, tasks: Tasks, frames: Array) -> None:
        for phase in tasks.phases:
            pool.run(self._functions[function], frames[phase], self._nest.split.threads)

    def _dense_result(self, memory: Memory, into: Array | None) -> Array:
        result, zeroed = self._result, self._zeroed
        if result.mask is not None:
            shape = tuple(result.shape[mode] for mode in result.mask)
            memory.masks[self._nest.target.name] = allocate(shape, _FLAG, self._what, zeroed=True)
        if into is not None:
            if zeroed:
                into.fill(0)
            return into
        if self._compact:
            return allocate(result.shape, result.dtype, self._what, zeroed=zeroed)
        size = result.dtype.itemsize
        flat = allocate(
            (int(tensor_bytes(result)) // size,), result.dtype, self._what, zeroed=zeroed
        )
        return np.ndarray(result.shape, result.dtype, flat, 0, [s * size for s in result.strides])

    def _shared_pattern(self, source: Layout) -> Layout:
        result, format = self._result, self._result.format
        assert format is not None
        levels = source.levels[: len(format.spine)]
        shape = (levels[-1].count, *(result.shape[mode] for mode in format.block))
        values = allocate(shape, result.dtype, self._what, zeroed=self._zeroed)
        return Layout(result.shape, format, levels, values, source.tile_starts)

    def _list_entries(self, memory: Memory, tasks: Tasks, frames: list[Frames]) -> Layout:
        result = self._result
        assert result.format is not None
        counting = self._filled(frames[0], memory, {})
        self._call(0, tasks, counting)
        counts = counting[:, 0]
        total = sum(counts.tolist())
        what = f"{self._what} with {total:,} entries,"
        kinds = [*map(coordinate_type, result.shape), result.dtype]
        require(total * sum(kind.itemsize for kind in kinds), what)
        check_count(total)
        arrays = [allocate((total,), kind, what) for kind in kinds]
        slots = [*map(out_coordinates, range(len(result.shape))), OUT]
        listing = self._filled(frames[1], memory, dict(zip(slots, arrays, strict=True)))
        roles = [parameter.role for parameter in self._loops[1].parameters]
        listing[:, 1 + roles.index(Role.FIRST)] = np.cumsum(counts) - counts
        self._call(1, tasks, listing)
        return assemble(arrays, result.shape, result.format, self._nest.split.threads)
