"""What a plan is exported from: its program and operands, which are planned for each processor."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from tcompiler.backends.checks import check_feasible
from tcompiler.backends.cpu.export import signature as kinds
from tcompiler.backends.cpu.export.driver import Plans, gemms_of, sparse_extents
from tcompiler.backends.cpu.export.processors import Cpu, chosen_cpus
from tcompiler.backends.cpu.export.signature import Argument, Signature
from tcompiler.backends.cpu.export.writing import check_name, write_kernel
from tcompiler.backends.cpu.target import MAX_THREADS
from tcompiler.backends.folders import FolderName, check_destination
from tcompiler.errors import Error
from tcompiler.forking import no_fork
from tcompiler.ir.checks import operands_of
from tcompiler.ir.limits import stack_room
from tcompiler.ir.open_extents import Open
from tcompiler.ir.printing import show
from tcompiler.ir.promotion import Type, default_type
from tcompiler.kernel.opening import opened
from tcompiler.kernel.operands import describe
from tcompiler.kernel.spec import Spec
from tcompiler.native.host import usable_cores
from tcompiler.native.memory import physical_bytes
from tcompiler.planner.plan import Convert, Machine, Native, Plan, Step, nests_of, plans_of
from tcompiler.planner.program import Request, plan_program
from tcompiler.planner.tensors import Tensor, row_major
from tcompiler.records import record, replace
from tcompiler.storage.formats import is_symmetric
from tcompiler.storage.symmetric import SymmetricTensor

# Coordinates of an open extent have 32 bits.
_LONGEST_SPARSE, _LONGEST_DENSE = (1 << 31) - 1, 1 << 55

Operands = Mapping[str, Tensor | Type]


@record
class Exporter:
    request: Request
    request_for: Callable[[Operands], Request]
    values: Mapping[str, Any]
    aliases: Mapping[str, str]
    threads: int | None

    def export(self, folder: FolderName, name: str, cpu: str | Iterable[str]) -> None:
        check_name(name)
        cpus = chosen_cpus(cpu)
        check_destination(folder)
        with no_fork(), stack_room():
            try:
                aliases, plans = {}, {each: self._plans(each, {}) for each in cpus}
            except Error:
                # A result may be symmetric only because two operands are one.
                if not (aliases := dict(self.aliases)):
                    raise
                plans = {each: self._plans(each, aliases) for each in cpus}
            write_kernel(folder, name, self._signature([*plans.values()], aliases), plans)

    def _operands(self, may_be_zero: bool = False, vast: Collection[str] = ()) -> Operands:
        values = opened(self.request, self.values, may_be_zero, vast)[0]
        return {name: _shipped(describe(value, None, True)) for name, value in values.items()}

    def _plans(self, cpu: Cpu, aliases: Mapping[str, str]) -> Plans:
        # A plan for one thread could never use more.
        threads, limit = self.threads or max(usable_cores(), 2), self.request.memory_limit
        machine = Machine(cpu.processor, threads, physical_bytes(), limit)

        def planned(operands: Operands, blas: bool, threads: int = threads) -> Plan:
            request = replace(self.request_for(operands), aliases=aliases)
            return plan_program(request, operands, replace(machine, blas=blas, threads=threads))

        least = opened(self.request, self.values)[1]
        best = planned(operands := self._operands(), blas=True)
        if not least:
            check_feasible(best, memory=False)
        plans = Plans(planned(operands, blas=False), best) if gemms_of(best) else Plans(best)
        if not (least or self.threads) and limit is None and _shares_work(best):
            alone = planned(operands, blas=True, threads=1)
            if _formats(alone) == _formats(best) and _loops(alone) != _loops(best):
                plans = plans._replace(for_one_thread=alone)
        signature = self._signature([plans], aliases)
        if vast := sparse_extents(signature.operands, signature.results):
            # A format that was asked for may not hold so many rows.
            with contextlib.suppress(Error):
                plans = plans._replace(for_vast=planned(self._operands(vast=vast), blas=False))
        if not all(least.values()):
            # The symmetry that `formats` asks for may be found only inside a sum that has terms.
            with contextlib.suppress(Error):
                empty = planned(self._operands(may_be_zero=True), blas=False)
                plans = plans._replace(for_empty=empty)
        return plans

    def _signature(self, plans: list[Plans], aliases: Mapping[str, str]) -> Signature:
        operands, plan = self._operands(), plans[0].plain
        program = self.request_for(operands).program
        written = {s.target.name: s.target for s in program.statements}

        def argument(name: str, tensor: Tensor | Type, symmetric: bool, access: Any) -> Argument:
            if not isinstance(tensor, Tensor):
                return Argument(name, kinds.NUMBER, default_type(tensor), (), name)
            kind = kinds.SYMMETRIC if symmetric else kinds.SPARSE if tensor.format else kinds.DENSE
            shape = tuple(repr(n) if isinstance(n, Open) else n for n in tensor.shape)
            return Argument(name, kind, tensor.dtype, shape, show(access))

        taken = tuple(
            argument(
                name, tensor := operands[name], _is_packed(self.values[name]), access
            )._replace(
                format=str(tensor.format) if isinstance(tensor, Tensor) and tensor.format else None,
                same_as=aliases.get(name),
            )
            for name, access in operands_of(self.request.program).items()
        )
        given = tuple(
            argument(name, tensor, name in self.request.symmetric, written[name])
            for name, tensor in plan.returned.items()
        )
        every = [plan for own in plans for plan in own if plan]
        has_sparse = any(tensor.format for plan in every for tensor in plan.tensors.values())
        most, floor = _LONGEST_SPARSE if has_sparse else _LONGEST_DENSE, int(not plans[0].for_empty)
        least = opened(self.request, self.values)[1]
        extents = {symbol.name: (max(n, floor), most) for symbol, n in least.items()}
        # Further threads would take memory that a limit does not allow for.
        threads = MAX_THREADS if self.request.memory_limit is None else plan.machine.threads
        return Signature(program.source, taken, given, extents, self.threads or threads)


def _steps(plan: Plan) -> list[Step]:
    """With those of the plans within them."""
    return [*plan.steps, *(s for step in plan.steps for p in plans_of(step) for s in _steps(p))]


def _shares_work(plan: Plan) -> bool:
    return any(step.split.threads > 1 for step in _steps(plan) if isinstance(step, Native))


def _formats(plan: Plan) -> object:
    """Those that a caller meets: of the copies that are prepared, and of the results."""
    converts = (s for s in plan.steps if isinstance(s, Convert) and s.source in plan.operands)
    copies = {(step.source, plan.tensors[step.name].format) for step in converts}
    return copies, [tensor.format for tensor in plan.returned.values()]


def _loops(plan: Plan) -> object:
    """What one thread's time depends on. Cutting an outermost loop costs it nothing."""
    return [
        (nest.contraction or [(x.indices, x.widths) for x in nest.loops], len(nest.split.loops[1:]))
        for step in _steps(plan)
        for nest in nests_of(step)
    ]


def _is_packed(value: Any) -> bool:
    return isinstance(value, SymmetricTensor) or (
        isinstance(value, Spec) and is_symmetric(value.format)
    )


def _shipped(operand: Tensor | Type) -> Tensor | Type:
    """An example array stands for those with its order of modes, and with no gaps."""
    if not isinstance(operand, Tensor) or operand.format or operand.packed:
        return operand
    shape = operand.shape
    modes = sorted(range(len(shape)), key=lambda mode: -operand.strides[mode])
    steps = dict(zip(modes, row_major(tuple(shape[mode] for mode in modes)), strict=True))
    fits = all(n == 1 or steps[m] == operand.strides[m] for m, n in enumerate(shape))
    return operand if fits and 0 not in shape else replace(operand, strides=row_major(shape))
