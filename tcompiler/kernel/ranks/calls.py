"""A kernel's calls on the MPI target."""

import time
import zlib
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from tcompiler.backends.mpi.agreement import check_same_operands
from tcompiler.backends.mpi.tensor import DistributedTensor, Shares, shares_of
from tcompiler.backends.mpi.transfers import Transfers, predicted_words
from tcompiler.errors import InvalidValue
from tcompiler.ir.checks import indices_of
from tcompiler.ir.limits import stack_room
from tcompiler.ir.promotion import Type
from tcompiler.kernel.explained import DistributedPlan
from tcompiler.kernel.operands import describe, refuse_specs, unwrapped
from tcompiler.kernel.out import checked_out
from tcompiler.kernel.ranks import MPI, running
from tcompiler.kernel.ranks.blocks import BlockKernel, typical_plan
from tcompiler.kernel.results import Profile, returned
from tcompiler.kernel.spec import Spec
from tcompiler.native.memory import Array
from tcompiler.planner.program import Request
from tcompiler.planner.ranks.balance import sample_of, sample_stride
from tcompiler.planner.ranks.explain import Figures
from tcompiler.planner.ranks.schedule import schedule_program
from tcompiler.planner.ranks.stages import Held, Schedule
from tcompiler.planner.ranks.words import to_gather
from tcompiler.planner.tensors import Tensor
from tcompiler.records import record, replace
from tcompiler.storage.copies import Copies
from tcompiler.storage.statistics import Statistics

_KEPT_SCHEDULES = 32


@record(frozen=False)
class _Entry:
    request: Request
    schedule: Schedule
    # It is the same on ranks that have made the same call.
    digest: int
    stages: list[tuple[Transfers, BlockKernel]] | None = None


class OnRanks:
    """A schedule depends only on what all ranks know alike, and never on earlier calls."""

    def __init__(
        self,
        target: MPI,
        request: Request,
        request_for: Callable[[Mapping[str, Tensor | Type]], Request],
        program: int | None,
    ) -> None:
        self._target, self._request_for, self._program = target, request_for, program
        self._formatted = request.formats.keys() | request.symmetric
        self._entries: dict[Hashable, _Entry] = {}
        if isinstance(grid := target._grid, dict):
            indices = {index for s in request.program.statements for index in indices_of(s)}
            if unknown := sorted(grid.keys() - indices):
                known = ", ".join(sorted(indices))
                raise InvalidValue(f"grid names {unknown[0]}; the program's indices are {known}")

    def plan(self, operands: Mapping[str, Any], out: Any = None) -> DistributedPlan:
        """It is collective only if a sparse operand is distributed."""
        values = self._values(operands)
        entry, stages = (entry := self._entry(operands, values)), entry.schedule.stages
        arrays = _checked_out(out, entry)
        sent = tuple(predicted_words(stage, values) for stage in stages)
        sent[-1].update({f"out {n}": to_gather(_result(entry.schedule, n)) for n in arrays})
        plans = (typical_plan(entry.request, s, values, self._target.threads) for s in stages)
        return DistributedPlan(
            Figures(entry.schedule, sent, tuple(plans)), entry.request.program.source
        )

    def profile(self, admit: Callable[[], Mapping[str, Any]], out: Any) -> Profile:
        world, seconds = running(self._target), dict[str, float]()
        before = world.words
        result = self.call(admit, out, seconds)
        return Profile(result, seconds, max(world.everyones(world.words - before)))

    def call(
        self,
        admit: Callable[[], Mapping[str, Any]],
        out: Any,
        seconds: dict[str, float] | None = None,
    ) -> Any:
        """`admit` gives the operands, and may refuse them on one rank alone."""
        world, start = running(self._target), time.perf_counter()
        with world.together("call"):
            refuse_specs(operands := admit())
            entry = self._entry(operands, values := self._values(operands))
            request, schedule, arrays = entry.request, entry.schedule, _checked_out(out, entry)
            check_same_operands(world, (entry.digest, *arrays), values)
            if seconds is not None:
                seconds["plan"] = time.perf_counter() - start
            shared = [value for value in values.values() if isinstance(value, Shares)]
            for value in shared:
                value.start_call()
            self._run(entry, values, seconds)
            found = {n: _returned(n, values[to], request) for n, to in schedule.results.items()}
            gathered = {n: found[n].gather() if found[n].ndim else found[n] for n in arrays}
        for value in shared:
            value.end_call()
        for name, array in arrays.items():
            array[...], found[name] = gathered[name], array
        return returned(found)

    def _run(self, entry: _Entry, values: dict[str, Any], seconds: dict[str, float] | None) -> None:
        world, stages, threads = running(self._target), entry.schedule.stages, self._target.threads
        if entry.stages is None:
            entry.stages = [
                (
                    Transfers(world, s, threads),
                    BlockKernel(entry.request, s, world.rank, threads, self._program),
                )
                for s in stages
            ]
        last = {read.source: n for n, stage in enumerate(stages) for read in stage.reads.values()}
        for number, (stage, (transfers, kernel)) in enumerate(
            zip(stages, entry.stages, strict=True)
        ):
            times = [time.perf_counter()]
            blocks, flags = {name: values[name] for name in stage.numbers}, dict[str, Any]()
            for name in stage.reads:
                blocks[name], present = transfers.fetched(name, values)
                flags |= {} if present is None else {name: present}
            times.append(time.perf_counter())
            part, present = kernel(blocks, flags)
            del blocks, flags
            times.append(time.perf_counter())
            values[name := stage.result.source] = transfers.folded(part, present, values)
            del part, present
            for read in stage.reads.values():
                if (
                    last[read.source] == number
                    and read.source not in entry.schedule.results.values()
                ):
                    values.pop(read.source, None)
            if seconds is not None:
                titles = f"Gather the blocks for {name}", f"Compute {name}", f"Reduce {name}"
                for title, taken in zip(
                    titles, np.diff([*times, time.perf_counter()]), strict=True
                ):
                    seconds[f"{number + 1}. {title}"] = float(taken)

    def _values(self, operands: Mapping[str, Any]) -> dict[str, Any]:
        """What stages read: shares, or a plain tensor's arrays."""
        values = {}
        for name, operand in operands.items():
            values[name] = (
                shares_of(operand) if isinstance(operand, DistributedTensor) else unwrapped(operand)
            )
            if isinstance(values[name], Shares) and values[name].world is not self._target._world:
                raise InvalidValue(
                    f"operand {name} lies on other ranks than this target's; gather() it first"
                )
        return values

    def _entry(self, operands: Mapping[str, Any], values: Mapping[str, Any]) -> _Entry:
        firsts = dict[int, str]()
        tensors = (n for n, v in values.items() if isinstance(v, Shares | Copies | np.ndarray))
        same = {
            n: firsts.setdefault(id(operands[n]), n) for n in tensors if n not in self._formatted
        }
        aliases = {name: first for name, first in same.items() if first != name}
        key = (*map(_kind, operands.values(), values.values()), *aliases.items())
        if (entry := self._entries.get(key)) is None:
            held = {name: self._held(operand, values[name]) for name, operand in operands.items()}
            kinds = {name: h.tensor if isinstance(h, Held) else h for name, h in held.items()}
            with stack_room():
                request = replace(self._request_for(kinds), aliases=aliases)
                schedule = schedule_program(request, held, self._target.size, self._target._grid)
            if len(self._entries) >= _KEPT_SCHEDULES:
                self._entries.clear()
            entry = self._entries[key] = _Entry(request, schedule, _digest(request, schedule))
        return entry

    def _held(self, operand: Any, value: Any) -> Held | Type:
        if isinstance(value, Shares):
            tensor = replace(value.held.tensor, mask=None)
            if tensor.statistics and not value.held.lasting:
                # Similar results share a schedule, which must not depend on which came first.
                entries = (1 << int(tensor.statistics.entries).bit_length()) * 0.75
                tensor = replace(tensor, statistics=Statistics(tensor.shape, entries))
            return replace(value.held, tensor=tensor)
        if not isinstance(tensor_or_number := describe(operand, None, True), Tensor):
            return tensor_or_number
        tensor, sample = tensor_or_number, []
        if isinstance(value, Copies):
            sample = sample_of(value.primary, sample_stride(value.primary.count, self._target.size))
            tensor = replace(tensor, statistics=Statistics(tensor.shape, value.primary.count))
        described = isinstance(operand, Spec) or self._target._world is None
        return Held(
            tensor, yet=described and bool(tensor.shape), lasting=True, sample=tuple(sample)
        )


def _kind(operand: Any, value: Any) -> Hashable:
    """What operands that share a schedule have in common."""
    if isinstance(value, Shares):
        held, entries = value.held, sum(value.counts)
        if held.sample:
            return Shares, value.serial
        tensor = held.tensor
        return (
            tensor.shape,
            tensor.dtype,
            tensor.packed,
            value.grid.key,
            held.lasting,
            bool(tensor.format),
            entries.bit_length(),
        )
    if isinstance(value, Copies):
        return value.serial
    if isinstance(value, np.ndarray):
        return operand.shape, value.shape, value.dtype
    return operand if isinstance(operand, Spec) else type(operand).__qualname__


def _digest(request: Request, schedule: Schedule) -> int:
    facts: list[object] = [request.program.source, request.results, request.formats]
    for held in schedule.operands.values():
        if held and not held.grid:
            facts += [zlib.crc32(column.astype(np.int64).tobytes()) for column in held.sample]
    for stage in schedule.stages:
        facts += [stage.indices, stage.grid.key, stage.fold]
        for read in (*stage.reads.values(), stage.result):
            tensor, grid = read.held.tensor, read.held.grid
            facts += [
                read.source,
                tensor.shape,
                tensor.dtype,
                bool(tensor.format),
                grid and grid.key,
            ]
    return zlib.crc32(repr(facts).encode())


def _checked_out(out: Any, entry: _Entry) -> dict[str, Array]:
    if out is None:
        return {}
    results = {name: _result(entry.schedule, name).tensor for name in entry.schedule.results}
    return checked_out(out, results, entry.request.symmetric)


def _result(schedule: Schedule, name: str) -> Held:
    stages = (stage for stage in schedule.stages if stage.result.source == schedule.results[name])
    return next(stages).result.held


def _returned(name: str, value: Any, request: Request) -> Any:
    """A result as users get it. Absence lasts only within a program."""
    if not isinstance(value, Shares):
        return value[0] if isinstance(value, tuple) else value
    value.flags = None
    return DistributedTensor(value, request.formats.get(name), name in request.symmetric)
