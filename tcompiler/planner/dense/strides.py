"""What the strides of dense tensors allow, and what reading a block of one costs."""

import math
from collections.abc import Iterable, Mapping, Sequence

from tcompiler.ir.expr import Access
from tcompiler.native.host import Processor
from tcompiler.native.memory import CACHE_LINE
from tcompiler.planner import traffic
from tcompiler.planner.dense.mapping import Axis, Group
from tcompiler.planner.tensors import Tensor

# How far each index moves an access, in elements.
Steps = Mapping[str, int]

# Nanoseconds for a line of a long run: from the second cache, the third, and memory.
_LINE = (0.0, 0.8, 2.2)
# A line on its own costs this much more. In runs of so many bytes, half of that is left.
_SCATTERED, _FOLLOWED_BYTES = 1.5, 2048
_WAYS = 8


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


def run_length(axis: Axis, tensors: Sequence[Steps], extents: Mapping[str, int]) -> int:
    """For how many cells on end these tensors move by equal steps."""
    return axis.run or size(run_of(axis.group, tensors, extents), extents)


def covered(axis: Axis, cells: float, extents: Mapping[str, int]) -> dict[str, float]:
    """How many coordinates of each index a block of so many successive cells has."""
    found: dict[str, float] = {}
    for index, extent in places(axis, extents):
        found[index] = found.get(index, 1.0) * max(1.0, min(cells, extent))
        cells /= extent
    return found


def places(axis: Axis, extents: Mapping[str, int]) -> list[tuple[str, int]]:
    """The digits in which cells are counted, fastest first: each one's index and base."""
    found = [(index, extents[index]) for index in reversed(axis.group)]
    if not axis.run:
        return found
    (last, extent), *others = found
    return [(last, axis.run), *others, (last, extent // axis.run)]


def contiguous_bytes(steps: Steps, block: Mapping[str, float], itemsize: int) -> float:
    """The length of the runs of memory that a block consists of."""
    run = 1.0
    for index in sorted((i for i in steps if block.get(i, 1) > 1), key=lambda i: abs(steps[i])):
        if abs(steps[index]) > run:
            break
        run = max(run, abs(steps[index]) * block[index])
    return run * itemsize


def lines(steps: Steps, block: Mapping[str, float], itemsize: int) -> float:
    """The cache lines that a block touches."""
    run = contiguous_bytes(steps, block, itemsize)
    runs = math.prod(n for index, n in block.items() if steps.get(index)) * itemsize / run
    return runs * (run + CACHE_LINE - math.gcd(round(run), CACHE_LINE)) / CACHE_LINE


def modelled_bytes(cache_bytes: int) -> int:
    """The part of a cache that `fits` counts on: a power of two in each way."""
    return _WAYS << max(cache_bytes // _WAYS, CACHE_LINE).bit_length() - 1


def fits(steps: Steps, block: Mapping[str, float], itemsize: int, cache_bytes: int) -> bool:
    """Whether a block stays in a cache. Lines that are a power of two apart share few sets."""
    way = modelled_bytes(cache_bytes) // _WAYS
    run = contiguous_bytes(steps, block, itemsize)
    apart = {
        index: math.gcd(step * itemsize, way)
        for index, step in steps.items()
        if block.get(index, 1) > 1 and abs(step) * itemsize >= run
    }
    starts = math.prod(min(block[index], way / gap) for index, gap in apart.items())
    starts = min(starts, way / min(apart.values(), default=way))
    sets = min(starts * math.ceil(run / CACHE_LINE), way / CACHE_LINE)
    return lines(steps, block, itemsize) <= sets * _WAYS


def element_price(processor: Processor, tensor: Tensor, run_bytes: float) -> float:
    """Nanoseconds to bring in an element of a tensor that is read in runs of this length."""
    footprint, itemsize = traffic.tensor_bytes(tensor), tensor.dtype.itemsize
    # Three tensors share the last cache, and other programs too.
    level = (footprint > processor.cache_bytes[1] / 2) + (footprint > processor.cache_bytes[2] / 4)
    scattered = 1 + _SCATTERED * _FOLLOWED_BYTES / (_FOLLOWED_BYTES + run_bytes)
    fetched = run_bytes + CACHE_LINE - math.gcd(round(run_bytes), CACHE_LINE)
    return _LINE[level] * scattered * itemsize / run_bytes * fetched / CACHE_LINE
