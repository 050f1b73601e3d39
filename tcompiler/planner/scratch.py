"""The memory that a nest needs only while it runs."""

import math

from tcompiler.planner.loop import Find, Write
from tcompiler.planner.plan import Machine, Nest
from tcompiler.planner.results import contributions
from tcompiler.planner.tensors import Tensor
from tcompiler.storage.elements import POSITION, coordinate_type
from tcompiler.storage.statistics import count_cells

# Past this size buffers are not reused, and counting first costs less than their fresh pages.
_MOST_SPARE_BYTES = 192 << 20
# Beside each sum: a flag, its place in two lists, and a bit.
_WORKSPACE_BYTES_A_CELL = 9.2


def spare_bytes(machine: Machine) -> int:
    """Entries are listed without being counted first if a bound on them takes no more."""
    return 0 if machine.memory_limit is not None else _MOST_SPARE_BYTES


def leaf_bytes(result: Tensor) -> int:
    """The size of one listed leaf: its coordinates, and its value or block."""
    assert result.format is not None
    listed = sum(coordinate_type(result.shape[m]).itemsize for m in result.format.spine[-1].modes)
    block = math.prod(result.shape[mode] for mode in result.format.block)
    return listed + block * result.dtype.itemsize


def scratch_bytes(nest: Nest, result: Tensor, threads: int, machine: Machine) -> float:
    maps = (loop for loop in nest.loops for level in loop.required if level.find is Find.MAP)
    size: float = threads * sum(nest.extents[loop.indices[0]] for loop in maps) * POSITION.itemsize
    if not nest.write.lists:
        return size
    listed = machine.caution * contributions(nest, result) * leaf_bytes(result)
    if nest.write is Write.SORT:
        return size + 2 * listed
    if nest.write is Write.COLLECT:
        cells = count_cells(nest.extents[index] for index in nest.collected)
        size += threads * cells * (result.dtype.itemsize + _WORKSPACE_BYTES_A_CELL)
    return size + listed * (listed <= spare_bytes(machine))
