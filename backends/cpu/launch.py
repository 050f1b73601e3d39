"""Running one native step: allocating its results, and filling in its frames."""

import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from tcompiler.backends.checks import describe_result
from tcompiler.backends.cpu.assembly import list_entries
from tcompiler.backends.cpu.compile import Compiled
from tcompiler.backends.cpu.tasks import (
    VISITS,
    Frames,
    Slot,
    Tasks,
    out_values,
    private_values,
    slot_of,
    tensors_read,
)
from tcompiler.loops.listing import Pass
from tcompiler.loops.lower import lower
from tcompiler.native import blas, pool
from tcompiler.native.memory import CACHE_LINE, Array, address, allocate
from tcompiler.planner.plan import Native, Nest, Plan, stored_nests
from tcompiler.planner.tensors import row_major
from tcompiler.planner.traffic import tensor_bytes
from tcompiler.records import record
from tcompiler.storage.layout import Layout

_FLAG = np.dtype(np.bool_)


@record(frozen=False)
class Memory:
    """The tensors of one call, by name: arrays, layouts and Python numbers."""

    values: dict[str, Any]
    masks: dict[str, Array]


class Output:
    """The result of one nest, and how room is made for it."""

    def __init__(self, nest: Nest, plan: Plan) -> None:
        self.nest, self.name = nest, nest.target.name
        self.tensor, self.what = plan.tensors[self.name], describe_result(nest, plan)
        self.zeroed = not nest.fills_result
        self.compact = self.tensor.stored_strides == row_major(self.tensor.stored_shape)

    def enter(self, memory: Memory, into: Array | None) -> Array:
        """Put the result in `memory`, and give the array that its elements go to."""
        if self.nest.pattern:
            layout = self._shared_pattern(memory.values[self.nest.pattern.name])
            memory.values[self.name] = layout
            return layout.values
        if not self.nest.continues:
            memory.values[self.name] = self._dense_result(memory, into)
        array: Array = memory.values[self.name]
        return array

    def _dense_result(self, memory: Memory, into: Array | None) -> Array:
        result, zeroed = self.tensor, self.zeroed
        if result.mask is not None:
            flags = allocate(result.mask_shape, _FLAG, self.what, zeroed=True)
            memory.masks[self.name] = flags
        if into is not None:
            if zeroed:
                into.fill(0)
            return into
        if self.compact:
            return allocate(result.stored_shape, result.dtype, self.what, zeroed=zeroed)
        size = result.dtype.itemsize
        flat = allocate(
            (int(tensor_bytes(result)) // size,), result.dtype, self.what, zeroed=zeroed
        )
        return np.ndarray(result.shape, result.dtype, flat, 0, [s * size for s in result.strides])

    def _shared_pattern(self, source: Layout) -> Layout:
        result, format = self.tensor, self.tensor.format
        assert format is not None
        levels = source.levels[: len(format.spine)]
        shape = (levels[-1].count, *(result.shape[mode] for mode in format.block))
        values = allocate(shape, result.dtype, self.what, zeroed=self.zeroed)
        return Layout(result.shape, format, levels, values, source.tile_starts)


class Launch:
    """A compiled step. Any number of threads may run it at once."""

    def __init__(self, step: Native, plan: Plan) -> None:
        self._step, self._plan, self._tensors = step, plan, plan.tensors
        self.outputs = [Output(nest, plan) for nest in stored_nests(step)]
        self.read, first = tensors_read(step, plan.tensors), self.outputs[0]
        self.only_aligns = (
            first.nest.packs and plan.tensors[self.read[0]].strides == first.tensor.strides
        )
        self._loops = lower(step, plan.tensors)
        self.functions = [Compiled(loops, plan.machine.processor) for loops in self._loops]
        self._prepared: tuple[object, Tasks, list[Frames]] | None = None

    def run(self, memory: Memory, into: Mapping[str, Array]) -> None:
        """Compute the step's results; those that `into` has arrays for, in them."""
        first = self.outputs[0]
        if self.only_aligns and address(source := memory.values[self.read[0]]) % CACHE_LINE == 0:
            memory.values[first.name] = source
            return
        tasks, frames = self.tasks(memory.values)
        if first.nest.write.lists:
            memory.values[first.name] = self._list_entries(memory, tasks, frames)
            return
        own = {VISITS: tasks.visits}
        for output in self.outputs:
            own[out_values(output.name)] = output.enter(memory, into.get(output.name))
            if copies := tasks.copies.get(output.name):
                own[private_values(output.name)] = copies.allocate(output.what)
        self._call(0, tasks, frames[0], memory, own)
        for name, copies in tasks.copies.items():
            copies.add(own[private_values(name)], own[out_values(name)])

    def tasks(self, values: Mapping[str, Any]) -> tuple[Tasks, list[Frames]]:
        """The tasks, made again only if the pattern that they balance is another one."""
        split = self._step.split
        layout: Layout | None = values[split.access.name] if split.access else None
        pattern: object = None
        if layout and (split.threads > 1 or split.by_length or layout.format.tiling):
            pattern = weakref.ref(layout.levels[-1])
        elif layout:
            # One task takes each level whole.
            pattern = [level.count for level in layout.levels]
        prepared = self._prepared
        if prepared is None or prepared[0] != pattern:
            tasks = Tasks(self._step, self._tensors, layout)
            prepared = self._prepared = pattern, tasks, [*map(tasks.frames, self._loops)]
        return prepared[1:]

    def _call(
        self,
        number: int,
        tasks: Tasks,
        frames: Frames,
        memory: Memory,
        own: dict[Slot, Array],
        given: Array | int = 0,
    ) -> Array:
        """Run every task of one function, and give what each returns."""
        function, threads = self.functions[number], self._step.split.threads
        for parameter in function.scratch:
            (length, zeroed), what = parameter.at, f"the workspace of {self.outputs[0].what}"
            dtype = parameter.var.type.dtype
            own[slot_of(parameter)] = allocate((threads, length), dtype, what, zeroed=bool(zeroed))
        addresses = [address(own[slot]) if slot in own else 0 for slot in frames.own]
        for name in self.read:
            value = memory.values[name]
            addresses += value.addresses if type(value) is Layout else [address(value)]
            if name in memory.masks:
                addresses.append(address(memory.masks[name]))
        assert len(addresses) == frames.address_count
        filled: Array = frames.words + np.array(addresses)[frames.slots]
        if function.given_word:
            filled[:, function.given_word] = given

        def run_phases() -> None:
            for phase in tasks.phases:
                pool.run(function.native, filled[phase], threads, function.worker_word)

        if function.calls_blas and (library := blas.library()):
            blas.require_buffers(threads)
            library.serially(run_phases)
        else:
            run_phases()
        return filled[:, 0]

    def _list_entries(self, memory: Memory, tasks: Tasks, frames: list[Frames]) -> Layout:
        def run(stage: Pass, own: dict[Slot, Array], given: Array | int = 0) -> Array:
            number = list(Pass).index(stage)
            return self._call(number, tasks, frames[number], memory, own, given)

        return list_entries(self.outputs[0].nest, self._plan, tasks, run)
