"""What the strides of dense tensors allow, and what reading a block of one costs."""

import math
from collections.abc import Iterable, Mapping, Sequence

from tcompiler.ir.expr import Access
from tcompiler.native.host import Processor
from tcompiler.native.memory import CACHE_LINE
from tcompiler.planner import traffic
from tcompiler.planner.dense.mapping import Group
from tcompiler.planner.plan import Tensor

# How far each index moves an access, in elements.
Steps = Mapping[str, int]

# A run of memory costs as much again as this many bytes, before the processor follows it.
_RUN_START_BYTES = 160


def steps_of(access: Access, tensor: Tensor) -> dict[str, int]:
    steps: dict[str, int] = {}
    for subscript, stride in zip(access.subscripts, tensor.strides, strict=True):
        if isinstance(subscript, str):
            steps[subscript] = steps.get(subscript, 0) + stride
    return steps


def size(group: Iterable[str], extents: Mapping[str, int]) -> int:
    return math.prod(extents[index] for index in group)


def by_stride(group: Iterable[str], steps: Steps, extents: Mapping[str, int]) -> Group:
    """The indices in the order of memory. Those that do not move the tensor come first."""
    return tuple(
        sorted(group, key=lambda i: -(abs(steps.get(i, 0)) * (extents[i] > 1) or math.inf))
    )


def run_of(group: Group, tensors: Sequence[Steps], extents: Mapping[str, int]) -> Group:
    """The last indices of a group, as far as they move each tensor like a single index."""
    first = len(group) - 1
    while first > 0 and all(
        steps.get(group[first - 1], 0) == steps.get(group[first], 0) * extents[group[first]]
        for steps in tensors
    ):
        first -= 1
    return group[max(first, 0) :]


def covered(group: Group, cells: float, extents: Mapping[str, int]) -> dict[str, float]:
    """How many coordinates of each index a block of so many successive cells has."""
    found = {}
    for index in reversed(group):
        found[index] = max(1.0, min(cells, extents[index]))
        cells /= extents[index]
    return found


def contiguous_bytes(steps: Steps, block: Mapping[str, float], itemsize: int) -> float:
    """The length of the runs of memory that a block consists of."""
    run = 1.0
    for index in sorted((i for i in steps if block.get(i, 1) > 1), key=lambda i: abs(steps[i])):
        if abs(steps[index]) > run:
            break
        run = max(run, abs(steps[index]) * block[index])
    return run * itemsize


def element_price(processor: Processor, tensor: Tensor, run_bytes: float) -> float:
    """Nanoseconds to bring in an element of a tensor that is read in runs of this length."""
    footprint, itemsize = traffic.tensor_bytes(tensor), tensor.dtype.itemsize
    if footprint <= traffic.usable_caches(processor)[1]:
        return 0.0
    fetched = max(run_bytes, CACHE_LINE) + _RUN_START_BYTES
    return traffic.streamed(processor, footprint, itemsize * fetched / run_bytes)
