"""Copies of dense operands whose rows are contiguous, aligned and padded."""

from tcompiler.ir.expr import Access
from tcompiler.ir.open_extents import Open
from tcompiler.lazy import remembered
from tcompiler.native.memory import CACHE_LINE
from tcompiler.planner.problem import Problem
from tcompiler.planner.tensors import Tensor, row_major


def padded_row(extent: int, itemsize: int) -> int:
    """The stride, in elements, at which rows touch the fewest cache lines."""
    size = extent * itemsize
    if size < CACHE_LINE and not isinstance(extent, Open):
        return 1 << (extent - 1).bit_length()
    return -(-size // CACHE_LINE) * CACHE_LINE // itemsize


@remembered
def packed(tensor: Tensor, mode: int) -> Tensor:
    """A dense tensor with `mode` last in memory, in aligned and padded rows."""
    others = [m for m in range(len(tensor.shape)) if m != mode]
    row = padded_row(tensor.shape[mode], tensor.dtype.itemsize)
    strides = dict(zip(others, row_major((*(tensor.shape[m] for m in others), row)), strict=False))
    return Tensor(
        tensor.shape, tensor.dtype, tuple(strides.get(m, 1) for m in range(len(tensor.shape)))
    )


def can_pack(problem: Problem, access: Access, index: str) -> bool:
    plain = problem.tensor(access).varying_modes is None and access.subscripts.count(index) == 1
    return plain and can_copy(problem, access)


def can_copy(problem: Problem, access: Access) -> bool:
    return not (problem.tensor(access).packed or problem.grows_with_rows(access))
