"""A plan as one native script, so that no Python runs between its steps."""

import math
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tcompiler.backends.checks import check_range
from tcompiler.backends.cpu.execute import Executable, compute_number
from tcompiler.backends.cpu.launch import Launch
from tcompiler.backends.cpu.needs import Output, releases, stored_bytes
from tcompiler.backends.cpu.private import Part, PrivateCopy
from tcompiler.backends.cpu.tasks import VISITS, out_values, private_values, slot_of
from tcompiler.ir.numbers import is_number
from tcompiler.native.adding import adder, clearer
from tcompiler.native.memory import Array, address, allocator, whole_lines
from tcompiler.native.script import Job, Place, Writer, Zero
from tcompiler.planner.cuts import BYTES_A_THREAD
from tcompiler.planner.plan import (
    CheckRange,
    Convert,
    Fused,
    Native,
    Nest,
    Plan,
    Scalar,
    read_by,
    written_by,
)
from tcompiler.planner.tensors import Tensor
from tcompiler.storage.copies import Copies
from tcompiler.storage.layout import Layout

# Past this, Python's share is nothing, and memory is better freed step by step.
_MOST_BYTES = 64 << 20
_MOST_RUNS = 4096


class Unrecordable(Exception):
    """The plan is to be run step by step."""


class Recording:
    """It serves arrays and numbers of the kinds that were planned for, and the very same sparse
    tensors. Any number of threads may run it at once."""

    def __init__(self, executable: Executable, operands: Mapping[str, Any]) -> None:
        self._plan, self._names = executable.plan, tuple(operands)
        _check_recordable(self._plan, operands)
        recorder = _Recorder(executable, operands)
        self._script = recorder.writer.script()
        self._constants, self._scalars = recorder.constants, recorder.scalars
        self._checks, self._prepares = recorder.checks, bool(recorder.scalars or recorder.checks)
        self._given_numbers = [n for n, value in enumerate(operands.values()) if is_number(value)]
        # A loop often passes the very same Python numbers again.
        self._last_numbers: tuple[list[Any] | None, list[Array]] = None, []
        self._numbers, self._visits = recorder.numbers, recorder.visits
        self._copies = [weakref.ref(layout) for layout in recorder.copies]
        # For each result, what makes an array for it.
        self.allocators: list[Callable[[], Array]] = [*recorder.allocators.values()]

    def run(self, operands: Sequence[Any], results: Sequence[Array]) -> bool:
        """Compute into `results`, unless a sparse operand has dropped a copy that is needed."""
        if self._copies and None in (_held := [copy() for copy in self._copies]):
            return False
        numbers = self._prepared(operands) if self._prepares else self._numbers.values()
        self._script.run((*operands, *results, *numbers))
        return True

    def results(self, operands: Sequence[Any], into: Mapping[str, Array]) -> dict[str, Any] | None:
        """Each result by name, as `Executable.run` gives them; None if `run` could not."""
        stored = zip(self._plan.results.values(), self.allocators, strict=True)
        arrays = [into[name] if name in into else allocate() for name, allocate in stored]
        done = self.run(operands, arrays)
        return dict(zip(self._plan.results, arrays, strict=True)) if done else None

    def _prepared(self, operands: Sequence[Any]) -> list[Array]:
        """Check the index operands, and give the numbers that nests read."""
        values = dict(zip(self._names, operands, strict=True))
        given, (last, numbers) = [operands[n] for n in self._given_numbers], self._last_numbers
        if last is None or not all(map(operator.is_, given, last)):
            values |= self._constants
            for step in self._scalars:
                values[step.name] = compute_number(step, self._plan, values)
            numbers = [values[name] for name in self._numbers]
            self._last_numbers = given, numbers
        for check in self._checks:
            check_range(check, values)
        return numbers


def _check_recordable(plan: Plan, operands: Mapping[str, Any]) -> None:
    """Every size must be known ahead, and Python may be needed only before the first nest."""
    written = {name for s in plan.steps if isinstance(s, Native) for name in written_by(s)}
    results = [*plan.results.values()]
    for step in plan.steps:
        match step:
            case Nest() | Fused():
                fits = all(plan.tensors[name].format is None for name in written_by(step))
            case Convert():
                sparse = isinstance(operands.get(step.source), Copies)
                fits = sparse and plan.tensors[step.name].format is not None
            case Scalar() | CheckRange():
                fits = all(
                    name not in written
                    and not isinstance(operands.get(name), Copies)
                    and (isinstance(step, Scalar) or name in operands)
                    for name in read_by(step)
                )
            case _:
                fits = False
        if not fits:
            raise Unrecordable
    if (
        len(written.intersection(results)) < len(results)
        or not written.isdisjoint(operands)
        or sum(s.cost.result_bytes for s in plan.steps if isinstance(s, Convert)) > _MOST_BYTES
        or sum(stored_bytes(plan.tensors[name]) for name in results) > _MOST_BYTES
    ):
        raise Unrecordable


class _Recorder:
    """A run's objects are the operands, then the results, then the numbers that nests read."""

    def __init__(self, executable: Executable, operands: Mapping[str, Any]) -> None:
        plan = self._plan = executable.plan
        self.writer, self._operands = Writer(), operands
        # The steps that depend on a call's operands, and the values of those that do not.
        self.scalars: list[Scalar] = []
        self.checks: list[CheckRange] = []
        self.constants: dict[str, Any] = {}
        self.numbers: dict[str, Array | None] = {}
        self.allocators: dict[str, Any] = dict.fromkeys(plan.results.values())
        # What the script has the very addresses of.
        self.visits: list[Array] = []
        self.copies: list[Layout] = []
        self._layouts: dict[str, Layout] = {}
        # Those of the step at hand, which also clear its buffers.
        self._threads = 1
        # Each tensor's buffers in the order of its frames, and those that lie in the arena.
        self._places: dict[str, list[Place]] = {}
        self._reserved: dict[str, list[Place]] = {}
        for position, (name, operand) in enumerate(operands.items()):
            if isinstance(operand, Copies):
                self._fix(name, operand.primary)
            elif isinstance(operand, np.ndarray):
                self._places[name] = [self.writer.given(position)]
        for step, launch, dead in zip(plan.steps, executable.launches, releases(plan), strict=True):
            match step:
                case Nest() | Fused() if launch:
                    self._native(step, launch)
                case Convert():
                    format = plan.tensors[step.name].format
                    self.copies.append(operands[step.source].get(format, plan.machine.threads))
                    self._fix(step.name, self.copies[-1])
                case Scalar():
                    self._scalar(step)
                case CheckRange():
                    self.checks.append(step)
                case _:
                    raise NotImplementedError(step)
            for name in dead:
                for place in self._reserved.pop(name, ()):
                    self.writer.release(place)
        limit = plan.machine.memory_limit
        if self.writer.buffer_bytes > min(_MOST_BYTES, math.inf if limit is None else limit):
            raise Unrecordable

    def _fix(self, name: str, layout: Layout) -> None:
        self._layouts[name] = layout
        self._places[name] = [Place(0, at) for at in layout.addresses]

    def _scalar(self, step: Scalar) -> None:
        if self.constants.keys() >= set(read_by(step)):
            self.constants[step.name] = compute_number(step, self._plan, self.constants)
        else:
            self.scalars.append(step)
        if step.name in self._plan.tensors:
            position = len(self._operands) + len(self.allocators) + len(self.numbers)
            self._places[step.name] = [self.writer.given(position)]
            self.numbers[step.name] = self.constants.get(step.name)

    def _reserve(self, owner: str, size: int, zeroed: bool) -> Place:
        place = self.writer.reserve(size)
        self._reserved.setdefault(owner, []).append(place)
        if zeroed:
            self._clear(place, size)
        return place

    def _clear(self, place: Place, size: int) -> None:
        pieces = _pieces(size, self._threads)
        if len(pieces) == 1:
            self.writer.jobs.append(Zero(place, size))
            return
        words = np.array([[0, place.offset + start, count] for start, count in pieces], np.int64)
        bases = np.broadcast_to([0, place.base, 0], words.shape)
        self.writer.jobs.append(Job(clearer(), words, bases, self._threads))

    def _target(self, output: Output) -> None:
        name, tensor = output.name, output.tensor
        size = stored_bytes(tensor)
        if name not in self.allocators:
            place = self._reserve(name, size, output.zeroed)
        elif output.compact:
            place = self.writer.given(len(self._operands) + [*self.allocators].index(name))
            self.allocators[name] = allocator(tensor.stored_shape, tensor.dtype, output.what)
            if output.zeroed:
                self._clear(place, size)
        else:
            raise Unrecordable
        self._places[name] = [place]
        if tensor.mask is not None:
            flags = math.prod(tensor.mask_shape)
            self._places[name].append(self._reserve(name, flags, zeroed=True))

    def _native(self, step: Native, launch: Launch) -> None:
        needs, (tasks, (frames,)) = launch.needs, launch.tasks(self._layouts)
        (function,), threads = needs.functions, step.split.threads
        self._threads = threads
        self.visits.append(tasks.visits)
        own = {VISITS: Place(0, address(tasks.visits))}
        for output in needs.outputs:
            if not output.nest.continues:
                self._target(output)
            own[out_values(output.name)] = self._places[output.name][0]
        for parameter, dtype, length, zeroed in function.scratch:
            own[slot_of(parameter)] = self._reserve("", threads * length * dtype.itemsize, zeroed)
        for name, parts in tasks.parts.items():
            size = len(parts) * needs.copies[name].bytes_each
            own[private_values(name)] = self._reserve("", size, zeroed=True)
        places = [Place(0, 0), *(own[slot] for slot in frames.own)]
        places += [place for read in needs.read for place in self._places[read]]
        assert len(places) == frames.address_count
        bases, offsets = np.array(places, np.int64).T
        words, bases = frames.words + offsets[frames.slots], bases[frames.slots]
        skipped = {}
        if (source := needs.only_aligned) and source in self._operands and not tasks.parts:
            skipped, copy = {"unless_aligned": self._places[source][0]}, needs.outputs[0].name
            position = [*self._operands].index(source)
            self._places[copy][0] = self.writer.given(position, self._places[copy][0])
        self.writer.jobs += [
            Job(
                function.native,
                words[phase],
                bases[phase],
                threads,
                function.worker_word,
                function.calls_blas,
                step.cost.seconds / len(tasks.phases),
                **skipped,
            )
            for phase in tasks.phases
            if phase.start < phase.stop
        ]
        for name, parts in tasks.parts.items():
            if all((result := needs.tensors[name]).shape):
                ends = own[out_values(name)], own[private_values(name)]
                self.writer.jobs += _merge(result, needs.copies[name], parts, *ends, threads)
        for place in self._reserved.pop("", ()):
            self.writer.release(place)


def _pieces(size: int, threads: int) -> list[tuple[int, int]]:
    """The start and the length of each thread's share of so many bytes."""
    share = max(whole_lines(-(-size // threads)), BYTES_A_THREAD)
    return [(start, min(share, size - start)) for start in range(0, max(size, 1), share)]


def _merge(
    result: Tensor, copy: PrivateCopy, parts: list[Part], out: Place, first: Place, threads: int
) -> list[Job]:
    """Add each private copy to its part of the result, in order, a run of elements at a time."""
    shape, steps = copy.shape, copy.strides
    size, strides = result.dtype.itemsize, result.stored_strides
    # The leading axes are those along which a part and its copy are not laid out alike.
    unlike = [a for a, n in enumerate(shape) if n > 1 and strides[a] != steps[a]]
    leading = max(unlike, default=-1) + 1
    if len(parts) * math.prod(shape[:leading]) > _MOST_RUNS:
        raise Unrecordable
    pieces, rows = _pieces(size * math.prod(shape[leading:]), threads), []
    for number, part in enumerate(parts):
        corner = _offset([0 if isinstance(cell, slice) else cell for cell in part], strides)
        for cell in np.ndindex(shape[:leading]):
            to = out.offset + size * (corner + _offset(cell, strides))
            source = first.offset + number * copy.bytes_each + size * _offset(cell, steps)
            rows += [[0, to + start, source + start, count] for start, count in pieces]
    # Threads may share one copy, but two copies may be of the same part.
    jobs, threads = (len(parts), threads) if len(pieces) > 1 else (1, 1)
    bases = [0, out.base, first.base, 0]
    return [
        Job(adder(result.dtype), words, np.broadcast_to(bases, words.shape), threads)
        for words in np.split(np.array(rows, np.int64), jobs)
    ]


def _offset(cell: Sequence[int], strides: Sequence[int]) -> int:
    return sum(at * stride for at, stride in zip(cell, strides, strict=False))
