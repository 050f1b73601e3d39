"""Running one nest: allocating its result, filling in its frames and merging private copies."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tcompiler.backends.checks import describe_result
from tcompiler.backends.cpu.assembly import list_entries
from tcompiler.backends.cpu.compile import Compiled
from tcompiler.backends.cpu.tasks import (
    OUT,
    PRIVATE,
    VISITS,
    Frames,
    Slot,
    Tasks,
    slot_of,
    tensors_read,
)
from tcompiler.loops.listing import Pass
from tcompiler.loops.lower import lower
from tcompiler.native import blas, pool
from tcompiler.native.memory import CACHE_LINE, Array, address, allocate
from tcompiler.planner.plan import Nest, Plan, row_major
from tcompiler.planner.traffic import tensor_bytes
from tcompiler.storage.layout import Layout

_FLAG = np.dtype(np.bool_)


@dataclass
class Memory:
    """The tensors of one call, by name: arrays, layouts and Python numbers."""

    values: dict[str, Any]
    masks: dict[str, Array]


class Launch:
    """A compiled nest. Any number of threads may run it at once."""

    def __init__(self, nest: Nest, plan: Plan) -> None:
        self._nest, self._plan, self._tensors = nest, plan, plan.tensors
        self._result = plan.tensors[nest.target.name]
        self.what = describe_result(nest, plan)
        self.read = tensors_read(nest, plan.tensors)
        self.zeroed = not nest.fills_result
        self.compact = self._result.stored_strides == row_major(self._result.stored_shape)
        self.only_aligns = nest.packs and plan.tensors[self.read[0]].strides == self._result.strides
        self._loops = lower(nest, plan.tensors)
        self.functions = [Compiled(loops, plan.machine.processor) for loops in self._loops]
        self._prepared: tuple[object, Tasks, list[Frames]] | None = None

    def run(self, memory: Memory, into: Array | None = None) -> None:
        """Compute the nest's target, in `into` if that is given."""
        nest, name = self._nest, self._nest.target.name
        if self.only_aligns and address(source := memory.values[self.read[0]]) % CACHE_LINE == 0:
            memory.values[name] = source
            return
        tasks, frames = self.tasks(memory.values)
        if nest.write.lists:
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
                f"the threads' copies of {self.what}",
            )
            own[PRIVATE] = allocate(shape, out.dtype, what, zeroed=True)
        self._call(0, tasks, frames[0], memory, own)
        if tasks.parts:
            with np.errstate(all="ignore"):
                for part, copy in zip(tasks.parts, own[PRIVATE], strict=True):
                    region = out[*part, ...]
                    region += copy[: region.size].reshape(region.shape)

    def tasks(self, values: Mapping[str, Any]) -> tuple[Tasks, list[Frames]]:
        """The tasks, made again only if the pattern that they balance is another one."""
        split = self._nest.split
        layout: Layout | None = values[split.access.name] if split.access else None
        pattern: object = None
        if layout and (split.threads > 1 or split.by_length or layout.format.tiling):
            pattern = weakref.ref(layout.levels[-1])
        elif layout:
            # One task takes each level whole.
            pattern = [level.count for level in layout.levels]
        prepared = self._prepared
        if prepared is None or prepared[0] != pattern:
            tasks = Tasks(self._nest, self._tensors, layout)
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
        function, threads = self.functions[number], self._nest.split.threads
        for parameter in function.scratch:
            (length, zeroed), what = parameter.at, f"the workspace of {self.what}"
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
            library.serially(run_phases)
        else:
            run_phases()
        return filled[:, 0]

    def _dense_result(self, memory: Memory, into: Array | None) -> Array:
        result, zeroed = self._result, self.zeroed
        if result.mask is not None:
            flags = allocate(result.mask_shape, _FLAG, self.what, zeroed=True)
            memory.masks[self._nest.target.name] = flags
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
        result, format = self._result, self._result.format
        assert format is not None
        levels = source.levels[: len(format.spine)]
        shape = (levels[-1].count, *(result.shape[mode] for mode in format.block))
        values = allocate(shape, result.dtype, self.what, zeroed=self.zeroed)
        return Layout(result.shape, format, levels, values, source.tile_starts)

    def _list_entries(self, memory: Memory, tasks: Tasks, frames: list[Frames]) -> Layout:
        def run(stage: Pass, own: dict[Slot, Array], given: Array | int = 0) -> Array:
            number = list(Pass).index(stage)
            return self._call(number, tasks, frames[number], memory, own, given)

        return list_entries(self._nest, self._plan, tasks, run)
