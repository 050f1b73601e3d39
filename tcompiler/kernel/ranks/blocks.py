"""One rank's part of a stage, planned and run on its blocks by the CPU back end."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from tcompiler.backends.checks import Underestimated
from tcompiler.backends.cpu.execute import Executable
from tcompiler.ir.limits import stack_room
from tcompiler.ir.operators import identity
from tcompiler.ir.promotion import Type
from tcompiler.kernel.operands import borrowed_arrays, describe, signature
from tcompiler.native.host import processor
from tcompiler.native.memory import Array, physical_bytes
from tcompiler.planner.plan import Machine, Plan
from tcompiler.planner.program import Request, plan_program
from tcompiler.planner.ranks.local import is_idle, local_request, typical_block
from tcompiler.planner.ranks.stages import Stage
from tcompiler.planner.tensors import Tensor
from tcompiler.records import replace
from tcompiler.storage.convert import assemble
from tcompiler.storage.copies import Copies, detached
from tcompiler.storage.elements import coordinate_type
from tcompiler.storage.formats import coo
from tcompiler.storage.layout import Layout

_KEPT_PLANS = 8


def typical_plan(request: Request, stage: Stage, numbers: Mapping[str, Any], threads: int) -> Plan:
    """That of the rank with the largest box, from what is known before the blocks are."""
    rank = int(stage.grid.sizes.argmax())
    operands: dict[str, Tensor | Type] = {n: typical_block(r, rank) for n, r in stage.reads.items()}
    operands |= {name: describe(numbers[name], None, False) for name in stage.numbers}
    return _planned(local_request(request, stage, rank), operands, threads)


def _planned(
    request: Request, operands: Mapping[str, Tensor | Type], threads: int, caution: float = 1.0
) -> Plan:
    with stack_room():
        machine = Machine(processor(), threads, physical_bytes(), request.memory_limit, caution)
        return plan_program(request, operands, machine)


class BlockKernel:
    """`program` tells repeated calls from first ones, as a `Kernel`'s does, or is None."""

    def __init__(
        self, request: Request, stage: Stage, rank: int, threads: int, program: int | None
    ) -> None:
        self._request, self._stage, self._rank = local_request(request, stage, rank), stage, rank
        self._threads, self._program = threads, program
        self._executables: dict[Hashable, Executable] = {}

    def __call__(
        self, blocks: Mapping[str, Any], flags: Mapping[str, Array]
    ) -> tuple[Array | Layout, Array | None]:
        """The rank's part of the result, and if it keeps its absence, a flag for each element."""
        stage, result = self._stage, self._stage.result.held.tensor
        if is_idle(stage, self._rank):
            return self._nothing(result, stage.result.blocks.shape(self._rank))
        masks = {name: _along(flags[name], stage.reads[name].held.tensor) for name in flags}
        part, plan = self._run(blocks, masks)
        for block in blocks.values():
            if isinstance(block, Copies) and self._program is not None:
                block.users.add(self._program)
        if isinstance(part, Layout):
            return detached(part, borrowed_arrays(blocks.values())), None
        if result.mask is None:
            return part, None
        (name,) = plan.results.values()
        modes = plan.tensors[name].mask or ()
        shape = [extent if mode in modes else 1 for mode, extent in enumerate(part.shape)]
        return part, np.array(np.broadcast_to(masks.get(name, np.True_).reshape(shape), part.shape))

    def _run(
        self, blocks: Mapping[str, Any], masks: dict[str, Array], caution: float = 1.0
    ) -> tuple[Any, Plan]:
        seen = self._program, self._request.memory_limit is not None
        key = (*(signature(block, *seen) for block in blocks.values()),)
        if key not in self._executables or caution > 1:
            operands = {name: self._described(name, block, *seen) for name, block in blocks.items()}
            if len(self._executables) >= _KEPT_PLANS:
                self._executables.clear()
            plan = _planned(self._request, operands, self._threads, caution)
            with stack_room():
                self._executables[key] = Executable(plan)
        executable = self._executables[key]
        try:
            (part,) = executable.run(blocks, {}, masks=masks).values()
        except Underestimated as error:
            return self._run(blocks, masks, error.more_caution(executable.plan))
        return part, executable.plan

    def _described(self, name: str, block: Any, program: int | None, exact: bool) -> Tensor | Type:
        read = self._stage.reads.get(name)
        if read and read.held.tensor.packed:
            return typical_block(read, self._rank)
        found = describe(block, program, exact)
        return (
            replace(found, mask=read.held.tensor.mask)
            if read and isinstance(found, Tensor)
            else found
        )

    def _nothing(
        self, result: Tensor, shape: tuple[int, ...]
    ) -> tuple[Array | Layout, Array | None]:
        """The part of a rank that has no terms."""
        if result.format:
            arrays = [np.empty(0, kind) for kind in (*map(coordinate_type, shape), result.dtype)]
            return assemble(arrays, shape, coo(range(len(shape))), 1), None
        part = np.full(shape, identity(self._stage.fold or "sum", result.dtype), result.dtype)
        return part, None if result.mask is None else np.zeros(shape, bool)


def _along(flags: Array, tensor: Tensor) -> Array:
    """The flags along the modes in which they can vary."""
    others = tuple(mode for mode in range(flags.ndim) if mode not in (tensor.mask or ()))
    return np.asarray(flags.any(axis=others), order="C")
