"""What a plan's steps need of whichever driver runs them.

`launch.py` provides it step by step, `recording.py` in a script, and `export` in an object file.
Sizes are sums and products of extents, so that those of open extents keep their formulas.
"""

import math
from collections.abc import Mapping

from tcompiler.backends.checks import describe_result
from tcompiler.backends.cpu.compile import Compiled
from tcompiler.backends.cpu.private import PrivateCopy
from tcompiler.loops.addressing import element_strides
from tcompiler.loops.ir import Parameter, Role
from tcompiler.loops.lower import lower
from tcompiler.planner.plan import Native, Nest, Plan, nests_of, stored_nests
from tcompiler.planner.tensors import Tensor, row_major


def is_compact(tensor: Tensor) -> bool:
    return tensor.stored_strides == row_major(tensor.stored_shape)


def stored_bytes(tensor: Tensor) -> int:
    """Of a dense tensor that a plan makes, with the gaps between its rows."""
    if is_compact(tensor):
        return math.prod(tensor.stored_shape) * tensor.dtype.itemsize
    spans = (s * (n - 1) for s, n in zip(tensor.stored_strides, tensor.stored_shape, strict=True))
    return (1 + sum(spans)) * tensor.dtype.itemsize if 0 not in tensor.shape else 0


def _only_aligned(nest: Nest, tensors: Mapping[str, Tensor]) -> str | None:
    """The tensor that can stand for a nest's copy of it, if it starts a cache line."""
    if nest.packs and tensors[source := nest.reads[0]].strides == tensors[nest.target.name].strides:
        return source
    return None


def releases(plan: Plan) -> list[list[str]]:
    """For each step, the tensors whose memory can be used again after it.

    That is later than a tensor's last use if another lies in its memory: a result with its
    pattern, or an aligned copy that was not needed.
    """
    last = {name: number for number, dead in enumerate(plan.last_uses()) for name in dead}
    for nest in (nest for step in reversed(plan.steps) for nest in reversed(nests_of(step))):
        lender = nest.pattern.name if nest.pattern else _only_aligned(nest, plan.tensors)
        if lender in last:
            last[lender] = max(last[lender], last.get(nest.target.name, len(plan.steps)))
    released: list[list[str]] = [[] for _ in range(len(plan.steps) + 1)]
    for name, number in last.items():
        released[number].append(name)
    return released[:-1]


class Output:
    """The result of one nest. `copy` is what a private task writes in its place."""

    def __init__(self, nest: Nest, step: Native, plan: Plan) -> None:
        self.nest, self.name = nest, nest.target.name
        self.tensor, self.what = plan.tensors[self.name], describe_result(nest, plan)
        self.zeroed, self.compact = not nest.fills_result, is_compact(self.tensor)
        split = step.split
        # Fused nests that own their rows need no copy, though others in their task do.
        shares = split.owned < len(split.loops) and (nest is step or not nest.split.owned)
        self.copy = PrivateCopy(nest, self.tensor) if shares and split.threads > 1 else None


class Needs:
    """Of one native step. A nest that lists entries has a function for each `Pass`."""

    def __init__(self, step: Native, plan: Plan) -> None:
        self.split, self.nests, self.tensors = step.split, nests_of(step), plan.tensors
        self.outputs = [Output(nest, step, plan) for nest in stored_nests(step)]
        self.copies = {output.name: output.copy for output in self.outputs if output.copy}
        self.functions = [Compiled(f, plan.machine.processor) for f in lower(step, plan.tensors)]
        self.only_aligned = _only_aligned(self.nests[0], plan.tensors)
        masked = [output.name for output in self.outputs if output.tensor.mask is not None]
        # The tensors whose buffers it is handed, a result's own mask included.
        self.read = list(dict.fromkeys([*step.reads, *masked]))

    def coordinates(self) -> tuple[int, int]:
        """For a cut loop that walks no tensor: its extent, and what each cut is a multiple of."""
        loop, nest = self.split.loops[0], self.nests[0]
        if nest.contraction:
            extent = nest.contraction.cells(loop.indices, nest.extents)
        else:
            extent = math.prod(nest.extents[index] for index in loop.indices)
        return extent, loop.widths[0] if loop.widths else 1

    def constant(self, parameter: Parameter) -> tuple[int, int] | None:
        """A frame's word and a private task's, if the plan settles them.

        Each driver must know every other role.
        """
        of, at = parameter.of, parameter.at
        match parameter.role:
            case Role.EXTENT:
                word = self.nests[at[0]].extents[of]
            case Role.SHAPE:
                word = self.tensors[of].shape[at[0]]
            case Role.STRIDE | Role.OUT_STRIDE:
                word = element_strides(self.tensors[of])[at[0]]
                if parameter.role is Role.OUT_STRIDE and of in self.copies:
                    return word, self.copies[of].strides[at[0]]
            case Role.NUMBER:
                word = at[0]
            case Role.WORKER:
                # The pool writes it.
                word = 0
            case _:
                return None
        return word, word
