"""A kernel's calls on the CPU: a plan for each kind of call, compiled and then recorded."""

import functools
import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from tcompiler.backends.checks import Underestimated
from tcompiler.backends.cpu.execute import Executable
from tcompiler.backends.cpu.recording import Recording, Unrecordable
from tcompiler.backends.cpu.target import CPU
from tcompiler.forking import no_fork
from tcompiler.ir.limits import stack_room
from tcompiler.kernel.aliases import Aliases, Lookalikes, aliases_among, alike, could_gain
from tcompiler.kernel.devices import Job
from tcompiler.kernel.door import refuse_distributed
from tcompiler.kernel.operands import (
    borrowed_arrays,
    describe,
    is_repeated,
    refuse_specs,
    signature,
    unwrapped,
)
from tcompiler.kernel.out import (
    Strides,
    checked_out,
    follows,
    strides_to_plan_for,
    written_in_place,
)
from tcompiler.kernel.overlaps import Overlaps
from tcompiler.kernel.results import Profile, as_symmetric, returned
from tcompiler.kernel.shortcuts import (
    Fork,
    Packed,
    Recorded,
    Shortcut,
    is_plain,
)
from tcompiler.native.host import processor, usable_cores
from tcompiler.native.memory import physical_bytes
from tcompiler.planner import plan
from tcompiler.planner.program import plan_program
from tcompiler.records import record, replace
from tcompiler.storage.copies import Copies, detached
from tcompiler.storage.layout import Layout
from tcompiler.storage.symmetric import SymmetricTensor
from tcompiler.storage.tensor import SparseTensor

if TYPE_CHECKING:
    from tcompiler.kernel.explained import Plan

_KEPT_PLANS, _KEPT_LOOKALIKES = 64, 256
_BRIEF_SECONDS = 3e-5


@record(frozen=False)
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


class OnCPU:
    """Operands have passed the door, and are in the program's order.

    `forget_shortcuts` is called when a plan is dropped, as its shortcuts would keep it alive.
    """

    def __init__(self, target: CPU, job: Job, forget_shortcuts: Callable[[], None]) -> None:
        self._request, self._request_for, self._identity = job
        self._threads, self._forget_shortcuts = target.threads, forget_shortcuts
        self._entries: dict[Hashable, _Entry] = {}
        self._lookalikes: dict[Hashable, Lookalikes] = {}

    def run(self, values: Mapping[str, Any], out: Any) -> tuple[Any, Shortcut | None]:
        """The results, and if there is one, a shortcut for further calls of this kind."""
        entry = self._compiled(self._entry_for(values, out), values)
        results = self._run(entry, values, out)
        recording = entry.recording
        if recording is None or not is_plain(out) or entry.serials != _serials(values):
            return results, None
        operands = [*map(unwrapped, values.values())]
        overlaps = None if out is None else Overlaps(out, entry.plan, operands)
        shortcut: Shortcut = Recorded(recording, entry.plan, self._threads is None, overlaps)
        symmetric = self._request.symmetric
        if symmetric or SymmetricTensor in map(type, values.values()):
            shortcut = Packed(shortcut, entry.plan, symmetric)
        # A plan for distinct operands is right for any, and a brief one is not worth looking past.
        brief = entry.plan.seconds < _BRIEF_SECONDS and self._identity is not None
        if entry.lookalikes and (entry.aliases or not brief):
            shortcut = Fork(entry.lookalikes, {entry.aliases: shortcut})
        return results, shortcut

    def plan(self, values: Mapping[str, Any], out: Any, export: Callable[..., None]) -> "Plan":
        with no_fork():
            from tcompiler.kernel.explained import Plan
            from tcompiler.kernel.opening import opened, with_note

        closed, symbols = opened(self._request, values)
        entry = self._entry_for(closed, out, True)
        export = functools.partial(export, values, _by_name(entry.aliases, values))
        return Plan(with_note(entry.plan, symbols), entry.program, export)

    def export(self, values: Mapping[str, Any], same: Mapping[str, str], *options: Any) -> None:
        with no_fork():
            from tcompiler.kernel.exporting import Exporter

        Exporter(self._request, self._request_for, values, same, self._threads).export(*options)

    def profile(self, admit: Callable[[], Mapping[str, Any]], out: Any) -> Profile:
        values = admit()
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
            same = _by_name(aliases, values)
            with stack_room():
                machine = plan.Machine(processor(), threads, physical_bytes(), limit, caution)
                request = replace(self._request_for(operands), aliases=same, strides=dict(strides))
                planned = plan_program(request, operands, machine)
            for oldest in list(self._entries)[:-_KEPT_PLANS]:
                self._entries.pop(oldest, None)
                self._forget_shortcuts()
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
            if len(self._lookalikes) >= _KEPT_LOOKALIKES:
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


def _by_name(aliases: Aliases, operands: Iterable[str]) -> dict[str, str]:
    names = list(operands)
    return {names[later]: names[first] for later, first in aliases}


def _serials(values: Mapping[str, Any]) -> list[int]:
    return [value.serial for value in values.values() if isinstance(value, Copies)]
