"""`Kernel`, `compile` and `evaluate`."""

import functools
import operator
import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

from tcompiler.backends.checks import Underestimated
from tcompiler.backends.cpu.execute import Executable
from tcompiler.backends.cpu.recording import Recording, Unrecordable
from tcompiler.backends.cpu.target import CPU
from tcompiler.errors import InvalidType, InvalidValue
from tcompiler.forking import no_fork
from tcompiler.frontends.parser import parse
from tcompiler.ir.checks import operands_of
from tcompiler.ir.limits import stack_room
from tcompiler.ir.promotion import Type
from tcompiler.kernel.aliases import Aliases, Lookalikes, aliases_among, alike, could_gain
from tcompiler.kernel.devices import Calls, Device
from tcompiler.kernel.door import refuse_distributed
from tcompiler.kernel.operands import (
    borrowed_arrays,
    collect,
    describe,
    is_repeated,
    refuse_specs,
    signature,
    unwrapped,
)
from tcompiler.kernel.options import make_request
from tcompiler.kernel.out import (
    Strides,
    checked_out,
    follows,
    strides_to_plan_for,
    written_in_place,
)
from tcompiler.kernel.overlaps import Overlaps
from tcompiler.kernel.ranks import MPI, Target
from tcompiler.kernel.results import Profile, as_symmetric, returned
from tcompiler.kernel.shortcuts import (
    Fork,
    Packed,
    Recorded,
    Shortcut,
    is_plain,
    joined,
    kinds_of,
    passed_as_given,
)
from tcompiler.native.host import processor, usable_cores
from tcompiler.native.memory import physical_bytes
from tcompiler.native.shortage import refusal, within_memory
from tcompiler.planner import plan
from tcompiler.planner.program import Request, plan_program
from tcompiler.planner.tensors import Tensor
from tcompiler.storage.copies import Copies, detached
from tcompiler.storage.formats import SYMMETRIC
from tcompiler.storage.layout import Layout
from tcompiler.storage.symmetric import SymmetricTensor
from tcompiler.storage.tensor import SparseTensor

if TYPE_CHECKING:
    from tcompiler.kernel.explained import Plan
    from tcompiler.kernel.ranks.calls import OnRanks

_KEPT_PLANS, _KEPT_SHORTCUTS = 64, 256
_BRIEF_SECONDS = 3e-5
# In place of operands whose names the door has yet to check.
_NO_SHORTCUT = (None,)


@dataclass
class _Entry:
    plan: plan.Plan
    program: str
    # The sparse operands that it was planned for.
    serials: list[int]
    # The operands whose identity matters, and those of them that were the same.
    lookalikes: Lookalikes
    aliases: Aliases
    # Results that are written straight to arrays which are not in C order.
    strides: Strides
    executable: Executable | None = None
    recording: Recording | None = None
    recordable: bool = True


class Kernel:
    """A program from `compile`. Call it with its operands by name; any thread may, at any time."""

    def __init__(
        self, request: Request, target: Target | Device | None = None, reproducible: bool = False
    ) -> None:
        if not isinstance(request, Request) or target is None:
            raise InvalidType("make a Kernel with tcompiler.compile")
        program = request.program
        self._request = request
        self._operands = tuple(operands_of(program))
        self._names, self._in_order = frozenset(self._operands), _getter(self._operands)
        self._target = target
        self._threads = None if isinstance(target, Device) else target.threads
        # Sparse tensors remember this, so that a repeated call can be told from a first one.
        self._identity = None if reproducible else hash(program.source)
        self._entries: dict[Hashable, _Entry] = {}
        self._lookalikes: dict[Hashable, Lookalikes] = {}
        self._shortcuts: dict[Hashable, Shortcut] = {}
        self._elsewhere: Calls | None = None
        if isinstance(target, MPI):
            with no_fork():
                from tcompiler.kernel.ranks.calls import OnRanks

            self._elsewhere = OnRanks(target, request, self._request_for, self._identity)
        elif isinstance(target, Device):
            self._elsewhere = target._calls(request, self._request_for)

    @property
    def source(self) -> str:
        """The program, in the tensor language."""
        return self._request.program.source

    def __call__(self, /, *operands: Mapping[str, Any], out: Any = None, **named: Any) -> Any:
        """Run. `out` is an array, or a dict of arrays by result name, and may overlap operands."""
        return self._call(operands, named, out)

    def _call(self, positional: tuple[Any, ...], named: dict[str, Any], out: Any) -> Any:
        by_name = _merged(positional, named) if positional else named
        given = self._in_order(by_name) if by_name.keys() == self._names else _NO_SHORTCUT
        key = (*kinds_of(given if out is None else (*given, out)),)
        shortcut = self._shortcuts.get(key)
        try:
            if shortcut and (result := shortcut.run(given, out)) is not None:
                return result
            if self._elsewhere:
                return self._elsewhere.call(lambda: collect(positional, named, self._operands), out)
            values = collect(positional, named, self._operands)
            result, shortcut = run_admitted(self, values, out)
        except MemoryError as error:
            raise refusal(error) from None
        if shortcut and passed_as_given(given, values.values()):
            if len(self._shortcuts) >= _KEPT_SHORTCUTS:
                self._shortcuts.clear()
            self._shortcuts[key] = joined(self._shortcuts.get(key), shortcut)
        return result

    @within_memory
    def plan(self, /, *operands: Mapping[str, Any], out: Any = None, **named: Any) -> "Plan":
        """What the next call with these operands would do. An operand may be a `Spec`."""
        with no_fork():
            from tcompiler.kernel.explained import Plan
            from tcompiler.kernel.opening import opened, refuse_open, with_note

        values = collect(operands, named, self._operands)
        if self._elsewhere:
            refuse_open(values, "which only a plan for the CPU can take")
            if isinstance(self._target, MPI):
                return cast("OnRanks", self._elsewhere).plan(values, out)
            return self._elsewhere.plan(values)
        closed, symbols = opened(self._request, values)
        entry = self._entry_for(closed, out, True)
        same = {self._operands[later]: self._operands[first] for later, first in entry.aliases}
        export = functools.partial(self._export, values, same)
        return Plan(with_note(entry.plan, symbols), entry.program, export)

    def _export(self, values: Mapping[str, Any], same: Mapping[str, str], *options: Any) -> None:
        with no_fork():
            from tcompiler.kernel.exporting import Exporter

        Exporter(self._request, self._request_for, values, same, self._threads).export(*options)

    @within_memory
    def profile(self, /, *operands: Mapping[str, Any], out: Any = None, **named: Any) -> Profile:
        """Run, and time each step."""
        if self._elsewhere:
            return self._elsewhere.profile(lambda: collect(operands, named, self._operands), out)
        values = collect(operands, named, self._operands)
        start = time.perf_counter()
        entry = self._entry_for(values, out)
        planned = time.perf_counter()
        entry = self._compiled(entry, values)
        seconds = {"plan": planned - start, "compile": time.perf_counter() - planned}
        steps: list[tuple[str, float]] = []
        result = self._run(entry, values, out, steps)
        for number, (title, taken) in enumerate(steps, start=1):
            seconds[f"{number}. {title}"] = taken
        return Profile(result, seconds)

    def __repr__(self) -> str:
        return f"Kernel({self._request.program.source.strip()!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(compile, **self._options()), (self.source,)

    def _options(self) -> dict[str, Any]:
        """The options of `compile` that give this kernel."""
        request = self._request
        formats = {name: str(format or "dense") for name, format in request.formats.items()}
        return {
            "formats": formats | dict.fromkeys(request.symmetric, SYMMETRIC),
            "outputs": request.results,
            "target": self._target,
            "memory_limit": request.memory_limit,
            "reproducible": self._identity is None,
        }

    def _request_for(self, operands: Mapping[str, Tensor | Type]) -> Request:
        """What to plan for operands of these kinds."""
        return self._request

    def _entry_for(self, values: Mapping[str, Any], out: Any, their_own: bool = False) -> _Entry:
        """The plan that writes to `out` as it lies, if there is one; or else the plain one."""
        refuse_distributed(values)
        entry = self._entry(values, their_own)
        if out is not None:
            arrays = checked_out(out, entry.plan.returned, self._request.symmetric)
            if strides := strides_to_plan_for(
                arrays, entry.plan, [*map(unwrapped, values.values())]
            ):
                strided = self._entry(values, their_own, strides=strides)
                return strided if follows(strided.plan, strides) else entry
        return entry

    def _entry(
        self,
        values: Mapping[str, Any],
        their_own: bool = False,
        caution: float = 1.0,
        strides: Strides = (),
    ) -> _Entry:
        """The plan for these operands; with `their_own`, not one made for similar ones."""
        threads, limit = self._threads or usable_cores(), self._request.memory_limit
        seen = self._identity, limit is not None
        kinds = (*[signature(value, *seen) for value in values.values()],)
        sets = self._alike(kinds, values)
        aliases = aliases_among(sets, [*values.values()]) if sets else ()
        entry = self._entries.get(key := (threads, kinds, aliases, strides))
        if entry is None or caution > 1 or (their_own and entry.serials != _serials(values)):
            operands = {name: describe(value, *seen) for name, value in values.items()}
            same = {self._operands[later]: self._operands[first] for later, first in aliases}
            with stack_room():
                machine = plan.Machine(processor(), threads, physical_bytes(), limit, caution)
                request = replace(self._request_for(operands), aliases=same, strides=dict(strides))
                planned = plan_program(request, operands, machine)
            for oldest in list(self._entries)[:-_KEPT_PLANS]:
                self._entries.pop(oldest, None)
                self._shortcuts.clear()
            entry = self._entries[key] = _Entry(
                planned, request.program.source, _serials(values), sets, aliases, strides
            )
        return entry

    def _alike(self, kinds: tuple[Hashable, ...], values: Mapping[str, Any]) -> Lookalikes:
        """The sets of operands that, if they were one tensor, would give a result symmetry."""
        sets = self._lookalikes.get(kinds)
        if sets is None:
            if sets := alike(self._request, dict(zip(values, kinds, strict=True))):
                operands = {name: describe(v, self._identity, False) for name, v in values.items()}
                with stack_room():
                    sets = sets if could_gain(self._request_for(operands), operands, sets) else ()
            if len(self._lookalikes) >= _KEPT_SHORTCUTS:
                self._lookalikes.clear()
            self._lookalikes[kinds] = sets
        return sets

    def _compiled(self, entry: _Entry, values: Mapping[str, Any]) -> _Entry:
        if entry.executable is None:
            refuse_specs(values)
            # A plan is refused on its estimates, so they must be those of these operands.
            entry = self._entry(values, their_own=True, strides=entry.strides)
            with stack_room():
                entry.executable = Executable(entry.plan)
        return entry

    def _recorded(self, entry: _Entry, values: Mapping[str, Any]) -> Recording | None:
        """The plan as one native call, if it can be one, and its sparse operands will be back."""
        if not entry.recordable or entry.strides or entry.serials != _serials(values):
            return None
        sparse = (value for value in values.values() if isinstance(value, Copies))
        recording = entry.recording
        if recording is None and all(is_repeated(value, self._identity) for value in sparse):
            assert entry.executable is not None
            try:
                recording = entry.recording = Recording(entry.executable, values)
            except Unrecordable:
                entry.recordable = False
        return recording

    def _run(
        self,
        entry: _Entry,
        values: Mapping[str, Any],
        out: Any,
        seconds: list[tuple[str, float]] | None = None,
    ) -> Any:
        assert entry.executable is not None
        symmetric, read = self._request.symmetric, {n: unwrapped(v) for n, v in values.items()}
        arrays = {} if out is None else checked_out(out, entry.plan.returned, symmetric)
        into = written_in_place(arrays, entry.plan, read.values()) if arrays else {}
        recording = self._recorded(entry, read) if seconds is None else None
        results = recording.results([*read.values()], into) if recording else None
        if results is None:
            if recording:
                entry.recording = None
            try:
                results = entry.executable.run(read, into, seconds)
            except Underestimated as error:
                caution = error.more_caution(entry.plan)
        if results is None:
            entry = self._entry(values, caution=caution)
            return self._run(self._compiled(entry, values), values, out, seconds)
        for name, result in results.items():
            if name in arrays:
                if result is not arrays[name]:
                    arrays[name][...] = result
                results[name] = arrays[name]
            elif name in symmetric:
                results[name] = as_symmetric(result, name, entry.plan)
            elif isinstance(result, Layout):
                borrowed = borrowed_arrays(values.values())
                results[name] = SparseTensor(detached(result, borrowed) if borrowed else result)
        if self._identity is not None:
            for value in values.values():
                if isinstance(value, Copies):
                    value.users.add(self._identity)
        return returned(results)


def run_admitted(
    kernel: Kernel, values: Mapping[str, Any], out: Any
) -> tuple[Any, Shortcut | None]:
    """Run on operands that have passed the door, and are in the program's order.

    Gives the results, and if there is one, a shortcut for further calls of this kind.
    """
    if kernel._elsewhere:
        return kernel._elsewhere.call(lambda: values, out), None
    entry = kernel._compiled(kernel._entry_for(values, out), values)
    results = kernel._run(entry, values, out)
    recording = entry.recording
    if recording is None or not is_plain(out) or entry.serials != _serials(values):
        return results, None
    operands = [*map(unwrapped, values.values())]
    overlaps = None if out is None else Overlaps(out, entry.plan, operands)
    shortcut: Shortcut = Recorded(recording, entry.plan, kernel._threads is None, overlaps)
    symmetric = kernel._request.symmetric
    if symmetric or SymmetricTensor in map(type, values.values()):
        shortcut = Packed(shortcut, entry.plan, symmetric)
    # A plan for distinct operands is right for any, and a brief one is not worth looking past.
    brief = entry.plan.seconds < _BRIEF_SECONDS and kernel._identity is not None
    if entry.lookalikes and (entry.aliases or not brief):
        shortcut = Fork(entry.lookalikes, {entry.aliases: shortcut})
    return results, shortcut


def _getter(names: tuple[str, ...]) -> Callable[[Mapping[str, Any]], tuple[Any, ...]]:
    if len(names) > 1:
        return operator.itemgetter(*names)
    return lambda by_name: (*by_name.values(),)


def _merged(positional: tuple[Any, ...], named: dict[str, Any]) -> dict[Any, Any]:
    """A call's operands in one dict. Anything unusual gives one that fits no program."""
    if len(positional) == 1 and type(first := positional[0]) is dict:
        merged = first | named
        if len(merged) == len(first) + len(named):
            return merged
    return {None: None}


def kernel_target(target: Target | Device | None) -> Target | Device:
    if not isinstance(target, Target | Device | None):
        raise InvalidType(f"target is a tcompiler.CPU(), MPI() or WSE(), or None, not {target!r}")
    return target or CPU()


def checked_target(target: Target | None) -> Target:
    """For an operation whose driver needs double precision, or the processors beside it."""
    if isinstance(found := kernel_target(target), Device):
        raise InvalidValue(
            "this operation does not run on the mesh; kernels and gradients do, and einsum, "
            "tensordot, ttv, ttm, mttkrp, cp and power_method"
        )
    return found


def _serials(values: Mapping[str, Any]) -> list[int]:
    return [value.serial for value in values.values() if isinstance(value, Copies)]


def compile(
    source: str,
    /,
    *,
    formats: Mapping[str, str] | None = None,
    outputs: Iterable[str] | None = None,
    target: Target | Device | None = None,
    memory_limit: int | None = None,
    reproducible: bool = False,
) -> Kernel:
    """Compile a program in the tensor language.

    `formats` maps names to formats, to overrule the planner. `outputs` names the results; by
    default they are the statements that no later one reads. `memory_limit` is in bytes of
    temporaries and converted copies. `reproducible` makes plans independent of earlier calls.
    """
    request = make_request(parse(source), formats, outputs, memory_limit)
    return Kernel(request, kernel_target(target), reproducible)


@functools.lru_cache(maxsize=256)
def _cached(source: str, target: Target | Device | None, reproducible: bool) -> Kernel:
    return compile(source, target=target, reproducible=reproducible)


def cached_kernel(
    source: str, target: Target | Device | None = None, *, reproducible: bool = False
) -> Kernel:
    """A kernel that is shared with other callers of the same text and target."""
    hashable = isinstance(source, str) and isinstance(target, Target | Device | None)
    return _cached(source, target, reproducible) if hashable else compile(source, target=target)


def evaluate(source: str, /, *operands: Mapping[str, Any], **named: Any) -> Any:
    """Compile `source`, or find it compiled, and call it."""
    kernel = _cached(source, None, False) if type(source) is str else cached_kernel(source)
    out = named.pop("out", None)
    return kernel._call(operands, named, out)
