"""A kernel's calls on the mesh, and its plans as users see them."""

import contextlib
import time
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from tcompiler.backends.checks import check_range
from tcompiler.backends.cpu.target import CPU
from tcompiler.backends.folders import FolderName, check_destination, write_folder
from tcompiler.backends.wse.emitter import folder as exported
from tcompiler.backends.wse.emitter.program import program_files
from tcompiler.backends.wse.emitter.work import count_work
from tcompiler.backends.wse.runner import Runner
from tcompiler.errors import InvalidValue, OutOfMemory
from tcompiler.ir.expr import accesses
from tcompiler.ir.limits import stack_room
from tcompiler.kernel.devices import RequestFor
from tcompiler.kernel.explained import Plan
from tcompiler.kernel.kernel import Kernel, run_admitted
from tcompiler.kernel.mesh import operands as mesh_operands
from tcompiler.kernel.operands import refuse_specs
from tcompiler.kernel.out import checked_out
from tcompiler.kernel.results import Profile, Results, returned
from tcompiler.kernel.spec import Spec
from tcompiler.planner.mesh import explain
from tcompiler.planner.mesh.plan import MeshPlan, Wafer, plan_mesh
from tcompiler.planner.mesh.staging import F32, Staged, stage_program
from tcompiler.planner.program import Request
from tcompiler.planner.tensors import Tensor
from tcompiler.records import record, replace
from tcompiler.storage.formats import coo
from tcompiler.storage.symmetric import SymmetricTensor

# Each holds its lists of entries and an emulated mesh.
_KEPT_PLANS = 8
# Weeks of emulation.
_MOST_FLOPS = 1e13


@record(frozen=False)
class _Entry:
    request: Request
    plan: MeshPlan
    runner: Runner | None = None


class OnMesh:
    """A plan depends on the operands' shapes, patterns and indices, and never on earlier calls."""

    def __init__(self, wafer: Wafer, request: Request, request_for: RequestFor) -> None:
        self._wafer = wafer
        self._request, self._request_for = request, request_for
        self._entries: dict[Hashable, _Entry] = {}
        statements = request.program.statements
        found = (a for s in statements for part in (s.target, s.expr) for a in accesses(part))
        self._indexes = {gather.name for access in found for gather in accesses(access)[1:]}

    def plan(self, operands: Mapping[str, Any], out: Any) -> "PlanOnMesh":
        values = mesh_operands.held(operands, self._request)
        entry = self._entry(values, mesh_operands.tokens_of(operands))
        return PlanOnMesh(self, entry, values, _notes(operands))

    def profile(self, admit: Callable[[], Mapping[str, Any]], out: Any) -> Profile:
        refuse_specs(operands := admit())
        start, values = time.perf_counter(), mesh_operands.held(operands, self._request)
        entry = self._entry(values, mesh_operands.tokens_of(operands))
        plan, request, planned = entry.plan, entry.request, time.perf_counter()
        arrays = {} if out is None else checked_out(out, _results(entry), request.symmetric)
        if entry.runner is None:
            _check_feasible(plan)
            with stack_room():
                entry.runner = Runner(plan)
        seconds = {"plan": planned - start, "compile": time.perf_counter() - planned}
        tensors = mesh_operands.flat_values(plan.staged, values)
        with np.errstate(all="ignore"):
            cycles = entry.runner.run(tensors, seconds)
        found = {n: mesh_operands.result_of(n, plan, tensors, request) for n in request.results}
        for name, array in arrays.items():
            array[...], found[name] = found[name], array
        return Profile(returned(found), seconds, cycles=dict(cycles))

    def call(self, admit: Callable[[], Mapping[str, Any]], out: Any) -> Any:
        return self.profile(admit, out).result

    def _entry(self, values: Mapping[str, Any], tokens: Mapping[str, object]) -> _Entry:
        key = tuple(
            tokens.get(name) or mesh_operands.identity_of(value, name in self._indexes)
            for name, value in values.items()
        )
        if (entry := self._entries.get(key)) is None:
            with stack_room():
                entry = self._planned(values, tokens)
            for oldest in list(self._entries)[: 1 - _KEPT_PLANS]:
                self._entries.pop(oldest, None)
            self._entries[key] = entry
        return entry

    def _planned(self, values: Mapping[str, Any], kept: Collection[str]) -> _Entry:
        kinds = {name: mesh_operands.kind_of(value) for name, value in values.items()}
        request = self._request_for(kinds)
        staged = stage_program(request, kinds, factored=False)
        known = mesh_operands.known_of(values, self._indexes.intersection(values), kept)
        for check in staged.checks:
            if all(access.name in known.indexes for access in accesses(check.entries)):
                check_range(check, values)

        def plan_of(staged: Staged) -> MeshPlan:
            plan = plan_mesh(staged, known, self._wafer, count_work)
            needed, limit = explain.temporary_bytes(plan), request.memory_limit
            if limit is not None and needed > limit:
                raise OutOfMemory(
                    f"the results that the host holds between stages need {needed:,} bytes, "
                    f"and memory_limit is {limit:,}"
                )
            return plan

        plans = [plan_of(staged)]
        if self._wafer.strategy == "auto":
            # More stages do less work, and copy more. They may not fit where fewer do.
            factored = stage_program(request, kinds, factored=True)
            if len(factored.stages) > len(staged.stages):
                with contextlib.suppress(InvalidValue, OutOfMemory):
                    plans.append(plan_of(factored))
        return _Entry(request, min(plans, key=lambda plan: plan.first.total))


class PlanOnMesh(Plan):
    """A plan for the mesh. Its `source` is CSL."""

    def __init__(
        self, owner: OnMesh, entry: _Entry, values: Mapping[str, Any], notes: list[str]
    ) -> None:
        self._owner, self._entry, self._values, self._notes = owner, entry, values, notes
        self._mesh, self._program = entry.plan, entry.request.program.source

    @property
    def cycles(self) -> dict[str, int]:
        """What `profile(...).cycles` is predicted to be, on a first call with these operands."""
        return self._mesh.first.as_dict()

    @property
    def repeated_cycles(self) -> dict[str, int]:
        """The same for a later call, which finds the sparse operands on the mesh if they fit."""
        return self._mesh.repeated.as_dict()

    @property
    def bytes_per_pe(self) -> int:
        """The memory that the data take on each PE."""
        return 4 * self._mesh.words

    @property
    def source(self) -> str:
        with stack_room():
            files = program_files(self._mesh)
        return "\n".join(f"// ---- {name} ----\n{text}" for name, text in files.items())

    @property
    def flops(self) -> int:
        return explain.flops(self._mesh)

    @property
    def temporary_bytes(self) -> int:
        return explain.temporary_bytes(self._mesh)

    @property
    def _seconds(self) -> float:
        return self._mesh.repeated.total / self._mesh.wafer.chip.megahertz / 1e6

    def _is_sparse(self, result: str) -> bool:
        return _results(self._entry)[result].format is not None

    def to_dict(self) -> dict[str, Any]:
        return explain.as_data(self._mesh, self._notes)

    def __str__(self) -> str:
        return explain.as_text(self._mesh, self._notes)

    def export(
        self, folder: FolderName, name: str = "kernel", cpu: str | Iterable[str] = "native"
    ) -> None:
        """Write the CSL, the compiler's flags, a host script and the operands that it runs on.

        A `Spec` is given random values. `cpu` has no meaning for the mesh.
        """
        if cpu != "native":
            raise InvalidValue("cpu is for a kernel on the CPU; a mesh's chip is WSE(arch=...)")
        check_destination(folder)
        rng, values = np.random.default_rng(0), dict(self._values)
        for operand, value in values.items():
            if isinstance(value, Spec):
                bounds = (c.extent for c in self._mesh.staged.checks if c.entries.name == operand)
                values[operand] = mesh_operands.drawn(
                    operand, value, min(bounds, default=None), rng
                )
        values = {name: mesh_operands.in_row_order(value) for name, value in values.items()}
        with stack_room():
            entry = self._owner._planned(values, ())
        plan, request = entry.plan, entry.request
        tensors = mesh_operands.flat_values(plan.staged, values)
        shapes = {
            operand: value.shape if isinstance(value, np.ndarray) else tensors[operand].shape
            for operand, value in values.items()
            if operand in tensors and operand not in self._owner._indexes
        }
        with stack_room():
            text = explain.as_text(plan, self._notes)
            files = exported.folder_files(plan, tensors, shapes, _expected(entry, values), text)
        details = {"name": name, "program": request.program.source}
        write_folder(folder, exported.KIND, exported.VERSION, files, **details)


def _expected(entry: _Entry, values: Mapping[str, Any]) -> dict[str, Any]:
    """The CPU's results, against which an exported script checks the device's."""
    request = replace(entry.request, formats={}, symmetric=frozenset(), memory_limit=None)
    found = run_admitted(Kernel(request, CPU(), reproducible=True), values, None)[0]
    results = zip(request.results, found if isinstance(found, Results) else [found], strict=True)
    return {name: mesh_operands.values_like(name, entry.plan, result) for name, result in results}


def _results(entry: _Entry) -> dict[str, Tensor]:
    found = {}
    for name, result in entry.plan.staged.results.items():
        usual = coo(range(len(result.shape))) if result.sparse else None
        dtype, format = (
            np.dtype(bool) if result.is_flag else F32,
            entry.request.formats.get(name, usual),
        )
        found[name] = Tensor(result.shape, dtype, format=format)
    return found


def _notes(operands: Mapping[str, Any]) -> list[str]:
    rounded = [
        f"{name} ({value.dtype})"
        for name, value in operands.items()
        if hasattr(value, "dtype") and value.dtype != F32
    ]
    notes = [
        "All arithmetic is in float32"
        + f"; rounded to it: {', '.join(rounded)}" * bool(rounded)
        + "."
    ]
    if any(hasattr(value, "dtype") and value.dtype.kind in "iu" for value in operands.values()):
        notes.append("Integers stay exact: a call is refused if one could wrap, or pass 2^24.")
    for name, value in operands.items():
        if isinstance(value, SymmetricTensor):
            notes.append(f"{name} is symmetric, and the host expands it.")
    return notes


def _check_feasible(plan: MeshPlan) -> None:
    if (flops := explain.flops(plan)) > _MOST_FLOPS:
        raise InvalidValue(
            f"emulating {flops:.1e} operations would take weeks; plan() predicts the cycles at once"
        )
