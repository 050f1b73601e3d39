"""Running one native step: allocating its results, and filling in its frames."""

import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from tcompiler.backends.cpu.assembly import list_entries
from tcompiler.backends.cpu.needs import Needs, Output, stored_bytes
from tcompiler.backends.cpu.private import Part
from tcompiler.backends.cpu.tasks import (
    VISITS,
    Frames,
    Slot,
    Tasks,
    out_values,
    private_values,
    slot_of,
)
from tcompiler.loops.listing import Pass
from tcompiler.native import blas, pool
from tcompiler.native.memory import CACHE_LINE, Array, address, allocate
from tcompiler.planner.plan import Native, Plan
from tcompiler.records import record
from tcompiler.storage.layout import Layout

_FLAG = np.dtype(np.bool_)


@record(frozen=False)
class Memory:
    """The tensors of one call, by name: arrays, layouts and Python numbers."""

    values: dict[str, Any]
    masks: dict[str, Array]


def _enter(output: Output, memory: Memory, into: Array | None) -> Array:
    """Put a result in `memory`, and give the array that its elements go to."""
    if output.nest.pattern:
        layout = _with_pattern(output, memory.values[output.nest.pattern.name])
        memory.values[output.name] = layout
        return layout.values
    if not output.nest.continues:
        memory.values[output.name] = _dense_result(output, memory, into)
    array: Array = memory.values[output.name]
    return array


def _dense_result(output: Output, memory: Memory, into: Array | None) -> Array:
    result, zeroed, what = output.tensor, output.zeroed, output.what
    if result.mask is not None:
        memory.masks[output.name] = allocate(result.mask_shape, _FLAG, what, zeroed=True)
    if into is not None:
        if zeroed:
            into.fill(0)
        return into
    if output.compact:
        return allocate(result.stored_shape, result.dtype, what, zeroed=zeroed)
    size = result.dtype.itemsize
    flat = allocate((stored_bytes(result) // size,), result.dtype, what, zeroed=zeroed)
    return np.ndarray(result.shape, result.dtype, flat, 0, [s * size for s in result.strides])


def _with_pattern(output: Output, source: Layout) -> Layout:
    result, format = output.tensor, output.tensor.format
    assert format is not None
    levels = source.levels[: len(format.spine)]
    shape = (levels[-1].count, *(result.shape[mode] for mode in format.block))
    values = allocate(shape, result.dtype, output.what, zeroed=output.zeroed)
    return Layout(result.shape, format, levels, values, source.tile_starts)


def _add_copies(copies: Array, parts: list[Part], out: Array) -> None:
    with np.errstate(all="ignore"):
        for part, copy in zip(parts, copies, strict=True):
            region = out[*part, ...]
            region += copy[: region.size].reshape(region.shape)


class Launch:
    """A compiled step. Any number of threads may run it at once."""

    def __init__(self, step: Native, plan: Plan) -> None:
        self.needs, self._plan = Needs(step, plan), plan
        self._prepared: tuple[object, Tasks, list[Frames]] | None = None

    def run(self, memory: Memory, into: Mapping[str, Array]) -> None:
        """Compute the step's results; those that `into` has arrays for, in them."""
        needs, first = self.needs, self.needs.outputs[0]
        if needs.only_aligned and address(memory.values[needs.only_aligned]) % CACHE_LINE == 0:
            memory.values[first.name] = memory.values[needs.only_aligned]
            return
        tasks, frames = self.tasks(memory.values)
        if first.nest.write.lists:
            memory.values[first.name] = self._list_entries(memory, tasks, frames)
            return
        own = {VISITS: tasks.visits}
        for output in needs.outputs:
            own[out_values(output.name)] = _enter(output, memory, into.get(output.name))
            if parts := tasks.parts.get(output.name):
                dtype, what = output.tensor.dtype, f"the threads' copies of {output.what}"
                shape = len(parts), needs.copies[output.name].bytes_each // dtype.itemsize
                own[private_values(output.name)] = allocate(shape, dtype, what, zeroed=True)
        self._call(0, tasks, frames[0], memory, own)
        for name, parts in tasks.parts.items():
            _add_copies(own[private_values(name)], parts, own[out_values(name)])

    def tasks(self, values: Mapping[str, Any]) -> tuple[Tasks, list[Frames]]:
        """The tasks, made again only if the pattern that they balance is another one."""
        split = self.needs.split
        layout: Layout | None = values[split.access.name] if split.access else None
        pattern: object = None
        if layout and (split.threads > 1 or split.by_length or layout.format.tiling):
            pattern = weakref.ref(layout.levels[-1])
        elif layout:
            # One task takes each level whole.
            pattern = [level.count for level in layout.levels]
        prepared = self._prepared
        if prepared is None or prepared[0] != pattern:
            tasks = Tasks(self.needs, layout)
            frames = [tasks.frames(function.loops) for function in self.needs.functions]
            prepared = self._prepared = pattern, tasks, frames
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
        function, threads = self.needs.functions[number], self.needs.split.threads
        for parameter, dtype, length, zeroed in function.scratch:
            what = f"the workspace of {self.needs.outputs[0].what}"
            own[slot_of(parameter)] = allocate((threads, length), dtype, what, zeroed=zeroed)
        addresses = [0, *[address(own[slot]) for slot in frames.own]]
        for name in self.needs.read:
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

        if function.calls_blas and (library := blas.library_for(threads)):
            library.serially(run_phases)
        else:
            run_phases()
        return filled[:, 0]

    def _list_entries(self, memory: Memory, tasks: Tasks, frames: list[Frames]) -> Layout:
        def run(stage: Pass, own: dict[Slot, Array], given: Array | int = 0) -> Array:
            number = list(Pass).index(stage)
            return self._call(number, tasks, frames[number], memory, own, given)

        return list_entries(self.needs.nests[0], self._plan, tasks, run)
